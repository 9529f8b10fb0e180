"""The most efficient consistent transfer for a model: the paper's first open question."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..engine.objective import score_function
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators import Estimator, Transfer, contrastive, log_odds, neighborhoods
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..estimators.transfers import series_transfer
from ..models import Model
from ..runtime.host import Seed, on_host
from ..runtime.programs import program
from ..sampling.query import check_counts
from .covariance import limit
from .population import DRAWS, GROUPS, SWEEPS, Drawn, population

# The penalty on Σ k²·c_k², per parameter. It keeps w from swinging between the log-odds that the model happens to have.
_SMOOTHING = 1e-7
_DRAWN_SMOOTHING = (100, 10, 1)  # the penalties that are tried on draws, times their number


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
) -> Estimator:
    """The consistent estimator on these neighborhoods, by default `flips()`, with the least log det Σ at `params`.

    On pairs, g is consistent when w = R·g′(R) is positive and symmetric about ½. So log w is a smooth series in
    the squared log-odds with `terms` coefficients, and is optimised from w = 1, the logarithm. On larger sets only the
    logarithm is consistent, and it is returned. The result is consistent at any parameters, and only most efficient at
    these. The keywords from `y` on are those of `asymptotics`. Of Gibbs draws, half design the transfer, and it is kept
    only if the other half show that it beats the logarithm.

    >>> import ebmjax as ebm
    >>> model, w = ebm.ThreeSiteMachine(), [2, 2, 2, -2, -2, -2]
    >>> round(ebm.compare(model, ebm.design_transfer(model, w), "pl", w).log_det_difference, 2)
    -0.12
    """
    from scipy.optimize import minimize

    check_counts(terms=terms)
    plain = contrastive(neighborhoods.flips() if neighborhood is None else neighborhood, "designed")
    with population(model, params, y=y, method=method, draws=draws, sweeps=sweeps, seed=seed) as rows:
        if rows.unmixed:
            raise InputError(f"No transfer can be designed from these draws. {rows.notes[-1]}")
        start = limit(rows, plain, "the log transfer", with_errors=False)
        if start.status != "ok":
            raise InputError(f"No transfer can serve these neighborhoods. {start.notes[-1]}")
        m, (x, y, *_) = rows.criterion(plain), rows.rows.data
        likely = np.random.default_rng(0).choice(len(x), 4096, p=rows.rows.weight / rows.rows.weight.sum(dtype=float))
        t = np.asarray(log_odds(model, plain, model.unflatten(rows.theta), x[likely], None if y is None else y[likely]))
        half_range = max(float(np.quantile(abs(t[np.isfinite(t)]), 0.95)), 1.0)

        def estimator(coefficients: np.ndarray) -> Estimator:
            shape = np.concatenate([[half_range], coefficients])
            return Estimator(plain.neighborhood, Transfer.from_log_odds(series_transfer, shape), "designed")

        pairs = plain.neighborhood.pairs_only(model.sizes)
        if pairs is None:
            pairs = limit(rows, estimator(np.full(terms, 0.5 / terms)), "trial", with_errors=False).status == "ok"
        if not pairs:
            return plain
        roughness = model.size * np.arange(1, terms + 1) ** 2

        def sums(coefficients: Any, part: Rows) -> _Sums:
            return _sums(np.append(half_range, coefficients).astype(rows.dtype), m, rows.theta, part)

        def best_on(part: Rows, smoothing: float) -> np.ndarray:
            at_logarithm = float(_log_det(sums(np.zeros(terms), part)))

            def objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
                shape = np.append(half_range, coefficients).astype(rows.dtype)
                value, slope = _log_det_and_slope(shape, m, rows.theta, part)
                excess = float(value) - at_logarithm + smoothing * roughness @ coefficients**2
                if not np.isfinite(excess):
                    return 1e6, np.zeros(terms)
                return excess, np.asarray(slope[1:], float) + 2 * smoothing * roughness * coefficients

            return minimize(objective, np.zeros(terms), jac=True, options={"gtol": 1e-6, "maxiter": 200}).x

        if not isinstance(rows, Drawn):
            return estimator(best_on(rows.device_rows, _SMOOTHING))

        # A transfer can fit the noise of its draws, so half of them design it and the other half judge it.
        half = len(rows.rows.weight) // 2
        designing = jax.device_put(jax.tree.map(lambda array: array[:half], rows.rows))
        judging = rows.groups()[GROUPS // 2 :]
        candidates = [best_on(designing, _SMOOTHING + strength / half) for strength in _DRAWN_SMOOTHING]
        of_logarithm = [sums(np.zeros(terms), group) for group in judging]
        gains = [_sure_gain(of_logarithm, [sums(each, group) for group in judging]) for each in candidates]
        return estimator(candidates[np.argmax(gains)] if max(gains) > 0 else np.zeros(terms))


class _Sums(NamedTuple):
    """Weighted sums of 1, of the score s = ∇m, of ∇E, of s sᵀ and of s ∇Eᵀ."""

    weight: Any
    score: Any
    energy_slope: Any
    score_squares: Any
    products: Any


@program
def _sums(shape: Array, m: Criterion, theta: Array, rows: Rows) -> _Sums:
    trial = Estimator(m.estimator.neighborhood, Transfer.from_log_odds(series_transfer, shape))
    score = score_function(Criterion(m.model, trial, m.contexts), theta)

    def kernel(chunk: Rows) -> _Sums:
        scores = jax.vmap(score)(chunk.data)
        slopes = -jax.vmap(partial(jax.grad(minus_energy, 1), m.model, theta))(chunk.data)
        weighted = chunk.weight[:, None] * scores
        return _Sums(
            chunk.weight.sum(), weighted.sum(axis=0), chunk.weight @ slopes, weighted.T @ scores, weighted.T @ slopes
        )

    return rows.reduce(kernel)


def _log_det(sums: _Sums) -> Any:
    """log det Σ, with H = Cov(∇m, ∇E), which holds for a consistent estimator.

    Unlike second derivatives, that H keeps Σ above the likelihood's on any set of draws, by Cauchy and Schwarz.
    """
    xp = sums.score.__array_namespace__()
    hessian = sums.products - xp.outer(sums.score, sums.energy_slope) / sums.weight
    logs = xp.linalg.slogdet(xp.stack([sums.score_squares, hessian]) / sums.weight)[1]
    return logs[0] - 2 * logs[1]


@program
@jax.value_and_grad
def _log_det_and_slope(shape: Array, m: Criterion, theta: Array, rows: Rows) -> Array:
    return _log_det(_sums(shape, m, theta, rows))


def _sure_gain(before: list[_Sums], after: list[_Sums]) -> float:
    """How far log det Σ falls, less three of its errors by the jackknife over these groups of draws."""

    def gain(groups: list[int]) -> float:
        log_dets = [
            _log_det(_Sums(*(np.asarray(parts, float)[groups].sum(axis=0) for parts in zip(*sums, strict=True))))
            for sums in (before, after)
        ]
        return float(log_dets[0]) - float(log_dets[1])

    groups = list(range(len(before)))
    without_each = [gain(groups[:k] + groups[k + 1 :]) for k in groups]
    if not np.isfinite(without_each).all():
        return -np.inf
    return gain(groups) - 3 * float(np.std(without_each)) * math.sqrt(len(groups) - 1)
