"""What stochastic approximation adds to the variance, at equal numbers of energy evaluations.

Averaged iterates over T draws have Var(θ̂) = Σ/N + H⁻¹VH⁻¹/T in the limit, where V is the long-run covariance of one
draw's gradient (Polyak and Juditsky). If a draw costs c energies, and b are spent per row, N·Var(θ̂) = Σ + c·H⁻¹VH⁻¹/b.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.factor import sandwich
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
from .covariance.asymptotic import asymptotics_in
from .populations.building import enumerated
from .populations.distributions import Enumerated

if TYPE_CHECKING:
    import pandas as pd

_MAX_GRADIENT_ENTRIES = 2**22  # in the table of every state's ∇E; the linear solver keeps dozens of such tables


class StochasticVariance(Result):
    """The variances of deterministic and stochastic estimators, as functions of a budget of energy evaluations.

    Each attribute below is a mapping from the labels `ml`, `pl`, `rm`, `sml`, and `pl/k` or `rm/k` for k components.

    Attributes:
        sigma: Σ, which the estimator reaches with an unlimited budget.
        noise: c·H⁻¹VH⁻¹, which is zero for a deterministic estimator.
        cost: c, the energy evaluations in one draw, or for a deterministic estimator in one row of one pass.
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
        spare = budget - self.least_budget[label]
        stochastic = self.noise[label].any()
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


class _Method(NamedTuple):
    """A deterministic or stochastic way to compute an estimator.

    Attributes:
        estimator: the name of the estimator whose Σ and H it has.
        draw_covariance: V, the long-run covariance of one draw's gradient, [P, P].
        cost, least_budget: as in `StochasticVariance`.
    """

    estimator: str
    draw_covariance: np.ndarray
    cost: float
    least_budget: float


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
    with enumerated(model, params, y) as distribution:
        entries = distribution.logits.size * model.size
        if entries > _MAX_GRADIENT_ENTRIES:
            raise InputError(
                f"The exact Gibbs kernel takes at most 2^22 states times parameters, and this model has {entries:,}. "
                "Use a smaller model of this kind."
            )
        limits = {name: asymptotics_in(distribution, NAMED[name], name) for name in ("ml", "pl", "rm")}
        for limit in limits.values():
            if limit.status != "ok":
                raise InputError(f"There is no variance to give. {limit.notes[-1]}")
        methods = _methods(distribution, {name: limit.J for name, limit in limits.items()}, counts)
    breads = {name: np.linalg.inv(limit.H) for name, limit in limits.items()}
    return StochasticVariance(
        labels=tuple(methods),
        names=model.names,
        sigma={label: limits[method.estimator].sigma for label, method in methods.items()},
        noise={
            label: read_only(method.cost * sandwich(breads[method.estimator], method.draw_covariance))
            for label, method in methods.items()
        },
        cost={label: float(method.cost) for label, method in methods.items()},
        least_budget={label: float(method.least_budget) for label, method in methods.items()},
    )


def _methods(distribution: Enumerated, meats: Mapping[str, np.ndarray], counts: list[int]) -> dict[str, _Method]:
    """Each method by label, given the J of `ml`, `pl` and `rm`, and the numbers of components that are sampled."""
    model = distribution.model
    neighbors = sum(q - 1 for q in model.sizes)  # the states that differ from a row at one site
    no_noise = np.zeros_like(meats["ml"])
    methods = {"ml": _Method("ml", no_noise, cost=1, least_budget=1)}
    for name in ("pl", "rm"):
        methods[name] = _Method(name, no_noise, cost=1 + neighbors, least_budget=1 + neighbors)
    of_sweeps = _long_run_covariance(distribution)
    if model.definition.is_linear(distribution.example_y):
        methods["sml"] = _Method("ml", of_sweeps, cost=neighbors, least_budget=1)
    else:
        methods["sml"] = _Method("ml", of_sweeps + meats["ml"], cost=neighbors + 1, least_budget=0)
    for name in ("pl", "rm"):
        m = distribution.criterion(NAMED[name])
        total = m.estimator.neighborhood.count(model.sizes)
        of_one = np.asarray(_component_meat(m, distribution.theta, distribution.device_rows), float)
        for k in counts:
            used = min(k, total)
            # The components are drawn without replacement, so their variance has the finite-population correction.
            covariance = meats[name] + (of_one - meats[name]) * (total - used) / (used * max(total - 1, 1))
            methods[f"{name}/{k}"] = _Method(name, covariance, cost=1 + neighbors * used / total, least_budget=0)
    return methods


