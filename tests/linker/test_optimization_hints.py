"""Tests arm64 linker optimization hints (LC_LINKER_OPTIMIZATION_HINT)."""

import random
import re
import struct
from collections import Counter

import pytest

from testkit import loader, tools
from testkit.project import Project
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.support import link_workload, link_workload_with_lld

LC_LINKER_OPTIMIZATION_HINT = 0x2E
MEMORY_INSTRUCTIONS = [
    "ldr x0",
    "ldr w0",
    "ldrsw x0",
    "ldr s0",
    "ldr d0",
    "ldr q0",
    "ldrb w0",
    "ldrsh x0",
    "ldr h0",
    "str x0",
]


def generate_hint_sequences(symbol):
    """Yield each hint kind with an instruction sequence that refers to `symbol`."""
    adrp, got_load = f"adrp x8, {symbol}@PAGE", [f"adrp x8, {symbol}@GOTPAGE", f"ldr x8, [x8, {symbol}@GOTPAGEOFF]"]
    yield "AdrpLdrGot", got_load
    for access in MEMORY_INSTRUCTIONS:
        yield "AdrpLdrGotLdr", [*got_load, f"{access}, [x8, #16]"]
    if symbol != "_imported":
        yield "AdrpAdd", [adrp, f"add x0, x8, {symbol}@PAGEOFF"]
        yield "AdrpAdd", [adrp, f"add x0, x9, {symbol}@PAGEOFF"]
        yield "AdrpAdrp", [adrp, adrp]
        yield "AdrpAdrp", [adrp, f"adrp x9, {symbol}@PAGE"]
        yield "AdrpAdrp", [adrp, "adrp x8, _other@PAGE"]
        for access in MEMORY_INSTRUCTIONS:
            yield "AdrpLdr", [adrp, f"{access}, [x8, {symbol}@PAGEOFF]"]
            for offset in (0, 4080):
                yield "AdrpAddLdr", [adrp, f"add x1, x8, {symbol}@PAGEOFF", f"{access}, [x1, #{offset}]"]


DATA_SECTIONS = """
    .data
    .p2align 12
    .space 32
    _near: .quad 1, 2, 3
    .zerofill __DATA,__bss,_gap,0x200020,12
    .zerofill __DATA,__bss,_far,0x2000,4
    .zerofill __DATA,__bss,_other,16,4
    .subsections_via_symbols
"""


def disassemble_text(image):
    """Return the mnemonic and operands of each instruction in __text. Operands contain absolute addresses."""
    listing = run_llvm_tool("llvm-objdump", "-d", "--section=__text", "--no-show-raw-insn", image).stdout
    return [" ".join(line.split()) for line in re.findall(r"^ *[0-9a-f]+: +\t([^<;\n]*)", listing, re.MULTILINE)]


def read_mnemonics(image):
    return [line.split()[0] for line in disassemble_text(image)]


def assemble_all_hints(project):
    lines = [".globl _main", ".p2align 2", "_main:"]
    for symbol in ("_near", "_far", "_imported"):
        for kind, sequence in generate_hint_sequences(symbol):
            labels = [f"L{len(lines)}_{index}" for index in range(len(sequence))]
            lines += [f"{label}: {line}" for label, line in zip(labels, sequence, strict=True)]
            lines.append(f".loh {kind} {', '.join(labels)}")
    return project.compile("a.s", "\n".join(lines) + DATA_SECTIONS)


@pytest.mark.quick
def test_every_hint_is_applied_as_by_lld(tmp_path):
    def link_and_disassemble(linker, *options):
        """Link with `linker` and return the instructions, with each address as a section name and an offset."""
        image = project.link(object_path, "-U", "_imported", *options, linker=linker)
        headers = run_llvm_tool("llvm-objdump", "-h", image).stdout
        section_starts = sorted(
            (int(address, 16), name) for name, address in re.findall(r"\d+ (__\w+) +\w+ (\w+)", headers)
        )

        def format_section_offset(match):
            start, name = max(section for section in section_starts if section[0] <= int(match[0], 16))
            return f"{name}+{int(match[0], 16) - start}"

        return [re.sub(r"0x1[0-9a-f]{8}", format_section_offset, line) for line in disassemble_text(image)]

    project = Project(tmp_path)
    object_path = assemble_all_hints(project)
    actual = link_and_disassemble("probelink")
    assert actual == link_and_disassemble("lld") and actual.count("nop") > 60
    assert "nop" not in link_and_disassemble("probelink", "-ignore_optimization_hints")


def test_uncompiled_kernels_produce_the_same_output(tmp_path, uncompiled):
    project = Project(tmp_path)
    arguments = assemble_all_hints(project), "-U", "_imported"
    expected = project.link(*arguments).output_path.read_bytes()
    assert expected == project.link(*arguments, source=uncompiled).output_path.read_bytes()


