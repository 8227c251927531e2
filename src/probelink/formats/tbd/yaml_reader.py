"""Parses the subset of YAML that .tbd stubs use: mappings, one level of lists of mappings, and lists of scalars.

Most of a stub is lists of symbol names. Each list is returned as one `bytes` object of NUL-terminated strings, which
avoids allocating an object for each name.
"""

import cython

from probelink.columns.arrays import allocate_column
from probelink.columns.strings import LOW_BITS, count_unmarked_bytes, mark_bytes_below
from probelink.columns.types import Bytes, U8s, i64, u64
from probelink.columns.unaligned import copy_bytes, load_bits64
from probelink.errors import FormatError

# A `bytes` value is a scalar or a list of scalars, with each scalar NUL-terminated.
type StubMapping = dict[bytes, bytes | list[StubMapping]]

TAG_KEY = b"!"  # the key under which a document's YAML tag is stored
END_OF_INPUT = -1
SPACE, NEWLINE, HASH, DASH, DOT, COLON, COMMA = map(ord, " \n#-.:,")
LEFT_BRACKET, RIGHT_BRACKET, SINGLE_QUOTE, DOUBLE_QUOTE = map(ord, "[]'\"")
MARKER_SIZE = 3  # the size of the document markers `---` and `...`


@cython.final
@cython.cclass
class StubScanner:
    text: Bytes
    offset: i64
    value_buffer: U8s  # the NUL-terminated scalars of the current value
    value_size: i64

    def __init__(self, text: Bytes) -> None:
        self.text, self.offset, self.value_size = text, 0, 0
        self.value_buffer = allocate_column("B", len(text) + 1, 0)  # only the longest value's pages are used

    def read_document(self) -> StubMapping | None:
        """Parse and return the next document, or None at the end of the input."""
        while self.skip_to_token() != END_OF_INPUT and not self.is_at_marker(DASH):
            self.skip_line()
        if self.peek_byte(0) == END_OF_INPUT:
            return None
        self.offset += MARKER_SIZE
        document: StubMapping = {TAG_KEY: self.read_value()}
        mapping, key, top_level_key = document, b"", b""
        while self.skip_to_token() != END_OF_INPUT and not self.is_at_marker(DASH) and not self.is_at_marker(DOT):
            is_indented: bool = self.text[self.offset - 1] != NEWLINE
            is_list_item: bool = self.peek_byte(0) == DASH and self.peek_byte(1) <= SPACE
            self.offset += is_list_item
            if new_key := self.read_key():  # otherwise, the line continues the value of the previous key
                key = new_key
                if is_list_item:
                    mapping = append_entry(document, top_level_key)
                elif not is_indented:
                    mapping, top_level_key = document, new_key
            previous_value = mapping.get(key, b"")
            if not key or isinstance(previous_value, list) or not (new_key or is_indented or is_list_item):
                raise self.make_syntax_error("expected a key or a list item")
            mapping[key] = previous_value + self.read_value()
        return document

    def make_syntax_error(self, cause: str) -> FormatError:
        line_number = bytes(self.text[: self.offset]).count(NEWLINE) + 1
        return FormatError(f"truncated or malformed stub: line {line_number}: {cause}")

    @cython.cfunc
    @cython.inline
    def peek_byte(self, lookahead: i64) -> i64:
        return self.text[self.offset + lookahead] if self.offset + lookahead < len(self.text) else END_OF_INPUT

    @cython.cfunc
    def is_at_marker(self, marker_byte: i64) -> bool:
        starts_line: bool = not self.offset or self.text[self.offset - 1] == NEWLINE
        return (
            starts_line
            and self.peek_byte(0) == marker_byte
            and self.peek_byte(1) == marker_byte
            and self.peek_byte(2) == marker_byte
        )

    @cython.cfunc
    def skip_line(self) -> None:
        while self.peek_byte(0) not in (NEWLINE, END_OF_INPUT):
            self.offset += 1

    @cython.cfunc
    @cython.inline
    def skip_spaces(self) -> i64:
        """Skip white space within the current line, and return the next byte."""
        offset: i64 = self.offset
        while offset + 8 <= len(self.text) and load_bits64(self.text, offset) == LOW_BITS * SPACE:
            offset += 8
        while offset < len(self.text) and self.text[offset] <= SPACE and self.text[offset] != NEWLINE:
            offset += 1
        self.offset = offset
        return self.peek_byte(0)

    @cython.cfunc
    def skip_to_token(self) -> i64:
        """Skip white space, line breaks and comments, and return the next byte."""
        while self.skip_spaces() in (NEWLINE, HASH):
            self.skip_line()
            self.offset += self.peek_byte(0) == NEWLINE
        return self.peek_byte(0)

    @cython.cfunc
    def read_key(self) -> bytes:
        """Consume and return the next key. If there is none, consume only white space and return an empty string."""
        if self.skip_spaces() in (SINGLE_QUOTE, DOUBLE_QUOTE, LEFT_BRACKET):
            return b""
        length: i64 = 0
        while self.peek_byte(length) > SPACE:
            self.value_buffer[length] = self.peek_byte(length)
            length += 1
        if not length or self.peek_byte(length - 1) != COLON:
            return b""
        self.offset += length
        return bytes(self.value_buffer[: length - 1])

    @cython.cfunc
    def read_value(self) -> bytes:
        self.value_size = 0
        if self.skip_spaces() == LEFT_BRACKET:
            self.offset += 1
            while self.skip_to_token() != RIGHT_BRACKET:
                if self.peek_byte(0) == END_OF_INPUT:
                    raise self.make_syntax_error("unterminated list: expected ']'")
                self.read_scalar(True)
                self.offset += self.skip_to_token() == COMMA
        elif self.peek_byte(0) not in (NEWLINE, HASH, END_OF_INPUT):
            self.read_scalar(False)
        self.skip_line()
        return bytes(self.value_buffer[: self.value_size]) if self.value_size else b""

    @cython.cfunc
    @cython.inline
    def read_scalar(self, in_list: bool) -> None:
        start: i64 = self.value_size
        if self.peek_byte(0) in (SINGLE_QUOTE, DOUBLE_QUOTE):
            self.read_quoted_scalar(self.peek_byte(0))
        else:
            self.read_plain_scalar(in_list)
        self.value_buffer[self.value_size] = 0
        self.value_size += self.value_size > start

    @cython.cfunc
    @cython.inline
    def read_quoted_scalar(self, quote: i64) -> None:
        """Append the scalar that is delimited by `quote` to `value_buffer`. A doubled `quote` is an escaped one."""
        offset, value_size = self.offset + 1, self.value_size
        while offset < len(self.text) and self.text[offset]:
            if self.text[offset] == quote:
                offset += 1
                if offset == len(self.text) or self.text[offset] != quote:
                    self.offset, self.value_size = offset, value_size
                    return
            self.value_buffer[value_size] = self.text[offset]
            offset, value_size = offset + 1, value_size + 1
        raise self.make_syntax_error("unterminated quoted string")

    @cython.cfunc
    @cython.inline
    def read_plain_scalar(self, in_list: bool) -> None:
        """Append the unquoted scalar at `offset`, without its trailing white space, to `value_buffer`."""
        start: i64 = self.offset
        offset: i64 = skip_name_bytes(self.text, start)
        end: i64 = offset
        while offset < len(self.text):
            byte: i64 = self.text[offset]
            if byte in (0, NEWLINE) or (in_list and byte in (COMMA, RIGHT_BRACKET)):
                break
            if byte == HASH and self.text[offset - 1] <= SPACE:
                break
            offset = skip_name_bytes(self.text, offset + 1) if byte > SPACE else offset + 1
            end = offset if byte > SPACE else end
        copy_bytes(self.value_buffer, self.value_size, self.text, start, end - start)
        self.offset, self.value_size = offset, self.value_size + end - start


@cython.cfunc
@cython.inline
def skip_name_bytes(text: Bytes, offset: i64) -> i64:
    """Return an offset from `offset` up to that of the next white space or delimiter, testing eight bytes at a time."""
    while offset + 8 <= len(text):
        word: u64 = load_bits64(text, offset)
        markers: u64 = mark_bytes_below(word, COMMA + 1) | mark_bytes_below(word ^ LOW_BITS * RIGHT_BRACKET, 1)
        if markers:
            return offset + count_unmarked_bytes(markers)
        offset += 8
    return offset


def append_entry(document: StubMapping, key: bytes) -> StubMapping:
    """Append an empty mapping to the list under `key` in `document`, and return it."""
    entries = document.get(key) or []
    if not isinstance(entries, list):
        raise FormatError(f"malformed stub: {key.decode(errors='replace')} has both scalars and mappings")
    entry: StubMapping = {}
    entries.append(entry)
    document[key] = entries
    return entry
