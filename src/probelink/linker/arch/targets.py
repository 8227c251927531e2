"""The supported architectures: their properties, and templates of the code that the linker synthesizes for them."""

from probelink.formats.macho.constants import (
    ARCHITECTURES,
    CPU_ARCH_ABI64,
    CPU_SUBTYPE_PTRAUTH_ABI,
    CPU_TYPE_ARM,
    CPU_TYPE_X86_64,
    UNWIND_ARM64_MODE_DWARF,
    UNWIND_ARM_MODE_DWARF,
    UNWIND_X86_64_MODE_DWARF,
)
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM64_PAGE21,
    ARM64_PAGE_OFFSET12,
    ARM_BRANCH24,
    AUTH_GOT_SIGNING,
    CONSTANT32,
    FUNCTION_POINTER_SIGNING,
    PC_RELATIVE32,
    POINTER,
    THUMB_BRANCH22,
    X86_64_BRANCH,
    X86_64_BRANCH_ADDEND,
)
from probelink.linker.model.tables import DIRECT, STUB_IF_BOUND, VIA_AUTH_GOT, VIA_GOT

TARGET_NAMES = ("arm64", "arm64e", "x86_64", "x86_64h", "arm64_32", "armv7", "armv7s", "armv7k", "armv6", "armv4t")
# The other architectures whose code each one can execute, in order of preference.
COMPATIBLE_ARCHITECTURES = {
    "x86_64h": ("x86_64",),
    "armv7s": ("armv7", "armv6", "armv4t"),
    "armv7": ("armv6", "armv4t"),
    "armv6": ("armv4t",),
}
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

X86_64_JUMP = bytes.fromhex("e9 00000000")
X86_64_INDIRECT_JUMP = bytes.fromhex("ff25 00000000")  # jmp *0(%rip)
X86_64_PUSH_IMMEDIATE = bytes.fromhex("68 00000000")
X86_64_PUSH_ADDRESS = bytes.fromhex("4c8d1d 00000000 4153")  # lea 0(%rip), %r11; push %r11
X86_64_LOAD_RSI = bytes.fromhex("488b35 00000000")  # mov 0(%rip), %rsi
X86_64_NOP = b"\x90"

ARM64_ADRP_X1, ARM64_ADRP_X16, ARM64_ADRP_X17 = 0x9000_0001, 0x9000_0010, 0x9000_0011
ARM64_ADD_X16, ARM64_ADD_X17 = 0x9100_0210, 0x9100_0231  # add xN, xN, #0
ARM64_LDR_X1 = {8: 0xF940_0021, 4: 0xB940_0021}  # ldr x1, [x1] or ldr w1, [x1], keyed by pointer size
ARM64_LDR_X16 = {8: 0xF940_0210, 4: 0xB940_0210}
ARM64_LDR_W16_LITERAL = 0x1800_0050  # ldr w16, .+8
ARM64_PUSH_X16_X17 = 0xA9BF_47F0  # stp x16, x17, [sp, #-16]!
ARM64_B, ARM64_BR_X16, ARM64_BRK = 0x1400_0000, 0xD61F_0200, 0xD420_0020
ARM64_LDR_X16_X17, ARM64_BRAA_X16_X17 = 0xF940_0230, 0xD71F_0A11

ARM_LDR_IP_LITERAL = 0xE59F_C000  # ldr ip, [pc, #offset], with the offset in the low 12 bits
ARM_LDR_IP_IP, ARM_LDR_PC_IP = 0xE59C_C000, 0xE59C_F000  # ldr ip, [ip] and ldr pc, [ip]
ARM_ADD_IP_PC, ARM_PUSH_IP = 0xE08F_C00C, 0xE52D_C004
ARM_B, ARM_BX_IP = 0xEA00_0000, 0xE12F_FF1C
THUMB_SWITCH_TO_ARM = 0x46C0_4778  # bx pc; nop

# A relocation of a template: offset, kind, indirection, the index of the operand that is its referent, and addend.
type TemplateReloc = tuple[int, int, int, int, int]


class Template:
    """The contents of a synthetic atom, and the relocations by which each instance refers to its operands.

    `signing` applies to the first relocation, if the output signs pointers.
    """

    def __init__(self, code: bytes, p2align: int, *relocs: TemplateReloc, signing: int = 0) -> None:
        self.code, self.p2align, self.relocs, self.signing = code, p2align, relocs, signing


