"""Tests the parsing of each sample input format, and the diagnostics for invalid input."""

import random
import re
import shutil

import pytest

from probelink.errors import ProbelinkError
from probelink.formats.binary import open_binary
from probelink.formats.sample_profile.extbinary import encode_extbinary
from probelink.formats.sample_profile.text import encode_text
from probelink.pseudo.profgen import Options, build_profile, read_samples
from testkit.branch_samples import format_mmap_event
from testkit.profgen_programs import PROBE_FLAGS
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.pseudo.support import (
    CASES_DIRECTORY,
    FUZZ_RUN_COUNT,
    build_with_probes,
    corrupt_range,
    get_error_message,
    parse_totals,
    run_profgen,
)

TEXT_VARIANTS = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "BOM": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: b"\n\n" + text.replace(b" \n", b" \n\n\n") + b"\n\n",
    "trailing spaces": lambda text: text.replace(b"\n", b"  \n"),
    "no trailing spaces": lambda text: text.replace(b" \n", b"\n"),
    "expanded tabs": lambda text: text.expandtabs(),
    "header": lambda text: b"# ========\n# captured on : Monday\n#\n" + text,
}
PIE_LOAD_ADDRESS = 0x40_0000_0000  # qemu loads a position-independent executable at this address.


@pytest.fixture
def program(driver_directory):
    return driver_directory / "program"


@pytest.fixture
def flat_script(driver_directory):
    return driver_directory / "flat.perf"


@pytest.fixture
def stack_script(driver_directory):
    return driver_directory / "stacks.perf"


def generate_text_profile(program, *scripts, **options):
    return encode_text(build_profile(read_samples(program, perf_scripts=scripts, options=Options(**options)))).decode()


