"""`probelink xray`. Each subcommand is a module of this package with a `main(arguments) -> int`, imported on demand."""

from probelink.cli.dispatch import run_subcommand

COMMANDS = {
    "flags": "print the flags that link probelink's XRay runtime",
    "record": "run a program and record its trace",
    "extract": "print a binary's instrumentation map",
    "account": "print each function's call count and latencies",
    "stack": "print the call stacks with the highest total duration",
    "graph": "write the call graph for Graphviz",
    "convert": "convert a trace to YAML, a basic log, Chrome's JSON or Perfetto's format",
    "report": "write an HTML page with a flame graph and a function table",
}


def main(arguments: list[str]) -> int:
    return run_subcommand(__name__, COMMANDS, arguments)
