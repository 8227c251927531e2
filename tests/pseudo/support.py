"""Helpers that build, sample and profile the programs of the pseudo probe tests."""

import os
import re
from pathlib import Path

from testkit import packages
from testkit.profgen_programs import FRAME_POINTER_FLAGS, PROBE_FLAGS, build_lua, normalize_profile, record_samples
from testkit.tools import get_llvm_tool, run, run_probelink

CASES_DIRECTORY = Path(__file__).with_name("cases")
FUZZ_RUN_COUNT = int(os.environ.get("PROBELINK_FUZZ_RUNS", 150))
AARCH64_FLAGS = ["--target=aarch64-linux-gnu", "-fuse-ld=lld"]
NO_PREINLINER = "--csspgo-preinliner=0"
FULL_CONTEXT_OPTIONS = [NO_PREINLINER, "--csprof-merge-cold-context=0", "--gen-cs-nested-profile=0"]
OUTLINING_FLAGS = {
    "cold_split": ["-mllvm", "-hot-cold-split=true", "-mllvm", "-hotcoldsplit-threshold=0"],
    "partial_inlining": ["-mllvm", "-enable-partial-inlining", "-mllvm", "-skip-partial-inlining-cost-analysis"],
}


def get_clang(version):
    if version == 22:
        return get_llvm_tool("clang")
    return packages.create_conda_environment(f"clang-{version}") / f"bin/clang-{version}"


def build_with_probes(output_path, *arguments):
    """Run clang with `arguments` in CASES_DIRECTORY, and return `output_path`."""
    run(get_llvm_tool("clang"), *PROBE_FLAGS, *FRAME_POINTER_FLAGS, *arguments, "-o", output_path, cwd=CASES_DIRECTORY)
    return output_path


def build_coroutine(directory, clang_version):
    flags = ["--target=x86_64-linux-gnu", "-std=c++20", *PROBE_FLAGS, *FRAME_POINTER_FLAGS]
    run(get_clang(clang_version), *flags, "-c", CASES_DIRECTORY / "coroutine.cpp", "-o", directory / "coroutine.o")
    run(get_llvm_tool("clang++"), directory / "coroutine.o", "-o", directory / "program")
    return directory / "program"


def get_sampled_lua():
    def build_and_record(directory):
        script = "for i = 1, 60 do pcall(function() error(('%d'):format(i):rep(i % 5):upper():gsub('1', 'x')) end) end"
        record_samples(build_lua(directory, *PROBE_FLAGS, *FRAME_POINTER_FLAGS, "-no-pie"), "-e", script, period=17)

    return packages.get_cached_directory("sampled-lua", build_and_record)


def run_profgen(program, script, *options, **run_options):
    """Run `probelink profgen` on the perf `script`, if any, and write a text profile to standard output."""
    input_options = ["--perfscript", script] if script else []
    output_options = ["--format=text", "-o", "/dev/stdout"]
    return run_probelink("profgen", "--binary", program, *input_options, *output_options, *options, **run_options)


def generate_both_profiles(directory, program, script, *options):
    """Write `probelink.prof` and `llvm.prof` to `directory`, and return the normalized lines of each."""
    arguments = ["--binary", program, "--perfscript", script, *options, "-o"]
    run_probelink("profgen", *arguments, directory / "probelink.prof")
    run(get_llvm_tool("llvm-profgen"), *arguments, directory / "llvm.prof")
    return [normalize_profile(directory / name).splitlines() for name in ("probelink.prof", "llvm.prof")]


def parse_totals(profile):
    """Return the total sample count of each top-level entry in the text `profile`."""
    return {name: int(total) for name, total in re.findall(r"^(\S.*):(\d+):\d+$", profile, re.MULTILINE)}


def get_error_message(result):
    """Assert that the command of `result` failed without a traceback, and return its standard error."""
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def corrupt_range(contents, rng, start=0, end=None):
    """Return a copy of `contents` with up to 20 random bytes between `start` and `end` replaced."""
    corrupted = bytearray(contents)
    for _ in range(rng.choice([1, 1, 3, 20])):
        byte = rng.choice([0, 0xFF, 0x80, ord("\n"), ord(" "), rng.randrange(256)])
        corrupted[rng.randrange(start, end or len(contents))] = byte
    return corrupted
