"""The profiles of latent classes or of an HMM's states."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.container import PathLike
from ..errors import InputError, printable
from ..latent import ClassFit, HMMFit
from ..latent.parameters import parameters
from .canvas import canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 400


def profiles(result: Any, path: PathLike | None = None) -> "Figure":
    """Each class's probability of each answer, or each HMM state's of each symbol, with 95% intervals where known.

    A column with two levels shows its second alone.
    """
    if not isinstance(result, ClassFit | HMMFit):
        raise InputError(f"profiles draws the result of fit_classes or fit_hmm, not a {type(result).__name__}.")
    index = parameters(result.graph).index
    if isinstance(result, HMMFit):
        groups = [[(str(symbol), index["x1"][:, a]) for a, symbol in enumerate(result.symbols)]]
        titles = [f"state {h} (stays {p:.0%})" for h, p in enumerate(result.transition.diagonal())]
    else:
        groups = [
            [(f"{item} = {level}", index[item][:, a]) for a, level in enumerate(levels)][len(levels) == 2 :]
            for item, levels in result.coding.items()
        ]
        titles = [f"class {h} ({share:.0%})" for h, share in enumerate(result.shares)]
    labels, cells = zip(*(row for group in groups for row in group), strict=True)
    if len(labels) > _MOST_ROWS:
        raise InputError(f"The figure would have {len(labels):,} rows, and the limit is {_MOST_ROWS}. Use to_frame().")
    bounds = result.conf_int() if result._uncertainty.ready else np.full((len(result.theta), 2), np.nan)
    k, place = len(titles), np.arange(len(labels))
    with canvas(7.5, max(1.2 + len(labels) * min(0.2 + 0.05 * k, 0.6), 0.8 + 0.25 * k), path) as figure:
        ax = figure.add_subplot()
        for h, own in enumerate(np.transpose(cells)):
            y, color = place + 0.7 * ((h + 0.5) / k - 0.5), f"C{h % 10}"
            ax.hlines(
                y, *np.where(np.isnan(bounds[own]), result.theta[own, None], bounds[own]).T, color=color, linewidth=1.2
            )
            ax.plot(
                result.theta[own], y, "osD^vP*X<>h"[h % 11], color=color, markersize=5, label=titles[h], clip_on=False
            )
        ends = np.cumsum([0, *map(len, groups)]) if len(groups) > 1 else np.arange(len(labels) + 1)
        for top, bottom in zip(ends[::2], ends[1::2], strict=False):
            ax.axhspan(top - 0.5, bottom - 0.5, color="0.94", zorder=0)
        ax.set_yticks(place, [printable(label)[:50] for label in labels])
        ax.set(xlim=(-0.02, 1.02), ylim=(len(labels) - 0.5, -0.5), xlabel="probability")
        ax.set_title(printable(result._heading[0]), loc="left")
        figure.legend(loc="outside right upper", frameon=False)
    return figure
