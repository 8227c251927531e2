"""Images that Xcode linked, in published wheels and npm packages, raise no false alarm."""

import struct
from collections import Counter
from functools import cache, partial
from pathlib import Path

import pytest

from probelink.check import check_paths
from probelink.formats.macho import constants as macho
from probelink.formats.macho.image import read_images
from probelink.formats.macho.signature import Signature
from testkit import tools
from testkit.dtrace_inputs import fetch_xcode_node
from testkit.packages import download_npm_package, download_pypi_package, get_cached_directory, unpack_archive

TOOL_LD = 3  # Apple's linker; lld records 4
BUILD_TOOLS_OFFSET = 16
CSSLOT_SIGNATURESLOT = 0x10000


def fetch_wheel(name, version, python_version, platform):
    pip_options = ["--only-binary=:all:", "--python-version", python_version, "--platform", platform]
    return unpack_archive(f"wheel-{name}-{version}", partial(download_pypi_package, name, version, *pip_options), "")


def fetch_npm_package(name, version):
    return unpack_archive(f"package-{name}-{version}", partial(download_npm_package, name, version), "package")


def fetch_expo_frameworks():
    def extract_frameworks(directory):
        package_directory = fetch_npm_package("expo-modules-core", "59.0.6")
        for archive_path in package_directory.glob("package/prebuilds/output/release/xcframeworks/*.tar.gz"):
            tools.run("tar", "--no-same-owner", "-xf", archive_path, cwd=directory)

    return get_cached_directory("expo-frameworks-59.0.6", extract_frameworks)


PACKAGES = {
    "av": partial(fetch_wheel, "av", "19.0.2", "3.14", "macosx_14_0_arm64"),
    "numpy": partial(fetch_wheel, "numpy", "2.5.5", "3.14", "macosx_14_0_arm64"),
    "pillow-6": partial(fetch_wheel, "pillow", "6.2.2", "3.7", "macosx_10_6_intel"),
    "pillow-ios": partial(fetch_wheel, "pillow", "12.0.0", "3.13", "ios_13_0_arm64_iphoneos"),
    "pillow-13": partial(fetch_wheel, "pillow", "13.0.0", "3.14", "macosx_14_0_arm64"),
    "pycryptodome": partial(fetch_wheel, "pycryptodome", "3.23.0", "3.13", "macosx_10_9_universal2"),
    "pycryptodomex": partial(fetch_wheel, "pycryptodomex", "3.24.2", "3.14", "macosx_14_0_universal2"),
    "pygame": partial(fetch_wheel, "pygame", "2.6.1", "3.12", "macosx_10_13_x86_64"),
    "pyobjc": partial(fetch_wheel, "pyobjc-framework-quartz", "13.0", "3.14", "macosx_14_0_universal2"),
    "expo": fetch_expo_frameworks,
    "fsevents": partial(fetch_npm_package, "fsevents", "2.3.3"),
    "node-arm64": lambda: fetch_xcode_node("arm64").parent,
    "node-x86_64": lambda: fetch_xcode_node("x86_64").parent,
    "node-notifier": partial(fetch_npm_package, "node-notifier", "10.0.1"),
    "sentry": partial(fetch_npm_package, "sentry-cordova", "1.7.3"),
}
# These packages hold parts of an app, which must embed the frameworks that they link. Each gets a true warning.
HOST_FRAMEWORKS = {
    "pillow-ios": {"Python"},
    "expo": {"ExpoModulesCore", "ExpoModulesJSI", "React", "ReactNativeDependencies", "hermesvm"},
}


@cache
def check_package(package_name):
    return check_paths(PACKAGES[package_name]())


@pytest.mark.parametrize("package_name", PACKAGES)
def test_package_has_no_false_alarm(package_name):
    report = check_package(package_name)
    assert report.images
    assert [finding for finding in report.findings if finding.rule != "library-external"] == []
    external_names = {Path(finding.message.split()[0]).name for finding in report.findings}
    assert external_names == HOST_FRAMEWORKS.get(package_name, set())


def list_properties(image):
    """Yield the names of the properties of `image` that the packages must cover."""
    yield image.architecture
    section_names = {section.name for section in image.sections}
    yield from section_names & {"__objc_classlist", "__swift5_types", "__thread_vars", "__init_offsets"}
    if image.get_command_bodies(macho.LC_DYLD_CHAINED_FIXUPS):
        yield "chained"
    if data := image.get_linkedit_data(macho.LC_CODE_SIGNATURE):
        signature = Signature(data)
        yield f"{len(signature.directories)} code directories"
        if len(signature.blobs.get(CSSLOT_SIGNATURESLOT, b"")) > 8:
            yield "certificate"
    for body in image.get_command_bodies(macho.LC_BUILD_VERSION):
        yield f"platform {struct.unpack_from('<I', body)[0]}"
        tool_ids = [tool_id for tool_id, _ in struct.iter_unpack("<2I", body[BUILD_TOOLS_OFFSET:])]
        assert TOOL_LD in tool_ids
        yield "names Apple's linker"
    if not image.get_command_bodies(macho.LC_BUILD_VERSION):
        yield "names no linker"


def test_packages_cover_many_kinds_of_images_from_apples_linker():
    images = (image for name in PACKAGES for image in check_package(name).images if image.file_type != "other")
    paths = {image.path for image in images}
    counts = Counter(
        name
        for path in paths
        for image in read_images(memoryview(Path(path).read_bytes()))
        for name in list_properties(image)
    )
    assert counts["names Apple's linker"] >= 200
    assert counts.keys() >= {
        *("i386", "x86_64", "arm64", "platform 1", "platform 2", "platform 7", "names no linker", "chained"),
        *("__objc_classlist", "__swift5_types", "__thread_vars", "__init_offsets", "2 code directories", "certificate"),
    }
