"""One model has the same terms, estimate and errors, however its energy is spelled."""

import itertools
import re

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO, BCSR
from jax.scipy.signal import convolve2d

import ebmjax as ebm
from ebmjax.models.shortcuts.derived import interaction_graph
from ebmjax.models.structure import gathering
from ebmjax.models.structure.analysis import Analysis
from ebmjax.models.structure.loops import without_loops
from ebmjax.models.structure.trace import Trace
from ebmjax.runtime.cost import measure, probe

SIDE = 12
D = SIDE**2
A = nx.to_numpy_array(nx.grid_2d_graph(SIDE, SIDE))
FIRST, SECOND = np.nonzero(np.triu(A))
CROSS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0.0]])
IS_INSIDE = np.arange(SIDE) > 0


def hot(x):
    return jax.nn.one_hot(x.astype(int), 3)


def by_rolling(p, x):
    image = x.reshape(SIDE, SIDE)
    return (image * (jnp.roll(image, 1, 0) * IS_INSIDE[:, None] + jnp.roll(image, 1, 1) * IS_INSIDE)).sum()


def box_filter(image, box):
    return lax.reduce_window(image, 0.0, lax.add, box, (1, 1), "SAME")


SPELLINGS = {
    "x[i] @ x[j]": lambda p, x: x[FIRST] @ x[SECOND],
    "x @ A @ x": lambda p, x: x @ A @ x,
    "outer": lambda p, x: (A * jnp.outer(x, x)).sum(),
    "einsum": lambda p, x: jnp.einsum("i,ij,j", x, A, x),
    "a local field": lambda p, x: x @ (p[0] - A @ x),
    "spins": lambda p, x: ((2 * x - 1) * (A @ (2 * x - 1))).sum(),
    "masked weights": lambda p, x: x @ (jnp.outer(p, p) * A) @ x,
    "scattered weights": lambda p, x: x @ jnp.zeros((D, D)).at[FIRST, SECOND].set(p[FIRST]) @ x,
    "triu": lambda p, x: x @ jnp.triu(p[0] * A) @ x,
    "vdot": lambda p, x: jnp.vdot(A, jnp.outer(x, x)),
    "Laplacian": lambda p, x: x.T @ (np.diag(A.sum(axis=1)) - A) @ x,
    "mean of neighbors": lambda p, x: x @ (A @ x / A.sum(axis=1)),
    "integers": lambda p, x: p[0] * (x.astype(int) @ A.astype(int) @ x.astype(int)),
    "where x": lambda p, x: jnp.where(x == 1, A @ x, 0).sum(),
    "where A": lambda p, x: jnp.where(A > 0, (x[:, None] - x) ** 2 / A.clip(0.5), 0).sum(),
    "and": lambda p, x: p[0] * ((A > 0) & (x[:, None] == x)).sum(),
    "boolean index": lambda p, x: jnp.outer(x, x)[A > 0].sum(),
    "segment_sum": lambda p, x: x @ jax.ops.segment_sum(x[SECOND], FIRST, D),
    "BCOO": lambda p, x: x @ (p[0] * PADDED) @ x,
    "BCSR": lambda p, x: x @ (BY_ROWS @ x),
    "trace": lambda p, x: jnp.trace(hot(x).T @ A @ hot(x)),
    "Gram matrix": lambda p, x: (A * (hot(x) @ hot(x).T)).sum(),
    "table": lambda p, x: jnp.einsum("ia,ij,jb,ab", hot(x), A, hot(x), p[:9].reshape(3, 3)),
    "cross": lambda p, x: x @ convolve2d(x.reshape(SIDE, SIDE), CROSS, mode="same").ravel(),
    "box filters": lambda p, x: x @ sum(box_filter(x.reshape(SIDE, SIDE), box) for box in [(3, 1), (1, 3)]).ravel(),
    "masked rolls": by_rolling,
    "scan": lambda p, x: lax.scan(lambda total, edge: (total + x[edge[0]] * x[edge[1]], None), 0.0, (FIRST, SECOND))[0],
    "fori_loop": lambda p, x: lax.fori_loop(0, D, lambda k, total: total + x[k] * (jnp.asarray(A)[k] @ x), 0.0),
    "statistics": lambda p, x: jnp.stack([x.sum(), x @ A @ x, x[FIRST] @ x[SECOND]]) @ p[:3],
    "a term that is switched off": lambda p, x: x @ A @ x + 0 * jnp.sort(x) @ p,
}
PADDED = BCOO.fromdense(A.astype(np.float32), nse=int(A.sum()) + 3)
BY_ROWS = BCSR.fromdense(A.astype(np.float32))


