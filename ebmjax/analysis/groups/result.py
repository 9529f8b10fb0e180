"""The result of `compare_groups`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data import Coding
from ...errors import plural, printable, unknown
from ...fitting import Fit
from ...keywords import Keyword
from ...results.estimates import Result, Text, aligned, cell, with_notes
from ...results.sections import LONG
from ..hypothesis_tests.joint import HypothesisTest
from ..hypothesis_tests.multiple_testing import CORRECTIONS, adjust

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {"all": "all parameters", "edges": "all edges", "strength": "global strength"}


class GroupComparison(Result):
    """A fit per group, and tests that they are equal. A term is one parameter, or a Potts edge's whole table.

    Attributes:
        fits: each group's fit, by its label and in order. `comparison[label]` gives one too.
        test: `wald` or `permutation`.
        overall: tests of `all` parameters, of all `edges` and, by permutation, of the global `strength` Σ|weight|.
        names, is_edge, estimates, p: an entry for each term. `estimates` is [groups, terms].
        se: the Wald errors of the second group's estimates less the first's, if there are two groups.
        status: `converged` if every fit converged, and otherwise the first other status.
    """

    fits: Mapping[Any, Fit]
    by: str
    test: str
    overall: Mapping[str, HypothesisTest]
    names: tuple[str, ...]
    is_edge: np.ndarray
    estimates: np.ndarray
    p: np.ndarray
    se: np.ndarray
    notes: tuple[str, ...]
    heading: tuple[str, ...]

    def __getitem__(self, label: Any) -> Fit:
        if label not in self.fits:
            raise unknown("group", label, map(repr, self.fits))
        return self.fits[label]

    def __repr__(self) -> str:
        return f"<GroupComparison: {printable(self.heading[0])}>"

    @property
    def coding(self) -> Coding:
        return next(iter(self.fits.values())).coding

    @property
    def status(self) -> str:
        return next((fit.status for fit in self.fits.values() if not fit.converged), "converged")

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    def to_frame(self) -> "pd.DataFrame":
        """A row per term: each group's estimate, their difference, and p-values.

        `p_holm` and `p_fdr` are corrected over the edges, and separately over the other terms.
        """
        import pandas as pd

        return pd.DataFrame({"is_edge": self.is_edge, **term_columns(self)}, index=pd.Index(self.names, name="name"))

    def summary(self, *, notes: bool = True, full: bool = False) -> str:
        """The overall tests, and the table of terms.

        A long summary leads with its notes, and lists only the edges that some group has, in order of their p-values.
        `full` lists every term.
        """
        heading = list(map(printable, self.heading))
        shown_notes = self.notes if notes else ()
        overall = aligned(list(zip(*overall_rows(self), strict=True)))
        if full or not has_long_summary(self):
            return with_notes([*heading, "", *overall, "", *self._table(np.arange(len(self.names)))], shown_notes)
        edges = np.flatnonzero(self.is_edge & self.estimates.any(axis=0))
        lines = self._table(edges[np.argsort(self.p[edges], kind="stable")])
        if absent := self.is_edge.sum() - len(edges):
            lines.append(f"No group has the other {plural(absent, 'edge')}.")
        other_p = term_columns(self)["p_fdr"][~self.is_edge]
        lines.append(
            f"Of the {len(other_p):,} fields and other terms, {np.sum(other_p < 0.05):,} differ at a false discovery "
            f"rate of 5%. To list them, use {Keyword('full', True)}."
        )
        return Text("\n".join([with_notes(heading, shown_notes), "", *overall, "", *lines]))

    def _table(self, terms: np.ndarray) -> list[str]:
        """The lines of the table of these terms."""
        group_titles = titled_fits(self)
        columns = [["term", *(printable(self.names[term]) for term in terms)]]
        for title, values in term_columns(self).items():
            kind = "estimate" if title in group_titles else title
            columns.append([printable(title), *(cell(kind, value) for value in values[terms])])
        return aligned(columns)


def titled_fits(comparison: GroupComparison) -> dict[str, Fit]:
    """Each group's fit, under a title such as `gender=female`."""
    return {f"{comparison.by}={label}": fit for label, fit in comparison.fits.items()}


def term_columns(comparison: GroupComparison) -> dict[str, np.ndarray]:
    """The columns of the table of terms, by title."""
    columns = dict(zip(titled_fits(comparison), comparison.estimates, strict=True))
    if len(comparison.fits) == 2:
        columns["difference"] = comparison.estimates[1] - comparison.estimates[0]
        if comparison.test == "wald":
            columns["se"] = comparison.se
    columns["p"] = comparison.p
    for method in CORRECTIONS:
        corrected = np.zeros(len(comparison.p))
        for family in (comparison.is_edge, ~comparison.is_edge):
            corrected[family] = adjust(comparison.p[family], method)
        columns[f"p_{method}"] = corrected
    return columns


def overall_rows(comparison: GroupComparison) -> list[list[str]]:
    """The overall tests as rows of text, after a row of titles."""
    rows = [["test that the groups have equal", "statistic", "df", "p"]]
    for name, test in comparison.overall.items():
        rows.append([_TITLES[name], cell("z", test.statistic), f"{test.df or '-'}", cell("p", test.p)])
    return rows


def has_long_summary(comparison: GroupComparison) -> bool:
    """True if the comparison's summary leads with its notes, and shows only some of the terms."""
    return len(comparison.names) >= LONG and bool(comparison.is_edge.any())
