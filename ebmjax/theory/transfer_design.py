"""The most efficient consistent transfer for a model: the paper's first open question.

A trial transfer has a `shape`: the half-range of the log-odds, followed by the coefficients c_k of `series_transfer`.
All coefficients are 0 for the logarithm.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from ..engine.rows import Rows
from ..errors import InputError
from ..estimators import Estimator, Transfer, contrastive, log_odds, neighborhoods
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row_function import Criterion
from ..estimators.transfers import series_transfer
from ..models import Model
from ..runtime.host import Seed, on_host
from ..runtime.programs import program
from ..sampling.kernels import Kernel
from ..sampling.query import check_counts
from .covariance.asymptotic import asymptotics_in
from .covariance.moments import ScoreSums, score_sums
from .populations.building import DRAWS, SWEEPS, population
from .populations.distributions import GROUPS, Drawn, Population

# The penalty on Σ k²·c_k², per parameter. It keeps w from swinging between the log-odds that the model happens to have.
_SMOOTHING = 1e-7
_DRAWN_SMOOTHING = (100, 10, 1)  # the further penalties that are tried on draws, times the number of draws
# The series spans this quantile of the sizes of the log-odds, in this many typical rows.
_RANGE_QUANTILE = 0.95
_RANGE_ROWS = 4096
_WORST_OBJECTIVE = 1e6  # stands for an objective that is not finite, so that the line search steps back
_SURE_ERRORS = 3  # a transfer from draws must beat the logarithm by this many Monte Carlo errors


@on_host(pure="population_covariance")
def design_transfer(
    model: Model,
    params: Any,
    neighborhood: Neighborhood | None = None,
    *,
    terms: int = 8,
    y: Any = None,
    method: str = "auto",
    draws: int = DRAWS,
    sweeps: int = SWEEPS,
    seed: Seed = 0,
    kernel: Kernel | None = None,
) -> Estimator:
    """The consistent estimator on these neighborhoods, by default `flips()`, with the least log det Σ at `params`.

    On pairs, g is consistent when w = R·g′(R) is positive and symmetric about ½. So log w is a smooth series in
    the squared log-odds with `terms` coefficients, and is optimised from w = 1, the logarithm. On larger sets only the
    logarithm is consistent, and it is returned. The result is consistent at any parameters, and only most efficient at
    these. The keywords from `y` on are those of `asymptotics`. Of any draws, half design the transfer, and it is kept
    only if the other half show that it beats the logarithm.

    >>> import ebmjax as ebm
    >>> model, w = ebm.ThreeSiteMachine(), [2, 2, 2, -2, -2, -2]
    >>> round(ebm.compare(model, ebm.design_transfer(model, w), "pl", w).log_det_difference, 2)
    -0.12
    """
    check_counts(terms=terms)
    logarithm = contrastive(neighborhoods.flips() if neighborhood is None else neighborhood, "designed")
    sampling: dict[str, Any] = {"method": method, "draws": draws, "sweeps": sweeps, "seed": seed, "kernel": kernel}
    with population(model, params, y=y, **sampling) as distribution:
        if distribution.unmixed:
            raise InputError(f"No transfer can be designed from these draws. {distribution.notes[-1]}")
        start = asymptotics_in(distribution, logarithm, "the log transfer", with_errors=False)
        if start.status != "ok":
            raise InputError(f"No transfer can serve these neighborhoods. {start.notes[-1]}")
        series = _Series(distribution, logarithm, _half_range(model, distribution, logarithm), terms)
        has_only_pairs = logarithm.neighborhood.pairs_only(model.sizes)
        if has_only_pairs is None:
            # Only on pairs is a transfer other than the logarithm consistent, so any such transfer serves as a test.
            trial = series.estimator(np.full(terms, 0.5 / terms))
            has_only_pairs = asymptotics_in(distribution, trial, "trial", with_errors=False).status == "ok"
        if not has_only_pairs:
            return logarithm
        if isinstance(distribution, Drawn):
            return series.estimator(_best_on_draws(series, distribution))
        return series.estimator(series.best_on(distribution.device_rows, _SMOOTHING))


def _half_range(model: Model, distribution: Population, estimator: Estimator) -> float:
    """The size, at least 1, that most of the log-odds in this population do not exceed."""
    rows = distribution.rows
    probabilities = rows.weight / rows.weight.sum(dtype=float)
    typical = np.random.default_rng(0).choice(len(probabilities), _RANGE_ROWS, p=probabilities)
    y = None if rows.data.y is None else rows.data.y[typical]
    values = np.asarray(log_odds(model, estimator, model.unflatten(distribution.theta), rows.data.x[typical], y))
    return max(float(np.quantile(abs(values[np.isfinite(values)]), _RANGE_QUANTILE)), 1.0)


class _Series:
    """The family of transfers on the neighborhoods of `logarithm`, with `terms` coefficients each."""

    def __init__(self, distribution: Population, logarithm: Estimator, half_range: float, terms: int) -> None:
        self.terms = terms
        self._distribution = distribution
        self._neighborhood = logarithm.neighborhood
        self._criterion = distribution.criterion(logarithm)
        self._half_range = half_range

    def estimator(self, coefficients: np.ndarray) -> Estimator:
        transfer = Transfer.from_log_odds(series_transfer, np.append(self._half_range, coefficients))
        return Estimator(self._neighborhood, transfer, "designed")

    def sums(self, coefficients: np.ndarray, rows: Rows) -> ScoreSums:
        return _trial_sums(self._shape(coefficients), self._criterion, self._distribution.theta, rows)

    def best_on(self, rows: Rows, smoothing: float) -> np.ndarray:
        """The coefficients that minimise log det Σ on these rows, plus the smoothing penalty."""
        from scipy.optimize import minimize

        zeros = np.zeros(self.terms)
        at_logarithm = float(_log_det(self.sums(zeros, rows)))
        roughness = self._distribution.model.size * np.arange(1, self.terms + 1) ** 2

        def objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            shape = self._shape(coefficients)
            value, gradient = _log_det_and_gradient(shape, self._criterion, self._distribution.theta, rows)
            excess = float(value) - at_logarithm + smoothing * roughness @ coefficients**2
            if not np.isfinite(excess):
                return _WORST_OBJECTIVE, zeros
            return excess, np.asarray(gradient[1:], float) + 2 * smoothing * roughness * coefficients

        return minimize(objective, zeros, jac=True, options={"gtol": 1e-6, "maxiter": 200}).x

    def _shape(self, coefficients: np.ndarray) -> np.ndarray:
        return np.append(self._half_range, coefficients).astype(self._distribution.dtype)


def _best_on_draws(series: _Series, distribution: Drawn) -> np.ndarray:
    """The best coefficients from draws. They could fit the noise, so half the draws choose and half validate them."""
    half = len(distribution.rows.weight) // 2
    training = jax.device_put(jax.tree.map(lambda array: array[:half], distribution.rows))
    validation = distribution.groups()[GROUPS // 2 :]
    zeros = np.zeros(series.terms)
    candidates = [series.best_on(training, _SMOOTHING + strength / half) for strength in _DRAWN_SMOOTHING]
    of_logarithm = [series.sums(zeros, group) for group in validation]
    gains = []
    for coefficients in candidates:
        gains.append(_sure_gain(of_logarithm, [series.sums(coefficients, group) for group in validation]))
    return candidates[np.argmax(gains)] if max(gains) > 0 else zeros


@program
def _trial_sums(shape: Array, m: Criterion, theta: Array, rows: Rows) -> ScoreSums:
    """The `score_sums` of the transfer with this shape, on the neighborhoods of m."""
    trial = Estimator(m.estimator.neighborhood, Transfer.from_log_odds(series_transfer, shape))
    return score_sums(Criterion(m.model, trial, m.contexts), theta, rows)


def _log_det(sums: ScoreSums) -> Any:
    """log det Σ, with H = Cov(∇m, ∇E), which holds for a consistent estimator.

    Unlike second derivatives, that H keeps Σ above the likelihood's on any set of draws, by the Cauchy–Schwarz
    inequality. On draws it is not symmetric, and making it so would lose that bound.
    """
    xp = sums.score.__array_namespace__()
    log_det_meat, log_det_hessian = xp.linalg.slogdet(xp.stack([sums.score_squares, sums.response()]) / sums.weight)[1]
    return log_det_meat - 2 * log_det_hessian


@program
@jax.value_and_grad
def _log_det_and_gradient(shape: Array, m: Criterion, theta: Array, rows: Rows) -> Array:
    return _log_det(_trial_sums(shape, m, theta, rows))


def _sure_gain(before: list[ScoreSums], after: list[ScoreSums]) -> float:
    """A lower confidence bound on the fall in log det Σ, by the jackknife over these groups of draws."""

    def log_det(per_group: list[ScoreSums], groups: list[int]) -> float:
        totals = (np.asarray(parts, float)[groups].sum(axis=0) for parts in zip(*per_group, strict=True))
        return float(_log_det(ScoreSums(*totals)))

    def gain(groups: list[int]) -> float:
        return log_det(before, groups) - log_det(after, groups)

    groups = list(range(len(before)))
    without_each = [gain(groups[:k] + groups[k + 1 :]) for k in groups]
    if not np.isfinite(without_each).all():
        return -np.inf
    return gain(groups) - _SURE_ERRORS * float(np.std(without_each)) * math.sqrt(len(groups) - 1)
