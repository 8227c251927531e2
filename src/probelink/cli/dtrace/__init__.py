"""`probelink dtrace`. Each subcommand is a module in this package with a `main(arguments) -> int`."""

from probelink.cli.dispatch import run_subcommand
lazy from probelink.cli.dtrace.header import run_header_command

COMMANDS = {
    "header": "generate a C header from provider files; `probelink dtrace -h -s FILE -o HEADER` is equivalent",
    "list": "list and validate the DTrace probes in a Mach-O file",
}


def main(arguments: list[str]) -> int:
    # Build systems use dtrace's own syntax, which has no subcommand. There, -h selects header generation.
    if arguments and arguments[0].startswith("-") and arguments not in (["-h"], ["--help"]):
        return run_header_command(arguments, requires_mode_flag=True)
    return run_subcommand(__name__, COMMANDS, arguments)
