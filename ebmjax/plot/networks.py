"""A pairwise fit's edges, as a network or as a heat map. Groups share one layout and one scale."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis.network import is_signed, pairwise
from ..analysis.nodes import node_groups
from ..errors import InputError
from ..io.container import PathLike
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas, colors_of, label
from .layouts import layout, routes
from .panels import panels, weight_matrices, weight_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FONT_SIZE = 8
_GAP = 0.34  # inches between nodes, where the figure's size allows
_SMALLEST, _LARGEST = 3.4, 13  # inches, of a panel's longer side
_TITLE, _LEGEND = 0.3, 0.6  # inches
_SHORT = 3  # letters in a name that gets a round node


def _half_sizes(texts: Sequence[str]) -> np.ndarray:
    """Half of each node's width and height, in inches, [D, 2]."""
    ems = np.array([0.35 + sum(0.34 if letter.isascii() else 0.52 for letter in text) for text in texts])
    sizes = np.column_stack([ems, np.full(len(texts), 0.9)])
    if max(map(len, texts)) <= _SHORT:
        sizes[:] = max(ems.max(), 0.9) + 0.2
    return sizes * _FONT_SIZE / 72


def _inches_per_unit(points: np.ndarray, half_sizes: np.ndarray) -> np.ndarray:
    """The scale of each axis that keeps the nodes apart. Both are equal, unless the positions' units differ widely."""
    spans = np.ptp(points, axis=0)
    spans = np.where(spans > 1e-9 * spans.max(), spans, spans.max() or 1)
    stretch = np.maximum(spans.max() / spans / 4, 1)
    first, second = np.triu_indices(len(points), 1)
    distances = (abs(points[first] - points[second]) * stretch).clip(1e-9 * spans.max())
    needed = ((half_sizes[first] + half_sizes[second] + _GAP) / distances).min(axis=1).max(initial=0)
    return stretch * np.clip(needed, _SMALLEST / spans.max(), _LARGEST / spans.max())


def _line_style(weight: float, scale: float, signed: bool, crowd: float) -> tuple[Any, float, Any]:
    """An edge's color, width and dashes. The smaller `crowd` is, the fainter are the weak ones."""
    from matplotlib.colors import to_rgba

    if math.isnan(weight):
        return to_rgba("0.6"), 0.8, ":"
    size, faintest = min(abs(weight) / scale, 1), 0.3 * crowd**2
    color = NEUTRAL if not signed else POSITIVE if weight > 0 else NEGATIVE
    dashes = "-" if weight > 0 else (0, (3, 1.2))
    return to_rgba(color, faintest + (1 - faintest) * size ** (1 / crowd)), 0.3 + 4.2 * size, dashes


