"""`asymptotics`: the covariance of an estimator at the limit θ∞ to which it converges, and what may be wrong there."""

from typing import Any, NamedTuple

import numpy as np

from ...errors import warn
from ...estimators import Estimator
from ...estimators.estimator import as_estimator
from ...fitting.parameters import describe
from ...keywords import Keyword
from ...models import Model
from ...notes import Note, Remedy
from ...runtime.host import Seed, on_host
from ...runtime.progress import stage
from ...sampling.kernels import Kernel
from ..arguments import label_of
from ..populations.building import DRAWS, SWEEPS, population
from ..populations.distributions import Drawn, Population
from .limit_search import Limit, find_limit
from .monte_carlo import MonteCarloErrors, jackknife
from .result import Asymptotics
from .sigma import SigmaStatus, covariance_of, identified_sigma

_NEGLIGIBLE_BIAS = 1e-6  # a smaller bias may be only the solver's tolerance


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
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> Asymptotics:
    """An estimator's limit θ∞, with H, J and Σ there (Eq. 3.14). From N rows, Var(θ̂) ≈ Σ/N.

    Args:
        params: the true parameters, as a pytree or a flat vector. With `truth`, they are where the search for θ∞
            starts and what `bias` is measured from; if they are left out, it is measured from `ml`'s θ∞.
        truth: a true distribution outside the model: a `Fit`, a pair `(model, params)`, or an array of the states'
            probabilities with an axis per site, after one for the rows of y.
        y: for a conditional model, rows of y, each equally likely.
        fixed: parameters that are held and not estimated, as for `fit`.
        method: `exact` enumerates up to 2^24 states, and `gibbs` samples. `auto` enumerates up to 2^22. Beyond that
            it takes independent draws if the graph is narrow, and `ml`'s Σ is then exact. Otherwise it is `gibbs`.
        draws: the number of draws, if any. Or your own draws from the model at `params`, in the order in which
            they were made: states [K, D], or [rows of y, K, D].
        sweeps, seed, tempering, kernel, progress: as for `sample`.

    >>> import ebmjax as ebm
    >>> ebm.asymptotics(ebm.ThreeSiteMachine(), "pl", [2, 2, 2, -2, -2, -2])
    <Asymptotics of pl: ok, log det Σ = 22.126672>
    """
    chosen = as_estimator(estimator)
    sampling = {"method": method, "draws": draws, "sweeps": sweeps, "seed": seed, "tempering": tempering}
    with population(model, params, truth=truth, y=y, kernel=kernel, **sampling) as distribution:
        result = asymptotics_in(distribution, chosen, label_of(estimator), fixed)
    if result.status not in ("ok", "inconsistent", "unmixed"):  # the population has already warned of unmixed draws
        warn(result.notes[-1])
    return result


def asymptotics_in(
    distribution: Population, estimator: Estimator, label: str, fixed: Any = None, with_errors: bool = True
) -> Asymptotics:
    """The result of `asymptotics`, within the scope of a `population`. Monte Carlo errors are NaN unless asked for."""
    with stage(f"the covariance of {label}"):
        limit = find_limit(distribution, estimator, label, fixed)
    if limit.is_found:
        with stage(f"the Monte Carlo errors of {label}"):
            findings = _findings_at(limit, distribution, label, with_errors)
    else:
        note = _UNBOUNDED if limit.search_status == "unbounded" else _NOT_CONVERGED
        findings = _without_sigma(len(limit.free), limit.search_status, note.format(label))
    if distribution.unmixed:  # any other fault may be due to the draws
        findings = findings._replace(status="unmixed", notes=distribution.notes)

    is_exact = limit.is_exact
    size = len(limit.free)
    errors = findings.errors
    if errors is None:
        unset = 0.0 if is_exact else np.nan
        no_replicates = np.zeros((0, limit.free.sum() + 1))
        errors = MonteCarloErrors(np.full(size, unset), np.full((size, size), unset), unset, no_replicates)
    return Asymptotics(
        label=label,
        names=distribution.model.names,
        theta=limit.theta if limit.is_found else np.full(size, np.nan),
        bias=limit.bias if limit.is_found else np.full(size, np.nan),
        H=limit.moments.H,
        J=limit.moments.J,
        sigma=findings.sigma,
        log_det=findings.log_det,
        status=findings.status,
        null=findings.null,
        exact=is_exact,
        method=distribution.origin if isinstance(distribution, Drawn) and not is_exact else "exact",
        theta_error=errors.theta,
        sigma_error=errors.sigma,
        log_det_error=errors.log_det,
        notes=findings.notes,
        _free=limit.free,
        _replicates=errors.replicates,
    )


