"""The actions of the option table.

An action is called with the `Options`, followed by the option's values. The table names some settings by string or by
keyword. Such a name is checked when the action runs, so that importing the table does no checking.
"""

import os
lazy from collections.abc import Callable

from probelink.errors import FormatError
from probelink.files import read_text
from probelink.formats.macho.records import SECTION_NAME_SIZE
from probelink.formats.macho.versions import parse_platform
from probelink.linker.options.settings import InputArgument, Options, SymbolMove
from probelink.linker.options.values import (
    parse_alignment,
    parse_compression_group,
    parse_hexadecimal,
    parse_platform_version,
    parse_protection,
    read_symbol_list,
    split_at_colons,
    validate_name,
)

type Action = Callable[..., None]
type Row = tuple[str, Action, str]  # a row of the option table


# Functions that return an action


def set_values(**values: object) -> Action:
    """Return an action that takes no value and assigns `values` by setting name."""
    return lambda options: options.update_settings(**values)


def store_value(setting: str, parse: Callable[[str], object] = str, **other_values: object) -> Action:
    """Return an action that assigns its parsed value to `setting`, and also assigns `other_values`."""
    return lambda options, text: options.update_settings(**{setting: parse(text)}, **other_values)


def append_value(setting: str, parse: Callable[[str], list[str]] | None = None, **other_values: object) -> Action:
    """Return an action that appends its value to the list `setting`, and also assigns `other_values`.

    If there is a `parse` function, the action appends the items that it returns for the value.
    """

    def append_to_setting(options: Options, text: str) -> None:
        getattr(options, setting).extend(parse(text) if parse else [text])
        options.update_settings(**other_values)

    return append_to_setting


def append_formatted(setting: str, template: str) -> Action:
    """Return an action that formats `template` with its value, if any, and appends the result to the list `setting`."""
    return lambda options, *values: getattr(options, setting).append(template.format(*values))


def check_value(parse: Callable[[str], object]) -> Action:
    """Return an action that validates its value with `parse` and changes no setting."""

    def check_text(options: Options, text: str) -> None:
        parse(text)

    return check_text


def add_input(lookup: str, *load_flags: str) -> Action:
    """Return an action that appends its value to the inputs. `InputArgument` describes the parameters."""

    def append_input(options: Options, name: str) -> None:
        input_flags = (*load_flags, "lazy") if options.in_start_lib else load_flags
        group = options.start_lib_count if options.in_start_lib else 0
        options.inputs.append(InputArgument(lookup, name, *input_flags, group=group))

    return append_input


def begin_library(options: Options) -> None:
    if options.in_start_lib:
        raise FormatError("the previous --start-lib has no matching --end-lib")
    options.in_start_lib = True
    options.start_lib_count += 1


def end_library(options: Options) -> None:
    if not options.in_start_lib:
        raise FormatError("there is no matching --start-lib")
    options.in_start_lib = False


def append_export_list(option: str, setting: str, **other_values: object) -> Action:
    """Return an action that appends the patterns in a file to the list `setting`, and records their origin."""

    def append_patterns(options: Options, path: str) -> None:
        patterns = read_symbol_list(path)
        getattr(options, setting).extend(patterns)
        options.symbol_lists.append((f"{option} {path}", patterns))
        options.update_settings(**other_values)

    return append_patterns


def strip_all_locals(options: Options) -> None:
    """Apply -x, which overrides the lists of local symbols before it."""
    options.update_settings(
        strip_locals=True, keep_listed_locals=False, keep_local_patterns=[], strip_local_patterns=[]
    )


def strip_all_symbols(options: Options) -> None:
    strip_all_locals(options)
    options.strip_debug = True


def add_header_flag(flag: int) -> Action:
    return lambda options: options.update_settings(header_flags=options.header_flags | flag)


def store_min_version(platform_name: str) -> Action:
    """Return the action of a -*_version_min option, the predecessor of -platform_version."""
    return lambda options, text: options.legacy_min_versions.update(
        {parse_platform(platform_name): parse_platform_version(text)}
    )


def make_obsolete_row(spelling: str, reason: str) -> Row:
    """Return the table row of an option whose feature no longer exists. The link continues with a warning."""
    message = f"{spelling.partition(' ')[0]} has no effect: {reason}"
    return spelling, lambda options, *_: options.warnings.append(message), f"Ignored with a warning: {reason}"


def add_symbol_move(option: str, *fixed_segment: str, is_read_only: bool = False) -> Action:
    """Return an action whose values are a segment, unless there is a `fixed_segment`, and the path of a symbol list."""

    def append_move(options: Options, *values: str) -> None:
        segment, path = *fixed_segment, *values
        move = SymbolMove(option, validate_name(segment), read_symbol_list(path), is_read_only=is_read_only)
        options.symbol_moves.append(move)

    return append_move


