"""Decodes the lengths and the branches of x86-64 instructions.

A full disassembler would take longer than processing all the samples of a profile.
"""

import cython

from probelink.columns.types import Bytes, i64
from probelink.columns.unaligned import load32, sign_extend
from probelink.isa.instructions import (
    CALL,
    CONDITIONAL_JUMP,
    INDIRECT_JUMP,
    JUMP,
    NO_TARGET,
    NON_BRANCH,
    RETURN,
    InstructionTable,
    append_instruction,
)

# The form of each opcode, which determines the bytes that follow it: first the one-byte map, then the 0F map.
OPCODE_FORMS = (
    b"mmmmbz..mmmmbz.x mmmmbz..mmmmbz.. mmmmbzp.mmmmbzp. mmmmbzp.mmmmbzp."
    b"pppppppppppppppp ................ ..vmppppzZbB.... jjjjjjjjjjjjjjjj"
    b"BZ.Bmmmmmmmmmmmm ................ oooo....bz...... bbbbbbbbqqqqqqqq"
    b"BBSRvvBZe.SR.b.R mmmm.X..mmmmmmmm jjjjbbbbCK.J.... p.pp..gG......mF"
    b"mmmm.........m.B mmmmmmmmmmmmmmmm mmmm....mmmmmmmm ........t.T....."
    b"mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm BBBBmmm.mmmmmmmm"
    b"kkkkkkkkkkkkkkkk mmmmmmmmmmmmmmmm ...mBm.....mBmmm mmmmmmmmmmBmmmmm"
    b"mmBmBBBm........ mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm mmmmmmmmmmmmmmmm"
).replace(b" ", b"")
MAP_0F_OFFSET = 256

# The letters in OPCODE_FORMS. "." is an opcode with no operand bytes. IMMZ is 16 or 32 bits, by the operand size.
PREFIX = ord("p")
ESCAPE_0F = ord("x")
REX2_PREFIX = ord("X")
VECTOR_PREFIX = ord("v")  # VEX or EVEX
ESCAPE_0F38 = ord("t")  # followed by an opcode and ModRM
ESCAPE_0F3A = ord("T")  # followed by an opcode, ModRM and an 8-bit immediate
MODRM = ord("m")
MODRM_IMM8 = ord("B")
MODRM_IMMZ = ord("Z")
GROUP3_IMM8 = ord("g")  # in group 3, only TEST has an immediate
GROUP3_IMMZ = ord("G")
GROUP5 = ord("F")  # includes the indirect calls and jumps
IMM8 = ord("b")
IMMZ = ord("z")
IMMZ_OR_IMM64 = ord("q")
MEMORY_OFFSET = ord("o")
ENTER = ord("e")
JCC_REL8 = ord("j")
JCC_REL32 = ord("k")
JMP_REL8 = ord("J")
JMP_REL32 = ord("K")
CALL_REL32 = ord("C")
RET = ord("R")
RET_IMM16 = ord("S")

OPERAND_SIZE_PREFIX = 0x66
ADDRESS_SIZE_PREFIX = 0x67
REX_W_MASK = 0xF8
REX_W = 0x48
REX2_MAP_BIT = 0x80
REX2_W_BIT = 0x08
VEX2_PREFIX = 0xC5
VEX3_PREFIX = 0xC4

# The opcode map field of a VEX or EVEX prefix.
MAP_MASK = 7
MAP_0F = 1
MAP_0F3A = 3
MAP_PROMOTED = 4  # APX's promoted instructions from the one-byte map

# The fields of ModRM and SIB.
MOD_SHIFT = 6
MOD_DISP8 = 1
MOD_DISP32 = 2
MOD_REGISTER = 3
REG_SHIFT = 3
REGISTER_MASK = 7
RM_SIB = 4
BASE_DISP32 = 5

# The opcode extensions in the `reg` field of ModRM.
GROUP3_LAST_TEST = 1
GROUP5_CALL_NEAR = 2
GROUP5_CALL_FAR = 3
GROUP5_JMP_NEAR = 4
GROUP5_JMP_FAR = 5

MAX_PREFIX_COUNT = 14
PADDING_SIZE = 32  # lets the decoder read past the end of a truncated instruction


