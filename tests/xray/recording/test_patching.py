"""Tests sled patching and the trampolines on each target."""

import re
import struct
from pathlib import Path

import pytest

from testkit.tools import get_llvm_tool, run
from tests.xray.recording.decoder import Trace
from tests.xray.recording.machine_state import (
    format_assembly_file,
    format_function,
    format_sled,
    generate_register_functions,
    get_register_moves,
)
from tests.xray.recording.targets import (
    AARCH64,
    ALL_TARGETS,
    ARM,
    HEXAGON,
    LIBC_TARGETS,
    X86_64,
    build_program,
    get_link_flags,
    parametrize_targets,
    record_trace,
    run_program,
    run_record_command,
)

ENTRY, EXIT, TAIL = range(3)
HOST_VECTOR_KIND = "zmm" if " avx512f" in Path("/proc/cpuinfo").read_text() else "ymm"
HEXAGON_HVX = HEXAGON._replace(hvx=True)
VECTOR_KINDS = {"x86_64": HOST_VECTOR_KIND, "aarch64": "z", "arm": "d", "hexagon": ""}
VECTOR_FLAGS = {"aarch64": ["-march=armv8-a+sve"], "arm": ["-mfpu=neon"]}
RETURN_INSTRUCTIONS = {"x86_64": "ret", "aarch64": "ret", "arm": "bx lr", "hexagon": "jumpr r31"}
DRIVER_TEMPLATE = """
#include "common.h"
#include <xray/xray_interface.h>
long function_under_test(long);
UNTRACED static void print_event(int32_t function_id, enum XRayEntryType kind) { print_value("kind ", kind); }
UNTRACED int main(void) { __xray_set_handler(print_event); print_value("status ", __xray_patch()); %s; return 0; }
"""


def emulate_cpu(target, cpu_model):
    """Return a copy of `target` that runs under qemu with `-cpu cpu_model`."""
    return target._replace(emulator_command=(*(target.emulator_command or ["qemu-x86_64"]), "-cpu", cpu_model))


def build_driver(target, statements, assembly, flags=()):
    """Link `assembly` with a main function that patches all sleds and then executes the C code `statements`."""
    return build_program(target, ("main.c", DRIVER_TEMPLATE % statements), ("functions.s", assembly), flags=flags)


@parametrize_targets(ALL_TARGETS)
@pytest.mark.parametrize("optimization_level", ["-O0", "-O2", "-Os"])
def test_patching_preserves_arguments_and_return_values(target, optimization_level):
    assembly = generate_register_functions(target.name, VECTOR_KINDS[target.name], ENTRY)
    flags = [optimization_level, *VECTOR_FLAGS.get(target.name, [])]
    program = build_program(target, "calling_convention.c", ("moves.s", assembly), flags=flags)
    # This mirrors compute_checksum() in calling_convention.c, starting from fib(15) = 610.
    checksum = ((((610 * 31 + 661) * 31 + 204) * 31 + 6 + 8 + 1 + 9 + 3) * 31 + 4 + 1) * 31 + 18
    count_lines = ["fib 1973"] * 2 + ["return_early 2"] * 2 + ["multiply_64_bit 2"] * 2
    assert run_program(target, program).stdout.splitlines() == [f"result {checksum & 0xFFFFFFFF}"] * 3 + count_lines


@pytest.mark.parametrize(
    ("target", "vector_kind"),
    [
        (X86_64, HOST_VECTOR_KIND),
        (emulate_cpu(X86_64, "qemu64"), "xmm"),  # this CPU model has neither XSAVE nor an invariant TSC
        (AARCH64, "z"),
        (AARCH64._replace(freestanding=True), "z"),
        (emulate_cpu(AARCH64, "max,sve-default-vector-length=256"), "z"),
        (emulate_cpu(AARCH64, "cortex-a57"), "q"),
        (ARM, "d"),
        (HEXAGON, ""),
        (HEXAGON_HVX, "hvx"),
    ],
    ids=lambda parameter: getattr(parameter, "name", parameter),
)
def test_patched_sled_preserves_every_register(tmp_path, target, vector_kind):
    assembly = generate_register_functions(target.name, vector_kind, ENTRY)
    flags = VECTOR_FLAGS.get(target.name, []) if vector_kind != "q" else []
    trace = record_trace(tmp_path, target, build_program(target, "registers.c", ("moves.s", assembly), flags=flags))
    register_names = list(reversed(get_register_moves(target.name, vector_kind)))
    modified_registers = [register_names[int(line.split()[1])] for line in trace.stdout.splitlines()]
    assert modified_registers == []
    assert trace.entry_counts["run_sled"] == 2


