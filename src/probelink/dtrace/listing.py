"""Lists the DTrace probes of a Mach-O file, from an object's relocations or an image's DOF, and validates their sites.

The fields of `Listing`, `Probe` and `Site` are public: their names are the keys of `probelink dtrace list --json`.
"""

import os
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from probelink.dtrace import limits, sites, symbols
from probelink.errors import ErrorContext, FormatError
from probelink.files import map_file
from probelink.formats import dof
from probelink.formats.archive import iterate_members
from probelink.formats.binary import MachOBinary, Section
from probelink.formats.bounds import slice_checked
from probelink.formats.macho import constants as macho
from probelink.formats.macho import relocations
from probelink.formats.macho.image import Image
from probelink.formats.macho.universal import is_universal, read_slices

__all__ = ["Listing", "Probe", "Site", "list_probes"]

# Maps each cputype to its branch relocation types, and each of those to its instruction set.
BRANCH_RELOCATIONS = {
    macho.CPU_TYPE_I386: {relocations.GENERIC_RELOC_VANILLA: sites.X86},
    macho.CPU_TYPE_X86_64: {relocations.X86_64_RELOC_BRANCH: sites.X86},
    macho.CPU_TYPE_ARM64: {relocations.ARM64_RELOC_BRANCH26: sites.ARM64},
    macho.CPU_TYPE_ARM64_32: {relocations.ARM64_RELOC_BRANCH26: sites.ARM64},
    macho.CPU_TYPE_ARM: {relocations.ARM_RELOC_BR24: sites.ARM, relocations.ARM_THUMB_RELOC_BR22: sites.THUMB},
}


@dataclass
class Site:
    address: int  # the relocation's address, as in the DOF; on x86 the instruction starts one byte earlier
    is_enabled: bool  # true for an is-enabled site, false for a probe site
    instruction: str  # the instruction's bytes in hexadecimal
    problem: str | None  # the reason why the site is invalid


@dataclass
class Probe:
    """The sites of one probe in one function, which corresponds to one row of `dtrace -l`."""

    provider: str
    name: str
    function: str
    arguments: list[str]
    sites: list[Site]


@dataclass
class Listing:
    """The probes of one architecture slice or archive member.

    `problems` is empty if the linker (for an object) or the kernel (for an image) would accept the probes.
    """

    architecture: str
    is_object: bool
    probes: list[Probe]
    problems: list[str]
    member: str | None = None  # the name of the archive member


def list_probes(path: str | os.PathLike[str]) -> list[Listing]:
    """Return one listing for each architecture and archive member of the object, archive or image at `path`."""
    filename, file_data = os.fspath(path), map_file(path)
    with ErrorContext(filename):
        file_ranges = read_slices(file_data).values() if is_universal(file_data) else [(0, len(file_data))]
        if not file_ranges:
            raise FormatError("the universal file has no architectures: nfat_arch is 0")
        slices = [file_data[offset : offset + size] for offset, size in file_ranges]
        members = [member for slice_data in slices for member in iterate_members(filename, slice_data)]
    listings = []
    for member_name, contents in members:
        with ErrorContext(f"{filename}({member_name})" if member_name else filename):
            listings.append(build_listing(MachOBinary(filename, Image(contents)), member_name))
    return listings


def build_listing(binary: MachOBinary, member_name: str | None) -> Listing:
    if binary.image.filetype == macho.MH_DSYM:
        raise FormatError("a dSYM file contains no probes: list the corresponding executable or dylib instead")
    if binary.image.cputype not in BRANCH_RELOCATIONS:
        raise FormatError(f"architecture {binary.architecture} is not supported")
    probes, problems = read_object_probes(binary) if binary.is_object else read_image_probes(binary)
    probes.sort(key=lambda probe: (probe.provider, probe.name, probe.function))
    for probe in probes:
        probe.sites.sort(key=lambda site: site.address)
        full_name = f"{probe.provider}::{probe.function}:{probe.name}"
        problems += [f"{full_name} at {site.address:#x}: {site.problem}" for site in probe.sites if site.problem]
    return Listing(binary.architecture, binary.is_object, probes, problems, member_name)


def check_total_size(binary: MachOBinary, total_size: int, description: str) -> None:
    if total_size > len(binary.data):
        raise FormatError(
            f"truncated or corrupt: {description} total {total_size} bytes, but the file size is {len(binary.data)}"
        )


def read_image_probes(binary: MachOBinary) -> tuple[list[Probe], list[str]]:
    """Return the probes in the DOF sections of the linked image `binary`, and the problems of their providers."""
    dof_sections = [section for section in binary.image.sections if section.type == macho.S_DTRACE_DOF]
    check_total_size(binary, sum(section.size for section in dof_sections), "the DOF sections")
    probes = []
    problems = list(limits.check_provider_count(len(dof_sections)))
    for section in dof_sections:
        for provider in dof.read_dof(binary.image.get_section_data(section)):
            messages = [*limits.check_provider(provider), *limits.check_dof_size(section.size)]
            if section.segment != "__TEXT":
                messages.append(f"the DOF section is in segment {section.segment}, but dyld searches only __TEXT")
            problems += [f"provider {provider.name}: {message}" for message in messages]
            for probe in provider.probes:
                for instance in probe.instances:
                    probe_sites = list(read_image_sites(binary, section.address, instance))
                    probes.append(Probe(provider.name, probe.name, instance.function, probe.arguments, probe_sites))
    return probes, problems


