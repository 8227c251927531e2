"""Call stacks are correct for the logs of both runtimes, including cases in which llvm-xray's are not."""

import pytest

from probelink.xray.flags import link_flags
from testkit.tools import get_llvm_tool, run
from tests.xray.reading.support import (
    ENTER,
    EXIT,
    INSTRUMENT_FLAGS,
    TAIL_EXIT,
    parse_call_counts,
    read_folded_stacks,
    record_with_llvm,
    run_llvm_xray,
    run_xray,
    write_basic_log,
)

parametrize_log_formats = pytest.mark.parametrize("log_format", ["basic", "fdr", "native"])


def strip_root_frame(stacks, root_name):
    """Check that `root_name` was called once, and return the other `stacks` without that outermost frame."""
    assert stacks.pop(root_name) == 1
    return {stack.removeprefix(f"{root_name} "): call_count for stack, call_count in stacks.items()}


@parametrize_log_formats
@pytest.mark.parametrize(
    ("scenario", "outer", "inner"),
    [
        ("catch_exceptions", "propagate_exception", "throw_exception"),
        ("catch_longjmps", "propagate_longjmp", "call_longjmp"),
    ],
)
def test_unwound_calls_end_before_next_call_of_catching_function(record_scenario, log_format, scenario, outer, inner):
    arguments = record_scenario(scenario, log_format).arguments
    expected_stacks = {outer: 3, f"{outer} {inner}": 3, f"{outer} {inner} leaf": 3, "sibling": 3}
    assert strip_root_frame(read_folded_stacks(*arguments), scenario) == expected_stacks
    expected_counts = {scenario: 1, outer: 3, inner: 3, "leaf": 3, "sibling": 3}
    assert parse_call_counts(run_xray("account", *arguments).stdout) == expected_counts
    assert run_xray("convert", "-f", "trace_event", *arguments).stdout.count('"parent"') == len(expected_stacks)


def test_unwound_calls_without_binary_produce_warning(tmp_path):
    events = [(ENTER, 1, 10), (ENTER, 2, 20), (ENTER, 3, 30), (EXIT, 1, 90), (ENTER, 4, 95), (EXIT, 4, 99)]
    log_path = write_basic_log(tmp_path / "log", events)
    assert run_llvm_xray("account", log_path, check=False).returncode
    assert read_folded_stacks(log_path, aggregation="time") == {"#1": 70, "#1 #2": 10, "#1 #2 #3": 0, "#4": 4}
    assert "2 call(s) were unwound by an exception or longjmp" in run_xray("stack", log_path).stderr


@parametrize_log_formats
def test_tail_call_target_is_child_of_its_caller(record_scenario, log_format):
    stacks = strip_root_frame(
        read_folded_stacks(*record_scenario("make_tail_calls", log_format).arguments), "make_tail_calls"
    )
    cycle_stacks = {stack: stacks.pop(stack) for stack in list(stacks) if stack.startswith(("is_even", "is_odd"))}
    assert stacks == {
        "tail_call_twice": 1,
        "tail_call_twice tail_call_leaf": 1,
        "tail_call_twice tail_call_leaf leaf": 1,
        "tail_call_libc": 1,
        "tail_call_pointer": 1,
        "tail_call_pointer leaf": 1,
        "sibling": 3,
    }
    assert sum(cycle_stacks.values()) == 100
    assert max(len(stack.split()) for stack in cycle_stacks) == 2


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "arm64-apple-macos13", "x86_64-apple-macos13"])
def test_branches_are_decoded_in_cross_compiled_binary(tmp_path, triple):
    source = """
        #define NOINLINE __attribute__((noinline))
        volatile int sink;
        __attribute__((xray_never_instrument)) NOINLINE void untraced(void) { sink = 0; }
        NOINLINE void leaf(void) { sink = 1; }
        NOINLINE void tail_call_leaf(void) { leaf(); }
        NOINLINE void tail_call_untraced(void) { untraced(); }
        NOINLINE void outer(void) { tail_call_leaf(), tail_call_untraced(), leaf(), tail_call_leaf(), sink = 2; }
    """
    clang = [get_llvm_tool("clang"), "-target", triple, "-fvisibility=hidden"]
    object_path, library = tmp_path / "library.o", tmp_path / "library"
    run(*clang, *INSTRUMENT_FLAGS, "-fPIC", "-xc", "-c", "-", "-o", object_path, input=source)
    run(*clang, "-shared", "-nostdlib", "-fuse-ld=lld", "-fno-xray-instrument", object_path, "-o", library)

    leaf, tail_call_leaf, tail_call_untraced, outer = range(1, 5)  # function ids
    tail_call_events = [(ENTER, tail_call_leaf), (TAIL_EXIT, tail_call_leaf), (ENTER, leaf), (EXIT, leaf)]
    events = [(ENTER, outer), *tail_call_events, (ENTER, tail_call_untraced), (TAIL_EXIT, tail_call_untraced)]
    events += [(ENTER, leaf), *tail_call_events, (EXIT, outer)]  # this call of leaf has no exit, as after a longjmp
    log_path = write_basic_log(tmp_path / "log", [(*event, ticks) for ticks, event in enumerate(events, 1)])
    assert strip_root_frame(read_folded_stacks("-m", library, log_path), "outer") == {
        "tail_call_leaf": 2,
        "tail_call_leaf leaf": 2,
        "tail_call_untraced": 1,
        "leaf": 1,
    }


