"""A pairwise fit's edges, as a network or as a heat map. Groups share one layout and one scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..analysis.networks.node_groups import node_groups
from ..analysis.networks.weights import is_signed, pairwise
from ..errors import InputError
from ..io.writing import PathLike
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas, colors_of, label
from .layouts import edge_paths, layout
from .panels import panels, weight_matrices, weight_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FONT_SIZE = 8
_GAP = 0.34  # inches between nodes, where the figure's size allows
_SMALLEST_PANEL = 3.4  # inches, of the longer side
_LARGEST_PANEL = 13
_TITLE_HEIGHT = 0.3  # inches
_LEGEND_HEIGHT = 0.6
_PANELS_ACROSS = 3
_LONGEST_ROUND_NAME = 3  # letters; if any name is longer, the nodes are boxes
_POINTS_PER_INCH = 72


class _LineStyle(NamedTuple):
    color: Any
    width: float
    dashes: Any


def _half_sizes(texts: Sequence[str]) -> np.ndarray:
    """Half of each node's width and height, in inches, [D, 2]."""
    ems = np.array([0.35 + sum(0.34 if letter.isascii() else 0.52 for letter in text) for text in texts])
    sizes = np.column_stack([ems, np.full(len(texts), 0.9)])
    if max(map(len, texts)) <= _LONGEST_ROUND_NAME:
        sizes[:] = max(ems.max(), 0.9) + 0.2
    return sizes * _FONT_SIZE / _POINTS_PER_INCH


def _inches_per_unit(points: np.ndarray, half_sizes: np.ndarray) -> np.ndarray:
    """The scales of x and y that keep the nodes apart. They are equal, unless one range is over 4 times the other."""
    spans = np.ptp(points, axis=0)
    spans = np.where(spans > 1e-9 * spans.max(), spans, spans.max() or 1)
    stretch = np.maximum(spans.max() / spans / 4, 1)
    first, second = np.triu_indices(len(points), 1)
    distances = (abs(points[first] - points[second]) * stretch).clip(1e-9 * spans.max())
    needed = ((half_sizes[first] + half_sizes[second] + _GAP) / distances).min(axis=1).max(initial=0)
    return stretch * np.clip(needed, _SMALLEST_PANEL / spans.max(), _LARGEST_PANEL / spans.max())


def _line_style(weight: float, scale: float, signed: bool, sparseness: float) -> _LineStyle:
    """How to draw an edge. `sparseness` falls from 1 as a network gets denser, which makes its weak edges fainter."""
    from matplotlib.colors import to_rgba

    if math.isnan(weight):
        return _LineStyle(to_rgba("0.6"), 0.8, ":")
    size = min(abs(weight) / scale, 1)
    least_opacity = 0.3 * sparseness**2
    opacity = least_opacity + (1 - least_opacity) * size ** (1 / sparseness)
    color_of_sign = POSITIVE if weight > 0 else NEGATIVE
    dashes = "-" if weight > 0 else (0, (3, 1.2))
    return _LineStyle(to_rgba(color_of_sign if signed else NEUTRAL, opacity), 0.3 + 4.2 * size, dashes)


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
    fits = panels(result)
    first = next(iter(fits.values()))
    matrices, scale = weight_matrices(fits, scale, standardised)
    names = list(first.coding)
    labels = node_groups(names, groups)
    points = _points(names, positions or layout(result, groups=groups, standardised=bool(standardised)))
    texts = [label(name, 18) for name in names]
    half_sizes = _half_sizes(texts)
    inches = _inches_per_unit(points, half_sizes)

    is_drawn = ~(abs(matrices) <= cutoff)  # an edge with no estimate is drawn too
    strengths = np.nan_to_num(abs(matrices)).max(axis=0)
    pairs = sorted(np.argwhere(np.triu(is_drawn.any(axis=0), 1)).tolist(), key=lambda pair: -strengths[*pair])
    lines = [line / inches for line in edge_paths(points * inches, half_sizes, pairs)]
    margins = (half_sizes + 0.12) / inches
    extent = np.vstack([points - margins, points + margins, *lines])
    edges_per_panel = max(is_drawn.sum() / (2 * len(fits)), 1)
    sparseness = min(1.0, (4 * len(names) / edges_per_panel) ** 0.5)
    style = partial(_line_style, scale=scale, signed=is_signed(pairwise(first)), sparseness=sparseness)

    colors = colors_of(labels or ())
    node_colors = [colors[group] for group in labels] if labels else ["white"] * len(names)
    size, boxes, legend_columns = _arrange_panels(np.ptp(extent, axis=0) * inches, len(fits), list(colors))
    with canvas(size[0], size[1], path) as figure:
        figure.set_layout_engine("none")  # the curves avoid the nodes only at this exact size
        for title, matrix, box, has_edge in zip(fits, matrices, boxes, is_drawn, strict=True):
            ax = figure.add_axes(box)
            edges = [(matrix[*pair], line) for pair, line in zip(pairs, lines, strict=True) if has_edge[*pair]]
            _draw_edges(ax, edges, style)
            _draw_nodes(ax, texts, points, node_colors)
            x_limits, y_limits = np.column_stack([extent.min(axis=0), extent.max(axis=0)])
            ax.set(xlim=x_limits, ylim=y_limits)
            ax.set_axis_off()
            ax.set_title(title, loc="center")
        title = weight_name(first, standardised)
        if cutoff:
            title += f" (those under {cutoff:g} are hidden)"
        _edge_legend(figure, {weight: style(weight) for weight in _legend_weights(matrices, scale, cutoff)}, title)
        anchor = (0.5, _LEGEND_HEIGHT / size[1])
        group_legend(figure, colors, loc="lower center", bbox_to_anchor=anchor, ncols=legend_columns)
    return figure


