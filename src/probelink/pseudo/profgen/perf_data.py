"""Reads perf.data files by running `perf script`."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.formats.perf.script import parse_mmap_event
from probelink.pseudo.profgen.mappings import MappingTable, create_build_id_error, has_same_build_id, has_same_file_name
lazy from probelink.formats.binary import Binary

FORK_EVENT = re.compile(rb"PERF_RECORD_FORK\((?P<child_pid>\d+):\d+\):\((?P<parent_pid>\d+):")
MAX_QUOTED_STDERR_SIZE = 500


@contextmanager
def run_perf(subcommand: str, path: str, *options: str) -> Iterator[BufferedIOBase]:
    """Run perf's `subcommand` on the data file `path`, and yield its standard output as a stream."""
    command = ["perf", subcommand, "-i", os.path.abspath(path), *options]
    with tempfile.TemporaryFile() as stderr_file:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr_file)
        except FileNotFoundError:
            raise FormatError("reading a perf.data file requires `perf`, which is not on the PATH") from None
        with process:
            assert isinstance(process.stdout, BufferedReader)
            yield process.stdout
        if process.returncode:
            stderr_file.seek(0)
            message = " ".join(os.fsdecode(stderr_file.read(MAX_QUOTED_STDERR_SIZE)).split())
            raise FormatError(f"`perf {subcommand}` failed: {message}")


def check_build_id(path: str, image: Binary) -> None:
    """Raise FormatError if the data file `path` lists files named like `image`, and none has its build ID."""
    with run_perf("buildid-list", path) as lines:
        entries = [os.fsdecode(line).strip().partition(" ") for line in lines]
    candidates = [(name, build_id) for build_id, _, name in entries if name and has_same_file_name(image, name)]
    if candidates and not any(has_same_build_id(image, build_id) for _, build_id in candidates):
        raise create_build_id_error(image, *candidates[0])


def find_pids(path: str, mappings: MappingTable) -> set[int]:
    """Return the processes in the data file `path` that mapped the binary or were forked from one that did."""
    pids = set()
    with run_perf("script", path, "--show-mmap-events", "--show-task-events", "-F", "pid") as lines:
        for line in lines:
            if b"_" not in line:  # a sample, not a PERF_RECORD line
                continue
            if (event := parse_mmap_event(line)) and mappings.is_binary_mapping(event):
                pids.add(event.pid)
            elif (fork := FORK_EVENT.search(line)) and int(fork["parent_pid"]) in pids:
                pids.add(int(fork["child_pid"]))
    return pids if mappings.pid is None else pids & {mappings.pid}


@contextmanager
def open_perf_script(path: str, mappings: MappingTable) -> Iterator[BufferedIOBase]:
    """Yield the `perf script` output of the data file `path`, restricted to the processes that ran the binary."""
    with run_perf("evlist", path, "-v") as event_list:
        has_branches = b"BRANCH_STACK" in event_list.read()
    check_build_id(path, mappings.binary.image)
    if not (pids := find_pids(path, mappings)):
        subject = "no process" if mappings.pid is None else f"no process with PID {mappings.pid}"
        binary_name = os.path.basename(mappings.binary.path)
        raise FormatError(f"the samples are from a different binary: {subject} mapped {binary_name}")
    field_options = ["-F", "ip,brstack"] if has_branches else ["-F", "ip", "--hide-call-graph"]
    pid_list = ",".join(map(str, sorted(pids)))
    with run_perf("script", path, "--show-mmap-events", *field_options, "--pid", pid_list) as stream:
        yield stream
