"""Describes the layout-independent properties of an image. Each function yields strings to compare as a multiset."""

import struct
from collections import defaultdict
from itertools import pairwise

from testkit.structure import dyld
from testkit.structure.image import (
    LC_CODE_SIGNATURE,
    LC_DATA_IN_CODE,
    LC_FUNCTION_STARTS,
    N_ABS,
    N_ARM_THUMB_DEF,
    N_EXT,
    N_PEXT,
    N_SECT,
    N_STAB,
    N_TYPE,
    N_UNDF,
    N_WEAK_DEF,
    N_WEAK_REF,
    S_ATTR_INSTRUCTIONS,
    S_CSTRING_LITERALS,
    S_INIT_FUNC_OFFSETS,
    S_MOD_INIT_FUNC_POINTERS,
    read_command_string,
    sign_extend,
)
from testkit.structure.view import is_optional_symbol

LC_ID_DYLIB, LC_UUID, LC_BUILD_VERSION, LC_RPATH = 0xD, 0x1B, 0x32, 0x8000001C
VERSION_MIN_PLATFORMS = {0x24: 1, 0x25: 2, 0x2F: 3, 0x30: 4}  # the platform number of each LC_VERSION_MIN_ command
STRING_COMMANDS = {0xE: "dynamic linker", 0x12: "umbrella", 0x14: "allowable client", 0x27: "dyld environment"}
PRESENCE_ONLY_COMMANDS = {
    LC_UUID: "LC_UUID",
    LC_CODE_SIGNATURE: "LC_CODE_SIGNATURE",
    LC_FUNCTION_STARTS: "LC_FUNCTION_STARTS",
    LC_DATA_IN_CODE: "LC_DATA_IN_CODE",
}
HEADER_FLAG_NAMES = {
    0x1: "NOUNDEFS",
    0x4: "DYLDLINK",
    0x80: "TWOLEVEL",
    0x8000: "WEAK_DEFINES",
    0x10000: "BINDS_TO_WEAK",
    0x100000: "NO_REEXPORTED_DYLIBS",
    0x200000: "PIE",
    0x800000: "HAS_TLV_DESCRIPTORS",
}
S_REGULAR, S_COALESCED = 0x0, 0xB
CPU_SUBTYPE_LIB64 = 0x80000000
REFERENCED_DYNAMICALLY = 0x10
DYNAMIC_LOOKUP_ORDINAL = 0xFE
N_GSYM, N_FUN, N_STSYM, N_BNSYM, N_ENSYM, N_SO, N_OSO, N_SOL = 0x20, 0x24, 0x26, 0x2E, 0x4E, 0x64, 0x66, 0x84


def describe_header(view):
    image = view.image
    optional_bits = 0 if image.is_arm64e else CPU_SUBTYPE_LIB64  # In arm64e, the top byte is the ABI version.
    yield f"file type {image.file_type}, CPU subtype {image.cpu_subtype & ~optional_bits:#x}"
    yield from (f"flag {HEADER_FLAG_NAMES.get(1 << bit, hex(1 << bit))}" for bit in range(32) if image.flags >> bit & 1)
    for command_type, command in image.commands:
        if command_type in PRESENCE_ONLY_COMMANDS:
            yield f"load command {PRESENCE_ONLY_COMMANDS[command_type]}"
        elif command_type in STRING_COMMANDS:
            yield f"{STRING_COMMANDS[command_type]} {read_command_string(command)}"
        elif command_type == LC_ID_DYLIB:
            yield f"install name {_format_dylib(read_command_string(command), *struct.unpack_from('<II', command, 16))}"
        elif command_type == LC_BUILD_VERSION:
            yield _format_platform(*struct.unpack_from("<3I", command, 8))
        elif command_type in VERSION_MIN_PLATFORMS:
            yield _format_platform(VERSION_MIN_PLATFORMS[command_type], *struct.unpack_from("<II", command, 8))
    if rpaths := [read_command_string(command) for command_type, command in image.commands if command_type == LC_RPATH]:
        yield f"run paths {rpaths}"


def _format_platform(platform, minimum_version, sdk_version):
    return f"platform {platform} {minimum_version:#x}, SDK {sdk_version:#x}"


def _format_dylib(install_name, current_version, compatibility_version):
    return f"{install_name}, versions {current_version:#x} {compatibility_version:#x}"


def describe_dylibs(view):
    for ordinal, (install_name, load_kind, *versions) in enumerate(view.image.dylibs, 1):
        yield f"ordinal {ordinal}: {load_kind} {_format_dylib(install_name, *versions)}"


def _is_optional_section(view, section):
    """Return whether the presence of `section` depends on the fixup format or on how literals are merged."""
    if section.is_synthetic or section.has_word_literals:
        return True
    if section.type in (S_MOD_INIT_FUNC_POINTERS, S_INIT_FUNC_OFFSETS):
        return True
    # A linker may create these sections only for its literals or for __dyld_private.
    return section.name in ("__const", "__data") and not view.list_symbol_names(section)


