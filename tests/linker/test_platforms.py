"""Tests the load commands and the defaults that depend on the platform, the deployment target and the file type."""

import struct

import pytest

import probelink
from probelink.errors import ProbelinkError
from probelink.linker.arch.targets import Target
from probelink.linker.options.defaults import apply_defaults, select_target
from probelink.linker.options.parser import parse_options
from testkit import tools
from testkit.packages import fetch_apple_ld64
from testkit.project import Project, create_sdk
from tests.linker.llvm_tools import read_imports, read_symbol_addresses
from tests.linker.load_commands import find_commands, read_records, read_segments

SOURCE = """
    .globl _main, _pointer
    .p2align 2
    _main: nop
    .section __DATA,__const
    .p2align 3
    _pointer: {pointer_directive} _main
    .section __DATA,__objc_superrefs,regular,no_dead_strip
    .p2align 3
    {pointer_directive} _main
"""
MACOS = "-arch arm64 -platform_version macos 14 26"
INTEL_MACOS = "-arch x86_64 -platform_version macos 14 26"
COMPARED_FIELDS = ("cmd", "platform", "minos", "sdk", "segname", "sectname", "maxprot", "initprot")


def resolve_options(command_line):
    options = parse_options(["main.o", *command_line.split()])
    apply_defaults(options, select_target(options))
    return options


def describe_image(path):
    """Return the header fields and the load command fields of the image at `path` that the system interprets."""
    cputype, cpusubtype, filetype, _, _, flags = struct.unpack_from("<6I", path.read_bytes(), 4)
    descriptions = [(cputype, cpusubtype, filetype, flags)]
    for record in read_records(path):
        fields = [record.get(name) for name in COMPARED_FIELDS]
        if record.get("cmd", "").startswith("LC_VERSION_MIN"):
            fields.append(record["version"])
        elif "vmaddr" in record:
            fields += [record["flags"], record["vmsize"] if record["segname"] == "__PAGEZERO" else None]
        descriptions.append(tuple(fields))
    return set(descriptions)


def link_with_both_linkers(project, *options):
    """Link SOURCE for the target of `project`. Return probelink's warnings, its output and the output of ld64."""
    pointer_directive = ".quad" if project.arch in ("arm64", "x86_64") else ".long"
    main_object = project.compile("main.s", SOURCE.format(pointer_directive=pointer_directive))
    system_stub = create_sdk(project.platform) / "usr/lib/libSystem.tbd"
    arguments = ["-arch", project.arch, "-no_compact_unwind", main_object, system_stub, *options]
    actual, expected, warnings = project.directory / "actual", project.directory / "expected", []
    probelink.link(*arguments, "-o", actual, on_warning=warnings.append)
    tools.run(fetch_apple_ld64(), *arguments, "-o", expected)
    return warnings, actual, expected


