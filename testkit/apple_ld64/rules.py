"""The differences from Apple's ld64 that docs/apple-ld64.md justifies. Each rule has the name that it has there.

A rule has patterns for lines of the structural diff, and a condition that a matching line must also satisfy.
"""

import re
from itertools import pairwise

from testkit.apple_ld64.links import ONLY_ACTUAL, ONLY_REFERENCE
from testkit.structure import dyld
from testkit.structure.image import (
    LC_DYLD_CHAINED_FIXUPS,
    N_ABS,
    N_PEXT,
    N_TYPE,
    N_WEAK_REF,
    S_CSTRING_LITERALS,
    S_NON_LAZY_SYMBOL_POINTERS,
    S_THREAD_LOCAL_VARIABLES,
)
from testkit.structure.loading import INITIALIZER_TYPES
from testkit.structure.properties import N_FUN, N_GSYM, N_STSYM

RULES = []  # Each entry is (name, pattern, condition).
OWNER = f"({ONLY_ACTUAL}|{ONLY_REFERENCE})"
LD64_FAILS = "outcome: only ld64 fails, with error: "
DATA_CONST, SG_READ_ONLY = "__DATA_CONST with protection 3/3, flags", 0x10
EXPORT_WEAK_DEFINITION = 0x4
X86_64_FDE = r"\(1, -8, 16\) 0c07089001, FDE of \d+ bytes"
PUSH_FRAME_POINTER = "410e108602430d06"  # the CFI instructions of `push %rbp; mov %rsp, %rbp`


def register_rule(name, *patterns):
    """Register a condition, which is called with the Link and the groups that take part in a match of `patterns`."""

    def register_condition(condition):
        RULES.extend((name, re.compile(pattern), condition) for pattern in patterns)
        return condition

    return register_condition


def find_rule_name(difference, link):
    """Return the name of the rule that justifies the line `difference` for `link`, or None."""
    for name, pattern, condition in RULES:
        if (match := pattern.fullmatch(difference)) and condition(link, *filter(None, match.groups())):
            return name
    return None


def get_reference_options(arguments):
    """Return the options that make ld64 use classic fixups for the targets where only it defaults to chains."""
    command_line = " ".join(map(str, arguments))
    return ["-no_fixup_chains"] if re.search(r"-arch (armv7k|arm64_32) | driverkit 19\.", command_line) else []


# Links that only one linker accepts


@register_rule("arm-stub-range", f"{LD64_FAILS}.*ARM ldr 12-bit displacement out of range.*")
@register_rule("personality-count", f"{LD64_FAILS}ld: too many personality routines .*")
@register_rule("unaligned-pointer", rf"{LD64_FAILS}ld: unaligned pointer\(s\) .*")
@register_rule("imported-initializer", rf"{LD64_FAILS}ld: initializer '\S+' is >4GB from .*")
@register_rule("32-bit-chains", "outcome: the link fails with error: -fixup_chains requires a 64-bit architecture")
@register_rule(
    "dwarf-conversion",
    f"unwind: [^:]*: CIE zR {X86_64_FDE} ; reference has 0x02010000",
    f"unwind: [^:]*: CIE zR {X86_64_FDE} {PUSH_FRAME_POINTER}; reference has 0x01000000",
    rf"unwind: [^:]*: CIE zPLR {X86_64_FDE} {PUSH_FRAME_POINTER}, (personality [^\[]+?)(?: \[\w+\])?, LSDA .*; "
    r"reference has 0x41000000, \1(?: \[\w+\])?, LSDA .*",
)
def is_identified_by_pattern(link, *groups):
    return True


@register_rule("discarded-reference", f'{LD64_FAILS}Undefined symbols for architecture \\S+ (".*) ld: symbol.*')
def has_only_discarded_referrers(link, message):
    """The link succeeds without an import, and each function that refers to a symbol has several definitions."""
    names, referrer_names = re.findall(r'"(\S+)", referenced from', message), re.findall(r"(\S+) in \S+", message)
    has_copies = all(name == "(__eh_frame)" or link.inputs.count_definitions(name) > 1 for name in referrer_names)
    return referrer_names and has_copies and link.actual.undefined_symbols.keys().isdisjoint(names)


