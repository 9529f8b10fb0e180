"""Matches a sheet's columns to a model's sites, and refuses or leaves out those that the model cannot use."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing, printable
from ..keywords import Keyword
from ..notes import Note, Remedy
from .cells import MOST_LEVELS, Level, is_number, is_text, key, tidy
from .checkboxes import checkbox_advice
from .coding import describe_level, observed_levels, undecided_midpoint, without_non_answers
from .columns import Column, Sheet
from .identifiers import role_hint
from .images import FEWEST_CELLS, check_not_one_image
from .labels import merging_hint, missing_codes, na_hint


def check_level_count(sheet: Sheet, column: Column, rows: Any, most_levels: int) -> None:
    """Refuse a column that has more levels in these rows than the model allows, and name its rarest level."""
    tally = column.tally(rows)
    if np.count_nonzero(tally) <= most_levels:
        return
    codes = sorted(np.flatnonzero(tally), key=lambda code: key(column.values[code]))
    levels = [column.values[code] for code in codes]
    # Of equally rare levels, the last is the likeliest to be a typing error.
    rarest = min(reversed(codes), key=lambda code: tally[code])

    remedies = [role_hint(column)]
    if len(levels) <= 2 * most_levels:
        remedies.append(merging_hint(column.name, levels))
    has_states_and_minus_one = levels == list(range(-1, most_levels))
    if suspects := [-1] if has_states_and_minus_one else missing_codes(levels):
        remedies.append(f"If {listing(map(repr, suspects), separator=' or ')} means missing, use {na_hint(*suspects)}.")
    elif len(levels) == most_levels + 1:
        remedies.append(f"If that level means missing, use {na_hint(column.values[rarest])}.")
    if most_levels == 2 and len(levels) <= MOST_LEVELS:
        has_order = column.declared or all(map(is_number, levels))
        order = "" if has_order else f", with their order in {Keyword('levels')}"
        remedies.append(f"If the levels are ordered, as on a Likert scale, use {Keyword('model', 'ordinal')}{order}.")
        remedies.append(f"If they are not, use {Keyword('model', 'potts')}.")
    raise InputError(
        f"Column {column.name!r} has {len(levels):,} levels ({listing(map(repr, levels), 6)}), but the model allows "
        f"{most_levels}. The rarest is {describe_level(sheet, column, rarest)}. {' '.join(filter(None, remedies))} "
        f"To leave the column out, use {Keyword('ignore')}."
    )


def match_sites(columns: Sequence[Column], count: int, labels: Sequence[str] | None) -> list[Column]:
    """The column for each of a model's `count` sites: by name if both have names, and otherwise in order."""
    has_names = any(column.named for column in columns)
    if labels is not None and has_names:
        # In a file that the library wrote, a name's control characters are spelled out.
        by_name = {printable(column.name): column for column in columns}
        if lacking := [label for label in labels if printable(tidy(label)) not in by_name]:
            raise InputError(
                f"The table lacks the model's columns {listing(map(repr, lacking))}. It has {listing(by_name, 20)}."
            )
        return [by_name[printable(tidy(label))] for label in labels]
    if len(columns) == count:
        return list(columns)
    if columns and (count >= FEWEST_CELLS or not has_names):
        check_not_one_image(len(columns[0].codes), len(columns), count, "model")
    names = listing((column.name for column in columns), 20)
    raise InputError(
        f"The model has {count} sites, but the table has {len(columns)} columns: {names}. Choose them with "
        f"{Keyword('columns')} or {Keyword('ignore')}."
    )


def answers_only(
    columns: Sequence[Column],
    most_levels: Sequence[int],
    ordered: bool,
    declared: Mapping[str, list[Level]],
    notes: list[str],
) -> list[Column]:
    """The columns, with labels such as "Refused" read as missing in those that are ordered, binary or declared.

    Declared levels keep such a label if they list it. An ordered scale keeps "No opinion" if that is its midpoint.
    """
    result = []
    dropped = []
    for column, limit in zip(columns, most_levels, strict=True):
        answers = column
        if column.name in declared:
            answers = without_non_answers(column, declared[column.name])
        elif ordered or limit == 2:
            answers = without_non_answers(column, undecided_midpoint(column) if limit > 2 else ())
            if len(answers.values) == 1 and is_text(answers.values[0]):
                answers = column  # "Accepted" and "Refused" are the two answers to a question.
        if answers is not column:
            codes = np.unique(column.codes[(column.codes >= 0) & (answers.codes < 0)])
            if labels := [repr(column.label(column.values[code])) for code in codes]:
                dropped.append(f"{column.name} ({listing(labels)})")
        result.append(answers)
    if dropped:
        finding = f"These labels mean no answer, so they are missing: {listing(dropped, 5)}."
        notes.append(Note(finding, Remedy("To keep one as an answer, list all the levels in {}.", Keyword("levels"))))
    return result


def check_order(sheet: Sheet, column: Column, levels: list[Level], notes: list[str]) -> None:
    """Refuse an ordinal column whose order is unclear. Its levels are scored 0, 1, 2…, so note any uneven spacing."""
    if column.declared:  # The order is then known, and only the numbers behind value labels can be unevenly spaced.
        if not column.stored or not set(levels) <= set(column.stored):
            return
        levels = [column.stored[level] for level in levels]
    words = [level for level in levels if not is_number(level)]
    if words and len(levels) - len(words) >= 2:
        stray = describe_level(sheet, column, column.values.index(words[0]))
        raise InputError(
            f"Column {column.name!r} holds scores, but has {stray}. Correct it, or if it means missing use "
            f"{na_hint(*words)}. If it is a step of the scale, give all the steps in {Keyword('levels')}."
        )
    if words and len(levels) > 2:
        raise InputError(
            f"The order of {column.name!r} is unclear: {listing(map(repr, levels))}. Give the levels from lowest to "
            f"highest with {Keyword('levels')}."
        )
    if len(levels) > 2 and np.ptp(np.diff(np.array(levels, float))) > 1e-9:
        notes.append(f"The levels of {column.name!r} ({listing(levels)}) are unevenly spaced, but are scored 0, 1, 2…")


def varying_columns(
    columns: list[Column], rows: Any, where: str, notes: list[str], spared: Container[str] = ()
) -> list[Column]:
    """The columns that vary in these rows, and the constant ones that are `spared`. Notes call the rows `where`."""
    kept = []
    likely_checkboxes = []
    for column in columns:
        levels = observed_levels(column, rows)
        if len(levels) > 1 or (levels and column.name in spared):
            kept.append(column)
            continue
        has_blanks = (column.codes[rows] < 0).any()
        about_blanks = ", and a blank is missing, never 0" if has_blanks else ""
        reason = f"constant{where} (always {levels[0]!r}{about_blanks})" if levels else "empty"
        notes.append(f"Left out column {column.name!r}: it is {reason}.")
        if has_blanks and len(column.values) == 1:
            likely_checkboxes.append(column.name)
    advice = [checkbox_advice(likely_checkboxes, [column.name for column in columns])] if likely_checkboxes else []
    if not kept:
        causes = " ".join([listing(notes, 4, " "), *advice])
        raise InputError(f"No column is left to fit: a variable needs two levels. {causes}".strip())
    notes += advice
    return kept
