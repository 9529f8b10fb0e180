"""A model, a table and the user's settings, made ready for the engine."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ..data.streamed import StreamedTable
from ..data.table import Table, distinct_rows
from ..engine.objective import Objective, gradient_cost
from ..engine.rows import Parts, Rows, Source
from ..engine.scale import Scale
from ..engine.sources import HostShares
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.fast_hessians import hessian_work
from ..estimators.neighborhoods.summed import Everything
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..limits import limits
from ..models import Model
from ..models.copies import guarded_model, without_shortcut
from ..models.regression import on_tensor_cores
from ..models.shortcuts.derived import interaction_graph
from ..models.shortcuts.products import has_tensor_cores
from ..runtime.cost import PRODUCT_SPEEDUP
from ..runtime.devices import Processes, on_device
from ..runtime.precision import precision
from ..runtime.threads import one_blas_thread
from .preconditioning import Preconditioner, Prepared, preconditioner_for, prepare_on_device
from .separation import EmptyCell, empty_cells
from .tabulated_basis import tabulated_basis

_GUARDED_ROWS = 128  # on which a derived shortcut is compared with the energy
_PADDING = 4096  # energies
_MOST_DEFLATED = 200  # parameters; the general preconditioner finds every eigenvalue of so few


@dataclass
class Problem:
    """Its rows, scales and preconditioner are made when first asked for. Solvers begin at `start`.

    Attributes:
        theta: the model's own parameters, [P], with the user's `init` and `fixed` values laid over them.
        given: a mask of the values that the user gave.
        free: a mask of the parameters that are estimated.
        ridge: each parameter's `l2`.
    """

    model: Model
    table: Table
    theta: np.ndarray
    given: np.ndarray
    free: np.ndarray
    ridge: np.ndarray
    dtype: np.dtype
    seed: int = 0
    unit: np.ndarray | None = None  # in place of the one measured at the start
    l1: np.ndarray | None = None
    grouped: bool = True  # whether rows that lack different numbers of cells may have different shapes
    mesh: Any = None  # the devices that share the rows, if not just the default one

    def cast(self, values: Any) -> Any:
        return np.asarray(values, self.dtype)

    @cached_property
    def host_rows(self) -> Rows:
        """The table's distinct rows in NumPy, with missing cells imputed. They set the start and the scales."""
        x, y, weight, weight2 = self.table.imputed_sample()
        y = self.cast(y) if y is not None and y.dtype.kind == "f" else y
        return Rows(Row(x, y, x >= 0 if self.table.ignoring else None), self.cast(weight), self.cast(weight2))

    @property
    def is_bulk(self) -> bool:
        return isinstance(self.table, StreamedTable)

    def in_memory(self, purpose: str) -> "Problem":
        """On one device, for work that reads single rows."""
        if self.is_bulk:
            raise InputError(
                f"{purpose} needs the table in memory, and this one is streamed. Pass read_table(…) of it, or of a "
                "part."
            )
        return self if self.mesh is None else replace(self, mesh=None)

    def guarded_at(self, theta: np.ndarray) -> "Problem":
        """This problem, or one on the plain path if the model's derived shortcut is wrong at θ on the table's rows."""
        if not self.model.definition.may_derive_shortcut:
            return self
        rows = self.host_rows.data
        is_refuted = guarded_model(self.model, self.cast(theta), rows.x, rows.y, _GUARDED_ROWS) is not self.model
        if any(Processes.of(self.mesh).gather(is_refuted)):
            return replace(self, model=without_shortcut(self.model))
        return self

    @cached_property
    def row_capacity(self) -> int:
        """A bound on the distinct rows that depends on the table's shape alone, and so fixes the compiled shapes."""
        unlimited = self.model.conditional or self.table.has_gaps
        return self.table.length if unlimited else min(self.table.length, math.prod(self.model.sizes[:64]))

    @cached_property
    def rows(self) -> Source:
        if self.is_bulk:
            x, y, *weights = self.table.merged()
            return self._placed(Rows(Row(x, y), *weights))
        return self._packed(self.host_rows)

    def _packed(self, rows: Rows) -> Source:
        if not self.table.has_gaps:
            return self._placed(rows, self.row_capacity)
        missing = self.table.x[self.table.unique_rows[0]] < 0
        return Parts.of([*map(self._placed, grouped_by_gaps(rows, missing, max(self.model.sizes), self.grouped))])

    def _placed(self, rows: Rows, row_capacity: int = 0) -> Source:
        if self.mesh is None and not self.is_bulk:
            # Padding lets tables of about one length share a program. For a large model it costs more than it saves.
            return rows.packed(steps=64) if self._is_large else rows.packed(row_capacity)
        self._sources.append(HostShares(rows, self.dtype, self.mesh, bulk=self.is_bulk))
        return self._sources[-1].source()

    @cached_property
    def _sources(self) -> list[HostShares]:
        return []

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return self._preconditioner_at(self._model_start)

    def _preconditioner_at(self, theta: np.ndarray) -> Preconditioner:
        kind = preconditioner_for(self.model)
        return kind(self.model, self.host_rows, self.cast(theta), self.ridge, self.free, self.row_capacity)

    @cached_property
    def _model_start(self) -> np.ndarray:
        own = self.model.definition.start(self.host_rows.data.x, self.host_rows.weight.astype(float), self.seed)
        return self._with_given(own)

    def _with_given(self, theta: np.ndarray) -> np.ndarray:
        return np.where(self.given, self.theta, theta) if self.given.any() else theta

    @cached_property
    def start(self) -> np.ndarray:
        """The start, with fields that match the table's frequencies if the model has them. Do not change it."""
        if self._prepared is not None:
            return self._with_given(np.asarray(self._prepared.start))
        with one_blas_thread(numpy_only=True):
            return self._with_given(self.preconditioner.start)

    @property
    def _is_large(self) -> bool:
        return self.model.size >= limits().large_model_parameters

    @property
    def _prepares_on_device(self) -> bool:
        """On a CPU, NumPy takes less time than compiling the same work would."""
        return self._is_large and self.model.definition.regressions is not None and jax.default_backend() != "cpu"

    @cached_property
    def _device_sample(self) -> Rows:
        """`host_rows` on the device, where they may be already."""
        is_whole_table = self.mesh is None and not self.is_bulk and not self.table.has_gaps
        return self.rows.as_rows() if is_whole_table else self.host_rows.packed(steps=64)

    @cached_property
    def _prepared(self) -> Prepared | None:
        """The preconditioner as the device computes it."""
        if not self._prepares_on_device:
            return None
        with precision(self.dtype):
            return prepare_on_device(
                self.model, self._device_sample, self.cast(self._model_start), *self._limits, self.row_capacity
            )

    @cached_property
    def _limits(self) -> tuple[jax.Array, jax.Array]:
        """`ridge` and `free` on the device."""
        return jax.device_put((self.cast(self.ridge), self.free))

    @cached_property
    def is_linear(self) -> bool:
        """Whether each row's energy is, which it is not once sites are summed out."""
        return not self.table.has_gaps and self.has_linear_model

    @cached_property
    def has_linear_model(self) -> bool:
        y = self.host_rows.data.y
        return self.model.definition.is_linear(None if y is None else y[0])

    @cached_property
    def interactions(self) -> Any:
        """The sparse matrix [D, D] of the sites that share a term of the energy, or None if most do."""
        y = self.host_rows.data.y
        return interaction_graph(self.model.definition, None if y is None else y[0])

    def basis(self, theta: np.ndarray, rank: int = 200) -> Any:
        """The solver's variables near θ."""
        return self._linear_basis if self.is_linear else jax.device_put(self._preconditioner_at(theta).basis(rank))

    @cached_property
    def _linear_basis(self) -> Any:
        if self._prepared is not None:
            return self._prepared.basis
        with one_blas_thread(numpy_only=True):
            basis = None
            if self.model.size > _MOST_DEFLATED and self.model.definition.derived_tables() is not None:
                basis = tabulated_basis(self.model, self.host_rows, self.ridge, self.free, self.scale.logit_scale)
            return jax.device_put(basis or self.preconditioner.basis())

    def unit_at(self, theta: np.ndarray) -> np.ndarray:
        """`scale.logit_scale` as measured at θ. It differs from that at the start only if the model is nonlinear."""
        return self.scale.logit_scale if self.has_linear_model else self.cast(self._preconditioner_at(theta).unit)

    def rescaled(self, theta: np.ndarray) -> "Problem | None":
        """The problem from θ with its units measured there, or None if no unit has shrunk much.

        A unit shrinks by at most 100 times, since an energy that saturates must still be found flat.
        """
        if self.is_linear:
            return None
        unit = np.maximum(self.unit_at(theta), self.scale.logit_scale / 100)
        if np.all(unit > self.scale.logit_scale / 10):
            return None
        return replace(self, theta=theta, given=np.ones_like(self.given), unit=unit)

    @cached_property
    def scale(self) -> Scale:
        unit = (self._prepared or self.preconditioner).unit if self.unit is None else self.unit
        return Scale(self.cast(unit), self.cast(self.table.observation_weight))

    @cached_property
    def empty_cells(self) -> list[EmptyCell]:
        """The empty cells that let parameters run off, since none of those is fixed or penalised."""
        if self.table.has_gaps or not (free_unpenalised := self.free_unpenalised).any():
            return []
        with one_blas_thread(numpy_only=True), precision(self.dtype):
            sample = self._device_sample if self._prepares_on_device else self.host_rows
            cells = empty_cells(self.model, sample, free_unpenalised)
        return list(compress(cells, self.table.lacks([cell[:2] for cell in cells])))

    def has_one_optimum(self, m: Any) -> bool:
        """Whether a penalty on every parameter makes a concave criterion strictly so."""
        concave = isinstance(m, Criterion) and m.estimator.transfer.concave
        return concave and not self._unridged.any() and self.is_linear

    @cached_property
    def _unridged(self) -> np.ndarray:
        return self.free & (self.ridge == 0)

    @property
    def free_unpenalised(self) -> np.ndarray:
        return self._unridged if self.l1 is None else self._unridged & (self.l1 == 0)

    def objective(self, estimator: Estimator) -> Objective:
        rows, contexts = self.rows, None
        y = None if self.is_bulk else self.host_rows.data.y
        if isinstance(estimator.neighborhood, Everything) and y is not None:
            first, context = distinct_rows(y)
            slots = 1 << (len(first) - 1).bit_length()
            if slots <= len(y) and slots * self.model.size <= 2**24:
                contexts = y[np.resize(first, slots)]
                rows = self._packed(self.host_rows._replace(data=self.host_rows.data._replace(context=context)))
        model = self.model
        if (
            self._is_large
            and model.definition.regressions is not None
            and self.dtype == np.float32
            and has_tensor_cores()
        ):
            model = on_tensor_cores(model)
        return on_device(Objective(Criterion(model, estimator, contexts), rows, *self._limits))

    def work(self, objective: Objective) -> tuple[float, float]:
        """Of one gradient and of one factored Hessian, in units of about a nanosecond on a CPU."""
        size, m = self.model.size, objective.m
        if not isinstance(m, Criterion):  # a likelihood from up to 2^18 sampled states
            return math.inf, 2**18 * size**2 / PRODUCT_SPEEDUP
        rows, total = objective.rows, np.array([0, size**3 / 6 / PRODUCT_SPEEDUP])
        for part, span in zip(rows.parts(), rows.spans(), strict=True):
            cost, count = gradient_cost(m, self.cast(self.theta), part), span.stop - span.start
            count = count if self.table.has_gaps else self.row_capacity
            missing = 0 if part.shapes().data.missing_sites is None else part.shapes().data.missing_sites.shape[1]
            total += [cost.total(count), hessian_work(m, cost, count, missing)]
        return float(total[0]), float(total[1])


def grouped_by_gaps(rows: Rows, missing: np.ndarray, states: int, grouped: bool) -> list[Rows]:
    """Host rows in a part for each number of missing cells. They are in order of that number."""
    lacking = missing.sum(axis=1)
    counts, parts, start = np.unique(lacking).tolist(), [], 0
    for count, following in zip(counts, [*counts[1:], None], strict=True):
        stop = int(np.searchsorted(lacking, count, "right"))
        # Each part is compiled on its own, so a small one is padded to join the next.
        if following and (not grouped or (count and (stop - start) * (states**following - states**count) < _PADDING)):
            continue
        part, own = jax.tree.map(itemgetter(slice(start, stop)), rows), missing[start:stop]
        if count:
            sites = np.argsort(~own, axis=1, kind="stable")[:, :count].astype(np.int32)
            gaps = np.where(np.take_along_axis(own, sites, axis=1), sites, -1)
            part = part._replace(data=part.data._replace(x=part.data.x * ~own, missing_sites=gaps))
        parts.append(part)
        start = stop
    return parts
