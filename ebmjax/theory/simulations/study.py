"""A study: `simulate` at each of a matrix of true parameters. Only each model's summaries are kept."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engine.batches import counter
from ...errors import InputError, listing, plural, printable
from ...io.writing import PathLike
from ...models.model import Model
from ...results.estimates import Result, aligned, with_notes
from ...runtime.devices import Processes
from ...runtime.progress import Progress
from ..arguments import gives_values
from ..populations.building import population
from .batches import Case, Design, failure_notes, simulations
from .csv_file import StudyFile
from .fitters import seed_for
from .result import simulation_columns

if TYPE_CHECKING:
    import pandas as pd

_WITH_ERRORS = ("bias", "variance", "rmse", "coverage", "power")
_TITLES = ("target", *(name + end for name in _WITH_ERRORS for end in ("", "_error")), "asymptotic_variance", "failed")
_OF_A_LASSO = ("sensitivity", "specificity")
_MOST_SUMMARIES = 2**28  # numbers in all
_MOST_NOTES = 5  # about single models


class Study(Result):
    """The summaries of E estimators on `datasets` tables of each of K sizes, from each of M models.

    Attributes:
        n, labels, names: the sizes, the estimators and the parameters.
        theta: the true parameters, [M, P].
        seeds: each model's seed, [M]. With it, `simulate` at that model alone gives the same tables, and every fit.
        bias, variance, rmse, coverage, power: as for a `Simulation`, [M, K, E, P]. Each has a Monte Carlo standard
            error, such as `rmse_error`.
        asymptotic_variance: the diagonal of Σ over the size, [M, K, E, P].
        failed: how many fits did not converge, [M, K, E]. Where an estimator has no Σ, all of them count as failed.
        unmixed: whether each model's draws failed their check of mixing, [M].
        resumed: how many models were read from the file.
    """

    n: np.ndarray
    labels: tuple[str, ...]
    names: tuple[str, ...]
    theta: np.ndarray
    seeds: np.ndarray
    datasets: int
    level: float
    resumed: int
    notes: tuple[str, ...]
    _free: np.ndarray
    _titles: tuple[str, ...]
    _summaries: np.ndarray  # [M, K, E, P, titles]

    def _column(self, title: str) -> np.ndarray:
        return self._summaries[..., self._titles.index(title)]

    bias = property(lambda self: self._column("bias"))
    bias_error = property(lambda self: self._column("bias_error"))
    variance = property(lambda self: self._column("variance"))
    variance_error = property(lambda self: self._column("variance_error"))
    rmse = property(lambda self: self._column("rmse"))
    rmse_error = property(lambda self: self._column("rmse_error"))
    coverage = property(lambda self: self._column("coverage"))
    coverage_error = property(lambda self: self._column("coverage_error"))
    power = property(lambda self: self._column("power"))
    power_error = property(lambda self: self._column("power_error"))
    asymptotic_variance = property(lambda self: self._column("asymptotic_variance"))
    failed = property(lambda self: self._column("failed")[..., 0].astype(int))
    unmixed = property(lambda self: self._column("unmixed")[:, 0, 0, 0].astype(bool))

    def __repr__(self) -> str:
        tables = f"{plural(self.datasets, 'table')} of {listing(self.n)} rows"
        return f"<Study: {plural(len(self.theta), 'model')}, {tables}, by {printable(listing(self.labels))}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per model, size, estimator and parameter, as in the CSV file."""
        import pandas as pd

        axes = [range(len(self.theta)), self.n, self.labels, self.names]
        index = pd.MultiIndex.from_product(axes, names=["model", "n", "estimator", "name"])
        values = self._summaries.reshape(len(index), -1)
        return pd.DataFrame(values, index, list(self._titles), copy=True).astype({"failed": int}).reset_index()

    def summary(self, *, notes: bool = True) -> str:
        """A line per size and estimator, with medians over the models of figures averaged over the parameters."""
        rows = [["estimator", "rows", "failed", "RMSE", "N·Var/Σ", f"{self.level:.0%} coverage"]]
        free = self._free
        figures = [
            (np.sqrt(np.mean(self.rmse[..., free] ** 2, axis=-1)), ".4g"),
            (np.mean(self.variance[..., free] / self.asymptotic_variance[..., free], axis=-1), ".3f"),
            (np.mean(self.coverage[..., free], axis=-1), ".1%"),
        ]
        for title in _OF_A_LASSO:
            if title in self._titles:
                rows[0].append(title)
                figures.append((self._column(title)[..., 0], ".1%"))
        for e, k in np.ndindex(len(self.labels), len(self.n)):
            cells = [_median_text(values[:, k, e], spec) for values, spec in figures]
            rows.append([printable(self.labels[e]), f"{self.n[k]:,}", f"{self.failed[:, k, e].sum():,}", *cells])
        title = f"Medians over {plural(len(self.theta), 'model')}, with {plural(self.datasets, 'table')} of each size"
        return with_notes([title, "", *aligned(list(zip(*rows, strict=True)))], self.notes if notes else ())


