"""Plots of confidence intervals, a lasso's path, a check of the fit, and stability under subsampling."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis import Bootstrap, FitCheck, GroupComparison, RowCheck, Stability, check_fit
from ..analysis.groups.result import titled_fits
from ..analysis.networks.weights import is_signed
from ..analysis.resampling.stability import stability_columns
from ..errors import InputError
from ..fitting import Estimates, Fit
from ..fitting.result.fit import follows_a_lasso
from ..io.writing import PathLike
from ..keywords import Keyword
from ..models.builtin.pairwise import Pairwise
from ..results.lasso_path import Path
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CRITERIA = {"ebic": "EBIC", "cv": "held-out deviance", "cv-1se": "held-out deviance"}
_CHOSEN_COLOR = "#d95f02"
_MOST_PATH_LINES = 2000
_MOST_INTERVALS = 400
_STABLE_CORRELATION = 0.7  # the one that defines the stability coefficient

_MOST_STATISTICS = 100  # in the figure of one row's check
_FURTHEST_Z = 10


def _values_to_draw(result: Estimates) -> tuple[np.ndarray, str]:
    """The indices in θ of the result's couplings, or of all its values if it has none, and a plural noun for them."""
    fit = result.fit if isinstance(result, Bootstrap) else result
    if isinstance(fit, Fit) and isinstance(fit.model, Pairwise) and result.names == fit.names and len(fit.model.pairs):
        index = fit.model.definition.places.edges
        return np.unique(index[index >= 0]), "edges" if is_signed(fit.model) else "couplings"
    subject = result.subject if isinstance(result, Bootstrap) else ""
    if subject:
        return np.arange(len(result.theta)), subject
    is_whole_fit = hasattr(fit, "status") and result.names == fit.names
    return np.arange(len(result.theta)), "parameters" if is_whole_fit else "estimates"


def _interval_label(result: Estimates, level: float) -> str:
    if isinstance(result, Bootstrap):
        if follows_a_lasso(result.fit):
            return f"the lasso's estimate and its {level:.0%} spread\nover resamples (no confidence interval)"
        return f"estimate and {level:.0%} bootstrap interval"
    if result.errors.is_debiased:
        return f"the lasso's estimate, and the {level:.0%} interval\nof the debiased estimate"
    caveat = "\n(not accounting for selection)" if np.any(result.left_out) else ""
    return f"estimate and {level:.0%} interval{caveat}"


def intervals(result: Any, path: PathLike | None = None, *, level: float = 0.95, most: int = 50) -> "Figure":
    """The `most` strongest edges with their intervals, sorted by size. A hollow mark has no interval.

    The result is a fit, a `Bootstrap` or the result of `delta`. For a `GroupComparison`, the figure shows the edges
    that differ most between the groups.
    """
    groups = titled_fits(result) if isinstance(result, GroupComparison) else {"": result}
    first = next(iter(groups.values()))
    if not isinstance(first, Estimates) or not 1 <= most <= _MOST_INTERVALS:
        raise InputError(
            f"intervals draws from 1 to {_MOST_INTERVALS} values of a fit, a bootstrap or a comparison of groups."
        )
    is_comparison = len(groups) > 1
    candidates, noun = _values_to_draw(first)
    thetas = np.array([fit.theta for fit in groups.values()])
    bounds = np.array([fit.conf_int(level) for fit in groups.values()])
    # The values of a failed fit that have no interval are arbitrary.
    has_failed = np.array([[not getattr(fit, "converged", True)] for fit in groups.values()])
    thetas[has_failed & np.isnan(bounds[..., 0]) & (thetas != 0)] = np.nan
    size = np.nan_to_num(np.ptp(thetas, axis=0) if is_comparison else abs(thetas[0]))
    drawn = candidates[(size[candidates] > 0) | (np.ptp(bounds[0, candidates], axis=1) > 0)]
    drawn = drawn[np.argsort(-size[drawn], kind="stable")[:most]]
    sort_key = thetas[-1] - thetas[0] if is_comparison else thetas[0]
    drawn = drawn[np.argsort(sort_key[drawn])]

    title = ((first.subject if isinstance(first, Bootstrap) else "") or noun).capitalize()
    if len(drawn) < len(candidates):
        which = "that differ most" if is_comparison else "furthest from zero"
        title += f": the {len(drawn):,} of {len(candidates):,} {which}"
    if isinstance(first, Bootstrap) and first.failed:
        title += f"\n{first.failed:,} of {len(first.draws):,} resamples failed, and are left out"
    with canvas(6, 1.4 + max(len(drawn), 3) * (0.11 + 0.04 * len(groups)), path) as figure:
        ax = figure.add_subplot()
        ax.axvline(0, color="0.5", linewidth=0.8)
        _draw_intervals(ax, list(groups), thetas[:, drawn], bounds[:, drawn])
        ax.set_yticks(range(len(drawn)), [label(first.names[i]) for i in drawn], fontsize=7.5)
        ax.set_ylim(-0.8, max(len(drawn), 1) - 0.2)
        ax.tick_params(axis="y", length=0)
        ax.grid(axis="y", color="0.93")
        ax.set(xlabel=_interval_label(first, level), title=title)
        if is_comparison:
            figure.legend(loc="outside lower center", ncols=min(len(groups), 4))
    return figure


