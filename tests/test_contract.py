"""What every model promises with every estimator.

Each pairing compiles its own programs. So by default each model meets `pl` and two others in turn, which covers every
estimator several times; EBMJAX_FULL_CONTRACT=1 runs the whole cross.
"""

import os

import jax
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.estimators.consistency import inconsistency_notes
from tests import oracle
from tests.zoo import ZOO, Y

N = ebm.neighborhoods
ESTIMATORS = {
    **{name: name for name in ["ml", "rm", "mpf", "gsm", "composite", "nodewise"]},
    "power": ebm.power(0.5),
    "non-local": ebm.NonLocal(2, 3),
    "chains": ebm.contrastive(N.sites() + N.chains([[0, 1], [2]])),
    "pl": "pl",
}
IDENTIFIABLE = [name for name in ZOO if "rbm" not in name and "full" not in name]
OTHERS = list(ESTIMATORS)[:-1]
PAIRINGS = [
    pytest.param(model, estimator, marks=[pytest.mark.slow] * (estimator != "pl"))
    for k, model in enumerate(IDENTIFIABLE)
    for estimator in ESTIMATORS
    if os.environ.get("EBMJAX_FULL_CONTRACT") or estimator in ("pl", OTHERS[2 * k % 9], OTHERS[(2 * k + 1) % 9])
]


@pytest.mark.slow_except("ising")
@pytest.mark.parametrize("name", ZOO)
def test_the_energy_is_as_its_names_say_and_every_shortcut_agrees(name, x64):
    case = ZOO[name]
    model, x = case.model, oracle.states(case.model.sizes)
    y = np.resize(Y, (len(x), 2)) if model.conditional else None
    named = dict(zip(model.names, case.theta, strict=True))
    plain = ebm.Model(model.energy, model.params, model.sizes, conditional=model.conditional)
    # On binary sites rm and pl have the same members, and differ in the transfer alone.
    estimators = ["rm"] if max(model.sizes) == 2 else ["rm", "pl"]

    @jax.jit
    def quantities(params):
        def of(model):
            values = [f(model, e, params, x, y) for e in estimators for f in (ebm.loss, ebm.scores, ebm.hessian)]
            return [*values, ebm.conditionals(model, params, x, y)]

        return of(model), of(plain), jax.vmap(lambda x, y: model.definition.frozen(y).energy(params, x, y))(x * 1.0, y)

    fast, slow, energies = quantities(case.params)
    expected = [case.energy(named, row, None if y is None else y[i]) for i, row in enumerate(x)]
    np.testing.assert_allclose(energies, expected, atol=1e-13)
    for a, b in zip(fast, slow, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-11)
    assert model.site_energies is not None


@pytest.mark.slow_except("ising-pl")
@pytest.mark.parametrize(("name", "estimator"), PAIRINGS)
def test_the_exact_distribution_gives_back_the_parameters(name, estimator, tmp_path):
    case = ZOO[name]
    if (name, estimator) == ("three-site", "nodewise"):  # a site has four conditionals for six parameters
        with pytest.warns(ebm.FitWarning):
            assert ebm.fit(case.model, estimator=estimator, **case.population()).status == "singular"
        return
    result = ebm.fit(case.model, estimator=ESTIMATORS[estimator], **case.population())
    assert result.converged
    np.testing.assert_allclose(result.theta, case.theta, atol=1e-6)
    if estimator in ("pl", "nodewise"):
        result.save(tmp_path / "fit")
        loaded = ebm.load(tmp_path / "fit", case.model if name == "log-linear" else None)
        assert loaded.model == case.model
        assert loaded.summary() == result.summary()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
@pytest.mark.parametrize(("name", "estimator"), [("rbm", "pl"), ("rbm without fields", "ml"), ("full potts", "rm")])
def test_where_parameters_are_not_identified_the_distribution_is(name, estimator, tmp_path):
    case = ZOO[name]
    x, p = case.distribution()
    l2 = {"*": 1e-9} if name == "full potts" else None
    ebm.fit(case.model, x, estimator, counts=p, l2=l2).save(tmp_path / "fit")
    result = ebm.load(tmp_path / "fit")
    np.testing.assert_allclose(np.exp(result.score(x, kind="likelihood")), p, atol=1e-5)
    assert any(("not identifiable" if "rbm" in name else "Penalised") in note for note in result.notes)


def test_a_hamming_ball_is_inconsistent_by_the_known_amount():
    theta = np.array([0.5, -0.5, 0, 1, -1, 0.5])
    x, p = oracle.distribution(lambda x: -oracle.ising_features(x) @ theta, [2] * 3)
    with pytest.warns(ebm.FitWarning, match="inconsistent"):
        result = ebm.fit("ising", x, ebm.contrastive(N.hamming_ball(1)), counts=p)
    np.testing.assert_allclose(result.theta, [0.3071, -0.5989, 0.1155, 1.0217, -1.0217, 0.4833], atol=5e-5)


@pytest.mark.slow
def test_ratio_matching_on_a_set_of_three_is_inconsistent_by_the_known_amount():
    on_sites = ebm.Estimator(N.sites(), ebm.estimators.transfers.RATIO_MATCHING)
    with pytest.warns(ebm.FitWarning) as caught:
        result = ebm.fit("potts", [0, 1, 2], on_sites, counts=[0.6, 0.3, 0.1])
    assert "inconsistent" in str(caught[0].message)
    np.testing.assert_allclose(result.marginals()[0], [2 / 3, 1 / 3, 0], atol=1e-4)


@pytest.mark.slow
def test_a_users_inconsistent_transfer_is_warned_of():
    x = oracle.draw_ising(2, 200)
    with pytest.warns(ebm.FitWarning, match="symmetric about"):
        ebm.fit("ising", x, ebm.Estimator(N.flips(), lambda r: r**0.5))
    assert not inconsistency_notes(ebm.Estimator(N.everything(), lambda r: 2 * jax.numpy.log(r)), (2, 2))
    assert not inconsistency_notes(ebm.Estimator(N.sites(), ebm.estimators.power(0).transfer), (3, 3))
