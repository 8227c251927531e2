"""Tests the source files and lines in messages, which come from the DWARF of the objects."""

import re
from contextlib import suppress

import pytest

from probelink.errors import FormatError
from probelink.formats.bitcode.debug_info import read_definition_locations
from probelink.formats.macho.image import Image
from testkit import tools
from testkit.fuzzing import corrupt_bytes
from tests.linker.error_messages import compile_references, find_hints, list_errors
from tests.linker.support import CheckedProject

USER_SOURCE = """#include "include/inline.h"
int missing(void); extern int absent;
int (*table[])(void) = {0, missing};
int main(void) {
    static int *counter = &absent;
    int value = *counter + absent;
    return value + missing() + call_inline();
}"""
HEADER_SOURCE = "int missing(void);\n__attribute__((always_inline)) static int call_inline(void) { return missing(); }"
DEFINITIONS = "int function(void) { return 1; }\nint data = 1;\nint zero;\nconst int constant = 2;\n"


def list_sources(messages):
    """Return the source locations in each message, by the name of its symbol."""
    return {
        message.splitlines()[0].rpartition("symbol: ")[2]: re.findall(r"(?m)^>>> \w+ \w+ (\S+) \(", message)
        for message in messages
    }


@pytest.mark.parametrize(
    ("arch", "flags"),
    [
        pytest.param("arm64", ["-gdwarf-5"], marks=pytest.mark.quick),
        ("arm64", ["-gdwarf-4"]),
        ("x86_64", ["-gdwarf-2"]),
        ("x86_64", ["-gdwarf-5"]),
        ("armv7", ["-gdwarf-4", "-static"]),  # otherwise the object's own pointer refers to a variable
        ("arm64_32", ["-gdwarf-5"]),
    ],
)
def test_references_and_definitions_in_code_and_data(tmp_path, arch, flags):
    project = CheckedProject(tmp_path, arch)
    project.write_file("include/inline.h", HEADER_SOURCE)
    archive = project.create_archive("liba.a", project.compile("user.c", USER_SOURCE, *flags))
    assert list_sources(list_errors(project, archive)) == {
        "_missing": ["user.c:7", "include/inline.h:2", "user.c:3"],
        "_absent": ["user.c:6", "user.c:5"],
    }
    source = DEFINITIONS + "_Thread_local int per_thread = 3;"
    objects = project.compile("a.c", source, *flags), project.compile("b.c", "\n" * 10 + source, *flags)
    names = "_function", "_data", "_zero", "_constant", "_per_thread"
    assert list_sources(list_errors(project, "-dylib", *objects)) == {
        name: [f"a.c:{line}", f"b.c:{line + 10}"] for line, name in enumerate(names, 1)
    }


@pytest.mark.parametrize("mode", ["full", "thin"])
def test_references_in_bitcode(project, mode):
    sources = {
        "a.c": "int missing(void), other(void);\nint main(void) {\n  return missing() + other();\n}",
        "b.c": "int absent(void);\n\n\n__attribute__((noinline)) int other(void) { return absent() + 1; }",
    }
    objects = [project.compile(name, source, "-g", "-O1", f"-flto={mode}") for name, source in sources.items()]
    assert list_sources(list_errors(project, *objects)) == {"_missing": ["a.c:3"], "_absent": ["b.c:4"]}


@pytest.mark.parametrize("flags", [["-flto"], ["-flto=thin", "-O2"]], ids=["full", "thin"])
def test_definitions_in_bitcode(project, flags):
    project.write_file(
        "include/method.h", "struct Pool { static int size; int get(); };\nint Pool::get() { return 1; }"
    )
    source = """#include "include/method.h"
        int Pool::size = 1;
        extern "C" int function(int value) { static int data = 2; return data += value; }
        int data = 1;
        __attribute__((nodebug)) int undescribed(int value) { return 3 * value + data; }
        int labeled() __asm__("label"); int labeled() { return 4; }"""
    bitcode = project.compile("a.cpp", source, "-g", *flags)
    archive = project.create_archive("libb.a", project.compile("b.cpp", "\n" * 10 + source, "-g", *flags))
    lines = {"Pool::size": 2, "_function": 3, "_data": 4, "label": 6}
    assert list_sources(list_errors(project, "-dylib", bitcode, "-all_load", archive)) == {
        **{name: [f"a.cpp:{line}", f"b.cpp:{line + 10}"] for name, line in lines.items()},
        "Pool::get()": ["include/method.h:2"] * 2,
        "undescribed(int)": [],
    }
    native = project.compile("native.c", "int data = 1; int label(void); int main(void) { return label(); }", "-g")
    assert list_sources(list_errors(project, native, bitcode)) == {"_data": ["native.c:1", "a.cpp:4"]}
    hint = find_hints(project, compile_references(project, "_fuction"), bitcode)["_fuction"]
    assert hint.startswith("a.cpp:3 (a.o) defines _function")
    original = bitcode.read_bytes()
    for seed in range(200):
        with suppress(FormatError, EOFError):
            read_definition_locations(memoryview(corrupt_bytes(original, seed)))


