"""The options of profile generation, with llvm-profgen's defaults."""

from probelink.named_tuples import NamedTuple
from probelink.pseudo.profgen.recursion import UNLIMITED


class Options(NamedTuple):
    """Each field corresponds to the command-line option of the same name, which docs/profgen.md describes."""

    arch: str | None = None
    pid: int | None = None
    threads: int | None = None
    ignore_stack_samples: bool = False
    use_offset: bool = True
    use_first_loadable_segment_as_base: bool = False

    compress_recursion: int = UNLIMITED
    csprof_max_context_depth: int = UNLIMITED
    csprof_max_unsymbolized_context_depth: int = UNLIMITED
    infer_missing_frames: bool = True
    gen_cs_nested_profile: bool = True

    csspgo_preinliner: bool = True
    use_context_cost_for_preinliner: bool = True
    trim_cold_profile: bool = False
    csprof_merge_cold_context: bool | None = None  # None merges cold contexts only if the pre-inliner is off
    csprof_max_cold_context_depth: int = 1
    profile_summary_hot_count: int | None = None
    profile_summary_cold_count: int | None = None
    update_total_samples: bool = False
    fill_zero_for_all_funcs: bool = False


DEFAULT_OPTIONS = Options()
