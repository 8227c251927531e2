"""Functions that each inject one fault into a valid image, with the finding that the fault must cause."""

import struct
from collections.abc import Callable
from typing import NamedTuple

from tests.check.editor import create_universal_file

MH_DYLDLINK, MH_PIE, MH_HAS_TLV_DESCRIPTORS, MH_DYLIB_IN_CACHE = 0x4, 0x200000, 0x800000, 0x80000000
SG_READ_ONLY = 0x10
PLATFORM_IOS, PLATFORM_MACCATALYST, PLATFORM_DRIVERKIT = 2, 6, 10


class Fault(NamedTuple):
    rule: str
    sample_name: str
    message_part: str
    severity: str
    inject: Callable  # edits an Editor, and may return the contents of the file


FAULTS = {}


def register_fault(rule, sample_name, message_part, severity="error"):
    def register(function):
        FAULTS[f"{function.__name__}-{sample_name}"] = Fault(rule, sample_name, message_part, severity, function)
        return function

    return register


def register_field_fault(rule, sample_name, message_part, record_name, severity="error", **values):
    """Register a fault that sets fields of the header, or of a command, a segment or a section with `record_name`.

    A value that is a function maps the field's old value to the new one.
    """

    def set_fields(image):
        if record_name.startswith("__"):
            record = image.get_segment(record_name) if record_name.isupper() else image.get_section(record_name)
        else:
            record = image.header if record_name == "header" else image.get_command(record_name)
        for name, value in values.items():
            record.set_fields(**{name: value(getattr(record, name)) if callable(value) else value})

    fault_name = f"{rule}-{record_name}-{'-'.join(values)}-{sample_name}"
    assert fault_name not in FAULTS
    FAULTS[fault_name] = Fault(rule, sample_name, message_part, severity, set_fields)


def add(addend):
    return lambda value: value + addend


# The header and the load commands

register_field_fault("lazy-load", "classic", "lazy load record is out of bounds", "FUNCTION_STARTS", cmd=0x3A)
register_field_fault("file-type", "classic", "filetype 13", "header", filetype=13)
register_field_fault("file-type", "classic", "MH_DYLIB_IN_CACHE", "header", flags=add(MH_DYLIB_IN_CACHE))
register_field_fault("command-format", "classic", "cmdsize 4 is below 8", "UUID", cmdsize=4)
register_field_fault("command-format", "classic", "cmdsize is 32, not 40", "BUILD_VERSION", ntools=2)
register_field_fault("command-format", "classic", "offset 200", "LOAD_DYLIB", dataoff=200)
register_field_fault("command-format", "classic", "invalid in a 64-bit image", "__PAGEZERO", cmd=1)
register_field_fault("unknown-command", "classic", "0x80000077", "FUNCTION_STARTS", cmd=0x80000077)
register_field_fault("platform", "classic", "unknown: 99", "BUILD_VERSION", platform=99)
register_field_fault("entry-command", "classic", "DriverKit", "BUILD_VERSION", platform=PLATFORM_DRIVERKIT)
register_field_fault("entry-address", "classic", "0x100002000", "MAIN", entryoff=0x2000)
register_field_fault("install-name", "dylib", "requires 0 LC_ID_DYLIB", "header", filetype=8)
register_field_fault("pie", "chained", "MH_PIE", "header", flags=add(-MH_PIE))
register_field_fault("page-zero", "ios", "0x4000, and arm64 requires 0x100000000", "__PAGEZERO", vmsize=0x4000)
register_field_fault("page-zero", "classic", "size 0x0", "__PAGEZERO", vmsize=0)
register_field_fault("encryption-range", "ios", "is not within __TEXT", "ENCRYPTION_INFO_64", datasize=add(0x4000))
register_field_fault("encrypted-log-strings", "ios", "range 0x4000", "__cstring", "warning", name=b"__oslogstring")


@register_fault("platform-conflict", "dylib", "macos, ios")
def add_ios_platform(image):
    image.add_command("BUILD_VERSION", struct.pack("<4I", PLATFORM_IOS, 17 << 16, 26 << 16, 0))


