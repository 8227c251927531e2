"""Compares two Mach-O images linked from the same inputs. The exit status is 1 if they differ."""

import argparse
import sys

from testkit.structure import KINDS, diff


def main():
    parser = argparse.ArgumentParser("python -m testkit.structure", description=__doc__)
    parser.add_argument("actual", help="the image to check")
    parser.add_argument("reference", help="the image that the reference linker produced")
    parser.add_argument("--ignore", action="append", default=[], choices=KINDS, help="omit differences of this kind")
    parser.add_argument("--inputs", nargs="*", default=[], help="the objects and archives that were linked")
    parser.add_argument(
        "--limit", type=int, default=10, help="the maximum number of differences to print per kind (default: 10)"
    )
    parser.add_argument("--strict", action="store_true", help="also compare the choices that dyld can notice")
    options = parser.parse_args()
    differences = diff(options.actual, options.reference, options.ignore, options.limit, options.inputs, options.strict)
    print("\n".join(differences) or "no differences")
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