def _draw_intervals(ax: Any, groups: list[str], estimates: np.ndarray, bounds: np.ndarray) -> None:
    """Draw the groups' estimates [G, K] and their intervals [G, K, 2]. The colors show groups, or else signs."""
    for number, (name, values, ends) in enumerate(zip(groups, estimates, bounds, strict=True)):
        y = np.arange(len(values)) - 0.6 * ((number + 0.5) / len(groups) - 0.5)
        colors = np.where(values > 0, POSITIVE, NEGATIVE) if len(groups) == 1 else np.full(len(y), f"C{number % 10}")
        faces = np.where(np.isnan(ends[:, 0]), "white", colors)
        lower, upper = np.where(np.isnan(ends), np.nan_to_num(values)[:, None], ends).T
        marker = "osD^v"[number % 5]
        ax.hlines(y, lower, upper, colors=list(colors), linewidth=1.1)
        ax.scatter(values, y, 14, list(faces), marker=marker, edgecolors=list(colors), zorder=3, label=label(name))


def selection_path(result: Fit, path: PathLike | None = None) -> "Figure":
    """The edges as the penalty falls, and the score that chose among them. A nodewise fit has a score for each site."""
    if not isinstance(result, Fit) or result.path is None:
        raise InputError(
            f"selection_path draws a fit that tried many penalties, as {Keyword('select', 'ebic', 'Lasso')} does."
        )
    x = np.log10(result.path.fractions)
    with canvas(6.5, 5.6, path) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 2])
        _draw_path_estimates(top, result, result.path, x)
        _draw_path_scores(bottom, result.path, x)
        figure.legend(loc="outside lower right")
    return figure


def _draw_path_estimates(ax: Any, result: Fit, lasso_path: Path, x: np.ndarray) -> None:
    """Draw each term's estimate against `x`, the log of the penalty, and shade the penalties that were chosen."""
    from matplotlib.collections import LineCollection

    terms = _values_to_draw(result)[0]
    largest_first = np.argsort(-abs(lasso_path.theta[:, terms]).max(axis=0))
    terms = terms[largest_first[:_MOST_PATH_LINES][::-1]]
    for is_selected in (False, True):
        shown = terms[(result.theta[terms] != 0) == is_selected]
        colors = np.where(result.theta[shown] > 0, POSITIVE, NEGATIVE).tolist() if is_selected else "0.8"
        lines = [np.column_stack([x, lasso_path.theta[:, term]]) for term in shown]
        ax.add_collection(LineCollection(lines, colors=colors, linewidths=0.7, alpha=0.75))
    ax.autoscale()
    ax.set_ylabel("coupling" if isinstance(result.model, Pairwise) else "estimate")
    ax.set_title("Selected terms in color, and the rest in grey")
    chosen = x[lasso_path.chosen]
    ax.axvspan(chosen.max(), chosen.min(), color=_CHOSEN_COLOR, alpha=0.12 if np.ptp(chosen) else 1, zorder=0)


def _draw_path_scores(ax: Any, lasso_path: Path, x: np.ndarray) -> None:
    """Draw the score above its minimum against `x`, the log of the penalty. A nodewise fit has a line for each site."""
    chosen = lasso_path.chosen
    is_nodewise = len(chosen) > 1
    excess = lasso_path.scores - np.nanmin(lasso_path.scores, axis=0)
    chosen_excess = excess[chosen, np.arange(len(chosen))]
    ax.plot(x, excess, color=NEUTRAL, linewidth=0.6 if is_nodewise else 1.2, alpha=0.5 if is_nodewise else 1)
    legend = "chosen for each variable" if is_nodewise else "chosen"
    ax.plot(x[chosen], chosen_excess, "o", color=_CHOSEN_COLOR, markersize=4, label=legend, clip_on=False, zorder=3)
    # The score of the empty model can dwarf the rest, so the axis is set by the scores beyond the chosen penalty.
    typical_rise = np.nanmedian(np.nanmax(np.where(x[:, None] <= x[chosen], excess, np.nan), axis=0))
    ceiling = max(1.5 * typical_rise, 2 * chosen_excess.max(), 0.1 * np.nanmedian(excess[0]), 1)
    right_end = min(x[-1], -0.1)
    ax.set(xlim=(0, right_end), ylim=(0, ceiling), ylabel=f"{_CRITERIA[lasso_path.criterion]} above its least")
    ticks = np.arange(0, right_end - 1e-9, -1)
    ax.set_xticks(ticks, [f"{10.0**tick:g}" for tick in ticks])
    ax.set_xlabel("penalty, as a fraction of the least that selects nothing")


