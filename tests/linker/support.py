"""Defines a project that compares its output with a reference linker's, and decorators that select its target."""

import pytest

from testkit import structure, tools
from testkit.project import Project, create_sdk
from testkit.workloads import build_workload

PRINTF_DECLARATION = "int printf(const char *, ...);\n"
FIXUP_OPTIONS = {None: [], "chained": ["-fixup_chains"], "classic": ["-no_fixup_chains"]}
# Each target is an architecture and a fixup format. The first two targets cover both architectures and both formats.
TARGETS = [("arm64", "chained"), ("x86_64", "classic"), ("arm64", "classic"), ("x86_64", "chained")]


class CheckedProject(Project):
    """A project that links with `fixup_format` ("chained" or "classic") and compares with a reference linker."""

    def __init__(self, directory, arch="arm64", fixup_format=None, **target):
        super().__init__(directory, arch, **target)
        self.fixup_options = FIXUP_OPTIONS[fixup_format]

    def link(self, *arguments, **options):
        return super().link(*self.fixup_options, *arguments, **options)

    def link_and_compare(self, *arguments, output_path="a.out", reference_linker="lld", ignore=()):
        """Link with probelink and `reference_linker`, assert an empty diff, and return probelink's LinkResult."""
        reference_options = structure.LLD_OPTIONS if reference_linker == "lld" else structure.LD64_OPTIONS
        reference_path = self.link(
            *arguments, *reference_options, linker=reference_linker, output_path=output_path
        ).output_path
        expected_path = reference_path.rename(f"{reference_path}.{reference_linker}")
        actual_result = self.link(*arguments, *structure.LLD_OPTIONS, output_path=output_path)
        assert structure.diff(actual_result, expected_path, ignore, inputs=list(self.directory.glob("*.o"))) == []
        return actual_result

    def link_dylib(self, name, *arguments, **options):
        """Build lib`name`.dylib with `link_and_compare`, using an install name that is relative to @loader_path."""
        file_name = f"lib{name}.dylib"
        dylib_options = "-dylib", "-install_name", f"@loader_path/{file_name}"
        return self.link_and_compare(*dylib_options, *arguments, output_path=file_name, **options)

    def link_and_run(self, *arguments, **options):
        """Build an executable with `link_and_compare`, run it, and return its standard output."""
        return self.run(self.link_and_compare(*arguments, **options)).stdout

    def get_link_error(self, *arguments, **options):
        """Assert that the link fails and writes no output. Return its stderr, with paths relative to the project."""
        result = self.link(*arguments, output_path="failed", check=False, **options)
        assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
        assert not result.output_path.exists()
        return result.stderr.replace(f"{self.directory}/", "")

    def build_arguments(self, *arguments, output_path="a.out"):
        """Return the complete argument list for `probelink.link`. Its last element is the output path."""
        target_options = ["-arch", self.arch, "-platform_version", self.platform, self.version, self.version]
        sdk_options = ["-syslibroot", create_sdk(self.platform)]
        return [*target_options, *sdk_options, *arguments, "-lSystem", "-o", self.directory / output_path]


def parametrize_architectures(quick_on_x86_64=False):
    """Parametrize the `project` fixture over arm64 with chained fixups and x86_64 with classic fixups."""
    return _parametrize_project(TARGETS[:2], quick_on_x86_64)


def parametrize_fixup_formats(quick_on_x86_64=False):
    """Parametrize the `project` fixture over both fixup formats on both architectures."""
    return _parametrize_project(TARGETS, quick_on_x86_64)


def _parametrize_project(targets, quick_on_x86_64):
    # arm64 programs run under qemu, which the quick subset excludes.
    cases = [
        pytest.param(target, marks=pytest.mark.quick if quick_on_x86_64 and target[0] == "x86_64" else ())
        for target in targets
    ]
    return pytest.mark.parametrize("project", cases, indirect=True, ids="-".join)


def link_workload(name, output_path, *options, **run_options):
    """Link the workload `name` with probelink and the additional `options`, and return `output_path`."""
    tools.run_probelink("link", "@link.rsp", *options, "-o", output_path, cwd=build_workload(name), **run_options)
    return output_path


def link_workload_with_lld(name, output_path, *options):
    """Link the workload `name` with ld64.lld and the additional `options`, and return `output_path`."""
    tools.run(tools.get_llvm_tool("ld64.lld"), "@link.rsp", *options, "-o", output_path, cwd=build_workload(name))
    return output_path
