"""Rules for arm64e: the version of its ABI, and the pointers that code authenticates."""

from probelink.check import scans
from probelink.check.findings import DYLD_REFUSES, KERNEL_REFUSES, Violations, define_rule
from probelink.check.fixups import Pointers
from probelink.check.subject import Subject, format_section
from probelink.formats.macho import constants as macho
from probelink.formats.macho import fixup_constants as chains
from probelink.formats.macho import records
from probelink.formats.macho.fixups import SigningSchema
from probelink.formats.macho.versions import SIMULATORS, get_platform_name

ARM64E_ABI = define_rule("arm64e-abi", DYLD_REFUSES)
ARM64E_SIMULATOR = define_rule("arm64e-simulator", "dyld terminates the process at launch")
ARM64E_OPCODES = define_rule("arm64e-opcodes", "dyld refuses the image, or leaves its pointers unchanged")
ARM64E_TERMINATORS = define_rule("arm64e-terminators", "dyld calls none of these functions", "warning")
STUB_SIGNING = define_rule("stub-signing", "the process crashes when it calls the stub")

ABI_SHIFT, ABI_VERSION_MASK = 24, 0x0F  # the ABI byte of cpusubtype, and the bits of it that the kernel compares
USER_ABI_0, USER_ABI_1 = 0x80, 0x81
MACOS_PLATFORMS = (macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST, macho.PLATFORM_DRIVERKIT)
AUTH_GOT_SCHEMA = SigningSchema(key="IA", has_address_diversity=True, discriminator=0)


def check_abi(subject: Subject, slice_cpusubtype: int | None) -> Violations:
    """`slice_cpusubtype` is the image's entry in a universal header, by which dyld selects it, or None."""
    if subject.is_executable:
        yield from check_executable_abi(subject)
        return
    abi = subject.image.cpusubtype >> ABI_SHIFT
    if slice_cpusubtype is not None:
        abi = slice_cpusubtype >> ABI_SHIFT or USER_ABI_0  # libtool omits the byte, which dyld tolerates
    message = f"cpusubtype has the ABI byte {abi:#04x}, not {USER_ABI_0:#x}"
    if abi == USER_ABI_1:
        yield ARM64E_ABI.report_warning(message, "dyld loads the image only if pointer authentication is off")
    elif abi != USER_ABI_0:
        yield ARM64E_ABI.report(message)


def check_executable_abi(subject: Subject) -> Violations:
    abi, platform_name = subject.image.cpusubtype >> ABI_SHIFT, get_platform_name(subject.platform)
    if subject.platform in SIMULATORS.values():
        yield ARM64E_SIMULATOR.report(f"the executable for {platform_name} is arm64e, not arm64")
    if not abi & USER_ABI_0 and subject.platform in (macho.PLATFORM_IOS, macho.PLATFORM_XROS):
        message = f"cpusubtype has the ABI byte {abi:#04x}, and {platform_name} requires a versioned ABI"
        yield ARM64E_ABI.report(message, KERNEL_REFUSES)
    elif (version := abi & ABI_VERSION_MASK) > (max_version := int(subject.platform in MACOS_PLATFORMS)):
        message = f"cpusubtype has ABI version {version}, and the highest for {platform_name} is {max_version}"
        yield ARM64E_ABI.report_warning(message, "the kernel runs the executable without pointer authentication")


def check_arm64e_contents(subject: Subject, pointers: Pointers) -> Violations:
    if pointers.fixups.offsets and has_classic_opcodes(subject):
        yield ARM64E_OPCODES.report("the image has rebase or bind opcodes, and arm64e requires chains")
    for section in subject.sections:
        if section.type == macho.S_MOD_TERM_FUNC_POINTERS:
            yield ARM64E_TERMINATORS.report(f"{format_section(section)} has terminators, which arm64e lacks")
        elif (section.type == macho.S_SYMBOL_STUBS or section.name == "__objc_stubs") and not subject.is_encrypted:
            code = subject.read_memory(section.address, section.size)
            slots = scans.list_authenticated_slots(code, section.address - subject.base_address)
            if problem := describe_wrong_slot(subject, pointers, slots):
                yield STUB_SIGNING.report(f"a stub in {format_section(section)} authenticates {problem}")


def has_classic_opcodes(subject: Subject) -> bool:
    """Return whether LC_DYLD_INFO describes the fixups other than by the chains of BIND_OPCODE_THREADED."""
    for body in subject.image.get_command_bodies(macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY)[:1]:
        _, _, bind_offset, bind_size, *_ = records.DYLD_INFO.unpack_from(body)
        return not bind_size or subject.image.data[bind_offset] != chains.BIND_OPCODE_THREADED
    return False


def describe_wrong_slot(subject: Subject, pointers: Pointers, slot_offsets: list[int]) -> str:
    """Describe the first of `slot_offsets` that is not signed as a slot of __auth_got is, or return ""."""
    for offset in slot_offsets:
        if (schema := pointers.find_signing_schema(offset)) != AUTH_GOT_SCHEMA:
            state = f"has {schema}" if schema else "is not signed"
            return f"the pointer at {subject.format_offset(offset)} with {AUTH_GOT_SCHEMA}, but it {state}"
    return ""
