"""Chooses which rows with missing cells are used, and says what became of the others.

Throughout, `candidates` is a mask of the rows that could be used, and `counts` has the count of every row.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import InputError, listing, plural, unknown
from ..keywords import Keyword
from ..notes import Note, Remedy, Topic
from .columns import Column
from .spec import TableSpec

# A completion is one joint state of a row's missing cells. Summing the cells out visits every completion.
DEFAULT_COMPLETIONS = 2**8
MOST_COMPLETIONS = 2**16
_SITES_OF_IMAGE = 100  # From this many columns, a remedy considers that the rows may be images.
_TREATMENTS = ("drop", "marginalize", "skip", "ignore")


class IncompleteRowsError(InputError):
    """Under two rows are complete enough to be used whole."""


def rows_with_answers(
    has_answer: np.ndarray, candidates: np.ndarray, counts: np.ndarray, notes: list[str]
) -> np.ndarray:
    """A mask of the candidates in which some cell is filled."""
    keep = candidates & has_answer
    if not keep.any():
        raise InputError("Every cell is missing, so there is nothing to fit.")
    if keep.sum() < candidates.sum():
        blank_rows = plural(counts[candidates & ~keep].sum(), "row")
        notes.append(Note(f"Left out {blank_rows} in which every cell is missing.", topic=Topic.BLANK_ROWS))
    return keep


def rows_with_covariates(
    candidates: np.ndarray, lacks_y: np.ndarray, counts: np.ndarray, notes: list[str]
) -> np.ndarray:
    """A mask of the candidates that have all their covariates."""
    keep = candidates & ~lacks_y
    if keep.sum() < 2:
        raise InputError(f"Under two rows have all their covariates. Leave the emptiest out of {Keyword('y')}.")
    if (candidates & lacks_y).any():
        notes.append(f"Left out {plural(counts[candidates & lacks_y].sum(), 'row')} with a missing covariate.")
    return keep


def _cells_within(completions: int, states: int) -> int:
    """The most missing cells, of this many states each, that have no more than this many completions."""
    return int(math.log(completions, max(states, 2)) + 1e-9)  # Rounding must not turn an exact power into one less.


def _most_missing_cells(spec: TableSpec, states: int, sites: int, takes_any: bool) -> int:
    """The most cells that a row may lack and still be used. A row must always have one cell."""
    if spec.missing not in _TREATMENTS:
        raise unknown("way to treat missing cells called", spec.missing, ("auto", *_TREATMENTS))
    if spec.max_missing is None:
        default = sites if takes_any else max(_cells_within(DEFAULT_COMPLETIONS, states), 1)
        return {"drop": 0, "marginalize": min(default, sites - 1)}.get(spec.missing, sites - 1)
    if spec.missing != "marginalize":
        raise InputError(f"{Keyword('max_missing')} applies only with {Keyword('missing', 'marginalize')}.")
    limit = sites if takes_any else _cells_within(MOST_COMPLETIONS, states)
    if not isinstance(spec.max_missing, int | np.integer) or not 0 <= min(spec.max_missing, sites - 1) <= limit:
        raise InputError(
            f"{Keyword('max_missing')} must be a whole number from 0 to {limit} for columns of {states} levels, since "
            "a row's missing cells may have at most 2^16 joint states unless the model's graph is narrow; got "
            f"{spec.max_missing!r}."
        )
    return min(int(spec.max_missing), sites - 1)


def usable_rows(
    columns: Sequence[Column],
    states: int,
    lacks_y: np.ndarray | None,
    candidates: np.ndarray,
    counts: np.ndarray,
    spec: TableSpec,
    notes: list[str],
    takes_any_missing: bool = False,
) -> np.ndarray:
    """A mask of the candidates that have their y and lack few enough cells. No column has more than `states` states."""
    most_missing = _most_missing_cells(spec, states, len(columns), takes_any_missing)
    is_missing = {repr(column.name): column.codes < 0 for column in columns if column.codes.min() < 0}
    missing_cells = sum(is_missing.values(), np.zeros(len(candidates), np.int32))
    has_y = candidates
    if lacks_y is not None:
        is_missing["y"] = lacks_y
        has_y = candidates & ~lacks_y
    keep = has_y & (missing_cells <= most_missing)
    partial_rows = 0 if spec.missing in ("drop", "skip") else counts[keep & (missing_cells > 0)].sum()
    if partial_rows:
        treatment = "ignored" if spec.missing == "ignore" else "summed out"
        finding = f"Missing cells were {treatment} in {plural(partial_rows, 'row')}."
        notes.append(Note(finding, topic=Topic.PARTIAL_ROWS))
    if keep.sum() == candidates.sum():
        return keep

    emptiest = _emptiest_columns({name: counts[mask & candidates].sum() for name, mask in is_missing.items()})
    remedy = _remedy_for_dropped(missing_cells[has_y & ~keep], states, len(columns), spec.missing)
    if spec.missing == "skip" and not keep.any():
        if not has_y.any():
            raise InputError("Every row has a missing covariate. Fill in the missing values, or leave it out.")
        raise InputError("Every cell is missing, so there is nothing to fit.")
    if spec.missing != "skip" and keep.sum() < 2:
        subject = "Only one row is" if keep.any() else "No row is"
        complete = "complete enough" if most_missing else "complete"
        raise IncompleteRowsError(
            f"{subject} {complete}. Most cells are missing in {emptiest}; leave such columns out with "
            f"{Keyword('ignore')}. {remedy}".rstrip()
        )
    cause = f"more than {plural(most_missing, 'missing cell')}" if most_missing else "missing cells"
    if most_missing and lacks_y is not None:
        cause += ", or no y"
    finding = (
        f"Used {counts[keep].sum():,.10g} of {plural(counts[candidates].sum(), 'row')}, and dropped "
        f"{counts[candidates & ~keep].sum():,.10g} with {cause}: {emptiest}."
    )
    notes.append(Note(finding, remedy, topic=Topic.DROPPED_ROWS))
    return keep


def _emptiest_columns(missing_counts: dict[str, float]) -> str:
    """A list of the three columns with the most missing cells, each with its number of them."""
    names = sorted(missing_counts, key=lambda name: -missing_counts[name])
    return listing((f"{name} ({missing_counts[name]:,.10g})" for name in names if missing_counts[name]), 3)


def _remedy_for_dropped(missing_cells: np.ndarray, states: int, sites: int, treatment: str) -> Remedy | str:
    """How to use the dropped rows, which lack these numbers of cells. It is empty if there is no way."""
    completions = float(states) ** missing_cells.clip(max=32)  # Larger powers are past the limit, and could overflow.
    can_be_used = (missing_cells < sites) & (completions <= MOST_COMPLETIONS)
    if sites >= _SITES_OF_IMAGE and treatment != "skip" and (missing_cells < sites).any():
        skip = Keyword("missing", "skip")
        if not can_be_used.any():
            return Remedy("If each site has few neighbors, as in an image, give {}.", skip)
        if treatment == "drop":
            template = "To use partial rows, give {}, or {} if each site has few neighbors, as in an image."
            return Remedy(template, Keyword("missing", "marginalize"), skip)
    if not can_be_used.any():
        return ""
    if treatment == "drop":
        return Remedy("To use partial rows, give {}.", Keyword("missing", "marginalize"))
    return Remedy("To use more, give {}.", Keyword("max_missing", int(missing_cells[can_be_used].max())))


def imputed(x: np.ndarray) -> np.ndarray:
    """The states with each missing cell drawn from its column. They set a solver's start and scaling, and no more."""
    if x.min() >= 0:
        return x
    x = x.copy()
    rng = np.random.default_rng(0)
    for column in x.T:
        observed = column[column >= 0]
        column[column < 0] = rng.choice(observed, len(column) - len(observed)) if observed.size else 0
    return x
