"""Other tools can read the exported formats: Perfetto's schema, llvm-xray, Graphviz, and JSON, CSV and YAML parsers."""

import csv
import json
from collections import Counter
from fractions import Fraction

import pytest
import yaml
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from testkit.tools import run
from tests.xray.reading.support import (
    ENTER,
    EXIT,
    parse_call_counts,
    read_folded_stacks,
    run_llvm_xray,
    run_xray,
    write_basic_log,
    write_yaml_map,
)

NAME_WITH_METACHARACTERS = "a\"b\\ <i>{x|y}; 'é' #"


def convert_to_perfetto_packets(*arguments):
    """Run `convert -f perfetto`, check that the schema has every field of the output, and return the packets."""
    encoded_trace = run_xray("convert", "-f", "perfetto", *arguments, text=False).stdout
    trace = Trace.FromString(encoded_trace)
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == len(encoded_trace)
    assert trace.packet[0].sequence_flags == trace.packet[0].SEQ_INCREMENTAL_STATE_CLEARED
    return trace.packet


@pytest.mark.parametrize("log_format", ["basic", "native"])
def test_perfetto_slices_match_folded_stacks(record_scenario, log_format):
    recording = record_scenario("spawn_threads", log_format)
    names_by_iid, stacks_by_track, call_counts, timestamps = {}, {}, Counter(), []
    for packet in convert_to_perfetto_packets(*recording.arguments):
        names_by_iid |= {entry.iid: entry.name for entry in packet.interned_data.event_names}
        if packet.HasField("track_descriptor"):
            assert packet.track_descriptor.thread.pid and packet.track_descriptor.thread.tid
            stacks_by_track[packet.track_descriptor.uuid] = []
        event = packet.track_event
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stacks_by_track[event.track_uuid].append(names_by_iid[event.name_iid])
            call_counts[" ".join(stacks_by_track[event.track_uuid])] += 1
            timestamps.append(packet.timestamp)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            stacks_by_track[event.track_uuid].pop()
    assert call_counts == read_folded_stacks(*recording.arguments)
    assert list(stacks_by_track.values()) == [[]] * 4
    assert timestamps == sorted(timestamps)


@pytest.mark.parametrize("log_format", ["fdr", "native"])
def test_perfetto_annotations_hold_arguments_and_payloads(record_scenario, log_format):
    annotations = [
        (annotation.name, annotation.uint_value or annotation.string_value)
        for packet in convert_to_perfetto_packets(*record_scenario("log_payloads", log_format).arguments)
        for annotation in packet.track_event.debug_annotations
    ]
    assert annotations == [("argument", 42), ("data", "it's\n"), ("argument", 2**64 - 1), ("data", "it's\n")]


@pytest.mark.parametrize("frequency", [10**9, 2_899_999_873, 19_200_000])
def test_large_timestamps_retain_nanosecond_precision(tmp_path, frequency):
    start_ticks = 1_799_038_703_312_207_327 // 10**9 * min(frequency, 10**9) + 12345
    ticks = [start_ticks, start_ticks + 1, start_ticks + 7, start_ticks + 3600 * frequency + 11]
    log_path = write_basic_log(
        tmp_path / "log", zip([ENTER, ENTER, EXIT, EXIT], [1, 2, 2, 1], ticks, strict=True), frequency
    )
    expected_seconds = [Fraction(tick, frequency) - start_ticks // frequency for tick in ticks]

    events = json.loads(run_xray("convert", "-f", "trace_event", log_path).stdout)["traceEvents"]
    tenths_of_nanoseconds = [round(float(event["ts"]) * 10**4) for event in events]
    assert tenths_of_nanoseconds == [int(seconds * 10**10) for seconds in expected_seconds]

    nanoseconds = [
        packet.timestamp for packet in convert_to_perfetto_packets(log_path) if packet.HasField("track_event")
    ]
    assert nanoseconds == [int(seconds * 10**9) for seconds in expected_seconds]


@pytest.mark.parametrize("log_format", ["fdr", "native"])
def test_llvm_xray_reads_converted_basic_log(record_scenario, tmp_path, log_format):
    recording = record_scenario("compute_fib_22", log_format)
    run_xray("convert", "-f", "raw", recording.log, "-o", tmp_path / "basic")
    llvm_arguments = ["-m", recording.program, tmp_path / "basic"]
    llvm_csv = run_llvm_xray("account", "-f", "csv", *llvm_arguments).stdout
    assert llvm_csv == run_xray("account", "-f", "csv", *recording.arguments).stdout
    assert parse_call_counts(run_llvm_xray("account", *llvm_arguments).stdout) == {"compute_fib_22": 1, "fib": 57313}


def test_basic_log_retains_arguments_and_warns_about_omitted_events(record_scenario, tmp_path):
    result = run_xray("convert", record_scenario("log_payloads", "native").log, "-o", tmp_path / "basic")
    assert "custom and typed events are omitted" in result.stderr
    records = yaml.safe_load(run_llvm_xray("convert", "-f", "yaml", tmp_path / "basic").stdout)["records"]
    assert [record["args"] for record in records if "args" in record] == [[42], [2**64 - 1]]


def test_function_names_are_escaped_in_every_text_format(tmp_path):
    map_path = write_yaml_map(tmp_path / "map", NAME_WITH_METACHARACTERS)
    arguments = ["-m", map_path, write_basic_log(tmp_path / "log", [(ENTER, 1, 1), (EXIT, 1, 2)])]
    csv_rows = csv.DictReader(run_xray("account", "-f", "csv", *arguments).stdout.splitlines())
    assert next(csv_rows)["function"] == NAME_WITH_METACHARACTERS
    json_trace = json.loads(run_xray("convert", "-y", "-f", "trace_event", *arguments).stdout)
    assert json_trace["traceEvents"][0]["name"] == NAME_WITH_METACHARACTERS
    yaml_log = yaml.safe_load(run_xray("convert", "-y", "-f", "yaml", *arguments).stdout)
    assert yaml_log["records"][0]["function"] == NAME_WITH_METACHARACTERS
    assert run_xray("stack", "--all", *arguments).stdout.count(";") == 2
    for vertex_label in ("none", "count"):
        layout = json.loads(run("dot", "-Tjson", input=run_xray("graph", "-v", vertex_label, *arguments).stdout).stdout)
        assert NAME_WITH_METACHARACTERS in [operation.get("text") for operation in layout["objects"][1]["_ldraw_"]]
