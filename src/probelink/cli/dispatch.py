"""Selects a subcommand by the first argument."""

import sys

EXIT_USAGE = 2


def format_usage(program: str, commands: dict[str, str]) -> str:
    summaries = "".join(f"  {name:<9}{summary}\n" for name, summary in commands.items())
    return f"usage: {program} COMMAND [ARGUMENTS]\n\n{summaries}\n`{program} COMMAND --help` describes each command."


def run_subcommand(package: str, commands: dict[str, str], arguments: list[str]) -> int:
    """Import the module of `package` that `arguments[0]` names, and return the exit status from its `main`.

    `commands` maps the name of each subcommand to its summary.
    """
    usage = format_usage(package.replace(".cli", "").replace(".", " "), commands)
    command = arguments[0] if arguments else ""
    if command in ("-h", "--help"):
        print(usage)
        return 0
    if command not in commands:
        print(f"probelink: error: unknown command {command!r}\n{usage}" if command else usage, file=sys.stderr)
        return EXIT_USAGE
    status: int = __import__(f"{package}.{command}", fromlist=["main"]).main(arguments[1:])
    return status
