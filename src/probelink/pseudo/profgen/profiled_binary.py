"""The binary that was sampled: its instructions, its functions and its probes, with orphan GUIDs repaired."""

import re
from itertools import groupby

from probelink.errors import ErrorContext, FormatError
from probelink.isa import arm64, x86_64
from probelink.isa.instructions import EXTERNAL, NO_FUNCTION, InstructionTable
from probelink.named_tuples import NamedTuple
from probelink.pseudo.orphans import find_orphans, replace_orphan_guids
from probelink.pseudo.probed import ProbedFile
lazy from probelink.files import StrPath
lazy from probelink.formats.binary import Binary, Function, Section
lazy from probelink.formats.binary.elf import ElfBinary

DECODERS = {
    "x86_64": x86_64.decode_instructions,
    "arm64": arm64.decode_instructions,
    "arm64e": arm64.decode_instructions,
}
MAX_CODE_SIZE = 1 << 31
USER_SPACE_END = 1 << 62
PAGE_SIZE = 0x1000
FRAGMENT_SUFFIX = re.compile(r"\.(cold|warm|eh|__part\.\d+)$")  # blocks split from a function, which jumps to them
CLONE_SUFFIX = re.compile(r"(\.(llvm|part|specialized)\.\d+)+$")
FS_DISCRIMINATOR_SYMBOL = b"__llvm_fs_discriminator__\0"


class BinaryFunction(NamedTuple):
    """The code that starts at one symbol address."""

    entry_instruction: int
    canonical_name: str  # shared by a function, its fragments and its clones
    guids: list[int]  # the GUIDs of the descriptors that match its symbol or an alias
    callee_name: str | None  # its name as a call target; None for a fragment


def find_unsized_symbols(image: Binary) -> set[int]:
    """Return the addresses of the ELF symbols without a size, such as labels in startup code."""
    if not isinstance(image, ElfBinary):
        return set()
    return {symbol.address for symbol in image.functions} - {address for *_, address, size in image.symbols if size}


class ProfiledBinary:
    def __init__(self, path: StrPath, architecture: str | None = None) -> None:
        self.probed_file = ProbedFile(path, architecture)
        self.image = self.probed_file.binary
        self.path = self.image.path
        self.orphans = find_orphans(self.probed_file)
        replace_orphan_guids(self.probed_file, self.orphans)
        self.code_segments = [segment for segment in self.image.segments if segment.is_executable]
        self.functions: list[BinaryFunction] = []
        with ErrorContext(path):
            if self.image.is_object or not self.code_segments or len(self.probed_file.sections) > 1:
                raise FormatError("the file is not a linked executable or shared library")
            if self.image.architecture not in DECODERS:
                raise FormatError(f"unsupported architecture {self.image.architecture}: expected x86-64 or AArch64")
            code_sections = [section for section in self.image.sections if section.is_executable]
            code_sections.sort(key=lambda section: section.address)
            self.instructions = allocate_instruction_table(code_sections)
            self.decode_functions(code_sections)
            if not any(function.guids for function in self.functions):
                raise FormatError("the file has no symbols for its probed functions: pass the unstripped binary")
        _, self.probe_table, self.probe_addresses = self.probed_file.sections[0]

    def decode_functions(self, code_sections: list[Section]) -> None:
        """Decode the code from each symbol in the sorted `code_sections` into `instructions` and `functions`."""
        instructions, decode_instructions = self.instructions, DECODERS[self.image.architecture]
        base_address = decoded_end = instructions.base_address
        symbol_groups = groupby(self.image.functions, lambda symbol: symbol.address)
        aliases_by_address = {address: list(aliases) for address, aliases in symbol_groups}
        unsized_addresses = find_unsized_symbols(self.image)  # their code is decoded, but belongs to no function
        for section in code_sections:
            section_end = section.address + len(section.data)
            section_start = max(section.address, decoded_end)
            starts = [address for address in aliases_by_address if section_start <= address < section_end]
            for start, end in zip(starts, [*starts[1:], section_end], strict=False):
                entry_instruction, aliases = instructions.end_index, aliases_by_address[start]
                code = section.data[start - section.address : end - section.address]
                decode_instructions(instructions, code, start - base_address)
                function_end = start if start in unsized_addresses else min(start + aliases[0].size, end)
                instructions.assign_function(len(self.functions), entry_instruction, function_end - base_address)
                self.functions.append(self.create_function(entry_instruction, aliases))
            decoded_end = max(decoded_end, section_end)

    def create_function(self, entry_instruction: int, aliases: list[Function]) -> BinaryFunction:
        names = [self.probed_file.get_linkage_name(symbol) for symbol in aliases]
        guids = [guid for name in names if (guid := self.probed_file.find_owner_guid(name)) is not None]
        canonical_name = CLONE_SUFFIX.sub("", FRAGMENT_SUFFIX.sub("", names[0]))
        callee_name = self.probed_file.descriptors[guids[0]].name if guids else canonical_name
        is_fragment = FRAGMENT_SUFFIX.search(names[0])
        return BinaryFunction(entry_instruction, canonical_name, guids, None if is_fragment else callee_name)

    def get_callee_name(self, instruction: int) -> str | None:
        """Return the name of the function whose entry is `instruction`, or None if it is not a function entry."""
        index = self.instructions.function_index[instruction]
        if index != NO_FUNCTION and self.functions[index].entry_instruction == instruction:
            return self.functions[index].callee_name
        return None

    def is_call_to_outlined_code(self, call: int, target: int) -> bool:
        """Return whether the instruction `target` is in code that was outlined from the function containing `call`."""
        caller_index, callee_index = self.instructions.function_index[call], self.instructions.function_index[target]
        if NO_FUNCTION in (caller_index, callee_index):
            return False
        caller, callee = self.functions[caller_index], self.functions[callee_index]
        return callee.canonical_name != callee.callee_name and not set(caller.guids).isdisjoint(callee.guids)

    def get_address(self, instruction: int) -> int:
        """Return the link-time address of `instruction`. EXTERNAL maps to itself, as in llvm-profgen."""
        if instruction == EXTERNAL:
            return EXTERNAL
        return self.instructions.base_address + self.instructions.offset[instruction]

    def get_first_page_address(self, *, executable_only: bool) -> int:
        """Return the page-aligned address of the first segment, or of the first executable one."""
        return (self.code_segments if executable_only else self.image.segments)[0].address & -PAGE_SIZE

    def is_flow_sensitive(self) -> bool:
        """Return whether the binary was compiled with `-mllvm -enable-fs-discriminator`."""
        if string_table := self.image.find_section(".strtab"):
            return FS_DISCRIMINATOR_SYMBOL in bytes(string_table.data)
        return any(self.probe_table.discriminator)


def allocate_instruction_table(code_sections: list[Section]) -> InstructionTable:
    """Return an empty table that spans `code_sections`, which are sorted by address."""
    base_address = code_sections[0].address if code_sections else 0
    code_size = max((section.address + len(section.data) - base_address for section in code_sections), default=0)
    if code_size >= MAX_CODE_SIZE:
        raise FormatError(f"the executable sections span {code_size:#x} bytes, which exceeds the limit of 2 GiB")
    if base_address >= USER_SPACE_END:
        raise FormatError(f"code address {base_address:#x} is in kernel space: kernel images are not supported")
    return InstructionTable(base_address, code_size)
