"""Minibatch fits with validation rows, a history and a callback, and those of networks."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.cli.output import using_saved_fit
from ebmjax.estimators.estimator import NAMED
from ebmjax.fitting.networks import is_network
from ebmjax.fitting.preconditioning import Preconditioner
from ebmjax.fitting.problem import Problem
from ebmjax.fitting.scoring import Scorer

ADAM = optax.adam(0.02)
RNG = np.random.default_rng(0)
# Six noisy copies of one coin. With 30 rows, their 21 parameters overfit.
ROWS = RNG.integers(0, 2, (430, 1)) ^ (RNG.random((430, 6)) < 0.25)
X, HELD_OUT = ROWS[:30], ROWS[30:]


def mean_log_conditional(fit, x, weights=None):
    """The mean over the rows and sites of log P(x_i | rest) under an Ising fit, in plain NumPy."""
    fields, couplings = fit.theta[:6], np.zeros((6, 6))
    couplings[np.triu_indices(6, 1)] = fit.theta[6:]
    log_odds = fields + x @ (couplings + couplings.T)
    return np.average(-np.logaddexp(0, (1 - 2 * x) * log_odds).mean(axis=1), weights=weights)


def perceptron(width=8):
    rng = np.random.default_rng(1)
    start = {"hidden": rng.normal(size=(6, width)) / 3, "out": np.zeros(width)}
    return ebm.Model(lambda p, x: jnp.tanh((2 * x - 1) @ p["hidden"] + 0.5) @ p["out"], start, [2] * 6)


NETWORK = perceptron()  # for the command line


def stop_at_once(step, params, scores):
    return True


@pytest.fixture(scope="module")
def calls():
    return []


@pytest.fixture(scope="module")
def stopped(calls):
    return ebm.fit("ising", X, optimizer=ADAM, validation=HELD_OUT, callback=lambda *call: calls.append(call))


def test_validation_rows_stop_a_fit_at_its_best_average(stopped, calls):
    history = stopped.history
    best = history.loc[history.validation.idxmax()]
    assert (stopped.status, stopped.converged) == ("stopped_early", False)
    assert list(history) == ["step", "training", "validation"]
    assert 0 < best.step <= stopped.steps - 500 == history.step.iloc[-1] - 500 < 1000
    assert best.validation == pytest.approx(mean_log_conditional(stopped, HELD_OUT), abs=1e-5)
    assert best.training == pytest.approx(mean_log_conditional(stopped, X), abs=1e-5)
    assert history.validation.iloc[-1] < best.validation - 0.05  # It went on to overfit.
    assert history.training.iloc[-1] > best.training

    assert [(step, *scores.values()) for step, _, scores in calls] == list(history.itertuples(index=False, name=None))
    np.testing.assert_array_equal(stopped.model.flatten(calls[best.name][1]), stopped.theta)


def test_an_early_stopped_fit_has_no_errors_and_says_why(stopped):
    assert np.isnan([stopped.se, *stopped.cov, *stopped.conf_int().T]).all()
    summary = " ".join(stopped.summary().split())
    assert "by pl: stopped_early" in summary
    assert "not an optimum of the criterion, so it has no standard errors" in summary
    with pytest.raises(ebm.InputError, match="sought no optimum"):
        _ = stopped.H
    with pytest.raises(ebm.InputError, match="stopped_early"):
        ebm.bootstrap(stopped)
    assert all(stopped.notes)


def test_the_status_and_the_history_are_saved(stopped, tmp_path):
    stopped.save(tmp_path / "fit.ebm")
    for copy in (ebm.load(tmp_path / "fit.ebm"), pickle.loads(pickle.dumps(stopped))):
        pd.testing.assert_frame_equal(copy.history, stopped.history)
        assert copy.summary() == stopped.summary()


@pytest.mark.slow
def test_an_early_stopped_fit_is_drawn_and_used_as_a_sound_one(stopped, tmp_path):
    training, validation, mark = ebm.plot.learning_curve(stopped).axes[0].lines
    history = stopped.history
    np.testing.assert_array_equal(training.get_xydata(), history[["step", "training"]])
    np.testing.assert_array_equal(validation.get_xydata(), history[["step", "validation"]])
    assert mark.get_xdata()[0] == history.step[history.validation.idxmax()]
    with pytest.raises(ebm.InputError, match="a fit by minibatches"):
        ebm.plot.learning_curve(history)

    ebm.plot.report(stopped, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "trustworthy" not in page
    assert "The learning curve." in page
    assert 'class="failed"' not in page
    with using_saved_fit(stopped) as notes:  # It would exit with code 3 after a fit that failed.
        assert not notes.all()


@pytest.mark.slow
def test_scikit_learn_takes_validation_rows_in_its_own_order():
    options = {"optimizer": ADAM, "validation": (HELD_OUT[:, 3:], HELD_OUT[:, :3])}
    model = pytest.importorskip("ebmjax.sklearn").EnergyModel("crf", options=options).fit(X[:, 3:], X[:, :3])
    assert model.result_.status == "stopped_early"
    assert model.score(*options["validation"]) == pytest.approx(3 * model.result_.history.validation.max(), abs=1e-4)


def test_a_fit_that_the_callback_stopped_resumes_to_the_same_numbers(stopped, tmp_path):
    options = {"optimizer": ADAM, "validation": HELD_OUT, "checkpoint": tmp_path / "state"}
    first = ebm.fit("ising", X, **options, callback=lambda step, params, scores: step >= 100)
    assert (first.status, first.steps) == ("stopped_early", 100)
    assert "by the callback" in first.notes[-1]
    second = ebm.fit("ising", X, **options, max_steps=170)
    assert (second.status, second.history.step.tolist()) == ("max_steps", [0, 25, 50, 100, 170])
    steps = []
    resumed = ebm.fit("ising", X, **options, callback=lambda step, params, scores: steps.append(step))
    assert steps[0] == 200
    assert resumed.theta.tolist() == stopped.theta.tolist()
    pd.testing.assert_frame_equal(resumed.history, stopped.history)
    with pytest.raises(ebm.InputError, match="checkpoint of another fit"):
        ebm.fit("ising", X, **options | {"validation": HELD_OUT[1:]})


@pytest.mark.slow
def test_a_fit_to_the_optimum_has_a_history_and_a_callback_too():
    steps = []
    fit = ebm.fit("ising", ROWS, optimizer=ADAM, callback=lambda step, params, scores: steps.append((step, *scores)))
    assert fit.converged
    assert np.isfinite(fit.se).all()
    assert steps == [(step, "training") for step in fit.history.step]
    assert fit.history.validation.isna().all()
    assert fit.history.training.iloc[-1] == pytest.approx(mean_log_conditional(fit, ROWS), abs=0.01)
    assert ebm.fit("ising", ROWS, optimizer=ADAM, callback=stop_at_once).steps == 25
    assert ebm.fit("ising", ROWS).history is None
    with pytest.raises(ebm.InputError, match="tests each group's optimum"):
        ebm.compare_groups("ising", ROWS, np.arange(430) % 2, optimizer=ADAM, callback=stop_at_once)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [None, 0.2])
def test_a_network_gets_no_hessian_no_preconditioner_and_no_warning(monkeypatch, tmp_path, validation):
    monkeypatch.delattr(Preconditioner, "_mean_powers")
    monkeypatch.delattr(Problem, "work")
    model = perceptron()
    optimizer = optax.adamw(0.02, mask={"hidden": True, "out": False})
    fit = ebm.fit(model, ROWS, optimizer=optimizer, max_steps=200, validation=validation, checkpoint=tmp_path / "state")
    assert fit.status == "max_steps"
    assert fit.history.training.iloc[-1] > -0.62  # Independent sites score −0.69.
    assert "no standard errors" in fit.summary()
    fit.save(tmp_path / "fit.ebm", covariance=True)
    assert np.isnan(ebm.load(tmp_path / "fit.ebm", model).se).all()


@pytest.mark.slow
def test_a_network_on_all_the_rows_warns_of_its_weights_only_if_asked_or_stuck():
    start = {"hidden": np.random.default_rng(1).normal(size=(2, 8)), "out": np.full(8, 0.1)}
    model = ebm.Model(lambda p, x: jnp.tanh(x @ p["hidden"] + 0.5) @ p["out"], start, [2] * 2)
    x = ROWS[:, :2]
    fit = ebm.fit(model, x)
    assert fit.status == "singular" and "validation=0.1" in fit.notes[-1]
    shares = np.bincount(x @ [2, 1]) / len(x)
    np.testing.assert_allclose(np.exp(fit.score(x, kind="likelihood")), shares[x @ [2, 1]], rtol=1e-4)
    with pytest.warns(ebm.FitWarning, match="Singular"):
        ebm.fit(model, x, covariance=True)
    with pytest.warns(ebm.FitWarning, match=r"Not converged.*neural network.*validation=0.1"):
        ebm.fit(model, x, max_steps=1)


@pytest.mark.slow
def test_the_command_succeeds_when_a_network_ends_as_asked(cli, tmp_path):
    np.savetxt(tmp_path / "rows.csv", ROWS, "%d", ",", header="a,b,c,d,e,f", comments="")
    outcome = cli("fit", tmp_path / "rows.csv", f"--model={__file__}:NETWORK", "--estimator=sml", "--max-steps=1")
    assert outcome.code == 0
    assert "387 rows" in outcome.out


@pytest.fixture
def problem_of(monkeypatch):
    """Gives the problem that `fit` builds, and fits nothing."""
    monkeypatch.setattr("ebmjax.fitting.recipe.Recipe.run", lambda recipe, loop: (recipe.problem, []))
    return lambda model, data, **options: ebm.fit(model, data, optimizer=ADAM, **options)


@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        (lambda p, x: jax.nn.relu(x @ p["w"]) @ p["v"], True),
        (lambda p, x: jnp.sum(p["v"] * jax.nn.silu(x @ p["w"])), True),
        (lambda p, x: x @ p["v"] - jax.nn.softplus(x @ p["w"]).sum(), False),  # an RBM
        (lambda p, x: (x @ p["w"]) ** 2 @ p["v"], False),  # couplings of low rank
    ],
)
def test_a_network_is_known_by_its_hidden_layer(problem_of, energy, expected):
    model = ebm.Model(energy, {"w": np.full((6, 6), 0.1), "v": np.ones(6)}, [2] * 6)
    assert is_network(problem_of(model, X)) == expected


def test_a_network_by_sml_holds_out_rows_unless_it_is_given_an_optimizer(problem_of):
    """A fit whose steps ran out advises more of them, and must still stop early when that advice is followed."""
    for options in [{}, {"max_steps": 20_000}]:
        problem = ebm.fit(perceptron(), ROWS, "sml", **options)
        assert (problem.table.n, problem.validation.n, problem.dtype) == (387, 43, np.float32)
    assert ebm.fit(perceptron(), ROWS, "sml", dtype="float64").dtype == np.float64
    assert ebm.fit(perceptron(), X, "sml").validation is None
    assert ebm.fit("ising", ROWS, "sml").validation is None
    assert problem_of(perceptron(), ROWS, estimator="sml").validation is None


def test_a_share_holds_out_observations_whole_clusters_or_the_last_rows(problem_of):
    counted = problem_of("ising", X, counts=np.full(30, 100), validation=0.2)
    assert (counted.table.n, counted.validation.n) == (2400, 600)
    assert (counted.table.counts + counted.validation.counts).tolist() == [100] * 30

    clustered = problem_of("ising", ROWS, clusters=np.arange(430) // 10, validation=0.25)
    training, held_out = (set(table.positions // 10) for table in (clustered.table, clustered.validation))
    assert (len(held_out), len(training), len(training | held_out)) == (11, 32, 43)

    assert problem_of("ising", ROWS, lags=2, validation=0.1).validation.positions.tolist() == list(range(387, 430))


def test_validation_rows_are_coded_as_the_table_is(problem_of):
    table = pd.DataFrame(np.where(ROWS[:, :2], "yes", "no"), columns=["a", "b"])
    table = table.assign(group=np.where(ROWS[:, 2], "u", "v"), n=2)
    rows = pd.DataFrame({"n": [3, 1, 1], "group": ["v", "v", "v"], "b": ["no", "no", None], "a": ["yes"] * 3})
    problem = problem_of("crf", table, y="group", counts="n", validation=rows)
    held_out = problem.validation
    assert (held_out.x.tolist(), held_out.counts.tolist()) == ([[1, 0], [1, 0]], [3, 1])
    np.testing.assert_array_equal(held_out.y, problem.table.y[table.group == "v"][:2])
    assert "missing values: 1 row" in problem.table.notes[-1]
    with pytest.raises(ebm.InputError, match=r"In the validation rows: .*maybe"):
        problem_of("crf", table, y="group", counts="n", validation=rows.assign(a="maybe"))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["rm", "ml"])
def test_a_conditional_model_with_missing_cells_is_scored_by_its_own_criterion(estimator):
    def energy(p, x, y):
        return -x @ (p["fields"] + p["slope"] * y["age"]) - p["coupling"] * x[0] * x[1]

    model = ebm.Model(energy, {"fields": np.zeros(3), "slope": 0.0, "coupling": 0.0}, [2] * 3, conditional=True)
    x = np.where(np.random.default_rng(2).random((430, 3)) < [0, 0.1, 0.1], np.nan, ROWS[:, :3])
    age = ROWS[:, 3] - 0.5
    held_out = (x[400:], {"age": age[400:]})
    options = {"missing": "marginalize", "optimizer": ADAM, "components": 2, "max_steps": 100}
    fit = ebm.fit(model, x[:400], estimator, y={"age": age[:400]}, validation=held_out, **options)
    assert fit.history.validation.max() == pytest.approx(fit.score(*held_out, kind="criterion").mean(), abs=1e-5)
    with pytest.raises(ebm.InputError, match=r"the pair \(rows, y\)"):
        ebm.fit(model, x[:400], estimator, y={"age": age[:400]}, validation=x[400:], **options)


@pytest.mark.slow
def test_a_small_budget_scores_fixed_rows_and_components(problem_of):
    rng = np.random.default_rng(3)
    x = rng.integers(0, 2, (6000, 1)) ^ (rng.random((6000, 20)) < 0.2)
    problem = problem_of("ising", x, weights=1 + 9 * x[:, 0], validation=0.5)
    theta = problem.cast(np.r_[np.full(20, 0.5), np.full(190, 0.02)])
    problem = replace(problem, seed=1)
    exact = Scorer.within(1e12, problem, NAMED["pl"])
    cheap = Scorer.within(1e4, problem, NAMED["pl"])
    assert exact.components is None
    assert len(cheap.rows.weight) * cheap.components < 0.1 * len(exact.rows.weight) * 20
    assert cheap(theta).tolist() == cheap(theta).tolist()
    np.testing.assert_allclose(cheap(theta), exact(theta), atol=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": None, "validation": 0.1}, "validation= needs a stochastic optimizer"),
        ({"optimizer": "lbfgs", "callback": print}, "callback= needs a stochastic optimizer"),
        ({"optimizer": None, "batch_size": 8}, "batch_size= needs a stochastic optimizer"),
        ({"estimator": "nodewise", "validation": 0.1}, "take several fits"),
        ({"callback": "print"}, "must be a function"),
        ({"validation": 0.1, "tol": 1}, "Leave out tol"),
        ({"validation": 0.1, "covariance": True}, "Leave out covariance"),
        ({"validation": 10}, "above 0 and below 1"),
        ({"validation": True}, "above 0 and below 1"),
        ({"validation": 0.001}, "holds out 0 of the 30 rows"),
        ({"validation": (HELD_OUT, HELD_OUT)}, "takes no y"),
        ({"validation": HELD_OUT[:, :5]}, "In the validation rows: "),
    ],
)
def test_arguments_that_do_not_apply_are_refused(options, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.fit("ising", X, **{"optimizer": ADAM} | options)


@pytest.mark.slow
def test_a_forbidden_validation_row_is_refused():
    allowed = ROWS[ROWS[:, 0] * ROWS[:, 1] == 0]
    with pytest.raises(ebm.InputError, match=r"In the validation rows: Row .* forbidden"):
        ebm.fit("ising", allowed, optimizer=ADAM, fixed={"x0:x1": -np.inf}, validation=ROWS)
    model = ebm.Model(lambda p, x: jnp.where(x[0] * x[1], jnp.inf, -x @ p), np.zeros(6), [2] * 6)
    with pytest.raises(ebm.InputError, match="score of the validation rows is NaN or infinite"):
        ebm.fit(model, allowed, optimizer=ADAM, validation=ROWS)
