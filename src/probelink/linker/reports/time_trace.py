"""Writes the passes, parallel regions and tasks of a link for --time-trace, in Chrome's trace event format."""

import _thread
import time
lazy import json
lazy from collections.abc import Iterator

from probelink.files import AtomicFile
from probelink.linker.context import LinkContext
lazy from probelink.columns.traced_threads import Region, Span

MICROSECONDS_PER_SECOND = 1e6
PROCESS_ID, MAIN_TRACK = 1, 1

type Event = dict[str, object]


def assign_tracks(regions: list[Region]) -> dict[int, int]:
    """Return the track (`tid`) of each native thread ID. A thread reuses the track of one that ran only before it."""
    tasks = sorted((task for region in regions for task in region.tasks.values()), key=lambda task: task.start_time)
    thread_end_times = {task.thread_id: task.end_time for task in sorted(tasks, key=lambda task: task.end_time)}
    tracks = {_thread.get_native_id(): MAIN_TRACK}
    track_end_times = {MAIN_TRACK: float("inf")}
    for task in tasks:
        if task.thread_id not in tracks:
            free_tracks = (track for track, end_time in track_end_times.items() if end_time <= task.start_time)
            tracks[task.thread_id] = track = next(free_tracks, MAIN_TRACK + len(track_end_times))
            track_end_times[track] = thread_end_times[task.thread_id]
    return tracks


def format_thread_names(tracks: dict[int, int]) -> Iterator[Event]:
    for track in sorted(set(tracks.values())):
        name = "main" if track == MAIN_TRACK else f"worker {track - MAIN_TRACK}"
        yield {"name": "thread_name", "ph": "M", "pid": PROCESS_ID, "tid": track, "args": {"name": name}}


def format_events(ctx: LinkContext, link_end_time: float) -> list[Event]:
    timer, tracks = ctx.timer, assign_tracks(ctx.timer.regions)
    events = list(format_thread_names(tracks))

    def add_event(category: str, name: str, start_time: float, end_time: float, **fields: object) -> None:
        timestamp = (start_time - timer.start_time) * MICROSECONDS_PER_SECOND
        duration = (end_time - start_time) * MICROSECONDS_PER_SECOND
        if duration >= ctx.options.time_trace_granularity:
            event = {"name": name, "cat": category, "ph": "X", "pid": PROCESS_ID, "tid": MAIN_TRACK}
            events.append({**event, "ts": timestamp, "dur": duration, **fields})

    def add_span(category: str, span: Span, **arguments: int) -> None:
        track, cpu_time = tracks[span.thread_id], span.cpu_time * MICROSECONDS_PER_SECOND
        add_event(category, span.name, span.start_time, span.end_time, tid=track, tdur=cpu_time, args=arguments)

    add_event("link", "link", timer.start_time, link_end_time)
    for name, start_time, end_time in timer.spans:
        add_event("pass", name, start_time, end_time)
    for region_index, region in enumerate(timer.regions):
        add_span("region", region, region=region_index)
        for task_index, task in sorted(region.tasks.items()):
            add_span("task", task, region=region_index, index=task_index)
    return events


def write_time_trace(ctx: LinkContext) -> None:
    """Write the trace. `beginningOfTime` is the Unix time of timestamp 0, and `endOfTime` that of writing the trace."""
    link_end_time = time.perf_counter()  # before `json` is imported
    beginning = int((time.time() - link_end_time + ctx.timer.start_time) * MICROSECONDS_PER_SECOND)
    events = json.dumps(format_events(ctx, link_end_time))
    with AtomicFile(ctx.options.time_trace or f"{ctx.options.output_path}.time-trace") as file:
        end = int(time.time() * MICROSECONDS_PER_SECOND)
        file.write(f'{{"traceEvents": {events}, "beginningOfTime": {beginning}, "endOfTime": {end}}}'.encode())
