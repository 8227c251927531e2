"""The images of an app or a wheel are resolved against each other."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest

from probelink.check import check_paths
from testkit.project import Project
from tests.check.editor import Editor, create_universal_file

EXECUTABLE = "Demo.app/Contents/MacOS/Demo"
FRAMEWORKS = "Demo.app/Contents/Frameworks"
KIT = f"{FRAMEWORKS}/Kit.framework/Versions/A/Kit"
CORE = f"{FRAMEWORKS}/libcore.dylib"
PLUGIN = "Demo.app/Contents/PlugIns/plugin.bundle"
MH_DSYM, CPU_SUBTYPE_ARM64E = 10, 2
CLASS_SOURCE = (
    "__attribute__((objc_root_class)) @interface NAME @end\n@implementation NAME @end\nvoid *_objc_empty_cache;"
)
SOURCES = {
    "core.c": "int core(void) { return 1; }",
    "empty.c": "int unrelated;",
    "kit.c": "int kit(void) { return 2; }",
    "main.c": """
        int kit(void), core(void), optional(void) __attribute__((weak_import));
        int host(void) { return 3; }
        int main(void) { return kit() + core() + (optional ? optional() : 0); }
    """,
    "optional.c": "int optional(void) { return 4; }",
    "plugin.c": "int host(void), core(void); int plugin(void) { return host() + core(); }",
    "shared.m": CLASS_SOURCE.replace("NAME", "Shared"),
    "private.m": CLASS_SOURCE.replace("NAME", "Private"),
}


class App(Project):
    """An app whose executable links a framework, which re-exports a dylib that only the app's rpath finds."""

    def link_image(self, output_path, *arguments):
        (self.directory / output_path).parent.mkdir(parents=True, exist_ok=True)
        self.link(*arguments, "-headerpad", "0x100", linker="lld", output_path=output_path)

    def link_core(self, *arguments):
        self.link_image(CORE, "-dylib", "-install_name", "@rpath/libcore.dylib", *arguments)

    def link_executable(self, *arguments):
        self.link_image(EXECUTABLE, "main.o", KIT, "-weak_library", "liboptional.dylib", *arguments)

    def build(self):
        for file_name, source in SOURCES.items():
            self.compile(file_name, source, "-fvisibility=hidden" if file_name.endswith(".m") else "-O1")
        self.link_image("liboptional.dylib", "-dylib", "-install_name", "@rpath/liboptional.dylib", "optional.o")
        self.link_core("core.o", "shared.o")
        kit_options = ["-install_name", "@rpath/Kit.framework/Kit", "-rpath", "@loader_path/../../.."]
        self.link_image(KIT, "-dylib", *kit_options, "kit.o", "private.o", "-reexport_library", CORE)
        self.link_executable("-rpath", "@executable_path/../Frameworks")
        self.link_image(PLUGIN, "-bundle", "plugin.o", CORE, "-bundle_loader", EXECUTABLE)
        (self.directory / FRAMEWORKS / "Kit.framework/Kit").symlink_to("Versions/A/Kit")

    def list_findings(self, path="Demo.app"):
        return check_paths(self.directory / path).findings


@pytest.fixture(scope="module")
def built_app(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("app"))
    app.build()
    return app


@pytest.fixture
def app(built_app, tmp_path):
    return App(shutil.copytree(built_app.directory, tmp_path / "copy", symlinks=True))


class DirectoryFault(NamedTuple):
    rule: str
    severity: str
    paths: list[str]  # of the images that have a finding
    message_part: str
    inject: Callable


def link_core_for_other_target(app, **target):
    project = App(app.directory, **target)
    project.link_core(project.compile("core.c", SOURCES["core.c"]))


def link_executable_with_local_library(app):
    app.link_image("liblocal.dylib", "-dylib", "-install_name", "/opt/local/lib/liblocal.dylib", "empty.o")
    app.link_executable("-rpath", "@executable_path/../Frameworks", "liblocal.dylib")


def link_executable_without_host_function(app):
    app.link_executable("-rpath", "@executable_path/../Frameworks", "-unexported_symbol", "_host")


def define_library_fault(description, get_contents):
    """Return a fault that replaces the contents of CORE with `get_contents(app)`."""
    return DirectoryFault(
        *("library-incompatible", "error", [KIT, PLUGIN]),
        f"which is {description}, not a dylib",
        lambda app: (app.directory / CORE).write_bytes(get_contents(app)),
    )


def change_core_header(app, **fields):
    image = Editor((app.directory / CORE).read_bytes())
    image.header.set_fields(**fields)
    return image.build_contents()


def link_plugin_for_other_target(app, **target):
    project = App(app.directory, **target)
    project.link_image(PLUGIN, "-bundle", project.compile("empty.c", SOURCES["empty.c"]))