@register_fault("version-command-count", "chained", "2 version commands: macos, maccatalyst")
def add_catalyst_platform(image):
    image.add_command("BUILD_VERSION", struct.pack("<4I", PLATFORM_MACCATALYST, 17 << 16, 26 << 16, 0))


@register_fault("simulator-platform", "simulator", "means a device")
def use_version_min_command(image):
    image.remove_command("BUILD_VERSION")
    image.add_command("VERSION_MIN_IPHONEOS", struct.pack("<2I", 12 << 16, 26 << 16))


@register_fault("uuid", "classic", "0 LC_UUID")
def remove_uuid(image):
    image.remove_command("UUID")


@register_fault("uuid", "old", "2 LC_UUID")
def duplicate_uuid(image):
    image.duplicate_command("UUID")


@register_fault("no-dylib", "chained", "macos SDK 26.0")
def remove_libsystem(image):
    image.remove_command("LOAD_DYLIB")


@register_fault("duplicate-dylib", "chained", "/usr/lib/libSystem.B.dylib")
@register_fault("duplicate-dylib", "old", "/usr/lib/libSystem.B.dylib", "warning")
def duplicate_libsystem(image):
    image.duplicate_command("LOAD_DYLIB")


@register_fault("duplicate-rpath", "chained", "2 load commands name /first")
@register_fault("duplicate-rpath", "old", "2 load commands name /first", "warning")
def duplicate_rpath(image):
    image.replace_bytes(b"/other", b"/first")


@register_fault("dylinker", "classic", "/opt/lib/dyld")
def rename_dylinker(image):
    image.replace_bytes(b"/usr/lib/dyld", b"/opt")


@register_fault("static-executable", "chained", "MH_DYLDLINK")
def remove_dylinker(image):
    image.remove_command("LOAD_DYLINKER")
    image.header.add_to_field("flags", -MH_DYLDLINK)


@register_fault("entry-command", "classic", "has 0 LC_MAIN")
def remove_entry_point(image):
    image.remove_command("MAIN")


@register_fault("entry-command", "classic", "invalid flavor 9")
def use_unknown_thread_state(image):
    image.remove_command("MAIN")
    image.add_command("UNIXTHREAD", struct.pack("<2I", 9, 42) + bytes(168))


# Universal files


@register_fault("universal-header", "chained", "several slices: arm64, arm64")
def duplicate_slice(image):
    return create_universal_file(image.data, image.data)


@register_fault("universal-header", "chained", "extends past the end")
def truncate_slice(image):
    return create_universal_file(image.data)[:0x5000]


@register_fault("universal-header", "classic", "x86_64 slice as arm64")
def change_slice_cpu(image):
    contents = create_universal_file(image.data)
    return contents[:8] + struct.pack(">2I", 0x0100000C, 0) + contents[16:]


@register_fault("slice-alignment", "chained", "offset 0x1000")
def misalign_slice(image):
    return create_universal_file(image.data, alignment=0x1000)


# Segments and sections

register_field_fault("segment-bounds", "classic", "__LINKEDIT ends at offset", "__LINKEDIT", filesize=add(8))
register_field_fault("segment-bounds", "classic", "above its vmsize 0x800", "__DATA", vmsize=0x800)
register_field_fault("segment-bounds", "classic", "beyond the address space", "__LINKEDIT", vmsize=(1 << 64) - 1)
register_field_fault("text-segment", "classic", "no __TEXT", "__TEXT", name=b"__CODE")
register_field_fault("segment-overlap", "classic", "in memory", "__DATA_CONST", vmsize=0x2000)
register_field_fault("segment-overlap", "classic", "in the file", "__DATA", fileoff=0x1000)
register_field_fault("section-bounds", "classic", "__DATA,__common", "__common", size=0x2000)
register_field_fault("section-overlap", "classic", "the load command table", "__text", addr=0x100000100)
register_field_fault("duplicate-segment", "classic", "named __DATA", "__DATA_CONST", name=b"__DATA")
register_field_fault("segment-alignment", "chained", "page size of arm64", "__LINKEDIT", vmaddr=add(0x1000))
register_field_fault("segment-protection", "classic", "rwx, not r-x", "__TEXT", initprot=7, maxprot=7)
register_field_fault("segment-protection", "dylib", "rw-, not r--", "__LINKEDIT", initprot=3, maxprot=3)
register_field_fault("segment-protection", "old", "0xb, not rw-", "__DATA", initprot=11)
register_field_fault("maximum-protection", "chained", "rw-, beyond maxprot r--", "__DATA", maxprot=1)
register_field_fault("maximum-protection", "dylib", "beyond maxprot r--", "__DATA", "warning", maxprot=1)
register_field_fault("read-only-flag", "dylib", "without SG_READ_ONLY", "__DATA_CONST", flags=0)
register_field_fault("read-only-flag", "chained", "__DATA_CONST, __DATA", "__DATA", flags=SG_READ_ONLY)
register_field_fault("code-protection", "chained", "initprot rw-", "__data", flags=0x80000400)


