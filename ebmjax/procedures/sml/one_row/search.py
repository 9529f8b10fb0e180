"""The search for one row's maximum likelihood estimate.

At each θ the chains start again at the observation. While their statistics differ from the observed ones by more than
noise, θ takes a damped Newton step. Otherwise the chains run half as long again. Short chains give the estimate of
contrastive divergence, which tends to the likelihood's as they lengthen. So θ is corrected before any chain has had
time to run far away, as it might from a pseudolikelihood estimate.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ....engine.status import Status
from ....errors import InputError
from ....fitting.problem import Problem
from ....runtime.progress import Progress
from ....sampling.from_rows import RowChains, have_mixed
from ..finish import NewtonStep
from .degeneracy import UsualMode, distant_modes, parted_chains
from .newton import Maximum, SampledLikelihood

_GROWTH = 1.5
_BURN_IN = 0.25  # the share of a run that is left out, and in which the kernel is tuned
_FEWEST_SWEEPS = 32  # in the last run
_UNTHINNED_SWEEPS = 512  # After each so many sweeps, draws are one more sweep apart.
# Reweighting covers a step with up to this squared decrement. It is exact only if the energy is linear in θ.
_SHORT_STEP = 0.5
_SHORT_NONLINEAR_STEP = 0.05
_NOISE_MARGIN = 3
_LONGEST_CHANGE = 1.0  # in log-odds
_OVERSHOOT = 0.7  # A step was too long if the slope along it has reversed, to this share of what it was.
_MOST_RETREATS = 3  # from one step
_MOST_STEPS = 200


class Ending(NamedTuple):
    """How the search ended.

    Attributes:
        theta: where the last chains ran, [P].
        likelihood: the draws from there.
        maximum: the reweighted maximum, if the status is `CONVERGED`. It may have flat directions.
        modes: for a degenerate model, the statistics [B, K] of states, of which some are unlike the observation.
    """

    status: Status
    theta: np.ndarray
    likelihood: SampledLikelihood
    maximum: Maximum | None = None
    modes: np.ndarray | None = None


@dataclass
class _Run:
    """The draws at one θ: the sweep at which each was made, its free and held statistics, and its states' totals."""

    theta: np.ndarray
    sweeps: int = 0
    draws: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    def after_burn_in(self) -> list[np.ndarray]:
        kept = [draw[1:] for draw in self.draws if draw[0] > _BURN_IN * self.sweeps]
        return [np.stack(each) for each in zip(*kept, strict=True)]


class _Move(NamedTuple):
    """The last step [K], with the θ [P] and the gradient [K] at its start, and how often it has been shortened."""

    origin: np.ndarray
    gradient: np.ndarray
    step: np.ndarray
    retreats: int = 0


