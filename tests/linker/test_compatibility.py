"""Tests command lines from real builds. ld64 or ld64.lld accepts each of them, so probelink must accept them too."""

import re

import pytest

from testkit import structure, tools
from testkit.project import Project, create_sdk, find_reference_linker
from tests.linker.llvm_tools import read_symbol_addresses, run_llvm_tool, run_objdump
from tests.linker.load_commands import find_commands, read_dylib_commands, read_header, read_sections, read_segments


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("compatibility"), "arm64")
    x86_64_project = Project(project.directory, "x86_64")
    project.compile("main.c", "int main(void) { return 5; }")
    project.compile("user.c", "int f(void); int main(void) { return f(); }")
    f_object = project.compile("f.c", "int f(void) { return 5; }")
    project.compile("g.c", "int g(void) { return 0; }")
    project.create_archive("libnative.a", f_object)
    project.link("-dylib", f_object, linker="lld", output_path="libf.dylib")
    x86_64_object = x86_64_project.compile("intel.c", "int f(void) { return 6; }")
    x86_64_project.link("-dylib", x86_64_object, linker="lld", output_path="libintel.dylib")
    run_llvm_tool(
        "llvm-lipo",
        "-create",
        x86_64_project.create_archive("intel.a", x86_64_object),
        "-output",
        project.directory / "fat.a",
    )
    return project


def get_exit_status(project, image):
    return project.run(image, check=False).returncode


@pytest.mark.parametrize("incompatible_input", ["intel.o", "intel.a", "fat.a", "libintel.dylib"])
def test_required_input_of_another_architecture_is_an_error(project, incompatible_input):
    for flags in (["user.o"], ["user.o", "-undefined", "dynamic_lookup"], ["-dylib", "-all_load"], ["-r", "user.o"]):
        (error_line,) = project.link(*flags, incompatible_input, check=False).stderr.splitlines()
        assert error_line.startswith(f"probelink: error: {incompatible_input}: ")
    assert project.link("main.o", incompatible_input, "-no_arch_warnings").stderr == ""


@pytest.mark.parametrize("incompatible_input", ["intel.a", "fat.a", "libintel.dylib"])
def test_unneeded_library_of_another_architecture_is_ignored(project, incompatible_input):
    result = project.link("user.o", incompatible_input, "libnative.a")
    assert re.search(f"warning: ignoring {incompatible_input}: .*x86_64", result.stderr)
    assert get_exit_status(project, result) == 5
    fatal_result = project.link("main.o", incompatible_input, "-arch_errors_fatal", check=False)
    assert f"error: {incompatible_input}" in fatal_result.stderr


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("-current_version 1. -compatibility_version 1", "-current_version has no effect without -dylib"),
        ("-reexport_library libf.dylib", ""),
        ("-stack_size 0x1000", ""),
        ("-segprot __TEXT RX RX", ""),
        ("-image_base 0x10000", "-image_base has no effect"),
        ("-pagezero_size 0x4000", "the kernel requires 4 GiB"),
        ("-sub_library nothing", "matches no dylib"),
        ("-alias _nothing _other", "_nothing is undefined"),
        ("-alias _main _main", "the two names are the same"),
        ("-sectcreate __TEXT __a_name_that_is_too_long main.c", "is truncated to 16 bytes"),
        ("-install_name x --warn-dylib-install-name", "no effect without -dylib"),
        ("-Lnowhere", "directory not found"),
    ],
)
def test_inapplicable_option_is_at_most_a_warning(project, options, warning):
    result = project.link("main.o", *options.split())
    assert warning in result.stderr and bool(warning) == bool(result.stderr)
    assert get_exit_status(project, result) == 5


def test_allow_sub_type_mismatches_accepts_a_newer_subtype(tmp_path):
    armv7s_object = Project(tmp_path, "armv7s").compile("main.c", "int main(void) { return 5; }")
    project = Project(tmp_path, "armv7")
    assert "architecture armv7s is incompatible" in project.link(armv7s_object, check=False).stderr
    assert get_exit_status(project, project.link(armv7s_object, "-allow_sub_type_mismatches")) == 5


def test_flat_namespace_resolves_symbols_from_indirect_dylibs(project):
    project.link("-dylib", "g.o", "libf.dylib", output_path="libg.dylib")
    assert "undefined symbol: _f" in project.link("user.o", "libg.dylib", check=False).stderr
    result = project.link("user.o", "libg.dylib", "-flat_namespace", "-bind_at_load", "-no_fixup_chains")
    process = project.run(result, check=False)
    assert (process.returncode, process.bound_lazily) == (5, [])


@pytest.mark.parametrize(
    ("install_name", "options"),
    [("/gone/libq.dylib", "-dylib_file /gone/libq.dylib:q/q"), ("@executable_path/q", "-executable_path q/program")],
)
def test_options_locate_a_reexported_dylib(project, install_name, options):
    (project.directory / "q").mkdir(exist_ok=True)
    reexported_dylib = project.link("-dylib", "f.o", "-install_name", install_name, output_path="q/q")
    project.link("-dylib", "g.o", "-reexport_library", reexported_dylib, output_path="libouter.dylib")
    assert "cannot find" in project.link("user.o", "libouter.dylib", check=False).stderr
    result = project.link("user.o", "libouter.dylib", *options.split())
    assert project.run(result, libraries={install_name: reexported_dylib.output_path}, check=False).returncode == 5


