"""The pieces of a report's HTML, in which users' text stays text."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from ..errors import InputError, printable
from ..results.estimates import cell
from .canvas import save

_MOST_ROWS = 6000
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


def tag(name: str, text: object, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(printable(text))}</{name}>"


def note_list(notes: Sequence[str]) -> str:
    return f'<ul class="notes">{"".join(tag("li", note) for note in notes)}</ul>' if notes else ""


def table(rows: Iterable[Sequence[str]]) -> str:
    lines = ("".join(tag("td" if i else "th", text) for text in row) for i, row in enumerate(rows))
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def folded(title: str, names: Sequence[str], columns: Mapping[str, Any]) -> str:
    rows = ([name, *(cell(key, values[i]) for key, values in columns.items())] for i, name in enumerate(names))
    title += f" (the first {_MOST_ROWS:,})" * (len(names) > _MOST_ROWS)
    whole = table([["", *columns], *islice(rows, _MOST_ROWS)])
    return f"<details{' open' * (len(names) <= 40)}>{tag('summary', title)}{whole}</details>"


def figure(draw: Any, result: Any, caption: str) -> str:
    try:
        save(draw(result), file := io.BytesIO(), "svg")
    except InputError as error:  # a figure past its limit must not cost the page
        return tag("p", f"This figure was left out. {error}", ' class="lead"')
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{html.escape(caption)}">{tag("figcaption", caption)}</figure>'


def frame_table(title: str, frame: Any) -> str:
    """A DataFrame of numbers, folded if it is long."""
    names = [" = ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in frame.index]
    return folded(title, names, {str(name): values.to_numpy(float) for name, values in frame.items()})
