"""Fuzzes each input file format through `probelink.link`. PROBELINK_FUZZ_RUNS sets the number of cases."""

import random
import re
import time
from pathlib import Path

import pytest

from testkit.image_checks import allow_violations
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.support import CheckedProject

MAX_CPU_SECONDS = 2
MAX_OUTPUT_SIZE = MAX_MEMORY_GROWTH = 200 << 20
OPTION_SETS = [[], ["-dead_strip"], ["-no_fixup_chains"], ["-all_load"], ["-ObjC", "--icf=all"]]
BOUNDARY_VALUES = [
    0,
    1,
    2,
    3,
    7,
    8,
    0x18,
    0x7F,
    0x80,
    0xFF,
    0x100,
    0xFFFF,
    0x7FFFFFFF,
    0x80000000,
    0xFFFFFFFE,
    0xFFFFFFFF,
]
SYNTAX_TOKENS = [*b"[ ] { } ' \" : ,".split(), b"- ", b"\n", b"---", b"#", b"$", b"\0", b"9" * 30, b"[]"]
CXX_SOURCE = r"""
    struct Base { virtual int get() { return 1; } };
    void may_throw(const char *, double);
    thread_local int counter = 1;
    inline int shared() { static int calls; return ++calls; }
    __attribute__((constructor)) static void start() { asm volatile(".cfi_escape 0"); may_throw("start", 0.25); }
    asm(".comm _tentative, 64, 4\n.globl _alias\n_alias = _elsewhere\n.linker_option \"-lSystem\"");
    int entry(int which) {
      try { may_throw("text", which * 1.7); } catch (Base &base) { return base.get(); }
      switch (which) { case 0: return counter; case 1: return shared(); case 2: return 9; case 3: return Base().get(); }
      return 0;
    }"""
OBJC_SOURCE = """
    __attribute__((objc_root_class)) @interface Root - (id)name; @end
    @implementation Root - (id)name { return @"root"; } @end
    @implementation Root (More) - (id)more { return [self name]; } @end"""
TBD_SOURCE = """\
    --- !tapi-tbd
    tbd-version: 4
    targets: [ arm64-macos, x86_64-macos ]
    install-name: '/usr/lib/libouter.dylib'
    current-version: 1.2.3
    reexported-libraries:
      - targets: [ arm64-macos, x86_64-macos ]
        libraries: [ /opt/libinner.dylib ]
    exports:
      - targets: [ arm64-macos, x86_64-macos ]
        symbols: [ _elsewhere, '$ld$hide$os13.0$_old', '$ld$previous$/opt/libold.dylib$1.0$1$12.0$14.0$_moved$' ]
        objc-classes: [ Thing ]
        weak-symbols: [ _weak ]
    --- !tapi-tbd
    tbd-version: 4
    targets: [ arm64-macos, x86_64-macos ]
    install-name: /opt/libinner.dylib
    exports:
      - targets: [ arm64-macos, x86_64-macos ]
        symbols: [ _inner ]
    ..."""


def corrupt_contents(original_bytes, rng):
    """Return `original` truncated or with a few mutations: syntax tokens in text, and integers or bits in binaries."""
    contents = bytearray(original_bytes)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset, mutation_selector = rng.randrange(len(contents)), rng.random()
        if mutation_selector < 0.05:
            return contents[:offset]
        if contents.isascii():
            contents[offset : offset + rng.choice([0, 1, 1, 9])] = rng.choice(SYNTAX_TOKENS)
        elif mutation_selector < 0.4:
            aligned_offset = offset & ~3
            contents[aligned_offset : aligned_offset + 4] = rng.choice(BOUNDARY_VALUES).to_bytes(4, "little")
        elif mutation_selector < 0.8:
            contents[offset] ^= 1 << rng.randrange(8)
        else:
            contents[offset] = rng.randrange(256)
    return contents


def create_objects(project):
    return [
        project.compile("cxx.cpp", CXX_SOURCE, "-O1"),
        project.compile("debug.cpp", CXX_SOURCE, "-g"),
        project.compile("objc.m", OBJC_SOURCE),
    ]


