"""A row's components in chunks: the same numbers as all at once, in bounded memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax import neighborhoods
from ebmjax.limits import changed_limits


def perceptron(sizes, hidden):
    def energy(params, x):
        return jnp.tanh(x @ params["first"]) @ params["second"]

    rng = np.random.default_rng(0)
    params = {"first": rng.normal(size=(len(sizes), hidden)), "second": rng.normal(size=hidden)}
    return ebm.Model(energy, params, sizes, derive=False)


ESTIMATORS = {
    "pl": "pl",
    "rm": "rm",
    "union": ebm.contrastive(neighborhoods.pairs() + neighborhoods.chains([[0], [1], [2]])),
}


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_chunks_of_components_give_the_same_numbers(name, x64):
    sizes = [3, 2, 4, 2, 2, 3, 2]
    x = np.random.default_rng(0).integers(0, sizes, (3, len(sizes)))

    def results():
        model = perceptron(sizes, 2)  # a new model, which is traced under the present limits

        def compute(params):
            arguments = (model, ESTIMATORS[name], params, x)
            sampled = ebm.loss(*arguments, key=jax.random.key(0), components=5)
            return ebm.ratio(*arguments), ebm.hessian(*arguments), sampled, ebm.conditionals(model, params, x)

        traced = jax.jit(compute).trace(model.params)
        return traced.lower().compile()(model.params), str(traced.jaxpr).count("scan[")

    at_once, loops = results()
    with changed_limits(row_numbers=150):
        chunked, more_loops = results()
    assert more_loops >= loops + 4
    for one, other in zip(chunked, at_once, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-12)


@pytest.mark.parametrize("function", ["scores", "conditionals"])
def test_a_long_row_takes_bounded_memory(function):
    """All the neighbors of one such row would take 3.6 GB."""
    model = perceptron([2] * 30_000, 2)
    arguments = (model, "pl") if function == "scores" else (model,)
    compute = jax.jit(lambda params, x: getattr(ebm, function)(*arguments, params, x))
    compiled = compute.lower(model.params, np.zeros((2, 30_000), np.int8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e8


@pytest.mark.parametrize("sites", [1500, 6000])
def test_the_hessian_of_a_long_row_takes_bounded_memory(sites):
    """The shorter row is taken whole and the longer in chunks. Either is too large for 32 columns at once."""

    def energy(params, x):
        return jnp.tanh(jnp.tanh(x * params[0] + jnp.roll(x, 1)).reshape(-1, 30) @ params[1:]).sum()

    model = ebm.Model(energy, np.ones(31), [2] * sites, derive=False)
    compute = jax.jit(lambda params, x: ebm.hessian(model, "pl", params, x))
    compiled = compute.lower(model.params, np.zeros((2, sites), np.int8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e8


@pytest.mark.slow
def test_a_shortcut_through_sums_is_right_in_bounded_memory(x64):
    """Each site's share of a network's degrees would take 0.3 GB if all sites were evaluated at once."""
    nodes = 80
    first, second = np.triu_indices(nodes, 1)

    def energy(theta, x):
        a = jnp.zeros((nodes, nodes), x.dtype).at[first, second].set(x).at[second, first].set(x)
        return theta[0] * jnp.cos(a.sum(axis=0)).sum()

    model = ebm.Model(energy, np.ones(1), [2] * len(first))
    x = np.random.default_rng(0).integers(0, 2, len(first))
    compiled = jax.jit(lambda x: ebm.log_odds(model, "pl", model.params, x)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e8
    degrees = np.bincount(first, x, nodes) + np.bincount(second, x, nodes)
    expected = sum(np.cos(degrees[node] + 1 - 2 * x) - np.cos(degrees[node]) for node in (first, second))
    np.testing.assert_allclose(compiled(x), expected, atol=1e-10)
