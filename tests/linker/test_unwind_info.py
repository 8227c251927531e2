"""Tests that an unwind lookup finds the correct entry for each function, regardless of the adjacent atoms."""

import random

from testkit.structure import Image, create_views
from testkit.structure.unwind import UnwindTables
from tests.linker.llvm_tools import read_symbols, run_objdump
from tests.linker.support import PRINTF_DECLARATION, parametrize_architectures

FRAME_PROLOGUES = {
    "arm64": "stp x29, x30, [sp, #-16]!\n.cfi_def_cfa w29, 16\n.cfi_offset w30, -8\n.cfi_offset w29, -16",
    "x86_64": "push %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\n.cfi_def_cfa_register %rbp",
}
UNWIND_FRAME_MODES = {"arm64": 0x04000000, "x86_64": 0x01000000}
UNWIND_HAS_LSDA = 0x40000000
MAIN_SOURCE = (
    'int catches(); void throws() { throw 1; } extern "C" '
    + PRINTF_DECLARATION
    + 'int main() { printf("%d", catches()); }'
)
CATCHER_SOURCE = "void throws(); int catches() { try { throws(); } catch (int) { return 7; } return 0; }"


def look_up_unwind_entries(image):
    """Return the structural view of `image`, and the unwind entry for each symbol's address, by name."""
    view = create_views([Image(image)] * 2)[0]
    tables = UnwindTables(view)
    return view, {
        name: tables.find_unwind_entry(address - view.image.base) for name, (address, _) in read_symbols(image).items()
    }


@parametrize_architectures()
def test_empty_text_section_does_not_shadow_an_unwind_entry(project):
    inputs = [
        project.compile("main.cpp", MAIN_SOURCE),
        project.compile("data.c", "int d = 1;"),
        project.compile("f.cpp", CATCHER_SOURCE, "-O1"),
    ]
    assert project.run(project.link(*inputs, project.get_libcxx())).stdout == "7"


@parametrize_architectures()
def test_each_function_has_its_unwind_rule_in_a_random_layout(project):
    """The input fills several second-level pages, and has empty, frameless, coalesced and unsplit functions."""
    rng, expected, objects = random.Random(3), {}, []
    prologue = FRAME_PROLOGUES[project.arch]
    for object_index in range(4):
        lines = [".p2align 2"]
        for function_index in range(700):
            name = f"_f{object_index}_{function_index}"
            kind = rng.choice(["no_cfi", "empty", "weak", "frame", "dwarf", "lsda"])
            name, size = f"_weak{function_index % 9}" if kind == "weak" else name, 16 * rng.randrange(1, 400)
            if f"{name}:" in lines:
                continue
            lines += [rng.choice([".text"] * 9 + [".section __TEXT,__cold,regular,pure_instructions"])]
            if kind == "weak":
                lines += [f".weak_definition {name}"]
            lines += [f".globl {name}", f"{name}:"]
            rules = {
                "dwarf": f"nop\n.cfi_escape 0x0e, {size // 16 % 128}",
                "lsda": f".cfi_personality 155, ___gxx_personality_v0\n.cfi_lsda 16, {name}_lsda\n{prologue}",
            }
            if kind == "no_cfi":
                lines += ["ret"]
            elif kind != "empty":
                lines += [".cfi_startproc", rules.get(kind, prologue), "ret", ".cfi_endproc"]
            if kind == "lsda":
                lines += [f".section __TEXT,__gcc_except_tab\n{name}_lsda: .long 0"]
            expected[name] = kind, f"0e{size // 16 % 128:02x}".removesuffix("00")
        if object_index % 2:
            lines += [".subsections_via_symbols"]
        objects.append(project.compile(f"unit{object_index}.s", "\n".join(lines)))
    library = project.link("-dylib", *objects, "-U", "___gxx_personality_v0")
    view, entries = look_up_unwind_entries(library)
    frame_encoding = UNWIND_FRAME_MODES[project.arch]
    for name, (kind, cfi_bytes) in expected.items():
        if kind == "dwarf":
            assert entries[name].rule.endswith(cfi_bytes), name
        elif kind != "empty":
            encoding = frame_encoding | UNWIND_HAS_LSDA if kind == "lsda" else frame_encoding
            rule = "none" if kind == "no_cfi" else f"{encoding:#010x}"
            assert entries[name].rule == rule, name
            assert entries[name].lsda == view.addresses.get(f"{name}_lsda", [None])[0], name
    assert run_objdump(library, "--unwind-info").count("Second level index") > 2


@parametrize_architectures()
def test_fourth_personality_routine_falls_back_to_dwarf(project):
    function_template = (
        ".globl _f{0}\n.p2align 2\n_f{0}: .cfi_startproc\n.cfi_personality 155, _p{0}\n{1}\nret\n.cfi_endproc\n"
    )
    source = "".join(function_template.format(index, FRAME_PROLOGUES[project.arch]) for index in range(5))
    source += "_needs_fde: .cfi_startproc\n.cfi_escape 0\nret\n.cfi_endproc"
    object_path = project.compile("f.s", source, "-femit-dwarf-unwind=always", "-femit-compact-unwind-non-canonical")
    view, entries = look_up_unwind_entries(project.link("-dylib", object_path, "-undefined", "dynamic_lookup"))
    assert sum("FDE" in entries[f"_f{index}"].rule for index in range(5)) == 2
    assert all(f"_p{index}" in view.format_target(entries[f"_f{index}"].personality) for index in range(5))


@parametrize_architectures()
def test_exceptions_work_without_compact_unwind(project):
    # An arm64 object has FDEs only if one of its functions has no compact encoding.
    dwarf_function = 'static __attribute__((used)) void needs_fde() { asm(".cfi_escape 0"); }'
    sources = {"main.cpp": MAIN_SOURCE + dwarf_function, "f.cpp": CATCHER_SOURCE + dwarf_function}
    inputs = [project.compile(name, source, "-femit-dwarf-unwind=always") for name, source in sources.items()]
    program = project.link(*inputs, project.get_libcxx(), "-no_compact_unwind")
    assert "__unwind_info" not in run_objdump(program, "-h")
    assert (program.stderr, project.run(program).stdout) == ("", "7")
    project.compile("f.cpp", CATCHER_SOURCE, "-femit-dwarf-unwind=no-compact-unwind")
    result = project.link(*inputs, project.get_libcxx(), "-no_compact_unwind")
    assert "f.o: catches()+0x0: this function has only" in result.stderr
