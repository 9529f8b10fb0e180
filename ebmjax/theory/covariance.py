"""`asymptotics`: where an estimator converges, and its covariance there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..api import fit
from ..engine.factor import Factor, parameters_in
from ..errors import InputError, collected_warnings, printable, warn
from ..estimators import Estimator
from ..estimators.consistency import inconsistency_notes, is_consistent
from ..estimators.estimator import NAMED, as_estimator, is_likelihood
from ..fitting.parameters import describe, start_and_free
from ..models import Model
from ..results.estimates import Result
from ..runtime.host import Seed, on_host
from .common import label
from .moments import Moments, moments, sampled_fisher
from .population import DRAWS, GROUPS, SWEEPS, Drawn, Enumerated, Population, population

_PLAINLY_OFF = 8  # standard errors, which the mean of 16 groups passes by chance once in a million times


class Asymptotics(Result):
    """An estimator's limit, with √N·(θ̂ − θ∞) → Normal(0, Σ). Vectors and matrices are in the order of `names`.

    Attributes:
        theta, bias: θ∞, and θ∞ less the true parameters.
        H, J, sigma, log_det: E[∇²m], E[∇m ∇mᵀ], Σ = H⁻¹JH⁻¹ and log det Σ, all at θ∞.
        status: `ok`; `inconsistent` if θ∞ is not the true parameters, here or nearby; `singular`; or, if θ∞ was not
            found, `unbounded`, `max_steps` or `stalled`. After `singular`, Σ is NaN for the parameters concerned and
            `log_det` is infinite. Draws that leave its error infinite count as `singular` too. `unmixed` says that the
            draws are not the model's, so no figure can be trusted.
        null: orthonormal columns [P, K] that span the directions in which H is singular.
        exact: whether the states were enumerated.
        theta_error, sigma_error, log_det_error: Monte Carlo errors, in root mean square. They are 0 if `exact`,
            and otherwise NaN unless `log_det` is finite.
        notes: what was found wrong.
    """

    label: str
    names: tuple[str, ...]
    theta: np.ndarray
    bias: np.ndarray
    H: np.ndarray
    J: np.ndarray
    sigma: np.ndarray
    log_det: float
    status: str
    null: np.ndarray
    exact: bool
    theta_error: np.ndarray
    sigma_error: np.ndarray
    log_det_error: float
    notes: tuple[str, ...]
    _free: np.ndarray
    _replicates: np.ndarray  # for each group left out, the free parameters' log variances and then log det Σ

    def __repr__(self) -> str:
        error = "" if self.exact else f" ± {self.log_det_error:.2g}"
        return f"<Asymptotics of {printable(self.label)}: {self.status}, log det Σ = {self.log_det:.6f}{error}>"


@on_host(pure="population_covariance")
def asymptotics(
    model: Model,
    estimator: Estimator | str,
    params: Any = None,
    *,
    truth: Any = None,
    y: Any = None,
    fixed: Any = None,
    method: str = "auto",
    draws: Any = DRAWS,
    sweeps: int = SWEEPS,
    seed: Seed = 0,
    tempering: bool | None = None,
) -> Asymptotics:
    """An estimator's limit θ∞, with H, J and Σ there (Eq. 3.14). From N rows, Var(θ̂) ≈ Σ/N.

    Args:
        params: the true parameters, as a pytree or a flat vector. With `truth`, they are where the search for θ∞
            starts and what `bias` is measured from; if they are left out, it is measured from `ml`'s θ∞.
        truth: a true distribution outside the model: a `Fit`, a pair `(model, params)`, or an array of the states'
            probabilities with an axis per site, after one for the rows of y.
        y: for a conditional model, rows of y, each equally likely.
        fixed: parameters that are held and not estimated, as for `fit`.
        method: `exact` enumerates up to 2^24 states, and `gibbs` samples. `auto` enumerates up to 2^22.
        draws: for `gibbs`, the number of draws. Or your own draws from the model at `params`, in the order in which
            they were made: states [K, D], or [rows of y, K, D].
        sweeps, seed, tempering: for `gibbs`, as for `sample`.

    >>> import ebmjax as ebm
    >>> ebm.asymptotics(ebm.ThreeSiteMachine(), "pl", [2, 2, 2, -2, -2, -2])
    <Asymptotics of pl: ok, log det Σ = 22.126672>
    """
    chosen = as_estimator(estimator)
    sampling = {"method": method, "draws": draws, "sweeps": sweeps, "seed": seed, "tempering": tempering}
    with population(model, params, truth=truth, y=y, **sampling) as rows:
        result = limit(rows, chosen, label(estimator), fixed)
    if result.status not in ("ok", "inconsistent", "unmixed"):  # the draws have warned of the last
        warn(result.notes[-1])
    return result


def limit(
    rows: Population, estimator: Estimator, name: str, fixed: Any = None, with_errors: bool = True
) -> Asymptotics:
    """`asymptotics` on a population, inside its scope. Monte Carlo errors are NaN unless asked for."""
    model = rows.model
    start, _, free = start_and_free(model, rows.theta, fixed)
    theta, status = start.astype(rows.dtype), "converged"
    evaluate = _evaluator(rows, estimator)
    solved = not rows.well_specified or bool(np.any(theta != rows.theta))
    if not solved:
        found = evaluate(theta, None)
        if not np.isfinite(found.H).all() or not np.isfinite(found.J).all():
            raise InputError(_NOT_FINITE.format(name))
        # A test on draws can miss a small bias, so what is known of the estimator comes first.
        solved = isinstance(rows, Drawn) and bool(inconsistency_notes(estimator, model.sizes))
        solved = solved or (
            not is_consistent(estimator, model.sizes) and _is_elsewhere(rows, evaluate, theta, found, free)
        )
    if solved:
        theta, status = _maximiser(rows, estimator, start, free)
        evaluate = _evaluator(rows, estimator, at_truth=False)
        found = evaluate(theta, None)
    reference = rows.theta
    if reference is None and isinstance(rows, Enumerated):
        closest, reached = (theta, status) if is_likelihood(estimator) else _maximiser(rows, NAMED["ml"], start, free)
        reference = closest if reached == "converged" else None

    notes = list(rows.notes)
    bias = theta - (np.nan if reference is None else reference)
    if status in ("converged", "singular"):
        sigma, log_det, null = covariance_of(found, free)
        status = "ok"
        if solved and rows.well_specified:
            status = "inconsistent"
            worst = abs(bias).argmax()
            note = _SAMPLED_BIAS if isinstance(rows, Drawn) else _INCONSISTENT if abs(bias[worst]) > 1e-6 else _SHRINKS
            notes.append(note.format(name, model.names[worst], bias[worst]))
        if null.size:
            status = "singular"
            few = " With sampled states, too few draws can also do this." * isinstance(rows, Drawn)
            notes.append(_SINGULAR.format(name, describe(model, np.isnan(sigma.diagonal()))) + few)
    else:
        sigma, log_det, null = np.full_like(found.H, np.nan), np.inf, np.zeros((model.size, 0))
        theta = bias = np.full(model.size, np.nan)
        notes.append(_NO_LIMIT[status == "unbounded"].format(name))
    if rows.unmixed:  # any other fault may be the draws' own
        status = "unmixed"
        notes = list(rows.notes)

    unset = np.nan if isinstance(rows, Drawn) else 0.0
    no_replicates = np.zeros((0, free.sum() + 1))
    errors = unknown_errors = Errors(np.full(model.size, unset), np.full_like(sigma, unset), unset, no_replicates)
    if with_errors and isinstance(rows, Drawn) and np.isfinite(log_det):
        errors = jackknife(evaluate, theta, found, free, solved, sigma, log_det)
        if status == "ok" and np.isinf(errors.log_det):
            status, log_det, sigma = "singular", np.inf, np.full_like(sigma, np.nan)
            errors = unknown_errors
            notes.append(_UNRESOLVED.format(name))
    return Asymptotics(
        label=name,
        names=model.names,
        theta=theta,
        bias=bias,
        H=found.H,
        J=found.J,
        sigma=sigma,
        log_det=log_det,
        status=status,
        null=null,
        exact=not isinstance(rows, Drawn),
        theta_error=errors.theta,
        sigma_error=errors.sigma,
        log_det_error=errors.log_det,
        notes=tuple(notes),
        _free=free,
        _replicates=errors.replicates,
    )


# From θ and some groups of draws, or None for all rows, to their weighted sums.
Evaluator = Callable[[np.ndarray, Any], Moments]


def _evaluator(rows: Population, estimator: Estimator, at_truth: bool = True) -> Evaluator:
    if not isinstance(rows, Drawn):
        m = rows.criterion(estimator)
        return lambda theta, _: jax.device_get(moments(m, theta, rows.device_rows, at_truth))
    groups, fisher = rows.groups(), at_truth and is_likelihood(estimator)
    if not fisher or not rows.well_specified:
        m = rows.criterion(estimator)

    def evaluate(theta: np.ndarray, chosen: Any) -> Moments:
        total = Moments(0, 0, 0, 0, 0)
        for k in range(GROUPS) if chosen is None else chosen:
            part = sampled_fisher(rows.model, theta, groups[k], rows.width) if fisher else moments(m, theta, groups[k])
            total = Moments(*(a + np.asarray(b) for a, b in zip(total, part, strict=True)))
        return total

    return evaluate


def _is_elsewhere(rows: Population, evaluate: Evaluator, theta: np.ndarray, found: Moments, free: np.ndarray) -> bool:
    """Whether the expected criterion's maximum is not at the truth, or would not follow it."""
    if isinstance(rows, Drawn):
        return looks_biased(evaluate, theta, found, free)
    found = found.restricted(free)
    return bool(found.is_biased() or found.lowest(-found.H) < -1)


