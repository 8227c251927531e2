"""`probelink pseudo`: dump, check and repair pseudo probes."""

import argparse
import gc
import sys
from functools import cache
lazy import json
lazy from collections.abc import Callable, Iterable

from probelink.cli.parser import CommandParser
from probelink.cli.streams import encode_lines
from probelink.errors import print_error
from probelink.pseudo.orphans import Orphan, find_orphans, list_compiler_versions
from probelink.pseudo.probed import ProbedFile
lazy from probelink.demangle import demangle
lazy from probelink.pseudo.dump import NamesByGuid, format_probes, get_sort_key
lazy from probelink.pseudo.repair import repair


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.buffer.writelines(encode_lines(f"{line}\n" for line in lines))


def run_dump(options: argparse.Namespace) -> int:
    gc.disable()  # the command allocates a tuple per probe, and creates no reference cycles
    file = ProbedFile(options.file, options.arch)
    names = {orphan.guid: orphan.name for orphan in find_orphans(file)}
    names |= {guid: descriptor.name for guid, descriptor in file.descriptors.items()}
    if options.json:
        dump_json(file, names)
    else:
        sys.stdout.buffer.writelines(encode_lines(format_probes(file, names)))
    return 0


def dump_json(file: ProbedFile, names: NamesByGuid) -> None:
    @cache
    def get_function_fields(guid: int) -> dict[str, object]:
        return {"guid": f"{guid:#018x}", "function": names[guid]}  # a JSON number would lose precision

    probes = sorted(file.probes(), key=lambda probe: get_sort_key(probe.address))
    descriptor_objects = [
        get_function_fields(guid) | {"checksum": f"{descriptor.checksum:#x}"}
        for guid, descriptor in file.descriptors.items()
    ]
    probe_objects = [
        {
            "address": address,
            **get_function_fields(guid),
            "index": index,
            "discriminator": discriminator,
            "type": probe_type,
            "inline_stack": [get_function_fields(caller) | {"index": call_site} for caller, call_site in inline_stack],
        }
        for address, guid, index, discriminator, probe_type, inline_stack in probes
    ]
    print_lines([json.dumps({"descriptors": descriptor_objects, "probes": probe_objects})])


def format_orphan(file: ProbedFile, orphan: Orphan) -> str:
    subject = f"{orphan.guid:#018x} {orphan.name or '(name unknown)'}"
    if orphan.owner is not None and (owner_name := file.descriptors[orphan.owner].name):
        subject += f" of {demangle(owner_name) if owner_name.startswith('_') else owner_name}"
    return f"{subject} has no descriptor: {orphan.cause}"


def run_check(options: argparse.Namespace) -> int:
    file = ProbedFile(options.file, options.arch)
    if not (orphans := find_orphans(file)):
        print_lines([f"{options.file}: every GUID has a descriptor"])
        return 0
    repairable_count = sum(orphan.owner is not None for orphan in orphans)
    summary = (
        f"found {len(orphans)} GUID(s) without a descriptor; `pseudo repair` can rewrite {repairable_count} of them"
    )
    summary += "".join(f"; built by {version}" for version in list_compiler_versions(file))
    print_lines(format_orphan(file, orphan) for orphan in orphans)
    print_lines([f"{options.file}: {summary}"])
    return 1


def run_repair(options: argparse.Namespace) -> int:
    orphans = repair(options.file, options.output)
    unrepaired_count = sum(orphan.owner is None for orphan in orphans)
    print_lines([f"{options.output}: rewrote {len(orphans) - unrepaired_count} GUID(s)"])
    if not unrepaired_count:
        return 0
    message = (
        f"cannot rewrite {unrepaired_count} GUID(s) whose original function is unknown; run `pseudo check` to list them"
    )
    print_error(f"{options.output}: {message}")
    return 1


def create_parser() -> CommandParser:
    parser = CommandParser(prog="probelink pseudo", description="Dump, check and repair pseudo probes.")
    subparsers = parser.add_subparsers(prog=parser.prog, required=True, metavar="COMMAND")

    def add_command(name: str, handler: Callable[[argparse.Namespace], int], summary: str) -> CommandParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        subparser.add_argument("file", metavar="FILE", help="an ELF or Mach-O executable, library or object file")
        return subparser

    dump_parser = add_command("dump", run_dump, "print each probe with its address and inline stack")
    check_parser = add_command("check", run_check, "list the GUIDs that have no descriptor; exit 1 if there are any")
    repair_parser = add_command(
        "repair", run_repair, "replace the GUIDs of split coroutines and outlined code with the original function's"
    )
    for subparser in dump_parser, check_parser:
        subparser.add_argument("--arch", help="the architecture to read from a universal file")
    dump_parser.add_argument("--json", action="store_true", help="print the probes and the descriptors as JSON")
    repair_parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the path of the repaired copy, which may equal FILE"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = create_parser().parse_args(arguments)
    exit_status: int = options.handler(options)
    return exit_status
