"""Each way to install probelink gives commands that find their interpreter and their package."""

import shutil
import struct
import sys
import zipfile
from pathlib import Path

import pytest

from testkit.packages import create_conda_environment
from testkit.tools import SOURCE_DIRECTORY, run
from tests.install.support import assert_links_lua, create_build_environment, create_virtual_environment, run_pip

pytestmark = pytest.mark.usefixtures("checked_outputs")

SITE_DIRECTORY = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
ET_EXEC, EM_RISCV = 2, 243


@pytest.fixture
def prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("it's a $prefix", numbered=True)


def write_riscv_program(directory):
    """Return the path of an ELF header. Opening it imports the dependency pyelftools, for the name of its machine."""
    path = directory / "riscv"
    path.write_bytes(struct.pack("<16sHH44x", b"\x7fELF\2\1\1", ET_EXEC, EM_RISCV))
    return path


def assert_prints_version(command):
    assert run(command, "--version", env={"PYTHONHOME": "/absent"}).stdout.startswith("probelink ")


def test_the_wheel_from_the_sdist_links_lua_in_a_virtual_environment(wheel, prefix, tmp_path):
    run_pip("install", "--no-compile", wheel, python=create_virtual_environment(prefix))
    assert list(prefix.glob(f"{SITE_DIRECTORY}/probelink/linker/model/tables.*.so"))
    assert_links_lua(prefix / "bin/ld64.probelink", tmp_path)
    result = run(prefix / "bin/probelink", "xray", "extract", write_riscv_program(tmp_path), env={}, check=False)
    assert result.stderr == "probelink: error: this command needs the Python package elftools, which is not installed\n"


def test_an_installation_from_a_git_url_links_lua(distribution_directory, prefix, tmp_path):
    url = f"git+{(distribution_directory / 'repository').as_uri()}"
    run_pip("install", "--no-build-isolation", "--no-compile", "--target", prefix, url)
    assert list(prefix.glob("probelink/linker/model/tables.*.so"))
    assert_links_lua(prefix / "bin/ld64.probelink", tmp_path)


def test_a_user_installation_finds_dependencies_in_the_system_site_directory(wheel, prefix, tmp_path_factory):
    """The interpreter's path has a space. A .pth file supplies the dependencies, which a link does not import."""
    python = create_virtual_environment(tmp_path_factory.mktemp("system python"), "--system-site-packages")
    (python.parents[1] / SITE_DIRECTORY / "dependencies.pth").write_text(f"{sys.prefix}/{SITE_DIRECTORY}\n")
    run_pip("install", "--no-compile", "--user", "--ignore-installed", wheel, python=python, PYTHONUSERBASE=str(prefix))
    assert (prefix / SITE_DIRECTORY / "probelink").is_dir()
    program = write_riscv_program(prefix)
    result = run(prefix / "bin/probelink", "xray", "extract", program, env={}, check=False)
    assert result.stderr.startswith(f"probelink: error: {program}: the file has no XRay sleds")


def test_uv_installs_commands_for_an_interpreter_whose_path_has_a_space(wheel, prefix, tmp_path):
    python = create_virtual_environment(tmp_path / "other python")
    options = ["--no-cache", "--offline", "--no-deps", "--python", python, "--prefix", prefix]
    run(create_conda_environment("uv") / "bin/uv", "pip", "install", *options, wheel, env=create_build_environment())
    assert (prefix / "bin/_probelink_main.py").read_text().startswith("#!/bin/sh\n")
    assert_prints_version(prefix / "bin/probelink")


def test_an_editable_installation_imports_the_checkout(wheel, prefix):
    """This writes what setuptools installs for an editable project, which is faster than a third build."""
    create_virtual_environment(prefix)
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if ".data/scripts/" in name):
            Path(shutil.move(archive.extract(name, prefix), prefix / "bin")).chmod(0o755)
    (prefix / SITE_DIRECTORY / "__editable__.probelink-1.0.pth").write_text(f"{SOURCE_DIRECTORY}\n")
    (prefix / SITE_DIRECTORY / "other.pth").write_text("import os; os._exit(3)\n")  # `site` would run this
    assert_prints_version(prefix / "bin/probelink")
