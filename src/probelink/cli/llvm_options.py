"""An argument parser that accepts the option syntax of LLVM's tools."""

import argparse
lazy from collections.abc import Iterable

from probelink.cli.parser import CommandParser

BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False}


class LlvmOptionParser(CommandParser):
    """Accepts one dash before a long option, and an explicit value such as `=false` after a switch."""

    def __init__(self, program: str, description: str) -> None:
        super().__init__(program, description=description, allow_abbrev=False)
        self.switch_destinations: dict[str, str] = {}  # by option name

    def add_switch(self, *names: str, help: str, default: bool | None = False) -> None:
        action = self.add_argument(*names, action="store_true", default=default, help=help)
        self.switch_destinations |= dict.fromkeys(names, action.dest)

    def add_choice(self, *names: str, choices: Iterable[str], help: str) -> None:
        """Add an option that takes one of `choices`, of which the first is the default."""
        values = list(choices)
        self.add_argument(*names, choices=values, default=values[0], help=help + " (default: %(default)s)")

    def parse_options(self, arguments: list[str]) -> argparse.Namespace:
        remaining_arguments, switch_values = [], {}
        for argument in self.join_switch_values(map(self.normalize_dashes, arguments)):
            name, _, value = argument.partition("=")
            if name in self.switch_destinations and value.lower() in BOOLEAN_VALUES:
                switch_values[self.switch_destinations[name]] = BOOLEAN_VALUES[value.lower()]
            else:
                remaining_arguments.append(argument)
        options = self.parse_args(remaining_arguments)
        vars(options).update(switch_values)
        return options

    def normalize_dashes(self, argument: str) -> str:
        name = argument.partition("=")[0]
        return f"-{argument}" if len(name) > 2 and f"-{name}" in self._option_string_actions else argument

    def join_switch_values(self, arguments: Iterable[str]) -> list[str]:
        """Rewrite `--switch 0` as `--switch=0`, unless the command has a positional argument that `0` could be."""
        has_positionals = any(not action.option_strings for action in self._actions)
        joined_arguments: list[str] = []
        for argument in arguments:
            follows_switch = bool(joined_arguments) and joined_arguments[-1] in self.switch_destinations
            if follows_switch and not has_positionals and argument.lower() in BOOLEAN_VALUES:
                joined_arguments[-1] += f"={argument}"
            else:
                joined_arguments.append(argument)
        return joined_arguments
