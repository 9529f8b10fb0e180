"""The unnormalised probability of the observed cells of incomplete rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.missing import MOST_COMPLETIONS
from ..models import Model
from .exact import EnumeratedSums, exact_sums
from .forbidden_clamps import forbidden_rows
from .query import query


def observed_log_sums(model: Model, params: Any, x: np.ndarray, y: Any) -> np.ndarray:
    """log Σ exp(−E) over each row's missing cells, which are −1 in x [N, D]. Less log Z, it is the log-likelihood [N].

    It is NaN for a row whose missing cells have too many joint states, unless the graph is narrow.
    """
    with query(model, params, y, x, guarded=False) as request:
        exact = exact_sums(request, "auto", (), math.inf)
        if exact is not None:
            return np.where(forbidden_rows(request), -np.inf, exact.log_sums())
        values = np.full(len(x), np.nan)
        can_list = np.log2(np.where(x < 0, model.sizes, 1)).sum(axis=1) <= math.log2(MOST_COMPLETIONS) + 1e-9
        if can_list.any():
            listed = replace(request, clamp=request.clamp[can_list], y=request.y_at(can_list))
            values[can_list] = EnumeratedSums(listed).log_sums()
        return values
