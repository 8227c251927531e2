"""Tests the recorded call stacks for returns, tail calls, longjmp, exceptions, signals, threads and fork."""

import signal

import pytest

from probelink.demangle import demangle
from tests.xray.recording.targets import (
    AARCH64,
    ALL_TARGETS,
    ARM,
    HEXAGON,
    LIBC_TARGETS,
    X86_64,
    build_program,
    parametrize_targets,
    record_trace,
)


def record_scenario(directory, target, source_name, scenario, **options):
    """Build the test program `source_name`, and record a run of its function `scenario`."""
    return record_trace(directory, target, build_program(target, source_name), scenario, **options)


def get_scenario_path_counts(trace, scenario):
    """Return the call path counts relative to the function `scenario`, and assert that only `main` is outside it."""
    prefix = f"main {scenario} "
    assert {path for path in trace.path_counts if not path.startswith(prefix)} == {"main", prefix.strip()}
    return {path.removeprefix(prefix): count for path, count in trace.path_counts.items() if path.startswith(prefix)}


@parametrize_targets(ALL_TARGETS)
def test_call_counts_are_exact_and_use_under_five_bytes_per_event(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "make_many_calls")
    assert trace.entry_counts == trace.exit_counts == {"main": 1, "make_many_calls": 1, "fib": 57313}
    assert sum(chunk.end - chunk.start for chunk in trace.chunks) < 5 * len(trace.events)
    timestamps = [event.ticks for event in trace.events]
    assert timestamps == sorted(timestamps)


@parametrize_targets([X86_64, AARCH64])
def test_freestanding_program_is_recorded_on_64_bit_targets(tmp_path, target):
    target = target._replace(freestanding=True)
    source = '#include "common.h"\nint main(int argc, char **argv) { return fib(13 + argc) != 610; }'
    trace = record_trace(tmp_path, target, build_program(target, ("main.c", source)), "argument")
    assert trace.entry_counts["fib"] == 1973


@parametrize_targets(ALL_TARGETS)
def test_tail_call_target_is_a_child_of_its_caller(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "run_tail_calls")
    assert get_scenario_path_counts(trace, "run_tail_calls") == {
        "tail_call_twice": 3,
        "tail_call_twice tail_call_once": 3,
        "tail_call_twice tail_call_once store_value": 3,
        "tail_call_untraced": 6,
        "store_successor": 3,
    }
    assert trace.streams[0].stack == []


@parametrize_targets(ALL_TARGETS)
def test_tail_call_cycle_has_bounded_stack_depth(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "run_tail_call_cycle")
    assert get_scenario_path_counts(trace, "run_tail_call_cycle") == {"is_even": 5001, "is_even is_odd": 5000}


@parametrize_targets([ARM, HEXAGON])
def test_untaken_conditional_return_records_no_exit(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "run_conditional_returns")
    expected_counts = {"store_unless_null": 10, "store_unless_null store_value": 5}
    assert get_scenario_path_counts(trace, "run_conditional_returns") == expected_counts
    assert trace.exit_counts["store_unless_null"] == 10


@parametrize_targets(ALL_TARGETS)
def test_deep_recursion_is_recorded(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "recurse_deeply")
    assert trace.entry_counts["measure_depth"] == trace.exit_counts["measure_depth"] == 20001


@parametrize_targets(ALL_TARGETS)
def test_first_argument_is_recorded(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "pass_arguments")
    arguments = [
        event.value for event in trace.events if (event.kind, event.function_name) == ("enter", "log_argument")
    ]
    assert arguments == [0x7654321, 0]


@parametrize_targets([X86_64, AARCH64])
def test_custom_and_typed_events_are_recorded(tmp_path, target):
    trace = record_trace(tmp_path, target, build_program(target, "interface.c"))
    large_payload = bytes(299999) + b"z"
    assert [event.value for event in trace.events if event.kind == "payload"] == [
        (None, b"hello"),
        (77, b"ello"),
        (None, b"ab"),
        (None, b"!"),
        (77, b""),
        (None, large_payload),
        (77, large_payload[1:]),
    ]


@parametrize_targets(ALL_TARGETS)
@pytest.mark.parametrize(
    ("scenario", "expected_status"),
    [
        ("raise_sigkill", 128 + signal.SIGKILL),
        ("raise_sigsegv", 128 + signal.SIGSEGV),
        ("raise_sigterm", 128 + signal.SIGTERM),
        ("exit_immediately", 7),
    ],
)
def test_abnormal_termination_loses_no_events(tmp_path, target, scenario, expected_status):
    trace = record_scenario(tmp_path, target, "stacks.c", scenario, expected_status=expected_status)
    assert trace.entry_counts["fib"] == trace.exit_counts["fib"] == 1973
    assert trace.streams[0].stack == ["main", scenario]


@parametrize_targets(ALL_TARGETS)
def test_fork_duplicates_no_events(tmp_path, target):
    trace = record_scenario(tmp_path, target, "stacks.c", "fork_child")
    parent, child = trace.streams
    assert trace.entry_counts == {"main": 1, "fork_child": 1, "fib": 177 + 15 + 1973}
    assert parent.pid != child.pid == child.tid
    assert child.initial_stack == (() if target.freestanding else ("main", "fork_child"))


def test_raw_clone_syscall_starts_a_new_stream(tmp_path):
    trace = record_scenario(tmp_path, X86_64, "processes.c", "fork_with_clone")
    assert sorted(sum(event.kind == "enter" for event in stream.events) for stream in trace.streams) == [179, 1973]


