"""A study as one HTML page, which needs no other file and runs no script."""

import base64
import html
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ..analysis import Bootstrap, FitCheck, GroupComparison, Stability, centrality, check_fit
from ..data.container import PathLike, atomic_writer, check_writable
from ..errors import InputError, printable
from ..fitting import Fit
from ..fitting.estimates import cell
from ..models.pairwise import Pairwise
from ..version import __version__
from . import networks, studies
from .canvas import save

_MOST_ROWS = 6000
_HEAD = """<!doctype html>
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
.failed { color: #b00020 } .scroll { overflow-x: auto } summary { cursor: pointer; margin: 0.5rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 0.15rem 0.7rem; text-align: right; border-bottom: 1px solid #eee }
th:first-child, td:first-child { text-align: left }
</style>"""


def _tag(name: str, text: object, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(printable(text))}</{name}>"


def _notes(notes: Sequence[str]) -> str:
    return f'<ul class="notes">{"".join(_tag("li", note) for note in notes)}</ul>' if notes else ""


def _table(rows: Iterable[Sequence[str]]) -> str:
    lines = ("".join(_tag("td" if i else "th", text) for text in row) for i, row in enumerate(rows))
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _folded(title: str, names: Sequence[str], columns: Mapping[str, Any]) -> str:
    rows = ([name, *(cell(key, values[i]) for key, values in columns.items())] for i, name in enumerate(names))
    title += f" (the first {_MOST_ROWS:,})" * (len(names) > _MOST_ROWS)
    table = _table([["", *columns], *islice(rows, _MOST_ROWS)])
    return f"<details{' open' * (len(names) <= 40)}>{_tag('summary', title)}{table}</details>"


def _figure(draw: Any, result: Any, caption: str) -> str:
    try:
        save(draw(result), file := io.BytesIO(), "svg")
    except InputError as error:  # a figure past its limit must not cost the page
        return _tag("p", f"This figure was left out. {error}", ' class="lead"')
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt="{html.escape(caption)}">{_tag("figcaption", caption)}</figure>'


def _sections(result: Fit | GroupComparison, more: Sequence[Any]) -> Iterator[str]:
    fits = result._titled if isinstance(result, GroupComparison) else {"": result}
    first, ready = next(iter(fits.values())), all(fit._uncertainty.ready for fit in fits.values())
    yield _tag("title", result._heading[0]) + "</head><body>"
    yield _tag("h1", result._heading[0], ' class="failed"' * (not result.converged))
    yield _tag("p", result._heading[1], ' class="lead"') + _notes(result.notes)
    yield "<h2>Coding</h2>" + "".join(_tag("p", line) for line in str(result.coding).split("\n"))
    if isinstance(result, GroupComparison):
        yield "<h2>Tests</h2>" + _table(result._overall_rows())
        yield _folded("Term by term", result.names, result._columns())
    if isinstance(first.model, Pairwise):
        yield "<h2>Network</h2>"
        yield _figure(networks.network, result, "The network. A wider line is a stronger coupling.")
        yield _figure(networks.heatmap, result, "The couplings as a matrix.")
        for name, fit in fits.items() if result.converged and len(first.coding) <= 200 else ():
            yield _folded(f"Centrality {name}", list(fit.coding), {k: v.to_numpy() for k, v in centrality(fit).items()})
    yield "<h2>Estimates</h2>"
    if ready:
        yield _figure(studies.intervals, result, "Estimates with their sandwich intervals.")
    for name, fit in fits.items():
        yield _folded(f"All {fit.model.size:,} parameters {name}", fit.names, fit._columns(0.95, ready))
    for name, fit in fits.items():
        if fit.path is not None:
            yield _tag("h2", f"Selection {name}")
            yield _figure(studies.selection_path, fit, "The lasso path, and the choice along it.")
    made = next((extra for extra in more if isinstance(extra, FitCheck) and len(fits) == 1), None)
    for name, fit in fits.items():
        yield _tag("h2", f"Check of the fit {name}") + _checked(fit, made)
    for extra in more:
        if isinstance(extra, Bootstrap):
            yield "<h2>Bootstrap</h2>" + _notes(extra.notes)
            yield _figure(studies.intervals, extra, f"{extra._heading[0]}.")
            yield _folded(f"All {len(extra.names):,} values", extra.names, extra._columns(0.95, True))
        elif isinstance(extra, Stability):
            yield "<h2>Stability</h2>" + _notes(extra.notes)
            yield _figure(studies.stability, extra, "The median and the 95% range, over subsamples.")
    yield _tag("footer", f"ebmjax {__version__}") + "</body></html>"


def _checked(fit: Fit, made: FitCheck | None) -> str:
    try:
        check = made or check_fit(fit)
    except InputError as error:
        return _tag("p", f"The fit was not checked. {error}", ' class="lead"')
    caption = f"The table against {check.draws:,} rows drawn from the fitted model."
    return _notes(check.notes) + _figure(studies.fit_check, check, caption)


def report(result: Fit | GroupComparison, path: PathLike, *more: Bootstrap | Stability | FitCheck) -> None:
    """Write one self-contained page with a result's notes, coding, figures and tables, and a check of the fit.

    `more` adds the results of `bootstrap` and `stability`, or a `check_fit` that is already made.
    """
    if not isinstance(result, Fit | GroupComparison) or not all(
        isinstance(m, Bootstrap | Stability | FitCheck) for m in more
    ):
        raise InputError("report takes a fit or a comparison of groups, a path, and then any bootstraps or checks.")
    check_writable(path)
    page = "\n".join([_HEAD, *_sections(result, more)])
    with atomic_writer(path) as file:
        file.write(page.encode())
