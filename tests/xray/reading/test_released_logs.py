"""Logs that a released version of probelink recorded remain readable. data/README.md describes the files."""

import lzma
from pathlib import Path

import pytest

from probelink.xray.account import account
from probelink.xray.reading.trace import Trace
from tests.xray.reading.support import read_folded_stacks, run_xray

pytestmark = pytest.mark.quick

DATA_DIRECTORY = Path(__file__).with_name("data")
VERSION_1_MAP = DATA_DIRECTORY / "version1-map.yaml"


@pytest.fixture
def version_1_log(tmp_path):
    path = tmp_path / "version1.xray"
    path.write_bytes(lzma.decompress((DATA_DIRECTORY / "version1.xray.xz").read_bytes()))
    return path


def test_version_1_log_has_exact_call_counts_and_no_warnings(version_1_log):
    trace = Trace(version_1_log, [VERSION_1_MAP])
    assert {row.name: row.latency.calls for row in account(trace)} == {
        "main": 1,
        "run_thread": 1,
        "call_leaf": 3,
        "leaf": 3 + 5 + 2,  # the main thread, the second thread and the child process
        "recurse": 4,
        "log_events": 1,
        "fork_child": 1,
        "run_child": 1,
    }
    assert trace.warnings == []


def test_version_1_log_retains_stack_inherited_through_fork(version_1_log):
    stacks = read_folded_stacks("-m", VERSION_1_MAP, version_1_log)
    assert stacks["main fork_child run_child call_leaf leaf"] == 2


def test_version_1_log_converts_to_same_yaml_as_in_release(version_1_log):
    result = run_xray("convert", "-f", "yaml", "-m", VERSION_1_MAP, version_1_log)
    assert result.stdout == (DATA_DIRECTORY / "version1-expected.yaml").read_text()
    assert result.stderr == ""
