"""A fitting problem: a model, a table and the user's settings, from which the solvers' inputs are derived."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ..data.streamed import StreamedTable
from ..data.table import Table
from ..engine.objective import Objective, gradient_cost
from ..engine.scale import Scale
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.fast_hessians import hessian_work
from ..estimators.neighborhoods.chained import Chains
from ..estimators.neighborhoods.single import Sites
from ..estimators.neighborhoods.summed import Everything
from ..estimators.row_function import Criterion
from ..estimators.transfers import is_logarithm
from ..keywords import Keyword
from ..models import Model
from ..models.copies import refutations, without_derived
from ..models.definition import EmptyCell
from ..models.offsets import finite
from ..models.regression import for_criterion
from ..runtime.cost import PRODUCT_SPEEDUP
from ..runtime.devices import Processes, on_device
from ..runtime.precision import precision
from ..runtime.threads import one_blas_thread
from ..sampling.enumeration import elimination_for_log_partition
from .parameters import Parameters, penalty, start_and_free
from .preconditioning import (
    DEFAULT_RANK,
    LARGE_SAMPLE,
    Preconditioner,
    Prepared,
    preconditioner_for,
    prepare_on_device,
    prepares_on_device,
)
from .runs import Runs
from .table_rows import TableRows
from .tabulation import Tabulation

# A shortcut is a faster form of a user's energy, derived from its trace. The two are compared on this many rows.
_GUARDED_ROWS = 128
# The most sampled states from which the Hessian of a likelihood is formed.
_MOST_DRAWS = 2**18
# A parameter's logit scale is how far a change of 1 in it moves a row's log-odds. A problem is rescaled once some logit
# scale has shrunk by `_LEAST_SHRINKAGE`. None is lowered by more than `_MOST_SHRINKAGE`, so that the Hessian of an
# energy that saturates is still found to be singular.
_LEAST_SHRINKAGE = 10
_MOST_SHRINKAGE = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(Parameters):
    """A model's `Parameters`, with the table that they are fitted to. `build_problem` makes one.

    A variant, such as a resample, is made by `dataclasses.replace`. That costs nothing, because the `rows` and the
    `preconditioner` are derived only when they are first read. A solver sees only pytrees: the `objective`, the
    `start`, the `scale` and the `basis`.

    Attributes:
        validation: held-out rows under the table's coding, on which a minibatch fit stops early, or None.
        dtype: the working precision.
        mesh: the devices that share the rows, or None for the default device alone.
        grouped: whether rows that lack different numbers of cells may have different shapes.
        logit_scale: if given, it replaces the one that is measured at the start. See `rescaled`.
        sums_whole_rows: whether the criterion sums over whole chains or graphs, and takes no single-site changes.
        tabulation: the changes of a linear energy's statistics. Variants with the same model and table share them.
    """

    model: Model
    table: Table
    validation: Table | None = None
    dtype: np.dtype
    seed: int = 0
    mesh: Mesh | None = None
    grouped: bool = True
    logit_scale: np.ndarray | None = None
    sums_whole_rows: bool = False
    tabulation: Tabulation = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.tabulation is None or not self.tabulation.serves(self.rows):
            object.__setattr__(self, "tabulation", Tabulation(self.rows))

    def suited_to(self, estimator: Estimator) -> "Problem":
        """The problem for a procedure that uses no estimator but this one."""
        neighborhood = estimator.neighborhood
        if isinstance(neighborhood, Everything):
            y = None if self.table.y is None else self.table.y[0]
            is_summed = elimination_for_log_partition(self.model, y) is not None
        else:
            is_summed = isinstance(neighborhood, Chains)
        # Any other transfer starts from the pseudolikelihood estimate.
        return replace(self, sums_whole_rows=True) if is_summed and is_logarithm(estimator.transfer) else self

    def cast(self, values: Any) -> Any:
        """The values as a NumPy array in the working precision."""
        return np.asarray(values, self.dtype)

    @cached_property
    def rows(self) -> TableRows:
        return TableRows(self.model, self.table, self.dtype, self.mesh, self.grouped)

    @property
    def is_streamed(self) -> bool:
        """Whether the table is too large to be held in memory, and so is streamed."""
        return isinstance(self.table, StreamedTable)

    def in_memory(self, purpose: str) -> "Problem":
        """The problem on one device, for work that reads single rows. An error begins with the `purpose`."""
        if self.is_streamed:
            raise InputError(
                f"{purpose} needs the table in memory, and this one is streamed. Fit it, or a part of it, without "
                f"{Keyword.call('stream')}."
            )
        return self if self.mesh is None else replace(self, mesh=None)

    def objective(self, estimator: Estimator) -> Objective:
        """Minus the estimator's criterion on the table, plus the ridge penalty."""
        if isinstance(estimator.neighborhood, Everything):
            source, contexts = self.rows.source_with_contexts
        else:
            source = self.rows.source_for(estimator.neighborhood, self.tabulation.of(estimator.neighborhood))
            contexts = None
        criterion = Criterion(for_criterion(self.model, self.dtype), estimator, contexts)
        return on_device(Objective(criterion, source, *self._ridge_and_free))

    @cached_property
    def _ridge_and_free(self) -> tuple[jax.Array, jax.Array]:
        """`ridge` and `free` on the device. They are moved only once, since they may take hundreds of megabytes."""
        with precision(self.dtype):
            return jax.device_put((self.l2.expanded(self.dtype), self.free))

    def work(self, objective: Objective) -> tuple[float, float]:
        """The work of one gradient and of one factored Hessian, in units of about a nanosecond on a CPU."""
        size = self.model.size
        if not isinstance(objective.m, Criterion):  # It is a likelihood whose log Z comes from sampled states.
            return math.inf, _MOST_DRAWS * size**2 / PRODUCT_SPEEDUP
        of_gradient = 0.0
        of_hessian = size**3 / 6 / PRODUCT_SPEEDUP  # the work of the Cholesky factorisation
        for part in objective.rows.parts():
            cost = gradient_cost(objective.m, self.cast(self.theta), part)
            count = part.row_count() if self.table.has_missing_cells else self.rows.capacity
            of_gradient += cost.total(count)
            of_hessian += hessian_work(objective.m, cost, count, part)
        return float(of_gradient), float(of_hessian)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        """The object that computes the start, the parameters' scales and the solver's change of variables."""
        return self._preconditioner_at(self._model_start())

    @cached_property
    def _prepared(self) -> Preconditioner | Prepared:
        """What a smooth solver needs of the `preconditioner`. One program on the device computes a large model's."""
        if not prepares_on_device(self.model):
            return self.preconditioner
        theta = self.cast(self._model_start())
        with precision(self.dtype):
            rows = self.rows.sample_on_device
            return prepare_on_device(self.model, theta, rows, *self._ridge_and_free, self.rows.capacity)

    def _model_start(self) -> np.ndarray:
        sample = self.rows.sample
        return self.with_given(self.model.definition.start(sample.data.x, sample.weight.astype(float), self.seed))

    def _preconditioner_at(self, theta: np.ndarray) -> Preconditioner:
        kind = preconditioner_for(self.model, self.sums_whole_rows)
        rows = self.rows.sample
        # It reads only a sample of a long table, which does not repay tabulating all the rows.
        is_repaid = len(rows.weight) <= LARGE_SAMPLE and not self.sums_whole_rows
        if is_repaid or Sites() in self.tabulation.known:
            rows = rows._replace(data=rows.data._replace(changes=self.tabulation.of(Sites())))
        return kind(self.model, rows, self.cast(theta), self.ridge, self.free, self.rows.capacity)

    @property
    def start(self) -> np.ndarray:
        """Where solvers begin: at the given values, and elsewhere at the preconditioner's. Do not change the array."""
        return self.with_given(self._prepared.start)

    @cached_property
    def scale(self) -> Scale:
        logit_scale = self._prepared.logit_scale if self.logit_scale is None else self.logit_scale
        return Scale(self.cast(logit_scale), self.cast(self.table.observation_weight))

    def basis(self, theta: np.ndarray, rank: int = DEFAULT_RANK) -> Any:
        """The linear map from a solver's variables to θ, which suits the points near this θ."""
        if self.has_linear_model:
            return self._prepared.constant_basis
        return jax.device_put(self._preconditioner_at(theta).basis(rank))

    def logit_scale_at(self, theta: np.ndarray) -> np.ndarray:
        """`scale.logit_scale` as measured at θ. It differs from that at the start only if the model is nonlinear."""
        if self.has_linear_model:
            return self.scale.logit_scale
        return self.cast(self._preconditioner_at(theta).logit_scale)

    def rescaled(self, theta: np.ndarray) -> "Problem | None":
        """The problem that starts at θ with its logit scales measured there, or None if none has shrunk much."""
        if self.is_linear:
            return None
        before = self.scale.logit_scale
        logit_scale = np.maximum(self.logit_scale_at(theta), before / _MOST_SHRINKAGE)
        if np.all(logit_scale > before / _LEAST_SHRINKAGE):
            return None
        return replace(self.starting_at(theta), logit_scale=logit_scale)

    @cached_property
    def has_linear_model(self) -> bool:
        """Whether the model's energy is linear in θ."""
        y = self.rows.sample.data.y
        return self.model.definition.is_linear(None if y is None else y[0])

    @property
    def is_linear(self) -> bool:
        """True if the energy is linear in θ and no missing cells are summed out."""
        return not self.table.has_missing_cells and self.has_linear_model

    def has_one_optimum(self, m: Any) -> bool:
        """Whether the row function is a concave criterion, which a ridge on every free parameter makes strictly so."""
        is_concave = isinstance(m, Criterion) and m.estimator.transfer.concave
        return is_concave and not (self.free & self.l2.equals(0)).any() and self.is_linear

    @cached_property
    def empty_cells(self) -> list[EmptyCell]:
        """The table's empty cells that send parameters to infinity, because none of those is fixed or penalised."""
        free_unpenalised = self.free_unpenalised
        if self.table.has_missing_cells or not free_unpenalised.any():
            return []
        sample = self.rows.sample_on_device if prepares_on_device(self.model) else self.rows.sample
        with one_blas_thread(numpy_only=True), precision(self.dtype):
            cells = self.model.definition.empty_cells(sample.data.x, free_unpenalised)
        return list(compress(cells, self.table.lacks([(cell.sites, cell.states) for cell in cells])))

    def guarded_at(self, theta: np.ndarray) -> "Problem":
        """This problem, or a copy that evaluates the plain energy if its derived faster form is wrong at θ."""
        if not self.model.definition.needs_guard:
            return self
        rows = self.rows.sample.data
        # The search for a nonlinear energy's unidentified directions takes single-site changes under any criterion.
        uses_shortcut = not (self.sums_whole_rows and self.has_linear_model)
        refuted = refutations(self.model, self.cast(theta), rows.x, rows.y, _GUARDED_ROWS, uses_shortcut)
        shortcut, graph = (any(Processes.of(self.mesh).gather(is_refuted)) for is_refuted in refuted)
        return replace(self, model=without_derived(self.model, shortcut, graph)) if shortcut or graph else self


