"""The profiles of latent classes, and an HMM's symbols, transitions and decoded sequences."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..io.writing import PathLike
from ..latent import ClassFit, HMMFit
from ..latent.inference.recipe import latent_recipe
from ..latent.results.class_fit import shown_answers
from ..latent.results.hmm_fit import decoded_paths
from .canvas import canvas, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ITEMS = 400
_MOST_CLASSES = 24  # or states of an HMM
_MOST_LEGEND_KEYS = 30
_MOST_SEQUENCES = 1500
_COLOR_MAPS = ("Blues", "Oranges", "Greens", "Purples", "Reds", "Greys")
_MARKERS = "osD^vP*X<>h"


def profiles(result: Any, path: PathLike | None = None) -> "Figure":
    """Each class's answers, with the items along the horizontal axis.

    Binary items give a line for each class, with 95% intervals where known. Items with more levels give a panel of
    stacked bars for each class. For an HMM, the figure shows each state's emission probabilities, the `transitions`,
    and the `sequences` if the fit has kept its table.
    """
    if isinstance(result, HMMFit):
        return _hmm_overview(result, path)
    if not isinstance(result, ClassFit):
        raise InputError(f"profiles draws the result of fit_classes or fit_hmm, not a {type(result).__name__}.")
    if len(result.coding) > _MOST_ITEMS or len(result.shares) > _MOST_CLASSES:
        raise InputError(
            f"The figure takes {_MOST_ITEMS} items and {_MOST_CLASSES} classes at most. Use profile_table()."
        )
    if max(result.coding.sizes) == 2:
        return _profile_lines(result, path)
    return _profile_bars(result, path)


def _titles_with_shares(result: ClassFit | HMMFit) -> list[str]:
    """The title of each class or state, with its share of the population where that is known."""
    return [
        title if math.isnan(share) else f"{title} ({share:.0%})"
        for title, share in zip(result.titles, result.shares, strict=True)
    ]


def _with_status(result: ClassFit | HMMFit, title: str) -> str:
    """The title of a figure, with a warning if the fit failed."""
    return title if result.converged else f"{title}: {result.status.upper()}, no trustworthy optimum"


def _item_ticks(ax: Any, names: Sequence[str]) -> None:
    """Name up to 60 of the items along the horizontal axis."""
    tick_step = math.ceil(len(names) / 60)
    texts = [label(name, 28) for name in names[::tick_step]]
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, texts)) > 2 else {}
    ax.set_xticks(range(0, len(names), tick_step), texts, fontsize=8, **slant)
    ax.set_xlim(-0.6, len(names) - 0.4)


def _profile_lines(result: ClassFit, path: PathLike | None) -> "Figure":
    """A line for each class, through its probabilities of each binary item's second level."""
    answers, indices_in_theta = shown_answers(result)
    classes = indices_in_theta.shape[1]
    second_levels = {str(levels[1]) for levels in result.coding.values()}
    bounds = result.conf_int() if result.errors.ready else np.full((len(result.theta), 2), np.nan)
    with canvas(float(np.clip(3 + 0.4 * len(answers), 6, 11)), 4.4, path) as figure:
        ax = figure.add_subplot()
        for number, (title, indices) in enumerate(zip(_titles_with_shares(result), indices_in_theta.T, strict=True)):
            x = np.arange(len(indices)) + 0.3 * ((number + 0.5) / classes - 0.5)  # so that no intervals coincide
            color = f"C{number % 10}"
            marker = _MARKERS[number % len(_MARKERS)]
            ends = np.where(np.isnan(bounds[indices]), result.theta[indices, None], bounds[indices])
            ax.vlines(x, *ends.T, color=color, linewidth=1, alpha=0.6)
            ax.plot(x, result.theta[indices], marker=marker, color=color, markersize=5, label=title)
        if len(second_levels) == 1:
            _item_ticks(ax, list(result.coding))
            ax.set_ylabel(f"probability of answering {label(second_levels.pop())}")
        else:
            _item_ticks(ax, answers)
            ax.set_ylabel("probability of the answer")
        ax.set(ylim=(-0.03, 1.03), title=_with_status(result, "Class profiles"))
        ax.grid(axis="y", color="0.93")
        figure.legend(loc="outside right upper")
    return figure


