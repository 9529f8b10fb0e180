"""A pairwise fit's edges, as a network or as a heat map. Groups share one layout and one scale."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis import GroupComparison
from ..analysis.network import is_signed, pairwise, weight_matrix
from ..data.container import PathLike
from ..engine.host import as_seed
from ..errors import InputError
from ..fitting import Fit
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NODES = 500
_ON_A_CIRCLE = 10  # up to this many variables, so that no edge passes behind one


def panels(result: Any) -> dict[str, Fit]:
    """The fits to draw, by title."""
    if isinstance(result, GroupComparison):
        result = {f"{title} (n = {fit.n:,.10g})": fit for title, fit in result._titled.items()}
    fits = result if isinstance(result, Mapping) and result else {"": result}
    if len({(tuple(fit.coding), is_signed(model)) for fit in fits.values() if (model := pairwise(fit))}) > 1:
        raise InputError(
            "Fits in one figure must have the same columns, in the same order, and the same kind of model."
        )
    if (count := len(next(iter(fits.values())).coding)) > _MOST_NODES:
        raise InputError(
            f"The figure would have {count:,} variables, and the limit is {_MOST_NODES}. Export it instead."
        )
    return {label(name) + f" {fit.status.upper()}" * (not fit.converged): fit for name, fit in fits.items()}


def _matrices(fits: dict[str, Fit], scale: float | None) -> tuple[np.ndarray, float]:
    """The weights [fits, D, D], with NaN where a failed fit's value is arbitrary, and the largest of the rest."""
    matrices = []
    for fit in fits.values():
        arbitrary = False if fit.converged else (not fit._uncertainty.ready or np.isnan(fit.se)) & ~fit.left_out
        matrices.append(weight_matrix(pairwise(fit), np.where(arbitrary, np.nan, fit.theta)))
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale is the weight that is drawn strongest, and must be positive; got {scale!r}.")
    return np.array(matrices), scale or float(np.nan_to_num(np.abs(matrices)).max()) or 1.0


def layout(result: Any, seed: int = 0) -> dict[str, tuple[float, float]]:
    """A position within ±1 for each variable, with strongly coupled ones close and none overlapping."""
    import networkx as nx

    fits = panels(result)
    matrices, scale = _matrices(fits, None)
    pull = (np.nan_to_num(matrices).clip(0) + np.nan_to_num(abs(matrices))).mean(axis=0) / (2 * scale)
    count = len(pull)
    # A faint pull between all pairs keeps isolated variables from drifting off.
    graph = nx.from_numpy_array((pull**2 + 0.05 / count) * (1 - np.eye(count)))
    points = np.array(list(nx.spring_layout(graph, seed=as_seed(seed), iterations=300).values()))
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T if count > 2 else points
    points /= abs(points).max(axis=0).clip(1e-9)
    if count <= _ON_A_CIRCLE:
        angles = 2 * np.pi / count * np.argsort(np.argsort(np.arctan2(points[:, 1], points[:, 0])))
        points = -np.column_stack([np.cos(angles), np.sin(angles)])
    spacing = 1.65 / math.sqrt(count + 2)
    for _ in range(150):
        gaps = points[:, None] - points
        distance = np.linalg.norm(gaps, axis=-1, keepdims=True).clip(1e-9)
        points = (points + 0.3 * (gaps / distance * (spacing - distance).clip(0)).sum(axis=1)).clip(-1, 1)
    return {name: (x, y) for name, (x, y) in zip(next(iter(fits.values())).coding, points.tolist(), strict=True)}


def _grid(figure: "Figure", count: int) -> list[Any]:
    return [figure.add_subplot(math.ceil(count / 3), min(count, 3), i + 1) for i in range(count)]