def replace_app_with_empty_executable(app):
    shutil.rmtree(app.directory / "Demo.app/Contents/PlugIns")
    (app.directory / EXECUTABLE).write_bytes(b"")


DIRECTORY_FAULTS = {
    "object-as-library": define_library_fault("an object", lambda app: (app.directory / "core.o").read_bytes()),
    "dsym-as-library": define_library_fault("a dSYM", lambda app: change_core_header(app, filetype=MH_DSYM)),
    "universal-archive-as-library": define_library_fault(
        "a static archive", lambda app: create_universal_file(b"!<arch>\n" + bytes(8))
    ),
    "lfs-pointer-as-library": define_library_fault(
        "a Git LFS pointer", lambda app: b"version https://git-lfs.github.com/spec/v1\n"
    ),
    "empty-executable": DirectoryFault(
        "bundle-executable", "error", [EXECUTABLE], "is an empty file", replace_app_with_empty_executable
    ),
    "executable-without-permission": DirectoryFault(
        *("bundle-executable", "error", [EXECUTABLE]),
        "lacks the execute permission",
        lambda app: (app.directory / EXECUTABLE).chmod(0o644),
    ),
    "elf-plugin": DirectoryFault(
        *("plugin-incompatible", "warning", [PLUGIN]),
        "is an ELF file",
        lambda app: (app.directory / PLUGIN).write_bytes(b"\x7fELF" + bytes(60)),
    ),
    "plugin-for-other-platform": DirectoryFault(
        *("plugin-incompatible", "warning", [PLUGIN]),
        "is a bundle for arm64 ios, but",
        lambda app: link_plugin_for_other_target(app, platform="ios"),
    ),
    "plugin-for-other-architecture": DirectoryFault(
        *("plugin-incompatible", "warning", [PLUGIN]),
        "runs as arm64 macos",
        lambda app: link_plugin_for_other_target(app, arch="x86_64"),
    ),
    "deleted-library": DirectoryFault(
        *("library-missing", "error", [KIT, PLUGIN]),
        "@rpath/libcore.dylib is not found: tried Contents/Frameworks/libcore.dylib",
        lambda app: (app.directory / CORE).unlink(),
    ),
    "no-rpath": DirectoryFault(
        *("library-missing", "error", [EXECUTABLE, PLUGIN]),
        "@rpath/Kit.framework/Kit is not found: no LC_RPATH applies",
        lambda app: app.link_executable(),
    ),
    "rpath-of-build-machine": DirectoryFault(
        *("library-missing", "error", [EXECUTABLE, PLUGIN]),
        "tried /build/products/Kit.framework/Kit",
        lambda app: app.link_executable("-rpath", "/usr/lib/swift", "-rpath", "/build/products"),
    ),
    "other-architecture": DirectoryFault(
        *("library-incompatible", "error", [KIT, PLUGIN]),
        "which is a dylib for x86_64 macos, not a dylib for arm64 macos",
        lambda app: link_core_for_other_target(app, arch="x86_64"),
    ),
    "other-platform": DirectoryFault(
        *("library-incompatible", "error", [KIT, PLUGIN]),
        "which is a dylib for arm64 ios, not a dylib for arm64 macos",
        lambda app: link_core_for_other_target(app, platform="ios"),
    ),
    "absolute-path": DirectoryFault(
        "library-external", "warning", [EXECUTABLE], "/opt/local/lib/liblocal.dylib", link_executable_with_local_library
    ),
    "removed-export": DirectoryFault(
        "symbol-missing", "error", [EXECUTABLE, PLUGIN], "_core is not exported", lambda app: app.link_core("empty.o")
    ),
    "removed-export-of-executable": DirectoryFault(
        "symbol-missing", "error", [PLUGIN], "_host is not exported", link_executable_without_host_function
    ),
    "class-in-two-libraries": DirectoryFault(
        "duplicate-class",
        "warning",
        [CORE],
        "class Private is also in",
        lambda app: app.link_core("core.o", "private.o"),
    ),
    "class-in-plugin": DirectoryFault(
        *("duplicate-class", "warning", [PLUGIN]),
        "class Shared is also in",
        lambda app: app.link_image(PLUGIN, "-bundle", "shared.o", "-no_fixup_chains"),
    ),
    "newer-library": DirectoryFault(
        *("minimum-version", "warning", [CORE]),
        "its minimum version is 14.2, but",
        lambda app: link_core_for_other_target(app, version="14.2"),
    ),
}


def test_valid_app_has_no_finding(built_app):
    report = check_paths(built_app.directory / "Demo.app")
    assert sorted(image.file_type for image in report.images) == ["bundle", "dylib", "dylib", "executable"]
    assert report.findings == []


