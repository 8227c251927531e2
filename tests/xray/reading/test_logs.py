"""Reads each log format from complete, truncated, unusual and corrupt files."""

import shutil
import struct
import tracemalloc

import pytest
import yaml

from probelink.errors import ProbelinkError
from probelink.formats.xray_log import CHUNKS_OFFSET
from probelink.xray.account import account
from probelink.xray.convert import OUTPUT_FORMATS, convert
from probelink.xray.first_calls import first_call_traces, is_xray_log
from probelink.xray.reading.trace import Trace
from probelink.xray.report import report
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes
from testkit.tools import get_llvm_tool, run
from tests.xray.reading.support import (
    ENTER,
    ENTER_WITH_ARGUMENT,
    EXIT,
    FILE_HEADER_SIZE,
    MODE_BASIC,
    MODE_FDR,
    TAIL_EXIT,
    pack_file_header,
    parse_call_counts,
    read_folded_stacks,
    run_llvm_xray,
    run_xray,
    write_basic_log,
)

FIB_22_CALL_COUNTS = {"compute_fib_22": 1, "fib": 57313}

# The size and the type codes of FDR metadata records.
METADATA_RECORD_SIZE = 16
NEW_BUFFER, END_OF_BUFFER, NEW_CPU, TSC_WRAP, WALL_TIME = range(5)
CUSTOM_EVENT, CALL_ARGUMENT, BUFFER_EXTENTS, TYPED_EVENT, PROCESS_ID = range(5, 10)

YAML_STYLES = {
    "unchanged": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
    "comments": lambda text: "# a trace\n" + text.replace(" }\n", " } # kind: note\n").removesuffix("\n...\n"),
    "block style": lambda text: yaml.safe_dump(yaml.safe_load(text)),
    "wrapped": lambda text: text.replace(", cpu", ",\n      cpu"),
}


def record_in_format(record_scenario, scenario, log_format, directory):
    """Return a `Recording` of `scenario`. For the "yaml" format, llvm-xray converts the FDR log into `directory`."""
    if log_format != "yaml":
        return record_scenario(scenario, log_format)
    fdr_recording = record_scenario(scenario, "fdr")
    run_llvm_xray("convert", "-f", "yaml", "-y", *fdr_recording.arguments, "-o", directory / "log.yaml")
    return fdr_recording._replace(log=directory / "log.yaml")


def pack_metadata_record(metadata_type, body_format="", *fields):
    return struct.pack("<B" + body_format, metadata_type << 1 | 1, *fields).ljust(METADATA_RECORD_SIZE, b"\0")


def pack_function_record(kind, function_id, delta_ticks):
    return struct.pack("<II", function_id << 4 | kind << 1, delta_ticks)


def pack_fdr_buffer(records):
    return pack_metadata_record(BUFFER_EXTENTS, "Q", len(records)) + records


@pytest.mark.parametrize("log_format", ["basic", "fdr", "yaml", "native"])
def test_complete_log_has_exact_counts_and_truncated_log_warns(record_scenario, tmp_path, log_format):
    recording = record_in_format(record_scenario, "compute_fib_22", log_format, tmp_path)
    result = run_xray("account", *recording.arguments)
    assert (parse_call_counts(result.stdout), result.stderr) == (FIB_22_CALL_COUNTS, "")

    (tmp_path / "prefix").write_bytes(recording.log.read_bytes()[: CHUNKS_OFFSET + 100_001])
    result = run_xray("account", *recording._replace(log=tmp_path / "prefix").arguments)
    assert "prefix: the log is truncated" in result.stderr
    call_counts = parse_call_counts(result.stdout)
    assert call_counts["compute_fib_22"] == 1
    assert 1000 < call_counts["fib"] < FIB_22_CALL_COUNTS["fib"]


def test_fdr_buffers_are_sorted_by_timestamp(record_scenario, tmp_path):
    recording = record_scenario("compute_fib_22", "fdr")
    contents, buffers, offset = recording.log.read_bytes(), [], FILE_HEADER_SIZE
    while offset < len(contents):
        buffer_size = METADATA_RECORD_SIZE + int.from_bytes(contents[offset + 1 : offset + 9], "little")
        buffers.append(contents[offset : offset + buffer_size])
        offset += buffer_size
    assert len(buffers) > 32
    (tmp_path / "rotated").write_bytes(contents[:FILE_HEADER_SIZE] + b"".join(buffers[50:] + buffers[:50]))
    expected = read_folded_stacks(*record_scenario("compute_fib_22", "native").arguments)
    assert read_folded_stacks("-m", recording.program, tmp_path / "rotated") == expected