def build_problem(
    model: Model,
    table: Table,
    *,
    dtype: np.dtype,
    validation: Table | None = None,
    init: Any = None,
    fixed: Any = None,
    l2: Any = None,
    l1: Any = None,
    seed: int = 0,
    mesh: Mesh | None = None,
    is_made_for_table: bool = False,
) -> Problem:
    """The problem of fitting a frozen model to a coded table.

    The keywords are those of `fit`. `is_made_for_table` says that the model was given by its name. The model may hold
    some parameters whose estimates would be infinite on this table, and the table then gets a note that says so.
    """
    theta, given, free = start_and_free(model, init, fixed)
    ridge = penalty(model, l2, "l2")
    ridge[~free] = 0
    lasso = None if l1 is None else penalty(model, l1, "l1") * free
    infinite = np.isinf(theta) if fixed is not None and np.isinf(theta).any() else None
    problem = Problem(
        model=model,
        table=table,
        validation=validation,
        theta=theta if infinite is None else finite(theta),
        infinite=infinite,
        given=given,
        free=free,
        l2=Runs.of(ridge),
        l1=lasso if lasso is not None and lasso.any() else None,
        dtype=dtype,
        seed=seed,
        mesh=mesh,
    )
    held = model.definition.held_parameters(table, free, problem.free_unpenalised, is_made_for_table)
    if held is None:
        return problem
    return replace(problem.holding(held.mask, held.values), table=replace(table, notes=(*table.notes, held.note)))