# Imports and libraries


@register_rule("unused-import", rf"symbols: {OWNER} (\S+): undefined.*")
def is_unused_undefined_symbol(link, owner, name):
    is_requested = ("-u", name) in pairwise(link.arguments)
    return not is_requested and (name not in link.get_image(owner).bound_names or has_only_unused_slots(link, name))


@register_rule(
    "unused-import", rf"(?:imports: {ONLY_REFERENCE}|binds: {ONLY_REFERENCE} a (?:weak )?bind of) (\S+) \(.*"
)
def has_only_unused_slots(link, name):
    """Each use of a GOT slot is compared at its site, so a slot that only the reference has is safe to ignore."""
    section_types = {section.type for section in link.reference.list_sections_that_bind(name)}
    return name not in link.actual.bound_names and section_types == {S_NON_LAZY_SYMBOL_POINTERS}


@register_rule("unused-import", f"header: {ONLY_REFERENCE} flag BINDS_TO_WEAK")
def has_no_live_weak_lookup(link):
    return all(has_only_unused_slots(link, item.name) for item in link.reference.list_imports_from("weak lookup"))


def list_extra_dylibs(link):
    """Return the unused dylibs that only the actual image loads, or nothing if the dylibs also differ otherwise."""
    actual, ref_dylibs = link.actual, link.reference.dylibs
    extra_dylibs = [
        dylib for dylib in actual.dylibs if dylib not in ref_dylibs and not actual.list_imports_from(dylib[0])
    ]
    return extra_dylibs if [dylib for dylib in actual.dylibs if dylib not in extra_dylibs] == ref_dylibs else []


@register_rule("requested-library", "dylibs: .*", f"header: {ONLY_REFERENCE} flag NO_REEXPORTED_DYLIBS")
def has_only_extra_requested_libraries(link):
    needed_names = re.findall(r"-needed(?:-l|_framework )(\S+)", " ".join(map(str, link.arguments)))
    needed_suffixes = tuple(
        suffix for name in [*needed_names, "System.B"] for suffix in (f"/{name}", f"/lib{name}.dylib")
    )
    extra_dylibs = list_extra_dylibs(link)
    return extra_dylibs and all(kind == "reexport" or name.endswith(needed_suffixes) for name, kind, *_ in extra_dylibs)


@register_rule("unused-library", "dylibs: .*")
def has_only_extra_unused_libraries(link):
    return list_extra_dylibs(link) and link.inputs.has_unreferenced_undefined_symbol


@register_rule(
    "weak-library", rf"dylibs: (?:{ONLY_ACTUAL} ordinal (\d+): weak|{ONLY_REFERENCE} ordinal (\d+): load) .*"
)
def has_only_weak_imports(link, ordinal):
    actual, reference, index = link.actual, link.reference, int(ordinal) - 1
    if index >= min(len(actual.dylibs), len(reference.dylibs)):
        return False
    install_name, load_kind, *versions = actual.dylibs[index]
    if load_kind != "weak" or reference.dylibs[index] != (install_name, "load", *versions):
        return False
    imports = [
        imported for imported in reference.list_imports_from(install_name) if imported.name in actual.bound_names
    ]
    symbols = actual.undefined_symbols.values()
    symbol_ordinal = 0 if "-flat_namespace" in link.arguments else index + 1
    has_weak_reference = any(symbol.desc & N_WEAK_REF and symbol.desc >> 8 == symbol_ordinal for symbol in symbols)
    return all(imported.is_weak for imported in imports) and (has_weak_reference or "-dead_strip" in link.arguments)


