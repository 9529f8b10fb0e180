"""`fit_hmm`: hidden Markov models."""

import math
from typing import Any

import numpy as np

from ...data.sequences import build_sequences
from ...data.spec import TableSpec
from ...io.files import read_sequences
from ...runtime.host import Seed, on_host
from ..em.acceleration import normalised
from ..em.likelihoods import ChainLikelihood, Likelihood, sequence_lengths
from ..em.runs import EM, em_on
from ..em.starts import AtLeast, random_start
from ..graphs.builders import hmm
from ..graphs.distribution import Tables
from ..moments.counting import Moment, count_moments
from ..moments.marginals import hidden_marginal
from ..moments.views import decompose, stochastic, weakest_pair
from ..results.hmm_fit import HMMFit
from .shared_steps import (
    EMOptions,
    fit_by_em,
    fit_each_k,
    no_start,
    state_counts,
    table_attributes,
    weak_start,
    working_scope,
)

_MOST_CELLS = 2**22  # in the joint table of three consecutive symbols
_STARTS = AtLeast(10)


@on_host()
def fit_hmm(
    data: Any,
    k: Any,
    *,
    id: str | None = None,
    time: str | None = None,
    counts: Any = None,
    weights: Any = None,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    starts: int = _STARTS,
    max_steps: int | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Any:
    """Fit a hidden Markov model with k states, by EM from the moments and from random starts.

    `data` is a list of sequences of labels, one sequence, or a table with one in each row. Lengths may differ, and
    cells may be missing. It returns an `HMMFit`, or for a list or range of k a `Selection`. The keywords are as for
    `fit_classes`, except that `na` and `levels` are lists that serve all columns. If `starts` is left out, there are at
    least 10 random starts, and up to 200 where the table and model are small.

    A long table has a row for each step. Then `id` names the column that tells the sequences apart, and `time` the
    column of numbers or dates that orders their steps. A step without a row is missing.

    >>> from ebmjax import latent
    >>> graph = latent.hmm(2, 3, length=10)
    >>> result = latent.fit_hmm(latent.sample(graph, latent.random_tables(graph), 500), 2)
    >>> result.status, result.transition.shape, result.emission.shape
    ('converged', (2, 2), (2, 3))
    """
    state_counts(k)
    options = EMOptions(starts, seed, max_steps, _random_start)
    with working_scope(progress) as display:
        spec = TableSpec(columns=columns, ignore=ignore, na=na, levels=levels, counts=counts, weights=weights)
        table, left_out = build_sequences(read_sequences(data), spec, id, time)
        steps = float(table.counts * table.weights @ np.sum(table.x >= 0, axis=1))

        def fit(count: int) -> HMMFit:
            graph = hmm(count, table.coding.sizes[0], 2)
            em = em_on(ChainLikelihood(graph), table, display)
            start, notes = _moment_start(em, count, seed)
            attributes = {"graph": graph, **table_attributes(table, na, seed, steps=steps, **left_out)}
            return fit_by_em(HMMFit, em, table, start, options.for_states(count), [*table.notes, *notes], attributes)

        return fit_each_k(k, fit)


def _random_start(likelihood: Likelihood, rng: np.random.Generator) -> np.ndarray:
    """A random θ. In half of the starts the hidden states persist from step to step, as they do in most data."""
    theta = random_start(likelihood, rng)
    layout = likelihood.layout
    theta[layout.index["h2"].diagonal()] += 3 * rng.integers(2)
    return normalised(theta, layout.block)


def _moment_start(em: EM, k: int, seed: int) -> tuple[np.ndarray | None, list[str]]:
    """The moment estimate of θ, if there is one, and notes on it.

    Three consecutive symbols are independent given the middle step's state. So a tensor decomposition of their joint
    table gives the middle symbol's distribution in each state, which is the emission table. All such triples are
    pooled, which needs no stationarity.
    """
    if k == 1:
        return None, []
    layout = em.likelihood.layout
    symbols = layout.graph.sizes["x1"]
    if symbols < k:
        return None, no_start(f"{k} states", f"there are only {symbols} symbols")
    if symbols**3 > _MOST_CELLS:
        return None, no_start(f"{k} states", f"{symbols} symbols are too many to tabulate")
    x = em.host_rows.data
    weight = em.host_rows.weight
    pairs, triples = _consecutive_moments(x, weight, symbols)
    if not triples.n:
        return None, no_start(f"{k} states", "no sequence has three steps in a row")

    _, _, middle_table = decompose(triples.table, k, seed=seed).tables
    emission = stochastic(middle_table, 1e-9)
    has_first_step = x[:, 0] >= 0
    first_symbols = np.bincount(x[has_first_step, 0], weight[has_first_step], symbols) + 1e-9
    tol = 1e-2 / math.sqrt(triples.n)
    tables: Tables = {
        "h1": hidden_marginal(first_symbols, [emission], tol=tol).z,
        "h2": stochastic(hidden_marginal(pairs.table, [emission, emission], tol=tol).z),
        "x1": emission,
    }
    return layout.theta(tables), weak_start(f"{k} states", weakest_pair(triples.table, k, triples.n).p)


def _consecutive_moments(x: np.ndarray, weight: np.ndarray, symbols: int) -> tuple[Moment, Moment]:
    """The joint frequencies of two consecutive symbols, and of three with the middle one on the last axis."""
    # All the sequences go end to end, with two missing steps after each, so that no triple spans two sequences.
    spans = sequence_lengths(x) + 2
    padded = np.pad(x, [(0, 0), (0, 2)], constant_values=-1)
    steps = np.append(padded[np.arange(padded.shape[1]) < spans[:, None]], [-1, -1])
    windows = np.lib.stride_tricks.sliding_window_view(steps, 3)
    moments = count_moments(windows, np.repeat(weight, spans).astype(float), [symbols] * 3, [(0, 2, 1), (0, 1)])
    return moments[0, 1], moments[0, 2, 1]
