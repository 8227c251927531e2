"""Tests how sections are split into atoms, aligned, merged and dropped, mostly against Apple's ld64."""

import struct

import pytest

from testkit.project import Project
from testkit.structure import Image
from tests.linker.assembly import (
    SECTION_FLAGS,
    SECTION_OFFSET,
    SECTION_RELOFF,
    assemble,
    find_section_field,
    link_with_both,
    patch_file,
    read_named_symbols,
    read_section_bytes,
    read_section_field,
)
from tests.linker.load_commands import read_sections

MAIN = ".text\n.globl _main\n_main: xorl %eax, %eax\nret\n"
S_REGULAR, S_ATTR_DEBUG = 0, 0x02000000
X86_64_RELOC_BRANCH = 2
TABLE_PRINTER = r"""
    int printf(const char *, ...);
    extern const int table[];
    const char *get_last(void);
    int main(void) {
        const char *string = 0;
        for (int i = 0; i < 4; i++)
            printf("%s ", string = (const char *)&table[IS_SELF_RELATIVE ? i : 0] + table[i]);
        printf("%s %d", "two", string == get_last());
    }
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


def link_relocatable(project, *objects):
    return project.link("-r", *objects, output_path="merged.o").output_path


def test_an_atom_keeps_its_offset_modulo_the_section_alignment(project):
    source = """
        .globl _main
        _main: movdqa _vector+20(%rip), %xmm0
        movd %xmm0, %eax
        subl _small(%rip), %eax
        ret
        .data
        .p2align 5
        _dead: .long 0, 0, 0
        _vector: .fill 5, 4, 0
        .fill 4, 4, 9
        _filler: .fill 7, 1, 0
        _small: .long 9
    """
    prefix, main = assemble(project, "prefix", ".data\n.no_dead_strip _p\n_p: .byte 1"), assemble(project, "m", source)
    order_file = project.write_file("order", "_small\n_vector")
    merged = link_relocatable(project, prefix, main, "-order_file", order_file)
    for arguments in [prefix, main, "-dead_strip"], [prefix, main, "-order_file", order_file], [merged, "-dead_strip"]:
        images = link_with_both(project, *arguments)
        for addresses in map(read_named_symbols, images):
            assert (addresses["_vector"] % 32, addresses["_small"] % 32) == (12, 55 % 32)
            assert ("_dead" in addresses) == ("-dead_strip" not in arguments)
    assert project.run(images[0]).returncode == 0


def test_folded_functions_get_the_strictest_start_alignment(project):
    body = "movl $0x11223344, %eax\nret"
    source = f".p2align 4\n{MAIN}_odd: {body}\n_other: ud2\n.fill 5, 1, 0\n_aligned: {body}"
    addresses = read_named_symbols(project.link(assemble(project, "main", source), "--icf=all"))
    assert addresses["_odd"] == addresses["_aligned"] and addresses["_aligned"] % 16 == 0


def test_pointer_arrays_are_not_padded_and_literals_are_naturally_aligned(project):
    source = """
        .section __DATA,__objc_nlclslist,regular,no_dead_strip
        .p2align 5
        .quad {0}
        .section __TEXT,__vectors,16byte_literals
        _vector{0}: .quad {0}, 0
        .const
        .byte 1
    """
    objects = [assemble(project, f"input{index}", source.format(index)) for index in (1, 2)]
    for image in link_with_both(project, "-bundle", *objects):
        assert read_section_bytes(image, "__objc_nlclslist") == struct.pack("<2Q", 1, 2)
        assert read_named_symbols(image)["_vector1"] % 16 == 0


def test_literals_with_names_are_not_merged(project):
    source = """
        .cstring
        _first_key: .asciz "key"
        _second_key: .asciz "key"
        l_label: .asciz "monkey"
        l_equal_label: .asciz "monkey"
        .literal8
        _first_number: .quad 1
        _second_number: .quad 1
    """
    arguments = "-bundle", assemble(project, "literals", source)
    for image in *link_with_both(project, *arguments), project.link(*arguments, "--tail-merge-strings"):
        assert len(set(read_named_symbols(image).values())) == 4
        assert read_section_bytes(image, "__cstring") == b"key\0key\0monkey\0"


def test_code_falls_through_a_temporary_label_in_the_symbol_table(project):
    source = ".globl _main\n_main: movl $1, %eax\nL_next: decl %eax\nret\n_dead: jmp L_next"
    main = assemble(project, "main", source, "-Wa,-L")
    assert b"L_next" in main.read_bytes()
    for input_path in main, link_relocatable(project, main):
        for image in link_with_both(project, input_path, "-dead_strip"):
            assert read_section_bytes(image, "__text") == bytes.fromhex("b801000000 ffc8 c3")


def test_only_debug_sections_of_the_dwarf_segment_are_dropped(project):
    sections = "__DWARF,__debug_line", "__DWARF,__debug_loc", "__DATA,__notes,regular,debug", "__LD,__extra"
    source = MAIN + "".join(f".section {section}\n.p2align 3\n.quad _main + 1\n" for section in sections)
    main = assemble(project, "main", source)
    assert read_section_field(main, "__debug_loc", SECTION_FLAGS) == S_ATTR_DEBUG
    patch_file(main, find_section_field(main, "__debug_line", SECTION_FLAGS), "<I", S_REGULAR)
    for input_path in main, link_relocatable(project, main):
        for image in link_with_both(project, input_path, "-no_fixup_chains"):
            pointer = struct.pack("<Q", read_named_symbols(image)["_main"] + 1)
            for name in "__debug_line", "__notes", "__extra":
                assert read_section_bytes(image, name) == pointer
            assert Image(image).find_section_by_name("__notes").flags == S_REGULAR
            assert ("__DWARF", "__debug_loc") not in read_sections(image)


def test_zero_fill_sections_are_merged_in_every_segment(project):
    source = MAIN + ".zerofill __EXTRA,__one,_one,8\n.zerofill __EXTRA,__two,_two,8"
    for image in link_with_both(project, assemble(project, "main", source), "-merge_zero_fill_sections"):
        assert [name for segment, name in read_sections(image) if segment == "__EXTRA"] == ["__zerofill"]


def test_profile_records_directly_follow_their_counters(project):
    source = MAIN + "".join(
        f".section __DATA,{name}\n.quad 1\n" for name in ("__llvm_prf_data", "__other", "__llvm_prf_cnts")
    )
    for image in link_with_both(project, assemble(project, "main", source)):
        names = [section.name for section in Image(image).sections]
        assert names.index("__llvm_prf_data") == names.index("__llvm_prf_cnts") + 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("strings", "base"),
    [("one two three four", base) for base in (".", "_table", "L_table")]
    + [("one two six ten", base) for base in (".", "_table")],
)
def test_relative_pointers_reach_their_private_strings(project, strings, base):
    """With strings of four bytes, the object does not show whether `base` is the table or each of its entries."""
    names = strings.split()
    lines = [".globl _get_last, _table", f"_get_last: leaq L_{names[-1]}(%rip), %rax", "ret", ".cstring"]
    lines += [f'L_{name}: .asciz "{name}"' for name in [*names, "aaa", "bbb", "ccc"]]
    lines += [".const", ".p2align 2"]
    lines += ["_header: .long 0", ".alt_entry _table", "_table = _header + 4"] if base == "L_table" else ["_table:"]
    lines += ["L_table:", *[f".long L_{name} - {base}" for name in names]]
    table = assemble(project, "table", "\n".join(lines))
    main = project.compile("main.c", TABLE_PRINTER, f"-DIS_SELF_RELATIVE={base == '.':d}")
    merged = link_relocatable(project, main, table)
    for arguments in [merged, "-dead_strip"], [main, table, "-dead_strip", "--tail-merge-strings"]:
        image = project.link(*arguments)
        assert project.run(image).stdout == f"{strings} two 1"
    is_unambiguous = base == "_table" and "three" in names
    assert (b"aaa" not in read_section_bytes(image, "__cstring")) == is_unambiguous


def test_a_short_branch_may_be_relative_to_a_section(project):
    """The reference is ld64.lld, because Apple's ld64 decodes the field as if it had four bytes."""
    source = ".globl _main\n_main: jmp _target\n_dead: .fill 20, 1, 0xcc\n_target: xorl %eax, %eax\nret"
    main = assemble(project, "main", source)
    patch_file(main, read_section_field(main, "__text", SECTION_OFFSET), "<BB", 0xEB, 3 + 20)
    bit_fields = X86_64_RELOC_BRANCH << 28 | 1 << 24 | 1  # r_pcrel and section ordinal 1
    patch_file(main, read_section_field(main, "__text", SECTION_RELOFF), "<II", 1, bit_fields)
    for input_path in main, link_relocatable(project, main):
        for linker in "probelink", "lld":
            image = project.link(input_path, "-dead_strip", linker=linker)
            assert read_section_bytes(image, "__text") == bytes.fromhex("eb03 000000 31c0 c3")
