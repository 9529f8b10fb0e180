"""A sequence family's contact map."""

from typing import TYPE_CHECKING

import numpy as np

from ..analysis import Contacts
from ..data.container import PathLike
from ..errors import InputError
from .canvas import NEGATIVE, canvas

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
