"""The sandwich's meat J from rows drawn at the estimate, for one or a few rows in which most sites interact."""

from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from ..engine.objective import score_function
from ..engine.reduction import map_rows
from ..errors import warn
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..keywords import Keyword
from ..runtime.cost import measure, probe
from ..runtime.precision import precision
from ..runtime.programs import program
from ..runtime.progress import stage
from ..sampling.from_rows import RowChains, have_mixed
from ..sampling.kernels import GIBBS, Kernel, Target, choose_kernel
from .fitted import FittedObjective
from .meat import Meat
from .model_meat import NoMeat, criterion_of, satterthwaite, table_rows
from .reference import Reference

_CHAINS = 32  # shared among the rows
_FEWEST_CHAINS_PER_ROW = 8
_DRAWS_PER_CHAIN = 8
_MOST_MEAN_SCORE = 0.4  # the draws' largest mean score, in standard deviations; it should be zero
_MOST_ENERGY_CHANGE = 20  # the most that a chain's energy may drift, as a multiple of a usual sweep's change
_DRAWING = "drawing rows for the standard errors"
# Gibbs draws are one sweep apart. Another kernel's are as far apart as it needs, within these limits.
_USUAL_THINNING = 16
_MOST_THINNING = 256


class _Draws(NamedTuple):
    scores: np.ndarray  # [chains, draws, P]
    resemble_table: bool  # whether the chains stayed like the rows at which they started
    are_apart: bool  # whether the kernel moved the chains far enough between draws


