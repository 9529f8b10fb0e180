import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from ebmjax.engine import objective
from ebmjax.engine.factor import Factor
from ebmjax.engine.reduction import chunk_budget, chunk_size, map_rows
from ebmjax.engine.rows import Rows
from ebmjax.engine.scores import host_meat, meat
from ebmjax.estimators.equations import covariance

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(101, 3)), RNG.poisson(2, 101), RNG.uniform(0.5, 2, 101)
ROWS = Rows({"x": X, "y": Y}, W, W**2)


def weighted_sum(chunk):
    return {"x": chunk.weight @ chunk.data["x"], "n": chunk.weight.sum()}


@pytest.mark.parametrize("chunk", [1, 7, 64, 101, 500, None])
@pytest.mark.parametrize("packed", [False, True])
def test_the_sum_does_not_depend_on_chunks_or_padding(chunk, packed):
    result = jax.jit(lambda rows: rows.reduce(weighted_sum, chunk=chunk))(ROWS.packed(300) if packed else ROWS)
    np.testing.assert_allclose(result["x"], W @ X, rtol=1e-13)
    np.testing.assert_allclose(result["n"], W.sum(), rtol=1e-13)


def test_a_host_loop_gives_the_same_sum():
    pieces = list(ROWS.packed(300).chunks(32))
    assert [len(chunk.weight) for chunk in pieces] == [32] * 4
    np.testing.assert_allclose(sum(weighted_sum(chunk)["x"] for chunk in pieces), W @ X, rtol=1e-13)


def test_long_float32_sums_do_not_drift():
    values = np.full(200_000, 0.1, np.float32)
    total = jax.device_put(Rows(values, values, values)).reduce(lambda chunk: chunk.weight.sum(), chunk=2)
    assert total.dtype == np.float32
    assert float(total) == pytest.approx(values.sum(dtype=float), rel=2e-7)


def test_memory_under_grad_follows_the_chunk_and_not_the_rows():
    def loss(w, x):
        rows = Rows.unweighted(x, float)
        return rows.reduce(lambda chunk: chunk.weight @ jnp.sin(chunk.data[:, None] * w).sum(1))

    n, width = 2**22, 2**12
    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(width), jnp.ones(n)).compile()
    allowed = chunk_budget(output=1) + n  # one chunk's numbers, and a weight for each row
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * allowed < 8 * n * width / 100


def test_wider_rows_get_smaller_chunks():
    rows = Rows.unweighted(jnp.ones(10**5), float)
    sizes = [chunk_size(lambda c, k=k: (c.data[:, None] * jnp.ones(k)).sum(), rows) for k in (10, 10**5, 10**8)]
    assert sizes[0] > sizes[1] > sizes[2] == 1


def test_map_rows_keeps_the_order_across_chunks():
    np.testing.assert_array_equal(map_rows(lambda v: 2 * v, jnp.arange(10_001)), 2 * np.arange(10_001))


def poisson(params, row):
    eta = row["x"] @ params["slope"] + params["base"]
    return row["y"] * eta - jnp.exp(eta)


def test_derivatives_and_sandwich_of_any_row_function_with_pytree_parameters():
    params, design = {"base": 0.5, "slope": jnp.array([0.1, -0.2, 0.3])}, np.column_stack([np.ones(101), X])
    mean = np.exp(design @ [0.5, 0.1, -0.2, 0.3])
    scores, hessian = design * (Y - mean)[:, None], -(design.T * W * mean) @ design
    rows, m = ROWS.packed(), Partial(poisson)
    value, gradient = objective.total_and_gradient(m, params, rows)
    np.testing.assert_allclose(value, W @ (Y * np.log(mean) - mean))
    np.testing.assert_allclose([gradient["base"], *gradient["slope"]], W @ scores)
    np.testing.assert_allclose(objective.total_hessian(m, params, rows), hessian)
    expected_meat = (scores.T * W**2) @ scores
    np.testing.assert_allclose(meat(m, params, rows), expected_meat)
    expected = np.linalg.solve(hessian, np.linalg.solve(hessian, expected_meat).T)
    np.testing.assert_allclose(covariance(hessian, expected_meat), expected)
    bread = Factor.of(-hessian, np.full(4, 1e-6))
    np.testing.assert_allclose(bread.sandwich(expected_meat), expected)
    np.testing.assert_allclose(bread.variances(expected_meat), expected.diagonal())


def test_the_host_product_for_many_parameters_equals_numpys():
    x, w = RNG.normal(size=(2100, 1100)), RNG.uniform(size=2100)
    meat = host_meat(Partial(jnp.dot), jnp.zeros(1100), Rows(x, w, w).packed())
    np.testing.assert_allclose(meat, (x.T * w) @ x, atol=1e-10)


def test_bread_sets_flat_directions_aside():
    basis = np.linalg.qr(RNG.normal(size=(5, 5)))[0]
    hessian = basis * [0, 1, 2, 3, 4] @ basis.T
    bread = Factor.of(hessian, np.full(5, 1e-6))
    np.testing.assert_allclose(bread.inverse, np.linalg.pinv(hessian, rcond=1e-9), atol=1e-12)
    np.testing.assert_allclose(bread.flat_part(basis[:, 0] + basis[:, 1]), basis[:, 0], atol=1e-12)
