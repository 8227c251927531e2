"""Tests the commands with closed or full standard streams, resource limits, and a bug in probelink."""

import os
import sys

import pytest

import probelink
from probelink.columns import threads
from probelink.errors import ErrorContext
from testkit import tools
from testkit.project import Project, create_sdk

pytestmark = pytest.mark.quick

XRAY_TRACE = """\
---
header: { version: 1, type: 0, constant-tsc: true, nonstop-tsc: true, cycle-frequency: 1000 }
records:
  - { type: 0, func-id: 77, cpu: 0, thread: 1, kind: function-enter, tsc: 1 }
  - { type: 0, func-id: 77, cpu: 0, thread: 1, kind: function-exit, tsc: 5 }
..."""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


@pytest.fixture
def main_object(project):
    return project.compile("main.c", "int main(void) { return 7; }", "-g")


def get_link_arguments(project, *arguments):
    target_options = ["-arch", "x86_64", "-platform_version", "macos", "13.0", "13.0"]
    output_options = ["-o", project.directory / "a.out"]
    return [*target_options, "-syslibroot", create_sdk("macos"), "-lSystem", *output_options, *arguments]


def run_in_shell(project, script, *arguments, **environment):
    """Run the shell `script`, in which "$@" is probelink with `arguments`."""
    environment = {**os.environ, "PYTHONPATH": str(tools.SOURCE_DIRECTORY), **environment}
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "probelink", *arguments]
    return tools.run(*command, cwd=project.directory, env=environment, check=False)


def link_in_shell(project, script, *arguments, **environment):
    return run_in_shell(project, script, "link", *get_link_arguments(project, *arguments), **environment)


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_link_with_a_warning_succeeds_without_usable_streams(project, main_object, redirection):
    options = [main_object, "-rpath", "/lib", "-rpath", "/lib", "-print_statistics", "-v"]
    assert "warning" in link_in_shell(project, '"$@"', *options).stderr
    expected_image = (project.directory / "a.out").read_bytes()
    (project.directory / "a.out").unlink()
    assert link_in_shell(project, f'"$@" {redirection}', *options).returncode == 0
    assert (project.directory / "a.out").read_bytes() == expected_image
    assert link_in_shell(project, f'"$@" {redirection}', "missing.o").returncode == 1


@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&-", "Bad file descriptor"), (">/dev/full", "No space left on device")]
)
def test_unwritable_standard_output_is_an_error_if_a_result_is_printed(project, main_object, redirection, cause):
    script, trace_path = f'"$@" {redirection}', project.write_file("trace.yaml", XRAY_TRACE)
    results = [link_in_shell(project, script, main_object, *options) for options in (["-t"], ["-o", "-"], ["--help"])]
    results += [
        run_in_shell(project, script, *arguments) for arguments in (["--version"], ["xray", "account", trace_path])
    ]
    expected = 1, f"probelink: error: cannot write to standard output: {cause}\n"
    assert [(result.returncode, result.stderr) for result in results] == [expected] * 5
    assert not (project.directory / "a.out").exists()


def test_trace_prints_the_bytes_of_a_name_that_the_stream_cannot_encode(project, main_object, monkeypatch):
    object_path = main_object.rename(project.directory / os.fsdecode("é".encode() + b"\xff.o"))
    result = link_in_shell(project, '"$@"', object_path, "-t", PYTHONIOENCODING="ascii:strict")
    assert result.returncode == 0 and f"{object_path}\n" in result.stdout
    with open(project.directory / "log", "w", encoding="ascii") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        probelink.link(*get_link_arguments(project, object_path, "-t"))
    assert "/\\xe9\\udcff.o\n" in (project.directory / "log").read_text()


@pytest.mark.parametrize("output_path", ["/dev/stdout", "/dev/fd/1", "-"])
def test_report_to_standard_output_is_appended_to_a_log(project, main_object, output_path):
    log_path, trace_path = project.write_file("log", "first line"), project.write_file("trace.yaml", XRAY_TRACE)
    link_in_shell(project, '"$@" >> log', main_object, "-t", "-map", output_path)
    run_in_shell(project, '"$@" >> log', "xray", "account", trace_path, "-o", output_path)
    log = log_path.read_text()
    assert log.startswith(f"first line\n{main_object}\n") and log.index("] _main\n") < log.index(" 77 ")


