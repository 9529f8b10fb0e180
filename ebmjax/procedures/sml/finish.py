"""The last step of `sml`: a Newton step, from the sampled H and the gradient that fresh chains give.

Moments that match the data's do not show that θ is near the maximum. Where features are strongly correlated, as those
of ordinal items are, θ can be several standard errors off while every moment is within half of one. The Newton step is
the distance in the parameters themselves. If it is short, taking it leaves only the chains' own noise.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...engine.factor import Matrix
from ...engine.minimise import Minimum
from ...engine.objective import Objective
from ...engine.scores import host_meat
from ...engine.status import Status
from ...estimators.sampled_likelihood import SharedDraws, sampled_likelihood
from ...fitting.checks.diagnosis import diagnose
from ...fitting.checks.fitted_problem import FittedProblem
from ...inference.fitted import check_covariance_size
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...runtime.precision import precision
from ...sampling.persistent import PersistentChains
from .learner import BURN_IN, Learner
from .search import Check, Search
from .tilting import matching_tilts

_MOST_NEWTON_STEPS = 4
_SETS_OF_DRAWS = 3  # that may each lack a rare feature, before training goes on
_FIRST_BATCH = 20  # steps
_FEWEST_BATCHES = 16
_MOST_BATCHES = 64
_RISK = 0.02  # the chance that the chains' noise leaves any parameter more than `tol` standard errors off
_LONGEST_STEP = 4  # times `tol` standard errors
_LONGEST_CHANGE = 0.5  # in log-odds
_SLIGHT_CHANGE = 0.1  # in log-odds; the standard error of a rare feature changes by about this share
# How many states are drawn for H and J.
_FEWEST_DRAWS = 2**15
_MOST_DRAWS = 2**18
_MOST_DRAWN_CELLS = 2**27
_DRAWS_PER_ROW = 4
_DRAWS_PER_ROW_WITH_Y = 64
_THINNING = 3  # steps between the draws, so that they are nearly independent


class NewtonStep(NamedTuple):
    """A `step` [P] to the likelihood's maximum, with its Monte Carlo error `noise` and the estimates' errors `se`.

    `logit_scale` is how far one unit of each parameter moves a log-odds. A parameter without an error has an infinite
    `se`, and so is not judged.
    """

    step: np.ndarray
    noise: np.ndarray
    se: np.ndarray
    logit_scale: np.ndarray

    @property
    def distances(self) -> np.ndarray:
        """How far each parameter is from the maximum, in standard errors."""
        return abs(self.step) / self.se

    @property
    def relative_noise(self) -> np.ndarray:
        """The Monte Carlo error of each parameter's step, in standard errors."""
        return self.noise / self.se

    def is_short(self, tol: float) -> bool:
        """Whether H hardly changes along the step, so that the step leads to the maximum."""
        change_in_curvature = ((abs(self.step) - 2 * self.noise) * self.logit_scale).clip(0, 2)
        overshoot = self.distances * change_in_curvature / 2
        return bool(self.distances.max() <= 2 * tol and overshoot.max() <= tol / 2)

    def can_be_taken(self, tol: float) -> bool:
        """Whether the step is short enough to take and then to find again, which costs less than more training."""
        return bool(self.distances.max() <= _LONGEST_STEP * tol)

    def is_surely_long(self, tol: float) -> bool:
        """Whether the step would be too long to take even without the chains' noise."""
        least_step = (abs(self.step) - 4 * self.noise).clip(0)
        return not self._replace(step=least_step).can_be_taken(tol)

    @property
    def cautious_step(self) -> np.ndarray:
        """The step with no log-odds moved far. A rare feature's H rests on few draws, so its step may overshoot."""
        most = _LONGEST_CHANGE / self.logit_scale.clip(1e-30)
        return self.step.clip(-most, most)

    @property
    def changes_the_errors(self) -> bool:
        """Whether the standard errors at the step's end may differ from those at its start by more than noise.

        A step that follows another holds the Monte Carlo errors of both. Among a thousand parameters, the largest of
        those is about five times `noise`.
        """
        return bool(np.max((abs(self.step) - 5 * self.noise) * self.logit_scale) > _SLIGHT_CHANGE)

    def is_precise(self, tol: float) -> bool:
        """Whether the chains' noise is unlikely to leave any parameter more than `tol` standard errors off."""
        from scipy.special import ndtr

        return bool(2 * ndtr(-tol / self.relative_noise.clip(1e-12)).sum() <= _RISK)


class Finish(NamedTuple):
    """The sampled `sandwich` at the θ of a `check`, and the `newton` step from there, unless H has a flat direction."""

    check: Check
    sandwich: Sandwich
    newton: NewtonStep | None

    def has_converged(self, search: Search) -> bool:
        if self.newton is None:
            # If the maximum is known to be unique, a flat direction only means that the draws lack a rare feature.
            return not search.has_one_optimum
        return self.newton.is_short(search.tol) and self.newton.is_precise(search.tol)

    def needs_more_training(self, search: Search) -> bool:
        """Whether the fit has not converged because θ is far off, and not because the chains are too noisy."""
        if self.newton is None:
            return search.has_one_optimum
        tol = search.tol
        return not self.newton.is_short(tol) and (self.newton.is_precise(tol) or self.newton.is_surely_long(tol))


