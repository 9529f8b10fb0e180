"""A check of a fit: the table's means, pair frequencies and sum scores beside those of rows drawn from the model."""

from typing import Any

import numpy as np

from ...data.table import Table
from ...errors import InputError, collected_warnings
from ...fitting import Fit
from ...fitting.recipe import recipe_of
from ...fitting.refitting.refitter import required_recipe
from ...fitting.result.fit import ended_as_asked
from ...fitting.result.means import remedy
from ...keywords import Keyword
from ...latent import ClassFit, LatentFit
from ...latent.inference.recipe import latent_recipe
from ...notes import Note, Remedy
from ...runtime.host import Seed, on_host
from ...sampling import sample
from ...sampling.kernels import Kernel
from ...sampling.query import check_counts
from .frequencies import compared_frequencies, representative_rows
from .hmm import check_hmm
from .latent_classes import check_classes
from .one_row import check_one_row
from .result import MISFIT_Z, FitCheck
from .statistics import Statistics, check_statistics, misfit_notes, with_mean_statistics

# The check fails if more than this share of the means and pair frequencies misfit.
_TOLERATED_MISFITS = 0.02

_FIT_EACH_PAIR_OF_LEVELS = Remedy(
    "An ordinal edge ties only the scores of two items, and misses such habits as choosing extreme answers. Its weight "
    "still sums up their linear dependence. To fit each pair of levels, use {} with {}.",
    Keyword("model", "potts"),
    Keyword("l2", 1),
)


@on_host()
def check_fit(
    fit: Fit | LatentFit,
    *,
    statistics: Statistics | None = None,
    draws: int | None = None,
    seed: Seed = 0,
    sweeps: int = 200,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> FitCheck:
    """Compare a fit's table with `draws` rows from the fitted model.

    By default it draws ten rows for each of the table's, but at least 20,000 and at most 200,000. `sweeps` is passed to
    `sample`. The sum scores are the sharpest test, since a pairwise model does not fit them directly. Latent classes
    give a `ClassCheck`, with G² and bivariate residuals. An HMM's sharpest test is the lengths of runs.

    One image or network gives a `RowCheck`, against 512 draws from chains that start at it. `statistics` maps names to
    further functions of one row's states, which get a NumPy array of integers and give a number or a vector. For a
    table, their means are compared. `kernel` moves the chains, and is by default the one that the fit was given.

    Missing cells are drawn from the fit, given the observed ones, so the check holds when they are missing at random.

    >>> import ebmjax as ebm
    >>> check = ebm.check_fit(ebm.fit("ising", ebm.rochdale(), counts="count"))
    >>> check.to_frame().kind.value_counts().to_dict()
    {'pair': 28, 'sum': 9, 'mean': 8}
    """
    check_statistics(statistics)
    if isinstance(fit, Fit):
        fit_recipe = required_recipe(fit, "check_fit")
        problem = fit_recipe.problem
        kernel = kernel or getattr(fit_recipe.procedure, "kernel", None) or fit_recipe.options.kernel
        if not problem.is_streamed and problem.table.is_one_row:
            fit.model.definition.check_callbacks()
            return check_one_row(
                fit, problem, statistics or {}, kernel, draws, seed, sweeps, _caveats(fit, problem.table)
            )
    if not isinstance(fit, LatentFit):
        return _check_by_sampling(fit, statistics, draws, seed, sweeps, kernel)
    if statistics or kernel:
        raise InputError(
            "check_fit takes statistics and a kernel only for a result of fit, and not for a latent model."
        )
    recipe = latent_recipe(fit, "check_fit")
    check_counts(seed=seed)
    rng = np.random.default_rng(seed)
    caveats = _caveats(fit, recipe.table)
    if isinstance(fit, ClassFit):
        return check_classes(fit, recipe, draws, rng, caveats)
    return check_hmm(recipe, draws, rng, caveats)


def _check_by_sampling(
    fit: Fit, statistics: Statistics | None, draws: int | None, seed: int, sweeps: int, kernel: Kernel | None
) -> FitCheck:
    table = recipe_of(fit, "check_fit").problem.table
    rows = representative_rows(table, draws)
    cases: dict[str, Any] = {"n": len(rows)} if table.y is None else {"y": table.y[rows]}

    chains: dict[str, Any] = {"sweeps": sweeps, "kernel": kernel}

    def complete(partial_rows: np.ndarray) -> np.ndarray:
        y = None if table.y is None else table.y[partial_rows]
        return sample(fit.model, fit.params, y=y, clamp=table.x[partial_rows], seed=(seed + 1) % 2**31, **chains)

    with collected_warnings() as sampling_warnings:
        drawn = sample(fit.model, fit.params, **cases, seed=seed, **chains)
        figures = compared_frequencies(table, drawn, complete)
        faults = _faults(fit, FitCheck(**figures))
        if statistics:
            figures = with_mean_statistics(figures, statistics, table, drawn, complete)
    check = FitCheck(**figures)
    faults += misfit_notes(check.names, (check.kinds == "statistic") & (abs(check.z) > MISFIT_Z))
    return FitCheck(**figures, notes=(*sampling_warnings, *faults, *_caveats(fit, table)), faults=faults)


def _caveats(fit: Fit | LatentFit, table: Table) -> list[str]:
    """Notes on why the check itself may mislead."""
    notes = []
    if not ended_as_asked(fit):
        notes.append(f"This fit ended as {fit.status}, so draws from it are not trustworthy.")
    if table.dependence.clusters is not None or table.dependence.lags:
        notes.append("The check takes the rows as independent, so here it overstates any misfit.")
    return notes


def _faults(fit: Fit, check: FitCheck) -> tuple[str, ...]:
    """A note on the way in which the model does not fit, if there is one."""
    misfits = abs(check.z) > MISFIT_Z
    share = misfits[check.kinds != "sum"].mean()
    is_binary = max(fit.model.sizes) == 2
    kind = getattr(fit.model, "kind", None)
    if share > _TOLERATED_MISFITS:
        finding = (
            f"The model's draws are unlike the table: {share:.1%} of the means and pair frequencies are off by over "
            f"{MISFIT_Z} errors."
        )
        # Even the likelihood matches only the products of an ordinal model's scores, and not each pair of levels.
        is_too_simple = kind == "ordinal" and not is_binary and not misfits[check.kinds == "mean"].any()
        return (Note(finding, _FIT_EACH_PAIR_OF_LEVELS if is_too_simple else remedy(fit.model, fit.settings)),)
    if misfits[check.kinds == "sum"].any():
        finding = (
            f"The sum scores are off by over {MISFIT_Z} errors, so the table has dependence that this model lacks."
        )
        if is_binary and not fit.model.conditional and kind != "kpairwise":
            return (Note(finding, Remedy("Try {}, or latent classes.", Keyword("model", "kpairwise"))),)
        return (Note(finding, "Try latent classes."),)
    return ()
