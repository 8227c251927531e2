"""Warns about settings that ld64 also obeys, but for which the kernel or dyld refuses to load the output.

They are not errors, because a later build step may edit the image, and because older systems enforce fewer rules.
"""

from probelink.formats.macho import constants as macho
from probelink.formats.macho.releases import FALL_2019, FALL_2021, FALL_2025, get_epoch
from probelink.formats.macho.versions import format_version
from probelink.linker.options.platforms import has_feature
from probelink.linker.options.settings import Options

READ_EXECUTE = macho.VM_PROT_READ | macho.VM_PROT_EXECUTE
READ_WRITE = macho.VM_PROT_READ | macho.VM_PROT_WRITE
# By segment: the first SDK epoch of the rule, the initial protection that it requires, and that protection as text.
REQUIRED_PROTECTIONS = {
    "__PAGEZERO": (0, 0, "---"),
    "__TEXT": (FALL_2019, READ_EXECUTE, "r-x"),
    "__DATA": (FALL_2025, READ_WRITE, "rw-"),
    "__DATA_CONST": (FALL_2025, READ_WRITE, "rw-"),
}


def list_refused_settings(options: Options) -> list[str]:
    """Return a warning for each setting that makes an image for dyld unloadable. All defaults must be resolved."""
    is_executable, sdk_epoch = options.filetype == macho.MH_EXECUTE, get_epoch(options.platform, options.sdk_version)
    sdk_name = f"SDK {format_version(options.sdk_version)}"
    uuid_epoch = FALL_2025 if is_executable else FALL_2021
    violations = {
        f"-no_uuid: dyld refuses an image for {sdk_name} that has no LC_UUID": (
            not options.emit_uuid and sdk_epoch >= uuid_epoch
        ),
        "-no_version_load_command: dyld refuses an image without a version command, except on macos": (
            not options.version_command and options.platform != macho.PLATFORM_MACOS
        ),
        "-pagezero_size: the kernel refuses an executable without __PAGEZERO": (
            is_executable and not options.pagezero_size
        ),
        "the output uses LC_DYLD_INFO_ONLY, which dyld refuses before macOS 10.6 and iOS 3.1": (
            not has_feature(options, "LC_DYLD_INFO")
        ),
    }
    for segment_name, (first_epoch, required_protection, protection_text) in REQUIRED_PROTECTIONS.items():
        _, protection = options.segment_protections.get(segment_name, (0, required_protection))
        message = f"-segprot {segment_name}: the system refuses an image for {sdk_name} unless it is {protection_text}"
        violations[message] = protection != required_protection and sdk_epoch >= first_epoch
    return [message for message, is_violated in violations.items() if is_violated]
