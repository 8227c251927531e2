"""Valid images have no finding, and each injected fault causes exactly its own."""

import re
import struct

import pytest

from probelink.check.findings import RULES
from testkit.tools import REPOSITORY_ROOT
from tests.check.editor import Editor, compute_page_hashes, create_universal_file
from tests.check.faults import FAULTS
from tests.check.samples import SAMPLES
from tests.check.test_directories import DIRECTORY_FAULTS


@pytest.mark.parametrize("sample_name", SAMPLES)
def test_valid_image_has_no_finding(get_sample, check_contents, sample_name):
    assert check_contents(get_sample(sample_name)) == []


def test_every_slice_of_a_universal_file_is_checked(get_sample, check_contents):
    intel_image = Editor(get_sample("classic"))
    assert check_contents(create_universal_file(get_sample("chained"), intel_image.data, get_sample("armv7"))) == []
    intel_image.remove_command("UUID")
    findings = check_contents(create_universal_file(get_sample("chained"), intel_image.data))
    assert [(finding.architecture, finding.rule) for finding in findings] == [("x86_64", "uuid")]


def inject_fault(image, fault_name):
    return FAULTS[fault_name].inject(image) or image.build_contents()


@pytest.mark.parametrize("fault_name", FAULTS)
def test_fault_violates_only_its_rule(get_sample, check_contents, fault_name):
    fault = FAULTS[fault_name]
    findings = check_contents(inject_fault(Editor(get_sample(fault.sample_name)), fault_name))
    assert {(finding.rule, finding.severity) for finding in findings} == {(fault.rule, fault.severity)}, findings
    assert fault.message_part in findings[0].message


@pytest.mark.quick
def test_every_rule_has_a_fault_of_its_severity():
    faults = {(fault.rule, fault.severity) for fault in (*FAULTS.values(), *DIRECTORY_FAULTS.values())}
    assert {(rule.name, rule.severity) for rule in RULES.values()} - faults == set()


@pytest.mark.quick
def test_every_rule_is_documented_with_its_severity():
    rows = re.findall(r"(?m)^\| `([a-z0-9-]+)` \| (error|warning)", (REPOSITORY_ROOT / "docs/check.md").read_text())
    assert sorted(rows) == sorted((rule.name, rule.severity) for rule in RULES.values())


@pytest.mark.parametrize(
    ("fault_name", "platform", "last_exempt_sdk", "first_enforced_sdk"),
    [
        ("remove_libsystem-chained", 1, (15, 3), (15, 4)),
        ("remove_libsystem-chained", 2, (18, 3), (18, 4)),
        ("remove_libsystem-chained", 4, (11, 3), (11, 4)),
        ("remove_libsystem-chained", 11, (2, 3), (2, 4)),
        ("remove_uuid-classic", 1, (15, 5), (26, 0)),
        ("duplicate_rpath-chained", 1, (15, 5), (26, 0)),
        ("duplicate_rpath-chained", 7, (18, 5), (26, 0)),
        ("swap_segment_contents-classic", 1, (15, 5), (26, 0)),
        ("read-only-flag-__DATA_CONST-flags-dylib", 1, (15, 5), (26, 0)),
        ("segment-protection-__LINKEDIT-initprot-maxprot-dylib", 1, (10, 10), (10, 11)),
        ("segment-protection-__TEXT-initprot-maxprot-classic", 1, (10, 14), (10, 15)),
        ("string-pool-alignment-SYMTAB-stroff-strsize-dylib", 1, (10, 13), (10, 14)),
        ("section-bounds-__common-size-classic", 1, (10, 15), (11, 0)),
        ("fixup-segment-rebase-214051", 1, (10, 14), (10, 15)),
    ],
)
def test_rule_starts_with_an_sdk(get_sample, check_contents, fault_name, platform, last_exempt_sdk, first_enforced_sdk):
    fault, errors = FAULTS[fault_name], []
    for major, minor in (last_exempt_sdk, first_enforced_sdk):
        image = Editor(get_sample(fault.sample_name))
        image.get_command("BUILD_VERSION").set_fields(platform=platform, sdk=major << 16 | minor << 8)
        findings = check_contents(inject_fault(image, fault_name))
        errors.append([finding.rule for finding in findings if finding.severity == "error"])
    assert errors == [[], [fault.rule]]


def test_zippered_dylib_is_valid(get_sample, check_contents):
    assert check_contents(inject_fault(Editor(get_sample("dylib")), "add_catalyst_platform-chained")) == []


def sign_with_two_directories(contents, entitlements):
    """Return an Editor for `contents`, signed with SHA-1 and SHA-256 directories that both cover `entitlements`."""
    image, signature_size = Editor(contents), 0x1000
    code_size, image.is_resigned = image.signature_offset, False
    image.get_segment("__LINKEDIT").add_to_field("filesize", code_size + signature_size - len(image.data))
    image.get_command("CODE_SIGNATURE").set_fields(datasize=signature_size)
    blobs = {5: struct.pack(">2I", 0xFADE7171, 8 + len(entitlements)) + entitlements}
    for slot, hash_type, algorithm, hash_size, page_shift in [(0, 1, "sha1", 20, 12), (0x1000, 2, "sha256", 32, 14)]:
        special_hashes = compute_page_hashes(blobs[5], algorithm, 12) + bytes(4 * hash_size)
        hashes = compute_page_hashes(image.data[:code_size], algorithm, page_shift)
        hash_offset = 48 + len(special_hashes)
        fields = [hash_offset + len(hashes), 0x20001, 0, hash_offset, 44, 5, len(hashes) // hash_size, code_size]
        header = struct.pack(">9I4B4x4s", 0xFADE0C02, *fields, hash_size, hash_type, 0, page_shift, b"id")
        blobs[slot] = header + special_hashes + hashes
    index, body = b"", b""
    for slot, blob in blobs.items():
        index, body = index + struct.pack(">2I", slot, 12 + 8 * len(blobs) + len(body)), body + blob
    signature = struct.pack(">3I", 0xFADE0CC0, 12 + len(index) + len(body), len(blobs)) + index + body
    image.data[code_size:] = signature.ljust(signature_size, b"\0")
    return image


def test_every_code_directory_and_the_entitlements_are_verified(get_sample, check_contents):
    image = sign_with_two_directories(get_sample("chained"), b"<entitled/>")
    assert check_contents(image.data) == []
    image.data[0x8000 + 0x1100] ^= 1
    assert [finding.message for finding in check_contents(image.data)] == [
        "the sha1 code directory has a wrong hash for page 9, at offset 0x9000",
        "the sha256 code directory has a wrong hash for page 2, at offset 0x8000",
    ]
    image.replace_bytes(b"<entitled/>", b"<modified/>")
    assert ["the entitlements" in finding.message for finding in check_contents(image.data)] == [True, True]
