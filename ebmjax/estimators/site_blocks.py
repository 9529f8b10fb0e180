"""The summed Hessian of a single-site estimator, for a model whose sites are regressions.

Autodiff gives each row's curvature in its site energies, which are linear in θ. That costs D·K² a row for K features,
where `jax.hessian` costs P·D·K. For an Ising model's pseudolikelihood, a site's block is a logistic regression's:
−Σ weight·p(1 − p)·zzᵀ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..engine.rows import Rows, Source
from ..models import Model
from ..models.energy import Energy
from ..models.regression import SiteRegressions
from .equations import summed_transfers
from .estimator import Estimator
from .marginal import Marginal
from .neighborhoods.single import SiteChanges, Sites
from .row import Row


def hessian_by_site_blocks(model: Model, estimator: Estimator, theta: Array, rows: Source) -> Array:
    """The Hessian Σ weight·∇²m, [P, P]. If some rows lack sites, the estimator must be pseudolikelihood."""

    def kernel(chunk: Rows) -> tuple[Array, Any]:
        if chunk.data.missing_sites is None:
            curvatures = jax.vmap(partial(_complete_row, model, estimator, theta))(chunk.data)
            return _summed_blocks(chunk.weight, *curvatures), jnp.zeros((), theta.dtype)
        return _partial_rows(model, theta, chunk)

    blocks, dense = rows.reduce(kernel)
    design = _regressions(model).design
    sites, states, features = design.place.shape
    blocks = blocks.reshape(sites, states, states, features, features)
    # Each entry goes to the pair of parameters that its two weights are multiples of.
    place = jnp.asarray(design.place)  # [sites, states, features]
    factor = jnp.asarray(design.coefficient, theta.dtype)
    terms = blocks * factor[:, :, None, :, None] * factor[:, None, :, None, :]
    hessian = jnp.zeros((theta.size, theta.size), theta.dtype) + dense
    return hessian.at[place[:, :, None, :, None], place[:, None, :, None, :]].add(terms)


def _regressions(model: Model) -> SiteRegressions:
    assert model.definition.regressions is not None, "only a model whose sites are regressions has site blocks"
    return model.definition.regressions


def _curvature(model: Model, function: Callable[[Array], Array], energies: Array) -> Array:
    """The second derivatives of a function of the site energies, [D·S·S], if no term of it involves two sites."""
    sites, states, _ = _regressions(model).design.place.shape
    all_states = max(model.sizes)
    held = all_states - states  # the first states have no parameters
    # One tangent serves the same state of every site.
    tangents = jnp.broadcast_to(jnp.eye(all_states, dtype=energies.dtype)[held:, None], (states, sites, all_states))
    blocks = jax.vmap(lambda v: jax.jvp(jax.grad(function), (energies,), (v,))[1][:, held:], out_axes=1)(tangents)
    return blocks.ravel()


def _summed_blocks(weight: Array, curvatures: Array, z: Array) -> Array:
    """The sum over rows of weight·curvature ⊗ zzᵀ, [D·S·S, K·K]."""
    return (weight[:, None] * curvatures).T @ (z[:, :, None] * z[:, None]).reshape(len(z), -1)


def _complete_row(model: Model, estimator: Estimator, theta: Array, row: Row) -> tuple[Array, Array]:
    """The curvature [D·S·S] of a complete row's criterion in its site energies, and the row's features [K]."""
    x = row.x.astype(theta.dtype)
    neighborhood = estimator.neighborhood
    assert isinstance(neighborhood, SiteChanges)

    def criterion(site_energies: Array) -> Array:
        ratios = neighborhood.from_site_energies(model.sizes, site_energies, x, slice(None))
        return summed_transfers(estimator.transfer, ratios, row.weights)

    energies = Energy.at(model, theta, row.y).site_energies(x)
    return _curvature(model, criterion, energies), _regressions(model).features(x, row.y)


class _Completions(NamedTuple):
    """What `_partial_rows` needs of the C ways to fill in one row."""

    curvatures: Array  # [C, D·S·S]
    features: Array  # [C, K]
    statistics: Array  # t, [C, P]
    partners: Array  # the factors that t meets in the outer products, [C, P]
    site_scores: Array  # ∇L_i, [D, P]


def _partial_rows(model: Model, theta: Array, chunk: Rows) -> tuple[Array, Array]:
    """The site blocks and the dense part of pseudolikelihood's Hessian, with the missing sites summed out.

    Let ℓ_ic be minus the log-conditional of site i in the row's completion c, and p_c that completion's probability.
    Then m = −Σ_i L_i over the observed sites, where L_i = log Σ_c p_c·exp(ℓ_ic). With the weights
    w_ic = p_c·exp(ℓ_ic − L_i), and the centred sufficient statistics t_c = ∇ log p_c,

        ∇²L_i = Σ_c w_ic·(∇²ℓ_ic + (t_c + ∇ℓ_ic)(t_c + ∇ℓ_ic)ᵀ) − Σ_c p_c·t_c t_cᵀ − ∇L_i ∇L_iᵀ.
    """
    completions = jax.vmap(partial(_completions, model, theta))(chunk.data)
    curvatures, features, statistics, partners, scores = (a.reshape(-1, a.shape[-1]) for a in completions)
    of_completions = jnp.repeat(chunk.weight, completions.features.shape[1])
    of_sites = jnp.repeat(chunk.weight, len(model.sizes))
    half = statistics.T @ (of_completions[:, None] * partners)
    dense = scores.T @ (of_sites[:, None] * scores) - half - half.T
    return -_summed_blocks(of_completions, curvatures, features), dense


def _completions(model: Model, theta: Array, row: Row) -> _Completions:
    """The terms of `_partial_rows` for each way to fill in one row."""
    marginal = Marginal(model, model.unflatten(theta), row.y, absent=row.missing_sites)
    xs, energies = marginal.completed(row.x.astype(theta.dtype))
    is_observed = ~marginal.missing

    def site_energies(theta: Array, x: Array) -> Array:
        return Energy.at(model, theta, row.y).site_energies(x)

    def losses(site_energies: Array, x: Array) -> Array:
        return -Sites().from_site_energies(model.sizes, site_energies, x, slice(None)).log_r

    def of_completion(x: Array, x_energies: Array, x_losses: Array, w: Array) -> tuple[Array, Array, Array]:
        """Σ_i w_i·ℓ_i's gradients in the site energies and in θ, and the curvature of Σ_i w_i·(∇²ℓ_i + ∇ℓ_i∇ℓ_iᵀ)."""
        slopes = jax.grad(lambda energies: w @ losses(energies, x))(x_energies)
        (gradient,) = jax.vjp(lambda theta: site_energies(theta, x), theta)[1](slopes)
        return slopes, gradient, _curvature(model, lambda e: w @ jnp.exp(losses(e, x) - x_losses), x_energies)

    completion_energies = jax.vmap(partial(site_energies, theta))(xs)
    completion_losses = jax.vmap(losses)(completion_energies, xs)
    p = jax.nn.softmax(-energies)
    w = jax.nn.softmax(completion_losses - energies[:, None], axis=0) * is_observed
    slopes, gradients, curvatures = jax.vmap(of_completion)(xs, completion_energies, completion_losses, w)
    features = jax.vmap(lambda x: _regressions(model).features(x, row.y))(xs)
    statistics = jax.vmap(jax.grad(lambda theta, x: -Energy.at(model, theta, row.y)(x)), (None, 0))
    t = statistics(theta, xs)
    t -= p @ t

    place, factor = _regressions(model).design
    by_weight = -jnp.einsum("cds,ck->dsk", slopes[..., -place.shape[1] :], features) * factor.astype(theta.dtype)
    site_scores = (w.T @ t).at[jnp.arange(len(place))[:, None, None], place].add(by_weight)
    partners = gradients + t * (w.sum(axis=1) - is_observed.sum() * p)[:, None] / 2
    return _Completions(curvatures, features, t, partners, site_scores)
