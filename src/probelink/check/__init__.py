"""Checks linked Mach-O images against the rules of dyld and the kernel. docs/check.md lists the rules."""

import os
from collections.abc import Iterator

from probelink.check.bundles import check_non_macho_file
from probelink.check.directory import DirectoryChecker
from probelink.check.file_formats import GZIP_FILE, STATIC_ARCHIVE, ZIP_ARCHIVE, describe_file, read_header
from probelink.check.findings import CheckedImage, Finding, Report
from probelink.check.images import FileChecker, has_macho_magic
from probelink.check.search import DirectoryIndex
from probelink.errors import ErrorContext, ProbelinkError
from probelink.files import StrPath

__all__ = ["CheckedImage", "Finding", "Report", "check_paths"]

UNPACK_ADVICE = "unpack it and check the directory"
ADVICE_BY_FORMAT = {
    ZIP_ARCHIVE: UNPACK_ADVICE,
    GZIP_FILE: UNPACK_ADVICE,
    STATIC_ARCHIVE: "archives are not checked, so check the image that links it",
}


def check_paths(*paths: StrPath) -> Report:
    """Check each Mach-O file in `paths`, and the images of each directory both singly and together.

    A malformed image is a finding. A path that is unreadable, or contains no image, raises ProbelinkError.
    """
    report = Report([], [])
    for path in [os.fspath(path) for path in paths]:
        previous_size = len(report.images) + len(report.findings)
        if os.path.isdir(path):
            check_directory(path, report)
        else:
            check_file(path, report)
        if len(report.images) + len(report.findings) == previous_size:
            raise ProbelinkError(f"{path}: {describe_path_without_image(path)}")
    return report


def describe_path_without_image(path: str) -> str:
    if os.path.isdir(path):
        return "the directory contains no Mach-O image; archives and symbolic links in it are not searched"
    description = describe_file(path)
    advice = ADVICE_BY_FORMAT.get(description)
    return f"the file is {description}" + (f"; {advice}" if advice else ", and contains no little-endian Mach-O image")


def check_file(path: str, report: Report) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ProbelinkError(f"{path}: not a regular file or a directory")
    if has_macho_magic(read_header(path)):
        FileChecker(path, report, creates_modules=False).check_file()


def check_directory(directory: str, report: Report) -> None:
    files, malformed_paths = {}, []
    real_directory = os.path.realpath(directory)
    for path in find_regular_files(directory):
        if not has_macho_magic(read_header(path)):
            real_path = os.path.join(real_directory, path.removeprefix(directory).lstrip("/"))
            report.findings.extend(check_non_macho_file(path, real_path))
            continue
        checker = FileChecker(path, report, creates_modules=True)
        checker.check_file()
        files[path] = checker.modules
        if checker.is_malformed:
            malformed_paths.append(path)
    report.findings.extend(DirectoryChecker(DirectoryIndex(directory, files, malformed_paths)).check_directory())


def find_macho_files(root: str) -> Iterator[str]:
    """Yield the regular files under `root` that start like a Mach-O file."""
    return (path for path in find_regular_files(root) if has_macho_magic(read_header(path)))


def find_regular_files(root: str) -> Iterator[str]:
    """Yield the regular files under `root`. Symbolic links are not followed."""
    directories = [root]
    while directories:
        directory = directories.pop()
        with ErrorContext(directory), os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        directories += [entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False)]
        yield from (entry.path for entry in entries if entry.is_file(follow_symlinks=False))
