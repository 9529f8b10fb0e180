"""Theorem 5.1's bounds on the covariance of ratio matching, in terms of the pseudolikelihood's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...estimators import log_odds
from ...estimators.estimator import NAMED
from ...models import Model
from ...pandas_labels import with_labels_aligned
from ...results.estimates import Result
from ...runtime.host import on_host
from ...runtime.packed_y import with_y_packed
from ...sampling.enumeration import all_states
from ..comparison import TIE, Comparison, comparison, relative_eigenvalues
from ..covariance.asymptotic import asymptotics_in
from ..populations.building import enumerated


class Bounds(Result):
    """Theorem 5.1's claim that l·Σ_PL ≼ Σ_RM ≼ h·Σ_PL, checked for one model.

    Attributes:
        l, h: V_min²/q_max⁴ and V_max²/q_min⁴, over all conditionals q and their variances V = q(1−q).
        q_min, q_max, v_min, v_max: the extremes of q and of V.
        width: log h − log l.
        holds: whether the claim holds: `comparison.ratios` all lie between l and h.
        proof_holds: whether the proof's step 4V_min²·J_PL ≼ J_RM ≼ 4V_max²·J_PL holds. Often it does not.
        comparison: the comparison of `rm` with `pl`.
    """

    l: float  # noqa: E741 (the paper's name)
    h: float
    width: float
    q_min: float
    q_max: float
    v_min: float
    v_max: float
    holds: bool
    proof_holds: bool
    comparison: Comparison

    def __repr__(self) -> str:
        return f"<Bounds: l = {self.l:.6g}, h = {self.h:.6g}, {'hold' if self.holds else 'DO NOT HOLD'}>"


def _extremes(model: Model, params: Any, y: Any) -> tuple[Array, Array, Array, Array]:
    """The extremes q_min, q_max, V_min and V_max of the conditionals q = P(x_d | x_−d) and of V = q(1−q)."""
    if max(model.sizes) > 2 or len(model.sizes) > 24:
        raise InputError("Theorem 5.1 is about binary sites, and its bounds need every state: at most 24 sites.")
    x = all_states(model.sizes)
    if y is not None:
        repeated_y = jnp.repeat(jnp.asarray(y), len(x), axis=0)
        x = np.tile(x, (len(y), 1))
        y = repeated_y
    magnitudes = abs(log_odds(model, "pl", params, x, y))
    q_min = jax.nn.sigmoid(-magnitudes.max())
    q_max = jax.nn.sigmoid(magnitudes.max())
    v_max = jax.nn.sigmoid(magnitudes.min()) * jax.nn.sigmoid(-magnitudes.min())
    return q_min, q_max, q_min * q_max, v_max


@with_y_packed
@with_labels_aligned
def bound_coefficients(model: Model, params: Any, y: Any = None) -> Array:
    """[l, h] = [V_min²/q_max⁴, V_max²/q_min⁴] of Theorem 5.1. It is pure, so it can be a statistic of `sweep`."""
    q_min, q_max, v_min, v_max = _extremes(model, params, y)
    return jnp.stack([(v_min / q_max**2) ** 2, (v_max / q_min**2) ** 2])


@on_host(pure="population_covariance")
def bounds(model: Model, params: Any, *, y: Any = None) -> Bounds:
    """Theorem 5.1's l and h for a binary model, and whether they do bound `rm`'s covariance by `pl`'s.

    One step of the paper's proof fails for some models, so the conclusion is computed here and not assumed.

    >>> import ebmjax as ebm
    >>> ebm.bounds(ebm.Ising(2), [0, 0, 0])
    <Bounds: l = 1, h = 1, hold>
    """
    with enumerated(model, params, y) as distribution:
        true_params = model.unflatten(distribution.theta)
        q_min, q_max, v_min, v_max = map(float, _extremes(model, true_params, distribution.contexts))
        low, high = map(float, bound_coefficients(model, true_params, distribution.contexts))
        rm_against_pl = comparison(*(asymptotics_in(distribution, NAMED[name], name) for name in ("rm", "pl")))
    if not low > 0:
        raise InputError("Some conditional probability is 0 or 1, so the bounds of Theorem 5.1 say nothing here.")

    def within(ratios: np.ndarray, least: float, most: float) -> bool:
        return bool(least * (1 - TIE) <= ratios[0] and ratios[-1] <= most * (1 + TIE))

    return Bounds(
        l=low,
        h=high,
        width=float(np.log(high) - np.log(low)),
        q_min=q_min,
        q_max=q_max,
        v_min=v_min,
        v_max=v_max,
        holds=within(rm_against_pl.ratios, low, high),
        proof_holds=within(
            relative_eigenvalues(rm_against_pl.first.J, rm_against_pl.second.J), 4 * v_min**2, 4 * v_max**2
        ),
        comparison=rm_against_pl,
    )
