"""The nodewise lasso's Newton solver, against its optimality conditions, the gradient solver, and separate fits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import ebmjax as ebm
from ebmjax.engine.loops import HostLoop
from ebmjax.engine.rows import Rows
from ebmjax.engine.status import Status
from ebmjax.fitting.options import Options
from ebmjax.inference.resampling_schemes import with_replacement
from ebmjax.procedures.lasso.problem import LassoProblem
from ebmjax.procedures.lasso.regressions import site_expansion
from ebmjax.procedures.lasso.solution import solve_lasso
from ebmjax.runtime.precision import precision

SIZES = [2, 2, 2, 5, 3]
MODEL = ebm.Ordinal(SIZES)
NODEWISE = ebm.Lasso("nodewise")


def answers(rows, seed=0):
    """Correlated answers in which every level occurs. The fourth item's top level occurs once."""
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=(rows, 1)) * [1, 0.3, 1, 1, 0.5] + rng.normal(size=(rows, 5))
    cuts = [[0], [1], [-1], [-1, 0, 1], [-0.5, 1]]
    x = np.column_stack([np.searchsorted(own, column) for own, column in zip(cuts, trait.T, strict=True)])
    x[:5] = np.arange(5)[:, None] % SIZES
    return x


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def backend(request):
    """Take the route of either kind of device, whichever this is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: request.param)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("site", [0, 3, 4])
def test_the_hand_written_derivatives_are_those_of_the_log_likelihood(site):
    rng = np.random.default_rng(1)
    predictors = np.column_stack([answers(20), rng.normal(size=20)])
    weight = rng.exponential(size=20)
    field_count = max(SIZES) - 1
    theta = rng.normal(0, 0.5, field_count + predictors.shape[1])

    def loss(theta):
        fields = jnp.append(0, theta[: SIZES[site] - 1])
        logits = fields + jnp.outer(predictors @ theta[field_count:], np.arange(SIZES[site]))
        return -weight @ jax.nn.log_softmax(logits)[np.arange(20), predictors[:, site].astype(int)]

    with precision(np.dtype(float)):
        by_hand = jax.jit(site_expansion)(Rows(predictors, weight, weight), site, SIZES[site] - 1, theta)
        expected = jax.jit(lambda theta: (loss(theta), jax.grad(loss)(theta), jax.hessian(loss)(theta)))(theta)
    for actual, wanted in zip(by_hand, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-10, atol=1e-12)


def worst_violation(x, counts, copies, strength, ridge):
    """How far the regressions are from optimal. Each site's copies are its fields, then its slopes on the others."""
    worst = 0
    ends = np.cumsum([size - 1 + len(SIZES) - 1 for size in SIZES])
    for site, own in enumerate(np.split(np.arange(ends[-1]), ends[:-1])):
        theta = copies[own]
        fields, slopes = np.split(theta, [SIZES[site] - 1])
        others = np.delete(x, site, axis=1)
        states = np.arange(SIZES[site])
        p = softmax(np.append(0, fields) + np.outer(others @ slopes, states), axis=1)
        residuals = counts[:, None] * ((x[:, [site]] == states) - p)
        pull = np.append(residuals.sum(axis=0)[1:], residuals @ states @ others) - 2 * ridge[own] * theta
        violations = np.where(theta == 0, abs(pull) - strength[own], abs(pull - strength[own] * np.sign(theta)))
        worst = max(worst, violations.max())
    return worst


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("case", ["plain", "12 rows", "unequal counts", "copied columns", "constant column"])
def test_each_regression_meets_its_optimality_conditions(backend, dtype, case):
    x = answers(60)
    counts = np.ones(60)
    l2 = 0
    if case == "copied columns":
        x[:, 1] = x[:, 0]
        x[:, 2] = 1 - x[:, 0]
    if case == "12 rows":
        counts[12:] = 0
    if case == "unequal counts":
        counts = np.rint(10 ** np.linspace(0, 4, 60))
    if case == "constant column":
        counts = 1.0 * x[:, 2]
        l2 = np.full(MODEL.size, 0.1)  # which keeps the column's field finite
    problem = ebm.fit(MODEL, x, ebm.Lasso("nodewise", select=None), l1=1e6, l2=l2, dtype=dtype).recipe.problem
    problem = replace(problem, table=problem.table.recounted(counts))
    with precision(problem.dtype):
        lasso = LassoProblem(problem, None, HostLoop())
        assert lasso.regressions
        sizes = []
        for fraction in (0.1, 0.01, 0.0001):
            strength = lasso.penalised * fraction * counts.sum()
            minimum = solve_lasso(lasso, strength, lasso.start, Options(None, None, None, False))
            assert minimum.status == Status.CONVERGED
            violation = worst_violation(x, counts, minimum.theta, strength, lasso.problem.ridge)
            assert violation < counts.sum() * (1e-7 if dtype == "float64" else 2e-5)
            sizes.append(np.count_nonzero(minimum.theta))
    assert sizes[0] < sizes[-1]


