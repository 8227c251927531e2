"""Tests the linker's error and warning messages."""

import pytest

from testkit.project import Project
from tests.linker.support import CheckedProject

MAIN_SOURCE = "int main(void) { return 0; }"


@pytest.mark.quick
def test_undefined_symbol_lists_references_and_a_hint(project):
    calls = "".join(f"int f{index}(void) {{ return compute(); }}" for index in range(5))
    archive = project.create_archive("liba.a", project.compile("member.c", "int compute(void);" + calls))
    message = project.get_link_error(project.compile("main.c", MAIN_SOURCE + "int commute;"), "-force_load", archive)
    assert message.splitlines() == [
        "probelink: error: undefined symbol: _compute",
        *(f">>> referenced by liba.a(member.o): _f{index}+0x8" for index in range(3)),
        ">>> referenced 2 more times",
        ">>> hint: main.o defines _commute, which has a similar name",
    ]


@pytest.mark.quick
def test_duplicate_symbol_names_both_definitions(project):
    first_object = project.compile("a.cpp", "void f(int) {} int main() {}")
    second_object = project.compile("b.cpp", "void f(int) {}")
    assert project.get_link_error(
        first_object, "-all_load", project.create_archive("libb.a", second_object), "-demangle"
    ).splitlines() == ["probelink: error: duplicate symbol: f(int)", ">>> defined in a.o", ">>> defined in libb.a(b.o)"]
    assert project.link(first_object, second_object, "-dead_strip", "--dead-strip-duplicates").stderr == ""


def test_error_limit_and_warning_options(project):
    object_path = project.compile(
        "lib.s", ".data\n.p2align 3\n" + "".join(f".quad _missing{index}\n" for index in range(30))
    )
    assert project.get_link_error("-dylib", object_path).count("undefined symbol") == 20
    assert project.get_link_error("-dylib", object_path, "--error-limit=0").count("undefined symbol") == 30
    arguments = ["-dylib", object_path, "-undefined", "warning"]
    assert project.link(*arguments).stderr.count("warning: undefined symbol") == 30
    assert project.link(*arguments, "-w").stderr == ""
    assert "_missing0" in project.get_link_error(*arguments, "-fatal_warnings")


def test_invalid_input_produces_a_one_line_error(project):
    main_object, x86_64_project = project.compile("main.c", MAIN_SOURCE), Project(project.directory, "x86_64")
    x86_64_object = x86_64_project.compile("intel.c", MAIN_SOURCE)
    (project.directory / "short.o").write_bytes(main_object.read_bytes()[:-40])
    (project.directory / "short.a").write_bytes(project.create_archive("whole.a", main_object).read_bytes()[:-40])
    (project.directory / "empty.o").touch()
    expected_messages = {
        x86_64_object: "intel.o: architecture x86_64 is incompatible with the target architecture arm64",
        project.create_archive(
            "intel.a", x86_64_object
        ): "intel.a: architecture x86_64 is incompatible with the target architecture arm64",
        project.create_archive(
            "mixed.a", project.compile("other.c", ""), x86_64_object
        ): "mixed.a(intel.o): architecture x86_64 is incompatible with the target architecture arm64",
        x86_64_project.link(
            "-dylib", x86_64_object, output_path="intel.dylib"
        ): "intel.dylib: architecture x86_64 is incompatible with the target architecture arm64",
        Project(project.directory, "arm64", "ios").compile(
            "phone.c", MAIN_SOURCE
        ): "phone.o: platform ios is incompatible with the target platform macos",
        project.link(
            main_object, output_path="program"
        ): "program: expected an object file, but found filetype MH_EXECUTE",
        "short.o": "short.o: truncated",
        "short.a": "short.a: truncated archive: member main.o",
        "empty.o": "empty.o: the file is empty",
        "main.c": "main.c: unknown file type",
        "absent.o": "absent.o: No such file",
        ".": ".: not a regular file",
        "-labsent": "library not found: -labsent",
        "-dead_stripp": "unknown or unsupported option -dead_stripp; did you mean -dead_strip?",
    }
    for argument, expected_message in expected_messages.items():
        (error_line,) = project.get_link_error(argument).splitlines()
        assert error_line.lower().startswith(f"probelink: error: {expected_message}".lower())


def test_objc_option_reports_a_corrupt_archive_member(project):
    """The member might define a category, which -ObjC must load although no symbol refers to it."""
    archive = project.create_archive("liba.a", member_object := project.compile("member.c", "int unneeded = 1;"))
    archive.write_bytes(
        archive.read_bytes().replace(member_object.read_bytes()[:40], member_object.read_bytes()[:32] + bytes(8))
    )
    assert project.link("-dylib", archive).stderr == ""
    assert "liba.a(member.o): load command 0: cmdsize 0 is below 8" in project.get_link_error(
        "-dylib", archive, "-ObjC"
    )


@pytest.mark.parametrize(
    ("arch", "code", "expected_message"),
    [
        ("arm64", "adrp x0, _printf@PAGE", "requires a link-time address"),
        ("arm64", "adrp x0, _v@PAGE\nldr x0, [x0, _v@PAGEOFF]\n.data\n.byte 0\n_v: .quad 0", "not aligned"),
        ("arm64", "adrp x0, _v@TLVPPAGE\n.data\n.globl _v\n_v: .quad 0", "thread-local"),
        ("arm64", "bl _printf + 4", "is a branch with addend 4 to an imported symbol"),
        ("x86_64", ".quad _main", "in a read-only segment"),
        ("x86_64", "leaq _v(%rip), %rax\n.zerofill __DATA,__bss,_gap,0xa0000000\n.zerofill __DATA,__bss,_v,1", "range"),
    ],
)
def test_invalid_relocation_is_rejected(tmp_path, arch, code, expected_message):
    project = CheckedProject(tmp_path, arch)
    (error_line,) = project.get_link_error(
        project.compile("main.s", f".globl _main\n.p2align 2\n_main: {code}")
    ).splitlines()
    assert error_line.startswith("probelink: error: main.o: _main+") and expected_message in error_line


def test_misaligned_function_produces_a_warning(project):
    result = project.link("-dylib", project.compile("odd.s", ".byte 0\n.globl _f\n_f: ret"))
    assert "odd.o: _f+0x0: this arm64 function is not aligned" in result.stderr


def test_no_weak_imports_and_no_weak_exports_are_enforced(project):
    source = "int puts(const char *) __attribute__((weak_import)); __attribute__((weak)) void f(void) { puts(0); }"
    object_path = project.compile("weak.c", source)
    assert "_puts is a weak import" in project.get_link_error("-dylib", object_path, "-no_weak_imports")
    assert "_f is a weak export" in project.get_link_error("-dylib", object_path, "-no_weak_exports")


def test_misaligned_branch_names_the_object_of_its_target(project):
    caller = project.compile("caller.s", ".p2align 2\n.globl _main\n_main: b _odd")
    callee = project.compile("callee.s", ".p2align 2\n.byte 0\n.globl _odd\n_odd: ret")
    message = project.get_link_error(caller, callee)
    assert "caller.o: _main+0x0: the reference to _odd is a misaligned branch" in message
    assert message.endswith("\n>>> defined in callee.o\n")
