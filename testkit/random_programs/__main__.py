"""Links random programs with probelink and Apple's ld64, and prints the seeds that disagree, grouped by cause."""

import argparse
import re
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path

from testkit.apple_ld64 import Comparison
from testkit.random_programs import check_assembly_program, check_c_program

CHECKS_BY_LANGUAGE = {"assembly": check_assembly_program, "c": check_c_program}
MAX_PRINTED_SEEDS, MAX_LINE_LENGTH = 8, 240
# The parts of a difference that vary between programs: symbols, paths and numbers.
VARIABLE_PATTERN = re.compile(r"(?<![\w,])_[a-z][\w$]*|[@/][\w./]+|[-+]?\b(0x)?[\da-f]*\d[\da-f]*\b|\d+")


def parse_seeds(text):
    """Parse `START:END`, which excludes END, or a comma-separated list of seeds."""
    start, separator, end = text.partition(":")
    return range(int(start), int(end)) if separator else [int(seed) for seed in text.split(",")]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m testkit.random_programs", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--seeds", type=parse_seeds, required=True, help="START:END, which excludes END, or SEED,SEED,...")
    add_argument("--language", choices=CHECKS_BY_LANGUAGE, default="assembly", help="(default: %(default)s)")
    add_argument("--arm64e", action="store_true", help="generate programs for arm64e, and not for the other targets")
    add_argument("--linker", type=Path, metavar="PATH", help="an executable to test instead of this tree's probelink")
    add_argument("--keep", type=Path, metavar="DIRECTORY", help="replace DIRECTORY/SEED with each program's files")
    add_argument("--verbose", action="store_true", help="print every difference of every program")
    return parser.parse_args()


def check_seed(seed, options):
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as parent_directory:
        directory = Path(parent_directory, str(seed)).absolute()
        shutil.rmtree(directory, ignore_errors=True)  # A stub or an archive from an earlier run would be an input.
        linker_path = options.linker and options.linker.absolute()
        return CHECKS_BY_LANGUAGE[options.language](directory, seed, linker_path, options.arm64e)


def print_causes(examples_by_cause):
    """Print each cause with its seeds and an example. The values of `examples_by_cause` map seeds to differences."""
    for examples in sorted(examples_by_cause.values(), key=len, reverse=True):
        seeds = ",".join(map(str, list(examples)[:MAX_PRINTED_SEEDS]))
        print(f"{len(examples)} programs ({seeds}): {next(iter(examples.values())):.{MAX_LINE_LENGTH}}")


def main():
    options = parse_arguments()
    examples_by_cause, rule_counts, failure_count, linked_count = defaultdict(dict), Counter(), 0, 0
    for seed in options.seeds:
        try:
            comparison = check_seed(seed, options)
        except Exception as error:  # A failure of the generator or of the diff must not end the run.
            comparison = Comparison([f"exception: {error!r}"])
        rule_counts.update(comparison.rule_names)
        failure_count += bool(comparison.differences)
        linked_count += comparison.has_images
        for difference in comparison.differences:
            examples_by_cause[VARIABLE_PATTERN.sub("", difference)].setdefault(seed, difference)
            if options.verbose:
                print(f"seed {seed}: {difference}", flush=True)
    if not options.verbose:
        print_causes(examples_by_cause)
    print("justified:", ", ".join(f"{name} ({count})" for name, count in rule_counts.most_common()) or "nothing")
    seed_count = len(options.seeds)
    print(f"{seed_count - failure_count} of {seed_count} programs agree; both linkers linked {linked_count}")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