class _Findings(NamedTuple):
    """The fields of `Asymptotics` that describe Σ. `errors` is None unless Monte Carlo errors were computed."""

    sigma: np.ndarray
    log_det: float
    null: np.ndarray
    status: str
    notes: tuple[str, ...]
    errors: MonteCarloErrors | None = None


def _without_sigma(size: int, status: str, note: str) -> _Findings:
    return _Findings(np.full((size, size), np.nan), np.inf, np.zeros((size, 0)), status, (note,))


def _findings_at(limit: Limit, distribution: Population, label: str, with_errors: bool) -> _Findings:
    """Σ at a limit that was found, with its status and notes."""
    covariance = covariance_of(limit.moments.restricted(limit.free))
    sigma, null = identified_sigma(covariance, limit.moments, limit.free)
    status = "ok"
    notes = []
    errors = None
    if distribution.well_specified and not limit.is_truth:
        status = "inconsistent"
        notes.append(_inconsistency_note(distribution, label, limit.bias))
    if covariance.status != SigmaStatus.OK:
        status = "singular"
        notes.append(_singularity_note(distribution, label, np.isnan(sigma.diagonal()), limit.is_exact))
    elif with_errors and not limit.is_exact:
        errors = jackknife(
            limit.evaluate, limit.theta, limit.free, limit.moments, covariance, theta_is_estimated=not limit.is_truth
        )
        if status == "ok" and np.isinf(errors.log_det) and not distribution.unmixed:
            return _without_sigma(len(sigma), "singular", _UNRESOLVED.format(label))
    return _Findings(sigma, float(covariance.log_det), null, status, tuple(notes), errors)


def _inconsistency_note(distribution: Population, label: str, bias: np.ndarray) -> str:
    if isinstance(distribution, Drawn):
        return (
            f"Inconsistent: {label} does not in general converge to the true parameters, so a small Σ is no merit. The "
            "bias here is found from draws, and may be less than its Monte Carlo error, theta_error."
        )
    worst = abs(bias).argmax()
    if abs(bias[worst]) > _NEGLIGIBLE_BIAS:
        return (
            f"Inconsistent: {label} does not converge to the true parameters. Its largest bias is in "
            f"{distribution.model.names[worst]}, {bias[worst]:.4g}, and more rows do not shrink it, so a small Σ is no "
            "merit."
        )
    return (
        f"Inconsistent: {label} happens to have no bias at these very parameters, but it has at others nearby, so a "
        "small Σ is no merit."
    )


def _singularity_note(distribution: Population, label: str, unidentified: np.ndarray, is_exact: bool) -> Note:
    finding = (
        f"Singular: {label} does not determine {describe(distribution.model, unidentified)}, or too weakly to compute, "
        "so Σ is NaN for these."
    )
    advice = (
        "Hold some parameters fixed with {}, or use other neighborhoods. The flat directions are in the result's null."
    )
    if not is_exact:
        advice += " With sampled states, too few draws can also do this."
    return Note(finding, Remedy(advice, Keyword("fixed")))


_UNRESOLVED = (
    "Singular: the H or J of {} rests on states that are in one group of the draws or in none, so Σ has an infinite "
    "Monte Carlo error and is NaN. Use more draws, or enumerate the states."
)
_NOT_CONVERGED = (
    "The search for the limit of {} did not converge, so there is no Σ. Start it elsewhere, by giving params."
)
_UNBOUNDED = (
    "Unbounded: the expected criterion of {} has no finite maximum, so there is no limit and no Σ. Check the sign of "
    "the transfer, and whether the truth gives some states no probability."
)
