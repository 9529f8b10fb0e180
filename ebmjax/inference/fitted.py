"""An objective at its minimum: the Hessian there, its inverse, and all else that a covariance needs from a fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from ..data.table import Table
from ..engine.factor import Factor, Matrix, where_stored
from ..engine.objective import Objective, objective_hessian
from ..engine.scale import Scale
from ..engine.scores import summed_scores
from ..engine.sizes import check_covariance_size
from ..estimators import Estimator
from ..estimators.estimator import is_likelihood
from ..models import Model
from ..runtime.precision import precision
from ..runtime.progress import stage
from .penalty_meat import penalty_meat
from .survey import summing_matrix


class FittedObjective(ABC):
    """An objective with its minimiser θ̂. Each matrix is computed when it is first read, and then kept.

    The objective is minus a sum over n rows and C components, so its Hessian is −nC times the mean Hessian `Fit.H`.
    `fit` and the latent models each have a subclass, which sets the attributes and gives the `scale`.

    Attributes:
        objective: what was minimised.
        theta: θ̂, [P].
        free: a mask [P] of the parameters that were estimated.
        ridge: each parameter's `l2`, [P].
        table: the rows of the objective, with their weights, clusters and strata.
        dtype: the precision of the fit.
        model, estimator: as fitted, where the objective is an estimator's criterion of an energy.
        components: C, the number of terms in each row's criterion.
        seed: for a covariance that needs random draws.
        is_affordable: whether H and J are cheap enough to form without being asked for.
        stays_on_device: whether H and J are kept on the accelerator.
        known_hessian: the Hessian at θ̂, if the solver formed it.
        progress: False if the fit was told to show no progress. Its errors, whenever they are read, then show none.
    """

    objective: Objective
    theta: np.ndarray
    free: np.ndarray
    ridge: np.ndarray
    table: Table
    dtype: np.dtype
    model: Model
    estimator: Estimator | None = None
    components: int = 1
    seed: int = 0
    is_affordable: bool = False
    stays_on_device: bool = False
    known_hessian: np.ndarray | None = None
    progress: bool | None = None

    @property
    @abstractmethod
    def scale(self) -> Scale:
        """The parameters' scales, which set the least curvature of a direction that is not flat."""

    @abstractmethod
    def unidentified_directions(self, min_curvature: np.ndarray) -> np.ndarray | None:
        """Directions [free parameters, K] that count as flat even where the Hessian is curved along them, or None."""

    def logit_scale_at_estimate(self) -> np.ndarray:
        """How far a change of 1 in each parameter moves a row's log-odds at θ̂, [P]."""
        return self.scale.logit_scale

    def preconditioner(self) -> Any:
        """A linear map under which the Hessian is near the identity, for conjugate gradients."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Refuse to compute if what was fitted has changed since, as a streamed file can."""
        self.table.check_unchanged()

    @contextmanager
    def computing(self, subject: str) -> Iterator[None]:
        """A scope in which to compute a part of the errors. It has the fit's precision, and shows progress."""
        with precision(self.dtype), stage(f"computing {subject}", self.progress):
            yield

    @property
    def free_count(self) -> int:
        """The number of estimated parameters."""
        return int(self.free.sum())

    @property
    def working_theta(self) -> Any:
        """θ̂ in the fit's precision."""
        return np.asarray(self.theta, self.dtype)

    @cached_property
    def hessian(self) -> Matrix:
        """The objective's Hessian at θ̂, over all the parameters, [P, P]."""
        if self.known_hessian is not None:
            return self.known_hessian
        check_covariance_size(len(self.theta))
        self.check_unchanged()
        with self.computing("the Hessian"):
            hessian = objective_hessian(self.objective, self.working_theta)
            return hessian if self.stays_on_device else np.asarray(hessian, float)

    @cached_property
    def curvatures(self) -> np.ndarray:
        """The Hessian's diagonal, [P]. It is all NaN if any entry of the Hessian is not finite."""
        return np.asarray(_diagonal_if_finite(self.hessian), float)

    @cached_property
    def factor(self) -> Factor:
        """The inverse and the flat directions of the Hessian, over the free parameters."""
        if not self.free.any():
            return Factor(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))
        min_curvature = self.scale.min_curvature(self.curvatures, self.dtype)[self.free]
        with self.computing("the flat directions"):
            unidentified = self.unidentified_directions(min_curvature)
        with stage("inverting the Hessian", self.progress):
            return Factor.of(self.over_free(self.hessian), min_curvature, unidentified)

    @cached_property
    def stored_inverse(self) -> Matrix:
        """The inverse Hessian on the host or the device, [P, P], with zeros for the fixed parameters."""
        return self.over_all(self.factor.stored_inverse)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The inverse Hessian on the host, [P, P], with zeros for the fixed parameters."""
        return np.asarray(self.stored_inverse)

    @cached_property
    def inverse_diagonal(self) -> np.ndarray:
        """The diagonal of the inverse Hessian, [P]."""
        diagonal = np.zeros(len(self.free))
        diagonal[self.free] = self.factor.diagonal
        return diagonal

    @cached_property
    def penalty_meat(self) -> np.ndarray:
        """What the ridge adds to the diagonal of J, [P]."""
        if not self.ridge.any():
            return np.zeros(len(self.free))
        if self.table.is_one_row and self.estimator is not None and is_likelihood(self.estimator):
            # The ridge is only a prior. A whole image is too large a row for it to stand in for one that is lacking.
            return np.where(self.free, 2 * self.ridge, 0)
        self.check_unchanged()
        with self.computing("the penalty's part of the errors"):
            return np.asarray(penalty_meat(self.objective, self.working_theta, self.logit_scale_at_estimate()), float)

    def summed_scores(self, group_of_row: np.ndarray, groups: int) -> np.ndarray:
        """The total score ∇m at θ̂ of each group of rows, [groups, P], with each row's count and weight applied.

        `group_of_row` gives each of the table's rows a number from 0 to `groups` − 1.
        """
        self.check_unchanged()
        table = self.table
        summing = summing_matrix(table, group_of_row, table.counts * table.weights, groups)
        with self.computing("the scores"):
            return summed_scores(self.objective.m, self.working_theta, self.objective.rows.as_numpy(), summing)

    def over_free(self, matrix: Matrix) -> Matrix:
        """The rows and columns of a matrix [P, P] that belong to the free parameters."""
        return matrix if self.free.all() else _restricted(matrix, np.flatnonzero(self.free))

    def over_all(self, matrix: Matrix) -> Matrix:
        """A matrix over the free parameters as one over all of them, with zeros for the fixed ones."""
        if not self.free.any():
            return np.zeros((len(self.free),) * 2)
        return matrix if self.free.all() else _embedded(matrix, self.free)


@where_stored
def _diagonal_if_finite(matrix: Matrix) -> Matrix:
    xp = matrix.__array_namespace__()
    return xp.where(xp.isfinite(matrix).all(), matrix.diagonal(), np.nan)


@where_stored
def _restricted(matrix: Matrix, places: np.ndarray) -> Matrix:
    return matrix[places[:, None], places]


@where_stored
def _embedded(matrix: Matrix, free: np.ndarray) -> Matrix:
    places = (free.cumsum() - 1).clip(0)
    return matrix.__array_namespace__().where(free & free[:, None], matrix[places[:, None], places], 0)