@register_fault("segment-order", "classic", "lower fileoff 0x1000")
def swap_segment_contents(image):
    image.data[0x1000:0x3000] = image.data[0x2000:0x3000] + image.data[0x1000:0x2000]
    image.get_segment("__DATA_CONST").set_fields(fileoff=0x2000)
    image.get_segment("__DATA").set_fields(fileoff=0x1000)


@register_fault("header-padding", "classic", "32 bytes follow the load commands", "warning")
def move_padding_to_end_of_text(image):
    image.get_section("__cstring").set_fields(addr=0x100000000 + 32 + image.header.sizeofcmds + 32)
    image.get_section("__eh_frame").add_to_field("size", -64)
    image.get_section("__unwind_info").set_fields(name=b"__unused")


# __LINKEDIT

register_field_fault("linkedit-bounds", "classic", "the string pool", "SYMTAB", strsize=add(8))
register_field_fault("linkedit-bounds", "old", "no __LINKEDIT", "__LINKEDIT", name=b"__TABLES")
register_field_fault("linkedit-overlap", "classic", "before the function starts", "FUNCTION_STARTS", datasize=add(8))
register_field_fault("linkedit-alignment", "classic", "function starts", "FUNCTION_STARTS", dataoff=add(4), datasize=4)
MISALIGNED_STRING_POOL = {"stroff": add(4), "strsize": add(-4)}
register_field_fault("string-pool-alignment", "dylib", "multiple of 8; if llvm", "SYMTAB", **MISALIGNED_STRING_POOL)
register_field_fault("string-pool-alignment", "classic", "link with -S", "SYMTAB", "warning", **MISALIGNED_STRING_POOL)
register_field_fault("symbol-ranges", "classic", "do not partition", "DYSYMTAB", nlocalsym=add(1))
register_field_fault("symbol-entry", "classic", "of 8 bytes of strings", "SYMTAB", "warning", strsize=8)


@register_fault("symbol-entry", "classic", "indirect symbol 0 has index 1000", "warning")
def corrupt_indirect_symbol(image):
    image.write_integer(image.get_command("DYSYMTAB").indirectsymoff, 1000)


@register_fault("linkedit-order", "classic", "but the image ends", "warning")
def append_data(image):
    image.data += b"appended"


@register_fault("linkedit-order", "classic", "follows the string pool", "warning")
def move_function_starts_to_end(image):
    image.get_command("FUNCTION_STARTS").set_fields(dataoff=len(image.data), datasize=8)
    image.get_segment("__LINKEDIT").add_to_field("filesize", 8)
    image.data += bytes(8)


@register_fault("mixed-fixups", "chained", "both LC_DYLD_CHAINED_FIXUPS and LC_DYLD_INFO_ONLY")
def add_dyld_info(image):
    image.add_command("DYLD_INFO_ONLY", bytes(40))


# Fixups. The rebase opcodes set the type (0x1N), set a segment and an offset (0x2N), and rebase N pointers (0x5N).

CLASSIC_REBASES = bytes([0x11, 0x22, 0x00, 0x51, 0x22, 0x10, 0x51])  # the personality pointer and the initializer


def register_rebase_fault(rule, message_part, opcodes):
    def inject(image):
        image.write_opcodes("rebase", CLASSIC_REBASES + bytes(opcodes))

    FAULTS[f"{rule}-rebase-{bytes(opcodes).hex()}"] = Fault(rule, "classic", message_part, "error", inject)


