"""Variable elimination's log Z and gradient, beside recursions written by hand, and its planning."""

import time

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np

from ebmjax.elimination import plan_elimination
from ebmjax.limits import limits

from .common import interleaved, report


def _seconds(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def _pairs(graph):
    return np.array(nx.convert_node_labels_to_integers(graph).edges)


def _plan(pairs, states):
    count = pairs.max() + 1
    return plan_elimination([np.arange(count)[:, None], pairs], [states] * count, limits().elimination_cells)


def _with_gradient(log_sum, arguments):
    function = jax.jit(jax.value_and_grad(log_sum))
    return lambda: jax.block_until_ready(function(arguments))[0]


def _compare(what, ours, by_hand, arguments):
    calls = [_with_gradient(log_sum, arguments) for log_sum in (ours, by_hand)]
    (value, first), (expected, first_by_hand) = map(_seconds, calls)
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    warm, warm_by_hand = interleaved(21, *calls)
    detail = f"{1e3 * warm:.1f} and {1e3 * warm_by_hand:.1f} ms; first calls {first:.2f} and {first_by_hand:.2f} s"
    report(f"{what}, over the time by hand", warm / warm_by_hand, detail=detail)


def _sequences(rng, rows=500, length=20, tags=6):
    plan = _plan(_pairs(nx.path_graph(length)), tags)
    is_word = jnp.asarray(np.arange(length) < rng.integers(4, length + 1, (rows, 1)))

    def ours(emit, trans, is_word):
        padding = jnp.where(is_word, -1, 0)
        return plan.log_sum([-emit * is_word[:, None], -trans * is_word[1:, None, None]], padding)

    def by_hand(emit, trans, is_word):
        def forward(message, inputs):
            return jnp.where(inputs[1], jax.nn.logsumexp(message[:, None] + trans, axis=0) + inputs[0], message), None

        return jax.nn.logsumexp(jax.lax.scan(forward, emit[0], (emit[1:], is_word[1:]))[0])

    def over_rows(log_sum):
        return lambda tables: jax.vmap(log_sum, (0, None, 0))(*tables, is_word).sum()

    tables = jnp.asarray(rng.normal(size=(rows, length, tags))), jnp.asarray(rng.normal(size=(tags, tags)))
    _compare(f"{rows} padded sequences", over_rows(ours), over_rows(by_hand), tables)


def _lattice(rng, side=10):
    pairs = _pairs(nx.grid_2d_graph(side, side))
    is_downward = (pairs[:, 1] - pairs[:, 0] == side).astype(int)

    def by_hand(tables):
        """A transfer matrix that adds one site at a time. The sites past the last row are held at 0."""

        def add_site(frontier, inputs):
            field, (right, down) = inputs
            joint = frontier.reshape(2, 2, -1, 1) - field[:, None, None, None] - right[:, :, None, None]
            return jax.nn.logsumexp(joint - down[:, None, None], axis=0).ravel(), None

        links = jnp.zeros((side**2, 2, 2, 2)).at[pairs[:, 0], is_downward].set(tables[1])
        return jax.lax.scan(add_site, jnp.zeros(2**side), (tables[0], links))[0][0]

    tables = [jnp.asarray(rng.normal(size=shape)) for shape in [(side**2, 2), (len(pairs), 2, 2)]]
    _compare(f"a {side} × {side} lattice", _plan(pairs, 2).log_sum, by_hand, tables)


def elimination():
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        _sequences(rng)
        _lattice(rng)
        for count in (50, 5000):
            pairs = _pairs(nx.random_labeled_tree(count, seed=0))
            tables = [jnp.asarray(rng.normal(size=shape)) for shape in [(count, 2), (count - 1, 2, 2)]]
            plan, planning = _seconds(lambda pairs=pairs: _plan(pairs, 2))
            _, first = _seconds(_with_gradient(plan.log_sum, tables))
            report(f"first call on a tree of {count:,} sites, s", first, detail=f"planning takes {planning:.2f} s")
    wide = {"a 55 × 55 lattice": _pairs(nx.grid_2d_graph(55, 55)), "1,000 dense sites": np.argwhere(np.tri(1000, k=-1))}
    for name, pairs in wide.items():
        plan, seconds = _seconds(lambda pairs=pairs: _plan(pairs, 2))
        assert plan is None
        report(f"giving up on {name}, s", seconds, most=0.5)
