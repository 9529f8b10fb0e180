"""The HTML elements of a report. All text is escaped, so a column's name is never read as markup."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from ..errors import InputError, printable
from ..results.estimates import cell
from .canvas import save

_MOST_ROWS = 6000  # of one table
_MOST_UNFOLDED_ROWS = 40  # a longer table starts collapsed
HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: 0.3rem }
h2 { font-size: 1.15rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd }
figure { margin: 1.2rem 0; break-inside: avoid } img { max-width: 100%; height: auto }
figcaption, footer, .lead { color: #555 } footer { margin-top: 3rem; font-size: 0.85rem }
.notes { background: #fff8e6; border-left: 4px solid #e0a800; padding: 0.6rem 1rem 0.6rem 2rem }
.faults { background: #fdecea; border-left: 4px solid #b00020; padding: 0.6rem 1rem; margin: 1rem 0 }
.failed { color: #b00020 } .scroll { overflow-x: auto } summary { cursor: pointer; margin: 0.5rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 0.15rem 0.7rem; text-align: right; border-bottom: 1px solid #eee }
th:first-child, td:first-child { text-align: left }
</style>"""


def tag(name: str, text: object, css_class: str | None = None) -> str:
    """An element that holds this text."""
    attribute = "" if css_class is None else f' class="{css_class}"'
    return f"<{name}{attribute}>{html.escape(printable(text))}</{name}>"


def note_list(notes: Sequence[str]) -> str:
    """A result's notes as a highlighted list, or nothing if it has none."""
    return f'<ul class="notes">{"".join(tag("li", note) for note in notes)}</ul>' if notes else ""


def table(rows: Iterable[Sequence[str]]) -> str:
    """A table of text, whose first row is its header."""
    lines = []
    for number, row in enumerate(rows):
        cells = "".join(tag("td" if number else "th", text) for text in row)
        lines.append(f"<tr>{cells}</tr>")
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def collapsible_table(title: str, names: Sequence[str], columns: Mapping[str, Any]) -> str:
    """A table of numbers with a row for each of the `names`, which the reader can collapse under its title."""
    rows = ([name, *(cell(key, values[i]) for key, values in columns.items())] for i, name in enumerate(names))
    if len(names) > _MOST_ROWS:
        title += f" (the first {_MOST_ROWS:,})"
    opening = "<details open>" if len(names) <= _MOST_UNFOLDED_ROWS else "<details>"
    body = table([["", *columns], *islice(rows, _MOST_ROWS)])
    return f"{opening}{tag('summary', title)}{body}</details>"


def figure(draw: Any, result: Any, caption: str) -> str:
    """The figure `draw(result)` as an embedded SVG image. If it cannot be drawn, a paragraph says why."""
    file = io.BytesIO()
    try:
        save(draw(result), file, "svg")
    except InputError as error:
        return tag("p", f"This figure was left out. {error}", "lead")
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{html.escape(caption)}">{tag("figcaption", caption)}</figure>'


def frame_table(title: str, frame: Any) -> str:
    """A DataFrame of numbers as a collapsible table."""
    names = [" = ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in frame.index]
    return collapsible_table(title, names, {str(name): values.to_numpy(float) for name, values in frame.items()})
