"""End-to-end tests of `probelink xray flags` and `probelink xray record`."""

import os
import random
import resource
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile

from probelink.demangle import demangle
from probelink.errors import FormatError
from probelink.formats.xray_log import BINARIES_OFFSET, CHUNKS_OFFSET, read_log
from probelink.xray.record import record
from probelink.xray.selection import strip_signature
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool, run, run_probelink
from tests.xray.recording.decoder import Trace
from tests.xray.recording.machine_state import format_assembly_file, format_function, format_sled
from tests.xray.recording.targets import (
    ALL_TARGETS,
    ARM,
    X86_64,
    build_program,
    parametrize_targets,
    record_trace,
    run_program,
    run_record_command,
)

MEGABYTE = 1 << 20
LARGE_TRACE_SOURCE = """
#include "common.h"
static volatile int sink;
NOINLINE void mark_start(void) { sink++; }
NOINLINE void mark_end(void) { sink++; }
NOINLINE void run_workload(void) { sink = fib(25 + sink % 1), mark_end(), PREVENT_TAIL_CALL(); }
int main(void) { return mark_start(), run_workload(), PREVENT_TAIL_CALL(), 0; }
"""
DISK_FULL_SOURCE = """
#include "common.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
// The seccomp filter simulates a full disk: it makes every later pwritev of this process fail with ENOSPC.
int main(int argc, char **argv) {
  struct sock_filter instructions[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pwritev, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSPC), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, instructions}));
  print_value("", fib(14 + argc));
  return 0;
}
"""


def build_stacks_program(target=X86_64):
    return build_program(target, "stacks.c")


def build_processes_program():
    return build_program(X86_64, "processes.c")


