"""The paper's simplified H and J for a well-specified model (§4.1–4.3), and the long forms of `rm` and `gsm`."""

from typing import Any

import jax
import numpy as np

from ..data.table import distinct_rows
from ..errors import InputError, unknown
from ..estimators import Estimator, criterion, log_odds
from ..estimators.arguments import checked_arguments
from ..estimators.estimator import NAMED, is_named
from ..models import Model
from ..runtime.host import on_host
from ..runtime.precision import precision
from .closed_form import neighborhoods_of, relative_error
from .common import flat
from .moments import moments
from .population import enumerated

_MOST_STATES = 2**12


@on_host(pure="population_covariance")
def well_specified_form(model: Model, estimator: str, params: Any, *, y: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """H and J [P, P] of `ml`, `pl` or `rm` by the paper's formulas for a true model, to check `asymptotics` against.

    With a_d = E[∇E | x_−d] − ∇E(x), q_d = P(x_d | x_−d) and means over the sites d:

    - `ml`: J = −H = Cov(∇E), the Fisher information.
    - `pl`: H = −E[mean Cov(∇E | x_−d)] and J = E[(mean a_d)(mean a_d)ᵀ] (Eqs. 4.17 and 4.18).
    - `rm`: H = −2·E[mean q_d²·a_d a_dᵀ], and J is `pl`'s with each a_d weighted by 2·q_d(1−q_d).

    It loops over the states on the host, and takes at most 4,096 of them.

    >>> import ebmjax as ebm
    >>> [a.tolist() for a in well_specified_form(ebm.Ising(1), "pl", [0.0])]
    [[[-0.25]], [[0.25]]]
    """
    if estimator not in ("ml", "pl", "rm"):
        raise unknown("well-specified form for", estimator, ["ml", "pl", "rm"])
    with enumerated(model, params, y) as rows, precision(np.dtype(float)):
        (x, y, *_), weights = rows.rows.data, rows.rows.weight
        if len(x) > _MOST_STATES:
            raise InputError(f"This check takes at most {_MOST_STATES:,} states, and there are {len(x):,}.")
        every = neighborhoods_of(rows.model, NAMED[estimator].neighborhood, flat(model, params), x, y)
        h, j = np.zeros((2, model.size, model.size))
        for p, local in zip(weights, every, strict=True):
            even = np.full(len(local.r), 1 / len(local.r))
            if estimator == "rm":
                h -= 2 * p * local.pull.T * (even * local.r**2) @ local.pull
                score = (2 * even * local.r * local.s) @ local.pull
            else:
                h -= p * local.covariance(even)
                score = even @ local.pull
            j += p * np.outer(score, score)
    return h, -h if estimator == "ml" else j


@on_host(pure="criterion")
def long_form(model: Model, estimator: str, params: Any, x: Any) -> float:
    """The criterion of `rm` (Eq. 4.19) or `gsm` (Eq. 4.21), as distances from the binary rows' own conditionals.

    Eq. 4.19 is 2·`criterion` plus a constant. Eq. 4.21 is N·D·`criterion` plus a constant, but only if every flip of a
    row is a row too.
    """
    if estimator not in ("rm", "gsm"):
        raise unknown("long form for", estimator, ["rm", "gsm"])
    params = model.unflatten(flat(model, params))
    if max(model.sizes) > 2 or model.conditional:
        raise InputError("The long forms are for binary sites and no y.")
    with precision(np.dtype(float)):
        x = np.asarray(checked_arguments(model, params, x, None)[1].x, np.int8)
        modelled = np.asarray(jax.nn.sigmoid(log_odds(model, "pl", params, x)))
    whole, seen = distinct_rows(x)[1], np.zeros(x.shape)
    for d in range(x.shape[1]):
        rest = distinct_rows(np.where(np.arange(x.shape[1]) == d, 0, x))[1]
        seen[:, d] = np.bincount(whole)[whole] / np.bincount(rest)[rest]
    if estimator == "rm":
        return float(-np.mean((seen - modelled) ** 2 + ((1 - seen) - (1 - modelled)) ** 2))
    return float(-np.sum((1 / modelled - 1 / seen) ** 2))


def special_form_errors(model: Model, estimator: Estimator, theta: np.ndarray, y: Any) -> dict[str, float]:
    """The relative errors of the library's results against those of these forms that apply, by description."""
    name, errors = estimator.name if is_named(estimator) else None, {}
    if name in ("ml", "pl", "rm"):
        h, j = well_specified_form(model, name, theta, y=y)
        with enumerated(model, theta, y) as rows:
            found = moments(rows.criterion(estimator), rows.theta, rows.device_rows)
            place = {"ml": "Fisher information", "pl": "Eqs. 4.17 and 4.18", "rm": "§4.3"}[name]
            errors[f"H and J, {place}"] = max(
                relative_error(np.array(found.H), h), relative_error(np.array(found.J), j)
            )
    if name in ("rm", "gsm") and max(model.sizes) == 2 and y is None:
        with enumerated(model, theta, y) as rows:
            if np.isinf(rows.logits).any():
                return errors
            x = np.repeat(rows.rows.data.x, 1 + np.arange(rows.logits.size) % 3, axis=0)
            points = [model.unflatten(t) for t in (theta, (theta + model.flatten(model.params)) / 2)]
            long = np.array([long_form(model, name, point, x) for point in points])
            short = (2 if name == "rm" else x.size) * np.array([criterion(model, name, point, x) for point in points])
        equation = "4.19" if name == "rm" else "4.21"
        errors[f"long form, Eq. {equation}"] = relative_error(np.diff(long), np.diff(short), abs(long).max())
    return errors
