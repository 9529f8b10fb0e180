"""Standard errors at EM's end, by the engine's sandwich, and what its matrices say of that point."""

from functools import cached_property
from typing import Any

import numpy as np

from ..data.table import Table
from ..engine.factor import Factor
from ..engine.scores import host_meat
from ..engine.sizes import check_covariance_size
from ..errors import listing, warn
from ..inference.covariance import Stored, Uncertainty
from ..inference.jackknife import jackknife_reference
from ..inference.reference import Reference
from ..inference.survey import design_df, table_meat
from ..limits import limits
from ..notes import Note, Topic
from ..runtime.precision import precision
from .em import EM
from .information import free_logits, free_to_leave, in_logits, moving_cells, observed_information, slopes, unidentified
from .intervals import IntervalBasis, SmoothedEM
from .likelihoods import ChainLikelihood

_SEQUENCES_PER_PARAMETER = 5


def effective_sequences(em: EM) -> float:
    """Kish's effective number of sequences, where each counts by its weight times its observed steps."""
    x, weight, weight2, *_ = em.host_rows
    steps = np.sum(x >= 0, axis=1, dtype=float)
    return float((weight @ steps) ** 2 / (weight2 @ steps**2))


def _meat_by_model(hessian: np.ndarray, weighting_effect: np.ndarray) -> np.ndarray:
    """J if the model holds and the rows are independent."""
    root = np.sqrt(weighting_effect)
    return hessian * root * root[:, None]