def build_fdr_log(version):
    """Return an FDR log with one buffer that holds every record type that `version` supports."""
    fixed_buffer_size = 256
    records = pack_metadata_record(NEW_BUFFER, "i", 9) + pack_metadata_record(WALL_TIME, "QI", 1, 2)
    if version >= 3:
        records += pack_metadata_record(PROCESS_ID, "i", 8)
    records += pack_metadata_record(NEW_CPU, "HQ", 3, 500) + pack_function_record(ENTER, 5, 0)
    records += pack_metadata_record(TSC_WRAP, "Q", 1 << 40)
    records += pack_function_record(ENTER_WITH_ARGUMENT, 6, 7) + pack_metadata_record(CALL_ARGUMENT, "Q", 99)
    if version == 5:
        records += pack_metadata_record(CUSTOM_EVENT, "ii", 2, 3) + b"hi"
        records += pack_metadata_record(TYPED_EVENT, "iiH", 3, 4, 77) + b"you"
    elif version == 4:
        records += pack_metadata_record(CUSTOM_EVENT, "iQH", 2, (1 << 40) + 9, 3) + b"hi"
    records += pack_function_record(EXIT, 6, 11) + pack_function_record(TAIL_EXIT, 5, 13)
    if version == 1:
        buffer = (records + pack_metadata_record(END_OF_BUFFER)).ljust(fixed_buffer_size, b"\0")
    else:
        buffer = pack_fdr_buffer(records)
    return pack_file_header(version, MODE_FDR, 1000, fixed_buffer_size) + buffer


@pytest.mark.parametrize("version", range(1, 6))
def test_each_fdr_version_decodes_as_in_llvm_xray(tmp_path, version):
    log_path = tmp_path / "log"
    log_path.write_bytes(build_fdr_log(version))
    actual = yaml.safe_load(run_xray("convert", "-f", "yaml", log_path).stdout)
    expected = yaml.safe_load(run_llvm_xray("convert", "-f", "yaml", log_path).stdout)
    for record in expected["records"]:  # llvm-xray repeats a typed event's type in the records that follow it
        if record["kind"] != "typed-event":
            record["type"] = 0
    assert actual == expected


@pytest.mark.parametrize("style", YAML_STYLES)
def test_yaml_log_round_trips_in_each_style(record_scenario, tmp_path, style):
    yaml_text = run_llvm_xray("convert", "-f", "yaml", record_scenario("log_payloads", "fdr").log).stdout
    (tmp_path / "log").write_bytes(YAML_STYLES[style](yaml_text).encode())
    result = run_xray("convert", "-f", "yaml", tmp_path / "log")
    assert (result.stdout, result.stderr) == (yaml_text, "")


def test_yaml_error_reports_line_number(record_scenario, tmp_path):
    yaml_text = run_llvm_xray("convert", "-f", "yaml", record_scenario("log_payloads", "fdr").log).stdout
    (tmp_path / "log").write_text(yaml_text.replace("kind: custom-event", "kind: invalid"))
    result = run_xray("account", tmp_path / "log", check=False)
    assert "log: line 11: unknown key or event kind at 'invalid, tsc: " in result.stderr


