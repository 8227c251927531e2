"""Tests the signed pointers, stubs and fixup formats of arm64e, by decoding them and by running them."""

import pytest

from testkit.image_checks import allow_violations, expect_violations
from testkit.packages import fetch_apple_ld64
from testkit.structure import dyld
from testkit.structure.image import Image
from testkit.tools import run, run_probelink
from tests.arm64e_programs import C_PROGRAM, CXX_PROGRAM, find_symbol_offset
from tests.linker.arm64e_support import assemble_data, create_project, read_cpu_subtype, read_section_pointers
from tests.linker.llvm_tools import read_symbol_addresses, run_objdump
from tests.linker.support import CheckedProject

THREADED = ()  # the pointer formats of an image without LC_DYLD_CHAINED_FIXUPS
DYLIB_OPTIONS = "-dylib", "-U", "_external"


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


@pytest.mark.parametrize(
    ("platform", "version", "options", "expected_formats"),
    [
        ("macos", "12.0", [], {12}),
        ("macos", "11.0", [], THREADED),
        ("macos", "14.0", ["-no_fixup_chains"], THREADED),
        ("ios", "14.0", [], {1}),
        ("ios", "12.0", [], THREADED),
    ],
)
def test_each_format_encodes_every_kind_of_pointer(tmp_path, platform, version, options, expected_formats):
    project = create_project(tmp_path, platform=platform, version=version)
    expected_by_expression = {
        "_local@AUTH(ia,0)": (0, "ia,0"),
        "(_local + 24)@AUTH(db,65535,addr)": (24, "db,65535,addr"),
        "(_local - 8)@AUTH(da,1)": (-8, "da,1"),
        "_local + 0x7F00000000000010": (0x7F00_0000_0000_0010, None),
        "_puts@AUTH(ib,7,addr)": (("_puts", 0), "ib,7,addr"),
        "(_puts + 16)@AUTH(ia,0)": (("_puts", 16), "ia,0"),
        "_puts + 16": (("_puts", 16), None),
        "(_puts - 4)@AUTH(da,9)": (("_puts", -4), "da,9"),
        "_puts + 0x1000000": (("_puts", 0x100_0000), None),
    }
    lines = ["_local:", *[f".quad {expression}" for expression in expected_by_expression]]
    # In a threaded bind, ld64 lets the negative addend of a signed pointer overwrite the other fields.
    compared_object = assemble_data(project, "pointers", *[line for line in lines if "_puts - 4" not in line])
    # Systems before iOS 14 do not know ABI versions, and current ones require them.
    with allow_violations(*["arm64e-abi"] * ((platform, version) == ("ios", "12.0"))):
        project.link_and_compare("-dylib", compared_object, *options, reference_linker="ld64")
        # The gaps give the longest link of a chain, and a page without fixups.
        lines[2:2], lines[4:4] = [".space 0x3FF0"], [".space 0x8000"]
        image = project.link("-dylib", assemble_data(project, "pointers", *lines), *options)
    local_offset = find_symbol_offset(image, "_local")
    assert read_section_pointers(image, "__data") == [
        (target + local_offset if isinstance(target, int) else target, signing)
        for target, signing in expected_by_expression.values()
    ]
    assert dyld.read_pointer_formats(Image(image)) == expected_formats
    assert dyld.has_threaded_binds(Image(image)) == (expected_formats == THREADED)
    assert read_cpu_subtype(image) == read_cpu_subtype(f"{image.output_path}.ld64")


def test_more_than_65535_imports_need_the_24_bit_format(tmp_path):
    project, import_count = create_project(tmp_path, platform="ios", version="14.0"), 0x1_0001
    lines = [f".quad (_external + {index})@AUTH(ia,0)" for index in range(import_count)]
    source = assemble_data(project, "imports", *lines)
    image = project.link(*DYLIB_OPTIONS, source)
    assert dyld.read_pointer_formats(Image(image)) == {12}
    assert read_section_pointers(image, "__data") == [(("_external", index), "ia,0") for index in range(import_count)]
    message = project.get_link_error(*DYLIB_OPTIONS, source, "-no_fixup_chains")
    assert "65537 imports exceed the threaded binds limit of 65535; link with -fixup_chains" in message


