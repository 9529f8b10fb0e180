"""Finds the levels of each column, puts them in order, and codes them as the states 0, 1…"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural, printable
from ..keywords import Keyword
from .cells import Level, is_number, key, meaning, parse, spelling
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
        names_by_line: dict[str, list[str]] = {}
        first_spelling: dict[Any, str] = {}  # so that columns of No/Yes and of no/yes share a line
        for name, labels in self.items():
            line = ", ".join(f"{label} → {state}" for state, label in enumerate(labels))
            line = first_spelling.setdefault((tuple(map(key, labels)), line.casefold()), line)
            names_by_line.setdefault(line, []).append(name)
        if len(names_by_line) == 1 and len(self) > 1:
            names_by_line = {line: ["all columns"] for line in names_by_line}
        return "\n".join(printable(f"{line}: {', '.join(names)}") for line, names in names_by_line.items())

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states of each column."""
        return tuple(map(len, self.values()))


def describe_level(sheet: Sheet, column: Column, code: Any) -> str:
    """A phrase for a message: the level with this code, how many rows have it, and where the first is."""
    rows = np.flatnonzero(column.codes == code)
    return f"the level {column.values[code]!r} in {plural(len(rows), 'row')}, first at {sheet.place(rows[0])}"


def respelled(column: Column, levels: Sequence[Level]) -> Column:
    """The column with each label that is not among the levels replaced by the one level, if any, spelled like it.

    If the levels are the numbers behind the column's value labels, the labels are replaced by their numbers.
    """
    known = set(map(key, levels))
    if all(key(value) in known for value in column.values):
        return column
    if column.stored and any(key(number) in known for number in column.stored.values()):
        return column.with_values([value if key(value) in known else column.code(value) for value in column.values])
    levels_by_spelling = defaultdict(list)
    for level in levels:
        levels_by_spelling[spelling(level)].append(level)
    values = []
    for value in column.values:
        matches = [] if key(value) in known else levels_by_spelling[spelling(value)]
        values.append(matches[0] if len(matches) == 1 else value)
    return column.with_values(values)


def observed_levels(column: Column, rows: Any) -> list[Level]:
    """The levels that occur in these rows, in the order of their states."""
    levels = [value for value, count in zip(column.values, column.tally(rows), strict=True) if count]
    return _no_before_yes(column, levels) if column.declared else in_order(levels)


def _no_before_yes(column: Column, levels: list[Level]) -> list[Level]:
    """The levels, with two value labels ordered by their meaning, since many files code yes as 1 and no as 2."""
    if column.stored and len(levels) == 2 and set(levels) <= set(column.stored) and not is_alphabetical(levels):
        return in_order(levels)
    return levels


def scale_levels(columns: Sequence[Column], rows: Any) -> list[list[Level]]:
    """Each ordinal column's levels, from the lowest in these rows to the highest.

    A level between them that nobody chose is included, so that the levels above it keep their scores.
    """
    observed = [observed_levels(column, rows) for column in columns]
    undeclared = list({tuple(levels) for column, levels in zip(columns, observed, strict=True) if not column.declared})
    scales = []
    for column, levels in zip(columns, observed, strict=True):
        if not column.declared:
            scales.append(with_empty_steps(levels, undeclared))
        elif len(column.values) <= 2 or not levels:
            scales.append(levels)
        else:
            used = np.flatnonzero(column.tally(rows))
            steps = list(column.values[used[0] : used[-1] + 1])
            is_yes_or_no = all(meaning(step) is not None for step in steps)
            scales.append(levels if is_yes_or_no else steps)
    return scales


def declared_levels(name: str, labels: Any) -> list[Level]:
    """The levels that the user gave for a column, parsed as its cells are."""
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str)
    parsed = [parse(label) for label in labels] if is_list else []
    levels = [level for level in parsed if level is not None]
    if len(levels) < 2 or len(set(map(key, levels))) < len(parsed):
        raise InputError(f"The levels of {name!r} must be a list of two or more different labels; got {labels!r}.")
    return levels


