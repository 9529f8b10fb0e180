"""Memory and arithmetic of a traced computation, which choose chunk sizes and solvers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

# Computations are traced with this many rows. It is prime, so a size that it divides belongs to the rows.
PROBE_ROWS = 7919

# A matrix product does about this many multiply-adds in the time that other code takes to write one number.
PRODUCT_SPEEDUP = 25


class Cost(NamedTuple):
    """`memory` counts numbers held per row. Work counts numbers written: per row, and once whatever the rows."""

    memory: float
    work: float
    fixed_work: float

    def total(self, rows: float) -> float:
        return self.fixed_work + rows * self.work


def probe(tree: Any) -> Any:
    """The shapes of a pytree of row-major arrays, with `PROBE_ROWS` rows."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((PROBE_ROWS, *a.shape[1:]), a.dtype), tree)


def measure(jaxpr: Any) -> Cost:
    """The cost of a jaxpr that was traced on `probe` rows. Fusion is ignored, so these are upper estimates."""
    memory = work = fixed = 0.0
    for size, effort in _operations(jaxpr, 1):
        if size % PROBE_ROWS == 0:
            memory += size / PROBE_ROWS
        if effort % PROBE_ROWS == 0:
            work += effort / PROBE_ROWS / PRODUCT_SPEEDUP
        else:
            fixed += effort / PRODUCT_SPEEDUP
    return Cost(max(memory, 1.0), work, fixed)


def _operations(jaxpr: Any, repeats: int) -> Iterator[tuple[int, int]]:
    """The output size and the effort, in multiply-adds, of each primitive."""
    for eqn in jaxpr.eqns:
        values = [v for param in eqn.params.values() for v in (param if isinstance(param, tuple) else [param])]
        inner = [v for v in values if hasattr(v, "eqns")]
        for sub in inner:
            yield from _operations(sub, repeats * eqn.params.get("length", 1))
        if not inner:
            size = sum(math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars)
            depth = PRODUCT_SPEEDUP
            if eqn.primitive.name == "dot_general":
                (contracted, _), _ = eqn.params["dimension_numbers"]
                depth = max(depth, math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted))
            yield size, size * depth * repeats
