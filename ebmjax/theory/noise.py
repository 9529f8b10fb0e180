"""What stochastic approximation adds to the variance, at equal numbers of energy evaluations.

Averaged iterates over T draws have Var(θ̂) = Σ/N + H⁻¹VH⁻¹/T in the limit, where V is the long-run covariance of one
draw's gradient (Polyak and Juditsky). If a draw costs c energies, and b are spent per row, N·Var(θ̂) = Σ + c·H⁻¹VH⁻¹/b.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.objective import score_function
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..errors import InputError, listing, unknown
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models import Model
from ..results.estimates import Result, read_only
from ..runtime.host import on_host
from ..runtime.programs import program
from ..sampling.query import check_counts
from .covariance import limit
from .population import Enumerated, enumerated

if TYPE_CHECKING:
    import pandas as pd

_MOST_NUMBERS = 2**22  # in the table of ∇E, of which the solver keeps some dozens


class StochasticVariance(Result):
    """Estimators by label: `ml`, `pl`, `rm`, `sml`, and `pl/k` or `rm/k` for k components.

    Attributes:
        sigma: Σ, which each reaches with an unlimited budget.
        noise: c·H⁻¹VH⁻¹, which is zero for a deterministic one.
        cost: c, the energies in one draw; for a deterministic one, in one row of one pass.
        least_budget: the energies per row that come before any draw. For a deterministic one that is a single pass,
            though a solver needs several. `ml` also sums over all states in each pass, which is not counted.
    """

    labels: tuple[str, ...]
    names: tuple[str, ...]
    sigma: Mapping[str, np.ndarray]
    noise: Mapping[str, np.ndarray]
    cost: Mapping[str, float]
    least_budget: Mapping[str, float]

    def __repr__(self) -> str:
        return f"<StochasticVariance of {listing(self.labels, 20)}>"

    def variance(self, label: str, budget: float) -> np.ndarray:
        """N·Var(θ̂) after `budget` energy evaluations per row of data, [P, P]. It is infinite if those are too few."""
        if label not in self.labels:
            raise unknown("label", label, self.labels)
        if not budget > 0:
            raise InputError(f"budget is the number of energy evaluations per row, above 0; got {budget!r}.")
        spare, stochastic = budget - self.least_budget[label], self.noise[label].any()
        if spare < 0 or (stochastic and spare == 0):
            return np.full_like(self.sigma[label], np.inf)
        return self.sigma[label] + (self.noise[label] / spare if stochastic else 0)

    def log_det(self, label: str, budget: float) -> float:
        """The log determinant of `variance`."""
        variance = self.variance(label, budget)
        return float(np.linalg.slogdet(variance)[1]) if np.isfinite(variance).all() else np.inf

    def to_frame(self, budgets: Iterable[float] = (10, 100, 1000, 10_000)) -> "pd.DataFrame":
        """`log_det` in excess of `ml`'s log det Σ, with a row per estimator and a column per budget."""
        import pandas as pd

        least = np.linalg.slogdet(self.sigma["ml"])[1]
        columns = {budget: [self.log_det(label, budget) - least for label in self.labels] for budget in budgets}
        return pd.DataFrame(columns, index=pd.Index(self.labels, name="estimator")).rename_axis(columns="budget")


