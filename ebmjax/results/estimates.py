"""Named estimates with their errors, as arrays, intervals, a DataFrame and a printed table."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ..errors import InputError, printable
from ..inference.known import StandardErrors
from ..inference.reference import Reference
from ..keywords import Keyword
from ..runtime.memory import check_memory

if TYPE_CHECKING:
    import pandas as pd

_TINY_ERROR = 1e-3  # with a smaller standard error, four decimals would hide a parameter's digits
_LARGE = 1e6  # a number of at least this size is written with an exponent
# The memory that a listing takes for each parameter's line, and for each number in it.
_BYTES_PER_LINE = 400
_BYTES_PER_CELL = 100


class Result:
    """An object whose attributes and arrays cannot be changed."""

    def __init__(self, **attributes: Any) -> None:
        self.__setstate__(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            vars(self)[name] = read_only(value) if isinstance(value, np.ndarray) else value

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A result cannot be changed, so {name!r} cannot be set.")


def read_only(array: Any) -> np.ndarray:
    """A view of the array that cannot be written to."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def check_level(level: float) -> None:
    """Refuse a confidence level that is not a coverage probability."""
    if not 0.5 <= level < 1:
        raise InputError(f"{Keyword('level')} is the coverage, at least 0.5 and below 1, such as 0.95; got {level!r}.")


class Section(NamedTuple):
    """A part of a long summary.

    Attributes:
        places: the indices of its parameters, in order. With `labels` it is a matrix, padded with −1.
        footer: a line to print after the parameters.
        labels: the labels of the matrix's rows and of its columns.
    """

    title: str
    places: np.ndarray
    footer: str = ""
    labels: tuple[Sequence[str], Sequence[str]] | None = None


class Layout(NamedTuple):
    """How a kind of result is printed.

    Attributes:
        sections: the parts of its summary, if one list of all the parameters would be hard to read.
        marks: the words that some parameters show in place of an error, by their indices.
        scientific: whether a parameter with a tiny error is written with an exponent; one value, or a mask.
        leaves: the shape of each array of parameters by its name, in flat order, if each should get only one line.
    """

    sections: tuple[Section, ...]
    marks: Mapping[int, str]
    scientific: Any = True
    leaves: Mapping[str, tuple[int, ...]] | None = None


