"""A table's rows as the engine reads them: merged, grouped by their missing cells, padded and put on the devices."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.sharding import Mesh

from ..data.streamed import StreamedTable
from ..data.table import Table, distinct_rows
from ..engine.rows import SHORTEST_LENGTH, Parts, Rows, Source
from ..engine.sources import HostShares
from ..estimators.changes import Changes
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row import Row
from ..estimators.used_components import used_components
from ..limits import limits
from ..models import Model
from ..models.marginal import cost_in_energies, elimination_for_missing
from ..runtime.precision import precision
from ..sampling.enumeration import elimination_for_log_partition

# Rows are padded to join the next part if that costs fewer than this many extra energies.
_MOST_PADDED_ENERGIES = 4096
# The most numbers in the gradients of log Z at all the distinct values of y.
_MOST_CONTEXT_NUMBERS = 2**24
# Elimination is faster on a batch of rows than on each y in turn, unless a y has this many rows on average.
_ROWS_PER_ELIMINATED_CONTEXT = 4
# A row whose missing cells take the time of more energies than this is padded as a large model's rows are.
_COSTLY_ROW_ENERGIES = 256
# The rows of a large model are padded by at most 1/`_LARGE_MODEL_STEPS` of the next power of two.
_LARGE_MODEL_STEPS = 64


@dataclass(frozen=True, eq=False)
class TableRows:
    """A table's rows in the forms that a fit needs. Each is made when it is first read, since a refit may need none.

    Attributes:
        mesh: the devices that share the rows, or None for the default device alone.
        grouped: whether rows that lack different numbers of cells may have different shapes.
    """

    model: Model
    table: Table
    dtype: np.dtype
    mesh: Mesh | None
    grouped: bool

    @property
    def capacity(self) -> int:
        """A bound on the distinct rows that depends on the table's shape alone, and so fixes the compiled shapes."""
        if self.model.conditional or self.table.has_missing_cells:
            return self.table.length
        return min(self.table.length, math.prod(self.model.sizes[:64]))  # No table has 2^64 rows.

    @cached_property
    def sample(self) -> Rows:
        """NumPy rows that set the start and the scales: the distinct rows, with their missing cells imputed.

        Of a streamed table they are a random sample.
        """
        x, y, weight, weight2 = self.table.imputed_sample()
        if y is not None and y.dtype.kind == "f":
            y = np.asarray(y, self.dtype)
        is_observed = x >= 0 if self.table.ignoring else None
        return Rows(Row(x, y, is_observed), np.asarray(weight, self.dtype), np.asarray(weight2, self.dtype))

    @cached_property
    def source(self) -> Source:
        """All the rows, as a criterion is summed over them."""
        assert not self.table.skipping, "which components count depends on the neighborhood; see `source_for`"
        if self._is_streamed:
            x, y, weight, weight2 = self.table.merged()
            return self._placed(Rows(Row(x, y), weight, weight2))
        return self._source_of(self.sample)

    def source_for(self, neighborhood: Neighborhood, changes: tuple[Changes, ...] = ()) -> Source:
        """The `source` for a criterion of this neighborhood, with any tabulated `changes` of the distinct rows.

        Components that change a skipped site have no weight.
        """
        if not self.table.skipping and not changes:
            return self.source
        key = (neighborhood if self.table.skipping else None, *(each.neighborhood for each in changes))
        if key not in self._sources:
            data = self.sample.data._replace(changes=changes)
            if self.table.skipping:
                used_sites = self.table.used_sites[self.table.unique_rows[0]]
                weights = used_components(neighborhood, self.model.sizes, used_sites)
                assert weights is not None, "a fit that skips sites is refused unless its components' sites are known"
                data = data._replace(weights=weights)
            self._sources[key] = self._source_of(self.sample._replace(data=data))
        return self._sources[key]

    @cached_property
    def _sources(self) -> dict[Hashable, Source]:
        """The results of `source_for`. A sharded source's rows stay on the host only while it is kept here."""
        return {}

    @cached_property
    def source_with_contexts(self) -> tuple[Source, np.ndarray | None]:
        """The rows, and the distinct values of y that they refer to by number, so that each needs only one log Z.

        If there is no y, or too many values of it, this is the plain `source` and None.
        """
        y = None if self._is_streamed else self.sample.data.y
        if y is None:
            return self.source, None
        first_rows, context = distinct_rows(y)
        slots = 1 << (len(first_rows) - 1).bit_length()  # A round number lets similar tables share a program.
        most_slots = len(y)
        if elimination_for_log_partition(self.model, y[0]):
            most_slots = max(len(y), SHORTEST_LENGTH) // _ROWS_PER_ELIMINATED_CONTEXT
        if slots > most_slots or slots * self.model.size > _MOST_CONTEXT_NUMBERS:
            return self.source, None
        rows = self.sample._replace(data=self.sample.data._replace(context=context))
        return self._source_of(rows), y[np.resize(first_rows, slots)]

    @cached_property
    def sample_on_device(self) -> Rows:
        """The `sample` on the default device. It is the `source` itself where the two have the same rows."""
        if self.mesh is None and not (self._is_streamed or self.table.has_missing_cells or self.table.skipping):
            return self.source.as_rows()
        with precision(self.dtype):
            return self.sample.packed(steps=_LARGE_MODEL_STEPS)

    @property
    def eliminates_missing_cells(self) -> bool:
        """Whether elimination sums out the missing cells of some rows."""
        return self.table.has_missing_cells and self._elimination_cost < math.inf

    @cached_property
    def _elimination_cost(self) -> float:
        """The cost in energies of eliminating the emptiest row's missing cells. It is infinite if they are listed."""
        y = self.sample.data.y
        most_missing = int((self.table.x < 0).sum(axis=1).max())
        with precision(self.dtype):
            elimination = elimination_for_missing(self.model, None if y is None else y[0], most_missing)
        return math.inf if elimination is None else cost_in_energies(elimination)

    @property
    def _is_streamed(self) -> bool:
        return isinstance(self.table, StreamedTable)

    def _source_of(self, rows: Rows) -> Source:
        """The source of the table's distinct rows, whose missing cells are marked again."""
        if not self.table.has_missing_cells:
            return self._placed(rows, self.capacity)
        is_missing = self.table.x[self.table.unique_rows[0]] < 0
        parts = _parts_by_missing_count(rows, is_missing, max(self.model.sizes), self._elimination_cost, self.grouped)
        return Parts.of([self._placed(part) for part in parts])

    def _placed(self, rows: Rows, capacity: int = 0) -> Source:
        with precision(self.dtype):
            if self.mesh is not None or self._is_streamed:
                return HostShares(rows, self.dtype, self.mesh, may_stream=self._is_streamed).source()
            # Padding lets tables of about one length share a program. For costly rows it costs more than it saves.
            has_costly_rows = self.eliminates_missing_cells and self._elimination_cost > _COSTLY_ROW_ENERGIES
            if has_costly_rows or self.model.size >= limits().large_model_parameters:
                return rows.packed(steps=_LARGE_MODEL_STEPS)
            return rows.packed(capacity)


