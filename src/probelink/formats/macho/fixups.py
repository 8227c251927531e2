"""Reads the fixups and imports of an image, from LC_DYLD_INFO or LC_DYLD_CHAINED_FIXUPS."""

from collections.abc import Iterator
from struct import Struct

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.formats.macho import constants as macho
from probelink.formats.macho import fixup_constants as chains
from probelink.formats.macho import records
from probelink.formats.macho.fixup_decoder import BIND, LAZY_BIND, REBASE, WEAK_BIND, FixupDecoder
from probelink.formats.macho.image import Image
from probelink.named_tuples import NamedTuple

OPCODE_TABLES = {REBASE: "rebase", BIND: "bind", WEAK_BIND: "weak bind", LAZY_BIND: "lazy bind"}  # in command order

# fixups_version, starts_offset, imports_offset, symbols_offset, imports_count, imports_format, symbols_format
CHAINED_HEADER = Struct("<7I")
# size, page_size, pointer_format, segment_offset, max_valid_pointer, page_count
SEGMENT_STARTS = Struct("<IHHQIH")
SEGMENT_COUNT = Struct("<I")
IMPORT_SIZES = {
    chains.DYLD_CHAINED_IMPORT: 4,
    chains.DYLD_CHAINED_IMPORT_ADDEND: 8,
    chains.DYLD_CHAINED_IMPORT_ADDEND64: 16,
}
# The word size and the width of the import index of each pointer format that user space uses.
POINTER_FORMATS = {
    chains.DYLD_CHAINED_PTR_ARM64E: (8, 16),
    chains.DYLD_CHAINED_PTR_64: (8, 24),
    chains.DYLD_CHAINED_PTR_32: (4, 20),
    chains.DYLD_CHAINED_PTR_64_OFFSET: (8, 24),
    chains.DYLD_CHAINED_PTR_ARM64E_USERLAND: (8, 16),
    chains.DYLD_CHAINED_PTR_ARM64E_USERLAND24: (8, 24),
}
PAGE_SIZES = (0x1000, 0x4000)
KEY_NAMES = ("IA", "IB", "DA", "DB")


class SegmentStarts(NamedTuple):
    """A dyld_chained_starts_in_segment record."""

    segment_index: int
    page_size: int
    pointer_format: int
    segment_offset: int
    max_valid_pointer: int
    page_count: int
    page_starts: memoryview  # one for each page, followed by the starts of the pages that have several


class SigningSchema(NamedTuple):
    """The parameters with which dyld signs a pointer of an arm64e image."""

    key: str
    has_address_diversity: bool
    discriminator: int

    def __str__(self) -> str:
        diversity = "address diversity" if self.has_address_diversity else "no address diversity"
        return f"key {self.key}, {diversity} and discriminator {self.discriminator:#x}"


class Fixups(NamedTuple):
    """Three columns each for the fixups, the imports and the signed pointers. `FixupDecoder` describes them."""

    offsets: memoryview
    kinds: memoryview
    values: memoryview
    import_name_offsets: memoryview
    import_ordinals: memoryview
    is_weak_import: memoryview
    signed_offsets: memoryview
    signing_keys: memoryview
    diversities: memoryview
    segment_starts: list[SegmentStarts]

    def get_signing_schema(self, signed_row: int) -> SigningSchema:
        has_address_diversity, discriminator = divmod(self.diversities[signed_row], 1 << 16)
        return SigningSchema(KEY_NAMES[self.signing_keys[signed_row]], bool(has_address_diversity), discriminator)


def read_fixups(image: Image, base_address: int) -> Fixups:
    """Return the fixups of `image`, whose Mach-O header is at `base_address`."""
    segment_columns = [
        [segment.address - base_address for segment in image.segments],
        [segment.size for segment in image.segments],
        [segment.offset for segment in image.segments],
        [segment.file_size for segment in image.segments],
    ]
    decoder = FixupDecoder(image.data, image.word_size, base_address, segment_columns)
    segment_starts = []
    if image.get_linkedit_data(macho.LC_DYLD_CHAINED_FIXUPS):
        segment_starts = decode_chained_fixups(image, decoder)
    else:
        for body in image.get_command_bodies(macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY)[:1]:
            decode_opcode_tables(unpack_record(records.DYLD_INFO, body, "LC_DYLD_INFO"), decoder)
    offsets, kinds, values = decoder.fixups.get_columns()
    name_offsets, ordinals, is_weak_import = decoder.imports.get_columns()
    signed_offsets, keys, diversities = decoder.signed_pointers.get_columns()
    return Fixups(
        offsets,
        kinds,
        values,
        name_offsets,
        ordinals,
        is_weak_import,
        signed_offsets,
        keys,
        diversities,
        segment_starts,
    )


