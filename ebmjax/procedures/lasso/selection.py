"""`Lasso`: a path of penalties, and the choice among them by EBIC or cross-validation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...engine.objective import Objective, total
from ...errors import InputError, listing, unknown
from ...estimators.estimator import NAMED, is_likelihood
from ...fitting.options import Options
from ...fitting.parameters import penalty, points_near
from ...fitting.problem import Problem
from ...fitting.procedure import Traits
from ...inference.resampling_schemes import fold_weights, merged_weights
from ...runtime.devices import on_device
from ...runtime.programs import program
from ..nodewise import uses
from .path import Path
from .penalised import Penalised, Sparse

_CRITERIA = {"ebic": "EBIC", "cv": "cross-validation", "cv-1se": "cross-validation's one-standard-error rule"}
_STEPS = 500  # at one penalty
_PATIENCE = 10  # penalties past the least held-out deviance
_MOST_STORED = 2**27

_total = program(total)


@dataclass(frozen=True, kw_only=True)
class Lasso(Penalised):
    """Select a sparse model along a warm-started lasso path. `fit` takes it in place of an estimator.

    The path falls from the least penalty that selects nothing to 1e-4 of it, or 0.01 where rows are fewer than
    candidates. Dense pairwise models penalise each term on its standardised scale. `fit`'s `l1`, if given, says which
    parameters are candidates and how much each is penalised beside the others. Otherwise all are, but for a built-in
    model's fields and the covariates of an ordinal or Potts model.

    Args:
        estimator: any estimator, for a joint fit; or `nodewise`, where each site chooses its own penalty.
        select: `ebic`; `cv`, for the least held-out deviance; `cv-1se`, for the sparsest fit within a standard error of
            that; or None, to take `l1` as it is.
        rule: for `nodewise`, whether an edge needs both its sites' slopes to be non-zero (`and`), or either (`or`).
        refit: fit the chosen graph again without the lasso, which undoes its shrinkage. Or the estimator by which to
            do that: `ml` or `sml` gives a model whose draws have the table's means.
        gamma: EBIC's γ. At 0 it is BIC.
        folds: for cross-validation. They keep clusters whole, and with `lags` they are contiguous.
        penalties: the most that are tried.

    `Lasso("nodewise")` is R's IsingFit with its defaults.

    >>> import ebmjax as ebm
    >>> result = ebm.fit("ising", ebm.rochdale(), ebm.Lasso("nodewise"), counts="count")
    >>> int(result.left_out.sum())
    13
    """

    select: str | None = "ebic"
    gamma: float = 0.25
    folds: int = 10
    penalties: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.select is not None and self.select not in _CRITERIA:
            raise unknown("way to select called", self.select, _CRITERIA)
        if not (isinstance(self.gamma, int | float | np.number) and 0 <= self.gamma < math.inf):
            raise InputError(f"gamma must be a number, at least 0, such as 0.25; got {self.gamma!r}.")
        for name in ("folds", "penalties"):
            if not isinstance(value := getattr(self, name), int | np.integer) or not 2 <= value <= 1000:
                raise InputError(f"{name} must be a whole number from 2 to 1,000; got {value!r}.")

    @property
    def traits(self) -> Traits:
        own = {"gamma": float(self.gamma)} if self.select == "ebic" else {"folds": int(self.folds)}
        traits = super().traits
        return traits._replace(settings={**traits.settings, "select": self.select, **(own if self.select else {})})

    def _notes(self, problem: Problem) -> list[str]:
        if self.select is None:
            return []
        design, each = problem.table.dependence, "Each site's" if self.traits.estimator is None else "The"
        detail = (
            f"γ = {self.gamma:g}"
            if self.select == "ebic"
            else f"{self.folds}{' contiguous' * (design.lags is not None)} folds"
        )
        note = f"{each} penalty was chosen by {_CRITERIA[self.select]} ({detail})."
        if self.select == "ebic" and (design.clusters is not None or design.lags):
            note += " EBIC counts the rows as independent, so here it keeps too much. Use --select cv-1se."
        return [note]

    def _prepared(self, problem: Problem) -> Problem:
        if self.select is None and problem.l1 is None:
            raise InputError("Without select, a lasso needs its strength: give --l1 X (l1=).")
        if self.select is not None and not problem.model.definition.is_identifiable:
            raise InputError("A path starts with all weights at zero, which hidden units never leave. Give l1 instead.")
        if self.select is not None and problem.model.size * self.penalties > _MOST_STORED:
            raise InputError(
                f"The path would hold over 2^27 numbers. Lower penalties from {self.penalties}, or give l1."
            )
        if self.select not in (None, "ebic"):
            problem.in_memory("Cross-validation")
        if problem.l1 is None:
            problem = replace(problem, l1=penalty(problem.model, 1, "l1") * problem.free)
        if not np.any(problem.l1):
            raise InputError("There is nothing to select: the model has no free parameters but its fields.")
        return problem

    @property
    def _chooses_in_batches(self) -> bool:
        return self.select in (None, "ebic")

    def _choose(self, sparse: Sparse, options: Options) -> tuple[np.ndarray, np.ndarray, Any]:
        if self.select is None:
            return super()._choose(sparse, options)
        walker = _Walker(sparse)
        if not sparse.problem.has_linear_model:
            _check_slopes(sparse, walker.state)
        strength, largest = _largest(sparse, walker.state.gradient)
        candidates = np.bincount(sparse.block, sparse.penalised).max()
        candidates *= 1 if sparse.nodewise else 2 / len(sparse.problem.model.sizes)  # in one site's regression
        rows = sparse.by_block(lambda problem: problem.table.n)
        fractions = np.geomspace(1, np.where(rows < candidates, 0.01, 1e-4), self.penalties)  # [L, B]
        judge = (
            _EBIC(sparse, self.gamma) if self.select == "ebic" else _CrossValidation(sparse, self.folds, options.seed)
        )
        null, running, thetas = walker.state.loss.astype(float), np.ones(sparse.blocks, bool), []
        scores: list[np.ndarray] = []
        for step, fraction in enumerate(fractions):
            sparse.loop.progress.update(
                f"lasso path, penalty {step + 1} of at most {len(fractions)}", step / len(fractions)
            )
            before = walker.state.loss
            now = strength * fraction[sparse.block]
            state = walker.advance(now, running, judge.care(np.array(scores))) if step else walker.state
            thetas.append(state.theta.astype(float))
            solved = running & (~state.running | (step == 0))
            scores.append(np.where(solved, judge.score(state, now, running), np.nan))
            # As in glmnet, a path ends once the fit no longer improves, or has explained nearly everything.
            spent = (before - state.loss < np.minimum(1e-5 * abs(null), 0.05)) | (abs(state.loss) < 1e-3 * abs(null))
            running = solved & ~((step >= 4) & (spent | judge.hopeless(np.array(scores))))
            if not running.any():
                break
        chosen = np.nan_to_num(scores, nan=np.inf).argmin(axis=0)
        if self.select == "cv-1se" and isinstance(judge, _CrossValidation):
            chosen = judge.within_one_error(np.array(scores), chosen)
        own = chosen[sparse.block]
        # At the first step a term is on the verge of entering, and rounding must not let it in.
        strength = strength * np.where(own, fractions[own, sparse.block], 1.01)
        start = np.array(thetas)[own, np.arange(len(own))]
        if len(sparse.problems) > 1:
            return strength, start, None
        counted = sparse.penalised / sparse.group_size
        sizes = [np.bincount(sparse.block, counted * (sparse.of_groups(abs(t)) > 0), sparse.blocks) for t in thetas]
        path = Path(
            criterion=self.select,
            fractions=fractions[: len(thetas), 0],
            largest=largest,
            scores=np.array(scores),
            sizes=np.rint(sizes).astype(int),
            chosen=chosen,
            theta=np.array([sparse.joined(theta, self.rule) for theta in thetas]),
        )
        return strength, start, path


def _largest(sparse: Sparse, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least strengths [P] at which nothing is selected, and the multiple [B] of their scales that they are."""
    scale = sparse.l1 * np.sqrt(
        sparse.group_size * (sparse.curvature if sparse.problem.model.definition.regressions is not None else 1)
    )
    largest = np.zeros(sparse.blocks)
    pull = np.sqrt(sparse.of_groups(gradient.astype(float) ** 2))
    np.maximum.at(largest, sparse.block, np.where(scale > 0, pull, 0) / np.where(scale > 0, scale, 1))
    return scale * largest.clip(1e-6)[sparse.block], largest


