"""The test of a hidden variable's number of states, and the tensor decomposition that recovers its distribution.

Both use its *views*, which are observed variables that are independent of each other given the hidden variable.
"""

from collections.abc import Iterator
from itertools import pairwise, permutations
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...runtime.host import Seed, on_host
from ...sampling.query import check_counts
from ..em.acceleration import accelerated, normalised

RANK_TEST_LEVEL = 0.01  # a p-value above this does not confirm that a table has rank k
_POWER_STARTS = 20  # the random starts of the power method, for each eigenvector
_POWER_STEPS = 50  # the steps from each of those starts
_EM_STEPS = 300  # the most steps of EM that refine a decomposition
_MOST_REFINED_CELLS = 2**15  # the decomposition of a larger table is not refined


class RankTest(NamedTuple):
    """The k-th canonical correlation of two views, counting the trivial one, and the p-value of its being zero."""

    singular_value: float
    p: float


class Decomposition(NamedTuple):
    """The distribution of a hidden variable h, and of three observed variables (its views) given h.

    Attributes:
        shares: P(h), [k].
        tables: each view's P(x | h), [k, d].
        whitened: False if the second moment had a negative eigenvalue, which is a sign of noisy moments.
    """

    shares: np.ndarray
    tables: tuple[np.ndarray, ...]
    whitened: bool


def frequencies(table: Any, axes: int) -> np.ndarray:
    """A user's table of counts, checked and scaled to sum to 1."""
    try:
        array = np.asarray(table, float)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.ndim != axes or not np.isfinite(array).all() or not array.sum() > 0:
        raise InputError(f"The table must hold counts or frequencies, with one axis for each of {axes} views.")
    return array / array.sum()


def rank_test(table: Any, k: int, n: float) -> RankTest:
    """Test whether two variables' joint table, from n rows, has rank k or more. If p is above 0.01, it may not.

    `table` holds [d₁, d₂] shares. With s its canonical correlations from the k-th on, n·Σs² is χ² on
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
    standardised = table / np.sqrt(np.outer(table.sum(axis=1), table.sum(axis=0)))
    correlations = np.linalg.svd(standardised, compute_uv=False)[k - 1 :]
    df = (table.shape[0] - k + 1) * (table.shape[1] - k + 1)
    p = float(chdtrc(df, n * correlations @ correlations)) if correlations[0] > 1e-12 else 1.0
    return RankTest(float(correlations[0]), p)


def weakest_pair(table: np.ndarray, k: int, n: float) -> RankTest:
    """The least singular value and the largest p-value of `rank_test`, over the three pairs of three views."""
    tests = [rank_test(table.sum(axis=axis), k, min(n, 1e30)) for axis in range(3)]
    return RankTest(min(test.singular_value for test in tests), max(test.p for test in tests))


def stochastic(rows: np.ndarray, uniform: float = 0.0) -> np.ndarray:
    """The rows as probabilities over the last axis, mixed with a share of the `uniform` distribution.

    Negative entries become zero, and a row with no positive entry becomes uniform.
    """
    rows = np.nan_to_num(rows, posinf=0).clip(0)
    rows = np.where(rows.sum(axis=-1, keepdims=True) > 0, rows, 1)
    return (1 - uniform) * rows / rows.sum(axis=-1, keepdims=True) + uniform / rows.shape[-1]


def _inverse(matrix: np.ndarray, k: int) -> np.ndarray:
    """The pseudoinverse of rank k. Tiny singular values are raised to a floor."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return right[:k].T / np.maximum(values[:k], 1e-13 * values[0] + 1e-100) @ left[:, :k].T


def _by_third_view(table: np.ndarray, k: int, rng: np.random.Generator) -> Decomposition:
    """Map the first two views onto the third, whiten the symmetric moments, and take that tensor's eigenvectors."""
    m12 = table.sum(axis=2)
    m13 = table.sum(axis=1)
    m23 = table.sum(axis=0)
    first_to_third = m23.T @ _inverse(m12, k)
    second_to_third = m13.T @ _inverse(m12.T, k)

    second_moment = first_to_third @ m12 @ second_to_third.T
    values, vectors = np.linalg.eigh((second_moment + second_moment.T) / 2)
    kept = np.argsort(-abs(values))[:k]
    root = np.sqrt(np.maximum(abs(values[kept]), 1e-14 * abs(values).max() + 1e-100))
    whitening = vectors[:, kept] / root

    tensor = table
    for matrix in (first_to_third.T @ whitening, second_to_third.T @ whitening, whitening):
        tensor = np.tensordot(tensor, matrix, (0, 0))
    tensor = np.mean([tensor.transpose(order) for order in permutations(range(3))], axis=0)

    unwhitening = vectors[:, kept] * root
    third = _summing_to_one(np.array([unwhitening @ vector for vector in _tensor_eigenvectors(tensor, rng)]))
    inverse = _inverse(third, k)
    tables = (_summing_to_one((m13 @ inverse).T), _summing_to_one((m23 @ inverse).T), third)
    return Decomposition(m13.sum(axis=0) @ inverse, tables, bool(values[kept].min() > 0))