def test_alias_of_an_import_resolves_in_its_image_and_in_clients(project):
    long_name = "_" + "f" * 200  # The size of this export trie node needs a two-byte ULEB128.
    project.link("-dylib", "f.o", "-alias", "_f", long_name, output_path="liblong.dylib")
    alias_user_object = project.compile(
        "inner.c", "int h(void); int (*p)(void) = h; int twice(void) { return h() + p(); }"
    )
    options = [
        "-dylib",
        alias_user_object,
        "liblong.dylib",
        "-dead_strip",
        "-alias",
        long_name,
        "_g",
        "-alias",
        "_g",
        "_h",
    ]
    dylib = project.link(*options, "-unexported_symbol", "_h", output_path="libalias.dylib")
    assert re.findall(r"re-export\] (\w+) \((\w+)", run_objdump(dylib, "--exports-trie")) == [("_g", long_name)]
    client_object = project.compile("client.c", "int g(void), twice(void); int main(void) { return g() + twice(); }")
    assert get_exit_status(project, project.link(client_object, dylib)) == 15


def test_weak_reference_and_weak_export_options(project):
    weak_object = project.compile(
        "weak.c", "int f(void) __attribute__((weak_import)); __attribute__((weak)) void *p = f;"
    )
    inputs = ["user.o", weak_object, "libf.dylib"]
    for treatment, is_weak in (("non-weak", False), ("weak", True)):
        result = project.link(*inputs, "-weak_reference_mismatches", treatment)
        assert (("LC_LOAD_WEAK_DYLIB", "libf.dylib") in read_dylib_commands(result)) == is_weak
    assert "_f is imported both" in project.link(*inputs, "-weak_reference_mismatches", "error", check=False).stderr
    assert "warning: _p is a weak export" in project.link(*inputs, "-warn_weak_exports").stderr
    assert "_p is a weak export" in project.link(*inputs, "-no_weak_exports", check=False).stderr


def test_absolute_address_disables_pie_for_an_old_deployment_target(tmp_path):
    project = Project(tmp_path, "x86_64", version="10.13")
    source = '__attribute__((section("__TEXT,__table"))) int *const table = &n; int *const *volatile p = &table;'
    main_object = project.compile("main.c", f"int n = 9; {source} int main(void) {{ return **p; }}")
    for linker in ("ld64", "probelink"):
        result = project.link(main_object, "-read_only_relocs", "suppress", linker=linker)
        assert (
            "PIE" not in read_header(result)[1] and "-no_pie" in result.stderr and get_exit_status(project, result) == 9
        )
    for options in (["-pie"], ["-dylib"]):
        assert "read-only" in project.link(main_object, *options, check=False).stderr


def test_read_only_relocs_allows_text_fixups_on_arm(tmp_path):
    project = Project(tmp_path, "armv7")
    table_object = project.compile("table.s", ".section __TEXT,__table\n.p2align 2\n.globl _t\n_t: .long _t, _puts")
    assert "read-only" in project.link("-dylib", table_object, check=False).stderr
    result = project.link("-dylib", table_object, "-read_only_relocs", "warning")
    table_address = read_symbol_addresses(result)["_t"]
    assert "section __TEXT,__table has 2 text relocations" in result.stderr
    # llvm-objdump cannot decode fixups in __TEXT, whichever linker wrote them.
    dyld_info, contents = find_commands(result, "LC_DYLD_INFO_ONLY")[0], result.output_path.read_bytes()
    rebase_opcodes, bind_opcodes = (
        contents[int(dyld_info[f"{name}_off"]) :][: int(dyld_info[f"{name}_size"])] for name in ("rebase", "bind")
    )
    uleb128_offsets = [
        bytes([0x80 | offset & 0x7F, 0x80 | offset >> 7 & 0x7F, offset >> 14])
        for offset in (table_address, table_address + 4)
    ]
    # These opcodes rebase one pointer in segment 0.
    assert rebase_opcodes.startswith(b"\x11\x20" + uleb128_offsets[0] + b"\x51\x00")
    assert b"_puts\x00\x70" + uleb128_offsets[1] + b"\x90" in bind_opcodes
    assert read_sections(result)["__TEXT", "__table"]["attributes"] == "EXT_RELOC LOC_RELOC"


def test_zero_fill_segment_can_precede_the_image_base_as_in_wine(tmp_path):
    project = Project(tmp_path, "x86_64", version="10.15")
    main_object = project.compile(
        "main.c", '__asm__(".zerofill LOW,LOW,_low,0x100000"); int n = 4; int main() { return n; }'
    )
    options = [
        main_object,
        "-no_pie",
        "-pagezero_size",
        "0x1000",
        "-image_base",
        "0x200000000",
        "-segaddr",
        "LOW",
        "0x10000",
    ]
    actual, expected = (project.link(*options, linker=linker, output_path=linker) for linker in ("probelink", "ld64"))
    actual_addresses, expected_addresses = (
        {name: segment["vmaddr"] for name, segment in read_segments(image).items() if name != "__LINKEDIT"}
        for image in (actual, expected)
    )
    assert actual_addresses == expected_addresses and get_exit_status(project, actual) == 4


