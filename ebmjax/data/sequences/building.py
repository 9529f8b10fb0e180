"""Codes the cells of sequences as a table, with a row for each sequence and a column for each step."""

from collections import Counter
from dataclasses import replace
from typing import Any

from ...errors import InputError, listing, warn
from ...keywords import Keyword
from ...notes import Note, Remedy
from ..cells import Level, key
from ..coding import Coding, declared_levels
from ..missing import rows_with_answers
from ..plausibility import missing_code_warnings
from ..roles import as_list
from ..spec import TableSpec
from ..table import Table, weights_with_mean_one
from .cells import SequenceCells
from .reading import NONRESPONSE, VOID, read_cells

MOST_SYMBOLS = 1024


def build_sequences(data: Any, spec: TableSpec, id: Any = None, time: Any = None) -> tuple[Table, dict[str, Any]]:
    """The table of the sequences that `read_cells` finds, and how they were read, as keywords of `FittedReading`."""
    ignore = [*as_list(spec.ignore), *spec.role_columns]
    cells = read_cells(data, replace(spec, ignore=ignore), id=id, time=time)
    if cells.unrelated_columns:
        raise InputError(
            f"The column {cells.unrelated_columns[0]!r} shares no label with the others, so it does not look like a "
            f"step. Give one sequence a row, and leave other columns out with {Keyword('ignore')}, or name the steps "
            f"in {Keyword('columns')}."
        )
    if isinstance(spec.na, dict):
        raise InputError(
            f"All the steps share their symbols, so give {Keyword('na')} as a list, with no column's name."
        )
    symbols = _symbols(cells, spec.levels)
    coding = Coding({cells.column.name: symbols})
    x = cells.states(coding)
    notes = cells.notes + _symbol_notes(cells.column.name, symbols, are_declared=spec.levels is not None)

    counts = cells.amounts(spec.counts, "counts")
    weights = cells.amounts(spec.weights, "weights")
    keep = rows_with_answers(x.max(axis=1) >= 0, (counts > 0) & (weights > 0), counts, notes)
    table = Table(
        x=x[keep],
        counts=counts[keep],
        weights=weights_with_mean_one(weights[keep], counts[keep]),
        y=None,
        coding=coding,
        named=False,
        features=None,
        offered=(),
        length=len(x),
        notes=tuple(notes),
    )
    return table, cells.reading


def _symbols(cells: SequenceCells, levels: Any) -> list[Level]:
    """The symbols in the order of their states: the user's `levels`, or else the labels that occur."""
    column = cells.column
    if levels is not None:
        symbols = declared_levels("the sequences", levels)
    else:
        symbols = list(column.values) if column.declared else sorted(column.values, key=key)
    # If most labels of a single sequence differ, each cell probably holds a whole sequence, such as "ABBA".
    are_unsplit = levels is None and len(cells.lengths) == 1 and len(symbols) > max(3, len(column.codes) / 2)
    if are_unsplit or not 2 <= len(symbols) <= MOST_SYMBOLS:
        raise InputError(
            f"The sequences need from 2 to {MOST_SYMBOLS:,} labels that recur, and their {len(column.codes):,} cells "
            f"have {len(symbols):,}: {listing(symbols, 4)[:80]}. Put each step in a cell of its own; in Python, split "
            "strings with list(text)."
        )
    return symbols


def _symbol_notes(name: str, symbols: list[Level], are_declared: bool) -> list[str]:
    """Notes on the symbols that may be typos or marks of a missing step. A usual code for missing is also a warning."""
    inferred = [] if are_declared else symbols
    notes = missing_code_warnings({name: [symbol for symbol in inferred if symbol != -1]})
    for warning in notes:
        warn(warning)
    spellings = Counter(str(symbol).casefold() for symbol in symbols)
    if alike := [repr(symbol) for symbol in symbols if spellings[str(symbol).casefold()] > 1]:
        notes.append(f"The labels {listing(alike)} differ only in letter case, and are taken as different symbols.")
    if -1 in inferred:
        notes.append(Note("The label -1 is taken as a symbol.", Remedy("If it is padding, use {}.", Keyword("na", -1))))
    for mark in (VOID, NONRESPONSE):
        if mark in inferred:
            remedy = Remedy("If it is TraMineR's mark for a missing step, use {}.", Keyword("na", mark))
            notes.append(Note(f"The label {mark!r} is taken as a symbol.", remedy))
    return notes
