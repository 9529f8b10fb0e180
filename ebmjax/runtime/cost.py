"""The memory and arithmetic of a traced computation, by which chunk sizes and solvers are chosen."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

# Computations are traced with this many rows. It is prime, so any array whose size it divides has an axis of rows.
PROBE_ROWS = 7919

# A matrix product does about this many multiply-adds in the time that other code takes to write one number.
PRODUCT_SPEEDUP = 25


class Cost(NamedTuple):
    """What a computation over rows takes.

    Attributes:
        memory: the numbers held for each row.
        work: the numbers written for each row. One takes about a nanosecond on a CPU.
        fixed_work: the numbers written once, whatever the number of rows.
    """

    memory: float
    work: float
    fixed_work: float

    def total(self, rows: float) -> float:
        """The work for this many rows."""
        return self.fixed_work + rows * self.work


def probe(tree: Any) -> Any:
    """The shapes of a pytree whose leaves have a leading axis of rows, with `PROBE_ROWS` rows on it."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((PROBE_ROWS, *a.shape[1:]), a.dtype), tree)


def measure(jaxpr: Any) -> Cost:
    """The cost of a jaxpr that was traced on `probe` rows. Fusion is ignored, so these are upper estimates."""
    memory = 0.0
    work = 0.0
    fixed_work = 0.0
    for size, effort in _operations(jaxpr, 1):
        if size % PROBE_ROWS == 0:
            memory += size / PROBE_ROWS
        if effort % PROBE_ROWS == 0:
            work += effort / PROBE_ROWS / PRODUCT_SPEEDUP
        else:
            fixed_work += effort / PRODUCT_SPEEDUP
    return Cost(max(memory, 1.0), work, fixed_work)


def _operations(jaxpr: Any, repeats: int) -> Iterator[tuple[int, int]]:
    """The output size and the effort, in multiply-adds, of each primitive."""
    for eqn in jaxpr.eqns:
        inner_jaxprs = list(_inner_jaxprs(eqn))
        for inner in inner_jaxprs:
            yield from _operations(inner, repeats * eqn.params.get("length", 1))
        size = sum(math.prod(getattr(output.aval, "shape", ())) for output in eqn.outvars)
        if eqn.primitive.name == "scan":  # It keeps every step's results, whose work was counted in its body.
            yield size, 0
        if not inner_jaxprs:
            depth = PRODUCT_SPEEDUP
            if eqn.primitive.name == "dot_general":
                (contracted, _), _ = eqn.params["dimension_numbers"]
                depth = max(depth, math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted))
            yield size, size * depth * repeats
            if products := sparse_products(eqn):  # They are gathered and stored before they are summed.
                yield products, products * PRODUCT_SPEEDUP * repeats


def sparse_products(eqn: Any) -> int:
    """The multiply-adds of a product with a `BCOO` or `BCSR` matrix, and 0 for any other operation."""
    index_axes = {"bcoo_dot_general": 2, "bcsr_dot_general": 1}.get(eqn.primitive.name)
    if index_axes is None:
        return 0
    values, indices = (operand.aval for operand in eqn.invars[:2])
    batch_axes = indices.ndim - index_axes
    shape = eqn.params["lhs_spinfo"].shape
    (contracted, _), _ = eqn.params["dimension_numbers"]
    if_dense = math.prod(eqn.outvars[0].aval.shape) * math.prod(shape[axis] for axis in contracted)
    return if_dense * math.prod(values.shape[batch_axes:]) // max(math.prod(shape[batch_axes:]), 1)


def _inner_jaxprs(eqn: Any) -> Iterator[Any]:
    """The bodies of a loop, a call or a branch."""
    for parameter in eqn.params.values():
        candidates = parameter if isinstance(parameter, tuple) else [parameter]
        yield from (candidate for candidate in candidates if hasattr(candidate, "eqns"))
