"""The commands and the kernel build on a host that behaves like macOS, as far as Linux can imitate it."""

import os
import resource
import sys

import pytest

from probelink.files import map_file
from testkit.tools import REPOSITORY_ROOT, SOURCE_DIRECTORY, get_llvm_tool, run
from testkit.workloads import build_workload

# Removes what only Linux has, and then runs the command line.
MACOS_SCRIPT = """
import mmap, os, subprocess, sys
sys.platform = "darwin"
for name in ("O_TMPFILE", "sched_getaffinity", "posix_fallocate", "posix_fadvise", "copy_file_range", "memfd_create",
             "pipe2", "splice", "eventfd", "pidfd_open", "O_PATH", "O_NOATIME", "fdatasync"):
    vars(os).pop(name, None)
for name in ("MAP_POPULATE", "MAP_STACK", "MADV_HUGEPAGE", "MADV_REMOVE", "MADV_DONTFORK"):
    vars(mmap).pop(name, None)
mmap.MADV_FREE = 8  # Linux's value, which an interpreter that was built with old headers lacks
from probelink.cli import main
sys.exit(main(sys.argv[1:]))
"""
CACHE_PATH_SCRIPT = """
from setuptools import Distribution
from kernel_build.command import BuildKernels, list_extensions

class PrintCachePath(BuildKernels):
    def build_extensions(self):
        self.staged_texts = {"module": "source"}
        print(self.get_cache_path("module"))

command = PrintCachePath(Distribution({"ext_modules": list_extensions()}))
command.ensure_finalized()
command.run()
"""


def run_as_on_macos(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIRECTORY)}
    return run(sys.executable, "-c", MACOS_SCRIPT, *arguments, env=environment, **options)


def test_a_link_and_its_check_need_no_linux_interface(tmp_path):
    """The added section makes the link map an input and release chunks of the output."""
    (tmp_path / "blob").write_bytes(bytes(range(256)) * (1 << 15))
    arguments = ["link", "@link.rsp", "-sectcreate", "__DATA", "__blob", tmp_path / "blob", "-o", tmp_path / "lua"]
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIRECTORY)}
    run(sys.executable, "-m", "probelink", *arguments, cwd=build_workload("lua-arm64"), env=environment)
    expected, old_inode = (tmp_path / "lua").read_bytes(), (tmp_path / "lua").stat().st_ino
    run_as_on_macos(*arguments, cwd=build_workload("lua-arm64"))
    assert (tmp_path / "lua").read_bytes() == expected
    assert (tmp_path / "lua").stat().st_ino != old_inode  # macOS caches the state of a signature by vnode
    run_as_on_macos("check", tmp_path / "lua")


@pytest.mark.quick
def test_recording_is_refused_before_the_log_is_created(tmp_path):
    result = run_as_on_macos("xray", "record", "-o", tmp_path / "log", "true", check=False)
    assert (result.returncode, result.stderr) == (1, "probelink: error: recording requires Linux, not darwin\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.quick
def test_mapped_files_do_not_count_against_the_default_limit_of_256_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        views = [map_file(__file__) for _ in range(300)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert views[-1][:3] == b'"""'


def test_the_kernel_cache_key_has_the_architecture_the_deployment_target_and_the_compiler():
    """On macOS, setuptools appends ARCHFLAGS to the compiler's command line, as it does CFLAGS everywhere."""
    variants = [
        {},
        {"CFLAGS": "-arch arm64"},
        {"_PYTHON_HOST_PLATFORM": "macosx-11.0-arm64"},
        {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        {"CC": str(get_llvm_tool("clang"))},
        {},
    ]
    command = [sys.executable, "-c", CACHE_PATH_SCRIPT]
    paths = [run(*command, cwd=REPOSITORY_ROOT, env=os.environ | variables).stdout for variables in variants]
    assert len(set(paths)) == len(variants) - 1
    assert paths[0] == paths[-1]
