"""A user's energy that is not linear in its parameters, through each procedure.

Most are an Ising model of two sites under another parameterisation, so the log odds ratio and Woolf's error are exact.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.estimators.estimator import NAMED
from ebmjax.fitting.procedure import Maximise
from ebmjax.procedures.lasso.penalised import Penalised
from ebmjax.procedures.nodewise import averaged_estimate, averaging_matrix, untie

CELLS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
ALIKE, UNLIKE = np.array([40, 10, 10, 40]), np.array([10, 40, 40, 10])
LOG_ODDS_RATIO, WOOLF = np.log(16), np.sqrt(np.sum(1 / ALIKE))


def two_sites(coupling, start):
    """The coupling is a function of b."""

    def energy(params, x):
        return -params["a"] @ x - coupling(params["b"]) * x[0] * x[1]

    return ebm.Model(energy, {"a": np.zeros(2), "b": start}, [2, 2])


def rectified(b):
    return jnp.maximum(b, 0)


@pytest.mark.slow_except("not finite beside the start")
@pytest.mark.parametrize(
    ("coupling", "start", "estimate", "slope"),
    [
        (jnp.log, 3.0, 16, 1 / 16),
        (jnp.sqrt, 0.001, LOG_ODDS_RATIO**2, 0.5 / LOG_ODDS_RATIO),
        (lambda b: rectified(-b), 0.0, -LOG_ODDS_RATIO, 1),
    ],
    ids=["not finite at zero", "not finite beside the start", "flat beside the start"],
)
def test_nodewise_gives_the_odds_ratio(coupling, start, estimate, slope):
    result = ebm.fit(two_sites(coupling, start), CELLS, "nodewise", counts=ALIKE)
    np.testing.assert_allclose(result.theta, [np.log(1 / 4), np.log(1 / 4), estimate], rtol=1e-6)
    np.testing.assert_allclose(result.se[2], WOOLF / slope, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("coupling", "start"), [(jnp.sqrt, 0.01), (rectified, 0.0)], ids=["not finite", "flat"])
def test_a_nodewise_lasso_finds_both_sites_beside_such_a_start(coupling, start):
    """With a lasso no joint fit comes first, so the sites' parameters are looked for at the start itself."""
    result = ebm.fit(two_sites(coupling, start), CELLS, "nodewise", counts=ALIKE, l1={"b": 0.001})
    found = [*result.theta[:2], coupling(result.theta[2])]
    np.testing.assert_allclose(found, [np.log(1 / 4), np.log(1 / 4), LOG_ODDS_RATIO], atol=0.01)


@pytest.mark.slow
def test_a_penalised_nodewise_fit_looks_for_each_copy_on_both_sides_of_the_start():
    model = two_sites(lambda b: rectified(-b), 0.0)
    result = ebm.fit(model, CELLS, "nodewise", counts=ALIKE, l1={"b": 0.001})
    np.testing.assert_allclose(result.theta, [np.log(1 / 4), np.log(1 / 4), -LOG_ODDS_RATIO], atol=0.01)


@pytest.mark.slow
def test_nodewise_holds_a_threshold_fixed_at_every_site():
    def energy(params, x):
        return -params["a"] @ x - params["b"] * (x.sum() > params["threshold"])

    model = ebm.Model(energy, {"a": np.zeros(2), "b": 0.0, "threshold": 0.5}, [2, 2])
    result = ebm.fit(model, CELLS, "nodewise", counts=ALIKE, fixed={"threshold": 1.5})
    np.testing.assert_allclose(result.theta, [np.log(1 / 4), np.log(1 / 4), LOG_ODDS_RATIO, 1.5], rtol=1e-6)