def decode_opcode_tables(command_fields: tuple[int, ...], decoder: FixupDecoder) -> None:
    for index, (kind, table_name) in enumerate(OPCODE_TABLES.items()):
        try:
            decoder.decode_opcodes(command_fields[2 * index], command_fields[2 * index + 1], kind)
        except FormatError as error:
            raise FormatError(f"{table_name} opcodes: {error}") from None
        except EOFError:
            raise FormatError(f"{table_name} opcodes: an operand extends past the end of the table") from None


def decode_chained_fixups(image: Image, decoder: FixupDecoder) -> list[SegmentStarts]:
    table = image.get_linkedit_data(macho.LC_DYLD_CHAINED_FIXUPS)
    table_offset, _ = records.LINKEDIT_DATA.unpack_from(image.get_command_bodies(macho.LC_DYLD_CHAINED_FIXUPS)[0])
    header: tuple[int, ...] = unpack_record(CHAINED_HEADER, table, "the chained fixups header")
    version, starts_offset, imports_offset, pool_offset, import_count, imports_format, symbols_format = header
    if version or symbols_format or imports_format not in IMPORT_SIZES:
        raise FormatError(
            f"unknown fixups_version {version}, imports_format {imports_format} or symbols_format {symbols_format}"
        )
    entry_size = IMPORT_SIZES[imports_format]
    imports = slice_checked(table[:pool_offset], imports_offset, import_count * entry_size, "the import table")
    decoder.decode_chained_imports(imports, entry_size, table_offset + pool_offset, len(table) - pool_offset)
    segment_starts = list(read_segment_starts(table[starts_offset:imports_offset], image))
    for starts in segment_starts:
        for page_start, offset in list_chain_starts(starts, image.word_size):
            page_end = page_start + starts.page_size
            decoder.decode_chain(
                starts.segment_index, page_start + offset, page_end, starts.pointer_format, starts.max_valid_pointer
            )
    return segment_starts


def read_segment_starts(table: memoryview, image: Image) -> Iterator[SegmentStarts]:
    """Yield the record of each segment that has fixups, from `table`, a dyld_chained_starts_in_image."""
    (segment_count,) = unpack_record(SEGMENT_COUNT, table, "the table of chain starts")
    if segment_count > len(image.segments):
        raise FormatError(f"seg_count {segment_count} exceeds the {len(image.segments)} segments")
    offsets = slice_checked(table, SEGMENT_COUNT.size, 4 * segment_count, "seg_info_offset").cast("I")
    total_size = 0
    for index, offset in enumerate(offsets):
        if not offset:
            continue
        description = f"the chain starts of segment {index}"
        size, page_size, pointer_format, *fields = unpack_record(SEGMENT_STARTS, table, description, offset)
        page_starts = slice_checked(table, offset, size & ~1, description)[SEGMENT_STARTS.size :].cast("H")
        starts = SegmentStarts(index, page_size, pointer_format, fields[0], fields[1], fields[2], page_starts)
        total_size += size
        if starts.page_count > len(page_starts) or total_size > len(table):
            raise FormatError(f"segment {index}: size {size} does not fit its {starts.page_count} pages or the table")
        if page_size not in PAGE_SIZES:
            raise FormatError(f"segment {index}: page_size {page_size:#x} is neither 4 KiB nor 16 KiB")
        if POINTER_FORMATS.get(pointer_format, (0, 0))[0] != image.word_size:
            raise FormatError(f"segment {index}: pointer_format {pointer_format} is invalid for {image.architecture}")
        yield starts


def list_chain_starts(starts: SegmentStarts, word_size: int) -> Iterator[tuple[int, int]]:
    """Yield the offset of each chain's page in the segment, and the offset of the chain in that page."""
    for page_index, entry in enumerate(starts.page_starts[: starts.page_count]):
        if entry == chains.DYLD_CHAINED_PTR_START_NONE:
            continue
        if word_size == 8 or not entry & chains.DYLD_CHAINED_PTR_START_MULTI:
            yield page_index * starts.page_size, entry
            continue
        for offset in starts.page_starts[entry & ~chains.DYLD_CHAINED_PTR_START_MULTI :]:
            yield page_index * starts.page_size, offset & ~chains.DYLD_CHAINED_PTR_START_LAST
            if offset & chains.DYLD_CHAINED_PTR_START_LAST:
                break
        else:
            raise FormatError(f"segment {starts.segment_index}: the chain starts of page {page_index} have no end")
