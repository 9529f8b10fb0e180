"""Three views of one hidden variable: the rank check, and the tensor decomposition."""

from itertools import pairwise, permutations
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...runtime.host import Seed, on_host
from ...sampling.query import check_counts
from ..acceleration import accelerated, normalised

FLAGGED = 0.01  # a p-value above this leaves rank k in doubt
_STARTS, _POWER_STEPS, _EM_STEPS = 20, 50, 300
_MOST_REFINED = 2**15  # cells


class RankTest(NamedTuple):
    """The k-th canonical correlation of two views, counting the trivial one, and the p-value of its being zero."""

    singular_value: float
    p: float


class Decomposition(NamedTuple):
    """P(h) as `shares` [k], and the views' `tables` P(x | h), [k, d]. Unless `whitened`, an eigenvalue was negative."""

    shares: np.ndarray
    tables: tuple[np.ndarray, ...]
    whitened: bool


def frequencies(table: Any, axes: int) -> np.ndarray:
    try:
        array = np.asarray(table, float)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.ndim != axes or not np.isfinite(array).all() or not array.sum() > 0:
        raise InputError(f"The table must hold counts or frequencies, with one axis for each of {axes} views.")
    return array / array.sum()


def rank_test(table: Any, k: int, n: float) -> RankTest:
    """Whether two views' joint table, from n rows, has rank k or more. A p above 0.01 says that it may not.

    `table` is [d₁, d₂] shares. With s its canonical correlations from the k-th on, n·Σs² is χ² on
    (d₁ − k + 1)(d₂ − k + 1) degrees of freedom.

    >>> rank_test([[0.25, 0.25], [0.25, 0.25]], 2, 1000).p
    1.0
    """
    from scipy.special import chdtrc

    check_counts(k=k)
    table = frequencies(table, 2)
    table = table[table.sum(axis=1) > 0][:, table.sum(axis=0) > 0]
    if min(table.shape) < k:
        return RankTest(0.0, 1.0)
    values = np.linalg.svd(table / np.sqrt(np.outer(table.sum(axis=1), table.sum(axis=0))), compute_uv=False)[k - 1 :]
    freedom = (table.shape[0] - k + 1) * (table.shape[1] - k + 1)
    return RankTest(float(values[0]), float(chdtrc(freedom, n * values @ values)) if values[0] > 1e-12 else 1.0)


def weakest_pair(table: np.ndarray, k: int, n: float) -> RankTest:
    """The worst of `rank_test` over the pairs of three views."""
    tests = [rank_test(table.sum(axis=axis), k, min(n, 1e30)) for axis in range(3)]
    return RankTest(min(test.singular_value for test in tests), max(test.p for test in tests))


def stochastic(rows: np.ndarray, uniform: float = 0.0) -> np.ndarray:
    """Clipped and scaled to sum to 1 over the last axis, then mixed with the uniform. Rows without mass are uniform."""
    rows = np.nan_to_num(rows, posinf=0).clip(0)
    rows = np.where(rows.sum(axis=-1, keepdims=True) > 0, rows, 1)
    return (1 - uniform) * rows / rows.sum(axis=-1, keepdims=True) + uniform / rows.shape[-1]


def _inverse(matrix: np.ndarray, k: int) -> np.ndarray:
    """The pseudoinverse of rank k, with tiny singular values floored."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return right[:k].T / np.maximum(values[:k], 1e-13 * values[0] + 1e-100) @ left[:, :k].T


def _by_third_view(table: np.ndarray, k: int, rng: np.random.Generator) -> Decomposition:
    """Carry the first two views over to the third, whiten, and take the symmetric tensor's eigenvectors."""
    m12, m13, m23 = table.sum(axis=2), table.sum(axis=1), table.sum(axis=0)
    a, b = m23.T @ _inverse(m12, k), m13.T @ _inverse(m12.T, k)
    second = a @ m12 @ b.T
    values, vectors = np.linalg.eigh((second + second.T) / 2)
    kept = np.argsort(-abs(values))[:k]
    root = np.sqrt(np.maximum(abs(values[kept]), 1e-14 * abs(values).max() + 1e-100))
    whitening = vectors[:, kept] / root
    tensor = table
    for matrix in (a.T @ whitening, b.T @ whitening, whitening):
        tensor = np.tensordot(tensor, matrix, (0, 0))
    tensor = np.mean([tensor.transpose(order) for order in permutations(range(3))], axis=0).reshape(k, k * k)
    columns = []
    for _ in range(k):
        u = rng.normal(size=(_STARTS, k))
        for _ in range(_POWER_STEPS):
            u = (u[:, :, None] * u[:, None]).reshape(_STARTS, -1) @ tensor.T
            u /= np.sqrt((u * u).sum(axis=1, keepdims=True)) + 1e-300
        squares = (u[:, :, None] * u[:, None]).reshape(_STARTS, -1)
        strengths = np.sum(squares @ tensor.T * u, axis=1)
        best = strengths.argmax()
        tensor = tensor - strengths[best] * np.outer(u[best], squares[best])
        columns.append(vectors[:, kept] * root @ u[best])
    third = _scaled(np.array(columns))
    inverse = _inverse(third, k)
    tables = (_scaled((m13 @ inverse).T), _scaled((m23 @ inverse).T), third)
    return Decomposition(m13.sum(axis=0) @ inverse, tables, bool(values[kept].min() > 0))