def _level_colors(coding: Mapping[str, Sequence[Any]]) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The colors of each item's levels, from light to dark, and the legend's colors by label.

    Items with the same response scale share a hue. If the scales are too many, the levels are only numbered.
    """
    from matplotlib import colormaps

    scales = list(dict.fromkeys(map(tuple, coding.values())))
    if len(scales) > len(_COLOR_MAPS) or sum(map(len, scales)) > _MOST_LEGEND_KEYS:
        blues = colormaps["Blues"](np.linspace(0.15, 0.95, max(map(len, scales))))
        named_levels = range(0, len(blues), math.ceil(len(blues) / 12))
        return [blues] * len(coding), {f"level {level + 1}": blues[level] for level in named_levels}
    shades = {}
    legend = {}
    for number, scale in enumerate(scales):
        shades[scale] = colormaps[_COLOR_MAPS[number]](np.linspace(0.15, 0.95, len(scale)))
        for level, shade in zip(scale, shades[scale], strict=True):
            text = label(level, 28)
            legend[text.ljust(len(text) + number)] = shade  # trailing spaces tell apart a label that two scales have
    return [shades[tuple(levels)] for levels in coding.values()], legend


def _draw_stacked_bars(ax: Any, distributions: Sequence[np.ndarray], colors: Sequence[Any]) -> None:
    """Draw a stacked bar for each vector of probabilities, in the matching list of colors."""
    x = np.repeat(np.arange(len(distributions)), list(map(len, distributions)))
    bottoms = np.concatenate([p.cumsum() - p for p in distributions])
    faces = [color for p, shades in zip(distributions, colors, strict=True) for color in shades[: len(p)]]
    ax.bar(x, np.concatenate(distributions), 0.8, bottoms, color=faces, edgecolor="white", linewidth=0.4)
    ax.set_ylim(0, 1)


def _color_legend(figure_or_axes: Any, colors: Mapping[str, Any], **placement: Any) -> None:
    from matplotlib.patches import Patch

    patches = [Patch(color=color) for color in colors.values()]
    figure_or_axes.legend(patches, list(colors), handlelength=1, **placement)


def _panels_across(items: int, classes: int) -> int:
    if items > 40:
        return 1
    return min(classes, 2 if classes <= 4 or items > 15 else 3)


def _profile_bars(result: ClassFit, path: PathLike | None) -> "Figure":
    """A panel for each class, with a stacked bar for each item."""
    colors, legend = _level_colors(result.coding)
    classes = len(result.shares)
    items = len(result.coding)
    columns = _panels_across(items, classes)
    rows = math.ceil(classes / columns)
    with canvas(float(np.clip(2 + columns * (0.7 + 0.22 * items), 6, 11.5)), min(1.6 + 1.9 * rows, 11), path) as figure:
        for number, title in enumerate(_titles_with_shares(result)):
            ax = figure.add_subplot(rows, columns, number + 1)
            _draw_stacked_bars(ax, [profile[number] for profile in result.profiles.values()], colors)
            _item_ticks(ax, list(result.coding))
            is_leftmost = number % columns == 0
            ax.tick_params(labelbottom=number + columns >= classes, labelleft=is_leftmost)
            ax.set(title=title, ylabel="probability" if is_leftmost else "")
        figure.suptitle(_with_status(result, "Class profiles"), fontsize=11)
        _color_legend(figure, legend, loc="outside right center", reverse=True)
    return figure


def _check_hmm(result: Any, function: str) -> None:
    if not isinstance(result, HMMFit):
        raise InputError(f"{function} draws the result of fit_hmm, not a {type(result).__name__}.")
    if len(result.initial) > _MOST_CLASSES:
        raise InputError(f"The figure takes {_MOST_CLASSES} states at most. Use transition_table().")


def _distinct_colors(count: int, scheme: str) -> np.ndarray:
    """So many colors from a qualitative scheme, or from a rainbow if the scheme has too few."""
    from matplotlib import colormaps

    if count <= colormaps[scheme].N:
        return colormaps[scheme](np.arange(count))
    return colormaps["turbo"](np.linspace(0, 1, count))


def _draw_transitions(ax: Any, result: HMMFit) -> None:
    states = len(result.initial)
    ax.imshow(result.transition**0.5, "Blues", vmin=0, vmax=1, aspect="auto")  # the square root shows rare transitions
    if states <= 12:  # with more, the numbers would not fit in their cells
        for (origin, target), p in np.ndenumerate(result.transition):
            text = f"{p:.3f}" if states <= 6 else f"{p:.2f}"
            ax.text(target, origin, text, ha="center", va="center", fontsize=8, color="white" if p > 0.4 else "black")
    ax.set(xticks=range(states), yticks=range(states), xlabel="to state", ylabel="from state")
    ax.set_title(_with_status(result, "Transition probabilities"))


def _systematic_sample(result: HMMFit, data: Any) -> tuple[np.ndarray, int]:
    """Evenly spaced sequences of `data`, or else of the fit's table, and how many sequences there are in all."""
    if data is not None:
        x = result.encode(data)
        return x[:: math.ceil(len(x) / _MOST_SEQUENCES)], len(x)
    table = latent_recipe(result, "Without data, sequences").table
    cumulative_shares = np.cumsum(table.counts) / table.n
    total = round(table.n)
    count = int(np.clip(total, 1, _MOST_SEQUENCES))
    rows = np.searchsorted(cumulative_shares, (np.arange(count) + 0.5) / count)
    return table.x[rows.clip(max=len(table.x) - 1)], total


