"""Rules for the code signature. The certificates and the resources of a bundle are not verified."""

import hashlib

from probelink.check.findings import Violations, define_rule
from probelink.check.subject import ENCRYPTION_COMMANDS, Subject
from probelink.columns.threads import ThreadPool
from probelink.errors import FormatError
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.signature import CodeDirectory, Signature
from probelink.formats.macho.versions import SIMULATORS, get_platform_name

KERNEL_REJECTS = "the kernel rejects the signature, so the image is not loaded"
SIGNATURE_MISSING = define_rule("signature-missing", "Apple silicon runs no unsigned arm64 code")
SIGNATURE_FORMAT = define_rule("signature-format", KERNEL_REJECTS)
SIGNATURE_COVERAGE = define_rule("signature-coverage", KERNEL_REJECTS)
SIGNATURE_HASH = define_rule("signature-hash", "the kernel kills the process; sign the image again")
SIMULATOR_PLATFORM = define_rule(
    "simulator-platform", "a simulator refuses a device's image, and a device refuses the linker's signature"
)

MAC_PLATFORMS = (macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST, *SIMULATORS.values())
ENFORCING_FLAGS = macho.CS_HARD | macho.CS_KILL | macho.CS_ENFORCEMENT | macho.CS_REQUIRE_LV | macho.CS_RUNTIME
INTEL_CPU_TYPES = (macho.CPU_TYPE_X86_64, macho.CPU_TYPE_I386)
CHUNK_SIZE = 1 << 21  # the bytes that one thread hashes at a time
# The blobs whose hashes a code directory records.
HASHED_BLOBS = {2: "requirements", 5: "entitlements", 7: "DER entitlements"}


def check_signature(subject: Subject) -> Violations:
    image = subject.image
    if not (data := image.get_linkedit_data(macho.LC_CODE_SIGNATURE)):
        # An image for a device is signed after the link, with a certificate.
        if image.cputype == macho.CPU_TYPE_ARM64 and subject.platform in MAC_PLATFORMS:
            yield SIGNATURE_MISSING.report(f"the {get_platform_name(subject.platform)} image has no code signature")
        return
    try:
        signature = Signature(data)
    except FormatError as error:
        yield SIGNATURE_FORMAT.report(str(error))
        return
    hash_types = [directory.hash_type for directory in signature.directories]
    if len(set(hash_types)) < len(hash_types):
        yield SIGNATURE_FORMAT.report(f"the code directories repeat a hashType: {hash_types}")
    for directory in signature.directories:
        yield from check_directory(subject, signature, directory)
    yield from check_simulator_platform(subject, signature)


def check_directory(subject: Subject, signature: Signature, directory: CodeDirectory) -> Violations:
    image, name = subject.image, f"the {directory.algorithm} code directory"
    is_intel = image.cputype in INTEL_CPU_TYPES
    if directory.page_shift != 12 and (is_intel or directory.page_shift != 14):
        yield SIGNATURE_FORMAT.report(f"{name} has pages of 2**{directory.page_shift} bytes")
        return
    signature_offset, _ = records.LINKEDIT_DATA.unpack(image.get_command_bodies(macho.LC_CODE_SIGNATURE)[0])
    page_count = len(directory.page_hashes) // directory.hash_size
    if not signature_offset <= directory.code_limit <= min(len(image.data), page_count << directory.page_shift):
        yield SIGNATURE_COVERAGE.report(
            f"{name} has codeLimit {directory.code_limit:#x} and {page_count} pages, "
            f"but the signature is at offset {signature_offset:#x}"
        )
    elif mismatch := find_hash_mismatch(subject, signature, directory):
        message = f"{name} has a wrong hash for {mismatch}"
        if is_intel and not directory.flags & ENFORCING_FLAGS:
            yield SIGNATURE_HASH.report_warning(message, "Gatekeeper and a hardened process refuse the image")
        else:
            yield SIGNATURE_HASH.report(message)


def find_hash_mismatch(subject: Subject, signature: Signature, directory: CodeDirectory) -> str:
    """Return a description of the first blob or page whose hash differs from that in `directory`, or else ""."""
    compute_hash, hash_size = getattr(hashlib, directory.algorithm), directory.hash_size
    for slot, blob_name in HASHED_BLOBS.items():
        blob = signature.blobs.get(slot)
        if directory.get_special_hash(slot) != (compute_hash(blob).digest()[:hash_size] if blob else bytes(hash_size)):
            return f"the {blob_name}"
    # The hashes of an encrypted image are those of its decrypted pages.
    return "" if subject.is_encrypted else find_wrong_page(subject.image.data[: directory.code_limit], directory)


def find_wrong_page(code: memoryview, directory: CodeDirectory) -> str:
    compute_hash, hash_size = getattr(hashlib, directory.algorithm), directory.hash_size
    page_size, wrong_pages = 1 << directory.page_shift, []

    def verify_chunk(chunk_index: int) -> None:
        chunk, first_page = code[chunk_index * CHUNK_SIZE :][:CHUNK_SIZE], chunk_index * CHUNK_SIZE // page_size
        pages = [chunk[offset : offset + page_size] for offset in range(0, len(chunk), page_size)]
        digests = [hasher.digest()[:hash_size] for hasher in list(map(compute_hash, pages))]  # hashing releases the GIL
        expected_hashes = bytes(directory.page_hashes[first_page * hash_size :][: len(digests) * hash_size])
        if b"".join(digests) != expected_hashes:
            matches = [expected_hashes.startswith(digest, index * hash_size) for index, digest in enumerate(digests)]
            wrong_pages.append(first_page + matches.index(False))

    ThreadPool().run_indexed(verify_chunk, -(-len(code) // CHUNK_SIZE))
    return f"page {min(wrong_pages)}, at offset {min(wrong_pages) * page_size:#x}" if wrong_pages else ""


def check_simulator_platform(subject: Subject, signature: Signature) -> Violations:
    """Report an arm64 image that was linked for a simulator, but whose LC_VERSION_MIN command means a device.

    A linker signs an image for a simulator, and instead prepares one for a device for encryption.
    """
    image = subject.image
    if (
        image.cputype == macho.CPU_TYPE_ARM64
        and subject.platform in SIMULATORS
        and signature.directories[0].flags & macho.CS_LINKER_SIGNED
        and not image.get_command_bodies(macho.LC_BUILD_VERSION, *ENCRYPTION_COMMANDS)
    ):
        yield SIMULATOR_PLATFORM.report(
            f"the image is linked as for a simulator, but on arm64 its LC_VERSION_MIN command means a device "
            f"with {get_platform_name(subject.platform)}"
        )
