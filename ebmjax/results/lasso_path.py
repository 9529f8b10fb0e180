"""The record of a lasso path, and the penalty that was chosen along it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .estimates import Result

if TYPE_CHECKING:
    import pandas as pd

# The attributes of a `Path` that a saved file holds as arrays.
ARRAYS = ("fractions", "largest", "scores", "sizes", "chosen", "theta")


class Path(Result):
    """Lasso fits at L falling penalties.

    Each of B blocks chooses its own penalty. A joint fit has one block, and a nodewise fit has one for each site.

    Attributes:
        criterion: `ebic`, `cv` or `cv-1se`.
        fractions: [L], each penalty as a fraction of `largest`.
        largest: [B], the least penalty at which nothing is selected.
        scores: [L, B], the EBIC or the held-out deviance, and NaN once a block's path has ended.
        sizes: [L, B], how many penalised terms are not zero.
        chosen: [B], the step that each block chose.
        theta: [L, P], the estimates with all blocks at the same step.
    """

    criterion: str
    fractions: np.ndarray
    largest: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    chosen: np.ndarray
    theta: np.ndarray

    def __repr__(self) -> str:
        return f"<Path: {len(self.fractions)} penalties, scored by {self.criterion}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per step and block: `fraction`, `score`, `size` and `chosen`."""
        import pandas as pd

        step, block = np.nonzero(np.isfinite(self.scores))
        columns = {"fraction": self.fractions[step], "score": self.scores[step, block], "size": self.sizes[step, block]}
        return pd.DataFrame({"step": step, "block": block, **columns, "chosen": step == self.chosen[block]})


class Choice(NamedTuple):
    """The chosen `strength` of each parameter's penalty [P], a `start` for the fit there, and the `path` if any."""

    strength: np.ndarray
    start: np.ndarray
    path: Path | None = None
