"""`probelink dtrace list`."""

import sys
lazy import json
lazy from collections.abc import Iterator
lazy from dataclasses import asdict

from probelink.cli.parser import CommandParser
from probelink.errors import ProbelinkError, escape_unprintable
lazy from probelink.demangle import demangle
lazy from probelink.dtrace.listing import Listing, list_probes


def main(arguments: list[str]) -> int:
    parser = CommandParser("probelink dtrace list", description="List and validate a file's DTrace probes.")
    parser.add_argument("file", metavar="FILE", help="a Mach-O object, executable, dylib, archive or universal file")
    parser.add_argument("--json", action="store_true", help="print the probes as JSON")
    options = parser.parse_args(arguments)
    listings = list_probes(options.file)
    if options.json:
        print(json.dumps([asdict(listing) for listing in listings], indent=2))
    else:
        print(format_listings(options.file, listings))
    sys.stdout.flush()
    messages = [
        f"{format_title(options.file, listing)}: {problem}" for listing in listings for problem in listing.problems
    ]
    if messages:
        raise ProbelinkError(*map(escape_unprintable, messages))
    return 0


def format_listings(filename: str, listings: list[Listing]) -> str:
    """Return `listings` as text, omitting archive members that have no probes."""
    blocks = [
        "\n".join(map(escape_unprintable, format_listing_lines(filename, listing)))
        for listing in listings
        if listing.probes or not listing.member
    ]
    return "\n\n".join(blocks) or escape_unprintable(f"{filename}: no DTrace probes")


def format_title(filename: str, listing: Listing) -> str:
    input_name = f"{filename}({listing.member})" if listing.member else filename
    return f"{input_name} ({listing.architecture})"


def format_listing_lines(filename: str, listing: Listing) -> Iterator[str]:
    if not listing.probes:
        yield f"{format_title(filename, listing)}: no DTrace probes"
        return
    yield f"{format_title(filename, listing)}:"
    previous_signature = None
    for probe in listing.probes:
        signature = f"{probe.provider}:::{probe.name}({', '.join(probe.arguments)})"
        if signature != previous_signature:
            yield signature
        previous_signature = signature
        is_mangled = probe.function.startswith("_")  # otherwise a C function named f would demangle to "float"
        yield f"  in {demangle(probe.function) if is_mangled else probe.function or '(no symbol)'}"
        for site in probe.sites:
            site_kind = "is-enabled" if site.is_enabled else "probe"
            yield f"    {site.address:#011x}  {site_kind:<10}  {site.instruction}  {'BAD' if site.problem else 'ok'}"
