"""The rules by which the kernel and dyld start an executable."""

from probelink.check.command_format import FILE_TYPE, read_u32
from probelink.check.findings import KERNEL_REFUSES, Violations, define_rule
from probelink.check.subject import ARM64_CPU_TYPES, Subject
from probelink.formats.macho import constants as macho
from probelink.formats.macho.dylib import read_command_strings
from probelink.formats.macho.image import Image
from probelink.formats.macho.releases import FALL_2021

STATIC_EXECUTABLE = define_rule("static-executable", KERNEL_REFUSES)
DYLINKER = define_rule("dylinker", KERNEL_REFUSES)
PIE = define_rule("pie", KERNEL_REFUSES)
PAGE_ZERO = define_rule("page-zero", KERNEL_REFUSES)
ENTRY_COMMAND = define_rule("entry-command", "the kernel or dyld refuses to run the executable")
ENTRY_ADDRESS = define_rule("entry-address", "the process crashes at launch")

DYLD_PATH = "/usr/lib/dyld"
# The size of the inaccessible range at address 0 that the kernel requires. i386 has no such rule.
MIN_PAGE_ZERO_SIZES = {
    macho.CPU_TYPE_ARM64: 1 << 32,
    macho.CPU_TYPE_X86_64: 0x1000,
    macho.CPU_TYPE_ARM64_32: 0x1000,
    macho.CPU_TYPE_ARM: 0x1000,
}
# The flavor of LC_UNIXTHREAD, the size of a register, and the index of the program counter.
THREAD_STATES = {
    macho.CPU_TYPE_I386: (1, 4, 10),
    macho.CPU_TYPE_X86_64: (4, 8, 16),
    macho.CPU_TYPE_ARM: (1, 4, 15),
    macho.CPU_TYPE_ARM64: (6, 8, 32),
    macho.CPU_TYPE_ARM64_32: (6, 8, 32),
}
THREAD_HEADER_SIZE = 8  # flavor, count


def is_static_executable(image: Image) -> bool:
    return (
        image.filetype == macho.MH_EXECUTE
        and not image.flags & macho.MH_DYLDLINK
        and not image.get_command_bodies(macho.LC_LOAD_DYLINKER)
    )


def check_static_executable(image: Image) -> Violations:
    if image.cputype != macho.CPU_TYPE_X86_64:
        yield STATIC_EXECUTABLE.report(f"the {image.architecture} executable lacks MH_DYLDLINK, as only x86_64 may")


def check_executable(subject: Subject) -> Violations:
    image = subject.image
    if not image.flags & macho.MH_DYLDLINK:
        yield from check_static_executable(image)
    if not is_static_executable(image):
        if (paths := read_command_strings(image, macho.LC_LOAD_DYLINKER)) != [DYLD_PATH]:
            yield DYLINKER.report(f"the LC_LOAD_DYLINKER commands name {paths}, not {DYLD_PATH} once")
        if not image.flags & macho.MH_PIE and (image.cputype in ARM64_CPU_TYPES or image.architecture == "armv7k"):
            yield PIE.report(f"the header flags {image.flags:#x} lack MH_PIE, which {image.architecture} requires")
    if image.flags & macho.MH_DYLIB_IN_CACHE and subject.is_enforced(FALL_2021):
        yield FILE_TYPE.report(f"the header flags {image.flags:#x} of an executable have MH_DYLIB_IN_CACHE")
    yield from check_page_zero(image)
    yield from check_entry_point(subject)


def check_page_zero(image: Image) -> Violations:
    sizes = (
        segment.size
        for segment in image.segments
        if not (segment.address or segment.file_size or segment.protection or segment.max_protection)
    )
    size, min_size = max(sizes, default=0), MIN_PAGE_ZERO_SIZES.get(image.cputype, 0)
    if size < min_size:
        yield PAGE_ZERO.report(f"__PAGEZERO has size {size:#x}, and {image.architecture} requires {min_size:#x}")


def check_entry_point(subject: Subject) -> Violations:
    commands = [command for command in subject.image.commands if command[0] in (macho.LC_MAIN, macho.LC_UNIXTHREAD)]
    is_driver = subject.platform == macho.PLATFORM_DRIVERKIT
    if len(commands) != int(not is_driver):
        expected = "DriverKit allows none" if is_driver else "it needs exactly one"
        yield ENTRY_COMMAND.report(f"the executable has {len(commands)} LC_MAIN or LC_UNIXTHREAD commands: {expected}")
        return
    for command_type, body in commands:
        if command_type == macho.LC_MAIN:
            offset = int.from_bytes(body[:8], "little")
        elif (address := read_program_counter(subject.image.cputype, body)) is not None:
            offset = address - subject.base_address
        else:
            yield ENTRY_COMMAND.report(f"LC_UNIXTHREAD has an invalid flavor {read_u32(body, 0)} or size {len(body)}")
            continue
        if offset not in subject.code_ranges:
            yield ENTRY_ADDRESS.report(f"the entry point {subject.format_offset(offset)} is not in executable code")


def read_program_counter(cputype: int, body: memoryview) -> int | None:
    flavor, register_size, pc_index = THREAD_STATES.get(cputype, (-1, 0, 0))
    register = body[THREAD_HEADER_SIZE + register_size * pc_index :][:register_size]
    is_valid = read_u32(body, 0) == flavor and len(register) == register_size
    return int.from_bytes(register, "little") if is_valid else None
