"""Tests the detection and repair of orphan GUIDs."""

import re

import pytest

from probelink.pseudo.probed import ProbedFile
from testkit.profgen_programs import PROBE_FLAGS, record_samples
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.pseudo.support import (
    CASES_DIRECTORY,
    FULL_CONTEXT_OPTIONS,
    NO_PREINLINER,
    OUTLINING_FLAGS,
    build_coroutine,
    build_with_probes,
    generate_both_profiles,
    get_clang,
    get_error_message,
    parse_totals,
    run_profgen,
)


def create_repaired_copy(program, directory):
    """Repair and check `program`. The copy is named `program`, to match the mmap events of the samples."""
    repaired_path = directory / "repaired/program"
    repaired_path.parent.mkdir()
    run_probelink("pseudo", "repair", program, "-o", repaired_path)
    run_probelink("pseudo", "check", repaired_path)
    return repaired_path


def list_probes_without_guids(probed_file):
    return [(probe.address, probe.number, probe.type) for probe in probed_file.probes()]


def test_check_reports_the_coroutine_and_the_compiler_version(coroutine_directory):
    result = run_probelink("pseudo", "check", coroutine_directory / "program", check=False)
    assert result.returncode == 1
    assert "_Z7collatzl.resume of collatz(long) has no descriptor: split from a coroutine" in result.stdout
    assert "_Z7collatzl.destroy" in result.stdout and "built by clang version 21" in result.stdout


def test_repair_does_not_modify_clang_22_output(tmp_path):
    program = build_coroutine(tmp_path, clang_version=22)
    assert create_repaired_copy(program, tmp_path).read_bytes() == program.read_bytes()


def test_repair_changes_only_guids(tmp_path, coroutine_directory):
    program = coroutine_directory / "program"
    repaired_path = create_repaired_copy(program, tmp_path)
    original_file, repaired_file = ProbedFile(program), ProbedFile(repaired_path)
    assert list_probes_without_guids(original_file) == list_probes_without_guids(repaired_file)
    section_pairs = zip(original_file.binary.sections, repaired_file.binary.sections, strict=True)
    assert [old_section.name for old_section, new_section in section_pairs if old_section != new_section] == [
        ".pseudo_probe"
    ]
    run(get_llvm_tool("llvm-strip"), repaired_path)
    assert run(repaired_path).stdout == run(program).stdout


def test_repairing_before_or_after_linking_gives_the_same_probes(tmp_path, coroutine_directory):
    run_probelink("pseudo", "repair", coroutine_directory / "coroutine.o", "-o", tmp_path / "repaired.o")
    run(get_llvm_tool("clang++"), tmp_path / "repaired.o", "-o", tmp_path / "linked")
    expected = ProbedFile(create_repaired_copy(coroutine_directory / "program", tmp_path))
    assert list(ProbedFile(tmp_path / "linked").probes()) == list(expected.probes())


@pytest.mark.parametrize("script_name", ["flat.perf", "stacks.perf"])
def test_llvm_profgen_accepts_the_repaired_coroutine(tmp_path, coroutine_directory, script_name):
    program, script = coroutine_directory / "program", coroutine_directory / script_name
    arguments = ["--binary", program, "--perfscript", script, "-o", tmp_path / "profile"]
    assert run(get_llvm_tool("llvm-profgen"), *arguments, check=False).returncode < 0
    repaired_path = create_repaired_copy(program, tmp_path)
    actual, expected = generate_both_profiles(tmp_path, repaired_path, script, NO_PREINLINER)
    assert actual == expected
    assert run_profgen(program, script).stdout == run_profgen(repaired_path, script).stdout


def test_resume_function_samples_are_attributed_to_the_coroutine(coroutine_directory):
    profile = run_profgen(coroutine_directory / "program", coroutine_directory / "flat.perf").stdout
    assert profile.startswith("_Z7collatzl:") and ".resume" not in profile
    assert re.search(r"\n \d+: _ZL4stepl\.__uniq\.\d+:[1-9]", profile)


