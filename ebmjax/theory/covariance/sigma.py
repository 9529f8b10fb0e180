"""Σ and its status from the moments, and `population_covariance`, which takes all three steps to Σ."""

import math
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.factor import factor_each, log_determinants, parameters_in
from ...errors import InputError
from ...estimators import Estimator
from ...estimators.arguments import checked_arguments, frozen_criterion
from ...estimators.consistency import has_consistent_transfer, is_consistent
from ...estimators.estimator import as_estimator, is_likelihood
from ...estimators.pure import nan_unless
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models.copies import frozen_model
from ...models.model import Model, check_model
from ...pandas_labels import covariate_values
from ...runtime.packed_y import with_y_packed
from ...runtime.programs import program
from ...sampling.enumeration import MAX_ENUMERATED, all_states, count_text
from ..populations.states import drawn_distribution, in_every_context, model_distribution
from .moments import Moments, likelihood_moments_from_runs, moments


class SigmaStatus(IntEnum):
    """Whether there is a Σ, and if not, why. Results show these names in lower case."""

    OK = 0
    INCONSISTENT = 1  # the true parameters do not maximise the expected criterion
    SINGULAR = 2  # H or J has a flat direction
    NOT_FINITE = 3
    UNMIXED = 4  # the chains did not mix, which only the sampler can know


class PopulationCovariance(NamedTuple):
    """What follows from one set of `Moments`.

    Attributes:
        sigma: H⁻¹JH⁻¹, [P, P]. It is the estimator's covariance only if the status is OK.
        log_det: log det Σ, which is infinite unless the status is OK.
        status: a `SigmaStatus`, as an 8-bit integer.
        hessian_factor, meat_factor: the factors of −H and of J. On the host they hold the flat directions.
    """

    sigma: Any
    log_det: Any
    status: Any
    hessian_factor: Any
    meat_factor: Any


def covariance_of(moments: Moments, *, test_consistency: bool = False) -> PopulationCovariance:
    """Σ and its status, from the moments of the estimated parameters. They may be JAX arrays, or finite NumPy arrays.

    With JAX arrays it is pure, and only `sigma` takes a LAPACK call.

    Args:
        test_consistency: whether to test that θ is the expected criterion's maximum, and would stay so if the true
            parameters moved. The moments must then be exact, and be taken at the true parameters.
    """
    xp = moments.H.__array_namespace__()
    # J's entries can span a wider range than H's, and so can be the first to lose their digits.
    matrices = xp.stack([-moments.H, moments.J])
    thresholds = moments.min_curvature(matrices)
    log_det_hessian, log_det_meat = log_determinants(matrices)
    if test_consistency:
        # −H + 2·diag(threshold) has a flat direction just when −H has a curvature below minus the threshold.
        shifted = -moments.H + 2 * xp.diag(thresholds[0])
        matrices = xp.concat([matrices, shifted[None]])
        thresholds = xp.concat([thresholds, thresholds[:1]])
    factors = factor_each(matrices, thresholds)
    hessian_factor, meat_factor = factors[:2]

    status = xp.where(hessian_factor.is_curved & meat_factor.is_curved, SigmaStatus.OK, SigmaStatus.SINGULAR)
    if test_consistency:
        is_saddle = xp.logical_not(factors[2].is_curved)
        status = xp.where(moments.is_biased() | is_saddle, SigmaStatus.INCONSISTENT, status)
    is_finite = xp.isfinite(matrices.diagonal(0, -2, -1)).all()  # a NaN in a row's score reaches the diagonal
    status = xp.where(is_finite, status, SigmaStatus.NOT_FINITE).astype(np.int8)
    with np.errstate(invalid="ignore"):  # both logarithms may be infinite
        log_det = xp.where(status == SigmaStatus.OK, log_det_meat - 2 * log_det_hessian, np.inf)
    return PopulationCovariance(hessian_factor.sandwich(moments.J), log_det, status, hessian_factor, meat_factor)


