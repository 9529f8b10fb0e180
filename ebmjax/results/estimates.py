"""Named estimates with a covariance: intervals, a DataFrame and a printed table."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from ..errors import InputError, printable
from ..inference.known import StandardErrors
from ..inference.reference import Reference

if TYPE_CHECKING:
    import pandas as pd

AnyEstimates = TypeVar("AnyEstimates", bound="Estimates")


class Text(str):
    """A string that shows as itself at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def read_only(array: Any) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def check_level(level: float) -> None:
    if not 0.5 <= level < 1:
        raise InputError(f"level is the coverage, at least 0.5 and below 1, such as 0.95; got {level!r}.")


class Result:
    """An object whose attributes and arrays cannot be changed."""

    def __init__(self, **attributes: Any) -> None:
        self.__setstate__(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update({name: read_only(v) if isinstance(v, np.ndarray) else v for name, v in attributes.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A result cannot be changed, so {name!r} cannot be set.")


class Section(NamedTuple):
    """A part of a long summary: the `places` of its parameters in order, and a line to follow them.

    With `labels` for its rows and columns, `places` is a matrix, padded with −1.
    """

    title: str
    places: np.ndarray
    footer: str = ""
    labels: tuple[Sequence[str], Sequence[str]] | None = None


class Estimates(Result):
    """Immutable, flat and aligned: `names`, `theta`, `se` and `cov`.

    A standard error is NaN where none can be trusted, and 0 for a fixed parameter. After a lasso, the errors, p-values
    and intervals are those of `debiased`.
    """

    theta: np.ndarray
    notes: tuple[str, ...]
    left_out: Any = False  # which parameters a lasso set to zero
    errors: StandardErrors
    _names: tuple[str, ...]
    _heading: tuple[str, ...]
    _scientific: Any = True  # whether a parameter on a tiny scale is printed with an exponent

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self._heading[0])}>"

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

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
        return read_only(np.where(np.isnan(self.se), np.nan, interval_centres(self)))

    @property
    def reference(self) -> Reference:
        """The scaled t distribution behind each p-value and interval, computed on first use."""
        return Reference(*map(read_only, self.errors.reference))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals from the `reference` distribution, [P, 2]."""
        check_level(level)
        return self.reference.interval(self.debiased, self.se, level)

    def _columns(self, level: float, se: bool) -> dict[str, np.ndarray]:
        if not se:
            return {"estimate": self.theta}
        lower, upper = self.conf_int(level).T
        z = self.debiased / np.where(self.se > 0, self.se, np.nan)
        estimates = {"estimate": self.theta} | ({"debiased": self.debiased} if self.errors.is_debiased else {})
        return estimates | {"se": self.se, "z": z, "p": self.reference.p(z), "lower": lower, "upper": upper}

    def to_frame(self, level: float = 0.95, *, se: bool = True) -> "pd.DataFrame":
        """A row per parameter, indexed by name: `estimate`, `se`, `z`, two-sided `p`, `lower` and `upper`.

        After a lasso, `debiased` follows `estimate`.
        """
        import pandas as pd

        return pd.DataFrame(self._columns(level, se), index=pd.Index(self.names, name="name"))

    def _marks(self) -> Iterator[tuple[int, str]]:
        """The parameters that show a word in place of an error."""
        yield from ((int(i), "fixed") for i in np.flatnonzero(self.se == 0))
        yield from ((int(i), "left out") for i in np.flatnonzero(taken_as_zero(self)))

    def _sections(self) -> Iterator[Section]:
        """The parts of its summary, if one list of all the parameters would be hard to read."""
        yield from ()

    def _checked(self) -> Self:
        return self

    def summary(self, level: float = 0.95, *, se: bool | None = None, notes: bool = True, full: bool = False) -> str:
        """The result as text. A costly covariance is left out, unless it is known already or `se` is True.

        A large network leads with its notes and its edges, and tables of fields or probabilities are matrices. `full`
        lists every parameter with its interval instead.
        """
        columns = self._columns(level, self.errors.ready if se is None else se)
        remarks = list(self.notes) if notes else []
        if notes and se is None and "se" not in columns:
            remarks.append("Standard errors have not been computed: use .se or summary(se=True).")
        heading, cells = list(map(printable, self._heading)), self._as_text(columns, level)
        if full or not (sections := list(self._sections())):
            return with_notes([*heading, "", *aligned(cells)], remarks)
        lines: list[str] = [with_notes(heading, remarks)]
        for title, places, footer, labels in sections:
            if labels is None or level != 0.95:
                rows = [0, *(places[places >= 0] + 1)]
                table = aligned([[column[row] for row in rows] for column in cells]) if places.size else []
            else:
                # A debiased estimate's error would mislead beside the lasso's own estimate.
                shown = {"estimate": self.theta} if "debiased" in columns else columns
                table = self._matrix(shown, places, *labels)
                title += ", with standard errors in brackets" * ("se" in shown)
            lines += ["", printable(title), *table, *[footer] * bool(footer)]
        return Text("\n".join(lines))

    def _matrix(
        self, columns: dict[str, np.ndarray], places: np.ndarray, rows: Sequence[str], titles: Sequence[str]
    ) -> list[str]:
        marks = dict(self._marks()) if "se" in columns else {}

        def entry(place: int) -> str:
            if place < 0:
                return ""
            if "se" not in columns:
                return f"{self.theta[place]:z.3f}"
            error = marks.get(place, f"{columns['se'][place]:.3f}".replace("nan", "-"))
            return f"{self.theta[place]:z.3f} ({error})"

        entries = ([printable(title), *map(entry, own)] for title, own in zip(titles, places.T.tolist(), strict=True))
        return aligned([["", *map(printable, rows)], *entries])

    def _as_text(self, columns: dict[str, np.ndarray], level: float) -> list[list[str]]:
        """The columns as text, each under its title."""
        titles = {"lower": f"{50 - 50 * level:g}%", "upper": f"{50 + 50 * level:g}%"}
        # Four decimals would hide a parameter whose whole scale is smaller.
        scale = np.nan_to_num(columns.get("se", np.maximum(abs(self.theta), 1)), nan=1)
        tiny = (scale > 0) & (scale < 1e-3) & self._scientific
        cells = [[titles.get(name, name), *map(partial(cell, name), values, tiny)] for name, values in columns.items()]
        for i, mark in self._marks() if "se" in columns else ():
            has_interval = columns["lower"][i] < columns["upper"][i]
            for number, column in enumerate(cells[1:2] if has_interval else cells[1:]):
                column[i + 1] = "" if number else mark
        if "debiased" in columns:
            for place in np.flatnonzero(self.left_out):
                cells[0][place + 1] = "left out"
        return [["parameter", *map(printable, self.names)], *cells]


def with_notes(lines: Sequence[str], notes: Sequence[str]) -> Text:
    return Text("\n".join([*lines, *[""] * bool(notes), *(f"Note: {printable(note)}" for note in notes)]))


def cell(column: str, value: float, tiny: bool = False) -> str:
    if math.isnan(value):
        return "-"
    if column == "p" or column.startswith("p_"):
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    if column == "z":
        return f"{value:z.2f}"
    return f"{value:.3e}" if tiny or abs(value) >= 1e6 else f"{value:z.4f}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def aligned(columns: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column set left and the others right."""
    widths = [max(map(_width, column)) for column in columns]
    return [
        "  ".join([name + " " * (widths[0] - _width(name)), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in zip(*columns, strict=True)
    ]


def interval_centres(result: Estimates) -> np.ndarray:
    """The estimates that its covariance belongs to. Unlike `debiased` they are never NaN, and need no covariance."""
    return result.theta + result.errors.shift


def taken_as_zero(result: Estimates) -> np.ndarray:
    """Which terms a lasso left out and the covariance takes as known, as in a saved fit that was not debiased."""
    return np.logical_and(result.left_out, not result.errors.is_debiased)


def has_errors(result: Estimates) -> bool:
    """Whether the result's standard errors are known already, or are cheap."""
    return result.errors.ready


def heading_of(result: Estimates) -> tuple[str, ...]:
    """The lines that lead its summary: what it is, its size, and then any details."""
    return result._heading


def columns_of(result: Estimates, level: float, se: bool) -> dict[str, np.ndarray]:
    """The columns of its table, as `to_frame` has them."""
    return result._columns(level, se)


def has_sections(result: Estimates) -> bool:
    """Whether its summary comes in parts, and leads with its notes."""
    return any(result._sections())


def with_late_verdict(result: AnyEstimates) -> AnyEstimates:
    """The result with its Hessian formed, and the status and notes that this gives."""
    return result._checked()


def uncertainty_of(result: Estimates) -> Any:
    return result.errors
