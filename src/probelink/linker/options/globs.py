"""Translates globs (`*`, `?`, `[a-z]`, `[!a-z]`, and `\\` to escape) to the entries that `GlobMatcher` searches.

Each glob gets a key, which is a literal string that every match contains. A name is compared only with the globs whose
key it contains, so the keys are chosen to be shared by few globs.
"""

import os

# The elements of a translated glob are these characters and literal bytes. ESCAPE precedes a literal byte that is one
# of them, and CLASS_START precedes a bit set of CLASS_SIZE bytes.
STAR, ANY_BYTE, CLASS_START, ESCAPE = 0x2A, 0x3F, 0x5B, 0x5C
CLASS_END, RANGE_SEPARATOR = 0x5D, 0x2D
SPECIAL_BYTES = b"*?[\\"
CLASS_SIZE = 32
ALL_BYTES = frozenset(range(1, 256))
MAX_EXPANSION = 64  # the most globs into which the classes of one glob are expanded
MAX_SHARED_PREFIX_COUNT = 8  # a prefix is the fastest key to search for, unless more globs than this share it

type Element = int | frozenset[int] | None  # a literal byte, the bytes of a class or of `?`, or None for a star
type Glob = tuple[Element, ...]
type Entry = tuple[bytes, bytes]  # a key and a translated glob


def translate_patterns(patterns: list[str]) -> tuple[list[Entry], list[Entry]]:
    """Return the sorted entries whose key is a prefix of the name, and those whose key can be anywhere in the name.

    The glob of an entry in the first list matches the rest of the name, and in the second list the whole name.
    """
    prefix_entries: list[Entry] = []
    globs: set[Glob] = set()
    for pattern in {*map(os.fsencode, patterns)}:
        if len(pattern.translate(None, SPECIAL_BYTES)) == len(pattern):
            prefix_entries.append((pattern, b""))
            continue
        globs.update(expand_classes(parse_glob(pattern)))
        if b"[" in pattern and b"\\" not in pattern:  # the names of Objective-C methods contain literal brackets
            globs.add(parse_glob(pattern.replace(b"[", b"\\[")))
    literals_by_glob = {glob: list_literal_strings(glob) for glob in globs}
    prefix_counts: dict[bytes, int] = {}
    literal_counts: dict[bytes, int] = {}
    for literals in literals_by_glob.values():
        prefix_counts[literals[0]] = prefix_counts.get(literals[0], 0) + 1
        for literal in set(literals):
            literal_counts[literal] = literal_counts.get(literal, 0) + 1
    infix_entries: list[Entry] = []
    for glob, (prefix, *infixes) in literals_by_glob.items():
        infix = min(infixes, key=lambda literal: (literal_counts[literal], -len(literal)), default=b"")
        if infix and prefix_counts[prefix] > max(MAX_SHARED_PREFIX_COUNT, literal_counts[infix]):
            infix_entries.append((infix, encode_glob(glob)))
        else:
            prefix_entries.append((prefix, encode_glob(glob[len(prefix) :])))
    return sorted(prefix_entries), sorted(infix_entries)


def parse_glob(pattern: bytes) -> Glob:
    elements: list[Element] = []
    offset = 0
    while offset < len(pattern):
        byte, offset = pattern[offset], offset + 1
        if byte == CLASS_START:
            members, offset = parse_class(pattern, offset)
            elements.append(members)
        elif byte == ESCAPE:
            elements.append(pattern[offset] if offset < len(pattern) else frozenset())
            offset += 1
        else:
            elements.append(None if byte == STAR else ALL_BYTES if byte == ANY_BYTE else byte)
    return tuple(elements)


def parse_class(pattern: bytes, start: int) -> tuple[frozenset[int], int]:
    """Return the bytes of the class whose `[` precedes `start`, and its end offset. An unterminated class is empty."""
    is_negated = pattern[start : start + 1] in (b"!", b"^")
    offset = start + is_negated
    if (end := pattern.find(CLASS_END, offset + 1)) < 0:  # a `]` in the first position is a member
        return frozenset(), len(pattern)
    members: set[int] = set()
    while offset < end:
        last_offset = offset + 2 if pattern[offset + 1] == RANGE_SEPARATOR and offset + 2 < end else offset
        members.update(range(pattern[offset], pattern[last_offset] + 1))
        offset = last_offset + 1
    return ALL_BYTES - members if is_negated else frozenset(members), end + 1


def expand_classes(glob: Glob) -> list[Glob]:
    """Return up to MAX_EXPANSION globs that are together equivalent to `glob`, with literal bytes for its classes."""
    expansions = [glob]
    for index, element in enumerate(glob):
        if isinstance(element, frozenset) and len(expansions) * len(element) <= MAX_EXPANSION:
            expansions = [(*other[:index], byte, *other[index + 1 :]) for other in expansions for byte in element]
    return expansions


def list_literal_strings(glob: Glob) -> list[bytes]:
    """Return the literal prefix of `glob`, which may be empty, followed by its other runs of literal bytes."""
    prefix, *infixes = bytes([element if isinstance(element, int) else 0 for element in glob]).split(b"\0")
    return [prefix, *filter(None, infixes)]


def encode_glob(glob: Glob) -> bytes:
    text = bytearray()
    for element in glob:
        if isinstance(element, int):
            text.extend((ESCAPE, element) if element in SPECIAL_BYTES else (element,))
        elif element is None or element is ALL_BYTES:
            text.append(STAR if element is None else ANY_BYTE)
        else:
            text.append(CLASS_START)
            text += sum([1 << byte for byte in element]).to_bytes(CLASS_SIZE, "little")
    return bytes(text)
