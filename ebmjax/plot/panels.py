"""The fits that one figure shows, a panel for each, and their edge weights on a common scale."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..analysis import GroupComparison
from ..analysis.groups.result import titled_fits
from ..analysis.networks.weights import answer_shares, is_signed, pairwise, scale_warnings, weight_matrix
from ..errors import InputError, warn
from ..fitting import Fit
from ..fitting.result.fit import ended_as_asked
from .canvas import label

_MOST_NODES = 500


def panels(result: Any) -> dict[str, Fit]:
    """The fits to draw, by the titles of their panels. The title of a fit that failed ends in its status."""
    if isinstance(result, GroupComparison):
        result = {f"{title} (n = {fit.n:,.10g})": fit for title, fit in titled_fits(result).items()}
    fits = result if isinstance(result, Mapping) and result else {"": result}
    kinds = {(is_signed(pairwise(fit)), tuple(fit.coding)) for fit in fits.values()}
    if len(kinds) > 1:
        raise InputError(
            "Fits in one figure must have the same columns, in the same order, and the same kind of model."
        )
    variables = len(next(iter(fits.values())).coding)
    if variables > _MOST_NODES:
        raise InputError(
            f"The figure would have {variables:,} variables, and the limit is {_MOST_NODES}. Export it instead."
        )
    return {_panel_title(name, fit): fit for name, fit in fits.items()}


def _panel_title(name: object, fit: Fit) -> str:
    return label(name) if ended_as_asked(fit) else f"{label(name)} {fit.status.upper()}"


def weight_matrices(fits: dict[str, Fit], scale: float | None, standardised: bool | None) -> tuple[np.ndarray, float]:
    """The edge weights [fits, D, D], and the weight to draw strongest: `scale`, or else the largest.

    A weight is NaN where a failed fit's value is arbitrary. All the fits are standardised by the same frequencies, so
    that their edges differ only as their couplings do.
    """
    for message in scale_warnings(next(iter(fits.values())), standardised):
        warn(message)
    shares = None
    if standardised:
        shares_by_fit: Any = [answer_shares(fit, True) for fit in fits.values()]
        shares = np.average(shares_by_fit, axis=0, weights=[fit.n for fit in fits.values()])
    matrices = [weight_matrix(pairwise(fit), _meaningful_estimates(fit), shares) for fit in fits.values()]
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale is the weight that is drawn strongest, and must be positive; got {scale!r}.")
    largest = float(np.nan_to_num(np.abs(matrices)).max())
    return np.array(matrices), scale or largest or 1.0


def _meaningful_estimates(fit: Fit) -> np.ndarray:
    """θ, with NaN for each parameter of a failed fit that has no standard error and that no lasso set to zero."""
    if ended_as_asked(fit):
        return fit.theta
    lacks_error = np.isnan(fit.se) if fit.errors.ready else np.ones(len(fit.theta), bool)
    return np.where(lacks_error & ~fit.left_out, np.nan, fit.theta)


def weight_name(fit: Fit, standardised: bool | None) -> str:
    """What a legend calls the fit's edge weights."""
    name = "coupling" if is_signed(pairwise(fit)) else "size of the coupling table"
    return f"standardised {name}" if standardised else name
