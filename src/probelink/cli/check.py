"""`probelink check`."""

lazy import json
lazy from dataclasses import asdict

from probelink.cli.parser import CommandParser
from probelink.errors import escape_unprintable
lazy from probelink.check import Finding, Report, check_paths


def main(arguments: list[str]) -> int:
    parser = CommandParser(
        "probelink check",
        description="Check Mach-O images against the rules of dyld and the kernel.",
        epilog="The exit status is 1 if there is an error, which means that the system would refuse an image or crash.",
    )
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a thin or universal image, or a directory of images")
    parser.add_argument("--json", action="store_true", help="print the images and the findings as JSON")
    options = parser.parse_intermixed_args(arguments)
    report = check_paths(*options.paths)
    if options.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print(*map(format_finding, report.findings), format_summary(report), sep="\n")
    return 1 if report.errors else 0


def format_finding(finding: Finding) -> str:
    location = f"{finding.path} ({finding.architecture})" if finding.architecture else finding.path
    line = escape_unprintable(f"{location}: {finding.severity}: {finding.message} [{finding.rule}]")
    return f"{line}\n  effect: {finding.effect}"


def format_summary(report: Report) -> str:
    counts = {
        "image": len(report.images),
        "error": len(report.errors),
        "warning": len(report.findings) - len(report.errors),
    }
    return ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items())