def test_flags_compiles_the_runtime_once_and_caches_it(tmp_path):
    environment = {"PROBELINK_CACHE": str(tmp_path / "my cache é")}
    clang = get_llvm_tool("clang")
    flags = run_probelink("xray", "flags", "--cc", clang, env=environment).stdout
    object_inodes = {path: path.stat().st_ino for path in tmp_path.rglob("*.o")}
    assert run_probelink("xray", "flags", "--cc", clang, env=environment).stdout == flags
    assert object_inodes and {path: path.stat().st_ino for path in tmp_path.rglob("*.o")} == object_inodes
    result = run_probelink("xray", "flags", "--cc", "/missing", env=environment, check=False)
    assert "cannot run /missing" in result.stderr  # each compiler has its own cache entries
    (tmp_path / "app.c").write_text("[[clang::xray_always_instrument]] int main(void) { return 3; }")
    assert not run(clang, "-fxray-instrument", "app.c", *shlex.split(flags), "-o", "app", cwd=tmp_path).stderr
    assert record_trace(tmp_path, X86_64, "./app", expected_status=3).entry_counts == {"main": 1}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--target", "riscv64-linux-gnu"], "no XRay runtime for target 'riscv64-linux-gnu'"),
        (["--target", "arm64-apple-macos"], "the runtime supports Linux targets"),
        (["--hvx"], "--hvx requires a Hexagon target"),
        (["--cc", "/missing"], "cannot run /missing to build the XRay runtime: No such file"),
        (["--cc", "false"], "false failed to compile the XRay runtime"),
    ],
)
def test_flags_reports_invalid_options(tmp_path, arguments, expected_message):
    result = run_probelink("xray", "flags", *arguments, env={"PROBELINK_CACHE": str(tmp_path)}, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert expected_message in result.stderr and "Traceback" not in result.stderr


@parametrize_targets(ALL_TARGETS)
def test_log_stores_binary_path_build_id_and_sled_count(tmp_path, target):
    program = build_stacks_program(target)
    (binary,) = record_trace(tmp_path, target, program, "pass_arguments").binaries
    with open(program, "rb") as file:
        elf = ELFFile(file)
        (build_id_note,) = elf.get_section_by_name(".note.gnu.build-id").iter_notes()
        sled_count = elf.get_section_by_name("xray_instr_map").data_size // (elf.elfclass // 2)
    expected = (str(program.resolve()), build_id_note["n_desc"], sled_count)
    assert (binary.path, binary.build_id.hex(), binary.sled_count) == expected


@parametrize_targets(ALL_TARGETS)
def test_globs_include_and_exclude_functions(tmp_path, target):
    options = ["-f", "tail_call_*", "-x", "*untraced"]
    trace = record_trace(tmp_path, target, build_stacks_program(target), "run_tail_calls", record_options=options)
    assert trace.path_counts == {"tail_call_twice": 3, "tail_call_twice tail_call_once": 3}


def test_globs_match_mangled_and_demangled_names(tmp_path):
    options = ["-f", "app::run_iteration", "-f", "app::store_value(int)", "-f", "_ZN3app15call_with_guard*"]
    trace = record_trace(tmp_path, X86_64, build_program(X86_64, "exceptions.cpp"), record_options=options)
    expected_names = {"app::run_iteration(int)", "app::store_value(int)", "app::call_with_guard(int)"}
    assert {demangle(name) for name in trace.entry_counts} == expected_names


@pytest.mark.quick
@pytest.mark.parametrize(
    ("demangled_name", "expected_name"),
    [
        ("main", "main"),
        ("a::b(void (*)(int), int) const", "a::b"),
        ("unsigned int convert<3, long long>(int)", "convert<3, long long>"),
        ("(anonymous namespace)::f()", "(anonymous namespace)::f"),
        ("a::operator()(int) const", "a::operator()"),
        ("bool operator< <int>(T<int>, T<int>)", "operator< <int>"),
        ("operator new(unsigned long)", "operator new"),
        ("f(int)::$_0::operator()() const", "f(int)::$_0::operator()"),
    ],
)
def test_strip_signature_removes_parameters_and_return_type(demangled_name, expected_name):
    assert strip_signature(demangled_name) == expected_name


def test_unmatched_glob_warns_and_writes_an_empty_log(tmp_path):
    result = run_record_command(tmp_path, "-f", "fbi", "--", build_stacks_program(), "make_many_calls")
    assert result.returncode == 0
    assert "no function matches 'fbi'" in result.stderr and "the log is empty" in result.stderr
    assert Trace(tmp_path / "log").events == []
    assert "version" not in run_probelink("xray", "account", tmp_path / "log", check=False).stderr


@parametrize_targets(ALL_TARGETS)
def test_account_locates_the_binary_from_the_log(tmp_path, target):
    record_trace(tmp_path, target, build_stacks_program(target), "raise_sigkill", expected_status=128 + signal.SIGKILL)
    report = run_probelink("xray", "account", tmp_path / "log").stdout
    (fib_row,) = [line for line in report.splitlines() if "fib" in line]
    assert fib_row.split()[1] == "1973"


@parametrize_targets(ALL_TARGETS)
def test_keep_last_bounds_the_log_and_retains_the_newest_events(tmp_path, target):
    program = build_program(target, ("main.c", LARGE_TRACE_SOURCE))
    trace = record_trace(tmp_path, target, program, record_options=["--keep-last", "1"])
    assert (tmp_path / "log").stat().st_size == MEGABYTE
    assert trace.streams[0].initial_stack[:3] == ("main", "run_workload", "fib")
    assert (trace.entry_counts["mark_start"], trace.path_counts["main run_workload mark_end"]) == (0, 1)
    assert trace.streams[0].stack == []
    assert len(trace.events) > 150_000


def test_ring_buffer_reuses_the_chunks_of_exited_threads(tmp_path):
    program = build_processes_program()
    trace = record_trace(tmp_path, X86_64, program, "create_short_threads", record_options=["--keep-last", "1"])
    assert (trace.path_counts["run_short_thread increment_sink"], trace.exit_counts["main"]) == (23, 1)


def test_ring_buffer_with_fewer_chunks_than_threads_reports_lost_events(tmp_path):
    result = run_record_command(tmp_path, "--keep-last", "1", build_processes_program(), "exhaust_ring_chunks")
    assert result.returncode == 1 and "events were lost: the program had more live threads" in result.stderr


def test_full_disk_reports_the_lost_event_count(tmp_path):
    result = run_record_command(tmp_path, build_program(X86_64, ("main.c", DISK_FULL_SOURCE)))
    recorded_event_count = len(Trace(tmp_path / "log").events)
    assert (result.returncode, result.stdout) == (1, "610\n")
    assert f"log: {2 * 1974 - recorded_event_count:,} events were lost: the disk is full" in result.stderr
    assert recorded_event_count > 900


@parametrize_targets([X86_64, ARM])
def test_file_size_limit_does_not_terminate_the_program(tmp_path, target):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MEGABYTE, MEGABYTE))

    program = build_program(target, ("main.c", LARGE_TRACE_SOURCE))
    result = run_record_command(tmp_path, *target.emulator_command, program, preexec_fn=limit_file_size)
    assert result.returncode == 1 and "the log reached the file size limit" in result.stderr


def test_recording_continues_after_the_log_descriptor_is_closed_and_reused(tmp_path):
    assert record_trace(tmp_path, X86_64, build_processes_program(), "reuse_descriptors").exit_counts["fib"] == 57313


@pytest.mark.parametrize(
    ("get_arguments", "expected_message"),
    [
        (lambda: ["true"], "the program has no sleds, or is not linked with probelink's runtime"),
        (
            lambda: [build_program(X86_64, ("main.c", "[[clang::xray_never_instrument]] int main() {}"))],
            "has no sleds. Compile",
        ),
        (lambda: ["./missing"], "cannot run ./missing: No such file"),
        (lambda: ["--keep-last", "0", "true"], "--keep-last 0 is outside the valid range of 1 to"),
    ],
)
@pytest.mark.parametrize("existing_files", [{}, {"log": "previous contents"}])
def test_failed_recording_leaves_the_directory_unchanged(tmp_path, get_arguments, expected_message, existing_files):
    for name, contents in existing_files.items():
        (tmp_path / name).write_text(contents)
    result = run_record_command(tmp_path, *get_arguments())
    assert result.returncode == 1 and expected_message in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == existing_files


