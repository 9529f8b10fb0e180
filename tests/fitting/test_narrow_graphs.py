"""Maximum likelihood and missing cells by elimination, against transfer matrices, the forward algorithm and listing."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.limits import changed_limits
from ebmjax.models.marginal import elimination_for_missing

TAGS, LENGTH, WORDS = 3, 18, 4
SIDE = 10
LATTICE = nx.grid_2d_graph(SIDE, SIDE)


def chain_energy(params, x, words):
    tags = x.astype(int)
    is_word = words >= 0
    emissions = params["emit"][words, tags] * is_word
    return -emissions.sum() - (params["follow"][tags[:-1], tags[1:]] * is_word[1:]).sum()


def chain_model(energy=chain_energy, length=LENGTH):
    params = {"emit": np.zeros((WORDS, TAGS)), "follow": np.zeros((TAGS, TAGS))}
    return ebm.Model(energy, params, [TAGS] * length, conditional=True)


def sentences(rows=80, length=LENGTH):
    """Tags and words, both padded with −1."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, WORDS, (rows, length))
    tags = np.where(rng.random(words.shape) < 0.5, words % TAGS, rng.integers(0, TAGS, words.shape))
    is_word = np.arange(length) < rng.integers(2, length, (rows, 1))  # No sentence reaches the last position.
    return np.where(is_word, tags, -1), np.where(is_word, words, -1)


def forward_log_likelihoods(theta, tags, words):
    """Each sentence's log-likelihood, by the scaled forward algorithm. A tag of −1 within a sentence is unknown."""
    emit = np.exp(theta[: WORDS * TAGS].reshape(WORDS, TAGS))
    follow = np.exp(theta[WORDS * TAGS :].reshape(TAGS, TAGS))

    def log_sum(known):
        weights = emit[words] * ((known[..., None] < 0) | (known[..., None] == np.arange(TAGS)))
        forward = weights[:, 0]
        for position in range(1, words.shape[1]):
            forward = np.where(words[:, [position]] >= 0, forward @ follow * weights[:, position], forward)
        return np.log(forward.sum(axis=1))

    return log_sum(tags) - log_sum(np.full_like(tags, -1))


def jacobian(function, theta, step=1e-4):
    steps = step * np.eye(len(theta))
    return np.stack([(function(theta + move) - function(theta - move)) / (2 * step) for move in steps], axis=-1)


def test_a_chain_crf_has_the_forward_algorithms_estimate_and_errors():
    tags, words = sentences()
    tags[:5, 1] = -1
    model = chain_model()
    # One tag's emissions and the transitions from one tag to itself are held, so that the others are identified.
    held = [f"emit[{word},0]" for word in range(WORDS)] + ["follow[0,0]"]
    fit = ebm.fit(model, tags, "ml", y=words, fixed=held)
    assert (fit.status, fit.n, fit.settings["missing"]) == ("converged", len(tags), "marginalize")

    def scores(theta):
        return jacobian(lambda theta: forward_log_likelihoods(theta, tags, words), theta)[:, ~fit.fixed]

    np.testing.assert_allclose(fit.objective, -forward_log_likelihoods(fit.theta, tags, words).sum(), rtol=1e-12)
    np.testing.assert_allclose(scores(fit.theta).sum(axis=0), 0, atol=1e-5)
    inverse = np.linalg.inv(jacobian(lambda theta: scores(theta).sum(axis=0), fit.theta)[:, ~fit.fixed])
    np.testing.assert_allclose(fit.se[~fit.fixed], np.linalg.norm(scores(fit.theta) @ inverse, axis=0), rtol=1e-4)
    np.testing.assert_array_equal(fit.encode(tags), tags)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["pl", ebm.contrastive(ebm.neighborhoods.chains([range(9), range(9, LENGTH)]))])
def test_other_estimators_take_padded_rows_as_they_take_a_mask(estimator):
    tags, words = sentences(30)
    model = chain_model()
    options = {"y": words, "l2": 1, "optimizer": "lbfgs", "covariance": False, "tol": 1e-6}
    padded = ebm.fit(model, np.where(tags < 0, np.nan, tags), estimator, **options)
    assert padded.n == len(tags)
    with jax.enable_x64(True):
        scores = ebm.scores(model, estimator, padded.params, tags.clip(0), words)
        components = LENGTH if estimator == "pl" else 2
        np.testing.assert_allclose(components * np.sum(scores, axis=0), 2 * padded.theta, atol=1e-4)


def lattice_log_sum(theta, image):
    """log Σ exp(−E) of a tied Ising model over the NaN cells of an image, by a transfer matrix between its rows."""
    states = np.indices([2] * SIDE).reshape(SIDE, -1).T
    within = np.exp(theta[0] * states.sum(axis=1) + theta[1] * (states[:, 1:] * states[:, :-1]).sum(axis=1))
    between = np.exp(theta[1] * states @ states.T)
    forward = None
    for row in image:
        weights = within * ((states == row) | np.isnan(row)).all(axis=1)
        forward = weights if forward is None else forward @ between * weights
    return np.log(forward.sum())


def tied_energy(params, x):
    image = x.reshape(SIDE, SIDE)
    return -params[0] * x.sum() - params[1] * ((image[1:] * image[:-1]).sum() + (image[:, 1:] * image[:, :-1]).sum())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["built_in", "own_with_holes"])