@pytest.mark.parametrize(
    ("lasso", "options"),
    [
        (NODEWISE, {}),
        (NODEWISE, {"weights": np.linspace(0.2, 3, 400), "l2": 2}),
        (ebm.Lasso("nodewise", rule="or", refit=True), {"fixed": {"x0:x1": 0.3, "x3=1": -0.2}}),
        (ebm.Lasso("nodewise", select="cv-1se", folds=3, penalties=12), {"l2": np.full(MODEL.size, 0.1)}),
    ],
    ids=["plain", "weights and ridge", "fixed and refitted", "cross-validated"],
)
def test_newton_steps_and_gradient_steps_select_the_same_network(set_limits, lasso, options):
    x = answers(400)
    newton = ebm.fit(MODEL, x, lasso, **options)
    set_limits(regression_parameters=0, lasso_path_tolerance=0)  # an exact reference
    gradient = ebm.fit(MODEL, x, lasso, **options)
    assert 0 < newton.left_out.sum() < 10
    assert newton.left_out.tolist() == gradient.left_out.tolist()
    assert newton.path.chosen.tolist() == gradient.path.chosen.tolist()
    assert newton.theta == pytest.approx(gradient.theta, abs=1e-5)
    assert newton.se == pytest.approx(gradient.se, abs=1e-5, nan_ok=True)


def resampled(fit, count):
    draw = with_replacement(fit.recipe.problem.table)
    rng = np.random.default_rng(0)
    return [draw(rng) for _ in range(count)]


class InFours(ebm.Lasso):
    def batch_size(self, problem, mesh):
        return 4


@pytest.mark.slow_except("cpu-refit")
@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
@pytest.mark.parametrize(
    "lasso", [InFours("nodewise"), InFours("nodewise", rule="or", refit=True)], ids=["shrunken", "refit"]
)
def test_resamples_in_a_batch_are_fitted_as_they_are_alone(backend, lasso):
    x = answers(200)
    fit = ebm.fit(MODEL, x, lasso)
    result = ebm.bootstrap(fit, resamples=10)
    all_counts = resampled(fit, 10)
    assert 0 < sum(not counts[4] for counts in all_counts) < 9
    for draw, status, counts in zip(result.draws, result.statuses, all_counts, strict=True):
        counts = counts + 0.01 * (np.arange(len(counts)) == 4) * (not counts[4])  # a trace of a rare level that is lost
        alone = ebm.fit(MODEL, x, lasso, counts=counts)
        assert status == alone.status
        edges = slice(-len(MODEL.pairs), None) if counts[4] < 1 else slice(None)
        assert not alone.converged or draw[edges] == pytest.approx(alone.theta[edges], abs=1e-6)


@pytest.mark.slow
def test_a_table_that_raises_does_not_spoil_its_batch():
    fit = ebm.fit("ising", answers(200)[:, :3], NODEWISE)
    expected = ebm.bootstrap(fit, resamples=12).draws
    spoiled = resampled(fit, 12)[3]

    class Raising(ebm.Lasso):
        def point_estimates(self, problem, tables, *rest):
            if any(np.array_equal(table.counts, spoiled[spoiled > 0]) for table in tables):
                raise ebm.InputError("The criterion is not finite.")
            return super().point_estimates(problem, tables, *rest)

    result = ebm.bootstrap(ebm.fit("ising", answers(200)[:, :3], Raising("nodewise")), resamples=12)
    assert np.flatnonzero(result.statuses != "converged").tolist() == [3]
    assert np.delete(result.draws, 3, axis=0) == pytest.approx(np.delete(expected, 3, axis=0))


def test_too_few_steps_are_reported():
    with pytest.warns(ebm.FitWarning):
        fit = ebm.fit(MODEL, answers(200), ebm.Lasso("nodewise", select=None), l1=1, max_steps=1)
    assert fit.status == "max_steps"
