"""The validation rows of a minibatch fit: a share of its table, or other rows under the table's coding."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ..data.dependence import Dependence
from ..data.roles import read_amounts
from ..data.spec import TableSpec
from ..data.streamed import StreamedTable
from ..data.table import Table, weights_with_mean_one
from ..errors import InputError, plural
from ..io.files import read_new_rows
from ..keywords import Keyword
from ..models import Model
from ..pandas_labels import check_same_rows
from ..runtime.packed_y import labelled_leaf
from .result.prediction import FittedModel

_MOST_SPLIT_COUNTS = 10**9  # NumPy's limit on a hypergeometric draw


def training_and_validation(
    model: Model, table: Table, validation: Any, spec: TableSpec, settings: dict[str, Any], seed: int
) -> tuple[Table, Table]:
    """The table to train on, with a note on the validation rows, and those rows. `settings` say how it was read."""
    if isinstance(table, StreamedTable):
        raise InputError(
            f"{Keyword('validation')} needs the table in memory, and this one is streamed. Fit a part of it without "
            f"{Keyword.call('stream')}."
        )
    if table.skipping or table.is_one_row:
        raise InputError(
            f"{Keyword('validation')} needs a table of several rows, with no skipped sites. Leave it out, or use "
            f"{Keyword('missing', 'marginalize')}."
        )
    if isinstance(validation, Real | np.bool_) or getattr(validation, "shape", None) == ():
        table, held_out, note = _split(table, validation, np.random.default_rng(seed))
    else:
        held_out, note = _NewRows(model, table, settings).coded(validation, spec)
    return replace(table, notes=(*table.notes, note)), held_out


def _split(table: Table, share: Any, rng: np.random.Generator) -> tuple[Table, Table, str]:
    """The table less a share of its observations, those observations, and a note that says how they were chosen."""
    if not 0 < share < 1:
        raise InputError(
            f"{Keyword('validation')} is the share of the rows to hold out, above 0 and below 1, or the held-out rows "
            f"themselves; got {share!r}."
        )
    design = table.dependence
    counts = table.counts
    if design.clusters is not None:
        cluster_count = int(design.clusters.max()) + 1
        held_clusters = rng.permutation(cluster_count)[: _held_out_of(cluster_count, share, "clusters")]
        held_counts = counts * np.isin(design.clusters, held_clusters)
        which = f", in {plural(len(held_clusters), 'whole cluster')}"
    elif design.lags is not None:
        held_counts = counts * (np.arange(len(counts))[::-1] < _held_out_of(len(counts), share, "rows"))
        which = ", the last in time"
    elif not (counts % 1).any() and table.n < _MOST_SPLIT_COUNTS:  # A row that occurs often is in both parts.
        held_counts = rng.multivariate_hypergeometric(counts.astype(int), _held_out_of(int(table.n), share, "rows"))
        which = ", at random"
    else:
        held_counts = counts * (rng.permutation(len(counts)) < _held_out_of(len(counts), share, "rows"))
        which = ", at random"
    note = f"Held out for validation: {held_counts.sum():,.10g} of {table.n:,.10g} rows{which}."
    return table.recounted(counts - held_counts), table.recounted(held_counts), note


def _held_out_of(count: int, share: Any, units: str) -> int:
    """How many of `count` rows or clusters to hold out."""
    held = round(count * float(share))
    if not 0 < held < count:
        raise InputError(
            f"A share of {share:g} holds out {held:,} of the {count:,} {units}, and both parts need some. Give another "
            f"share as {Keyword('validation')}, or the held-out rows themselves."
        )
    return held


class _NewRows(FittedModel):
    """Reads rows for a fit that is yet to be made, just as `Fit.score` will read them."""

    def __init__(self, model: Model, table: Table, settings: dict[str, Any]) -> None:
        self.model = model
        self.coding = table.coding
        self._table = table
        self._settings = settings

    def coded(self, validation: Any, spec: TableSpec) -> tuple[Table, str]:
        """The table of the rows, or of the pair (rows, y), and a note on how many are used."""
        table = self._table
        try:
            x, y, counts, weights = self._read(validation, spec)
        except InputError as error:
            raise InputError(f"In the validation rows: {error}") from None

        # A validation row may cost no more than a training row does, so it may lack no more cells.
        most_missing = len(self.coding) - 1 if table.ignoring else (table.x < 0).sum(axis=1).max()
        is_usable = (x < 0).sum(axis=1) <= most_missing
        if y is not None:
            is_usable &= np.isfinite(y.reshape(len(y), -1)).all(axis=1)
        rows = np.flatnonzero(is_usable & (counts > 0) & (weights > 0))
        if not rows.size:
            raise InputError(f"{Keyword('validation')} has no usable row. Give some complete rows.")
        held_out = replace(
            table,
            x=x[rows].astype(table.x.dtype),
            y=None if y is None else y[rows],
            counts=counts[rows],
            weights=weights_with_mean_one(weights[rows], counts[rows]),
            length=len(x),
            dependence=Dependence(),
            kept=rows,
        )
        note = f"Validated on {held_out.n:,.10g} other rows."
        if not is_usable.all():
            note += f" Left out of those for missing values: {plural(int((~is_usable).sum()), 'row')}."
        return held_out, note

    def _read(self, validation: Any, spec: TableSpec) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The states, y, counts and weights of all the rows. Counts and weights come from columns of the same names."""
        is_pair = isinstance(validation, tuple) and len(validation) == 2
        data, given_y = validation if is_pair else (validation, None)
        like = self._table.y
        if like is None and is_pair:
            raise InputError("A pair is (rows, y), and this model takes no y. Give the rows alone.")
        if like is not None and given_y is None and not self._table.features:
            raise InputError("This model is conditional, so give the rows with their y, as the pair (rows, y).")
        check_same_rows(rows=data, y=labelled_leaf(given_y))
        sheet = read_new_rows(data, self.coding)
        x = self.encode(sheet)
        y = None if like is None else self._y(given_y, sheet)
        if like is not None and y is not None and y.shape != (len(x), *like.shape[1:]):
            raise InputError(f"y must have the shape {(len(x), *like.shape[1:])}, like the table's, not {y.shape}.")
        counts, weights = (
            read_amounts(sheet, name if isinstance(name, str) and name in sheet.names else None, role)
            for role, name in [("counts", spec.counts), ("weights", spec.weights)]
        )
        return x, y, counts, weights