@cython.final
@cython.cclass
class X86Decoder:
    opcode_forms: Bytes
    code: Bytes
    offset: i64

    # Set by the prefixes of the current instruction.
    immz_size: i64
    has_rex_w: bool
    has_address_size_prefix: bool

    def __init__(self, code: Bytes) -> None:
        self.opcode_forms = memoryview(OPCODE_FORMS)
        self.code = memoryview(bytes(code) + bytes(PADDING_SIZE))
        self.offset = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_byte(self) -> i64:
        self.offset += 1
        return self.code[self.offset - 1]

    @cython.cfunc
    @cython.nogil
    def read_vector_opcode(self, prefix: i64) -> i64:
        """Consume the payload of the VEX or EVEX `prefix` and the opcode, and return the opcode's form."""
        opcode_map: i64 = MAP_0F if prefix == VEX2_PREFIX else self.code[self.offset] & MAP_MASK
        self.offset += 1 if prefix == VEX2_PREFIX else 2 if prefix == VEX3_PREFIX else 3
        opcode: i64 = self.read_byte()
        if opcode_map == MAP_0F:
            return self.opcode_forms[MAP_0F_OFFSET + opcode]
        form: i64 = self.opcode_forms[opcode]
        if opcode_map == MAP_PROMOTED and form in (MODRM_IMM8, MODRM_IMMZ, GROUP3_IMM8, GROUP3_IMMZ):
            return form
        return MODRM_IMM8 if opcode_map == MAP_0F3A else MODRM

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_opcode(self) -> i64:
        """Consume the prefixes and the opcode, and return the opcode's form."""
        self.immz_size, self.has_rex_w, self.has_address_size_prefix = 4, False, False
        prefix_limit: i64 = self.offset + MAX_PREFIX_COUNT
        byte: i64 = self.read_byte()
        while self.opcode_forms[byte] == PREFIX and self.offset <= prefix_limit:
            self.has_rex_w = byte & REX_W_MASK == REX_W
            self.immz_size = 4 if self.has_rex_w else 2 if byte == OPERAND_SIZE_PREFIX else self.immz_size
            self.has_address_size_prefix |= byte == ADDRESS_SIZE_PREFIX
            byte = self.read_byte()
        form: i64 = self.opcode_forms[byte]
        if form == VECTOR_PREFIX:
            return self.read_vector_opcode(byte)
        if form == REX2_PREFIX:
            payload: i64 = self.read_byte()
            self.has_rex_w = payload & REX2_W_BIT != 0
            return self.opcode_forms[self.read_byte() + (MAP_0F_OFFSET if payload & REX2_MAP_BIT else 0)]
        if form == ESCAPE_0F:
            form = self.opcode_forms[MAP_0F_OFFSET + self.read_byte()]
            if form in (ESCAPE_0F38, ESCAPE_0F3A):
                self.offset += 1
        return form

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_modrm(self) -> i64:
        """Consume ModRM with its SIB byte and displacement, and return the opcode extension."""
        modrm: i64 = self.read_byte()
        mod: i64 = modrm >> MOD_SHIFT
        if mod != MOD_REGISTER:
            base_register: i64 = modrm & REGISTER_MASK
            if base_register == RM_SIB:
                base_register = self.read_byte() & REGISTER_MASK
            self.offset += 1 if mod == MOD_DISP8 else 4 if mod == MOD_DISP32 or base_register == BASE_DISP32 else 0
        return modrm >> REG_SHIFT & REGISTER_MASK

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_immediate_size(self, form: i64, opcode_extension: i64) -> i64:
        if form in (GROUP3_IMM8, GROUP3_IMMZ):
            return 0 if opcode_extension > GROUP3_LAST_TEST else 1 if form == GROUP3_IMM8 else self.immz_size
        if form in (IMM8, MODRM_IMM8, ESCAPE_0F3A, JCC_REL8, JMP_REL8):
            return 1
        if form in (IMMZ, MODRM_IMMZ, IMMZ_OR_IMM64):
            return 8 if form == IMMZ_OR_IMM64 and self.has_rex_w else self.immz_size
        if form in (JCC_REL32, JMP_REL32, CALL_REL32):
            return 4
        if form == MEMORY_OFFSET:
            return 4 if self.has_address_size_prefix else 8
        return 3 if form == ENTER else 2 if form == RET_IMM16 else 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def decode_instruction(self, table: InstructionTable, start_offset: i64, code_size: i64) -> None:
        instruction_offset: i64 = self.offset
        form: i64 = self.read_opcode()
        opcode_extension: i64 = 0
        if form in (MODRM, MODRM_IMM8, MODRM_IMMZ, ESCAPE_0F38, ESCAPE_0F3A, GROUP3_IMM8, GROUP3_IMMZ, GROUP5):
            opcode_extension = self.read_modrm()
        immediate_size: i64 = self.get_immediate_size(form, opcode_extension)
        kind: i64 = classify_instruction(form, opcode_extension)
        target_offset: i64 = NO_TARGET
        if kind not in (NON_BRANCH, RETURN) and immediate_size:
            displacement: i64 = sign_extend(load32(self.code, self.offset), 8 * immediate_size)
            target_offset = start_offset + self.offset + immediate_size + displacement
        self.offset = min(self.offset + immediate_size, code_size)
        size: i64 = self.offset - instruction_offset
        append_instruction(table, start_offset + instruction_offset, size, kind, target_offset)


@cython.cfunc
@cython.inline
@cython.nogil
def classify_instruction(form: i64, opcode_extension: i64) -> i64:
    if form in (JCC_REL8, JCC_REL32):
        return CONDITIONAL_JUMP
    if form in (JMP_REL8, JMP_REL32):
        return JUMP
    if form == GROUP5:
        if opcode_extension in (GROUP5_CALL_NEAR, GROUP5_CALL_FAR):
            return CALL
        return INDIRECT_JUMP if opcode_extension in (GROUP5_JMP_NEAR, GROUP5_JMP_FAR) else NON_BRANCH
    return CALL if form == CALL_REL32 else RETURN if form in (RET, RET_IMM16) else NON_BRANCH


def decode_instructions(table: InstructionTable, code: Bytes, start_offset: i64) -> None:
    """Append the instructions in `code`, whose first byte is at `start_offset`, to `table`."""
    decoder: X86Decoder = X86Decoder(code)
    code_size: i64 = len(code)
    while decoder.offset < code_size:
        decoder.decode_instruction(table, start_offset, code_size)
