"""The joint distribution of hidden variables, from the joint table of their exclusive views.

An *exclusive view* of a hidden variable is an observed variable that depends on the other hidden variables only through
that one.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ...errors import InputError, unknown
from ...results.estimates import Result
from ...runtime.progress import with_progress
from ..em.acceleration import accelerated, normalised
from .views import frequencies, stochastic

METHODS = ("composite", "pseudoinverse", "reduced")
_MOST_STEPS = 3000


def _along_axes(table: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """A flat table with each axis multiplied by its matrix."""
    for matrix in matrices:
        table = table.reshape(len(matrix), -1).T @ matrix
    return table.ravel()


class HiddenMarginal(Result):
    """An estimate of Z, the hidden variables' joint distribution, with an axis for each.

    Attributes:
        z: the estimate. By the pseudoinverse, it may have negative entries.
        gap: for `composite`, a bound on how far its mean log-likelihood is from the maximum.
        covariance: N·Var of the flat `z` for large N, with the views' tables taken as known and Z inside the simplex.
    """

    z: np.ndarray
    gap: float
    method: str
    _tables: Sequence[np.ndarray]

    def __repr__(self) -> str:
        return f"<HiddenMarginal of shape {self.z.shape}, by {self.method}>"

    @cached_property
    def covariance(self) -> np.ndarray:
        z = self.z.ravel()
        views = _joint_view_table(self._tables)
        m = (z @ views).clip(0)
        if self.method == "composite":
            slopes = (views[:-1] - views[-1])[:, m > 0]
            basis = np.vstack([np.eye(len(z) - 1), -np.ones(len(z) - 1)])
            return basis @ np.linalg.inv(slopes / m[m > 0] @ slopes.T) @ basis.T
        if self.method == "reduced":
            linear, _ = _reduced(views)
        else:
            linear = np.linalg.pinv(views) @ (np.eye(len(z)) - z)
        return linear.T @ (np.diag(m) - np.outer(m, m)) @ linear


def _joint_view_table(tables: Sequence[np.ndarray]) -> np.ndarray:
    """P(all views | all hidden variables), as one matrix."""
    if np.prod([a.shape[1] for a in tables], dtype=float) > 4096:
        raise InputError("A covariance, or the reduced pseudoinverse, takes views with at most 4,096 joint states.")
    return reduce(np.kron, tables)


def _reduced(views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The map z = m @ linear + offset that least squares gives when the last cells of m and z are left out."""
    inverse = np.linalg.pinv((views[:-1] - views[-1])[:, :-1])
    linear = np.pad(np.column_stack([inverse, -inverse.sum(axis=1)]), [(0, 1), (0, 0)])
    return linear, np.eye(len(views))[-1] - views[-1] @ linear


@with_progress
def hidden_marginal(
    table: Any, tables: Sequence[Any], method: str = "composite", *, tol: float = 1e-9
) -> HiddenMarginal:
    """Estimate Z, the joint distribution of some hidden variables, from the joint table M of a view of each.

    A view is an observed variable x that depends on the hidden variables only through its own one, h. `tables` holds
    each view's P(x | h), [k, d].

    `composite` maximises Σ M·log p on the simplex, which is convex, until its `gap` is under `tol`. `pseudoinverse`
    inverts each table along its axis and rescales to sum to 1. `reduced` is the pseudoinverse without the last symbol
    and state.

    >>> views = [[0.7, 0.2, 0.05, 0.04, 0.01], [0.4, 0.2, 0.1, 0.1, 0.2]]
    >>> marginal = hidden_marginal([0.58, 0.2, 0.07, 0.064, 0.086], [views])
    >>> marginal.z.round(6).tolist(), round(float(marginal.covariance[0, 0]), 4)
    ([0.6, 0.4], 1.4995)
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    tables = [stochastic(frequencies(a, 2)) for a in tables]
    m = frequencies(table, len(tables))
    shape = tuple(len(a) for a in tables)
    if m.shape != tuple(a.shape[1] for a in tables):
        raise InputError(
            f"The joint table has shape {m.shape}, but the views' tables [k, d] are {[a.shape for a in tables]}."
        )
    gap = np.nan
    if method == "reduced":
        linear, offset = _reduced(_joint_view_table(tables))
        z = m.ravel() @ linear + offset
    else:
        z = _along_axes(m, [np.linalg.pinv(a) for a in tables])
        z /= z.sum()
    if method == "composite":
        z, gap = _composite(m.ravel().clip(0), tables, z, tol)
    return HiddenMarginal(z=z.reshape(shape), gap=gap, method=method, _tables=tables)


def _composite(m: np.ndarray, tables: list[np.ndarray], start: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
    """The Z that maximises the composite likelihood, by EM, and a bound on its distance from the maximum."""
    # One product with the whole matrix is quicker than a product along each axis, while that matrix is small.
    matrices = [reduce(np.kron, tables)] if m.size * start.size <= 2**14 else tables
    transposes = [matrix.T for matrix in matrices]
    block = np.zeros(start.size, int)

    def step(z: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = np.maximum(_along_axes(z, matrices), 1e-200)
        return m @ np.log(fitted), normalised(z * _along_axes(m / fitted, transposes), block)

    interior_start = stochastic(start, 0 if start.min() > 0 else 0.01)
    for iterate in accelerated(step, interior_start, block):
        gap = float(np.max(iterate.following / iterate.theta) - 1)
        if gap <= tol or iterate.steps >= _MOST_STEPS:
            break
    return iterate.theta, max(gap, 0)
