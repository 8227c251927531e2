"""The relocatable archive links Lua in a root directory that has only a shell and the C library."""

import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from archive_build.binaries import read_dependencies
from archive_build.runtime import INTERPRETER_PATH, STDLIB_DIRECTORY
from archive_build.tar import write_tar
from testkit.packages import create_conda_environment
from testkit.project import Project
from testkit.tools import REPOSITORY_ROOT, SOURCE_DIRECTORY, get_llvm_directory, run
from testkit.workloads import build_workload
from tests.install.support import assert_lua_runs, create_python_settings
from tests.test_imports import list_imports

INSTALLATION = "opt/build tools/probelink"
# The root has no /proc or /dev, and is read-only except for /output. The mounts disappear with the namespace.
ENTER_ROOT_SCRIPT = """
mount --bind "$0" "$0" && mount --bind "$1" "$0/output" && mount -o remount,bind,ro "$0" && shift &&
exec env -i "$(PATH=$PATH:/usr/sbin command -v chroot)" "$0" "$@"
"""


def run_archive_build(*arguments, **options):
    return run(sys.executable, "-m", "archive_build", *arguments, cwd=REPOSITORY_ROOT, **options)


def run_in_root(root, output_directory, *command, **options):
    unshare = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--mount", "--map-root-user"]
    probe = run(*unshare, "true", check=False)
    assert probe.returncode == 0, f"this test needs root or unprivileged user namespaces: {probe.stderr}"
    return run(*unshare, "sh", "-c", ENTER_ROOT_SCRIPT, root, output_directory, *command, **options)


def copy_host_requirements(root, manifest):
    """Copy the files that `manifest` requires into `root`. They must be /bin/sh and parts of glibc."""
    requirements = manifest.partition("Required from the host:\n")[2].split("\n")
    shell, *libraries, glibc = [line.strip() for line in requirements if line]
    assert re.fullmatch(r"glibc 2\.\d+ or later", glibc)
    assert all(re.match(r"ld-linux|lib(c|m|dl|pthread|rt|util)\.so", name) for name in libraries), libraries
    shell_paths = [Path(path) for path in re.findall(r"/\S+", run("ldd", shell).stdout)]
    library_directory = next(path.parent for path in shell_paths if path.name == "libc.so.6")
    for path in (Path(shell), *shell_paths, *(library_directory / name for name in libraries)):
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))


def list_external_imports():
    """Return the modules outside probelink that its sources import. Only uncompiled kernels import `cython`."""
    modules = {name for path in SOURCE_DIRECTORY.glob("probelink/**/*.py") for name in list_imports(path, ())}
    return sorted(name for name in modules if name.partition(".")[0] not in ("probelink", "cython", "numpy"))


def test_the_archive_works_in_a_read_only_root_without_python(wheel, tmp_path):
    root, output_directory, archive_path = tmp_path / "root", tmp_path / "output", tmp_path / "probelink.tar"
    python = create_conda_environment(f"python={sys.version_info.major}.{sys.version_info.minor}", "libstdcxx")
    run_archive_build("--wheel", wheel, "--python", python / "bin/python3", "-o", archive_path)
    assert os.fsencode(python) not in archive_path.read_bytes()
    with tarfile.open(archive_path) as archive:
        archive.extractall((root / INSTALLATION).parent)
    for path in root.rglob("*.py"):
        os.utime(path)  # newer than the bytecode
    licenses = {path.name for path in (root / INSTALLATION).glob("share/licenses/*") if any(path.iterdir())}
    assert licenses >= {"python", "openssl", "libffi", "libstdcxx"}
    copy_host_requirements(root, (root / INSTALLATION / "MANIFEST.txt").read_text())
    shutil.copytree(build_workload("lua-x86_64"), root / "lua")
    for directory in (root / "output", output_directory):
        directory.mkdir()

    script = 'cd /lua && "$0/ld64.probelink" @link.rsp -o /output/lua && "$0/probelink" check /output/lua'
    run_in_root(root, output_directory, "/bin/sh", "-c", script, f"/{INSTALLATION}/bin")
    assert_lua_runs(output_directory / "lua")

    script = f"import {', '.join(list_external_imports())}, probelink.linker.pipeline, probelink.html"
    command = f'LD_ORIGIN_PATH="$0/libexec" "$0/{INTERPRETER_PATH}" -Iv -c "$1"'
    log = run_in_root(root, output_directory, "/bin/sh", "-c", command, f"/{INSTALLATION}", script).stderr
    code_paths = re.findall(r"(?m)^# code object from '?(.*?)'?$", log)
    assert len(code_paths) > 100
    assert [path for path in code_paths if not path.endswith(".pyc")] == []

    # LTO runs the archive's interpreter again, and loads the host's LLVM.
    project = Project(tmp_path / "lto")
    bitcode = project.compile("main.c", "int main(void) { return 0; }", "-flto")
    target_options = ["-arch", "arm64", "-platform_version", "macos", "13", "13", "-o", project.directory / "main"]
    environment = {**create_python_settings(tmp_path / "modules"), "PATH": f"{get_llvm_directory()}:/usr/bin"}
    run(root / INSTALLATION / "bin/ld64.probelink", *target_options, bitcode, env=environment)


@pytest.mark.quick
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.xz"])
def test_the_tar_file_does_not_depend_on_times_modes_or_creation_order(tmp_path, suffix):
    for index, (names, mode) in enumerate([("ab", 0o644), ("ba", 0o600)]):
        (directory := tmp_path / str(index)).mkdir()
        for name in names:
            (directory / name).write_text(name)
            (directory / name).chmod(mode)
            os.utime(directory / name, (index, index))
        write_tar(directory, tmp_path / f"{index}{suffix}", suffix)
    assert (tmp_path / f"0{suffix}").read_bytes() == (tmp_path / f"1{suffix}").read_bytes()
    assert run("tar", "-tf", tmp_path / f"0{suffix}").stdout.split() == ["probelink/", "probelink/a", "probelink/b"]


@pytest.mark.quick
def test_the_dependencies_of_a_macho_file_are_read(tmp_path, monkeypatch):
    """The `objdump` of a Mac is LLVM's."""
    project = Project(tmp_path)
    library_object = project.compile("library.c", "int value;")
    library = project.link(library_object, "-dylib", "-install_name", "@rpath/lib a.dylib", output_path="a.dylib")
    image = project.link(project.compile("main.c", "int main(void) {}"), library, "-rpath", "@loader_path/../lib")
    (tmp_path / "objdump").symlink_to(get_llvm_directory() / "llvm-objdump")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read_dependencies(image.output_path) == (["@rpath/lib a.dylib", "/usr/lib/libSystem.B.dylib"], True, ())
    assert read_dependencies(library.output_path) == (["/usr/lib/libSystem.B.dylib"], False, ())


@pytest.mark.quick
@pytest.mark.parametrize(("landmark", "cause"), [("other.py", "not a Python 3."), ("os.py", "not relocatable: ")])
def test_an_invalid_interpreter_is_reported_and_the_output_is_kept(tmp_path, landmark, cause):
    for directory in ("bin", STDLIB_DIRECTORY):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / STDLIB_DIRECTORY / landmark).touch()
    interpreter = shutil.copy("/bin/sh", tmp_path / "bin/python3")
    (output_path := tmp_path / "probelink.tar").write_text("previous")
    result = run_archive_build("--python", interpreter, "-o", output_path, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith(f"archive_build: error: {interpreter}: {cause}")
    assert output_path.read_text() == "previous"
