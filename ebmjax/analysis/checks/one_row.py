"""The check of a fit to one image or network: its statistics beside those of draws."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ...fitting import Fit
from ...fitting.problem import Problem
from ...models.offsets import finite
from ...notes import Note
from ...runtime.precision import precision
from ...runtime.progress import counted
from ...sampling.draws import check_draws
from ...sampling.from_rows import CHAINS, Draw, RowChains, have_mixed, kernel_for_row
from ...sampling.kernels import Kernel
from ...sampling.query import check_counts
from .result import MISFIT_Z, FitCheck
from .statistics import Statistics, above_rounding, evaluated, misfit_notes

if TYPE_CHECKING:
    import pandas as pd

_DRAWS = 512
_FEWEST_DRAWS_PER_CHAIN = 16  # for a judgement of their mixing


class RowCheck(FitCheck):
    """One row's statistics beside those of rows drawn from its fit.

    The `kinds` are `term`, for the statistic −∂E/∂θ of each free parameter; `mean`, for the share of the sites in each
    state but the first; and `statistic`, for those that you named. `simulated` and `se` are the draws' mean and
    standard deviation. If the row lacks cells, `observed` is a mean over draws of them.

    Attributes:
        lower, upper: the range of the middle 95% of the draws.
        p: twice the share of the draws that are at least as far out as the row, on its side.
    """

    lower: np.ndarray
    upper: np.ndarray
    p: np.ndarray

    def to_frame(self) -> "pd.DataFrame":
        """A row per statistic, with the columns of any check, and `lower`, `upper` and `p`."""
        return super().to_frame().assign(lower=self.lower, upper=self.upper, p=self.p)


def check_one_row(
    fit: Fit,
    problem: Problem,
    statistics: Statistics,
    kernel: Kernel | None,
    draws: int | None,
    seed: int,
    sweeps: int,
    caveats: list[str],
) -> RowCheck:
    """Compare the row with draws from chains that start at it, burn in for `sweeps`, and then run as long again."""
    draws = _DRAWS if draws is None else draws
    check_counts(draws=draws, seed=seed, sweeps=sweeps)
    check_draws(draws, len(fit.model.sizes))
    per_chain = max(math.ceil(draws / CHAINS), _FEWEST_DRAWS_PER_CHAIN)
    theta = finite(fit.theta)
    with precision(problem.dtype):
        row = problem.cast(problem.table.x[0])
        kernel = kernel_for_row(fit.model, kernel, row, problem.table.y)
        chains, held_chains = RowChains.of_row(fit.model, kernel, seed, row, problem.rows.sample.data.y)
        if held_chains is None:
            held = Draw(*(values[:1] for values in chains.advance(theta, 0)))
        else:
            held = _draws(held_chains, theta, sweeps, per_chain)
        free = _draws(chains, theta, sweeps, per_chain)

    is_term = ~fit.fixed
    terms = [name for name, is_free in zip(fit.names, is_term, strict=True) if is_free]
    states = np.arange(1, max(fit.model.sizes))
    means = [f"share of state {state}" for state in states]
    named, users_values = evaluated(statistics, held.x, free.x[-draws:])
    of_row, of_draws = (
        np.column_stack([each.statistics[:, is_term], *((each.x == state).mean(axis=1) for state in states)])
        for each in (held, free)
    )
    notes = list(caveats)
    if not have_mixed(of_draws.reshape(per_chain, CHAINS, -1)):
        finding = "The chains have not mixed, so their draws may be more like the row than the model's are."
        notes.append(Note(finding, "Raise sweeps, unless the model is degenerate."))
    observed = np.hstack([of_row, users_values[0]]).mean(axis=0)
    of_draws = np.hstack([of_draws[-draws:], users_values[1]])

    names = (*terms, *means, *named)
    simulated = of_draws.mean(axis=0)
    se = above_rounding(of_draws.std(axis=0), observed)
    rounding = above_rounding(0 * se, observed)
    tail = np.minimum((of_draws >= observed - rounding).mean(axis=0), (of_draws <= observed + rounding).mean(axis=0))
    # A rare count can be many deviations from its mean and still occur, so a misfit must also be beyond all the draws.
    faults = misfit_notes(names, (tail == 0) & (abs(observed - simulated) > MISFIT_Z * se))
    lower, upper = np.quantile(of_draws, [0.025, 0.975], axis=0)
    return RowCheck(
        names=names,
        kinds=np.repeat(["term", "mean", "statistic"], [len(terms), len(means), len(named)]),
        observed=observed,
        simulated=simulated,
        se=se,
        lower=lower,
        upper=upper,
        p=np.minimum(2 * tail, 1),
        draws=draws,
        notes=(*faults, *notes),
        faults=faults,
    )


def _draws(chains: RowChains, theta: np.ndarray, sweeps: int, per_chain: int) -> Draw:
    """`per_chain` draws of every chain, as one batch in the order of time. They follow a burn-in of `sweeps`."""
    thinning = max(math.ceil(sweeps / _FEWEST_DRAWS_PER_CHAIN), 1)
    chains.tune(theta)
    kept = []
    with counted("drawing rows", _FEWEST_DRAWS_PER_CHAIN + per_chain) as numbers:
        for number in numbers:
            draw = chains.advance(theta, thinning, tunes=number < _FEWEST_DRAWS_PER_CHAIN // 2)
            if number >= _FEWEST_DRAWS_PER_CHAIN:
                kept.append(draw._replace(x=draw.x.astype(np.int16)))
    return Draw(*(np.concatenate(values) for values in zip(*kept, strict=True)))