def _points(names: Sequence[str], positions: Mapping[str, Any]) -> np.ndarray:
    """The positions of the named variables, [D, 2]."""
    for name in names:
        if np.size(positions.get(name, 0)) != 2:
            raise InputError(f"positions needs an x and a y for {name!r}.")
    return np.array([positions[name] for name in names], float)


def _arrange_panels(panel_size: np.ndarray, count: int, groups: Sequence[str]) -> tuple[np.ndarray, list[Any], int]:
    """Place `count` panels of this width and height in a grid, above the legends.

    Returns:
        The figure's size in inches, each panel's (left, bottom, width, height) as fractions of the figure, and the
        number of columns in the legend of the `groups`.
    """
    width, height = panel_size
    columns = min(count, _PANELS_ACROSS)
    rows = math.ceil(count / _PANELS_ACROSS)
    cell = np.array([max(width + 0.3, 4.6 / columns), height + _TITLE_HEIGHT])
    key_width = 0.6 + 0.08 * max((len(label(group)) for group in groups), default=0)
    legend_columns = max(int(cell[0] * columns / key_width), 1)
    legends_height = _LEGEND_HEIGHT
    if groups:
        legends_height += 0.22 * math.ceil(len(groups) / legend_columns) + 0.1
    size = cell * [columns, rows] + [0, legends_height]
    boxes = []
    for number in range(count):
        row, column = divmod(number, _PANELS_ACROSS)
        corner = cell * [column, rows - 1 - row] + [(cell[0] - width) / 2, legends_height]
        boxes.append((*corner / size, *panel_size / size))
    return size, boxes, legend_columns


def _draw_edges(ax: Any, edges: list[tuple[float, np.ndarray]], style: Callable[[float], _LineStyle]) -> None:
    """Draw edges, each a weight and the points along its line, with the strongest on top."""
    from matplotlib.collections import LineCollection

    if not edges:
        return
    weights, lines = zip(*sorted(edges, key=lambda edge: np.nan_to_num(abs(edge[0]))), strict=True)
    colors, widths, dashes = zip(*map(style, weights), strict=True)
    collection = LineCollection(lines, colors=colors, linewidths=widths, linestyles=list(dashes))
    collection.set_clip_on(False)
    ax.add_collection(collection)


