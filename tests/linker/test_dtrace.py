"""Tests the linking of DTrace probes: site rewriting, the DOF sections, and enabling probes from the DOF."""

import pytest

from probelink.dtrace.listing import list_probes
from probelink.formats.binary import open_binary
from testkit import tools
from testkit.loader import Trap
from testkit.project import Project
from tests.linker.llvm_tools import run_llvm_tool, run_objdump

PROBE_SYMBOL = "___dtrace_probe$app$tick$v1$696e74"
IS_ENABLED_SYMBOL = "___dtrace_isenabled$app$tick$v1"
PROVIDER_REFERENCES = """
    .reference ___dtrace_typedefs$app$v2
    .reference ___dtrace_stability$app$v1$1_1_0_1_1_0_1_1_0_1_1_0_1_1_0
"""
DECLARATIONS = f"""
    #include <stdio.h>
    void tick(int) __asm__("{PROBE_SYMBOL}");
    int tick_enabled(void) __asm__("{IS_ENABLED_SYMBOL}");
    __asm__("{PROVIDER_REFERENCES.encode("unicode_escape").decode()}");
"""
# Each entry has an architecture, the compiler flag that selects the instruction set, and the expected bytes of a
# rewritten probe site and a rewritten is-enabled site.
SITE_ENCODINGS = [
    ("x86_64", "-O2", "900f1f4000", "33c0909090"),
    ("arm64", "-O2", "1f2003d5", "000080d2"),
    ("arm64_32", "-O2", "1f2003d5", "000080d2"),
    *[(arch, "-marm", "0000a0e1", "000020e0") for arch in ("armv7", "armv7k", "armv6")],
    *[(arch, "-mthumb", "c046c046", "4040c046") for arch in ("armv7", "armv7s", "armv6")],
]


def create_project_with_header(directory, arch):
    project = Project(directory, arch)
    project.write_file("app.d", "provider app { probe request__start(const char *, int); probe done(); };")
    tools.run_probelink("dtrace", "header", "app.d", cwd=project.directory)
    return project


def read_probes(image):
    (listing,) = list_probes(image)
    assert not listing.problems
    return listing.probes


def summarize_probes(image):
    """Return the name, function and site count of each probe in `image`, sorted."""
    return sorted((probe.name, probe.function, len(probe.sites)) for probe in read_probes(image))


def create_traps(project, image, string_arguments=()):
    """Return a Trap for each site in `image`, at the address that the kernel patches.

    On x86-64, that is the first byte of a probe site and the fourth byte of an is-enabled site. `string_arguments`
    holds the indices of the probe arguments to read as C strings.
    """
    probe_offset, is_enabled_offset = (-1, 2) if project.arch == "x86_64" else (0, 0)
    traps = []
    for probe in read_probes(image):
        for site in probe.sites:
            if site.is_enabled:
                traps.append(Trap(site.address + is_enabled_offset, 1))
            else:
                traps.append(Trap(site.address + probe_offset, None, string_arguments if probe.arguments else ()))
    return traps


def get_probe_arguments(result, argument_count):
    """Return the first `argument_count` arguments of each probe that fired, omitting is-enabled sites."""
    return [hit.arguments[:argument_count] for hit in result.hits if hit.trap.result is None]


REQUESTS_SOURCE = """
    #include <stdio.h>
    #include "app.h"
    __attribute__((noinline)) void serve(const char *path, int id) {
        if (APP_REQUEST_START_ENABLED()) {
            puts("enabled");
            APP_REQUEST_START(path, id);
        }
    }
    int main(void) { serve("/a", 1); serve("/b", 2); puts("served"); }
"""


