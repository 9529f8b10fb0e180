"""The false alarms and the power of `check_fit` and the likelihood ratio test, when answers decide what is missing."""

import itertools
from functools import partial

import numpy as np

import ebmjax as ebm
from ebmjax import latent


def skipped(x, rng, rule):
    """The table with the cells blanked that this rule leaves unasked. Each rule leaves them missing at random."""
    x = x.astype(float)
    chance = rng.random(len(x))
    if rule == "skip":  # the second item, mostly after a yes to the first
        x[(x[:, 0] == 1) & (chance < 0.6), 1] = np.nan
    elif rule == "follow-up":  # the next two items, nearly always after a no
        x[(x[:, 0] == 0) & (chance < 0.9), 1:3] = np.nan
    elif rule == "dropout":  # each yes may be the last answer
        leaves = (x[:, :-1] == 1) & (rng.random(x[:, :-1].shape) < 0.3)
        x[:, 1:][np.maximum.accumulate(leaves, axis=1)] = np.nan
    elif rule == "gaps":  # every other step, mostly after a yes
        x[:, 1::2][(x[:, :-1:2] == 1) & (rng.random(x[:, 1::2].shape) < 0.6)] = np.nan
    return x


def class_rows(rng, chances, rows):
    return rng.random((rows, 5)) < rng.choice(chances, (rows, 1))


def classes_fail(rng, rule, is_true):
    """Whether two classes fail the check. In the wrong model, the second item copies the fourth in half of the rows."""
    x = class_rows(rng, [0.2, 0.2, 0.8], 1500)
    if not is_true:
        x[:, 1] = np.where(rng.random(len(x)) < 0.5, x[:, 3], x[:, 1])
    return not ebm.check_fit(latent.fit_classes(skipped(x, rng, rule), 2, starts=3, progress=False)).passed


def ising_fails(rng, rule, is_true):
    """Whether an Ising model fails the check. The wrong model lacks a term that favors even sum scores."""
    states = np.array(list(itertools.product([0, 1], repeat=5)))
    totals = states.sum(axis=1)
    mass = np.exp(-totals + np.sum(states[:, 1:] * states[:, :-1], axis=1) - (0 if is_true else 0.4) * (totals % 2))
    x = skipped(rng.choice(states, 3000, p=mass / mass.sum()), rng, rule)
    return not ebm.check_fit(ebm.fit("ising", x, "ml", missing="marginalize", progress=False)).passed


def hmm_fails(rng, rule, is_true):
    """Whether two states fail the check. For the wrong model, each state lasts for exactly four steps."""
    if is_true:
        states = (rng.integers(2, size=(300, 1)) + np.cumsum(rng.random((300, 12)) < 0.2, axis=1)) % 2
    else:
        states = (rng.integers(8, size=(300, 1)) + np.arange(12)) // 4 % 2
    x = skipped(states ^ (rng.random(states.shape) < 0.1), rng, rule)
    return not ebm.check_fit(latent.fit_hmm(x, 2, starts=2, progress=False)).passed


def ratio_test_rejects(rng, rule, is_true):
    """Whether one class is rejected for two, at 5%."""
    x = skipped(class_rows(rng, [0.4] if is_true else [0.25, 0.55], 400), rng, rule)
    fewer, more = (latent.fit_classes(x, k, starts=4, progress=False) for k in (1, 2))
    return latent.likelihood_ratio_test(fewer, more, resamples=19, starts=4, progress=False).p <= 0.05


def level_and_power(rejects, rule, rng):
    return {"alarm": rejects(rng, rule, is_true=True), "power": rejects(rng, rule, is_true=False)}


CONDITIONS = [
    ("check of classes", classes_fail, ["none", "skip", "follow-up", "dropout"]),
    ("check of an Ising model", ising_fails, ["skip", "dropout"]),
    ("check of an HMM", hmm_fails, ["gaps", "dropout"]),
    ("likelihood ratio test", ratio_test_rejects, ["skip"]),
]
CELLS = [
    (f"skipped items: {name}, missing by {rule}", partial(level_and_power, rejects, rule), 20)
    for name, rejects, rules in CONDITIONS
    for rule in rules
]