def _check_slopes(sparse: Sparse, empty: Any) -> None:
    """A term enters the `empty` fit by its slope at zero. b² or a hidden unit has none, however much it matters."""
    theta, table, tol = empty.theta.astype(float), sparse.problem.table, sparse.tolerance(tight=True)
    negligible = max(1e-4, 3 * tol.max()) * np.sqrt(sparse.curvature)

    def has_slope(descent: Any) -> np.ndarray:
        return np.isfinite(descent.gradient) & (abs(descent.gradient) > negligible)

    is_stuck = sparse.penalised & ~has_slope(empty)
    if is_stuck.any() and not sparse.problem.is_bulk:  # the table itself may be in exact balance
        counts = table.counts * np.random.default_rng(0).exponential(size=len(table.counts))
        is_stuck &= ~has_slope(_Walker(sparse.reweighted(merged_weights(table, counts))).state)
    if is_stuck.any():  # a term that has no effect anywhere is rightly left out
        nearby = (sparse.descend(0 * theta, point, None, True, tol, 0) for point in points_near(theta))
        is_stuck &= np.any([*map(has_slope, nearby)], axis=0)
    if is_stuck.any():
        names = listing(np.array(sparse.tied.model.names)[np.unique(sparse.source[is_stuck])])
        raise InputError(
            f"A path starts with {names} at zero, where this energy has no finite slope to follow. Give the lasso one "
            "strength and no path, as in fit(…, l1=1), or give the path an l1 that leaves those out."
        )