def describe_sections(view):
    """Yield the sections that are not optional, their segments, and __PAGEZERO."""
    sections = [section for section in view.image.nonempty_sections if not _is_optional_section(view, section)]
    for section in sections:
        section_type = S_REGULAR if section.type == S_COALESCED else section.type  # only ld64.lld keeps S_COALESCED
        yield f"{section} of type {section_type:#x}{', code' if section.flags & S_ATTR_INSTRUCTIONS else ''}"
    segment_names = {section.segment_name for section in sections}
    for segment in view.image.segments:
        if segment.name in segment_names:
            yield f"{segment.name} with protection {segment.protection}/{segment.max_protection}, flags {segment.flags}"
        elif segment.name == "__PAGEZERO":
            yield f"__PAGEZERO of {segment.size:#x} bytes"


def describe_strings(view):
    for section in view.image.nonempty_sections:
        if section.type == S_CSTRING_LITERALS:
            strings = set(view.image.memory[section.start : section.end].split(b"\0"))
            yield from (f"{string!r:.200} in {section}" for string in strings if string)


def describe_imports(view):
    imports = {value._replace(addend=0) for value in view.fixups.values() if isinstance(value, dyld.Import)}
    return (str(imported) for imported in imports if not is_optional_symbol(imported.name))


def describe_symbols(view):
    image = view.image
    section_names = ["a literal" if section.has_word_literals else str(section) for section in image.sections]
    for name, symbol_type, section_number, desc, value in image.symbols:
        if symbol_type & N_STAB or is_optional_symbol(name):
            continue
        scope = "external" if symbol_type & N_EXT else "private" if symbol_type & N_PEXT else "local"
        if symbol_type & N_TYPE == N_UNDF:
            ordinal = sign_extend(desc >> 8, 8) if desc >> 8 >= DYNAMIC_LOOKUP_ORDINAL else desc >> 8
            yield f"{name}: undefined{', weak' if desc & N_WEAK_REF else ''}, from {image.get_library_name(ordinal)}"
        elif symbol_type & N_TYPE == N_SECT:
            location = "the header" if value == image.base else section_names[section_number - 1]
            yield f"{name}: {scope} in {location}{_format_symbol_flags(symbol_type, desc) if desc else ''}"
        else:
            yield f"{name}: {scope} {f'absolute {value:#x}' if symbol_type & N_TYPE == N_ABS else 'indirect'}"


def _format_symbol_flags(symbol_type, desc):
    flags = {
        "weak": symbol_type & N_EXT and desc & N_WEAK_DEF,
        "Thumb": desc & N_ARM_THUMB_DEF,
        "referenced dynamically": desc & REFERENCED_DYNAMICALLY,
    }
    return "".join(f", {flag_name}" for flag_name, is_set in flags.items() if is_set)


def _collect_function_sizes(stabs):
    """Return the largest size that the N_FUN entries in `stabs` record for each VM address."""
    sizes = defaultdict(int)
    for start_stab, end_stab in pairwise(stabs):
        if start_stab.type == end_stab.type == N_FUN and start_stab.name and not end_stab.name:
            sizes[start_stab.value] = max(sizes[start_stab.value], end_stab.value)
    return sizes


def describe_stabs(view):
    """Yield the debug map as dsymutil reads it: each object file, and the symbols that belong to it."""
    symbols = view.image.symbols
    stabs = [symbol for symbol in symbols if symbol.type & N_STAB]
    definitions = {(symbol.name, symbol.value) for symbol in symbols if not symbol.type & N_STAB} if stabs else ()
    # If a function has several names, ld64.lld records its size for one name and 0 for the others.
    alias_sizes = _collect_function_sizes(stabs) if view.is_reference else {}
    source_path, object_name, symbol_label, previous_value = "", "no object", None, 0
    for name, stab_type, _, desc, value in stabs:
        if stab_type == N_SO:
            source_path, object_name = source_path + name if name else "", "no object"
        elif stab_type == N_OSO:
            object_name = name.rpartition("/")[2]
            yield f"object {name} with n_desc {desc}, from {source_path}"
        elif stab_type == N_FUN and not name:
            yield f"{symbol_label} of {value or alias_sizes.get(previous_value, 0)} bytes in {object_name}"
        elif stab_type in (N_FUN, N_STSYM, N_GSYM):
            has_correct_address = (name, value) in definitions or stab_type == N_GSYM
            symbol_label = name if has_correct_address else f"{name} at the wrong address"
            if stab_type != N_FUN and not is_optional_symbol(name):
                yield f"{'global' if stab_type == N_GSYM else 'static'} {symbol_label} in {object_name}"
        elif stab_type not in (N_BNSYM, N_ENSYM, N_SOL):
            yield f"stab {stab_type:#x} {name}"
        previous_value = value