@pytest.mark.parametrize("fault_name", DIRECTORY_FAULTS)
def test_fault_violates_only_its_rule(app, fault_name):
    fault = DIRECTORY_FAULTS[fault_name]
    fault.inject(app)
    findings = app.list_findings()
    assert [(finding.rule, finding.severity, finding.path) for finding in findings] == [
        (fault.rule, fault.severity, str(app.directory / path)) for path in fault.paths
    ]
    assert fault.message_part in findings[0].message


def test_library_inherits_the_rpaths_of_its_loaders(app):
    app.link_image(KIT, "-dylib", "-install_name", "@rpath/Kit.framework/Kit", "kit.o", "-reexport_library", CORE)
    assert app.list_findings() == []


def test_macos_paths_ignore_case(app):
    (app.directory / CORE).rename(app.directory / FRAMEWORKS / "libCore.dylib")
    assert app.list_findings() == []


def test_separate_apps_may_define_the_same_class(app):
    shutil.copytree(app.directory / "Demo.app", app.directory / "Other.app", symlinks=True)
    assert app.list_findings(".") == []


def test_malformed_library_has_only_its_own_finding(app):
    (app.directory / CORE).write_bytes((app.directory / CORE).read_bytes()[:100])
    assert [(finding.rule, finding.path) for finding in app.list_findings()] == [
        ("command-format", str(app.directory / CORE))
    ]


def test_process_loads_one_slice_of_a_file(app):
    arm64e_slice = change_core_header(app, cpusubtype=CPU_SUBTYPE_ARM64E)
    (app.directory / CORE).write_bytes(create_universal_file((app.directory / CORE).read_bytes(), arm64e_slice))
    for path in ("Demo.app", FRAMEWORKS):
        report = check_paths(app.directory / path)
        assert "arm64e" in {image.architecture for image in report.images}
        assert report.findings == []


def test_duplicate_classes_have_one_finding_for_each_pair_of_images(app):
    source = "".join(CLASS_SOURCE.replace("NAME", f"Class{index}") for index in range(5))
    app.compile("classes.m", source, "-fvisibility=hidden")
    app.link_core("core.o", "classes.o")
    app.link_image(PLUGIN, "-bundle", "classes.o")
    assert [finding.message for finding in app.list_findings()] == [
        f"5 classes are also in {app.directory / CORE}: Class0, Class1, Class2 and 2 more"
    ]


def test_app_may_have_a_script_as_executable_and_resources_for_other_systems(app):
    (app.directory / EXECUTABLE).rename(app.directory / f"{EXECUTABLE}-binary")
    app.write_file(EXECUTABLE, "#!/bin/sh\n")
    link_plugin_for_other_target(app, arch="x86_64")
    (app.directory / "Demo.app/Contents/PlugIns").rename(app.directory / "Demo.app/Contents/Resources")
    (app.directory / "Demo.app/Contents/Resources/linux.node").write_bytes(b"\x7fELF" + bytes(60))
    assert app.list_findings() == []


def test_permission_is_not_checked_if_unpacking_discarded_all_modes(app):
    for path in (EXECUTABLE, KIT, CORE, PLUGIN):
        (app.directory / path).chmod(0o644)
    assert app.list_findings() == []


@pytest.mark.parametrize(
    ("executable_path", "expected_rule"),
    [
        (None, "library-external"),
        ("packages/other/bin/tool", "library-external"),
        ("packages/first/bin/tool", "library-missing"),
    ],
)
def test_unresolved_rpath_is_an_error_only_with_a_possible_host(app, executable_path, expected_rule):
    app.link_image("packages/first/module.so", "-bundle", "empty.o", CORE)
    if executable_path:
        app.link_image(executable_path, app.compile("tool.c", "int main(void) { return 0; }"))
    assert [(finding.rule, finding.message) for finding in app.list_findings("packages")] == [
        (expected_rule, "@rpath/libcore.dylib is not found: no LC_RPATH applies")
    ]


def test_wheel_resolves_its_libraries_and_leaves_frameworks_to_the_host(app):
    extension_options = ["-bundle", "plugin.o", CORE, "-undefined", "dynamic_lookup", "-rpath", "@loader_path/.dylibs"]
    for python_version in ("314", "315"):  # these are alternatives, so they may define the same class
        app.link_image(f"wheel/module.cpython-{python_version}-darwin.so", *extension_options, "private.o")
    (app.directory / "wheel/Example.class").write_bytes(b"\xca\xfe\xba\xbe\0\0\0\x41")
    assert [finding.rule for finding in app.list_findings("wheel")] == ["library-external"] * 2
    (app.directory / "wheel/.dylibs").mkdir()
    shutil.copy(app.directory / CORE, app.directory / "wheel/.dylibs")
    assert app.list_findings("wheel") == []
    app.link_image("wheel/other.so", "-bundle", "shared.o", KIT)
    assert [finding.rule for finding in app.list_findings("wheel")] == ["library-external", "duplicate-class"]