@pytest.mark.parametrize("options", [[], ["-no_fixup_chains"]], ids=["chained", "threaded"])
def test_pointers_that_no_chain_can_encode_are_errors(project, options):
    expected_by_source = {
        "_slot: .long 0\n.quad _slot": "0x4004 cannot be a chained fixup, which must be aligned to 8 bytes on arm64e",
        "_slot: .quad (_slot - 0x100000)@AUTH(da,0)": "within 4 GiB above the header if it is signed",
        "_slot: .quad _fixed@AUTH(ia,0)": "fixed is a signed pointer, but dyld cannot sign the address of an absolute",
    }
    definition = project.compile("fixed.s", ".globl _fixed\n_fixed = 0x1000")
    for source, expected_message in expected_by_source.items():
        message = project.get_link_error("-dylib", assemble_data(project, "bad", source), definition, *options)
        assert "bad.o: " in message and expected_message in message


@pytest.mark.parametrize(
    "options",
    [["-dead_strip", "--icf=all"], ["-no_fixup_chains", "-init", "_shared", "-flat_namespace"]],
    ids=["optimized", "threaded"],
)
def test_c_program_runs(project, options):
    image = project.link(*C_PROGRAM.compile_objects(project, "-O1"), *options)
    assert project.run(image).stdout == C_PROGRAM.expected_output


def test_cxx_program_runs_after_a_relocatable_link_and_calls_through_signed_slots(project):
    project.link("-r", *CXX_PROGRAM.compile_objects(project), output_path="merged.obj")
    for linker in ("ld64", "probelink"):
        image = project.link("merged.obj", project.get_libcxx(), linker=linker)
        assert project.run(image).stdout == CXX_PROGRAM.expected_output
    slots = read_section_pointers(image, "__auth_got")
    assert {signing for _, signing in slots} == {"ia,0,addr"}
    assert {("_printf", 0), ("___gxx_personality_v0", 0)} <= {target for target, _ in slots}
    plain_slots = read_section_pointers(image, "__got")
    assert plain_slots and all(
        not signing and target != ("___gxx_personality_v0", 0) for target, signing in plain_slots
    )
    assert read_section_pointers(image, "__thread_vars") == [(("__tlv_bootstrap", 0), "ia,0")] * 2


def test_function_that_is_called_and_loaded_has_both_slots_and_map_entries(project):
    source = ".globl _main\n.p2align 2\n_main: adrp x0, _puts@GOTPAGE\nldr x0, [x0, _puts@GOTPAGEOFF]\nb _puts"
    image = project.link_and_compare(project.compile("main.s", source), "-map", "map", reference_linker="ld64")
    assert read_section_pointers(image, "__got") == [(("_puts", 0), None)]
    assert read_section_pointers(image, "__auth_got") == [(("_puts", 0), "ia,0,addr")]
    assert run_objdump(image, "--indirect-symbols").count(" _puts\n") == 3
    map_text = (project.directory / "map").read_text()
    assert "# Arch: arm64e" in map_text and "0x00000010\t[  2] _puts\n" in map_text
    assert map_text.count("non-lazy-pointer-to-local: _puts\n") == 2


def test_relocatable_output_keeps_signed_pointers_to_merged_literals(project):
    objects = [
        assemble_data(
            project,
            name,
            ".quad (l_text + 1)@AUTH(da,5,addr), (_puts - 2)@AUTH(ib,6)",
            '.cstring\nl_text: .asciz "text"',
        )
        for name in ("first", "second")
    ]
    merged = project.link("-r", *objects, output_path="merged.obj")
    assert read_cpu_subtype(merged) == read_cpu_subtype(objects[0])
    image = project.link("-dylib", merged, linker="ld64")
    text_offset = Image(image).find_section_by_name("__cstring").start
    assert read_section_pointers(image, "__data") == [(text_offset + 1, "da,5,addr"), (("_puts", -2), "ib,6")] * 2


