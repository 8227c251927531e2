"""The layouts of ELF relocation entries, and the relocation types that occur in data sections."""

from struct import Struct

from probelink.formats.binary.elf_headers import SHT_REL, SHT_RELA

# The entry layouts, by section type and word size. The fields are r_offset, r_info and, for SHT_RELA, r_addend.
RELOCATION_RECORDS = {
    (SHT_REL, 4): Struct("<II"),
    (SHT_REL, 8): Struct("<QQ"),
    (SHT_RELA, 4): Struct("<IIi"),
    (SHT_RELA, 8): Struct("<QQq"),
}
R_SYMBOL_SHIFTS = {4: 8, 8: 32}  # the position of the symbol index in r_info, by word size
R_NONE = 0

# A relocation kind is a tuple of (field size, whether the value is PC-relative).
ABSOLUTE_32, ABSOLUTE_64 = (4, False), (8, False)
PC_RELATIVE_32, PC_RELATIVE_64 = (4, True), (8, True)

# The kind of each supported relocation, by architecture and relocation type.
DATA_RELOCATIONS = {
    "x86_64": {
        1: ABSOLUTE_64,  # R_X86_64_64
        2: PC_RELATIVE_32,  # R_X86_64_PC32
        8: ABSOLUTE_64,  # R_X86_64_RELATIVE
        10: ABSOLUTE_32,  # R_X86_64_32
        24: PC_RELATIVE_64,  # R_X86_64_PC64
    },
    "i386": {
        1: ABSOLUTE_32,  # R_386_32
        2: PC_RELATIVE_32,  # R_386_PC32
        8: ABSOLUTE_32,  # R_386_RELATIVE
    },
    "arm64": {
        257: ABSOLUTE_64,  # R_AARCH64_ABS64
        258: ABSOLUTE_32,  # R_AARCH64_ABS32
        260: PC_RELATIVE_64,  # R_AARCH64_PREL64
        261: PC_RELATIVE_32,  # R_AARCH64_PREL32
        1027: ABSOLUTE_64,  # R_AARCH64_RELATIVE
    },
    "arm": {
        2: ABSOLUTE_32,  # R_ARM_ABS32
        3: PC_RELATIVE_32,  # R_ARM_REL32
        23: ABSOLUTE_32,  # R_ARM_RELATIVE
    },
    "hexagon": {
        6: ABSOLUTE_32,  # R_HEX_32
        31: PC_RELATIVE_32,  # R_HEX_32_PCREL
        35: ABSOLUTE_32,  # R_HEX_RELATIVE
    },
    "ppc64": {
        22: ABSOLUTE_64,  # R_PPC64_RELATIVE
        26: PC_RELATIVE_32,  # R_PPC64_REL32
        38: ABSOLUTE_64,  # R_PPC64_ADDR64
        44: PC_RELATIVE_64,  # R_PPC64_REL64
    },
}
