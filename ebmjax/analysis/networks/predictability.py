"""How well each node of a network is predicted by the others."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError
from ...estimators import conditionals
from ...fitting import Fit
from ...fitting.recipe import recipe_of
from ...runtime.host import on_host
from ...runtime.precision import precision, working_dtype

if TYPE_CHECKING:
    import pandas as pd


@on_host()
def predictability(fit: Fit, data: Any = None, y: Any = None) -> "pd.DataFrame":
    """A row per variable, with how well the others and any covariates predict it (Haslbeck and Waldorp 2018).

    `r2` is the share of its variance that its conditional mean explains. For unordered levels it is the same share of
    their indicators' variances. `accuracy` is how often the most probable level is the right one, and `baseline` how
    often the commonest level is. `normalised_accuracy` is the share of the baseline's errors that are avoided.

    By default it uses the fit's own complete rows and their weights, so it is a little optimistic. `data` gives other
    rows, such as held-out ones.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> ebm.predictability(fit).loc["a"].round(2).to_dict()
    {'r2': 0.36, 'accuracy': 0.8, 'baseline': 0.5, 'normalised_accuracy': 0.6}
    """
    import pandas as pd

    x, probabilities, weight = _fitted_rows(fit) if data is None else _given_rows(fit, data, y)
    weight = weight / weight.sum()
    states = np.arange(probabilities.shape[2])
    indicators = x[..., None] == states
    shares = np.einsum("n,nda->da", weight, indicators)
    scores = states[:, None] if fit.model.column_rules.is_ordered else np.eye(len(states))

    def mean_squared_error(predicted: np.ndarray) -> np.ndarray:
        return weight @ np.sum(((indicators - predicted) @ scores) ** 2, axis=2)

    accuracy = weight @ (probabilities.argmax(axis=2) == x)
    baseline = shares.max(axis=1)
    nan_if_constant = np.where(baseline < 1 - 1e-12, 1, np.nan)
    columns = {
        "r2": 1 - mean_squared_error(probabilities) / (mean_squared_error(shares) * nan_if_constant),
        "accuracy": accuracy,
        "baseline": baseline,
        "normalised_accuracy": (accuracy - baseline) / ((1 - baseline) * nan_if_constant),
    }
    return pd.DataFrame(columns, index=pd.Index(list(fit.coding), name="name"))


def _fitted_rows(fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The complete rows [N, D] of the fit's table, their conditional probabilities [N, D, max q], and their weights."""
    table = recipe_of(fit, "Without data, predictability").problem.table
    is_complete = (table.x >= 0).all(axis=1)
    if not is_complete.any():
        raise InputError("Predictability needs complete rows, and this table has none. Pass some as data.")
    x = table.x[is_complete]
    y = None if table.y is None else table.y[is_complete]
    with precision(working_dtype(None)):
        probabilities = np.asarray(conditionals(fit.model, fit.params, x, y))
    return x, probabilities, (table.counts * table.weights)[is_complete]


def _given_rows(fit: Fit, data: Any, y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The complete rows [N, D] of `data`, their conditional probabilities [N, D, max q], and equal weights."""
    probabilities = fit.conditionals(data, y)
    is_complete = ~np.isnan(probabilities[:, 0, 0])
    return fit.encode(data)[is_complete], probabilities[is_complete], np.ones(is_complete.sum())
