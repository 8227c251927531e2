"""Decodes the tables that dyld reads: classic fixups, chained fixups and the export trie."""

import struct
from enum import IntEnum
from typing import NamedTuple

from testkit.structure.image import (
    LC_DYLD_CHAINED_FIXUPS,
    LC_DYLD_EXPORTS_TRIE,
    LC_DYLD_INFO_ONLY,
    WEAK_LOOKUP_ORDINAL,
    ByteReader,
    MalformedError,
    read_string_at,
    sign_extend,
)
from testkit.structure.signing import AUTH_BIT, SCHEMA_SHIFT, decode_schema

REBASE, BIND, WEAK_BIND, LAZY_BIND, EXPORTS = range(5)  # the indexes of the tables in dyld_info_command
OPCODE_MASK, IMMEDIATE_MASK = 0xF0, 0x0F
BIND_SYMBOL_FLAGS_WEAK_IMPORT, BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION = 0x1, 0x8
DYLD_CHAINED_IMPORT, DYLD_CHAINED_IMPORT_ADDEND, DYLD_CHAINED_IMPORT_ADDEND64 = 1, 2, 3
CHAINED_IMPORT_STRUCTS = {
    DYLD_CHAINED_IMPORT: "<I",
    DYLD_CHAINED_IMPORT_ADDEND: "<Ii",
    DYLD_CHAINED_IMPORT_ADDEND64: "<Qq",
}
PLAIN_POINTER_FORMATS = DYLD_CHAINED_PTR_64, DYLD_CHAINED_PTR_32, DYLD_CHAINED_PTR_64_OFFSET = 2, 3, 6
DYLD_CHAINED_PTR_ARM64E, DYLD_CHAINED_PTR_ARM64E_USERLAND, DYLD_CHAINED_PTR_ARM64E_USERLAND24 = 1, 9, 12
ARM64E_POINTER_FORMATS = DYLD_CHAINED_PTR_ARM64E, DYLD_CHAINED_PTR_ARM64E_USERLAND, DYLD_CHAINED_PTR_ARM64E_USERLAND24
DYLD_CHAINED_PTR_START_NONE, DYLD_CHAINED_PTR_START_MULTI, DYLD_CHAINED_PTR_START_LAST = 0xFFFF, 0x8000, 0x8000
CHAIN_STRIDE, ARM64E_CHAIN_STRIDE = 4, 8
BIND_SUBOPCODE_THREADED_APPLY = 1
EXPORT_KIND_MASK, EXPORT_KIND_ABSOLUTE, EXPORT_REEXPORT = 0x3, 0x2, 0x8


class RebaseOpcode(IntEnum):
    SET_TYPE_IMM = 0x10
    SET_SEGMENT_AND_OFFSET_ULEB = 0x20
    ADD_ADDR_ULEB = 0x30
    ADD_ADDR_IMM_SCALED = 0x40
    DO_REBASE_IMM_TIMES = 0x50
    DO_REBASE_ULEB_TIMES = 0x60
    DO_REBASE_ADD_ADDR_ULEB = 0x70
    DO_REBASE_ULEB_TIMES_SKIPPING_ULEB = 0x80


class BindOpcode(IntEnum):
    DONE = 0x00
    SET_DYLIB_ORDINAL_IMM = 0x10
    SET_DYLIB_ORDINAL_ULEB = 0x20
    SET_DYLIB_SPECIAL_IMM = 0x30
    SET_SYMBOL_TRAILING_FLAGS_IMM = 0x40
    SET_TYPE_IMM = 0x50
    SET_ADDEND_SLEB = 0x60
    SET_SEGMENT_AND_OFFSET_ULEB = 0x70
    ADD_ADDR_ULEB = 0x80
    DO_BIND = 0x90
    DO_BIND_ADD_ADDR_ULEB = 0xA0
    DO_BIND_ADD_ADDR_IMM_SCALED = 0xB0
    DO_BIND_ULEB_TIMES_SKIPPING_ULEB = 0xC0
    THREADED = 0xD0