def test_segment_order_orders_segments(project):
    sectcreate_options = [argument for name in ("__A", "__B") for argument in ("-sectcreate", name, "__s", "main.c")]
    result = project.link("main.o", *sectcreate_options, "-segment_order", "__B:__A")
    assert list(read_segments(result)) == ["__PAGEZERO", "__TEXT", "__B", "__A", "__LINKEDIT"]


def test_output_is_reproducible_by_default(project):
    debug_object = project.compile("debug.c", "int main(void) { return 0; }", "-g")

    def read_oso_timestamp(*options, **link_options):
        listing = run_llvm_tool("llvm-nm", "-a", project.link(debug_object, *options, **link_options)).stdout
        return int(re.search(r"(\w+) .* OSO", listing)[1], 16)

    assert read_oso_timestamp() == read_oso_timestamp(linker="lld") == 0
    assert read_oso_timestamp(env={"ZERO_AR_DATE": "0"}) == int(debug_object.stat().st_mtime)
    assert read_oso_timestamp("-reproducible", env={"ZERO_AR_DATE": "0"}) == 0
    assert len({find_commands(project.link(debug_object, "-random_uuid"), "LC_UUID")[0]["uuid"] for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("arch", "platform", "version"),
    [
        ("arm64", "maccatalyst", "16.0"),
        ("x86_64", "maccatalyst", "16.0"),
        ("arm64", "ios-simulator", "16.0"),
        ("x86_64", "ios-simulator", "11.0"),
        ("arm64", "ios", "11.0"),
        ("arm64", "tvos", "14.0"),
        ("x86_64", "macos", "10.9"),
    ],
)
def test_platform_defaults_match_the_reference_linker(tmp_path, arch, platform, version):
    project = Project(tmp_path, arch, platform, version)
    main_object = project.compile("main.c", 'int puts(char *); char *const text = "hi"; int main(void) { puts(text); }')
    actual, expected = project.link(main_object, output_path="actual").output_path, tmp_path / "expected"
    # For Mac Catalyst, ld64.lld omits __DATA_CONST and the code signature that arm64 requires.
    reference_linker, platform_name = ("ld64", "mac-catalyst") if platform == "maccatalyst" else ("lld", platform)
    target_options = ["-arch", arch, "-platform_version", platform_name, version, version]
    target_options += ["-syslibroot", create_sdk(platform), "-lSystem"]
    tools.run(
        find_reference_linker(reference_linker),
        *target_options,
        main_object,
        "-ignore_optimization_hints",
        "-o",
        expected,
    )
    assert structure.diff(actual, expected) == []
    assert len(find_commands(actual, "LC_DYLD_INFO_ONLY")) == len(find_commands(expected, "LC_DYLD_INFO_ONLY"))


def test_zippered_dylib_supports_macos_and_catalyst(project):
    catalyst_project = Project(project.directory, "arm64", "maccatalyst")
    client_object = catalyst_project.compile("catalyst.c", "int f(void); int main(void) { return f(); }")
    options = ["-dylib", "f.o", "-platform_version", "mac-catalyst", "16.0", "16.0", "-install_name", "libboth.dylib"]
    expected, actual = (
        project.link(*options, linker=linker, output_path=f"{linker}.dylib") for linker in ("ld64", "probelink")
    )
    actual_versions, expected_versions = (
        [(command["platform"], command["minos"]) for command in find_commands(image, "LC_BUILD_VERSION")]
        for image in (actual, expected)
    )
    assert actual_versions == expected_versions and len(actual_versions) == 2
    catalyst_project.link(client_object, actual)
    assert (
        "platform macos is incompatible with the target platform maccatalyst"
        in catalyst_project.link(client_object, "libf.dylib", check=False).stderr
    )


def test_platform_version_and_client_restrictions_are_checked(project):
    ios_object = Project(project.directory, "arm64", "ios").compile("phone.c", "int main(void) { return 0; }")
    assert (
        f"error: {ios_object}: platform ios is incompatible with the target platform macos"
        in project.link(ios_object, check=False).stderr
    )
    version_warnings = Project(project.directory, "arm64", version="11.0").link("user.o", "libf.dylib").stderr
    assert "user.o: minimum OS version 13.0 is newer" in version_warnings
    assert "libf.dylib: minimum OS version 13.0 is newer" in version_warnings
    assert "not safe" in project.link("user.o", "libf.dylib", "-application_extension").stderr
    project.link("-dylib", "f.o", "-allowable_client", "client", output_path="libprivate.dylib")
    assert "allowed clients" in project.link("user.o", "libprivate.dylib", check=False).stderr
    project.link("user.o", "libprivate.dylib", "-client_name", "client")
