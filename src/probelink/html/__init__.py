"""The document skeleton and base stylesheet of every HTML report.

A page is self-contained: its stylesheet, data and script are inline, and it requests no other resource.
"""

import json
import re
from html import escape
from importlib.resources import files
lazy from collections.abc import Iterable

__all__ = ["escape", "read_asset", "render_json", "render_page", "render_script", "render_table"]

# Matches the `<` of each sequence that ends a script element or changes how the HTML parser finds its end.
SCRIPT_DELIMITER = re.compile(r"<(?=!--|/?script)", re.IGNORECASE)


def read_asset(package: str, path: str) -> str:
    """Return the text of the data file at `path`, which is relative to `package`."""
    return files(package).joinpath(path).read_text("utf-8")


def render_page(*, title: str, stylesheet: str, body: str, head: str = "") -> str:
    """Return a complete document, in which `stylesheet` follows the base stylesheet.

    `title` is plain text. `body` and `head` are markup, so the caller must escape any text in them.
    """
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
{head}<style>
{read_asset(__name__, "base.css")}
{stylesheet}</style>
</head>
<body>
{body}</body>
</html>
"""


def render_json(element_id: str, value: object) -> str:
    """Return a data block from whose `textContent` a script can parse `value`. No string in `value` can end it."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script id="{escape(element_id)}" type="application/json">{text}</script>\n'


def render_script(source: str) -> str:
    """Return a script element for the JavaScript `source`.

    `<!--`, `<script` and `</script` are escaped, so they may occur in literals and comments, but not as operators.
    """
    return f"<script>\n{SCRIPT_DELIMITER.sub(r'\\x3C', source)}</script>\n"


def render_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a table element. The cells of `header` and `rows` are plain text."""

    def render_row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{render_row('th', header)}{''.join(render_row('td', cells) for cells in rows)}</table>"