def test_avx_arguments_are_preserved_across_a_handler_that_calls_libc():
    source = """
    #include "common.h"
    #include <immintrin.h>
    #include <string.h>
    #include <xray/xray_interface.h>
    static char *volatile text = "long enough for strlen to use its vector code, and to clear the upper halves";
    static volatile int text_length;
    UNTRACED static void clobber_ymm_registers(int32_t function_id, enum XRayEntryType kind) {
      text_length = strlen(text), _mm256_zeroupper();
    }
    NOINLINE __m256d double_values(__m256d values) { return values + values; }
    UNTRACED int main(int argc, char **argv) {
      __xray_set_handler(clobber_ymm_registers), __xray_patch();
      return double_values(_mm256_set1_pd(argc))[3] != 2 || !text_length;
    }"""
    run_program(X86_64, build_program(X86_64, ("main.c", source), flags=["-mavx"]))


@parametrize_targets(ALL_TARGETS)
def test_runtime_implements_xray_interface(target):
    assert run_program(target, build_program(target, "interface.c")).stdout == "packed 33554435\nid 2\n"


def test_compiler_rt_passes_the_xray_interface_test(tmp_path):
    source_path = build_program(X86_64, "interface.c").with_name("interface.c")
    # Omit the checks where compiler-rt differs: it only warns about invalid IDs, and it passes event arguments to
    # the handlers after the sleds have clobbered them.
    lines = [line for line in source_path.read_text().splitlines() if not re.search(r"FAILED|CHECK\(emit", line)]
    (tmp_path / "main.c").write_text("\n".join(lines).replace("#ifdef __LP64__", "#if 0"))
    flags = ["-O2", "-fxray-instrument", "-fxray-instruction-threshold=1", "-I", source_path.parent]
    run(get_llvm_tool("clang"), *flags, "main.c", "-lstdc++", cwd=tmp_path)
    assert run(tmp_path / "a.out").stdout == "packed 33554435\nid 2\n"


@parametrize_targets(LIBC_TARGETS)
def test_patching_is_safe_while_other_threads_execute_sleds(target):
    run_program(target, build_program(target, "processes.c"), "toggle_patching")


@pytest.mark.parametrize("flag", ["-march=znver2", "-march=silvermont", "-march=k8", "-fcf-protection=full"])
def test_x86_sleds_with_other_nop_encodings_are_patched(tmp_path, flag):
    program = build_program(X86_64, "stacks.c", flags=[flag, "-mno-sse4a", "-mno-3dnow"])
    assert record_trace(tmp_path, X86_64, program, "make_many_calls").exit_counts["fib"] == 57313


@parametrize_targets(ALL_TARGETS)
def test_sled_with_unexpected_instructions_is_not_patched(tmp_path, target):
    sled = format_sled(
        target.name, "function_under_test", ENTRY, f".rept 16; {RETURN_INSTRUCTIONS[target.name]}; .endr"
    )
    statements = """
    const char *code = (const char *)function_under_test;
    function_under_test(0);
    print_value("", code[0] == code[4] && code[1] == code[5])"""
    program = build_driver(target, statements, format_assembly_file(format_function("function_under_test", sled)))
    result = run_record_command(tmp_path, *target.emulator_command, program)
    assert result.stdout == "status 3\n1\n"
    assert "warning: 1 sleds were not patched" in result.stderr
    assert not Trace(tmp_path / "log").events