@on_host()
def stochastic_variance(
    model: Model, params: Any, *, components: int | Iterable[int] = 1, y: Any = None
) -> StochasticVariance:
    """The variance of `sml`, and of `pl` and `rm` on sampled components, beside that of `ml`, `pl` and `rm`.

    A draw of `pl/k` or `rm/k` is a random row and k of its components, as in `fit(components=k)`. A draw of `sml` is a
    site-by-site Gibbs sweep, whose autocorrelation is computed exactly. It reads the rows once if the energy is linear
    in θ, and otherwise one random row per sweep. Energies are counted whole, with no credit for `site_energies`.

    >>> import ebmjax as ebm
    >>> result = ebm.stochastic_variance(ebm.Ising(1), [0.0])
    >>> result.variance("sml", budget=5).round(6).tolist()
    [[5.0]]
    """
    counts = list(components) if isinstance(components, Iterable) else [components]
    for k in counts:
        check_counts(components=k)
    with enumerated(model, params, y) as rows:
        if rows.logits.size * model.size > _MOST_NUMBERS:
            raise InputError(
                f"The exact Gibbs kernel takes at most 2^22 states times parameters, and this model has "
                f"{rows.logits.size * model.size:,}. Use a smaller model of this kind."
            )
        limits = {name: limit(rows, NAMED[name], name) for name in ("ml", "pl", "rm")}
        for found in limits.values():
            if found.status != "ok":
                raise InputError(f"There is no variance to give. {found.notes[-1]}")
        changes = sum(q - 1 for q in model.sizes)
        # Per label: whose Σ and H it has, V, the cost of a draw, and the least budget.
        table: dict[str, tuple[str, Any, float, float]] = {"ml": ("ml", 0, 1, 1)}
        table |= {name: (name, 0, 1 + changes, 1 + changes) for name in ("pl", "rm")}
        linear = rows.model.definition.is_linear(rows.example_y)
        sweeps = _long_run_covariance(rows)
        table["sml"] = ("ml", sweeps, changes, 1) if linear else ("ml", sweeps + limits["ml"].J, changes + 1, 0)
        for name in ("pl", "rm"):
            m, whole = rows.criterion(NAMED[name]), limits[name].J
            count = m.estimator.neighborhood.count(model.sizes)
            single = np.asarray(_component_meat(m, rows.theta, rows.device_rows), float)
            for k in counts:
                used = min(k, count)
                spread = whole + (single - whole) * (count - used) / (used * max(count - 1, 1))
                table[f"{name}/{k}"] = (name, spread, 1 + changes * used / count, 0)

    def noise(name: str, spread: Any, cost: float, _: float) -> np.ndarray:
        inverse = np.linalg.inv(limits[name].H)
        return read_only(cost * np.dot(np.dot(inverse, spread), inverse))

    return StochasticVariance(
        labels=tuple(table),
        names=model.names,
        sigma={label: limits[entry[0]].sigma for label, entry in table.items()},
        noise={label: noise(*entry) for label, entry in table.items()},
        cost={label: float(entry[2]) for label, entry in table.items()},
        least_budget={label: float(entry[3]) for label, entry in table.items()},
    )


@program
def _component_meat(m: Criterion, theta: Array, rows: Rows) -> Array:
    """E[∇g_c ∇g_cᵀ] for one random component."""
    score, choices = score_function(m, theta), jnp.eye(m.estimator.neighborhood.count(m.model.sizes), dtype=theta.dtype)

    def kernel(chunk: Rows) -> Array:
        each = jax.vmap(lambda row: jax.vmap(lambda one: score(row._replace(weights=one)))(choices))(chunk.data)
        return jnp.einsum("n,ncp,ncq->pq", chunk.weight, each, each) / len(choices)

    return rows.reduce(kernel)


@program
def _slopes(model: Model, theta: Array, data: Any) -> Array:
    return map_rows(partial(jax.grad(minus_energy, 1), model, theta), data)


def _long_run_covariance(rows: Enumerated) -> np.ndarray:
    """Σ_k Cov(f(x₀), f(x_k)) over all lags of the Gibbs sweep K, for f = ∇E. It solves (1 − K)u = f."""
    from scipy.sparse.linalg import LinearOperator, gmres

    model, p = rows.model, rows.rows.weight.astype(float).reshape(*rows.logits.shape, 1)
    f = np.asarray(_slopes(model, rows.theta, rows.rows.data), float).reshape(*rows.logits.shape, -1)
    f = f - np.sum(p * f, axis=1, keepdims=True) / p.sum(axis=1, keepdims=True)
    conditionals = []
    for i, q in enumerate(model.sizes):
        mass = p.reshape(-1, q, math.prod(model.sizes[i + 1 :]), 1)
        conditionals.append(mass / np.maximum(mass.sum(axis=1, keepdims=True), np.finfo(float).tiny))
    # In these units every parameter counts alike, and every state as its probability.
    units = np.sqrt(np.maximum(p, 1e-200) / np.sum(p * f**2, axis=(0, 1)))

    def decay(vector: np.ndarray) -> np.ndarray:
        u = vector.reshape(f.shape) / units
        for weights in reversed(conditionals):
            parts = u.reshape(*weights.shape[:3], -1)
            u = np.broadcast_to(np.sum(weights * parts, axis=1, keepdims=True), parts.shape)
        return vector - (u.reshape(f.shape) * units).ravel()

    solution, failed = gmres(
        LinearOperator((f.size,) * 2, decay, dtype=float), (f * units).ravel(), rtol=1e-9, restart=40, maxiter=25
    )
    if failed:
        raise InputError(
            "Gibbs sampling mixes too slowly here for the variance of sml to be computed. It is very large."
        )
    f, u = f.reshape(-1, model.size), (solution.reshape(f.shape) / units).reshape(-1, model.size)
    half = (p.reshape(-1, 1) * f).T @ (u - f / 2)
    return half + half.T
