"""The procedures that have names, and the conversion of `fit`'s `estimator` argument to a procedure."""

from dataclasses import replace
from typing import Any

from ..errors import unknown
from ..estimators.estimator import NAMED, Estimator, as_estimator
from ..fitting.procedure import Maximise, Procedure
from ..sampling.kernels import Kernel
from .nodewise import Nodewise
from .nonlocal_sets import NonLocal
from .sml.procedure import SML

_PROCEDURES = {procedure.name: procedure for procedure in (Nodewise(), NonLocal(), SML())}


def as_procedure(estimator: Any) -> Procedure:
    """The procedure for a name, an `Estimator` or a `Procedure`."""
    if isinstance(estimator, str) and not estimator.lower().startswith("power"):
        if estimator.lower() not in {*NAMED, *_PROCEDURES}:
            raise unknown("estimator", estimator, [*NAMED, *_PROCEDURES])
        estimator = _PROCEDURES.get(estimator.lower(), estimator)
    return estimator if isinstance(estimator, Procedure) else Maximise(as_estimator(estimator))


def with_kernel(procedure: Procedure, kernel: Kernel | None) -> Procedure:
    """The procedure with the kernel that was given to `fit`, if it is `sml` and has none of its own."""
    if kernel is not None and isinstance(procedure, SML) and procedure.kernel is None:
        return replace(procedure, kernel=kernel)
    return procedure


def with_estimator(method: Any, estimator: Estimator) -> Procedure:
    """The same procedure, with this estimator in place of the one whose criterion it maximises."""
    return method if method.traits.estimator is estimator else replace(method, estimator=estimator)
