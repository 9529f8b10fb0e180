"""The statistics that a user names for `check_fit`, on a table's rows and on draws."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...data.table import Table, distinct_rows
from ...errors import InputError, listing
from ...notes import Note
from .frequencies import Completion
from .result import MISFIT_Z

# Each function takes one row's states as a NumPy array of integers [D], and gives a number or a vector.
Statistics = Mapping[str, Callable[[np.ndarray], Any]]


def check_statistics(statistics: Any) -> None:
    """Raise `InputError` unless this is None or a mapping to functions."""
    if statistics is not None and not (isinstance(statistics, Mapping) and all(map(callable, statistics.values()))):
        raise InputError(
            'statistics must map names to functions of one row of states, as in {"ties": lambda x: x.sum()}; got '
            f"{type(statistics).__name__}."
        )


def evaluated(statistics: Statistics, *row_sets: np.ndarray) -> tuple[list[str], list[np.ndarray]]:
    """The names of the statistics' K entries, and their values [N, K] on each set of complete rows [N, D]."""
    x = np.concatenate(row_sets)
    first_rows, pattern_of_row = distinct_rows(x)
    names = []
    columns = [np.zeros((len(first_rows), 0))]
    for name, function in statistics.items():
        values = [_as_numbers(name, function(x[row].astype(int))) for row in first_rows]
        shapes = sorted({value.shape for value in values})
        if len(shapes) > 1 or len(shapes[0]) > 1:
            raise InputError(
                f"The statistic {name!r} must give a number, or a vector of one length, but its shape was "
                f"{listing(map(str, shapes), 3)}. For a histogram, fix the number of bins."
            )
        if not np.isfinite(values).all():
            raise InputError(f"The statistic {name!r} is NaN or infinite for some row or draw. Give it a finite value.")
        names += [f"{name}[{entry}]" for entry in range(shapes[0][0])] if shapes[0] else [str(name)]
        columns.append(np.reshape(values, (len(first_rows), -1)))
    ends = np.cumsum([len(rows) for rows in row_sets])
    return names, np.split(np.hstack(columns)[pattern_of_row], ends[:-1])


def _as_numbers(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The statistic {name!r} must give a number or a vector of numbers; got {type(value).__name__}."
        ) from error


def with_mean_statistics(
    figures: dict[str, Any], statistics: Statistics, table: Table, drawn: np.ndarray, complete: Completion
) -> dict[str, Any]:
    """The arrays of a `FitCheck`, with each statistic's mean over the table and over the draws added."""
    x = table.x.copy()
    partial_rows = np.flatnonzero((x < 0).any(axis=1))
    weight = table.counts * table.weights
    if partial_rows.size:
        # A row that stands for many is completed many times, so that its draws' noise averages out.
        copies = np.ceil(weight[partial_rows] / weight.sum() * len(drawn)).astype(int)
        x = np.concatenate([np.delete(x, partial_rows, axis=0), complete(np.repeat(partial_rows, copies))])
        weight = np.concatenate([np.delete(weight, partial_rows), np.repeat(weight[partial_rows] / copies, copies)])
    names, (of_rows, of_draws) = evaluated(statistics, x, drawn)
    observed = np.average(of_rows, axis=0, weights=weight)
    # A rare event may be missing from the rows or from the draws, so the larger of their variances counts.
    variance = np.maximum(of_draws.var(axis=0), np.average((of_rows - observed) ** 2, axis=0, weights=weight))
    added = {
        "kinds": np.full(len(names), "statistic"),
        "observed": observed,
        "simulated": of_draws.mean(axis=0),
        "se": above_rounding(np.sqrt(variance * (1 / table.effective_n + 1 / len(drawn))), observed),
    }
    joined = {key: np.concatenate([figures[key], values]) for key, values in added.items()}
    return figures | joined | {"names": (*figures["names"], *names)}


def above_rounding(se: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The errors, with a floor that gives a constant statistic a z of about 0."""
    return np.maximum(se, 1e-8 * np.where(values == 0, 1, abs(values)))


def misfit_notes(names: tuple[str, ...], is_misfit: np.ndarray) -> tuple[str, ...]:
    """The note that names the statistics which do not fit, if there are any."""
    if not is_misfit.any():
        return ()
    misfits = listing((name for name, fails in zip(names, is_misfit, strict=True) if fails), 6)
    finding = f"The model's draws are off by over {MISFIT_Z} errors in {misfits}."
    return (Note(finding, "Add a term for what it misses. If it has one already, fit by ml or sml."),)