class Estimates(Result):
    """Immutable estimates. `names`, `theta`, `se` and `cov` are flat, and in the same order.

    A standard error is NaN where none can be trusted, and 0 for a fixed parameter. After a lasso, the errors, p-values
    and intervals are those of `debiased`.

    Attributes:
        left_out: a mask of the parameters that a lasso set to zero.
        heading: the lines that lead the summary: what the result is, its size, and then any details.
        errors: the internal record that computes and keeps the covariance. Its `ready` says whether reading `se` is
            cheap. Its other members may change in any release.
    """

    names: tuple[str, ...]
    theta: np.ndarray
    notes: tuple[str, ...]
    left_out: Any = False
    heading: tuple[str, ...]
    errors: StandardErrors

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self.heading[0])}>"

    @property
    def cov(self) -> np.ndarray:
        """Var(θ̂) by the sandwich, [P, P], computed on first use."""
        return read_only(self.errors.cov)

    @cached_property
    def se(self) -> np.ndarray:
        """The sandwich standard errors, [P], computed on first use."""
        return read_only(np.where(taken_as_zero(self), np.nan, np.sqrt(self.errors.variances.clip(0))))

    @property
    def debiased(self) -> np.ndarray:
        """The estimates without a lasso's shrinkage and selection, [P], computed on first use.

        They are NaN where the rows do not determine them. Without a lasso they are `theta`.
        """
        if not self.errors.is_debiased:
            return self.theta
        return read_only(np.where(np.isnan(self.se), np.nan, self.theta + self.errors.shift))

    @property
    def reference(self) -> Reference:
        """The scaled t distribution behind each p-value and interval, computed on first use."""
        return Reference(*map(read_only, self.errors.reference))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals from the `reference` distribution, [P, 2]."""
        check_level(level)
        return self.reference.interval(self.debiased, self.se, level)

    def checked(self) -> Self:
        """This result, with a status and notes that rest on its Hessian. A large fit forms that only when asked to."""
        return self

    def to_dict(self, level: float = 0.95, *, se: bool = True) -> dict[str, np.ndarray]:
        """The columns of the summary's table as arrays, by name."""
        columns = {"estimate": self.theta}
        if not se:
            return columns
        if self.errors.is_debiased:
            columns["debiased"] = self.debiased
        lower, upper = self.conf_int(level).T
        z = self.debiased / np.where(self.se > 0, self.se, np.nan)
        return columns | {"se": self.se, "z": z, "p": self.reference.p(z), "lower": lower, "upper": upper}

    def to_frame(self, level: float = 0.95, *, se: bool = True) -> "pd.DataFrame":
        """A row per parameter, indexed by name: `estimate`, `se`, `z`, two-sided `p`, `lower` and `upper`.

        After a lasso, `debiased` follows `estimate`.
        """
        import pandas as pd

        return pd.DataFrame(self.to_dict(level, se=se), index=pd.Index(self.names, name="name"))

    def layout(self, se: bool) -> Layout:
        """The internal record of how `summary` prints this result, with or without errors. A subclass may extend it."""
        marks: dict[int, str] = {}
        if se:
            marks |= dict.fromkeys(np.flatnonzero(self.se == 0).tolist(), "fixed")
            marks |= dict.fromkeys(np.flatnonzero(taken_as_zero(self)).tolist(), "left out")
        return Layout((), marks)

    def summary(self, level: float = 0.95, *, se: bool | None = None, notes: bool = True, full: bool = False) -> str:
        """The result as text. A costly covariance is left out, unless it is known already or `se` is True.

        A large network leads with its notes and its edges, and tables of fields or probabilities are matrices. Any
        other model of 1,000 parameters or more gets a line for each array, as does a network of millions. `full`
        lists every parameter with its interval instead.
        """
        shows_errors = self.errors.ready if se is None else se
        columns = self.to_dict(level, se=shows_errors)
        layout = self.layout(shows_errors)
        remarks = list(self.notes) if notes else []
        if notes and se is None and not shows_errors:
            remarks.append("Standard errors have not been computed: use .se or summary(se=True).")
        heading = list(map(printable, self.heading))
        if layout.leaves and not full:
            table = _lines_by_leaf(layout.leaves, columns)
            return with_notes([*heading, "", *table, f"{Keyword('full', True)} lists every parameter."], remarks)

        cells = self._as_text(columns, level, layout)
        if full or not layout.sections:
            return with_notes([*heading, "", *aligned(cells)], remarks)

        # A debiased estimate's error would mislead beside the lasso's own estimate.
        bracketed = None if "debiased" in columns else columns.get("se")
        lines: list[str] = [with_notes(heading, remarks)]
        for title, places, footer, labels in layout.sections:
            if labels is not None and level == 0.95:  # another level asks for intervals, which a matrix does not show
                table = self._as_matrix(places, labels, bracketed, layout.marks)
                title += "" if bracketed is None else ", with standard errors in brackets"
            else:
                rows = [0, *(places[places >= 0] + 1)]  # row 0 has the columns' titles
                table = aligned([[column[row] for row in rows] for column in cells]) if places.size else []
            lines += ["", printable(title), *table]
            if footer:
                lines.append(footer)
        return Text("\n".join(lines))

    def _as_matrix(
        self,
        places: np.ndarray,
        labels: tuple[Sequence[str], Sequence[str]],
        se: np.ndarray | None,
        marks: Mapping[int, str],
    ) -> list[str]:
        """The lines of a matrix of estimates, each with its error in brackets if `se` is given."""

        def entry(place: int) -> str:
            if place < 0:
                return ""
            if se is None:
                return f"{self.theta[place]:z.3f}"
            error = "-" if np.isnan(se[place]) else f"{se[place]:.3f}"
            return f"{self.theta[place]:z.3f} ({marks.get(place, error)})"

        row_labels, column_labels = labels
        columns = [["", *map(printable, row_labels)]]
        for label, column in zip(column_labels, places.T.tolist(), strict=True):
            columns.append([printable(label), *map(entry, column)])
        return aligned(columns)

    def _as_text(self, columns: dict[str, np.ndarray], level: float, layout: Layout) -> list[list[str]]:
        """The parameters' names and then the `columns` as text, each under its title."""
        size = len(self.theta)
        needed = size * (_BYTES_PER_LINE + _BYTES_PER_CELL * len(columns))
        check_memory(needed, f"A summary that lists {size:,} parameters", "Read their arrays instead.", on_device=0)
        titles = {"lower": f"{50 - 50 * level:g}%", "upper": f"{50 + 50 * level:g}%"}
        se = columns.get("se", np.ones(len(self.theta)))
        tiny = (se > 0) & (se < _TINY_ERROR) & layout.scientific
        cells = [[titles.get(name, name), *map(partial(cell, name), values, tiny)] for name, values in columns.items()]
        estimates, *others = cells
        for place, mark in layout.marks.items():
            others[0][place + 1] = mark
            has_interval = columns["lower"][place] < columns["upper"][place]
            if not has_interval:
                for column in others[1:]:
                    column[place + 1] = ""
        if "debiased" in columns:
            for place in np.flatnonzero(self.left_out).tolist():
                estimates[place + 1] = "left out"
        return [["parameter", *map(printable, self.names)], *cells]


