"""The standard errors and intervals of a latent model, and the checks of the point where EM stopped.

The covariance is the sandwich H⁻¹JH⁻¹, where H is minus the log-likelihood's Hessian and J is the variance of its
gradient. θ holds probabilities, in blocks that each sum to 1, followed by the contrasts of any log-potentials. The
sandwich is taken in the logits of each block against its largest probability. The delta method maps it to the *cells*,
which are the entries of the model's tables. A probability at 0 or 1 is on the boundary, and is held fixed there.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...data.table import Table
from ...engine.factor import Factor, sandwich_variances
from ...engine.objective import Objective
from ...engine.scale import Scale
from ...engine.scores import host_meat
from ...errors import listing, warn
from ...inference.fitted import FittedObjective
from ...inference.jackknife import jackknife_reference
from ...inference.known import Known, StandardErrors, blanked
from ...inference.meat import Meat, RowMeat
from ...inference.reference import Reference
from ...inference.sandwich import Sandwich
from ...inference.survey import design_df
from ...limits import limits
from ...notes import Note, Topic
from ...runtime.precision import precision
from ..em.likelihoods import ChainLikelihood
from ..em.runs import EM
from .identifiability import cell_jacobian, free_logits, free_to_leave, in_logits, moving_cells, never_identified
from .intervals import IntervalBasis, SmoothedEM

_SEQUENCES_PER_PARAMETER = 5  # with fewer sequences than this for each parameter, H is used in place of J
_AFFORDABLE_SIZE = 2000  # the most parameters whose errors are computed without being asked for
_ZERO = 1e-3  # a probability under this, with fewer expected observations than this, is on the boundary
# For each precision, a direction is flat if it has less than this share of the complete-data information.
_LEAST_INFORMATION = {"float64": 1e-7, "float32": 1e-4}
# For each precision, a variance is only rounding error if it is less than this share of the inverse Hessian's.
_LEAST_VARIANCE = {"float64": 1e-6, "float32": 1e-4}


def effective_sequences(em: EM) -> float:
    """Kish's effective number of sequences, where each counts by its weight times its observed steps."""
    rows = em.host_rows
    steps = np.sum(rows.data >= 0, axis=1, dtype=float)
    return float((rows.weight @ steps) ** 2 / (rows.weight2 @ steps**2))


class _FittedLikelihood(FittedObjective):
    """The log-likelihood as a function of the logits, at the probabilities `point`.

    `counts` are the expected counts there. `by_model` says that the rows are too few to estimate J from.
    """

    def __init__(
        self, em: EM, table: Table, point: np.ndarray, counts: np.ndarray, free: np.ndarray, by_model: bool
    ) -> None:
        with precision(em.dtype):
            log_likelihood, logits = in_logits(em, point)
        self.objective = Objective(log_likelihood, em.rows)
        self.theta = np.asarray(logits)
        self.free = free
        self.ridge = np.zeros(len(point))
        self.table = table
        self.dtype = em.dtype
        self.progress = None if em.progress.is_enabled else False
        self.is_affordable = (
            len(point) <= _AFFORDABLE_SIZE and em.pass_work() * len(point) <= limits().latent_hessian_work
        )
        self.em = em
        self.point = point
        self.counts = counts
        self.meat = _ModelMeat(self) if by_model else RowMeat(self)

    @property
    def scale(self) -> Scale:
        probabilities = len(self.em.block)
        complete_information = np.append(
            self.counts[:probabilities], np.full(len(self.point) - probabilities, self.em.n)
        )
        least_curvature = _LEAST_INFORMATION[self.dtype.name] * complete_information
        return Scale(observation_weight=self.table.observation_weight, further_curvature=least_curvature)

    def unidentified_directions(self, min_curvature: np.ndarray) -> np.ndarray | None:
        """The null vectors of J, as if the rows were independent.

        If the model is not identified, H is singular only exactly at a maximum, but J is singular at every θ.
        """
        if isinstance(self.meat, _ModelMeat):
            return None
        design = self.table.dependence
        if design.independent and not design.small_sample:
            matrix = self.meat.matrix
        else:
            matrix = host_meat(self.objective.m, self.working_theta, self.objective.rows)
        return Factor.of(self.over_free(matrix), min_curvature).flat

    @cached_property
    def weighting_effect(self) -> np.ndarray:
        """Kish's design effect for each entry of θ, from the weights of the observations in its block."""
        em = self.em
        block = em.block
        rows = em.host_rows
        if np.array_equal(rows.weight, rows.weight2):
            return np.ones(len(self.point))

        def block_totals(weighted: EM) -> np.ndarray:
            return np.bincount(block, weighted.evaluate(self.point).counts[: len(block)]) + 1e-100

        with_squared_weights = EM(em.likelihood, rows._replace(weight=rows.weight2), em.progress, em.row_capacity)
        of_blocks = block_totals(with_squared_weights) / block_totals(em)
        of_contrasts = np.full(len(self.point) - len(block), float(rows.weight2.sum()) / em.n)
        return np.append(of_blocks[block], of_contrasts)


