"""Runs a failing link in the test process, which is faster than a command, and takes its messages apart."""

import pytest

import probelink

HINT_PREFIX = ">>> hint: "


def list_errors(project, *arguments):
    """Return the messages of the link of `arguments`, which must fail, with paths relative to the project."""
    with pytest.raises(probelink.ProbelinkError) as error:
        probelink.link(*project.build_arguments(*arguments), on_warning=lambda message: None)
    return [message.replace(f"{project.directory}/", "") for message in error.value.args]


def find_hints(project, *arguments):
    """Return the hint of each undefined symbol, or None if it has none, by the name that its message shows."""
    hints = {}
    for title, *notes in map(str.splitlines, list_errors(project, "--error-limit=0", *arguments)):
        if title.startswith("undefined symbol: "):
            hint = notes[-1].removeprefix(HINT_PREFIX) if notes[-1].startswith(HINT_PREFIX) else None
            hints[title.removeprefix("undefined symbol: ")] = hint
    return hints


def compile_references(project, *symbol_names):
    """Return an object that defines `_main` and has a pointer to each of `symbol_names`."""
    pointers = "".join(f'.quad "{name}"\n' for name in symbol_names)
    return project.compile("user.s", f".globl _main\n.p2align 2\n_main: ret\n.data\n.p2align 3\n{pointers}")


def compile_definitions(project, filename, *symbol_names):
    return project.compile(
        filename, ".data\n" + "".join(f'.globl "{name}"\n"{name}": .byte 0\n' for name in symbol_names)
    )
