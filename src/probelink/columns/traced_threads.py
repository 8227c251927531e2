"""A thread pool that records when and on which thread each task runs."""

import _thread
import time
lazy from collections.abc import Callable, Sequence

from probelink.columns.threads import ThreadPool

CYTHON_CLOSURE_PREFIX = "__pyx_scope_struct_"  # a number and the name of the enclosing function follow it


def get_function_name(function: object) -> str:
    """Return the qualified name of `function`, or for a lambda that of the function that defines it."""
    function = getattr(function, "func", function)  # unwraps a `functools.partial`
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    if name.startswith(CYTHON_CLOSURE_PREFIX):
        name = name.removeprefix(CYTHON_CLOSURE_PREFIX).lstrip("0123456789_")
    return name.replace(".<locals>", "").removesuffix(".<lambda>")


class Span:
    """The interval of a `with` statement on one thread. Times are in seconds, from `time.perf_counter`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.thread_id = _thread.get_native_id()
        self.start_time, self.start_cpu_time = time.perf_counter(), time.thread_time()

    def __exit__(self, *exception_info: object) -> None:
        self.cpu_time, self.end_time = time.thread_time() - self.start_cpu_time, time.perf_counter()


class Region(Span):
    """One call of a thread pool, on the calling thread. `tasks` maps the index of each started task to its span."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tasks: dict[int, Span] = {}


class TracedThreadPool(ThreadPool):
    """Distributes tasks as ThreadPool does, and appends a Region to `regions` for each call."""

    def __init__(self, thread_count: int, regions: list[Region]) -> None:
        super().__init__(thread_count)
        self.regions = regions

    def run_region(self, name: str, run_task: Callable[[int], object], task_names: Sequence[str]) -> None:
        def run_traced_task(index: int) -> None:
            region.tasks[index] = span = Span(task_names[index])
            with span:
                run_task(index)

        self.regions.append(region := Region(name))
        with region:
            super().run_indexed(run_traced_task, len(task_names))

    def run_indexed(self, run_task: Callable[[int], object], task_count: int) -> None:
        name = get_function_name(run_task)
        self.run_region(name, run_task, [name] * task_count)

    def run_tasks(self, tasks: Sequence[Callable[[], object]]) -> None:
        self.run_region("run_tasks", lambda index: tasks[index](), [get_function_name(task) for task in tasks])

    def run_ranges(self, run_range: Callable[[int, int], object], start: int, end: int, grain_size: int) -> None:
        name, slices = get_function_name(run_range), self.split_range(start, end, grain_size)
        self.run_region(name, lambda index: run_range(*slices[index]), [name] * len(slices))
