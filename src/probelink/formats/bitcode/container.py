"""Reads the properties of a bitcode file that a linker needs before it compiles the file."""

from itertools import accumulate
from struct import Struct

from probelink.errors import FormatError
from probelink.formats.bitcode import constants as bitcode
from probelink.formats.bitcode.bitstream import BlockReader
from probelink.formats.bounds import index_checked, slice_checked, unpack_record

WRAPPER_HEADER = Struct("<8x2I")  # the offset and the size of the bitstream, after the magic and the version
MODULE_BLOCK_MASK = 1 << bitcode.METADATA_BLOCK | 1 << bitcode.GLOBALVAL_SUMMARY_BLOCK
MODULE_CODE_MASK = 1 << bitcode.MODULE_CODE_TRIPLE | 1 << bitcode.MODULE_CODE_SECTIONNAME
LINKER_OPTIONS_NAME = b"llvm.linker.options"
MAX_BYTE = 0xFF


class BitcodeFile:
    """A bitcode file. It has two modules if it is a split LTO unit: one for ThinLTO, and one for full LTO."""

    def __init__(self, contents: memoryview) -> None:
        self.module_count = 0
        self.is_thin = False  # whether a module has a ThinLTO summary
        self.triple = b""
        self.section_names: list[bytes] = []  # the explicit sections of its globals, as `SEGMENT,SECTION[,FLAGS]`
        self.linker_options: list[list[bytes]] = []  # the tokens of each option
        self.symtab = self.strtab = contents[:0]  # the blobs that `symtab.py` describes; they may be empty
        self.strtab_offset = 0  # the offset of `strtab` in `contents`

        stream_offset, stream = find_bitstream(contents)
        reader = open_bitstream(stream)
        while reader.find_top_level_block():
            if reader.code == bitcode.MODULE_BLOCK:
                self.read_module(reader.enter_block())
            elif reader.code == bitcode.SYMTAB_BLOCK and not self.symtab:
                self.symtab = find_blob(reader.enter_block()).get_blob()
            elif reader.code == bitcode.STRTAB_BLOCK and self.symtab and not self.strtab:
                blob_reader = find_blob(reader.enter_block())
                self.strtab, self.strtab_offset = (
                    blob_reader.get_blob(),
                    stream_offset + blob_reader.contents_start // 8,
                )
        if not self.module_count:
            raise FormatError("the file has no MODULE_BLOCK")

    def read_module(self, reader: BlockReader) -> None:
        self.module_count += 1
        while reader.find_entry(MODULE_BLOCK_MASK, MODULE_CODE_MASK):
            if reader.is_block and reader.code == bitcode.GLOBALVAL_SUMMARY_BLOCK:
                self.is_thin = True
            elif reader.is_block:
                self.linker_options += read_linker_options(reader)
            elif reader.code == bitcode.MODULE_CODE_TRIPLE:
                self.triple = self.triple or decode_string(reader.operands)
            else:
                self.section_names.append(decode_string(reader.operands))


def is_bitcode(contents: memoryview) -> bool:
    return contents[: bitcode.WORD_SIZE] in (bitcode.BITCODE_MAGIC, bitcode.WRAPPER_MAGIC)


def find_bitstream(contents: memoryview) -> tuple[int, memoryview]:
    """Return the offset and the bytes of the bitstream in `contents`, which may start with a wrapper header."""
    if contents[: bitcode.WORD_SIZE] != bitcode.WRAPPER_MAGIC:
        return 0, contents
    offset, size = unpack_record(WRAPPER_HEADER, contents, "the wrapper header")
    return offset, slice_checked(contents, offset, size, "the bitstream")


def open_bitstream(stream: memoryview) -> BlockReader:
    if (magic := stream[: bitcode.WORD_SIZE]) != bitcode.BITCODE_MAGIC:
        raise FormatError(f"the magic bytes of the bitstream are {magic.hex(' ')}")
    return BlockReader(stream, bitcode.WORD_BITS, 8 * len(stream), bitcode.TOP_LEVEL_ABBREV_WIDTH)


def find_blob(reader: BlockReader) -> BlockReader:
    if not reader.find_entry(0, 1 << bitcode.TABLE_BLOB):
        raise FormatError(f"the table that ends at bit {reader.end} has no blob")
    return reader


def decode_string(operands: list[int]) -> bytes:
    if operands and max(operands) > MAX_BYTE:
        raise FormatError(f"a string has the character {max(operands)}, which exceeds {MAX_BYTE}")
    return bytes(operands)


def read_linker_options(module_reader: BlockReader) -> list[list[bytes]]:
    """Return the tokens of each option in `llvm.linker.options`. `module_reader` is at a METADATA_BLOCK.

    Metadata IDs number the strings, which are all in the first record, and then the records that follow them.
    """
    if not (node_ids := find_named_metadata(module_reader.enter_block(), LINKER_OPTIONS_NAME)):
        return []
    reader = module_reader.enter_block()
    if not reader.find_entry(0, 1 << bitcode.METADATA_STRINGS):  # LLVM 3.8 and earlier have a record for each string
        return []
    strings = read_metadata_strings(reader)
    reader = module_reader.enter_block()
    if not reader.find_entry(0, 1 << bitcode.METADATA_INDEX_OFFSET):  # only a block with many nodes has this record
        reader = module_reader.enter_block()
        reader.find_entry(0, 1 << bitcode.METADATA_STRINGS)
    tokens_by_id, next_id = {}, len(strings)
    for node_id in sorted(set(node_ids)):
        if not reader.find_entry(0, 1 << bitcode.METADATA_NODE, node_id - next_id):
            raise FormatError(f"the linker option with metadata ID {node_id} is not a node")
        tokens_by_id[node_id] = [index_checked(strings, operand - 1, "metadata ID") for operand in reader.operands]
        next_id = node_id + 1
    return [tokens_by_id[node_id] for node_id in node_ids]


def find_named_metadata(reader: BlockReader, name: bytes) -> list[int]:
    """Return the IDs of the nodes that the named metadata `name` lists, or an empty list if it does not exist."""
    while reader.find_entry(0, 1 << bitcode.METADATA_INDEX_OFFSET | 1 << bitcode.METADATA_NAME):
        if reader.code == bitcode.METADATA_INDEX_OFFSET:  # it holds the size of the nodes, as two 32-bit halves
            node_bits = sum(half << bitcode.WORD_BITS * index for index, half in enumerate(reader.operands[:2]))
            reader.position = min(reader.position + node_bits, reader.end)
        elif decode_string(reader.operands) == name and reader.find_entry(0, 1 << bitcode.METADATA_NAMED_NODE):
            return reader.operands
    return []


def read_metadata_strings(reader: BlockReader) -> list[bytes]:
    """Return the strings of a METADATA_STRINGS record, whose blob has their lengths and then their characters."""
    blob = reader.get_blob()
    if len(reader.operands) != 2 or reader.operands[1] > len(blob):
        raise FormatError(f"METADATA_STRINGS has the operands {reader.operands[:3]} and a blob of {len(blob)} bytes")
    string_count, text_offset = reader.operands
    lengths = BlockReader(blob, 0, 8 * text_offset, 0).read_vbr_values(string_count, bitcode.RECORD_FIELD_WIDTH)
    text, ends = bytes(blob), accumulate(lengths, initial=text_offset)
    return [text[start : start + length] for start, length in zip(ends, lengths, strict=False)]
