"""Programs and queries that the tests of link-time optimization share."""

import pytest

from tests.linker.llvm_tools import run_llvm_tool

FULL, THIN, NATIVE = "-flto=full", "-flto=thin", "-fno-lto"
for_each_lto_mode = pytest.mark.parametrize("lto_flag", [FULL, THIN])
MAIN_SOURCE = 'int printf(const char *, ...); int answer(void); int main(void) { printf("%d", answer()); }'
SPLIT_FLAGS = (THIN, "-fsplit-lto-unit", "-fwhole-program-vtables", "-fvisibility=hidden")
SHAPE_HEADER = "struct Shape { virtual int count_sides() const = 0; }; Shape *create_shape();"
SHAPE_SOURCES = {
    "main.cpp": 'extern "C" int printf(const char *, ...); int main() { printf("%d", create_shape()->count_sides()); }',
    "shape.cpp": """
        struct Square : Shape { int count_sides() const override; };
        int Square::count_sides() const { return 4; }
        Shape *volatile shape;
        Shape *create_shape() { static Square square; shape = &square; return shape; }
    """,
}


def read_symbol_names(image, *flags):
    return set(run_llvm_tool("llvm-nm", "--just-symbol-name", *flags, image).stdout.split())


def disassemble_function(image, name):
    listing = run_llvm_tool("llvm-objdump", "-d", "--no-show-raw-insn", f"--disassemble-symbols={name}", image).stdout
    return [line.partition("\t")[2] for line in listing.partition(f"<{name}>:\n")[2].splitlines()]


def link_and_run(project, *arguments):
    return project.run(project.link(*arguments)).stdout


def compile_two_modules(project, lto_flag, *flags):
    helper_source = "int unused(void) { return 1; } int answer(void) { return 42; }"
    return [
        project.compile(name, source, "-O2", lto_flag, *flags)
        for name, source in (("main.c", MAIN_SOURCE), ("helper.c", helper_source))
    ]


def compile_virtual_call(project, *flags):
    """Compile a program that prints 4, which it gets from a virtual function in another module."""
    return [
        project.compile(name, SHAPE_HEADER + source, "-O2", "-fno-rtti", *flags)
        for name, source in SHAPE_SOURCES.items()
    ]


def get_link_error(project, *arguments, **options):
    result = project.link(*arguments, check=False, **options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr
