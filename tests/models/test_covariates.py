import numpy as np
import pandas as pd
import pytest
from statsmodels.discrete.conditional_models import ConditionalLogit

import ebmjax as ebm
from tests import likert, oracle

TABLE = likert.table(150)
ITEMS, Y = list("abc"), ["age", "region"]


@pytest.fixture(scope="module")
def fit():
    return ebm.fit("ordinal", TABLE, y=Y)


@pytest.mark.parametrize("kind", [ebm.Ordinal, ebm.Potts])
@pytest.mark.parametrize("graph", [None, [(0, 2)]])
def test_covariates_shift_the_fields(kind, graph, x64):
    model, plain, rng = kind([3, 2, 4], features=2, graph=graph), kind([3, 2, 4], graph=graph), np.random.default_rng(0)
    params, y = model.unflatten(rng.normal(size=model.size)), rng.normal(size=2)
    shifts = params.weights @ y
    if kind is ebm.Ordinal:
        shifts = np.repeat(shifts, [2, 1, 3]) * [1, 2, 1, 1, 2, 3]
    shifted = plain.params._replace(fields=params.fields + shifts, couplings=params.couplings)
    x = oracle.states([3, 2, 4])
    expected = ebm.conditionals(plain, shifted, x)
    np.testing.assert_allclose(ebm.conditionals(model, params, x, np.tile(y, (len(x), 1))), expected, atol=1e-12)
    assert model.energy(params, x[-1] * 1.0, y) == pytest.approx(plain.energy(shifted, x[-1] * 1.0))


def test_an_ordinal_fit_is_a_conditional_logit(fit):
    x, y = TABLE[ITEMS].to_numpy() - 1, np.column_stack([TABLE.age, TABLE.region == "south"])
    design, chosen = [], []
    for row, site, state in np.ndindex(len(x), 3, 4):
        z = np.where(np.arange(3) == site, state, x[row])
        design.append([*(z[:, None] == [1, 2, 3]).ravel(), *oracle.ising_features(z)[3:], *np.outer(z, y[row]).ravel()])
        chosen.append(state == x[row, site])
    peer = ConditionalLogit(np.array(chosen) * 1, np.array(design, float), groups=np.arange(len(chosen)) // 4)
    assert abs(peer.score(np.array(fit.theta))).max() < 1e-5
    assert fit.names[-2:] == ("c~age", "c~region=south")


def test_new_rows_and_saved_fits_keep_the_indicators(fit, tmp_path):
    fit.save(tmp_path / "fit.ebm")
    south = TABLE[TABLE.region == "south"]
    by_hand = fit.score(south[ITEMS], np.column_stack([south.age, np.ones(len(south))]))
    np.testing.assert_allclose(ebm.load(tmp_path / "fit.ebm").score(south), by_hand)
    with pytest.raises(ebm.InputError, match=r"'region' has the level 'east'"):
        fit.score(south.assign(region="east"))


def test_other_ways_to_give_a_category(fit):
    np.testing.assert_allclose(ebm.fit("ordinal", TABLE[ITEMS], y=TABLE[Y]).theta, fit.theta)
    coded = TABLE.assign(region=TABLE.region.map({"north": 7, "south": 3}))
    np.testing.assert_allclose(ebm.fit("ordinal", coded, y=Y, levels={"region": [7, 3]}).theta, fit.theta)
    turned = ebm.fit("ordinal", TABLE, y=Y, levels={"region": ["south", "north"]})
    assert turned.names[-1] == "c~region=north" and turned.theta[-1] == pytest.approx(-fit.theta[-1])


def test_a_level_of_dropped_rows_alone_gets_no_indicator(fit):
    extra = pd.DataFrame(
        [{"a": None, "b": 1, "c": 1, "age": 0.0, "region": "east"}, {"a": 1, "b": 1, "c": 1, "age": 0}]
    )
    np.testing.assert_allclose(ebm.fit("ordinal", pd.concat([TABLE, extra], ignore_index=True), y=Y).theta, fit.theta)


@pytest.mark.parametrize(
    ("age", "message"),
    [(["n.d.", *range(149)], "must hold numbers"), ([f"p{i}" for i in range(150)], "from 2 to 64"), ("old", "has 1")],
)
def test_text_that_is_no_category_is_refused(age, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit("ordinal", TABLE.assign(age=age), y=Y)


@pytest.mark.slow
def test_both_lasso_solvers_take_covariates_on_any_scale(set_limits):
    table = likert.table(500).assign(age=lambda own: 1980 + 12 * own.age)
    newton = ebm.fit("ordinal", table, ebm.Lasso("nodewise"), y=Y)
    set_limits(regression_parameters=0)
    gradient = ebm.fit("ordinal", table, ebm.Lasso("nodewise"), y=Y)
    np.testing.assert_allclose(newton.theta, gradient.theta, rtol=1e-3, atol=1e-5)
    assert newton.left_out.any() and not newton.left_out[newton.names.index("a~age")]


@pytest.mark.slow
def test_a_lasso_keeps_a_potts_sites_weights_together():
    fit = ebm.fit("potts", likert.table(500), ebm.Lasso(), y=Y, l1={"couplings": 1, "weights": 1})
    kept = (fit.params.weights != 0).reshape(3, 3, 2)
    assert kept.any() and not kept.all() and (kept.all(axis=1) == kept.any(axis=1)).all()


@pytest.mark.slow
def test_the_weights_intervals_cover_in_small_samples():
    fits = [ebm.fit("ordinal", likert.table(120, seed), y=Y) for seed in range(150)]
    bounds = np.array([fit.conf_int()[-6:] for fit in fits])
    truth = likert.WEIGHTS.ravel()
    assert 0.93 < np.mean((bounds[..., 0] < truth) & (truth < bounds[..., 1])) < 0.98


@pytest.mark.slow
def test_a_pandas_y_is_read_as_the_same_column_by_name():
    table = likert.table().assign(band=np.arange(400) % 3)
    items, levels = table[list("abc")], {"band": [0, 1, 2]}
    by_name = ebm.fit("ordinal", table, columns=list("abc"), y=["band"], levels=levels)
    np.testing.assert_allclose(ebm.fit("ordinal", items, y=table[["band"]], levels=levels).theta, by_name.theta)
    assert "one slope" in " ".join(
        ebm.fit("ordinal", items, y=table[["band"]].astype(pd.CategoricalDtype(ordered=True))).notes
    )
    fit = ebm.fit("ordinal", items, y=table.region)
    np.testing.assert_array_equal(fit.score(items, table.region), fit.score(table))
    with pytest.raises(ebm.InputError, match="row 2 lacks 'region=south'"):
        fit.marginals(table.region.mask(table.index == 1))


def test_a_lasso_spares_the_covariates_unless_l1_names_them():
    table, lasso = likert.table(), ebm.Lasso("nodewise")
    selected = ebm.fit("ordinal", table, lasso, y=["age", "region"], l1={"couplings": 1, "weights": 1})
    spared = ebm.fit("ordinal", table, lasso, y=["age", "region"])
    assert selected.left_out[-6:].any() and spared.theta[-6:].all() and spared.left_out.any()
