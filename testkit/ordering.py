"""Writes temporal profiles, and measures the layout of an image independently of probelink.

data/sqlite-traces.proftext.xz holds 30 traces of the sqlite-ordering workload, recorded on Linux with
`-fprofile-generate -mllvm -pgo-temporal-instrumentation`.
"""

import lzma
import re
import zlib
from itertools import pairwise
from pathlib import Path

from testkit.tools import REPOSITORY_ROOT, get_llvm_tool, run

FOLD_COUNT = 4

type Trace = list[str]


def read_sqlite_traces() -> list[Trace]:
    text = lzma.decompress((REPOSITORY_ROOT / "testkit/data/sqlite-traces.proftext.xz").read_bytes()).decode()
    return [line.rstrip(",").split(",") for line in re.findall(r"# Weight:\n\d+\n(.*)", text)]


def write_profile(path: Path, traces: list[Trace], weights: list[int] | None = None) -> Path:
    """Write `traces` as an indexed profile at `path`, and as a text profile with the suffix .proftext."""
    lines = [":ir", ":temporal_prof_traces", "# Traces:", len(traces), "# Stream size:", len(traces)]
    for weight, trace in zip(weights or [1] * len(traces), traces, strict=True):
        lines += ["# Weight:", weight, ",".join(trace)]
    # Each function needs a record: its name, structural hash, counter count and counter.
    lines += [f"\n{name}\n1\n1\n1" for name in dict.fromkeys(name for trace in traces for name in trace)]
    text_path = path.with_suffix(".proftext")
    text_path.write_text("".join(f"{line}\n" for line in lines))
    run(get_llvm_tool("llvm-profdata"), "merge", "--temporal-profile-max-trace-length=1000000", text_path, "-o", path)
    return path


def find_text_section(image: Path) -> tuple[int, int]:
    """Return the address and size of the text section of `image`, according to llvm-objdump."""
    section_headers = run(get_llvm_tool("llvm-objdump"), "-h", image).stdout
    size, address = re.search(r"(?:__|\.)text +(\w+) (\w+)", section_headers).groups()
    return int(address, 16), int(size, 16)


def compute_page_fault_area(image: Path, traces: list[Trace], page_size: int) -> int:
    """Return the area under the page fault curves of `traces`, from llvm-nm's addresses for the Mach-O `image`."""
    symbols = re.findall(r"^(\w+) [tT] _(.*)", run(get_llvm_tool("llvm-nm"), "-n", image).stdout, re.MULTILINE)
    text_address, text_size = find_text_section(image)
    boundaries = [(int(address, 16), name) for address, name in symbols] + [(text_address + text_size, "")]
    pages_by_name = {
        name: range(start // page_size, (end - 1) // page_size + 1) for (start, name), (end, _) in pairwise(boundaries)
    }
    area = 0
    for trace in traces:
        touched_pages: set[int] = set()
        for name in trace:
            touched_pages.update(pages_by_name.get(name.rpartition(";")[2], ()))
            area += len(touched_pages)
    return area


def split_into_folds(traces: list[Trace]) -> list[tuple[list[Trace], list[Trace]]]:
    """Return the training traces and the held-out traces of each cross-validation fold."""
    return [
        ([trace for index, trace in enumerate(traces) if index % FOLD_COUNT != fold], traces[fold::FOLD_COUNT])
        for fold in range(FOLD_COUNT)
    ]


def measure_compressed_sizes(image: Path) -> list[int]:
    """Return the size of `image` after compression with zlib at level 6, and with zstd at level 3."""
    return [len(zlib.compress(image.read_bytes(), 6)), len(run("zstd", "-3", "-c", image, text=False).stdout)]


def list_symbols(image, symbol_types="tT"):
    """Return the symbols of `image` whose llvm-nm type letter is in `symbol_types`, in address order."""
    listing = run(get_llvm_tool("llvm-nm"), "-n", image).stdout
    return [name for name in re.findall(rf"^\w+ [{symbol_types}] (.*)", listing, re.MULTILINE) if "_mh_" not in name]
