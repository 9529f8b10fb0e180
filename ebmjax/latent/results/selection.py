"""A choice among several numbers of classes or states."""

from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ...keywords import Keyword
from ...results.estimates import Result, aligned, cell, with_notes
from ...runtime.host import Seed, on_host
from ..inference.ratio_test import RatioTest, likelihood_ratio_test

if TYPE_CHECKING:
    import pandas as pd

_SMALL_SHARE = 0.05  # a class or state with a smaller share gets a note
# The title and the format of each column of the summary.
_FORMATS = {
    "k": ("k", "d"),
    "log_likelihood": ("log-likelihood", ".4f"),
    "size": ("parameters", ","),
    "aic": ("AIC", ".2f"),
    "bic": ("BIC", ".2f"),
    "adjusted_bic": ("adjusted BIC", ".2f"),
    "entropy": ("entropy", ".3f"),
    "smallest": ("smallest", ".1%"),
    "p": ("BLRT p", ""),
    "status": ("status", ""),
}


class Selection(Result):
    """Fits for several numbers of hidden states.

    Attributes:
        fits: the fit for each k, which `selection[k]` also gives.
        best: the fit with the least BIC, which may be `singular`.
        tests: for each k, the test of its fit against the one before it. It is empty, except in the result of `tested`.
    """

    fits: Mapping[int, Any]
    tests: Mapping[int, RatioTest] = MappingProxyType({})

    def __getitem__(self, k: int) -> Any:
        return self.fits[k]

    @property
    def _best_k(self) -> int:
        return min(self.fits, key=lambda k: self.fits[k].bic)

    @property
    def best(self) -> Any:
        return self.fits[self._best_k]

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the best k: that it is at the edge of the range that was tried, or that it has a small class."""
        k = self._best_k
        notes: list[str] = []
        if k == max(self.fits):
            notes.append(_note_on_edge(k, "largest", "more", range(min(self.fits), k + 3)))
        elif k == min(self.fits) > 1:
            notes.append(_note_on_edge(k, "smallest", "fewer", range(1, max(self.fits) + 1)))
        smallest = self.best.shares.min()
        if smallest < _SMALL_SHARE:
            notes.append(f"With k = {k}, the smallest share is {smallest:.1%}, so it may not recur in another sample.")
        return tuple(notes)

    @on_host()
    def tested(self, *, resamples: int = 99, seed: Seed = 0, progress: bool | None = None) -> "Selection":
        """A copy of this selection with the `likelihood_ratio_test` of each k against the one before it."""
        options: dict[str, Any] = {"resamples": resamples, "seed": seed, "progress": progress}
        tests = {k: likelihood_ratio_test(self[before], self[k], **options) for before, k in pairwise(self.fits)}
        return Selection(fits=self.fits, tests=tests)

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each k.

        Its columns are `log_likelihood`, `size`, `aic`, `bic`, `status`, `adjusted_bic`, `entropy` and the `smallest`
        share. Once the selection is `tested`, it also has each test's `p`.
        """
        import pandas as pd

        return pd.DataFrame(selection_rows(self)).set_index("k")

    def summary(self, *, notes: bool = True) -> str:
        """The figures of `to_frame` as text, with the notes."""
        return with_notes(aligned(selection_columns(self)), self.notes if notes else ())

    __repr__ = summary


def _note_on_edge(k: int, extreme: str, direction: str, wider: range) -> str:
    return (
        f"The least BIC is at the edge of the range: k = {k} is the {extreme} tried, and {direction} may be better. "
        f"Try {Keyword('k', wider)}."
    )


def selection_rows(selection: Selection) -> list[dict[str, Any]]:
    """For each k, the figures by which its fit is compared with the others."""
    attributes = ("log_likelihood", "size", "aic", "bic", "status", "adjusted_bic", "entropy")
    rows = []
    for k, fit in selection.fits.items():
        row = {"k": k, **{name: getattr(fit, name) for name in attributes}, "smallest": float(fit.shares.min())}
        if selection.tests:
            row["p"] = selection.tests[k].p if k in selection.tests else float("nan")
        rows.append(row)
    return rows


def selection_columns(selection: Selection) -> list[list[str]]:
    """The table over k as columns of text, each under its title."""
    rows = selection_rows(selection)
    columns = []
    for name, (title, form) in _FORMATS.items():
        if name in rows[0]:
            texts = (cell(name, row[name]) if name == "p" else format(row[name], form) for row in rows)
            columns.append([title, *("-" if text.startswith("nan") else text for text in texts)])
    marks = ["least BIC" if k == selection._best_k else "" for k in selection.fits]
    return [*columns, ["", *marks]]