def _median_text(values: np.ndarray, spec: str) -> str:
    known = values[~np.isnan(values)]
    return format(np.median(known), spec) if known.size else "-"


def run_study(
    model: Model, thetas: np.ndarray, design: Design, options: dict[str, Any], out: PathLike | None, display: Progress
) -> Study:
    """Simulate at each row of `thetas`, after any that the file `out` holds. `options` are those of `population`."""
    titles = (*_TITLES, *_OF_A_LASSO * design.has_lasso, "unmixed")
    shape = (len(thetas), *design.shape[:2], model.size, len(titles))
    _check_study(shape, design, options)
    summaries = np.zeros(shape)
    seeds = np.array([seed_for(theta, design.settings.seed) for theta in thetas])
    notes: dict[str, int] = {}  # each note, and the first model that it is about
    is_unmixed = np.zeros(len(thetas))

    def case(design: Design, number: int) -> Case:
        with population(frozen, thetas[number], **options, seed=int(seeds[number])) as source:
            result = design.case(source, int(seeds[number]))
        is_unmixed[number] = source.unmixed
        for fitter in result.fitters:
            for note in fitter.notes:
                notes.setdefault(note, number)
        return result

    def run(design: Design, numbers: range, report: Callable[[int], None]) -> Iterator[np.ndarray]:
        results = simulations(design, (case(design, number) for number in numbers), report)
        for number, result in zip(numbers, results, strict=True):
            columns = simulation_columns(result)
            columns["unmixed"] = np.full(len(columns["n"]), is_unmixed[number])
            yield np.stack([columns[title] for title in titles], axis=-1).reshape(shape[1:])

    processes = Processes.of(design.settings.mesh)
    with ExitStack() as scopes:
        # This scope sets the precision for the whole study, and freezes the model once.
        frozen = scopes.enter_context(population(model, thetas[0], **options, seed=int(seeds[0]))).model
        file = None

        def resume() -> tuple[int, np.ndarray] | None:
            """On the first process, open the file and read the models that it holds."""
            nonlocal file
            if out is None or processes.rank:
                return None
            file = scopes.enter_context(StudyFile(out, (design.sizes, list(design.methods), model.names), titles))
            done, size = file.read(summaries)
            saved_thetas = summaries[:done, ..., titles.index("target")]
            if not np.allclose(saved_thetas, thetas[:done, None, None], rtol=1e-6, atol=0):
                raise file.not_this_sweep("it has other parameters")
            # The same names and parameters could still belong to another energy, seed, penalty or number of tables.
            alone = design._replace(settings=design.settings._replace(mesh=None))
            if done:
                # A model whose fits all failed would hide that, so the last with the most results is run again.
                known = np.isfinite(summaries[:done]).reshape(done, -1).sum(axis=1)
                last = int(np.flatnonzero(known == known.max())[-1])
                (recomputed,) = run(alone, range(last, last + 1), lambda _: None)
                if not np.allclose(recomputed, summaries[last], rtol=1e-4, atol=1e-8, equal_nan=True):
                    raise file.not_this_sweep(f"model {last} has other results")
            file.keep(size)
            return done, summaries

        resumed, summaries = processes.each(resume)[0] or (0, summaries)
        remaining = range(resumed, len(thetas))
        report = counter(display, "{} tables", len(remaining) * len(design.sizes) * design.datasets)
        for number, of_model in zip(remaining, run(design, remaining, report), strict=True):
            summaries[number] = of_model
            if file:
                file.append(number, of_model)

    failed = int(summaries[..., 0, titles.index("failed")].sum())
    of_models = [f"Model {number}: {note}" for note, number in islice(notes.items(), _MOST_NOTES)]
    if (unmixed := np.flatnonzero(summaries[:, 0, 0, 0, titles.index("unmixed")])).size:
        of_models.append(
            f"The tables of the models {listing(unmixed)} are from chains that did not mix, so do not trust them."
        )
    return Study(
        n=np.array(design.sizes),
        labels=tuple(design.methods),
        names=model.names,
        theta=thetas,
        seeds=seeds,
        datasets=design.datasets,
        level=design.settings.level,
        resumed=resumed,
        notes=(*of_models, *failure_notes(failed, len(thetas) * math.prod(design.shape))),
        _free=design.free,
        _titles=titles,
        _summaries=summaries,
    )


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
