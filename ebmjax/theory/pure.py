"""An estimator's asymptotic covariance as a pure function, which works under `jit`, `vmap` and `grad`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.factor import is_curved
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.arguments import checked_arguments, frozen_criterion
from ..estimators.equations import covariance
from ..estimators.estimator import as_estimator
from ..estimators.pure import nan_unless
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models.model import Model, check_model
from ..runtime.programs import program
from ..sampling.enumeration import MAX_ENUMERATED, all_states, count_text
from .moments import moments


def population_covariance(model: Model, estimator: Estimator | str, params: Any, y: Any = None) -> Array:
    """Σ = H⁻¹JH⁻¹ (Eq. 3.14), [P, P], by enumerating the states, when the model is true at `params`.

    An estimate from N rows has a variance of about Σ/N. For a conditional model, `y` holds rows that are equally
    likely. Σ is NaN where the estimator is inconsistent or the parameters are not identified; `asymptotics` says which.

    >>> import ebmjax as ebm
    >>> ebm.population_covariance(ebm.Ising(1), "pl", [0.0]).round(4).tolist()
    [[4.0]]
    """
    check_model(model)
    estimator = as_estimator(estimator)
    if y is not None and not (np.ndim(y) and len(y)):
        raise InputError("y needs a leading axis for rows, even if there is only one.")
    cases = 1 if y is None else len(y)
    if math.prod(model.sizes) * cases > MAX_ENUMERATED:
        each = "" if y is None else f" for each of {cases:,} rows of y"
        raise InputError(
            f"There are {count_text(model.sizes)} states{each}: too many to enumerate, where the limit is 2^24. "
            "Use asymptotics, which can sample."
        )
    theta, example, _, _ = checked_arguments(model, params, np.zeros((cases, len(model.sizes)), int), y)
    m = frozen_criterion(model, estimator, example)
    with jax.default_matmul_precision("highest"):
        return _covariance(Criterion(m.model, m.estimator, example.y), theta, all_states(model.sizes))


@program
def _covariance(m: Criterion, theta: Array, states: Array) -> Array:
    import chex

    chex.assert_shape(states, (None, len(m.model.sizes)))
    found = moments(m, theta, _population(m, theta, states))
    curvatures = jnp.stack([-found.H, found.J])
    identified = is_curved(curvatures, found.min_curvature(curvatures))
    # The inverse waits for that test's factor, since two batched LAPACK calls at once can hang a CPU.
    hessian = jnp.where(identified, found.H, jnp.eye(theta.size, dtype=theta.dtype))
    return nan_unless(identified & ~found.is_biased(), covariance(hessian, found.J))


def _population(m: Criterion, theta: Array, states: Array) -> Rows:
    """Every state under each row of y, weighted by its probability."""
    cases = 1 if m.contexts is None else len(m.contexts)
    data = Row(jnp.tile(states, (cases, 1)))
    if m.contexts is not None:
        context = jnp.repeat(jnp.arange(cases), len(states))
        data = data._replace(y=m.contexts[context], context=context)
    logits = map_rows(partial(minus_energy, m.model, theta), data)
    probability = jax.nn.softmax(logits.reshape(cases, -1)).ravel() / cases
    # The criterion need not be finite at a state that cannot occur, so the likeliest one stands in, with no weight.
    possible = jnp.where(logits == -jnp.inf, probability.argmax(), jnp.arange(len(logits)))
    return Rows(jax.tree.map(lambda array: array[possible], data), probability, probability)
