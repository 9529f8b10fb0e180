"""`LikelihoodScores`, an array of log-likelihoods that carries the bounds on log Z."""

from typing import Any

import numpy as np


class LikelihoodScores(np.ndarray):
    """Each row's log P(x) in nats, [N]. Slices of it, and results that are computed from it, are plain arrays.

    Attributes:
        lower, upper: the scores at the upper and at the lower bound on log Z, [N]. `lower` is the cautious one.
        error: the largest Monte Carlo standard error that log Z adds to a score.
        note: what the bounds assume. It is empty if log Z is exact, and the bounds then equal the scores.
    """

    lower: np.ndarray
    upper: np.ndarray
    error: float
    note: str

    @classmethod
    def of(
        cls, values: np.ndarray, lower: np.ndarray, upper: np.ndarray, error: float, note: str
    ) -> "LikelihoodScores":
        """The scores `values` with these attributes."""
        scores = np.array(values).view(cls)
        vars(scores).update(lower=lower, upper=upper, error=error, note=note)
        return scores

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if plain.ndim == 0 else plain

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the bounds too. A reshaped or reordered copy has none, and is pickled as a plain array."""
        plain = np.asarray(self)
        if not vars(self):
            return plain.__reduce__()
        return self.of, (plain, self.lower, self.upper, self.error, self.note)
