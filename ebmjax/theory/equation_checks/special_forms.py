"""The paper's simplified H and J for a well-specified model (§4.1–4.3), and the long forms of `rm` and `gsm`."""

from typing import Any

import jax
import numpy as np

from ...data.table import distinct_rows
from ...errors import InputError, unknown
from ...estimators import Estimator, criterion, log_odds
from ...estimators.arguments import checked_arguments
from ...estimators.estimator import NAMED, is_named
from ...models import Model
from ...runtime.host import on_host
from ...runtime.precision import precision
from ..arguments import flat_theta
from ..covariance.moments import moments
from ..populations.building import enumerated
from .closed_form import components_of, relative_error

_MAX_STATES = 2**12
_SOURCES = {"ml": "Fisher information", "pl": "Eqs. 4.17 and 4.18", "rm": "§4.3"}  # of the formulas for H and J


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
    with enumerated(model, params, y) as distribution, precision(np.dtype(float)):
        rows = distribution.rows
        if len(rows.weight) > _MAX_STATES:
            raise InputError(f"This check takes at most {_MAX_STATES:,} states, and there are {len(rows.weight):,}.")
        theta = flat_theta(model, params)
        each_state = components_of(distribution.model, NAMED[estimator].neighborhood, theta, rows.data.x, rows.data.y)
        h = np.zeros((model.size, model.size))
        j = np.zeros((model.size, model.size))
        for p, components in zip(rows.weight, each_state, strict=True):
            equal_weights = np.full(len(components.r), 1 / len(components.r))
            if estimator == "rm":
                h -= 2 * p * components.outer_products(equal_weights * components.r**2)
                score = (2 * equal_weights * components.r * components.s) @ components.log_ratio_gradients
            else:
                h -= p * components.covariance(equal_weights)
                score = equal_weights @ components.log_ratio_gradients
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
    params = model.unflatten(flat_theta(model, params))
    if max(model.sizes) > 2 or model.conditional:
        raise InputError("The long forms are for binary sites and no y.")
    with precision(np.dtype(float)):
        x = np.asarray(checked_arguments(model, params, x, None)[1].x, np.int8)
        modelled = np.asarray(jax.nn.sigmoid(log_odds(model, "pl", params, x)))
    # The empirical P(x_d | x_−d) is the count of a row over the count of the rows that equal it at the other sites.
    same_row = distinct_rows(x)[1]
    empirical = np.zeros(x.shape)
    for site in range(x.shape[1]):
        same_elsewhere = distinct_rows(np.where(np.arange(x.shape[1]) == site, 0, x))[1]
        empirical[:, site] = np.bincount(same_row)[same_row] / np.bincount(same_elsewhere)[same_elsewhere]
    if estimator == "rm":
        return float(-np.mean((empirical - modelled) ** 2 + ((1 - empirical) - (1 - modelled)) ** 2))
    return float(-np.sum((1 / modelled - 1 / empirical) ** 2))


def special_form_errors(model: Model, estimator: Estimator, theta: np.ndarray, y: Any) -> dict[str, float]:
    """The relative error of the library's results against each of these forms that applies, by its description."""
    name = estimator.name if is_named(estimator) else None
    errors = {}
    if name in _SOURCES:
        h, j = well_specified_form(model, name, theta, y=y)
        with enumerated(model, theta, y) as distribution:
            computed = moments(distribution.criterion(estimator), distribution.theta, distribution.device_rows)
            computed = jax.device_get(computed)
        errors[f"H and J, {_SOURCES[name]}"] = max(relative_error(computed.H, h), relative_error(computed.J, j))
    if name in ("rm", "gsm") and max(model.sizes) == 2 and y is None:
        with enumerated(model, theta, y) as distribution:
            if np.isinf(distribution.logits).any():
                return errors
            # The table has every state, in unequal numbers. The two forms differ by a constant, so their changes
            # between two values of θ are compared.
            x = np.repeat(distribution.rows.data.x, 1 + np.arange(distribution.logits.size) % 3, axis=0)
            points = [model.unflatten(theta), model.unflatten((theta + model.flatten(model.params)) / 2)]
            long = np.array([long_form(model, name, point, x) for point in points])
            short = (2 if name == "rm" else x.size) * np.array([criterion(model, name, point, x) for point in points])
        equation = "4.19" if name == "rm" else "4.21"
        errors[f"long form, Eq. {equation}"] = relative_error(np.diff(long), np.diff(short), abs(long).max())
    return errors
