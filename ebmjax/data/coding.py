"""Which label of each column is which state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural, printable
from .cells import Level, key, meaning, parse, spelling
from .columns import Column, Sheet
from .labels import in_order, is_alphabetical, means_no_answer, means_undecided, na_hint
from .scales import with_empty_steps
from .transposing import transposed


class Coding(Mapping[str, tuple[Level, ...]]):
    """For each column, its labels in the order of their states 0, 1…

    >>> print(Coding({"a": ["no", "yes"], "b": ["no", "yes"], "c": [1, 2]}))
    no → 0, yes → 1: a, b
    1 → 0, 2 → 1: c
    """

    def __init__(self, levels: Mapping[str, Iterable[Level]]) -> None:
        self._levels = {name: tuple(labels) for name, labels in levels.items()}

    def __getitem__(self, name: str) -> tuple[Level, ...]:
        return self._levels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._levels)

    def __len__(self) -> int:
        return len(self._levels)

    def __repr__(self) -> str:
        return f"Coding({self._levels})"

    def __str__(self) -> str:
        groups: dict[str, list[str]] = {}
        spellings: dict[Any, str] = {}
        for name, labels in self.items():
            text = ", ".join(f"{label} → {state}" for state, label in enumerate(labels))
            groups.setdefault(spellings.setdefault((tuple(map(key, labels)), text.casefold()), text), []).append(name)
        if len(groups) == 1 and len(self) > 1:
            groups = {next(iter(groups)): ["all columns"]}
        return "\n".join(printable(f"{labels}: {', '.join(names)}") for labels, names in groups.items())

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states of each column."""
        return tuple(map(len, self.values()))


def describe_level(sheet: Sheet, column: Column, code: Any) -> str:
    rows = np.flatnonzero(column.codes == code)
    return f"the level {column.values[code]!r} in {plural(len(rows), 'row')}, first at {sheet.place(rows[0])}"


def respelled(column: Column, levels: Sequence[Level]) -> Column:
    """With each label that is not among the levels replaced by the one level, if any, that is spelled like it."""
    known = set(map(key, levels))
    if all(key(value) in known for value in column.values):
        return column
    if column.stored and any(key(number) in known for number in column.stored.values()):
        stored = column.stored
        return column._with([value if key(value) in known else stored.get(value, value) for value in column.values])
    alike = defaultdict(list)
    for level in levels:
        alike[spelling(level)].append(level)
    matches = [[value] if key(value) in known else alike[spelling(value)] for value in column.values]
    return column._with([own[0] if len(own) == 1 else value for value, own in zip(column.values, matches, strict=True)])


def observed_levels(column: Column, rows: Any) -> list[Level]:
    """The levels in these rows, in the order of states."""
    levels = [value for value, count in zip(column.values, column.tally(rows), strict=True) if count]
    return _no_before_yes(column, levels) if column.declared else in_order(levels)


def _no_before_yes(column: Column, levels: list[Level]) -> list[Level]:
    """Two value labels go by their meaning where it is known, since many files code yes as 1 and no as 2."""
    if column.stored and len(levels) == 2 and set(levels) <= set(column.stored) and not is_alphabetical(levels):
        return in_order(levels)
    return levels


def scale_levels(columns: Sequence[Column], rows: Any) -> list[list[Level]]:
    """Each column's levels from the lowest in these rows to the highest. An empty one between them keeps its score."""
    observed = [observed_levels(column, rows) for column in columns]
    numbered = list({tuple(levels) for column, levels in zip(columns, observed, strict=True) if not column.declared})
    scales = []
    for column, levels in zip(columns, observed, strict=True):
        if not column.declared:
            scales.append(with_empty_steps(levels, numbered))
        elif len(column.values) <= 2 or not levels:
            scales.append(levels)
        else:
            used = np.flatnonzero(column.tally(rows))
            steps = list(column.values[used[0] : used[-1] + 1])
            is_yes_or_no = all(meaning(step) is not None for step in steps)
            scales.append(levels if is_yes_or_no else steps)
    return scales


def declared_levels(name: str, labels: Any) -> list[Level]:
    """An order given by the user, parsed as cells are."""
    listed = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else [parse(label) for label in labels]
    levels = [level for level in listed if level is not None]
    if len(levels) < 2 or len(set(map(key, levels))) < len(listed):
        raise InputError(f"The levels of {name!r} must be a list of two or more different labels; got {labels!r}.")
    return levels


