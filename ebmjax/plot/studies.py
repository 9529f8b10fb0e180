"""Intervals, the selection path, the check of a fit, and stability."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis import Bootstrap, FitCheck, GroupComparison, Stability, check_fit
from ..analysis.group_result import titled_fits
from ..analysis.network import is_signed
from ..analysis.resampling.bootstrap import resampled_fit, subject_of
from ..analysis.resampling.stability import stability_columns
from ..errors import InputError
from ..fitting import Estimates, Fit
from ..fitting.result import follows_a_lasso
from ..io.container import PathLike
from ..models.builtin.pairwise import Pairwise, places_of
from ..results.estimates import uncertainty_of
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas, label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CRITERIA = {"ebic": "EBIC", "cv": "held-out deviance", "cv-1se": "held-out deviance"}


def _edge_places(result: Estimates) -> tuple[np.ndarray, str]:
    """Where its couplings are, or all its values if it has none; and what to call them."""
    fit = resampled_fit(result) if isinstance(result, Bootstrap) else result
    if isinstance(fit, Fit) and isinstance(fit.model, Pairwise) and result.names == fit.names and len(fit.model.pairs):
        index = places_of(fit.model).edges
        return np.unique(index[index >= 0]), "edges" if is_signed(fit.model) else "couplings"
    subject = subject_of(result) if isinstance(result, Bootstrap) else ""
    if subject:
        return np.arange(len(result.theta)), subject
    is_whole_fit = hasattr(fit, "status") and result.names == fit.names
    return np.arange(len(result.theta)), "parameters" if is_whole_fit else "estimates"


def _interval_label(result: Estimates, level: float) -> str:
    if isinstance(result, Bootstrap):
        if follows_a_lasso(resampled_fit(result)):
            return f"the lasso's estimate and its {level:.0%} spread\nover resamples (no confidence interval)"
        return f"estimate and {level:.0%} bootstrap interval"
    if uncertainty_of(result).is_debiased:
        return f"the lasso's estimate, and the {level:.0%} interval\nof the debiased estimate"
    caveat = "\n(not accounting for selection)" if np.any(result.left_out) else ""
    return f"estimate and {level:.0%} interval{caveat}"


def intervals(result: Any, path: PathLike | None = None, *, level: float = 0.95, most: int = 50) -> "Figure":
    """The `most` strongest edges with their intervals, in order. A hollow mark has no interval.

    It takes a fit, a `Bootstrap` or the result of `delta`. Of a `GroupComparison` it shows the edges that differ most.
    """
    groups = titled_fits(result) if isinstance(result, GroupComparison) else {"": result}
    first = next(iter(groups.values()))
    if not isinstance(first, Estimates) or not 1 <= most <= 400:
        raise InputError("intervals draws from 1 to 400 values of a fit, a bootstrap or a comparison of groups.")
    (places, noun), thetas = _edge_places(first), np.array([own.theta for own in groups.values()])
    bounds = np.array([own.conf_int(level) for own in groups.values()])
    # The values of a failed fit that have no interval are arbitrary.
    failed = np.array([[not getattr(own, "converged", True)] for own in groups.values()])
    thetas[failed & np.isnan(bounds[..., 0]) & (thetas != 0)] = np.nan
    size = np.nan_to_num(np.ptp(thetas, axis=0) if len(groups) > 1 else abs(thetas[0]))
    drawn = places[(size[places] > 0) | (np.ptp(bounds[0, places], axis=1) > 0)]
    drawn = drawn[np.argsort(-size[drawn], kind="stable")[:most]]
    drawn = drawn[np.argsort(thetas[-1, drawn] - thetas[0, drawn] * (len(groups) > 1))]
    with canvas(6, 1.4 + max(len(drawn), 3) * (0.11 + 0.04 * len(groups)), path) as figure:
        ax = figure.add_subplot()
        ax.axvline(0, color="0.5", linewidth=0.8)
        for g, name in enumerate(groups):
            y, values = np.arange(len(drawn)) - 0.6 * ((g + 0.5) / len(groups) - 0.5), thetas[g, drawn]
            colors = np.where(values > 0, POSITIVE, NEGATIVE) if len(groups) == 1 else np.full(len(y), f"C{g % 10}")
            faces = np.where(np.isnan(bounds[g, drawn, 0]), "white", colors)
            lower, upper = np.where(np.isnan(bounds[g, drawn]), np.nan_to_num(values)[:, None], bounds[g, drawn]).T
            ax.hlines(y, lower, upper, colors=list(colors), linewidth=1.1)
            ax.scatter(
                values, y, 14, list(faces), marker="osD^v"[g % 5], edgecolors=list(colors), zorder=3, label=label(name)
            )
        ax.set_yticks(range(len(drawn)), [label(first.names[i]) for i in drawn], fontsize=7.5)
        ax.set_ylim(-0.8, max(len(drawn), 1) - 0.2)
        ax.tick_params(axis="y", length=0)
        ax.grid(axis="y", color="0.93")
        ax.set_xlabel(_interval_label(first, level))
        which = "that differ most" if len(groups) > 1 else "furthest from zero"
        title = (subject_of(first) if isinstance(first, Bootstrap) and subject_of(first) else noun).capitalize()
        title += f": the {len(drawn):,} of {len(places):,} {which}" * (len(drawn) < len(places))
        if isinstance(first, Bootstrap) and first.failed:
            title += f"\n{first.failed:,} of {len(first.draws):,} resamples failed, and are left out"
        ax.set_title(title)
        if len(groups) > 1:
            figure.legend(loc="outside lower center", ncols=min(len(groups), 4))
    return figure


def selection_path(result: Fit, path: PathLike | None = None) -> "Figure":
    """The edges as the penalty falls, and the score that chose among them. A nodewise fit has a score for each site."""
    from matplotlib.collections import LineCollection

    if not isinstance(result, Fit) or result.path is None:
        raise InputError("selection_path draws a fit made with Lasso or --select, which tries many penalties.")
    steps, places = result.path, _edge_places(result)[0]
    places = places[np.argsort(-abs(steps.theta[:, places]).max(axis=0))[:2000][::-1]]
    x, blocks = np.log10(steps.fractions), np.arange(len(steps.chosen))
    with canvas(6.5, 5.6, path) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 2])
        for kept in (False, True):
            own = places[(result.theta[places] != 0) == kept]
            colors = np.where(result.theta[own] > 0, POSITIVE, NEGATIVE).tolist() if kept else "0.8"
            lines = [np.column_stack([x, steps.theta[:, i]]) for i in own]
            top.add_collection(LineCollection(lines, colors=colors, linewidths=0.7, alpha=0.75))
        top.autoscale()
        top.set(
            ylabel="coupling" if isinstance(result.model, Pairwise) else "estimate",
            title="Selected terms in color, and the rest in grey",
        )
        excess = steps.scores - np.nanmin(steps.scores, axis=0)
        bottom.plot(
            x, excess, color=NEUTRAL, linewidth=1.2 if len(blocks) == 1 else 0.6, alpha=1 if len(blocks) == 1 else 0.5
        )
        chosen = "chosen" + " for each variable" * (len(blocks) > 1)
        bottom.plot(
            x[steps.chosen],
            excess[steps.chosen, blocks],
            "o",
            color="#d95f02",
            markersize=4,
            label=chosen,
            clip_on=False,
            zorder=3,
        )
        top.axvspan(
            x[steps.chosen].max(),
            x[steps.chosen].min(),
            color="#d95f02",
            alpha=0.12 if np.ptp(steps.chosen) else 1,
            zorder=0,
        )
        ceiling = 1.5 * np.nanmedian(np.nanmax(np.where(x[:, None] <= x[steps.chosen], excess, np.nan), axis=0))
        ceiling = max(ceiling, 2 * excess[steps.chosen, blocks].max(), 0.1 * np.nanmedian(excess[0]), 1)
        bottom.set(
            xlim=(0, min(x[-1], -0.1)), ylim=(0, ceiling), ylabel=f"{_CRITERIA[steps.criterion]} above its least"
        )
        ticks = np.arange(0, min(x[-1], -0.1) - 1e-9, -1)
        bottom.set_xticks(ticks, [f"{10.0**tick:g}" for tick in ticks])
        bottom.set_xlabel("penalty, as a fraction of the least that selects nothing")
        figure.legend(loc="outside lower right")
    return figure


def fit_check(result: Any, path: PathLike | None = None) -> "Figure":
    """Observed against simulated means, pair frequencies and sum scores, from a fit or its `check_fit`."""
    check = result if isinstance(result, FitCheck) else check_fit(result)
    with canvas(9.5, 3.3, path) as figure:
        means, pairs, sums = figure.subplots(1, 3, width_ratios=[1, 1, 1.3])
        for ax, kind, title in [(means, "mean", "Means"), (pairs, "pair", "Pair frequencies")]:
            own = (check.kinds == kind) & np.isfinite(check.observed)
            x, y, top = (
                check.observed[own],
                check.simulated[own],
                1.08 * max([0.01, *check.observed[own], *check.simulated[own]]),
            )
            ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
            ax.scatter(x, y, 16 if len(x) < 100 else 6, POSITIVE, alpha=0.7, linewidths=0, rasterized=len(x) > 3000)
            ax.set(xlim=(0, top), ylim=(0, top), xlabel="observed", ylabel="simulated", title=title)
        is_chain = "run" in check.kinds
        own = check.kinds == ("run" if is_chain else "sum")
        observed, simulated, se, totals = check.observed[own], check.simulated[own], check.se[own], np.arange(own.sum())
        sums.bar(totals, observed, color="0.78", label="observed")
        sums.errorbar(
            totals,
            simulated,
            1.96 * se,
            fmt="o",
            color=POSITIVE,
            markersize=2.5,
            linewidth=0.9,
            label="simulated, with 95% range",
        )
        present = totals[np.fmax(observed, simulated) > 1e-4]
        sums.set(
            xlim=(present[0] - 1, present[-1] + 1),
            xlabel="steps" if is_chain else "sum of the states",
            ylabel="share of runs" if is_chain else "share of rows",
            title="Runs of one symbol" if is_chain else "Sum scores",
        )
        sums.set_ylim(0, 1.3 * np.nanmax([observed, simulated + np.nan_to_num(se)]))
        sums.xaxis.get_major_locator().set_params(integer=True)
        if is_chain:
            sums.set_xticks(totals, [name[7:].replace(" or more", "+") for name in np.array(check.names)[own]])
        sums.legend(loc="upper right", fontsize=8)
    return figure


def stability(result: Stability, path: PathLike | None = None) -> "Figure":
    """The subsamples' correlations with the whole table, as more of it is dropped: their median and 95% range.

    Red bars show the share of the subsamples that failed.
    """
    if not isinstance(result, Stability):
        raise InputError(f"This draws the result of ebmjax.stability, not a {type(result).__name__}.")
    columns, x = stability_columns(result), 100 * result.fractions
    with canvas(5, 3.3, path) as figure:
        ax = figure.add_subplot()
        ax.fill_between(x, columns["lower"], columns["upper"], color=POSITIVE, alpha=0.2, linewidth=0)
        ax.plot(x, columns["median"], "o-", color=POSITIVE, markersize=4)
        if columns["failed"].any():
            ax.bar(x, columns["failed"], 3, color=NEGATIVE, alpha=0.8, label="share of subsamples that failed")
            figure.legend(loc="outside lower center")
        ax.axhline(0.7, color="0.5", linewidth=0.8, linestyle="--")
        ax.set(xlabel="% of the table dropped", ylabel="correlation with the whole table's", xlim=(0, x[-1] + 5))
        ax.set(
            ylim=(min(0, *np.nan_to_num(columns["lower"])), 1.02),
            title=f"Stability of {result.statistic.replace('_', ' ')}: coefficient {result.coefficient:.2f}",
        )
    return figure
