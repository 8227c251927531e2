"""Encodes a sample profile in LLVM's extensible binary format: a section table, and sections of ULEB128 numbers."""

import os
import struct

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.leb128 import write_uleb
from probelink.columns.types import MASK32, U8s, i64, u64
from probelink.columns.unaligned import to_signed64
from probelink.formats.guid import compute_guid
from probelink.formats.sample_profile.function_profile import PROBE_INDEX_SHIFT, Frame, FunctionProfile
from probelink.formats.sample_profile.profile import SampleProfile
from probelink.formats.sample_profile.summary import compute_summary

MAGIC = int.from_bytes(b"SPROF42\x04", "big")
VERSION = 103
SECTION_COUNT = struct.Struct("<Q")
SECTION_HEADER = struct.Struct("<IxxxxxxxxIQQ")  # type, type-specific flags, offset, size
MAX_ULEB_SIZE = 10
GUID_SIZE = 8

# LLVM's section types, each followed by its flags.
SEC_PROF_SUMMARY = 1
FLAG_FULL_CONTEXT = 1 << 1
FLAG_FS_DISCRIMINATOR = 1 << 2
FLAG_IS_PREINLINED = 1 << 4

SEC_NAME_TABLE = 2
FLAG_MD5_NAME = 1 << 0
FLAG_FIXED_LENGTH_MD5 = 1 << 1
FLAG_UNIQ_SUFFIX = 1 << 2

SEC_FUNC_OFFSET_TABLE = 4
FLAG_ORDERED = 1 << 0

SEC_FUNC_METADATA = 5
FLAG_IS_PROBE_BASED = 1 << 0
FLAG_HAS_ATTRIBUTE = 1 << 1

SEC_CS_NAME_TABLE = 6
SEC_LBR_PROFILE = 32

type EncodedSection = tuple[int, int, bytes]  # type, flags, contents


def encode_ulebs(values: list[int]) -> bytes:
    buffer: U8s = allocate_u8s(MAX_ULEB_SIZE * len(values))
    offset: i64 = 0
    value: u64
    for value in values:
        offset = write_uleb(buffer, offset, to_signed64(value))
    return bytes(memoryview(buffer)[:offset])


