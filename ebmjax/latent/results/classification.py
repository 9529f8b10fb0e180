"""What fitted latent classes and HMMs share: one set of hidden states, into which they sort rows or steps."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ...results.estimates import read_only
from ..inference.recipe import LatentRecipe, latent_recipe
from .base import LatentFit

if TYPE_CHECKING:
    import pandas as pd


class Classified(LatentFit):
    """A fit that classifies its rows, or an HMM's observed steps.

    Attributes:
        recipe: the library's own record of the table and of EM, from which it refits. A loaded or copied fit has None.
    """

    recipe: LatentRecipe | None = None
    _noun: ClassVar[str]

    @property
    def _count(self) -> int:
        return next(iter(self.graph.hidden.values()))

    @property
    def shares(self) -> np.ndarray:
        """The expected share of the rows, or of an HMM's steps, in each state, [k]. It is NaN if a file lacks it."""
        return read_only(np.array(self._settings.get("shares", [np.nan] * self._count), float))

    @property
    def adjusted_bic(self) -> float:
        """Sclove's BIC, with (n + 2)/24 in place of n."""
        return self.size * math.log((self._observations + 2) / 24) - 2 * self.log_likelihood

    @cached_property
    def entropy(self) -> float:
        """The relative entropy, 1 − (the posteriors' mean entropy) / log k.

        It is 1 if every row's state is certain, and 0 if the data say nothing of it. It is NaN for one state, or if a
        saved file lacks it.
        """
        from scipy.special import entr

        if self.recipe is None or self._count == 1:
            return float(self._settings.get("entropy", math.nan))
        weight, p = self.recipe.memberships
        return 1 - float(np.average(entr(p.clip(0)).sum(axis=1), weights=weight)) / math.log(self._count)

    def _saved_settings(self) -> dict[str, Any]:
        return self._settings | ({} if math.isnan(self.entropy) else {"entropy": self.entropy})

    def classification_table(self) -> "pd.DataFrame":
        """A row for each most probable state: the `share` of rows assigned to it, and those rows' mean posteriors."""
        import pandas as pd

        weight, p = latent_recipe(self, "The classification table").memberships
        assigned = (p.argmax(axis=1) == np.arange(self._count)[:, None]) * weight
        totals = assigned.sum(axis=1)
        means = assigned @ p / np.where(totals > 0, totals, np.nan)[:, None]
        frame = pd.DataFrame(means, pd.Index(class_titles(self), name="assigned to"), class_titles(self))
        frame.insert(0, "share", totals / totals.sum())
        return frame

    def _matrix_of(self, se: bool, places: np.ndarray, index: Any, columns: Any) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame((self.se if se else self.theta)[places], index, columns)


def class_titles(fit: Classified) -> list[str]:
    """A title for each class or hidden state."""
    return [f"{fit._noun} {number}" for number in range(fit._count)]
