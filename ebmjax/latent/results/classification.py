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
    """A fit that assigns each row to a latent class, or each observed step of a sequence to a hidden state.

    Attributes:
        recipe: the library's own record of the table and of EM, from which it refits. A loaded or copied fit has None.
    """

    recipe: LatentRecipe | None = None
    _state_noun: ClassVar[str]

    @property
    def _k(self) -> int:
        """The number of classes or hidden states."""
        return next(iter(self.graph.hidden.values()))

    @property
    def titles(self) -> list[str]:
        """The title of each class or hidden state in tables and plots, such as `class 0`."""
        return [f"{self._state_noun} {number}" for number in range(self._k)]

    @property
    def shares(self) -> np.ndarray:
        """The expected share of the rows, or of an HMM's steps, in each hidden state, [k]."""
        return read_only(np.array(self._settings["shares"], float))

    @property
    def adjusted_bic(self) -> float:
        """Sclove's BIC, with (n + 2)/24 in place of n."""
        return self.size * math.log((self._observations + 2) / 24) - 2 * self.log_likelihood

    @cached_property
    def entropy(self) -> float:
        """The relative entropy, 1 − (the posteriors' mean entropy) / log k.

        It is 1 if every row's state is certain, and 0 if the data say nothing of it. It is NaN for one state, and for a
        loaded or copied fit that did not record it.
        """
        from scipy.special import entr

        if self.recipe is None or self._k == 1:
            return float(self._settings.get("entropy", math.nan))
        weight, posteriors = self.recipe.memberships
        entropies = entr(posteriors.clip(0)).sum(axis=1)
        return 1 - float(np.average(entropies, weights=weight)) / math.log(self._k)

    def _saved_settings(self) -> dict[str, Any]:
        settings = self._settings | {"entropy": self.entropy}
        for name in ("entropy", "shares"):
            if np.isnan(settings.get(name, 0)).any():  # JSON cannot hold NaN
                del settings[name]
        return settings

    def classification_table(self) -> "pd.DataFrame":
        """For each state, the `share` of rows whose most probable state it is, and those rows' mean posteriors."""
        import pandas as pd

        weight, posteriors = latent_recipe(self, "The classification table").memberships
        is_assigned = posteriors.argmax(axis=1) == np.arange(self._k)[:, None]
        assigned_weight = np.where(is_assigned, weight, 0)
        totals = assigned_weight.sum(axis=1)
        means = assigned_weight @ posteriors / np.where(totals > 0, totals, np.nan)[:, None]
        frame = pd.DataFrame(means, pd.Index(self.titles, name="assigned to"), self.titles)
        frame.insert(0, "share", totals / totals.sum())
        return frame

    def _frame_at(self, se: bool, places: np.ndarray, index: Any, columns: Any) -> "pd.DataFrame":
        """The estimates at this matrix of places in θ, or with `se` their standard errors, as a DataFrame."""
        import pandas as pd

        return pd.DataFrame((self.se if se else self.theta)[places], index, columns)