def levels_for_sizes(
    columns: Sequence[Column], sizes: Sequence[int], rows: Any, ordered: bool = False
) -> list[list[Level]]:
    """Each column's levels for a model whose sites already have sizes, where some level may occur in no row.

    Numbers are taken as states only if all columns allow it. In a table coded 1…3, a column that lacks a 3 would
    otherwise be coded differently from its neighbours.
    """
    observed = [observed_levels(column, rows) for column in columns]
    numeric_sites = {i for i, column in enumerate(columns) if not column.declared and all(map(is_number, observed[i]))}
    numbers_are_states = all(set(observed[site]) <= set(range(sizes[site])) for site in numeric_sites)
    scales = scale_levels(columns, rows) if ordered else observed
    result: list[list[Level]] = []
    for site, (column, size) in enumerate(zip(columns, sizes, strict=True)):
        levels = observed[site]
        if site in numeric_sites and numbers_are_states:
            levels = list(range(size))
        elif column.declared and len(column.values) == size:
            levels = _no_before_yes(column, list(column.values))
        elif len(scales[site]) == size:
            levels = scales[site]
        elif size == 2 and len(levels) == 1 and meaning(levels[0]) is not None:
            levels = [False, levels[0]] if meaning(levels[0]) else [levels[0], True]
        elif len(levels) < size:
            raise InputError(
                f"The model gives column {column.name!r} {size} states, but it has only {listing(map(repr, levels))}, "
                f"so their states are unclear. Code the table 0…{size - 1}, or give all labels in order with "
                f"{Keyword('levels')}."
            )
        result.append(levels)
    return result


def without_non_answers(column: Column, levels: Sequence[Level] = ()) -> Column:
    """The column with labels such as "Refused" read as missing, unless `levels` lists their words or their numbers."""
    kept_numbers = set(map(key, levels))
    if column.stored is not None:  # A number that is itself one of the labels does not stand for another label.
        kept_numbers -= set(map(key, column.values))
    column = column.with_codes_restored([code for code in column.labelled_missing if key(code) in kept_numbers])
    labels = [column.label(value) for value in column.values]
    if not any(isinstance(label, str) for label in labels):
        return column
    kept_words = set(map(spelling, levels))

    def is_kept(value: Level) -> bool:
        return key(column.code(value)) in kept_numbers or spelling(column.label(value)) in kept_words

    non_answers = [value for value in column.values if means_no_answer(column.label(value), labels)]
    return column.without([value for value in non_answers if not is_kept(value)])


def undecided_midpoint(column: Column) -> list[Level]:
    """The level, if any, that has a label such as "No opinion" and lies halfway between the ends of its scale."""
    position_of: dict[Level, float] = {}
    if column.labels:
        position_of = {code: code for code in (*column.values, *column.labels) if not isinstance(code, str)}
    elif column.declared:
        position_of = {value: position for position, value in enumerate(column.values)}
    labels = [column.label(value) for value in position_of]
    answers = [position for value, position in position_of.items() if not means_no_answer(column.label(value), labels)]
    if not answers:
        return []
    middle = (min(answers) + max(answers)) / 2
    return [value for value in position_of if position_of[value] == middle and means_undecided(column.label(value))]


def coded_answers(coding: Coding, sheet: Sheet, columns: Sequence[Column]) -> np.ndarray:
    """The states, [N, D], of new rows, in which a label such as "Refused" is missing unless the coding has it."""
    answers = [without_non_answers(column, levels) for column, levels in zip(columns, coding.values(), strict=True)]
    return coded_states(coding, sheet, answers)


def coded_states(coding: Coding, sheet: Sheet, columns: Sequence[Column], rows: Any = slice(None)) -> np.ndarray:
    """The states, [N, D], of these rows of these columns, with −1 where missing. An unknown label is an error."""
    coded = []
    for column, levels in zip(columns, coding.values(), strict=True):
        column = respelled(column, levels)
        state_of = {key(level): state for state, level in enumerate(levels)}
        states = [state_of.get(key(value), -1) for value in column.values]
        if -1 in states:
            strays = np.flatnonzero((np.array(states) < 0) & (column.tally(rows) > 0))
            if strays.size:
                raise _stray_error(sheet, column, levels, strays[0])
        coded.append(column.look_up(states))
    return transposed(np.stack(coded, dtype=np.min_scalar_type(-max(coding.sizes))))[rows]


def _stray_error(sheet: Sheet, column: Column, levels: Sequence[Level], code: Any) -> InputError:
    message = (
        f"Column {column.name!r} has {describe_level(sheet, column, code)}, which is not among its levels: "
        f"{listing(map(repr, levels), 12)}. Correct it, or if it means missing use {na_hint(column.values[code])}."
    )
    if all(isinstance(level, str) for level in levels) and not any(isinstance(value, str) for value in column.values):
        message += " If the numbers are codes for those labels, export the table with the labels in their place."
    return InputError(message)