@pytest.mark.slow
def test_a_nodewise_lasso_refuses_a_dependence_that_it_missed_and_its_advice_works():
    def energy(params, x):
        return -params["a"] * x[0] - rectified(params["a"] - 1) * x[1]

    model, counts = ebm.Model(energy, {"a": 0.0}, [2, 2]), 10 * np.exp(CELLS @ [2.0, 1.0])
    with pytest.raises(ebm.InputError, match="depend on a at the estimate"):
        ebm.fit(model, CELLS, "nodewise", counts=counts, l1=0.01)
    result = ebm.fit(model, CELLS, "nodewise", counts=counts, l1=0.01, init=ebm.fit(model, CELLS, counts=counts))
    assert result.theta == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_nodewise_keeps_its_sites_at_one_maximum():
    """From this start, the sites' own regressions end at opposite signs of b[2]."""

    def energy(params, x):
        return -params["a"] @ x - params["b"] ** 2 @ (x[:-1] * x[1:])

    model, couplings = ebm.Model(energy, {"a": np.zeros(4), "b": np.full(3, 0.05)}, [2] * 4), np.array([1.2, 0.3, 0.8])
    x = np.indices([2] * 4).reshape(4, -1).T
    counts = 500 * np.exp(x @ [-2, 0, -1, 0.5] + (x[:, :-1] * x[:, 1:]) @ couplings)
    np.testing.assert_allclose(ebm.fit(model, x, "nodewise", counts=counts).theta[4:] ** 2, couplings, rtol=1e-6)


