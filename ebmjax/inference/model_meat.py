"""What the errors that rest on the model share, and the meat of one row that can have no such errors."""

from operator import itemgetter

import jax
import numpy as np

from ..estimators.row import Row
from ..estimators.row_function import Criterion
from .fitted import FittedObjective
from .meat import Meat
from .reference import Reference


class NoMeat(Meat):
    """No errors at all. One row gives no estimate of J if the estimator's score need not have mean zero."""

    description = "no standard errors"
    note = (
        "One row gives standard errors only for an estimator that is known to be consistent, such as pl, rm, mpf or "
        "composite. Use one of those."
    )

    def compute(self) -> np.ndarray:
        return np.full((len(self.fitted.theta),) * 2, np.nan)

    def is_usable(self) -> bool:
        return False


def criterion_of(fitted: FittedObjective) -> Criterion:
    assert isinstance(fitted.objective.m, Criterion)
    return fitted.objective.m


def table_rows(fitted: FittedObjective) -> Row:
    """The objective's rows in the table's order. The objective itself holds equal rows only once."""
    (distinct,) = fitted.objective.rows.numpy_parts()
    _, place_of_row = fitted.table.unique_rows
    return jax.tree.map(itemgetter(place_of_row), distinct.data)


def satterthwaite(terms: np.ndarray) -> Reference:
    """Student's t for variances that are each the sum or the mean of K independent `terms`, [K, P]."""
    df = (2 * len(terms) * terms.mean(axis=0) ** 2 / terms.var(axis=0).clip(1e-200)).clip(1)
    return Reference.normal(len(df))._replace(df_above=df, df_below=df)