def test_log_without_events_warns_in_every_command(tmp_path):
    log_path = write_basic_log(tmp_path / "log", [])
    for command in ("account", "stack", "graph", "report", *(f"convert -f {name}" for name in OUTPUT_FORMATS)):
        assert (
            run_xray(*command.split(), log_path).stderr
            == f"probelink: warning: {log_path}: the log contains no events\n"
        )


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (b"", "the file is empty"),
        (b"some text\n" * 9, "not an XRay log"),
        (
            pack_file_header(3, MODE_BASIC, 1) + b"\7" * 32,
            "the record at offset 32 is neither an event nor an argument",
        ),
        (pack_file_header(5, MODE_FDR, 1) + b"\7" * 32, "expected a BufferExtents record at offset 32"),
    ],
)
def test_invalid_log_leaves_output_file_unchanged(tmp_path, contents, expected_message):
    log_path, output_path = tmp_path / "log", tmp_path / "output"
    log_path.write_bytes(contents)
    output_path.write_text("previous contents")
    result = run_xray("convert", log_path, "-o", output_path, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith(f"probelink: error: {log_path}: {expected_message}")
    assert output_path.read_text() == "previous contents"


def test_input_file_is_not_overwritten(tmp_path):
    log_path = write_basic_log(tmp_path / "log", [(ENTER, 1, 1), (EXIT, 1, 2)])
    assert "would be overwritten" in run_xray("account", log_path, "-o", log_path, check=False).stderr
    assert is_xray_log(log_path)


def test_ring_buffer_log_retains_outer_frames(record_scenario, tmp_path):
    complete_recording, ring_log_path = record_scenario("compute_fib_26", "native"), tmp_path / "log"
    run_xray("record", "-o", ring_log_path, "--keep-last", "1", "--", complete_recording.program, "compute_fib_26")
    stacks = read_folded_stacks(ring_log_path)
    assert stacks["compute_fib_26"] == 0
    assert 50_000 < sum(stacks.values()) < 200_000
    assert set(stacks) <= set(read_folded_stacks(complete_recording.log))
    assert "only the most recent events" in run_xray("account", ring_log_path).stderr
    run_xray("convert", ring_log_path, "-o", tmp_path / "basic")
    assert sum(parse_call_counts(run_llvm_xray("account", tmp_path / "basic").stdout).values()) == sum(stacks.values())


def test_changed_binary_is_detected_and_instr_map_replaces_it(record_scenario, tmp_path):
    traced_build = record_scenario("make_nested_calls", "native").program
    other_build = record_scenario("make_nested_calls", "basic").program
    log_path, program = tmp_path / "log", shutil.copy(traced_build, tmp_path / "copy")
    run_xray("record", "-o", log_path, "--", program, "make_nested_calls")
    shutil.copy(other_build, program)
    result = run_xray("account", log_path)
    assert "copy: has changed since it was traced" in result.stderr
    assert "fib" not in result.stdout
    result = run_xray("account", log_path, "-m", traced_build)
    assert (parse_call_counts(result.stdout)["fib"], result.stderr) == (1973, "")
    assert "does not match any binary" in run_xray("account", log_path, "-m", other_build, check=False).stderr


def test_first_call_traces_lists_symbols_per_process(record_scenario):
    fork_log = record_scenario("fork_child", "native").log
    assert first_call_traces(fork_log) == [["fork_child", "leaf"], ["fork_child", "sibling"]]
    log_path, program, _ = record_scenario("make_nested_calls", "basic")
    assert first_call_traces(log_path, [program]) == [["make_nested_calls", "fib", "_ZN8TemplateIiE7recurseEi", "leaf"]]
    assert is_xray_log(log_path) and not is_xray_log(program)
    with pytest.raises(ProbelinkError, match="needs a binary"):
        first_call_traces(log_path)


@pytest.mark.parametrize("debug_flags", ["-gdwarf-4", "-gdwarf-5", "-g -gdwarf64", "-g -gz=zlib"])
def test_source_locations_are_read_from_dwarf(tmp_path, debug_flags):
    (tmp_path / "a.c").write_text('\n\nint one(void) { return 1; }\n#line 70 "in/b.h"\nint main(void) { return 0; }')
    flags = ["-fxray-instrument", "-fxray-instruction-threshold=1", *debug_flags.split()]
    run(get_llvm_tool("clang"), *flags, "a.c", cwd=tmp_path)
    log_path = write_basic_log(tmp_path / "log", [(ENTER, 2, 1), (ENTER, 1, 2), (EXIT, 1, 3), (EXIT, 2, 4)])
    assert [row.location for row in account(Trace(log_path, [tmp_path / "a.out"]))] == ["a.c:3:0", "b.h:70:0"]


@pytest.mark.parametrize("log_format", ["basic", "fdr", "yaml", "native"])
def test_fuzzed_log_is_read_or_rejected(record_scenario, tmp_path, log_format):
    original_bytes = record_in_format(record_scenario, "log_payloads", log_format, tmp_path).log.read_bytes()
    # Most of a native log is unused space, so only its header and its first chunk are fuzzed.
    ranges = [(0, 400), (CHUNKS_OFFSET, CHUNKS_OFFSET + 200)] if log_format == "native" else [(0, len(original_bytes))]
    fuzzed_path = tmp_path / "fuzzed"
    outcomes = set()
    for seed in range(FUZZ_RUNS):
        start, end = ranges[seed % len(ranges)]
        fuzzed_bytes = corrupt_bytes(original_bytes[start:end], seed)
        is_truncated = len(fuzzed_bytes) != end - start
        suffix = b"" if is_truncated else original_bytes[end : CHUNKS_OFFSET + 16384]
        fuzzed_path.write_bytes(original_bytes[:start] + fuzzed_bytes + suffix)
        try:
            trace = Trace(fuzzed_path)
            chunks = convert(trace, OUTPUT_FORMATS[seed // 2 % 4]) if seed % 3 else [report(trace)]
            outcomes.add("read" if sum(map(len, chunks)) else "empty output")
        except ProbelinkError as error:
            assert str(error).startswith(str(fuzzed_path))
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}


def test_peak_memory_is_independent_of_batch_count(tmp_path):
    def measure_peak_memory(buffer_count):
        records = pack_metadata_record(NEW_BUFFER, "i", 9) + pack_metadata_record(NEW_CPU, "HQ", 0, 1)
        records += pack_function_record(ENTER, 1, 1) + pack_function_record(EXIT, 1, 1)
        (tmp_path / "log").write_bytes(pack_file_header(5, MODE_FDR, 1000) + pack_fdr_buffer(records) * buffer_count)
        trace = Trace(tmp_path / "log")
        tracemalloc.start()
        report(trace)
        peak_size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_size

    assert measure_peak_memory(2000) - measure_peak_memory(100) < 200_000
