"""A choice among several numbers of classes or states."""

from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ..results.estimates import Result, aligned, cell, with_notes
from ..runtime.host import Seed, on_host
from .ratio_test import RatioTest, likelihood_ratio_test

if TYPE_CHECKING:
    import pandas as pd

_SMALL = 0.05  # a class's share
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
        fits: by k. `selection[k]` is the same.
        best: the fit with the least BIC, which may be `singular`.
        tests: by k, the tests of each fit against the one before it, once `tested`.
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
        """Whether the best k is at the edge of those tried, or has a small class."""
        k, notes = self._best_k, []
        if k == max(self.fits):
            notes.append(_EDGE.format(k, "largest", "more", f"{min(self.fits)}..{k + 2}", min(self.fits), k + 3))
        elif k == min(self.fits) > 1:
            notes.append(_EDGE.format(k, "smallest", "fewer", f"1..{max(self.fits)}", 1, max(self.fits) + 1))
        if (smallest := self.best.shares.min()) < _SMALL:
            notes.append(f"With k = {k}, the smallest share is {smallest:.1%}, so it may not recur in another sample.")
        return tuple(notes)

    @on_host()
    def tested(self, *, resamples: int = 99, seed: Seed = 0, progress: bool | None = None) -> "Selection":
        """The same choice with the `likelihood_ratio_test` of each k against the one before it."""
        options: dict[str, Any] = {"resamples": resamples, "seed": seed, "progress": progress}
        tests = {k: likelihood_ratio_test(self[before], self[k], **options) for before, k in pairwise(self.fits)}
        return Selection(fits=self.fits, tests=tests)

    def to_frame(self) -> "pd.DataFrame":
        """A row per k: `log_likelihood`, `size`, `aic`, `bic`, `status`, `adjusted_bic`, `entropy`, the `smallest`
        share, and once `tested` each test's `p`."""
        import pandas as pd

        return pd.DataFrame(selection_rows(self)).set_index("k")

    def summary(self, *, notes: bool = True) -> str:
        """The same table as text."""
        return with_notes(aligned(selection_columns(self)), self.notes if notes else ())

    __repr__ = summary


_EDGE = (
    "The least BIC is at the edge of the range: k = {} is the {} tried, and {} may be better. Try -k {} "
    "(k=range({}, {}))."
)


def selection_rows(selection: Selection) -> list[dict[str, Any]]:
    """The figures of each k."""
    rows = []
    for k, fit in selection.fits.items():
        kept = ("log_likelihood", "size", "aic", "bic", "status", "adjusted_bic", "entropy")
        row = {"k": k, **{name: getattr(fit, name) for name in kept}, "smallest": float(fit.shares.min())}
        rows.append(
            row | ({"p": selection.tests[k].p if k in selection.tests else float("nan")} if selection.tests else {})
        )
    return rows


def selection_columns(selection: Selection) -> list[list[str]]:
    """The table over k as columns of text, each under its title."""
    rows, columns = selection_rows(selection), []
    for name, (title, form) in _FORMATS.items():
        if name in rows[0]:
            texts = (cell(name, row[name]) if name == "p" else format(row[name], form) for row in rows)
            columns.append([title, *("-" if text.startswith("nan") else text for text in texts)])
    return [*columns, ["", *("least BIC" * (k == selection._best_k) for k in selection.fits)]]