@pytest.mark.parametrize("options", [[], ["-r"]])
def test_output_path_dash_is_standard_output(project, main_object, options):
    link_in_shell(project, '"$@"', main_object, *options)
    assert link_in_shell(project, '"$@" | cat > captured', main_object, *options, "-w", "-o", "-").stderr == ""
    assert (project.directory / "captured").read_bytes() == (project.directory / "a.out").read_bytes()
    assert not (project.directory / "-").exists()


@pytest.mark.parametrize("options", [[], ["-r"]])
@pytest.mark.parametrize("linker", ["probelink", "lld"])
def test_symbolic_link_at_the_output_path_is_replaced(project, main_object, options, linker):
    target_path = project.write_file("target", "original")
    (project.directory / "a.out").symlink_to(target_path)
    result = project.link(main_object, *options if linker == "probelink" else [], linker=linker)
    assert not result.output_path.is_symlink() and target_path.read_text() == "original\n"


def test_deleted_working_directory_matters_only_to_relative_paths(project, main_object):
    script = 'mkdir removed && cd removed && rmdir ../removed && "$@"'
    assert link_in_shell(project, script, main_object).returncode == 0
    for arguments in ["../main.o"], [main_object, "-o", "../app", "-dependency_info", "/dev/null"]:
        result = link_in_shell(project, script, *arguments)
        assert result.returncode == 1 and "working directory" in result.stderr.splitlines()[-1]


def test_address_space_limit_reduces_the_thread_count_and_bounds_the_input_size(project, main_object):
    data_object = project.compile("data.s", ".data\n.rept 100000\n.globl _v\\+\n_v\\+: .quad _main\n.endr")
    os.truncate(main_object, 600 << 20)  # the tail is sparse
    result = link_in_shell(project, f'ulimit -v {2 << 20} && "$@"', main_object, data_object, "--threads=64")
    assert (result.returncode, result.stderr) == (0, "")
    assert project.run("a.out", check=False).returncode == 7
    result = link_in_shell(project, f'ulimit -v {1 << 20} && "$@"', main_object)
    assert result.returncode == 1 and "half of the address space; see `ulimit -v`" in result.stderr


def test_tasks_run_although_no_thread_can_start(monkeypatch):
    def fail_to_start_thread(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads._thread, "start_new_thread", fail_to_start_thread)
    completed_indexes = []
    threads.ThreadPool(8).run_indexed(completed_indexes.append, 20)
    assert completed_indexes == list(range(20))


def test_index_error_is_not_attributed_to_an_input():
    with pytest.raises(IndexError), ErrorContext("main.o"):
        raise IndexError
    with pytest.raises(probelink.ProbelinkError, match=r"main\.o: the file is truncated"), ErrorContext("main.o"):
        raise EOFError


def test_bug_is_reported_as_an_internal_error(project, main_object):
    script = """
import sys
from probelink.cli import main
from probelink.linker.parse import objects
class FaultyParser:
    def __init__(self, *arguments): pass
    def parse_objects(self): [][3]
objects.ObjectParser = FaultyParser
sys.exit(main(["link", *sys.argv[1:]]))
"""
    command = [sys.executable, "-c", script, *get_link_arguments(project, main_object)]
    for traceback_setting in "", "1":
        environment = {"PYTHONPATH": str(tools.SOURCE_DIRECTORY), "PROBELINK_TRACEBACK": traceback_setting}
        result = tools.run(*command, env=environment, check=False)
        assert result.returncode == 70 and "main.o" not in result.stderr
        assert (
            "probelink: internal error: IndexError: list index out of range (<string>:7, in parse_objects)"
            in result.stderr
        )
        assert ("Traceback" in result.stderr) == bool(traceback_setting)
