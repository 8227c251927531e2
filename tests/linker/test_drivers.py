"""Tests that compiler drivers invoke the linker by name, and that the build can import the kernels."""

import os
import sys
from pathlib import Path

import pytest

from testkit import tools, workloads
from testkit.project import create_sdk
from tests.linker.support import PRINTF_DECLARATION, parametrize_architectures

pytestmark = pytest.mark.usefixtures("checked_outputs")


def create_driver_environment():
    search_path = os.pathsep.join(
        [str(tools.REPOSITORY_ROOT / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    return {**os.environ, "PATH": search_path, "SDKROOT": str(create_sdk())}


@parametrize_architectures(quick_on_x86_64=True)
def test_clang_links_with_fuse_ld(project):
    project.write_file("main.c", PRINTF_DECLARATION + 'int main(void) { printf("linked"); }')
    command = [
        tools.get_llvm_tool("clang"),
        f"--target={project.arch}-apple-macos13",
        "-fuse-ld=probelink",
        "-Wl,-v",
        "main.c",
    ]
    for driver_options in ([], ["-mlinker-version=956", "-Wl,-dead_strip"]):  # -mlinker-version sets the option syntax.
        result = tools.run(*command, *driver_options, cwd=project.directory, env=create_driver_environment())
        assert "probelink" in result.stderr
        assert project.run("a.out").stdout == "linked"


def test_rustc_links_with_the_ld64_script(project):
    source = 'fn main() { print!("{}", std::thread::spawn(|| panic!("on purpose")).join().is_err()); }'
    options = ["--target=aarch64-apple-darwin", "-Clinker=ld64.probelink", "-Clinker-flavor=ld"]
    rustc = workloads.fetch_rust_toolchain() / "rustc"
    tools.run(
        rustc, *options, project.write_file("main.rs", source), cwd=project.directory, env=create_driver_environment()
    )
    assert project.run("main", env={"RUST_BACKTRACE": "0"}).stdout == "true"


def test_kernels_import_no_runtime_dependency(uncompiled):
    """The build imports the kernels, and pip's isolated build environment has no run-time dependencies."""
    kernel_paths = [path for path in uncompiled.rglob("*.py") if "\nimport cython\n" in path.read_text()]
    modules = [".".join(path.relative_to(uncompiled).with_suffix("").parts) for path in kernel_paths]
    script = f"import sys; before = set(sys.modules); import {', '.join(modules)}; print(*set(sys.modules) - before)"
    imported_modules = tools.run(sys.executable, "-c", script, env={"PYTHONPATH": str(uncompiled)}).stdout.split()
    imported_packages = {name.partition(".")[0] for name in imported_modules} - sys.stdlib_module_names
    assert imported_packages <= {"probelink", "cython", "Cython"}
