"""Generates the assembly source of one object file, in the ways that compilers and programmers write it."""

from enum import StrEnum, auto

from testkit.random_programs.choices import Kind
from testkit.random_programs.instructions import INSTRUCTION_SETS, THUMB, X86_64
from testkit.random_programs.sdk import PERSONALITY_NAMES

CODE_SECTION = "__TEXT,__text,regular,pure_instructions"
UNUSUAL_CODE_SECTIONS = [
    "__TEXT,__StaticInit,regular,pure_instructions",
    "__TEXT,__routines,regular,pure_instructions",
    "__TEXT,__retained,regular,pure_instructions+no_dead_strip",
    "__TEXT,__textcoal_nt,coalesced,pure_instructions",
    "__TEXT_EXEC,__text,regular,pure_instructions",
]
WRITABLE_SECTIONS = ["__DATA,__data", "__DATA,__const"]
UNUSUAL_WRITABLE_SECTIONS = [
    "__DATA,__table",
    "__DATA,__registry,regular,no_dead_strip",
    "__DATA,__metadata,regular,live_support",
    "__DATA,__datacoal_nt,coalesced",
    "__DATA,__const_coal,coalesced",
    "__DATA_CONST,__table",
    "__DATA_DIRTY,__data",
    "__VENDOR,__table",
]
READ_ONLY_SECTIONS = ["__TEXT,__const"]
UNUSUAL_READ_ONLY_SECTIONS = ["__TEXT,__table", "__TEXT,__const_coal,coalesced", "__VENDOR,__bytes"]
STRING_SECTIONS = ["__TEXT,__cstring", "__TEXT,__oslogstring", "__TEXT,__names"]
STRINGS = ["a", "link", "relink", "probelink", "a string that is long enough to be aligned"]
DW_EH_PE_INDIRECT_PCREL_SDATA4, DW_EH_PE_PCREL = 0x9B, 0x10
MIN_DATA_SIZE = 4
SIGNING_KEYS = ["ia", "ib", "da", "db"]


class Linkage(StrEnum):
    LOCAL = auto()
    HIDDEN = auto()
    GLOBAL = auto()
    WEAK = auto()
    WEAK_HIDDEN = auto()
    AUTO_HIDDEN = auto()


LINKAGE_DIRECTIVES = {
    Linkage.LOCAL: [],
    Linkage.HIDDEN: [".globl", ".private_extern"],
    Linkage.GLOBAL: [".globl"],
    Linkage.WEAK: [".globl", ".weak_definition"],
    Linkage.WEAK_HIDDEN: [".globl", ".weak_definition", ".private_extern"],
    Linkage.AUTO_HIDDEN: [".globl", ".weak_def_can_be_hidden"],
}


