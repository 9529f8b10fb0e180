"""The profiles of latent classes, and an HMM's symbols, transitions and decoded sequences."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..fitting.recipe import kept_recipe
from ..io.container import PathLike
from ..latent import ClassFit, HMMFit
from ..latent.class_fit import shown_answers
from ..latent.classification import class_titles
from ..latent.hmm_fit import decoded_paths
from ..latent.recipe import latent_recipe
from ..results.estimates import has_errors
from .canvas import canvas, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ITEMS, _MOST_PANELS = 400, 24
_MOST_KEYS = 30  # in a legend
_MOST_DRAWN = 1500  # sequences
_SCALES = ("Blues", "Oranges", "Greens", "Purples", "Reds", "Greys")


def profiles(result: Any, path: PathLike | None = None) -> "Figure":
    """Each class's answers, with the items along the horizontal axis.

    Items of two levels give a line for each class, with 95% intervals where known. Others give a panel of stacked bars
    for each class. An HMM gives each state's symbols, its `transitions`, and its `sequences` if the fit has its table.
    """
    if isinstance(result, HMMFit):
        return _whole_hmm(result, path)
    if not isinstance(result, ClassFit):
        raise InputError(f"profiles draws the result of fit_classes or fit_hmm, not a {type(result).__name__}.")
    items, count = len(result.coding), len(result.shares)
    if items > _MOST_ITEMS or count > _MOST_PANELS:
        raise InputError(
            f"The figure takes {_MOST_ITEMS} items and {_MOST_PANELS} classes at most. Use profile_table()."
        )
    return (_lines if max(result.coding.sizes) == 2 else _stacks)(result, path)


def _class_titles(result: ClassFit | HMMFit) -> list[str]:
    return [
        f"{title} ({share:.0%})".removesuffix(" (nan%)")
        for title, share in zip(class_titles(result), result.shares, strict=True)
    ]


def _title(result: ClassFit | HMMFit, what: str) -> str:
    return what if result.converged else f"{what}: {result.status.upper()}, no trustworthy optimum"


def _item_ticks(ax: Any, names: Sequence[str]) -> None:
    every = math.ceil(len(names) / 60)
    texts = [label(name, 28) for name in names[::every]]
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, texts)) > 2 else {}
    ax.set_xticks(range(0, len(names), every), texts, fontsize=8, **slant)
    ax.set_xlim(-0.6, len(names) - 0.4)


def _lines(result: ClassFit, path: PathLike | None) -> "Figure":
    answers, places = shown_answers(result)
    levels = {str(own[1]) for own in result.coding.values()}
    bounds = result.conf_int() if has_errors(result) else np.full((len(result.theta), 2), np.nan)
    with canvas(float(np.clip(3 + 0.4 * len(answers), 6, 11)), 4.4, path) as figure:
        ax = figure.add_subplot()
        for number, (title, own) in enumerate(zip(_class_titles(result), places.T, strict=True)):
            x, color = np.arange(len(own)) + 0.3 * ((number + 0.5) / places.shape[1] - 0.5), f"C{number % 10}"
            ends = np.where(np.isnan(bounds[own]), result.theta[own, None], bounds[own])
            ax.vlines(x, *ends.T, color=color, linewidth=1, alpha=0.6)
            ax.plot(x, result.theta[own], marker="osD^vP*X<>h"[number % 11], color=color, markersize=5, label=title)
        _item_ticks(ax, list(result.coding) if len(levels) == 1 else answers)
        answer = f"of answering {label(next(iter(levels)))}" if len(levels) == 1 else "of the answer"
        ax.set(ylim=(-0.03, 1.03), ylabel=f"probability {answer}", title=_title(result, "Class profiles"))
        ax.grid(axis="y", color="0.93")
        figure.legend(loc="outside right upper")
    return figure


def _level_colors(coding: Mapping[str, Sequence[Any]]) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Each item's colors, from light to dark, and the legend's. Items with the same labels share a hue."""
    from matplotlib import colormaps

    scales = list(dict.fromkeys(map(tuple, coding.values())))
    if len(scales) > len(_SCALES) or sum(map(len, scales)) > _MOST_KEYS:
        blues = colormaps["Blues"](np.linspace(0.15, 0.95, max(map(len, scales))))
        keys = {f"level {place + 1}": shade for place, shade in list(enumerate(blues))[:: math.ceil(len(blues) / 12)]}
        return [blues] * len(coding), keys
    shades = {own: colormaps[hue](np.linspace(0.15, 0.95, len(own))) for own, hue in zip(scales, _SCALES, strict=False)}
    # The spaces tell apart a label that two scales have.
    keys = {
        label(v, 28) + " " * n: shade for n, own in enumerate(scales) for v, shade in zip(own, shades[own], strict=True)
    }
    return [shades[tuple(own)] for own in coding.values()], keys


def _stack(ax: Any, columns: Sequence[np.ndarray], colors: Sequence[Any]) -> None:
    """A bar for each column of probabilities, in its own colors."""
    places = np.repeat(np.arange(len(columns)), list(map(len, columns)))
    bottoms = np.concatenate([own.cumsum() - own for own in columns])
    faces = [color for own, shades in zip(columns, colors, strict=True) for color in shades[: len(own)]]
    ax.bar(places, np.concatenate(columns), 0.8, bottoms, color=faces, edgecolor="white", linewidth=0.4)
    ax.set_ylim(0, 1)


def _legend(owner: Any, keys: Mapping[str, Any], **place: Any) -> None:
    from matplotlib.patches import Patch

    owner.legend([Patch(color=color) for color in keys.values()], list(keys), handlelength=1, **place)