def _lines_by_leaf(shapes: Mapping[str, tuple[int, ...]], columns: Mapping[str, np.ndarray]) -> list[str]:
    """A line for each array of parameters: its shape, the spread of its entries, and their median error."""
    shapes = {name: shape for name, shape in shapes.items() if math.prod(shape)}
    starts = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1]
    estimates = np.split(columns["estimate"], starts)
    statistics: dict[str, Any] = {"mean": np.mean, "sd": np.std, "least": np.min, "greatest": np.max}
    values = {title: list(map(statistic, estimates)) for title, statistic in statistics.items()}
    if "se" in columns:
        known = [se[~np.isnan(se)] for se in np.split(columns["se"], starts)]
        values["median se"] = [np.median(se) if se.size else np.nan for se in known]
    return aligned(
        [
            ["parameters", *map(printable, shapes)],
            ["shape", *(" × ".join(map(str, shape)) or "1" for shape in shapes.values())],
            *(
                [title, *(cell(title, value, 0 < abs(value) < _TINY_ERROR) for value in column)]
                for title, column in values.items()
            ),
        ]
    )


def taken_as_zero(result: Estimates) -> np.ndarray:
    """A mask of the terms that a lasso left out of a fit that was not debiased. Its covariance takes them as known."""
    return np.logical_and(result.left_out, not result.errors.is_debiased)


class Text(str):
    """A string that shows as itself at a prompt or in a notebook, without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def with_notes(lines: Sequence[str], notes: Sequence[str]) -> Text:
    """The lines as one text, followed by a blank line and the notes, if there are any."""
    if notes:
        lines = [*lines, "", *(f"Note: {printable(note)}" for note in notes)]
    return Text("\n".join(lines))


def cell(column: str, value: float, tiny: bool = False) -> str:
    """A number as it is written in the column of this name. `tiny` asks for an exponent, as decimals would hide it."""
    if math.isnan(value):
        return "-"
    if column == "p" or column.startswith("p_"):
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    if column == "z":
        return f"{value:z.2f}"
    return f"{value:.3e}" if tiny or abs(value) >= _LARGE else f"{value:z.4f}"


def aligned(columns: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with its first column aligned left and the others right."""
    widths = [max(map(_width, column)) for column in columns]
    lines = []
    for name, *cells in zip(*columns, strict=True):
        padded_name = name.ljust(len(name) + widths[0] - _width(name))
        lines.append("  ".join([padded_name, *map(str.rjust, cells, widths[1:])]).rstrip())
    return lines


def _width(text: str) -> int:
    """The columns that a text takes in a terminal. An accent takes none, and a wide East Asian character takes two."""
    if text.isascii():
        return len(text)
    letters = [letter for letter in text if not unicodedata.combining(letter)]
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)
