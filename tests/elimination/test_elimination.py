"""Variable elimination against enumeration in NumPy, and against recursions written by hand on large graphs."""

from itertools import combinations

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from scipy import special, stats

from ebmjax.elimination import plan_elimination

pytestmark = pytest.mark.usefixtures("x64")


def edges(graph):
    return np.array(nx.convert_node_labels_to_integers(graph).edges)


def chain(length):
    return np.column_stack([np.arange(length - 1), np.arange(1, length)])


def random_graph(seed):
    """Sizes and scopes. Scopes may repeat, or name a site twice, and some sites may be in none."""
    rng = np.random.default_rng(seed)
    count = rng.integers(5, 9)
    sizes = rng.integers(2, 5, count) if seed % 2 else np.full(count, 2)
    shapes = [(1, 0), (3, 1), (rng.integers(3, 10), 2), (rng.integers(3), 3), (2, 2)]
    return sizes, [rng.integers(0, count, shape) for shape in shapes]


def random_tables(rng, sizes, scopes, forbidden=0.0):
    """Energies, which are NaN at the states that a site lacks. No entry of the state of all zeros is forbidden."""
    tables = []
    for scope in scopes:
        table = rng.normal(size=(len(scope), *[max(sizes)] * scope.shape[1]))
        states = np.indices(table.shape)
        table[(rng.random(table.shape) < forbidden) & states[1:].any(axis=0)] = np.inf
        for axis in range(scope.shape[1]):
            table[states[axis + 1] >= np.asarray(sizes)[scope[states[0], axis]]] = np.nan
        tables.append(table)
    return tables


def entries(scopes, tables, x):
    """Where each factor's entry at the states x [n, D] lies in the flattened tables, [n, factors]."""
    starts = np.cumsum([0, *(table.size for table in tables)])
    places = [
        start + np.arange(table.size).reshape(table.shape)[np.arange(len(scope)), *np.moveaxis(x[:, scope], 2, 0)]
        for start, scope, table in zip(starts, scopes, tables, strict=False)
    ]
    return np.hstack([np.broadcast_to(place, (len(x), place.shape[-1])) for place in places])


def flat(tables):
    return np.concatenate([table.ravel() for table in tables])


def energies(scopes, tables, x):
    return flat(tables)[entries(scopes, tables, x)].sum(axis=1)


def all_states(sizes, clamp):
    x = np.indices(sizes).reshape(len(sizes), -1).T
    return x[((clamp < 0) | (x == clamp)).all(axis=1)]


def assert_equals_enumeration(sizes, scopes, seed):
    """The tables are linear in four parameters, so that the Hessian is a covariance of four statistics."""
    rng = np.random.default_rng(seed)
    plan = plan_elimination(scopes, sizes, 2**20)
    slopes = [rng.normal(size=(*table.shape, 4)) for table in random_tables(rng, sizes, scopes)]

    @jax.jit
    def answers(tables, clamp):
        def log_sum(theta):
            return plan.log_sum([table + slope @ theta for table, slope in zip(tables, slopes, strict=True)], clamp)

        value, gradient = jax.value_and_grad(plan.log_sum)(tables, clamp)
        hessian = jax.hessian(log_sum)(jnp.zeros(4))
        return value, gradient, hessian, plan.marginals(tables, clamp), plan.most_probable(tables, clamp)

    for forbidden, clamped in [(0, 0), (0, 0.4), (0.3, 0), (0.1, 0.3), (0.6, 0.8)]:
        tables = random_tables(rng, sizes, scopes, forbidden)
        clamp = np.where(rng.random(len(sizes)) < clamped, rng.integers(0, sizes), -1)
        value, gradient, hessian, marginals, best = answers(tables, clamp)
        x = all_states(sizes, clamp)
        energy = energies(scopes, tables, x)
        if np.isinf(energy).all():
            assert value == -np.inf
            assert not flat(gradient).any()
            assert not hessian.any()
            assert np.isnan(marginals).all()
            assert (best == -1).all()
            continue
        p = special.softmax(-energy)
        places = entries(scopes, tables, x)
        counts = np.bincount(places.ravel(), np.repeat(p, places.shape[1]), len(flat(tables)))
        statistics = flat(slopes).reshape(-1, 4)[places].sum(axis=1)
        centred = statistics - p @ statistics
        exact = {"atol": 1e-10, "rtol": 0}
        np.testing.assert_allclose(value, special.logsumexp(-energy), **exact)
        np.testing.assert_allclose(flat(gradient), -counts, **exact)
        np.testing.assert_allclose(hessian, centred.T * p @ centred, **exact)
        np.testing.assert_allclose(marginals, np.tensordot(p, np.eye(max(sizes))[x], 1), **exact)
        np.testing.assert_array_equal(best, x[energy.argmin()])
    return plan


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_equals_enumeration(seed):
    assert_equals_enumeration(*random_graph(seed), seed)