def write_input(directory, contents, name="script"):
    (directory / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return directory / name


def slide_addresses(text, slide):
    """Return the script `text` with `slide` added to every address in qemu's load region."""
    return re.sub(r"(?<![0-9a-f])40[0-9a-f]{8}\b", lambda match: f"{int(match[0], 16) + slide:x}", text)


@pytest.mark.parametrize("script_name", ["flat.perf", "stacks.perf"])
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_whitespace_bom_and_comments_do_not_change_the_profile(tmp_path, program, script_name, variant):
    original_script = program.with_name(script_name)
    script = write_input(tmp_path, TEXT_VARIANTS[variant](original_script.read_bytes()))
    assert not read_samples(program, perf_scripts=[script]).warnings
    assert generate_text_profile(program, script) == generate_text_profile(program, original_script)


def test_multiple_files_piped_input_and_repeat_counts_are_summed(tmp_path, program, flat_script):
    text = flat_script.read_text()
    single_totals = parse_totals(generate_text_profile(program, flat_script))
    doubled_profile = run_profgen(program, flat_script, "--perfscript", flat_script).stdout
    assert parse_totals(doubled_profile) == {name: 2 * total for name, total in single_totals.items()}
    assert run_profgen(program, "/dev/stdin", input=text * 2).stdout == doubled_profile
    assert generate_text_profile(program, write_input(tmp_path, re.sub(r"(?m)^ ", "2\n ", text))) == doubled_profile


def test_interleaved_processes_with_different_load_addresses_are_summed(tmp_path, program, flat_script):
    first_text = flat_script.read_text()
    second_text = slide_addresses(first_text, 0x7F00_0000_0000).replace(" 1/1:", " 2/2:")
    line_pairs = zip(first_text.splitlines(keepends=True), second_text.splitlines(keepends=True), strict=True)
    script = write_input(tmp_path, "".join(line for pair in line_pairs for line in pair))
    assert generate_text_profile(program, script) == generate_text_profile(program, flat_script, flat_script)
    assert generate_text_profile(program, script, pid=2) == generate_text_profile(program, flat_script)


def test_frames_printed_as_file_offsets_are_resolved(tmp_path, program, stack_script):
    original_text = stack_script.read_text()
    text = re.sub(r"\t +400000([0-9a-f]{4})\n", r"\t\1\n", original_text)
    assert text != original_text
    assert generate_text_profile(program, write_input(tmp_path, text)) == generate_text_profile(program, stack_script)


def test_truncated_script_uses_the_complete_branch_records(tmp_path, program, flat_script):
    text = flat_script.read_text()
    record_end = text.rindex("/0 ", 0, len(text) * 3 // 4) + len("/0 ")
    result = run_profgen(program, write_input(tmp_path, text[: record_end + 20]))
    assert "the last line is truncated" in result.stderr
    assert result.stdout == generate_text_profile(program, write_input(tmp_path, text[:record_end] + "\n"))


def test_samples_from_a_different_binary_are_rejected(tmp_path, program, flat_script, lua_directory):
    (output_path := tmp_path / "profile").write_text("original contents")
    result = run_profgen(lua_directory / "program", flat_script, "-o", output_path, check=False)
    assert "from a different binary" in get_error_message(result) and output_path.read_text() == "original contents"
    rebuilt_program = build_with_probes(tmp_path / "program", "-O1", "library.c", "driver.c")
    assert "a different build" in get_error_message(run_profgen(rebuilt_program, flat_script, check=False))
    renamed_program = shutil.copy(program, tmp_path / "renamed")
    assert "no mmap event maps renamed" in get_error_message(run_profgen(renamed_program, flat_script, check=False))


def test_build_id_in_an_mmap_event_overrides_the_file_name(tmp_path, program, flat_script):
    text, build_id = flat_script.read_text(), open_binary(program).build_id.hex()
    renamed_program = shutil.copy(program, tmp_path / "renamed")
    script = write_input(tmp_path, text.replace("00:00 0 0", f"<{build_id}>", 1))
    assert generate_text_profile(renamed_program, script) == generate_text_profile(program, flat_script)
    with pytest.raises(ProbelinkError, match="had build ID abcdef"):
        generate_text_profile(program, write_input(tmp_path, text.replace("00:00 0 0", "<abcdef>", 1)))


@pytest.mark.parametrize(
    "contents, expected_message",
    [
        pytest.param(b"", "contains no samples", id="empty"),
        pytest.param(
            b"  prog 12 [000] 1.5: 250000 cpu-clock: 401000 main (prog)\n", "-F ip,brstack", id="default fields"
        ),
        pytest.param(b"PERFILE2" + bytes(99), "--perfdata", id="perf.data"),
        pytest.param("   401000\n".encode("utf-16"), "UTF-16", id="UTF-16"),
        pytest.param(b"     55fc1b8c91c0\n", "--show-mmap-events", id="no mmap events"),
        pytest.param(b" 0x1/0x2/" + b"P" * 2_000_000, "longer than", id="oversized sample"),
    ],
)
def test_invalid_script_is_rejected_with_its_cause(tmp_path, program, contents, expected_message):
    with pytest.raises(ProbelinkError, match=f"script: .*{expected_message}"):
        generate_text_profile(program, write_input(tmp_path, contents))


def test_stripped_binary_object_file_and_mixed_sample_kinds_are_rejected(tmp_path, program, flat_script, stack_script):
    run(get_llvm_tool("llvm-objcopy"), "--strip-all-gnu", program, tmp_path / "program")
    with pytest.raises(ProbelinkError, match="pass the unstripped binary"):
        generate_text_profile(tmp_path / "program", flat_script)
    with pytest.raises(ProbelinkError, match="not a linked executable"):
        generate_text_profile(build_with_probes(tmp_path / "a.o", "-c", "library.c"), flat_script)
    with pytest.raises(ProbelinkError, match="--ignore-stack-samples"):
        generate_text_profile(program, flat_script, stack_script)


def test_plain_sample_block_count_is_the_mean_per_instruction(tmp_path, program, uncompiled):
    """With one sample per instruction, every block of a function gets the same count, regardless of its length."""
    listing = run(get_llvm_tool("llvm-objdump"), "--disassemble-symbols=run_case", "--no-show-raw-insn", program).stdout
    offsets = re.findall(r"(?m)^ +(\w+):", listing[: listing.rindex("\tretq") + 1])
    addresses = [PIE_LOAD_ADDRESS + int(offset, 16) for offset in offsets]
    entry_point = next(function.address for function in open_binary(program).functions if function.name == "_start")
    unattributed_addresses = [0xFFFF_FFFF_8100_0000] * 3 + [0x7F00_0000_0000] * 2 + [PIE_LOAD_ADDRESS + entry_point]
    sample_lines = "".join(f" {address:16x}\n" for address in addresses + unattributed_addresses)
    script = write_input(tmp_path, format_mmap_event(PIE_LOAD_ADDRESS, 0x4000, 0, program) + sample_lines)
    result = run_profgen(program, script)
    assert set(re.findall(r"(?m)^ \d+: (\d+)", result.stdout)) == {"100"} and " hash_value:100" in result.stdout
    assert result.stderr.splitlines() == [
        f"probelink: {len(addresses) + 6} plain samples, 6 not attributed",
        "  3 in the kernel",
        "  2 in other files or in stubs",
        "  1 in functions without probes",
    ]
    assert run_profgen(program, script, source=uncompiled).stdout == result.stdout


@pytest.mark.parametrize("record_options", [[], ["-g"]], ids=str)
def test_cpu_clock_perf_data_gives_a_profile_that_clang_accepts(tmp_path, program, record_options):
    perf_data, profile_path = tmp_path / "perf.data", tmp_path / "profile"
    run("perf", "record", "-N", "-e", "cpu-clock:u", *record_options, "-o", perf_data, program, "20000000")
    result = run_probelink("profgen", "--binary", program, "--perfdata", perf_data, "--format=text", "-o", profile_path)
    assert "plain samples" in result.stderr
    assert {"run_case", "sum_digits", "main"} <= parse_totals(profile_path.read_text()).keys()
    flags = [*PROBE_FLAGS, f"-fprofile-sample-use={profile_path}", "-mllvm", "-report-profile-staleness"]
    report = run(get_llvm_tool("clang"), *flags, "-c", "library.c", "-o", "/dev/null", cwd=CASES_DIRECTORY).stderr
    assert re.search(r"\(0/[1-9]\d*\) of functions' profile are invalid", report)
    rebuilt_program = build_with_probes(tmp_path / "program", "-O0", "driver.c", "library.c")
    assert "had build ID" in get_error_message(run_profgen(rebuilt_program, None, "--perfdata", perf_data, check=False))
    assert "perf" in get_error_message(run_profgen(rebuilt_program, None, "--perfdata", profile_path, check=False))


def shorten_script(script):
    """Return the mmap events of `script`, followed by the complete samples in its last 20,000 bytes."""
    text = script.read_bytes()
    return b"".join(re.findall(rb"PERF.*\n", text)) + text[-20_000:].partition(b" \n")[2]


def test_fuzzed_input_gives_a_profile_or_an_error(tmp_path, program, flat_script, stack_script):
    rng, rejected_count = random.Random(2), 0
    inputs = [  # Each entry has the name of a `read_samples` parameter and the contents of the input file.
        ("perf_scripts", shorten_script(flat_script)),
        ("perf_scripts", shorten_script(stack_script)),
        ("unsymbolized_profiles", read_samples(program, perf_scripts=[stack_script]).encode_unsymbolized_profile()),
    ]
    binary = open_binary(program)
    sections = [binary.find_section(name) for name in (".pseudo_probe", ".pseudo_probe_desc", ".text", ".symtab")]
    for _ in range(FUZZ_RUN_COUNT):
        image, (parameter, contents) = binary.data, rng.choice(inputs)
        if rng.random() < 0.5:
            section = rng.choice(sections)
            image = corrupt_range(image, rng, section.offset, section.offset + section.size)
        else:
            contents = corrupt_range(contents, rng, 0, rng.choice([300, None]))[: rng.choice([None, 9000])]
        fuzzed_program, fuzzed_input = write_input(tmp_path, bytes(image), "program"), write_input(tmp_path, contents)
        try:
            samples = read_samples(fuzzed_program, options=Options(threads=1), **{parameter: [fuzzed_input]})
            assert encode_extbinary(build_profile(samples))
        except ProbelinkError:
            rejected_count += 1
    assert 0 < rejected_count < FUZZ_RUN_COUNT
