"""Copies the parts of a Python installation that probelink uses: the interpreter, modules and shared libraries."""

import json
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from archive_build import BuildError
from archive_build.binaries import find_binaries, read_dependencies, strip_binary
from archive_build.commands import run_command

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
STDLIB_DIRECTORY = Path(f"lib/python{PYTHON_VERSION}")
# The interpreter is outside bin/, so that adding that directory to PATH does not replace the user's Python.
INTERPRETER_PATH = Path(f"libexec/python{PYTHON_VERSION}")
LICENSE_DIRECTORY = Path("share/licenses")
# Patterns for the modules, packages and directories of the standard library that are omitted. A test imports each
# module that probelink names, from the archive.
OMITTED_MODULES = """
    site-packages __pycache__ config-* test *_test _test* xx* _xx* __phello__ ensurepip venv idlelib turtle* *tkinter
    pydoc_data doctest unittest readline *curses* profiling _remote_debugging _lsprof _interp* *sqlite3
    *dbm *multiprocessing _posixshmem *ssl http wsgiref xmlrpc xml pyexpat _elementtree *zoneinfo _uuid _hmac
    _decimal _zstd _codecs_?? _codecs_iso2022 _multibytecodec
""".split()  # noqa: SIM905


class CondaPackage(NamedTuple):
    name: str
    version: str
    directory: Path  # in the package cache


def create_conda_python(prefix: Path) -> Path:
    """Install conda-forge's Python into `prefix`, and return the interpreter's path."""
    if not shutil.which("micromamba"):
        raise BuildError("micromamba is not on PATH: install it, or pass a relocatable interpreter with --python")
    specs = [f"python={PYTHON_VERSION}=*_cp{PYTHON_VERSION.replace('.', '')}"]  # not the free-threaded build
    specs += ["libstdcxx"] if sys.platform == "linux" else []  # pycxxfilt's wheel requires it
    run_command("micromamba", "create", "-y", "-q", "--override-channels", "-c", "conda-forge", "-p", prefix, *specs)
    return prefix / "bin/python3"


def map_files_to_conda_packages(prefix: Path) -> dict[Path, CondaPackage]:
    """Return the package of each file under `prefix`, by relative path. It is empty unless conda created `prefix`."""
    packages: dict[Path, CondaPackage] = {}
    for record_path in prefix.glob("conda-meta/*.json"):
        record = json.loads(record_path.read_bytes())
        package = CondaPackage(record["name"], record["version"], Path(record["extracted_package_dir"]))
        packages |= dict.fromkeys(map(Path, record["files"]), package)
    return packages


class RuntimeCopier:
    """Copies files from the installation of `interpreter` to the archive's directory, `root`."""

    def __init__(self, interpreter: Path, root: Path) -> None:
        self.interpreter, self.root = interpreter.resolve(), root
        self.prefix = self.interpreter.parent.parent
        if not self.interpreter.is_file() or not (self.prefix / STDLIB_DIRECTORY / "os.py").is_file():
            raise BuildError(f"{interpreter}: not a Python {PYTHON_VERSION} interpreter with ../{STDLIB_DIRECTORY}")
        self.packages_by_file = map_files_to_conda_packages(self.prefix)
        self.used_packages: set[CondaPackage] = set()

    def copy_file(self, relative_path: Path, destination: Path) -> Path:
        """Copy a file, preferring conda's cached original, into which no installation prefix has been written."""
        source = self.prefix / relative_path
        if package := self.packages_by_file.get(relative_path):
            if not package.directory.is_dir():
                raise BuildError(f"{package.directory}: the package cache lacks {package.name} and its license")
            self.used_packages.add(package)
            source = next(filter(Path.is_file, [package.directory / relative_path, source]))
        (self.root / destination).parent.mkdir(parents=True, exist_ok=True)
        strip_binary(copy := shutil.copyfile(source, self.root / destination))
        return copy

    def copy_interpreter(self) -> None:
        interpreter = self.copy_file(self.interpreter.relative_to(self.prefix), INTERPRETER_PATH)
        interpreter.chmod(0o755)
        dependencies = read_dependencies(interpreter)
        if not dependencies.has_relative_rpath:
            raise BuildError(f"{self.interpreter}: not relocatable: it has no rpath that is relative to its directory")
        for library in dependencies.libraries:
            if library.startswith("/") and "python" in library.lower():
                raise BuildError(f"{self.interpreter}: not relocatable: it loads {library} by its absolute path")

    def copy_standard_library(self, directory: Path = STDLIB_DIRECTORY) -> None:
        for path in (self.prefix / directory).iterdir():
            if any(fnmatchcase(path.name.partition(".")[0], pattern) for pattern in OMITTED_MODULES):
                continue
            if path.is_dir():
                self.copy_standard_library(directory / path.name)
            elif path.suffix in (".py", ".so"):
                self.copy_file(directory / path.name, directory / path.name)

    def copy_shared_libraries(self) -> list[str]:
        """Copy each library that a binary under `root` needs from the installation. Return those that it lacks."""
        pending, host_libraries = find_binaries(self.root), set()
        bundled_names = {path.name for path in pending}
        while pending:
            for library in read_dependencies(pending.pop()).libraries:
                path = Path("lib", Path(library).name)
                if library.startswith("/") or not (path.name in bundled_names or (self.prefix / path).is_file()):
                    host_libraries.add(library)
                elif path.name not in bundled_names:
                    bundled_names.add(path.name)
                    pending.append(self.copy_file(path, path))
        return sorted(host_libraries)

    def copy_licenses(self) -> None:
        """Copy the licenses of Python and of each conda package from which a file was copied."""
        self.copy_file(STDLIB_DIRECTORY / "LICENSE.txt", LICENSE_DIRECTORY / "python/LICENSE.txt")
        for package in self.used_packages:
            sources = [package.directory / "info/licenses", package.directory / LICENSE_DIRECTORY]
            for source in filter(Path.is_dir, sources):
                shutil.copytree(source, self.root / LICENSE_DIRECTORY / package.name, dirs_exist_ok=True)
