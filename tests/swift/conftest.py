"""Builds the programs in tests/swift/programs, once for each architecture and set of compiler flags."""

from functools import cache
from pathlib import Path

import pytest

from testkit.swift.project import SwiftProject
from tests.build_systems.conftest import toolchain_env

__all__ = ["toolchain_env"]

PROGRAM_DIRECTORY = Path(__file__).parent / "programs"


def get_sources(*stems):
    return [PROGRAM_DIRECTORY / f"{stem}.swift" for stem in stems]


def compile_warehouse(directory, arch, flags):
    project = SwiftProject(directory, arch, *flags, is_embedded=True)
    # The client of an Embedded Swift module emits all of its code, so the module's own object is not linked.
    project.compile_module("Inventory", get_sources("Inventory"))
    return project, [project.compile_module("Warehouse", get_sources("Warehouse"))]


def compile_drawing(directory, arch, flags):
    """Compile the library as a whole module. Without LTO, each file of the program gets an object of its own."""
    project, sources = SwiftProject(directory, arch, *flags), get_sources("Figures", "Drawing")
    library_object = project.compile_module("Geometry", get_sources("Geometry"))
    if project.emits_bitcode:
        return project, [library_object, project.compile_module("Drawing", sources)]
    return project, [library_object, *project.compile_files("Drawing", sources)]


def compile_widgets(directory, arch, flags):
    header_flags = "-import-objc-header", PROGRAM_DIRECTORY / "Widgets.h"
    project = SwiftProject(directory, arch, *flags, "-enable-objc-interop")
    sources = get_sources("Widgets")
    return project, [
        project.compile_module("Widgets", sources, *header_flags, "-disable-objc-attr-requires-foundation-module")
    ]


@pytest.fixture(scope="session")
def compile_program(tmp_path_factory):
    """Return a function from a program's name, an architecture and compiler flags to a project and its objects."""
    compilers = {"Warehouse": compile_warehouse, "Drawing": compile_drawing, "Widgets": compile_widgets}

    @cache
    def compile_cached(name, arch, *flags):
        return compilers[name](tmp_path_factory.mktemp(name), arch, ("-g", *flags))

    return compile_cached
