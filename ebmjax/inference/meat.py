"""The sandwich's meat J, which is all that differs between one kind of standard error and another."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..engine.factor import Matrix, where_stored
from ..engine.scores import device_meat
from .fitted import FittedObjective
from .jackknife import jackknife_reference
from .reference import Reference
from .survey import small_sample_factor, table_meat


class Meat(ABC):
    """An estimate of J, the covariance of the objective's gradient, with the reference distribution that suits it.

    A new kind of standard error is a subclass that defines `compute`, and is returned by `meat_for`. It may also
    define `compute_reference`, in place of the normal distribution. This one takes each run of ten rows as a cluster:

    >>> class BlockMeat(Meat):
    ...     description = "errors from blocks of rows"
    ...     note = "The errors assume that rows in different blocks of ten are independent."
    ...
    ...     def compute(self):
    ...         block_of_row = np.arange(len(self.fitted.table.x)) // 10
    ...         scores = self.fitted.summed_scores(block_of_row, block_of_row.max() + 1)
    ...         return scores.T @ scores

    Attributes:
        fitted: the objective, its rows and θ̂.
        note: what these errors assume. With a `description`, it replaces the fit's notes on having few rows.
        no_variation: the warning for parameters to which J gives no variance, whose names go in place of `{}`.
        is_cheap: whether the errors should be computed without being asked for, whatever the Hessian costs.
    """

    note: ClassVar[str] = ""
    no_variation: ClassVar[str] = (
        "No standard error for {}: every row or cluster gives the same estimate, so the table shows nothing of how it "
        "would vary. Add rows that differ, or check that the clusters and strata are not formed from the answers."
    )
    is_cheap: ClassVar[bool] = False

    def __init__(self, fitted: FittedObjective) -> None:
        self.fitted = fitted

    @property
    def description(self) -> str | None:
        """What a summary calls these errors, or None if the table's design describes them.

        A subclass gives a plain string, or a property if the words depend on the fit.
        """
        return None

    @abstractmethod
    def compute(self) -> Matrix:
        """J over all the parameters, [P, P], for the gradient that is summed over the rows, without the penalty's part.

        It is called once, in the fit's precision.
        """

    def compute_reference(self) -> Reference:
        """The distribution of each estimate over its standard error. The sandwich adds the ridge's shrinkage."""
        return Reference.normal(len(self.fitted.theta))

    def is_usable(self) -> bool:
        """False if this J gives no standard error at all. It should warn of a reason that the `note` does not give."""
        return True

    @cached_property
    def matrix(self) -> Matrix:
        """The result of `compute`."""
        self.fitted.check_unchanged()
        with self.fitted.computing("the scores' covariance"):
            return self.compute()

    @cached_property
    def reference(self) -> Reference:
        """The result of `compute_reference`."""
        self.fitted.check_unchanged()
        with self.fitted.computing("the intervals"):
            return self.compute_reference()

    @property
    def is_known(self) -> bool:
        """Whether J has been computed already."""
        return "matrix" in vars(self)

    def with_penalty(self) -> Matrix:
        """J with the penalty's part added, over the free parameters."""
        fitted = self.fitted
        matrix = fitted.over_free(self.matrix)
        if not fitted.penalty_meat.any():
            return matrix
        return _plus_diagonal(matrix, fitted.penalty_meat[fitted.free])


class RowMeat(Meat):
    """The usual J, from the scores of the rows under the table's design: its weights, clusters, strata or lags."""

    def compute(self) -> Matrix:
        fitted = self.fitted
        objective = fitted.objective
        table = fitted.table
        if not (fitted.stays_on_device and table.dependence.independent):
            return table_meat(objective.m, fitted.working_theta, objective.rows, table, fitted.free_count)
        matrix = device_meat(objective.m, fitted.working_theta, objective.rows)
        if table.dependence.small_sample:
            return _scaled(matrix, small_sample_factor(table, fitted.free_count))
        return matrix

    def compute_reference(self) -> Reference:
        """The jackknife's scale and degrees of freedom, from how far each row or cluster moves the estimate."""
        fitted = self.fitted
        penalty_variances = np.zeros(len(fitted.free))
        penalty_variances[fitted.free] = fitted.factor.variances(fitted.penalty_meat[fitted.free])
        return jackknife_reference(
            fitted.objective.m,
            fitted.working_theta,
            fitted.objective.rows,
            fitted.table,
            fitted.stored_inverse,
            penalty_variances,
            fitted.free_count,
        )


@where_stored
def _plus_diagonal(matrix: Matrix, diagonal: np.ndarray) -> Matrix:
    return matrix + matrix.__array_namespace__().diag(diagonal)


@where_stored
def _scaled(matrix: Matrix, factor: float) -> Matrix:
    return matrix * factor