@parametrize_log_formats
def test_stack_deeper_than_64_frames_is_complete(record_scenario, log_format):
    stacks = read_folded_stacks(*record_scenario("make_deep_stack", log_format).arguments)
    assert stacks[" ".join(["make_deep_stack", *["recurse"] * 300, "leaf"])] == 1


def test_deep_stack_with_unmatched_exits_finishes_within_timeout(tmp_path):
    depth = 100_000
    events = [(ENTER, 1, ticks) for ticks in range(1, depth + 1)] + [(EXIT, 2, depth + 1)] * depth
    log_path = write_basic_log(tmp_path / "log", events)
    result = run_xray("account", log_path, timeout=20)
    assert parse_call_counts(result.stdout) == {"#1": depth}
    assert f"ignored {depth} exit event(s) with no matching entry event" in result.stderr
    assert f"{depth} call(s) are still open" in result.stderr
    assert run_xray("stack", log_path, timeout=20).stdout.count("\n#") == 2 * depth


def test_folded_stack_values_are_self_time(tmp_path):
    log_path = write_basic_log(tmp_path / "log", [(ENTER, 1, 100), (ENTER, 2, 110), (EXIT, 2, 170), (EXIT, 1, 200)])
    assert (
        run_xray("stack", "--all-stacks", "--stack-format=flame", log_path).stdout
        == "thread_7;#1; 40\nthread_7;#1;#2; 60\n"
    )


@parametrize_log_formats
def test_calls_of_all_threads_are_counted(record_scenario, log_format):
    result = run_xray("account", *record_scenario("spawn_threads", log_format).arguments)
    assert parse_call_counts(result.stdout) == {"spawn_threads": 1, "run_worker": 3, "fib": 3 * 8361}
    assert result.stderr == ""


def test_calls_inherited_through_fork_are_counted_once(record_scenario):
    log_path = record_scenario("fork_child", "native").log
    assert parse_call_counts(run_xray("account", log_path).stdout) == {"fork_child": 1, "leaf": 1, "sibling": 1}
    assert read_folded_stacks(log_path) == {"fork_child": 1, "fork_child leaf": 1, "fork_child sibling": 1}


def test_open_calls_of_killed_program_are_counted(record_scenario):
    log_path = record_scenario("raise_sigkill", "native").log
    assert read_folded_stacks(log_path) == {"raise_sigkill": 1, "raise_sigkill leaf": 1}
    assert "still open" in run_xray("report", log_path).stderr


@pytest.mark.parametrize("is_native", [False, True])
def test_shared_library_functions_are_symbolized(tmp_path, is_native):
    runtime_flags = link_flags(compiler=str(get_llvm_tool("clang"))) if is_native else ["-fxray-shared"]
    clang = [get_llvm_tool("clang"), *INSTRUMENT_FLAGS, *runtime_flags]
    library, program = tmp_path / "libshared.so", tmp_path / "program"
    library_source = "volatile int sink; void inner(void) { sink = 1; } void shared(void) { inner(); }"
    run(*clang, "-fno-inline", "-fPIC", "-shared", "-xc", "-", "-o", library, input=library_source)
    program_source = "void shared(void); int main(void) { shared(); return 0; }"
    run(*clang, library, "-xc", "-", "-o", program, input=program_source)
    if is_native:
        run_xray("record", "-o", tmp_path / "log", "--", program)
        arguments = [tmp_path / "log"]
    else:
        arguments = ["-m", program, "-m", library, record_with_llvm(tmp_path, program).log]
    assert read_folded_stacks(*arguments) == {"main": 1, "main shared": 1, "main shared inner": 1}
