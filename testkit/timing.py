"""Measures the run time and peak memory of commands, and formats the results as Markdown tables."""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

type Command = Sequence[str | os.PathLike[str]]

KIB_PER_MIB = 1024
MAX_ERROR_LENGTH = 120


@dataclass
class Measurement:
    """The wall-clock and CPU time of each run of a command, and its peak RSS. `error` is set if the command failed."""

    wall_seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    error: str | None = None

    @property
    def best_seconds(self) -> float:
        return min(self.wall_seconds)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.wall_seconds)


def compute_paired_ratios(measurement: Measurement, baseline: Measurement) -> list[float]:
    """Return the wall time of each run of `measurement` divided by that of `baseline` in the same round."""
    pairs = zip(measurement.wall_seconds, baseline.wall_seconds, strict=True)
    return [seconds / baseline_seconds for seconds, baseline_seconds in pairs]


def format_median(values: Sequence[float], precision: int, unit: str = "") -> str:
    """Return the median of `values`, followed by their first and third quartiles if there are several values."""
    median = f"{statistics.median(values):.{precision}f}{unit}"
    if len(values) == 1:
        return median
    first_quartile, _, third_quartile = statistics.quantiles(values, method="inclusive")
    return f"{median} ({first_quartile:.{precision}f} to {third_quartile:.{precision}f})"


def measure_commands(
    commands: Mapping[str, Command],
    run_count: int = 5,
    cwd: os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> dict[str, Measurement]:
    """Time each of `commands` `run_count` times, after one untimed run that warms the caches and measures peak memory.

    Each round runs every command once, so that a change in machine speed affects all commands equally. Every other
    round is reversed, so that no command always precedes another. Standard output is discarded. If the untimed run of
    a command fails, its measurement has an `error` and no times.
    """
    measurements = {name: _measure_peak_memory(command, cwd, env) for name, command in commands.items()}
    for round_index in range(run_count):
        for name, measurement in reversed(measurements.items()) if round_index % 2 else measurements.items():
            if measurement.error is None:
                start_cpu_seconds, start_time = _get_child_cpu_seconds(), time.perf_counter()
                subprocess.run(
                    commands[name], cwd=cwd, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True
                )
                measurement.wall_seconds.append(time.perf_counter() - start_time)
                measurement.cpu_seconds.append(_get_child_cpu_seconds() - start_cpu_seconds)
    return measurements


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _measure_peak_memory(command: Command, cwd: os.PathLike[str] | None, env: Mapping[str, str] | None) -> Measurement:
    """Run `command` once, and return a measurement of its peak RSS or its error.

    The `ru_maxrss` values available to this process are unsuitable. For RUSAGE_CHILDREN, it is the maximum over all
    earlier children. For `wait4`, it is at least the RSS of this process, because it is inherited across fork and
    exec. The command is therefore forked by a new GNU time process, whose RSS is about 1 MiB.
    If the command has child processes, the result is the peak of the largest process, not the sum.
    """
    with tempfile.NamedTemporaryFile("r") as report_file:
        time_command = ["/usr/bin/time", "--format=%M", f"--output={report_file.name}", *command]
        process = subprocess.run(
            time_command, cwd=cwd, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
        )
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            return Measurement(error=f"exit {process.returncode}: {last_line[:MAX_ERROR_LENGTH]}")
        return Measurement(peak_mib=int(report_file.read()) / KIB_PER_MIB)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table_rows = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |" for row in table_rows)


def format_comparison_table(results: Mapping[str, Mapping[str, Measurement]]) -> str:
    """Return a table with one row for each workload and command in `results`.

    The ratios are relative to the first command of each workload, which is normally probelink. The time ratio is the
    median of the paired ratios.
    """
    header = ["Workload", "Command", "Median s (quartiles)", "CPU s", "Peak MiB", "Time ratio (quartiles)"]
    header += ["Memory ratio"]
    rows = [
        [workload, command_name, *_format_cells(measurement, baseline=next(iter(measurements.values())))]
        for workload, measurements in results.items()
        for command_name, measurement in measurements.items()
    ]
    return format_markdown_table(header, rows)


def _format_cells(measurement: Measurement, baseline: Measurement) -> list[str]:
    if measurement.error:
        return [measurement.error, *[""] * 4]
    cells = [
        format_median(measurement.wall_seconds, 3),
        f"{statistics.median(measurement.cpu_seconds):.3f}",
        f"{measurement.peak_mib:.0f}",
    ]
    if baseline.error or baseline is measurement:
        return [*cells, "", ""]
    return [
        *cells,
        format_median(compute_paired_ratios(measurement, baseline), 2, "x"),
        f"{measurement.peak_mib / baseline.peak_mib:.2f}x",
    ]
