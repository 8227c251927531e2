"""Writes the index files of distributed ThinLTO, which tell the compiler of each module what to import."""

lazy from collections.abc import Iterable, Mapping

from probelink.errors import FormatError
from probelink.formats.bitcode import constants as bitcode
from probelink.formats.bitcode.container import decode_string, open_bitstream

ABBREV_WIDTH = 3  # for every block that this module writes, and for LLVM's MODULE_STRTAB_BLOCK
BYTE_WIDTH = 8
MODULE_VERSION = 2
SUMMARY_VERSION = 9  # LLVM 12 writes it, and later versions read it
FLAG_SKIP_MODULE = 0x2  # the back end emits an empty object for the module


class BitWriter:
    def __init__(self) -> None:
        self.words = bytearray()
        self.pending_bits = self.pending_count = 0

    def write_fixed(self, value: int, width: int) -> None:
        self.pending_bits |= value << self.pending_count
        self.pending_count += width
        if size := self.pending_count // bitcode.WORD_BITS * bitcode.WORD_SIZE:
            self.words += self.pending_bits.to_bytes(size + bitcode.WORD_SIZE, "little")[:size]
            self.pending_bits >>= 8 * size
            self.pending_count -= 8 * size

    def write_vbr(self, value: int, width: int) -> None:
        continuation_bit = 1 << width - 1
        while value >= continuation_bit:
            self.write_fixed(value % continuation_bit | continuation_bit, width)
            value //= continuation_bit
        self.write_fixed(value, width)

    def write_record(self, code: int, operands: list[int]) -> None:
        self.write_fixed(bitcode.UNABBREV_RECORD, ABBREV_WIDTH)
        for value in (code, len(operands), *operands):
            self.write_vbr(value, bitcode.RECORD_FIELD_WIDTH)

    def define_abbreviation(self, code: int, operands: list[tuple[int, int]]) -> None:
        """Define an abbreviation for the record `code`. Each operand is an encoding and a width, which may be 0."""
        self.write_fixed(bitcode.DEFINE_ABBREV, ABBREV_WIDTH)
        self.write_vbr(1 + len(operands), bitcode.OPERAND_COUNT_WIDTH)
        self.write_fixed(1, 1)
        self.write_vbr(code, bitcode.LITERAL_WIDTH)
        for encoding, width in operands:
            self.write_fixed(encoding << 1, 1 + bitcode.ENCODING_WIDTH)
            if width:
                self.write_vbr(width, bitcode.ENCODING_DATA_WIDTH)

    def write_block(self, block_id: int, contents: bytes, outer_abbrev_width: int = ABBREV_WIDTH) -> None:
        """Write a subblock, whose `contents` are the result of `finish_block`."""
        self.write_fixed(bitcode.ENTER_SUBBLOCK, outer_abbrev_width)
        self.write_vbr(block_id, bitcode.BLOCK_ID_WIDTH)
        self.write_vbr(ABBREV_WIDTH, bitcode.NEW_ABBREV_WIDTH)
        self.write_fixed(0, -self.pending_count % bitcode.WORD_BITS)
        self.words += contents

    def finish_block(self) -> bytes:
        """End the block that this writer holds, and return its length field followed by its entries."""
        self.write_fixed(bitcode.END_BLOCK, ABBREV_WIDTH)
        self.write_fixed(0, -self.pending_count % bitcode.WORD_BITS)
        return prefix_length(bytes(self.words))


def prefix_length(entries: bytes) -> bytes:
    return (len(entries) // bitcode.WORD_SIZE).to_bytes(bitcode.WORD_SIZE, "little") + entries


def encode_skipped_index() -> bytes:
    """Return the index of a module that is not part of the link."""
    summary_block, module_block, file = BitWriter(), BitWriter(), BitWriter()
    summary_block.write_record(bitcode.FS_VERSION, [SUMMARY_VERSION])
    summary_block.write_record(bitcode.FS_FLAGS, [FLAG_SKIP_MODULE])
    module_block.write_record(bitcode.MODULE_CODE_VERSION, [MODULE_VERSION])
    module_block.write_block(bitcode.GLOBALVAL_SUMMARY_BLOCK, summary_block.finish_block())
    file.write_block(bitcode.MODULE_BLOCK, module_block.finish_block(), bitcode.TOP_LEVEL_ABBREV_WIDTH)
    return bitcode.BITCODE_MAGIC + file.words


def encode_module_paths(records: Iterable[tuple[int, list[int]]], new_paths: Mapping[bytes, bytes]) -> bytes:
    """Return the contents of a MODULE_STRTAB_BLOCK with `records`, in which each path is replaced."""
    writer = BitWriter()
    entry_operands = [(bitcode.ENCODING_VBR, BYTE_WIDTH), (bitcode.ENCODING_ARRAY, 0)]
    writer.define_abbreviation(bitcode.MST_CODE_ENTRY, [*entry_operands, (bitcode.ENCODING_FIXED, BYTE_WIDTH)])
    for code, operands in records:
        if code == bitcode.MST_CODE_HASH:
            writer.write_record(code, operands)
            continue
        module_id, path = operands[0], new_paths[decode_string(operands[1:])]
        writer.write_fixed(bitcode.FIRST_APPLICATION_ABBREV, ABBREV_WIDTH)
        writer.write_vbr(module_id, BYTE_WIDTH)
        writer.write_vbr(len(path), bitcode.RECORD_FIELD_WIDTH)
        writer.write_fixed(int.from_bytes(path, "little"), BYTE_WIDTH * len(path))
    return writer.finish_block()


def replace_module_paths(index: bytes, new_paths: Mapping[bytes, bytes]) -> bytes:
    """Return the index file `index`, with each module path replaced by its value in `new_paths`.

    A block is aligned to a word, and an index has no absolute offsets, so the other entries need only be moved.
    """
    file_reader = open_bitstream(memoryview(index))
    while file_reader.find_top_level_block():
        module_reader = file_reader.enter_block()
        if file_reader.code == bitcode.MODULE_BLOCK and module_reader.find_entry(1 << bitcode.MODULE_STRTAB_BLOCK, 0):
            break
    else:
        raise FormatError("the index has no MODULE_STRTAB_BLOCK")
    if module_reader.subblock_abbrev_width != ABBREV_WIDTH:
        raise FormatError(f"MODULE_STRTAB_BLOCK has the abbreviation width {module_reader.subblock_abbrev_width}")
    reader, records = module_reader.enter_block(), []
    while reader.find_entry(0, 1 << bitcode.MST_CODE_ENTRY | 1 << bitcode.MST_CODE_HASH):
        records.append((reader.code, reader.operands))
    module_start, module_end = file_reader.contents_start // 8, file_reader.contents_end // 8
    paths_start, paths_end = module_reader.contents_start // 8, module_reader.contents_end // 8
    module_entries = index[module_start : paths_start - bitcode.WORD_SIZE]
    module_entries += encode_module_paths(records, new_paths) + index[paths_end:module_end]
    return index[: module_start - bitcode.WORD_SIZE] + prefix_length(module_entries) + index[module_end:]
