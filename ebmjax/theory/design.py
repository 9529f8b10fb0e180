"""The most efficient consistent transfer for a model: the paper's first open question."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.host import Seed, on_host
from ..engine.programs import program
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators import Estimator, Transfer, contrastive, log_odds, neighborhoods
from ..estimators.neighborhoods import Neighborhood
from ..estimators.row_function import Criterion
from ..estimators.transfers import series_transfer
from ..models import Model
from ..sampling.query import check_counts
from .covariance import limit
from .moments import moments
from .population import DRAWS, SWEEPS, Enumerated, population

# The penalty on Σ k²·c_k², per parameter. It keeps w from swinging between the log-odds that the model happens to have.
_SMOOTHING = 1e-7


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
    these. The keywords from `y` on are those of `asymptotics`.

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
        roughness = _SMOOTHING * model.size * np.arange(1, terms + 1) ** 2

        def objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            shape = np.concatenate([[half_range], coefficients]).astype(rows.dtype)
            value, slope = _log_det(shape, m, rows.theta, rows.device_rows, isinstance(rows, Enumerated))
            excess = float(value) - start.log_det + roughness @ coefficients**2
            if not np.isfinite(excess):
                return 1e6, np.zeros(terms)
            return excess, np.asarray(slope[1:], float) + 2 * roughness * coefficients

        return estimator(minimize(objective, np.zeros(terms), jac=True, options={"gtol": 1e-6, "maxiter": 200}).x)


@partial(program, static_argnames="own_law")
@jax.value_and_grad
def _log_det(shape: Array, m: Criterion, theta: Array, rows: Rows, own_law: bool) -> Array:
    trial = Estimator(m.estimator.neighborhood, Transfer.from_log_odds(series_transfer, shape))
    found = moments(Criterion(m.model, trial, m.contexts), theta, rows, own_law)
    logs = 2 * jnp.log(jnp.linalg.cholesky(jnp.stack([found.J, -found.H])).diagonal(0, 1, 2)).sum(axis=1)
    return logs[0] - 2 * logs[1]