@pytest.mark.quick
@pytest.mark.parametrize(("output_path", "expected_message"), [(".", "regular file"), ("missing/log", "No such file")])
def test_unwritable_output_fails_before_the_program_runs(tmp_path, output_path, expected_message):
    result = run_record_command(tmp_path, "-o", output_path, "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "") and expected_message in result.stderr


def test_program_receives_standard_streams_and_arguments_unchanged(tmp_path):
    script = 'cat; echo "$@"; "$0" exit_immediately'
    result = run_record_command(tmp_path, "sh", "-c", script, build_stacks_program(), "-o", "--", input="in\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in\n-o --\n", "")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_log_is_complete_after_the_recorder_receives_a_signal(tmp_path, signal_number):
    command = [sys.executable, "-m", "probelink", "xray", "record", build_processes_program(), "wait_for_signal"]
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIRECTORY)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as recorder:
        program_pid = int(recorder.stdout.readline())
        assert Trace(tmp_path / "probelink.xray").exit_counts["fib"] == 1973  # the program is still running
        recorder.send_signal(signal_number)
        if signal_number == signal.SIGKILL:
            os.kill(program_pid, signal_number)
        assert recorder.wait(30) == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    assert Trace(tmp_path / "probelink.xray").exit_counts["fib"] == 1973


@parametrize_targets(ALL_TARGETS)
def test_xray_options_starts_recording_without_the_record_command(tmp_path, target):
    xray_options = f"verbosity=1:patch_premain=true xray_mode=xray-fdr xray_logfile_base='{tmp_path}/a b:'"
    run_program(target, build_stacks_program(target), "make_many_calls", env={"XRAY_OPTIONS": xray_options})
    (log_path,) = tmp_path.iterdir()
    assert log_path.name.startswith("a b:program.") and Trace(log_path).exit_counts["fib"] == 57313


@pytest.mark.parametrize(
    ("xray_options", "expected_event_count"), [("patch_premain=true", 30), ("patch_premain=false", 0), ("", 0)]
)
def test_patch_premain_controls_patching_and_creates_no_log(tmp_path, xray_options, expected_event_count):
    source = """
    #include "common.h"
    #include <xray/xray_interface.h>
    static int event_count;
    UNTRACED static void count_event(int32_t function_id, enum XRayEntryType kind) { event_count++; }
    int main(int argc, char **argv) {
      __xray_set_handler(count_event);
      fib(4 + argc);
      __xray_remove_handler();
      return event_count;
    }"""
    program = build_program(X86_64, ("main.c", source))
    result = run_program(X86_64, program, env={"XRAY_OPTIONS": xray_options}, cwd=tmp_path, check=False)
    assert (result.returncode, list(tmp_path.iterdir())) == (expected_event_count, [])


def test_python_api_records_a_program(tmp_path):
    program = shutil.copy(build_stacks_program(), tmp_path / "my app é")
    assert record([program, "exit_immediately"], tmp_path / "my log", exclude=["fib"]) == (7, [], [])
    assert Trace(tmp_path / "my log").entry_counts == {"main": 1, "exit_immediately": 1}


def test_function_numbers_above_15_bits_are_recorded(tmp_path):
    body = f".rept 40000; padding\\+: ; 2: ; {format_sled('x86_64', '2b', 0)}; .endr"
    assembly = format_assembly_file(format_function("padding", body, "ret"))
    source = '#include "common.h"\nint main(int argc, char **argv) { return fib(14 + argc) != 610; }'
    trace = record_trace(tmp_path, X86_64, build_program(X86_64, ("padding.s", assembly), ("main.c", source)))
    assert trace.header.function_count == 40002 and trace.exit_counts == {"main": 1, "fib": 1973}


def test_fuzzed_log_raises_format_error_or_has_in_bounds_chunks(tmp_path):
    record_trace(tmp_path, X86_64, build_stacks_program(), "exit_immediately", expected_status=7)
    original_bytes, rng = (tmp_path / "log").read_bytes(), random.Random(5)
    full_size, header_size = len(original_bytes), 104
    with open(tmp_path / "fuzzed", "w+b", buffering=0) as file:
        for _ in range(int(os.environ.get("PROBELINK_FUZZ_RUNS", "200"))):
            fuzzed_bytes = bytearray(original_bytes)
            for _ in range(rng.randrange(1, 4)):
                base_offset = rng.choice([0, BINARIES_OFFSET, CHUNKS_OFFSET, CHUNKS_OFFSET + 4096])
                fuzzed_bytes[base_offset + rng.randrange(header_size)] = rng.choice([0, 255, rng.randrange(256)])
            file_size = rng.choice([full_size, rng.randrange(full_size), rng.randrange(CHUNKS_OFFSET, full_size)])
            os.pwrite(file.fileno(), fuzzed_bytes, 0)
            file.truncate(file_size)
            try:
                log = read_log(file.fileno())
            except FormatError:
                continue
            assert all(CHUNKS_OFFSET < chunk.start <= chunk.end <= file_size for chunk in log.chunks)
            assert log.truncated or file_size == full_size or fuzzed_bytes[:header_size] != original_bytes[:header_size]
