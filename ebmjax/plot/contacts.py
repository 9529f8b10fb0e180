"""A sequence family's contact map, and the check of its draws."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis import Contacts, FamilyCheck
from ..errors import InputError
from ..io.writing import PathLike
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POSITIONS = 5000
_MOST_BINS = 40
_SET_COLORS = {"held out": NEGATIVE, "draws": POSITIVE, "family": NEUTRAL}


def contact_map(
    result: Contacts, path: PathLike | None = None, *, most: int | None = None, separation: int = 6
) -> "Figure":
    """The coupling score of each pair of columns above the diagonal, and the predicted contacts below it.

    Args:
        most: how many of the best pairs to mark as contacts, by default as many as there are columns. The area of a
            mark shows its score.
        separation: the least difference between the positions of a pair that is marked.
    """
    if not isinstance(result, Contacts):
        raise InputError(f"This draws the result of ebmjax.contacts, not a {type(result).__name__}.")
    offsets = result.positions - result.positions.min()  # on the minus strand, the positions count down
    span = offsets.max() + 1
    if span > _MOST_POSITIONS:
        raise InputError(
            f"The columns' numbers span {span:,}, and a map takes {_MOST_POSITIONS:,}. Give a focus sequence."
        )
    grid = np.full((span, span), np.nan)
    grid[np.ix_(offsets, offsets)] = result.scores
    grid[np.tril_indices(span)] = np.nan
    distant = result.to_frame(separation)
    best = distant.head(len(offsets) if most is None else most)
    ends = (result.positions.min() - 0.5, result.positions.max() + 0.5)
    top = np.max(distant.score.to_numpy() if len(distant) else result.scores, initial=1e-9)
    with canvas(6.2, 5.4, path) as figure:
        ax = figure.add_subplot()
        image = ax.imshow(grid, "Greys", vmin=0, vmax=top, extent=(*ends, *ends[::-1]), interpolation="none")
        ax.plot(ends, ends, color="0.7", linewidth=0.6)
        areas = np.clip((450 / len(grid)) ** 2, 6, 90) * (best.score.to_numpy() / top).clip(0.08, 1)
        ax.scatter(np.minimum(best.i, best.j), np.maximum(best.i, best.j), areas, NEGATIVE, linewidths=0)
        ax.spines[:].set(visible=True, color="0.7")
        title = f"Scores, and the {len(best):,} best pairs at least {separation} apart"
        if not result.converged:
            title += f" ({result.status.upper()})"
        ax.set(xlabel="position", ylabel="position", title=title)
        figure.colorbar(image, shrink=0.6, label="corrected coupling score")
    return figure


def family_check(check: FamilyCheck, path: PathLike | None = None) -> "Figure":
    """The draws' one-, two- and three-point statistics against the family's, and their distances from it."""
    if not isinstance(check, FamilyCheck):
        raise InputError(f"This draws the result of Contacts.check, not a {type(check).__name__}.")
    titles = ("Frequencies", "Connected correlations of pairs", "Connected correlations of triples")
    with canvas(8, 7.4, path) as figure:
        *scatter_axes, distance_axes = figure.subplots(2, 2).ravel()
        for ax, title, order in zip(scatter_axes, titles, check.statistics, strict=True):
            _draw_statistics(ax, check, order, title)
        _draw_distances(distance_axes, check)
    return figure


def _draw_statistics(ax: Any, check: FamilyCheck, order: str, title: str) -> None:
    """Plot the other sequences' statistics of one order, such as `two-point`, against the family's."""
    values = check.statistics[order]
    style = {"alpha": 0.4, "linewidths": 0, "rasterized": True}
    for name in ("held out", "draws"):
        if name in values:
            legend = f"{name}, r = {check.correlations[order][name]:.3f}"
            ax.scatter(values["family"], values[name], 4, _SET_COLORS[name], label=legend, **style)
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.6)
    ax.set(title=title, xlabel="in the family", ylabel="in the other sequences")
    ax.locator_params(nbins=6)
    ax.legend(markerscale=3, loc="upper left")


def _draw_distances(ax: Any, check: FamilyCheck) -> None:
    """Draw a histogram for each set of sequences, of their distances from the nearest natural sequence."""
    # Distances are multiples of one column's share. Each bin must hold as many multiples, or the histogram is jagged.
    levels = np.unique(np.concatenate(list(check.distances.values())))
    step = np.diff(levels).min(initial=1)
    width = step * np.ceil(levels[-1] / step / _MOST_BINS + 1e-9)
    bins = np.arange(-step / 2, levels[-1] + width, width)
    for name, distances in check.distances.items():
        shares = check.weights[name] / check.weights[name].sum()
        ax.hist(distances, bins, weights=shares, histtype="step", color=_SET_COLORS[name], label=name)
    ax.set(title="Distance to the nearest natural sequence", xlabel="share of columns", ylabel="share of sequences")
    ax.legend()
