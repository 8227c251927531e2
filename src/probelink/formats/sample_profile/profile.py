"""The in-memory form of a sample profile."""

from probelink.named_tuples import NamedTuple
lazy from probelink.formats.sample_profile.function_profile import Frame, FunctionProfile

type ProfileEntry = tuple[tuple[Frame, ...], FunctionProfile]  # the callers, outermost first, and the profile


class SampleProfile(NamedTuple):
    functions: list[ProfileEntry]
    has_contexts: bool = False  # whether an entry may have callers; if so, no entry has inlinees
    is_preinlined: bool = False
    is_flow_sensitive: bool = False
