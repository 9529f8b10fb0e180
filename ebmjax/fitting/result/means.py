"""Whether draws from a fit have the means of its table. Only maximum likelihood ensures that they do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...data import Coding
from ...data.table import Table
from ...keywords import Keyword
from ...models import Model
from ...sampling.enumeration import elimination_for_log_partition

# The number of draws that are made for the check.
DRAWS = 1000
# If a model's sites have more states than this in total, no draws are made just for the check.
MOST_STATES = 2**13

# A table is taken to have this many rows if all its columns have missing cells, since their number is then unknown.
_FEWEST_COUNTED_ROWS = 20
# A smaller difference between two shares does not matter, however precise it is.
_LEAST_DIFFERENCE = 0.02
# The check fails if any share's z statistic reaches `_LARGEST_Z`, or if the root mean square of each site's largest z
# reaches `_MEAN_Z`.
_LARGEST_Z = 5
_MEAN_Z = 2.5
# The `estimator` settings of a maximum likelihood fit. They are part of the saved format, and a loaded fit has no
# procedure that could be asked instead.
_LIKELIHOOD_SETTINGS = ("ml", "sml")


class Frequencies(NamedTuple):
    """The share of each site's states, [D, max q], and the effective number of rows that have the site, [D]."""

    shares: np.ndarray
    rows: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """About how often each state occurs, [D, max q]. Columns with missing cells count as having all the rows."""
        return self.shares * max(self.rows.max(), _FEWEST_COUNTED_ROWS)

    @classmethod
    def of(cls, x: np.ndarray, states: int, weight: np.ndarray, weight2: np.ndarray) -> "Frequencies":
        """The frequencies in the rows x [N, D], which are −1 where a cell is missing."""
        counts = np.stack([np.einsum("n,nd->d", weight, x == state) for state in range(states)], axis=1)
        totals = counts.sum(axis=1).clip(1e-100)
        squared_weights = np.einsum("n,nd->d", weight2, x >= 0).clip(1e-100)
        return cls(counts / totals[:, None], totals**2 / squared_weights)

    @classmethod
    def of_table(cls, table: Table, states: int) -> "Frequencies":
        """The frequencies in a table.

        A column with missing cells counts as having almost no rows, since its shares need not be the population's.
        """
        shares, rows = cls.of(table.x, states, table.counts * table.weights, table.counts * table.weights**2)
        return cls(shares, np.where((table.x < 0).any(axis=0), 1e-9, rows))


def missed_means(
    observed: Frequencies, draws: np.ndarray, model: Model, coding: Coding, settings: Mapping[str, Any]
) -> str:
    """What to tell the user if the draws' shares are unlike the table's, or else an empty string."""
    ones = np.ones(len(draws))
    drawn = Frequencies.of(draws, observed.shares.shape[1], ones, ones).shares
    pooled = (observed.shares + drawn) / 2
    differences = abs(observed.shares - drawn)
    errors = np.sqrt(pooled * (1 - pooled) * (1 / observed.rows[:, None] + 1 / len(draws)))
    z = np.divide(differences, errors, out=np.zeros_like(differences), where=differences > _LEAST_DIFFERENCE)
    if z.max() < _LARGEST_Z and np.sqrt(np.mean(z.max(axis=1) ** 2)) < _MEAN_Z:
        return ""
    site, state = np.unravel_index(z.argmax(), z.shape)
    name, labels = list(coding.items())[site]
    state = 1 if len(labels) == 2 else state
    return (
        f"This fit misses its own table's means: {name} = {labels[state]} in {drawn[site, state]:.0%} of its draws, "
        f"and in {observed.shares[site, state]:.0%} of the rows. {remedy(model, settings)}"
    )


def remedy(model: Model, settings: Mapping[str, Any]) -> str:
    """How to get a model that does reproduce its table, given a fit's model and settings."""
    has_lasso = "refit" in settings
    is_shrunk_by_lasso = has_lasso and not settings["refit"]
    if settings["estimator"] in _LIKELIHOOD_SETTINGS and not is_shrunk_by_lasso:
        return "Give the model a field for each state, neither tied nor penalised, and see that the fit has converged."
    is_narrow = not model.conditional and elimination_for_log_partition(model, None) is not None
    likelihood = "ml" if is_narrow else "sml"
    if has_lasso:
        refit = Keyword("refit", likelihood)
        return f"For a model to sample from, refit the lasso's graph by its likelihood: {refit}."
    return f"For a model to sample from, fit by the likelihood: {Keyword('estimator', likelihood)}."
