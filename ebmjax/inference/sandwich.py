"""The covariance of an estimate, H⁻¹JH⁻¹, computed when it is first read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ..engine.sizes import check_covariance_size
from .fitted import FittedObjective
from .meat import Meat
from .reference import Reference

Fitted = TypeVar("Fitted", bound=FittedObjective)

# A variance under this fraction of H⁻¹ is what rounding and the solver's tolerance leave of a J of zero.
_NO_VARIATION = {"float64": 1e-9, "float32": 1e-5}


@dataclass(frozen=True, eq=False)
class Sandwich(Generic[Fitted]):
    """The covariance of θ̂ [P], or of its linear map A·θ̂ [K].

    It does not judge the fit. H is inverted over the directions that are not flat, and the result that holds the
    sandwich withholds the errors that its diagnosis rules out. `fitted` and `meat` keep the costly matrices, so a copy
    with another `linear` or `inflation` costs little.

    Attributes:
        fitted: the objective at θ̂, which gives H.
        meat: the estimator of J.
        linear: A, a sparse matrix [K, P], or None. It averages a nodewise fit's copies of each parameter, or turns a
            latent model's logits into probabilities.
        inflation: a factor on the covariance, for noise that does not come from the rows.
    """

    fitted: Fitted
    meat: Meat
    linear: Any = None
    inflation: float = 1

    @property
    def ready(self) -> bool:
        """Whether the covariance is known already, or is cheap."""
        return self.meat.is_cheap or self.meat.is_known or self.fitted.is_affordable

    @property
    def H(self) -> np.ndarray:
        """The mean over the rows of ∇²m, [P, P], where m is the mean of a row's components."""
        return np.asarray(self.fitted.hessian, float) / -(self.fitted.table.n * self.fitted.components)

    @property
    def J(self) -> np.ndarray:
        """The score's covariance for one row, [P, P], on the same scale as `H`."""
        check_covariance_size(len(self.fitted.theta))
        return np.asarray(self.meat.matrix, float) / (self.fitted.table.n * self.fitted.components**2)

    @cached_property
    def cov(self) -> np.ndarray:
        """The covariance, [K, K]."""
        fitted = self.fitted
        check_covariance_size(len(fitted.theta))
        over_free = self.inflation * fitted.factor.sandwich(self.meat.with_penalty())
        cov = np.asarray(fitted.over_all(over_free))
        # Whichever is read first, the diagonal and the variances are then equal to the last digit.
        np.fill_diagonal(cov, vars(self).setdefault("_theta_variances", cov.diagonal().clip(0)))
        return self._mapped_on_both_sides(cov)

    @property
    def variances(self) -> np.ndarray:
        """The diagonal of the covariance, [K]. Without a linear map, it costs a fraction of the whole."""
        return self._theta_variances if self.linear is None else self.cov.diagonal()

    @cached_property
    def _theta_variances(self) -> np.ndarray:
        fitted = self.fitted
        check_covariance_size(len(fitted.theta))
        variances = np.zeros(len(fitted.theta))
        variances[fitted.free] = self.inflation * fitted.factor.variances(self.meat.with_penalty()).clip(0)
        return variances

    @cached_property
    def working(self) -> np.ndarray:
        """The inverse Hessian in place of the sandwich, [K, K]."""
        return self._mapped_on_both_sides(self.fitted.inverse)

    @cached_property
    def reference(self) -> Reference:
        """The distribution of each estimate over its standard error."""
        shrinkage = 2 * self.fitted.ridge * self.fitted.inverse_diagonal
        reference = self.meat.reference._replace(shrinkage=shrinkage)
        return reference if self.linear is None else reference.of_combinations(self.linear, self._theta_variances)

    @property
    def unvarying(self) -> np.ndarray:
        """A mask [P] of the free parameters on which all rows agree, so that their variance is only rounding error."""
        negligible = _NO_VARIATION[self.fitted.dtype.name] * self.fitted.inverse_diagonal
        return self.fitted.free & (self._theta_variances <= negligible)

    def mapped(self, values: np.ndarray) -> np.ndarray:
        """The linear map of an array [P, ...]."""
        return values if self.linear is None else self.linear @ values

    def depends_on(self, parameters: np.ndarray) -> np.ndarray:
        """A mask [K] of the estimates that depend on any parameter of this mask [P]."""
        return np.isnan(self.mapped(np.where(parameters, np.nan, 0)))

    def influences(self, cluster_of_row: np.ndarray, clusters: int) -> np.ndarray:
        """What each cluster of rows adds to the estimates, [K, clusters], for any grouping of the table's rows."""
        fitted = self.fitted
        scores = fitted.summed_scores(cluster_of_row, clusters)
        influences = np.zeros((len(fitted.theta), clusters))
        influences[fitted.free] = fitted.factor.solve(scores.T[fitted.free]) * np.sqrt(self.inflation)
        return self.mapped(influences)

    def penalty_noise(self, rng: np.random.Generator, count: int) -> Any:
        """Draws [count, K] with the penalty's part of the covariance, which no resample shows; or 0 with no penalty."""
        penalty_meat = self.fitted.penalty_meat
        if not penalty_meat.any():
            return 0.0
        noise = rng.normal(size=(count, len(penalty_meat))) * np.sqrt(penalty_meat) @ self.fitted.inverse
        return self.mapped(noise.T).T

    def _mapped_on_both_sides(self, matrix: Any) -> np.ndarray:
        return matrix if self.linear is None else self.mapped(self.mapped(matrix).T)
