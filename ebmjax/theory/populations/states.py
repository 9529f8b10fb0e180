"""Every state, weighted by its probability: the first step towards Σ. These functions are pure.

A conditional model has K distinct rows of y, its contexts. Each has all S states, so there are K·S rows. A model
without y has K = 1.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax

from ...engine.reduction import map_rows
from ...engine.rows import Rows
from ...estimators.row import Row
from ...estimators.sampled_likelihood import minus_energy
from ...models import Model


def in_every_context(states: Any, contexts: Any) -> Row:
    """All K·S rows, from NumPy or JAX arrays of the states [S, D] and of the contexts [K, …], which may be None."""
    if contexts is None:
        return Row(states)
    xp = states.__array_namespace__()
    context = xp.repeat(xp.arange(len(contexts), dtype=np.int32), len(states))
    return Row(xp.tile(states, (len(contexts), 1)), y=contexts[context], context=context)


def weighted_states(rows: Row, logits: Any, shares: Any, dtype: Any, *, replace_impossible: bool) -> Rows:
    """The K·S rows with weights that sum to 1, as NumPy or JAX arrays.

    Args:
        logits: the states' log-probabilities [K, S], up to a constant in each context.
        shares: the contexts' probabilities, [K].
        replace_impossible: whether to replace each state of probability 0 by its context's most probable state, with
            no weight. A criterion need not be finite at an impossible state, and 0·∞ would make every sum NaN.
    """
    xp = logits.__array_namespace__()
    mass = xp.exp(logits - logits.max(axis=1, keepdims=True))
    weight = (mass * (shares / mass.sum(axis=1))[:, None]).ravel().astype(dtype)
    if replace_impossible:
        state = xp.where(logits == -np.inf, logits.argmax(axis=1, keepdims=True), xp.arange(logits.shape[1]))
        rows = rows._replace(x=rows.x[state.ravel()])
    return Rows(rows, weight, weight)


def model_distribution(model: Model, theta: Array, rows: Row, shares: Any, *, replace_impossible: bool = True) -> Rows:
    """The K·S rows, weighted by their probabilities under the model at θ. The arguments are `weighted_states`'s."""
    logits = map_rows(partial(minus_energy, model, theta), rows).reshape(len(shares), -1)
    return weighted_states(rows, logits, shares, theta.dtype, replace_impossible=replace_impossible)


def drawn_distribution(model: Model, theta: Array, draws: Row, draws_each: int) -> Rows:
    """Draws of the model at θ, in a run of `draws_each` for each context, as rows of equal weight.

    The weights are importance weights for a θ that moves away, so a derivative in θ counts the change in the
    distribution too. Normalising them within a run shrinks that derivative, and the factor below restores it.
    """
    logits = map_rows(partial(minus_energy, model, theta), draws).reshape(-1, draws_each)
    log_weights = (logits - lax.stop_gradient(logits)) * draws_each / (draws_each - 1)
    shares = np.full(len(logits), 1 / len(logits), theta.dtype)
    return weighted_states(draws, log_weights, shares, theta.dtype, replace_impossible=False)
