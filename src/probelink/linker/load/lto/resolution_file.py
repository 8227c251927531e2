"""Formats resolutions as the `-r=FILE,SYMBOL,LETTERS` arguments of llvm-lto2, for a response file."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import Bytes, U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.linker.load.lto.resolutions import FINAL, PRESERVED, PREVAILING, REDEFINED
from probelink.linker.model.ids import InputSymbolId, ObjectId
from probelink.linker.model.tables import Tables

COMMA = 0x2C
COMMA_SUBSTITUTE = 0x1F  # the argument syntax cannot escape a comma, so this byte replaces it in symbol names
BACKSLASH = 0x5C
APOSTROPHE = 0x27  # white space and both quotation marks have codes up to this one
NEWLINE = 0x0A
PREVAILING_LETTER = 0x70  # p
FINAL_LETTER = 0x6C  # l
PRESERVED_LETTER = 0x78  # x
REDEFINED_LETTER = 0x72  # r
MAX_SUFFIX_SIZE = 6  # a comma, four letters and a newline


@cython.final
@cython.cclass
class ResolutionFormatter(Tables):
    text: U8s
    text_size: i64
    has_substitutes: bool  # whether the last call to `format_module` replaced a comma

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.text = allocate_u8s(0)

    def format_module(self, obj: ObjectId, prefix: Bytes, resolutions: Bytes) -> bytes:
        """Return a line that starts with `prefix` for each symbol of the placeholder object `obj`."""
        names_size: i64 = self.objects.string_table_end[obj] - self.objects.string_table_start[obj]
        max_size: i64 = len(resolutions) * (len(prefix) + MAX_SUFFIX_SIZE) + 2 * names_size
        if max_size > len(self.text):
            self.text = allocate_u8s(2 * max_size)
        self.text_size, self.has_substitutes = 0, False
        for index in range(len(resolutions)):
            copy_bytes(self.text, self.text_size, prefix, 0, len(prefix))
            self.text_size += len(prefix)
            self.append_name(self.objects.first_input_symbol[obj] + index)
            self.append_byte(COMMA)
            if resolutions[index] & PREVAILING:
                self.append_byte(PREVAILING_LETTER)
            if resolutions[index] & FINAL:
                self.append_byte(FINAL_LETTER)
            if resolutions[index] & PRESERVED:
                self.append_byte(PRESERVED_LETTER)
            if resolutions[index] & REDEFINED:
                self.append_byte(REDEFINED_LETTER)
            self.append_byte(NEWLINE)
        return bytes(memoryview(self.text)[: self.text_size])

    @cython.cfunc
    @cython.inline
    def append_name(self, input_symbol: InputSymbolId) -> None:
        start: i64 = self.input_symbols.start[input_symbol]
        for offset in range(start, start + self.input_symbols.length[input_symbol]):
            byte: i64 = self.data[offset]
            if byte == COMMA:
                byte, self.has_substitutes = COMMA_SUBSTITUTE, True
            if byte <= APOSTROPHE or byte == BACKSLASH:
                self.append_byte(BACKSLASH)
            self.append_byte(byte)

    @cython.cfunc
    @cython.inline
    def append_byte(self, byte: i64) -> None:
        self.text[self.text_size] = byte
        self.text_size += 1
