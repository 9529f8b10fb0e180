"""The sum of a per-row function, with its gradient, Hessian and scores by autodiff."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ..runtime.cost import Cost, measure, probe
from ..runtime.programs import program
from .penalty import GroupNorm
from .reduction import chunk_budget
from .rows import Rows, Source

# `m(params, row) -> scalar` is one row's term. For an estimator's criterion it is the sum over the row's components,
# not their mean. To be an argument of `jit` it must be a pytree, such as a `jax.tree_util.Partial`. It may also have
#   prepare(params): work that all rows share. Its result is computed once, and passed to `m` in place of `params`.
#   hessian(params, rows): a faster route to the summed Hessian, or None where it has none.
#   is_local: whether it evaluates a row's neighbors, so that even one row may take much memory.
RowFunction = Callable[[Any, Any], Array]

COLUMNS_AT_ONCE = 32  # the most columns of a Hessian that autodiff computes in one pass over the rows
_TANGENTS_SHARE = 4  # Those columns together may take this many times the memory of a chunk, for one row.


def prepared(m: RowFunction) -> Callable[[Any], Any]:
    """The function from the parameters to m's first argument: `m.prepare`, or else the identity."""
    return getattr(m, "prepare", lambda params: params)


def _chunk_total(m: RowFunction, shared: Any, chunk: Rows) -> Array:
    return chunk.weight @ jax.vmap(m, (None, 0))(shared, chunk.data)


def total(m: RowFunction, params: Any, rows: Source) -> Array:
    """Σ weight·m(params, row), over all the rows."""
    shared = prepared(m)(params)
    return rows.reduce(lambda chunk: _chunk_total(m, shared, chunk))


def total_and_gradient(m: RowFunction, params: Any, rows: Source, copies: int = 1) -> tuple[Array, Any]:
    """Σ weight·m and its gradient. Each chunk is differentiated on its own, so that nothing is computed twice.

    If m gives a vector of terms, they are totalled separately, and the gradient is that of their sum. `copies` is
    the number of these calls that an enclosing `vmap` runs at once, which share the memory.
    """
    shared, pull_back = jax.vjp(prepared(m), params)

    def kernel(chunk: Rows) -> tuple[Array, Any]:
        value, chunk_pull_back = jax.vjp(lambda shared: _chunk_total(m, shared, chunk), shared)
        return value, chunk_pull_back(jnp.ones_like(value))[0]

    value, gradient = rows.reduce(kernel, copies=copies)
    return value, pull_back(gradient)[0]


@jax.jit
def _unchunked_gradient(m: RowFunction, params: Any, rows: Rows) -> Any:
    return jax.value_and_grad(lambda params: _chunk_total(m, prepared(m)(params), rows))(params)


def gradient_cost(m: RowFunction, params: Any, rows: Source) -> Cost:
    """The arithmetic and memory of one value and gradient, measured from a trace without running it."""
    return measure(_unchunked_gradient.trace(m, params, probe(rows.shapes())).jaxpr)


def tangents_at_once(m: RowFunction, params: Any, rows: Source) -> int:
    """How many directions a forward-mode derivative may take together. Each repeats the memory of a whole row."""
    if not getattr(m, "is_local", False):
        return COLUMNS_AT_ONCE
    memory = max(gradient_cost(m, params, part).memory for part in rows.parts())
    return int(np.clip(_TANGENTS_SHARE * chunk_budget(output=1) / memory, 1, COLUMNS_AT_ONCE))


def hessian_products(
    m: RowFunction, params: Any, rows: Source, vectors: Array, most_columns: int = COLUMNS_AT_ONCE
) -> Array:
    """(Σ weight·∇²m)·v for each of the flat vectors [K, P]. This is `jax.hessian`, a few columns at a time."""
    theta, unravel = ravel_pytree(params)
    batch_count = math.ceil(len(vectors) / min(most_columns, tangents_at_once(m, params, rows)))
    batch_size = math.ceil(len(vectors) / batch_count)

    def gradient(theta: Array) -> Array:
        return ravel_pytree(total_and_gradient(m, unravel(theta), rows, batch_size)[1])[0]

    padded = jnp.pad(vectors, [(0, batch_count * batch_size - len(vectors)), (0, 0)])
    return lax.map(lambda v: jax.jvp(gradient, (theta,), (v,))[1], padded, batch_size=batch_size)[: len(vectors)]


def total_hessian(m: RowFunction, params: Any, rows: Source) -> Array:
    """Σ weight·∇²m over the flat parameters, [P, P], by `m.hessian` if it offers a faster route."""
    hessian = m.hessian(params, rows) if hasattr(m, "hessian") else None
    return autodiff_hessian(m, params, rows) if hessian is None else hessian


def autodiff_hessian(m: RowFunction, params: Any, rows: Source, most_columns: int = COLUMNS_AT_ONCE) -> Array:
    """Σ weight·∇²m by autodiff alone, [P, P]."""
    theta = ravel_pytree(params)[0]
    hessian = hessian_products(m, params, rows, jnp.eye(theta.size, dtype=theta.dtype), most_columns)
    return (hessian + hessian.T) / 2


def score_function(m: RowFunction, params: Any) -> Callable[[Any], Array]:
    """The function from a row to its flat score ∇m."""
    shared, pull_back = jax.vjp(prepared(m), params)
    return lambda row: ravel_pytree(pull_back(jax.grad(m)(shared, row)))[0]


def curvature_product(m: RowFunction, theta: Array, row: Any, direction: Array) -> Array:
    """∇²m·direction for one row."""
    return jax.jvp(lambda point: score_function(m, point)(row), (theta,), (direction,))[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """What the solvers minimise over a flat θ: −Σ weight·m(θ, row) + Σ ridge·θ², moving only the `free` entries.

    Attributes:
        m: the per-row function `m(θ, row)`, such as a row's log pseudolikelihood. Its gradient is the row's score.
        rows: the weighted rows that m is summed over.
        ridge: the strength of the ridge penalty, a scalar or [P].
        free: whether each parameter may move, a scalar or [P].
        norm: a lasso penalty to add, or None. It is smooth only where no free group is zero.
    """

    m: RowFunction
    rows: Source
    ridge: Any = 0.0
    free: Any = True
    norm: GroupNorm | None = None

    def value_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        """The objective at θ, and its gradient [P], which is zero for fixed parameters."""
        criterion, criterion_gradient = total_and_gradient(self.m, theta, self.rows)
        value = jnp.sum(self.ridge * theta**2) - criterion
        gradient = 2 * (self.ridge * theta) - criterion_gradient
        if self.norm is not None:
            value += self.norm.terms(theta).sum()
            gradient += self.norm.gradient(theta)
        return value, jnp.where(self.free, gradient, 0)

    def hessian(self, theta: Array) -> Array:
        """The Hessian [P, P] over all the parameters, whether free or fixed."""
        hessian = jnp.diag(2 * self.ridge * jnp.ones_like(theta)) - total_hessian(self.m, theta, self.rows)
        if self.norm is not None and self.norm.group is not None:  # A plain lasso adds no curvature.
            hessian += self.norm.hessian(theta)
        return hessian


# The same two methods, compiled, for calls from the host.
evaluate = program(Objective.value_and_gradient)
objective_hessian = program(Objective.hessian)
