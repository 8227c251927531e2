"""Tests objects that no compiler emits: those that are linked, and those that cause a diagnostic."""

import pytest

from testkit import tools
from testkit.project import Project
from tests.linker.dylib_inputs import write_stub
from tests.linker.llvm_tools import read_exports, read_symbol_addresses, run_objdump

ALIAS = ".globl _alias\n_alias = {}"
DEFINITIONS = ".data\n.globl _first, _second, _strong\n.weak_definition _first\n.weak_definition _second\n"
DEFINITIONS += "_first: .long 1\n_second: .long 2\n_strong: .long 3\n.subsections_via_symbols"
CIE = ".section __TEXT,__eh_frame\n.long 2f - 1f\n1: .long 0\n.byte 1\n{}\n2:"


def test_aliases_of_weak_definitions_are_coalesced(project):
    definitions = project.compile("definitions.s", DEFINITIONS)
    first, second, strong = (
        project.compile(f"{name}.s", ALIAS.format(f"_{name}")) for name in ("first", "second", "strong")
    )
    for arguments, expected_target in [
        ([first, second], "_first"),
        ([second, first], "_second"),
        ([first, "-alias", "_strong", "_alias"], "_strong"),
    ]:
        addresses = read_symbol_addresses(project.link("-dylib", definitions, *arguments))
        assert addresses["_alias"] == addresses[expected_target]
    for objects in (first, strong), (strong, first):
        assert "duplicate symbol: _alias" in project.get_link_error("-dylib", definitions, *objects)
    assert "already defined" in project.get_link_error("-dylib", definitions, strong, "-alias", "_first", "_alias")


def test_global_label_is_exported_only_if_it_is_listed(project):
    source = ".data\n.globl listed, left_out, low_visibility\n.private_extern low_visibility\n"
    labels = project.compile("labels.s", source + "listed: .long 1\nleft_out: .long 2\nlow_visibility: .long 3")
    image = project.link("-dylib", labels, "-exported_symbol", "listed", "-exported_symbol", "low_*")
    assert [*read_exports(image)] == ["listed"]
    assert image.stderr == "probelink: warning: cannot export the hidden symbol low_visibility\n"


def test_definition_of_dso_handle_causes_a_warning_unless_the_image_is_static(tmp_path):
    project = Project(tmp_path, "x86_64")
    source = ".globl ___dso_handle, start\nstart: ret\n.data\n___dso_handle: .quad 0"
    handle = project.compile("handle.s", source)
    assert "handle.o: defines ___dso_handle" in project.link("-dylib", handle).stderr
    static_arguments = "-static", "-arch", project.arch, handle, "-o", project.directory / "static"
    assert tools.run_probelink("link", *static_arguments).stderr == ""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('.asciz "zPR"\n.byte 1, 0x78, 30, 6, 0x0b\n.long 0\n.byte 0x10', "pointer encoding 0x0b is not PC-relative"),
        ('.asciz "zR"\n.byte 1, 0x78, 30, 1, 0x12', "pointer encoding 0x12 is not PC-relative with 4 or 8 bytes"),
        ('.ascii "zR"', "truncated"),
    ],
)
def test_malformed_cie_is_an_error_even_without_an_fde(project, body, cause):
    message = project.get_link_error("-dylib", project.compile("cie.s", CIE.format(body)))
    assert message.startswith("probelink: error: cie.o: ") and cause in message


@pytest.mark.parametrize("record_count", [1, 4])
def test_cfstrings_of_another_layout_stay_whole(project, record_count):
    # Four records of five words have the size of five ordinary ones, and only their labels show the layout.
    records = [f"l_record{index}: .quad _class, 0, 0, _text, {index + 3}" for index in range(record_count)]
    source = f"""
        .data
        _class: .long 0
        _text: .asciz "abc"
        .p2align 3
        .globl _last
        _last: .quad l_record{record_count - 1}
        .section __DATA,__cfstring
        .p2align 3
        {"\n".join(records)}
        .subsections_via_symbols"""
    main = project.compile("main.c", "extern long *last; int main(void) { return last[4]; }")
    arguments = main, project.compile("strings.s", source), "-dead_strip"
    image = project.link(*arguments)
    assert image.stderr == "" and project.run(image, check=False).returncode == record_count + 2
    assert "the record has an unknown layout" in project.link(*arguments, "--icf=all").stderr


