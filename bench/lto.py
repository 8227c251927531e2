"""Compares ThinLTO links of yaml-cpp's test program with ld64.lld's: code size, link time and test results."""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from probelink.linker.load.lto.cache import LINK_ENTRY_PREFIX
from testkit.timing import Command, format_markdown_table
from testkit.tools import get_llvm_tool, run
from testkit.yaml_cpp import CONFIGURATIONS, build_yaml_cpp, run_yaml_cpp_tests

LINKERS = {"probelink": Path(sys.executable).with_name("ld64.probelink"), "ld64.lld": get_llvm_tool("ld64.lld")}
MIN_TOTAL_SECONDS = 10  # fast links are repeated for this long, to reduce the noise
# For each measurement, the prefix of the names of the cache files that are removed before each link.
CACHE_STATES = {"Empty cache": "", "Full cache": None, "Module entries only": LINK_ENTRY_PREFIX}
HEADER = ["Configuration", "Measurement", *LINKERS, "probelink / ld64.lld"]


def time_link(command: Command, workload_directory: Path, cache_directory: Path, removed_prefix: str | None) -> float:
    for path in list(cache_directory.glob("*")):
        if removed_prefix is not None and path.name.startswith(removed_prefix):
            path.unlink()
    start_time = time.perf_counter()
    run(*command, "-cache_path_lto", cache_directory, cwd=workload_directory)
    return time.perf_counter() - start_time


def time_pairs(
    commands: dict[str, Command], workload_directory: Path, directory: Path, pair_count: int, removed_prefix: str | None
) -> list[str]:
    """Return the median time of each linker, and the median of the ratios within pairs of consecutive links."""
    seconds: dict[str, list[float]] = {linker: [] for linker in commands}
    linker_order, deadline = list(commands), time.perf_counter() + MIN_TOTAL_SECONDS
    while len(seconds[linker_order[0]]) < pair_count or time.perf_counter() < deadline:
        for linker in linker_order:
            cache_directory = directory / f"{linker}.cache"
            link_seconds = time_link(commands[linker], workload_directory, cache_directory, removed_prefix)
            seconds[linker].append(link_seconds)
        linker_order.reverse()
    ratios = [probelink / lld for probelink, lld in zip(*seconds.values(), strict=True)]
    return [*(f"{statistics.median(times):.3f} s" for times in seconds.values()), f"{statistics.median(ratios):.3f}"]


def read_text_size(image_path: Path) -> int:
    listing = run(get_llvm_tool("llvm-size"), "-m", image_path).stdout
    return int(re.findall(r"Section __text: (\d+)", listing)[0])


def measure_configuration(name: str, directory: Path, pair_count: int, llvm_options: list[str]) -> list[list[str]]:
    """Return the table rows of a configuration. The links with an empty cache fill it for the later ones."""
    workload_directory = build_yaml_cpp(name)
    flags = [argument for option in llvm_options for argument in ("-mllvm", option)]
    commands: dict[str, Command] = {
        linker: [path, "@link.rsp", *flags, "-o", directory / linker] for linker, path in LINKERS.items()
    }
    rows = [
        [name, label, *time_pairs(commands, workload_directory, directory, pair_count, removed_prefix)]
        for label, removed_prefix in CACHE_STATES.items()
    ]
    size, lld_size = (read_text_size(directory / linker) for linker in LINKERS)
    rows.append([name, "`__text` bytes", f"{size:,}", f"{lld_size:,}", f"{size / lld_size:.4f}"])
    rows.append([name, "Tests", *(run_yaml_cpp_tests(directory / key, workload_directory) for key in LINKERS), ""])
    return rows


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench lto", description=__doc__)
    parser.add_argument("configurations", nargs="*", choices=CONFIGURATIONS, help="(default: all)")
    parser.add_argument("--pairs", type=int, default=3, help="the minimum number of timed pairs (default: %(default)s)")
    parser.add_argument("--mllvm", action="append", default=[], help="an LLVM option for both linkers")
    options, rows = parser.parse_args(arguments), []
    for name in options.configurations or CONFIGURATIONS:
        with tempfile.TemporaryDirectory() as directory:
            rows += measure_configuration(name, Path(directory), options.pairs, options.mllvm)
    print(format_markdown_table(HEADER, rows))
    return 0
