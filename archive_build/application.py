"""Installs probelink and its dependencies into the archive's directory, and compiles all bytecode."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

from archive_build.commands import run_command
from archive_build.runtime import INTERPRETER_PATH, STDLIB_DIRECTORY

PROJECT_ROOT = Path(__file__).resolve().parents[1]
LOCK_FILE = PROJECT_ROOT / "requirements-dev.txt"
SITE_DIRECTORY = STDLIB_DIRECTORY / "site-packages"
PIP = (sys.executable, "-I", "-m", "pip", "--quiet", "--disable-pip-version-check")
# These are not needed at run time. RECORD and direct_url.json also name directories of the build.
OMITTED_FILES = ("*.dist-info/RECORD", "*.dist-info/direct_url.json", "**/*.pyi", "**/tests")


def build_wheel(output_directory: Path) -> Path:
    """Build this checkout's wheel. The modules of an earlier build are deleted, because setuptools would pack them."""
    for directory in PROJECT_ROOT.glob("build/lib.*"):
        shutil.rmtree(directory)
    run_command(*PIP, "wheel", "--no-deps", "--build-constraint", LOCK_FILE, "-w", output_directory, PROJECT_ROOT)
    return next(output_directory.glob("*.whl"))


def list_dependencies(includes_numpy: bool) -> list[str]:
    """Return the direct dependencies. Those of rich serve only features that probelink does not use."""
    requirements = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [item for item in requirements if includes_numpy or not re.match(r"numpy\b", item)]


def install_packages(wheel: Path, root: Path, includes_numpy: bool) -> None:
    site_directory = root / SITE_DIRECTORY
    options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--constraint", str(LOCK_FILE)]
    run_command(*PIP, "install", *options, "--target", site_directory, wheel, *list_dependencies(includes_numpy))
    install_commands(site_directory / "bin", root / "bin")
    for path in [path for pattern in ("bin", *OMITTED_FILES) for path in site_directory.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def install_commands(source_directory: Path, output_directory: Path) -> None:
    """Copy the launchers. The `#!` line that they read becomes the relative path of the archive's interpreter."""
    output_directory.mkdir()
    for name in ("probelink", "ld64.probelink"):
        shutil.copyfile(source_directory / name, output_directory / name).chmod(0o755)
    body = (source_directory / "_probelink_main.py").read_bytes().partition(b"\n")[2]
    (output_directory / "_probelink_main.py").write_bytes(f"#!../{INTERPRETER_PATH}\n".encode() + body)


def compile_bytecode(root: Path) -> None:
    """Write .pyc files that do not depend on file times. Only probelink keeps its sources, some of which it runs."""
    own_directory = root / SITE_DIRECTORY / "probelink"
    other_sources = [path for path in (root / STDLIB_DIRECTORY).rglob("*.py") if own_directory not in path.parents]
    interpreter = [str(root / INTERPRETER_PATH), "-I", "-S", "-B"]
    options = ["-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "-s", str(root)]
    run_command(*interpreter, *options, own_directory)
    run_command(*interpreter, *options, "-b", *other_sources)
    for path in other_sources:
        path.unlink()
