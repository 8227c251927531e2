"""Tests relocations that occur in handwritten assembly but rarely in compiler output."""

import pytest

from tests.linker.support import PRINTF_DECLARATION, CheckedProject, parametrize_architectures


@parametrize_architectures(quick_on_x86_64=True)
def test_subtractor_relocations_span_sections(project):
    tables_object = project.compile(
        "tables.s",
        """
        .globl _narrow, _wide, _tagged
        .section __TEXT,__const
        .p2align 3
        _dead: .quad 0
        _narrow: .long _values + 4 - _narrow, Llocal - _narrow
        _wide: .quad _values - 8 - _wide
        .data
        .p2align 3
        _unused: .quad 0
        _tagged: .quad _values + 0x5500000000000008
        Llocal: .long 77
        _values: .long 10, 20, 30
        .subsections_via_symbols""",
    )
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern const int narrow[];
        extern const long wide;
        extern unsigned long tagged;
        #define LOAD(base, offset) *(int *)((long)(base) + (offset))
        int main(void) {
          printf("%d %d %d ", LOAD(narrow, narrow[0]), LOAD(narrow, narrow[1]), LOAD(&wide, wide + 8));
          printf("%lx %d", tagged >> 56, LOAD(tagged << 8 >> 8, 0));
        }""",
    )
    assert project.run(project.link(main_object, tables_object, "-dead_strip")).stdout == "20 77 10 55 30"


@pytest.mark.quick
def test_x86_64_displacement_followed_by_an_immediate(tmp_path):
    project = CheckedProject(tmp_path, "x86_64")
    object_path = project.compile(
        "code.s",
        """
        .globl _main
        _main: movb $1, Lbyte(%rip)
          movw $2, _word(%rip)
          movl $4, Llong(%rip)
          movl $8, _other + 4(%rip)
          cmpq $0, _printf@GOTPCREL(%rip)
          setne %al
          shl $4, %al
          pushq _other@GOTPCREL(%rip)
          pop %rcx
          add 4(%rcx), %al
          add Lbyte(%rip), %al
          add _word(%rip), %al
          add Llong(%rip), %al
          movzbl %al, %eax
          ret
        .section __DATA,__first
        Lbyte: .byte 0
        _dead: .space 100
        _word: .short 0
        .section __DATA,__second
        Llong: .long 0
        .subsections_via_symbols""",
    )
    program = project.link_and_compare(object_path, project.compile("other.c", "int other[2] = {1};"), "-dead_strip")
    assert project.run(program, check=False).returncode == 31


def test_arm64_addends_cross_pages_for_every_load_width(project):
    load_offsets = {"ldrb w": 5001, "ldrh w": 5002, "ldr w": 8196, "ldr x": 16392, "ldr q": 20000}
    lines = [
        f"adrp x1, _big@PAGE + {offset}\n{load_prefix}2, [x1, _big@PAGEOFF + {offset}]"
        for load_prefix, offset in load_offsets.items()
    ]
    lines[-1] += "\nfmov x2, d2"
    object_path = project.compile(
        "code.s", "\nadd w0, w0, w2\n".join([".globl _main\n.p2align 2\n_main: mov w0, 0\nmov w2, 0", *lines, "ret"])
    )
    initializers = ", ".join(f"[{offset}] = {1 << index}" for index, offset in enumerate(load_offsets.values()))
    data_object = project.compile("big.c", f"_Alignas(16) char big[30000] = {{{initializers}}};")
    assert project.run(project.link_and_compare(object_path, data_object), check=False).returncode == 31


@parametrize_architectures()
def test_local_alias_of_a_weak_definition_resolves_to_the_override(project):
    set_return_value = {"arm64": "mov w0, 1", "x86_64": "mov $1, %eax"}[project.arch]
    defaults_object = project.compile(
        "defaults.s",
        f"""
        .globl _handler, _handlers
        .weak_definition _handler
        .p2align 2
        _fallback:
        _handler: {set_return_value}
          ret
        .data
        .p2align 3
        _handlers: .quad _fallback, _handler
        .subsections_via_symbols""",
    )
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern int (*handlers[])(void);
        int handler(void) { return 2; }
        int main(void) { printf("%d %d", handlers[0](), handlers[1]()); }""",
    )
    outputs = {
        project.run(project.link(defaults_object, main_object, linker=linker)).stdout
        for linker in ("ld64", "lld", "probelink")
    }
    assert outputs == {"2 2"}


@parametrize_architectures()
def test_zero_fill_and_regular_sections_of_one_name_merge(project):
    zeros_object = project.compile("zeros.s", ".globl _zeros\n.zerofill __DATA,__mixed,_zeros,70000,4")
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern char zeros[];
        __attribute__((section("__DATA,__mixed"))) int five = 5;
        int main(void) { printf("%d %d", zeros[69999], five); }""",
    )
    assert project.run(project.link(zeros_object, main_object)).stdout == "0 5"


def test_x86_64_branches_with_8_bit_displacements(tmp_path):
    project = CheckedProject(tmp_path, "x86_64")
    source = """
        .globl _main, _again, _done
        _main: mov $5, %ecx
          xor %eax, %eax
          jmp _again
        _dead: .fill {}
        _again: add %ecx, %eax
          jmp _next
        _next: loop _again
          jrcxz _done + 1
        _far: .fill {}
        _done: int3
          ret
        .subsections_via_symbols"""
    object_path = project.compile("code.s", source.format(200, 3))
    merged_object = project.link("-r", object_path, output_path="merged.o")
    for arguments in [object_path], [object_path, "-dead_strip", "--icf=all"], [merged_object]:
        assert project.run(project.link(*arguments), check=False).returncode == 15
    assert project.run(project.link(merged_object, linker="ld64"), check=False).returncode == 15
    out_of_range_object = project.compile("code.s", source.format(3, 200))
    assert "the reference to _done is out of range" in project.get_link_error(out_of_range_object)
