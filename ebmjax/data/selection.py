"""Which columns of a table are a model's sites, and why the others are not."""

import re
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing, printable
from .cells import Level, key, meaning, tidy
from .checkboxes import checkbox_advice
from .coding import describe_level, observed_levels, undecided_midpoint, without_non_answers
from .columns import Column, Sheet
from .labels import merging_hint, missing_codes, na_hint
from .plausibility import ShapeError

_MOST_LEVELS = 64  # of a model that is given by name
_INDEX_NAME = re.compile(r"unnamed: \d+|\.\.\.1|index|row(names?)?", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|respondent|participant|subject|caseid|respid)|id[\W_].*)|.*[a-z]I[dD]")
TIME_NAME = re.compile(
    r"(.*[\W_])?(t|time|timepoint|timestamp|date|datetime|day|week|month|year|wave|step|visit|period|occasion)",
    re.IGNORECASE,
)
_COUNT_NAME = re.compile(r"counts?|freq(uency)?|n", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"(.*[\W_])?(weights?|wt|wgt)", re.IGNORECASE)


def _role_hint(column: Column) -> str | None:
    """What a numeric column's name says that it is."""
    if all(key(value)[0] == 0 for value in column.values):
        for pattern, role in [(_COUNT_NAME, "counts"), (_WEIGHT_NAME, "weights")]:
            if pattern.fullmatch(column.name):
                return f"If it holds {role}, use --{role} {column.name} ({role}={column.name!r})."
    return None


def is_named_as_identifier(column: Column, first: bool, among_named: bool) -> bool:
    """By its name, or by having none at the head of named columns, as pandas and R write an index."""
    by_name = ID_NAME.fullmatch(column.name) or _INDEX_NAME.fullmatch(column.name)
    return bool(by_name) or (first and among_named > column.named)


def is_identifier(column: Column, first: bool, among_named: bool) -> bool:
    """A row index or a respondent's id. Labels that merely happen to differ in a few rows are not one."""
    values, filled = column.values, int(np.count_nonzero(column.codes >= 0))
    unique = len(values) == filled
    if is_named_as_identifier(column, first, among_named):
        return unique or len(values) > np.clip(filled / 3, 2, 10)
    if not unique or _role_hint(column) or any(isinstance(value, float) for value in values):
        return False
    return filled >= 12 or (first and filled > 3)


def identifying_columns(sheet: Sheet, used: Collection[str], given: Collection[Any]) -> dict[str, list[str | None]]:
    """The cells, as written, of the `given` columns and of any id or time that is not among those `used`."""
    found, named = {}, any(column.named for column in sheet.columns)
    for column in sheet.columns:
        is_first = column is sheet.columns[0]
        is_id = is_named_as_identifier(column, is_first, named) or is_identifier(column, is_first, named)
        if column.name in given or (column.name not in used and (is_id or TIME_NAME.fullmatch(column.name))):
            labels, codes = column.as_written()
            found[column.name] = [None if code < 0 else labels[code] for code in codes.tolist()]
    return found


def check_not_counts(column: Column) -> None:
    """Counts such as 40, 10, 10, 40 have two levels, and would pass for a variable."""
    hint = _role_hint(column)
    # Items coded 1 and 2 may well be called `N` or `lost_weight`, but hardly `count`.
    most = 1 if column.name.casefold() in ("count", "counts", "freq", "frequency", "weight", "weights") else 2
    if hint and any(isinstance(v, float) or (isinstance(v, int) and v > most) for v in column.values):
        raise InputError(
            f"Column {column.name!r} ({listing(sorted(column.values, key=key), 5)}) does not look like a variable. "
            f"{hint} Otherwise leave it out with --ignore (ignore=), or name it in --columns (columns=)."
        )


