"""Tests the documented Clang command, and the SDK version that the linker infers when Clang passes none."""

import json
import os
import re
import shlex
import sys
import tarfile
from pathlib import Path

import pytest

import probelink
from probelink.formats.macho.versions import format_version
from probelink.linker.options.defaults import apply_defaults, select_target
from probelink.linker.options.parser import parse_options
from testkit import tools
from testkit.project import create_sdk
from tests.linker.llvm_tools import read_exports, run_llvm_tool
from tests.linker.load_commands import find_commands

SHORT_RECIPE = ["-fuse-ld=probelink"]
MAIN_SOURCE = "int unused(void) { return 1; }\nint main(void) { return 0; }"


def read_recipe():
    """Return the linker options of the Clang command in the README."""
    return re.search(r"`clang (-fuse-ld[^`]*)`", (tools.REPOSITORY_ROOT / "README.md").read_text())[1].split()


def write_sdk(directory, **settings):
    directory.mkdir()
    (directory / "usr").symlink_to(create_sdk() / "usr")
    if settings:
        (directory / "SDKSettings.json").write_text(json.dumps(settings))
    return directory


def run_clang(project, *arguments):
    if not (sdk := project.directory / "MacOSX.sdk").exists():
        write_sdk(sdk, Version="26.1", CanonicalName="macosx26.1", MaximumDeploymentTarget="26.1.99")
    directories = tools.REPOSITORY_ROOT / "bin", Path(sys.executable).parent, os.environ["PATH"]
    env = {**os.environ, "PATH": os.pathsep.join(map(str, directories)), "PYTHONPATH": str(tools.SOURCE_DIRECTORY)}
    command = tools.get_llvm_tool("clang"), "--target=arm64-apple-macos13", "-isysroot", sdk
    return tools.run(*command, *arguments, cwd=project.directory, env=env)


def resolve_options(*arguments):
    options = parse_options(["-arch", "arm64", *arguments])
    apply_defaults(options, select_target(options))
    return options


def infer_sdk_version(*arguments):
    return format_version(resolve_options(*arguments).sdk_version)


@pytest.mark.quick
def test_recipe_passes_the_arguments_that_lld_gets(project):
    object_path = project.compile("main.c", MAIN_SOURCE)
    flags = "-###", "-rdynamic", "-flto", "-fcs-profile-generate", "-O0", object_path
    actual, expected = (
        shlex.split(run_clang(project, *recipe, *flags).stderr.splitlines()[-1])
        for recipe in (read_recipe(), ["-fuse-ld=lld"])
    )
    assert Path(actual[0]).name == "ld64.probelink" and actual[1:] == expected[1:]


def test_recipe_keeps_exports_and_lto_debug_information(project):
    source_path = project.write_file("main.c", MAIN_SOURCE)
    run_clang(project, *read_recipe(), "-g", "-O1", "-flto=thin", "-rdynamic", "-Wl,-dead_strip", source_path)
    assert "_unused" in read_exports(project.directory / "a.out")
    assert find_commands(project.directory / "a.out", "LC_BUILD_VERSION")[0]["sdk"] == "26.1"
    assert "DW_AT_low_pc" in run_llvm_tool("llvm-dwarfdump", "--name=unused", project.directory / "a.out.dSYM").stdout


@pytest.mark.quick
def test_short_recipe_records_the_sdk_version(project):
    run_clang(project, *SHORT_RECIPE, project.write_file("main.c", MAIN_SOURCE))
    (command,) = find_commands(project.directory / "a.out", "LC_BUILD_VERSION")
    assert (command["minos"], command["sdk"]) == ("13.0", "26.1")


def test_sdk_version_comes_from_the_settings_then_the_name_then_the_objects(project):
    objects = [
        project.compile(f"sdk{index}.s", f".build_version macos, 11, 0{suffix}")
        for index, suffix in enumerate(["", " sdk_version 14, 4", " sdk_version 14, 1"])
    ]
    other_members = {"Name": 'a "quoted" {name}\\', "Variants": [{"Version": "1.0"}], "Version": "15.5"}
    with_settings = write_sdk(project.directory / "MacOSX15.2.sdk", **other_members, Last={"Version": "2.0"})
    named, unnamed = write_sdk(project.directory / "MacOSX15.1.sdk"), write_sdk(project.directory / "sdk")
    (project.directory / "MacOSX.sdk").symlink_to(named)
    arguments = "-macosx_version_min", "13.0", *objects, "-syslibroot"
    sdks = with_settings, named, project.directory / "MacOSX.sdk", unnamed
    assert [infer_sdk_version(*arguments, sdk) for sdk in sdks] == ["15.5", "15.1", "15.1", "14.4"]
    assert infer_sdk_version(*arguments, with_settings, "-sdk_version", "14.0") == "14.0"
    assert infer_sdk_version(*arguments, with_settings, "-platform_version", "macos", "13", "13.3") == "13.3"
    assert infer_sdk_version("-macosx_version_min", "15.0", *objects) == "15.0"
    for text in ("", '{"Version": "new"}', '{"Version": 26}', '}}"Version": "3.0', "\0\xff"):
        (named / "SDKSettings.json").write_text(text)
        assert infer_sdk_version(*arguments, named) == "15.1"


def test_catalyst_gets_the_ios_version_of_the_macos_sdk(tmp_path):
    sdk = write_sdk(tmp_path / "MacOSX.sdk", Version="11.3", VersionMap={"macOS_iOSMac": {"11.3": "14.5"}})
    arguments = "main.o", "-maccatalyst_version_min", "14.0", "-syslibroot"
    sdks = sdk, "MacOSX14.2.sdk", "MacOSX26.0.sdk"
    assert [infer_sdk_version(*arguments, path) for path in sdks] == ["14.5", "17.2", "26.0"]
    options = resolve_options("-dylib", "-macosx_version_min", "11.0", *arguments, sdk)
    assert [*map(format_version, (options.sdk_version, options.zippered_platform[2]))] == ["11.3", "14.5"]


def test_sdk_settings_are_an_input_of_the_link(project):
    sdk, directory = write_sdk(project.directory / "sdk", Version="15.5"), project.directory
    arguments = "-arch", "arm64", "-macosx_version_min", "13", "-syslibroot", sdk, "-lSystem", "-o", directory / "out"
    reports = "-dependency_info", directory / "dependencies", f"--reproduce={directory}/link.tar"
    probelink.link(project.compile("main.c", MAIN_SOURCE), *arguments, *reports)
    assert os.fsencode(sdk / "SDKSettings.json") in (directory / "dependencies").read_bytes()
    with tarfile.open(directory / "link.tar") as archive:
        assert f"link{sdk}/SDKSettings.json" in archive.getnames()
