"""Builds a flat or context-sensitive profile from sample counts, applies the options to it, and writes it."""

from probelink.errors import ProbelinkError
from probelink.files import AtomicFile, StrPath
from probelink.formats.sample_profile.extbinary import encode_extbinary
from probelink.formats.sample_profile.profile import SampleProfile
from probelink.formats.sample_profile.summary import COLD_CUTOFF, HOT_CUTOFF, ProfileSummary, compute_summary
from probelink.formats.sample_profile.text import encode_text
from probelink.pseudo.profgen.context_sensitive import build_context_trie
from probelink.pseudo.profgen.context_trie import ContextNode, merge_cold_contexts, nest_profiles, trim_cold_contexts
from probelink.pseudo.profgen.flat import build_flat_profiles
from probelink.pseudo.profgen.function_sizes import FunctionSizes
from probelink.pseudo.profgen.preinliner import HOTTEST_CUTOFF, Preinliner
from probelink.pseudo.profgen.probe_map import ProbeMap
from probelink.pseudo.profgen.samples import CONTEXT_SAMPLES, Samples
lazy from probelink.formats.sample_profile.function_profile import FunctionProfile

# Every translation unit has its own functions with these prefixes, so the profile of one would be applied to all.
AMBIGUOUS_PREFIXES = ("__cxx_global_var_init", "__tls_init")


def build_profile(samples: Samples) -> SampleProfile:
    """Return a context-sensitive profile if `samples` has branch records and call stacks, and a flat one otherwise."""
    binary = samples.binary
    probe_map = ProbeMap(binary, select_function_guids(samples))
    build_for_sample_kind = build_context_sensitive_profile if samples.kind == CONTEXT_SAMPLES else build_flat_profile
    profile = build_for_sample_kind(probe_map, samples)
    functions = [entry for entry in profile.functions if not entry[1].name.startswith(AMBIGUOUS_PREFIXES)]
    if any(descriptor.name.startswith(AMBIGUOUS_PREFIXES) for descriptor in binary.probed_file.descriptors.values()):
        for _, function in functions:
            remove_ambiguous_inlinees(function)
    if not functions:
        raise ProbelinkError(f"{binary.path}: no sample is in a function that has probes")
    return profile._replace(functions=functions, is_flow_sensitive=binary.is_flow_sensitive())


def write_profile(profile: SampleProfile, path: StrPath, *, as_text: bool = False, use_md5: bool = False) -> None:
    """Write `profile` to `path` in the extensible binary format, or in the text format if `as_text` is true.

    `use_md5` replaces function names with GUIDs in the binary format.
    """
    contents = encode_text(profile) if as_text else encode_extbinary(profile, use_md5)
    with AtomicFile(path) as output_file:
        output_file.write(contents)


def select_function_guids(samples: Samples) -> set[int]:
    """Return the GUIDs of the functions that the profile covers."""
    functions = samples.binary.functions
    if not samples.options.fill_zero_for_all_funcs or samples.kind == CONTEXT_SAMPLES:
        functions = [functions[index] for index in samples.counts.collect_sampled_functions()]
    return {guid for function in functions for guid in function.guids}


def resolve_threshold(explicit_threshold: int | None, summary: ProfileSummary, cutoff: int) -> int:
    return summary.get_threshold(cutoff) if explicit_threshold is None else explicit_threshold


def build_flat_profile(probe_map: ProbeMap, samples: Samples) -> SampleProfile:
    options = samples.options
    functions = build_flat_profiles(probe_map, samples.counts, options)
    if options.trim_cold_profile:
        cold_threshold = resolve_threshold(options.profile_summary_cold_count, compute_summary(functions), COLD_CUTOFF)
        functions = [function for function in functions if function.total_samples >= cold_threshold]
    return SampleProfile([((), function) for function in functions])


def build_context_sensitive_profile(probe_map: ProbeMap, samples: Samples) -> SampleProfile:
    options = samples.options
    root = build_context_trie(probe_map, samples.counts, options)
    summary = compute_summary(profile for _, profile in root.list_profiles())
    use_preinliner = options.csspgo_preinliner
    if use_preinliner:
        get_size = FunctionSizes(probe_map).get_size if options.use_context_cost_for_preinliner else count_probes
        cold_threshold = resolve_threshold(options.profile_summary_cold_count, summary, COLD_CUTOFF)
        Preinliner(root, get_size, cold_threshold, summary.get_threshold(HOTTEST_CUTOFF)).mark_inlined_contexts()

    hot_threshold = resolve_threshold(options.profile_summary_hot_count, summary, HOT_CUTOFF)
    if options.csprof_merge_cold_context or (options.csprof_merge_cold_context is None and not use_preinliner):
        merge_cold_contexts(root, hot_threshold, options.csprof_max_cold_context_depth, options.trim_cold_profile)
    elif options.trim_cold_profile:
        trim_cold_contexts(root, hot_threshold, base_only=use_preinliner)

    if options.gen_cs_nested_profile:
        return SampleProfile([((), function) for function in nest_profiles(root)], is_preinlined=use_preinliner)
    functions = [(tuple(context.iterate_callers())[::-1], profile) for context, profile in root.list_profiles()]
    return SampleProfile(functions, has_contexts=True, is_preinlined=use_preinliner)


def count_probes(context: ContextNode) -> int:
    return len(context.profile.body_samples) if context.profile else 0


def remove_ambiguous_inlinees(function: FunctionProfile) -> None:
    for profile in function.list_subtree():
        profile.inlinees = {
            key: inlinee for key, inlinee in profile.inlinees.items() if not inlinee.name.startswith(AMBIGUOUS_PREFIXES)
        }