def fit_check(result: Any, path: PathLike | None = None) -> "Figure":
    """Observed against simulated means, pair frequencies and sum scores, from a fit or its `check_fit`.

    For one image or network, it shows each statistic against the range of the draws.
    """
    check = result if isinstance(result, FitCheck) else check_fit(result)
    if isinstance(check, RowCheck):
        with canvas(6.5, 1.4 + 0.2 * min(len(check.names), _MOST_STATISTICS), path) as figure:
            _draw_statistics(figure.subplots(), check)
        return figure
    with canvas(9.5, 3.3, path) as figure:
        means, pairs, sums = figure.subplots(1, 3, width_ratios=[1, 1, 1.3])
        _draw_moments(means, check, "mean", "Means")
        _draw_moments(pairs, check, "pair", "Pair frequencies")
        _draw_distribution(sums, check)
    return figure


def _draw_statistics(ax: Any, check: RowCheck) -> None:
    """Draw one row's statistics, or those that fit worst, in standard deviations from the draws' means."""
    shown = np.sort(np.argsort(-abs(check.z), kind="stable")[:_MOST_STATISTICS])
    lower, upper = ((ends - check.simulated)[shown] / check.se[shown] for ends in (check.lower, check.upper))
    places = np.arange(len(shown))
    ax.hlines(places, lower, upper, color="0.78", linewidth=6, label="95% of the draws")
    ax.scatter(check.z[shown].clip(-_FURTHEST_Z, _FURTHEST_Z), places, 16, POSITIVE, zorder=3, label="observed")
    ax.set_yticks(places, [check.names[place] for place in shown])
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"standard deviations from the draws' mean, up to {_FURTHEST_Z}")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _draw_moments(ax: Any, check: FitCheck, kind: str, title: str) -> None:
    """Plot the simulated statistics of one kind against the observed ones."""
    is_shown = (check.kinds == kind) & np.isfinite(check.observed)
    x = check.observed[is_shown]
    y = check.simulated[is_shown]
    top = 1.08 * max([0.01, *x, *y])
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    ax.scatter(x, y, 16 if len(x) < 100 else 6, POSITIVE, alpha=0.7, linewidths=0, rasterized=len(x) > 3000)
    ax.set(xlim=(0, top), ylim=(0, top), xlabel="observed", ylabel="simulated", title=title)


def _draw_distribution(ax: Any, check: FitCheck) -> None:
    """Draw the observed and simulated distributions of the sum score or, for an HMM, of the lengths of runs."""
    has_runs = "run" in check.kinds
    is_shown = check.kinds == ("run" if has_runs else "sum")
    observed = check.observed[is_shown]
    simulated = check.simulated[is_shown]
    se = check.se[is_shown]
    x = np.arange(len(observed))
    ax.bar(x, observed, color="0.78", label="observed")
    legend = "simulated, with 95% range"
    ax.errorbar(x, simulated, 1.96 * se, fmt="o", color=POSITIVE, markersize=2.5, linewidth=0.9, label=legend)
    visible = x[np.fmax(observed, simulated) > 1e-4]
    ax.set_xlim(visible[0] - 1, visible[-1] + 1)
    ax.set_ylim(0, 1.3 * np.nanmax([observed, simulated + np.nan_to_num(se)]))
    ax.xaxis.get_major_locator().set_params(integer=True)
    if has_runs:
        ax.set(xlabel="steps", ylabel="share of runs", title="Runs of one symbol")
        names = np.array(check.names)[is_shown]
        ax.set_xticks(x, [name.removeprefix("run of ").replace(" or more", "+") for name in names])
    else:
        ax.set(xlabel="sum of the states", ylabel="share of rows", title="Sum scores")
    ax.legend(loc="upper right", fontsize=8)


def stability(result: Stability, path: PathLike | None = None) -> "Figure":
    """The correlation of a subsample's statistic with the whole table's, against the share of the rows dropped.

    The line is the median over subsamples, and the band their 95% range. Red bars show the share that failed.
    """
    if not isinstance(result, Stability):
        raise InputError(f"This draws the result of ebmjax.stability, not a {type(result).__name__}.")
    columns = stability_columns(result)
    x = 100 * result.fractions
    with canvas(5, 3.3, path) as figure:
        ax = figure.add_subplot()
        ax.fill_between(x, columns["lower"], columns["upper"], color=POSITIVE, alpha=0.2, linewidth=0)
        ax.plot(x, columns["median"], "o-", color=POSITIVE, markersize=4)
        if columns["failed"].any():
            ax.bar(x, columns["failed"], 3, color=NEGATIVE, alpha=0.8, label="share of subsamples that failed")
            figure.legend(loc="outside lower center")
        ax.axhline(_STABLE_CORRELATION, color="0.5", linewidth=0.8, linestyle="--")
        ax.set(xlabel="% of the table dropped", ylabel="correlation with the whole table's", xlim=(0, x[-1] + 5))
        ax.set_ylim(min(0, *np.nan_to_num(columns["lower"])), 1.02)
        ax.set_title(f"Stability of {result.statistic.replace('_', ' ')}: coefficient {result.coefficient:.2f}")
    return figure