def test_path_is_relative_only_under_the_working_directory(project):
    user = project.compile("src/user.c", "int missing(void);\nint main(void) { return missing(); }", "-g")
    assert "referenced by src/user.c:2 (" in project.link(user, check=False).stderr
    other_project = CheckedProject(project.directory / "build")
    assert f"referenced by {project.directory}/src/user.c:2 (" in other_project.link(user, check=False).stderr


def test_duplicate_symbol_lists_its_definitions_with_a_hint(project):
    project.write_file("shared.h", "struct Pool { static int size; };\nint Pool::size = 1;\nvoid reset() {}")
    objects = [project.compile(f"{name}.cpp", '#include "shared.h"', "-g") for name in "abcde"]
    assert list_errors(project, "-dylib", *objects) == [
        "duplicate symbol: reset()\n"
        + "".join(f">>> defined in shared.h:3 ({name}.o)\n" for name in "abc")
        + ">>> defined 2 more times\n"
        ">>> hint: one line is compiled twice; in a header, make the definition inline or static, or only declare it",
        # The DWARF has only the line of the declaration of a static data member.
        "duplicate symbol: Pool::size\n"
        + "".join(f">>> defined in {name}.cpp ({name}.o)\n" for name in "abc")
        + ">>> defined 2 more times",
    ]
    assert list_errors(project, "-dylib", objects[0], objects[0])[0].endswith("link only one of them")


def test_relocation_errors_have_a_line(project):
    source = 'int main(void) {\n  __asm__("adrp x0, _printf@PAGE");\n}'
    (message,) = list_errors(project, project.compile("scan.c", source, "-g"))
    assert re.match(r"scan\.c:2 \(scan\.o: _main\+0x\w+\): the reference to _printf .*link-time address", message)
    source = ".globl _main\n.p2align 2\n_main: adrp x0, _v@PAGE\nldr x0, [x0, _v@PAGEOFF]\n.data\n.byte 0\n_v: .quad 0"
    (message,) = list_errors(project, project.compile("write.s", source, "-g"))
    assert message.startswith("write.s:4 (write.o: _main+0x4): the reference to _v ")


def test_lines_of_optimized_code_match_llvm_symbolizer(project):
    functions = "".join(
        f"int missing{index}(int);\nint f{index}(int n) {{\n  for (int i = 0; i < n; i++)\n"
        f"    if (i % {index + 2} == 1)\n      n -= missing{index}(i);\n  return n;\n}}\n"
        for index in range(15)
    )
    object_path = project.compile("loops.c", functions, "-g", "-O2")
    addresses = {symbol.name: symbol.value for symbol in Image(memoryview(object_path.read_bytes())).read_symbols()}
    references = re.findall(r"by (\S+) \(loops.o: (\w+)\+(\w+)\)", "".join(list_errors(project, "-dylib", object_path)))
    queries = [hex(addresses[name] + int(offset, 16)) for _, name, offset in references]
    options = "--output-style=GNU", "--functions=none", "--basenames", f"--obj={object_path}"
    expected = tools.run(tools.get_llvm_tool("llvm-symbolizer"), *options, *queries).stdout.split()
    assert len(references) >= 15 and [source for source, _, _ in references] == expected


@pytest.mark.parametrize("version", [4, 5])
def test_malformed_dwarf_keeps_the_error(project, version):
    project.write_file("include/inline.h", HEADER_SOURCE)
    object_path = project.compile("user.c", USER_SOURCE, f"-gdwarf-{version}")
    original, expected_titles = object_path.read_bytes(), ["undefined symbol: _absent", "undefined symbol: _missing"]
    sections = [each for each in Image(memoryview(original)).sections if each.name.startswith("__debug")]
    location_counts = set()
    for seed in range(1, 100):
        section = sections[seed % len(sections)]
        start, end = section.offset, section.offset + section.size
        contents = bytes(corrupt_bytes(original[start:end], seed)).ljust(section.size, b"\xff")
        object_path.write_bytes(original[:start] + contents + original[end:])
        messages = list_errors(project, object_path)
        assert sorted(message.splitlines()[0] for message in messages) == expected_titles
        location_counts.add("".join(messages).count(" (user.o: "))
    assert {0, 5} <= location_counts
