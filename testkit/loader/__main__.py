"""Runs a Mach-O executable, and forwards its stdout, stderr and exit status."""

import argparse
import sys

from testkit.loader import LoadError, run

SIGNAL_EXIT_BASE = 128  # a shell reports termination by a signal as this value plus the signal number


def main():
    parser = argparse.ArgumentParser(
        "python -m testkit.loader", usage="%(prog)s PROGRAM [ARGUMENT ...]", description=__doc__
    )
    parser.add_argument("program", metavar="PROGRAM", help="the executable, which receives all later arguments")
    # argparse does not see the program's arguments, because it would interpret options and remove `--`.
    program = parser.parse_args(sys.argv[1:2]).program
    try:
        result = run(program, *sys.argv[2:], timeout=None, check=False)
    except (LoadError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for stream, text in ((sys.stdout, result.stdout), (sys.stderr, result.stderr)):
        stream.buffer.write(text.encode(errors="surrogateescape"))
        stream.flush()
    return result.returncode if result.returncode >= 0 else SIGNAL_EXIT_BASE - result.returncode


if __name__ == "__main__":
    sys.exit(main())