def _stacks(result: ClassFit, path: PathLike | None) -> "Figure":
    (colors, keys), count, items = _level_colors(result.coding), len(result.shares), len(result.coding)
    columns = 1 if items > 40 else min(count, 2 if count <= 4 or items > 15 else 3)
    rows = math.ceil(count / columns)
    with canvas(float(np.clip(2 + columns * (0.7 + 0.22 * items), 6, 11.5)), min(1.6 + 1.9 * rows, 11), path) as figure:
        for number, title in enumerate(_class_titles(result)):
            ax = figure.add_subplot(rows, columns, number + 1)
            _stack(ax, [own[number] for own in result.profiles.values()], colors)
            _item_ticks(ax, list(result.coding))
            ax.tick_params(labelbottom=number + columns >= count, labelleft=number % columns == 0)
            ax.set(title=title, ylabel="probability" * (number % columns == 0))
        figure.suptitle(_title(result, "Class profiles"), fontsize=11)
        _legend(figure, keys, loc="outside right center", reverse=True)
    return figure


def _checked_hmm(result: Any, figure: str) -> HMMFit:
    if not isinstance(result, HMMFit):
        raise InputError(f"{figure} draws the result of fit_hmm, not a {type(result).__name__}.")
    if len(result.initial) > _MOST_PANELS:
        raise InputError(f"The figure takes {_MOST_PANELS} states at most. Use transition_table().")
    return result


def _distinct_colors(count: int, scheme: str) -> np.ndarray:
    from matplotlib import colormaps

    if count <= colormaps[scheme].N:
        return colormaps[scheme](np.arange(count))
    return colormaps["turbo"](np.linspace(0, 1, count))


def _draw_transitions(ax: Any, result: HMMFit) -> None:
    count = len(result.initial)
    ax.imshow(result.transition**0.5, "Blues", vmin=0, vmax=1, aspect="auto")  # the root shows rare moves
    for (origin, target), p in np.ndenumerate(result.transition if count <= 12 else np.zeros((0, 0))):
        text = f"{p:.3f}" if count <= 6 else f"{p:.2f}"
        ax.text(target, origin, text, ha="center", va="center", fontsize=8, color="white" if p > 0.4 else "black")
    ax.set(xticks=range(count), yticks=range(count), xlabel="to state", ylabel="from state")
    ax.set_title(_title(result, "Transition probabilities"))


def _draw_sequences(ax: Any, result: HMMFit, data: Any) -> None:
    from matplotlib.colors import ListedColormap

    if data is None:
        recipe = latent_recipe(result, "Without data, sequences")
        shares = np.cumsum(recipe.table.counts) / recipe.table.n
        total = round(recipe.table.n)
        count = int(np.clip(total, 1, _MOST_DRAWN))
        x = recipe.table.x[np.searchsorted(shares, (np.arange(count) + 0.5) / count).clip(max=len(shares) - 1)]
    else:
        x = result.encode(data)
        total, x = len(x), x[:: math.ceil(len(x) / _MOST_DRAWN)]
    paths, colors = decoded_paths(result, x), _distinct_colors(len(result.initial), "tab10")
    paths = paths[np.lexsort(paths.T[::-1])]
    extent = (0.5, paths.shape[1] + 0.5, len(paths) + 0.5, 0.5)
    shown = np.ma.masked_less(paths, 0)
    limits = {"vmin": -0.5, "vmax": len(colors) - 0.5}
    ax.imshow(shown, ListedColormap(colors), **limits, aspect="auto", interpolation="nearest", extent=extent)
    which = f"{len(paths):,} of {total:,} sequences" if len(paths) < total else "sequences"
    ax.set(xlabel="step", ylabel=f"{which}, sorted", title=_title(result, "Most probable states"))
    ax.locator_params(integer=True, min_n_ticks=1)
    _legend(ax, dict(zip(_class_titles(result), colors, strict=True)), loc="upper left", bbox_to_anchor=(1, 1))


def transitions(result: HMMFit, path: PathLike | None = None) -> "Figure":
    """An HMM's probability of moving from each state to each, as a matrix."""
    side = min(2.6 + 0.4 * len(_checked_hmm(result, "transitions").initial), 8)
    with canvas(side, side - 0.3, path) as figure:
        _draw_transitions(figure.add_subplot(), result)
    return figure


def sequences(result: HMMFit, path: PathLike | None = None, *, data: Any = None) -> "Figure":
    """Each sequence's most probable path as a row of colors, for the fit's own table or for `data`."""
    with canvas(8, 4.5, path) as figure:
        _draw_sequences(figure.add_subplot(), _checked_hmm(result, "sequences"), data)
    return figure


def _whole_hmm(result: HMMFit, path: PathLike | None) -> "Figure":
    count, has_rows = len(_checked_hmm(result, "profiles").initial), kept_recipe(result) is not None
    colors = _distinct_colors(len(result.symbols), "Set2")
    with canvas(9.5, 3.6 + 3.8 * has_rows, path) as figure:
        parts: Any = figure.subfigures(1 + has_rows, squeeze=False)[:, 0]
        symbols, moves = parts[0].subplots(1, 2)
        _stack(symbols, list(result.emission), [colors] * count)
        symbols.set(xticks=range(count), xlabel="state", ylabel="probability", title="Each state's symbols")
        if len(colors) <= 12:
            keys = {label(symbol, 20): color for symbol, color in zip(result.symbols, colors, strict=True)}
            _legend(symbols, keys, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
        _draw_transitions(moves, result)
        if has_rows:
            _draw_sequences(parts[1].add_subplot(), result, None)
    return figure