@pytest.mark.slow
def test_copies_at_different_maxima_are_refused_and_the_advice_works():
    model = two_sites(jnp.square, 0.5)
    options = {"counts": ALIKE, "l1": {"b": 0.01}}

    class FromOppositeSigns(Penalised):
        """No `init` can give a parameter's copies different starts."""

        def run(self, problem, options, loop):
            untied = replace(untie(problem), theta=np.array([0, 1.0, 0, -1.0]), given=np.ones(4, bool), l1=None)
            copies = Maximise(NAMED["pl"]).run(untied, options, loop)
            return averaged_estimate(problem, untied, copies, averaging_matrix(untied.model.source))

    with pytest.raises(ebm.InputError, match="estimates of b lie at different maxima"):
        ebm.fit(model, CELLS, FromOppositeSigns("nodewise"), **options)
    result = ebm.fit(model, CELLS, "nodewise", init=ebm.fit(model, CELLS, counts=ALIKE), **options)
    assert result.theta[2] ** 2 == pytest.approx(LOG_ODDS_RATIO, abs=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("estimator", ["pl", "ml"])
def test_a_forbidden_state_leaves_no_direction_idle(estimator):
    model = ebm.Model(lambda b, x: jnp.where(x.sum() == 2, jnp.inf, -jnp.exp(b) @ x), np.zeros(2), [2, 2])
    result = ebm.fit(model, CELLS[:3], estimator, counts=[10, 30, 20])
    solution = ebm.solve(model, estimator, model.params, CELLS[:3], counts=[10, 30, 20])
    assert result.converged
    assert solution.converged
    np.testing.assert_allclose([result.theta, solution.theta], [np.log(np.log([2, 3]))] * 2, rtol=1e-6)


@pytest.mark.slow
def test_nodewise_does_not_blame_a_finite_energy():
    with pytest.raises(ebm.InputError, match=r"gradient in b is NaN.*where the energy is 0"):
        ebm.fit(two_sites(jnp.sqrt, 0.5), CELLS, "nodewise", init={"b": 0.0})


@pytest.mark.slow
def test_nodewise_is_singular_where_the_energy_stops_responding():
    with pytest.warns(ebm.FitWarning):
        result = ebm.fit(two_sites(jnp.square, 0.5), CELLS, "nodewise", counts=UNLIKE)
    assert (result.status, np.isnan(result.se).tolist()) == ("singular", [False, False, True])


@pytest.mark.usefixtures("x64")
@pytest.mark.slow_except("with H")
@pytest.mark.parametrize("has_hessian", [True, False], ids=["with H", "without"])
def test_so_is_solve(set_limits, has_hessian):
    set_limits(affordable_hessian_parameters=3 if has_hessian else 0)
    model = two_sites(jnp.square, 0.5)
    statuses = [int(ebm.solve(model, "pl", model.params, CELLS, counts=counts).status) for counts in (ALIKE, UNLIKE)]
    assert statuses == [ebm.Status.CONVERGED, ebm.Status.SINGULAR]


@pytest.mark.slow
def test_simulate_counts_such_fits_as_failed():
    """The log odds ratio is 0.09 with an error of 0.2, so about a third of the tables put b at 0."""
    result = ebm.simulate(two_sites(jnp.square, 0.5), "pl", [0, 0, 0.3], 400, datasets=200)
    assert 0.23 < result.failed.item() / 200 < 0.43
    assert np.nanmin(abs(result.theta[..., 2])) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("coupling", [jnp.square, jnp.sqrt], ids=["square", "root"])
def test_a_path_is_refused_if_no_term_could_enter_and_its_advice_works(coupling):
    model = two_sites(coupling, 1.0)
    with pytest.raises(ebm.InputError, match="starts with b at zero"):
        ebm.fit(model, CELLS, ebm.Lasso(), counts=ALIKE, l1={"b": 1})
    result = ebm.fit(model, CELLS, counts=ALIKE, l1={"b": 0.01})
    assert float(coupling(result.theta[2])) == pytest.approx(LOG_ODDS_RATIO, abs=0.02)
    result = ebm.fit(model, CELLS, ebm.Lasso(), counts=ALIKE, l1={"a[0]": 1})
    assert result.converged
    assert not result.left_out[2]


@pytest.mark.slow
def test_so_is_a_hidden_units_whose_slope_is_that_of_the_fields():
    def energy(params, x):
        return -params["a"] @ x - jnp.logaddexp(0, params["w"] @ x - 2)

    model = ebm.Model(energy, {"a": np.zeros(2), "w": np.ones(2)}, [2, 2])
    with pytest.raises(ebm.InputError, match=r"starts with w\[0\].*w\[1\] at zero"):
        ebm.fit(model, CELLS, ebm.Lasso(), counts=[40, 10, 15, 50], l1={"w": 1})


@pytest.mark.slow
def test_a_table_in_exact_balance_is_not_refused():
    result = ebm.fit(two_sites(jnp.sinh, 0.0), CELLS, ebm.Lasso(), counts=[25] * 4, l1={"b": 1})
    assert (result.status, result.left_out.tolist()) == ("converged", [False, False, True])


def test_errors_under_a_ridge_do_not_depend_on_the_start():
    model = two_sites(jnp.exp, 0.0)
    near, far = (ebm.fit(model, CELLS, counts=ALIKE, l2={"b": 5}, init={"b": b}) for b in (0.0, 3.0))
    np.testing.assert_allclose([far.theta, far.se], [near.theta, near.se], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("conditional", [False, True])
def test_sml_gives_the_errors_of_ml_beside_a_weakly_determined_parameter(conditional):
    """The coupling e^b is half its error from 0. The fields' errors do not depend on how it is parameterised."""

    def energy(params, x, y=1.0):
        return -params["a"] @ x * y - jnp.exp(params["b"]) * x[0] * x[1]

    model = ebm.Model(energy, {"a": np.zeros(2), "b": 0.0}, [2, 2], conditional=conditional)
    x = np.tile(CELLS, (2, 1))
    table = {"counts": np.tile([51, 49, 49, 52], 2), "y": np.repeat([0.9, 1.1], 4) if conditional else None}
    exact = ebm.fit(model, x, "ml", **table)
    for seed in range(3):
        result = ebm.fit(model, x, "sml", seed=seed, **table)
        assert result.converged
        np.testing.assert_allclose(result.se[:2], exact.se[:2], rtol=0.12)
