"""`python -m testkit.loader` runs a program and forwards its output and exit status."""

import signal
import sys

import pytest

from testkit import tools
from tests.testkit.loader.support import create_reference_project

ECHO_SOURCE = r"""
    #include <stdio.h>
    int main(int argc, char **argv) {
      for (int i = 1; i < argc; i++) printf("[%s]", argv[i]);
      fputs("\xff\r\n", stdout);
      fputs("error \xfe", stderr);
      return argc - 1;
    }"""


def build_program(directory, source, arch="x86_64"):
    project = create_reference_project(directory, arch)
    return project.link(project.compile("main.c", source))


def run_loader(*arguments):
    command = [sys.executable, "-m", "testkit.loader", *arguments]
    return tools.run(*command, cwd=tools.REPOSITORY_ROOT, check=False, text=False)


@pytest.mark.parametrize("arch", [pytest.param("x86_64", marks=pytest.mark.quick), "arm64", "arm64_32"])
def test_arguments_output_bytes_and_exit_status_are_forwarded(tmp_path, arch):
    result = run_loader(build_program(tmp_path, ECHO_SOURCE, arch), "--", "--help", "two words")
    assert result.stdout == b"[--][--help][two words]\xff\r\n"
    assert (result.returncode, result.stderr) == (3, b"error \xfe")


def test_successful_program_exits_with_status_zero(tmp_path):
    result = run_loader(build_program(tmp_path, "int main(void) { return 0; }"))
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_crash_exits_with_128_plus_the_signal_number(tmp_path):
    result = run_loader(build_program(tmp_path, 'int main(void) { *(volatile char *)"text" = 0; }'))
    assert result.returncode == 128 + signal.SIGSEGV
    assert b"SIGSEGV" in result.stderr and b"_main+" in result.stderr


@pytest.mark.parametrize(
    ("file_name", "expected_message"), [("text", b"malformed image"), ("missing", b"No such file")]
)
def test_unloadable_file_is_reported_without_a_traceback(tmp_path, file_name, expected_message):
    (tmp_path / "text").write_text("not a Mach-O file")
    result = run_loader(tmp_path / file_name)
    assert result.returncode == 1
    assert result.stderr.startswith(b"error: ") and expected_message in result.stderr


def test_missing_program_argument_prints_the_usage():
    result = run_loader()
    assert result.returncode == 2
    assert b"python -m testkit.loader PROGRAM" in result.stderr