@register_rule(
    "mixed-weakness",
    r"(?:imports|binds): only .* (\w+)(?:\+\w+)? \((?:weak, )?[^(]*\)",
    r"symbols: only .* (\w+): undefined.*",
    r"(?:code|data|initializers): .* (\w+)((?:\+\w+)? \()(?:weak, )?([^(]*\)(?: signed with [^(]*)?), "
    r"reference (?:to|has) (?:a pointer to )?\1\2(?:weak, )?\3",
)
def has_strong_and_weak_references(link, name, *groups):
    """The actual image must apply the mismatch policy to every bind, and the reference must not."""
    is_weak = ("-weak_reference_mismatches", "weak") in pairwise(link.arguments)
    imports, ref_imports = set(link.actual.list_binds_of(name)), set(link.reference.list_binds_of(name))
    expected_imports = {
        imported._replace(is_weak=is_weak and imported.library != "weak lookup") for imported in ref_imports
    }
    return imports == expected_imports != ref_imports and link.inputs.has_strong_and_weak_references(name)


@register_rule(
    "weak-lookup-flag", rf"symbols: (?:{ONLY_ACTUAL} (\S+): undefined, weak|{ONLY_REFERENCE} (\S+): undefined), from .*"
)
def is_bound_by_weak_lookup(link, name):
    return {imported.library for imported in link.reference.list_imports_of(name)} == {"weak lookup"}


@register_rule("weak-override", rf"binds: {ONLY_ACTUAL} the override of weak (\S+)")
def is_defined_in_both_images(link, name):
    return name in link.actual.definitions and name in link.reference.definitions


@register_rule("weak-override", f"header: {ONLY_ACTUAL} flag WEAK_DEFINES")
def has_flag_for_override(link):
    """Only classic fixups list the overrides. Without weak exports, an override is the only reason for the flag."""
    if link.actual.read_linkedit_data(LC_DYLD_CHAINED_FIXUPS):
        flags = [flags for flags, _ in dyld.read_exports(link.reference).values()]
        return flags and not any(flag & EXPORT_WEAK_DEFINITION for flag in flags)
    return any(address is None for address, _ in dyld.decode_binds(link.actual, dyld.WEAK_BIND))


@register_rule("imported-initializer", f"binds: {ONLY_ACTUAL} a bind of dyld_stub_binder .*")
def binds_only_initializers_lazily(link):
    names = [imported.name for _, imported in dyld.decode_binds(link.actual, dyld.LAZY_BIND)]
    return names and all(is_bound_in_initializer_section(link, name) for name in names)


@register_rule("imported-initializer", rf"binds: (?:{ONLY_ACTUAL} a lazy|{ONLY_REFERENCE} a) bind of (\S+) .*")
def is_bound_in_initializer_section(link, name):
    return any(section.type in INITIALIZER_TYPES for section in link.reference.list_sections_that_bind(name))


# Symbols and the debug map


@register_rule("reexport-symbol", rf"symbols: {ONLY_REFERENCE} (\S+): external indirect")
def is_exported_alike(link, name):
    is_equal = dyld.read_exports(link.actual).get(name) == dyld.read_exports(link.reference).get(name)
    return is_equal or is_from_reexported_library(link, name)


@register_rule("reexport-symbol", rf"exports: {ONLY_ACTUAL} (\S+)")
def is_from_reexported_library(link, name):
    _, value = dyld.read_exports(link.actual).get(name, (0, None))
    return any(kind == "reexport" and value == f"{name} of {library}" for library, kind, *_ in link.reference.dylibs)


@register_rule("reexport-symbol", rf"exports: {ONLY_ACTUAL} (\S+)")
def is_reexport_of_dead_import(link, name):
    flags, _ = dyld.read_exports(link.actual).get(name, (0, None))
    return (
        flags & dyld.EXPORT_REEXPORT
        and "-dead_strip" in link.arguments
        and name not in link.reference.undefined_symbols
    )


