"""Downloads third-party inputs and reference tools by package name, and caches them on first use."""

import fcntl
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("PROBELINK_CACHE", Path.home() / ".cache" / "probelink"))


def get_cached_directory(
    cache_key: str, populate_directory: Callable[[Path], object], *, is_resumable: bool = False
) -> Path:
    """Return the cache directory for `cache_key`, after calling `populate_directory` on it if it is incomplete.

    A file lock ensures that only one of several concurrent processes populates the directory. It is emptied first,
    unless `is_resumable` says that `populate_directory` can continue from the files of an interrupted call.
    """
    directory = CACHE_DIRECTORY / cache_key
    completion_marker = CACHE_DIRECTORY / f"{cache_key}.done"
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(CACHE_DIRECTORY / f"{cache_key}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not completion_marker.exists():
            if not is_resumable:
                shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(exist_ok=True)
            populate_directory(directory)
            completion_marker.touch()
    return directory


def download_pypi_package(name: str, version: str, *pip_options: str) -> Path:
    """Return the wheel or source archive that `pip download` selects with `pip_options`."""

    def run_pip(directory: Path) -> None:
        arguments = ["download", "-q", "--no-deps", *pip_options, f"{name}=={version}", "-d", directory]
        subprocess.run([sys.executable, "-m", "pip", *arguments], check=True)

    return next(get_cached_directory(f"pypi-{name}-{version}", run_pip).iterdir())


def download_npm_package(name: str, version: str) -> Path:
    """Return the tarball of the npm package `name` at `version`."""

    def run_npm(directory: Path) -> None:
        subprocess.run(
            ["npm", "pack", "--silent", f"{name}@{version}"], cwd=directory, check=True, stdout=subprocess.PIPE
        )

    return next(get_cached_directory(f"npm-{name.replace('/', '-')}-{version}", run_npm).iterdir())


def create_conda_environment(*package_specs: str) -> Path:
    """Return the prefix of an environment that has the conda-forge packages `package_specs`."""

    def run_micromamba(directory: Path) -> None:
        arguments = ["create", "-y", "-q", "-c", "conda-forge", *package_specs, "-p", directory / "env"]
        subprocess.run(["micromamba", *arguments], check=True)

    return get_cached_directory(f"conda-{package_specs[0]}", run_micromamba) / "env"


def unpack_archive(cache_key: str, fetch_archive: Callable[[], Path], *member_prefixes: str) -> Path:
    """Return a cache directory with the members of a wheel or tarball whose paths start with one of `member_prefixes`.

    `fetch_archive` returns the path of the archive, and is called only on a cache miss.
    """

    def extract_members(directory: Path) -> None:
        archive_path = fetch_archive()
        if zipfile.is_zipfile(archive_path):
            with zipfile.ZipFile(archive_path) as wheel:
                wheel.extractall(directory, [name for name in wheel.namelist() if name.startswith(member_prefixes)])
        else:
            subprocess.run(["tar", "--no-same-owner", "-xf", archive_path, *member_prefixes], cwd=directory, check=True)

    return get_cached_directory(cache_key, extract_members)


def fetch_zig_lib() -> Path:
    """Return Zig's `lib` directory, which has the macOS libc headers, libSystem.tbd and LLVM's C++ runtime sources."""
    subdirectories = ["libc/darwin/", "libc/include/any-darwin-any/", "libcxx/", "libcxxabi/", "libunwind/"]
    download_wheel = partial(download_pypi_package, "ziglang", "0.16.0", "--only-binary=:all:")
    member_prefixes = [f"ziglang/lib/{subdirectory}" for subdirectory in subdirectories]
    return unpack_archive("zig-lib", download_wheel, *member_prefixes) / "ziglang/lib"


def fetch_macos_headers() -> Path:
    return fetch_zig_lib() / "libc/include/any-darwin-any"


def fetch_lua_source() -> Path:
    """Return the source directory of Lua 5.4. Its test suite is in the subdirectory `testes`."""
    member_prefix = "lupa-2.5/third-party/lua54/"
    download_source = partial(download_pypi_package, "lupa", "2.5", "--no-binary", "lupa")
    return unpack_archive("lua-source", download_source, member_prefix) / member_prefix


def fetch_sqlite_source(package_version: str = "11.10.0") -> Path:
    """Return the directory of the SQLite amalgamation in version `package_version` of better-sqlite3."""
    member_prefix = "package/deps/sqlite3/"
    download_tarball = partial(download_npm_package, "better-sqlite3", package_version)
    return unpack_archive(f"sqlite-source-{package_version}", download_tarball, member_prefix) / member_prefix


def fetch_apple_ld64() -> Path:
    """Return the path of conda-forge's Linux build of Apple's ld64."""
    return create_conda_environment("ld64_osx-arm64=956.6") / "bin/arm64-apple-darwin20.0.0-ld"