class _ModelMeat(Meat):
    """J if the model holds and the rows are independent: the Hessian, widened for unequal weights."""

    fitted: _FittedLikelihood

    def compute(self) -> np.ndarray:
        root = np.sqrt(self.fitted.weighting_effect)
        return np.asarray(self.fitted.hessian) * root * root[:, None]


class LatentErrors(StandardErrors):
    """The errors of the cells of a latent model's tables, computed on first use.

    Attributes:
        boundary: a mask of the cells that are probabilities at 0 or 1.
        model_based: whether J is replaced by H, which assumes that the model holds. An HMM's J is a sum over
            sequences, and so cannot be estimated if a few long or heavily weighted sequences hold most of the steps.
    """

    def __init__(self, em: EM, theta: np.ndarray, names: Sequence[str], table: Table) -> None:
        self._em = em
        self._names = names
        block = em.block
        counts = em.evaluate(theta).counts
        is_zero = (counts[: len(block)] < _ZERO * table.observation_weight) & (theta[: len(block)] < _ZERO)
        has_one_state = (np.bincount(block, ~is_zero) == 1) & (np.bincount(block) > 1)
        self.boundary = np.pad(is_zero | has_one_state[block], (0, em.likelihood.layout.contrasts.shape[0]))
        self._is_zero = np.pad(is_zero, (0, len(theta) - len(block)))
        free = free_logits(theta, block) & ~self._is_zero

        self._is_chain = isinstance(em.likelihood, ChainLikelihood)
        self._has_only_copies = len(em.host_rows.weight) == 1 and table.n > table.observation_weight
        needed = _SEQUENCES_PER_PARAMETER * table.observation_weight * max(free.sum(), 1)
        self.model_based = self._is_chain and not self._has_only_copies and effective_sequences(em) < needed
        self._fitted = _FittedLikelihood(em, table, theta, counts, free, self.model_based or self._has_only_copies)

    @property
    def ready(self) -> bool:
        return self._fitted.is_affordable or "factor" in vars(self._fitted)

    @cached_property
    def cov(self) -> np.ndarray:
        was_checked = self.ready
        cov = blanked(self._sandwich.cov, self.boundary | self.undetermined | self._unvarying)
        if not was_checked:
            for fault in self.faults():
                warn(fault)
        return cov

    @property
    def reference(self) -> Reference:
        return self.interval_basis.reference(self.variances)

    @cached_property
    def undetermined(self) -> np.ndarray:
        """A mask of the cells that move along a flat direction, even one that fixing the boundary cells hides."""
        em = self._em
        fitted = self._fitted
        undetermined = moving_cells(em, self._sandwich.linear[:, fitted.free] @ fitted.factor.flat)
        if not self._is_zero.any():
            return undetermined
        sizes = list(fitted.table.coding.sizes)
        if self._is_chain:  # an HMM's one coding serves every step
            sizes *= fitted.table.x.shape[1]
        with precision(em.dtype):
            undetermined |= never_identified(em, fitted.point, sizes)
            if isinstance(fitted.meat, RowMeat):
                undetermined |= free_to_leave(em, fitted.point, self._is_zero)
        return undetermined

    @property
    def decrement(self) -> float:
        """The Newton decrement, which is about the distance from the maximum in standard errors."""
        block = self._em.block
        fitted = self._fitted
        gradient = fitted.counts.copy()
        gradient[: len(block)] -= fitted.point[: len(block)] * np.bincount(block, gradient[: len(block)])[block]
        return float(np.sqrt(abs(gradient @ fitted.inverse @ gradient)))

    def faults(self) -> list[str]:
        """Notes on why some cells off the boundary have no standard error."""
        names = np.array(self._names)
        faults: list[str] = []
        if self._unvarying.any():
            faults.append(Note(_NO_VARIATION.format(listing(names[self._unvarying], 6)), topic=Topic.NO_VARIATION))
        if self.undetermined.any():
            faults.append(_SINGULAR.format(listing(names[self.undetermined], 6)))
        return faults

    @cached_property
    def interval_basis(self) -> IntervalBasis:
        """The arrays that give the intervals, from the sandwich at a posterior mode, which is off the boundary."""
        em = self._em
        layout = em.likelihood.layout
        table = self._fitted.table
        withheld = (np.isnan(self.variances) & ~self.boundary) | self.undetermined | self._has_only_copies
        smoothed = SmoothedEM(em, table.observation_weight)
        with precision(em.dtype):
            mode = smoothed.mode(self._fitted.point)
            counts = smoothed.evaluate(mode).counts
            free = free_logits(mode, em.block)
            at_mode = _FittedLikelihood(em, table, mode, counts, free, isinstance(self._fitted.meat, _ModelMeat))
            prior = smoothed.prior_information(mode)
            inverse = np.zeros_like(prior)
            if free.any():
                min_curvature = at_mode.scale.min_curvature(at_mode.curvatures, em.dtype)[free]
                posterior_information = at_mode.over_free(at_mode.hessian + prior)
                inverse[np.ix_(free, free)] = Factor.of(posterior_information, min_curvature).inverse
            bread = cell_jacobian(layout, mode) @ inverse
            reference = self._design_reference(at_mode, bread)
            weighting_effect = at_mode.weighting_effect

        # The larger of two variances is used. The estimated J is noisy where few rows bear on a cell, and a survey
        # design is seldom more precise than independent rows.
        by_design = reference.scale**2 * sandwich_variances(bread, at_mode.meat.matrix)
        by_model = sandwich_variances(bread, _ModelMeat(at_mode).matrix)
        variance = np.where(withheld, np.nan, np.maximum(by_design, by_model) + sandwich_variances(bread, prior))
        probabilities = len(em.block)
        observations = np.bincount(em.block, counts[:probabilities] - smoothed.pseudo_counts).clip(1e-9)
        trials = np.full(len(withheld), np.inf)
        trials[:probabilities] = observations[em.block] / weighting_effect[:probabilities]
        return IntervalBasis(layout.cells(mode), variance, trials, reference.df_above, reference.df_below)

    def __reduce__(self) -> Any:
        """A copy holds only the arrays that a saved file does."""
        return Known, (self.cov, None, self.reference) if self.ready else ()

    @cached_property
    def _sandwich(self) -> Sandwich[_FittedLikelihood]:
        fitted = self._fitted
        return Sandwich(fitted, fitted.meat, cell_jacobian(self._em.likelihood.layout, fitted.point))

    @cached_property
    def _unvarying(self) -> np.ndarray:
        """A mask of the cells on which all the rows agree, so that their variance is only rounding error."""
        sandwich = self._sandwich
        by_model = sandwich.working.diagonal()
        by_rows = 0 if self._has_only_copies else sandwich.variances
        return (by_rows < _LEAST_VARIANCE[self._em.dtype.name] * by_model) & ~self.boundary & ~self.undetermined

    def _design_reference(self, fitted: _FittedLikelihood, bread: np.ndarray) -> Reference:
        """The t distribution of each cell's z statistic. `bread` maps a score to its change in the cells."""
        table = fitted.table
        if table.dependence.clusters is not None or table.dependence.lags:
            # Only latent classes take such a design, and they have as many cells as logits.
            objective = fitted.objective
            free_count = self._fitted.free_count
            return jackknife_reference(objective.m, fitted.working_theta, objective.rows, table, bread.T, 0, free_count)
        # With independent rows, the interval's own form allows for the skewness of a rare answer's count.
        if self.model_based or table.observation_weight < 1:
            return Reference.normal(len(bread))
        shared_df = effective_sequences(self._em) - 1 if self._is_chain else design_df(table)
        df = np.full(len(bread), max(shared_df, 1))
        return Reference.normal(len(bread))._replace(df_above=df, df_below=df)


_SINGULAR = (
    "Singular: the data do not determine {}. Their values are one choice of many with this log-likelihood, and have no "
    "standard error. There may be too many hidden states for these observed variables, or a state in which some "
    "variable is never observed. With covariates, one may repeat the others, or rule out a class altogether."
)
_NO_VARIATION = (
    "No variation: all the rows, sequences or clusters say exactly the same of {}, as copies of one would, so these "
    "have no standard error. Remove the copies, or give more that were sampled independently."
)