def check_level_count(sheet: Sheet, column: Column, rows: Any, most: int) -> None:
    """Refuse a column with more levels than the model allows, naming its rarest."""
    tally = column.tally(rows)
    present = np.flatnonzero(tally)
    if len(present) <= most:
        return
    rarest = min(reversed(sorted(present, key=lambda i: key(column.values[i]))), key=lambda i: tally[i])  # noqa: C413
    levels = sorted((column.values[i] for i in present), key=key)
    remedies = [_role_hint(column), merging_hint(column.name, levels) if len(levels) <= 2 * most else None]
    codes = missing_codes(levels)
    if codes:
        remedies.append(f"If {listing(map(repr, codes), separator=' or ')} means missing, use {na_hint(*codes)}.")
    elif len(levels) == most + 1:
        remedies.append(f"If that level means missing, use {na_hint(column.values[rarest])}.")
    if most == 2 and len(levels) <= _MOST_LEVELS:
        is_in_order = column.declared or all(key(level)[0] == 0 for level in levels)
        order = "" if is_in_order else ", with their order in --levels (levels=)"
        remedies.append(f'If the levels are ordered, as on a Likert scale, use --model ordinal ("ordinal"){order}.')
        remedies.append('If they are not, use --model potts ("potts").')
    raise InputError(
        f"Column {column.name!r} has {len(levels):,} levels ({listing(map(repr, levels), 6)}), but the model allows "
        f"{most}. The rarest is {describe_level(sheet, column, rarest)}. {' '.join(filter(None, remedies))} "
        "To leave the column out, use --ignore (ignore=)."
    )


def check_not_padded(sheet: Sheet, columns: Sequence[Column], sizes: Sequence[int]) -> None:
    """Refuse sequences of a given model's states 0…q−1 that are padded to one length with another number, such as −1.

    The padding would be coded as a state, and would shift the real states of some columns.
    """
    others = {value for column, q in zip(columns, sizes, strict=True) for value in set(column.values) - set(range(q))}
    if len(others) != 1 or not isinstance(padding := others.pop(), int):
        return
    padded = [column for column in columns if padding in column.values]
    if not 2 <= len(padded) < len(columns) or padded[0] is not columns[-len(padded)]:
        return
    is_padding = np.array([column.codes == column.values.index(padding) for column in padded])
    if (is_padding[:-1] <= is_padding[1:]).all():
        first = describe_level(sheet, padded[0], padded[0].values.index(padding))
        raise ShapeError(
            f"The rows look padded with {padding}, which is none of the model's states: column {padded[0].name!r} has "
            f"{first}. Pad with 0 instead, and pass a mask in y by which the energy leaves out the padded sites. If "
            f"{padding} is a level, give all the levels with levels=."
        )


def match_sites(columns: Sequence[Column], count: int, labels: Sequence[str] | None) -> list[Column]:
    """The column of each site of a given model: by name if both have names, and otherwise in order."""
    if labels is not None and any(column.named for column in columns):
        # In a file that we wrote, a name's control characters are spelled out.
        by_name = {printable(column.name): column for column in columns}
        if lacking := [label for label in labels if printable(tidy(label)) not in by_name]:
            raise InputError(
                f"The table lacks the model's columns {listing(map(repr, lacking))}. It has {listing(by_name, 20)}."
            )
        return [by_name[printable(tidy(label))] for label in labels]
    if len(columns) != count:
        if columns and len(columns) * len(columns[0].codes) == count and not any(column.named for column in columns):
            raise ShapeError(
                f"The model has {count:,} sites, and the table has as many cells, in {len(columns[0].codes):,} rows. "
                "A row is one observation, so give an image or the like as one row: x.reshape(1, -1), or one line of a "
                "file."
            )
        raise InputError(
            f"The model has {count} sites, but the table has {len(columns)} columns: "
            f"{listing((c.name for c in columns), 20)}. Choose them with --columns (columns=) or --ignore (ignore=)."
        )
    return list(columns)


