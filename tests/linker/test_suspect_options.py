"""Tests the diagnostics for command lines that Apple's ld64 and ld64.lld refuse or warn about."""

import os

from testkit.project import Project
from tests.linker.dylib_inputs import compile_client, write_stub
from tests.linker.llvm_tools import run_objdump


def test_obsolete_and_meaningless_options_cause_warnings(project):
    library = project.compile("library.c", "int value;")
    for arguments, warning in [
        (["-single_module"], "-single_module is obsolete"),
        (["--threads=0"], "--threads=0 has no effect"),
        (["-undefined", "suppress"], "-undefined suppress has no effect without -flat_namespace"),
    ]:
        assert warning in project.link("-dylib", library, *arguments).stderr
    assert project.link("-dylib", library, "-undefined", "suppress", "-flat_namespace", "--threads=1").stderr == ""


def test_sub_umbrella_matches_a_whole_file_name_as_in_ld64(project):
    library = project.link("-dylib", project.compile("sub.c", "int sub;"), output_path="libsub.dylib")
    for linker in ("ld64", "probelink"):
        image = project.link("-dylib", compile_client(project), library, "-sub_umbrella", "libsub", linker=linker)
        assert "-sub_umbrella libsub" in image.stderr
        assert "LC_REEXPORT_DYLIB" not in run_objdump(image, "--private-headers")


def test_archive_that_is_force_loaded_under_two_paths_is_loaded_once_with_a_warning(project):
    project.create_archive("libvalue.a", project.compile("value.c", "int value = 1;"))
    image = project.link("-dylib", "-force_load", "libvalue.a", "-force_load", "./libvalue.a")
    assert "-force_load ./libvalue.a has no effect: the file is already loaded as libvalue.a" in image.stderr


def test_executable_path_of_a_dylib_link_is_guessed_with_a_warning(project):
    write_stub(project, "sub", ["_sub"], "@executable_path/libsub.tbd")
    (project.directory / "app").mkdir()
    (project.directory / "libsub.tbd").rename(project.directory / "app/libsub.tbd")
    arguments = (
        "-dylib",
        compile_client(project, "_sub"),
        write_stub(project, "top", [], reexports=["@executable_path/libsub.tbd"]),
    )
    assert "assuming that @executable_path/libsub.tbd is" in project.link(*arguments, output_path="app/out").stderr
    assert project.link(*arguments, "-executable_path", "app/main").stderr == ""


def test_environment_can_require_the_exact_subtype_of_dylibs(tmp_path):
    project = Project(tmp_path, "x86_64h")
    arguments = "-dylib", compile_client(project, "_printf")
    options = {"env": os.environ | {"LD_DYLIB_CPU_SUBTYPES_MUST_MATCH": "1"}, "check": False}
    for linker in ("ld64", "probelink"):
        assert project.link(*arguments, linker=linker).returncode == 0
        refused_link = project.link(*arguments, linker=linker, **options)
        assert refused_link.returncode == 1 and "x86_64h" in refused_link.stderr
    assert project.link(*arguments, "-allow_sub_type_mismatches", **options).returncode == 0


def test_zippered_dylib_refuses_an_object_that_is_only_for_catalyst(project):
    catalyst_object = Project(project.directory, "arm64", "maccatalyst").compile("catalyst.c", "int value;")
    for linker in ("ld64", "probelink"):
        arguments = "-dylib", catalyst_object, "-platform_version", "mac-catalyst", "16.0", "16.0"
        refused_link = project.link(*arguments, linker=linker, check=False)
        assert refused_link.returncode == 1 and "catalyst.o" in refused_link.stderr
