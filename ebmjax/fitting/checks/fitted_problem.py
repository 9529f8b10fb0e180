"""A problem at the point where its solver stopped, as the diagnosis and the covariance read it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.factor import stays_on_device
from ...engine.minimise import Minimum
from ...engine.objective import Objective
from ...engine.scale import Scale
from ...engine.sizes import hessian_is_affordable
from ...estimators import Estimator
from ...inference.fitted import FittedObjective
from ...runtime.precision import precision
from ...runtime.progress import inherited_progress
from ..problem import Problem
from .unidentified import local_neighborhood, possible_rows, unidentified_directions


class FittedProblem(FittedObjective):
    """A problem with the `minimum` of an estimator's objective.

    A procedure that minimised another `objective` passes it: a lasso's with its norm, or a sampled likelihood, which
    has no estimator.
    """

    def __init__(
        self, problem: Problem, minimum: Minimum, estimator: Estimator | None, objective: Objective | None = None
    ) -> None:
        self.problem = problem
        self.minimum = minimum
        self.estimator = estimator
        self._given_objective = objective
        self.theta = minimum.theta
        self.known_hessian = minimum.hessian
        self.model = problem.model
        self.table = problem.table
        self.free = problem.free
        self.dtype = problem.dtype
        self.seed = problem.seed
        self.progress = inherited_progress()
        self.components = 1 if estimator is None else estimator.neighborhood.count(problem.model.sizes)
        self.stays_on_device = problem.mesh is None and stays_on_device(problem.model.size)

    @property
    def ridge(self) -> np.ndarray:  # type: ignore[override]
        return self.problem.ridge

    @cached_property
    def objective(self) -> Objective:  # type: ignore[override]
        if self._given_objective is not None:
            return self._given_objective
        assert self.estimator is not None
        with precision(self.dtype):
            return self.problem.objective(self.estimator)

    @cached_property
    def is_affordable(self) -> bool:  # type: ignore[override]
        with precision(self.dtype):
            return hessian_is_affordable(self.model.size, lambda: self.problem.work(self.objective)[1])

    @property
    def scale(self) -> Scale:
        return self.problem.scale

    def unidentified_directions(self, min_curvature: np.ndarray) -> np.ndarray | None:
        """The directions that change no log-odds. It is None for a linear energy, whose Hessian is flat along them."""
        problem = self.problem
        if problem.rows.eliminates_missing_cells or (problem.sums_whole_rows and problem.table.has_missing_cells):
            # Each neighbor of a row would take an elimination. What filled rows cannot identify, partial ones cannot.
            if problem.has_linear_model:
                return None
            problem = replace(problem, table=replace(problem.table, x=possible_rows(problem, self.theta)))
        if problem.is_linear:
            return None
        return unidentified_directions(problem, local_neighborhood(self.objective.m), self.theta, min_curvature)

    def logit_scale_at_estimate(self) -> np.ndarray:
        return self.problem.logit_scale_at(self.working_theta)

    def preconditioner(self) -> Any:
        return self.problem.basis(self.theta)

    def check_unchanged(self) -> None:
        """Refuse to compute if the table, or a Python callback in the energy, has changed since `fit` returned."""
        super().check_unchanged()
        self.model.definition.check_callbacks()
