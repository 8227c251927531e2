"""Checks the profiles that are generated from branch samples against llvm-profgen and clang."""

import re
import struct

import pytest

from testkit.profgen_programs import PROBE_FLAGS, normalize_profile, record_samples
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.pseudo.support import (
    AARCH64_FLAGS,
    FULL_CONTEXT_OPTIONS,
    NO_PREINLINER,
    build_with_probes,
    generate_both_profiles,
    get_error_message,
    parse_totals,
    run_profgen,
)

# Each mode lists the file name of a perf script, followed by the profgen options.
MODES = {
    "flat": ["flat.perf"],
    "flat from stacks": ["stacks.perf", "--ignore-stack-samples"],
    "nested": ["stacks.perf", NO_PREINLINER],
    "full contexts": ["stacks.perf", *FULL_CONTEXT_OPTIONS],
}
OPTION_COMBINATIONS = [
    "--ignore-stack-samples --trim-cold-profile --profile-summary-cold-count=500 --update-total-samples",
    "--csspgo-preinliner=0 --trim-cold-profile --csprof-max-cold-context-depth=2 --format=text",
    "--csspgo-preinliner=0 --trim-cold-profile --csprof-merge-cold-context=false --profile-summary-hot-count=90",
    "--csspgo-preinliner=0 --csprof-max-context-depth=3 --compress-recursion=1 --infer-missing-frames=0",
    "--csspgo-preinliner=0 -csprof-max-unsymbolized-context-depth=1 --gen-cs-nested-profile=0 --format=text",
    "--csspgo-preinliner=0 --use-md5",
]
SECTION_TABLE_OFFSET = 9 + 1 + 8  # The table follows the magic number, the version and the section count.


def assert_profile_matches_llvm(directory, program, script, *options):
    actual, expected = generate_both_profiles(directory, program, script, *options)
    assert actual == expected and len(actual) > 5


def read_summary_section(profile_path):
    """Return the flags and the contents of the summary, which is the first section of an extbinary profile."""
    contents = profile_path.read_bytes()
    _, flags, offset, size = struct.unpack_from("<4Q", contents, SECTION_TABLE_OFFSET)
    return flags, contents[offset : offset + size]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workload", ["containers", "lua"])
def test_profile_matches_llvm(request, tmp_path, workload, mode):
    directory, (script_name, *options) = request.getfixturevalue(f"{workload}_directory"), MODES[mode]
    assert_profile_matches_llvm(tmp_path, directory / "program", directory / script_name, *options)


@pytest.mark.parametrize("options", OPTION_COMBINATIONS)
def test_profile_with_options_matches_llvm(tmp_path, containers_directory, options):
    program, script = containers_directory / "program", containers_directory / "stacks.perf"
    assert_profile_matches_llvm(tmp_path, program, script, *options.split())


@pytest.mark.parametrize(
    "flags",
    [AARCH64_FLAGS, ["-fuse-ld=lld"], ["-mllvm", "-enable-fs-discriminator"]],
    ids=["aarch64", "lld", "discriminators"],
)
def test_profile_of_build_variant_matches_llvm(tmp_path, flags):
    program = build_with_probes(tmp_path / "program", "driver.c", "library.c", *flags)
    record_samples(program, "400", period=19)
    assert_profile_matches_llvm(tmp_path, program, tmp_path / "flat.perf")
    assert_profile_matches_llvm(tmp_path, program, tmp_path / "stacks.perf", *FULL_CONTEXT_OPTIONS)


def test_profile_of_shared_library_matches_llvm(tmp_path):
    library = build_with_probes(tmp_path / "libcases.so", "-shared", "-fPIC", "-Wl,-Bsymbolic", "library.c")
    program = build_with_probes(tmp_path / "program", "driver.c", library)
    record_samples(program, "400", period=19)
    for binary in library, program:
        assert_profile_matches_llvm(tmp_path, binary, tmp_path / "stacks.perf", *FULL_CONTEXT_OPTIONS)


def test_summary_section_matches_llvm(tmp_path, containers_directory):
    program, script = containers_directory / "program", containers_directory / "stacks.perf"
    generate_both_profiles(tmp_path, program, script, *FULL_CONTEXT_OPTIONS)
    flags, contents = read_summary_section(tmp_path / "probelink.prof")
    assert (flags, contents) == read_summary_section(tmp_path / "llvm.prof") and len(contents) > 50


@pytest.mark.parametrize("script_name", ["flat.perf", "stacks.perf"])
def test_unsymbolized_profile_matches_llvm_and_is_accepted_as_input(tmp_path, containers_directory, script_name):
    program, script = containers_directory / "program", containers_directory / script_name
    expected_path = tmp_path / "unsymbolized"
    run(get_llvm_tool("llvm-profgen"), "--binary", program, "--ps", script, "--skip-symbolization", "-o", expected_path)
    assert run_profgen(program, script, "--skip-symbolization").stdout == expected_path.read_text()
    assert run_profgen(program, None, "--up", expected_path).stdout == run_profgen(program, script).stdout