def read_image_sites(binary: MachOBinary, dof_address: int, instance: dof.Instance) -> Iterator[Site]:
    """Yield the validated sites of `instance`, whose offsets are relative to `dof_address`."""
    candidates = sites.INSTRUCTION_SETS_BY_CPU_TYPE[binary.image.cputype]
    for is_enabled, offsets in ((False, instance.sites), (True, instance.enabled_sites)):
        for offset, occurrence_count in Counter(offsets).items():
            address = dof_address + offset
            # ARM and Thumb, the only pair of candidates, have the same relocation offset and instruction size.
            instruction = binary.read(address - candidates[0].relocation_offset, candidates[0].size)
            problem = None
            if not any(candidate.is_rewritten(instruction, is_enabled) for candidate in candidates):
                expected = " or ".join(candidate.replacements[sites.CALL][is_enabled].hex() for candidate in candidates)
                problem = f"expected {expected}, found {instruction.hex() or 'no section at that address'}"
            elif occurrence_count > 1:
                problem = f"the DOF lists this site {occurrence_count} times, so the kernel would discard the probe"
            yield Site(address, is_enabled, instruction.hex(), problem)


def read_object_probes(binary: MachOBinary) -> tuple[list[Probe], list[str]]:
    """Return the probes that the relocations of the object `binary` refer to, and the problems of their symbols."""
    probes: dict[tuple[str, str, str], Probe] = {}  # keyed by provider, probe and function name
    signatures: dict[tuple[str, str], list[str]] = {}  # argument types, keyed by provider and probe name
    problems = []
    for section, offset, relocation_type, symbol in iterate_dtrace_relocations(binary):
        address = section.address + offset
        try:
            target = symbols.SiteSymbol(symbol)
        except FormatError as error:
            problems.append(f"at {address:#x}: {error}")
            continue
        key = target.provider_name, target.probe_name, find_function_name(binary, address)
        instruction_set = BRANCH_RELOCATIONS[binary.image.cputype].get(relocation_type)
        site = read_object_site(section, offset, instruction_set, target.is_enabled)
        probes.setdefault(key, Probe(*key, [], [])).sites.append(site)
        if not target.is_enabled:
            signatures.setdefault((target.provider_name, target.probe_name), target.argument_types)
    for probe in probes.values():
        probe.arguments = signatures.get((probe.provider, probe.name), [])
    for provider_name, probe_name in sorted({(probe.provider, probe.name) for probe in probes.values()}):
        dof_probe = dof.Probe(probe_name, signatures.get((provider_name, probe_name), []), [])
        messages = limits.check_provider(dof.Provider(provider_name, [], [dof_probe]))
        problems += [f"provider {provider_name}: {message}" for message in messages]
    return list(probes.values()), list(dict.fromkeys(problems))


def iterate_dtrace_relocations(binary: MachOBinary) -> Iterator[tuple[Section, int, int, str]]:
    """Yield the section, offset, type and symbol name of each relocation against a `___dtrace_` symbol."""
    names_by_index = {
        index: symbol.name
        for index, symbol in enumerate(binary.symbols)
        if symbol.name.startswith(symbols.SYMBOL_PREFIX)
    }
    if not names_by_index:
        return
    relocation_count = sum(header.nreloc for header in binary.image.sections)
    check_total_size(binary, relocation_count * relocations.RELOCATION_SIZE, "the relocations")
    for section, header in zip(binary.sections, binary.image.sections, strict=True):
        table = slice_checked(binary.data, header.reloff, header.nreloc * relocations.RELOCATION_SIZE, "a relocation")
        for r_address, r_info in struct.iter_unpack("<2I", table):
            is_external = r_info >> relocations.R_EXTERN_SHIFT & 1 and not r_address & relocations.R_SCATTERED
            if is_external and (symbol_name := names_by_index.get(r_info & relocations.R_SYMBOLNUM_MASK)):
                yield section, r_address, r_info >> relocations.R_TYPE_SHIFT, symbol_name


def read_object_site(
    section: Section, offset: int, instruction_set: sites.InstructionSet | None, is_enabled: bool
) -> Site:
    """Return the validated site at `offset` in `section`. `instruction_set` is None for a non-branch relocation."""
    address = section.address + offset
    if instruction_set is None or offset < instruction_set.relocation_offset:
        return Site(address, is_enabled, "", "the relocation is not a branch, but a probe symbol can only be called")
    instruction = section.data[offset - instruction_set.relocation_offset :][: instruction_set.size]
    is_valid = instruction_set.classify_branch(instruction) is not None
    problem = None if is_valid else "the instruction is neither a call nor an unconditional jump"
    return Site(address, is_enabled, instruction.hex(), problem)


def find_function_name(binary: MachOBinary, address: int) -> str:
    """Return the name of the last function that starts at or before `address`, or "" if there is none."""
    next_index = bisect_right(binary.functions, address, key=lambda function: function.address)
    return binary.functions[next_index - 1].name.removeprefix("_") if next_index else ""
