"""Products with JAX's sparse matrices, written as the gathers and sums that the analysis can follow."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .rewriting import inlined
from .trace import Equation, Trace


def without_sparse_matrices(trace: Trace) -> Trace:
    """The trace with each product of a `BCOO` or `BCSR` matrix and a dense array spelled out."""
    return inlined(trace, _spelled_out)


def _spelled_out(equation: Equation) -> Any:
    """A jaxpr for the equation if it is such a product, and otherwise None."""
    name = equation.primitive.name
    if name not in ("bcoo_dot_general", "bcsr_dot_general"):
        return None
    (summed, dense_summed), (batch, _) = equation.params["dimension_numbers"]
    if batch or not summed or equation.invars[0].aval.ndim != 1:  # the matrix has batches, or dense blocks
        return None
    product = partial(_product, equation.params["lhs_spinfo"].shape, summed, dense_summed, equation.outvars[0].aval)

    def by_rows(values: Array, columns: Array, row_starts: Array, dense: Array) -> Array:
        rows = jnp.searchsorted(row_starts, jnp.arange(len(values)), side="right") - 1
        return product(values, jnp.stack([rows, columns], axis=1), dense)

    return jax.make_jaxpr(product if name == "bcoo_dot_general" else by_rows)(*(v.aval for v in equation.invars))


def _product(
    shape: Any, summed: Any, dense_summed: Any, result: Any, values: Array, indices: Array, dense: Array
) -> Array:
    """The product of `dense` with the sparse array that has these `values` [K] at these `indices` [K, axes]."""
    is_stored = (indices < np.array(shape)).all(axis=1)  # an index past the end marks padding
    lines = jnp.moveaxis(dense, dense_summed, range(len(summed)))[tuple(indices[:, axis] for axis in summed)]
    weights = jnp.where(is_stored, values, 0).reshape(-1, *(1,) * (lines.ndim - 1))
    products = weights.astype(result.dtype) * lines.astype(result.dtype)
    kept = tuple(indices[:, axis] for axis in range(len(shape)) if axis not in summed)
    return jnp.zeros(result.shape, result.dtype).at[kept].add(products, mode="drop") if kept else products.sum(axis=0)
