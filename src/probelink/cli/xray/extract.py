"""The `probelink xray extract` command."""

from probelink.cli.streams import encode_lines
from probelink.cli.xray.common import XRayOptionParser, write_chunks
from probelink.files import check_not_overwritten
from probelink.xray.extract import extract, format_yaml_maps


def main(arguments: list[str]) -> int:
    parser = XRayOptionParser("extract", "Print a binary's instrumentation map as YAML.")
    parser.add_argument("binary", help="an ELF or Mach-O executable, library or object")
    parser.add_switch("-s", "--symbolize", help="print the name of each sled's function")
    parser.add_demangle_options()
    options = parser.parse_options(arguments)
    check_not_overwritten([options.binary], options.output)
    sleds = extract(options.binary, options.arch, symbolize=options.symbolize, demangle=options.demangle)
    write_chunks(options.output, encode_lines(format_yaml_maps(sleds)))
    return 0
