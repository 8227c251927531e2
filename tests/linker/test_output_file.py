"""Tests that the output file is replaced atomically, and that a link leaks no files, memory or descriptors."""

import gc
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import probelink
from testkit import tools

PREVIOUS_CONTENTS = b"the previous output"
# This script runs `probelink link`, and executes `statement` immediately before the pipeline function `step`.
INJECTION_SCRIPT = """
import os, signal, sys
from probelink.cli import main
from probelink.linker import pipeline

step = pipeline.{step}

def wrapped_step(*arguments, **keywords):
    {statement}
    return step(*arguments, **keywords)

pipeline.{step} = wrapped_step
sys.exit(main(["link", *sys.argv[1:]]))
"""


@pytest.fixture
def arguments(project):
    """Return linker arguments whose input is large enough to be memory-mapped, and whose output file already exists."""
    (project.directory / "out").mkdir()
    (project.directory / "out/a.out").write_bytes(PREVIOUS_CONTENTS)
    return project.build_arguments(
        project.compile("big.c", "char big[9 << 20] = {1}; int main(void) {}"), output_path="out/a.out"
    )


def link_with_injected_statement(arguments, step, statement):
    script, env = INJECTION_SCRIPT.format(step=step, statement=statement), {"PYTHONPATH": str(tools.SOURCE_DIRECTORY)}
    return tools.run(sys.executable, "-c", script, *arguments, cwd=arguments[-1].parents[1], env=env, check=False)


def is_unchanged(output_path):
    """Return whether `output_path` has its previous contents and is the only file in its directory."""
    return os.listdir(output_path.parent) == [output_path.name] and output_path.read_bytes() == PREVIOUS_CONTENTS


def test_write_failure_preserves_the_previous_output(arguments):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    result = tools.run_probelink("link", *arguments, check=False, preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert result.stderr == f"probelink: error: cannot write {arguments[-1]}: File too large\n"
    assert is_unchanged(arguments[-1])
    result = tools.run_probelink("link", *arguments, "-o", "/dev/full", check=False)
    assert result.stderr == "probelink: error: cannot write /dev/full: No space left on device\n"


@pytest.mark.parametrize(
    ("signal_name", "expected_status"), [("SIGKILL", -signal.SIGKILL), ("SIGTERM", -signal.SIGTERM)]
)
def test_signal_during_writing_preserves_the_previous_output(arguments, signal_name, expected_status):
    result = link_with_injected_statement(arguments, "write_image", f"os.kill(os.getpid(), signal.{signal_name})")
    assert result.returncode == expected_status
    assert is_unchanged(arguments[-1])


def test_unwritable_output_path_is_an_error(arguments):
    arguments[-1].parent.chmod(0o555)
    # Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
    privilege_wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*privilege_wrapper, sys.executable, "-m", "probelink", "link", *arguments]
    result = tools.run(*command, env={**os.environ, "PYTHONPATH": str(tools.SOURCE_DIRECTORY)}, check=False)
    assert result.returncode == 1
    assert result.stderr == f"probelink: error: cannot write {arguments[-1]}: Permission denied\n"
    for output_path in (arguments[-1].parent, arguments[-1].parent / "absent/a.out"):
        with pytest.raises(probelink.ProbelinkError, match=f"cannot write {output_path}"):
            probelink.link(*arguments, "-o", output_path)
    assert is_unchanged(arguments[-1])


@pytest.mark.parametrize("statement", ["os.truncate('big.o', 4096)", "open('big.o', 'r+b', 0).write(b'new')"])
@pytest.mark.parametrize("step", ["parse_objects", "write_image"])
def test_input_modified_during_the_link_is_an_error(arguments, step, statement):
    result = link_with_injected_statement(arguments, step, statement)
    assert result.returncode == 1 and result.stderr.endswith("big.o: the file changed during the link\n")
    assert is_unchanged(arguments[-1])


def test_input_truncated_during_a_library_call_does_not_affect_it(project, arguments):
    probelink.link(*arguments)
    expected_image = arguments[-1].read_bytes()
    # The warning about this object is reported after the inputs are opened, and before their contents are used.
    newer_object = project.compile("newer.s", ".build_version macos, 99, 0")
    warnings = []

    def truncate_input(message):
        os.truncate(project.directory / "big.o", 4096)
        warnings.append(message)

    probelink.link(*arguments, newer_object, on_warning=truncate_input)
    assert warnings and arguments[-1].read_bytes() == expected_image


def test_input_renamed_over_during_the_link_is_accepted(project, arguments):
    assert link_with_injected_statement(arguments, "write_image", "os.replace('big.c', 'big.o')").returncode == 0
    assert project.run(arguments[-1], check=False).returncode == 0


def test_concurrent_links_to_one_path_leave_one_complete_output(arguments):
    argument_lists = [[*arguments, "-headerpad", f"{multiplier}000"] for multiplier in range(1, 5)]
    valid_outputs = set()
    for link_arguments in argument_lists:
        probelink.link(*link_arguments)
        valid_outputs.add(arguments[-1].read_bytes())

    def link_and_check_output(link_arguments):
        probelink.link(*link_arguments)
        return arguments[-1].read_bytes() in valid_outputs

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(link_and_check_output, argument_lists * 2))
    assert os.listdir(arguments[-1].parent) == ["a.out"] and os.access(arguments[-1], os.X_OK)


def test_repeated_links_leak_no_memory_or_descriptors(project, arguments):
    def measure_usage():
        """Return this process's current virtual memory size in bytes and its number of open descriptors."""
        virtual_size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        return virtual_size, len(os.listdir("/proc/self/fd"))

    corrupt_object = project.compile("corrupt.s", '.cstring\n.ascii "no end"')

    def run_links():
        probelink.link(*arguments, "--threads=1")
        for failing_arguments in (["-u", "_missing"], [corrupt_object]):
            try:
                probelink.link(*arguments, "--threads=1", *failing_arguments)
            except probelink.ProbelinkError:
                continue
            pytest.fail(f"the link with {failing_arguments} succeeded; expected ProbelinkError")

    run_links()
    gc.collect()
    gc.disable()  # Reference counting alone must free a link's memory.
    try:
        virtual_size, descriptor_count = measure_usage()
        for _ in range(10):
            run_links()
        assert measure_usage()[0] - virtual_size < 8 << 20 and measure_usage()[1] == descriptor_count
    finally:
        gc.enable()