def analysed(energy, p, x):
    """The analysis, once its rewritten trace is seen to have the energy's own value and gradient."""
    original = Trace(jax.make_jaxpr(energy)(p, x))
    analysis = Analysis(without_loops(original, original.inputs[1:]), 1, 3)
    trace = analysis.trace

    def rewritten(*inputs):
        return trace.evaluate(trace.outputs, dict(zip(trace.inputs, inputs, strict=True)))[0]

    ours, theirs = jax.jit(lambda p, x: [jax.value_and_grad(each)(p, x) for each in (rewritten, energy)])(p, x)
    np.testing.assert_allclose(np.append(*ours), np.append(*theirs), rtol=1e-10, atol=1e-10, equal_nan=False)
    return analysis


def sharing_a_term(analysis):
    supports = [analysis.varying[variable].support for variable in (analysis.x, *analysis.terms)]
    return sum((support.T @ support).toarray() for support in supports) > 0


def random_arguments(sites, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=sites), rng.integers(0, 3, sites).astype(float)


QUICK = ["x[i] @ x[j]", "x @ A @ x", "outer", "masked weights", "trace", "cross"]


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in SPELLINGS])
def test_every_spelling_has_the_graph_itself_and_forms_no_dense_matrix(name, x64):
    analysis = analysed(SPELLINGS[name], *random_arguments(D))
    np.testing.assert_array_equal(sharing_a_term(analysis), A + np.eye(D))
    assert max(value.aval.size for value in [*analysis.trace.source, *analysis.trace.constants]) < D**2 / 4


def test_a_hub_and_an_island_keep_their_own_edges(x64):
    star = nx.to_numpy_array(nx.disjoint_union(nx.star_graph(50), nx.empty_graph(1)))
    degree = star.sum(axis=1)

    def energy(p, x):
        return (p * x) @ jnp.where(degree > 0, star @ x / degree, 0)

    p, x = random_arguments(52)
    np.testing.assert_array_equal(sharing_a_term(analysed(energy, p, x)), star + np.eye(52))


@pytest.mark.parametrize(("bend", "reach"), [(jnp.positive, 1), (jnp.tanh, 2)])
def test_a_cropped_ring_is_a_chain(bend, reach, x64):
    def energy(p, x):
        return bend(p * x * (jnp.roll(x, 1) + jnp.roll(x, -1)))[1:-1].sum()

    distance = abs(np.arange(12) - np.arange(12)[:, None])
    np.testing.assert_array_equal(sharing_a_term(analysed(energy, *random_arguments(12))), distance <= reach)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("outer", [lambda z, x: z * x[: len(z)], lambda z, x: jnp.tanh(z)], ids=["product", "tanh"])
