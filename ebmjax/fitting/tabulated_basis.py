"""A solver's variables for a user's pairwise energy, from the fields and couplings that were derived from it.

They centre and scale the features, as those of a built-in pairwise model do.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..engine.rows import Rows
from ..models import Model
from ..runtime.programs import program

_PROBES = 32


def tabulated_basis(model: Model, rows: Rows, ridge: np.ndarray, free: np.ndarray, unit: np.ndarray) -> Partial | None:
    """The linear map from those variables to θ, for an energy that is linear in θ. None if it has too many fields."""
    dtype, total = rows.weight.dtype, float(rows.weight.sum())
    states = range(max(model.sizes))
    counts = np.stack([np.einsum("n,nd->d", rows.weight, rows.data.x == state) for state in states], axis=1)
    counts += 0.5 * np.less(states, np.array(model.sizes)[:, None])
    frequencies = (counts / counts.sum(axis=1, keepdims=True)).astype(dtype)
    zeros = np.zeros(model.size, dtype)

    # The parameters that make no coupling can take up what the others add to each site's mean energy.
    fields = np.flatnonzero(free & (np.asarray(_coupling_probe(model, zeros)) == 0))
    if len(fields) > 4 * counts.size:
        return None
    design = np.asarray(_field_design(model, zeros, fields, frequencies), float)
    curvature = design @ design.T + np.diag(2 * ridge[fields] / total)
    absorbed = (np.linalg.pinv(curvature, 1e-10, hermitian=True) @ design).astype(dtype)
    shear = Partial(_centred, model, fields, absorbed, frequencies)

    diagonal = total * np.asarray(_mean_curvature(model, shear, zeros, frequencies), float)
    # A parameter without any effect has rounding error for its curvature.
    scale = free / np.sqrt(np.maximum(diagonal + 2 * ridge, total * unit**2 / len(rows.weight) / 100))
    return Partial(_scaled, shear, scale.astype(dtype))


def _standardised(energies: Array, frequencies: Array) -> Array:
    """From the states' energies [D·q], a vector whose squares sum to their variances within the sites."""
    energies = energies.reshape(frequencies.shape)
    return (jnp.sqrt(frequencies) * (energies - jnp.sum(frequencies * energies, axis=1, keepdims=True))).ravel()


def _mean_energies(model: Model, step: Array, frequencies: Array) -> Array:
    """What a step adds to each state's energy on average, standardised."""
    fields, couplings = _changes(model, step)
    return _standardised(fields + couplings @ frequencies.ravel(), frequencies)


def _changes(model: Model, step: Array) -> tuple[Array, Array]:
    """What a step in θ adds to the fields [F] and the couplings [F, F], over the F = D·q states."""

    def tables(theta: Array) -> tuple[Array, Array]:
        fields, couplings = model.definition.derived_tables()(theta)
        square = (fields.size, fields.size)
        return fields.ravel(), jnp.zeros(square, theta.dtype) if couplings is None else couplings.reshape(square)

    return jax.jvp(tables, (jnp.zeros_like(step),), (step,))[1]


@program
def _coupling_probe(model: Model, zeros: Array) -> Array:
    """The gradient of a random sum of the couplings, which is zero for the parameters that make none."""
    couplings, pull_back = jax.vjp(lambda step: _changes(model, step)[1], zeros)
    return pull_back(jax.random.normal(jax.random.key(0), couplings.shape, zeros.dtype))[0]


@program
def _field_design(model: Model, zeros: Array, fields: Array, frequencies: Array) -> Array:
    return jax.lax.map(lambda k: _mean_energies(model, zeros.at[k].set(1), frequencies), fields, batch_size=16)


@program
def _mean_curvature(model: Model, shear: Any, zeros: Array, frequencies: Array) -> Array:
    """About the diagonal of one row's Hessian after the shear, as the mean square of random scores."""

    def standardised(step: Array) -> Array:
        along_rows = jax.vmap(_standardised, (0, None))
        couplings = along_rows(along_rows(_changes(model, step)[1], frequencies).T, frequencies)
        return jnp.vstack([_mean_energies(model, shear(step), frequencies), couplings])

    weights, pull_back = jax.vjp(standardised, zeros)

    def squared_score(key: Array) -> Array:
        return pull_back(jax.random.rademacher(key, weights.shape, zeros.dtype))[0] ** 2

    return jax.lax.map(squared_score, jax.random.split(jax.random.key(0), _PROBES)).mean(axis=0)


def _centred(model: Model, fields: Array, absorbed: Array, frequencies: Array, step: Array) -> Array:
    return step.at[fields].add(-absorbed @ _mean_energies(model, step.at[fields].set(0), frequencies))


def _scaled(shear: Partial, scale: Array, variables: Array) -> Array:
    return shear(scale * variables)
