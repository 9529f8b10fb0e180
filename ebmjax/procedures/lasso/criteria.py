"""The criteria that choose a penalty along a lasso path: EBIC and cross-validation. Lower scores are better."""

import math
from typing import Any, Protocol

import numpy as np

from ...engine.batches import concatenated, itemwise, map_batches
from ...engine.objective import Objective, total
from ...engine.rows import Source
from ...estimators.estimator import NAMED, is_likelihood
from ...inference.resampling_schemes import fold_weights
from ...runtime.devices import on_device
from ...runtime.programs import program
from ..nodewise import site_parameter_pairs
from .problem import LassoProblem
from .warm_starts import WarmStartedFits

_PATIENCE = 10  # penalties that are tried past the least held-out deviance
_MARGIN_TERMS = 3  # a fit is near the best if its EBIC is within the cost of so many terms
_UNPENALISED_STEPS = 100

_total = program(total)


class PathCriterion(Protocol):
    """What the search along a path asks of a criterion. `scores` [L, B] are those so far, by penalty and block."""

    name: str

    def score(self, fit: Any, strength: np.ndarray, running: np.ndarray) -> np.ndarray:
        """Each block's score for the `Descent` at the next strengths. It need only be valid for `running` blocks."""

    def accuracy(self, scores: np.ndarray) -> Any:
        """By how much each block's next fit must be more accurate than usual."""

    def is_past_the_best(self, scores: np.ndarray) -> np.ndarray:
        """A mask of the blocks in which no smaller penalty is worth trying."""

    def choose(self, scores: np.ndarray) -> np.ndarray:
        """The index of each block's chosen penalty."""


def _lowest(scores: np.ndarray) -> np.ndarray:
    """The index of each block's lowest score."""
    return np.nan_to_num(scores, nan=np.inf).argmin(axis=0)


def _scoring_objective(lasso: LassoProblem) -> Objective:
    """The likelihood if that is fitted, and otherwise the pseudolikelihood. Other criteria have arbitrary scales."""
    if is_likelihood(lasso.estimator) or lasso.estimator is NAMED["pl"]:
        return lasso.objective
    return lasso.objective_of(NAMED["pl"])


