"""Two estimators' covariances side by side, and the bounds of Theorem 5.1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import InputError, printable
from ..estimators import Estimator, log_odds
from ..estimators.estimator import NAMED
from ..models import Model
from ..pandas_labels import with_labels_aligned
from ..results.estimates import Result
from ..runtime.host import on_host
from ..sampling.enumeration import all_states
from .common import criteria
from .covariance import Asymptotics, jackknife_error, limit
from .population import enumerated, population

_TIE = 1e-8  # a ratio of variances this near 1 is taken as 1


class Comparison(Result):
    """The `first` estimator's `Asymptotics` against the `second`'s.

    Attributes:
        log_det_difference: log det Σ₁ − log det Σ₂, which is negative where the first is better.
        efficiency: the second's variance over the first's, per parameter. At 0.5 the first needs twice the rows.
        overall_efficiency: the same for the whole ellipsoid, (det Σ₂/det Σ₁)^(1/P).
        eigenvalues: those of Σ₁ − Σ₂, in rising order.
        ratios: the variance of the first over that of the second along each principal direction, in rising order.
        order: by the positive-definite ordering, the first is `better`, `worse` or `equal`, or else `indefinite`. From
            sampled states it is `undetermined`.
        log_det_difference_error, efficiency_error: Monte Carlo errors, from the same draws for both.
    """

    first: Asymptotics
    second: Asymptotics
    log_det_difference: float
    efficiency: np.ndarray
    overall_efficiency: float
    eigenvalues: np.ndarray
    ratios: np.ndarray
    order: str
    log_det_difference_error: float
    efficiency_error: np.ndarray

    def __repr__(self) -> str:
        names = printable(f"{self.first.label} against {self.second.label}")
        return f"<Comparison of {names}: {self.order}, log det difference {self.log_det_difference:z.6f}>"


def _relative_eigenvalues(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    from scipy.linalg import eigh

    root = np.sqrt(b.diagonal())
    return eigh(a / root / root[:, None], b / root / root[:, None], eigvals_only=True)


def comparison(first: Asymptotics, second: Asymptotics) -> Comparison:
    """From two results on one population."""
    for result in (first, second):
        if result.status != "ok":
            raise InputError(f"There is nothing to compare. {result.notes[-1]}")
    free = first._free
    a, b = (result.sigma[np.ix_(free, free)] for result in (first, second))
    ratios = _relative_eigenvalues(a, b)
    order = ["equal", "better", "worse", "indefinite"][int(ratios[0] < 1 - _TIE) + 2 * int(ratios[-1] > 1 + _TIE)]
    logs = np.append(np.log(a.diagonal() / b.diagonal()), first.log_det - second.log_det)
    with np.errstate(invalid="ignore"):
        changes = first._replicates - second._replicates - logs
    errors = jackknife_error(changes.sum(axis=0), (changes**2).sum(axis=0))
    efficiency, error = np.full((2, len(free)), np.nan)
    efficiency[free] = np.exp(-logs[:-1])
    error[free] = efficiency[free] * errors[:-1]
    return Comparison(
        first=first,
        second=second,
        log_det_difference=float(logs[-1]),
        efficiency=efficiency,
        overall_efficiency=float(np.exp(-logs[-1] / free.sum())),
        eigenvalues=np.linalg.eigvalsh(a - b),
        ratios=ratios,
        order=order if first.exact else "undetermined",
        log_det_difference_error=float(errors[-1]),
        efficiency_error=error,
    )


@on_host(pure="population_covariance")
def compare(
    model: Model,
    first: Estimator | str,
    second: Estimator | str,
    params: Any = None,
    *,
    fixed: Any = None,
    **options: Any,
) -> Comparison:
    """Which of two estimators is more efficient, and by how much. The options are those of `asymptotics`.

    An estimator that is inconsistent or singular is refused, and so are Gibbs chains that have not mixed. Under a
    `truth` outside the model, each Σ is about its own estimator's θ∞, so look at their `bias` too.

    >>> import ebmjax as ebm
    >>> result = ebm.compare(ebm.ThreeSiteMachine(), "rm", "pl", [-2, -2, -2, 2, 2, 2])
    >>> result.order, result.eigenvalues[[0, -1]].round(4).tolist()
    ('indefinite', [-6.5053, 10.8816])
    """
    with population(model, params, **{"method": "auto", **options}) as rows:
        return comparison(*(limit(rows, chosen, name, fixed) for name, chosen in criteria([first, second]).items()))


class Bounds(Result):
    """Theorem 5.1's claim that l·Σ_PL ≼ Σ_RM ≼ h·Σ_PL, checked for one model.

    Attributes:
        l, h: V_min²/q_max⁴ and V_max²/q_min⁴, over all conditionals q and their variances V = q(1−q).
        q_min, q_max, v_min, v_max: those extremes.
        width: log h − log l.
        holds: whether the claim holds: `comparison.ratios` all lie between l and h.
        proof_holds: whether the proof's step 4V_min²·J_PL ≼ J_RM ≼ 4V_max²·J_PL does. Often it does not.
        comparison: `rm` against `pl`.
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
    """q_min, q_max, V_min and V_max."""
    if max(model.sizes) > 2 or len(model.sizes) > 24:
        raise InputError("Theorem 5.1 is about binary sites, and its bounds need every state: at most 24 sites.")
    x = all_states(model.sizes)
    if y is not None:
        x, y = np.tile(x, (len(y), 1)), jnp.repeat(jnp.asarray(y), len(x), axis=0)
    size = abs(log_odds(model, "pl", params, x, y))
    near, far = size.min(), size.max()
    low, high = jax.nn.sigmoid(-far), jax.nn.sigmoid(far)
    return low, high, low * high, jax.nn.sigmoid(near) * jax.nn.sigmoid(-near)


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
    with enumerated(model, params, y) as rows:
        true = model.unflatten(rows.theta)
        q_min, q_max, v_min, v_max = map(float, _extremes(model, true, rows.contexts))
        low, high = map(float, bound_coefficients(model, true, rows.contexts))
        both = comparison(limit(rows, NAMED["rm"], "rm"), limit(rows, NAMED["pl"], "pl"))
    if not low > 0:
        raise InputError("Some conditional probability is 0 or 1, so the bounds of Theorem 5.1 say nothing here.")

    def within(ratios: np.ndarray, least: float, most: float) -> bool:
        return bool(least * (1 - _TIE) <= ratios[0] and ratios[-1] <= most * (1 + _TIE))

    return Bounds(
        l=low,
        h=high,
        width=float(np.log(high) - np.log(low)),
        q_min=q_min,
        q_max=q_max,
        v_min=v_min,
        v_max=v_max,
        holds=within(both.ratios, low, high),
        proof_holds=within(_relative_eigenvalues(both.first.J, both.second.J), 4 * v_min**2, 4 * v_max**2),
        comparison=both,
    )
