"""A table as integer states, with each row's count, weight, covariates and place in the sampling design."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, warn
from ..keywords import Keyword
from .coding import Coding
from .covariates import Covariates
from .dependence import Dependence
from .missing import imputed

LEAST_SHARE = 1e-9  # One observation is taken to be at least this share of the total count.
_MOST_EXPANDED_ROWS = 10**7


@dataclass(frozen=True)
class Table:
    """The N rows and D columns that a model is fitted to.

    Attributes:
        x: the states, [N, D], with −1 for a missing cell.
        counts: how often each row occurs, [N].
        weights: the sampling weights, [N], scaled to a mean of 1 over the counted rows.
        y: the covariates, [N, …], or None.
        coding: each column's labels, in the order of their states.
        named: True if the source or the model gave the columns names.
        features: the names of y's columns, if it has any.
        offered: the names of the columns that had no other role, including any left out for being constant or empty.
        length: the number of rows in the source, including those that were dropped.
        notes: what was decided for the user while the table was built.
        dependence: the clusters, the strata or the order in time.
        kept: each row's number in the source, or None if no row was dropped.
        ignoring: True if a missing cell is neither predicted nor a predictor. Otherwise it is summed out.
        skipping: True if a site counts only where it and all its neighbors are observed. Nothing is then summed out.
        interactions: if `skipping`, the sparse matrix [D, D] of the sites that share a term of the model's energy, or
            None if all may.
        warnings: the notes that a fit should also raise as warnings.
        covariates: the columns that y was made from, with their levels, if any of them holds categories.
    """

    x: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    coding: Coding
    named: bool
    features: tuple[str, ...] | None
    offered: tuple[str, ...]
    length: int
    notes: tuple[str, ...]
    dependence: Dependence = Dependence()  # noqa: RUF009 (immutable)
    kept: np.ndarray | None = None
    ignoring: bool = False
    skipping: bool = False
    interactions: Any = None
    warnings: tuple[str, ...] = ()
    covariates: Covariates | None = None

    @property
    def positions(self) -> np.ndarray:
        """Each row's number in the source."""
        return np.arange(len(self.x)) if self.kept is None else self.kept

    @cached_property
    def has_missing_cells(self) -> bool:
        """True if some cells are missing and must be summed out."""
        return not self.ignoring and not self.skipping and bool(self.x.min() < 0)

    @cached_property
    def used_sites(self) -> np.ndarray:
        """A mask [N, D] of the sites that are observed, and if `skipping`, whose neighbors are all observed too."""
        is_missing = self.x < 0
        if not self.skipping:
            return ~is_missing
        if self.interactions is None:
            return np.broadcast_to(~is_missing.any(axis=1, keepdims=True), self.x.shape)
        return ~is_missing & (self.interactions @ is_missing.T.astype(np.float32) == 0).T

    @property
    def is_one_row(self) -> bool:
        """True if the table is a single observation, such as one image."""
        return len(self.x) == 1 and (self.length == 1 or self.skipping)

    @property
    def effective_n(self) -> float:
        """Kish's effective sample size, n² / Σ count·w²: how many unweighted rows would be as informative."""
        return self.n**2 / float(np.sum(self.counts * self.weights**2))

    @property
    def n(self) -> float:
        """The number of observations, which is the sum of the counts."""
        return float(self.counts.sum())

    @property
    def observation_weight(self) -> float:
        """The count of one observation: 1, or the least count if that is a fraction, but at least `LEAST_SHARE`·n."""
        return max(min(float(self.counts.min()), 1), LEAST_SHARE * self.n)

    @cached_property
    def unique_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row with each distinct pattern of x and y, [U], and each row's pattern number, [N].

        The patterns with the fewest missing cells come first.
        """
        is_binary = max(self.coding.sizes) == 2 and self.x.min() >= 0
        x = np.packbits(self.x, axis=1) if is_binary else self.x
        first_rows, patterns = distinct_rows(x) if self.y is None else distinct_rows(x, self.y)
        if not self.has_missing_cells:
            return first_rows, patterns
        order = np.argsort((self.x[first_rows] < 0).sum(axis=1), kind="stable")
        return first_rows[order], np.argsort(order)[patterns]

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The x and y of each distinct pattern, and its rows' sums of count·w and of count·w²."""
        first_rows, patterns = self.unique_rows
        y = None if self.y is None else self.y[first_rows]
        weight = np.bincount(patterns, self.counts * self.weights)
        squared_weight = np.bincount(patterns, self.counts * self.weights**2)
        return self.x[first_rows], y, weight, squared_weight

    @property
    def examples(self) -> np.ndarray:
        """Complete rows of states, among which every row sum of the table occurs. Missing cells are imputed."""
        return imputed(self.x)

    def imputed_sample(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """Rows as `merged` gives them, in memory and with missing cells imputed, for a solver's start and scaling."""
        x, y, weight, squared_weight = self.merged()
        if self.skipping:  # No used site depends on these cells, and 0 is the state least likely to be forbidden.
            x = x.clip(0)
        return imputed(x) if self.has_missing_cells else x, y, weight, squared_weight

    def lacks(self, cells: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
        """For each pair (sites, states) that no row of `imputed_sample` has, True if no row of the table has it.

        A table in memory is its own sample, so the answer is always True.
        """
        return np.ones(len(cells), bool)

    def raise_warnings(self) -> None:
        """Raise each of `warnings` as a `FitWarning`."""
        for warning in self.warnings:
            warn(warning)

    def check_unchanged(self) -> None:
        """Refuse rows that have changed since the table was built. A table in memory has a copy, which cannot."""

    def take(self, rows: np.ndarray, counts: np.ndarray) -> "Table":
        """The table of these rows with these counts, under the same coding. Weights, clusters and y follow the rows."""
        weights = self.weights[rows]
        return replace(
            self,
            x=self.x[rows],
            counts=counts.astype(float),
            weights=weights / np.average(weights, weights=counts),
            y=None if self.y is None else self.y[rows],
            dependence=self.dependence.of_rows(rows),
            kept=self.positions[rows],
        )

    def recounted(self, counts: np.ndarray) -> "Table":
        """The table with a new count for each row, and without the rows whose new count is 0."""
        rows = np.flatnonzero(counts)
        return self.take(rows, counts[rows])

    def whole_counts(self, purpose: str) -> np.ndarray:
        """The counts as integers. If any is a fraction, the error says that `purpose` needs whole ones."""
        if (self.counts % 1).any():
            raise InputError(
                f"{purpose} draws whole rows, but counts has fractions. If they are weights, give them as "
                f"{Keyword('weights')}."
            )
        return self.counts.astype(np.int64)

    def expanded(self, purpose: str) -> "Table":
        """The table with each row written out as often as it occurs. An error names the `purpose`."""
        counts = self.whole_counts(purpose)
        if self.n > max(len(counts), _MOST_EXPANDED_ROWS):
            raise InputError(f"{purpose} writes out every counted row, and the limit is 10 million; got {self.n:,.0f}.")
        return self.take(np.repeat(np.arange(len(counts)), counts), np.ones(int(self.n)))


def weights_with_mean_one(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sampling weights, [N], scaled to a mean of 1 over rows that occur `counts` times each."""
    relative = weights / weights.max()  # so that their sum cannot overflow
    return relative / np.average(relative, weights=counts)


def distinct_rows(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each distinct pattern across the arrays, and each row's pattern number."""
    row_bytes = np.hstack([np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in arrays])
    whole_rows = row_bytes.view(f"V{row_bytes.shape[1]}").ravel()
    _, first_rows, patterns = np.unique(whole_rows, return_index=True, return_inverse=True)
    return first_rows, patterns