def test_arm_conditional_return_emits_an_event_only_when_taken():
    functions, statements = [], ""
    for condition in ("eq", "ne", "cs", "cc", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le", "al"):
        name = f"return_if_{condition}"
        body = f"msr apsr_nzcvq, r0; mov r0, #1; {format_sled('arm', name, EXIT)}; bx{condition} lr; mov r0, #0; bx lr"
        functions.append(format_function(name, body))
        statements += f"long {name}(long);"
        statements += f'for (long nzcv = 0; nzcv < 16; nzcv++) print_value("taken ", {name}(nzcv << 28));'
    stdout = run_program(ARM, build_driver(ARM, statements, format_assembly_file(*functions))).stdout
    assert stdout.replace("kind 1\ntaken 1\n", "").replace("taken 0\n", "") == "status 1\n"
    assert stdout.count("taken 1") == 7 * 16 + 16


@pytest.mark.parametrize(
    ("packet", "taken_predicate_values", "expected_kind"),
    [
        ("jumpr r31", [0, 1], EXIT),
        ("if (p2) jumpr r31", [1], EXIT),
        ("if (!p3) jumpr:t r31", [0], EXIT),
        ("if (p1) dealloc_return", [1], EXIT),
        ("if (!p0) dealloc_return", [0], EXIT),
        ("{ r3 = add(r20, #99) | if (!p1) jumpr r31 }", [0], EXIT),
        # The next three packets are encoded as duplexes.
        ("{ r3 = #1 | if (p0) jumpr r31 }", [1], EXIT),
        ("{ r3 = memw(r29 + #0) | if (!p0) dealloc_return }", [0], EXIT),
        ("{ r3 = #1 | dealloc_return }", [0, 1], EXIT),
        ("if (p1) jumpr r4", [1], TAIL),
    ],
)
def test_hexagon_conditional_return_emits_an_event_only_when_taken(packet, taken_predicate_values, expected_kind):
    prologue, return_instruction = ("allocframe(#8)", "dealloc_return") if "dealloc" in packet else ("", "jumpr r31")
    predicate = next((f"p{index}" for index in range(4) if f"p{index}" in packet), "p0")
    # The packet's predicate register gets the function's argument, and the other three get its negation.
    set_negated_predicates = "; ".join(f"p{index} = cmp.eq(r0, #0)" for index in range(4))
    setup = f"r4 = r31; {prologue}; {set_negated_predicates}; {predicate} = cmp.eq(r0, #1); r0 = #1"
    long_sled = format_sled(
        "hexagon", "function_under_test", EXIT, ".word 0x5800c00e; .rept 6; .word 0x7f00c000; .endr"
    )
    function = format_function("function_under_test", setup, long_sled, packet, "r0 = #0", return_instruction)
    statements = """
    print_value("taken ", function_under_test(0));
    print_value("taken ", function_under_test(1));
    __xray_unpatch();
    print_value("taken ", function_under_test(1))"""
    stdout = run_program(HEXAGON, build_driver(HEXAGON, statements, format_assembly_file(function))).stdout
    patched_output = "".join(
        f"kind {expected_kind}\ntaken 1\n" if value in taken_predicate_values else "taken 0\n" for value in (0, 1)
    )
    assert stdout == f"status 1\n{patched_output}taken {int(1 in taken_predicate_values)}\n"


@pytest.mark.parametrize("padding_size", [0, 0x345678 * 4])
@pytest.mark.parametrize("section", [".text", '.section .after, "ax"'])
def test_hexagon_patch_matches_llvm_mc_encoding(tmp_path, padding_size, section):
    """Cover positive and negative displacements, both within and beyond the range of a call without an extender."""
    padding = f".zero {padding_size}"
    sled = format_sled("hexagon", "function_under_test", ENTRY)
    function = format_function("function_under_test", sled, "jumpr r31").replace(".text", section, 1)
    assembly = format_assembly_file(f"{section}\n{padding}\n{function}{padding}\n")
    statements = """
    function_under_test(0);
    for (int index = 0; index < 5; index++)
      print_value("", ((volatile unsigned *)function_under_test)[index])"""
    program = build_driver(HEXAGON, statements, assembly, flags=["-Wno-everything"])
    _, event_line, *actual_words = run_program(HEXAGON, program).stdout.splitlines()
    assert event_line == "kind 0"

    symbols = [line.split() for line in run(get_llvm_tool("llvm-nm"), "--defined-only", program).stdout.splitlines()]
    address_by_name = {name: int(address, 16) for address, _, name in symbols}
    displacement = address_by_name["probelink_trampoline"] - (address_by_name["function_under_test"] + 4)
    assert (displacement > 0) == (section == ".text")
    reference_source = f"allocframe(#0)\ncall_site:\ncall ##call_site + ({displacement})\n.word 1\ndeallocframe\n"
    object_path, binary_path = tmp_path / "reference.o", tmp_path / "reference.bin"
    assembler_flags = ["-triple=hexagon", "-mcpu=hexagonv67", "-filetype=obj"]
    run(get_llvm_tool("llvm-mc"), *assembler_flags, "-o", object_path, input=reference_source)
    run(get_llvm_tool("ld.lld"), object_path, "-e0", "--oformat=binary", "-o", binary_path)
    assert [int(word) for word in actual_words] == list(struct.unpack("<5I", binary_path.read_bytes()[-20:]))


@parametrize_targets([*ALL_TARGETS, HEXAGON_HVX])
def test_runtime_uses_only_general_purpose_registers(target):
    """The trampolines save only the general-purpose registers before they call the recorder."""
    object_path = get_link_flags(target)[-3]
    disassembly = run(
        get_llvm_tool("llvm-objdump"), "-d", "--no-show-raw-insn", "--no-leading-addr", object_path
    ).stdout
    vector_register_patterns = {
        "x86_64": r"%([xyz]?mm|st|k\d)",
        "aarch64": r"\s[qvdszp]\d+\b",
        "arm": r"\sv\w+\S*\s",
        "hexagon": r"\bv\d+\b",
    }
    assert "probelink_handle_sled" in disassembly
    assert not re.findall(vector_register_patterns[target.name], disassembly)
