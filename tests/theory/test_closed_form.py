import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.estimators.estimator import NAMED
from ebmjax.estimators.transfers import series_transfer
from ebmjax.theory import long_form, well_specified_form
from tests import oracle
from tests.zoo import ZOO, Y

nb = ebm.neighborhoods


def every_estimator(model):
    d = len(model.sizes)
    designed = ebm.Transfer.from_log_odds(series_transfer, np.array([2.0, 0.3, -0.2]))
    mixed = nb.sets([np.eye(d), [[0] * d, [1] * d]]) + nb.blocks([[0, 1], [2]]) + nb.chains([[0, 2]])
    return {
        **NAMED,
        "power": ebm.power(-1.5),
        "designed": ebm.Estimator(nb.flips(), designed),
        "ball": ebm.Estimator(nb.hamming_ball(2), lambda r: jnp.sqrt(r)),
        "mixed": ebm.Estimator(mixed, [jnp.log, NAMED["rm"].transfer, jnp.sin, jnp.log, jnp.log]),
        "custom": ebm.contrastive(nb.custom(lambda x: (jnp.stack([0 * x, x, 0 * x + 1])[None], jnp.ones((1, 3))))),
        **({"swaps": ebm.contrastive(nb.transpositions())} if len(set(model.sizes)) == 1 else {}),
    }


def pairings():
    """Each model with a rotating estimator and the RBM with the named ones, or with EBMJAX_FULL_CONTRACT every pair."""
    for k, (name, case) in enumerate(ZOO.items()):
        labels = list(every_estimator(case.model))
        few = {labels[(k + 6) % len(labels)], *(["ml", "pl", "rm", "gsm", "mpf"] if name == "rbm" else [])}
        yield from ((name, e) for e in labels if e in few or os.environ.get("EBMJAX_FULL_CONTRACT"))


def rows_for(model):
    x = np.random.default_rng(0).integers(0, model.sizes, (6, len(model.sizes)))
    x[:2] = np.eye(len(model.sizes))[0], np.zeros(len(model.sizes))
    return x, np.tile(Y, (2, 1)) if model.conditional else None


@pytest.mark.slow_except("rbm-rm")
@pytest.mark.parametrize(("name", "estimator"), list(pairings()))
def test_the_closed_form_equals_autodiff(name, estimator):
    case = ZOO[name]
    check = ebm.check_derivatives(
        case.model, every_estimator(case.model)[estimator], case.params, *rows_for(case.model)
    )
    assert check.score_error < 1e-10 and check.hessian_error < 1e-10 and check.passed
    assert abs(check.hessian).max() > 1e-3 or (name, estimator) == ("tied ising", "swaps")  # swaps keep its energy


def test_the_closed_form_equals_differences_of_plain_numpy():
    case, (x, _) = ZOO["rbm"], rows_for(ZOO["rbm"].model)

    def f(theta):
        named = dict(zip(case.model.names, theta, strict=True))
        return np.mean([oracle.m("gsm", lambda s: case.energy(named, s), case.model.sizes, row) for row in x[:2]])

    check = ebm.check_derivatives(case.model, "gsm", case.params, np.tile(x[:2], (3, 1)))
    np.testing.assert_allclose(check.scores.mean(axis=0), oracle.jacobian(f, case.theta), atol=1e-9)
    slope = oracle.jacobian(lambda t: (f(t + 1e-4 * case.theta) - f(t - 1e-4 * case.theta)) / 2e-4, case.theta, 1e-2)
    np.testing.assert_allclose(check.hessian @ case.theta, slope, atol=1e-6)


def test_a_wrong_second_derivative_of_g_is_caught():
    case, (x, _) = ZOO["rbm"], rows_for(ZOO["rbm"].model)
    assert ebm.check_derivatives(case.model, "rm", case.params, x, derivatives=lambda r: (2 - 2 * r, -2)).passed
    wrong = ebm.check_derivatives(case.model, "rm", case.params, x, derivatives=lambda r: (2 - 2 * r, -2.001))
    assert wrong.score_error < 1e-10 and wrong.hessian_error > 1e-5 and not wrong.passed


@pytest.mark.parametrize("line", ["energy_curvature", "covariance"])
def test_a_dropped_term_is_caught(line, monkeypatch):
    case, (x, _) = ZOO["rbm"], rows_for(ZOO["rbm"].model)
    assert abs(ebm.check_derivatives(case.model, "rm", case.params, x).terms).max(axis=(1, 2)).min() > 1e-3
    monkeypatch.setattr(f"ebmjax.theory.equation_checks.closed_form.Components.{line}", lambda *_: 0)
    assert ebm.check_derivatives(case.model, "rm", case.params, x).hessian_error > 0.01


def test_a_fault_that_both_forms_share_is_caught_by_the_differences():
    model = ebm.Model(lambda t, x: -x @ (t * jax.lax.stop_gradient(t)), np.ones(2), [2, 2])
    check = ebm.check_derivatives(model, "pl", [0.5, 1.0], [[0, 1]])
    assert check.hessian_error < 1e-10 and check.difference_error > 0.1 and not check.passed


def test_a_set_too_large_to_list_is_refused():
    with pytest.raises(ebm.InputError, match="65,536 states cannot be listed"):
        ebm.check_derivatives(model := ebm.Ising(17), "ml", model.params, np.zeros(17))


@pytest.mark.slow_except("rbm-rm")
@pytest.mark.parametrize(
    ("name", "estimator"), [("rbm", "ml"), ("rbm", "rm"), ("potts", "pl"), ("potts", "rm"), ("crf", "ml")]
)
def test_the_well_specified_forms_equal_the_general_ones(name, estimator):
    case, y = ZOO[name], Y if name == "crf" else None
    h, j = well_specified_form(case.model, estimator, case.params, y=y)
    # Given as an outside truth, the same distribution takes the route through autodiff's Hessian.
    for truth in (None, (case.model, case.params))[: 1 + (name != "rbm")]:
        found = ebm.asymptotics(case.model, estimator, case.params, y=y, truth=truth)
        np.testing.assert_allclose([found.H, found.J], [h, j], atol=1e-10 if truth is None else 1e-7)


def test_the_long_forms_differ_from_the_short_ones_as_documented(x64):
    model, thetas = ebm.Ising(3), np.random.default_rng(0).normal(0, 0.5, (3, 6))
    whole = oracle.draw_ising(3, 300)
    partial = np.where(whole.sum(axis=1, keepdims=True) == 3, 0, whole)

    def spread(name, factor, x):
        points = map(model.unflatten, thetas)
        return np.ptp([long_form(model, name, p, x) - factor * ebm.criterion(model, name, p, x) for p in points])

    assert spread("rm", 2, whole) < 1e-12 and spread("rm", 2, partial) < 1e-12
    assert spread("gsm", 900, whole) < 1e-9 and spread("gsm", 900, partial) > 1


def test_a_sound_model_passes_where_one_state_has_all_the_probability():
    assert ebm.check_derivatives(ebm.Ising(3), "ml", [0.1, 0.2, 0.3, 20, 20, 20], oracle.states([2] * 3)).passed