class Import(NamedTuple):
    name: str
    library: str
    is_weak: bool
    addend: int

    def __str__(self):
        addend = f"{self.addend:+#x}" if self.addend else ""
        return f"{self.name}{addend} ({'weak, ' if self.is_weak else ''}{self.library})"


def _create_import(image, name, ordinal, weak_import_bit, addend):
    is_weak = bool(weak_import_bit) and ordinal != WEAK_LOOKUP_ORDINAL
    return Import(name, image.get_library_name(ordinal), is_weak, sign_extend(addend, 8 * image.pointer_size))


def open_dyld_info_table(image, table_index):
    """Return a ByteReader for the table `table_index` of LC_DYLD_INFO_ONLY. It is empty if there is no such command."""
    fields = image.read_command(LC_DYLD_INFO_ONLY, "<10I") or [0] * 10
    offset, size = fields[2 * table_index : 2 * table_index + 2]
    return ByteReader(image.file_contents[offset : offset + size])


def read_fixups(image):
    """Return a dictionary from each pointer's address to its value after loading: an address or an Import."""
    if payload := image.read_linkedit_data(LC_DYLD_CHAINED_FIXUPS):
        return dict(_decode_chained_fixups(image, payload))
    rebase_addresses = list(decode_rebases(image))
    values = {address: image.read_address(address) for address in rebase_addresses}
    if len(values) != len(rebase_addresses):
        raise MalformedError(f"the rebase table has {len(rebase_addresses)} entries for {len(values)} pointers")
    for table_index in (BIND, LAZY_BIND, WEAK_BIND):
        fixups = _run_bind_opcodes(image, table_index, open_dyld_info_table(image, table_index))
        values.update((address, value) for address, value in fixups if address is not None)
    return values


def has_threaded_binds(image):
    """Return whether the bind opcodes describe chains, as in an arm64e image without LC_DYLD_CHAINED_FIXUPS."""
    return open_dyld_info_table(image, BIND).buffer[:1] == bytes([BindOpcode.THREADED])


def read_signing_schemas(image, fixup_addresses):
    """Return a dictionary from the address of each signed pointer among `fixup_addresses` to its SigningSchema."""
    if not has_threaded_binds(image) and set(ARM64E_POINTER_FORMATS).isdisjoint(read_pointer_formats(image)):
        return {}
    pointers = ((address, image.read_integer(address, 8)) for address in fixup_addresses)
    return {address: decode_schema(bits >> SCHEMA_SHIFT) for address, bits in pointers if bits & AUTH_BIT}


def decode_rebases(image):
    """Yield the address of each pointer in the classic rebase table."""
    reader, address = open_dyld_info_table(image, REBASE), 0
    while reader.offset < len(reader.buffer) and (byte := reader.read_byte()):
        repeat_count, skip_size, immediate = 0, 0, byte & IMMEDIATE_MASK
        match byte & OPCODE_MASK:
            case RebaseOpcode.SET_TYPE_IMM:
                pass
            case RebaseOpcode.SET_SEGMENT_AND_OFFSET_ULEB:
                address = image.segments[immediate].start + reader.read_uleb()
            case RebaseOpcode.ADD_ADDR_ULEB:
                address += sign_extend(reader.read_uleb(), 64)
            case RebaseOpcode.ADD_ADDR_IMM_SCALED:
                address += immediate * image.pointer_size
            case RebaseOpcode.DO_REBASE_IMM_TIMES:
                repeat_count = immediate
            case RebaseOpcode.DO_REBASE_ULEB_TIMES:
                repeat_count = reader.read_uleb()
            case RebaseOpcode.DO_REBASE_ADD_ADDR_ULEB:
                repeat_count, skip_size = 1, reader.read_uleb()
            case RebaseOpcode.DO_REBASE_ULEB_TIMES_SKIPPING_ULEB:
                repeat_count, skip_size = reader.read_uleb(), reader.read_uleb()
            case _:
                raise MalformedError(f"unknown rebase opcode {byte:#x}")
        stride = image.pointer_size + skip_size
        yield from _expand_run(image, address, repeat_count, stride)
        address += repeat_count * stride