class Unit:
    """The source of the object `name`.o. Its definitions refer to random elements of `visible_symbols`."""

    def __init__(self, choices, target, name):
        self.choices, self.target, self.name = choices, target, name
        self.instructions = INSTRUCTION_SETS[target.arch]
        self.has_subsections = True
        self.lines = [".syntax unified", ".thumb"] if self.instructions is THUMB else []
        self.visible_symbols, self.local_names, self.weak_import_names = [], set(), set()

    def _emit_template(self, template, operand):
        self.lines.append(template.format(operand, self.choices.create_name("Ltemporary")))

    def _choose_symbol(self, *kinds, is_defined=False):
        """Return a visible symbol of one of `kinds`, or None. If `is_defined` is true, it is not an import."""
        candidates = [
            symbol for symbol in self.visible_symbols if symbol.kind in kinds and not (is_defined and symbol.is_import)
        ]
        if not candidates:
            return None
        symbol = self.choices.choice(candidates)
        if symbol.name in self.weak_import_names:
            self.lines.append(f".weak_reference {symbol.name}")
        return symbol

    def _choose_section(self, common_sections, unusual_sections):
        is_unusual = self.choices.use_feature("unusual sections", 0.4)
        return self.choices.choice(unusual_sections if is_unusual else common_sections)

    def _emit_alignment(self, minimum_p2align):
        """Emit an alignment. One that is too small leaves an atom at a nonzero offset from its section's alignment."""
        if self.choices.use_feature("odd alignments", 0.8, enabled_fraction=0.5):
            p2align = self.choices.choice([0, 0, 0, 1, 2, 4, 6])
        else:
            p2align = self.choices.choice([3, 3, 4])
        self.lines.append(f".p2align {max(p2align, minimum_p2align)}")

    def _emit_linkage(self, symbol, linkage):
        self.lines += [f"{directive} {symbol.name}" for directive in LINKAGE_DIRECTIVES[linkage]]
        # In ld64, the directive on a weak definition that does not prevail has no effect.
        if self.choices.use_feature("no_dead_strip symbols", 0.1) and not symbol.is_weak:
            self.lines.append(f".no_dead_strip {symbol.name}")

    def define_symbol(self, symbol, linkage):
        """Emit a definition of `symbol`, whose contents differ from those of every other definition."""
        self._emit_linkage(symbol, linkage)
        if symbol.kind == Kind.FUNCTION:
            self._define_function(symbol.name)
        elif symbol.kind == Kind.THREAD_LOCAL:
            self._define_thread_local(symbol.name)
        elif not symbol.is_weak and self.choices.flip_coin(0.2):
            size, p2align = self.choices.choice([4, 7, 100, 20000]), self.choices.choice([0, 2, 3, 6])
            section = self._choose_section(["__DATA,__bss", "__DATA,__common"], ["__DATA,__pool", "__VENDOR,__zeros"])
            self.lines.append(f".zerofill {section},{symbol.name},{size},{p2align}")
        else:
            self._define_data(symbol.name, symbol.is_weak)

    def define_common_symbol(self, name, is_hidden):
        self.lines += [f".private_extern {name}"] * is_hidden
        self.lines.append(f".comm {name},{self.choices.choice([4, 6, 40, 3000])},{self.choices.choice([0, 2, 3, 5])}")

    def define_absolute_symbol(self, name):
        self.lines += [f".globl {name}", f"{name} = {self.choices.getrandbits(20)}"]

    def _define_function(self, name):
        choices, instructions = self.choices, self.instructions
        self.lines.append(f".section {self._choose_section([CODE_SECTION], UNUSUAL_CODE_SECTIONS)}")
        self._emit_alignment(instructions.code_p2align)
        self.lines += [f".thumb_func {name}"] * (instructions is THUMB)
        self.lines.append(f"{name}:")
        has_unwind_info = instructions is not THUMB and choices.use_feature("unwind", 0.8, enabled_fraction=0.6)
        has_frame = has_unwind_info and choices.flip_coin(0.7)
        self.lines += [".cfi_startproc"] * has_unwind_info + [instructions.prologue] * has_frame
        lsda_name = self._emit_unwind_details() if has_frame else None
        self._emit_template(instructions.load_constant, choices.getrandbits(16))
        for _ in range(choices.randint(0, 5)):
            self._emit_code_reference()
        self.lines += [instructions.epilogue] * has_frame
        if choices.flip_coin(0.2) and (callee := self._choose_symbol(Kind.FUNCTION)):
            self._emit_template(instructions.tail_call, callee.name)
        else:
            self.lines.append(instructions.return_instruction)
        if choices.use_feature("data in code", 0.3, enabled_fraction=0.2):
            self.lines += [".data_region", f".long {choices.getrandbits(16) | 1}", ".end_data_region"]
        self.lines += [".cfi_endproc"] * has_unwind_info
        if has_unwind_info and choices.use_feature("padded functions", 0.5):
            self.lines.append("nop")
        if lsda_name:
            self.lines += [".section __TEXT,__gcc_except_tab", ".p2align 2", f"{lsda_name}:"]
            self._emit_random_bytes(8)

    def _emit_unwind_details(self):
        """Emit a rule that needs DWARF, a personality, or neither. Return the name of the function's LSDA, or None."""
        choices = self.choices
        if choices.use_feature("DWARF unwind", 0.4, enabled_fraction=0.6):
            self.lines.append(".cfi_escape 0x2e, 0x10")  # DW_CFA_GNU_args_size
        if not choices.use_feature("exceptions", 0.4, enabled_fraction=0.6):
            return None
        personality_name, lsda_name = choices.choice(PERSONALITY_NAMES), choices.create_name("GCC_except_table")
        if choices.use_feature("own personality", 0.4):
            routine = self._choose_symbol(Kind.FUNCTION, is_defined=True)
            personality_name = personality_name if routine.name in self.local_names else routine.name
        self.lines.append(f".cfi_personality {DW_EH_PE_INDIRECT_PCREL_SDATA4}, {personality_name}")
        self.lines.append(f".cfi_lsda {DW_EH_PE_PCREL}, {lsda_name}")
        return lsda_name

    def _emit_code_reference(self):
        choices, instructions = self.choices, self.instructions
        if choices.flip_coin(0.15):
            self._emit_template(instructions.load_address, self._define_literal())
            return
        symbol = self._choose_symbol(*Kind)
        if symbol.kind == Kind.THREAD_LOCAL:
            template = instructions.load_thread_local
        elif symbol.kind == Kind.FUNCTION and choices.flip_coin(0.7):
            template = instructions.call
        elif symbol.name in self.local_names:
            template = instructions.load_address
        elif symbol.is_import or symbol.is_weak or instructions is THUMB:
            template = instructions.load_from_got
        else:
            template = choices.choice([instructions.load_address, instructions.load_from_got])
        self._emit_template(template, symbol.name)

    def _define_literal(self):
        """Emit a string or a number that other objects may also have, and return its label."""
        choices, label = self.choices, self.choices.create_name("Lliteral")
        if choices.flip_coin(0.7):
            section = self._choose_section(STRING_SECTIONS[:1], STRING_SECTIONS[1:])
            contents = f'{section},cstring_literals\n{label}: .asciz "{choices.choice(STRINGS)}"'
        else:
            size = choices.choice([4, 8, 16])
            contents = f"__TEXT,__literal{size},{size}byte_literals\n.balign {size}\n"
            contents += f"{label}: .fill {size}, 1, {size + choices.randint(1, 3)}"
        self.lines.append(f".pushsection {contents}\n.popsection")
        return label

    def _emit_random_bytes(self, size):
        self.lines.append(f".byte {', '.join(str(self.choices.randint(1, 255)) for _ in range(size))}")

    def _define_data(self, name, is_weak):
        choices = self.choices
        if is_writable := choices.flip_coin(0.7):
            self.lines.append(f".section {self._choose_section(WRITABLE_SECTIONS, UNUSUAL_WRITABLE_SECTIONS)}")
        else:
            self.lines.append(f".section {self._choose_section(READ_ONLY_SECTIONS, UNUSUAL_READ_ONLY_SECTIONS)}")
        self._emit_alignment(0)
        self.lines.append(f"{name}:")
        self._emit_random_bytes(choices.randint(MIN_DATA_SIZE, 13))
        if not is_weak and choices.use_feature("alternate entries", 0.3, enabled_fraction=0.2):
            entry_name = choices.create_name("_alternate")
            self.lines += [f".globl {entry_name}", f".alt_entry {entry_name}", f"{entry_name}:"]
            self._emit_random_bytes(MIN_DATA_SIZE)
        if choices.use_feature("relative offsets", 0.4, enabled_fraction=0.25):
            self._emit_relative_offset()
        for _ in range(choices.randint(0, 3) * is_writable):
            self._emit_pointer()

    def _emit_relative_offset(self):
        symbol = self._choose_symbol(Kind.FUNCTION, Kind.DATA)
        # The diff cannot tell that two GOT slots behind an offset differ only by the rule mixed-weakness.
        has_mixed_weakness = symbol.is_import and "weak and strong imports" in self.choices.used_features
        if self.instructions is not THUMB and not has_mixed_weakness:
            self.lines.append(".p2align 2")
            # For x86_64, the assembler subtracts only from symbols of the same object.
            is_foreign = self.instructions is X86_64 and symbol.name not in self.local_names
            is_indirect = symbol.is_import or symbol.is_weak or is_foreign
            self._emit_template(self.instructions.got_offset if is_indirect else "{1}: .long {0}-{1}", symbol.name)

    def _emit_pointer(self):
        choices, instructions = self.choices, self.instructions
        can_be_signed = True
        if choices.flip_coin(0.15):
            operand = self._define_literal()
            can_be_signed = "cstring_literals" in self.lines[-1]  # Otherwise the relocation has no symbol.
        elif (symbol := self._choose_symbol(Kind.FUNCTION, Kind.DATA)).kind == Kind.FUNCTION:
            operand = symbol.name
        else:
            is_bound = symbol.is_import and "definition of an exported name" not in choices.used_features
            addends = [0, 0, 300, 1 << 20] if is_bound else range(MIN_DATA_SIZE)
            operand = f"{symbol.name}+{choices.choice(addends)}"
        if not choices.use_feature("unaligned pointers", 0.3, enabled_fraction=0.04):
            self.lines.append(f".p2align {instructions.pointer_p2align}")
        operand = self._sign_operand(operand) if can_be_signed else operand
        self.lines.append(f"{instructions.pointer_directive} {operand}")

    def _sign_operand(self, operand):
        """Return `operand`, which may get a random signing schema if the target is arm64e."""
        choices = self.choices
        if self.target.arch != "arm64e" or not choices.use_feature("signed pointers", 0.7, enabled_fraction=0.9):
            return operand
        key, discriminator = choices.choice(SIGNING_KEYS), choices.choice([0, 0xFFFF, choices.getrandbits(16)])
        return f"({operand})@AUTH({key},{discriminator}{',addr' * choices.flip_coin()})"

    def _define_thread_local(self, name):
        choices, template_name = self.choices, f"{name}$tlv$init"
        if choices.flip_coin():
            self.lines.append(f".tbss {template_name}, {choices.choice([4, 9, 200])}, {choices.choice([0, 2, 4])}")
        else:
            self.lines.append(".section __DATA,__thread_data,thread_local_regular")
            self._emit_alignment(0)
            self.lines.append(f"{template_name}:")
            self._emit_random_bytes(choices.randint(MIN_DATA_SIZE, 13))
        self.lines.append(".section __DATA,__thread_vars,thread_local_variables")
        is_first_descriptor = self.lines.count(self.lines[-1]) == 1
        if "weak definitions" in choices.used_features:  # Only ld64 selects a weak descriptor by its alignment.
            self.lines.append(f".p2align {self.instructions.pointer_p2align}")
        elif is_first_descriptor and choices.use_feature("aligned descriptors", 0.7):
            self.lines.append(".p2align 4")
        self.lines.append(f"{name}: {self.instructions.pointer_directive} __tlv_bootstrap, 0, {template_name}")

    def add_initializer(self):
        """Emit a pointer to an initializer or a terminator, in a section that may lack its type."""
        choices = self.choices
        is_defined = not choices.use_feature("imported initializers", 0.3, enabled_fraction=0.15)
        function = self._choose_symbol(Kind.FUNCTION, is_defined=is_defined)
        section = choices.choice(["__DATA,__mod_init_func"] * 3 + ["__DATA,__mod_term_func"])
        if not choices.use_feature("untyped initializers", 0.5):
            section += f",{section.removeprefix('__DATA,__')}s"
        self.lines += [f".section {section}", f".p2align {self.instructions.pointer_p2align}"]
        self.lines.append(f"{self.instructions.pointer_directive} {self._sign_operand(function.name)}")