@cython.final
@cython.cclass
class SectionEncoder:
    profile: SampleProfile
    has_attributes: bool
    functions: list[tuple[tuple[Frame, ...], FunctionProfile]]  # sorted by context, which includes the leaf frame
    name_indexes: dict[str, int]  # the index of each name in the name table

    def __init__(self, profile: SampleProfile) -> None:
        self.profile = profile
        self.has_attributes = profile.has_contexts or profile.is_preinlined
        self.functions = sorted([((*callers, (function.name, 0)), function) for callers, function in profile.functions])
        names = set()
        for context, function in self.functions:
            names.update([name for name, _ in context])
            for nested_profile in function.list_subtree():
                names.add(nested_profile.name)
                names.update(*nested_profile.call_targets.values())
        self.name_indexes = {name: index for index, name in enumerate(sorted(names))}

    def encode_summary(self) -> EncodedSection:
        summary = compute_summary([function for _, function in self.functions])
        values = [summary.total_count, summary.max_count, summary.max_function_count]
        values += [summary.location_count, summary.function_count, len(summary.entries)]
        for cutoff, entry in summary.entries.items():
            values += [cutoff, entry.min_count, entry.location_count]
        flags = FLAG_FULL_CONTEXT if self.profile.has_contexts else 0
        if self.profile.is_preinlined:
            flags |= FLAG_IS_PREINLINED
        if self.profile.is_flow_sensitive:
            flags |= FLAG_FS_DISCRIMINATOR
        return SEC_PROF_SUMMARY, flags, encode_ulebs(values)

    def encode_name_table(self, use_md5: bool) -> EncodedSection:
        names = [os.fsencode(name) for name in self.name_indexes]
        entries = [compute_guid(name).to_bytes(GUID_SIZE, "little") if use_md5 else name + b"\0" for name in names]
        flags = FLAG_MD5_NAME | FLAG_FIXED_LENGTH_MD5 if use_md5 else 0
        if b".__uniq." in b"".join(names):
            flags |= FLAG_UNIQ_SUFFIX
        return SEC_NAME_TABLE, flags, encode_ulebs([len(entries)]) + b"".join(entries)

    def encode_context_table(self) -> EncodedSection:
        contexts = [context for context, _ in self.functions if self.profile.has_contexts]
        values = [len(contexts)]
        for context in contexts:
            values.append(len(context))
            for name, location in context:
                values += [self.name_indexes[name], location >> PROBE_INDEX_SHIFT, location & MASK32]
        return SEC_CS_NAME_TABLE, 0, encode_ulebs(values)

    def append_body(self, values: list[int], function: FunctionProfile) -> None:
        body_samples, call_targets = function.body_samples, function.call_targets
        values += [function.total_samples, len(body_samples)]
        for key in sorted(body_samples):
            location: u64 = key
            target_count = len(call_targets[key]) if key in call_targets else 0
            values += [location >> PROBE_INDEX_SHIFT, location & MASK32, body_samples[key], target_count]
            if target_count:
                for callee, call_count in function.list_call_targets(key):
                    values += [self.name_indexes[callee], call_count]
        values.append(len(function.inlinees))
        for (location, callee), inlinee in sorted(function.inlinees.items()):
            values += [location >> PROBE_INDEX_SHIFT, location & MASK32, self.name_indexes[callee]]
            self.append_body(values, inlinee)

    def append_metadata(self, values: list[int], function: FunctionProfile) -> None:
        values += [function.checksum, function.attributes] if self.has_attributes else [function.checksum]
        if not self.profile.has_contexts:
            values.append(len(function.inlinees))
            for (location, callee), inlinee in sorted(function.inlinees.items()):
                values += [location >> PROBE_INDEX_SHIFT, location & MASK32, self.name_indexes[callee]]
                self.append_metadata(values, inlinee)

    def encode_function_sections(self) -> list[EncodedSection]:
        """Return the function offset table, the function profiles and the function metadata."""
        encoded_profiles, offset_table, metadata = bytearray(), [len(self.functions)], []
        for context_index, (_, function) in enumerate(self.functions):
            table_index = context_index if self.profile.has_contexts else self.name_indexes[function.name]
            offset_table += [table_index, len(encoded_profiles)]
            values = [function.head_samples, table_index]
            self.append_body(values, function)
            encoded_profiles += encode_ulebs(values)
            metadata.append(table_index)
            self.append_metadata(metadata, function)
        metadata_flags = FLAG_IS_PROBE_BASED | (FLAG_HAS_ATTRIBUTE if self.has_attributes else 0)
        return [
            (SEC_FUNC_OFFSET_TABLE, FLAG_ORDERED if self.profile.has_contexts else 0, encode_ulebs(offset_table)),
            (SEC_LBR_PROFILE, 0, bytes(encoded_profiles)),
            (SEC_FUNC_METADATA, metadata_flags, encode_ulebs(metadata)),
        ]


def encode_extbinary(profile: SampleProfile, use_md5: bool = False) -> bytes:
    """Encode `profile`. If `use_md5` is true, the name table contains GUIDs instead of names."""
    encoder = SectionEncoder(profile)
    sections = [encoder.encode_summary(), encoder.encode_name_table(use_md5), encoder.encode_context_table()]
    sections += encoder.encode_function_sections()
    header = encode_ulebs([MAGIC, VERSION]) + SECTION_COUNT.pack(len(sections))
    offset = len(header) + SECTION_HEADER.size * len(sections)
    for section_type, flags, contents in sections:
        header += SECTION_HEADER.pack(section_type, flags, offset, len(contents))
        offset += len(contents)
    return b"".join([header, *[contents for _, _, contents in sections]])