def _expand_run(image, address, repeat_count, stride):
    """Return `repeat_count` addresses that start at `address` and are `stride` bytes apart."""
    if repeat_count and not 0 <= address <= address + (repeat_count - 1) * stride < image.size:
        raise MalformedError(f"{repeat_count} fixups at {address:#x} with stride {stride} extend outside the image")
    return (address + index * stride for index in range(repeat_count))


def decode_binds(image, table_index, reader=None):
    """Yield (address, Import) for each bind in the table `table_index`, from the offset of `reader` if it is passed.

    For a strong definition that overrides weak definitions, yield (None, symbol name).
    """
    fixups = _run_bind_opcodes(image, table_index, reader or open_dyld_info_table(image, table_index))
    return ((address, value) for address, value in fixups if not isinstance(value, int))


def _run_bind_opcodes(image, table_index, reader):
    """Like `decode_binds`, but also yield (address, target) for each rebase in the chains of threaded binds."""
    name, flags, addend, address, threaded_imports = "", 0, 0, 0, None
    ordinal = WEAK_LOOKUP_ORDINAL if table_index == WEAK_BIND else 0
    while reader.offset < len(reader.buffer):
        byte = reader.read_byte()
        repeat_count, skip_size, immediate = 0, 0, byte & IMMEDIATE_MASK
        match byte & OPCODE_MASK:
            case BindOpcode.DONE:
                if table_index != LAZY_BIND:  # In the lazy bind table, DONE terminates each entry.
                    return
            case BindOpcode.SET_DYLIB_ORDINAL_IMM:
                ordinal = immediate
            case BindOpcode.SET_DYLIB_ORDINAL_ULEB:
                ordinal = reader.read_uleb()
            case BindOpcode.SET_DYLIB_SPECIAL_IMM:
                ordinal = sign_extend(immediate, 4)
            case BindOpcode.SET_SYMBOL_TRAILING_FLAGS_IMM:
                name, flags = reader.read_string(), immediate
                if flags & BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION:
                    yield None, name
            case BindOpcode.SET_TYPE_IMM:
                pass
            case BindOpcode.SET_ADDEND_SLEB:
                addend = reader.read_sleb()
            case BindOpcode.SET_SEGMENT_AND_OFFSET_ULEB:
                address = image.segments[immediate].start + reader.read_uleb()
            case BindOpcode.ADD_ADDR_ULEB:
                address += sign_extend(reader.read_uleb(), 64)
            case BindOpcode.DO_BIND:
                repeat_count = 1
            case BindOpcode.DO_BIND_ADD_ADDR_ULEB:
                repeat_count, skip_size = 1, sign_extend(reader.read_uleb(), 64)
            case BindOpcode.DO_BIND_ADD_ADDR_IMM_SCALED:
                repeat_count, skip_size = 1, immediate * image.pointer_size
            case BindOpcode.DO_BIND_ULEB_TIMES_SKIPPING_ULEB:
                repeat_count, skip_size = reader.read_uleb(), reader.read_uleb()
            case BindOpcode.THREADED if immediate == BIND_SUBOPCODE_THREADED_APPLY:
                yield from _decode_chain(image, address, image.size, DYLD_CHAINED_PTR_ARM64E, 0, threaded_imports)
            case BindOpcode.THREADED:
                _import_count, threaded_imports = reader.read_uleb(), []
            case _:
                raise MalformedError(f"unknown bind opcode {byte:#x}")
        if not repeat_count:
            continue
        imported = _create_import(image, name, ordinal, flags & BIND_SYMBOL_FLAGS_WEAK_IMPORT, addend)
        if threaded_imports is not None:
            threaded_imports.append(imported)
        else:
            stride = image.pointer_size + skip_size
            yield from ((slot, imported) for slot in _expand_run(image, address, repeat_count, stride))
            address += repeat_count * stride


def read_imports_format(image):
    """Return the imports_format of LC_DYLD_CHAINED_FIXUPS, or 0 if there is no such command."""
    return int.from_bytes(image.read_linkedit_data(LC_DYLD_CHAINED_FIXUPS)[20:24], "little")