def test_registers_live_between_hinted_instructions_are_preserved(tmp_path):
    project = Project(tmp_path)
    source = """
        .globl _main
        .p2align 2
        _main: mov x1, #40
        L1: adrp x8, _near@PAGE
            mov x0, x1
        L2: add x1, x8, _near@PAGEOFF
            ldr x1, [x1, #8]
        L3: adrp x8, _far@PAGE
        L4: add x2, x8, _far@PAGEOFF
            mov x8, #0
        L5: ldr x2, [x2]
            add x0, x0, x1
            add x0, x0, x2
            ret
        .loh AdrpAdd L1, L2
        .loh AdrpAddLdr L3, L4, L5
    """
    image = project.link(project.compile("a.s", source + DATA_SECTIONS))
    assert read_mnemonics(image)[1:4] == ["nop", "mov", "adr"]
    assert project.run(image, check=False).returncode == 42


def test_hint_that_spans_two_functions_is_ignored(tmp_path):
    project = Project(tmp_path)
    source = ".p2align 2\n_f:\nL1: adrp x0, _near@PAGE\n_g:\nL2: add x0, x0, _near@PAGEOFF\n.loh AdrpAdd L1, L2"
    image = project.link(project.compile("a.s", source + DATA_SECTIONS), "-dylib")
    assert read_mnemonics(image) == ["adrp", "add"]
    assert "a.o: _f+0x0: ignoring an optimization hint whose instructions are not in one function" in image.stderr


SHARED_SOURCE = "inline int count; [[gnu::noinline]] inline int shared(int n) { return BODY; }\n"
MAIN_SOURCE = """
    #include "app.h"
    extern "C" int printf(const char *, ...);
    int second(), value = 5;
    static thread_local int local = 2;
    int unused() { return printf("unused"); }
    [[gnu::noinline]] int identical1() { APP_TICK(&value); return APP_TICK_ENABLED() + printf("%d ", value); }
    [[gnu::noinline]] int identical2() { APP_TICK(&value); return APP_TICK_ENABLED() + printf("%d ", value); }
    int main() { identical1(), value += ++local, identical2(); printf("%d ", shared(1)); printf("%d", second()); }
"""


@pytest.mark.parametrize("arch", ["arm64", "arm64_32"])
def test_hints_combine_with_icf_coalescing_dead_stripping_and_probes(tmp_path, arch):
    project = Project(tmp_path, arch)
    project.write_file("app.d", "provider app { probe tick(int *); };")
    tools.run_probelink("dtrace", "-h", "-s", "app.d", "-o", "app.h", cwd=tmp_path)
    source = MAIN_SOURCE if arch == "arm64" else MAIN_SOURCE.replace("thread_local", "")
    first_object = project.compile("a.cpp", SHARED_SOURCE + source, "-O2", "-DBODY=count += n * n + 2")
    second_object = project.compile(
        "b.cpp", SHARED_SOURCE + "int second() { return shared(2); }", "-O2", "-DBODY=count"
    )
    for options in ([], ["--icf=all", "-dead_strip"], ["--icf=safe_thunks"]):
        image = project.link(first_object, second_object, *options)
        assert "adr" in read_mnemonics(image)
        assert project.run(image).stdout == "5 8 3 9"


def test_sqlite_is_optimized_as_by_lld_and_runs(tmp_path):
    link_workload("sqlite-arm64", tmp_path / "actual", "-dead_strip")
    link_workload_with_lld("sqlite-arm64", tmp_path / "lld", "-dead_strip")
    actual, expected = Counter(read_mnemonics(tmp_path / "actual")), Counter(read_mnemonics(tmp_path / "lld"))
    assert actual["adr"] > 1000
    # The layouts differ, so a few targets are in range in only one of the images.
    assert (actual - expected).total() < expected["nop"] // 50
    query = "create table t as select 1.5 a union select 2; select sum(a), printf('%x', 255), date('2020-02-30') from t"
    assert loader.run(tmp_path / "actual", query).stdout == "3.5|ff|2020-03-01\n"


def test_corrupt_hints_are_applied_or_rejected(tmp_path):
    project = Project(tmp_path)
    object_path = assemble_all_hints(project)
    original_bytes = object_path.read_bytes()
    command_offset = original_bytes.index(struct.pack("<II", LC_LINKER_OPTIMIZATION_HINT, 16))
    hints_offset, hints_size = struct.unpack_from("<II", original_bytes, command_offset + 8)
    arguments = ["-arch", "arm64", "-macos_version_min", "13.0", "-dylib", "-U", "_imported", object_path]
    arguments += ["-o", tmp_path / "out"]
    link_ignoring_warnings(*arguments)
    outcomes = FuzzOutcomes()
    for seed in range(get_fuzz_run_count(100)):
        rng, contents = random.Random(seed), bytearray(original_bytes)
        for _ in range(rng.randrange(1, 6)):
            offset, length = hints_offset + rng.randrange(hints_size - 10), rng.choice([1, 1, 9, 10])
            contents[offset : offset + length] = bytes([rng.randrange(256)]) * length
        object_path.write_bytes(contents)
        for message in outcomes.try_link(seed, *arguments):
            assert "a.o: LC_LINKER_OPTIMIZATION_HINT data is truncated or malformed" in message, f"seed {seed}"
    outcomes.assert_minimum_fractions(link_fraction=0.15, error_fraction=0.4)
