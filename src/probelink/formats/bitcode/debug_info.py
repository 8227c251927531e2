"""Reads the source file and line of the external definitions in a bitcode file from its debug metadata."""

import os

from probelink.errors import FormatError
from probelink.formats.bitcode import constants as bitcode
from probelink.formats.bitcode.container import find_bitstream, open_bitstream, read_metadata_strings
lazy from probelink.formats.bitcode.bitstream import BlockReader

ALL_CODES = -1
CODES_WITHOUT_ID = frozenset(
    (
        *(bitcode.METADATA_NAME, bitcode.METADATA_KIND, bitcode.METADATA_NAMED_NODE, bitcode.METADATA_INDEX),
        *(bitcode.METADATA_GLOBAL_DECL_ATTACHMENT, bitcode.METADATA_INDEX_OFFSET),
    )
)
# The indexes of operands. An operand that refers to metadata is its ID plus 1, or 0 for none.
FILE_NAME, FILE_DIRECTORY = 1, 2
NAME, LINKAGE_NAME, FILE, LINE = range(2, 6)  # in both a subprogram and a global variable
VARIABLE_IS_LOCAL, VARIABLE_IS_DEFINITION, SUBPROGRAM_FLAGS = 7, 8, 9
SP_FLAG_LOCAL_TO_UNIT, SP_FLAG_DEFINITION = 0x4, 0x8
VERBATIM_PREFIX = b"\x01"  # a name with this prefix does not get Mach-O's underscore

type Locations = dict[bytes, tuple[bytes, int]]  # the path and the line of each symbol name
type Node = bytes | list[int] | None  # a string, the operands of a file, or any other metadata


def read_definition_locations(contents: memoryview) -> Locations:
    """Return the path and the line of each function and variable of the bitcode file `contents`, by symbol name."""
    reader = open_bitstream(find_bitstream(contents)[1])
    locations: Locations = {}
    while reader.find_top_level_block():
        if reader.code == bitcode.MODULE_BLOCK:
            locations |= read_module(reader.enter_block())
    return locations


def read_module(reader: BlockReader) -> Locations:
    nodes: list[Node] = [None]
    locations: Locations = {}
    while reader.find_entry(1 << bitcode.METADATA_BLOCK | 1 << bitcode.FUNCTION_BLOCK, 0):
        if reader.code == bitcode.METADATA_BLOCK:
            locations |= read_metadata(reader.enter_block(), nodes)
        elif len(nodes) > 1 and has_metadata(function_reader := reader.enter_block()):
            # The metadata that only one function uses is in its block, and is numbered after that of the module.
            module_node_count = len(nodes)
            locations |= read_metadata(function_reader.enter_block(), nodes)
            del nodes[module_node_count:]
    return locations


def has_metadata(function_reader: BlockReader) -> bool:
    """Advance to the METADATA_BLOCK of a function, which precedes its instructions. Return whether there is one."""
    try:
        return function_reader.find_entry(1 << bitcode.METADATA_BLOCK, 0)
    except FormatError:  # an instruction has an abbreviation from the BLOCKINFO block
        return False


def read_metadata(reader: BlockReader, nodes: list[Node]) -> Locations:
    """Append the metadata of a block to `nodes`, and return the locations of the definitions among them."""
    definitions = []
    while reader.find_entry(0, ALL_CODES):
        if reader.code == bitcode.METADATA_STRINGS:
            nodes += read_metadata_strings(reader)
        elif reader.code not in CODES_WITHOUT_ID:
            is_file = reader.code == bitcode.METADATA_FILE and len(reader.operands) > FILE_DIRECTORY
            nodes.append(reader.operands if is_file else None)
            if is_external_definition(reader.code, reader.operands):
                definitions.append(reader.operands)
    locations: Locations = {}
    for operands in definitions:
        name = get_string(nodes, operands[LINKAGE_NAME] or operands[NAME])
        if operands[FILE] < len(nodes) and isinstance(file := nodes[operands[FILE]], list):
            path = os.path.join(get_string(nodes, file[FILE_DIRECTORY]), get_string(nodes, file[FILE_NAME]))
            locations[name[1:] if name.startswith(VERBATIM_PREFIX) else b"_" + name] = path, operands[LINE]
    return locations


def is_external_definition(code: int, operands: list[int]) -> bool:
    if code == bitcode.METADATA_SUBPROGRAM and len(operands) > SUBPROGRAM_FLAGS:
        return operands[SUBPROGRAM_FLAGS] & (SP_FLAG_DEFINITION | SP_FLAG_LOCAL_TO_UNIT) == SP_FLAG_DEFINITION
    if code == bitcode.METADATA_GLOBAL_VAR and len(operands) > VARIABLE_IS_DEFINITION:
        return bool(operands[VARIABLE_IS_DEFINITION]) and not operands[VARIABLE_IS_LOCAL]
    return False


def get_string(nodes: list[Node], operand: int) -> bytes:
    return node if operand < len(nodes) and isinstance(node := nodes[operand], bytes) else b""