# Actions

add_input_file = add_input("file")


def ignore_option(options: Options, *values: str) -> None:
    """Ignore an option that cannot change the output."""


def reject_option(options: Options, *values: str) -> None:
    """Mark an option as unsupported. The parser raises an error instead, with the row's description as the reason."""


def add_file_list(options: Options, text: str) -> None:
    """Add the inputs that a file lists. `text` is the file's path, optionally followed by a comma and a directory."""
    path, directory = (text, "") if os.path.exists(text) else text.partition(",")[::2]
    for line in read_text(path).split("\n"):
        if input_path := line.strip():
            add_input_file(options, os.path.join(directory, input_path))


def add_alias(options: Options, symbol_name: str, alias_name: str) -> None:
    options.aliases.append((symbol_name, alias_name))


def add_joined_alias(options: Options, text: str) -> None:
    alias_name, _, symbol_name = text.partition(":")
    if not alias_name or not symbol_name:
        raise FormatError(f"{text!r} does not have the form alias:symbol")
    add_alias(options, symbol_name, alias_name)


def enable_folding(options: Options) -> None:
    """Apply -deduplicate, which does not change a level that --icf has selected."""
    options.icf = "safe" if options.icf == "none" else options.icf


def check_objc_abi_version(options: Options, version: str) -> None:
    if version != "2":
        options.warnings.append(f"-objc_abi_version {version} has no effect: every supported target uses version 2")


def add_compression_group(options: Options, text: str) -> None:
    options.compression_groups.append(parse_compression_group(text))


def add_alias_list(options: Options, path: str) -> None:
    for line in read_symbol_list(path):
        if len(names := line.split()) != 2:
            raise FormatError(f"{path}: line {line!r} is not a symbol name followed by its alias")
        add_alias(options, *names)


def set_platform_version(options: Options, platform_name: str, min_version: str, sdk_version: str) -> None:
    if platform_name.lower() == "sepos":
        raise FormatError("the platform sepOS is not supported: only Apple can run code on the Secure Enclave")
    platform = parse_platform(platform_name)
    options.platform_versions[platform] = parse_platform_version(min_version), parse_platform_version(sdk_version)


def add_dylib_file(options: Options, text: str) -> None:
    install_name, _, path = text.partition(":")
    if not path:
        raise FormatError(f"{text!r} does not have the form install_name:path")
    options.dylib_files[install_name] = path


def create_section(options: Options, segment: str, section: str, *optional_path: str) -> None:
    if len(os.fsencode(section)) > SECTION_NAME_SIZE:
        options.warnings.append(f"the section name {section} is truncated to {SECTION_NAME_SIZE} bytes")
        section = os.fsdecode(os.fsencode(section)[:SECTION_NAME_SIZE])
    options.created_sections.append((validate_name(segment), validate_name(section), *optional_path))


def rename_section(options: Options, segment: str, section: str, new_segment: str, new_section: str) -> None:
    options.section_renames[segment, section] = validate_name(new_segment), validate_name(new_section)


def rename_segment(options: Options, segment: str, new_segment: str) -> None:
    options.segment_renames[segment] = validate_name(new_segment)


def set_section_alignment(options: Options, segment: str, section: str, alignment: str) -> None:
    options.section_alignments[segment, section] = parse_alignment(alignment).bit_length() - 1


def set_segment_protections(options: Options, segment: str, max_protection: str, initial_protection: str) -> None:
    if segment == "__LINKEDIT":
        raise FormatError("the protections of __LINKEDIT cannot be changed")
    max_bits, initial_bits = parse_protection(max_protection), parse_protection(initial_protection)
    if initial_bits & ~max_bits:
        raise FormatError(
            f"{segment}: the initial protection {initial_protection} exceeds the maximum {max_protection}"
        )
    options.segment_protections[segment] = max_bits, initial_bits


def set_segment_address(options: Options, segment: str, address: str) -> None:
    options.segment_addresses[segment] = parse_hexadecimal(address)


def set_segment_page_size(options: Options, segment: str, size: str) -> None:
    options.segment_page_sizes[segment] = parse_alignment(size)


def set_section_order(options: Options, segment: str, sections: str) -> None:
    options.section_orders[segment] = split_at_colons(sections)


def add_section_order_file(options: Options, segment: str, section: str, path: str) -> None:
    """Add the order file at `path`. It applies to every section, so `segment` and `section` are ignored."""
    options.order_files.append(path)
