"""The interface that enumeration and variable elimination share."""

from abc import ABC, abstractmethod

import numpy as np

from ...errors import InputError
from ..query import Query


class ExactSums(ABC):
    """Exact answers about the free sites of each of a query's N rows. Equal rows are one case, and computed once.

    Every method raises `InputError` if the energy is NaN. All but `log_sums` also do if a row has no possible state.
    """

    def __init__(self, query: Query) -> None:
        self.query = query
        self.first_rows, self.case_of_row = query.cases()

    @abstractmethod
    def log_sums(self) -> np.ndarray:
        """log Σ exp(−E) over the free sites, [N]. It is log Z if no site is clamped."""

    @abstractmethod
    def entropies(self) -> np.ndarray:
        """The entropy of the free sites in nats, [N]."""

    @abstractmethod
    def marginals(self) -> np.ndarray:
        """The probability of each state of each site, [N, D, max q]."""

    @abstractmethod
    def most_probable(self) -> np.ndarray:
        """The states of least energy, [N, D]. A site on which the energy does not depend gets its first state."""

    @abstractmethod
    def draws(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An independent draw for each of these row numbers, which may repeat, [len(rows), D]."""


def check_energy(is_sound: bool | np.bool_) -> None:
    """Refuse to answer unless the sums that an answer rests on were sound."""
    if not is_sound:
        raise InputError("The energy is NaN, or no state is possible, at these parameters.")