@pytest.mark.parametrize(
    "case, outlined_name, flag",
    [("cold_split", "f.cold.1", "-hot-cold-split"), ("partial_inlining", "f.1.extracted", "-enable-partial-inlining")],
)
def test_outlined_code_is_attributed_to_the_original_function(tmp_path, case, outlined_name, flag):
    program = build_with_probes(tmp_path / "program", f"{case}.c", *OUTLINING_FLAGS[case])
    result = run_probelink("pseudo", "check", program, check=False)
    assert result.returncode == 1 and re.search(f"{outlined_name} of f has no descriptor: .*{flag}", result.stdout)

    record_samples(program, period=29)
    profile = run_profgen(program, tmp_path / "flat.perf").stdout
    assert set(parse_totals(profile)) <= {"main", "f", "read_value", "log_error"}
    call_sites = re.findall(r" read_value:[1-9]", re.search(r"^f:.*\n( .*\n)+", profile, re.MULTILINE)[0])
    assert len(call_sites) >= 4  # At most one call site is outside the outlined code
    actual, expected = generate_both_profiles(tmp_path, create_repaired_copy(program, tmp_path), tmp_path / "flat.perf")
    assert parse_totals("\n".join(expected)).items() <= parse_totals("\n".join(actual)).items()
    # llvm-profgen skips outlined code if the original function has no out-of-line samples.
    assert actual == expected or case == "partial_inlining"

    (tmp_path / "profile").write_text(profile)
    flags = [*PROBE_FLAGS, f"-fprofile-sample-use={tmp_path}/profile", "-mllvm", "-report-profile-staleness"]
    report = run(get_llvm_tool("clang"), *flags, "-c", CASES_DIRECTORY / f"{case}.c", "-o", "/dev/null").stderr
    assert re.search(r"\(0/[1-9]\d*\) of functions' profile are invalid", report)


def test_call_to_outlined_code_preserves_the_calling_context(tmp_path):
    program = build_with_probes(tmp_path / "program", "cold_split.c", *OUTLINING_FLAGS["cold_split"])
    record_samples(program, period=29)
    contexts = parse_totals(run_profgen(program, tmp_path / "stacks.perf", *FULL_CONTEXT_OPTIONS).stdout)
    cold_contexts = [context for context in contexts if context.endswith("log_error]")]
    assert cold_contexts and all(
        re.fullmatch(r"\[main:\d+ @ f:\d+ @ log_error\]", context) for context in cold_contexts
    )


def test_repair_preserves_the_size_of_a_macho_object(tmp_path):
    object_path = tmp_path / "a.o"
    flags = ["-target", "arm64-apple-macos13", *PROBE_FLAGS, *OUTLINING_FLAGS["cold_split"]]
    run(get_clang(23), *flags, "-c", CASES_DIRECTORY / "cold_split.c", "-o", object_path)
    assert "f.cold.1 of f" in run_probelink("pseudo", "check", object_path, check=False).stdout
    assert create_repaired_copy(object_path, tmp_path).stat().st_size == object_path.stat().st_size


def test_function_without_a_descriptor_is_reported_and_omitted(tmp_path, driver_directory):
    probed_file = ProbedFile(driver_directory / "program")
    encoded_guid = probed_file.find_owner_guid("sum_digits").to_bytes(8, "little")
    section = probed_file.binary.find_section(".pseudo_probe_desc")
    image = bytearray(probed_file.binary.data)
    image[image.index(encoded_guid, section.offset)] ^= 1
    (program := tmp_path / "program").write_bytes(image)
    assert "sum_digits has no descriptor" in run_probelink("pseudo", "check", program, check=False).stdout
    repair_result = run_probelink("pseudo", "repair", program, "-o", tmp_path / "repaired", check=False)
    assert "original function is unknown" in get_error_message(repair_result)
    result = run_profgen(program, driver_directory / "flat.perf")
    totals = parse_totals(result.stdout)
    assert "are omitted" in result.stderr and "run_case" in totals and "sum_digits" not in totals