def _parts_by_missing_count(
    rows: Rows, is_missing: np.ndarray, states: int, elimination_cost: float, grouped: bool
) -> list[Rows]:
    """Split rows, which are in order of their number of missing cells, into a part for each such number.

    Each part is compiled on its own, so a small one joins the next. Unless `grouped`, all of them do. No row costs more
    energies than `elimination_cost`, so the emptiest rows all share one part.
    """
    missing_counts = is_missing.sum(axis=1)
    widths = np.unique(missing_counts).tolist()
    energies = {width: min(states**width, elimination_cost) for width in widths}
    # Where most rows take an elimination anyway, the others may as well, and one program serves them all.
    is_grouped = grouped and energies[int(missing_counts[len(missing_counts) // 2])] < elimination_cost
    parts = []
    start = 0
    for width, next_width in zip(widths, [*widths[1:], None], strict=True):
        stop = int(np.searchsorted(missing_counts, width, "right"))
        if next_width is not None:
            padded_energies = (stop - start) * (energies[next_width] - energies[width])
            if not is_grouped or (width > 0 and padded_energies < _MOST_PADDED_ENERGIES):
                continue
        part = rows.sliced(start, stop)
        parts.append(_with_missing_sites(part, is_missing[start:stop], width) if width else part)
        start = stop
    return parts


def _with_missing_sites(rows: Rows, is_missing: np.ndarray, width: int) -> Rows:
    """The rows with their missing cells set to 0 and listed in `missing_sites` [N, width], which is padded with −1."""
    sites = np.argsort(~is_missing, axis=1, kind="stable")[:, :width].astype(np.int32)
    missing_sites = np.where(np.take_along_axis(is_missing, sites, axis=1), sites, -1)
    return rows._replace(data=rows.data._replace(x=rows.data.x * ~is_missing, missing_sites=missing_sites))