@register_rule("former-private-extern", rf"symbols: (?:{ONLY_ACTUAL} (.+): private|{ONLY_REFERENCE} (.+): local) in .*")
def differs_only_in_private_extern_bit(link, name):
    def describe_symbols(image):
        symbol_types = [symbol.type & ~N_PEXT for symbol in image.definitions.get(name, ())]
        return sorted(zip(symbol_types, map(str, image.list_sections_of(name)), strict=True))

    return describe_symbols(link.actual) == describe_symbols(link.reference)


@register_rule("former-private-extern", rf"stabs: (?:{ONLY_ACTUAL} static|{ONLY_REFERENCE} global) (.+) in \S+")
def is_former_private_extern_with_both_stabs(link, name):
    def has_stab(image, stab_type):
        return any(symbol.name == name and symbol.type == stab_type for symbol in image.symbols)

    bits = [
        [symbol.type & N_PEXT for symbol in image.definitions.get(name, ())] for image in (link.actual, link.reference)
    ]
    return bits == [[N_PEXT], [0]] and has_stab(link.actual, N_STSYM) and has_stab(link.reference, N_GSYM)


@register_rule(
    "category-list-name",
    rf"symbols: {ONLY_ACTUAL} __OBJC_\S*(?:METHODS|PROP_LIST|PROTOCOLS_\$)_(\w+)_\$_(\w+): local in \S+",
    rf"symbols: {ONLY_REFERENCE} __OBJC_\S*(?:METHODS|PROP_LIST|PROTOCOLS_\$)_(\w+)\((\w+)\): \w+ in \S+",
)
def is_category_of_imported_class(link, class_name, category_name):
    """The lists are compared where the category refers to them."""
    images, category_symbol = (link.actual, link.reference), f"__OBJC_$_CATEGORY_{class_name}_$_{category_name}"
    is_imported = f"_OBJC_CLASS_$_{class_name}" in link.reference.undefined_symbols
    return is_imported and all(category_symbol in image.definitions for image in images)


@register_rule("dead-absolute-symbol", rf"(?:symbols|exports): {ONLY_ACTUAL} ([^\s:]+)(?:: \w+ absolute .*)?")
def is_absolute_symbol_in_stripped_link(link, name):
    return is_absolute_symbol(link, name) and "-dead_strip" in link.arguments


@register_rule("absolute-export", r"exports: (\S+) has flags 0x2, reference has 0x0")
def is_absolute_symbol(link, name):
    return any(symbol.name == name and symbol.type & N_TYPE == N_ABS for symbol in link.actual.symbols)


@register_rule("dead-alias", rf"(?:symbols|exports|stabs): {ONLY_ACTUAL} (?:static |global )?([^\s:]+)(?:[: ].*)?")
def is_alias_of_live_symbol(link, name):
    if "-dead_strip" not in link.arguments or name in link.reference.definitions:
        return False
    addresses = {symbol.value for symbol in link.actual.definitions.get(name, ())}
    return any(
        symbol.value in addresses and symbol.name in link.reference.definitions for symbol in link.actual.symbols
    )


@register_rule("alias-stabs", rf"stabs: {ONLY_ACTUAL} (\S+) of \d+ bytes in .*")
def has_alias(link, name):
    addresses = {symbol.value for symbol in link.reference.definitions.get(name, ())}
    return any(
        symbol.value in addresses and symbol.type == N_FUN and symbol.name != name for symbol in link.reference.symbols
    )


@register_rule("alias-stabs", rf"stabs: {ONLY_ACTUAL} (?:static|global) (.+) in \S+")
def has_variable_alias(link, name):
    addresses = {symbol.value for symbol in link.reference.definitions.get(name, ())}
    return any(
        symbol.value in addresses and symbol.name != name
        for symbols in link.reference.definitions.values()
        for symbol in symbols
    )


@register_rule(
    "class-list-symbol",
    rf"symbols: {ONLY_ACTUAL} (\S+): local in \S+",
    rf"stabs: {ONLY_ACTUAL} static (\S+) in \S+",
)
def is_in_class_list(link, name):
    list_names = "__objc_classlist", "__objc_nlclslist", "__objc_catlist", "__objc_nlcatlist"
    return any(section.name in list_names for section in link.actual.list_sections_of(name))


