"""A model, a table and the user's settings, made ready for the engine."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..data.table import Table, distinct_rows
from ..engine.cost import PRODUCT_SPEEDUP
from ..engine.objective import Objective, gradient_cost
from ..engine.reduction import Rows
from ..engine.solvers import Scale
from ..estimators import Estimator
from ..estimators.neighborhoods.summed import Everything
from ..estimators.row_function import Criterion, Row
from ..models import Model
from ..models.model import EmptyCell
from .conditioning import Conditioning, conditioning_for


@dataclass
class Problem:
    """`theta` is the model's own start with the user's values, marked by `given`, laid over it."""

    model: Model
    table: Table
    theta: np.ndarray
    given: np.ndarray
    free: np.ndarray
    ridge: np.ndarray
    dtype: np.dtype
    seed: int = 0
    unit: np.ndarray | None = None  # in place of the one measured at the start

    def cast(self, values: Any) -> Any:
        return np.asarray(values, self.dtype)

    @cached_property
    def host_rows(self) -> Rows:
        x, y, weight, weight2 = self.table.merged()
        y = self.cast(y) if y is not None and y.dtype.kind == "f" else y
        return Rows(Row(x, y), self.cast(weight), self.cast(weight2))

    @cached_property
    def room(self) -> int:
        """A bound on the distinct rows that depends on the table's shape alone, and so fixes the compiled shapes."""
        return self.table.length if self.model.conditional else min(self.table.length, math.prod(self.model.sizes[:64]))

    @cached_property
    def rows(self) -> Rows:
        return self.host_rows.packed(self.room)

    @cached_property
    def conditioning(self) -> Conditioning:
        return self._conditioning_at(self.start)

    def _conditioning_at(self, theta: np.ndarray) -> Conditioning:
        kind = conditioning_for(self.model)
        return kind(self.model, self.host_rows, self.cast(theta), self.ridge, self.free, self.room)

    @cached_property
    def start(self) -> np.ndarray:
        own = self.model._start(self.host_rows.data.x, self.host_rows.weight.astype(float), self.seed)
        return np.where(self.given, self.theta, own)

    @cached_property
    def is_linear(self) -> bool:
        y = self.host_rows.data.y
        return self.model._is_linear(None if y is None else y[0])

    def basis(self, theta: np.ndarray, rank: int = 200) -> Any:
        """The solver's variables near θ."""
        return self._linear_basis if self.is_linear else jax.device_put(self._conditioning_at(theta).basis(rank))

    @cached_property
    def _linear_basis(self) -> Any:
        return jax.device_put(self.conditioning.basis())

    def rescaled(self, theta: np.ndarray) -> "Problem | None":
        """The problem from θ with its units measured there, or None if no unit has shrunk much.

        A unit shrinks by at most 100 times, since an energy that saturates must still be found flat.
        """
        if self.is_linear:
            return None
        unit = np.maximum(self._conditioning_at(theta).unit, self.scale.unit / 100)
        if np.all(unit > self.scale.unit / 10):
            return None
        return replace(self, theta=theta, given=np.ones_like(self.given), unit=unit)

    @cached_property
    def scale(self) -> Scale:
        return Scale(self.cast(self.conditioning.unit if self.unit is None else self.unit), self.cast(self.table.grain))

    @cached_property
    def empty_cells(self) -> list[EmptyCell]:
        """The empty cells that let parameters run off, since none of those is fixed or penalised."""
        return self.model._empty_cells(self.host_rows.data.x, self.loose)

    @property
    def loose(self) -> np.ndarray:
        return self.free & (self.ridge == 0)

    def objective(self, estimator: Estimator) -> Objective:
        rows, contexts = self.rows, None
        if isinstance(estimator.neighborhood, Everything) and (y := self.host_rows.data.y) is not None:
            first, context = distinct_rows(y)
            slots = 1 << (len(first) - 1).bit_length()
            if slots <= len(y) and slots * self.model.size <= 2**24:
                contexts = y[np.resize(first, slots)]
                rows = self.host_rows._replace(data=self.host_rows.data._replace(context=context)).packed(self.room)
        return jax.device_put(
            Objective(Criterion(self.model, estimator, contexts), rows, self.cast(self.ridge), self.free)
        )

    def work(self, objective: Objective) -> tuple[float, float]:
        """Of one gradient and of one factored Hessian, in units of about a nanosecond on a CPU."""
        size, m = self.model.size, objective.m
        if not isinstance(m, Criterion):  # a likelihood from up to 2^18 sampled states
            return math.inf, 2**18 * size**2 / PRODUCT_SPEEDUP
        gradient = gradient_cost(m, self.cast(self.theta), objective.rows)
        return gradient.total(self.room), m.hessian_work(gradient, self.room) + size**3 / 6 / PRODUCT_SPEEDUP