SHAPES = {
    "chain": ([3] * 6, [np.arange(6)[:, None], chain(6)]),
    "tree": ([2] * 15, [edges(nx.balanced_tree(2, 3))]),
    "lattice": ([2] * 12, [edges(nx.grid_2d_graph(3, 4))]),
    "no pairs": ([2, 1, 3], [np.array([[2], [0], [2]]), np.zeros((0, 2), int)]),
}


@pytest.mark.slow_except("chain")
@pytest.mark.parametrize("name", SHAPES)
def test_a_regular_graph_equals_enumeration(name):
    assert_equals_enumeration(*SHAPES[name], 0)


@pytest.mark.slow
def test_messages_cross_stages(set_limits):
    set_limits(stage_cells=0)
    plan = assert_equals_enumeration([2, 3, 2, 2, 4, 2, 3, 2, 2], [edges(nx.lollipop_graph(5, 4))], 0)
    assert len(plan.stages) > 2


def test_draws_follow_the_distribution_and_are_independent(set_limits):
    set_limits(stage_cells=0)
    sizes = [2, 3, 2, 2, 3, 2]
    scopes = [np.array([[0, 1], [2, 1], [1, 3], [4, 3], [4, 1], [5, 3]])]
    tables = [table / 2 for table in random_tables(np.random.default_rng(0), sizes, scopes, 0.1)]
    clamp = np.array([-1, -1, -1, -1, -1, 0])
    draws = np.asarray(plan_elimination(scopes, sizes, 1e4).draws(tables, jax.random.key(0), 100_000, clamp))
    x = all_states(sizes, clamp)
    p = special.softmax(-energies(scopes, tables, x))
    counts = np.bincount(np.ravel_multi_index(draws.T, sizes), minlength=np.prod(sizes))[
        np.ravel_multi_index(x.T, sizes)
    ]
    assert counts[p > 0].sum() == len(draws)
    assert stats.chisquare(counts[p > 0], len(draws) * p[p > 0]).pvalue > 0.01
    assert stats.chi2_contingency(stats.contingency.crosstab(draws[::2, 1], draws[1::2, 1]).count).pvalue > 0.01


def test_tied_states_give_one_consistent_maximiser():
    """Every marginal of an antiferromagnet is a tie, and only two colourings have the least energy."""
    pairs = edges(nx.grid_2d_graph(4, 4))
    best = plan_elimination([pairs], [2] * 16, 1e5).most_probable([np.tile(np.eye(2), (len(pairs), 1, 1))])
    assert (best[pairs[:, 0]] != best[pairs[:, 1]]).all()


def test_clamps_are_mapped_over_and_an_impossible_one_spoils_no_other():
    plan = plan_elimination([chain(3)], [2, 2, 3], 1e3)
    tables = [np.tile(np.where(np.eye(3), 0, np.inf), (2, 1, 1))]  # neighbors must agree
    clamps = np.array([[-1, -1, -1], [1, -1, -1], [0, -1, 1], [2, -1, -1]])
    log_sums = jax.vmap(lambda clamp: plan.log_sum(tables, clamp))(clamps)
    np.testing.assert_allclose(log_sums, [np.log(2), 0, -np.inf, -np.inf])
    draws = jax.vmap(lambda clamp: plan.draws(tables, jax.random.key(0), 2, clamp))(clamps)
    assert (draws[1] == 1).all()
    assert (draws[2:] == -1).all()
    assert np.isnan(plan.log_sum([tables[0] * np.nan]))