def network(
    result: Any,
    path: PathLike | None = None,
    *,
    positions: Mapping[str, Any] | None = None,
    scale: float | None = None,
    cutoff: float = 0,
) -> "Figure":
    """The signed network: positive edges blue, negative ones red and dashed, and each as wide as it is strong.

    Args:
        result: a fit, a `GroupComparison`, or a mapping from titles to fits.
        positions: each variable's x and y, by default from `layout`.
        scale: the weight that is drawn widest, by default the largest. With `positions`, it matches separate figures.
        cutoff: weaker edges are not drawn.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.colors import to_rgba
    from matplotlib.lines import Line2D

    fits = panels(result)
    (matrices, scale), first = _matrices(fits, scale), next(iter(fits.values()))
    names, signed, positions = list(first.coding), is_signed(pairwise(first)), positions or layout(result)
    if lacking := [name for name in names if np.size(positions.get(name, 0)) != 2]:
        raise InputError(f"positions needs an x and a y for {lacking[0]!r}.")
    points = np.array([positions[name] for name in names], float)
    side = float(np.clip(1.25 * math.sqrt(len(names)), 4, 14))
    crowd = min(1.0, (4 * len(names) / max(np.sum(abs(matrices) > cutoff) / (2 * len(fits)), 1)) ** 0.5)

    def style(weight: float) -> tuple[Any, float, Any]:
        if math.isnan(weight):
            return to_rgba("0.6"), 0.8, ":"
        size = min(abs(weight) / scale, 1)
        color = NEUTRAL if not signed else POSITIVE if weight > 0 else NEGATIVE
        return (
            to_rgba(color, 0.3 * crowd**2 + (1 - 0.3 * crowd**2) * size ** (1 / crowd)),
            0.3 + 4.2 * size,
            "-" if weight > 0 else (0, (3, 1.2)),
        )

    with canvas(side * min(len(fits), 3), side * math.ceil(len(fits) / 3) + 0.5, path) as figure:
        for ax, title, matrix in zip(_grid(figure, len(fits)), fits, matrices, strict=True):
            pairs = sorted(
                np.argwhere(np.triu(~(abs(matrix) <= cutoff), 1)).tolist(), key=lambda p: np.nan_to_num(abs(matrix[*p]))
            )
            if pairs:
                colors, widths, dashes = zip(*(style(matrix[*pair]) for pair in pairs), strict=True)
                ax.add_collection(
                    LineCollection(list(points[pairs]), colors=colors, linewidths=widths, linestyles=list(dashes))
                )
            box = {
                "boxstyle": "round,pad=0.35,rounding_size=0.7",
                "facecolor": "white",
                "edgecolor": "0.25",
                "linewidth": 0.8,
            }
            for name, point in zip(names, points, strict=True):
                ax.text(*point, label(name, 18), ha="center", va="center", fontsize=8, bbox=box, zorder=3)
            ax.update_datalim(points)
            ax.margins(0.05 + 0.045 * max(len(label(name, 18)) for name in names) / side, 0.05)
            ax.set_axis_off()
            ax.set_title(title, loc="center")
        steps = [float(f"{scale * share:.2g}") for share in (1, 0.5, 0.2)]
        shown = steps + [-steps[1]] * bool(np.any(matrices < -cutoff)) + [math.nan] * bool(np.isnan(matrices).any())
        keys = [
            Line2D([], [], color=c, linewidth=w, linestyle=d, solid_capstyle="butt") for c, w, d in map(style, shown)
        ]
        texts = ["no estimate" if math.isnan(weight) else f"{weight:g}".replace("-", "−") for weight in shown]
        title = (
            "coupling" if signed else "size of the coupling table"
        ) + f" (those under {cutoff:g} are hidden)" * bool(cutoff)
        figure.legend(keys, texts, title=title, loc="outside lower center", ncols=len(keys), handlelength=3)
    return figure


def heatmap(result: Any, path: PathLike | None = None, *, scale: float | None = None) -> "Figure":
    """The couplings as a matrix, in `network`'s colors. The diagonal, and any entry with no estimate, is grey."""
    from matplotlib.colors import LinearSegmentedColormap

    fits = panels(result)
    (matrices, scale), first = _matrices(fits, scale), next(iter(fits.values()))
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
        figure.colorbar(image, ax=axes, shrink=0.6, label="coupling" if signed else "size of the coupling table")
    return figure
