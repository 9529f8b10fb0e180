"""A table as integer states, with the counts, weights, clusters and y that follow its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, warn
from .coding import Coding
from .covariates import Covariates
from .dependence import Dependence
from .missing import imputed


@dataclass(frozen=True)
class Table:
    """States `x` [N, D] (−1 where missing), `counts` [N], `weights` [N] of mean 1, and `y` [N, …] or None."""

    x: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    y: np.ndarray | None
    coding: Coding
    named: bool  # the source named its columns
    features: tuple[str, ...] | None  # the names of y's columns, if it had any
    offered: tuple[str, ...]  # the columns that had no other role, constant ones included
    length: int  # rows in the source
    notes: tuple[str, ...]
    dependence: Dependence = Dependence()  # noqa: RUF009 (immutable)
    kept: np.ndarray | None = None  # each row's place in the source, unless all rows are here
    ignoring: bool = False  # a missing cell is neither predicted nor a predictor
    warnings: tuple[str, ...] = ()  # those of the notes that a fit should raise as warnings
    covariates: Covariates | None = None  # the columns that y was made from, if some of them are categories

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.x)) if self.kept is None else self.kept

    @cached_property
    def has_gaps(self) -> bool:
        """Whether there are cells to sum out."""
        return not self.ignoring and bool(self.x.min() < 0)

    @property
    def is_one_row(self) -> bool:
        """Whether it is a single observation, such as one image."""
        return self.length == len(self.x) == 1

    @property
    def effective_n(self) -> float:
        """Kish's: the unweighted rows that would be as informative."""
        return self.n**2 / float(np.sum(self.counts * self.weights**2))

    @property
    def n(self) -> float:
        return float(self.counts.sum())

    @property
    def observation_weight(self) -> float:
        """One observation weighs 1, or less where counts are fractions, but never under 1e-9 of the total."""
        return max(min(float(self.counts.min()), 1), 1e-9 * self.n)

    @cached_property
    def unique_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each distinct x and y, those that lack the fewest cells first; and each row's kind."""
        x = np.packbits(self.x, axis=1) if max(self.coding.sizes) == 2 and self.x.min() >= 0 else self.x
        first, kind = distinct_rows(x) if self.y is None else distinct_rows(x, self.y)
        if not self.has_gaps:
            return first, kind
        order = np.argsort((self.x[first] < 0).sum(axis=1), kind="stable")
        return first[order], np.argsort(order)[kind]

    def merged(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The distinct rows' x and y, with their sums of count·w and of count·w²."""
        first, kind = self.unique_rows
        sums = [np.bincount(kind, self.counts * self.weights**power) for power in (1, 2)]
        return self.x[first], None if self.y is None else self.y[first], sums[0], sums[1]

    @property
    def examples(self) -> np.ndarray:
        """Rows of states that include every row sum."""
        return imputed(self.x)

    def imputed_sample(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """Rows like `merged`'s that are in memory and have nothing to sum out. They serve starts and scales."""
        x, *rest = self.merged()
        return (imputed(x) if self.has_gaps else x), *rest  # type: ignore[return-value]

    def lacks(self, cells: Sequence[tuple[Sequence[int], Sequence[int]]]) -> np.ndarray:
        """Of the combinations of sites and states that the `imputed_sample` lacks, which the whole table does."""
        return np.ones(len(cells), bool)

    def raise_warnings(self) -> None:
        """Warn of each doubt about how the table was read."""
        for doubt in self.warnings:
            warn(doubt)

    warn_of_doubts = raise_warnings

    def check_unchanged(self) -> None:
        """Refuse rows that have changed since the table was built. These are its own copy, so they cannot have."""

    def take(self, rows: np.ndarray, counts: np.ndarray) -> "Table":
        """These rows with these counts, under the same coding. Weights, clusters and y follow them."""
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
        """With a new count for each row, and without the rows whose count is 0."""
        return self.take(rows := np.flatnonzero(counts), counts[rows])

    def whole_counts(self, purpose: str) -> np.ndarray:
        if (self.counts % 1).any():
            raise InputError(f"{purpose} draws whole rows, but counts has fractions. If they are weights, say so.")
        return self.counts.astype(np.int64)

    def expanded(self, purpose: str) -> "Table":
        """With each row written out as often as it occurs."""
        counts = self.whole_counts(purpose)
        if self.n > max(len(counts), 10**7):
            raise InputError(f"{purpose} writes out every counted row, and the limit is 10 million; got {self.n:,.0f}.")
        return self.take(np.repeat(np.arange(len(counts)), counts), np.ones(int(self.n)))


def distinct_rows(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind."""
    raw = np.hstack([np.ascontiguousarray(a).reshape(len(a), -1).view(np.uint8) for a in arrays])
    return np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True, return_inverse=True)[1:]


def build_table(sheet: Any, *, most_levels: int, partial: bool, **keywords: Any) -> Table:
    from . import building, spec

    needs = spec.ModelNeeds(most_levels=most_levels, partial=partial)
    return building.build_table(sheet, spec.TableSpec(**keywords), needs)
