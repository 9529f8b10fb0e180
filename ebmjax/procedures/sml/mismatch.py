"""How far a model's moments are from the data's, in the data's standard errors."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from ...engine.objective import total_and_gradient
from ...engine.solvers.base import transposed
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.preconditioning import power_sums
from ...fitting.problem import Problem
from ...runtime.programs import program

_LARGEST_Z = 6  # times the tolerance; the most by which any one moment may be off

_total_and_gradient = program(total_and_gradient)


class Mismatch(NamedTuple):
    """The `distance` between the model's moments and the data's, and the `z` score of each if they have any."""

    distance: float
    z: np.ndarray | None = None

    def is_within(self, tol: float) -> bool:
        return self.distance <= tol and (self.z is None or bool(abs(self.z).max() <= _LARGEST_Z * tol))


class MomentByMoment:
    """A measure of mismatch that gives each moment a z score.

    The distance is the root mean square of the z scores, or of their decorrelated form if that is larger. It includes
    the chains' Monte Carlo error.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, theta: np.ndarray, gradients: Sequence[np.ndarray], basis: Any) -> Mismatch:
        """The mismatch at θ, from each set of chains' estimate of the log-likelihood's gradient."""
        problem = self.problem
        gradient = np.mean(gradients, axis=0)
        variances = self._constant_variances if problem.is_linear else self._variances(theta)
        z = gradient / np.sqrt(variances)
        decorrelated = np.asarray(transposed(basis, problem.cast(gradient)), float)
        return Mismatch(math.sqrt(max(z @ z, decorrelated @ decorrelated) / problem.free.sum()), z)

    @cached_property
    def _constant_variances(self) -> np.ndarray:
        return self._variances(self.problem.theta)

    def _variances(self, theta: np.ndarray) -> np.ndarray:
        """The sampling variance of each of the data's summed moments. It is at least what one row would add."""
        problem = self.problem
        sums = power_sums(Partial(minus_energy, problem.model), problem.cast(theta), problem.rows.source, (1, 2))
        total, squares = (np.asarray(a, float) for a in sums)
        one_row = problem.scale.observation_weight * problem.scale.logit_scale**2
        return np.maximum(squares - total**2 / problem.table.n, one_row) + 2 * problem.ridge


class AllMomentsTogether(MomentByMoment):
    """A measure of mismatch for more moments than rows: the norm of their errors, over that of the sampling errors.

    Most of those moments are of events that no row has, and no number of chains could judge them one by one. The
    squared norm is the inner product of the errors in two independent sets of chains, so their noise drops out.
    """

    def __call__(self, theta: np.ndarray, gradients: Sequence[np.ndarray], basis: Any) -> Mismatch:
        first, last, error = (
            np.asarray(transposed(basis, self.problem.cast(vector)), float)
            for vector in (gradients[0], gradients[-1], self._sampling_error)
        )
        return Mismatch(math.sqrt(max(first @ last, 0) / (error @ error)))

    @cached_property
    def _sampling_error(self) -> np.ndarray:
        """A draw of the moments' sampling errors, from random signs for the rows. Its norm hardly varies."""
        problem = self.problem
        rows = problem.rows.source.as_rows().as_numpy()
        signed = np.random.default_rng(0).choice([-1, 1], len(rows.weight)) * np.sqrt(rows.weight2)
        centred = problem.cast(signed - rows.weight * signed.sum() / rows.weight.sum())
        energy = Partial(minus_energy, problem.model)
        return np.asarray(_total_and_gradient(energy, problem.cast(problem.start), rows._replace(weight=centred))[1])
