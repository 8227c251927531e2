"""The `probelink xray flags` command."""

import re
import shlex

from probelink.cli.parser import CommandParser
from probelink.xray.flags import link_flags


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        prog="probelink xray flags",
        description="Print the clang flags that link probelink's XRay runtime, which is compiled on first use.",
        epilog="example: clang -fxray-instrument app.c $(probelink xray flags) -o app",
    )
    parser.add_argument(
        "--target", metavar="TRIPLE", help="the Linux target: x86-64, AArch64, ARM or Hexagon (default: the host)"
    )
    parser.add_argument("--freestanding", action="store_true", help="omit libc, and add startup code that calls main")
    parser.add_argument(
        "--hvx", action="store_true", help="on Hexagon, enable 128-byte HVX and preserve its registers around handlers"
    )
    parser.add_argument(
        "--cc", default="clang", metavar="CLANG", help="compile the runtime with CLANG (default: clang)"
    )
    options = parser.parse_args(arguments)
    flags = link_flags(options.target, freestanding=options.freestanding, hvx=options.hvx, compiler=options.cc)
    # make and `eval` remove quotes, but `$(...)` does not, so quote only the flags that contain whitespace.
    print(*(shlex.quote(flag) if re.search(r"\s", flag) else flag for flag in flags))
    return 0