def _draw_sequences(ax: Any, result: HMMFit, data: Any) -> None:
    from matplotlib.colors import ListedColormap

    x, total = _systematic_sample(result, data)
    paths = decoded_paths(result, x)
    paths = paths[np.lexsort(paths.T[::-1])]
    colors = _distinct_colors(len(result.initial), "tab10")
    extent = (0.5, paths.shape[1] + 0.5, len(paths) + 0.5, 0.5)
    shown = np.ma.masked_less(paths, 0)
    limits = {"vmin": -0.5, "vmax": len(colors) - 0.5}
    ax.imshow(shown, ListedColormap(colors), **limits, aspect="auto", interpolation="nearest", extent=extent)
    which = f"{len(paths):,} of {total:,} sequences" if len(paths) < total else "sequences"
    ax.set(xlabel="step", ylabel=f"{which}, sorted", title=_with_status(result, "Most probable states"))
    ax.locator_params(integer=True, min_n_ticks=1)
    legend = dict(zip(_titles_with_shares(result), colors, strict=True))
    _color_legend(ax, legend, loc="upper left", bbox_to_anchor=(1, 1))


def transitions(result: HMMFit, path: PathLike | None = None) -> "Figure":
    """An HMM's probability of moving from each state to each state, as a matrix."""
    _check_hmm(result, "transitions")
    side = min(2.6 + 0.4 * len(result.initial), 8)
    with canvas(side, side - 0.3, path) as figure:
        _draw_transitions(figure.add_subplot(), result)
    return figure


def sequences(result: HMMFit, path: PathLike | None = None, *, data: Any = None) -> "Figure":
    """Each sequence's most probable path of states as a row of colors, for the fitted table or for `data`."""
    _check_hmm(result, "sequences")
    with canvas(8, 4.5, path) as figure:
        _draw_sequences(figure.add_subplot(), result, data)
    return figure


def _hmm_overview(result: HMMFit, path: PathLike | None) -> "Figure":
    """The emission and transition probabilities side by side, above the decoded sequences if the fit has its table."""
    _check_hmm(result, "profiles")
    states = len(result.initial)
    has_table = result.recipe is not None
    colors = _distinct_colors(len(result.symbols), "Set2")
    with canvas(9.5, 7.4 if has_table else 3.6, path) as figure:
        parts: Any = figure.subfigures(2 if has_table else 1, squeeze=False)[:, 0]
        emission_axes, transition_axes = parts[0].subplots(1, 2)
        _draw_stacked_bars(emission_axes, list(result.emission), [colors] * states)
        emission_axes.set(xticks=range(states), xlabel="state", ylabel="probability", title="Each state's symbols")
        if len(colors) <= 12:
            legend = {label(symbol, 20): color for symbol, color in zip(result.symbols, colors, strict=True)}
            _color_legend(emission_axes, legend, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
        _draw_transitions(transition_axes, result)
        if has_table:
            _draw_sequences(parts[1].add_subplot(), result, None)
    return figure