register_rebase_fault("fixup-format", "unknown opcode 0xf0", [0xF0])
register_rebase_fault("fixup-format", "segment index 9", [0x29, 0x00, 0x51])
register_rebase_fault("fixup-format", "offset 0x1000 is outside segment 3", [0x23, 0x80, 0x20, 0x51])
register_rebase_fault("fixup-format", "an operand extends past the end", [0x23, 0x80])
register_rebase_fault("fixup-segment", "0x100000040 is in a read-only", [0x21, 0x40, 0x51])
register_rebase_fault("fixup-segment", "the text fixup", [0x12, 0x21, 0x80, 0x1C, 0x51])
register_rebase_fault("fixup-overlap", "0x100001010", [0x22, 0x10, 0x51])
register_rebase_fault("fixup-overlap", "0x100001014", [0x22, 0x14, 0x51])
register_field_fault("chains-unsupported", "ios", "ios 13.0", "BUILD_VERSION", "warning", minos=13 << 16)


@register_fault("fixup-format", "classic", "more fixups than")
def bind_one_pointer_forever(image):
    maximum_count, minus_eight = b"\xff" * 9 + b"\x01", b"\xf8" + b"\xff" * 8 + b"\x01"
    image.write_opcodes("bind", b"\x11\x40_puts\0\x51\x73\x00\xc0" + maximum_count + minus_eight)


@register_fault("fixup-format", "classic", "precedes the opcode that sets its symbol name")
def bind_without_name(image):
    image.write_opcodes("bind", b"\x11\x51\x73\x00\x90")


@register_fault("bind-ordinal", "classic", "__tlv_bootstrap has library ordinal 5")
def change_bind_ordinal(image):
    start = image.get_command("DYLD_INFO_ONLY").bind_off
    assert image.data[start] == 0x11
    image.data[start] = 0x15


def get_chained_header(image):
    return image.get_record(image.get_command("DYLD_CHAINED_FIXUPS").dataoff, "chained_header")


def get_chain_starts(image, segment_index=2):
    table = get_chained_header(image).start + get_chained_header(image).starts_offset
    return image.get_record(table + image.read_integer(table + 4 + 4 * segment_index), "chain_starts")


@register_fault("bind-ordinal", "chained", "library ordinal -4")
def change_import_ordinal(image):
    image.data[get_chained_header(image).start + get_chained_header(image).imports_offset] = 0xFC


@register_fault("fixup-format", "chained", "imports_format 4")
def change_imports_format(image):
    get_chained_header(image).set_fields(imports_format=4)


@register_fault("fixup-format", "chained", "of 1 imports")
@register_fault("fixup-format", "arm64e-addresses", "of 1 imports")
def shorten_import_table(image):
    get_chained_header(image).set_fields(imports_count=1)


@register_fault("fixup-format", "chained", "pointer_format 3 is invalid")
def use_32_bit_pointer_format(image):
    get_chain_starts(image).set_fields(pointer_format=3)


@register_fault("fixup-format", "chained", "leaves its page")
def extend_chain_beyond_page(image):
    offset = image.get_section("__const").offset
    image.write_integer(offset, image.read_integer(offset, "<Q") | 0xFFF << 51, "<Q")


@register_fault("chain-starts", "chained", "differ")
def mix_page_sizes(image):
    get_chain_starts(image).set_fields(page_size=0x1000)


@register_fault("chain-starts", "chained", "segment_offset 0x0, not 0x4000")
def clear_segment_offset(image):
    get_chain_starts(image).set_fields(segment_offset=0)


@register_fault("chain-starts", "arm64e", "is for arm64e, not arm64")
def relabel_as_arm64(image):
    image.header.set_fields(cpusubtype=0)


# arm64e

register_field_fault("arm64e-abi", "arm64e", "ABI byte 0x00, not 0x80", "header", cpusubtype=2)
register_field_fault("arm64e-abi", "arm64e-addresses", "ios requires a versioned ABI", "header", cpusubtype=2)
register_field_fault("arm64e-abi", "arm64e-threaded", "ABI version 2", "header", "warning", cpusubtype=0x82000002)
register_field_fault("arm64e-simulator", "arm64e-threaded", "ios-simulator", "BUILD_VERSION", platform=7)
register_field_fault("arm64e-terminators", "arm64e-threaded", "__mod_init_func", "__mod_init_func", "warning", flags=10)


