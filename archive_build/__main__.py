"""Builds a relocatable archive that holds probelink and its own Python."""

import argparse
import platform
import sys
import tempfile
from pathlib import Path

from archive_build import BuildError
from archive_build.application import SITE_DIRECTORY, build_wheel, compile_bytecode, install_packages
from archive_build.binaries import find_binaries, read_dependencies
from archive_build.runtime import RuntimeCopier, create_conda_python
from archive_build.tar import COMPRESSORS_BY_SUFFIX, find_suffix, write_tar


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m archive_build", description=__doc__)
    default_output = Path(f"dist/probelink-{sys.platform}-{platform.machine()}.tar.gz")
    output_help = f"the output, with one of the suffixes {', '.join(COMPRESSORS_BY_SUFFIX)} (default: %(default)s)"
    parser.add_argument("-o", "--output", type=Path, default=default_output, help=output_help)
    parser.add_argument("--python", type=Path, help="a relocatable interpreter to include (default: conda-forge's)")
    parser.add_argument("--wheel", type=Path, help="a wheel of probelink to include (default: build this checkout)")
    parser.add_argument("--with-numpy", action="store_true", help="include NumPy, which no link needs")
    options = parser.parse_args()
    if not (suffix := find_suffix(options.output)):
        parser.error(f"{options.output}: the suffix is not one of {', '.join(COMPRESSORS_BY_SUFFIX)}")
    options.suffix = suffix
    return options


def format_manifest(root: Path, runtime: RuntimeCopier, host_libraries: list[str]) -> str:
    """Return the list of the packages in the archive, and of the files that the host must provide."""
    packages = [f"{package.name} {package.version}" for package in runtime.used_packages] or ["python"]
    packages += [path.stem.replace("-", " ") for path in (root / SITE_DIRECTORY).glob("*.dist-info")]
    requirements = ["/bin/sh", *host_libraries]
    if glibc_version := max(read_dependencies(path).glibc_version for path in find_binaries(root)):
        requirements.append(f"glibc {'.'.join(map(str, glibc_version))} or later")
    sections = [["Contents:", *sorted(packages)], ["Required from the host:", *requirements]]
    return "".join("\n  ".join(lines) + "\n" for lines in sections)


def build_archive(options: argparse.Namespace, work_directory: Path) -> str:
    """Write the archive to `options.output`, and return its manifest."""
    root = work_directory / "root"
    runtime = RuntimeCopier(options.python or create_conda_python(work_directory / "python"), root)
    runtime.copy_interpreter()
    runtime.copy_standard_library()
    install_packages(options.wheel or build_wheel(work_directory), root, options.with_numpy)
    host_libraries = runtime.copy_shared_libraries()
    runtime.copy_licenses()
    compile_bytecode(root)
    (root / "MANIFEST.txt").write_text(manifest := format_manifest(root, runtime, host_libraries))
    write_tar(root, options.output, options.suffix)
    return manifest


def main() -> int:
    options = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(prefix="probelink-archive-") as work_directory:
            manifest = build_archive(options, Path(work_directory))
    except (BuildError, OSError) as error:
        print(f"archive_build: error: {error}", file=sys.stderr)
        return 1
    print(f"{manifest}Wrote {options.output} ({options.output.stat().st_size / 1e6:.1f} MB)")
    return 0


if __name__ == "__main__":
    sys.exit(main())
