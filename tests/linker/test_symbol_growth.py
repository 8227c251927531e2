"""Tests that the work for aliases, order files, globs and symbol lookups is linear in the size of the input."""

import random
import sys
from collections import Counter
from fnmatch import fnmatchcase

import pytest

import probelink
from probelink.linker.options.globs import MAX_SHARED_PREFIX_COUNT, translate_patterns
from probelink.order.call_graph import order_by_calls
from tests.linker.llvm_tools import read_exports
from tests.linker.support import CheckedProject

SIZE_STEP = 40


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CheckedProject(tmp_path, "x86_64")


def count_link_lines(project, arguments):
    """Link a dylib in this process, and return the number of lines of Python that the link executes."""
    line_count = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return count_line

    previous_tracer, link_arguments = sys.gettrace(), project.build_arguments("-dylib", "--threads=1", *arguments)
    sys.settrace(count_line)
    try:
        probelink.link(*link_arguments)
    finally:
        sys.settrace(previous_tracer)
    return line_count


def repeat_line(template, count):
    return "".join(template.format(index, index + 1) + "\n" for index in range(count))


def create_alias_chain(project, count):
    project.write_file("aliases.txt", "\n".join(reversed(repeat_line("_value{0} _value{1}", count).splitlines())))
    return [project.compile("data.s", ".data\n.globl _value0\n_value0: .long 1"), "-alias_list", "aliases.txt"]


def create_aliases_over_weak_definitions(project, count):
    project.write_file("aliases.txt", "\n".join(reversed(repeat_line("_value _weak{0}", count).splitlines())))
    source = repeat_line(".globl _weak{0}\n.weak_definition _weak{0}\n_weak{0}: .long 0", count)
    return [project.compile("data.s", f".data\n{source}.globl _value\n_value: .long 1"), "-alias_list", "aliases.txt"]


def create_order_file(project, count):
    contents = project.compile("unit.s", "_helper: ret").read_bytes()
    for index in range(count):
        (project.directory / f"unit{index}.o").write_bytes(contents)
    project.write_file("order.txt", repeat_line("unit{0}.o:_helper", count) + repeat_line("_helper", count))
    return [*repeat_line("unit{0}.o", count).split(), "-order_file", "order.txt"]


def create_undefined_calls(project, count):
    source = repeat_line("_caller{0}: callq _missing{0}", count)
    return [project.compile("calls.s", source), "-undefined", "warning", "-w"]


def create_dtrace_sites(project, count):
    source = '.reference "___dtrace_stability$demo$v1$1_1_0_1_1_0_1_1_0_1_1_0_1_1_0"\n'
    source += '.reference "___dtrace_typedefs$demo$v2"\n'
    source += repeat_line('_caller{0}: callq "___dtrace_probe$demo$tick$v1"\nret', count)
    return [project.compile("sites.s", source)]


def create_common_chain(project, count):
    """Return an archive in which each member defines the common symbol of the previous member."""
    contents = project.compile("member.s", ".data\n.globl _c1111\n_c1111: .long 1\n.comm _c2222, 4").read_bytes()
    for index in range(count):
        member = contents.replace(b"_c1111", b"_d%04d" % index).replace(b"_c2222", b"_d%04d" % (index + 1))
        (project.directory / f"member{index}.o").write_bytes(member)
    members = reversed(repeat_line("member{0}.o", count).split())
    return [project.create_archive("libchain.a", *members), "-u", "_d0000"]


@pytest.mark.parametrize(
    "create_inputs",
    [
        create_alias_chain,
        create_aliases_over_weak_definitions,
        create_order_file,
        create_undefined_calls,
        create_dtrace_sites,
        create_common_chain,
    ],
)
def test_executed_lines_grow_linearly(project, create_inputs):
    count_link_lines(project, create_inputs(project, SIZE_STEP))  # performs the lazy imports
    small, medium, large = [count_link_lines(project, create_inputs(project, SIZE_STEP * scale)) for scale in (1, 2, 4)]
    # The second increment is twice the first for linear growth, and four times the first for quadratic growth.
    assert 0 < large - medium < 2.4 * (medium - small)


@pytest.mark.timeout(120)
def test_call_graph_chain_is_clustered_in_linear_time():
    # The deepest callee is the densest, so each merge appends the whole chain to one caller.
    node_count = 150_000
    call_counts = {(node, node + 1): node_count + node for node in range(node_count - 1)}
    assert order_by_calls(call_counts, lambda node: 1, node_count) == list(range(node_count))


@pytest.mark.parametrize("template", ["_*name{}", "?name{}*", "*common*name{}", "_[a-c]*{}?", "-[View method{}:]"])
def test_few_globs_share_a_key(template):
    prefix_entries, infix_entries = translate_patterns([template.format(index) for index in range(1000)])
    key_counts = Counter(key for key, _ in prefix_entries + infix_entries)
    assert len(key_counts) >= 1000 and max(key_counts.values()) <= MAX_SHARED_PREFIX_COUNT


def test_random_globs_match_as_fnmatch_does(project):
    generator = random.Random(1)
    names = {"_" + "".join(generator.choices("abcd", k=generator.randint(1, 7))) for _ in range(300)}
    object_path = project.compile("names.s", ".data\n" + "".join(f".globl {name}\n{name}: .byte 0\n" for name in names))
    elements = [*"abcd" * 3, "*", "?", "[ab]", "[!a]", "[b-d]", "[]a]"]
    for glob_count in 3, 12, 40, 40:
        globs = [
            generator.choice(["*", "_*", "?"]) + "".join(generator.choices(elements, k=5)) for _ in range(glob_count)
        ]
        project.write_file("list.txt", "\n".join(globs))
        expected = {name for name in names if not any(fnmatchcase(name, glob) for glob in globs)}
        library = project.link("-dylib", object_path, "-unexported_symbols_list", "list.txt")
        assert read_exports(library) == expected != names
