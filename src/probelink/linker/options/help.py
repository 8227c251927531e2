"""The table of options, as --help prints it and as the reference page shows it."""

from probelink.linker.options.table import OPTIONS

NAME_WIDTH = 34
PAGE_HEAD = """\
# Linker options

`ld64.probelink --help` prints this list. Any other option is an error. `@FILE` reads more arguments from a file, and
`--name=value` may also be spelt `--name value`.

<!-- Written by `python -m probelink.linker.options.help`, from the table in options/table.py. -->
"""


def help_text() -> str:
    lines = ["usage: ld64.probelink [OPTIONS] FILE..."]
    for group, rows in OPTIONS.items():
        lines.append(f"\n{group}:")
        for spellings, _, description in rows:
            names = "  " + spellings.replace(" | ", ", ")
            gap = " " * (NAME_WIDTH - len(names)) if len(names) < NAME_WIDTH else "\n" + " " * NAME_WIDTH
            lines.append(names + gap + description)
    return "\n".join(lines)


def reference_page() -> str:
    lines = [PAGE_HEAD]
    for group, rows in OPTIONS.items():
        lines.append(f"## {group}\n\n| Option | {'Why' if group == 'Refused' else 'Meaning'} |\n|---|---|")
        for spellings, _, description in rows:
            names = ", ".join(f"`{spelling}`" for spelling in spellings.split(" | "))
            escaped = description.replace("<", "&lt;").replace("_", "\\_")
            lines.append(f"| {names} | {escaped} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
