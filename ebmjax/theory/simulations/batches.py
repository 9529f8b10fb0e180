"""The tables of all of a study's models and sizes, drawn and fitted as one stream of batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, tee
from typing import Any, NamedTuple

import numpy as np

from ...engine.batches import itemwise, map_batches
from ...engine.reduction import chunk_budget
from ...engine.status import Status
from ...errors import plural
from ...estimators import Estimator
from ...fitting.procedure import Procedure
from ...keywords import Keyword
from ...models.model import Model
from ...notes import Note, Remedy
from ...procedures.lasso.penalised import Penalised
from ..populations.distributions import Enumerated, Population
from .fitters import FitSettings, Fitter, TableFits, estimator_fitter, fits_together
from .procedure_fitters import procedure_fitter
from .result import Simulation


class Design(NamedTuple):
    """What a study does at each model: it fits `datasets` tables of each of the `sizes` by each of the `methods`."""

    methods: dict[str, Estimator | Procedure]
    sizes: list[int]
    datasets: int
    settings: FitSettings
    has_many_models: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.sizes), len(self.methods), self.datasets

    @property
    def has_lasso(self) -> bool:
        return any(isinstance(method, Penalised) for method in self.methods.values())

    def case(self, source: Population, seed: int) -> "Case":
        """The study at this population. Call it within that population's scope."""
        settings = self.settings._replace(seed=seed)
        fitters = [
            estimator_fitter(source, method, label, settings)
            if isinstance(method, Estimator)
            else procedure_fitter(source, method, settings)
            for label, method in self.methods.items()
        ]
        return Case(source, fitters, seed)


class Case(NamedTuple):
    """One model of a study: its population, a fitter for each method, and the seed of its tables."""

    source: Population
    fitters: list[Fitter]
    seed: int


class _Batch(NamedTuple):
    """`width` tables of one case, from the one numbered `first` on. The size is the design's with this `place`.

    The tables are padded to `capacity` rows.
    """

    case: Case
    place: int
    first: int
    width: int
    capacity: int


def simulations(
    design: Design, cases: Iterable[Case], report: Callable[[int], None]
) -> Iterator[tuple[Case, Simulation]]:
    """Each case with its result, in order. Only a few are held at a time. `report` is told how many tables are done."""
    cases = iter(cases)
    first_case = next(cases, None)
    if first_case is None:
        return
    source = first_case.source
    mesh = design.settings.mesh
    serial = (
        fits_together()
        or mesh is not None
        or source.model.definition.uses_lapack(source.example_y)
        or not isinstance(source, Enumerated)
    )

    def draw_and_fit(batch: _Batch) -> list[TableFits | None]:
        n = design.sizes[batch.place]
        count = min(batch.width, design.datasets - batch.first)
        numbers = batch.first + np.arange(batch.width) % count  # A short last batch repeats its tables.
        tables = batch.case.source.tables(n, batch.case.seed, numbers, batch.capacity)
        return [fitter.fit and fitter.fit(tables, n) for fitter in batch.case.fitters]

    to_run, to_store = tee(batch for case in chain([first_case], cases) for batch in _batches(design, case))
    results = map_batches(itemwise(draw_and_fit), to_run, serial=serial)
    fits = TableFits.failed(design.shape, source.model.size)
    done = 0
    for (case, place, first, width, _), of_methods in zip(to_store, results, strict=True):
        count = min(width, design.datasets - first)
        for e, of_method in enumerate(of_methods):
            for whole, part in zip(fits, of_method or (), strict=False):
                whole[place, e, first : first + count] = part[0, :count]
        done += count
        report(done)
        if (place + 1, first + count) == (len(design.sizes), design.datasets):
            yield case, _result(design, case, fits)
            fits = TableFits.failed(design.shape, source.model.size)


def _batches(design: Design, case: Case) -> Iterator[_Batch]:
    mesh = design.settings.mesh
    devices = 1 if mesh is None else mesh.size
    unknowns = max(fitter.unknowns for fitter in case.fitters)
    for place, n in enumerate(design.sizes):
        share = math.ceil(design.datasets / devices)
        capacity = case.source.row_capacity(n, coarse=design.has_many_models)
        width = devices * _batch_width(capacity, unknowns, share)
        for first in range(0, design.datasets, width):
            yield _Batch(case, place, first, width, capacity)


def _batch_width(rows: int, parameters: int, datasets: int) -> int:
    """How many tables of this many rows go into one batch. The batches are made about equal, to need little padding."""
    if fits_together():  # the tables' scores and Hessians are then all in memory at once
        widest = min(chunk_budget() // (4 * max(rows, parameters) * parameters), 1024)
    else:  # short batches share a CPU's cores evenly
        widest = min(2**22 // (rows * parameters), 64)
    batches = math.ceil(datasets / max(widest, 1))
    return math.ceil(datasets / batches)


def _result(design: Design, case: Case, fits: TableFits) -> Simulation:
    source, fitters, _ = case
    free = design.settings.free
    selection = np.full((*design.shape, 2), np.nan)
    for e, method in enumerate(design.methods.values()):
        if isinstance(method, Penalised):
            selection[:, e] = _selection_rates(source.model, free, fitters[e].target, fits.theta[:, e])
    failures = failure_notes(int(np.sum(fits.status != Status.CONVERGED)), fits.status.size)
    notes = [*source.notes, *(note for fitter in fitters for note in fitter.notes), *failures]
    return Simulation(
        n=np.array(design.sizes),
        labels=tuple(design.methods),
        names=source.model.names,
        target=np.array([fitter.target for fitter in fitters], float),
        sigma=np.array([fitter.sigma for fitter in fitters]),
        theta=fits.theta,
        se=fits.se,
        intervals=fits.intervals,
        level=design.settings.level,
        notes=tuple(dict.fromkeys(notes)),
        _codes=fits.status,
        _free=free,
        _has_lasso=design.has_lasso,
        _selection=selection,
    )


def _selection_rates(model: Model, free: np.ndarray, truth: Any, thetas: np.ndarray) -> np.ndarray:
    """The sensitivity and specificity […, 2] of estimates […, P]. A Potts edge's whole table counts once."""
    candidates = np.flatnonzero(free & ~model.definition.spared_by_penalty())
    groups = model.definition.lasso_groups()[candidates]
    order = np.argsort(groups, kind="stable")
    group_starts = np.unique(groups[order], return_index=True)[1]

    def nonzero_groups(theta: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(theta[..., candidates[order]] != 0, group_starts, axis=-1)

    present = nonzero_groups(truth)
    kept = nonzero_groups(thetas)
    with np.errstate(invalid="ignore"):
        sensitivity = np.sum(kept & present, axis=-1) / present.sum()
        specificity = np.sum(~kept & ~present, axis=-1) / np.sum(~present)
    return np.stack([sensitivity, specificity], axis=-1)


def failure_notes(failed: int, fits: int) -> list[str]:
    """A note on the fits that failed, if any did."""
    if not failed:
        return []
    finding = (
        f"{failed:,} of {plural(fits, 'fit')} failed, most often because a table was separated. The summaries "
        "leave them out, so an estimator that fails often looks better than it is."
    )
    return [Note(finding, Remedy("A penalty, such as {}, helps.", Keyword("l2", 1)))]