class _Walker:
    """The fits along a path, beginning with the one in which nothing is selected."""

    def __init__(self, sparse: Sparse) -> None:
        self.sparse = sparse
        self.tol = sparse.tolerance(tight=False)
        self.least = sparse.tolerance(tight=True)
        self.state = sparse.descend(
            1e30 * sparse.penalised, sparse.start * ~sparse.penalised, None, True, self.least, _STEPS
        )
        self.before = self.state.theta

    def advance(self, strength: np.ndarray, running: np.ndarray, care: Any = 1) -> Any:
        """Start on the line through the last two fits, but cross no zero. `care` divides the tolerance."""
        now, tol = self.state.theta, np.maximum(self.tol / care, self.least) * np.ones(len(running))
        guess = now + 0.9 * (now - self.before) * running[self.sparse.block]
        guess = np.where(self.sparse.penalised & (guess * now <= 0), 0, guess)
        self.before = now
        self.state = self.sparse.descend(strength, guess, self.state, running, tol, _STEPS)
        return self.state


def _scorer(sparse: Sparse) -> Objective:
    """Other criteria have arbitrary scales, so fits are scored by the likelihood or else by the pseudolikelihood."""
    own = is_likelihood(sparse.estimator) or sparse.estimator is NAMED["pl"]
    return sparse.objective if own else sparse.criterion(NAMED["pl"])


