"""What must not change an answer, on seeded random tables."""

import jax
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.engine import reduction
from tests import oracle

SEEDS = range(4)
pytestmark = pytest.mark.parametrize("estimator", ["pl", "ml", "rm"])


def drawn(seed):
    rng = np.random.default_rng(seed)
    x = oracle.draw_ising(4, 400, seed + 10)
    return rng, pd.DataFrame(x, columns=list("abcd")), rng.uniform(0.5, 2, 400), rng.integers(0, 80, 400)


def numbers(result):
    """By parameter, whatever the order of a pair's names."""
    order = np.argsort([":".join(sorted(name.split(":"))) for name in result.names])
    return np.array([result.theta, result.se])[:, order]


def test_the_order_of_rows_and_of_columns(estimator):
    for rng, table, weights, clusters in map(drawn, SEEDS):
        rows, columns = rng.permutation(400), rng.permutation(4)
        first = ebm.fit("ising", table, estimator, weights=weights, clusters=clusters)
        second = ebm.fit("ising", table.iloc[rows, columns], estimator, weights=weights[rows], clusters=clusters[rows])
        assert numbers(second) == pytest.approx(numbers(first), abs=1e-7)


def test_relabelled_states(estimator):
    for rng, table, *_ in map(drawn, SEEDS):
        signs = rng.choice([-1, 1], 4)
        levels = {name: [0, 1][::sign] for name, sign in zip(table, signs, strict=True)}
        first, second = (ebm.fit("ising", table, estimator, levels=given).to_spins() for given in (None, levels))
        assert second.theta == pytest.approx(first.theta * oracle.ising_features(signs), abs=1e-7)
        assert second.se == pytest.approx(first.se, abs=1e-7)


def test_counts_against_repeated_rows(estimator):
    for rng, table, weights, _ in map(drawn, SEEDS):
        rows = np.repeat(np.arange(400), counts := rng.integers(0, 4, 400))
        counted = ebm.fit("ising", table, estimator, counts=counts, weights=weights, l2=1)
        repeated = ebm.fit("ising", table.iloc[rows], estimator, weights=weights[rows], l2=1)
        assert numbers(counted) == pytest.approx(numbers(repeated), abs=1e-7)


@pytest.mark.slow
def test_a_constant_added_to_the_energy(estimator):
    ising = ebm.Ising(list("abcd"))
    shifted = ebm.Model(
        lambda p, x: ising.energy(p, x) + 1e3 + 7 * p.fields[0] ** 2, ising.params, ising.sizes, names=ising.names
    )
    for _, table, *_ in map(drawn, SEEDS):
        assert numbers(ebm.fit(shifted, table, estimator)) == pytest.approx(
            numbers(ebm.fit(ising, table, estimator)), abs=1e-7
        )


@pytest.mark.slow
def test_the_chunk_size(estimator, set_limits):
    _, table, weights, _ = drawn(0)
    options = {"y": weights[::-1], "weights": weights}
    whole = numbers(ebm.fit("crf", table, estimator, **options))
    set_limits(chunk_rows=37)
    assert reduction.chunk_size(lambda x: x.sum(), weights) == 37
    jax.clear_caches()
    assert numbers(ebm.fit("crf", table, estimator, **options)) == pytest.approx(whole, abs=1e-9)
    jax.clear_caches()