class LatentSandwich(Uncertainty):
    """The covariance of the cells, computed on first use. Probabilities on the `boundary` are held there.

    Within each row of probabilities, the free parameters are the logits against the largest.
    """

    def __init__(self, em: EM, theta: np.ndarray, names: Any, table: Table) -> None:
        self._em = em
        self._theta = theta
        self._names = names
        self._table = table
        block, layout = em.block, em.likelihood.layout
        self._counts = em.evaluate(theta).counts
        zero = (self._counts[: len(block)] < 1e-3 * table.observation_weight) & (theta[: len(block)] < 1e-3)
        self._zero = np.pad(zero, (0, len(theta) - len(block)))
        self._free = free_logits(theta, block) & ~self._zero
        sure = (np.bincount(block, ~zero) == 1) & (np.bincount(block) > 1)
        self.boundary = np.pad(zero | sure[block], (0, layout.contrasts.shape[0]))
        rows = em.host_rows
        self.affordable = em.pass_work() * len(theta) <= limits().latent_hessian_work
        self.affordable &= len(theta) <= 2000
        self._chain = isinstance(em.likelihood, ChainLikelihood)
        self._copies = len(rows.weight) == 1 and table.n > table.observation_weight
        # J is a sum over sequences, so it cannot serve where a few long or heavy ones hold most of the steps.
        needed = _SEQUENCES_PER_PARAMETER * table.observation_weight * max(self._free.sum(), 1)
        self.model_based = self._chain and not self._copies and effective_sequences(em) < needed

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self.affordable or "_inverse" in vars(self)

    def __reduce__(self) -> Any:
        return StoredErrors, ({"cov": self.cov, "intervals": np.array(self.interval_basis)} if self.ready else {},)

    def _weighting_effect(self, theta: np.ndarray) -> np.ndarray:
        """Kish's design effect for each entry of θ, from the weights of the observations in its row."""
        em, block = self._em, self._em.block
        overall = float(em.host_rows.weight2.sum()) / em.n
        if np.array_equal(em.host_rows.weight, em.host_rows.weight2):
            return np.ones(len(theta))
        squared = EM(em.likelihood, em.host_rows._replace(weight=em.host_rows.weight2), em.progress, em.row_capacity)
        plain, weighted = (
            np.bincount(block, each.evaluate(theta).counts[: len(block)]) + 1e-100 for each in (em, squared)
        )
        return np.append((weighted / plain)[block], np.full(len(theta) - len(block), overall))

    def _meats(self, theta: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """J under the table's design, and a J whose flat directions are the likelihood's."""
        if self._copies:
            return np.zeros_like(hessian), hessian
        if self.model_based:
            return _meat_by_model(hessian, self._weighting_effect(theta)), hessian
        function, logits = in_logits(self._em, theta)
        plain = host_meat(function, logits, self._em.rows)
        if self._table.dependence.independent and not self._table.dependence.small_sample:
            return plain, plain
        return table_meat(function, logits, self._em.rows, self._table, int(self._free.sum())), plain

    def _min_curvature(self, counts: np.ndarray) -> np.ndarray:
        """The least curvature that counts, against the information that the hidden states would give if seen."""
        em = self._em
        complete = np.append(counts[: len(em.block)], np.full(len(counts) - len(em.block), em.n))
        return (1e-7 if em.dtype == np.float64 else 1e-4) * complete + 1e-6 * self._table.observation_weight

    @cached_property
    def _inverse(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """H⁻¹, J and the flat directions, over the free parameters."""
        free = np.ix_(self._free, self._free)
        check_covariance_size(len(self._theta))
        if not self._free.any():
            return np.zeros((0, 0)), np.zeros((0, 0)), np.zeros((0, 0))
        with precision(self._em.dtype):
            hessian = observed_information(self._em, self._theta)
            meat, plain = self._meats(self._theta, hessian)
        min_curvature = self._min_curvature(self._counts)[self._free]
        # On a ridge H is flat only at the very crest, but J is flat anywhere.
        bread = Factor.of(hessian[free], min_curvature, Factor.of(plain[free], min_curvature).flat)
        return bread.inverse, meat[free], bread.flat

    @cached_property
    def _slopes(self) -> Any:
        return slopes(self._em.likelihood.layout, self._theta)[:, self._free]

    @cached_property
    def undetermined(self) -> np.ndarray:
        """Which cells move along a flat direction, including one that is hidden by holding the boundary's cells."""
        em, flat = self._em, self._inverse[2]
        found = moving_cells(em, self._slopes @ flat) if flat.size else np.zeros(len(self.boundary), bool)
        if not self._zero.any():
            return found
        sizes = list(self._table.coding.sizes) * (self._table.x.shape[1] if self._chain else 1)
        with precision(em.dtype):
            found |= unidentified(em, self._theta, sizes)
            if not self.model_based and not self._copies:
                found |= free_to_leave(em, self._theta, self._zero)
        return found

    @cached_property
    def _sandwich(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells' covariance, and which cells have a J of zero, and so a variance that is only rounding error."""
        inverse, meat, _ = self._inverse
        spread = self._slopes @ inverse
        cov = spread @ meat @ spread.T
        by_model = self._slopes.multiply(spread).sum(axis=1)
        least = 1e-6 if self._em.dtype == np.float64 else 1e-4
        return cov, (cov.diagonal() < least * by_model) & ~self.boundary & ~self.undetermined

    @property
    def decrement(self) -> float:
        """How far the maximum still is, in standard errors."""
        block, gradient = self._em.block, self._counts.copy()
        gradient[: len(block)] -= self._theta[: len(block)] * np.bincount(block, gradient[: len(block)])[block]
        return float(np.sqrt(abs(gradient[self._free] @ self._inverse[0] @ gradient[self._free])))

    def doubts(self) -> list[str]:
        """Why cells off the boundary have no standard error."""
        names = np.array(self._names)
        doubts: list[str] = []
        if (constant := self._sandwich[1]).any():
            doubts.append(Note(_NO_VARIATION.format(listing(names[constant], 6)), topic=Topic.NO_VARIATION))
        if self.undetermined.any():
            doubts.append(_SINGULAR.format(listing(names[self.undetermined], 6)))
        return doubts

    @cached_property
    def cov(self) -> np.ndarray:
        late = not self.ready
        cov, unvarying = self._sandwich
        withheld = self.boundary | self.undetermined | unvarying
        cov[withheld] = cov[:, withheld] = np.nan
        for doubt in self.doubts() if late else ():
            warn(doubt)
        return cov

    @cached_property
    def interval_basis(self) -> IntervalBasis:
        """From the sandwich at a point just off the boundary, where no cell need be held."""
        em, layout = self._em, self._em.likelihood.layout
        withheld = (np.isnan(self.cov.diagonal()) & ~self.boundary) | self.undetermined | self._copies
        smoothing = SmoothedEM(em, self._table.observation_weight)
        with precision(em.dtype):
            mode = smoothing.mode(self._theta)
            counts = smoothing.evaluate(mode).counts
            hessian = observed_information(em, mode)
            meat = self._meats(mode, hessian)[0]
            effect = self._weighting_effect(mode)
            prior = smoothing.prior_information(mode)
            free = np.flatnonzero(free_logits(mode, em.block))
            inverse = np.zeros_like(hessian)
            if free.size:
                inner = np.ix_(free, free)
                inverse[inner] = Factor.of((hessian + prior)[inner], self._min_curvature(counts)[free]).inverse
            spread = slopes(layout, mode) @ inverse
            reference = self._design_reference(mode, spread)

        def variance(middle: np.ndarray) -> np.ndarray:
            return np.einsum("ij,ij->i", spread @ middle, spread)

        # J is noisy where few rows bear on a cell, and a design is seldom better than independent rows.
        larger = np.maximum(reference.scale**2 * variance(meat), variance(_meat_by_model(hessian, effect)))
        size = len(em.block)
        observations = np.bincount(em.block, counts[:size] - smoothing.pseudo_counts).clip(1e-9)
        trials = np.append(observations[em.block] / effect[:size], np.full(len(withheld) - size, np.inf))
        total = np.where(withheld, np.nan, larger + variance(prior))
        return IntervalBasis(layout.cells(mode), total, trials, reference.df_above, reference.df_below)

    @property
    def reference(self) -> Reference:
        return self.interval_basis.reference(self.variances)

    def _design_reference(self, theta: np.ndarray, spread: np.ndarray) -> Reference:
        """The cells' small-sample reference. `spread` takes a score to the change that it makes in the cells."""
        em, table, design = self._em, self._table, self._table.dependence
        if design.clusters is None and not design.lags:
            # With independent rows, the interval's own form allows for the skewness of a rare answer's count.
            df = effective_sequences(em) - 1 if self._chain else design_df(table)
            each = np.full(len(spread), np.inf if self.model_based or table.observation_weight < 1 else max(df, 1))
            return Reference.normal(len(spread))._replace(df_above=each, df_below=each)
        # Only latent classes take such a design, and they have as many cells as logits.
        return jackknife_reference(*in_logits(em, theta), em.rows, table, spread.T, 0, int(self._free.sum()))


class StoredErrors(Stored):
    """The covariance from a file, with the intervals' basis if the file has it."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(arrays)
        self.interval_basis = IntervalBasis(*arrays["intervals"]) if "intervals" in arrays else None
        self.lacks_reference = self.ready and self.interval_basis is None

    @property
    def reference(self) -> Reference:
        return super().reference if self.interval_basis is None else self.interval_basis.reference(self.variances)


class Withheld(Uncertainty):
    """No cell has a standard error."""

    ready = True

    def __init__(self, size: int) -> None:
        self.cov = np.broadcast_to(np.nan, (size, size))
        self.interval_basis = IntervalBasis(*np.full((len(IntervalBasis._fields), size), np.nan))

    def __reduce__(self) -> Any:
        return Withheld, (len(self.cov),)


_SINGULAR = (
    "Singular: the data do not determine {}. Their values are one choice of many with this log-likelihood, and have no "
    "standard error. There may be too many hidden states for these observed variables, or a state in which some "
    "variable is never observed. With covariates, one may repeat the others, or rule out a class altogether."
)
_NO_VARIATION = (
    "No variation: all the rows, sequences or clusters say exactly the same of {}, as copies of one would, so these "
    "have no standard error. Remove the copies, or give more that were sampled independently."
)