def test_a_convolution_of_any_geometry_depends_on_the_sites_that_its_derivative_shows(seed, outer, x64):
    rng = np.random.default_rng(seed)
    groups = 1 + seed % 2
    mask = np.broadcast_to(rng.permutation([0, 0, 1, 1, 1, 1]).reshape(2, 3, 1, 1), (2, 3, 2 // groups, 2))
    geometry = (rng.integers(2, 4, 2), rng.integers(-1, 3, (2, 2)).tolist(), *rng.integers(1, 3, (2, 2)).tolist())

    def entries(p, x):
        kernel = p[: mask.size].reshape(mask.shape) * mask
        image = x.reshape(2, 6, 6, 2)
        convolved = lax.conv_general_dilated(image, kernel, *geometry, ("NHWC", "HWIO", "NHWC"), groups)
        return outer(convolved.ravel()[:D], x).sum()

    p, x = random_arguments(D, seed)
    interacts = jax.jit(jax.hessian(entries, argnums=1))(p, x / 10 + 0.1) != 0
    assert sharing_a_term(analysed(entries, p, x))[interacts].all()


@pytest.mark.parametrize(
    ("energy", "shape", "expected"),
    [
        (lambda w, x: x @ w @ x, (40, 40), "a quadratic form"),
        (lambda w, x: x @ jnp.triu(w, 1) @ x, (40, 40), "a quadratic form"),
        (lambda w, x: (x @ w) @ (x @ w), (40, 2), "a quadratic form"),
        (lambda w, x: jnp.tanh(x @ (w * np.tri(40, 3, -5))).sum(), (40, 3), "functions of 3 sums"),
    ],
)
@pytest.mark.slow
def test_parameters_that_start_at_zero_keep_their_dense_routes(energy, shape, expected):
    assert expected in ebm.Model(energy, np.zeros(shape), [2] * 40).structure


def test_an_infinite_factor_is_not_multiplied_out(x64):
    def energy(p, x):
        return (jnp.where(x == 2, jnp.inf, p * x) * (1 + jnp.roll(x, 1) + jnp.roll(x, 2))).sum()

    trace = Analysis(Trace(jax.make_jaxpr(energy)(np.ones(8), np.ones(8))), 1, 3).trace
    inputs = dict(zip(trace.inputs, [np.ones(8), 2 * np.eye(8)[0]], strict=True))
    assert trace.evaluate(trace.outputs, inputs) == [np.inf]


def test_a_constant_that_gains_an_edge_gives_a_new_graph(x64):
    ring = np.roll(np.eye(30), 1, axis=1)
    model = ebm.Model(lambda p, x: p * x @ ring @ x, 0.0, [2] * 30)
    before = model.definition.frozen(None)
    ring[0, 15] = 1
    assert interaction_graph(model.definition.frozen(None), None)[0, 15]
    assert not interaction_graph(before, None)[0, 15]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sparse_potts_model_with_covariates_has_the_ratios_of_the_plain_energy(dtype, x64):
    ring = np.roll(np.eye(24), 1, axis=1).astype(dtype)
    sizes = [2, 3] * 12

    def energy(p, x, y):
        z = jax.nn.one_hot(x.astype(int), 3, dtype=x.dtype)
        return jnp.einsum("ia,ij,jb,ab", z, ring * y, z, p) + x @ jnp.where(y > 0, ring @ x, 0)

    rng = np.random.default_rng(0)
    p, y = rng.normal(size=(3, 3)).astype(dtype), rng.normal(size=(5, 24)).astype(dtype)
    x = rng.integers(0, sizes, (5, 24))
    derived, plain = (ebm.Model(energy, p, sizes, conditional=True, derive=derive) for derive in (True, False))
    np.testing.assert_allclose(*(ebm.ratio(model, "pl", p, x, y) for model in (derived, plain)), atol=1e-5)
    assert "2 sites" in derived.structure or "two sites" in derived.structure


@pytest.mark.slow
def test_the_comparison_still_guards_an_energy_with_a_large_matrix(monkeypatch):
    ring = np.roll(np.eye(1024), 1, axis=1)

    def structure():
        return ebm.Model(lambda p, x: p * (x @ ring @ x), 0.0, [2] * 1024).structure

    assert "local terms of up to 2 sites" in structure()
    monkeypatch.setattr(gathering, "_multiplied", lambda factors, dtype, first, *others: first / 2)
    assert "could not be confirmed" in structure()


@pytest.mark.slow
def test_spellings_and_the_built_in_model_give_the_estimate_and_errors_of_a_logistic_regression():
    import statsmodels.api as sm  # `make newest` collects this file without it

    z = np.random.default_rng(0).integers(0, 2, D)
    design = sm.add_constant(A @ z)
    logit = sm.Logit(z, design).fit(disp=0)
    scores = design * (z - logit.predict())[:, None]
    errors = np.sqrt(np.diag(logit.cov_params() @ scores.T @ (A + np.eye(D)) @ scores @ logit.cov_params()))
    models = [
        ebm.Model(lambda p, x: -p[0] * x.sum() - p[1] * x @ A @ x / 2, np.zeros(2), [2] * D),
        ebm.Ising(D, graph=A, tied=True),
    ]
    for fit in map(ebm.fit, models, itertools.repeat(z[None])):
        np.testing.assert_allclose([fit.theta, fit.se], [logit.params, errors], atol=1e-6)
        # Random signs that were this image's own bits made the scale grow as D, and a large map look singular.
        assert fit.recipe.problem.scale.logit_scale[0] < 4 * SIDE


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_a_sparse_product_costs_its_stored_entries(kind):
    matrix = kind.fromdense(A.astype(np.float32))
    traced = jax.make_jaxpr(jax.vmap(lambda x: matrix @ x))(probe(np.zeros((1, D), np.float32)))
    assert A.sum() <= measure(traced).memory <= 2 * A.sum()
    structure = ebm.Model(lambda p, x: p * x @ (matrix @ x), 0.0, [2] * D).structure
    assert int(re.search(r"costs about (\d+)", structure)[1]) < 10


def test_a_window_with_strides_gaps_and_uneven_padding_keeps_its_value():
    def pooled(p, x):
        sums = lax.reduce_window(x.reshape(SIDE, SIDE), 0.0, lax.add, (2, 3), (3, 2), [(1, 0), (2, 1)], (2, 1), (1, 2))
        return jnp.sin(sums.ravel() * p[: sums.size]).sum()

    rng = np.random.default_rng(0)
    analysis = analysed(pooled, rng.normal(size=D), rng.integers(0, 3, D) * 1.0)
    assert not any(equation.primitive.name == "reduce_window_sum" for equation in analysis.trace.equations)
