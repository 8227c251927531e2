"""Third-party projects pass their test suites when they are built for macOS as docs/build-systems.md describes."""

import os
import re
import shutil
import sys
import sysconfig
from functools import partial

import pytest

from testkit import loader, packages, tools, workloads
from testkit.debian import download_debian_source
from tests.linker.load_commands import read_dylib_commands, read_header

pytestmark = pytest.mark.usefixtures("checked_outputs")

EXAMPLES_DIRECTORY = tools.REPOSITORY_ROOT / "examples"
# PROBELINK_FULL_SUITES=1 runs every Mbed TLS test suite except EXCLUDED_SUITES, instead of only DEFAULT_SUITES.
RUN_ALL_SUITES = bool(os.environ.get("PROBELINK_FULL_SUITES"))
DEFAULT_SUITES = ["test_suite_aes.cbc", "test_suite_x509write", "test_suite_debug"]  # Each suite tests one dylib.
# docs/build-systems.md gives the reason for each exclusion.
EXCLUDED_SUITES = [f"test_suite_{name}" for name in ("timing", "net", "x509parse", "ssl")]


def fetch_debian_source_tree(package):
    """Return the cached upstream source directory of the Debian source package `package`."""

    def extract_tarball(directory):
        tarball_path = download_debian_source(package, directory)
        (directory / "upstream").mkdir()
        tools.run("tar", "--no-same-owner", "-xf", tarball_path, cwd=directory / "upstream")

    return next((packages.get_cached_directory(f"debian-source-{package}", extract_tarball) / "upstream").iterdir())


def test_cmake_builds_mbed_tls_with_three_dylibs(tmp_path, toolchain_env):
    source_directory = shutil.copytree(fetch_debian_source_tree("mbedtls"), tmp_path / "source")
    options = ["-DUSE_SHARED_MBEDTLS_LIBRARY=ON", "-DUSE_STATIC_MBEDTLS_LIBRARY=OFF", "-DMBEDTLS_FATAL_WARNINGS=OFF"]
    suites = DEFAULT_SUITES
    if RUN_ALL_SUITES:
        options.append("-DCMAKE_BUILD_TYPE=Release")
        data_files = (source_directory / "tests/suites").glob("*.data")
        suites = [path.stem for path in data_files if path.stem not in EXCLUDED_SUITES]
    toolchain_option = f"--toolchain={EXAMPLES_DIRECTORY / 'macos.cmake'}"
    tools.run("cmake", "-GNinja", toolchain_option, *options, source_directory, cwd=tmp_path, env=toolchain_env)
    tools.run("ninja", *suites, cwd=tmp_path, env=toolchain_env)
    failures = {}
    for suite in suites:
        executable = tmp_path / "tests" / suite
        mbed_dylibs = [install_name for _, install_name in read_dylib_commands(executable) if "libmbed" in install_name]
        result = loader.run(executable, cwd=tmp_path / "tests", timeout=600, check=False)
        if len(mbed_dylibs) != 3 or not re.search(r"^PASSED \(", result.stdout, re.MULTILINE):
            failures[suite] = mbed_dylibs, result.stdout[-200:], result.stderr[-300:]
    assert not failures


def test_cargo_builds_a_crate_that_passes_its_tests(tmp_path, toolchain_env):
    crate_directory = shutil.copytree(workloads.fetch_debian_crates() / "strsim-0.10.0", tmp_path / "strsim")
    rust_directory = workloads.fetch_rust_toolchain()
    env = {**toolchain_env, "RUSTC": str(rust_directory / "rustc"), "CARGO_HOME": str(tmp_path / "home")}
    arguments = [
        *("test", "--offline", "--target=aarch64-apple-darwin", "--lib", "--tests"),
        *("--config", EXAMPLES_DIRECTORY / "cargo-config.toml"),
        '--config=target.aarch64-apple-darwin.runner="run-macho"',
    ]
    test_output = tools.run(rust_directory / "cargo", *arguments, cwd=crate_directory, env=env).stdout
    assert sum(map(int, re.findall(r"test result: ok. (\d+) passed", test_output))) > 80


def copy_python_headers(include_directory):
    """Copy the headers of this interpreter, which will load the extension module, to `include_directory`."""
    shutil.copytree(sysconfig.get_path("include"), include_directory)
    # Debian's pyconfig.h includes a target-specific header, so it is replaced by its expansion for the host.
    config_path = include_directory / "pyconfig.h"
    host_config = tools.run("gcc", "-E", "-dD", "-P", config_path).stdout
    config_path.write_text(host_config[host_config.index("#define Py_PYCONFIG_H") :])


def test_setuptools_builds_an_extension_that_passes_its_tests(tmp_path, toolchain_env):
    download_source = partial(packages.download_pypi_package, "markupsafe", "3.0.4", "--no-binary", "markupsafe")
    cache_directory = packages.unpack_archive("markupsafe-source", download_source, "markupsafe-3.0.4/")
    source_directory = shutil.copytree(cache_directory / "markupsafe-3.0.4", tmp_path / "markupsafe")
    copy_python_headers(tmp_path / "include")
    compiler = f"clang --target=x86_64-apple-macos13 -I{tmp_path / 'include'}"
    # LDSHARED replaces the Linux linker options that this interpreter was configured with.
    linker = f"{compiler} -bundle -undefined dynamic_lookup -fuse-ld=lld --ld-path=ld64.probelink"
    build_env = {**toolchain_env, "CC": compiler, "LDSHARED": linker}
    tools.run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source_directory, env=build_env)
    (bundle_path,) = source_directory.glob("src/markupsafe/_speedups*.so")
    assert read_header(bundle_path)[0] == "BUNDLE"
    (source_directory / "tests").rename(source_directory / "checks")  # This avoids shadowing the package tests.
    test_env = {**toolchain_env, "PYTHONPATH": f"{source_directory / 'src'}:{tools.REPOSITORY_ROOT}"}
    arguments = ["-m", "tests.build_systems.import_bundle", "markupsafe._speedups", bundle_path, "-v", "checks"]
    test_output = tools.run(sys.executable, *arguments, env=test_env, cwd=source_directory).stdout
    assert len(re.findall(r"markupsafe._speedups.* PASSED", test_output)) > 30


def test_meson_detects_the_linker_and_builds_a_project(tmp_path, toolchain_env):
    wheel_path = packages.download_pypi_package("meson", "1.12.1", "--only-binary=:all:")
    env = {**toolchain_env, "PYTHONPATH": str(packages.unpack_archive("meson", lambda: wheel_path, "mesonbuild/"))}
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    (tmp_path / "main.c").write_text("int answer(void); int main(void) { return answer(); }")
    (tmp_path / "meson.build").write_text("""project('p', 'c')
        answer = shared_library('answer', 'answer.c', version: '1.2.3')
        shared_module('plugin', 'main.c')
        executable('main', 'main.c', link_with: answer, export_dynamic: true)\n""")
    arguments = ["-m", "mesonbuild.mesonmain", "setup", "out", f"--cross-file={EXAMPLES_DIRECTORY / 'macos-meson.ini'}"]
    setup_output = tools.run(sys.executable, *arguments, cwd=tmp_path, env=env).stdout
    assert re.search(r"linker for the host machine: .* ld64.lld 22", setup_output)
    tools.run("ninja", cwd=tmp_path / "out", env=env)
    assert loader.run(tmp_path / "out/main", check=False).returncode == 42