class EBIC:
    """The extended BIC, −2ℓ + k·log n + 2γk·log(candidates). A joint pseudolikelihood's is the sum of its sites'."""

    name = "ebic"

    def __init__(self, lasso: LassoProblem, gamma: float) -> None:
        self._lasso = lasso
        self._objective = _scoring_objective(lasso)
        self._cost = _cost_of_each_parameter(lasso, gamma)
        tables = len(lasso.problems)
        largest_cost = self._cost.reshape(tables, -1).max(axis=1)
        self._margin = np.repeat(_MARGIN_TERMS * largest_cost, lasso.block_count // tables)
        self._effective_share = lasso.by_block(lambda problem: problem.table.effective_n / problem.table.n)
        self._latest_cost: np.ndarray = np.zeros(lasso.block_count)
        # No fit on the path has a lower deviance than the unpenalised fit, if that can be found.
        self._least_deviance = np.zeros(lasso.block_count)
        if self._objective is lasso.objective and lasso.problem.is_linear and not lasso.problem.ridge.any():
            tol = lasso.tolerance(tight=False)
            full = lasso.descend(np.zeros_like(lasso.start), lasso.start, tol, _UNPENALISED_STEPS)
            self._least_deviance = np.where(full.running, 0, 2 * self._effective_share * full.loss)

    def score(self, fit: Any, strength: np.ndarray, running: np.ndarray) -> np.ndarray:
        lasso = self._lasso
        if self._objective is lasso.objective:
            loss = fit.loss
        else:
            loss = -np.asarray(_total(self._objective.m, fit.theta, self._objective.rows))
        self._latest_cost = np.bincount(lasso.block, self._cost * lasso.in_nonzero_group(fit.theta), lasso.block_count)
        return 2 * self._effective_share * loss + self._latest_cost

    def accuracy(self, scores: np.ndarray) -> Any:
        """One stray term could change the choice, so fits near the best are solved more exactly than the others."""
        # The tolerance bounds a Newton step's error. A gradient step's can be many times as large.
        near_the_best = 1 if self._lasso.regressions else 50
        return np.where(scores[-1] < np.fmin.reduce(scores) + self._margin, near_the_best, 0.2)

    def is_past_the_best(self, scores: np.ndarray) -> np.ndarray:
        """True where a model with three terms fewer would lose, even if it fitted as well as the unpenalised one."""
        return self._least_deviance + self._latest_cost - self._margin > np.fmin.reduce(scores)

    def choose(self, scores: np.ndarray) -> np.ndarray:
        return _lowest(scores)


def _cost_of_each_parameter(lasso: LassoProblem, gamma: float) -> np.ndarray:
    """What each parameter adds to the EBIC if it is selected, [P]. A group counts as one among the candidates.

    In a joint pseudolikelihood, a parameter is counted in each site's regression that it enters.
    """
    if lasso.is_nodewise or is_likelihood(lasso.estimator):
        regression = lasso.block
        parameter = np.arange(len(lasso.block))
    else:
        regression, parameter = site_parameter_pairs(lasso.problem)
    group_share = (lasso.penalised / lasso.group_size)[parameter]
    log_n = lasso.by_block(lambda problem: math.log(max(problem.table.effective_n, 2)))[lasso.block[parameter]]
    log_candidates = np.log(np.bincount(regression, group_share).clip(1))[regression]
    return np.bincount(parameter, log_n + 2 * gamma * group_share * log_candidates) * lasso.penalised


class CrossValidation:
    """The held-out deviance, summed over the folds. Each fold's training rows follow their own warm-started path.

    With `one_standard_error`, it chooses the largest penalty whose score is within a standard error of the lowest.
    """

    def __init__(self, lasso: LassoProblem, folds: int, seed: int, one_standard_error: bool) -> None:
        self.name = "cv-1se" if one_standard_error else "cv"
        self._one_standard_error = one_standard_error
        held_out = fold_weights(lasso.problem.table, folds, np.random.default_rng(seed))
        whole = held_out.sum(axis=0)
        objective = _scoring_objective(lasso)
        self._row_function = objective.m
        self._shares = held_out.sum(axis=1) / whole.sum()
        # Each training set is weighted up to the whole table's size, so that a penalty means the same.
        training = (whole - held_out).clip(0) / (1 - self._shares[:, None])
        self._folds: list[tuple[WarmStartedFits, Source]] = []
        for training_weights, test_weights in zip(training, held_out, strict=True):
            test_rows = on_device(objective.rows.reweighted(objective.rows.laid_out(test_weights)))
            self._folds.append((WarmStartedFits(lasso.reweighted(training_weights)), test_rows))
        self._deviances: list[np.ndarray] = []  # [folds, B] for each penalty

    def score(self, fit: Any, strength: np.ndarray, running: np.ndarray) -> np.ndarray:
        def held_out_deviance(fold: tuple[WarmStartedFits, Source]) -> np.ndarray:
            training_fits, test_rows = fold
            theta = training_fits.advance(strength, running).theta
            return -2 * np.asarray(_total(self._row_function, theta, test_rows), float)

        # The folds run one at a time, since a checkpoint must record their fits in a fixed order.
        batches = map_batches(itemwise(held_out_deviance), self._folds, serial=True)
        self._deviances.append(concatenated(batches, len(self._folds)))
        return self._deviances[-1].sum(axis=0)

    def accuracy(self, scores: np.ndarray) -> Any:
        return 1

    def is_past_the_best(self, scores: np.ndarray) -> np.ndarray:
        return _lowest(scores) < len(scores) - _PATIENCE

    def choose(self, scores: np.ndarray) -> np.ndarray:
        best = _lowest(scores)
        if not self._one_standard_error:
            return best
        blocks = np.arange(len(best))
        best_scores = scores[best, blocks]
        fold_estimates = np.array(self._deviances)[best, :, blocks] / self._shares  # of the whole table's deviance
        error = np.sqrt((fold_estimates - best_scores[:, None]) ** 2 @ self._shares / (len(self._shares) - 1))
        return np.argmax(scores <= best_scores + error, axis=0)
