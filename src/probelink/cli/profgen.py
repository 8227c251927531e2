"""`probelink profgen`: generate a sample profile, with llvm-profgen's command-line options."""

import argparse
import gc
import sys
lazy from collections.abc import Callable
lazy from typing import Any

from probelink.cli.llvm_options import LlvmOptionParser
from probelink.errors import ProbelinkError, print_warning
from probelink.files import AtomicFile, check_not_overwritten
from probelink.pseudo.profgen import Options, Samples, build_profile, read_samples, write_profile
from probelink.pseudo.profgen.options import DEFAULT_OPTIONS

MAX_INTEGER_VALUE = 1 << 62
MAX_THREAD_COUNT = 256
INPUT_OPTIONS = {
    ("--perfscript", "--ps"): "read the output of `perf script --show-mmap-events -F ip,brstack`",
    ("--perfdata", "--pd"): "read the output of `perf record`",
    ("--unsymbolized-profile", "--up"): "read the output of --skip-symbolization",
}
OUTPUT_SWITCHES = {
    "use-md5": "write GUIDs instead of function names",
    "skip-symbolization": "write an unsymbolized profile, which contains counts by address",
}
# Each of the following options sets the field of `Options` that has its name.
PROFILE_SWITCHES = {
    "ignore-stack-samples": "generate a flat profile from samples that have call stacks",
    "infer-missing-frames": "infer the frames that tail calls removed from call stacks",
    "gen-cs-nested-profile": "nest each context in its caller's profile instead of listing full contexts",
    "csspgo-preinliner": "mark the contexts to inline, and merge the other contexts into base profiles",
    "use-context-cost-for-preinliner": "measure function sizes for the pre-inliner in bytes instead of probes",
    "trim-cold-profile": "omit cold functions and contexts",
    "csprof-merge-cold-context": "merge cold contexts (default: on if the pre-inliner is off)",
    "update-total-samples": "recompute the totals of a flat profile from its body counts",
    "fill-zero-for-all-funcs": "include unsampled functions in a flat profile, with zero counts",
    "use-offset": "read and write offsets instead of addresses in unsymbolized profiles",
    "use-first-loadable-segment-as-base": "measure offsets from the first loadable, not the first executable, segment",
}
INTEGER_OPTIONS = {  # the minimum value and the help text
    "pid": (0, "use only the mmap events of process N"),
    "compress-recursion": (-1, "compress recursive cycles of up to N frames; -1 for no limit"),
    "csprof-max-context-depth": (-1, "keep the innermost N callers of a context; -1 for no limit"),
    "csprof-max-unsymbolized-context-depth": (-1, "keep the innermost N non-inlined callers; -1 for no limit"),
    "csprof-max-cold-context-depth": (1, "keep the innermost N frames of a merged cold context"),
    "profile-summary-hot-count": (0, "set the minimum count that is considered hot"),
    "profile-summary-cold-count": (0, "set the maximum count that is considered cold"),
}


def create_integer_parser(minimum: int, maximum: int = MAX_INTEGER_VALUE) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"invalid integer value: {text!r}") from None
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"must be from {minimum} to {maximum}, not {value}")
        return value

    return parse_integer


def get_default_value(option_name: str) -> Any:
    return getattr(DEFAULT_OPTIONS, option_name.replace("-", "_"))


def create_parser() -> LlvmOptionParser:
    description = "Convert perf samples of a binary built with -fpseudo-probe-for-profiling into a sample profile."
    parser = LlvmOptionParser("probelink profgen", description)
    parser.add_argument("--binary", required=True, metavar="FILE", help="the unstripped executable or shared library")
    for names, summary in INPUT_OPTIONS.items():
        parser.add_argument(*names, nargs="+", action="extend", default=[], metavar="FILE", help=summary)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the path of the profile to write")
    parser.add_choice("--format", choices=["extbinary", "text"], help="the encoding of the profile")
    parser.add_argument("--arch", help="the architecture to read from a universal file")
    parser.add_argument(
        "--threads",
        type=create_integer_parser(1, MAX_THREAD_COUNT),
        metavar="N",
        help="the number of threads (default: the number of cores, up to 8)",
    )
    for name, summary in OUTPUT_SWITCHES.items():
        parser.add_switch(f"--{name}", help=summary)
    for name, summary in PROFILE_SWITCHES.items():
        default = get_default_value(name)
        parser.add_switch(f"--{name}", default=default, help=f"{summary} (default: on)" if default else summary)
    for name, (minimum, summary) in INTEGER_OPTIONS.items():
        parse_value = create_integer_parser(minimum)
        parser.add_argument(f"--{name}", type=parse_value, default=get_default_value(name), metavar="N", help=summary)
    return parser


def print_sample_report(samples: Samples) -> None:
    for warning in samples.warnings:
        print_warning(warning)
    if samples.total:
        unattributed_count = samples.unattributed.total()
        print(f"probelink: {samples.total:,} {samples.kind}, {unattributed_count:,} not attributed", file=sys.stderr)
        for reason, sample_count in samples.unattributed.most_common():
            print(f"  {sample_count:,} {reason}", file=sys.stderr)


def main(arguments: list[str]) -> int:
    options = create_parser().parse_options(arguments)
    input_paths = [options.binary, *options.perfscript, *options.perfdata, *options.unsymbolized_profile]
    check_not_overwritten(input_paths, options.output)
    as_text = options.format == "text"
    if options.use_md5 and (as_text or options.skip_symbolization):
        raise ProbelinkError("--use-md5 requires --format=extbinary, and cannot be combined with --skip-symbolization")
    gc.disable()  # a profile consists of many small objects that stay live until exit
    samples = read_samples(
        options.binary,
        perf_scripts=options.perfscript,
        perf_data=options.perfdata,
        unsymbolized_profiles=options.unsymbolized_profile,
        options=Options(**{name: getattr(options, name) for name in Options._fields}),
    )
    print_sample_report(samples)
    if options.skip_symbolization:
        with AtomicFile(options.output) as output_file:
            output_file.write(samples.encode_unsymbolized_profile())
    else:
        write_profile(build_profile(samples), options.output, as_text=as_text, use_md5=options.use_md5)
    gc.freeze()  # otherwise the collection at interpreter shutdown would traverse all those objects
    return 0