@program
def _component_meat(m: Criterion, theta: Array, rows: Rows) -> Array:
    """E[∇g_c ∇g_cᵀ] for one random component c of a random row, [P, P]."""
    score = score_function(m, theta)
    selections = jnp.eye(m.estimator.neighborhood.count(m.model.sizes), dtype=theta.dtype)

    def component_scores(row: Any) -> Array:
        return jax.vmap(lambda selection: score(row._replace(weights=selection)))(selections)

    def kernel(chunk: Rows) -> Array:
        scores = jax.vmap(component_scores)(chunk.data)
        return jnp.einsum("n,ncp,ncq->pq", chunk.weight, scores, scores) / len(selections)

    return rows.reduce(kernel)


@program
def _log_weight_gradients(model: Model, theta: Array, data: Any) -> Array:
    """−∇E of every row, [N, P]."""
    return map_rows(partial(jax.grad(minus_energy, 1), model, theta), data)


def _long_run_covariance(distribution: Enumerated) -> np.ndarray:
    """Σ_k Cov(f(x₀), f(x_k)) over all lags k of the Gibbs sweep K, for f = −∇E less its mean.

    It solves Poisson's equation (1 − K)u = f, whose solution is u = Σ_{k≥0} Kᵏf.
    """
    from scipy.sparse.linalg import LinearOperator, gmres

    model = distribution.model
    p = distribution.rows.weight.astype(float).reshape(*distribution.logits.shape, 1)
    gradients = np.asarray(_log_weight_gradients(model, distribution.theta, distribution.rows.data), float)
    gradients = gradients.reshape(*distribution.logits.shape, -1)
    f = gradients - np.sum(p * gradients, axis=1, keepdims=True) / p.sum(axis=1, keepdims=True)
    conditionals = []  # of each site, with axes for the sites before it, its own states and the sites after it
    for site, q in enumerate(model.sizes):
        mass = p.reshape(-1, q, math.prod(model.sizes[site + 1 :]), 1)
        conditionals.append(mass / np.maximum(mass.sum(axis=1, keepdims=True), np.finfo(float).tiny))
    # After this scaling, the solver's norm counts every parameter alike, and every state by its probability.
    scale = np.sqrt(np.maximum(p, 1e-200) / np.sum(p * f**2, axis=(0, 1)))

    def one_minus_kernel(vector: np.ndarray) -> np.ndarray:
        u = vector.reshape(f.shape) / scale
        for conditional in reversed(conditionals):
            by_state = u.reshape(*conditional.shape[:3], -1)
            u = np.broadcast_to(np.sum(conditional * by_state, axis=1, keepdims=True), by_state.shape)
        return vector - (u.reshape(f.shape) * scale).ravel()

    operator = LinearOperator((f.size, f.size), one_minus_kernel, dtype=float)
    solution, failed = gmres(operator, (f * scale).ravel(), rtol=1e-9, restart=40, maxiter=25)
    if failed:
        raise InputError(
            "Gibbs sampling mixes too slowly here for the variance of sml to be computed. It is very large."
        )
    u = solution.reshape(f.shape) / scale
    positive_lags = (p * f).reshape(-1, model.size).T @ (u - f / 2).reshape(-1, model.size)  # with half of lag 0
    return positive_lags + positive_lags.T
