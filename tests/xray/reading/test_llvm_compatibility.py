"""For valid logs, the commands accept llvm-xray's options and produce the same output."""

import json
import random
import re

import pytest

from tests.xray.reading.support import ENTER, EXIT, run_llvm_xray, run_xray, write_basic_log

ORDERED_OUTPUT_COMMANDS = [
    "account",
    "account -format=csv -sort=sum -sortorder=dsc -top=3",
    "account -f csv -s max -r asc -k -d",
    "account -f csv --recursive-calls-only",
    "stack",
    "stack -per-thread-stacks",
    "stack --aggregate-threads",
    "stack -all-stacks -stack-format=flame -aggregation-type=count",
    "convert -f yaml",
    "convert -output-format=yaml -symbolize -no-demangle -sort=false",
]
# llvm-xray prints edges and threads in hash table order.
UNORDERED_OUTPUT_COMMANDS = [
    "graph",
    "graph -e count -c sum -v 99p -b med",
    "graph -edge-label=90p -color-edges=max -vertex-label=min",
]


def sort_lines(text):
    return sorted(text.split("\n"))


@pytest.mark.parametrize("command", ORDERED_OUTPUT_COMMANDS + UNORDERED_OUTPUT_COMMANDS)
def test_output_matches_llvm_xray(record_scenario, command):
    arguments = [*command.split(), *record_scenario("make_nested_calls", "basic").arguments]
    normalize = str.splitlines if command in ORDERED_OUTPUT_COMMANDS else sort_lines
    result = run_xray(*arguments)
    assert normalize(result.stdout) == normalize(run_llvm_xray(*arguments).stdout)
    assert result.stderr == ""


@pytest.mark.parametrize("command", ["account -f csv", "stack", "graph -e sum -v sum"])
def test_statistics_with_detached_tail_calls_match_llvm_xray(record_scenario, command):
    arguments = [*command.split(), *record_scenario("make_tail_calls", "basic").arguments]
    detach_options = [] if command.startswith("account") else ["--tail-calls=detach"]
    assert sort_lines(run_xray(*arguments, *detach_options).stdout) == sort_lines(run_llvm_xray(*arguments).stdout)


@pytest.mark.parametrize("log_format", ["basic", "fdr"])
@pytest.mark.parametrize("scenario", ["log_payloads", "spawn_threads", "make_tail_calls"])
def test_yaml_events_match_llvm_xray(record_scenario, scenario, log_format):
    arguments = ["convert", "-f", "yaml", "-y", *record_scenario(scenario, log_format).arguments]
    actual, expected = run_xray(*arguments).stdout, run_llvm_xray(*arguments).stdout
    assert re.findall(r"tsc: \d+", actual) == re.findall(r"tsc: \d+", expected)
    assert sort_lines(actual) == sort_lines(expected)


def test_multithreaded_call_counts_match_llvm_xray(record_scenario):
    recording = record_scenario("spawn_threads", "basic")
    command = ["stack", "--all-stacks", "--stack-format=flame", "--aggregation-type=count", *recording.arguments]
    for arguments in (command, [*command, "--aggregate-threads"]):
        assert sort_lines(run_xray(*arguments).stdout) == sort_lines(run_llvm_xray(*arguments).stdout)


def test_trace_events_match_llvm_xray_except_for_time_origin(record_scenario):
    arguments = ["convert", "-f", "trace_event", "-y", *record_scenario("make_nested_calls", "basic").arguments]
    actual, expected = json.loads(run_xray(*arguments).stdout), json.loads(run_llvm_xray(*arguments).stdout)
    origin_microseconds = int(actual.pop("otherData")["origin_seconds"]) * 1e6
    for actual_event, expected_event in zip(actual["traceEvents"], expected["traceEvents"], strict=True):
        actual_timestamp = float(actual_event.pop("ts")) + origin_microseconds
        assert actual_timestamp == pytest.approx(float(expected_event.pop("ts")), abs=1, rel=0)
    assert actual == expected


def generate_thread_events(rng, thread_id, call_count):
    """Yield the events of `call_count` random, properly nested calls."""
    ticks, stack = rng.randrange(1, 10**6), []
    while call_count or stack:
        ticks += rng.choice([0, 1, rng.randrange(100), rng.randrange(2 * thread_id)])
        if call_count and (not stack or (len(stack) < 8 and rng.random() < 0.5)):
            stack.append(rng.randint(1, 400))
            call_count -= 1
            yield ENTER, stack[-1], ticks, thread_id
        else:
            yield EXIT, stack.pop(), ticks, thread_id


@pytest.mark.parametrize("seed", range(3))
def test_random_multibatch_log_matches_llvm_xray(tmp_path, seed):
    rng = random.Random(seed)
    queues = [list(generate_thread_events(rng, thread_id, rng.choice([5, 3000, 20000]))) for thread_id in range(1, 12)]
    events = [(ENTER, 1, 1, 99), (EXIT, 1, 2, 99)]  # llvm-xray rejects any event that is earlier than the first
    while queues := [queue for queue in queues if queue]:
        queue, event_count = rng.choice(queues), rng.choice([1, 30, 1024, 9000])
        events += queue[:event_count]
        del queue[:event_count]
    log_path = write_basic_log(tmp_path / "log", events, frequency=2_400_000_001)
    for command in ("convert -f raw", "account -f csv"):
        arguments = [*command.split(), log_path]
        assert run_xray(*arguments, text=False).stdout == run_llvm_xray(*arguments, text=False).stdout
    assert sort_lines(run_xray("graph", "-e99p", log_path).stdout) == sort_lines(
        run_llvm_xray("graph", "-e=99p", log_path).stdout
    )


@pytest.mark.parametrize("log_format", ["basic", "fdr", "native"])
@pytest.mark.parametrize(
    "command",
    [
        "account",
        "stack",
        "graph -e med",
        "report",
        "convert -f yaml",
        "convert -f trace_event",
        "convert -f perfetto",
        "convert",
    ],
)
def test_uncompiled_kernels_produce_identical_output(record_scenario, uncompiled, command, log_format):
    scenario = "log_payloads" if "convert" in command else "catch_exceptions"
    arguments = [*command.split(), *record_scenario(scenario, log_format).arguments]
    assert run_xray(*arguments, source=uncompiled, text=False).stdout == run_xray(*arguments, text=False).stdout
