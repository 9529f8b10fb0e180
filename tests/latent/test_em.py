from pathlib import Path

import jax
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax import latent
from ebmjax.engine.rows import Rows
from ebmjax.engine.status import Status
from ebmjax.latent.em.likelihoods import ChainLikelihood, Likelihood
from ebmjax.latent.em.runs import EM
from ebmjax.latent.em.solver import EMSolver, advance
from ebmjax.latent.em.starts import AtLeast, _on_a_sample, best_of, random_start, start_count
from ebmjax.runtime.progress import Progress

CLASSES = Likelihood(latent.mixture(3, 2, leaves=8))
CHAIN = ChainLikelihood(latent.hmm(2, 3, 2))
TRUTH = {"h1": [0.5, 0.5], "h2": [[0.9, 0.1], [0.2, 0.8]], "x1": [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]}


def em_for(likelihood, x):
    return EM(likelihood, Rows(x.astype(np.int8), np.ones(len(x)), np.ones(len(x))), Progress(False))


def drawn_starts(likelihood, count):
    return np.array([random_start(likelihood, np.random.default_rng(i)) for i in range(count)])


def plain_step(theta, x):
    """The log-likelihood of three classes of binary items, and the textbook's next θ."""
    shares, profiles = theta[:3], theta[3:].reshape(8, 3, 2)
    joint = shares * profiles[np.arange(8), :, x].prod(axis=1)
    posteriors = joint / joint.sum(axis=1, keepdims=True)
    following = np.einsum("nk,nia->ika", posteriors, np.eye(2)[x]) / posteriors.sum(axis=0)[:, None]
    return np.log(joint.sum(axis=1)).sum(), np.r_[posteriors.mean(axis=0), following.ravel()]


@pytest.fixture(scope="module")
def answers():
    """Five classes, so that three have several optima."""
    graph = latent.mixture(5, 2, leaves=8)
    return latent.sample(graph, latent.random_tables(graph, 3), 150).to_numpy()


@pytest.mark.usefixtures("x64")
def test_a_batch_steps_as_plain_em_does_and_ends_at_its_fixed_points(answers):
    em, starts = em_for(CLASSES, answers), drawn_starts(CLASSES, 21)
    first, ends = em.evaluate(starts), em.run(starts, 1e-12, 20_000)
    assert (ends.status == Status.CONVERGED).all() and np.ptp(ends.point.value) > 0.1
    for i, start in enumerate(starts):
        np.testing.assert_allclose(np.r_[first.value[i], first.following[i]], np.r_[plain_step(start, answers)])
        value, following = plain_step(ends.point.theta[i], answers)
        assert ends.point.value[i] == pytest.approx(value, abs=1e-9)
        np.testing.assert_allclose(following, ends.point.theta[i], atol=1e-5)


@pytest.mark.usefixtures("x64")
def test_the_solver_is_pure_and_a_run_alone_ends_as_in_a_batch(answers):
    em, starts = em_for(CLASSES, answers), drawn_starts(CLASSES, 11)
    solver = EMSolver(CLASSES, 1e-9 * 150, np.zeros(len(em.block)))

    @jax.jit
    def solve(theta):
        return jax.lax.while_loop(lambda s: s.status == 0, lambda s: solver.step(em.rows, s, 5000), solver.init(theta))

    together = em.run(starts, 1e-9, 5000)
    np.testing.assert_allclose([solve(start).point.value for start in starts], together.point.value, atol=1e-4)
    limited = em.run(starts, 1e-9, np.arange(1, 12))
    assert (limited.status == Status.MAX_STEPS).all() and set(limited.steps - np.arange(1, 12)) <= {0, 1, 2, 3}


@pytest.mark.usefixtures("x64")
def test_a_failed_start_spoils_no_other(answers):
    em, starts = em_for(CLASSES, answers), drawn_starts(CLASSES, 11)
    spoiled = starts.copy()
    spoiled[0, 5] = np.nan
    sound, mixed = em.run(starts, 1e-7, 600), em.run(spoiled, 1e-7, 600)
    assert mixed.status[0] == Status.STALLED
    np.testing.assert_allclose(mixed.point.theta[1:], sound.point.theta[1:], atol=1e-7)
    best = best_of(em, {str(i): start for i, start in enumerate(spoiled)}, 0, 20_000)
    assert best.starts[0].log_likelihood == -np.inf and best.converged
    assert best.log_likelihood == pytest.approx(sound.point.value[1:].max(), abs=0.01)


@pytest.mark.usefixtures("x64")
def test_a_run_that_never_converges_can_be_interrupted(answers):
    class Interrupted(Progress):
        def update(self, text, share=None):
            raise KeyboardInterrupt(text)

    em = em_for(CLASSES, answers)
    em.progress, em.n = Interrupted(False), -1e30  # no gain is below this tolerance
    with pytest.raises(KeyboardInterrupt, match="step 32: 20 of 20 starts running"):
        em.run(drawn_starts(CLASSES, 20), 1, 10**12)


