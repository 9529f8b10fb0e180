"""A solver's variables for a user's pairwise energy, from the fields and couplings that were derived from it.

They centre and scale the features, as those of a built-in pairwise model do. There are D sites with at most Q states,
and so F = D·Q states in all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ...engine.rows import Rows
from ...models import Model
from ...runtime.programs import program

# The number of random scores from which the Hessian's diagonal is estimated.
_RANDOM_SCORES = 32
# With more field parameters than this for each state, their dense matrix is not worth inverting.
_MOST_FIELDS_PER_STATE = 4


def tabulated_basis(
    model: Model, rows: Rows, ridge: np.ndarray, free: np.ndarray, logit_scale: np.ndarray
) -> Partial | None:
    """The linear map from the variables to θ, for an energy that is linear in θ. None if it has too many fields."""
    dtype = rows.weight.dtype
    total_weight = float(rows.weight.sum())
    frequencies = _state_frequencies(model, rows).astype(dtype)
    zeros = np.zeros(model.size, dtype)

    # The parameters that make no coupling can absorb what the others add to each site's mean energy.
    fields = np.flatnonzero(free & (np.asarray(_coupling_gradient(model, zeros)) == 0))
    if len(fields) > _MOST_FIELDS_PER_STATE * frequencies.size:
        return None
    design = np.asarray(_field_design(model, zeros, fields, frequencies), float)
    curvature = design @ design.T + np.diag(2 * ridge[fields] / total_weight)
    least_squares = (np.linalg.pinv(curvature, 1e-10, hermitian=True) @ design).astype(dtype)
    shear = Partial(_centred, model, fields, least_squares, frequencies)

    diagonal = total_weight * np.asarray(_mean_curvature(model, shear, zeros, frequencies), float)
    # A parameter without any effect has rounding error for its curvature, so it gets that of a hundredth of a row.
    least_curvature = total_weight * logit_scale**2 / len(rows.weight) / 100
    scale = free / np.sqrt(np.maximum(diagonal + 2 * ridge, least_curvature))
    return Partial(_scaled, shear, scale.astype(dtype))


def _state_frequencies(model: Model, rows: Rows) -> np.ndarray:
    """The share of each site's states, [D, Q], with half a row added to each state."""
    states = range(max(model.sizes))
    counts = np.stack([np.einsum("n,nd->d", rows.weight, rows.data.x == state) for state in states], axis=1)
    counts += 0.5 * np.less(states, np.array(model.sizes)[:, None])
    return counts / counts.sum(axis=1, keepdims=True)


def _standardised(energies: Array, frequencies: Array) -> Array:
    """From the states' energies [F], a vector whose squares sum to the energies' variances within the sites."""
    energies = energies.reshape(frequencies.shape)
    means = jnp.sum(frequencies * energies, axis=1, keepdims=True)
    return (jnp.sqrt(frequencies) * (energies - means)).ravel()


def _mean_energies(model: Model, step: Array, frequencies: Array) -> Array:
    """What a step in θ adds to each state's energy on average over the other sites, standardised."""
    fields, couplings = _table_changes(model, step)
    return _standardised(fields + couplings @ frequencies.ravel(), frequencies)


def _table_changes(model: Model, step: Array) -> tuple[Array, Array]:
    """What a step in θ adds to the fields [F] and to the couplings [F, F]."""

    def tables(theta: Array) -> tuple[Array, Array]:
        fields, couplings = model.definition.derived_tables()(theta)
        square = (fields.size, fields.size)
        return fields.ravel(), jnp.zeros(square, theta.dtype) if couplings is None else couplings.reshape(square)

    return jax.jvp(tables, (jnp.zeros_like(step),), (step,))[1]


@program
def _coupling_gradient(model: Model, zeros: Array) -> Array:
    """The gradient of a random sum of the couplings, which is zero for the parameters that make no coupling."""
    couplings, pull_back = jax.vjp(lambda step: _table_changes(model, step)[1], zeros)
    return pull_back(jax.random.normal(jax.random.key(0), couplings.shape, zeros.dtype))[0]


@program
def _field_design(model: Model, zeros: Array, fields: Array, frequencies: Array) -> Array:
    """The `_mean_energies` of a step of 1 in each of the field parameters, [fields, F]."""
    return jax.lax.map(lambda k: _mean_energies(model, zeros.at[k].set(1), frequencies), fields, batch_size=16)


@program
def _mean_curvature(model: Model, shear: Any, zeros: Array, frequencies: Array) -> Array:
    """About the diagonal of one row's Hessian after the shear, as the mean square of random scores."""

    def standardised(step: Array) -> Array:
        along_rows = jax.vmap(_standardised, (0, None))
        couplings = along_rows(along_rows(_table_changes(model, step)[1], frequencies).T, frequencies)
        return jnp.vstack([_mean_energies(model, shear(step), frequencies), couplings])

    weights, pull_back = jax.vjp(standardised, zeros)

    def squared_score(key: Array) -> Array:
        return pull_back(jax.random.rademacher(key, weights.shape, zeros.dtype))[0] ** 2

    return jax.lax.map(squared_score, jax.random.split(jax.random.key(0), _RANDOM_SCORES)).mean(axis=0)


def _centred(model: Model, fields: Array, least_squares: Array, frequencies: Array, step: Array) -> Array:
    """Subtract from the fields what the rest of the step adds to the states' mean energies."""
    return step.at[fields].add(-least_squares @ _mean_energies(model, step.at[fields].set(0), frequencies))


def _scaled(shear: Partial, scale: Array, variables: Array) -> Array:
    return shear(scale * variables)