def network(
    result: Any,
    path: PathLike | None = None,
    *,
    positions: Mapping[str, Any] | None = None,
    scale: float | None = None,
    cutoff: float = 0,
    groups: Any = None,
    standardised: bool | None = None,
) -> "Figure":
    """The signed network: positive edges blue, negative ones red and dashed, and each as wide as it is strong.

    An edge curves around any other node in its way.

    Args:
        result: a fit, a `GroupComparison`, or a mapping from titles to fits.
        positions: each variable's x and y, by default from `layout`.
        scale: the weight that is drawn widest, by default the largest. With `positions`, it matches separate figures.
        cutoff: weaker edges are not drawn.
        groups, standardised: as for `centrality`. The groups color the nodes.
    """
    from matplotlib.collections import LineCollection

    fits = panels(result)
    (matrices, scale), first = weight_matrices(fits, scale, standardised), next(iter(fits.values()))
    names, labels = list(first.coding), node_groups(list(first.coding), groups)
    positions = positions or layout(result, groups=groups, standardised=bool(standardised))
    if lacking := [name for name in names if np.size(positions.get(name, 0)) != 2]:
        raise InputError(f"positions needs an x and a y for {lacking[0]!r}.")
    points, texts = np.array([positions[name] for name in names], float), [label(name, 18) for name in names]
    half_sizes = _half_sizes(texts)
    inches = _inches_per_unit(points, half_sizes)

    is_drawn, sizes = ~(abs(matrices) <= cutoff), np.nan_to_num(abs(matrices))
    pairs = sorted(np.argwhere(np.triu(is_drawn.any(axis=0), 1)).tolist(), key=lambda pair: -sizes[:, *pair].max())
    lines = [line / inches for line in routes(points * inches, half_sizes, pairs)]
    margins = (half_sizes + 0.12) / inches
    extent = np.vstack([points - margins, points + margins, *lines])
    crowd = min(1.0, (4 * len(names) / max(is_drawn.sum() / (2 * len(fits)), 1)) ** 0.5)
    style = partial(_line_style, scale=scale, signed=is_signed(pairwise(first)), crowd=crowd)

    colors = colors_of(labels or ())
    (width, height), columns, rows = np.ptp(extent, axis=0) * inches, min(len(fits), 3), math.ceil(len(fits) / 3)
    cell = np.array([max(width + 0.3, 4.6 / columns), height + _TITLE])
    keys_across = max(int(cell[0] * columns / (0.6 + 0.08 * max(map(len, map(label, colors)), default=0))), 1)
    legends = _LEGEND + 0.22 * math.ceil(len(colors) / keys_across) + 0.1 * bool(colors)
    whole = cell * [columns, rows] + [0, legends]
    with canvas(whole[0], whole[1], path) as figure:
        figure.set_layout_engine("none")  # the routes hold only at this exact size
        for number, (title, matrix) in enumerate(zip(fits, matrices, strict=True)):
            corner = cell * [number % 3, rows - 1 - number // 3] + [(cell[0] - width) / 2, legends]
            ax = figure.add_axes((*corner / whole, width / whole[0], height / whole[1]))
            own = [k for k, pair in enumerate(pairs) if is_drawn[number, *pair]]
            own.sort(key=lambda k: sizes[number, *pairs[k]])
            if own:
                tints, widths, dashes = zip(*(style(matrix[*pairs[k]]) for k in own), strict=True)
                edges = LineCollection(
                    [lines[k] for k in own], colors=tints, linewidths=widths, linestyles=list(dashes)
                )
                edges.set_clip_on(False)
                ax.add_collection(edges)
            _draw_nodes(ax, texts, points, [colors[own] for own in labels] if labels else ["white"] * len(names))
            (left, bottom), (right, top) = extent.min(axis=0), extent.max(axis=0)
            ax.set(xlim=(left, right), ylim=(bottom, top))
            ax.set_axis_off()
            ax.set_title(title, loc="center")
        title = weight_name(first, standardised) + f" (those under {cutoff:g} are hidden)" * bool(cutoff)
        steps = [float(f"{scale * share:.2g}") for share in (1, 0.5, 0.2)]
        shown = steps + [-steps[1]] * bool(np.any(matrices < -cutoff)) + [math.nan] * bool(np.isnan(matrices).any())
        _edge_legend(figure, {weight: style(weight) for weight in shown}, title)
        group_legend(figure, colors, loc="lower center", bbox_to_anchor=(0.5, _LEGEND / whole[1]), ncols=keys_across)
    return figure


def _draw_nodes(ax: Any, texts: Sequence[str], points: np.ndarray, colors: Sequence[Any]) -> None:
    is_round = max(map(len, texts)) <= _SHORT
    if is_round:
        diameter = 2 * 72 * _half_sizes(texts).max()
        ax.scatter(*points.T, diameter**2, colors, edgecolors="0.25", linewidths=0.8, zorder=3, clip_on=False)
    for text, point, color in zip(texts, points, colors, strict=True):
        box = {"boxstyle": "round,pad=0.35,rounding_size=0.7", "facecolor": color, "edgecolor": "0.25", "lw": 0.8}
        ax.text(*point, text, ha="center", va="center", fontsize=_FONT_SIZE, bbox=None if is_round else box, zorder=4)


def _edge_legend(figure: "Figure", styles: Mapping[float, Any], title: str) -> None:
    from matplotlib.lines import Line2D

    keys = [Line2D([], [], color=c, linewidth=w, linestyle=d, solid_capstyle="butt") for c, w, d in styles.values()]
    texts = ["no estimate" if math.isnan(weight) else f"{weight:g}".replace("-", "−") for weight in styles]
    figure.legend(keys, texts, title=title, loc="lower center", ncols=len(keys), handlelength=2.6, columnspacing=1.2)


def group_legend(figure: "Figure", colors: Mapping[str, Any], **place: Any) -> None:
    from matplotlib.lines import Line2D

    if colors:
        marks = [Line2D([], [], ls="", marker="o", ms=9, mfc=own, mec="0.25", mew=0.8) for own in colors.values()]
        figure.legend(marks, list(map(label, colors)), handletextpad=0.2, columnspacing=1.2, **place)


def _grid(figure: "Figure", count: int) -> list[Any]:
    return [figure.add_subplot(math.ceil(count / 3), min(count, 3), i + 1) for i in range(count)]


def heatmap(
    result: Any, path: PathLike | None = None, *, scale: float | None = None, standardised: bool | None = None
) -> "Figure":
    """The couplings as a matrix, in `network`'s colors. The diagonal, and any entry with no estimate, is grey."""
    from matplotlib.colors import LinearSegmentedColormap

    fits = panels(result)
    (matrices, scale), first = weight_matrices(fits, scale, standardised), next(iter(fits.values()))
    names, signed = [label(name, 24) for name in first.coding], is_signed(pairwise(first))
    colors = LinearSegmentedColormap.from_list("", [NEGATIVE, "white", POSITIVE] if signed else ["white", "black"])
    side, every = float(np.clip(2.2 + 0.13 * len(names), 4, 12)), math.ceil(len(names) / 80)
    with canvas(side * min(len(fits), 3) + 0.8, side * math.ceil(len(fits) / 3), path) as figure:
        axes = _grid(figure, len(fits))
        for ax, title, matrix in zip(axes, fits, matrices, strict=True):
            np.fill_diagonal(matrix, np.nan)
            image = ax.imshow(
                matrix, colors.with_extremes(bad="0.85"), vmin=-scale * signed, vmax=scale, interpolation="none"
            )
            ax.set_xticks(range(0, len(names), every), names[::every], rotation=90, fontsize=7.5)
            ax.set_yticks(range(0, len(names), every), names[::every], fontsize=7.5)
            ax.tick_params(length=0)
            ax.spines[:].set(visible=True, color="0.7")
            ax.set_title(title, loc="center")
        figure.colorbar(image, ax=axes, shrink=0.6, label=weight_name(first, standardised))
    return figure