def newton_finish(search: Search, check: Check) -> Finish:
    """Find the Newton step from a passed check. If the errors would differ at its end, take it and find another."""
    tol = search.tol
    finish = _finish_at(search, check)
    for _ in range(_MOST_NEWTON_STEPS - 1):
        check, _, newton = finish
        if newton is None or not (newton.is_precise(tol) and newton.can_be_taken(tol)):
            break
        if newton.is_short(tol) and not newton.changes_the_errors:
            break
        theta = check.theta + newton.cautious_step
        chains = search.learner.burn_in(check.chains, theta, BURN_IN * check.chains.sweeps)
        finish = _finish_at(search, check._replace(theta=theta, chains=chains))
    return finish


def _finish_at(search: Search, check: Check) -> Finish:
    """The sandwich and the Newton step at the check's θ. If H is flat but cannot truly be, other draws are tried."""
    minimum = search.minimum(check, has_converged=True)
    for _ in range(_SETS_OF_DRAWS if search.has_one_optimum else 1):
        sandwich = sampled_sandwich(search, check.chains, minimum)
        if diagnose(sandwich.fitted, form_hessian=True).status == Status.CONVERGED:
            return Finish(check, sandwich, _newton_step(search, check, minimum.theta, sandwich))
    return Finish(check, sandwich, None)


class _FittedLikelihood(FittedProblem):
    """A likelihood whose log Z is estimated from draws."""

    @cached_property
    def hessian(self) -> Matrix:
        """A linear energy's H is n times the draws' covariance of the features, which a CPU's BLAS forms fastest."""
        likelihood = self.objective.m
        if self.stays_on_device or not (self.problem.is_linear and isinstance(likelihood, SharedDraws)):
            return super().hessian
        check_covariance_size(len(self.theta))
        self.check_unchanged()
        with precision(self.dtype):
            covariance = host_meat(likelihood, self.working_theta, likelihood.draws)
            return float(self.objective.rows.mass) * covariance + np.diag(2 * self.ridge)


def sampled_sandwich(search: Search, chains: PersistentChains, minimum: Minimum, inflation: float = 1) -> Sandwich:
    """The likelihood's sandwich, with H and the model's moments from draws at the minimum, times `inflation`."""
    problem = search.problem
    draws = _draws(search.learner, chains, minimum.theta)

    def likelihood(tilts: np.ndarray) -> Objective:
        m, rows = sampled_likelihood(
            problem.model, problem.cast(minimum.theta), problem.rows.source.as_rows(), draws, tilts
        )
        return Objective(m, rows, problem.cast(problem.ridge), problem.free)

    objective = likelihood(np.zeros(draws.shape[:-1]))
    if minimum.status == Status.CONVERGED and not problem.has_linear_model:
        objective = likelihood(matching_tilts(problem, objective, minimum.theta, draws))
    fitted = _FittedLikelihood(problem, minimum, None, objective)
    return Sandwich(fitted, RowMeat(fitted), inflation=inflation)


def _draws(learner: Learner, chains: PersistentChains, theta: np.ndarray) -> np.ndarray:
    """States drawn at θ, for H and J. They are [K, D], or [rows, K, D] for a model with y."""
    problem = learner.problem
    table = problem.rows.sample.data.x
    if problem.model.conditional:
        wanted = max(_DRAWS_PER_ROW_WITH_Y * len(table), _FEWEST_DRAWS)
    else:
        wanted = int(np.clip(_DRAWS_PER_ROW * problem.table.n, _FEWEST_DRAWS, _MOST_DRAWS))
    wanted = min(wanted, _MOST_DRAWN_CELLS // table.shape[1])
    rounds = []
    for _ in range(math.ceil(wanted / len(chains.rungs))):
        chains = learner.swept(chains, theta, _THINNING * chains.sweeps, is_tuning=False)
        rounds.append(np.asarray(chains.rungs, table.dtype)[:, -1])
    states = np.concatenate(rounds)
    return states.reshape(-1, *table.shape).swapaxes(0, 1) if problem.model.conditional else states


def _newton_step(search: Search, check: Check, theta: np.ndarray, sandwich: Sandwich) -> NewtonStep:
    """Run the chains at θ until the step is precise or is surely long, or for twice the steps that training may take.

    The Monte Carlo error comes from batch means. The batches grow, so that they come to outlast the autocorrelation.
    """
    tol = search.tol
    has_error = (sandwich.variances > 0) & ~sandwich.unvarying
    se = np.sqrt(np.where(has_error, sandwich.variances, np.inf))
    chains = check.chains
    batch_length = _FIRST_BATCH
    batches: list[np.ndarray] = []
    while True:
        chains, gradient = search.learner.measure(chains, theta, batch_length)
        batches.append(sandwich.working @ gradient)
        if len(batches) < _FEWEST_BATCHES:
            continue
        noise = np.std(batches, axis=0, ddof=1) / np.sqrt(len(batches))
        newton = NewtonStep(np.mean(batches, axis=0), noise, se, search.problem.scale.logit_scale)
        is_out_of_steps = len(batches) * batch_length >= 2 * search.max_steps
        if newton.is_precise(tol) or newton.is_surely_long(tol) or is_out_of_steps:
            return newton
        if len(batches) == _MOST_BATCHES:
            batches = list(np.reshape(batches, (-1, 2, len(theta))).mean(axis=1))
            batch_length *= 2
