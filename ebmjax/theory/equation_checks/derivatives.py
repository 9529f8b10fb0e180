"""`check_derivatives`: a criterion's automatic derivatives against the closed forms of Eqs. 3.6 and 3.7."""

from typing import Any

import jax
import numpy as np
from jax import Array

from ...errors import InputError
from ...estimators import Estimator, equations, hessian, scores
from ...estimators.arguments import checked_arguments, frozen_criterion
from ...estimators.estimator import as_estimator
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...results.estimates import Result
from ...runtime.host import on_host
from ...runtime.precision import precision
from ...runtime.programs import program
from ..arguments import flat_theta
from .closed_form import Components, components_of, relative_error, transfer_derivatives

TOLERANCE = 1e-10
DIFFERENCE_TOLERANCE = 1e-5

_DIFFERENCE_STEP = 1e-4


class DerivativeCheck(Result):
    """How far automatic derivatives are from the closed form.

    Each error is the largest difference divided by the largest entry. Where all entries nearly cancel, as when one
    state has all the probability, it is divided by a thousandth of the terms that cancel.

    Attributes:
        score_error, hessian_error: the errors of ∇m (Eq. 3.6) and of the mean of ∇²m (Eq. 3.7).
        difference_error: the error of the closed-form scores against finite differences of m along one random
            direction. It shows a fault that both forms would share, such as a wrong `custom_jvp` or a
            `stop_gradient` in the energy.
        passed: whether the first two are under 1e-10, and the third under 1e-5.
        scores, hessian: the closed forms, [N, P] and [P, P].
        terms: the three lines of Eq. 3.7, [3, P, P]: those in g″, in ∇²E and in the covariance of ∇E.
    """

    score_error: float
    hessian_error: float
    difference_error: float
    scores: np.ndarray
    terms: np.ndarray

    @property
    def hessian(self) -> np.ndarray:
        return self.terms.sum(axis=0)

    @property
    def passed(self) -> bool:
        close = self.score_error < TOLERANCE and self.hessian_error < TOLERANCE
        return close and self.difference_error < DIFFERENCE_TOLERANCE

    def __repr__(self) -> str:
        errors = (
            f"score {self.score_error:.1e}, Hessian {self.hessian_error:.1e}, differences {self.difference_error:.1e}"
        )
        return f"<DerivativeCheck {'passed' if self.passed else 'FAILED'}: {errors}>"


@on_host(pure="hessian")
def check_derivatives(
    model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None, *, derivatives: Any = None
) -> DerivativeCheck:
    """Compare `scores`, `hessian` and `jax.hessian` on the rows x with Eqs. 3.6 and 3.7 in closed form, in float64.

    g′ and g″ are written out for the named estimators, and otherwise come from g alone. To check your own, pass
    `derivatives`: a function from an array of R to the pair (g′, g″). A set may have at most 65,536 members.

    >>> import ebmjax as ebm
    >>> model = ebm.RBM(3, 2)
    >>> ebm.check_derivatives(model, "rm", np.linspace(-1, 1, model.size), [[0, 1, 1], [1, 0, 0]]).passed
    True
    """
    estimator = as_estimator(estimator)
    theta = flat_theta(model, params)
    with precision(np.dtype(float)):
        params = model.unflatten(theta)
        rows = jax.device_get(checked_arguments(model, params, x, y)[1])
        m = frozen_criterion(model, estimator, rows)
        each_row = components_of(m.model, m.estimator.neighborhood, theta, rows.x, rows.y)
        closed_scores = np.zeros((len(rows.x), model.size))
        terms = np.zeros((3, model.size, model.size))
        slopes = np.zeros(len(rows.x))
        differences = np.zeros(len(rows.x))
        # The largest change in ∇E and the largest sum of |g′·R| set the rounding error where terms nearly cancel.
        largest_change = 0.0
        largest_weight = 0.0
        for number, components in enumerate(each_row):
            if np.isnan(components.r).any():
                raise InputError(
                    f"The energy is NaN or infinite at row {number}, or NaN at a neighbor. Use possible states."
                )
            first, second = _component_weights(m.estimator, components, derivatives)
            closed_scores[number] = first @ components.log_ratio_gradients
            terms[0] += components.outer_products(second + first)
            terms[1] += components.energy_curvature(first)
            terms[2] -= components.covariance(first)
            largest_change = max(largest_change, abs(components.gradient_changes).max())
            largest_weight = max(largest_weight, abs(first).sum())
            slopes[number], differences[number] = _along_a_line(m.estimator, components, closed_scores[number], number)
        terms /= len(rows.x)

        plain_scores, plain_hessian = _plain_derivatives(m, theta, rows)
        automatic_scores = np.array([scores(m.model, m.estimator, params, rows.x, rows.y), plain_scores])
        automatic_hessians = np.array([hessian(m.model, m.estimator, params, rows.x, rows.y), plain_hessian])
    score_scale = 1e-3 * largest_weight * largest_change
    hessian_scale = max(abs(terms).max(), score_scale * largest_change)
    return DerivativeCheck(
        score_error=relative_error(automatic_scores, closed_scores, score_scale),
        hessian_error=relative_error(automatic_hessians, terms.sum(axis=0), hessian_scale),
        difference_error=relative_error(differences, slopes, 1e-4 * max(abs(closed_scores).max(), largest_weight)),
        scores=closed_scores,
        terms=terms,
    )


def _component_weights(estimator: Estimator, components: Components, derivatives: Any) -> tuple[np.ndarray, np.ndarray]:
    """g′·R/C and g″·R²/C for each of the C components, with g′ and g″ from the user's `derivatives` if given."""
    r = components.r
    _, g1, g2 = transfer_derivatives(estimator, r, components.s)
    if derivatives is not None:
        g1, g2 = (np.broadcast_to(np.asarray(values, float), r.shape) for values in derivatives(r))
    has_others = components.s > 0
    return np.where(has_others, g1 * r, 0) / len(r), np.where(has_others, g2 * r**2, 0) / len(r)


@program
def _plain_derivatives(summed: Criterion, theta: Array, rows: Row) -> tuple[Array, Array]:
    """The scores and H by `jax.grad` and `jax.hessian` themselves."""

    def m(theta: Array, row: Row) -> Array:
        return summed(summed.prepare(theta), row) / summed.estimator.neighborhood.count(summed.model.sizes)

    return equations.scores(m, theta, rows), equations.hessian(m, theta, rows)


def _along_a_line(estimator: Estimator, components: Components, score: np.ndarray, seed: int) -> tuple[float, float]:
    """The slope of m in a random direction: from the score, and by fourth-order central differences."""
    largest_changes = np.maximum(abs(components.gradient_changes).max(axis=(0, 1)), 1)
    direction = np.random.default_rng(seed).normal(size=len(score)) / largest_changes / np.sqrt(len(score))

    def m(step: float) -> float:
        theta = components.theta + step * direction
        moved = Components.at(components.model, theta, components.states, components.y, components.mask)
        return float(transfer_derivatives(estimator, moved.r, moved.s)[0].mean())

    h = _DIFFERENCE_STEP
    return score @ direction, (8 * (m(h) - m(-h)) - m(2 * h) + m(-2 * h)) / (12 * h)
