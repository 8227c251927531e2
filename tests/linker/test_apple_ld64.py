"""Tests that probelink agrees with Apple's ld64 on random programs and on real workloads. See docs/apple-ld64.md."""

import pytest

from testkit.apple_ld64 import compare_workload_links
from testkit.project import create_sdk
from testkit.random_programs import check_assembly_program, check_c_program
from testkit.structure.image import Image
from testkit.workloads import build_workload
from tests.linker.dylib_inputs import compile_client, link_like_ld64, write_stub
from tests.linker.support import CheckedProject

MH_WEAK_DEFINES = 0x8000
SEED_COUNT, SEEDS_PER_TEST = 200, 50


def test_dead_strong_reference_to_a_moved_symbol_leaves_the_newer_library_weak(project):
    write_stub(project, "new", ["_moved", "_fresh", "$ld$previous$/opt/libold.dylib$$1$10.0$15.0$_moved$"])
    dead_code = project.compile("dead.c", "int moved(void); int dead(void) { return moved(); }", "-fvisibility=hidden")
    bindings = link_like_ld64(project, compile_client(project, weak=["_fresh"]), dead_code, "-lnew", "-dead_strip")
    assert bindings.dylibs == {"libnew": "weak"}


@pytest.mark.parametrize(("version", "expected_kind"), [("10.6", "load"), ("10.7", "upward")])
def test_upward_dependency_requires_macos_10_7(tmp_path, version, expected_kind):
    project = CheckedProject(tmp_path, "x86_64", version=version)
    write_stub(project, "parent", ["_value"])
    bindings = link_like_ld64(project, compile_client(project, "_value"), "-upward-lparent")
    assert bindings.dylibs == {"libparent": expected_kind}


def test_stack_size_of_a_driverkit_executable_gets_a_warning(tmp_path):
    project = CheckedProject(tmp_path, platform="driverkit", version="21.0")
    options = "-stack_size", "0x100000", f"-L{create_sdk('driverkit')}/usr/lib"
    result = project.link(project.compile("driver.c", "int value = 1;"), *options)
    assert "-stack_size has no effect" in result.stderr


def test_reexported_weak_definition_sets_the_header_flag(project):
    stub_path = write_stub(project, "weak", ["_shared"])
    stub_path.write_text(stub_path.read_text().replace("symbols:", "weak-symbols:"))
    arguments = ["-dylib", compile_client(project, "_shared"), stub_path, "-exported_symbol", "_shared"]
    for linker in ("probelink", "ld64"):
        assert Image(project.link(*arguments, linker=linker)).flags & MH_WEAK_DEFINES


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, SEEDS_PER_TEST))
def test_random_assembly_programs_link_as_with_ld64(tmp_path, first_seed):
    seeds = range(first_seed, first_seed + SEEDS_PER_TEST)
    comparisons = {seed: check_assembly_program(tmp_path / str(seed), seed) for seed in seeds}
    assert {seed: comparison.differences for seed, comparison in comparisons.items() if comparison.differences} == {}
    assert sum(comparison.has_images for comparison in comparisons.values()) >= 0.7 * SEEDS_PER_TEST


@pytest.mark.parametrize("seed", range(4))
def test_random_c_programs_link_as_with_ld64_and_print_their_checksums(tmp_path, seed):
    assert check_c_program(tmp_path, seed).differences == []


@pytest.mark.parametrize(
    "case",
    ["lua-arm64", "lua-x86_64 -dead_strip", "sqlite-arm64 -dead_strip", "sqlite-x86_64", "epos-objc-ios"],
)
def test_workloads_link_as_with_ld64(tmp_path, case):
    name, *options = case.split()
    comparison = compare_workload_links(build_workload(name), tmp_path, options)
    assert comparison.has_images
    assert comparison.differences == []