@pytest.mark.usefixtures("x64")
def test_the_memory_of_a_step_hardly_grows_with_the_table():
    em = em_for(CLASSES, np.zeros((2**20, 8)))
    solver = EMSolver(CLASSES, 0.0, np.zeros(len(em.block)))
    states = solver.init(drawn_starts(CLASSES, 8))
    program = jax.jit(advance).lower(solver, em.rows, states, np.ones(8, np.int32), 1).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**25  # the posteriors alone would take 2^27.6


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_an_accelerators_wide_batches_give_the_same_chains(monkeypatch):
    em = em_for(CHAIN, latent.sample(latent.hmm(2, 3, 10), TRUTH, 60).to_numpy())
    narrow = em.run(drawn_starts(CHAIN, 5), 1e-10, 2000)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    try:
        wide = em.run(drawn_starts(CHAIN, 5), 1e-10, 2000)
    finally:
        jax.clear_caches()  # programs keep the chunk sizes of the backend that they were traced for
    np.testing.assert_allclose(wide.point.value, narrow.point.value, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classes", "hmm", "undirected"])
def test_a_gpus_batches_and_compiler_options_give_the_same_fit(monkeypatch, answers, kind):
    sequences = latent.sample(latent.hmm(2, 3, 10), TRUTH, 60)
    grid = latent.grid(2, 2, 3)
    pixels = latent.sample(grid, latent.random_tables(grid), 2000)
    fit = {
        "classes": lambda: latent.fit_classes(answers, 2),
        "hmm": lambda: latent.fit_hmm(sequences, 2, starts=4),
        "undirected": lambda: latent.fit_graph(grid, pixels, moments=False, starts=2),
    }[kind]
    usual = fit()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    try:
        wide = fit()
    finally:
        jax.clear_caches()  # programs keep the chunk sizes of the backend that they were traced for
    assert (len(wide.starts), wide.starts_at_best) == (len(usual.starts), usual.starts_at_best)
    assert wide.log_likelihood == pytest.approx(usual.log_likelihood, abs=1e-6)


def test_default_starts_grow_where_they_are_cheap():
    def count(likelihood, shape, starts):
        return start_count(em_for(likelihood, np.zeros(shape)), starts)

    items, chain = Likelihood(latent.mixture(5, 3, leaves=24)), ChainLikelihood(latent.hmm(5, 6, 2))
    assert [count(items, (rows, 24), AtLeast(30)) for rows in (316, 1000, 10_000)] == [200, 101, 30]
    assert [count(chain, shape, AtLeast(10)) for shape in ((10, 8), (557, 72))] == [200, 10]
    assert count(items, (316, 24), 30) == 30


@pytest.mark.slow
def test_a_fit_says_how_many_starts_reached_its_optimum(answers, tmp_path):
    result, again, few = (latent.fit_classes(answers, 3, **more) for more in ({}, {}, {"starts": 30}))
    assert len(result.starts) == 201 and len(few.starts) == 31 and result.starts == again.starts
    values = np.array([run.log_likelihood for run in result.starts])
    np.testing.assert_allclose(values[:31], [run.log_likelihood for run in few.starts], atol=0.01)
    assert 1 < result.starts_at_best == np.sum(values > values.max() - 0.0115) < 201
    assert f"{result.starts_at_best} of 201 starts reached" in result.summary()
    result.save(tmp_path / "a.ebm")
    assert ebm.load(tmp_path / "a.ebm").starts_at_best == result.starts_at_best
    released = ebm.load(Path(__file__).parent.parent / "fixtures" / "format1" / "classes.ebm")
    assert released.starts_at_best is None and "starts reached" not in released.summary()


@pytest.mark.usefixtures("x64")
def test_starts_compared_on_a_sample_are_counted_as_if_all_were_finished():
    graph = latent.mixture(3, 4, leaves=12)
    em = em_for(Likelihood(graph), latent.sample(graph, latent.random_tables(graph), 9000).to_numpy())
    starts = drawn_starts(em.likelihood, 4)
    starts[0] = 1 / np.bincount(em.block)[em.block]  # identical classes stay so
    best = best_of(em, {str(i): start for i, start in enumerate(starts)}, 0, 20_000)
    on_the_sample = _on_a_sample(em, 0).run(starts, 1e-7, 600).point.theta
    values = em.run(on_the_sample, 1e-10, 20_000).point.value
    assert sum(run.finished for run in best.starts) == 1 < best.reached == np.sum(values > values.max() - 0.01) < 4


@pytest.mark.slow
@pytest.mark.parametrize("long_ones", [1, 0])
def test_short_sequences_lose_their_padding_and_nothing_else(set_limits, long_ones):
    rng = np.random.default_rng(0)
    short = latent.sample(latent.hmm(2, 3, 8), TRUTH, 150).to_numpy().tolist()
    sequences = [row[: 4 + i % 5] for i, row in enumerate(short)]
    sequences[3][1] = None
    long = latent.sample(latent.hmm(2, 3, 200), TRUTH, 1).to_numpy().tolist()
    sequences[70:70] = long if long_ones else [long[0][:8] + [None] * 192]
    weights = rng.uniform(0.5, 2, len(sequences))
    result = latent.fit_hmm(sequences, 2, weights=weights, starts=0)
    assert [part.data.shape[1] for part in result.errors._em.parts] == [200] * long_ones + [8]

    total = 0
    for weight, sequence in zip(weights / weights.mean(), sequences, strict=True):
        forward = result.initial
        for symbol in sequence:
            forward = (forward * (1 if symbol is None else result.emission[:, symbol])) @ result.transition
        total += weight * np.log(forward.sum())
    assert result.log_likelihood == pytest.approx(total, abs=1e-8)

    set_limits(padding_steps=np.inf)
    padded = latent.fit_hmm(sequences, 2, weights=weights, starts=0)
    np.testing.assert_allclose([result.theta, result.se], [padded.theta, padded.se], atol=1e-5)
    np.testing.assert_allclose(result.conf_int(), padded.conf_int(), atol=1e-5)
