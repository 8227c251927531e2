"""Splits a response file into arguments.

This is a kernel because compiler drivers quote every argument, and `shlex` would take longer than the link itself.
"""

import os

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import Bytes, U8s, i64
from probelink.errors import FormatError

TAB, CARRIAGE_RETURN, SPACE, SINGLE_QUOTE, DOUBLE_QUOTE, BACKSLASH = map(ord, "\t\r '\"\\")


@cython.ccall
def split_arguments(text: str) -> list[str]:
    """Split `text` into arguments, as LLVM's tools do.

    Whitespace outside quotes separates arguments, and a backslash escapes the next character.
    """
    source: Bytes = memoryview(os.fsencode(text) + b" ")  # the extra space terminates the last token
    tokens: U8s = allocate_u8s(len(source))  # zero-filled, so skipping a byte terminates a token with NUL
    tokens_size: i64 = 0
    open_quote: i64 = 0
    is_escaped: bool = False
    is_in_token: bool = False
    for offset in range(len(source)):
        byte: i64 = source[offset]
        is_separator: bool = (byte == SPACE or TAB <= byte <= CARRIAGE_RETURN) and not open_quote and not is_escaped
        if is_separator:
            tokens_size += is_in_token
        elif byte == BACKSLASH and not is_escaped:
            is_escaped = True
        elif not is_escaped and (byte == open_quote if open_quote else byte in (SINGLE_QUOTE, DOUBLE_QUOTE)):
            open_quote = 0 if open_quote else byte
        else:
            tokens[tokens_size] = byte
            tokens_size += 1
            is_escaped = False
        is_in_token = not is_separator
    if is_in_token:
        raise FormatError("unterminated quoted string" if open_quote else "trailing backslash at the end of the file")
    return os.fsdecode(bytes(tokens[: tokens_size - 1])).split("\0") if tokens_size else []