@parametrize_targets(LIBC_TARGETS)
def test_threads_that_are_alive_at_exit_are_recorded(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "exit_with_live_threads")
    assert trace.entry_counts["fib"] == trace.exit_counts["fib"] == 8 * 1973
    assert len({stream.tid for stream in trace.streams}) == 9
    assert [stream.stack for stream in trace.streams[1:]] == [["run_worker"]] * 8


def test_short_lived_thread_allocates_one_block(tmp_path):
    trace = record_scenario(tmp_path, X86_64, "processes.c", "create_short_threads")
    assert trace.path_counts["run_short_thread increment_sink"] == 300
    assert (len(trace.streams), trace.header.allocated) == (301, 301 * 4096)


@parametrize_targets(LIBC_TARGETS)
def test_longjmp_unwinds_the_skipped_frames(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "run_longjmps")
    setjmp_caller, longjmp_caller = "recurse_with_setjmp", "recurse_and_longjmp"
    assert get_scenario_path_counts(trace, "run_longjmps") == {
        **{" ".join([longjmp_caller] * depth): 3 for depth in (1, 2, 3)},
        "increment_sink": 3,
        "pass_stack_arguments": 1,
        **{" ".join([setjmp_caller] * depth): 1 for depth in (1, 2, 3)},
        f"{setjmp_caller} {setjmp_caller} {setjmp_caller} {longjmp_caller}": 1,
    }
    event_kinds = [event.kind for event in trace.events if event.function_name == setjmp_caller]
    assert event_kinds[3:] == ["unwind", "unwind", "exit"]


def test_exceptions_unwind_frames_and_global_constructors_are_recorded(tmp_path):
    trace = record_trace(tmp_path, X86_64, build_program(X86_64, "exceptions.cpp"))
    path_counts = {" ".join(map(demangle, path.split())): count for path, count in trace.path_counts.items()}
    assert {path: count for path, count in path_counts.items() if path.startswith("main")} == {
        "main": 1,
        "main app::run_iteration(int)": 3,
        "main app::run_iteration(int) app::call_with_guard(int)": 3,
        "main app::run_iteration(int) app::call_with_guard(int) app::throw_value(int)": 3,
        "main app::run_iteration(int) app::call_with_guard(int) app::run_cleanup()": 3,
        "main app::store_value(int)": 3,
    }
    entered_functions = {demangle(name) for name in trace.entry_counts}
    assert {"app::GlobalObject::GlobalObject()", "app::GlobalObject::~GlobalObject()"} <= entered_functions


@parametrize_targets(LIBC_TARGETS)
def test_signals_that_interrupt_the_runtime_lose_no_events(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "receive_signals")
    iteration_count, signal_count = map(int, trace.stdout.split())
    expected_counts = {
        "main": 1,
        "receive_signals": 1,
        "fib": 177 * iteration_count,
        "handle_signal": signal_count,
        "increment_sink": signal_count,
    }
    assert trace.entry_counts == trace.exit_counts == expected_counts
    assert all(path.startswith("main") for path in trace.path_counts)
    assert (trace.events[-1].ticks - trace.events[0].ticks) / trace.header.ticks_per_second < 60


@parametrize_targets(LIBC_TARGETS)
def test_longjmp_from_signal_handlers_keeps_the_stack_balanced(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "longjmp_from_signals")
    assert trace.entry_counts["longjmp_from_handler"] == int(trace.stdout)
    assert get_scenario_path_counts(trace, "longjmp_from_signals")["increment_sink"] == 1
    assert trace.streams[0].stack == []


@parametrize_targets(LIBC_TARGETS)
def test_handlers_on_a_higher_signal_stack_nest_under_the_interrupted_call(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "use_signal_stack")
    assert get_scenario_path_counts(trace, "use_signal_stack") == {
        "raise_signal": 2,
        "raise_signal increment_sink": 1,
        "raise_signal handle_signal": 1,
        "raise_signal handle_signal increment_sink": 1,
        "raise_signal longjmp_from_handler": 1,
        "increment_sink": 1,
    }


def test_disabled_signal_stack_is_treated_as_ordinary_stack(tmp_path):
    trace = record_scenario(tmp_path, X86_64, "processes.c", "reuse_signal_stack")
    assert (trace.exit_counts["return_after_longjmp"], trace.exit_counts["allocate_large_frame"]) == (1, 0)


def test_hexagon_threads_are_recorded_during_concurrent_patching(tmp_path):
    trace = record_trace(tmp_path, HEXAGON, build_program(HEXAGON, "hexagon_threads.c"))
    assert [stream.path_counts["compute_once"] for stream in trace.streams] == [1, 1]
    assert all(stream.path_counts["compute_once fib fib"] == 2 for stream in trace.streams)


@parametrize_targets(LIBC_TARGETS)
def test_call_durations_match_clock_monotonic(tmp_path, target):
    trace = record_scenario(tmp_path, target, "processes.c", "measure_sleeps")
    requested_seconds = {"sleep_2_ms": 0.002, "sleep_300_ms": 0.3}
    for function_name, measured_microseconds in zip(requested_seconds, trace.stdout.split(), strict=True):
        lower_bound, upper_bound = requested_seconds[function_name] * 0.998, int(measured_microseconds) / 1e6 * 1.002
        assert lower_bound < trace.get_call_duration(function_name) < upper_bound