@register_fault("arm64e-abi", "arm64e", "ABI byte 0xc0")
def use_kernel_abi_in_universal_file(image):
    image.header.set_fields(cpusubtype=0xC0000002)
    return create_universal_file(image.build_contents())


@register_fault("arm64e-abi", "arm64e", "ABI byte 0x81", "warning")
@register_fault("arm64e-abi", "arm64e-addresses", "the highest for ios is 0", "warning")
def use_abi_version_1(image):
    image.header.set_fields(cpusubtype=0x81000002)


@register_fault("chains-unsupported", "arm64e-addresses", "ios 13.0", "warning")
def lower_minimum_version_to_ios_13(image):
    image.get_command("BUILD_VERSION").set_fields(minos=13 << 16)


@register_fault("arm64e-opcodes", "classic-arm64", "requires chains")
def relabel_as_arm64e(image):
    image.header.set_fields(cpusubtype=0x80000002)
    image.get_record(image.get_section("__unwind_info").offset, "unwind_header").set_fields(
        index_count=0, personality_count=0
    )


def flip_pointer_bits(image, offset, mask):
    image.write_integer(offset, image.read_integer(offset, "<Q") ^ mask, "<Q")


@register_fault("stub-signing", "arm64e", "but it has key DA, address diversity and discriminator 0x0")
@register_fault("stub-signing", "arm64e-threaded", "but it has key DA")
def change_key_of_stub_slot(image):
    flip_pointer_bits(image, image.get_section("__auth_got").offset, 1 << 50)


@register_fault("stub-signing", "arm64e-addresses", "but it has key IA, address diversity and discriminator 0x8000")
def change_discriminator_of_stub_slot(image):
    flip_pointer_bits(image, image.get_section("__auth_got").offset, 1 << 47)


@register_fault("stub-signing", "arm64e", "but it is not signed")
def remove_signature_of_stub_slot(image):
    flip_pointer_bits(image, image.get_section("__auth_got").offset, 1 << 63)


@register_fault("unwind-personality", "arm64e", "but it has key IA, no address diversity")
def remove_address_diversity_of_personality(image):
    header = image.get_record(image.get_section("__unwind_info").offset, "unwind_header")
    flip_pointer_bits(image, image.read_integer(header.start + header.personalities), 1 << 48)


# Exports


def write_export_trie(image, trie):
    image.write_bytes(image.get_command("DYLD_EXPORTS_TRIE").dataoff, trie)


def write_single_export(image, terminal):
    write_export_trie(image, b"\0\1_name\0\x09" + bytes([len(terminal), *terminal, 0]))


@register_fault("export-format", "dylib", "has a loop")
def make_trie_cyclic(image):
    write_export_trie(image, b"\0\1_\0\0")


@register_fault("export-format", "dylib", "_name has unknown flags 0x40")
def set_unknown_export_flag(image):
    write_single_export(image, [0x40, 0x10])


@register_fault("export-address", "dylib", "_name has offset 0x200000")
def move_export_outside_image(image):
    write_single_export(image, [0, 0x80, 0x80, 0x80, 0x01])


@register_fault("export-ordinal", "dylib", "_name has library ordinal 3")
def reexport_from_absent_library(image):
    write_single_export(image, [0x08, 3, 0])


# Unwind tables

register_field_fault("unwind-format", "chained", "past the section's 40 bytes", "__unwind_info", size=40)
register_field_fault("unwind-fde", "chained", "no __eh_frame", "__eh_frame", name=b"__other")


def get_unwind_header(image):
    return image.get_record(image.get_section("__unwind_info").offset, "unwind_header")


def get_unwind_index(image, row):
    return image.get_record(get_unwind_header(image).start + get_unwind_header(image).index + 12 * row, "unwind_index")


def set_common_encoding(image, encoding):
    image.write_integer(get_unwind_header(image).start + get_unwind_header(image).encodings, encoding)


