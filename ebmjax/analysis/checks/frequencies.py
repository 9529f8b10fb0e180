"""The frequencies that a check compares: of each state, of each pair of states, and of each sum score."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...data.table import Table
from ...errors import InputError
from ...sampling.draws import check_draws
from ...sampling.query import check_counts

# The most states, over all columns, whose pairs are compared.
MOST_STATES = 2000
# The rows whose indicators are held in memory at a time.
CHUNK_ROWS = 4096

# Takes the numbers of some rows of the table, and returns those rows with their missing cells drawn from the fit.
Completion = Callable[[np.ndarray], np.ndarray]


def representative_rows(table: Table, draws: int | None) -> np.ndarray:
    """The numbers of `draws` rows of the table, chosen in proportion to their weights.

    By default there are ten for each of the table's rows, but at least 20,000 and at most 200,000.
    """
    states = sum(table.coding.sizes) - len(table.coding)
    if states > MOST_STATES:
        raise InputError(f"The check would pair {states:,} states, and the limit is {MOST_STATES:,}.")
    if draws is None:
        draws = int(np.clip(10 * table.n, 20_000, 200_000))
    check_counts(draws=draws)
    check_draws(draws, len(table.coding))
    return _systematic_sample(table.counts * table.weights, draws)


def compared_frequencies(table: Table, drawn: np.ndarray, complete: Completion) -> dict[str, Any]:
    """The arrays of a `FitCheck`, for a table and complete rows that were `drawn` from its fit.

    The table's missing cells are first drawn from the fit by `complete`. If one answer decides whether another is
    missing, the complete rows alone would be unlike the model's.
    """
    sizes = table.coding.sizes
    draws = len(drawn)
    n = table.effective_n
    observed, variance_ratio = _completed_shares(table, draws, complete)
    simulated = _frequencies(drawn, np.ones(draws), sizes) / draws
    # Half an observation keeps a state that is never drawn from having no error at all.
    share = (simulated * n + 0.5) / (n + 1)
    se = np.sqrt(share * (1 - share) * (variance_ratio / n + 1 / draws))

    site, state = _indicated_states(sizes)
    columns = list(table.coding.items())
    means = []
    for column, level in zip(site, state, strict=True):
        name, levels = columns[column]
        means.append(f"{name}={levels[level]}" if sizes[column] > 2 else name)
    pairs = [f"{means[a]}:{means[b]}" for a, b in np.argwhere(site[:, None] < site).tolist()]
    sums = [f"sum={total}" for total in range(len(site) + 1)]
    return {
        "names": (*means, *pairs, *sums),
        "kinds": np.repeat(["mean", "pair", "sum"], [len(means), len(pairs), len(sums)]),
        "observed": observed,
        "simulated": simulated,
        "se": se,
        "draws": draws,
    }


def _completed_shares(table: Table, draws: int, complete: Completion) -> tuple[np.ndarray, np.ndarray]:
    """The table's shares once its missing cells are drawn, and the ratio of their variances to a complete table's.

    Each partial row is completed twice. As far as the two completions disagree, a share comes from the fit and not from
    the row, and so does not vary from table to table.
    """
    sizes = table.coding.sizes
    weight = table.counts * table.weights / np.sum(table.counts * table.weights)
    is_partial = (table.x < 0).any(axis=1)
    shares = 0 if is_partial.all() else _frequencies(table.x[~is_partial], weight[~is_partial], sizes)
    if not is_partial.any():
        return np.asarray(shares), np.ones_like(shares)

    partial_share = weight[is_partial].sum()
    rows = _systematic_sample(weight * is_partial, math.ceil(draws * partial_share))
    row_weight = np.full(len(rows), partial_share / len(rows))
    first, second = np.split(complete(np.tile(rows, 2)), 2)
    in_either = (_frequencies(first, row_weight, sizes) + _frequencies(second, row_weight, sizes)) / 2
    agreed_totals = np.where(first.sum(axis=1) == second.sum(axis=1), first.sum(axis=1), -1)
    in_both = _frequencies(np.where(first == second, first, -1), row_weight, sizes, agreed_totals)
    shares = shares + in_either
    variance_from_fit = (in_either - in_both) / (shares * (1 - shares)).clip(1e-12)
    monte_carlo_variance = partial_share * table.effective_n / draws
    return shares, np.maximum(1 - variance_from_fit, _fully_observed(table.x, weight, sizes)) + monte_carlo_variance


def _frequencies(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...], totals: Any = None) -> np.ndarray:
    """The weight of the rows that have each state, each pair of states and each sum score. A cell of −1 has no state.

    `totals` gives each row's sum score, or −1 for none. By default only the complete rows have one.
    """
    site, state = _indicated_states(sizes)
    together = _weighted_products(x, weight, lambda rows: rows[:, site] == state)
    if totals is None:
        totals = np.where((x >= 0).all(axis=1), x.sum(axis=1), -1)
    sums = np.bincount(totals + 1, weight, len(site) + 2)[1:]
    return np.concatenate([together.diagonal(), together[site[:, None] < site], sums])


def _fully_observed(x: np.ndarray, weight: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """For each frequency, the weight of the rows in which none of its cells is missing."""
    site = _indicated_states(sizes)[0]
    together = _weighted_products(x, weight, lambda rows: rows >= 0)[np.ix_(site, site)]
    sums = np.full(len(site) + 1, weight @ (x >= 0).all(axis=1))
    return np.concatenate([together.diagonal(), together[site[:, None] < site], sums])


def _weighted_products(x: np.ndarray, weight: np.ndarray, indicators: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Σ_rows weight·zzᵀ, where z is the vector of a row's `indicators`."""
    products: Any = 0
    for start in range(0, len(x), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        columns = indicators(x[chunk]).astype(float)
        products += columns.T * weight[chunk] @ columns
    return products


def _indicated_states(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The site and the state of each indicator. Every state but a site's first has one."""
    site, state = np.nonzero(np.arange(1, max(sizes)) < np.array(sizes)[:, None])
    return site, state + 1


def _systematic_sample(weight: np.ndarray, count: int) -> np.ndarray:
    """The numbers of `count` rows at even steps of their cumulative weight."""
    cumulative = np.cumsum(weight)
    return np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])
