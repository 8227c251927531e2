"""Decodes and encodes the probe and descriptor sections that `clang -fpseudo-probe-for-profiling` emits.

The probe section is a sequence of inline trees. A node contains a function's GUID, its probes, and a child for each
function inlined into it, labeled with the index of the call probe that it replaced. A probe's address is a delta from
the previous probe's. The first delta of a tree is relative to the symbol that has the root's GUID, unless a sentinel
probe names another symbol.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u8s, allocate_u32s, allocate_u64s
from probelink.columns.leb128 import (
    Cursor,
    consume_bytes,
    read_byte,
    read_sleb,
    read_uleb,
    read_word,
    write_sleb,
    write_uleb,
)
from probelink.columns.types import MASK32, MASK64, Bytes, I32s, I64s, U8s, U32s, U64s, i64, u64
from probelink.columns.unaligned import load_bits64, store64, to_signed64
from probelink.errors import FormatError

__all__ = ["ProbeTable", "decode_descriptors", "decode_probes", "encode_descriptors", "encode_probes"]

PROBE_SECTION_NAMES = {"elf": ".pseudo_probe", "macho": "__probes"}
DESCRIPTOR_SECTION_NAMES = {"elf": ".pseudo_probe_desc", "macho": "__probe_descs"}

# A probe's flags byte: its type, its attributes and its address encoding.
TYPE_MASK = 0x0F
BLOCK = 0
INDIRECT_CALL = 1
DIRECT_CALL = 2
RESERVED = 0x10
SENTINEL = 0x20
HAS_DISCRIMINATOR = 0x40
ADDRESS_DELTA = 0x80

ENTRY_PROBE_INDEX = 1  # the probe of a function's entry block
NO_PARENT = -1
NO_ADDRESS = -1
MAX_INLINE_DEPTH = 250

# Encoded sizes, in bytes.
GUID_SIZE = 8
CHECKSUM_SIZE = 8
MIN_NODE_SIZE = 10
MAX_NODE_SIZE = 33  # includes the sentinel that the encoder may add
MIN_PROBE_SIZE = 3
MAX_PROBE_SIZE = 21
MAX_DESCRIPTOR_HEADER_SIZE = 26

LEB128_CONTINUATION_BIT = 0x80
LEB128_NEGATIVE_PADDING = 0x7F

type DescriptorRecord = tuple[int, int, bytes]  # GUID, CFG checksum, function name


@cython.final
@cython.cclass
class ProbeTable:
    """The nodes of a probe section in encoding order (preorder), and their probes, including sentinels."""

    # True for the encoding before LLVM 16, which has absolute addresses and deltas that continue across trees.
    has_absolute_addresses: bool

    node_count: i64
    guid: U64s
    original_guid: U64s  # the decoded GUID, which identifies the base symbol of a tree without a sentinel
    parent: I32s
    call_site_index: U32s  # the index of the call probe in the parent
    child_count: U32s
    offset: I64s  # the node's offset in the section; an extra entry marks the end of the last node
    first_probe: I32s  # an extra entry marks the end of the last node's probes

    probe_count: i64
    node: I32s
    index: U32s
    flags: U8s
    operand: I64s  # depending on `flags`: an address delta, a sentinel's symbol GUID, or an absolute address
    operand_size: U8s  # preserves the padding that the assembler adds to a delta that shrank during relaxation
    discriminator: U32s

    def __init__(self, section_size: int) -> None:
        self.has_absolute_addresses = False

        node_capacity = section_size // MIN_NODE_SIZE + 2
        self.node_count = 0
        self.guid = allocate_u64s(node_capacity)
        self.original_guid = allocate_u64s(node_capacity)
        self.parent = allocate_i32s(node_capacity)
        self.call_site_index = allocate_u32s(node_capacity)
        self.child_count = allocate_u32s(node_capacity)
        self.offset = allocate_i64s(node_capacity)
        self.first_probe = allocate_i32s(node_capacity)

        probe_capacity = section_size // MIN_PROBE_SIZE + 1
        self.probe_count = 0
        self.node = allocate_i32s(probe_capacity)
        self.index = allocate_u32s(probe_capacity)
        self.flags = allocate_u8s(probe_capacity)
        self.operand = allocate_i64s(probe_capacity)
        self.operand_size = allocate_u8s(probe_capacity)
        self.discriminator = allocate_u32s(probe_capacity)

    def list_trees(self) -> list[range]:
        """Return the range of nodes of each inline tree."""
        roots = [node for node in range(self.node_count) if self.parent[node] == NO_PARENT] + [self.node_count]
        return [range(roots[tree], roots[tree + 1]) for tree in range(len(roots) - 1)]


@cython.cfunc
@cython.nogil
def raise_uleb32_overflow(value: u64) -> None:
    raise FormatError(f"the count or index {value} does not fit in 32 bits")


@cython.cfunc
@cython.inline
@cython.nogil
def read_uleb32(cursor: Cursor) -> i64:
    value: i64 = read_uleb(cursor)
    if not 0 <= value <= MASK32:
        raise_uleb32_overflow(value & MASK64)
    return value


@cython.cfunc
@cython.nogil
def raise_unknown_probe_type(probe_type: i64) -> None:
    raise FormatError(f"unknown probe type {probe_type}")


@cython.cfunc
@cython.nogil
def read_probe(table: ProbeTable, cursor: Cursor, node: i64) -> None:
    probe: i64 = table.probe_count
    table.node[probe] = node
    table.index[probe] = read_uleb32(cursor)
    flags: i64 = read_byte(cursor)
    if flags & TYPE_MASK > DIRECT_CALL:
        raise_unknown_probe_type(flags & TYPE_MASK)
    operand_offset: i64 = cursor.offset
    table.flags[probe] = flags
    table.operand[probe] = read_sleb(cursor) if flags & ADDRESS_DELTA else read_word(cursor, GUID_SIZE)
    table.operand_size[probe] = cursor.offset - operand_offset
    table.discriminator[probe] = read_uleb32(cursor) if flags & HAS_DISCRIMINATOR else 0
    table.has_absolute_addresses |= not flags & (ADDRESS_DELTA | SENTINEL)
    table.probe_count += 1


@cython.cfunc
@cython.nogil
def raise_inline_depth_overflow(depth: i64) -> None:
    raise FormatError(f"inline depth {depth} exceeds the limit of {MAX_INLINE_DEPTH}")


@cython.cfunc
@cython.nogil
def read_node(table: ProbeTable, cursor: Cursor, parent: i64, depth: i64) -> None:
    if depth > MAX_INLINE_DEPTH:
        raise_inline_depth_overflow(depth)
    node: i64 = table.node_count
    table.node_count += 1
    table.parent[node], table.offset[node], table.first_probe[node] = parent, cursor.offset, table.probe_count
    table.call_site_index[node] = 0 if parent == NO_PARENT else read_uleb32(cursor)
    table.guid[node] = load_bits64(cursor.data, consume_bytes(cursor, GUID_SIZE))
    table.original_guid[node] = table.guid[node]
    probe_count: i64 = read_uleb32(cursor)
    table.child_count[node] = read_uleb32(cursor)
    for _ in range(probe_count):
        read_probe(table, cursor, node)
    for _ in range(table.child_count[node]):
        read_node(table, cursor, node, depth + 1)


def decode_probes(data: Bytes) -> ProbeTable:
    """Decode the probe section whose contents are `data`."""
    table: ProbeTable = ProbeTable(len(data))
    cursor: Cursor = Cursor(data)
    try:
        while cursor.offset < cursor.end:
            read_node(table, cursor, NO_PARENT, 0)
    except (EOFError, FormatError) as error:
        cause = error if isinstance(error, FormatError) else f"an inline tree exceeds the section size {cursor.end:#x}"
        raise FormatError(f"corrupt probe section: {cause}, at offset {cursor.offset:#x}") from None
    table.offset[table.node_count], table.first_probe[table.node_count] = cursor.end, table.probe_count
    return table


@cython.cfunc
@cython.nogil
def has_leading_sentinel(table: ProbeTable, node: i64) -> bool:
    probe: i64 = table.first_probe[node]
    return probe < table.first_probe[node + 1] and table.flags[probe] & (SENTINEL | ADDRESS_DELTA) == SENTINEL


def get_symbol_guid(table: ProbeTable, root: i64) -> int:
    """Return the GUID of the symbol whose code the inline tree at node `root` describes."""
    if has_leading_sentinel(table, root):
        return table.operand[table.first_probe[root]] & MASK64
    return table.original_guid[root]


@cython.cfunc
@cython.nogil
def write_probe(table: ProbeTable, probe: i64, buffer: U8s, offset: i64) -> i64:
    """Encode `probe` at `offset` in `buffer`, and return the end offset."""
    offset = write_uleb(buffer, offset, table.index[probe])
    buffer[offset] = table.flags[probe]
    offset += 1
    if table.flags[probe] & ADDRESS_DELTA:
        padded_end: i64 = offset + table.operand_size[probe]
        offset = write_sleb(buffer, offset, table.operand[probe])
        while offset < padded_end:
            buffer[offset - 1] |= LEB128_CONTINUATION_BIT
            buffer[offset] = LEB128_NEGATIVE_PADDING if table.operand[probe] < 0 else 0
            offset += 1
    else:
        store64(buffer, offset, table.operand[probe])
        offset += GUID_SIZE
    if table.flags[probe] & HAS_DISCRIMINATOR:
        offset = write_uleb(buffer, offset, table.discriminator[probe])
    return offset


@cython.cfunc
@cython.nogil
def write_node(table: ProbeTable, node: i64, buffer: U8s, offset: i64) -> i64:
    """Encode `node` and its probes, without its children, at `offset` in `buffer`, and return the end offset."""
    is_root: bool = table.parent[node] == NO_PARENT
    has_new_guid: bool = is_root and table.guid[node] != table.original_guid[node]
    needs_sentinel: bool = has_new_guid and not table.has_absolute_addresses and not has_leading_sentinel(table, node)
    probe_count: i64 = table.first_probe[node + 1] - table.first_probe[node]
    if not is_root:
        offset = write_uleb(buffer, offset, table.call_site_index[node])
    store64(buffer, offset, to_signed64(table.guid[node]))
    offset = write_uleb(buffer, offset + GUID_SIZE, probe_count + 1 if needs_sentinel else probe_count)
    offset = write_uleb(buffer, offset, table.child_count[node])
    if needs_sentinel:
        offset = write_uleb(buffer, offset, 0)
        buffer[offset] = BLOCK | SENTINEL
        store64(buffer, offset + 1, to_signed64(table.original_guid[node]))
        offset += 1 + GUID_SIZE
    for probe in range(table.first_probe[node], table.first_probe[node + 1]):
        offset = write_probe(table, probe, buffer, offset)
    return offset


def encode_probes(table: ProbeTable) -> bytes:
    """Encode `table` as a probe section. A tree whose GUID changed gets a sentinel, which preserves its addresses."""
    buffer: U8s = allocate_u8s(table.node_count * MAX_NODE_SIZE + table.probe_count * MAX_PROBE_SIZE)
    offset: i64 = 0
    for node in range(table.node_count):
        offset = write_node(table, node, buffer, offset)
    return bytes(memoryview(buffer)[:offset])


def compute_probe_addresses(table: ProbeTable, tree_addresses: list[int], symbol_addresses: dict[int, int]) -> I64s:
    """Return the address of each probe, or NO_ADDRESS for a sentinel and for a probe whose base symbol is missing.

    `tree_addresses` contains the address of each tree's symbol. `symbol_addresses` maps a GUID to its symbol's address,
    and resolves the sentinels that do not start a tree.
    """
    addresses: I64s = allocate_i64s(table.probe_count)
    address: i64 = NO_ADDRESS
    node: i64
    probe: i64
    remaining_tree_addresses = iter(tree_addresses)
    for node in range(table.node_count):
        is_root: bool = table.parent[node] == NO_PARENT
        if is_root and not table.has_absolute_addresses:
            address = next(remaining_tree_addresses)
        for probe in range(table.first_probe[node], table.first_probe[node + 1]):
            operand: u64 = table.operand[probe] & MASK64
            if table.flags[probe] & ADDRESS_DELTA:
                if address != NO_ADDRESS:
                    address = to_signed64(((address & MASK64) + operand) & MASK64)
            elif not table.flags[probe] & SENTINEL:
                address = table.operand[probe]
            elif not (is_root and probe == table.first_probe[node]):
                address = symbol_addresses.get(operand, NO_ADDRESS)
            addresses[probe] = NO_ADDRESS if table.flags[probe] & SENTINEL else address
    return addresses


def decode_descriptors(data: Bytes) -> list[DescriptorRecord]:
    """Return the GUID, CFG checksum and name of each function in the descriptor section whose contents are `data`."""
    cursor: Cursor = Cursor(data)
    view, descriptors = memoryview(data), []
    try:
        while cursor.offset < cursor.end:
            guid: u64 = load_bits64(data, consume_bytes(cursor, GUID_SIZE))
            checksum: u64 = load_bits64(data, consume_bytes(cursor, CHECKSUM_SIZE))
            name_offset: i64 = consume_bytes(cursor, read_uleb32(cursor))
            descriptors.append((guid, checksum, bytes(view[name_offset : cursor.offset])))
    except EOFError, FormatError:
        cause = f"a record exceeds the section size {cursor.end:#x}"
        raise FormatError(f"corrupt descriptor section: {cause}, at offset {cursor.offset:#x}") from None
    return descriptors


def encode_descriptors(descriptors: list[DescriptorRecord]) -> bytes:
    """Encode `descriptors` as a descriptor section."""
    header: U8s = allocate_u8s(MAX_DESCRIPTOR_HEADER_SIZE)
    view, records = memoryview(header), []
    for guid, checksum, name in descriptors:
        store64(header, 0, to_signed64(guid))
        store64(header, GUID_SIZE, to_signed64(checksum))
        header_size: i64 = write_uleb(header, GUID_SIZE + CHECKSUM_SIZE, len(name))
        records.append(bytes(view[:header_size]) + name)
    return b"".join(records)
