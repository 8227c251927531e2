"""Tests the model of `python -m bench projection`."""

import json

import pytest

from testkit.critical_path import OUTSIDE_PASSES, measure_start_and_exit, project_total_time, read_passes
from tests.linker.support import link_workload

pytestmark = pytest.mark.quick


def create_event(category, name, start_ms, end_ms, cpu_ms=0, track=1, region=0):
    times = {"ts": start_ms * 1000, "dur": (end_ms - start_ms) * 1000, "tdur": cpu_ms * 1000}
    return {"ph": "X", "cat": category, "name": name, "tid": track, "args": {"region": region}, **times}


def test_tasks_are_scheduled_in_order_by_cpu_time_after_the_serial_time():
    events = [
        create_event("link", "link", 0, 100),
        create_event("pass", "load", 5, 15),
        create_event("pass", "parse", 20, 90),
        create_event("region", "parse_range", 30, 80, cpu_ms=21),
        create_event("task", "first", 31, 41, cpu_ms=10),
        create_event("task", "second", 32, 43, cpu_ms=10, track=2),
        create_event("task", "third", 42, 52, cpu_ms=10),
        create_event("task", "preempted", 44, 79, cpu_ms=20, track=2),
        create_event("pass", "load", 90, 93),
    ]
    passes = read_passes({"traceEvents": events})
    assert {name: link_pass.serial_time for name, link_pass in passes.items()} == {
        OUTSIDE_PASSES: 17,
        "load": 13,
        "parse": 20,
    }
    # The serial time is 50 ms, and the region's overhead is 1 ms.
    assert [project_total_time(passes, core_count) for core_count in (1, 2, 3, 4, 16)] == [101, 81, 81, 71, 71]


def test_nested_region_is_counted_once_and_shares_the_cores():
    events = [
        create_event("link", "link", 0, 50),
        create_event("region", "outer", 0, 49, cpu_ms=12),
        create_event("task", "parent", 1, 45, cpu_ms=12),
        create_event("task", "sibling", 2, 40, cpu_ms=12, track=2),
        create_event("region", "inner", 3, 40, cpu_ms=10, region=1),
        create_event("task", "child", 4, 30, cpu_ms=10, region=1),
        create_event("task", "child", 5, 30, cpu_ms=10, region=1, track=3),
    ]
    passes = read_passes({"traceEvents": events})
    assert [project_total_time(passes, core_count) for core_count in (1, 2, 8)] == [1 + 34, 1 + 17, 1 + 12]


def test_start_and_exit_exclude_writing_the_trace():
    passes = measure_start_and_exit({"beginningOfTime": 7_250_000, "endOfTime": 8_875_000}, 7, 9)
    assert [link_pass.serial_time for link_pass in passes.values()] == [250, 125]


def test_real_trace_is_attributed_to_passes_without_losing_a_task(tmp_path):
    link_workload("lua-x86_64", tmp_path / "lua", "--time-trace", "--threads=4")
    trace = json.loads((tmp_path / "lua.time-trace").read_text())
    passes = read_passes(trace)
    regions = [region for link_pass in passes.values() for region in link_pass.regions]
    assert passes["parse_objects"].regions
    assert all(link_pass.serial_time > 0 for link_pass in passes.values())
    task_cpu_microseconds = sum(event["tdur"] for event in trace["traceEvents"] if event.get("cat") == "task")
    assert sum(region.work for region in regions) * 1000 == pytest.approx(task_cpu_microseconds)
