import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.tree_util import Partial

from ebmjax.engine.minimise import Stage, minimise
from ebmjax.engine.objective import Objective
from ebmjax.engine.rows import Rows
from ebmjax.engine.solvers import LBFGS, Newton
from ebmjax.engine.status import Status

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.parametrize("kind", [Newton, LBFGS])]


def logistic(theta, row):
    x, y = row
    return jax.nn.log_sigmoid((2 * y - 1) * (x @ theta))


@jax.jit
def solve(solver, data, start, max_steps=500, free=True):
    objective = Objective(Partial(logistic), Rows.unweighted(data, float), 0.0, free)
    return minimise(objective, start, (Stage(solver, max_steps),))._replace(optimizer=None)


def datasets(count, rows=200):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, rows, 3))
    return x, (rng.logistic(size=(count, rows)) < x @ [1, -0.5, 0]).astype(float)


def test_under_vmap_each_problem_gets_its_own_answer_and_status(kind):
    x, y = datasets(5)
    y[3] = x[3, :, 0] > 0
    x[4, :, 2] = x[4, :, 1]
    minima = jax.vmap(lambda data: solve(kind(1e-7), data, jnp.zeros(3)))((x, y))
    flat = Status.SINGULAR if kind.forms_hessian else Status.CONVERGED  # L-BFGS never sees the Hessian
    assert minima.status.tolist() == [Status.CONVERGED] * 3 + [Status.UNBOUNDED, flat]
    for i in range(3):
        np.testing.assert_allclose(minima.theta[i], sm.Logit(y[i], x[i]).fit(disp=0).params, atol=1e-6)


def test_a_loose_tolerance_does_not_pass_separated_data(kind):
    (x,), _ = datasets(1)
    assert solve(kind(0.5), (x, (x[:, 0] > 0) * 1.0), jnp.zeros(3)).status == Status.UNBOUNDED


def test_a_saturated_start_is_left(kind):
    (x,), (y,) = datasets(1)
    minimum = solve(kind(1e-7), (x, y), jnp.array([-1000.0, 1000, 500]))
    assert minimum.status == Status.CONVERGED
    np.testing.assert_allclose(minimum.theta, sm.Logit(y, x).fit(disp=0).params, atol=1e-6)


def test_limits_are_reported(kind):
    (x,), (y,) = datasets(1)
    minimum = solve(kind(1e-7), (x, y), jnp.zeros(3), 1)
    assert (minimum.status, minimum.steps) == (Status.MAX_STEPS, 1)
    assert solve(kind(1e-40), (x, y), jnp.zeros(3)).status == Status.STALLED
    assert solve(kind(1e-7), (x * np.nan, y), jnp.zeros(3)).status == Status.STALLED


def test_fixed_entries_stay(kind):
    (x,), (y,) = datasets(1)
    minimum = solve(kind(1e-7), (x, y), jnp.array([0.0, 2, 0]), free=jnp.array([True, False, True]))
    expected = sm.Logit(y, x[:, ::2], offset=2 * x[:, 1]).fit(disp=0).params
    np.testing.assert_allclose(minimum.theta, [expected[0], 2, expected[1]], atol=1e-6)


@pytest.mark.parametrize(
    ("m", "status", "optimum"),
    [
        (lambda t, _: -100 * (t[1] - t[0] ** 2) ** 2 - (1 - t[0]) ** 2, Status.CONVERGED, [1, 1]),
        (lambda t, _: jnp.exp(t[0]) - t[1] ** 2, Status.UNBOUNDED, None),
    ],
)
def test_criteria_that_are_not_concave(kind, m, status, optimum):
    objective = Objective(Partial(m), Rows.unweighted(jnp.zeros(1), float))
    minimum = minimise(objective, jnp.array([-1.2, 2.0]), (Stage(kind(1e-8), 500),))
    assert minimum.status == status
    if optimum:
        np.testing.assert_allclose(minimum.theta, optimum, atol=1e-6)
