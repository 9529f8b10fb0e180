"""Whether the changes of a linear energy's statistics are worth tabulating for a table, and their tabulation."""

import math
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ..data.streamed import StreamedTable
from ..engine.objective import gradient_cost
from ..engine.reduction import power_of_two_within
from ..estimators import contrastive
from ..estimators.changes import Changes, changes_of_row, changes_of_rows, tabulated_as
from ..estimators.estimator import NAMED
from ..estimators.neighborhoods.base import Neighborhood, Union
from ..estimators.neighborhoods.single import Sites
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..limits import limits
from ..runtime.cost import measure, probe
from ..runtime.memory import device_capacity
from ..runtime.precision import precision
from ..runtime.programs import program
from ..runtime.progress import Progress
from .table_rows import TableRows

# A fit with its preconditioner and its errors costs at least about this many gradients.
_GRADIENTS_PER_FIT = 30
# The tabulated numbers may take this share of memory. Padding and the device's copy take several times as much.
_MEMORY_SHARE = 1 / 32
# The work, in nanoseconds on a CPU, after which the tabulation returns to Python, which can show progress or stop it.
_VISIT_WORK = 5e8

_compiled_changes = program(changes_of_rows)


@dataclass(frozen=True, eq=False)
class Tabulation:
    """The `Changes` of a table's distinct rows. Those of a neighborhood are tabulated once, when they are first needed.

    Attributes:
        known: the changes of each neighborhood that was considered, as NumPy arrays, or None if the energy serves.
    """

    rows: TableRows
    known: dict[Neighborhood, Changes | None] = field(default_factory=dict)

    @property
    def is_in_use(self) -> bool:
        """Whether the changes of any neighborhood have been tabulated."""
        return any(changes is not None for changes in self.known.values())

    def serves(self, rows: TableRows) -> bool:
        """Whether these are the same rows under the same energy, wherever they are placed."""
        return rows.table is self.rows.table and rows.model is self.rows.model and rows.dtype == self.rows.dtype

    def of(self, neighborhood: Neighborhood) -> tuple[Changes, ...]:
        """The changes that serve the neighborhood, or those of its parts for which they are worth having."""
        if isinstance(neighborhood, Union):
            return self.of(neighborhood.first) + self.of(neighborhood.second)
        listed = tabulated_as(neighborhood)
        if listed is None:
            return ()
        if listed not in self.known:
            with precision(self.rows.dtype):
                work = self._work_if_worthwhile(listed)
                self.known[listed] = None if work is None else self._tabulated(listed, work)
        changes = self.known[listed]
        return () if changes is None else (changes,)

    def _work_if_worthwhile(self, neighborhood: Neighborhood) -> float | None:
        """The work of tabulating one component of one row, or None if the changes do not fit or would save no time."""
        model = self.rows.model
        table = self.rows.table
        # Summing out missing cells makes an energy nonlinear, and a built-in model has its own shortcuts.
        if model.definition.is_built_in or isinstance(table, StreamedTable) or table.has_missing_cells:
            return None
        states = self._states()
        if not model.definition.is_linear(jax.tree.map(itemgetter(0), states.y)):
            return None
        theta: Any = np.zeros(model.size, self.rows.dtype)
        count = neighborhood.count(model.sizes)
        most_numbers = min(limits().tabulated_numbers, _MEMORY_SHARE * device_capacity() / theta.itemsize)
        if self.rows.capacity * count * model.size > most_numbers:
            return None
        # The criterion uses any shortcut that the energy has. A fit by `pl` needs this same trace.
        criterion = Criterion(model, NAMED["pl"] if neighborhood == Sites() else contrastive(neighborhood))
        gradient = gradient_cost(criterion, theta, self.rows.source_for(neighborhood))
        work_without = _GRADIENTS_PER_FIT * gradient.total(len(states.x))
        if work_without < limits().tabulation_saving:
            return None

        some = np.arange(min(count, 16), dtype=np.int32)  # enough that the row's own energy counts for little
        of_rows = jax.vmap(lambda row, some: changes_of_row((model, neighborhood, theta), row, some), (0, None))
        traced, (changes, _) = jax.make_jaxpr(of_rows, return_shape=True)(probe(states), some)
        work = measure(traced).work / len(some)
        numbers = count * changes.offsets.shape[-1] * (model.size + 1)
        work_with = len(states.x) * (count * work + _GRADIENTS_PER_FIT * numbers)
        is_worthwhile = work_without - work_with >= limits().tabulation_saving
        return work if is_worthwhile and self.rows.capacity * numbers <= most_numbers else None

    def _tabulated(self, neighborhood: Neighborhood, work: float) -> Changes | None:
        """The changes of all the rows, a block at a time. None if they fail to give the energy at a random θ."""
        model = self.rows.model
        states = self._states()
        length = len(states.x)
        count = neighborhood.count(model.sizes)
        width = math.ceil(count / math.ceil(count * work / _VISIT_WORK))
        height = power_of_two_within(min(_VISIT_WORK / (width * work), 2 * self.rows.capacity - 1))
        theta = np.random.default_rng(0).normal(size=model.size).astype(self.rows.dtype)
        blocks = [(row, component) for row in range(0, length, height) for component in range(0, count, width)]

        changes = None
        with Progress(None) as progress:
            for done, (first_row, first_component) in enumerate(blocks):
                progress.update("tabulating the changes of the energy's statistics", done / len(blocks))
                # The last row and the last component fill their blocks.
                rows = np.arange(first_row, first_row + height).clip(max=length - 1)
                components = np.arange(first_component, first_component + width, dtype=np.int32).clip(max=count - 1)
                chosen = jax.tree.map(itemgetter(rows), states)
                block, agrees = jax.device_get(_compiled_changes(model, neighborhood, theta, chosen, components))
                if not agrees:
                    return None
                if changes is None:
                    changes = jax.tree.map(lambda part: np.empty((length, count, *part.shape[2:]), part.dtype), block)
                for whole, part in zip(jax.tree.leaves(changes), jax.tree.leaves(block), strict=True):
                    whole[rows[:, None], components] = part
        return changes

    def _states(self) -> Row:
        data = self.rows.sample.data
        return Row(data.x, data.y)