@pytest.mark.parametrize(
    ("target", "options", "expected_warning"),
    [
        ("arm64 macos 11.0", "", ""),
        ("arm64 macos 12.0", "", ""),
        ("arm64 macos 14.4", "-bundle", ""),
        ("x86_64 macos 10.9", "", ""),
        ("x86_64 macos 12.0", "", ""),
        ("x86_64 macos 12.0", "-dylib -image_base 0x4000", "-image_base has no effect"),
        ("x86_64 macos 13.0", "-pagezero_size 0x200000000", "the maximum with chained fixups is 4 GiB"),
        ("arm64 macos 13.0", "-platform_version mac-catalyst 16.0 26.0", "an executable cannot be zippered"),
        ("x86_64 macos 10.13", "-dylib -platform_version mac-catalyst 13.1 26.0", ""),
        ("arm64 macos 13.0", "-dylib -platform_version mac-catalyst 14.0 26.0", "raised from 14.0 to 16.0"),
        ("arm64 ios 11.0", "-pagezero_size 0x4000", "the kernel requires 4 GiB"),
        ("arm64 ios 17.4", "-segprot __DATA rwx rw", "the maximum protection is always the initial protection"),
        ("arm64 ios-simulator 12.0", "", "is newer than the target"),  # clang raises the object's version to 14
        ("x86_64 ios-simulator 12.0", "", ""),
        ("arm64 ios-simulator 15.0", "", ""),
        ("arm64 ios-simulator 15.0", "-dylib", ""),
        ("arm64 tvos 14.0", "-dylib", ""),
        ("arm64 driverkit 21.0", "", ""),
        ("armv7 ios 6.0", "-dylib", ""),
        ("arm64_32 watchos 6.0", "-pagezero_size 0x1000", ""),
    ],
)
def test_header_and_load_commands_match_ld64(tmp_path, target, options, expected_warning):
    project = Project(tmp_path, *target.split())
    platform_options = ["-platform_version", project.platform, project.version, "26.0"]
    warnings, actual, expected = link_with_both_linkers(project, *platform_options, *options.split())
    assert describe_image(actual) == describe_image(expected)
    assert len(warnings) == bool(expected_warning) and expected_warning in "".join(warnings)


def test_sdk_version_is_inferred_from_the_syslibroot_name(tmp_path):
    project = Project(tmp_path, version="13.0")
    _, actual, expected = link_with_both_linkers(project, "-macos_version_min", "13.0", "-syslibroot", "MacOSX15.2.sdk")
    assert [find_commands(image, "LC_BUILD_VERSION")[0]["sdk"] for image in (actual, expected)] == ["15.2", "15.2"]
    options = resolve_options("-arch arm64 -macos_version_min 13 -syslibroot /opt/2024/MacOSX.sdk")
    assert options.sdk_version == options.min_version


def test_driverkit_executable_needs_no_main_and_searches_its_own_directories(tmp_path):
    project = Project(tmp_path, "arm64", "driverkit", "21.0")
    device_object = project.compile("device.c", "int probe(void) { return 1; }")
    system_stub = create_sdk("driverkit") / "usr/lib/libSystem.tbd"
    target_options = ["-arch", "arm64", "-platform_version", "driverkit", "21", "25", system_stub]
    for path in ("usr/lib/libDevice.dylib", "System/Library/Frameworks/Bus.framework/Bus"):
        dylib_path = tmp_path / "sdk/System/DriverKit" / path
        dylib_path.parent.mkdir(parents=True)
        probelink.link(*target_options, "-dylib", device_object, "-o", dylib_path)
    driver_object = project.compile("driver.c", "int probe(void); int attach(void) { return probe(); }")
    library_options = ["-syslibroot", tmp_path / "sdk", "-lDevice", "-framework", "Bus"]
    probelink.link(*target_options, driver_object, *library_options, "-o", tmp_path / "driver")
    assert read_imports(tmp_path / "driver") == {"_probe": "libDevice"}
    assert not {"LC_MAIN", "LC_UNIXTHREAD"} & {record.get("cmd") for record in read_records(tmp_path / "driver")}


