"""A check of a fit: the table's means, pair frequencies and sum scores beside those of rows drawn from the model."""

from typing import Any

import numpy as np

from ..errors import collected_warnings
from ..fitting import Fit
from ..fitting.means import remedy
from ..fitting.recipe import recipe_of
from ..latent import LatentFit
from ..runtime.host import Seed, on_host
from ..sampling import sample
from .fit_check import MISFIT, FitCheck, compared, representative_rows
from .latent_checks import check_latent_fit

_MOST_OFF = 0.02  # the share of the means and pair frequencies that may misfit


@on_host()
def check_fit(fit: Fit | LatentFit, *, draws: int | None = None, seed: Seed = 0, sweeps: int = 200) -> FitCheck:
    """Compare a fit's table with `draws` rows from the fitted model, by default ten for each, from 20,000 to 200,000.

    The sum scores are the sharpest test, since a pairwise model does not fit them directly. `sweeps` is `sample`'s.
    Latent classes give a `ClassCheck`, with G² and bivariate residuals. An HMM's sharpest test is the lengths of runs.
    Missing cells are drawn from the fit, given the observed ones, so the check holds when they are missing at random.

    >>> import ebmjax as ebm
    >>> check = ebm.check_fit(ebm.fit("ising", ebm.rochdale(), counts="count"))
    >>> check.to_frame().kind.value_counts().to_dict()
    {'pair': 28, 'sum': 9, 'mean': 8}
    """
    if isinstance(fit, LatentFit):
        return check_latent_fit(fit, draws, seed)
    table = recipe_of(fit, "check_fit").problem.table
    rows = representative_rows(table, draws)
    cases: dict[str, Any] = {"n": len(rows)} if table.y is None else {"y": table.y[rows]}

    def complete(partial: np.ndarray) -> np.ndarray:
        y = None if table.y is None else table.y[partial]
        return sample(fit.model, fit.params, y=y, clamp=table.x[partial], seed=(seed + 1) % 2**31, sweeps=sweeps)

    with collected_warnings() as notes:
        figures = compared(table, sample(fit.model, fit.params, **cases, seed=seed, sweeps=sweeps), complete)
    if not fit.converged:
        notes.append(f"This fit ended as {fit.status}, so draws from it are not trustworthy.")
    faults = _faults(fit, FitCheck(**figures))
    notes += faults
    if table.dependence.clusters is not None or table.dependence.lags:
        notes.append("z takes the rows as independent, so here it overstates any misfit.")
    return FitCheck(**figures, notes=tuple(notes), faults=tuple(faults))


def _faults(fit: Fit, check: FitCheck) -> list[str]:
    is_off, kinds = abs(check.z) > MISFIT, check.kinds
    share = is_off[kinds != "sum"].mean()
    is_binary = max(fit.model.sizes) == 2
    if share > _MOST_OFF:
        # Even the likelihood matches only the products of an ordinal model's scores, and not each pair of levels.
        is_too_simple = getattr(fit.model, "kind", None) == "ordinal" and not is_binary
        is_too_simple &= not np.any(is_off[kinds == "mean"])
        return [_MOMENTS.format(share, MISFIT) + (_LEVELS if is_too_simple else remedy(fit.settings))]
    if np.any(is_off[kinds == "sum"]):
        takes_counts = is_binary and not fit.model.conditional and getattr(fit.model, "kind", None) != "kpairwise"
        return [_SUMS.format(MISFIT, "--model kpairwise, or latent classes" if takes_counts else "latent classes")]
    return []


_MOMENTS = (
    "The model's draws are unlike the table: {:.1%} of the means and pair frequencies are off by over {} errors. "
)
_LEVELS = (
    "An ordinal edge ties only the scores of two items, and misses such habits as choosing extreme answers. Its weight "
    'still sums up their linear dependence. To fit each pair of levels, use --model potts --l2 1 ("potts", l2=1).'
)
_SUMS = "The sum scores are off by over {} errors, so the table has dependence that this model lacks. Try {}."
