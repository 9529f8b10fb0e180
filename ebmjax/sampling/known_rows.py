"""What rows of data give to annealing: the independent sites at which it starts, and the states it returns from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .query import Query, starting_states

_MOST_SEARCHED = 4096  # the most rows that are considered as starts in the search for narrow modes
_FEWEST_ROWS = 10  # With fewer rows, as for one network, the sites share their frequencies.


@dataclass(frozen=True)
class KnownRows:
    """The rows that are known when log Z is sought. A fit passes one of these as `init`.

    Attributes:
        x: complete rows of states, [N, D]. There may be none.
        weights: how many observations each row stands for, [N].
        y_rows: for a conditional model, the row of the query's y that each row goes with, or −1 if none, [N].
        counts: how often each state of each site occurs in the table, [D, max q]. If None, they are counted in x.
    """

    x: np.ndarray
    weights: np.ndarray
    y_rows: np.ndarray
    counts: np.ndarray | None = None

    @classmethod
    def of(cls, query: Query, init: Any) -> "KnownRows":
        """The rows of the argument `init`."""
        if isinstance(init, cls):
            return init
        x = np.zeros((0, len(query.model.sizes)), int) if init is None else starting_states(query.model, init)
        return cls(x, np.ones(len(x)), matching_rows_of_y(len(x), query.y))

    def some(self, rng: np.random.Generator) -> np.ndarray:
        """A random subset of the rows, whatever their y, from which to search for narrow modes."""
        return self.x[rng.permutation(len(self.x))[:_MOST_SEARCHED]]

    def weights_in_case(self, query: Query, case: int) -> np.ndarray:
        """The rows' weights, with 0 for those that were not observed under this case's y."""
        if query.y is None:
            return self.weights
        return self.weights * (self.y_rows >= 0) * (query.cases()[1][self.y_rows] == case)

    def independent_sites(self, query: Query) -> np.ndarray:
        """The probabilities [D, max q] of the sites' states, from which annealing starts. Without rows they are equal.

        Every state gets half a count more, since annealing could not reach a state that has no probability at first.
        """
        sizes = np.array(query.model.sizes)
        exists = np.arange(sizes.max()) < sizes[:, None]
        counts = self.counts
        if counts is None:
            counts = np.stack([np.einsum("n,nd->d", self.weights, self.x == state) for state in range(sizes.max())], 1)
        if counts.sum(axis=1).max() < _FEWEST_ROWS:
            counts = counts.sum(axis=0)
        smoothed = (counts + 0.5) * exists
        shares = smoothed / smoothed.sum(axis=1, keepdims=True)
        if query.y is not None:  # A state that is rare in the table may be usual under one y.
            shares = (shares + exists / sizes[:, None]) / 2
        return shares


def matching_rows_of_y(count: int, y: Any) -> np.ndarray:
    """The row of y that each of `count` rows of states goes with: its own, or the only one, or else −1 for none."""
    if y is not None and len(y) == count:
        return np.arange(count)
    return np.full(count, 0 if y is None or len(y) == 1 else -1)