def looks_biased(evaluate: Evaluator, theta: np.ndarray, found: Moments, free: np.ndarray) -> bool:
    """The same from draws, by the spread of their groups."""
    from scipy.special import fdtrc

    found = found.restricted(free)
    metric, inverse = (Factor.of(a.astype(float), found.min_curvature(a)).inverse for a in (found.J, -found.H))
    parts = (evaluate(theta, [k]).restricted(free) for k in range(GROUPS))
    scores, lags = zip(*((part.score, [np.vdot(inverse, part.H - part.response)]) for part in parts), strict=True)

    def differs(sums: Any, metric: np.ndarray) -> bool:
        """Whether the groups' mean is not zero, by their spread."""
        mean = np.mean(sums, axis=0)
        noise = np.sum((sums - mean) @ metric * (sums - mean)) / (GROUPS * (GROUPS - 1))
        return bool(noise > 0 and fdtrc(len(mean), len(mean) * (GROUPS - 1), mean @ metric @ mean / noise) < 1e-3)

    return differs(scores, metric) or differs(lags, np.eye(1)) or bool(np.trace(metric @ found.H) > 0)


def _maximiser(rows: Population, estimator: Estimator, start: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, str]:
    """θ∞ and the status of the search: an ordinary fit, with probabilities as counts."""
    (x, y, *_), weight = rows.rows.data, rows.rows.weight.astype(float)
    keep = weight > 1e-30
    init = start + free * 1e-6 * np.random.default_rng(0).normal(size=len(start))  # it may be a saddle point
    if rows.theta is None and rows.model.definition.is_linear(rows.example_y):
        init = {rows.model.names[i]: start[i] for i in np.flatnonzero(~free)} or None
    elif rows.theta is None:
        init += free * (rows.model.definition.start(x[keep], weight[keep], 0) - start)
    with collected_warnings():
        options = {"y": None if y is None else y[keep], "init": init, "fixed": ~free, "covariance": True}
        result = fit(rows.model, x[keep], estimator, counts=weight[keep], **options)
    return result.theta.astype(rows.dtype), result.status


