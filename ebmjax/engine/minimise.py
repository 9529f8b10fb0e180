"""`minimise`: the one way to run a smooth solver."""

from typing import Any, NamedTuple


class Minimum(NamedTuple):
    """Where the solvers stopped."""

    theta: Any
    value: Any
    gradient: Any
    direction: Any
    decrement: Any
    status: Any
    runaway: Any
    hessian: Any
    optimizer: str
    steps: Any
    evaluations: Any
    tol: Any
    settled: Any = 0.1
