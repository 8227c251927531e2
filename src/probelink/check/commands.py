"""Rules for the platform, the identity, the dependencies and the encrypted range of an image."""

from collections import Counter
from struct import Struct

from probelink.check.findings import DYLD_REFUSES, KERNEL_REFUSES, Rule, Violations, define_rule
from probelink.check.subject import ENCRYPTION_COMMANDS, Subject, format_section
from probelink.formats.macho import constants as macho
from probelink.formats.macho.dylib import read_command_strings
from probelink.formats.macho.releases import FALL_2021, FALL_2025, requires_linked_dylib
from probelink.formats.macho.versions import get_platform_name

PLATFORM = define_rule("platform", DYLD_REFUSES)
PLATFORM_CONFLICT = define_rule("platform-conflict", DYLD_REFUSES)
VERSION_COMMAND_COUNT = define_rule("version-command-count", KERNEL_REFUSES)
UUID = define_rule("uuid", DYLD_REFUSES)
INSTALL_NAME = define_rule("install-name", DYLD_REFUSES)
NO_DYLIB = define_rule("no-dylib", DYLD_REFUSES)
DUPLICATE_DYLIB = define_rule("duplicate-dylib", DYLD_REFUSES)
DUPLICATE_RPATH = define_rule("duplicate-rpath", DYLD_REFUSES)
ENCRYPTION_RANGE = define_rule("encryption-range", "the image cannot be loaded once the App Store has encrypted it")
ENCRYPTED_LOG_STRINGS = define_rule(
    "encrypted-log-strings", "once the image is encrypted, the log tools cannot read its format strings", "warning"
)

LAST_PLATFORM = 24  # PLATFORM_VISIONOS_EXCLAVEKIT
ZIPPERED_PLATFORMS = {macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST}
ENCRYPTION_INFO = Struct("<2I")  # cryptoff, cryptsize


def check_commands(subject: Subject) -> Violations:
    yield from check_platforms(subject)
    yield from check_identity(subject)
    yield from check_duplicates(subject, DUPLICATE_DYLIB, [library.install_name for library in subject.dependencies])
    yield from check_duplicates(subject, DUPLICATE_RPATH, read_command_strings(subject.image, macho.LC_RPATH))
    yield from check_encryption(subject)


def check_platforms(subject: Subject) -> Violations:
    platforms = [version.platform for version in subject.build_versions]
    names = ", ".join(map(get_platform_name, platforms))
    if not platforms and not subject.platform:
        yield PLATFORM.report(f"the image has no version command, and {subject.image.architecture} implies no platform")
    elif not all(1 <= platform <= LAST_PLATFORM for platform in platforms):
        yield PLATFORM.report(f"a platform is unknown: {names}")
    elif len(set(platforms)) > 1 and set(platforms) != ZIPPERED_PLATFORMS:
        yield PLATFORM_CONFLICT.report(f"the version commands name incompatible platforms: {names}")
    elif len(platforms) > 1 and subject.is_executable:
        yield VERSION_COMMAND_COUNT.report(f"the executable has {len(platforms)} version commands: {names}")


def check_identity(subject: Subject) -> Violations:
    image = subject.image
    uuid_count = len(image.get_command_bodies(macho.LC_UUID))
    if uuid_count > 1 or (not uuid_count and subject.is_enforced(FALL_2021, FALL_2025)):
        yield UUID.report(f"the image has {uuid_count} LC_UUID commands, and {subject.format_sdk()} requires one")
    install_names = read_command_strings(image, macho.LC_ID_DYLIB)
    if len(install_names) != (expected_count := int(image.filetype == macho.MH_DYLIB)):
        yield INSTALL_NAME.report(
            f"filetype {image.filetype} requires {expected_count} LC_ID_DYLIB commands, not {len(install_names)}"
        )
    if not subject.dependencies and requires_linked_dylib(
        subject.platform, subject.sdk_version, "".join(install_names)
    ):
        yield NO_DYLIB.report(f"the image links no library, and {subject.format_sdk()} requires at least libSystem")


def check_duplicates(subject: Subject, rule: Rule, names: list[str]) -> Violations:
    for name, command_count in Counter(names).items():
        if command_count > 1:
            message = f"{command_count} load commands name {name}"
            if subject.is_enforced(FALL_2025):
                yield rule.report(message)
            else:
                yield rule.report_warning(
                    message, f"dyld tolerates this for {subject.format_sdk()}, but not from SDK 26"
                )


def check_encryption(subject: Subject) -> Violations:
    image, text = subject.image, subject.text_segment
    for body in image.get_command_bodies(*ENCRYPTION_COMMANDS)[:1]:
        start, size = ENCRYPTION_INFO.unpack_from(body)
        description = f"the encrypted range {start:#x} to {start + size:#x}"
        if size and text and not image.commands_end <= start <= start + size <= text.offset + text.file_size:
            yield ENCRYPTION_RANGE.report(f"{description} is not within __TEXT, after the load commands")
        section = subject.find_section("__oslogstring")
        if section and start < section.offset + section.size and section.offset < start + size:
            yield ENCRYPTED_LOG_STRINGS.report(f"{format_section(section)} at {section.offset:#x} is in {description}")
