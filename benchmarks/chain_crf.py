"""A linear-chain CRF on padded sentences, against the forward algorithm and Viterbi's, written by hand."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import ebmjax as ebm

from .common import interleaved, peak_gb, report

TAGS, LENGTH, L2 = 6, 20, 0.5


def sentences(count, vocabulary):
    """The tags and the words of sentences from a hidden Markov model. They have 4 to 20 words, and then −1."""
    rng = np.random.default_rng(0)
    follow = rng.dirichlet(np.full(TAGS, 0.2), TAGS).cumsum(axis=1)
    emit = rng.dirichlet(np.full(vocabulary, 0.3), TAGS).cumsum(axis=1)
    tags = np.zeros((count, LENGTH), int)
    tags[:, 0] = rng.integers(0, TAGS, count)
    for position in range(1, LENGTH):
        tags[:, position] = (follow[tags[:, position - 1]] > rng.random((count, 1))).argmax(axis=1)
    uniform = rng.random(tags.shape)
    words = np.choose(tags, [np.searchsorted(of_tag[:-1], uniform) for of_tag in emit])
    is_word = np.arange(LENGTH) < rng.integers(4, LENGTH + 1, (count, 1))
    return np.where(is_word, tags, -1), np.where(is_word, words, -1)


def energy(params, x, words):
    tags = x.astype(int)
    is_word = words >= 0
    emissions = params["emit"][words, tags] * is_word
    return -emissions.sum() - (params["follow"][tags[:-1], tags[1:]] * is_word[1:]).sum()


def forward_objective(theta, tags, words):
    params = {"emit": theta[: -(TAGS**2)].reshape(-1, TAGS), "follow": theta[-(TAGS**2) :].reshape(TAGS, TAGS)}

    def step(forward, position):
        emissions, is_word = position
        return jnp.where(is_word, jax.nn.logsumexp(forward[:, None] + params["follow"], 0) + emissions, forward), None

    def loss(tags, words):
        emissions = params["emit"][words]
        forward, _ = jax.lax.scan(step, emissions[0], (emissions[1:], words[1:] >= 0))
        return energy(params, tags, words) + jax.nn.logsumexp(forward)

    return jax.vmap(loss)(tags, words).sum() + L2 * theta @ theta


def viterbi(params, words):
    paths = np.full(words.shape, -1)
    for path, sentence in zip(paths, words, strict=True):
        best, *later = params["emit"][sentence[sentence >= 0]]
        previous = []
        for emissions in later:
            scores = best[:, None] + params["follow"]
            previous.append(scores.argmax(axis=0))
            best = scores.max(axis=0) + emissions
        path[len(previous)] = best.argmax()
        for position in reversed(range(len(previous))):
            path[position] = previous[position][path[position + 1]]
    return paths


def first_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def compare(rows, vocabulary, repeats):
    tags, words = sentences(rows + 100, vocabulary)
    new_words = words[rows:]
    start = {"emit": np.zeros((vocabulary, TAGS)), "follow": np.zeros((TAGS, TAGS))}
    model = ebm.Model(energy, start, [TAGS] * LENGTH, conditional=True)
    value_and_gradient = jax.jit(jax.value_and_grad(forward_objective))

    def by_hand():
        def objective(theta):
            return jax.device_get(value_and_gradient(theta, tags[:rows], words[:rows]))

        with jax.enable_x64(True):
            return minimize(objective, np.zeros(model.size), jac=True, method="L-BFGS-B").x

    def by_ml():
        return ebm.fit(model, tags[:rows], "ml", y=words[:rows], l2=L2, progress=False)

    expected, hand_first = first_call(by_hand)
    fit, first = first_call(by_ml)
    report("largest difference between the estimates", abs(fit.theta - expected).max(), most=0.02)
    detail = f"{first:.1f} s against {hand_first:.1f} s"
    if repeats:
        warm, hand_warm = interleaved(repeats, by_ml, by_hand)
        detail += f"; warm {warm:.1f} s against {hand_warm:.1f} s"
    report("time of the first fit over the forward algorithm's", first / hand_first, most=3, detail=detail)

    predicted, first = first_call(lambda: fit.predict(new_words).to_numpy())
    warm, hand_warm = interleaved(5, lambda: fit.predict(new_words), lambda: viterbi(fit.params, new_words))
    energies = [
        [energy(fit.params, path, sentence) for path, sentence in zip(paths, new_words, strict=True)]
        for paths in (predicted, viterbi(fit.params, new_words))
    ]
    report("largest difference in energy from Viterbi's path", abs(np.subtract(*energies)).max(), most=1e-9)
    detail = f"Warm {warm:.3f} s against {hand_warm:.3f} s in NumPy; peak memory {peak_gb():.2f} GB"
    report("seconds for the first 100 predictions", first, most=2, detail=detail)


def chain_crf():
    compare(rows=500, vocabulary=500, repeats=3)


def large_chain_crf():
    compare(rows=5000, vocabulary=5000, repeats=0)  # Compilation is a tenth of a fit of this size.
