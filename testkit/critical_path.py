"""Reads a trace from --time-trace, and models the time of that link on any number of cores. Times are in ms."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

MICROSECONDS_PER_MS = 1000
OUTSIDE_PASSES = "(between passes)"

type Event = Mapping[str, Any]


@dataclass
class Task:
    name: str
    cpu_time: float  # excludes `regions`
    regions: list[Region] = field(default_factory=list)  # the calls of the thread pool that this task makes

    def project_time(self, core_count: int) -> float:
        return self.cpu_time + sum(region.project_time(core_count) for region in self.regions)


@dataclass
class Region:
    """One call of the thread pool."""

    name: str
    overhead: float = 0  # the CPU time of the calling thread outside its tasks, which is mostly starting threads
    tasks: list[Task] = field(default_factory=list)  # in starting order

    @property
    def work(self) -> float:
        return sum(task.project_time(1) for task in self.tasks)

    def project_time(self, core_count: int) -> float:
        """Return the time until the last task ends, if each task starts in order on the first idle core."""
        end_times = [0.0] * min(core_count, len(self.tasks))
        for task in self.tasks:
            heapq.heapreplace(end_times, end_times[0] + task.project_time(core_count))
        return self.overhead + max([*end_times, self.work / core_count])  # nested regions share the same cores


@dataclass
class Pass:
    """All the calls of one pass."""

    serial_time: float = 0  # the wall time outside `regions`
    regions: list[Region] = field(default_factory=list)

    def project_time(self, core_count: int) -> float:
        return self.serial_time + sum(region.project_time(core_count) for region in self.regions)


def iterate_with_parents(events: Iterable[Event]) -> Iterator[tuple[Event, Event | None]]:
    """Yield each complete event in starting order, with the innermost event of its thread that contains it."""
    stacks = defaultdict(list)
    complete_events = [event for event in events if event["ph"] == "X"]
    for event in sorted(complete_events, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks[event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        yield event, stack[-1] if stack else None
        stack.append(event)


def read_passes(trace: Mapping[str, Any]) -> dict[str, Pass]:
    """Return the passes of `trace` by name. They cover the whole link, because one of them is OUTSIDE_PASSES."""
    passes: dict[str, Pass] = defaultdict(Pass)
    regions: dict[int, Region] = {}
    tasks: dict[int, Task] = {}  # by the `id` of their events

    def get_pass(event: Event) -> Pass:
        return passes[event["name"] if event["cat"] == "pass" else OUTSIDE_PASSES]

    for event, parent in iterate_with_parents(trace["traceEvents"]):
        wall_time, cpu_time = event["dur"] / MICROSECONDS_PER_MS, event.get("tdur", 0) / MICROSECONDS_PER_MS
        if event["cat"] == "task":
            tasks[id(event)] = Task(event["name"], cpu_time)
            regions[event["args"]["region"]].tasks.append(tasks[id(event)])
            if parent:  # the task ran on the thread that called the pool
                regions[event["args"]["region"]].overhead -= cpu_time
        elif event["cat"] == "region":
            regions[event["args"]["region"]] = region = Region(event["name"], cpu_time)
            if parent["cat"] == "task":
                tasks[id(parent)].regions.append(region)
                tasks[id(parent)].cpu_time -= cpu_time
            else:
                get_pass(parent).regions.append(region)
                get_pass(parent).serial_time -= wall_time
        elif event["cat"] == "link" or (parent and parent["cat"] in ("link", "pass")):
            get_pass(event).serial_time += wall_time
            if parent:
                get_pass(parent).serial_time -= wall_time
    return dict(passes)


def measure_start_and_exit(trace: Mapping[str, Any], spawn_time: float, exit_time: float) -> dict[str, Pass]:
    """Return the two parts of the process that `trace` omits, given the Unix times in seconds of its start and end."""
    return {
        "(interpreter start and imports)": Pass(trace["beginningOfTime"] / MICROSECONDS_PER_MS - spawn_time * 1000),
        "(exit)": Pass(exit_time * 1000 - trace["endOfTime"] / MICROSECONDS_PER_MS),
    }


def project_total_time(passes: Mapping[str, Pass], core_count: int) -> float:
    return sum(link_pass.project_time(core_count) for link_pass in passes.values())