def _draw_nodes(ax: Any, texts: Sequence[str], points: np.ndarray, colors: Sequence[Any]) -> None:
    is_round = max(map(len, texts)) <= _LONGEST_ROUND_NAME
    if is_round:
        diameter = 2 * _POINTS_PER_INCH * _half_sizes(texts).max()
        ax.scatter(*points.T, diameter**2, colors, edgecolors="0.25", linewidths=0.8, zorder=3, clip_on=False)
    for text, point, color in zip(texts, points, colors, strict=True):
        box = {"boxstyle": "round,pad=0.35,rounding_size=0.7", "facecolor": color, "edgecolor": "0.25", "lw": 0.8}
        ax.text(*point, text, ha="center", va="center", fontsize=_FONT_SIZE, bbox=None if is_round else box, zorder=4)


def _legend_weights(matrices: np.ndarray, scale: float, cutoff: float) -> list[float]:
    """The weights whose lines the legend shows: three positive ones, and a negative one and NaN if any are drawn."""
    strong, medium, weak = (float(f"{scale * share:.2g}") for share in (1, 0.5, 0.2))
    weights = [strong, medium, weak]
    if np.any(matrices < -cutoff):
        weights.append(-medium)
    if np.isnan(matrices).any():
        weights.append(math.nan)
    return weights


def _edge_legend(figure: "Figure", styles: Mapping[float, _LineStyle], title: str) -> None:
    from matplotlib.lines import Line2D

    keys = [
        Line2D([], [], color=style.color, linewidth=style.width, linestyle=style.dashes, solid_capstyle="butt")
        for style in styles.values()
    ]
    texts = ["no estimate" if math.isnan(weight) else f"{weight:g}".replace("-", "−") for weight in styles]
    figure.legend(keys, texts, title=title, loc="lower center", ncols=len(keys), handlelength=2.6, columnspacing=1.2)


def group_legend(figure: "Figure", colors: Mapping[str, Any], **placement: Any) -> None:
    """Add a legend of the groups' colors, if there are any groups."""
    from matplotlib.lines import Line2D

    if colors:
        marks = [Line2D([], [], ls="", marker="o", ms=9, mfc=color, mec="0.25", mew=0.8) for color in colors.values()]
        figure.legend(marks, list(map(label, colors)), handletextpad=0.2, columnspacing=1.2, **placement)


def heatmap(
    result: Any, path: PathLike | None = None, *, scale: float | None = None, standardised: bool | None = None
) -> "Figure":
    """The couplings as a matrix, in `network`'s colors. The diagonal, and any entry with no estimate, is grey."""
    from matplotlib.colors import LinearSegmentedColormap

    fits = panels(result)
    first = next(iter(fits.values()))
    matrices, scale = weight_matrices(fits, scale, standardised)
    names = [label(name, 24) for name in first.coding]
    signed = is_signed(pairwise(first))
    colors = LinearSegmentedColormap.from_list("", [NEGATIVE, "white", POSITIVE] if signed else ["white", "black"])
    lowest = -scale if signed else 0
    side = float(np.clip(2.2 + 0.13 * len(names), 4, 12))
    tick_step = math.ceil(len(names) / 80)
    columns = min(len(fits), _PANELS_ACROSS)
    rows = math.ceil(len(fits) / _PANELS_ACROSS)
    with canvas(side * columns + 0.8, side * rows, path) as figure:
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(fits))]
        for ax, title, matrix in zip(axes, fits, matrices, strict=True):
            np.fill_diagonal(matrix, np.nan)
            image = ax.imshow(matrix, colors.with_extremes(bad="0.85"), vmin=lowest, vmax=scale, interpolation="none")
            ax.set_xticks(range(0, len(names), tick_step), names[::tick_step], rotation=90, fontsize=7.5)
            ax.set_yticks(range(0, len(names), tick_step), names[::tick_step], fontsize=7.5)
            ax.tick_params(length=0)
            ax.spines[:].set(visible=True, color="0.7")
            ax.set_title(title, loc="center")
        figure.colorbar(image, ax=axes, shrink=0.6, label=weight_name(first, standardised))
    return figure
