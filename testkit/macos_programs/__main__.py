"""Links the test programs with an installed probelink, and runs them on this Mac."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from testkit.macos_programs import CASES, LINK_OPTIONS_BY_VARIANT, MacHost


def run_cases(case_names, bin_directory, output_directory, host_class=MacHost):
    """Run each case with each variant, print its result, and return the number of failures."""
    failure_count = 0
    for name in case_names:
        for variant, link_options in LINK_OPTIONS_BY_VARIANT.items():
            directory = Path(tempfile.mkdtemp(prefix=f"{name}-{variant}-", dir=output_directory))
            try:
                CASES[name](host_class(bin_directory, directory, link_options))
                print(f"pass {name} ({variant})", flush=True)
            except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
                print(f"FAIL {name} ({variant}): {error}", flush=True)
                failure_count += 1
    return failure_count


def main():
    parser = argparse.ArgumentParser(prog="python -m testkit.macos_programs", description=__doc__)
    parser.add_argument("bin_directory", type=Path, help="the directory of probelink and ld64.probelink")
    parser.add_argument("cases", nargs="*", choices=CASES, help="the cases to run (default: all)")
    parser.add_argument("-o", "--output-directory", type=Path, default="build/macos-programs")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    directories = options.bin_directory.absolute(), options.output_directory.absolute()
    return 1 if run_cases(options.cases or CASES, *directories) else 0


if __name__ == "__main__":
    sys.exit(main())