class _EBIC:
    """−2ℓ + k·log n + 2γk·log(candidates). A joint pseudolikelihood's is the sum of its sites'."""

    def __init__(self, sparse: Sparse, gamma: float) -> None:
        self.sparse, self.scorer = sparse, _scorer(sparse)
        once = sparse.nodewise or is_likelihood(sparse.estimator)
        site, source = (sparse.block, np.arange(len(sparse.block))) if once else uses(sparse.problem)
        share = (sparse.penalised / sparse.group_size)[source]
        log_n = sparse.by_block(lambda problem: math.log(max(problem.table.effective_n, 2)))[sparse.block[source]]
        cost = log_n + 2 * gamma * share * np.log(np.bincount(site, share).clip(1))[site]
        self.cost = np.bincount(source, cost) * sparse.penalised
        tables = len(sparse.problems)
        self.margin = np.repeat(3 * self.cost.reshape(tables, -1).max(axis=1), sparse.blocks // tables)
        self.worth = sparse.by_block(lambda problem: problem.table.effective_n / problem.table.n)
        self.least = np.zeros(sparse.blocks)
        if self.scorer is sparse.objective and sparse.problem.is_linear and not sparse.problem.ridge.any():
            full = sparse.descend(0 * sparse.start, sparse.start, None, True, sparse.tolerance(tight=False), 100)
            self.least = np.where(full.running, 0, 2 * self.worth * full.loss)

    def score(self, state: Any, strength: np.ndarray, running: np.ndarray) -> np.ndarray:
        sparse, scorer = self.sparse, self.scorer
        loss = state.loss if scorer is sparse.objective else -np.asarray(_total(scorer.m, state.theta, scorer.rows))
        self.paid = np.bincount(sparse.block, self.cost * (sparse.of_groups(abs(state.theta)) > 0), sparse.blocks)
        return 2 * self.worth * loss + self.paid

    def care(self, scores: np.ndarray) -> Any:
        """One stray term would cost a fit its place, so those near the best are solved more exactly."""
        # The tolerance bounds a Newton step's error. A gradient step's can be many times as large.
        near_the_best = 1 if self.sparse.regressions else 50
        return np.where(scores[-1] < np.fmin.reduce(scores) + self.margin, near_the_best, 0.2)

    def hopeless(self, scores: np.ndarray) -> np.ndarray:
        """Where three terms fewer could not win, even if they fitted as well as all the terms without a penalty."""
        return self.least + self.paid - self.margin > np.fmin.reduce(scores)


class _CrossValidation:
    def __init__(self, sparse: Sparse, folds: int, seed: int) -> None:
        held = fold_weights(sparse.problem.table, folds, np.random.default_rng(seed))
        scorer, whole = _scorer(sparse), held.sum(axis=0)
        self.m, self.shares = scorer.m, held.sum(axis=1) / whole.sum()
        self.tests = [on_device(scorer.rows.reweighted(scorer.rows.laid_out(own))) for own in held]
        # Each training set is weighted up to the whole table's size, so that a penalty means the same.
        training = (whole - held).clip(0) / (1 - self.shares[:, None])
        self.walkers = [_Walker(sparse.reweighted(weights)) for weights in training]
        self.deviances: list[np.ndarray] = []

    def score(self, state: Any, strength: np.ndarray, running: np.ndarray) -> np.ndarray:
        thetas = [walker.advance(strength, running).theta for walker in self.walkers]
        self.deviances.append(
            -2 * np.array([_total(self.m, *both) for both in zip(thetas, self.tests, strict=True)], float)
        )
        return self.deviances[-1].sum(axis=0)

    def care(self, scores: np.ndarray) -> Any:
        return 1

    def hopeless(self, scores: np.ndarray) -> np.ndarray:
        return np.nan_to_num(scores, nan=np.inf).argmin(axis=0) < len(scores) - _PATIENCE

    def within_one_error(self, scores: np.ndarray, best: np.ndarray) -> np.ndarray:
        blocks = np.arange(len(best))
        estimates = np.array(self.deviances)[best, :, blocks] / self.shares  # each fold's, of the whole deviance
        error = np.sqrt((estimates - scores[best, blocks, None]) ** 2 @ self.shares / (len(self.shares) - 1))
        return np.argmax(scores <= scores[best, blocks] + error, axis=0)
