"""Tests that every arm64 branch reaches its target at any distance. PROBELINK_FAR_MIB sets the code size."""

import os
import random
import struct

import pytest

from testkit.image_checks import expect_violations
from testkit.structure.arm64 import BR_X16, decode_branch_target, decode_page_address, decode_page_offset
from testkit.structure.image import Image
from tests.linker.llvm_tools import read_symbols
from tests.linker.support import PRINTF_DECLARATION, CheckedProject

MIB = 1 << 20
FILLER_MIB = 8
TOTAL_MIB = int(os.environ.get("PROBELINK_FAR_MIB", "144"))
CODE_ATTRIBUTES = "regular,pure_instructions"


@pytest.fixture
def project(tmp_path):
    yield CheckedProject(tmp_path, "arm64", "classic")
    (tmp_path / "a.out").unlink(missing_ok=True)


def assemble_filler(project, section, size=FILLER_MIB * MIB):
    """Return an object with `size` bytes of code. It has no external symbols, so a link can include it repeatedly."""
    source = f".section {section},{CODE_ATTRIBUTES}\n.p2align 2\n_filler: .space {size}\n.subsections_via_symbols"
    return project.compile(f"filler{section.replace(',', '')}{size}.s", source)


@pytest.mark.parametrize(
    "section_names",
    [["__TEXT,__text"], ["__TEXT,__text", "__TEXT,__cold", "__FAR,__text"]],
    ids=["one-section", "scattered"],
)
def test_calls_in_both_directions_reach_their_targets(project, section_names):
    """The callers are far apart. Each one calls all the others, a stub, a weak definition and a selector stub."""
    caller_count, inputs = 6, []
    declarations = 'void send(int *) asm("_objc_msgSend$count"); int abs(int); extern int total;'
    declarations += "__attribute__((weak)) void weak_function(void) { total += 100; }"
    declarations += "".join(f"void visit{index}(void), mark{index}(void);" for index in range(caller_count))
    for index in range(caller_count):
        section = section_names[index * len(section_names) // caller_count]
        section_attribute = f'__attribute__((section("{section},{CODE_ATTRIBUTES}")))'
        calls = "".join(f"mark{callee_index}();" for callee_index in range(caller_count))
        source = f"{section_attribute} void mark{index}(void) {{ total += abs(-{index}); }}"
        source += f"{section_attribute} void visit{index}(void) {{ {calls} weak_function(); send(&total); }}"
        inputs += [project.compile(f"caller{index}.c", declarations + source, "-fno-builtin")]
        inputs += [assemble_filler(project, section)] * -(-TOTAL_MIB // FILLER_MIB // caller_count)
    visits = "".join(f"visit{index}();" for index in range(caller_count))
    main_object = project.compile(
        "main.c", PRINTF_DECLARATION + declarations + f'int total; int main(void) {{ {visits} printf("%d", total); }}'
    )
    runtime_dylib = project.link_dylib(
        "objc", project.compile("objc.c", "void objc_msgSend(int *total) { *total += 10000; }")
    )
    program = project.link(main_object, *inputs, runtime_dylib, "-segprot", "__FAR", "rx", "rx", "-objc_stubs_small")
    assert project.run(program).stdout == str(caller_count * (sum(range(caller_count)) + 10100))


@expect_violations("uuid", "signature-missing")
def test_branches_at_the_range_limit_reach_their_targets(project):
    """Inserting thunks for some branches moves the targets of other branches just out of range."""
    branch_count, rng = 3000, random.Random(1)
    target_indices = [rng.randrange(branch_count) for _ in range(branch_count)]

    def assemble_branches(source_prefix, target_prefix):
        functions = (
            f".globl _{source_prefix}{index}\n_{source_prefix}{index}: b _{target_prefix}{target_index}\n.space 508"
            for index, target_index in enumerate(target_indices)
        )
        return project.compile(f"{source_prefix}.s", "\n".join([".p2align 2", *functions, ".subsections_via_symbols"]))

    fillers = [assemble_filler(project, "__TEXT,__text")] * 15 + [assemble_filler(project, "__TEXT,__text", 6 * MIB)]
    library = project.link(
        "-dylib",
        assemble_branches("low", "high"),
        *fillers,
        assemble_branches("high", "low"),
        "-no_adhoc_codesign",
        "-no_uuid",
    )
    image, symbol_table, direct_branch_count = Image(library), read_symbols(library), 0
    for source_prefix, target_prefix in (("low", "high"), ("high", "low")):
        for index, target_index in enumerate(target_indices):
            branch_address = symbol_table[f"_{source_prefix}{index}"][0]
            destination = decode_branch_target(image.read_integer(branch_address), branch_address)
            target_address = symbol_table[f"_{target_prefix}{target_index}"][0]
            direct_branch_count += destination == target_address
            assert target_address in (destination, decode_thunk_target(image, destination))
    assert 0 < direct_branch_count < 2 * branch_count


def decode_thunk_target(image, address):
    adrp, add, jump = struct.unpack_from("<3I", image.memory, address)
    return decode_page_address(adrp, address) + decode_page_offset(add) if jump == BR_X16 else None
