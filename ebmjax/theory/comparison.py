"""`compare`: two estimators' covariances side by side."""

from typing import Any

import numpy as np

from ..errors import InputError, printable
from ..estimators import Estimator
from ..models import Model
from ..results.estimates import Result
from ..runtime.host import on_host
from .arguments import labelled_estimators
from .covariance.asymptotic import asymptotics_in
from .covariance.monte_carlo import jackknife_error
from .covariance.result import Asymptotics
from .populations.building import population

TIE = 1e-8  # a ratio of variances this near 1 is taken as 1


class Comparison(Result):
    """The `first` estimator's `Asymptotics` against the `second`'s.

    Attributes:
        log_det_difference: log det Σ₁ − log det Σ₂, which is negative where the first is better.
        efficiency: the second's variance over the first's, per parameter. At 0.5 the first needs twice the rows.
        overall_efficiency: the efficiency of the whole confidence ellipsoid, (det Σ₂/det Σ₁)^(1/P).
        eigenvalues: the eigenvalues of Σ₁ − Σ₂, in rising order.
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


def relative_eigenvalues(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The eigenvalues of B⁻¹A in rising order, for a symmetric A and a positive definite B."""
    from scipy.linalg import eigh

    scale = np.sqrt(b.diagonal())
    return eigh(a / scale / scale[:, None], b / scale / scale[:, None], eigvals_only=True)


def _order(ratios: np.ndarray) -> str:
    """How the first covariance stands to the second, given their relative eigenvalues in rising order."""
    is_ever_better = ratios[0] < 1 - TIE
    is_ever_worse = ratios[-1] > 1 + TIE
    if is_ever_better:
        return "indefinite" if is_ever_worse else "better"
    return "worse" if is_ever_worse else "equal"


def _deviations(result: Asymptotics) -> np.ndarray:
    """How far each of the jackknife's replicates lies from the result. An exact result has one row of zeros."""
    estimates = np.append(np.log(result.sigma.diagonal()[result._free]), result.log_det)
    return result._replicates - estimates if len(result._replicates) else np.zeros((1, len(estimates)))


def comparison(first: Asymptotics, second: Asymptotics) -> Comparison:
    """The comparison of two estimators' results, which must come from the same population."""
    for result in (first, second):
        if result.status != "ok":
            raise InputError(f"There is nothing to compare. {result.notes[-1]}")
    free = first._free
    first_sigma = first.sigma[np.ix_(free, free)]
    second_sigma = second.sigma[np.ix_(free, free)]
    ratios = relative_eigenvalues(first_sigma, second_sigma)
    # The log ratios of the variances and then of the determinants, in the order of the jackknife's replicates.
    log_ratios = np.append(np.log(first_sigma.diagonal() / second_sigma.diagonal()), first.log_det - second.log_det)
    with np.errstate(invalid="ignore"):
        deviations = _deviations(first) - _deviations(second)
    errors = jackknife_error(deviations.sum(axis=0), (deviations**2).sum(axis=0))
    efficiency = np.full(len(free), np.nan)
    efficiency[free] = np.exp(-log_ratios[:-1])
    efficiency_error = np.full(len(free), np.nan)
    efficiency_error[free] = efficiency[free] * errors[:-1]
    return Comparison(
        first=first,
        second=second,
        log_det_difference=float(log_ratios[-1]),
        efficiency=efficiency,
        overall_efficiency=float(np.exp(-log_ratios[-1] / free.sum())),
        eigenvalues=np.linalg.eigvalsh(first_sigma - second_sigma),
        ratios=ratios,
        order=_order(ratios) if first.exact and second.exact else "undetermined",
        log_det_difference_error=float(errors[-1]),
        efficiency_error=efficiency_error,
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

    An estimator that is inconsistent or singular is refused, and so are chains that have not mixed. Under a
    `truth` outside the model, each Σ is about its own estimator's θ∞, so look at their `bias` too.

    >>> import ebmjax as ebm
    >>> result = ebm.compare(ebm.ThreeSiteMachine(), "rm", "pl", [-2, -2, -2, 2, 2, 2])
    >>> result.order, result.eigenvalues[[0, -1]].round(4).tolist()
    ('indefinite', [-6.5053, 10.8816])
    """
    with population(model, params, **{"method": "auto", **options}) as distribution:
        estimators = labelled_estimators([first, second])
        return comparison(*(asymptotics_in(distribution, each, label, fixed) for label, each in estimators.items()))
