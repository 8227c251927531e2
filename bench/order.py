"""Compare ordering and code folding with ld64.lld: `python -m bench order [startup] [compression] [folding]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from testkit import workloads
from testkit.ordering import (
    FOLD_COUNT,
    compute_page_fault_area,
    find_text_section,
    measure_compressed_sizes,
    read_sqlite_traces,
    split_into_folds,
    write_profile,
)
from testkit.timing import format_comparison_table, format_markdown_table, measure_commands
from testkit.tools import get_llvm_tool, run

COMPRESSION_WORKLOADS = [
    "llvm23",
    "skia-arm64",
    "skia-x86_64",
    "epos-objc-ios",
    "sqlite-arm64",
    "lua-arm64",
    "lua-x86_64",
]
COMPRESSORS = ["zlib -6", "zstd -3"]  # The order matches the result of measure_compressed_sizes.
PAGE_SIZES = [16384, 4096]


def build_link_commands(output_directory: Path, *flags: str) -> dict[str, list]:
    """Return a command for each linker, which writes `output_directory/LINKER/out`."""
    programs = {
        "probelink": [Path(sys.executable).with_name("ld64.probelink")],
        "ld64.lld": [get_llvm_tool("ld64.lld")],
    }
    commands = {}
    for linker, program in programs.items():
        (output_directory / linker).mkdir(exist_ok=True)
        commands[linker] = [*program, "@link.rsp", *flags, "-o", output_directory / linker / "out"]
    return commands


def benchmark_startup(output_directory: Path, options: argparse.Namespace) -> None:
    workload_directory = workloads.build_workload("sqlite-ordering")
    unordered_image, relinked_image = output_directory / "unordered", output_directory / "relinked"
    profile, order_file = output_directory / "fold.profdata", output_directory / "order"
    lld_command = [get_llvm_tool("ld64.lld"), "@link.rsp"]
    order_command = [Path(sys.executable).with_name("probelink"), "order", "--profile", profile]
    link_commands = build_link_commands(output_directory, f"--irpgo-profile={profile}", "--bp-startup-sort=function")
    run(*lld_command, "-o", unordered_image, cwd=workload_directory)
    images = {linker: output_directory / linker / "out" for linker in link_commands}
    images |= {"probelink order, linked by ld64.lld": relinked_image, "input order": unordered_image}
    areas = {label: dict.fromkeys(PAGE_SIZES, 0) for label in images}
    for training_traces, held_out_traces in split_into_folds(read_sqlite_traces()):
        write_profile(profile, training_traces)
        for command in *link_commands.values(), [*order_command, unordered_image, "-o", order_file]:
            run(*command, cwd=workload_directory)
        run(*lld_command, "-order_file", order_file, "-o", relinked_image, cwd=workload_directory)
        for label, image in images.items():
            for page_size in PAGE_SIZES:
                areas[label][page_size] += compute_page_fault_area(image, held_out_traces, page_size)
    print(f"Startup: SQLite, area on the held-out traces of {FOLD_COUNT} folds, relative to ld64.lld\n")
    table_rows = [
        [label, *(f"{areas[label][page_size] / areas['ld64.lld'][page_size]:.3f}" for page_size in PAGE_SIZES)]
        for label in images
    ]
    print(format_markdown_table(["Order", "16 KiB pages", "4 KiB pages"], table_rows), end="\n\n")
    timings = measure_commands(link_commands, options.runs, workload_directory)
    print(format_comparison_table({"sqlite-ordering": timings}), end="\n\n")


def benchmark_compression(output_directory: Path, options: argparse.Namespace) -> None:
    unordered_command = build_link_commands(output_directory, "-S", "-x")["probelink"]
    link_commands = build_link_commands(output_directory, "-S", "-x", "--bp-compression-sort=both")
    timings, table_rows = {}, []
    for workload in options.workload or COMPRESSION_WORKLOADS:
        workload_directory = workloads.build_workload(workload)
        run(*unordered_command, cwd=workload_directory)
        unordered_sizes = measure_compressed_sizes(output_directory / "probelink/out")
        timings[workload] = measure_commands(link_commands, options.runs, workload_directory)
        probelink_sizes = measure_compressed_sizes(output_directory / "probelink/out")
        lld_sizes = measure_compressed_sizes(output_directory / "ld64.lld/out")
        for index, compressor in enumerate(COMPRESSORS):
            ratios = (f"{probelink_sizes[index] / baseline[index]:.4f}" for baseline in (lld_sizes, unordered_sizes))
            table_rows.append([workload, compressor, probelink_sizes[index], lld_sizes[index], *ratios])
    print("Compression: `-S -x --bp-compression-sort=both`\n\n" + format_comparison_table(timings), end="\n\n")
    header = ["Workload", "Compressor", "probelink bytes", "ld64.lld bytes", "Against ld64.lld", "Against input order"]
    print(format_markdown_table(header, table_rows), end="\n\n")


def benchmark_folding(output_directory: Path, options: argparse.Namespace) -> None:
    link_commands = build_link_commands(output_directory, "-dead_strip", "--icf=all")
    timings = measure_commands(link_commands, options.runs, workloads.build_workload("mlir-opt"))
    print("Folding: `-dead_strip --icf=all`\n\n" + format_comparison_table({"mlir-opt": timings}), end="\n\n")
    table_rows = [
        [linker, timing.error or find_text_section(output_directory / linker / "out")[1]]
        for linker, timing in timings.items()
    ]
    print(format_markdown_table(["Linker", "__text bytes"], table_rows), end="\n\n")


BENCHMARKS = {"startup": benchmark_startup, "compression": benchmark_compression, "folding": benchmark_folding}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench order", description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="the number of timed runs of each command")
    parser.add_argument(
        "--workload", action="append", choices=workloads.RECIPES, help="a workload for the compression benchmark"
    )
    options = parser.parse_args(arguments)
    if unknown_names := set(options.benchmarks) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    for name in options.benchmarks or BENCHMARKS:
        with tempfile.TemporaryDirectory() as output_directory:
            BENCHMARKS[name](Path(output_directory), options)