def levels_for_sizes(
    columns: Sequence[Column], sizes: Sequence[int], rows: Any, ordered: bool = False
) -> list[list[Level]]:
    """Levels for a model whose sites already have sizes, where some level may occur in no row.

    Numbers are taken as states only if all columns allow it. In a table coded 1…3, a column that lacks a 3 would
    otherwise be coded differently from its neighbours.
    """
    observed = [observed_levels(column, rows) for column in columns]
    numeric = [
        not c.declared and all(key(v)[0] == 0 for v in levels) for c, levels in zip(columns, observed, strict=True)
    ]
    as_states = all(set(levels) <= set(range(q)) for levels, q, n in zip(observed, sizes, numeric, strict=True) if n)
    scales = scale_levels(columns, rows) if ordered else observed
    result: list[list[Level]] = []
    for column, levels, scale, q, is_numeric in zip(columns, observed, scales, sizes, numeric, strict=True):
        if is_numeric and as_states:
            levels = list(range(q))
        elif column.declared and len(column.values) == q:
            levels = _no_before_yes(column, list(column.values))
        elif len(scale) == q:
            levels = scale
        elif q == 2 and len(levels) == 1 and (sense := meaning(levels[0])) is not None:
            levels = [False, levels[0]] if sense else [levels[0], True]
        elif len(levels) < q:
            raise InputError(
                f"The model gives column {column.name!r} {q} states, but it has only {listing(map(repr, levels))}, so "
                f"their states are unclear. Code the table 0…{q - 1}, or give all labels in order with levels=."
            )
        result.append(levels)
    return result


def without_non_answers(column: Column, levels: Sequence[Level] = ()) -> Column:
    """Read labels such as "Refused" as missing, except those that `levels` lists by their words or their numbers."""
    kept = set(map(key, levels))
    if column.stored is not None:  # A number that is itself one of the labels does not stand for a code.
        kept -= set(map(key, column.values))
    column = column.with_codes_restored([code for code in column.labelled_missing if key(code) in kept])
    texts = [column.label(value) for value in column.values]
    if not any(isinstance(text, str) for text in texts):
        return column
    spelled = set(map(spelling, levels))
    missing = [
        value
        for value, text in zip(column.values, texts, strict=True)
        if means_no_answer(text, texts) and key(column.code(value)) not in kept and spelling(text) not in spelled
    ]
    return column.without(missing)


def undecided_midpoint(column: Column) -> list[Level]:
    """The level, if any, that has a label such as "No opinion" and lies halfway between the ends of its scale."""
    position_of: dict[Level, float]
    if column.labels:
        position_of = {code: code for code in (*column.values, *column.labels) if not isinstance(code, str)}
    else:
        position_of = {value: i for i, value in enumerate(column.values)} if column.declared else {}
    texts = [column.label(value) for value in position_of]
    answers = [position for value, position in position_of.items() if not means_no_answer(column.label(value), texts)]
    middle = (min(answers) + max(answers)) / 2 if answers else None
    return [
        value for value, position in position_of.items() if position == middle and means_undecided(column.label(value))
    ]


def coded_answers(coding: Coding, sheet: Sheet, columns: Sequence[Column]) -> np.ndarray:
    """The `coded_states` of new rows, in which a label such as "Refused" is missing unless the coding has it."""
    answers = [without_non_answers(column, levels) for column, levels in zip(columns, coding.values(), strict=True)]
    return coded_states(coding, sheet, answers)


def coded_states(coding: Coding, sheet: Sheet, columns: Sequence[Column], rows: Any = slice(None)) -> np.ndarray:
    """The states [N, D] of these rows of these columns, −1 where missing. An unknown label is an error."""
    coded = []
    for column, labels in zip(columns, coding.values(), strict=True):
        column = respelled(column, labels)
        state = {key(label): i for i, label in enumerate(labels)}
        found = [state.get(key(value), -1) for value in column.values]
        if -1 in found and (strays := np.flatnonzero((np.array(found) < 0) & (column.tally(rows) > 0))).size:
            raise InputError(
                f"Column {column.name!r} has {describe_level(sheet, column, strays[0])}, which is not among its "
                f"levels: {listing(map(repr, labels), 12)}. {_remedy_for_stray(column, labels, strays[0])}"
            )
        coded.append(column.look_up(found))
    return transposed(np.stack(coded, dtype=np.min_scalar_type(-max(coding.sizes))))[rows]


def _remedy_for_stray(column: Column, levels: Sequence[Level], code: Any) -> str:
    remedy = f"Correct it, or if it means missing use {na_hint(column.values[code])}."
    if all(isinstance(level, str) for level in levels) and not any(isinstance(value, str) for value in column.values):
        return f"{remedy} If the numbers are codes for those labels, export the table with the labels in their place."
    return remedy
