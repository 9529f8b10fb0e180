"""`Procedure`, the interface of every way to fit, and `Maximise`, the plain one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.sharding import Mesh

from ..data.table import Table
from ..engine.loops import HostLoop
from ..engine.status import Status
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.estimator import is_likelihood, spelling_of
from ..keywords import Keyword
from .estimate import Estimate, judge_minimum
from .minibatch_fit import minibatch_estimate
from .options import Options
from .problem import Problem
from .starts import starting_points

_MAX_RESCALINGS = 2  # how often a fit may start again, with its scale measured where it stopped


class Traits(NamedTuple):
    """What a procedure offers, so that no other code needs to know it by name.

    Attributes:
        settings: the procedure's settings as a `Fit` records them, with its name under `"estimator"`.
        estimator: the one estimator whose criterion it maximises, if there is one.
        is_likelihood: whether its estimate is the maximum likelihood estimate.
        shares_rows: whether it reads the rows only through `Source.reduce`, so that several devices can share them.
        takes_partial_rows: whether it can sum out the missing cells of a row.
        draws_one_row: whether it fits one row by draws, and so can sum out any number of that row's missing cells.
        selects: whether it chooses which parameters are zero, as a lasso does.
        is_one_minimum: whether its estimate is the minimum of one smooth objective, or a linear map of that minimum.
            A resample then only reweights the objective's rows.
        cross_validates: whether it splits the rows into folds, as a lasso may to choose its penalty.
        refits_by_another: whether it selects the terms by one estimator, and estimates them by another.
        takes_minibatches: whether it takes minibatches with no `optimizer` given, by one of its own choice.
    """

    settings: dict[str, Any]
    estimator: Estimator | None = None
    is_likelihood: bool = False
    shares_rows: bool = True
    takes_partial_rows: bool = True
    draws_one_row: bool = False
    selects: bool = False
    is_one_minimum: bool = False
    cross_validates: bool = False
    refits_by_another: bool = False
    takes_minibatches: bool = False


class Procedure:
    """A way to fit a model. `fit` takes one in place of an estimator.

    A subclass has a `name` and defines `run`. It overrides `traits` where the defaults are not true of it.
    """

    name: ClassVar[str]

    @property
    def traits(self) -> Traits:
        """What this procedure offers, for `fit` and the functions that refit."""
        return Traits({"estimator": self.name})

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        """Fit a prepared problem, with the solvers' steps under the given loop. `fit` calls this."""
        raise NotImplementedError

    def point_estimates(
        self, problem: Problem, tables: Sequence[Table], options: Options, mesh: Mesh | None = None
    ) -> list[tuple[np.ndarray, Status]]:
        """θ̂ and its status for each table, in place of the problem's own table. That is all that a resample needs."""
        estimates = (self.run(replace(problem, table=table), options, HostLoop()) for table in tables)
        return [(estimate.minimum.theta, estimate.diagnosis.status) for estimate in estimates]

    def batch_size(self, problem: Problem, mesh: Mesh | None) -> int | None:
        """How many tables `point_estimates` solves together on these devices, or None if it solves each alone."""
        return None


@dataclass(frozen=True)
class Maximise(Procedure):
    """The plain procedure, which maximises one estimator's criterion."""

    estimator: Estimator

    @property
    def traits(self) -> Traits:
        name = spelling_of(self.estimator) or self.estimator.name
        return Traits({"estimator": name}, self.estimator, is_likelihood(self.estimator), is_one_minimum=True)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        """Minimise from each starting point in turn, until one gives a finite value. Start again if rescaling helps."""
        estimator = self.estimator
        if options.stochastic:
            problem = replace(problem.in_memory("A minibatch optimizer"), grouped=False)
            return minibatch_estimate(problem, estimator, options, loop)

        steps = 0
        evaluations = 0
        rescalings = 0
        starts = starting_points(problem, estimator, options, loop)
        while (start := next(starts, None)) is not None:
            minimum = start.descend(loop)
            if not math.isfinite(minimum.value):
                continue
            steps += minimum.steps
            evaluations += minimum.evaluations
            minimum = minimum._replace(steps=steps, evaluations=evaluations)
            estimate = judge_minimum(start.problem, estimator, minimum, options)

            # A nonlinear energy may look singular only because its parameters had another scale at the start.
            is_final = minimum.runaway or estimate.diagnosis.status in (Status.CONVERGED, Status.MAX_STEPS)
            rescaled = None if is_final or rescalings == _MAX_RESCALINGS else start.problem.rescaled(minimum.theta)
            if rescaled is None:
                return estimate
            rescalings += 1
            steps_left = None if options.max_steps is None else options.max_steps - steps
            starts = starting_points(rescaled, estimator, replace(options, max_steps=steps_left), loop)

        # `Recipe.run` replaces this message if it finds the fault in the energy.
        raise InputError(
            f"The criterion of {estimator.name!r}, or its gradient, is NaN or infinite at the starting parameters. "
            "Check that the neighborhood lists only states that exist, the transfer, and the energy at neighboring "
            f"states; or start elsewhere with {Keyword('init')}."
        )
