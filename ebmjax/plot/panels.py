"""The fits that one figure shows, and their weights on one scale."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..analysis import GroupComparison
from ..analysis.group_result import titled_fits
from ..analysis.network import answer_shares, is_signed, pairwise, scale_doubts, weight_matrix
from ..errors import InputError, warn
from ..fitting import Fit
from ..results.estimates import has_errors
from .canvas import label

_MOST_NODES = 500


def panels(result: Any) -> dict[str, Fit]:
    """The fits to draw, by title."""
    if isinstance(result, GroupComparison):
        result = {f"{title} (n = {fit.n:,.10g})": fit for title, fit in titled_fits(result).items()}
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


def weight_matrices(fits: dict[str, Fit], scale: float | None, standardised: bool | None) -> tuple[np.ndarray, float]:
    """The weights [fits, D, D], with NaN where a failed fit's value is arbitrary, and the largest of the rest.

    All the fits are standardised by the same frequencies, so that their edges differ only as their couplings do.
    """
    for doubt in scale_doubts(next(iter(fits.values())), standardised):
        warn(doubt)
    shares, matrices = None, []
    if standardised:
        each: Any = [answer_shares(fit, True) for fit in fits.values()]
        shares = np.average(each, axis=0, weights=[fit.n for fit in fits.values()])
    for fit in fits.values():
        arbitrary = False if fit.converged else (not has_errors(fit) or np.isnan(fit.se)) & ~fit.left_out
        matrices.append(weight_matrix(pairwise(fit), np.where(arbitrary, np.nan, fit.theta), shares))
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale is the weight that is drawn strongest, and must be positive; got {scale!r}.")
    return np.array(matrices), scale or float(np.nan_to_num(np.abs(matrices)).max()) or 1.0


def weight_name(fit: Fit, standardised: bool | None) -> str:
    return "standardised " * bool(standardised) + (
        "coupling" if is_signed(pairwise(fit)) else "size of the coupling table"
    )