class Search:
    """Free chains, and if the row lacks cells, a second set that holds the observed ones.

    Attributes:
        steps, sweeps: the moves of θ so far, and the sweeps of each free chain.
        variation: the sum of the statistics' covariances over all the runs, [K, K].
    """

    def __init__(self, problem: Problem, chains: RowChains, held: RowChains | None, progress: Progress) -> None:
        self.problem = problem
        self.steps = 0
        self.sweeps = 0
        self.variation = np.zeros((problem.free.sum(),) * 2)
        self._chains = chains
        self._held = held
        self._row = chains.x
        self._progress = progress
        self._logit_scale = np.asarray(problem.scale.logit_scale, float)[problem.free]

    def run(self, theta: np.ndarray, length: int, tol: float, max_sweeps: int) -> Ending:
        """Search from θ, with chains that first run for `length` sweeps."""
        self._chains.x = self._row
        for chains in filter(None, [self._chains, self._held]):
            chains.tune(theta)
        short_step = _SHORT_STEP if self.problem.has_linear_model else _SHORT_NONLINEAR_STEP
        radius = _LONGEST_CHANGE
        move: _Move | None = None
        last_step = self.steps + _MOST_STEPS
        run = _Run(theta)
        while True:
            self._extend(run, length)
            free, held, totals = run.after_burn_in()
            keeps_total = not np.ptp(totals, axis=0).any()
            if self._held is not None and length >= _FEWEST_SWEEPS and keeps_total:
                self._refuse_fixed_total(free)
            likelihood = self._likelihood(run.theta, free, held)
            slope = likelihood.slope()
            modes = parted_chains(free, self._logit_scale)
            is_split = modes is not None
            is_far = slope.squared_decrement > short_step + _NOISE_MARGIN * slope.noise
            has_overshot = (
                move is not None
                and move.retreats < _MOST_RETREATS
                and (is_split or (is_far and slope.gradient @ move.step < -_OVERSHOOT * move.gradient @ move.step))
            )
            if is_split and not has_overshot:
                return Ending(Status.DEGENERATE, run.theta, likelihood, modes=modes)

            if not (is_far or is_split) and length >= _FEWEST_SWEEPS and have_mixed(free) and have_mixed(held):
                maximum = likelihood.maximum()
                if maximum is not None and self._is_precise(maximum, tol):
                    if not keeps_total:  # If the kernel keeps it, the corners are outside the model's support.
                        usual = UsualMode.of(free, self._logit_scale)
                        modes = distant_modes(self._chains, run.theta, self.problem.free, usual, length)
                    if modes is not None:
                        return Ending(Status.DEGENERATE, run.theta, likelihood, modes=modes)
                    return Ending(Status.CONVERGED, run.theta, likelihood, maximum)
                is_far = maximum is None and slope.squared_decrement > _NOISE_MARGIN * slope.noise
            if self.sweeps >= max_sweeps or self.steps >= last_step:
                return Ending(Status.MAX_STEPS, run.theta, likelihood)

            if move is not None and has_overshot:
                move = move._replace(step=move.step / 3, retreats=move.retreats + 1)
                radius = self._largest_change(move.step)
            elif is_far:
                radius = min(2 * radius, _LONGEST_CHANGE)
                step = slope.step * min(1, radius / self._largest_change(slope.step))
                move = _Move(run.theta, slope.gradient, step)
            else:
                move = None
                length = min(math.ceil(_GROWTH * length), length + max_sweeps - self.sweeps)
                continue
            self.steps += 1
            run = _Run(self.moved(move.origin, move.step))

    def moved(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray:
        """θ [P] after a step [K] of its free parameters."""
        theta = theta.copy()
        theta[self.problem.free] += step
        return theta

    def min_curvature(self, variances: np.ndarray) -> np.ndarray:
        """The threshold of a flat direction, for statistics that have these variances, [K]."""
        scale = self.problem.scale._replace(logit_scale=self._logit_scale)
        return np.asarray(scale.min_curvature(variances, self.problem.dtype), float)

    def newton_step(self, maximum: Maximum) -> NewtonStep:
        """The last step with its Monte Carlo error. A parameter that has no standard error is not judged."""
        factor = maximum.factor
        se = np.sqrt(np.where(factor.diagonal * factor.min_curvature > 1e-20, factor.diagonal, np.inf))
        return NewtonStep(maximum.step, np.sqrt(factor.variances(maximum.noise).clip(0)), se, self._logit_scale)

    def _is_precise(self, maximum: Maximum, tol: float) -> bool:
        """Whether the estimates are surely within `tol` standard errors, and those have a noise under `tol` / 4."""
        newton = self.newton_step(maximum)
        noise_of_variances = maximum.variances.std(axis=0, ddof=1) / np.sqrt(len(maximum.variances))
        return newton.is_precise(tol) and bool(np.all(noise_of_variances / (2 * newton.se**2) <= tol / 4))

    def _refuse_fixed_total(self, statistics: np.ndarray) -> None:
        """Refuse chains that move but keep the total of their states, which the missing cells' start would then set."""
        if np.ptp(statistics, axis=0).any():
            raise InputError(
                "The chains keep the total of the states, but this row's total is unknown, since it has missing cells. "
                "Use a kernel that can change the total, or fill those cells in."
            )

    def _largest_change(self, step: np.ndarray) -> float:
        return float(abs(step * self._logit_scale).max())

    def _extend(self, run: _Run, length: int) -> None:
        """Run the chains until they are `length` sweeps from the observation."""
        is_free = self.problem.free
        if not run.draws:
            # The held chains keep the missing cells that they last drew, and so complete the row for the free ones.
            self._chains.x = self._row if self._held is None else self._held.x
            self._observed = self._chains.advance(run.theta, 0)
        while run.sweeps < length:
            self._progress.update(f"sml: step {self.steps}, sweep {run.sweeps:,} of {length:,}")
            stride = 1 + run.sweeps // _UNTHINNED_SWEEPS
            run.sweeps += stride
            self.sweeps += stride
            tunes = run.sweeps <= _BURN_IN * length
            draw = self._chains.advance(run.theta, stride, tunes=tunes)
            held = self._observed if self._held is None else self._held.advance(run.theta, stride, tunes=tunes)
            totals = draw.x.sum(axis=1, dtype=float)
            run.draws.append((run.sweeps, draw.statistics[:, is_free], held.statistics[:, is_free], totals))

    def _likelihood(self, theta: np.ndarray, free: np.ndarray, held: np.ndarray) -> SampledLikelihood:
        if not (np.isfinite(free).all() and np.isfinite(held).all()):
            raise InputError(
                "The energy's gradient in its parameters is NaN or infinite at a state that sml's chains reached. "
                "Check the energy, or start at other parameters."
            )
        deviations = (free - free.mean(axis=(0, 1))).reshape(-1, free.shape[-1])
        covariance = deviations.T @ deviations / len(deviations)
        self.variation += covariance
        centre = held.mean(axis=(0, 1))
        is_free = self.problem.free
        min_curvature = self.min_curvature(covariance.diagonal())
        return SampledLikelihood(
            theta[is_free], centre, free - centre, held - centre, self.problem.ridge[is_free], min_curvature
        )
