"""`probelink dtrace header`, and the dtrace-compatible syntax `probelink dtrace -h -s FILE`."""

import argparse
import os

from probelink.cli.parser import CommandParser
lazy from probelink.dtrace.header import write_header
lazy from probelink.dtrace.preprocessor import Preprocessor

# The -x options of dtrace that are equivalent to a preprocessor flag.
PREPROCESSOR_OPTIONS = {"define": "-D", "incdir": "-I", "undef": "-U"}
# The -x options of dtrace that do not affect a header.
IGNORED_OPTIONS = ("nolibs", "libdir", "syslibdir", "lazyload", "linkmode", "linktype", "ldpath", "unodefs", "knodefs")


def main(arguments: list[str]) -> int:
    return run_header_command(arguments, requires_mode_flag=False)


def build_parser() -> CommandParser:
    parser = CommandParser(
        "probelink dtrace header", description="Generate a C header from provider files.", add_help=False
    )
    add_argument = parser.add_argument
    add_argument("files", nargs="*", metavar="FILE", help="a provider file to read")
    add_argument("--help", action="help", help="show this help message and exit")
    add_argument(
        "-o",
        dest="output",
        metavar="HEADER",
        help="the output path (default: NAME.h in the current directory for NAME.d)",
    )
    add_argument("-C", dest="preprocess", action="store_true", help="run the C preprocessor on each provider file")
    for flag, metavar, help_text in (
        ("-D", "NAME[=VALUE]", "define a preprocessor macro"),
        ("-U", "NAME", "undefine a preprocessor macro"),
        ("-I", "DIRECTORY", "add a directory to the preprocessor's include path"),
    ):
        add_argument(flag, dest="cpp_flags", action="append", type=flag.__add__, metavar=metavar, help=help_text)
    add_argument("-arch", dest="architecture", metavar="ARCH", help="preprocess for ARCH (default: arm64)")
    add_argument(
        "-x",
        dest="dtrace_options",
        action="append",
        metavar="OPTION",
        help="set a dtrace option, such as cpppath=PROGRAM",
    )
    add_argument("-h", dest="header_mode", action="store_true", help="generate a header (for dtrace compatibility)")
    add_argument(
        "-s", dest="scripts", action="append", metavar="FILE", help="read a provider file (for dtrace compatibility)"
    )
    for bits in ("32", "64"):
        help_text = f"define the preprocessor macro __SUNW_D_{bits}"
        add_argument(f"-{bits}", dest="data_model", action="store_const", const=bits, help=help_text)
    add_argument("-L", action="append", help=argparse.SUPPRESS)  # the D library path, which only translators use
    add_argument("-G", dest="object_mode", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(cpp_flags=[], dtrace_options=[], scripts=[], data_model="64")
    return parser


def run_header_command(arguments: list[str], *, requires_mode_flag: bool) -> int:
    """Generate the header that `arguments` request. If `requires_mode_flag` is true, they must include -h."""
    parser = build_parser()
    options = parser.parse_intermixed_args(["--help"] if arguments == ["-h"] else arguments)
    if options.object_mode:  # configure scripts run -G to detect whether the platform requires it
        parser.error("-G is not used on Apple's platforms: the linker writes the DOF")
    if requires_mode_flag and not options.header_mode:
        parser.error("-h is required: header generation is the only supported dtrace mode")
    source_paths = options.scripts + options.files
    if not source_paths:
        parser.error("at least one provider file is required")
    if not options.output and (len(source_paths) > 1 or not source_paths[0].endswith(".d")):
        parser.error("-o is required unless the input is a single file with the suffix .d")
    output_path = options.output or os.path.basename(source_paths[0]).removesuffix(".d") + ".h"
    write_header(source_paths, output_path, configure_preprocessor(options, parser))
    return 0


def configure_preprocessor(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Preprocessor | None:
    """Validate the -x options, and return the preprocessor that `options` select, or None if it is not enabled."""
    is_enabled = options.preprocess
    program = None
    cpp_flags = [f"-D__SUNW_D_{options.data_model}=1", *options.cpp_flags]
    for name, _, value in (option.partition("=") for option in options.dtrace_options):
        if name == "cpp":
            is_enabled = True
        elif name == "cpppath" and value:
            program = value
        elif name in PREPROCESSOR_OPTIONS and value:
            cpp_flags.append(PREPROCESSOR_OPTIONS[name] + value)
        elif name not in IGNORED_OPTIONS:
            parser.error(f"-x {name} is not supported, or requires a value")
    return Preprocessor(cpp_flags, options.architecture, program) if is_enabled else None
