"""`python -m bench NAME [ARGUMENT...]` calls `main(arguments)` in the module bench/NAME.py."""

import sys
from importlib import import_module
from pathlib import Path


def list_benchmarks() -> list[str]:
    """Return the names of the modules in this package that define `main`, without importing them."""
    module_paths = Path(__file__).parent.glob("[a-z]*.py")
    return sorted(path.stem for path in module_paths if "\ndef main(" in path.read_text())


def main(arguments: list[str]) -> int | None:
    benchmark_names = list_benchmarks()
    if not arguments or arguments[0] not in benchmark_names:
        print(f"usage: python -m bench {{{','.join(benchmark_names)}}} [--help | ARGUMENT...]", file=sys.stderr)
        return 2
    return import_module(f"bench.{arguments[0]}").main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
