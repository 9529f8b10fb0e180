"""Marlin and de Freitas's generalized estimator (UAI 2011), just as the paper states it.

    R(x, A) = exp(−E(x)) / Σ_{x′∈A} exp(−E(x′))              Eq. 3.9
    m(x)    = (1/C) Σ_c g_c(R(x, N_c(x)))                    Eq. 3.11; the estimate maximises its mean (Eq. 3.10)
    Σ       = H⁻¹JH⁻¹, with H = E[∇²m] and J = E[∇m ∇mᵀ]     Eq. 3.14

Each faster route, such as a model's `site_energies` or `fast_hessians`, gives the same numbers as these functions.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from .log_ratio import Ratio
from .row import Row

# m(θ, row), for a flat θ.
RowCriterion = Callable[[Array, Row], Array]


def ratio(energy: Callable[[Array], Array], x: Array, others: Array, exists: Array) -> Ratio:
    """R for each of C sets around x [D], given their `others` [C, M, D] and a mask [C, M] of those that exist."""
    # The energy may be undefined on padding, and `where` alone would still leak a NaN gradient.
    others = jnp.where(exists[..., None], others, x)
    energies = jax.vmap(jax.vmap(energy))(others)
    return Ratio.from_energy_differences(energies - energy(x), exists)


def summed_transfers(transfer: Callable[[Ratio], Array], ratios: Ratio, weights: Array | None = None) -> Array:
    """Σ_c g_c(R_c), which is C·m. The C components may have `weights`."""
    terms = transfer(ratios)
    return terms.sum() if weights is None else terms @ weights


def scores(m: RowCriterion, theta: Array, rows: Row) -> Array:
    """∇m for each of N rows, [N, P]. J is the mean of their outer products."""
    return jax.vmap(partial(jax.grad(m), theta))(rows)


def hessian(m: RowCriterion, theta: Array, rows: Row) -> Array:
    """H, the mean of ∇²m over the rows, [P, P]. They are taken one at a time, to save memory."""

    def add(total: Array, row: Row) -> tuple[Array, None]:
        return total + jax.hessian(m)(theta, row), None

    total, _ = jax.lax.scan(add, jnp.zeros((theta.size, theta.size), theta.dtype), rows)
    return total / len(rows.x)


def covariance(mean_hessian: Array, score_covariance: Array) -> Array:
    """Σ from H and J. For N rows, Var(θ̂) ≈ Σ/N."""
    inverse = jnp.linalg.inv(mean_hessian)
    return inverse @ score_covariance @ inverse.T