def without_identifiers(chosen: list[Column], sheet: Sheet, notes: list[str]) -> list[Column]:
    kept, named = [], any(column.named for column in sheet.columns)
    for column in chosen:
        if column.values and is_identifier(column, column is sheet.columns[0], named):
            what = f"column {column.name!r}" if column.named else f"the unnamed column ({column.name})"
            notes.append(f"Left out {what}: it looks like a row index or an identifier.")
        else:
            check_not_counts(column)
            kept.append(column)
    return kept


def answers_only(
    columns: Sequence[Column],
    most_levels: Sequence[int],
    ordered: bool,
    declared: Mapping[str, list[Level]],
    notes: list[str],
) -> list[Column]:
    """Read labels such as "Refused" as missing in the columns that are ordered or binary, or have declared levels.

    Declared levels keep such a label if they list it. An ordered scale keeps "No opinion" if that is its midpoint.
    """
    result = []
    dropped = []
    for column, most in zip(columns, most_levels, strict=True):
        answers = column
        if column.name in declared:
            answers = without_non_answers(column, declared[column.name])
        elif ordered or most == 2:
            answers = without_non_answers(column, undecided_midpoint(column) if most > 2 else ())
            if len(answers.values) == 1 and isinstance(answers.values[0], str) and meaning(answers.values[0]) is None:
                answers = column  # Accepted and Refused are the two answers to a question.
        if answers is not column:
            codes = np.unique(column.codes[(column.codes >= 0) & (answers.codes < 0)])
            labels = [repr(column.label(column.values[code])) for code in codes]
            dropped += [f"{column.name} ({listing(labels)})"] if labels else []
        result.append(answers)
    if dropped:
        notes.append(
            f"These labels mean no answer, so they are missing: {listing(dropped, 5)}. To keep one as an answer, list "
            "all the levels in --levels (levels=)."
        )
    return result


def check_order(sheet: Sheet, column: Column, levels: list[Level], notes: list[str]) -> None:
    """Ordered levels are scored 0, 1, 2… by rank, which must be what the user means."""
    if column.declared:  # Only the numbers behind value labels can then raise a doubt.
        if not column.stored or not set(levels) <= set(column.stored):
            return
        levels = [column.stored[level] for level in levels]
    words = [level for level in levels if key(level)[0]]
    if words and len(levels) - len(words) >= 2:
        stray = describe_level(sheet, column, column.values.index(words[0]))
        raise InputError(
            f"Column {column.name!r} holds scores, but has {stray}. Correct it, or if it means missing use "
            f"{na_hint(*words)}. If it is a step of the scale, give all the steps in --levels (levels=)."
        )
    if words and len(levels) > 2:
        raise InputError(
            f"The order of {column.name!r} is unclear: {listing(map(repr, levels))}. Give the levels from lowest to "
            "highest with --levels (levels=)."
        )
    if len(levels) > 2 and np.ptp(np.diff(np.array(levels, float))) > 1e-9:
        notes.append(f"The levels of {column.name!r} ({listing(levels)}) are unevenly spaced, but are scored 0, 1, 2…")


def varying(chosen: list[Column], rows: Any, where: str, notes: list[str], spared: Container[str] = ()) -> list[Column]:
    """Without the empty columns, and the constant ones that are not `spared`."""
    kept, boxes = [], []
    for column in chosen:
        if len(levels := observed_levels(column, rows)) > 1 or (levels and column.name in spared):
            kept.append(column)
        else:
            blanks = ", and a blank is missing, never 0" if (column.codes[rows] < 0).any() else ""
            reason = f"constant{where} (always {levels[0]!r}{blanks})" if levels else "empty"
            notes.append(f"Left out column {column.name!r}: it is {reason}.")
            if blanks and len(column.values) == 1:
                boxes.append(column.name)
    advice = [checkbox_advice(boxes, [column.name for column in chosen])] if boxes else []
    if not kept:
        causes = " ".join([listing(notes, 4, " "), *advice])
        raise InputError(f"No column is left to fit: a variable needs two levels. {causes}".strip())
    notes += advice
    return kept