@pytest.mark.parametrize("arch", ["x86_64", "arm64"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_probes_fire_only_after_traps_are_set_from_the_dof(tmp_path, arch, is_merged):
    project = create_project_with_header(tmp_path, arch)
    main_object = project.compile("main.c", REQUESTS_SOURCE, "-O2")
    program = project.link(project.link("-r", main_object, output_path="merged.o") if is_merged else main_object)
    assert project.run(program).stdout == "served\n"
    (probe,) = read_probes(program)
    assert (probe.provider, probe.name, probe.function) == ("app", "request-start", "serve")
    assert probe.arguments == ["char *", "int"]
    result = project.run(program, traps=create_traps(project, program, string_arguments=(0,)))
    assert result.stdout == "enabled\nenabled\nserved\n"
    assert get_probe_arguments(result, 2) == [("/a", 1), ("/b", 2)]


@pytest.mark.parametrize(("arch", "compiler_flag", "probe_bytes", "is_enabled_bytes"), SITE_ENCODINGS)
def test_sites_are_rewritten_on_every_target(tmp_path, arch, compiler_flag, probe_bytes, is_enabled_bytes):
    project = create_project_with_header(tmp_path, arch)
    main_object = project.compile("main.c", REQUESTS_SOURCE, "-O2", compiler_flag)
    program = project.link(main_object)
    assert project.run(program).stdout == "served\n"
    sites = read_probes(program)[0].sites
    site_encodings = sorted((site.is_enabled, site.instruction) for site in sites)
    assert site_encodings == [(False, probe_bytes), (True, is_enabled_bytes)]

    def get_site_offsets(path):
        function_address = next(
            function.address for function in open_binary(path).functions if function.name == "_serve"
        )
        return [site.address - function_address for site in read_probes(path)[0].sites]

    assert get_site_offsets(program) == get_site_offsets(main_object)


TAIL_CALLS_SOURCE = """
    __attribute__((noinline)) void tail(int x) { tick(x); }
    __attribute__((noinline)) void after_tail(void) { puts("fell through"); }
    __attribute__((noinline)) int tail_enabled(int unused) { return tick_enabled(); }
    __attribute__((noinline)) void after_enabled(void) { puts("fell through"); }
    __attribute__((noinline)) void conditional(int x) { if (x) tick(x); else puts("zero"); }
    int main(int argc, char **argv) {
        tail(7); conditional(argc - 1); conditional(argc);
        printf("%d\\n", tail_enabled(5));
    }
"""


@pytest.mark.parametrize(("arch", "compiler_flag"), [encoding[:2] for encoding in SITE_ENCODINGS])
def test_tail_call_site_returns_to_the_caller(tmp_path, arch, compiler_flag):
    project = Project(tmp_path, arch)
    # On x86-64 a conditional tail call is an error; test_invalid_site_is_rejected covers it.
    source = (
        TAIL_CALLS_SOURCE.replace("if (x) tick(x);", 'if (x) { tick(x); __asm__(""); }')
        if arch == "x86_64"
        else TAIL_CALLS_SOURCE
    )
    program = project.link(project.compile("main.c", DECLARATIONS + source, "-O2", compiler_flag), "-dead_strip")
    assert project.run(program).stdout == "zero\n0\n"
    assert summarize_probes(program) == [("tick", "conditional", 1), ("tick", "tail", 1), ("tick", "tail_enabled", 1)]
    if arch in ("x86_64", "arm64"):
        result = project.run(program, traps=create_traps(project, program))
        assert (result.stdout, get_probe_arguments(result, 1)) == ("zero\n1\n", [(7,), (1,)])


def test_dead_stripping_removes_sites(tmp_path):
    project = create_project_with_header(tmp_path, "arm64")
    main_object = project.compile("main.c", REQUESTS_SOURCE + "void unused(void) { APP_DONE(); }")
    assert summarize_probes(project.link(main_object)) == [("done", "unused", 1), ("request-start", "serve", 2)]
    assert summarize_probes(project.link(main_object, "-dead_strip")) == [("request-start", "serve", 2)]
    only_dead_sites_object = project.compile(
        "bare.c", '#include "app.h"\nvoid unused(void) { APP_DONE(); }\nint main(void) {}'
    )
    assert not open_binary(project.link(only_dead_sites_object, "-dead_strip")).find_section("__dof_app")


@pytest.mark.parametrize("arch", ["x86_64", "arm64"])
def test_only_the_prevailing_weak_definition_has_sites(tmp_path, arch):
    project = create_project_with_header(tmp_path, arch)
    shared_source = '#include "app.h"\n__attribute__((weak)) void shared(int id) { APP_REQUEST_START("weak", id); }\n'
    first_object = project.compile(
        "first.c", shared_source + "void other(void); int main(void) { shared(1); other(); }"
    )
    second_object = project.compile("second.c", shared_source + "void other(void) { shared(2); }")
    program = project.link(first_object, second_object)
    assert summarize_probes(program) == [("request-start", "shared", 1)]
    result = project.run(program, traps=create_traps(project, program, (0,)))
    assert get_probe_arguments(result, 2) == [("weak", 1), ("weak", 2)]


def test_functions_with_sites_are_not_folded(tmp_path):
    project = Project(tmp_path, "arm64")
    source = "void one(void) { tick(1); } void two(void) { tick(1); } int main(void) { one(); two(); }"
    program = project.link(project.compile("main.c", DECLARATIONS + source), "--icf=all")
    assert summarize_probes(program) == [("tick", "one", 1), ("tick", "two", 1)]


def test_tail_call_sites_work_through_thunks(tmp_path):
    """Thumb has the shortest branch range, so the tail call needs a thunk to reach its island."""
    project = Project(tmp_path, "armv7")
    main_object = project.compile("main.c", DECLARATIONS + TAIL_CALLS_SOURCE, "-O2", "-mthumb")
    padding = "".join(f"_pad{index}: .space 0x400000\n" for index in range(5))
    padding_object = project.compile("far.s", padding + ".subsections_via_symbols")
    last_object = project.compile("late.c", DECLARATIONS + "void late(void) { tick(1); puts(0); }", "-O2")
    program = project.link(main_object, padding_object, last_object)
    assert project.run(program).stdout == "zero\n0\n"
    assert [function for _, function, _ in summarize_probes(program)] == ["conditional", "late", "tail", "tail_enabled"]


@pytest.mark.quick
def test_each_provider_has_a_dof_section(tmp_path):
    project = Project(tmp_path, "x86_64")
    project.write_file("both.d", "provider application_a { probe go(int); }; provider application_b { probe go(); };")
    tools.run_probelink("dtrace", "header", "both.d", cwd=project.directory)
    object_path = project.compile(
        "lib.c", '#include "both.h"\nvoid f(void) { APPLICATION_A_GO(1); APPLICATION_B_GO(); }'
    )
    library = project.link("-dylib", object_path, output_path="lib.dylib")
    headers = run_objdump(library.output_path, "--private-headers")
    assert "sectname __dof_applicati\n" in headers
    assert "sectname __dof_applicati0\n" in headers
    assert headers.count("S_DTRACE_DOF") == 2
    assert [probe.provider for probe in read_probes(library)] == ["application_a", "application_b"]
    assert "dtrace" not in run_llvm_tool("llvm-nm", library.output_path).stdout


def test_no_dtrace_dof_rewrites_sites_and_omits_the_dof(tmp_path):
    project = create_project_with_header(tmp_path, "arm64")
    main_object = project.compile("main.c", REQUESTS_SOURCE, "-O2")
    program = project.link(main_object, "-no_dtrace_dof", "-ignore_optimization_hints")
    assert (project.run(program).stdout, read_probes(program)) == ("served\n", [])
    ld64_output = project.link(
        main_object, "-no_dtrace_dof", "-ignore_optimization_hints", linker="ld64", output_path="apple"
    )

    def find_rewritten_instructions(image):
        code = open_binary(image).find_section("__text").data
        return [
            (offset, bytes(code[offset : offset + 4]).hex())
            for offset in range(0, len(code), 4)
            if code[offset + 3] in (0xD5, 0xD2)
        ]

    assert find_rewritten_instructions(program) == find_rewritten_instructions(ld64_output) != []


@pytest.mark.parametrize(("arch", "compiler_flag"), [encoding[:2] for encoding in SITE_ENCODINGS])
def test_relocatable_link_preserves_sites(tmp_path, arch, compiler_flag):
    project = Project(tmp_path, arch)
    main_object = project.compile(
        "main.c", DECLARATIONS + TAIL_CALLS_SOURCE.replace("if (x) tick(x); else", ""), "-O2", compiler_flag
    )
    merged_object = project.link("-r", main_object, output_path="merged.o")
    assert read_probes(merged_object) == read_probes(main_object) != []

    def list_undefined_symbols(path):
        return run_llvm_tool("llvm-nm", "-u", path).stdout

    assert list_undefined_symbols(merged_object.output_path) == list_undefined_symbols(main_object)
    assert summarize_probes(project.link(merged_object)) == summarize_probes(main_object)


@pytest.mark.parametrize(
    ("arch", "code", "expected_message"),
    [
        ("x86_64", f"jne {PROBE_SYMBOL}\n{PROVIDER_REFERENCES}", "_main+0x2: cannot rewrite a DTrace site"),
        ("arm64", f"adrp x0, {PROBE_SYMBOL}@PAGE\n{PROVIDER_REFERENCES}", "is not a branch"),
        ("arm64", f"ret\n.data\n.quad {PROBE_SYMBOL}\n{PROVIDER_REFERENCES}", "is not a branch"),
        ("arm64", f"bl {PROBE_SYMBOL}+4\n{PROVIDER_REFERENCES}", "is not a branch"),
        ("arm64", "bl ___dtrace_unknown$app", "___dtrace_unknown$app"),
        ("arm64", f"bl {PROBE_SYMBOL}", "no ___dtrace_stability$app symbol"),
        ("arm64", f"bl {PROBE_SYMBOL}\n{PROVIDER_REFERENCES}".replace("$app", "$app2"), "digit"),
        ("arm64", f"bl {PROBE_SYMBOL}\n{PROVIDER_REFERENCES}".replace("$app", "$" + "a" * 54), "53"),
    ],
)
def test_invalid_site_is_rejected(tmp_path, arch, code, expected_message):
    project = Project(tmp_path, arch)
    result = project.link(project.compile("main.s", f".globl _main\n.p2align 2\n_main: {code}"), check=False)
    assert result.returncode == 1
    assert "main.o" in result.stderr
    assert expected_message in result.stderr
    assert not result.output_path.exists()


def test_list_probes_reads_archives(tmp_path):
    project = create_project_with_header(tmp_path, "arm64")
    members = project.compile("main.c", REQUESTS_SOURCE), project.compile("plain.c", "int plain;")
    library_archive = project.create_archive("libapp.a", *members)
    listings = list_probes(library_archive)
    assert [(listing.member, listing.probes) for listing in listings] == [
        ("main.o", read_probes(members[0])),
        ("plain.o", []),
    ]
    lines = tools.run_probelink("dtrace", "list", "libapp.a", cwd=project.directory).stdout.splitlines()
    assert lines[:2] == ["libapp.a(main.o) (arm64):", "app:::request-start(char *, int)"]
    assert "plain.o" not in "".join(lines)
    run_llvm_tool("llvm-lipo", "-create", library_archive, "-output", tmp_path / "fat.a")
    assert list_probes(tmp_path / "fat.a") == listings
    run_llvm_tool("llvm-ar", "rcT", "thin.a", "main.o", "plain.o", cwd=project.directory)
    assert list_probes(tmp_path / "thin.a") == listings
