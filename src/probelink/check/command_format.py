"""Rules for the size and the strings of each load command. All other rules rely on them."""

from probelink.check.findings import DYLD_REFUSES, Violations, define_rule
from probelink.check.subject import DYLIB_COMMANDS, VERSION_MIN_PLATFORMS
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.image import Image

FILE_TYPE = define_rule("file-type", DYLD_REFUSES)
COMMAND_FORMAT = define_rule("command-format", DYLD_REFUSES)
UNKNOWN_COMMAND = define_rule("unknown-command", DYLD_REFUSES)

MH_FVMLIB = 3
LC_STR_SIZE = 4
BUILD_TOOL_SIZE = 8
# The commands that refer to a table in __LINKEDIT by its offset and size, and the name of each table.
LINKEDIT_DATA_COMMANDS = {
    macho.LC_DYLD_CHAINED_FIXUPS: "chained fixups",
    macho.LC_DYLD_EXPORTS_TRIE: "export trie",
    macho.LC_FUNCTION_VARIANTS: "function variants",
    macho.LC_FUNCTION_VARIANT_FIXUPS: "function variant fixups",
    macho.LC_SEGMENT_SPLIT_INFO: "split segment info",
    macho.LC_FUNCTION_STARTS: "function starts",
    macho.LC_DATA_IN_CODE: "data in code",
    macho.LC_ATOM_INFO: "atom info",
    macho.LC_LAZY_LOAD_DYLIB_INFO: "lazy load record",
    macho.LC_CODE_SIGNATURE: "code signature",
}
# These sizes exclude cmd and cmdsize.
BODY_SIZES = {
    **dict.fromkeys(LINKEDIT_DATA_COMMANDS, records.LINKEDIT_DATA.size),
    **dict.fromkeys(VERSION_MIN_PLATFORMS, records.VERSION_MIN.size),
    macho.LC_SYMTAB: records.SYMTAB.size,
    macho.LC_DYSYMTAB: records.DYSYMTAB.size,
    macho.LC_DYLD_INFO: records.DYLD_INFO.size,
    macho.LC_DYLD_INFO_ONLY: records.DYLD_INFO.size,
    macho.LC_ENCRYPTION_INFO: 12,
    macho.LC_ENCRYPTION_INFO_64: 16,
    macho.LC_UUID: 16,
    macho.LC_MAIN: 16,
}
# The size of the fields that precede the string, for the commands whose first field is the offset of a string.
STRING_COMMANDS = {
    **dict.fromkeys((macho.LC_ID_DYLIB, *DYLIB_COMMANDS), records.DYLIB.size),
    **dict.fromkeys((macho.LC_RPATH, macho.LC_LOAD_DYLINKER, macho.LC_DYLD_ENVIRONMENT), LC_STR_SIZE),
    **dict.fromkeys((macho.LC_SUB_UMBRELLA, macho.LC_SUB_CLIENT, macho.LC_SUB_LIBRARY), LC_STR_SIZE),
}
KNOWN_COMMANDS = {*BODY_SIZES, *STRING_COMMANDS, macho.LC_FILESET_ENTRY}


def check_command_format(image: Image) -> Violations:
    if not macho.MH_OBJECT <= image.filetype <= macho.MH_FILESET or image.filetype == MH_FVMLIB:
        yield FILE_TYPE.report(f"filetype {image.filetype} is unknown")
    for index, (command_type, body) in enumerate(image.commands):
        if problem := find_command_problem(image.word_size, command_type, body):
            yield COMMAND_FORMAT.report(f"load command {index} (cmd {command_type:#x}): {problem}")
        elif command_type & macho.LC_REQ_DYLD and command_type not in KNOWN_COMMANDS:
            yield UNKNOWN_COMMAND.report(f"load command {index} has the unknown, required cmd {command_type:#x}")


def find_command_problem(word_size: int, command_type: int, body: memoryview) -> str:
    command_size = records.COMMAND_HEADER_SIZE + len(body)
    if command_type in records.SEGMENT_COMMAND_BY_WORD_SIZE.values() and (
        command_type != records.SEGMENT_COMMAND_BY_WORD_SIZE[word_size]
    ):
        return f"this kind of segment command is invalid in a {8 * word_size}-bit image"
    if len(body) != (expected_size := get_expected_size(word_size, command_type, body)):
        return f"cmdsize is {command_size}, not {records.COMMAND_HEADER_SIZE + expected_size}"
    if command_type in STRING_COMMANDS:
        string_start = read_u32(body, 0) - records.COMMAND_HEADER_SIZE
        if string_start < STRING_COMMANDS[command_type] or 0 not in body[string_start:]:
            return f"no NUL-terminated string is at offset {read_u32(body, 0)} of its {command_size} bytes"
    if command_type == macho.LC_LINKER_OPTION:
        string_count = bytes(body[records.LINKER_OPTION_COUNT_SIZE :]).count(0)
        if read_u32(body, 0) > string_count:
            return f"count is {read_u32(body, 0)}, but it has at most {string_count} strings"
    return ""


def get_expected_size(word_size: int, command_type: int, body: memoryview) -> int:
    if command_type == macho.LC_BUILD_VERSION:
        return records.BUILD_VERSION.size + BUILD_TOOL_SIZE * read_u32(body, records.BUILD_VERSION.size - 4)
    if command_type == records.SEGMENT_COMMAND_BY_WORD_SIZE[word_size]:
        fixed_size = records.SEGMENT[word_size].size
        section_count = read_u32(body, fixed_size - records.SEGMENT_NSECTS_FROM_END)
        return fixed_size + records.SECTION[word_size].size * section_count
    return BODY_SIZES.get(command_type, len(body))


def read_u32(body: memoryview, offset: int) -> int:
    return int.from_bytes(body[offset : offset + 4], "little")
