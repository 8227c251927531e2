"""Runs programs that the Swift compiler compiled. `pytest -m swift` selects these tests."""

import shutil

import pytest

from testkit.image_checks import check_linked_image
from testkit.swift.toolchain import create_runtime_stubs, get_resource_directory, get_swift_tool
from testkit.tools import get_llvm_tool, run

pytestmark = pytest.mark.swift

WAREHOUSE_OUTPUT = "77\n92\n1\n28\n18\n42\ndone\n"
DRAWING_OUTPUT = """\
conformances: ["square 2", "square 3+square 4", "none"]
witnesses: ["a shape without a name", "a circle of radius 1.0"]
associated types: Double 12.0 36
reflection: joined(Geometry.Path.point(x: 1, y: 2), Geometry.Path.label("end")) Meters(value: 1) Inches(value: 1)
lookup: Geometry.Plugin
identity: 2
key paths: false true 4
imported key paths: false
strings: the first caption of the drawing, second caption of the drawing, caption of the drawing
replacement: 6
async: 2 of Square
actor: 42
error: tooLarge(side: 9)
"""
LINK_OPTIONS = [
    (),
    ("-dead_strip", "-no_fixup_chains"),
    ("-dead_strip", "--icf=all", "--tail-merge-strings"),
    ("--icf=safe",),
    ("--icf=safe_thunks", "--bp-compression-sort=both"),
]
LIBRARY_OPTIONS = "-dylib", "-install_name", "@executable_path/libGeometry.dylib"


@pytest.mark.parametrize("optimization", ["-O", "-Onone"])
@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_embedded_program_runs(compile_program, arch, optimization):
    project, objects = compile_program("Warehouse", arch, optimization)
    for options in LINK_OPTIONS:
        assert project.run(project.link(*objects, *options)).stdout == WAREHOUSE_OUTPUT, options
    merged_object = project.link("-r", *objects, output_path="merged.o")
    for linker in ("probelink", "ld64"):
        assert project.run(project.link(merged_object, "-dead_strip", linker=linker)).stdout == WAREHOUSE_OUTPUT


def test_runtime_runs_the_output_of_ld64(compile_program):
    project, objects = compile_program("Drawing", "x86_64", "-O")
    assert project.run_with_runtime(project.link(*objects, linker="ld64")) == DRAWING_OUTPUT


@pytest.mark.parametrize("options", LINK_OPTIONS, ids=" ".join)
@pytest.mark.parametrize("flags", [("-O",), ("-Onone",), ("-Osize", "-enable-library-evolution")], ids=" ".join)
def test_runtime_reads_the_metadata_of_an_executable_and_a_dylib(compile_program, flags, options):
    project, (library_object, *objects) = compile_program("Drawing", "x86_64", *flags)
    assert project.run_with_runtime(project.link(library_object, *objects, *options)) == DRAWING_OUTPUT
    library = project.link(*LIBRARY_OPTIONS, library_object, *options, output_path="libGeometry.dylib")
    assert project.run_with_runtime(project.link(*objects, library, *options)) == DRAWING_OUTPUT


@pytest.mark.parametrize("merge_options", [(), ("-x",), ("-keep_private_externs",)], ids=" ".join)
@pytest.mark.parametrize("linkers", [("probelink",) * 2, ("probelink", "ld64"), ("ld64", "probelink")], ids=" ".join)
def test_runtime_reads_the_metadata_of_a_merged_object(compile_program, linkers, merge_options):
    project, objects = compile_program("Drawing", "x86_64", "-O")
    merged_object = project.link("-r", *objects, *merge_options, linker=linkers[0], output_path="merged.o")
    folding_options = ["--icf=all"] if linkers[1] == "probelink" else []
    image = project.link(merged_object, "-dead_strip", *folding_options, linker=linkers[1])
    assert project.run_with_runtime(image) == DRAWING_OUTPUT


@pytest.mark.parametrize("mode", ["llvm-thin", "llvm-full"])
def test_bitcode_runs(compile_program, mode):
    project, objects = compile_program("Warehouse", "arm64", "-O", f"-lto={mode}")
    assert project.run(project.link(*objects, "-dead_strip")).stdout == WAREHOUSE_OUTPUT
    project, (library_object, program_object) = compile_program("Drawing", "x86_64", "-O", f"-lto={mode}")
    options = "-dead_strip", "--icf=all"
    library = project.link(*LIBRARY_OPTIONS, library_object, *options, output_path="libGeometry.dylib")
    assert project.run_with_runtime(project.link(program_object, library, *options)) == DRAWING_OUTPUT


def test_two_bitcode_modules_run_after_full_lto(compile_program):
    project, objects = compile_program("Drawing", "x86_64", "-O", "-lto=llvm-full")
    assert project.run_with_runtime(project.link(*objects, "-dead_strip")) == DRAWING_OUTPUT


def test_driver_links_with_probelink(compile_program, toolchain_env):
    project, objects = compile_program("Drawing", "x86_64", "-O")
    tool_paths = {
        "SWIFT_DRIVER_SWIFT_FRONTEND_EXEC": get_swift_tool("swift-frontend"),
        "SWIFT_DRIVER_CLANG_EXEC": get_llvm_tool("clang"),
    }
    linker_path = shutil.which("ld64.probelink", path=toolchain_env["PATH"])
    arguments = [
        *("--driver-mode=swiftc", "-target", "x86_64-apple-macos13", "-sdk", toolchain_env["SDKROOT"]),
        *("-resource-dir", get_resource_directory(), "-L", create_runtime_stubs(), "-g"),
        *("-use-ld=lld", f"-ld-path={linker_path}", "-Xlinker", "-dead_strip"),
        *(*objects, "Geometry.swiftmodule", "-o", "program"),
    ]
    run(get_swift_tool("swift-driver"), *arguments, cwd=project.directory, env=toolchain_env | tool_paths)
    check_linked_image(project.directory / "program")
    assert b"Geometry.swiftmodule" in (project.directory / "program").read_bytes()
    assert project.run_with_runtime("program") == DRAWING_OUTPUT


def test_undefined_symbol_is_demangled(compile_program):
    project, (_, *objects) = compile_program("Drawing", "x86_64", "-O")
    tool_directory = get_swift_tool("swift-demangle").parent
    result = project.link(*objects, "--error-limit=0", check=False, env={"PATH": str(tool_directory)})
    assert "error: undefined symbol: protocol descriptor for Geometry.Shape\n" in result.stderr
