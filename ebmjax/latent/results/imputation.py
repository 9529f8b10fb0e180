"""Missing cells drawn from a fit, given the observed ones.

If the fitted model is true and cells are missing at random, a table that is completed in this way is a sample from the
model, whichever observed answers decided what is missing. The observed cells alone are no such sample.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..graphs.distribution import draw_states
from ..inference.recipe import LatentRecipe


def completed_rows(recipe: LatentRecipe, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """These rows of the table of fitted latent classes, with their missing answers drawn.

    Each row draws a class from its posterior, and then draws its missing answers given that class.
    """
    table = recipe.table
    _, distinct_posteriors = recipe.memberships
    distinct_number = table.unique_rows[1]
    posteriors = distinct_posteriors[distinct_number[rows]]
    drawn = recipe.answers_of(draw_states(rng, posteriors), rng)
    return np.where(table.x[rows] < 0, drawn, table.x[rows])


def completed_sequences(
    tables: Mapping[Any, np.ndarray], x: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """An HMM's sequences [N, T] with every missing step drawn, and P(state | the steps before it), [N, T, k]."""
    transition = tables["h2"]
    emission = tables["x1"]
    evidence = np.vstack([emission.T, np.ones(len(emission))])  # a missing step's −1 picks the row of ones
    is_missing = x < 0
    has_gap = np.asarray(is_missing.any(axis=0))

    # The backward recursion gives the likelihood of the later steps from each state.
    later = np.ones((*x.shape, len(emission)))
    if has_gap.any():
        for step in range(x.shape[1] - 1, 0, -1):
            later[:, step - 1] = _normalised((evidence[x[:, step]] * later[:, step]) @ transition.T)

    x = x.copy()
    predicted = np.empty_like(later)
    chances = np.tile(tables["h1"], (len(x), 1))
    for step in range(x.shape[1]):
        predicted[:, step] = chances
        if has_gap[step]:
            rows = is_missing[:, step]
            x[rows, step] = draw_states(rng, _normalised(chances[rows] * later[rows, step]) @ emission)
        chances = _normalised(chances * evidence[x[:, step]]) @ transition
    return x, predicted


def _normalised(weights: np.ndarray) -> np.ndarray:
    weights = weights + 1e-300
    return weights / weights.sum(axis=1, keepdims=True)