def _tensor_eigenvectors(tensor: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The k eigenvectors of a symmetric tensor [k, k, k], by the power method with random starts and deflation."""
    k = len(tensor)
    unfolded = tensor.reshape(k, k * k)

    def outer_squares(vectors: np.ndarray) -> np.ndarray:
        return (vectors[:, :, None] * vectors[:, None]).reshape(len(vectors), -1)

    for _ in range(k):
        vectors = rng.normal(size=(_POWER_STARTS, k))
        for _ in range(_POWER_STEPS):
            vectors = outer_squares(vectors) @ unfolded.T
            vectors /= np.sqrt((vectors * vectors).sum(axis=1, keepdims=True)) + 1e-300
        squares = outer_squares(vectors)
        eigenvalues = np.sum(squares @ unfolded.T * vectors, axis=1)
        best = eigenvalues.argmax()
        unfolded = unfolded - eigenvalues[best] * np.outer(vectors[best], squares[best])
        yield vectors[best]


def _summing_to_one(rows: np.ndarray) -> np.ndarray:
    """Each row divided by its sum. Negative entries stay."""
    total = rows.sum(axis=1, keepdims=True)
    return rows / np.where(abs(total) > 1e-100, total, 1)


def _joint(shares: np.ndarray, tables: Any) -> np.ndarray:
    """The three views' joint table, Σ_h P(h)·P(x₁ | h)·P(x₂ | h)·P(x₃ | h)."""
    return np.tensordot((shares[:, None] * tables[0])[:, :, None] * tables[1][:, None], tables[2], (0, 0))


def _refined(table: np.ndarray, start: Decomposition) -> Decomposition:
    """The decomposition after EM on the three views' joint table."""
    k = len(start.shares)
    ends = np.cumsum([k, *(view_table.size for view_table in start.tables)])
    block = np.repeat(np.arange(3 * k + 1), [k, *np.repeat(table.shape, k)])
    # Logarithms take most of a step's time, and a small sample leaves most cells empty.
    seen = np.flatnonzero(table)
    seen_frequencies = table.ravel()[seen]

    def unpacked(theta: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return theta[:k], [theta[begin:end].reshape(k, -1) for begin, end in pairwise(ends)]

    def step(theta: np.ndarray) -> tuple[float, np.ndarray]:
        shares, (first, second, third) = unpacked(theta)
        with_first_two = (shares[:, None, None] * first[:, :, None] * second[:, None]).reshape(k, -1)
        fitted = with_first_two.T @ third
        ratio = table.reshape(fitted.shape) / fitted
        pair_counts = (with_first_two * (third @ ratio.T)).reshape(k, *table.shape[:2])
        third_counts = with_first_two @ ratio * third
        counts = [third_counts.sum(axis=1), pair_counts.sum(axis=2), pair_counts.sum(axis=1), third_counts]
        value = seen_frequencies @ np.log(fitted.ravel()[seen])
        return value, normalised(np.concatenate([count.ravel() for count in counts]), block)

    theta = np.concatenate([start.shares, *(view_table.ravel() for view_table in start.tables)])
    last_value = -np.inf
    for iterate in accelerated(step, theta, block):
        if iterate.steps >= _EM_STEPS or iterate.value - last_value < 1e-13:
            break
        last_value = iterate.value
    shares, tables = unpacked(iterate.theta)
    return Decomposition(shares, tuple(tables), start.whitened)


@on_host()
def decompose(table: Any, k: int, *, exact: bool = False, refine: bool = True, seed: Seed = 0) -> Decomposition:
    """P(h) and P(x | h) from the joint table of three views that are independent given h, by the tensor power method.

    The method treats one view differently from the other two. Each view is tried in that role, and the best fit is
    kept. Unless the table is `exact`, the result is clipped to probabilities and mixed with 1% of the uniform
    distribution. With `refine`, it is then improved by up to 300 EM steps. States come in order of falling P(h).

    >>> from ebmjax import latent
    >>> graph = latent.mixture(2, 3)
    >>> tables = latent.random_tables(graph) | {"h": [0.7, 0.3]}
    >>> latent.decompose(latent.marginal(graph, tables, graph.observed), 2, exact=True).shares.round(9).tolist()
    [0.7, 0.3]
    """
    check_counts(k=k, seed=seed)
    table = frequencies(table, 3)
    if min(table.shape) < k:
        raise InputError(f"Each view needs at least {k} states, and these have {table.shape}. Merge some views.")
    rng = np.random.default_rng(seed)
    uniform_share = 0 if exact else 0.01
    candidates = []
    for turn in range(3):
        turned = _by_third_view(table.transpose(np.roll(range(3), turn)), k, rng)
        tables = tuple(stochastic(turned.tables[(i + turn) % 3], uniform_share) for i in range(3))
        candidates.append(Decomposition(stochastic(turned.shares, uniform_share), tables, turned.whitened))

    def misfit(candidate: Decomposition) -> float:
        fitted = _joint(candidate.shares, candidate.tables)
        return float(abs(fitted - table).sum() if exact else -np.vdot(table, np.log(fitted)))

    best = min(candidates, key=misfit)
    if refine and not exact and table.size <= _MOST_REFINED_CELLS:
        best = _refined(table.clip(0), best)
    order = np.argsort(-best.shares, kind="stable")
    return Decomposition(best.shares[order], tuple(view_table[order] for view_table in best.tables), best.whitened)