@register_rule("literal-stabs", rf"stabs: {ONLY_ACTUAL} (?:static|global) (\S+) in .*")
def is_string_or_method_list(link, name):
    sections = link.actual.list_sections_of(name)
    return any(section.type == S_CSTRING_LITERALS or section.name == "__objc_methlist" for section in sections)


# Sections and segments


@register_rule(
    "dead-exception-table",
    rf"symbols: {ONLY_ACTUAL} GCC_except_table\d+: local in __TEXT,__gcc_except_tab",
    rf"stabs: {ONLY_ACTUAL} static GCC_except_table\d+ in .*",
    f"sections: {ONLY_ACTUAL} __TEXT,__gcc_except_tab of type 0x0",
)
def keeps_dead_code(link):
    return "-dead_strip" not in link.arguments


@register_rule("descriptor-alignment", r"alignment: (\S+) \S+ is at \d+ modulo .*")
def is_word_aligned_descriptor(link, name):
    is_aligned = all(symbol.value % link.actual.pointer_size == 0 for symbol in link.actual.definitions[name])
    return is_aligned and {section.type for section in link.actual.list_sections_of(name)} == {S_THREAD_LOCAL_VARIABLES}


@register_rule("method-list-alignment", r"alignment: (\S+) \S+ is at 4 modulo 8, expected 0")
def is_relative_method_list(link, name):
    return {section.name for section in link.actual.list_sections_of(name)} == {"__objc_methlist"}


@register_rule("driverkit-stack", f"segments: {ONLY_REFERENCE} __UNIXSTACK .*")
def is_driverkit_link(link):
    return "driverkit" in link.arguments


@register_rule("read-only-segment", f"sections: (?:{ONLY_ACTUAL} {DATA_CONST} 16|{ONLY_REFERENCE} {DATA_CONST} 0)")
def differs_only_in_read_only_flag(link):
    segments = [*link.actual.segments, *link.reference.segments]
    return [segment.flags for segment in segments if segment.name == "__DATA_CONST"] == [SG_READ_ONLY, 0]


def register_move_rule(name):
    """Register a rule for the symbols that the linkers put in different sections, and for the sections that result.

    The condition is called with the Link, the symbol's name, and its sections in the actual image and the reference.
    """

    def register_condition(condition):
        def has_moved(link, symbol_name):
            images = link.actual, link.reference
            types, ref_types = (
                [symbol.type | N_PEXT for symbol in image.definitions.get(symbol_name, ())] for image in images
            )
            sections = zip(*(image.list_sections_of(symbol_name) for image in images), strict=False)
            return types == ref_types and any(condition(link, symbol_name, *pair) for pair in sections)

        def has_only_moved_symbols(link, owner, location):
            names = link.get_image(owner).list_names_in(location)
            return names and all(has_moved(link, symbol_name) for symbol_name in names)

        register_rule(name, r"symbols: only .* has (\S+): \w+ in \S+(?:, weak)?")(has_moved)
        register_rule(name, rf"(?:sections|segments): {OWNER} (\S+) (?:of type|with) .*")(has_only_moved_symbols)
        return condition

    return register_condition


@register_move_rule("ordered-zero-fill")
def is_ordered_zero_fill(link, name, section, ref_section):
    return "-order_file" in link.arguments and section.is_zerofill and str(ref_section) == "__DATA,__data"


@register_move_rule("coalesced-constants")
def is_coalesced_constant(link, name, section, ref_section):
    section_names = [
        definition.padded_section_name.rstrip(b"\0") for definition in link.inputs.definitions.get(name, ())
    ]
    return b"__const_coal" in section_names and (str(section), str(ref_section)) == (
        "__DATA_CONST,__const",
        "__DATA,__const",
    )