def _decode_chained_imports(image, payload):
    _, _, imports_offset, symbols_offset, import_count, import_format = struct.unpack_from("<6I", payload)
    reader = ByteReader(payload, imports_offset)
    for _ in range(import_count):
        bits, *optional_addend = reader.read_struct(CHAINED_IMPORT_STRUCTS[import_format])
        is_64_bit = import_format == DYLD_CHAINED_IMPORT_ADDEND64
        ordinal_width, name_offset = (16, bits >> 32) if is_64_bit else (8, bits >> 9)
        ordinal = bits & (1 << ordinal_width) - 1
        if ordinal > (1 << ordinal_width) - 16:  # The 15 highest values are the negative special ordinals.
            ordinal = sign_extend(ordinal, ordinal_width)
        name = read_string_at(payload, symbols_offset + name_offset)
        yield _create_import(image, name, ordinal, bits >> ordinal_width & 1, sum(optional_addend))


def read_starts_offsets(payload):
    """Return the offset in `payload` of each segment's dyld_chained_starts_in_segment, or 0 if it has no chains."""
    (starts_offset,) = struct.unpack_from("<I", payload, 4)
    reader = ByteReader(payload, starts_offset)
    (segment_count,) = reader.read_struct("<I")
    return [offset and starts_offset + offset for offset in reader.read_struct(f"<{segment_count}I")]


def _iterate_segment_starts(image, payload):
    """Yield each segment that has chains, and a reader at its dyld_chained_starts_in_segment in `payload`."""
    for segment_index, offset in enumerate(read_starts_offsets(payload)):
        if offset:
            yield image.segments[segment_index], ByteReader(payload, offset)


def read_pointer_formats(image):
    payload = image.read_linkedit_data(LC_DYLD_CHAINED_FIXUPS)
    return {reader.read_struct("<6xH")[0] for _, reader in _iterate_segment_starts(image, payload)} if payload else ()


def _decode_chained_fixups(image, payload):
    """Yield (address, value) for each fixup in `payload`, the data of LC_DYLD_CHAINED_FIXUPS."""
    imports = list(_decode_chained_imports(image, payload))
    for segment, reader in _iterate_segment_starts(image, payload):
        _, page_size, pointer_format, segment_offset, max_pointer, page_count = reader.read_struct("<IHHQIH")
        if segment_offset != segment.start or pointer_format not in PLAIN_POINTER_FORMATS + ARM64E_POINTER_FORMATS:
            raise MalformedError(
                f"chained fixups of {segment.name}: invalid segment_offset {segment_offset:#x} "
                f"or pointer_format {pointer_format}"
            )
        for page_index in range(page_count):
            page_start = segment_offset + page_index * page_size
            for chain_offset in _iterate_chain_offsets(reader, page_index):
                chain = page_start + chain_offset, page_start + page_size
                yield from _decode_chain(image, *chain, pointer_format, max_pointer, imports)


def _iterate_chain_offsets(reader, page_index):
    """Yield the offset of each chain of a page. `reader` is at the page_start array of the page's segment."""
    (start,) = struct.unpack_from("<H", reader.buffer, reader.offset + 2 * page_index)
    if start == DYLD_CHAINED_PTR_START_NONE:
        return
    if not start & DYLD_CHAINED_PTR_START_MULTI:
        yield start
        return
    list_reader, entry = ByteReader(reader.buffer, reader.offset + 2 * (start & ~DYLD_CHAINED_PTR_START_MULTI)), 0
    while not entry & DYLD_CHAINED_PTR_START_LAST:
        (entry,) = list_reader.read_struct("<H")
        yield entry & ~DYLD_CHAINED_PTR_START_LAST


def _add_addend(imported, addend):
    return imported._replace(addend=imported.addend + addend) if addend else imported


def _decode_pointer_64(image, address, pointer_format, imports):
    """Return the value and the `next` field of a dyld_chained_ptr_64_bind or a dyld_chained_ptr_64_rebase."""
    bits = image.read_integer(address, 8)
    if bits >> 63:
        return _add_addend(imports[bits & 0xFFFFFF], bits >> 24 & 0xFF), bits >> 51 & 0xFFF
    high_byte, target = bits >> 36 & 0xFF, bits & (1 << 36) - 1
    return (high_byte << 56) + target - (image.base if pointer_format == DYLD_CHAINED_PTR_64 else 0), bits >> 51 & 0xFFF


