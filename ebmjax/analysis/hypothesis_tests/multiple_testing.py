"""Corrections of p-values for multiple testing."""

from typing import Any

import numpy as np

from ...errors import InputError, unknown

CORRECTIONS = ("holm", "fdr")


def adjust(p: Any, method: str = "holm") -> np.ndarray:
    """p-values corrected for their number: `holm` for the chance of any false finding, or `fdr` (Benjamini–Hochberg).

    A NaN stays NaN, and counts as a test that found nothing.

    >>> adjust([0.01, 0.04, 0.03]).round(2).tolist(), adjust([0.01, 0.04, 0.03], "fdr").round(2).tolist()
    ([0.03, 0.06, 0.06], [0.03, 0.04, 0.04])
    """
    if method not in CORRECTIONS:
        raise unknown("correction", method, CORRECTIONS)
    p = np.asarray(p, float)
    if p.ndim != 1 or np.any((p < 0) | (p > 1)):
        raise InputError("p must be a list of p-values, from 0 to 1.")
    order = np.argsort(p)
    ascending = np.nan_to_num(p[order], nan=1)
    rank = np.arange(len(p))
    corrected = np.empty(len(p))
    if method == "holm":
        corrected[order] = np.maximum.accumulate(ascending * (len(p) - rank))
    else:
        corrected[order] = np.minimum.accumulate((ascending * len(p) / (rank + 1))[::-1])[::-1]
    return np.where(np.isnan(p), np.nan, corrected.clip(max=1))
