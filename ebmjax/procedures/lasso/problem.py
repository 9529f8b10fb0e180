"""A lasso problem as its solvers see it: which parameters are penalised, in which groups and in which blocks."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ...data.dependence import numbered
from ...data.table import Table
from ...engine.loops import HostLoop
from ...engine.objective import Objective
from ...engine.penalty import GroupNorm
from ...engine.solvers.proximal import Descent, Geometry, descend
from ...estimators import Estimator
from ...estimators.estimator import NAMED
from ...estimators.row_function import Criterion, Terms
from ...fitting.plan import LOOSE_TOL, TIGHT_TOL, default_tol
from ...fitting.problem import Problem
from ...models.untied import Untied
from ...runtime.devices import on_device
from ..nodewise import untie
from .regressions import Regressions, has_small_regressions

_FIRST_STEP_LENGTH = 0.5


class LassoProblem:
    """A problem made ready for a proximal solver.

    A *group* is a set of parameters that enter or leave the model together, such as one edge's table of couplings. A
    *block* is a part of the criterion that shares no parameter with the rest, and so has its own penalty and its own
    stopping point. A joint fit is one block. A nodewise fit has a block for each site, with that site's own copies of
    the parameters.

    Small nodewise regressions take proximal Newton steps, and everything else takes proximal gradient steps.

    Args:
        tied: the user's problem, with one value for each parameter.
        estimator: the estimator of a joint fit, or None for a nodewise fit.
        other_tables: further tables to fit at the same time, for small regressions only. Their parameters and blocks
            follow those of the first table in every array.
        mesh: the devices that share the tables among them.

    Attributes:
        problem: the problem that is solved. It is `tied` with the sites' copies, if the fit is nodewise.
        problems: that problem on each table.
        block, group: [P], the number of each parameter's block and group. An unpenalised parameter is its own group.
        source: [P], the parameter of the tied model of which each is a copy.
        l1, curvature: [P], the user's strength and the mean of the Hessian's diagonal, over each parameter's group.
    """

    def __init__(
        self,
        tied: Problem,
        estimator: Estimator | None,
        loop: HostLoop,
        other_tables: Sequence[Table] = (),
        mesh: Mesh | None = None,
    ) -> None:
        self.tied = tied
        self.loop = loop
        self.is_nodewise = estimator is None
        self.estimator = estimator or NAMED["pl"]
        self.problem = untie(tied) if self.is_nodewise else tied
        self.problems = [self.problem, *(replace(self.problem, table=table) for table in other_tables)]
        uses_regressions = self.is_nodewise and has_small_regressions(tied)
        self.regressions = Regressions(self.problems, mesh) if uses_regressions else None
        assert uses_regressions or not other_tables

        model = self.problem.model
        l1 = self.problem.l1
        assert l1 is not None
        tables = len(self.problems)

        def for_each_table(numbers: np.ndarray, count: int) -> np.ndarray:
            """Repeat numbers from 0 to `count` − 1, so that each table has its own range of them."""
            return (numbers + count * np.arange(tables)[:, None]).ravel()

        blocks_per_table = len(model.sizes) if self.is_nodewise else 1
        self.block_count = blocks_per_table * tables
        block = model.site if isinstance(model, Untied) else np.zeros(model.size, int)
        source = model.source if isinstance(model, Untied) else np.arange(model.size)
        group = numbered(np.where(l1 > 0, model.definition.lasso_groups(), -1 - np.arange(model.size)))
        self.block = for_each_table(block, blocks_per_table)
        self.source = for_each_table(source, tied.model.size)
        self.group = for_each_table(group, model.size)
        self.group_size = np.bincount(self.group)[self.group]
        self.penalised = np.tile(l1 > 0, tables)
        self.l1 = self.over_groups(np.tile(l1, tables), np.maximum)
        diagonal = np.concatenate([problem.preconditioner.diagonal for problem in self.problems])
        self.curvature = self.over_groups(diagonal) / self.group_size

    @cached_property
    def start(self) -> np.ndarray:
        return np.concatenate([problem.start for problem in self.problems]).astype(float)

    @cached_property
    def objective(self) -> Objective:
        """The smooth part of what is minimised, with a value for each block."""
        return self.objective_of(self.estimator)

    def objective_of(self, estimator: Estimator) -> Objective:
        """Any estimator's objective on the same rows, with a value for each block."""
        objective = self.problem.objective(estimator)
        assert isinstance(objective.m, Criterion)
        return replace(objective, m=Terms(objective.m, self.is_nodewise))

    def by_block(self, function: Callable[[Problem], float]) -> np.ndarray:
        """A number that depends on the table, repeated for each of that table's blocks."""
        return np.repeat([function(problem) for problem in self.problems], self.block_count // len(self.problems))

    def tolerance(self, tight: bool) -> np.ndarray:
        """The default tolerance of each block."""
        tol = TIGHT_TOL if tight else LOOSE_TOL
        return self.by_block(
            lambda problem: default_tol(tol, problem.scale, problem.table.n, problem.model.size, problem.dtype)
        )

    def over_groups(self, values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """For each parameter, the sum (or the maximum) of the non-negative `values` over its group."""
        if self.group_size.max() == 1:
            return values
        combined = np.zeros(len(values))
        combine.at(combined, self.group, values)
        return combined[self.group]

    def in_nonzero_group(self, theta: np.ndarray) -> np.ndarray:
        """A mask of the parameters whose group is not all zero at θ."""
        return self.over_groups(abs(theta)) > 0

    def selected(self, theta: np.ndarray, rule: str) -> np.ndarray:
        """A mask of the copies whose parameter is in the model: if all its copies are non-zero (`and`), or any is."""
        is_active = ~self.penalised | self.in_nonzero_group(theta)
        active_share = np.bincount(self.source, is_active) / np.bincount(self.source)
        return (active_share == 1 if rule == "and" else active_share > 0)[self.source]

    def norm(self, strength: np.ndarray) -> GroupNorm:
        """The lasso's penalty at these strengths."""
        return GroupNorm(self.problem.cast(strength), None if self.group_size.max() == 1 else self.group)

    def reweighted(self, weights: np.ndarray) -> "LassoProblem":
        """The same problem with other weights for its table's distinct rows. The penalty keeps its scales."""
        other = copy(self)
        rows = self.objective.rows
        other.objective = replace(self.objective, rows=on_device(rows.reweighted(rows.laid_out(weights))))
        other.regressions = self.regressions and self.regressions.reweighted(weights)
        return other

    def descend(
        self,
        strength: np.ndarray,
        theta: np.ndarray,
        tol: Any,
        max_steps: int,
        *,
        running: Any = True,
        previous: Descent | None = None,
    ) -> Any:
        """Take proximal steps from θ, and return the `Descent` with NumPy arrays. The checkpoint records each call.

        Args:
            running: a mask of the blocks to solve. The result's loss is valid for those alone.
            previous: an earlier descent, whose step lengths this one begins with.
        """
        not_started = Descent._make([-1] * len(Descent._fields))
        saved = self.loop.checkpoint.resumed(not_started)
        if saved.steps >= 0 and not (saved.running.any() and saved.steps < max_steps):
            return saved
        cast = self.problem.cast
        running = np.full(self.block_count, running)
        tol = cast(np.full(self.block_count, tol))
        if self.regressions:
            descent = self.regressions.descend(cast(strength), cast(theta), running, tol, max_steps)
        else:
            length = cast(np.full(self.block_count, _FIRST_STEP_LENGTH) if previous is None else previous.length)
            norm = self.norm(strength)
            descent = descend(self.objective, norm, self._geometry, cast(theta), length, running, tol, max_steps)
            descent = jax.device_get(descent)
        self.loop.checkpoint.keep(descent)
        return descent

    @cached_property
    def _geometry(self) -> Geometry:
        problem = self.problem
        metric = self.curvature + self.over_groups(2 * problem.ridge, np.maximum)
        metric = problem.cast(np.where(metric > 0, metric, 1))
        shear = problem.preconditioner.shear(problem.free & ~self.penalised)
        return jax.device_put(Geometry(shear, metric, self.block.astype(np.int32), problem.scale.logit_scale))


def mean_of_copies(theta: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The tied model's θ, from the sites' copies and the parameter of which each is a copy."""
    return np.bincount(source, theta) / np.bincount(source) + 0.0  # the sum turns −0 into 0