def test_unsymbolized_profile_base_address_matches_llvm(tmp_path, lua_directory):
    program, expected_path = lua_directory / "program", tmp_path / "unsymbolized"
    options = ["--binary", program, "--ps", lua_directory / "flat.perf", "--skip-symbolization"]
    for base_option in "--use-offset=0", "--use-first-loadable-segment-as-base":
        run(get_llvm_tool("llvm-profgen"), *options, base_option, "-o", expected_path)
        assert run_probelink("profgen", *options, base_option, "-o", "/dev/stdout").stdout == expected_path.read_text()
    result = run_profgen(program, None, "--up", expected_path, "--use-offset=0", check=False)
    assert "check --binary" in get_error_message(result)


def test_preinliner_matches_llvm_on_an_acyclic_call_graph(tmp_path, coroutine_directory):
    program, script = tmp_path / "program", coroutine_directory / "stacks.perf"
    run_probelink("pseudo", "repair", coroutine_directory / "program", "-o", program)
    actual, expected = generate_both_profiles(tmp_path, program, script, "--use-context-cost-for-preinliner=0")
    assert actual == expected and any("!Attributes: 2" in line for line in actual)


def test_preinliner_preserves_the_sample_total_and_approximates_llvm(tmp_path, containers_directory):
    program, script = containers_directory / "program", containers_directory / "stacks.perf"
    unmerged_totals = parse_totals(run_profgen(program, script, *FULL_CONTEXT_OPTIONS).stdout)
    profiles = generate_both_profiles(tmp_path, program, script, "--gen-cs-nested-profile=0")
    actual, expected = (parse_totals("\n".join(lines)) for lines in profiles)
    assert sum(actual.values()) == sum(unmerged_totals.values()) and len(actual) < len(unmerged_totals)
    assert sum(total for context, total in actual.items() if context in expected) > 0.8 * sum(actual.values())


def test_fill_zero_option_lists_unsampled_functions(containers_directory):
    program, script = containers_directory / "program", containers_directory / "flat.perf"
    default_totals = parse_totals(run_profgen(program, script).stdout)
    filled_totals = parse_totals(run_profgen(program, script, "--fill-zero-for-all-funcs").stdout)
    assert filled_totals.keys() > default_totals.keys() and 0 in filled_totals.values()


@pytest.mark.parametrize("arguments", [["flat.perf"], ["stacks.perf"], ["stacks.perf", "--use-md5"]], ids=str)
def test_clang_reports_no_checksum_mismatch(tmp_path, containers_directory, arguments):
    (script_name, *options), profile_path = arguments, tmp_path / "profile"
    program, script = containers_directory / "program", containers_directory / script_name
    run_probelink("profgen", "--binary", program, "--ps", script, *options, "-o", profile_path)
    flags = ["-std=c++20", "-w", *PROBE_FLAGS, "-O1", f"-fprofile-sample-use={profile_path}"]
    flags += ["-mllvm", "-report-profile-staleness", "-S", "-emit-llvm", "-o", "-"]
    result = run(get_llvm_tool("clang++"), *flags, "main.cpp", cwd=containers_directory)
    assert re.search(r"\(0/[1-9]\d+\) of functions' profile are invalid", result.stderr)
    assert re.search(r'"function_entry_count", i64 [1-9]\d\d', result.stdout)


def test_text_and_extbinary_formats_encode_the_same_profile(tmp_path, containers_directory):
    input_options = ["--binary", containers_directory / "program", "--ps", containers_directory / "stacks.perf"]
    for encoding in "text", "extbinary":
        run_probelink("profgen", *input_options, "--format", encoding, "-o", tmp_path / encoding)
    expected = (tmp_path / "text").read_text()
    assert normalize_profile(tmp_path / "text") == normalize_profile(tmp_path / "extbinary") == expected


def test_profile_is_independent_of_the_thread_count(containers_directory):
    program, script = containers_directory / "program", containers_directory / "stacks.perf"
    assert len({run_profgen(program, script, f"--threads={thread_count}").stdout for thread_count in (1, 2, 5)}) == 1


@pytest.mark.parametrize("script_name", ["flat.perf", "stacks.perf"])
def test_uncompiled_kernels_produce_the_same_profile(tmp_path, driver_directory, uncompiled, script_name):
    arguments = ["profgen", "--binary", driver_directory / "program", "--ps", driver_directory / script_name, "-o"]
    run_probelink(*arguments, tmp_path / "compiled")
    run_probelink(*arguments, tmp_path / "uncompiled", source=uncompiled)
    assert (tmp_path / "compiled").read_bytes() == (tmp_path / "uncompiled").read_bytes()