def _scaled(rows: np.ndarray) -> np.ndarray:
    total = rows.sum(axis=1, keepdims=True)
    return rows / np.where(abs(total) > 1e-100, total, 1)


def _joint(shares: np.ndarray, tables: Any) -> np.ndarray:
    return np.tensordot((shares[:, None] * tables[0])[:, :, None] * tables[1][:, None], tables[2], (0, 0))


def _refined(table: np.ndarray, start: Decomposition) -> Decomposition:
    """By EM on the three views' table."""
    k, ends = len(start.shares), np.cumsum([len(start.shares), *(a.size for a in start.tables)])
    block = np.repeat(np.arange(3 * k + 1), [k, *np.repeat(table.shape, k)])
    seen = np.flatnonzero(table)  # logarithms are most of a step's time, and a small sample leaves most cells empty
    frequencies = table.ravel()[seen]

    def parts(theta: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return theta[:k], [theta[a:b].reshape(k, -1) for a, b in pairwise(ends)]

    def step(theta: np.ndarray) -> tuple[float, np.ndarray]:
        shares, (a, b, c) = parts(theta)
        pairs = (shares[:, None, None] * a[:, :, None] * b[:, None]).reshape(k, -1)
        fitted = pairs.T @ c
        ratio = table.reshape(fitted.shape) / fitted
        both, third = (pairs * (c @ ratio.T)).reshape(k, *table.shape[:2]), pairs @ ratio * c
        counts = [third.sum(axis=1), both.sum(axis=2), both.sum(axis=1), third]
        value = frequencies @ np.log(fitted.ravel()[seen])
        return value, normalised(np.concatenate([a.ravel() for a in counts]), block)

    before = -np.inf
    for now in accelerated(step, np.concatenate([start.shares, *(a.ravel() for a in start.tables)]), block):
        if now.steps >= _EM_STEPS or now.value - before < 1e-13:
            break
        before = now.value
    shares, tables = parts(now.theta)
    return Decomposition(shares, tuple(tables), start.whitened)


@on_host()
def decompose(table: Any, k: int, *, exact: bool = False, refine: bool = True, seed: Seed = 0) -> Decomposition:
    """P(h) and P(x | h) from the joint table of three views that are independent given h, by the tensor power method.

    Each view takes a turn as the third, and the best fit is kept. Unless the table is `exact`, the result is clipped,
    mixed with 1% of the uniform, and with `refine` improved by up to 300 EM steps. States come in order of falling
    P(h).

    >>> from ebmjax import latent
    >>> graph = latent.mixture(2, 3)
    >>> tables = latent.random_tables(graph) | {"h": [0.7, 0.3]}
    >>> latent.decompose(latent.marginal(graph, tables, graph.observed), 2, exact=True).shares.round(9).tolist()
    [0.7, 0.3]
    """
    check_counts(k=k, seed=seed)
    table, rng, uniform = frequencies(table, 3), np.random.default_rng(seed), 0 if exact else 0.01
    if min(table.shape) < k:
        raise InputError(f"Each view needs at least {k} states, and these have {table.shape}. Merge some views.")
    candidates = []
    for turn in range(3):
        found = _by_third_view(table.transpose(np.roll(range(3), turn)), k, rng)
        tables = tuple(stochastic(found.tables[(i + turn) % 3], uniform) for i in range(3))
        candidates.append(Decomposition(stochastic(found.shares, uniform), tables, found.whitened))

    def misfit(found: Decomposition) -> float:
        fitted = _joint(found.shares, found.tables)
        return float(abs(fitted - table).sum() if exact else -np.vdot(table, np.log(fitted)))

    best = min(candidates, key=misfit)
    if refine and not exact and table.size <= _MOST_REFINED:
        best = _refined(table.clip(0), best)
    order = np.argsort(-best.shares, kind="stable")
    return Decomposition(best.shares[order], tuple(a[order] for a in best.tables), best.whitened)
