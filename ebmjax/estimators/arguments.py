"""Checks of the pure functions' arguments.

A faulty value raises `InputError`. A traced value cannot be read, so it gets a traced flag that says whether it is
valid, and the caller returns NaN where it is not.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.rows import Rows
from ..errors import InputError
from ..models.copies import frozen_model, refutations, without_derived
from ..models.model import Model, check_model, expect_y
from ..models.offsets import finite
from ..pandas_labels import with_labels_aligned
from .estimator import Estimator, as_estimator, frozen_for
from .row import Row
from .row_function import Criterion

_GUARDED_ROWS = 32  # the most rows on which a derived formula is compared with the energy


def frozen_criterion(
    model: Model, estimator: Estimator, rows: Row, theta: Array | None = None, components: int | None = None
) -> Criterion:
    """The criterion for these rows, checked, with the user's functions as they are now.

    If θ is given, any faster formula that the library derived from the energy is checked against the energy there. A
    shortcut is not checked if each row samples so few `components` that it would not be taken.
    """
    y = None if rows.y is None else rows.y[0]
    model = frozen_model(model, y)
    estimator = frozen_for(estimator, model, y)  # This asks for any factor graph, which the guard then checks.
    m = Criterion(model, estimator)
    if theta is None:
        return m
    uses_shortcut = components is None or _samples_by_shortcut(m, theta, rows, components)
    refuted = refutations(model, theta, rows.x, rows.y, _GUARDED_ROWS, uses_shortcut)
    return Criterion(without_derived(model, *refuted), estimator)


def _samples_by_shortcut(m: Criterion, theta: Array, rows: Row, components: int) -> bool:
    """Whether a derived shortcut may serve this many components of each row. One row's trace shows that."""
    if not m.model.definition.may_derive_shortcut or isinstance(theta, jax.core.Tracer):
        return False

    def one_row(theta: Array, rows: Row) -> Array:
        row = jax.tree.map(lambda array: array[0], rows)
        return m.sampled_mean(m.prepare(theta), row, jax.random.key(0), components=components, batch_size=len(rows.x))

    jax.eval_shape(one_row, theta, rows)
    return m.model.definition.has_taken_shortcut(None if rows.y is None else rows.y[0])


def flat_parameters(model: Model, params: Any) -> Array:
    """θ as a JAX vector of floats, from the pytree or the flat vector."""
    check_model(model)
    theta = jnp.asarray(model.flatten(params))
    return finite(theta) if jnp.issubdtype(theta.dtype, jnp.floating) else theta.astype(float)


@with_labels_aligned
def checked_arguments(
    model: Model, params: Any, x: Any, y: Any, name: str = "x"
) -> tuple[Array, Row, Array | None, bool]:
    """The checked arguments of a pure function.

    Returns θ; the rows, with a leading axis; a mask of the valid rows if x is traced, and otherwise None; and whether a
    single row was given without that axis. Errors call x by the `name`.
    """
    theta = flat_parameters(model, params)
    traced = isinstance(x, jax.core.Tracer)
    x = x if traced else np.asarray(x)
    sizes = np.array(model.sizes)
    if x.ndim not in (1, 2) or x.shape[-1] != len(sizes) or not x.size or x.dtype.kind not in "biufV":
        raise InputError(
            f"{name} must be numbers of shape [N, {len(sizes)}] or [{len(sizes)}], but it is {x.dtype} of shape "
            f"{x.shape}. To turn labels into states, use fit.encode(table)."
        )
    expect_y(model, y)
    single = x.ndim == 1
    x = x[None] if single else x
    if y is not None:
        y = y if isinstance(y, jax.Array) else np.asarray(y)
        y = y[None] if single else y
        if y.shape[:1] != x.shape[:1]:
            raise InputError(f"y has shape {y.shape}, but x has {len(x)} rows. Give one row of y for each.")
        y = jnp.asarray(y, theta.dtype if jnp.issubdtype(y.dtype, jnp.floating) else None)
    valid = (x >= 0) & (x < sizes)
    if jnp.issubdtype(x.dtype, jnp.floating):
        valid &= x == x.round()
    if not traced and not valid.all():
        row, site = np.argwhere(~valid)[0]
        raise InputError(
            f"{name}[{row}, {site}] is {x[row, site]}, but that site's states are 0…{sizes[site] - 1}. "
            "Recode it; ±1 spins become (s + 1) // 2."
        )
    return theta, Row(jnp.asarray(x), y), valid.all(axis=1) if traced else None, single


def checked_amounts(amounts: Any, name: str, length: int, dtype: Any) -> tuple[Array, Array]:
    """The `counts` or the `weights` of that many rows, and whether they are valid. Invalid ones are replaced by 1."""
    if amounts is None:
        return jnp.ones(length, dtype), jnp.bool_(True)
    traced = isinstance(amounts, jax.core.Tracer)
    amounts = amounts if traced else np.atleast_1d(np.asarray(amounts))
    if amounts.shape != (length,) or amounts.dtype.kind not in "biufV":
        raise InputError(
            f"{name} must be {length} numbers, one for each row of x, but it is {amounts.dtype} of shape "
            f"{amounts.shape}."
        )
    is_allowed = (amounts >= 0) & (amounts < np.inf)
    if not traced and not is_allowed.all():
        row = np.argmin(is_allowed)
        raise InputError(f"{name}[{row}] is {amounts[row]}, but it must be finite and at least 0. Use 0 to omit a row.")
    if not traced and not amounts.any():
        raise InputError(f"All of {name} are 0, so no row is left.")
    valid = jnp.asarray(is_allowed.all() & amounts.any())
    return jnp.where(valid, jnp.asarray(amounts, dtype), 1), valid


def weighted_rows(data: Row, counts: Any, weights: Any, dtype: Any) -> tuple[Rows, Array]:
    """The rows as `fit` weighs them, and whether the counts and weights are valid.

    Rows with a weight of 0 are not counted, and the others' weights are rescaled to a mean of 1.
    """
    counts, counts_valid = checked_amounts(counts, "counts", len(data.x), dtype)
    if weights is None:
        return Rows(data, counts, counts), counts_valid
    weights, weights_valid = checked_amounts(weights, "weights", len(data.x), dtype)
    mass = counts @ weights
    weights = weights * (counts @ (weights > 0).astype(dtype)) / jnp.where(mass > 0, mass, 1)
    return Rows(data, counts * weights, counts * weights**2), counts_valid & weights_valid & (mass > 0)


@with_labels_aligned
def checked_sample(
    model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any, counts: Any, weights: Any
) -> tuple[Criterion, Array, Rows, Array]:
    """The criterion, θ, the weighted rows, and whether all the states, counts and weights are valid."""
    estimator = as_estimator(estimator)
    theta, data, valid_states, _ = checked_arguments(model, params, x, y)
    m = frozen_criterion(model, estimator, data, theta)
    with jax.default_matmul_precision("highest"):
        rows, valid = weighted_rows(data, counts, weights, theta.dtype)
    return m, theta, rows, valid if valid_states is None else valid & valid_states.all()
