"""Helpers that build the loader's test programs with a reference linker."""

from functools import partial

from testkit.project import Project


def create_reference_project(directory, arch, *link_options):
    """Return a Project that links with `link_options`, using Apple's ld64 for 32-bit ARM and ld64.lld otherwise."""
    project = Project(directory, arch)
    project.link = partial(project.link, *link_options, linker="ld64" if arch.startswith("armv") else "lld")
    return project
