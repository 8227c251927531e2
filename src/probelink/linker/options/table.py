"""The option table, from which the parser, --help and docs/link-options.md are all derived.

Each group of rows has a module in `groups/`.

A row is (spellings, action, description). Spellings are separated by " | ". The first spelling has a <placeholder> for
each value, and the other spellings take the same values. A placeholder with no space before it is a joined value, as
in -l<name>. `reports/dependencies.py` recognizes a value that is a path by the name of its placeholder.

Each description is complete without the neighboring rows. An unsupported option's description is the reason in its
error message. After a change, run `python -m probelink.linker.options.help > docs/link-options.md`.
"""

from probelink.linker.options.groups import (
    content,
    diagnostics,
    ignored,
    inputs,
    layout,
    lto,
    ordering,
    output,
    refused,
    symbols,
)
lazy from probelink.linker.options.actions import Row

OPTIONS: dict[str, list[Row]] = {
    "Output": output.ROWS,
    "Inputs": inputs.ROWS,
    "Symbols": symbols.ROWS,
    "Content": content.ROWS,
    "Link-time optimization": lto.ROWS,
    "Layout": layout.ROWS,
    "Ordering": ordering.ROWS,
    "Diagnostics": diagnostics.ROWS,
    "Accepted and ignored": ignored.ROWS,
    "Refused": refused.ROWS,
}