def test_symbol_pointers_without_an_indirect_symbol_table_are_ordinary_pointers(project):
    source = ".section __DATA,__nl_symbol_ptr\n.p2align 3\n.globl _pointer\n_pointer: .quad _value"
    main = project.compile("main.c", "extern int *pointer; int value = 7; int main(void) { return *pointer; }")
    assert project.run(project.link(main, project.compile("pointer.s", source)), check=False).returncode == 7


@pytest.mark.parametrize("is_prelinked", [False, True])
def test_symbols_in_the_image_info_section_can_be_referenced(project, is_prelinked):
    source = """
        .section __DATA,__objc_imageinfo,regular,no_dead_strip
        .globl _info, _extra
        _info: .long 0, 0x40
        _extra: .long 3
        .subsections_via_symbols"""
    main = project.compile("main.c", "extern int info[2], extra; int main(void) { return info[1] + extra; }")
    objects = main, project.compile("info.s", source)
    image = project.link(*[project.link("-r", *objects, output_path="merged.o")] if is_prelinked else objects)
    assert project.run(image, check=False).returncode == 0x43
    assert run_objdump(image, "--section=__objc_imageinfo").split()[-2:] == ["00000000", "00000040"]


def test_unwind_information_of_data_causes_a_warning(project):
    source = ".data\n_function: .cfi_startproc\n.cfi_def_cfa_offset 16\nret\n.cfi_endproc"
    warning = "section __DATA,__data is not executable, so __unwind_info omits the functions in it"
    assert warning in project.link("-dylib", project.compile("data.s", source)).stderr


def test_input_section_with_the_name_of_the_got_causes_a_warning(project):
    main = project.compile("main.c", 'int puts(const char *); int main(void) { puts("called"); }')
    image = project.link(main, project.compile("got.s", ".section __DATA_CONST,__got\n.byte 1"))
    assert "an input section has the name of the GOT, __DATA_CONST,__got" in image.stderr
    assert project.run(image).stdout == "called\n"


def test_missing_stub_binder_causes_a_warning_if_binding_would_be_lazy(project):
    caller = project.compile("caller.c", "void callee(void); void caller(void) { callee(); }")
    arguments = ["link", "-dylib", caller, write_stub(project, "callee", ["_callee"]), "-o", project.directory / "out"]
    assert "no library exports dyld_stub_binder" in tools.run_probelink(*arguments, "-no_fixup_chains").stderr
    assert tools.run_probelink(*arguments, "-fixup_chains").stderr == ""
    assert tools.run_probelink(*arguments, "-no_fixup_chains", "-U", "dyld_stub_binder").stderr == ""


def test_protected_symbol_in_bitcode_is_exported_with_a_warning(project):
    image = project.link("-dylib", project.compile("protected.ll", "define protected void @f() { ret void }", "-flto"))
    assert "protected.o: Mach-O has no protected visibility, so _f has default visibility" in image.stderr
    assert [*read_exports(image)] == ["_f"]


def test_foreign_object_is_skipped_only_in_a_library_group_for_the_target(project):
    member = project.compile("member.c", "int member;")
    foreign = Project(project.directory, "x86_64").compile("foreign.c", "int foreign;")
    image = project.link("-dylib", "-ObjC", "--start-lib", member, foreign, "--end-lib")
    assert "warning: ignoring " in image.stderr and "foreign.o: architecture x86_64 is incompatible" in image.stderr
    for arguments in (
        ["--start-lib", member, "--end-lib", "--start-lib", foreign, "--end-lib"],
        ["--start-lib", member, "--end-lib", foreign],
        ["-all_load", "--start-lib", member, foreign, "--end-lib"],
        ["-u", "_foreign", "--start-lib", member, foreign, "--end-lib"],
    ):
        assert "foreign.o: architecture x86_64 is incompatible" in project.get_link_error("-dylib", *arguments)