def covariance_of(found: Moments, free: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
    """Σ, its log determinant over the free parameters, and the flat directions."""
    part = found.restricted(free)
    hessian, meat = -part.H.astype(float), part.J.astype(float)
    bread = Factor.of(hessian, part.min_curvature(part.H).astype(float))
    # J's entries can span a wider range than H's, and so be the first to lose their digits.
    flat = bread.flat if bread.flat.size else Factor.of(meat, part.min_curvature(part.J).astype(float)).flat
    sigma, null = np.zeros((len(free), len(free))), np.zeros((len(free), flat.shape[1]))
    sigma[np.ix_(free, free)] = bread.sandwich(meat)
    if not flat.size:
        return sigma, float(np.linalg.slogdet(meat)[1] - 2 * np.linalg.slogdet(hessian)[1]), null
    null[free] = np.linalg.qr(flat)[0]
    concerned = np.flatnonzero(free)[
        parameters_in(flat * np.sqrt(np.where(part.unit > 0, part.unit, 1))[:, None], part.unit.dtype)
    ]
    sigma[concerned] = sigma[:, concerned] = np.nan
    return sigma, np.inf, null


class Errors(NamedTuple):
    theta: np.ndarray
    sigma: np.ndarray
    log_det: float
    replicates: np.ndarray


def jackknife_error(total: Any, squares: Any) -> Any:
    """The root of variance plus squared bias, from the sums of the replicates' deviations and of their squares.

    The bias counts because log det Σ is biased by about P²/draws, which can outgrow its spread.
    """
    variance = np.maximum(squares - total**2 / GROUPS, 0) * (GROUPS - 1) / GROUPS
    return np.nan_to_num(np.sqrt(variance + (total * (GROUPS - 1) / GROUPS) ** 2), nan=np.inf, posinf=np.inf)


def jackknife(
    evaluate: Evaluator,
    theta: np.ndarray,
    found: Moments,
    free: np.ndarray,
    solved: bool,
    sigma: np.ndarray,
    log_det: float,
) -> Errors:
    """Leave out each group of chains in turn. Where θ∞ was solved for, it moves by one Newton step.

    The errors are infinite if the draws lack a rare state on which Σ depends, though the groups then agree closely.
    """
    group_scores = []
    sums: list[Any] = [0, 0, 0]
    squares, replicates = sums.copy(), []
    for k in range(GROUPS):
        group = evaluate(theta, [k])
        group_scores.append(group.score[free])
        rest, step = Moments(*map(np.subtract, found, group)), np.zeros_like(theta)
        if solved:
            step[free] = np.linalg.lstsq(-rest.restricted(free).H, rest.score[free])[0]
            rest = evaluate(theta + step, [j for j in range(GROUPS) if j != k])
        again, log_det_again, _ = covariance_of(Moments(*(a * GROUPS / (GROUPS - 1) for a in rest)), free)
        replicates.append([*np.log(again.diagonal()[free]), log_det_again])
        for i, change in enumerate(
            [step, again - sigma, np.nan if np.isinf(log_det_again) else log_det_again - log_det]
        ):
            sums[i], squares[i] = sums[i] + change, squares[i] + change**2
    errors = list(map(jackknife_error, sums, squares))
    if not solved and _lacks_a_rare_state(np.array(group_scores)):
        return Errors(errors[0], np.full_like(sigma, np.inf), np.inf, np.array(replicates))
    return Errors(errors[0], errors[1], float(errors[2]), np.array(replicates))


def _lacks_a_rare_state(group_scores: np.ndarray) -> bool:
    """Whether a consistent estimator's scores at the truth, summed in each group [groups, P], are plainly off zero.

    The large score of a rare state balances the small ones of all other states, and it makes up most of J.
    """
    standard_errors = group_scores.std(axis=0, ddof=1) / np.sqrt(GROUPS)
    return bool(np.any(abs(group_scores.mean(axis=0)) > _PLAINLY_OFF * standard_errors))


_NOT_FINITE = (
    "The derivatives of {} are NaN or infinite at these parameters. Check the energy and the transfer, or use smaller "
    "parameters."
)
_INCONSISTENT = (
    "Inconsistent: {} does not converge to the true parameters. Its largest bias is in {}, {:.4g}, and more rows do "
    "not shrink it, so a small Σ is no merit."
)
_SAMPLED_BIAS = (
    "Inconsistent: {} does not in general converge to the true parameters, so a small Σ is no merit. The bias here is "
    "found from draws, and may be less than its Monte Carlo error, theta_error."
)
_SHRINKS = (
    "Inconsistent: {} happens to have no bias at these very parameters, but it has at others nearby, so a small Σ is "
    "no merit."
)
_SINGULAR = (
    "Singular: {} does not determine {}, or too weakly to compute, so Σ is NaN for these. Hold some parameters "
    "fixed (fixed=), or use other neighborhoods. The flat directions are in the result's null."
)
_UNRESOLVED = (
    "Singular: the H or J of {} rests on states that are in one group of the draws or in none, so Σ has an infinite "
    "Monte Carlo error and is NaN. Use more draws, or enumerate the states."
)
_NO_LIMIT = (
    "The search for the limit of {} did not converge, so there is no Σ. Start it elsewhere, by giving params.",
    "Unbounded: the expected criterion of {} has no finite maximum, so there is no limit and no Σ. Check the sign of "
    "the transfer, and whether the truth gives some states no probability.",
)
