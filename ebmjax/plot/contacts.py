"""A sequence family's contact map, and the check of its draws."""

from typing import TYPE_CHECKING

import numpy as np

from ..analysis import Contacts, FamilyCheck
from ..errors import InputError
from ..io.container import PathLike
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def contact_map(
    result: Contacts, path: PathLike | None = None, *, most: int | None = None, separation: int = 6
) -> "Figure":
    """Above the diagonal, every pair's score. Below it, the `most` (or L) best at that `separation`, sized by it."""
    if not isinstance(result, Contacts):
        raise InputError(f"This draws the result of ebmjax.contacts, not a {type(result).__name__}.")
    at = result.positions - result.positions.min()  # on the minus strand, the numbers count down
    if at.max() >= 5000:
        raise InputError(f"The columns' numbers span {at.max() + 1:,}, and a map takes 5,000. Give a focus sequence.")
    grid, distant = np.full((at.max() + 1,) * 2, np.nan), result.to_frame(separation)
    grid[np.ix_(at, at)] = result.scores
    grid[np.tril_indices(len(grid))] = np.nan
    best, ends = (
        distant.head(len(at) if most is None else most),
        (result.positions.min() - 0.5, result.positions.max() + 0.5),
    )
    top = np.max(distant.score.to_numpy() if len(distant) else result.scores, initial=1e-9)
    with canvas(6.2, 5.4, path) as figure:
        ax = figure.add_subplot()
        image = ax.imshow(grid, "Greys", vmin=0, vmax=top, extent=(*ends, *ends[::-1]), interpolation="none")
        ax.plot(ends, ends, color="0.7", linewidth=0.6)
        areas = np.clip((450 / len(grid)) ** 2, 6, 90) * (best.score.to_numpy() / top).clip(0.08, 1)
        ax.scatter(np.minimum(best.i, best.j), np.maximum(best.i, best.j), areas, NEGATIVE, linewidths=0)
        ax.spines[:].set(visible=True, color="0.7")
        title = f"Scores, and the {len(best):,} best pairs at least {separation} apart"
        ax.set(
            xlabel="position", ylabel="position", title=title + f" ({result.status.upper()})" * (not result.converged)
        )
        figure.colorbar(image, shrink=0.6, label="corrected coupling score")
    return figure


def family_check(check: FamilyCheck, path: PathLike | None = None) -> "Figure":
    """The draws' one-, two- and three-point statistics against the family's, and their distances from it."""
    if not isinstance(check, FamilyCheck):
        raise InputError(f"This draws the result of Contacts.check, not a {type(check).__name__}.")
    colours = {"held out": NEGATIVE, "draws": POSITIVE, "family": NEUTRAL}
    titles = ("Frequencies", "Connected correlations of pairs", "Connected correlations of triples")
    with canvas(8, 7.4, path) as figure:
        *panels, last = figure.subplots(2, 2).ravel()
        for ax, title, (order, values) in zip(panels, titles, check.statistics.items(), strict=True):
            for name in (name for name in ("held out", "draws") if name in values):
                legend = f"{name}, r = {check.correlations[order][name]:.3f}"
                ax.scatter(
                    values["family"],
                    values[name],
                    4,
                    colours[name],
                    alpha=0.4,
                    linewidths=0,
                    label=legend,
                    rasterized=True,
                )
            ax.axline((0, 0), slope=1, color="0.6", linewidth=0.6)
            ax.set(title=title, xlabel="in the family", ylabel="in the other sequences")
            ax.locator_params(nbins=6)
            ax.legend(markerscale=3, loc="upper left")
        levels = np.unique(np.concatenate(list(check.distances.values())))
        step = np.diff(levels).min(initial=1)  # one column, unless no two distances are so close
        width = step * np.ceil(levels[-1] / step / 40 + 1e-9)
        bins = np.arange(-step / 2, levels[-1] + width, width)
        for name, distances in check.distances.items():
            shares = check.weights[name] / check.weights[name].sum()
            last.hist(distances, bins, weights=shares, histtype="step", color=colours[name], label=name)
        last.set(
            title="Distance to the nearest natural sequence", xlabel="share of columns", ylabel="share of sequences"
        )
        last.legend()
    return figure
