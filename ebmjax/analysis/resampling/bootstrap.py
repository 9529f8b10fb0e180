"""The bootstrap."""

from typing import Any

import numpy as np

from ...errors import InputError, warn
from ...fitting import Fit
from ...fitting.refitting.refitter import refitter_of
from ...fitting.result.fit import follows_a_lasso
from ...inference.resampling_schemes import with_replacement
from ...inference.survey import design_df
from ...latent import LatentFit
from ...notes import Note, Topic, about
from ...runtime.host import Seed, on_host
from ...runtime.progress import Progress
from ...sampling.query import check_counts
from .bootstrap_result import Bootstrap, Resamples, summarise
from .rare_answers import refit_with_rare_answers
from .statistics import as_statistic

# The result warns if more than this share of the resamples fail.
_TOLERATED_FAILURES = 0.1

_NO_CONFIDENCE_INTERVAL = (
    "This spread is no confidence interval: it need not hold the true values, and is no test of zero. The fit's own "
    "intervals and p-values are, since they come from its debiased estimates."
)


@on_host(pure="solve")
def bootstrap(
    fit: Fit | LatentFit,
    statistic: Any = None,
    *,
    resamples: int = 1000,
    by_name: bool = False,
    standardised: bool | None = None,
    groups: Any = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Bootstrap:
    """Repeat a fit, and any selection in it, on resamples of its table.

    It draws as the fit's errors assume: rows or whole clusters, within any strata, or with `lags` blocks of rows.
    Latent classes and HMMs are refitted from their estimate, and each refit's labels are matched to the estimate's.

    Args:
        statistic: `edges`, a centrality's name, or a function of the parameters. The function is called as by `delta`,
            but need not be written in JAX. By default the statistic is the parameters themselves.
        standardised, groups: for `edges` or a centrality, as `centrality` takes them.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[400, 100, 100, 400])
    >>> result = ebm.bootstrap(fit)
    >>> result.draws.shape, result.failed, bool(abs(result.se / fit.se - 1).max() < 0.1)
    ((1000, 3), 0, True)
    """
    refitter = refitter_of(fit, "bootstrap")
    check_counts(resamples=resamples, seed=seed)
    chosen = as_statistic(fit, statistic, by_name, standardised, groups)  # first, so that a faulty one wastes no refits
    rng = np.random.default_rng(seed)
    draw = with_replacement(refitter.table)
    with Progress(progress) as display:
        counts = (draw(rng) for _ in range(resamples))
        refits, further = refit_with_rare_answers(fit, refitter, counts, resamples, display)
    failed = int(np.sum(~refits.converged))
    if resamples - failed < 2:
        causes = refits.failures() or "none failed"
        raise InputError(
            f"Fewer than two of the {resamples:,} resamples converged ({causes}). Use more. {refitter.remedy}"
        )

    notes = about(fit.notes, Topic.FEW_CLUSTERS, Topic.RARE_ANSWERS_IN_CLUSTERS, Topic.SERIAL_DEPENDENCE, Topic.RIDGE)
    intervals = "percentile intervals"
    if follows_a_lasso(fit):
        intervals = "the percentiles are the spread of the lasso's estimate"
        notes.append(_NO_CONFIDENCE_INTERVAL)
    if failed:
        finding = (
            f"{failed:,} of {resamples:,} resamples failed ({refits.failures()}), and are left out. They are the most "
            "extreme ones, so the errors may be too small."
        )
        notes.append(Note(finding, refitter.remedy))
    if failed > _TOLERATED_FAILURES * resamples:
        warn(notes[-1])
    design = ", ".join(filter(None, [refitter.unit_name, refitter.description]))
    shared = Resamples(
        refits=refits,
        further=further,
        penalty_noise=refitter.penalty_noise(rng, resamples),
        on_boundary=refitter.on_boundary,
        df=design_df(refitter.table),
        notes=tuple(notes),
        heading=f"{resamples:,} resamples of {design}; {intervals}",
    )
    return summarise(fit, shared, chosen)