def test_float32_is_accurate_on_a_long_chain():
    length = 5000
    table = (40 + np.random.default_rng(0).normal(size=(length - 1, 3, 3))).astype(np.float32)
    forward = np.zeros((length, 3))
    backward = np.zeros((length, 3))
    for t in range(length - 1):
        forward[t + 1] = np.logaddexp.reduce(forward[t, :, None] - table[t], axis=0)
        backward[-t - 2] = np.logaddexp.reduce(backward[-t - 1] - table[-t - 1], axis=1)
    plan = plan_elimination([chain(length)], [3] * length, 1e6)
    with jax.enable_x64(False):
        log_sum = np.asarray(plan.log_sum([table]))
        marginals = np.asarray(plan.marginals([table]))
        # Adding a constant to every energy changes no probability, so the curvature in it is zero.
        curvature = float(jax.hessian(lambda shift: plan.log_sum([table + shift]))(0.0))
    assert log_sum.dtype == np.float32
    np.testing.assert_allclose(log_sum, special.logsumexp(forward[-1]), rtol=1e-6)
    np.testing.assert_allclose(marginals, special.softmax(forward + backward, axis=1), atol=1e-5)
    assert abs(curvature) < 1e-2


def test_a_lattice_with_shuffled_sites_equals_its_transfer_matrix():
    side = 10
    rng = np.random.default_rng(0)
    pairs = rng.permutation(side**2)[edges(nx.grid_2d_graph(side, side))]
    plan = plan_elimination([pairs], [2] * side**2, 2**20)
    rows = 1 - 2 * all_states([2] * side, np.full(side, -1))
    within = np.exp(0.4 * (rows[:, 1:] * rows[:, :-1]).sum(axis=1))
    between = np.exp(0.4 * rows @ rows.T)
    weights = within
    for _ in range(side - 1):
        weights = weights @ between * within
    table = np.tile(-0.4 * np.outer([1, -1], [1, -1]), (len(pairs), 1, 1))
    np.testing.assert_allclose(plan.log_sum([table]), np.log(weights.sum()), atol=1e-10, rtol=0)


FAMILIES = {
    "chain": nx.path_graph,
    "ring": nx.cycle_graph,
    "star": nx.star_graph,
    "tree": lambda n: nx.full_rary_tree(2, n),
    "strip": lambda n: nx.grid_2d_graph(3, n // 3),
    "forest": lambda n: nx.disjoint_union_all([nx.star_graph(3)] * (n // 4)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_program_does_not_grow_with_the_graph(family):
    def lines(count):
        pairs = edges(FAMILIES[family](count))
        plan = plan_elimination([pairs], [2] * (pairs.max() + 1), 200 * count)
        return str(jax.make_jaxpr(plan.log_sum)([np.zeros((len(pairs), 2, 2))])).count(" = ")

    assert lines(3000) <= 1.1 * lines(60)


def test_one_large_clique_does_not_pad_a_long_tail():
    plan = plan_elimination([edges(nx.lollipop_graph(12, 2000))], [2] * 2012, 2**24)
    assert plan.cells < 2000 * 2**12 / 20


@pytest.mark.parametrize("side", [55, 100])
def test_a_wide_graph_has_no_plan(side):
    assert plan_elimination([edges(nx.grid_2d_graph(side, side))], [2] * side**2, 2**24) is None
    assert plan_elimination([np.array(list(combinations(range(side), 2)))], [2] * side, 2**24) is None


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="sites from 0 to 1"):
        plan_elimination([chain(3)], [2, 2], 100)
    plan = plan_elimination([chain(3)], [2, 2, 3], 100)
    with pytest.raises(ValueError, match=r"shapes \[\(2, 3, 3\)\]"):
        plan.log_sum([np.zeros((2, 2, 2))])
    with pytest.raises(ValueError, match="each of 3 sites"):
        plan.log_sum([np.zeros((2, 3, 3))], np.array([0]))
