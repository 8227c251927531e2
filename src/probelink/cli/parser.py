"""The base class of the argument parsers of all commands except `link`."""

import argparse
from functools import cache

VALIDATION_WIDTH = 80  # any value works, because the text is discarded


@cache
def get_validation_formatter() -> argparse.HelpFormatter:
    return argparse.HelpFormatter("", width=VALIDATION_WIDTH)


class CommandParser(argparse.ArgumentParser):
    """An `ArgumentParser` that queries the terminal's width only when it prints help or usage.

    The base class validates each argument by formatting it for the terminal. That imports `shutil` and, through it,
    every compression library, which takes several times as long as importing `argparse`.
    """

    def _get_validation_formatter(self) -> argparse.HelpFormatter:
        return get_validation_formatter()
