"""Rules for the records of lazily loaded dylibs, which dyld trusts when the image first uses the dylib."""

from collections.abc import Iterator
from contextlib import suppress

from probelink.check.findings import Violations, define_rule
from probelink.check.fixups import PLAIN_POINTER_FORMATS
from probelink.check.subject import RangeSet, Subject
from probelink.errors import FormatError
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.lazy_load import (
    BIND_FORMATS,
    FLAG_SIZE,
    LazyLoadInfo,
    decode_lazy_load_info,
    iterate_bind_chain,
)

LAZY_LOAD = define_rule("lazy-load", "the process crashes when it first uses the dylib")


def list_records(subject: Subject) -> Iterator[memoryview]:
    for body in subject.image.get_command_bodies(macho.LC_LAZY_LOAD_DYLIB_INFO):
        offset, size = records.LINKEDIT_DATA.unpack(body)
        yield subject.image.data[offset : offset + size]


def list_lazy_dylibs(subject: Subject) -> list[LazyLoadInfo]:
    """Return the records of `subject` that can be decoded."""
    lazy_dylibs = []
    for record in list_records(subject):
        with suppress(FormatError):
            lazy_dylibs.append(decode_lazy_load_info(record))
    return lazy_dylibs


def check_lazy_dylibs(subject: Subject) -> Violations:
    # dyld writes the flag and the slots after it has protected the segments with SG_READ_ONLY.
    writable_ranges = RangeSet(
        (segment.address - subject.base_address, segment.address - subject.base_address + segment.size)
        for segment in subject.mapped_segments
        if segment.protection & macho.VM_PROT_WRITE and not segment.flags & macho.SG_READ_ONLY
    )
    used_offsets: set[int] = set()
    for index, record in enumerate(list_records(subject)):
        try:
            info = decode_lazy_load_info(record)
            validate_flag(subject, info, writable_ranges, used_offsets)
            validate_chain(subject, info, writable_ranges, used_offsets)
        except FormatError as error:
            yield LAZY_LOAD.report(f"LC_LAZY_LOAD_DYLIB_INFO {index}: {error}")


def validate_flag(subject: Subject, info: LazyLoadInfo, writable_ranges: RangeSet, used_offsets: set[int]) -> None:
    description = f"the flag of {info.install_name} at {subject.format_offset(info.flag_offset)}"
    validate_location(info.flag_offset, description, writable_ranges, used_offsets)
    if any(subject.read_memory(subject.base_address + info.flag_offset, FLAG_SIZE)):
        raise FormatError(f"{description} is initially set, so dyld never binds the slots")


def validate_chain(subject: Subject, info: LazyLoadInfo, writable_ranges: RangeSet, used_offsets: set[int]) -> None:
    image, layout = subject.image, BIND_FORMATS.get(info.pointer_format)
    is_signed_format = info.pointer_format not in PLAIN_POINTER_FORMATS
    if not layout or layout.size != image.word_size or (is_signed_format and image.architecture != "arm64e"):
        raise FormatError(f"pointerFormat {info.pointer_format} is invalid for {image.architecture}")
    contents = subject.read_memory(subject.base_address + info.chain_offset, len(image.data))
    for offset, import_index in iterate_bind_chain(layout, contents):
        description = f"the slot of {info.install_name} at {subject.format_offset(info.chain_offset + offset)}"
        validate_location(info.chain_offset + offset, description, writable_ranges, used_offsets)
        if import_index >= len(info.symbol_names):
            raise FormatError(
                f"{description} binds import {import_index}, but symbolsCount is {len(info.symbol_names)}"
            )


def validate_location(offset: int, description: str, writable_ranges: RangeSet, used_offsets: set[int]) -> None:
    """Raise FormatError unless dyld can write to the image offset `offset`, which is then added to `used_offsets`."""
    if offset not in writable_ranges:
        raise FormatError(f"{description} is not in a segment that stays writable")
    if offset in used_offsets:
        raise FormatError(f"{description} is also the flag or a slot of an earlier entry")
    used_offsets.add(offset)