def test_one_image_has_the_inverse_information_for_its_covariance(case):
    rng = np.random.default_rng(0)
    image = np.kron(rng.integers(0, 2, (5, 5)), np.ones((2, 2)))
    image = np.where(rng.random(image.shape) < 0.15, 1 - image, image)
    model = ebm.Ising(SIDE**2, graph=LATTICE, tied=True)
    if case == "own_with_holes":
        image[rng.random(image.shape) < 0.25] = np.nan
        model = ebm.Model(tied_energy, np.zeros(2), [2] * SIDE**2)
    fit = ebm.fit(model, image.reshape(1, -1), "ml")

    def score(theta):
        return jacobian(lambda t: lattice_log_sum(t, image) - lattice_log_sum(t, image * np.nan), theta)

    np.testing.assert_allclose(score(fit.theta), 0, atol=1e-4)
    np.testing.assert_allclose(fit.cov, np.linalg.inv(-jacobian(score, fit.theta)), rtol=1e-3)
    assert "information" in fit.settings["errors"]


@pytest.mark.slow
def test_elimination_gives_the_hessian_of_enumeration():
    tags, words = sentences(5, length=6)
    theta = np.random.default_rng(1).normal(size=WORDS * TAGS + TAGS**2)
    hessians = []
    for enumerated_states in (0, 2**30):
        with changed_limits(enumerated_states=enumerated_states), jax.enable_x64(True):
            hessians.append(np.asarray(ebm.hessian(chain_model(length=6), "ml", theta, tags.clip(0), words)))
    np.testing.assert_allclose(*hessians, atol=1e-10)


def wide_energy(params, x, words):
    return chain_energy(params, x, words) + params["follow"][0, 0] * jnp.sort(x)[1]


def test_a_wide_graph_is_refused_by_ml():
    tags, words = sentences()
    with pytest.raises(ebm.InputError, match=r"2\^24.*narrow graph.*sml"):
        ebm.fit(chain_model(wide_energy), tags.clip(0), "ml", y=words)


def test_too_many_missing_cells_are_refused_on_a_wide_graph():
    assert elimination_for_missing(ebm.Ising(40), None, 16) is None
    with pytest.raises(ebm.InputError, match=r"lacks 17 cells.*max_missing"):
        elimination_for_missing(ebm.Ising(40), None, 17)


@pytest.mark.parametrize("cause", ["wide graph", "NaN in y"])
def test_padded_rows_are_never_dropped_without_a_warning(cause):
    tags, words = sentences()
    tags[:3] = words[:3] = 0
    model = chain_model(wide_energy)
    message = "more than 5 missing cells"
    if cause == "NaN in y":
        model = chain_model(lambda params, x, y: chain_energy(params, x, y.astype(int)))
        words = np.where(words < 0, np.nan, words)
        message = "padded rows were dropped, since y is missing"
    with pytest.raises(ebm.FitWarning, match=message):
        ebm.fit(model, tags, y=words)


def test_a_questionnaire_that_is_given_up_is_not_taken_for_padding():
    x = np.random.default_rng(0).integers(0, 2, (60, 4)).astype(float)
    x[:10, 2:] = np.nan
    assert ebm.fit(ebm.Ising(4), x).n == 50


@pytest.mark.slow
def test_missing_cells_beside_forbidden_transitions_leave_a_nonlinear_model_identified():
    """Most random fillings of these rows are forbidden, and the energy is linear in exp(θ) but not in θ."""

    def energy(weight, x):
        return -weight * (x == 2).sum() + jnp.where(x[1:] == x[:-1], jnp.inf, 0).sum()

    linear = ebm.Model(energy, 0.0, [3] * 40)
    x = np.where(np.random.default_rng(0).random((30, 40)) < 0.3, np.nan, ebm.sample(linear, 1.0, 30))
    expected = ebm.fit(linear, x, "ml")
    fit = ebm.fit(ebm.Model(lambda theta, x: energy(jnp.exp(theta), x), 0.0, [3] * 40), x, "ml")
    np.testing.assert_allclose(np.exp(fit.theta), expected.theta, rtol=1e-6)
    np.testing.assert_allclose(fit.se, expected.se / expected.theta, rtol=1e-5)


def test_a_ridge_adds_its_curvature_to_one_rows_information():
    x = (np.random.default_rng(0).random((1, 60)) < 0.2) * 1
    fit = ebm.fit(ebm.LogLinear(lambda x: x.sum()[None], [2] * 60), x, "ml", l2=2)
    share = 1 / (1 + np.exp(-fit.theta))
    np.testing.assert_allclose(fit.se, (60 * share * (1 - share) + 2 * 2) ** -0.5, rtol=1e-6)


@pytest.mark.slow
def test_a_long_chain_converges_in_float32_despite_its_rounding():
    model = ebm.Ising(200, graph=[(site, site + 1) for site in range(199)], tied=True)
    for x in ebm.sample(model, [-0.5, 0.8], 200).reshape(4, 50, 200):
        single, double = (ebm.fit(model, x, "ml", dtype=dtype) for dtype in ("float32", "float64"))
        assert single.converged
        assert (abs(single.theta - double.theta) < 0.01 * double.se).all()