def _decode_pointer_arm64e(image, address, pointer_format, imports):
    """Return the value and the `next` field of any of the four kinds of dyld_chained_ptr_arm64e."""
    bits = image.read_integer(address, 8)
    is_bind, stride_count = bits >> 62 & 1, bits >> 51 & 0x7FF
    if is_bind:
        index = bits & (0xFFFFFF if pointer_format == DYLD_CHAINED_PTR_ARM64E_USERLAND24 else 0xFFFF)
        return _add_addend(imports[index], 0 if bits & AUTH_BIT else sign_extend(bits >> 32, 19)), stride_count
    if bits & AUTH_BIT:
        return bits & 0xFFFFFFFF, stride_count
    high_byte, target = bits >> 43 & 0xFF, bits & (1 << 43) - 1
    return (high_byte << 56) + target - (image.base if pointer_format == DYLD_CHAINED_PTR_ARM64E else 0), stride_count


def _decode_pointer_32(image, address, max_pointer, imports):
    """Return the value and the `next` field of a dyld_chained_ptr_32_bind or a dyld_chained_ptr_32_rebase.

    A target above `max_pointer` encodes an integer that only continues the chain. Its value is restored in the image's
    memory, and None is returned for it.
    """
    bits = image.read_integer(address)
    target, stride_count = bits & 0x3FFFFFF, bits >> 26 & 0x1F
    if bits >> 31:
        return _add_addend(imports[bits & 0xFFFFF], bits >> 20 & 0x3F), stride_count
    if target <= max_pointer:
        return target - image.base, stride_count
    struct.pack_into("<i", image.memory, address, target - (0x4000000 + max_pointer) // 2)
    return None, stride_count


def _decode_chain(image, address, page_end, pointer_format, max_pointer, imports):
    is_arm64e_format = pointer_format in ARM64E_POINTER_FORMATS
    while address < page_end:
        if is_arm64e_format:
            value, stride_count = _decode_pointer_arm64e(image, address, pointer_format, imports)
        elif pointer_format == DYLD_CHAINED_PTR_32:
            value, stride_count = _decode_pointer_32(image, address, max_pointer, imports)
        else:
            value, stride_count = _decode_pointer_64(image, address, pointer_format, imports)
        if value is not None:
            yield address, value
        if not stride_count:
            return
        address += (ARM64E_CHAIN_STRIDE if is_arm64e_format else CHAIN_STRIDE) * stride_count
    raise MalformedError(f"a fixup chain continues at {address:#x}, past the end of its page at {page_end:#x}")


def read_exports(image):
    """Return a dictionary from each exported name to (flags, value).

    The value is an address, or a description for an absolute or re-exported symbol.
    """
    trie = image.read_linkedit_data(LC_DYLD_EXPORTS_TRIE) or open_dyld_info_table(image, EXPORTS).buffer
    exports, visited_offsets = {}, set()
    worklist = [("", 0)] if trie else []
    while worklist:
        prefix, node_offset = worklist.pop()
        if node_offset in visited_offsets:
            raise MalformedError(f"the export trie has several edges to the node at offset {node_offset:#x}")
        visited_offsets.add(node_offset)
        reader = ByteReader(trie, node_offset)
        if terminal_size := reader.read_uleb():
            exports[prefix] = _decode_export(image, prefix, ByteReader(trie, reader.offset))
        reader.offset += terminal_size
        edges = [(reader.read_string(), reader.read_uleb()) for _ in range(reader.read_byte())]
        if len({label[:1] for label, _ in edges}) != len(edges):
            raise MalformedError(f"two edges of the export trie node {prefix!r} start with the same character")
        worklist += [(prefix + label, child_offset) for label, child_offset in edges]
    return exports


def _decode_export(image, name, reader):
    flags, value = reader.read_uleb(), reader.read_uleb()
    if flags & EXPORT_REEXPORT:
        return flags, f"{reader.read_string() or name} of {image.get_library_name(value)}"
    return flags, f"absolute {value:#x}" if flags & EXPORT_KIND_MASK == EXPORT_KIND_ABSOLUTE else value
