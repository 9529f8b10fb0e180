"""Running a `Study`: its models in turn, after any that its file holds."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ...engine.batches import counter
from ...errors import InputError, listing, plural
from ...estimators import Estimator
from ...io.writing import PathLike
from ...models.model import Model
from ...runtime.devices import Processes
from ...runtime.progress import Progress
from ..arguments import gives_values
from ..populations.building import population
from ..populations.distributions import Population
from .batches import Case, Design, failure_notes, simulations
from .csv_file import StudyFile
from .fitters import seed_for
from .result import Simulation, simulation_columns
from .study import Study, summary_titles

_MOST_SUMMARIES = 2**28  # numbers in all
_MOST_NOTES = 5  # about single models


@dataclass(frozen=True)
class _Models:
    """A study's models, which are simulated when their results are asked for.

    Attributes:
        first: the population of model 0. The others share its frozen model.
        options: the keywords of `population`.
        notes: each note on a model so far, with the number of the first model that it is about.
    """

    first: Population
    thetas: np.ndarray
    seeds: list[int]
    design: Design
    options: dict[str, Any]
    notes: dict[str, int] = field(default_factory=dict)

    def results(self, numbers: range, report: Callable[[int], None]) -> Iterator[tuple[Simulation, np.ndarray]]:
        """The fits and the summaries [K, E, P, T] of the models with these numbers, in turn."""
        titles = summary_titles(self.design.has_lasso)
        results = simulations(self.design, map(self._case, numbers), report)
        for number, (case, result) in zip(numbers, results, strict=True):
            for fitter in case.fitters:
                for note in fitter.notes:
                    self.notes.setdefault(note, number)
            columns = simulation_columns(result)
            columns["unmixed"] = np.full(len(columns["n"]), case.source.unmixed)
            summaries = np.stack([columns[title] for title in titles], axis=-1)
            yield result, summaries.reshape(*result.bias.shape, len(titles))

    def _case(self, number: int) -> Case:
        seed = self.seeds[number]
        if number == 0:
            return self.design.case(self.first, seed)
        with population(self.first.model, self.thetas[number], **self.options, seed=seed) as source:
            return self.design.case(source, seed)


def run_study(
    model: Model,
    thetas: np.ndarray,
    design: Design,
    options: dict[str, Any],
    out: PathLike | None,
    keep_fits: bool,
    display: Progress,
) -> Study:
    """Simulate at each row of `thetas`, after any that the file `out` holds. `options` are those of `population`."""
    titles = summary_titles(design.has_lasso)
    shape = (len(thetas), *design.shape[:2], model.size, len(titles))
    _check_study(shape, design, options)
    summaries = np.zeros(shape)
    seeds = [seed_for(theta, design.settings.seed) for theta in thetas]
    processes = Processes.of(design.settings.mesh)
    file = None
    kept = []

    def resume() -> tuple[int, np.ndarray] | None:
        """On the first process, open the file and read the models that it holds."""
        nonlocal file
        if out is None or processes.rank:
            return None
        file = scopes.enter_context(StudyFile(out, (design.sizes, list(design.methods), model.names), titles))
        return _read_finished(file, models, summaries), summaries

    with ExitStack() as scopes:
        # The first population's scope sets the precision for the whole study.
        first = scopes.enter_context(population(model, thetas[0], **options, seed=seeds[0]))
        models = _Models(first, thetas, seeds, design, options)
        resumed, summaries = processes.each(resume)[0] or (0, summaries)
        remaining = range(resumed, len(thetas))
        report = counter(display, "{} tables", len(remaining) * len(design.sizes) * design.datasets)
        for number, (result, of_model) in zip(remaining, models.results(remaining, report), strict=True):
            if keep_fits:
                kept.append(result)
            summaries[number] = of_model
            if file:
                file.append(number, of_model)
    return Study(
        n=np.array(design.sizes),
        labels=tuple(design.methods),
        names=model.names,
        theta=thetas,
        seeds=np.array(seeds),
        datasets=design.datasets,
        level=design.settings.level,
        resumed=resumed,
        simulations=tuple(kept),
        notes=_notes(models, dict(zip(titles, np.moveaxis(summaries, -1, 0), strict=True))),
        _free=design.settings.free,
        _titles=titles,
        _summaries=summaries,
    )


def _read_finished(file: StudyFile, models: _Models, summaries: np.ndarray) -> int:
    """Read the file's finished models into `summaries`, and return their count. Another study's file is refused."""
    design = models.design
    done, size = file.read(summaries)
    saved_thetas = summaries[:done, ..., summary_titles(design.has_lasso).index("target")]
    if not np.allclose(saved_thetas, models.thetas[:done, None, None], rtol=1e-6, atol=0):
        raise file.not_this_sweep("it has other parameters")
    if done:
        # The same names and parameters could still belong to another energy, seed, penalty or number of tables.
        # A model whose fits all failed would hide that, so the last with the most results is run again.
        known = np.isfinite(summaries[:done]).reshape(done, -1).sum(axis=1)
        last = int(np.flatnonzero(known == known.max())[-1])
        on_one_device = replace(models, design=design._replace(settings=design.settings._replace(mesh=None)))
        ((_, recomputed),) = on_one_device.results(range(last, last + 1), lambda _: None)
        if not np.allclose(recomputed, summaries[last], rtol=1e-4, atol=1e-8, equal_nan=True):
            raise file.not_this_sweep(f"model {last} has other results")
    file.keep(size)
    return done


def _notes(models: _Models, columns: dict[str, np.ndarray]) -> tuple[str, ...]:
    """The notes on a finished study, whose summaries [M, K, E, P] are given by their titles."""
    design = models.design
    notes = [f"Model {number}: {note}" for note, number in islice(models.notes.items(), _MOST_NOTES)]
    if (unmixed := np.flatnonzero(columns["unmixed"][:, 0, 0, 0])).size:
        notes.append(
            f"The tables of the models {listing(unmixed)} are from chains that did not mix, so do not trust them."
        )
    is_estimator = np.array([isinstance(method, Estimator) for method in design.methods.values()])
    lacks_sigma = is_estimator & np.isnan(columns["asymptotic_variance"]).all(axis=-1)
    if (lacking := np.flatnonzero(lacks_sigma.any(axis=(1, 2)))).size:
        notes.append(
            f"An estimator has no Σ at {plural(len(lacking), 'model')} ({listing(lacking)}), so it fitted no table "
            "there. Those tables count as failed."
        )
    failed = columns["failed"][..., 0][~lacks_sigma]
    return (*notes, *failure_notes(int(failed.sum()), failed.size * design.datasets))


def _check_study(shape: tuple[int, ...], design: Design, options: dict[str, Any]) -> None:
    if options.get("truth") is not None:
        raise InputError("A matrix of parameters is a truth for each row. Leave out truth, or give one row at a time.")
    if gives_values(design.settings.fixed):
        raise InputError("With a matrix of parameters, fixed takes names or a mask. Put the values in the matrix.")
    if math.prod(shape) > _MOST_SUMMARIES:
        raise InputError(
            f"That study would have {math.prod(shape):,} summaries, and the limit is 2^28. Split its models among "
            "several calls, which gives the same numbers."
        )
