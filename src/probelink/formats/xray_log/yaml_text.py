"""Parses and quotes the subset of YAML that llvm-xray writes: flat mappings of integers, keywords and strings."""

import re

from probelink.errors import FormatError

# Indexed by event kind
EVENT_KIND_NAMES = (
    "function-enter",
    "function-exit",
    "function-tail-exit",
    "function-enter-arg",
    "custom-event",
    "typed-event",
)

SCALAR_REGEX = rb"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*"|[^\s,{}#][^,}\r\n#]*"""
COMMENT_OR_FIELD_PATTERN = re.compile(rb"#.*|([\w-]+)[ \t]*:[ \t]*(" + SCALAR_REGEX + rb")")
PLAIN_SCALAR_PATTERN = re.compile(r"[A-Za-z_][\w^. -]*(?<! )", re.ASCII)
ESCAPE_PATTERN = re.compile(rb"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
LINE_BREAKS_PATTERN = re.compile(rb"\r?\n\s*")
LINE_CONTINUATION_PATTERN = re.compile(rb"\\\r?\n[ \t]*")

RESERVED_SCALARS = {"null", "true", "false", "yes", "no", "on", "off"}
ESCAPES = {'"': '"', "\\": "\\", "\0": "0", "\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r"}
ESCAPES |= {"\x1b": "e", "\x85": "N", "\xa0": "_", "\u2028": "L", "\u2029": "P"}
CHARACTERS_BY_ESCAPE = {letter.encode(): character.encode() for character, letter in ESCAPES.items()}
SURROGATE_ESCAPES = range(0xDC80, 0xDD00)  # the code points that "surrogateescape" uses for invalid UTF-8 bytes


def quote_scalar(text: str) -> str:
    """Return a YAML scalar whose value is `text`."""
    if PLAIN_SCALAR_PATTERN.fullmatch(text) and text.lower() not in RESERVED_SCALARS:
        return text
    if text.isascii() and text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + "".join(map(escape_character, text)) + '"'


def escape_character(character: str) -> str:
    if character in ESCAPES:
        return "\\" + ESCAPES[character]
    if character.isprintable():
        return character
    code_point = ord(character)
    if code_point < 0x80 or code_point in SURROGATE_ESCAPES:
        return f"\\x{code_point & 0xFF:02X}"
    return f"\\U{code_point:08X}"


def decode_escape(match: re.Match[bytes]) -> bytes:
    letter, digits = match[1][:1], match[1][1:]
    if not digits:
        return CHARACTERS_BY_ESCAPE.get(letter, letter)
    return bytes([int(digits, 16)]) if letter == b"x" else chr(int(digits, 16)).encode(errors="surrogatepass")


def fold_line_breaks(match: re.Match[bytes]) -> bytes:
    """Apply YAML's line folding to `match`: one line break becomes a space, and each empty line a line break."""
    return b"\n" * (match[0].count(b"\n") - 1) or b" "


def unquote_scalar(scalar: bytes) -> bytes:
    """Return the value of a plain, single-quoted or double-quoted `scalar`."""
    if scalar.startswith(b'"'):
        scalar = LINE_CONTINUATION_PATTERN.sub(b"", scalar)
    scalar = LINE_BREAKS_PATTERN.sub(fold_line_breaks, scalar)
    if scalar.startswith(b"'"):
        return scalar[1:-1].replace(b"''", b"'")
    if scalar.startswith(b'"'):
        return ESCAPE_PATTERN.sub(decode_escape, scalar[1:-1])
    return scalar.strip()


def parse_fields(text: bytes) -> dict[str, bytes]:
    """Return the unquoted value of each key in the flat mapping `text`."""
    return {key.decode(): unquote_scalar(value) for key, value in COMMENT_OR_FIELD_PATTERN.findall(text) if key}


def parse_integer_field(fields: dict[str, bytes], key: str) -> int:
    if key not in fields:
        raise FormatError(f"the field {key!r} is missing")
    try:
        return int(fields[key], 0)
    except ValueError:
        raise FormatError(f"the field {key!r} is not an integer: {fields[key].decode(errors='replace')!r}") from None


def format_boolean(value: bool) -> str:
    return "true" if value else "false"
