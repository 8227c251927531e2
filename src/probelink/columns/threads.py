"""Runs kernels on several threads."""

# Importing `threading` would add over 2 ms to every link, and `concurrent.futures` takes as long as a small link.
import _thread
import os
lazy from collections.abc import Callable, Sequence

SLICES_PER_THREAD = 8  # balances the load when slices take different times


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ThreadPool:
    """Distributes tasks over `thread_count` threads, including the calling thread. No thread outlives a call."""

    def __init__(self, thread_count: int | None = None) -> None:
        self.thread_count = thread_count or count_available_cores()

    def run_indexed(self, run_task: Callable[[int], object], task_count: int) -> None:
        """Call `run_task(0)` to `run_task(task_count - 1)`, starting the calls in that order.

        If tasks fail, raise the exception of the one with the lowest index.
        """
        pending_indexes = iter(range(task_count))
        errors: dict[int, BaseException] = {}

        def run_worker(completion_lock: _thread.LockType) -> None:
            for task_index in pending_indexes:
                try:
                    run_task(task_index)
                except BaseException as error:
                    errors[task_index] = error
                if errors:
                    break
            completion_lock.release()

        completion_locks = [_thread.allocate_lock() for _ in range(min(self.thread_count, task_count))]
        for lock in completion_locks:
            lock.acquire()
            if lock is completion_locks[-1]:
                run_worker(lock)
                continue
            try:
                _thread.start_new_thread(run_worker, (lock,))
            except RuntimeError, MemoryError:  # a resource limit was reached; the other workers run all the tasks
                lock.release()
        for lock in completion_locks:
            lock.acquire()
        if errors:
            try:
                raise errors[min(errors)]
            finally:
                errors.clear()  # the tracebacks refer to `errors`, and that cycle would keep the tasks' memory alive

    def run_tasks(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Run the independent `tasks`. They start in order, so list the longest first."""
        self.run_indexed(lambda index: tasks[index](), len(tasks))

    def run_ranges(self, run_range: Callable[[int, int], object], start: int, end: int, grain_size: int) -> None:
        """Split `start` to `end` into slices of at least `grain_size`, and call `run_range` with the bounds of each."""
        slices = self.split_range(start, end, grain_size)
        self.run_indexed(lambda index: run_range(*slices[index]), len(slices))

    def split_range(self, start: int, end: int, grain_size: int) -> list[tuple[int, int]]:
        length = end - start
        max_slice_count = self.thread_count * SLICES_PER_THREAD if self.thread_count > 1 else 1
        slice_count = max(1, min(length // grain_size, max_slice_count))
        bounds = [start + length * index // slice_count for index in range(slice_count + 1)]
        return [(bounds[index], bounds[index + 1]) for index in range(slice_count)]