class DrawnMeat(Meat):
    """J from rows drawn at the estimate.

    The chains start at the table's own rows. If the model is true those are draws already, and need no burn-in. Skipped
    sites keep their states, so that the others are drawn given the observed cells around them.
    """

    description = "errors from draws"
    note = (
        "With one row, the errors come from the scores of rows drawn from the fit, by chains that start at yours. They "
        "assume that the model is true."
    )
    is_cheap = True

    def __init__(self, fitted: FittedObjective, kernel: Kernel | None = None) -> None:
        super().__init__(fitted)
        with precision(fitted.dtype):
            y = fitted.table.y
            self._kernel = choose_kernel(fitted.model, kernel or GIBBS, None if y is None else y[0])

    @cached_property
    def _starts(self) -> Row:
        """The row at which each chain starts."""
        fitted = self.fitted
        x = fitted.table.x.clip(0).astype(fitted.dtype)
        row_of_chain = np.repeat(np.arange(len(x)), max(_CHAINS // len(x), _FEWEST_CHAINS_PER_ROW))
        rows = table_rows(fitted)
        starts = Row(x, rows.y, rows.weights if fitted.table.skipping else None)
        return jax.tree.map(itemgetter(row_of_chain), starts)

    @cached_property
    def work(self) -> float:
        """About the work of all the sweeps and scores, in nanoseconds on a CPU."""
        fitted = self.fitted
        m = replace(criterion_of(fitted), contexts=None)

        kernel = self._kernel
        thinning = 1 if kernel == GIBBS else _USUAL_THINNING

        def draw_and_score(theta: Array, row: Row) -> tuple[Array, Array]:
            sweep = kernel.prepare(Target(fitted.model, theta, row.y))
            x = lax.fori_loop(0, thinning, lambda _, x: sweep(jax.random.key(0), x, kernel.init(x), None)[0], row.x)
            return x, score_function(m, theta)(row)

        with precision(fitted.dtype):
            traced = jax.make_jaxpr(jax.vmap(draw_and_score, (None, 0)))(fitted.working_theta, probe(self._starts))
        return (1 + _DRAWS_PER_CHAIN) * measure(traced).total(len(self._starts.x))

    @cached_property
    def draws(self) -> _Draws:
        """The scores of the drawn rows, and whether those rows resemble the table's."""
        fitted = self.fitted
        fitted.check_unchanged()
        theta = fitted.working_theta
        starts = self._starts
        m = replace(criterion_of(fitted), contexts=None)
        chains_per_row = len(starts.x) // len(fitted.table.x)
        clamped = np.repeat(~fitted.table.used_sites, chains_per_row, axis=0) if fitted.table.skipping else None
        with precision(fitted.dtype), stage(_DRAWING, fitted.progress) as progress:
            results = [jax.device_get(_scores_and_energies(m, theta, starts))]
            chains = RowChains(fitted.model, self._kernel, jax.random.key(fitted.seed), starts.x, starts.y, clamped)
            thinning = 1 if self._kernel == GIBBS else _thinning(chains, theta, chains_per_row, fitted.free)
            chains.advance(theta, thinning)
            for number in range(1, 1 + _DRAWS_PER_CHAIN):
                progress.update(_DRAWING, number / (1 + _DRAWS_PER_CHAIN))
                drawn = starts._replace(x=chains.advance(theta, thinning).x)
                results.append(jax.device_get(_scores_and_energies(m, theta, drawn)))

        scores, energies = (np.stack(each, axis=1) for each in zip(*results, strict=True))
        usual_change = np.quantile(abs(np.diff(energies)), 0.75)
        has_strayed = abs(energies[:, -1] - energies[:, 0]) > _MOST_ENERGY_CHANGE * usual_change
        scores = scores[:, 1:].astype(float)
        is_off_centre = abs(scores.mean(axis=(0, 1))) > _MOST_MEAN_SCORE * scores.std(axis=(0, 1))
        return _Draws(scores, not has_strayed.any() and not is_off_centre.any(), thinning <= _MOST_THINNING)

    def compute(self) -> np.ndarray:
        scores = self.draws.scores.reshape(-1, len(self.fitted.theta))
        return len(self.fitted.table.x) * scores.T @ scores / len(scores)

    def compute_reference(self) -> Reference:
        """Student's t, for the noise in J. The chains give independent estimates of each variance."""
        return satterthwaite(np.mean((self.draws.scores @ self.fitted.inverse) ** 2, axis=1))

    def is_usable(self) -> bool:
        if not self.draws.are_apart:
            warn(
                f"No standard errors: the kernel's chains do not mix within {_MOST_THINNING} sweeps. Give it more "
                "steps, or use another. The model may also be degenerate here."
            )
            return False
        if not self.draws.resemble_table:
            warn(
                "No standard errors: rows drawn from this fit soon become quite unlike yours, so the model is "
                "degenerate here. For a network, let each further triangle or star count less, as geometrically "
                "weighted terms do. Or fit it by sml, whose estimate may not be degenerate."
            )
        return self.draws.resemble_table


class UndrawnMeat(NoMeat):
    """No errors for one row, since the draws of a `DrawnMeat` would take very long and were not asked for."""

    def __init__(self, by_draws: DrawnMeat) -> None:
        super().__init__(by_draws.fitted)
        self._minutes = by_draws.work / 6e10

    @property
    def note(self) -> str:  # type: ignore[override]
        return (
            "No standard errors: with one row they come from rows drawn from the fit, which would take roughly "
            f"{self._minutes:,.0f} minutes on a CPU. To draw them anyway, fit with {Keyword('covariance', True)}. "
            "To draw them faster, give the model its site_energies or site_features, or multilinear=True if the energy "
            "is linear in each site. A fit by sml has errors of its own."
        )

    def is_usable(self) -> bool:
        warn(self.note)
        return False


def _thinning(chains: RowChains, theta: np.ndarray, chains_per_row: int, free: np.ndarray) -> int:
    """Tune the kernel, and find how many sweeps make draws nearly independent. It is over the limit if none do."""
    chains.tune(theta)
    thinning = 1
    while thinning <= _MOST_THINNING:
        statistics = np.stack(
            [chains.advance(theta, thinning).statistics[:, free] for _ in range(2 * _DRAWS_PER_CHAIN)]
        )
        by_row = statistics.reshape(len(statistics), -1, chains_per_row, free.sum())
        deviations = by_row - by_row.mean(axis=(0, 2), keepdims=True)
        if np.ptp(statistics, axis=0).any() and have_mixed(deviations.reshape(statistics.shape)):
            break
        thinning *= 2
    return thinning


@program
def _scores_and_energies(m: Criterion, theta: Array, rows: Row) -> tuple[Array, Array]:
    return map_rows(score_function(m, theta), rows), -map_rows(partial(minus_energy, m.model, theta), rows)
