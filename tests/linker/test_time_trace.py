"""Tests --time-trace and the thread pool that records its tasks."""

import json
import threading
import time
from functools import partial
from itertools import combinations

import pytest

from probelink.columns.traced_threads import TracedThreadPool
from probelink.linker.reports.time_trace import assign_tracks
from tests.linker.support import link_workload

pytestmark = pytest.mark.quick

TOLERANCE_MICROSECONDS = 0.01  # for floating-point rounding


def contains(outer, inner):
    end_difference = outer["ts"] + outer["dur"] - inner["ts"] - inner["dur"]
    return outer["ts"] <= inner["ts"] and end_difference > -TOLERANCE_MICROSECONDS


def test_trace_nests_named_tasks_in_regions_and_passes(tmp_path):
    start_time = time.time()
    traced_output = link_workload("lua-x86_64", tmp_path / "lua", "--time-trace", "--threads=3").read_bytes()
    trace = json.loads((tmp_path / "lua.time-trace").read_text())
    assert start_time < trace["beginningOfTime"] / 1e6 < trace["endOfTime"] / 1e6 < time.time()
    assert traced_output == link_workload("lua-x86_64", tmp_path / "lua").read_bytes()

    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    thread_names = {event["tid"]: event["args"]["name"] for event in trace["traceEvents"] if event["ph"] == "M"}
    assert thread_names.keys() == {span["tid"] for span in spans}
    assert thread_names.items() <= {1: "main", 2: "worker 1", 3: "worker 2"}.items()
    regions = {span["args"]["region"]: span for span in spans if span["cat"] == "region"}
    tasks = [span for span in spans if span["cat"] == "task"]
    assert all(contains(regions[task["args"]["region"]], task) and task["tdur"] >= 0 for task in tasks)
    (parse_pass,) = [span for span in spans if span["name"] == "parse_objects"]
    assert any(contains(parse_pass, task) for task in tasks)
    assert any(task["name"].endswith("build_export_trie") for task in tasks)
    for first, second in combinations(sorted(spans, key=lambda span: span["ts"]), 2):
        if first["tid"] == second["tid"] and second["ts"] < first["ts"] + first["dur"] - TOLERANCE_MICROSECONDS:
            assert contains(first, second)


def test_concurrent_tasks_get_distinct_tracks_that_later_regions_reuse():
    regions, barrier = [], threading.Barrier(3, timeout=30)
    pool = TracedThreadPool(3, regions)
    pool.run_tasks([barrier.wait, partial(barrier.wait, 30), barrier.wait])
    pool.run_ranges(lambda start, end: barrier.wait(), 0, 3, 1)
    tracks = assign_tracks(regions)
    assert [sorted(tracks[task.thread_id] for task in region.tasks.values()) for region in regions] == [[1, 2, 3]] * 2
    assert [{task.name for task in region.tasks.values()} for region in regions] == [
        {"Barrier.wait"},
        {"test_concurrent_tasks_get_distinct_tracks_that_later_regions_reuse"},
    ]