def test_start_of_crt1_is_not_the_entry_point_of_lc_main(project):
    main_object = project.compile("main.s", ".globl start, _main\n.p2align 2\nstart: b _main\n_main: ret")
    result = project.link(main_object, "-e", "start")
    entry_offset = read_symbol_addresses(result)["_main"] - int(read_segments(result)["__TEXT"]["vmaddr"], 16)
    assert int(find_commands(result, "LC_MAIN")[0]["entryoff"]) == entry_offset
    assert "-e start has no effect" in result.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        (f"{MACOS} -platform_version ios 17 26", "the platforms macos and ios"),
        ("-arch arm64 -ios_version_min 17 -tvos_version_min 17", "the platforms ios and tvos"),
        (f"{MACOS} -segprot __TABLE r rw", "__TABLE: the initial protection rw exceeds the maximum r"),
        ("-arch arm64_32 -watchos_version_min 9 -stack_size 0x100000000", "exceeds the address space of arm64_32"),
    ],
)
def test_conflicting_options_are_rejected(command_line, expected_message):
    with pytest.raises(ProbelinkError, match=expected_message):
        resolve_options(command_line)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command_line", "expected_settings"),
    [
        (f"{MACOS} -platform_version macos 12 15", {"min_version": 12 << 16, "sdk_version": 15 << 16}),
        ("-arch arm64 -platform_version ios-simulator 17 26 -ios_version_min 9", {"platform": 7}),
        ("-arch arm64 -dylib -macos_version_min 11 -maccatalyst_version_min 14", {"platform": 1}),
        ("-arch arm64 -platform_version mac-catalyst 12 12", {"min_version": 13 << 16, "sdk_version": 13 << 16}),
        ("-arch armv7k -watchos_version_min 6 -no_pie", {"pie": True}),
        ("-arch x86_64 -macos_version_min 10.8", {"keep_dwarf_unwind": True}),
        (f"{MACOS} -pagezero_size 0x4000", {"pagezero_size": 1 << 32}),
        (f"{MACOS} -segalign 0x1000", {"segment_alignment": Target("arm64").page_size}),
        (f"{MACOS} -preload -image_base 0x1001", {"image_base": 0x2000}),
    ],
)
def test_settings_are_resolved_to_values_that_the_system_accepts(command_line, expected_settings):
    options = resolve_options(command_line)
    assert {name: getattr(options, name) for name in expected_settings} == expected_settings


@pytest.mark.quick
@pytest.mark.parametrize(
    ("refused_options", "accepted_options", "expected_warning"),
    [
        (f"{MACOS} -no_uuid", "-platform_version macos 14 15", "has no LC_UUID"),
        (f"{MACOS} -dylib -no_uuid -platform_version macos 11 12", "-platform_version macos 11 11.3", "has no LC_UUID"),
        (f"{INTEL_MACOS} -segprot __TEXT rwx rwx", "-segprot __TEXT rwx rx", "unless it is r-x"),
        (f"{INTEL_MACOS} -segprot __DATA rwx rwx", "-platform_version macos 14 15", "unless it is rw-"),
        (f"{INTEL_MACOS} -pagezero_size 0", "-static", "without __PAGEZERO"),
        ("-arch arm64 -ios_version_min 17 -no_version_load_command", "-version_load_command", "without a version"),
        ("-arch x86_64 -dylib -macos_version_min 10.5", "-macos_version_min 10.6", "before macOS 10.6"),
    ],
)
def test_setting_that_the_system_refuses_gets_a_warning(refused_options, accepted_options, expected_warning):
    [warning] = resolve_options(refused_options).warnings
    assert expected_warning in warning
    assert resolve_options(f"{refused_options} {accepted_options}").warnings == []


@pytest.mark.quick
def test_at_sign_argument_is_literal_unless_it_names_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").write_text("from_file -rpath @nested")
    options = resolve_options(f"{MACOS} -rpath @missing -rpath @directory -rpath @file")
    assert options.rpaths == ["@missing", "@directory", "from_file", "@nested"]


class CountedPath(str):
    """A path that counts the comparisons of all instances."""

    comparison_count = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        CountedPath.comparison_count += 1
        return str.__eq__(self, other)


@pytest.mark.quick
def test_run_paths_are_deduplicated_with_a_linear_number_of_comparisons():
    unique_paths = [f"/lib/{index}" for index in range(1000)]
    options = parse_options(["main.o", *MACOS.split()])
    options.rpaths = [CountedPath(path) for path in [*unique_paths, "/lib/7", "/lib/7"]]
    apply_defaults(options, select_target(options))
    assert CountedPath.comparison_count < len(unique_paths)
    assert options.rpaths == unique_paths and options.warnings == ["duplicate -rpath /lib/7 ignored"]