@register_fault("unwind-format", "chained", "unknown version 2")
def change_unwind_version(image):
    get_unwind_header(image).set_fields(version=2)


@register_fault("unwind-order", "chained", "entry for 0x100000010")
def lower_unwind_sentinel(image):
    get_unwind_index(image, 1).set_fields(function=0x10)


@register_fault("unwind-function", "chained", "entry for 0x100000010", "warning")
def move_first_unwind_entry_into_header(image):
    index = get_unwind_index(image, 0)
    page, distance = get_unwind_header(image).start + index.page, index.function - 0x10
    index.set_fields(function=0x10)
    for row in range(1, image.read_integer(page + 6, "<H")):
        entry = page + image.read_integer(page + 4, "<H") + 4 * row
        image.write_integer(entry, image.read_integer(entry) + distance)


@register_fault("unwind-personality", "chained", "beyond 1 personalities")
def use_absent_personality(image):
    set_common_encoding(image, 0x2400_0000)


@register_fault("unwind-personality", "chained", "0x100004004 is no pointer")
def misalign_personality_pointer(image):
    image.write_integer(get_unwind_header(image).start + get_unwind_header(image).personalities, 0x4004)


@register_fault("unwind-lsda", "chained", "an LSDA that is missing")
def require_absent_lsda(image):
    set_common_encoding(image, 0x5400_0000)


@register_fault("unwind-fde", "chained", "offset of its FDE", "warning")
def refer_to_other_fde(image):
    set_common_encoding(image, 0x0300_001C)


# Initializers and thread-local variables

register_field_fault("initializer-section", "classic", "size 4, not multiples of 8", "__mod_init_func", size=4)
register_field_fault("initializer-section", "chained", "writable segment", "__data", flags=0x16)
register_field_fault("initializer-address", "chained", "an import or null", "__const", flags=0x9)
register_field_fault("initializer-type", "classic", "section type 0x0", "__mod_init_func", "warning", flags=0)
register_field_fault("thread-local-descriptors", "classic", "size 56, not a multiple of 24", "__thread_vars", size=56)
register_field_fault("thread-local-descriptors", "classic", "descriptor 0", "__thread_vars", addr=add(8))
register_field_fault("thread-local-offset", "chained", "offset 0x4, in 0x2 bytes", "__thread_data", size=2)
register_field_fault("thread-local-flag", "chained", "lack", "header", flags=add(-MH_HAS_TLV_DESCRIPTORS))


@register_fault("initializer-address", "chained", "entry 0 of section __TEXT,__init_offsets, 0x0,")
def clear_initializer_offset(image):
    image.write_integer(image.get_section("__init_offsets").offset, 0)


@register_fault("initializer-address", "classic", "0x100002000")
@register_fault("initializer-address", "relocations", "0x100002000")
def point_initializer_at_data(image):
    image.write_integer(image.get_section("__mod_init_func").offset, 0x100002000, "<Q")


@register_fault("initializer-address", "dylib", "LC_ROUTINES initializer 0x8000")
def add_routine_in_data(image):
    image.add_command("ROUTINES_64", struct.pack("<8Q", 0x8000, *[0] * 7))


# The signature


@register_fault("signature-missing", "chained", "macos")
@register_fault("signature-missing", "simulator", "ios-simulator")
def remove_signature(image):
    image.remove_command("CODE_SIGNATURE")


@register_fault("signature-format", "chained", "hashType 9")
def change_hash_type(image):
    image.get_code_directory().set_fields(hash_type=9)


@register_fault("signature-format", "signed-intel", "2**14")
def use_large_signature_pages(image):
    image.get_code_directory().set_fields(page_shift=14)


@register_fault("signature-coverage", "chained", "codeLimit 0x1000")
def lower_code_limit(image):
    image.get_code_directory().set_fields(code_limit=0x1000)


@register_fault("signature-hash", "chained", "page 0, at offset 0x0")
@register_fault("signature-hash", "signed-intel", "page 0, at offset 0x0", "warning")
def add_rpath_without_signing(image):
    image.add_command("RPATH", struct.pack("<I12s", 12, b"/added"))
    image.is_resigned = False
