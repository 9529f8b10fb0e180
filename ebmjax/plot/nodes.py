"""The plot of how central each variable is in a network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import analysis
from ..analysis.networks.node_groups import node_groups
from ..analysis.networks.weights import is_signed, pairwise, scale_warnings
from ..data.roles import as_list
from ..errors import InputError, unknown, warn
from ..io.writing import PathLike
from .canvas import POSITIVE, canvas, colors_of, label
from .networks import group_legend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 400


def centrality(
    result: Any,
    path: PathLike | None = None,
    *,
    measures: Sequence[str] | None = None,
    groups: Any = None,
    standardised: bool | None = None,
) -> "Figure":
    """A panel for each measure of centrality, with the variables sorted by the first measure.

    Args:
        result: a fit, or its `Bootstrap`, which adds 95% intervals.
        measures: columns of `ebmjax.centrality`. By default strength, expected influence and any bridge strength.
        groups, standardised: as for `ebmjax.centrality`.
    """
    bootstrap = result if isinstance(result, analysis.Bootstrap) else None
    fit: Any = result if bootstrap is None else bootstrap.fit
    options = {"standardised": bool(standardised), "groups": groups}
    frame = analysis.centrality(fit, **options)
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so its centralities mean nothing. See its notes.")
    if len(frame) > _MOST_ROWS:
        raise InputError(f"The figure would have {len(frame):,} rows, and the limit is {_MOST_ROWS}. Export them.")
    for message in scale_warnings(fit, standardised):
        warn(message)
    default_measures = ["strength"]
    if is_signed(pairwise(fit)):
        default_measures.append("expected_influence")
    if groups is not None:
        default_measures.append("bridge_strength")
    shown = as_list(measures) or default_measures
    for measure in set(shown) - set(frame):
        raise unknown("measure", measure, frame)
    order = np.argsort(frame[shown[0]].to_numpy())
    rows = np.arange(len(frame))
    labels = node_groups(list(frame.index), groups)
    colors = colors_of(labels or ())
    legend_height = 0.3 if colors else 0
    with canvas(1.4 + 2.2 * len(shown), 1.3 + 0.17 * len(frame) + legend_height, path) as figure:
        for ax, measure in zip(figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True):
            ax.axvline(0, color="0.5", linewidth=0.8)
            if bootstrap is not None:
                ax.hlines(rows, *bootstrap.of(measure, **options).conf_int()[order].T, color="0.35", linewidth=1)
            faces = [colors[labels[node]] for node in order] if labels else POSITIVE
            ax.scatter(frame[measure].to_numpy()[order], rows, 30, faces, edgecolors="0.25", linewidths=0.6, zorder=3)
            ax.set_yticks(rows, [label(name) for name in frame.index[order]], fontsize=8)
            ax.set(title=measure.replace("_", " ").capitalize(), ylim=(-0.8, len(rows) - 0.2))
            ax.tick_params(axis="y", length=0)
            ax.grid(axis="y", color="0.93")
        title = "Centrality from standardised edges" if standardised else "Centrality"
        if bootstrap is not None:
            title += ", with 95% bootstrap intervals"
        figure.suptitle(title, fontsize=10)
        group_legend(figure, colors, loc="outside lower center", ncols=min(len(colors), 2 * len(shown)))
    return figure