def identified_sigma(
    covariance: PopulationCovariance, moments: Moments, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Σ over all P parameters, from the host's `covariance` of the `free` ones and the `moments` of them all.

    Returns:
        Σ [P, P], which is 0 for a fixed parameter and NaN for one that takes part in a flat direction; and orthonormal
        columns [P, K] that span the flat directions.
    """
    flat = covariance.meat_factor.flat if covariance.hessian_factor.is_curved else covariance.hessian_factor.flat
    sigma = np.zeros((len(free), len(free)))
    sigma[np.ix_(free, free)] = covariance.sigma
    null = np.zeros((len(free), flat.shape[1]))
    if flat.size:
        null[free] = np.linalg.qr(flat)[0]
        squared_scale = moments.squared_scale[free]
        scale = np.sqrt(np.where(squared_scale > 0, squared_scale, 1))
        unidentified = np.flatnonzero(free)[parameters_in(flat * scale[:, None], squared_scale.dtype)]
        sigma[unidentified] = np.nan
        sigma[:, unidentified] = np.nan
    return sigma, null


@with_y_packed
def population_covariance(
    model: Model, estimator: Estimator | str, params: Any, y: Any = None, *, draws: Any = None
) -> Array:
    """Σ = H⁻¹JH⁻¹ (Eq. 3.14), [P, P], when the model is true at `params`.

    The states are enumerated, unless you give `draws` [K, D] of the model at `params`. A conditional model takes K
    draws for each row of y, as [len(y), K, D].

    An estimate from N rows has a variance of about Σ/N. For a conditional model, `y` holds rows that are equally
    likely. Σ is NaN where the estimator is inconsistent or the parameters are not identified; `asymptotics` says which.
    It is pure, so it works under `jit`, `vmap` and `grad`.

    >>> import ebmjax as ebm
    >>> ebm.population_covariance(ebm.Ising(1), "pl", [0.0]).round(4).tolist()
    [[4.0]]
    """
    check_model(model)
    estimator = as_estimator(estimator)
    if y is not None and not (np.ndim(y) and len(y)):
        raise InputError("y needs a leading axis for rows, even if there is only one.")
    if draws is not None:
        return _from_draws(model, estimator, params, y, draws)
    contexts = 1 if y is None else len(y)
    if math.prod(model.sizes) * contexts > MAX_ENUMERATED:
        each = "" if y is None else f" for each of {contexts:,} rows of y"
        raise InputError(
            f"There are {count_text(model.sizes)} states{each}: too many to enumerate, where the limit is 2^24. "
            "Give draws from the model, or use asymptotics, which can sample."
        )
    theta, example, _, _ = checked_arguments(model, params, np.zeros((contexts, len(model.sizes)), int), y)
    m = frozen_criterion(model, estimator, example)
    with jax.default_matmul_precision("highest"):
        return _sigma_or_nan(Criterion(m.model, m.estimator, example.y), theta, all_states(model.sizes))


@program
def _sigma_or_nan(m: Criterion, theta: Array, states: Array) -> Array:
    import chex

    chex.assert_shape(states, (None, len(m.model.sizes)))
    contexts = 1 if m.contexts is None else len(m.contexts)
    shares = jnp.full(contexts, 1 / contexts, theta.dtype)
    rows = model_distribution(m.model, theta, in_every_context(states, m.contexts), shares)
    is_proven = is_consistent(m.estimator, m.model.sizes)
    covariance = covariance_of(moments(m, theta, rows), test_consistency=not is_proven)
    return nan_unless(covariance.status == SigmaStatus.OK, covariance.sigma)


def _from_draws(model: Model, estimator: Estimator, params: Any, y: Any, draws: Any) -> Array:
    """`population_covariance` with the user's draws in place of all the states."""
    sites = len(model.sizes)
    shape = np.shape(draws)
    leading = () if y is None else (len(y),)
    if len(shape) < 2 or shape[:-2] != leading or shape[-1] != sites or shape[-2] < 2:
        wanted = f"[K, {sites}]" if y is None else f"[{len(y)}, K, {sites}], with K for each row of y"
        raise InputError(f"draws must be states of shape {wanted}, where K is at least 2, but their shape is {shape}.")
    if y is not None:
        draws = (draws if isinstance(draws, jax.Array) else np.asarray(draws)).reshape(-1, sites)
        y = (jnp if isinstance(y, jax.Array) else np).repeat(covariate_values(model, y, "y"), shape[-2], axis=0)
    name = "draws" if y is None else f"draws.reshape(-1, {sites})"
    theta, rows, valid, _ = checked_arguments(model, params, draws, y, name)
    if is_likelihood(estimator):  # Its Σ needs no log Z, so it suits a model of any size.
        m = Criterion(frozen_model(model, None if y is None else rows.y[0]), estimator)
    else:
        m = frozen_criterion(model, estimator, rows, theta)
    if not m.estimator.neighborhood.partitions(model.sizes):
        raise InputError(
            "These neighborhoods are not known to partition the states, so the estimator may be inconsistent, and then "
            "has no Σ. Use asymptotics, which tests that on its draws."
        )
    with jax.default_matmul_precision("highest"):
        sigma = _drawn_sigma_or_nan(m, theta, rows, shape[-2])
    return sigma if valid is None else nan_unless(valid.all(), sigma)


@partial(program, static_argnames="draws_each")
def _drawn_sigma_or_nan(m: Criterion, theta: Array, draws: Row, draws_each: int) -> Array:
    """Draws cannot show a small bias, so consistency is judged from the transfer alone."""
    sizes = m.model.sizes
    rows = drawn_distribution(m.model, theta, draws, draws_each)
    if is_likelihood(m.estimator):
        covariance = covariance_of(likelihood_moments_from_runs(m.model, theta, rows, draws_each))
    else:
        covariance = covariance_of(moments(m, theta, rows))
    is_unbiased = is_consistent(m.estimator, sizes) or has_consistent_transfer(m.estimator, sizes)
    return nan_unless(is_unbiased & (covariance.status == SigmaStatus.OK), covariance.sigma)
