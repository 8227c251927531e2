"""Tests --tail-merge-strings."""

import random

import pytest

from probelink.formats.binary import open_binary
from testkit.project import Project


def read_section_contents(image, section="__cstring"):
    return bytes(open_binary(image.output_path).find_section(section).data)


def compile_string_printer(project, name, strings):
    literals = ", ".join(f'"{string}"' for string in strings)
    body = f"static const char *strings[] = {{{literals}, 0}}; for (int i = 0; strings[i]; i++) puts(strings[i]);"
    return project.compile(f"{name}.c", f"int puts(const char *); void {name}(void) {{ {body} }}")


@pytest.mark.parametrize("arch", ["arm64", "armv7"])
def test_only_strings_that_are_not_suffixes_are_stored(tmp_path, uncompiled, arch):
    project, rng = Project(tmp_path, arch), random.Random(1)
    first_strings, second_strings = [
        ["".join(rng.choices("ab", k=rng.randrange(20))) for _ in range(150)] for _ in range(2)
    ]
    main_object = project.compile("main.c", "void f(void), g(void); int main(void) { f(), g(); }")
    arguments = (
        compile_string_printer(project, "f", first_strings),
        compile_string_printer(project, "g", second_strings),
        main_object,
        "--tail-merge-strings",
    )
    image = project.link(*arguments)
    assert project.run(image).stdout.split("\n")[:-1] == first_strings + second_strings
    unique_strings = set(first_strings + second_strings)
    non_suffixes = [
        string
        for string in unique_strings
        if not any(other != string and other.endswith(string) for other in unique_strings)
    ]
    assert sorted(read_section_contents(image).decode().split("\0")[:-1]) == sorted(non_suffixes)
    assert image.output_path.read_bytes() == project.link(*arguments, source=uncompiled).output_path.read_bytes()
    assert read_section_contents(project.link(*arguments, "--no-tail-merge-strings")).count(0) == len(unique_strings)


@pytest.mark.quick
def test_tail_merging_respects_alignment_and_sections(tmp_path):
    project = Project(tmp_path)
    first_object = project.compile("a.s", '.cstring\n.asciz "x"\n.asciz "abcdefg"')
    second_object = project.compile(
        "b.s", '.cstring\n.p2align 2\n.asciz "efg"\n.asciz "fg"\n.section __TEXT,__other,cstring_literals\n.asciz "g"'
    )
    image = project.link(first_object, second_object, "-dylib", "--tail-merge-strings")
    assert read_section_contents(image) == b"x\0\0\0abcdefg\0fg\0"
    assert read_section_contents(image, "__other") == b"g\0"


@pytest.mark.quick
def test_strings_without_a_common_suffix_are_both_stored(tmp_path):
    project = Project(tmp_path)
    image = project.link(compile_string_printer(project, "f", ["example", "ok"]), "-dylib", "--tail-merge-strings")
    assert sorted(read_section_contents(image).split(b"\0")[:-1]) == [b"example", b"ok"]
