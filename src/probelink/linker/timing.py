"""Records the time of each pass, for --time-trace and -print_statistics."""

import time
lazy from collections.abc import Callable

lazy from probelink.columns.traced_threads import Region


class Timer:
    def __init__(self) -> None:
        self.start_time = time.perf_counter()
        self.spans: list[tuple[str, float, float]] = []  # the name, start time and end time of each pass
        self.regions: list[Region] = []  # the calls of the thread pool, which only --time-trace records
        self.is_running = False

    def measure_pass[**Parameters, Result](
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Call `function` and record its span. A pass that another pass calls counts as part of the caller."""
        if self.is_running:
            return function(*args, **kwargs)
        start_time, self.is_running = time.perf_counter(), True
        try:
            return function(*args, **kwargs)
        finally:
            self.spans.append((function.__name__, start_time, time.perf_counter()))
            self.is_running = False
