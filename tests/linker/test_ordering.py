"""Tests atom ordering: order files, call graph profiles, and balanced partitioning for startup and compression."""

import random
import re
import zlib

import pytest
import xxhash

from testkit import workloads
from testkit.loader import run_lua_tests
from testkit.ordering import (
    compute_page_fault_area,
    list_symbols,
    measure_compressed_sizes,
    read_sqlite_traces,
    split_into_folds,
    write_profile,
)
from testkit.project import Project
from testkit.tools import run_probelink
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.support import link_workload, link_workload_with_lld

STARTUP_TRACE = ["A", "B", "A", "C.__uniq.555.llvm.666", "merged1", "merged2", "Missing"]
STARTUP_OPTIONS = ["--irpgo-profile=app.profdata", "--bp-startup-sort=function"]
VERBOSE_OPTION = "--verbose-bp-section-orderer"


def generate_functions(*names, cold=()):
    """Return arm64 assembly that defines `names`. Only the functions whose names start with `_merged` are identical."""
    lines = [".text", ".p2align 2", ".globl _main" if "_main" in names else ""]
    for index, name in enumerate(names):
        if name in cold:
            lines.append(f".cold {name}")
        lines += [f"{name}:", f" mov w0, #{999 if name.startswith('_merged') else index}", " ret"]
    return "\n".join([*lines, ".subsections_via_symbols\n"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def profiled_object(project):
    source = generate_functions("_main", "_merged2", "_D", "_C.__uniq.111.llvm.2222", "_B", "_merged1", "_A")
    write_profile(project.directory / "app.profdata", [STARTUP_TRACE])
    return project.compile("app.s", source)


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_order_file_layout_matches_lld(tmp_path, arch):
    project = Project(tmp_path, arch)
    source_template = "static int helper(void) {{ return 1; }} int {0}_data = 1; int {0}(void) {{ return helper(); }}"
    a_object, b_object, c_object = (project.compile(f"{name}.c", source_template.format(name)) for name in "abc")
    main_object = project.compile("main.c", "int a(void), b(void), c(void); int main(void) { return a() + b() + c(); }")
    order_entries = [
        "x86_64:_b",
        "arm64:_a",
        "libc1.a(c.o):_helper",
        "_c.llvm.7",
        "b.o:_helper",
        "_main",
        "_c_data",
        "_c",
    ]
    order_entries.append("_absent")
    project.write_file("app.order", "\n".join(order_entries))
    inputs = [main_object, a_object, b_object, project.create_archive("libc1.a", c_object), "-order_file", "app.order"]
    actual, expected = (project.link(*inputs, linker=linker, output_path=linker) for linker in ("probelink", "lld"))
    assert list_symbols(actual)[:5] == ["_a" if arch == "arm64" else "_b", "_helper", "_c", "_helper", "_main"]
    assert (list_symbols(actual), list_symbols(actual, "D")) == (list_symbols(expected), list_symbols(expected, "D"))
    assert project.run(actual, check=False).returncode == 3


def test_order_file_orders_c_strings(project):
    source = 'int puts(const char *); int main(void) { puts("one"); puts("two"); puts("three"); }'
    hash_of_three, hash_of_two = (xxhash.xxh3_64_intdigest(text) & 0x7FFFFFFF for text in (b"three", b"two"))
    project.write_file("app.order", f"CSTR;{hash_of_three:#x}\nmain.o:CSTR;{hash_of_two}")
    for linker in "lld", "probelink":
        image = project.link(project.compile("main.c", source), "-order_file", "app.order", linker=linker)
        assert b"three\0two\0one\0" in image.output_path.read_bytes()
        assert project.run(image).stdout == "one\ntwo\nthree\n"


def test_order_file_statistics_report_unmatched_entries(project, profiled_object):
    project.write_file("app.order", "_A\n_absent\nother.o:_B\nx86_64:_elsewhere")
    assert project.link(profiled_object, "-order_file", "app.order").stderr == ""
    result = project.link(profiled_object, "-order_file", "app.order", "-order_file_statistics")
    assert re.findall("warning: (.*)", result.stderr) == [
        "can't find match for order_file entry: _absent",
        "can't find match for order_file entry: other.o:_B",
        "only 1 out of 3 order_file symbols were applicable",
    ]


@pytest.mark.parametrize("flags", [[], ["--bp-compression-sort=both"]])
@pytest.mark.quick
def test_cold_functions_are_last_unless_in_the_order_file(project, flags):
    main_object = project.compile(
        "app.s", generate_functions("_rare", "_listed", "_main", "_f", cold=["_rare", "_listed"])
    )
    assert list_symbols(project.link(main_object, *flags)) == ["_main", "_f", "_rare", "_listed"]
    project.write_file("app.order", "_listed")
    assert list_symbols(project.link(main_object, "-order_file", "app.order", *flags)) == [
        "_listed",
        "_main",
        "_f",
        "_rare",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_call_graph_order_matches_lld(project, seed):
    rng = random.Random(seed)
    names = ["_main", *(f"_f{index}" for index in range(60))]
    source = re.sub("ret\n", lambda _: f"ret\n.space {rng.choice([0, 40, 400, 6000])}\n", generate_functions(*names))
    source += "".join(
        f".cg_profile {rng.choice(names)}, {rng.choice(names)}, {rng.randint(1, 999)}\n" for _ in range(90)
    )
    main_object = project.compile("app.s", source)
    project.write_file("app.order", "_f7\n_f3")
    for flags in [], ["-order_file", "app.order"]:
        actual = list_symbols(project.link(main_object, "--print-symbol-order=printed", *flags))
        printed_order = (project.directory / "printed").read_text().split()
        assert len(printed_order) > 40 and printed_order == actual[: len(printed_order)]
        assert actual == list_symbols(project.link(main_object, *flags, linker="lld")) != names
    assert list_symbols(project.link(main_object, "--no-call-graph-profile-sort")) == names


def test_corrupt_call_graph_profile_names_its_object(project):
    main_object = project.compile(
        "app.s", generate_functions("_main") + ".section __LLVM,__cg_profile\n.long 0, 77, 1, 0"
    )
    assert "app.o: __cg_profile: symbol index 77 is out of range" in project.link(main_object, check=False).stderr


def test_ordering_preserves_initializer_order(project):
    source = """
        int puts(const char *);
        void one(void) { puts("one"); } void two(void) { puts("two"); } int main(void) { return 0; }
        __attribute__((used, section("__DATA,__mod_init_func,mod_init_funcs")))
        void (*p1)(void) = one, (*p2)(void) = two;
    """
    project.write_file("app.order", "_p2\n_two")
    image = project.link(project.compile("a.c", source), "-order_file", "app.order", "--bp-compression-sort=both")
    assert (list_symbols(image)[0], project.run(image).stdout) == ("_two", "one\ntwo\n")


@pytest.mark.parametrize(("icf_level", "section_count"), [("none", 5), ("all", 4)])
def test_verbose_report_matches_lld_with_one_extra_line(project, profiled_object, icf_level, section_count):
    extra_line = "  Temporal profile function references: 6 / 7 resolved (5 / 6 unique)\n"
    actual = project.link(profiled_object, *STARTUP_OPTIONS, VERBOSE_OPTION, f"--icf={icf_level}").stderr
    assert actual.startswith(f"Ordered {section_count} sections ({8 * section_count} bytes)") and extra_line in actual
    expected = project.link(profiled_object, *STARTUP_OPTIONS, VERBOSE_OPTION, f"--icf={icf_level}", linker="lld")
    assert actual.replace(extra_line, "") == expected.stderr


def test_profile_does_not_resolve_to_dead_functions(project, profiled_object):
    result = project.link(profiled_object, *STARTUP_OPTIONS, VERBOSE_OPTION, "-dead_strip")
    assert "references: 0 / 7 resolved (0 / 6 unique)" in result.stderr


@pytest.mark.quick
def test_order_file_takes_precedence_over_startup_order(project, profiled_object):
    startup_order = ["_A", "_B", "_C.__uniq.111.llvm.2222", "_merged1", "_merged2"]
    image = project.link(profiled_object, *STARTUP_OPTIONS)
    assert (list_symbols(image), image.stderr) == ([*startup_order, "_main", "_D"], "")
    image = project.link(profiled_object, "--irpgo-profile-sort=app.profdata")
    assert list_symbols(image) == [*startup_order, "_main", "_D"]
    project.write_file("app.order", "_D\n_B")
    image = project.link(profiled_object, *STARTUP_OPTIONS, "-order_file", "app.order")
    assert list_symbols(image)[:4] == ["_D", "_B", "_A", startup_order[2]]


def test_profile_without_matching_functions_produces_a_warning(project, profiled_object):
    write_profile(project.directory / "app.profdata", [["other"]])
    assert (
        "warning: app.profdata: no function in the profile matches"
        in project.link(profiled_object, *STARTUP_OPTIONS).stderr
    )


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--bp-startup-sort=function"], "must be used with --irpgo-profile"),
        (["--bp-compression-sort-startup-functions"], "must be used with --bp-startup-sort=function"),
        (["--bp-compression-sort=both", "--call-graph-profile-sort"], "incompatible with --call-graph-profile-sort"),
        (["--compression-sort=all"], "all"),
        (["--irpgo-profile=app.o", "--bp-startup-sort=function"], "app.o: not an indexed profile"),
        (["-order_file", "absent"], "absent: No such file"),
    ],
)
def test_invalid_ordering_options_are_rejected(project, profiled_object, flags, expected_message):
    result = project.link(profiled_object, *flags, check=False)
    assert result.returncode == 1 and expected_message in result.stderr and "Traceback" not in result.stderr


@pytest.fixture
def similar_atoms_object(project):
    """An object with groups of three similar functions or tables, spaced further apart than zlib's window."""
    rng = random.Random(0)
    bodies = [",".join(str(rng.getrandbits(32)) for _ in range(200)) for _ in range(120)]
    code, tables = (
        "".join(
            f"_{kind}{copy_index}_{group_index}: .long {copy_index},{body}\n"
            for copy_index in range(3)
            for group_index, body in enumerate(kind_bodies)
        )
        for kind, kind_bodies in (("f", bodies[:60]), ("d", bodies[60:]))
    )
    write_profile(project.directory / "app.profdata", [[f"f{index % 3}_{index // 6}" for index in range(0, 200, 2)]])
    return project.compile("app.s", f"{generate_functions('_main')}{code}.const\n{tables}")


@pytest.mark.parametrize(("sort_mode", "max_size_ratio"), [("function", 0.7), ("data", 0.7), ("both", 0.4)])
def test_compression_sort_reorders_only_the_selected_sections(project, similar_atoms_object, sort_mode, max_size_ratio):
    unordered_image = project.link(similar_atoms_object, output_path="plain")
    image = project.link(similar_atoms_object, f"--bp-compression-sort={sort_mode}")
    unordered_size = len(zlib.compress(unordered_image.output_path.read_bytes()))
    assert len(zlib.compress(image.output_path.read_bytes())) < max_size_ratio * unordered_size
    assert (list_symbols(image) == list_symbols(unordered_image)) == (sort_mode == "data")
    assert (list_symbols(image, "sS") == list_symbols(unordered_image, "sS")) == (sort_mode == "function")


def test_fdes_are_sorted_by_function_address(project, similar_atoms_object):
    cfi_replacement = r"\1 .cfi_startproc\n.cfi_escape 0\n\2\n.cfi_endproc"  # Compact unwind cannot encode the escape.
    source = re.sub(r"(_f\w+:)(.*)", cfi_replacement, similar_atoms_object.with_suffix(".s").read_text())
    image = project.link(project.compile("framed.s", source), "--bp-compression-sort=function")
    listing = run_llvm_tool("llvm-objdump", "--dwarf=frames", "--unwind-info", image).stdout
    frames = [
        (int(pc, 16), int(fde_offset, 16))
        for fde_offset, pc in re.findall(r"^(\w+) .* FDE .* pc=1(\w+)", listing, re.MULTILINE)
    ]
    unwind_entries = re.findall(r"function offset=(\w+), encoding\S*=0x03(\w+)", listing)
    assert list_symbols(image)[1:3] != ["_f0_0", "_f0_1"] and len(frames) == 180
    assert frames == sorted(frames) == [(int(pc, 16), int(fde_offset, 16)) for pc, fde_offset in unwind_entries]


def test_output_is_independent_of_thread_count_and_kernel_compilation(project, similar_atoms_object, uncompiled):
    flags = [
        similar_atoms_object,
        *STARTUP_OPTIONS,
        "--bp-compression-sort=both",
        "--bp-compression-sort-startup-functions",
    ]
    expected = project.link(*flags, "--threads=1").output_path.read_bytes()
    assert project.link(*flags, "--threads=4").output_path.read_bytes() == expected
    assert project.link(*flags, source=uncompiled).output_path.read_bytes() == expected


def test_ordering_imports_no_large_dependency(project, similar_atoms_object):
    result = project.link(
        similar_atoms_object, *STARTUP_OPTIONS, "--bp-compression-sort=both", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "probelink.linker.layout.ordering.compression" in result.stderr
    assert not re.search(r"\b(numpy|rich|elftools)\b", result.stderr)


def test_sqlite_page_fault_area_is_below_llds_on_held_out_traces(tmp_path):
    probelink_area = lld_area = 0
    for training_traces, held_out_traces in split_into_folds(read_sqlite_traces()):
        flags = [
            f"--irpgo-profile={write_profile(tmp_path / 'fold.profdata', training_traces)}",
            "--bp-startup-sort=function",
        ]
        probelink_area += compute_page_fault_area(
            link_workload("sqlite-ordering", tmp_path / "out", *flags), held_out_traces, 16384
        )
        link_workload_with_lld("sqlite-ordering", tmp_path / "out", *flags)
        lld_area += compute_page_fault_area(tmp_path / "out", held_out_traces, 16384)
    assert probelink_area <= 0.96 * lld_area


def test_compression_sort_of_startup_functions_preserves_the_page_fault_area(tmp_path):
    traces = read_sqlite_traces()
    flags = ["@link.rsp", f"--irpgo-profile-sort={write_profile(tmp_path / 'all.profdata', traces)}", VERBOSE_OPTION]
    areas, compressed_sizes = [], []
    for extra_flags in [], ["--bp-compression-sort-startup-functions"]:
        report = run_probelink(
            "link", *flags, *extra_flags, "-o", tmp_path / "out", cwd=workloads.build_workload("sqlite-ordering")
        ).stderr
        area = compute_page_fault_area(tmp_path / "out", traces, 16384)
        assert float(report.split()[-1]) == area
        areas.append(area)
        compressed_sizes.append(measure_compressed_sizes(tmp_path / "out")[0])
    assert areas[1] == areas[0] and compressed_sizes[1] < compressed_sizes[0]


@pytest.mark.parametrize("workload", ["lua-arm64", "lua-x86_64", "sqlite-arm64"])
def test_compression_sort_does_not_enlarge_a_small_workload(tmp_path, workload):
    unordered_sizes = measure_compressed_sizes(link_workload(workload, tmp_path / "out", "-S", "-x"))
    ordered_sizes = measure_compressed_sizes(
        link_workload(workload, tmp_path / "out", "-S", "-x", "--bp-compression-sort=both")
    )
    assert ordered_sizes[0] <= unordered_sizes[0] and ordered_sizes[1] <= unordered_sizes[1]


def test_folded_and_ordered_lua_passes_its_test_suite(tmp_path):
    names = [name[1:] for name in list_symbols(link_workload("lua-x86_64", tmp_path / "lua"))]
    traces = [random.Random(seed).sample(names, 200) for seed in range(4)]
    flags = [f"--irpgo-profile={write_profile(tmp_path / 'lua.profdata', traces)}", "--bp-startup-sort=function"]
    lua_path = link_workload(
        "lua-x86_64", tmp_path / "lua", *flags, "--bp-compression-sort=both", "--icf=all", "-dead_strip"
    )
    assert list_symbols(lua_path)[0][1:] != names[0]
    assert "final OK" in run_lua_tests(lua_path).stdout