def encode_instructions(*instructions: int) -> bytes:
    return b"".join(instruction.to_bytes(4, "little") for instruction in instructions)


def create_rip_reloc(offset: int, operand: int, indirection: int = DIRECT) -> TemplateReloc:
    """Return the relocation of a RIP-relative displacement at `offset` that ends its instruction."""
    return offset, PC_RELATIVE32, indirection, operand, -4


def create_page_relocs(offset: int, operand: int, indirection: int = DIRECT) -> tuple[TemplateReloc, TemplateReloc]:
    """Return the relocations of an adrp at `offset` and of the add or ldr that follows it."""
    return (offset, ARM64_PAGE21, indirection, operand, 0), (offset + 4, ARM64_PAGE_OFFSET12, indirection, operand, 0)


class Target:
    """The architecture of the output.

    The templates take these operands:

    - `stub_template`: the pointer that the stub jumps through.
    - `helper_header_template`: `__dyld_private` and the symbol `dyld_stub_binder`.
    - `helper_entry_template`: the helper header. Its CONSTANT32 is the offset of the symbol's lazy binding opcodes.
    - `objc_stub_templates`, by stub style: the selector reference and the symbol `_objc_msgSend`.
    - `thunk_templates`, by branch relocation kind, and `jump_template`: the destination.
    - `pointer_template`: the referent. `function_pointer_template` is a C function pointer, and `stub_pointer_template`
      is the pointer that a stub jumps through. They differ from it only on arm64e.
    """

    stub_template: Template
    helper_header_template: Template
    helper_entry_template: Template
    unwind_dwarf_mode: int  # the compact unwind mode that refers to an FDE in __eh_frame

    def __init__(self, name: str) -> None:
        self.name = name
        self.cputype, self.cpusubtype = ARCHITECTURES[name]
        self.object_cpusubtype = self.cpusubtype  # the cpusubtype that compilers emit, including any ABI version
        self.compatible_architectures = COMPATIBLE_ARCHITECTURES.get(name, ())
        self.word_size = 8 if self.cputype & CPU_ARCH_ABI64 else 4
        self.word_p2align = self.word_size.bit_length() - 1
        self.page_size = 16 * KIB
        self.min_page_size = 4 * KIB  # the smallest segment alignment that the kernel can map
        self.data_reference_range = 0  # the range in bytes of a PC-relative reference, or 0 if it is unlimited
        self.instruction_p2align = 0
        self.stub_section_name = "__stubs"
        self.got_section_name = "__got"
        self.has_blx = name != "armv4t"
        self.has_thumb = False  # a branch may need a thunk that switches the instruction set
        self.has_optimization_hints = False
        self.has_pointer_authentication = name == "arm64e"
        self.requires_pie = False
        self.requires_code_signature = False  # whether an image for macOS must have a code signature
        self.requires_full_pagezero = False  # the kernel rejects a __PAGEZERO that is smaller than 4 GiB
        self.runs_on_build_hosts = False  # an executable may be a build tool that runs on a system below its target
        self.requires_lc_main = False  # every system for this architecture supports LC_MAIN
        self.prefers_build_version = False  # only old iOS and tvOS devices need an LC_VERSION_MIN_* command
        self.has_separate_max_protection = False  # a segment's maximum protection may exceed its initial protection
        self.allows_text_relocations = False
        self.has_incompatible_subtypes = False
        self.static_page_size = 0  # the default segment alignment without dyld, or 0 if it is `page_size`
        self.relocates_from_writable_segment = False  # r_address of a local relocation is relative to that segment
        self.jump_template: Template | None = None  # the template of a thunk for --icf=safe_thunks
        self.pointer_template = self.create_pointer_template(0)
        self.function_pointer_template = self.create_pointer_template(FUNCTION_POINTER_SIGNING)
        self.stub_pointer_template = self.create_pointer_template(AUTH_GOT_SIGNING)
        self.objc_stub_templates: dict[str, Template] = {}
        self.thunk_templates: dict[int, Template] = {}
        self.branch_ranges: dict[int, int] = {}  # the range in bytes of each relocation kind that has a thunk template
        if self.cputype == CPU_TYPE_X86_64:
            self.configure_x86_64()
            self.create_x86_64_templates()
        elif self.cputype == CPU_TYPE_ARM:
            self.configure_arm()
            self.create_arm_templates()
        else:
            self.configure_arm64()
            self.create_arm64_templates()
            if self.has_pointer_authentication:
                self.configure_arm64e()

    def create_pointer_template(self, signing: int) -> Template:
        return Template(bytes(self.word_size), self.word_p2align, (0, POINTER, DIRECT, 0, 0), signing=signing)

    def configure_x86_64(self) -> None:
        self.page_size, self.data_reference_range = 4 * KIB, 2 * GIB
        self.unwind_dwarf_mode = UNWIND_X86_64_MODE_DWARF
        self.relocates_from_writable_segment = self.has_separate_max_protection = self.runs_on_build_hosts = True

    def create_x86_64_templates(self) -> None:
        self.jump_template = Template(X86_64_JUMP, 1, (1, X86_64_BRANCH, DIRECT, 0, X86_64_BRANCH_ADDEND))
        self.stub_template = Template(X86_64_INDIRECT_JUMP, 1, create_rip_reloc(2, 0))
        header_code = X86_64_PUSH_ADDRESS + X86_64_INDIRECT_JUMP + X86_64_NOP
        self.helper_header_template = Template(header_code, 2, create_rip_reloc(3, 0), create_rip_reloc(11, 1, VIA_GOT))
        entry_code = X86_64_PUSH_IMMEDIATE + X86_64_JUMP
        self.helper_entry_template = Template(
            entry_code, 0, (1, CONSTANT32, DIRECT, 0, 0), (6, X86_64_BRANCH, DIRECT, 0, X86_64_BRANCH_ADDEND)
        )
        objc_stub_code = X86_64_LOAD_RSI + X86_64_INDIRECT_JUMP
        objc_stub = Template(objc_stub_code, 0, create_rip_reloc(3, 0), create_rip_reloc(9, 1, VIA_GOT))
        self.objc_stub_templates = {"fast": objc_stub, "small": objc_stub}

    def configure_arm64(self) -> None:
        self.instruction_p2align = 2
        self.unwind_dwarf_mode = UNWIND_ARM64_MODE_DWARF
        self.min_page_size, self.data_reference_range = self.page_size, 4 * GIB if self.word_size == 8 else 0
        self.has_optimization_hints = self.requires_pie = self.requires_lc_main = True
        self.requires_code_signature = self.requires_full_pagezero = self.prefers_build_version = self.word_size == 8
        self.has_incompatible_subtypes = self.word_size == 8
        self.branch_ranges = {ARM64_BRANCH26: 128 * MIB}

    def create_arm64_templates(self) -> None:
        jump = encode_instructions(ARM64_B)
        indirect_jump = encode_instructions(ARM64_ADRP_X16, ARM64_LDR_X16[self.word_size], ARM64_BR_X16)
        self.jump_template = Template(jump, 2, (0, ARM64_BRANCH26, DIRECT, 0, 0))
        self.stub_template = Template(indirect_jump, 2, *create_page_relocs(0, 0))
        header_code = encode_instructions(ARM64_ADRP_X17, ARM64_ADD_X17, ARM64_PUSH_X16_X17) + indirect_jump
        self.helper_header_template = Template(
            header_code, 2, *create_page_relocs(0, 0), *create_page_relocs(12, 1, VIA_GOT)
        )
        entry_code = encode_instructions(ARM64_LDR_W16_LITERAL, ARM64_B, 0)
        self.helper_entry_template = Template(
            entry_code, 2, (4, ARM64_BRANCH26, DIRECT, 0, 0), (8, CONSTANT32, DIRECT, 0, 0)
        )
        load_selector = encode_instructions(ARM64_ADRP_X1, ARM64_LDR_X1[self.word_size])
        padding = encode_instructions(ARM64_BRK, ARM64_BRK, ARM64_BRK)
        self.objc_stub_templates["fast"] = Template(
            load_selector + indirect_jump + padding, 5, *create_page_relocs(0, 0), *create_page_relocs(8, 1, VIA_GOT)
        )
        self.objc_stub_templates["small"] = Template(
            load_selector + jump, 2, *create_page_relocs(0, 0), (8, ARM64_BRANCH26, STUB_IF_BOUND, 1, 0)
        )
        thunk_code = encode_instructions(ARM64_ADRP_X16, ARM64_ADD_X16, ARM64_BR_X16)
        self.thunk_templates[ARM64_BRANCH26] = Template(thunk_code, 2, *create_page_relocs(0, 0))

    def configure_arm64e(self) -> None:
        """Replace each jump through a pointer with one that authenticates the pointer against its address."""
        self.object_cpusubtype |= CPU_SUBTYPE_PTRAUTH_ABI
        self.stub_section_name = "__auth_stubs"
        indirect_jump = encode_instructions(ARM64_ADRP_X17, ARM64_ADD_X17, ARM64_LDR_X16_X17, ARM64_BRAA_X16_X17)
        self.stub_template = Template(indirect_jump, 2, *create_page_relocs(0, 0))
        load_selector = encode_instructions(ARM64_ADRP_X1, ARM64_LDR_X1[self.word_size])
        objc_stub_code = load_selector + indirect_jump + encode_instructions(ARM64_BRK, ARM64_BRK)
        self.objc_stub_templates["fast"] = Template(
            objc_stub_code, 5, *create_page_relocs(0, 0), *create_page_relocs(8, 1, VIA_AUTH_GOT)
        )

    def configure_arm(self) -> None:
        self.requires_pie = self.name == "armv7k"
        self.static_page_size = 4 * KIB
        self.instruction_p2align = 1
        self.unwind_dwarf_mode = UNWIND_ARM_MODE_DWARF
        self.stub_section_name, self.got_section_name = "__picsymbolstub4", "__nl_symbol_ptr"
        self.has_thumb = self.allows_text_relocations = self.has_incompatible_subtypes = True
        thumb_range = 16 * MIB if self.name.startswith("armv7") else 4 * MIB
        self.branch_ranges = {ARM_BRANCH24: 32 * MIB, THUMB_BRANCH22: thumb_range}

    def create_arm_templates(self) -> None:
        """Create the templates for 32-bit ARM. Each loads its relocated values from literals after the code."""
        if self.has_blx:
            stub_code = encode_instructions(ARM_LDR_IP_LITERAL | 4, ARM_ADD_IP_PC, ARM_LDR_PC_IP, 0)
            self.stub_template = Template(stub_code, 2, (12, PC_RELATIVE32, DIRECT, 0, 0))
        else:  # on ARMv4T, `ldr pc` does not switch to Thumb
            stub_code = encode_instructions(ARM_LDR_IP_LITERAL | 8, ARM_ADD_IP_PC, ARM_LDR_IP_IP, ARM_BX_IP, 0)
            self.stub_template = Template(stub_code, 2, (16, PC_RELATIVE32, DIRECT, 0, 4))
        push_arguments = encode_instructions(ARM_PUSH_IP, ARM_LDR_IP_LITERAL | 16, ARM_ADD_IP_PC, ARM_PUSH_IP)
        header_code = push_arguments + encode_instructions(ARM_LDR_IP_LITERAL | 8, ARM_ADD_IP_PC, ARM_LDR_PC_IP, 0, 0)
        self.helper_header_template = Template(
            header_code, 2, (28, PC_RELATIVE32, DIRECT, 0, 12), (32, PC_RELATIVE32, VIA_GOT, 1, 4)
        )
        entry_code = encode_instructions(ARM_LDR_IP_LITERAL, ARM_B, 0)
        self.helper_entry_template = Template(
            entry_code, 2, (4, ARM_BRANCH24, DIRECT, 0, 0), (8, CONSTANT32, DIRECT, 0, 0)
        )
        thunk_code = encode_instructions(ARM_LDR_IP_LITERAL | 4, ARM_ADD_IP_PC, ARM_BX_IP, 0)
        thumb_thunk_code = encode_instructions(THUMB_SWITCH_TO_ARM) + thunk_code
        self.thunk_templates[ARM_BRANCH24] = Template(thunk_code, 2, (12, PC_RELATIVE32, DIRECT, 0, 0))
        self.thunk_templates[THUMB_BRANCH22] = Template(thumb_thunk_code, 2, (16, PC_RELATIVE32, DIRECT, 0, 0))
