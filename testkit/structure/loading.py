"""Describes the choices that a linker may make freely, but that dyld, the kernel or Apple's tools can notice.

The strict diff requires these choices to be equal. Each `describe_` function yields strings to compare as a multiset.
"""

from testkit.structure import dyld
from testkit.structure.image import (
    DYLIB_LOAD_KINDS,
    S_INIT_FUNC_OFFSETS,
    S_MOD_INIT_FUNC_POINTERS,
    S_MOD_TERM_FUNC_POINTERS,
    S_THREAD_LOCAL_REGULAR,
    S_THREAD_LOCAL_VARIABLES,
    S_THREAD_LOCAL_ZEROFILL,
)

LC_ENCRYPTION_INFO, LC_ENCRYPTION_INFO_64 = 0x21, 0x2C
# The commands that `describe_header` and `describe_dylibs` do not tell apart, or do not report.
COMMAND_NAMES = {
    0x5: "LC_UNIXTHREAD",
    0x11: "LC_ROUTINES",
    0x1A: "LC_ROUTINES_64",
    0x1E: "LC_SEGMENT_SPLIT_INFO",
    LC_ENCRYPTION_INFO: "LC_ENCRYPTION_INFO",
    0x22: "LC_DYLD_INFO",
    0x24: "LC_VERSION_MIN_MACOSX",
    0x25: "LC_VERSION_MIN_IPHONEOS",
    0x2A: "LC_SOURCE_VERSION",
    LC_ENCRYPTION_INFO_64: "LC_ENCRYPTION_INFO_64",
    0x2F: "LC_VERSION_MIN_TVOS",
    0x30: "LC_VERSION_MIN_WATCHOS",
    0x32: "LC_BUILD_VERSION",
    0x80000022: "LC_DYLD_INFO_ONLY",
    0x80000028: "LC_MAIN",
    0x80000033: "LC_DYLD_EXPORTS_TRIE",
    0x80000034: "LC_DYLD_CHAINED_FIXUPS",
}
BIND_TABLE_NAMES = {dyld.BIND: "bind", dyld.LAZY_BIND: "lazy bind", dyld.WEAK_BIND: "weak bind"}
MIN_SLACK_SIZE = 256  # `-add_rpath` with a long path needs about this much header padding
INITIALIZER_TYPES = (S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS, S_INIT_FUNC_OFFSETS)
AUTH_SECTION_NAMES = ("__auth_stubs", "__auth_got", "__auth_ptr")
TEMPLATE_TYPES = (S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_ZEROFILL)


def describe_commands(view):
    image = view.image
    yield f"CPU subtype {image.cpu_subtype:#x}"
    yield f"base address {image.base:#x}"
    for command_type in dict.fromkeys(command_type for command_type, _ in image.commands):
        if command_type not in DYLIB_LOAD_KINDS:
            yield COMMAND_NAMES.get(command_type, f"load command {command_type:#x}")
    yield from (f"chained pointer format {pointer_format}" for pointer_format in dyld.read_pointer_formats(image))
    if encrypted_range := image.read_command(LC_ENCRYPTION_INFO_64, "<II") or image.read_command(
        LC_ENCRYPTION_INFO, "<II"
    ):
        start, size = encrypted_range
        yield from ["load commands in the encrypted range"] * (start < image.header_size)
        for section in image.nonempty_sections:
            if section.segment_name == "__TEXT" and not start <= section.start <= section.end <= start + size:
                yield f"{section} outside the encrypted range"


def describe_segments(view):
    """Yield each section that has symbols with its flags, and the segment of each section that dyld interprets."""
    image = view.image
    for section in image.nonempty_sections:
        if view.list_symbol_names(section) and not section.has_word_literals:
            yield f"{section} with flags {section.flags:#x}"
        elif section.type in INITIALIZER_TYPES:
            yield f"{section} of type {section.type:#x}"
        elif section.name in AUTH_SECTION_NAMES:
            yield f"{section} with flags {section.flags:#x} and stub size {section.stub_size}"
        if section.type == S_MOD_INIT_FUNC_POINTERS:
            schemas = map(view.signing_schemas.get, range(section.start, section.end, image.pointer_size))
            yield from (f"initializer {index} signed with {schema}" for index, schema in enumerate(schemas) if schema)
        if section.type == S_THREAD_LOCAL_VARIABLES:
            yield f"{section} of {section.end - section.start} bytes"
    for segment in image.segments:
        if segment.name == "__UNIXSTACK":
            yield f"{segment.name} of {segment.size:#x} bytes at {image.base + segment.start:#x}"
    if templates := [section for section in image.nonempty_sections if section.type in TEMPLATE_TYPES]:
        others = (section for section in image.nonempty_sections if section.type not in TEMPLATE_TYPES)
        yield from (
            f"{section} inside the thread-local template"
            for section in others
            if templates[0].start < section.start < templates[-1].end
        )


def check_header_padding(image, ref_image):
    """Yield a message if the slack of __TEXT is after its last section, and the reference has it in the header."""

    def measure_gaps(image):
        segment = next(segment for segment in image.segments if segment.start == 0 and segment.file_size)
        sections = [section for section in image.nonempty_sections if section.segment_name == segment.name]
        if not sections:
            return segment.size - image.header_size, 0
        return sections[0].start - image.header_size, segment.size - sections[-1].end

    (padding_size, slack_size), (ref_padding_size, _) = measure_gaps(image), measure_gaps(ref_image)
    if padding_size < MIN_SLACK_SIZE <= min(ref_padding_size, slack_size):
        yield f"{padding_size} bytes of header padding, although {slack_size} bytes of __TEXT are unused"


def describe_binds(view):
    """Yield each import of each classic bind table. A weak bind hides the other binds of its pointer in the view."""
    for table_index, table_name in BIND_TABLE_NAMES.items():
        yield from {
            f"the override of weak {imported}" if address is None else f"a {table_name} of {imported}"
            for address, imported in dyld.decode_binds(view.image, table_index)
        }


def compare_alignments(pairing, inputs):
    """Yield a message for each symbol whose address has the alignment of an input's definition only in the reference.

    An atom's alignment is that of its input section, together with its offset modulo that alignment.
    """
    actual, reference = pairing.actual, pairing.reference
    for address, ref_address in sorted(pairing.pairs):
        if address not in actual.names:
            continue
        for name in set(actual.names[address]).intersection(reference.names.get(ref_address, ())):
            definitions = [
                definition for definition in inputs.definitions.get(name, ()) if definition.is_aligned_at(ref_address)
            ]
            if definitions and not any(definition.is_aligned_at(address) for definition in definitions):
                alignment, modulus = definitions[0].alignment, definitions[0].modulus
                location = actual.format_target(address)
                yield f"{location} is at {address % alignment} modulo {alignment}, expected {modulus}"