def create_archives(project):
    members = [
        project.compile("a_name_too_long_for_a_header.c", "int one = 1;"),
        project.compile("b.c", "int required = 2;"),
    ]
    for name, flags in (("gnu.a", ["--format=gnu"]), ("thin.a", ["--format=gnu", "--thin"])):
        run_llvm_tool("llvm-ar", *flags, "rcs", name, *(member.name for member in members), cwd=project.directory)
    run_llvm_tool(
        "llvm-lipo", "-create", project.create_archive("bsd.a", *members), "-output", project.directory / "fat.a"
    )
    return [project.directory / name for name in ("bsd.a", "gnu.a", "thin.a", "fat.a")]


@allow_violations("signature-missing", "segment-alignment")
def create_dylibs(project):
    """Return dylibs with no section contents and small pages, so that most mutations affect bytes that are parsed."""
    object_path = project.compile(
        "lib.s", "".join(f".globl {name}\n{name} = 1\n" for name in ("_required", "_require", "_other"))
    )
    arguments = [
        "-dylib",
        object_path,
        "-segalign",
        "0x1000",
        "-rpath",
        "/opt",
        "-no_adhoc_codesign",
        "-reexport-lSystem",
    ]
    return [
        project.link(*arguments, fixup_option, output_path=f"{fixup_option}.dylib").output_path
        for fixup_option in ("-fixup_chains", "-no_fixup_chains")
    ]


def create_stubs(project):
    run_llvm_tool(
        "llvm-readtapi",
        project.write_file("v4.tbd", TBD_SOURCE),
        "--filetype=tbd-v5",
        "--compact",
        "-o",
        project.directory / "v5.tbd",
    )
    return [project.directory / "v4.tbd", project.directory / "v5.tbd"]


def reset_peak_resident_size():
    """Reset this process's peak resident size to its current resident size, and return it in bytes.

    Without the reset, the peak (like ru_maxrss) covers all earlier tests, and hides any growth that stays below it.
    """
    Path("/proc/self/clear_refs").write_text("5")
    return read_peak_resident_size()


def read_peak_resident_size():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize("create_inputs", [create_objects, create_archives, create_dylibs, create_stubs])
@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_corrupt_input_links_or_is_named_in_the_error(tmp_path, arch, create_inputs):
    project, fuzzed_path, output_path = CheckedProject(tmp_path, arch), tmp_path / "fuzzed", tmp_path / "out"
    original_contents = [path.read_bytes() for path in create_inputs(project)]
    for name in ("libSystem.tbd", "libSystem.B.tbd"):
        project.write_file(f"sdk/usr/lib/{name}", TBD_SOURCE.replace("libouter", "libSystem.B"))
    arguments = ["-arch", arch, "-platform_version", "macos", "13", "13", "-syslibroot", tmp_path / "sdk", "-dylib"]
    arguments += [fuzzed_path, project.compile("other.c", "int elsewhere = 1;")]
    arguments += ["-u", "_required", "-undefined", "dynamic_lookup", "-o", output_path]
    for original_bytes in original_contents:
        fuzzed_path.write_bytes(original_bytes)
        for options in OPTION_SETS:
            link_ignoring_warnings(*arguments, *options)

    outcomes, initial_resident_size = FuzzOutcomes(), reset_peak_resident_size()
    for seed in range(get_fuzz_run_count(120) // 2):
        rng, start_time = random.Random(seed), time.process_time()
        fuzzed_path.write_bytes(corrupt_contents(rng.choice(original_contents), rng))
        for message in outcomes.try_link(seed, *arguments, *rng.choice(OPTION_SETS)):
            assert fuzzed_path.name in message, f"seed {seed}"
        assert time.process_time() - start_time <= MAX_CPU_SECONDS, f"seed {seed}"
        assert output_path.stat().st_size <= MAX_OUTPUT_SIZE, f"seed {seed}"
    # The linker reads only the load commands and the exports of a dylib, so fewer of its mutations are errors.
    outcomes.assert_minimum_fractions(link_fraction=0.2, error_fraction=0.1 if create_inputs is create_dylibs else 0.15)
    assert read_peak_resident_size() - initial_resident_size < MAX_MEMORY_GROWTH
