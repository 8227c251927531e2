"""Encodes a sample profile in LLVM's text format."""

import os
from functools import cache

from probelink.columns.types import MASK32
from probelink.formats.sample_profile.function_profile import PROBE_INDEX_SHIFT, Frame, FunctionProfile
lazy from probelink.formats.sample_profile.profile import ProfileEntry, SampleProfile


@cache
def format_location(location: int) -> str:
    probe_index, discriminator = location >> PROBE_INDEX_SHIFT, location & MASK32
    return f"{probe_index}.{discriminator}" if discriminator else str(probe_index)


def append_body(lines: list[str], profile: FunctionProfile, indent: str) -> None:
    body_samples, call_targets = profile.body_samples, profile.call_targets
    for location in sorted(body_samples):
        line = f"{indent}{format_location(location)}: {body_samples[location]}"
        if location in call_targets:
            line += "".join([f" {callee}:{call_count}" for callee, call_count in profile.list_call_targets(location)])
        lines.append(line)
    for (location, callee), inlinee in sorted(profile.inlinees.items()):
        lines.append(f"{indent}{format_location(location)}: {callee}:{inlinee.total_samples}")
        append_body(lines, inlinee, indent + " ")
    lines.append(f"{indent}!CFGChecksum: {profile.checksum}")
    if profile.attributes:
        lines.append(f"{indent}!Attributes: {profile.attributes}")


def get_sort_key(entry: ProfileEntry) -> tuple[int, tuple[Frame, ...]]:
    """Return the key that sorts `entry` by descending total, and then by context."""
    callers, function = entry
    return -function.total_samples, (*callers, (function.name, 0))


def encode_text(profile: SampleProfile) -> bytes:
    lines = []
    for callers, function in sorted(profile.functions, key=get_sort_key):
        context = "".join(f"{caller}:{format_location(location)} @ " for caller, location in callers) + function.name
        label = f"[{context}]" if profile.has_contexts else context
        lines.append(f"{label}:{function.total_samples}:{function.head_samples}")
        append_body(lines, function, " ")
    return os.fsencode("\n".join([*lines, ""]))
