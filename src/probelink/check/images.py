"""Applies the families of rules to the images in one file. A family runs only if what it reads is well formed."""

import os
from collections.abc import Iterable

from probelink.check import universal
from probelink.check.arm64e import check_abi, check_arm64e_contents
from probelink.check.command_format import COMMAND_FORMAT, check_command_format
from probelink.check.commands import check_commands
from probelink.check.executable import check_executable, check_static_executable, is_static_executable
from probelink.check.exports import EXPORT_FORMAT, Exports, check_exports
from probelink.check.findings import CheckedImage, Finding, Report, Violation
from probelink.check.fixups import FIXUP_FORMAT, Pointers, check_fixups
from probelink.check.initializers import check_initializers, check_thread_locals
from probelink.check.lazy_dylibs import check_lazy_dylibs
from probelink.check.linkedit import check_linkedit, check_table_ranges
from probelink.check.modules import Module, create_module
from probelink.check.segments import check_segment_ranges, check_segments
from probelink.check.signature import check_signature
from probelink.check.subject import Subject
from probelink.check.unwind import check_unwind_info
from probelink.columns.arrays import allocate_u8s
from probelink.errors import ErrorContext, FormatError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.fixups import read_fixups
from probelink.formats.macho.image import Image, is_macho
from probelink.formats.macho.universal import is_universal

LOADED_FILE_TYPES = {macho.MH_EXECUTE: "executable", macho.MH_DYLIB: "dylib", macho.MH_BUNDLE: "bundle"}
MIN_JAVA_VERSION = 45  # a Java class file has the universal magic, and its version where nfat_arch would be


def has_macho_magic(header: memoryview) -> bool:
    """Return whether `header`, at least the first eight bytes of a file, is that of a thin or universal Mach-O file."""
    return is_macho(header) or (is_universal(header) and int.from_bytes(header[4:8]) < MIN_JAVA_VERSION)


def read_file(path: str) -> memoryview:
    """Return a copy of a file, since a mapping would raise SIGBUS if a build truncated it. A column has huge pages."""
    with ErrorContext(path), open(path, "rb") as file:
        contents = allocate_u8s(os.fstat(file.fileno()).st_size)
        return contents[: file.readinto(contents)].toreadonly()


class FileChecker:
    """Adds the images and the findings of the file at `path` to `report`."""

    def __init__(self, path: str, report: Report, *, creates_modules: bool) -> None:
        self.path, self.report, self.creates_modules = path, report, creates_modules
        self.architecture = ""
        self.modules: list[Module] = []  # for the rules of a directory
        self.is_malformed = False  # whether a finding says that a header or a load command is unreadable

    def add_violations(self, violations: Iterable[Violation]) -> bool:
        """Add `violations` to the report, and return whether there are any."""
        findings = [Finding(self.path, self.architecture, *violation) for violation in violations]
        self.report.findings.extend(findings)
        return bool(findings)

    def add_format_violations(self, violations: Iterable[Violation]) -> bool:
        """Like `add_violations`, for those that leave the type of an image or its platform unknown."""
        has_violations = self.add_violations(violations)
        self.is_malformed |= has_violations
        return has_violations

    def check_file(self) -> None:
        data = read_file(self.path)
        if not is_universal(data):
            self.check_image(data, None)
            return
        try:
            slices = universal.read_slices(data)
        except FormatError as error:
            self.add_format_violations([universal.UNIVERSAL_HEADER.report(str(error))])
            return
        self.add_violations(universal.check_slice_table(slices))
        for entry in slices:
            # The other slices are static archives, or PowerPC images, which no current system loads.
            if is_macho(contents := data[entry.offset : entry.offset + entry.size]):
                self.architecture = entry.architecture
                self.check_image(contents, entry)

    def check_image(self, data: memoryview, entry: universal.Slice | None) -> None:
        try:
            image = Image(data)
        except FormatError as error:
            self.add_format_violations([COMMAND_FORMAT.report(str(error))])
            return
        self.architecture, is_loaded = image.architecture, image.filetype in LOADED_FILE_TYPES
        self.report.images.append(
            CheckedImage(self.path, image.architecture, LOADED_FILE_TYPES.get(image.filetype, "other"))
        )
        if entry:
            self.add_violations(universal.check_slice(entry, image, is_mapped=is_loaded))
        if self.add_format_violations(check_command_format(image)) or not is_loaded:
            return
        subject = Subject(image)
        if subject.platform == macho.PLATFORM_FIRMWARE:
            return
        if is_static_executable(image):
            if not self.add_violations(check_static_executable(image)) and self.check_segments(subject):
                self.add_violations(check_executable(subject))
            return
        if image.architecture == "arm64e":
            self.add_violations(check_abi(subject, entry.cpusubtype if entry else None))
        pointers, exports = self.check_contents(subject) if self.check_structure(subject) else (None, None)
        if self.creates_modules:
            self.modules.append(create_module(self.path, subject, pointers, exports))

    def check_segments(self, subject: Subject) -> bool:
        """Return whether the contents of the segments can be located."""
        return not self.add_violations(check_segment_ranges(subject))

    def check_structure(self, subject: Subject) -> bool:
        """Check what the load commands describe, and return whether the tables in __LINKEDIT can be located."""
        self.add_violations(check_commands(subject))
        if not self.check_segments(subject):
            return False
        self.add_violations(check_segments(subject))
        if subject.is_executable:
            self.add_violations(check_executable(subject))
        return not self.add_violations(check_table_ranges(subject))

    def check_contents(self, subject: Subject) -> tuple[Pointers | None, Exports | None]:
        """Check the tables and the sections, and return the fixups and the exports if they are well formed."""
        pointers, exports = None, None
        self.add_violations(check_linkedit(subject))
        self.add_violations(check_lazy_dylibs(subject))
        try:
            pointers = Pointers(subject, read_fixups(subject.image, subject.base_address))
        except FormatError as error:
            self.add_violations([FIXUP_FORMAT.report(str(error))])
        else:
            for check_family in (check_fixups, check_initializers, check_thread_locals, check_unwind_info):
                self.add_violations(check_family(subject, pointers))
            if subject.image.architecture == "arm64e":
                self.add_violations(check_arm64e_contents(subject, pointers))
        try:
            exports = Exports(subject)
        except FormatError as error:
            self.add_violations([EXPORT_FORMAT.report(str(error))])
        else:
            self.add_violations(check_exports(subject, exports))
        self.add_violations(check_signature(subject))
        return pointers, exports
