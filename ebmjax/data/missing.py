"""Which rows with missing cells are used, and what is said of the others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing, plural, unknown
from ..notes import Note, Topic
from .columns import Column
from .spec import TableSpec

# A row's missing cells are summed over this many joint states by default, and at most.
DEFAULT_COMPLETIONS, MOST_COMPLETIONS = 2**8, 2**16
_TO_USE_PARTIAL_ROWS = 'To use partial rows, give --missing marginalize (missing="marginalize").'


def rows_with_answers(filled: np.ndarray, live: np.ndarray, count: np.ndarray, notes: list[str]) -> np.ndarray:
    """The live rows that have some cell filled."""
    if not (keep := live & filled).any():
        raise InputError("Every cell is missing, so there is nothing to fit.")
    if keep.sum() < live.sum():
        blank_rows = plural(count[live & ~keep].sum(), "row")
        notes.append(Note(f"Left out {blank_rows} in which every cell is missing.", topic=Topic.BLANK_ROWS))
    return keep


def rows_with_covariates(keep: np.ndarray, lacks_y: np.ndarray, count: np.ndarray, notes: list[str]) -> np.ndarray:
    """Those of the rows to `keep` that have all their covariates."""
    if (keep & ~lacks_y).sum() < 2:
        raise InputError("Under two rows have all their covariates. Leave the emptiest out of --features (y=).")
    if (keep & lacks_y).any():
        notes.append(f"Left out {plural(count[keep & lacks_y].sum(), 'row')} with a missing covariate.")
    return keep & ~lacks_y


def _cap(missing: Any, max_missing: Any, states: int, sites: int) -> int:
    """The most cells that a row may lack."""
    if missing not in (choices := ("drop", "marginalize", "ignore")):
        raise unknown("way to treat missing cells called", missing, choices)
    default, most = (int(math.log(total, max(states, 2)) + 1e-9) for total in (DEFAULT_COMPLETIONS, MOST_COMPLETIONS))
    if max_missing is None:
        return {"drop": 0, "marginalize": min(max(default, 1), sites - 1), "ignore": sites - 1}[missing]
    if missing != "marginalize":
        raise InputError('max_missing applies only with --missing marginalize (missing="marginalize").')
    if not isinstance(max_missing, int | np.integer) or not 0 <= min(max_missing, sites - 1) <= most:
        raise InputError(
            f"max_missing must be a whole number from 0 to {most} for columns of {states} levels, since a row's "
            f"missing cells may have at most 2^16 joint states; got {max_missing!r}."
        )
    return min(int(max_missing), sites - 1)


def usable_rows(
    chosen: Sequence[Column],
    states: int,
    lacks_y: np.ndarray | None,
    live: np.ndarray,
    count: np.ndarray,
    spec: TableSpec,
    notes: list[str],
) -> np.ndarray:
    """The live rows that have their y and lack few enough cells. `states` is the most that a column has."""
    missing = spec.missing
    cap = _cap(missing, spec.max_missing, states, len(chosen))
    gaps = {repr(column.name): column.codes < 0 for column in chosen if column.codes.min() < 0}
    lacking = sum(gaps.values(), np.zeros(len(live), np.int32))
    has_y = live
    if lacks_y is not None:
        gaps["y"] = lacks_y
        has_y = live & ~lacks_y
    keep = has_y & (lacking <= cap)
    if missing != "drop" and (partial := count[keep & (lacking > 0)].sum()):
        treatment = "ignored" if missing == "ignore" else "summed out"
        notes.append(Note(f"Missing cells were {treatment} in {plural(partial, 'row')}.", topic=Topic.PARTIAL_ROWS))
    if keep.sum() == live.sum():
        return keep
    tally = sorted(((count[gap & live].sum(), name) for name, gap in gaps.items()), key=lambda pair: -pair[0])
    worst = listing((f"{name} ({n:,.10g})" for n, name in tally if n), 3)
    remedy = ""
    usable = has_y & ~keep & (lacking < len(chosen)) & (float(states) ** lacking.clip(max=32) <= MOST_COMPLETIONS)
    if usable.any():
        more = int(lacking[usable].max())
        to_use_more = f"To use more, give --max-missing {more} (max_missing={more})."
        remedy = _TO_USE_PARTIAL_ROWS if missing == "drop" else to_use_more
    if keep.sum() < 2:
        raise InputError(
            f"{'Only one row is' if keep.any() else 'No row is'} complete{' enough' * bool(cap)}. Most cells are "
            f"missing in {worst}; leave such columns out with --ignore (ignore=). {remedy}".rstrip()
        )
    cause = f"more than {plural(cap, 'missing cell')}{', or no y' * (lacks_y is not None)}" if cap else "missing cells"
    finding = (
        f"Used {count[keep].sum():,.10g} of {plural(count[live].sum(), 'row')}, and dropped "
        f"{count[live & ~keep].sum():,.10g} with {cause}: {worst}."
    )
    notes.append(Note(finding, remedy, topic=Topic.DROPPED_ROWS))
    return keep


def imputed(x: np.ndarray) -> np.ndarray:
    """With each missing cell given another row's state. This serves starts and scales, never an estimate."""
    if x.min() >= 0:
        return x
    x, rng = x.copy(), np.random.default_rng(0)
    for column in x.T:
        seen = column[column >= 0]
        column[column < 0] = rng.choice(seen, len(column) - len(seen)) if seen.size else 0
    return x
