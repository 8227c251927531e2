"""The GitHub Actions workflow is valid, and the programs that it runs on a Mac work under the test loader."""

import json
import os
import sys
from pathlib import Path

import pytest

from testkit import loader
from testkit.loader.cxx import build_cxx_runtime, get_cxx_flags
from testkit.loader.sdk import create_sdk, get_compiler_flags
from testkit.macos_programs import CASES, LINK_OPTIONS_BY_VARIANT, MacHost
from testkit.packages import create_conda_environment
from testkit.tools import REPOSITORY_ROOT, get_llvm_tool, run

LIBOBJC_STUB = """--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: /usr/lib/libobjc.A.dylib
exports:
  - targets: [ arm64-macos ]
    symbols: [ __objc_empty_cache, _objc_msgSend, _objc_opt_new, _sel_registerName ]
    objc-classes: [ NSObject ]
...
"""


class LoaderHost(MacHost):
    """Uses LLVM's clang and the test loader, which also verifies each signature."""

    def get_clang_command(self, is_cxx):
        flags = [*get_compiler_flags("arm64", "macos", "13.0"), "-isysroot", create_sdk(), "-fuse-ld=lld", "-L."]
        cxx_flags = [*get_cxx_flags(), build_cxx_runtime("arm64") / "libc++.dylib"] if is_cxx else []
        return [get_llvm_tool("clang"), *cxx_flags, *flags]

    def verify_signature(self, name):
        assert "LC_CODE_SIGNATURE" in self.run_command(get_llvm_tool("llvm-otool"), "-l", name).stdout

    def run_program(self, name):
        return loader.run(self.directory / name, cwd=self.directory).stdout

    def trace_program(self, name):
        (image,) = json.loads(self.run_probelink("dtrace", "list", "--json", name).stdout)
        sites = image["probes"][0]["sites"]
        traps = [loader.Trap(site["address"], result=1 if site["is_enabled"] else None) for site in sites]
        return [hit.arguments[0] for hit in loader.run(self.directory / name, traps=traps).hits if not hit.trap.result]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return LoaderHost(REPOSITORY_ROOT / "bin", tmp_path, LINK_OPTIONS_BY_VARIANT["optimized"])


def test_actionlint_and_shellcheck_accept_the_workflow_and_the_launchers():
    bin_directory = create_conda_environment("actionlint=1.7.12", "shellcheck") / "bin"
    workflows = list(REPOSITORY_ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    run(bin_directory / "actionlint", "-shellcheck", bin_directory / "shellcheck", *workflows, cwd=REPOSITORY_ROOT)
    run(bin_directory / "shellcheck", "bin/probelink", "bin/ld64.probelink", cwd=REPOSITORY_ROOT)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("objc", "swift")])
def test_the_case_passes_under_the_loader(host, name):
    CASES[name](host)


def test_the_objc_program_links(host):
    """The loader has no Objective-C runtime."""
    (host.directory / "libobjc.tbd").write_text(LIBOBJC_STUB)
    with pytest.raises(loader.LoadError, match=r"libobjc\.A\.dylib"):
        CASES["objc"](host)


@pytest.mark.quick
def test_the_command_reports_each_failure_and_exits_with_status_1(tmp_path):
    command = [sys.executable, "-S", "-m", "testkit.macos_programs", "bin", "c", "swift", "-o", tmp_path]
    result = run(*command, cwd=REPOSITORY_ROOT, env={"PATH": str(tmp_path)}, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert [line.partition(":")[0] for line in result.stdout.splitlines()] == [
        f"FAIL {name} ({variant})" for name in ("c", "swift") for variant in LINK_OPTIONS_BY_VARIANT
    ]
    assert "'xcrun'" in result.stdout
