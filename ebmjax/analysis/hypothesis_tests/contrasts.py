"""Linear combinations R·θ of the parameters: the matrix R that a hypothesis stands for, and their covariance."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import InputError, listing, unknown
from ...fitting import Estimates, Fit
from ...inference.known import Known
from ...models.offsets import linear_map
from ...notes import Topic, about
from ...pandas_labels import in_order, is_pandas
from ...results.estimates import taken_as_zero
from ...results.parameter_names import places
from ...runtime.memory import check_memory

_CAVEATS = (
    Topic.FEW_CLUSTERS,
    Topic.RARE_ANSWERS_IN_CLUSTERS,
    Topic.FEW_DATA,
    Topic.LASSO_SELECTION,
    Topic.RIDGE,
    Topic.SERIAL_DEPENDENCE,
    Topic.INCONSISTENT_ESTIMATOR,
)
_NAMED_TERMS = 6  # the most terms that a contrast's name spells out
_BYTES_PER_COEFFICIENT = 32  # four arrays of R's shape, in float64


def contrasts(fit: Estimates, hypothesis: Any) -> Estimates:
    """Chosen parameters or linear combinations R·θ̂, with their covariance. `hypothesis` gives R, as for `wald`.

    Where H is costly, it solves H·u = r by conjugate gradients and never forms H, so it serves a million parameters.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> result = ebm.contrasts(fit, ["a:b", {"a": 1, "b": -1}])
    >>> result.names, result.se.round(4).tolist()
    (('a:b', 'a − b'), [0.5, 0.4472])
    """
    check_estimates(fit, "contrasts")
    matrix = contrast_matrix(fit, hypothesis)
    names = [contrast_name(fit, row) for row in matrix]
    errors = contrast_errors(fit, matrix)
    notes = list(caveats(fit))
    lacks_error = np.isnan(errors.variances)
    if lacks_error.any():
        notes.append(f"No standard error for {listing(np.array(names)[lacks_error])}: the fit does not determine it.")
    return Estimates(
        theta=linear_map(matrix, fit.theta),
        notes=tuple(notes),
        names=tuple(names),
        heading=("Contrasts", *fit.heading[:2]),
        errors=errors,
    )


def check_estimates(fit: Any, function: str) -> None:
    """Refuse anything but a result with a covariance, in the name of the `function` that the user called."""
    if not isinstance(fit, Estimates):
        raise InputError(f"{function} takes a result that has estimates and a covariance, not a {type(fit).__name__}.")


def caveats(fit: Estimates) -> tuple[str, ...]:
    """The fit's notes that limit what its errors mean."""
    return tuple(about(fit.notes, *_CAVEATS))


def contrast_errors(fit: Estimates, matrix: np.ndarray) -> Known:
    """The covariance of R·θ̂. It is withheld for a row of R that involves a term which the fit took to be zero."""
    return fit.errors.of_contrasts(matrix).without(np.any((matrix != 0) & taken_as_zero(fit), axis=1))


def contrast_name(fit: Estimates, row: np.ndarray) -> str:
    """A row of R as text, such as `a − 2·b`."""
    used = np.flatnonzero(row)
    terms = []
    for place in used[:_NAMED_TERMS]:
        sign = "+" if row[place] > 0 else "−"
        multiple = "" if abs(row[place]) == 1 else f"{abs(row[place]):g}·"
        terms.append(f"{sign} {multiple}{fit.names[place]}")
    if len(used) > _NAMED_TERMS:
        terms.append("…")
    return " ".join(terms).removeprefix("+ ")


def named_places(fit: Estimates, name: Any) -> range:
    """The places in θ of one parameter, or of a whole leaf of the model's pytree, such as `couplings`."""
    if isinstance(fit, Fit):
        return range(len(fit.theta))[places(fit.model, name, "the hypothesis")]
    if name not in fit.names:
        raise unknown("parameter", name, fit.names)
    place = fit.names.index(name)
    return range(place, place + 1)


def contrast_matrix(fit: Estimates, hypothesis: Any) -> np.ndarray:
    """The matrix R [restrictions, P], from any of the forms of a hypothesis that `wald` takes."""
    hypothesis = _without_pandas(fit, hypothesis)
    if isinstance(hypothesis, list | tuple):
        hypothesis = [_without_pandas(fit, item) for item in hypothesis]
    size = len(fit.theta)
    malformed = InputError(
        "A hypothesis is parameters' names, mappings such as {'a:b': 1, 'a:c': -1}, or a matrix with "
        f"{size} columns and no row of zeros."
    )
    items = [hypothesis] if isinstance(hypothesis, str | Mapping) else hypothesis
    try:
        if all(isinstance(item, str | Mapping) for item in items):
            matrix = _matrix_by_name(fit, items)
        else:
            matrix = np.atleast_2d(np.asarray(hypothesis, float))
    except InputError:
        raise
    except (TypeError, ValueError):
        raise malformed from None
    if matrix.ndim != 2 or matrix.shape[1] != size or not np.isfinite(matrix).all() or not matrix.any(axis=1).all():
        raise malformed
    return matrix


def _without_pandas(fit: Estimates, item: Any) -> Any:
    """A Series or DataFrame of coefficients as an array over all the parameters, and a Series of names as a list."""
    if is_pandas(item) and item.ndim == 1 and all(isinstance(name, str) for name in item):
        return list(item)
    return in_order(item, fit.names, "The hypothesis", fill=0)


def _matrix_by_name(fit: Estimates, items: Iterable[str | Mapping[str, Any]]) -> np.ndarray:
    """R, with a row for each parameter that a name covers, and a row for each mapping from names to coefficients."""
    size = len(fit.theta)

    def restrictions() -> Iterator[list[tuple[Any, Any]]]:
        for item in items:
            if isinstance(item, str):
                yield from ([(place, 1)] for place in named_places(fit, item))
            else:
                yield [(named_places(fit, name), coefficient) for name, coefficient in item.items()]

    rows: list[np.ndarray] = []
    for terms in restrictions():
        check_memory(_BYTES_PER_COEFFICIENT * size * len(rows), "This many contrasts", "Ask for fewer at once.")
        row = np.zeros(size)
        for place, coefficient in terms:
            row[place] += coefficient
        rows.append(row)
    return np.array(rows)