def test_symbol_resolver_signs_its_result_for_the_stub(project):
    source = r"""
        #include <stdio.h>
        static int add(int left, int right) { return left + right; }
        void *resolve(void) asm("_compute");
        void *resolve(void) { asm(".symbol_resolver _compute"); puts("resolved"); return add; }
    """
    dylib = project.link("-dylib", project.compile("resolver.c", source), output_path=project.directory / "lib.dylib")
    main_source = (
        r'int printf(const char *, ...), compute(int, int); int main() { printf("%d", compute(compute(1, 2), 4)); }'
    )
    assert project.run(project.link(project.compile("main.c", main_source), dylib)).stdout == "resolved\n7"


def test_icf_distinguishes_pointers_by_their_signing(project):
    tables = [f"_table{index}: .quad _puts@AUTH(ia,{discriminator})" for index, discriminator in enumerate((1, 2, 1))]
    source = "\n".join([".section __DATA,__gcc_except_tab", ".p2align 3", *tables, ".subsections_via_symbols"])
    image = project.link("-dylib", "--icf=all", project.compile("tables.s", source))
    assert read_section_pointers(image, "__gcc_except_tab") == [(("_puts", 0), "ia,1"), (("_puts", 0), "ia,2")]


@expect_violations("static-executable")
def test_static_executable_has_plain_pointers_like_that_of_ld64(project):
    code = ".text\n.p2align 2\n.globl start\nstart: ret"
    source = assemble_data(project, "start", "_slot: .quad (start + 4)@AUTH(ia,3,addr)", code)
    for linker, expected_warning in ("ld64", "stripping authenticated"), ("probelink", "linked as unsigned pointers"):
        output_path = project.directory / linker
        arguments = "-arch", "arm64e", "-static", source, "-o", output_path
        result = run(fetch_apple_ld64(), *arguments) if linker == "ld64" else run_probelink("link", *arguments)
        assert expected_warning in result.stderr
        image = Image(output_path)
        expected_address = image.base + find_symbol_offset(output_path, "start") + 4
        assert image.read_integer(find_symbol_offset(output_path, "_slot"), 8) == expected_address


@pytest.mark.parametrize(
    ("arch", "option", "slot"),
    [
        ("arm64e", "-no_fixup_chains", ".mod_init_func\n.quad _announce@AUTH(ia,0)"),
        ("arm64", "-fixup_chains", ".mod_term_func\n.quad _announce"),
    ],
    ids=["initializer", "terminator"],
)
def test_pointer_to_a_weak_initializer_in_a_chain_points_into_the_image(tmp_path, arch, option, slot):
    project = CheckedProject(tmp_path, arch)
    source = 'int puts(const char *); __attribute__((weak)) void announce(void) { puts("called"); } int main() {}'
    image = project.link(project.compile("main.c", source), project.compile("slot.s", slot), option)
    assert project.run(image).stdout == "called\n"


def test_distant_code_reaches_authenticated_stubs_through_thunks(project):
    source = """
        int puts(const char *);
        __attribute__((section("__FAR,__text,regular,pure_instructions"))) int far(void) { return puts("far") < 0; }
        int (*volatile pointer)(void) = far;
        int main(void) { return far() + pointer(); }
    """
    placement = "-segaddr", "__FAR", "0x110000000", "-segprot", "__FAR", "rx", "rx"
    image = project.link(project.compile("main.c", source), *placement)
    assert project.run(image).stdout == "far\nfar\n"
    assert {"_far.island", "_puts.island"} <= read_symbol_addresses(image).keys()


def test_interposing_tuples_and_interposable_functions_equal_those_of_ld64(project):
    source = """
        int puts(const char *);
        int replacement(const char *text) { return puts(text) + 1; }
        int call(void) { return replacement(""); }
        __attribute__((used, section("__DATA,__interpose"))) static void *tuple[] = {replacement, puts};
    """
    arguments = "-dylib", "-interposable", project.compile("interpose.c", source)
    image = project.link_and_compare(*arguments, reference_linker="ld64")
    assert read_section_pointers(image, "__interpose") == [(("_replacement", 0), "ia,0"), (("_puts", 0), "ia,0")]


def test_threaded_binds_are_written_in_an_image_of_several_chunks(project):
    source = assemble_data(project, "large", *[".quad _puts@AUTH(ia,1)\n.space 0x200000"] * 4)
    image = project.link("-dylib", source, "-no_fixup_chains")
    assert read_section_pointers(image, "__data") == [(("_puts", 0), "ia,1")] * 4
