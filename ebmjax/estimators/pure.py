"""The paper's quantities on a sample, as pure functions that work under `jit`, `vmap` and `grad`.

All take `(model, estimator, params, x, y=None)`. `x` is [N, D] states, or one row [D]; `y` has a matching leading axis.
They compute in the dtype of `params`. Derivatives are in the flat order of `model.names`. A state that does not exist
is an error, or NaN where x is traced and cannot be inspected.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine import sandwich as sandwiches
from ..engine.objective import score_function, total, total_hessian
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..errors import InputError
from ..models.model import Model, check_model
from .estimator import Estimator, as_estimator
from .row_function import Criterion, Row


def ratio(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """R(x, N_c(x)) = exp(−E(x)) / Σ_{x′∈N_c(x)} exp(−E(x′)) for each row and component, [N, C] (Eq. 3.9).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.ratio(model, "ml", model.params, [[0, 1]]).round(2).tolist()
    [[0.25]]
    """
    return _apply(_ratio, model, estimator, params, x, y, per_row=True)


def log_odds(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """t = log R − log(1−R), [N, C]. It keeps its digits where R rounds to 0 or 1.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.log_odds(model, "pl", model.unflatten([1.0, 0.0, 0.5]), [[1, 1]]).tolist()
    [[1.5, 0.5]]
    """
    return _apply(_log_odds, model, estimator, params, x, y, per_row=True)


def conditionals(model: Model, params: Any, x: Any, y: Any = None) -> Array:
    """P(x_i = a | all other sites) for each row, site and state, [N, D, max q].

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.conditionals(model, model.params, [[0, 1]]).tolist()
    [[[0.5, 0.5], [0.5, 0.5]]]
    """
    return _apply(_conditionals, model, "pl", params, x, y, per_row=True)


def criterion(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """f, the mean over rows of m = (1/C) Σ_c g(R_c), which the estimator maximises (Eqs. 3.10 and 3.11).

    x is [N, D] states, or one row [D]. The result is a scalar in the dtype of `params`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> float(ebm.criterion(model, "rm", model.params, [[0, 1], [1, 1]]))
    -0.25
    """
    return _apply(_criterion, model, estimator, params, x, y)


def scores(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """∇m for each row, [N, P] (Eq. 3.6).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.scores(model, "ml", model.params, [[1, 1]]).round(2).tolist()
    [[0.5, 0.5, 0.75]]
    """
    return _apply(_scores, model, estimator, params, x, y, per_row=True)


def hessian(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """H, the mean over rows of ∇²m, [P, P] (Eq. 3.7).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(1)
    >>> ebm.hessian(model, "pl", model.params, [[0], [1]]).tolist()
    [[-0.25]]
    """
    return _apply(_hessian, model, estimator, params, x, y)


def sandwich(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """Σ = H⁻¹JH⁻¹, with J the mean of ∇m ∇mᵀ, [P, P] (Eq. 3.14). At the estimate, Var(θ̂) ≈ Σ/N.

    Unlike `fit`, it does not check that H is invertible.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(1)
    >>> ebm.sandwich(model, "pl", model.params, [[0], [1]]).round(4).tolist()
    [[4.0]]
    """
    return _apply(_sandwich, model, estimator, params, x, y)


def loss(
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any = None,
    *,
    key: Array | None = None,
    components: int | None = None,
) -> Array:
    """−m for each row, [N]. Minimise its mean in your own training loop.

    With `components` and a random `key`, each row uses that many of its components, drawn without replacement. The
    result is then an unbiased estimate of −m.

    >>> import ebmjax as ebm, jax
    >>> model = ebm.Ising(2)
    >>> jax.grad(lambda params: ebm.loss(model, "pl", params, [[1, 1]]).mean())(model.params).couplings.tolist()
    [-0.5]
    """
    if components is not None and (key is None or components < 1):
        raise InputError("To sample components, give a positive number and a key: key=jax.random.key(0).")
    return _apply(partial(_loss, key=key, components=components), model, estimator, params, x, y, per_row=True)


def _apply(
    function: Callable[[Criterion, Array, Row], Array],
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any,
    per_row: bool = False,
) -> Array:
    estimator = as_estimator(estimator)
    theta, rows, valid, single = checked_arguments(model, params, x, y)
    m = frozen_criterion(model, estimator, rows)
    with jax.default_matmul_precision("highest"):
        result = function(m, theta, rows)
    if valid is not None:
        # A factor, not a choice, so that gradients are NaN too.
        valid = valid.reshape(-1, *[1] * (result.ndim - 1)) if per_row else valid.all()
        result = result * jnp.where(valid, 1, jnp.nan).astype(result.dtype)
    return result[0] if single and per_row else result


def frozen_criterion(model: Model, estimator: Estimator, rows: Row) -> Criterion:
    """The criterion for these rows, checked, with the user's functions as they are now."""
    y = None if rows.y is None else rows.y[0]
    model = model._frozen(y)
    return Criterion(model, estimator._for(model, y))


def flat_parameters(model: Model, params: Any) -> Array:
    """θ as a JAX vector of floats."""
    check_model(model)
    theta = jnp.asarray(model.flatten(params))
    return theta if jnp.issubdtype(theta.dtype, jnp.floating) else theta.astype(float)


def checked_arguments(model: Model, params: Any, x: Any, y: Any) -> tuple[Array, Row, Array | None, bool]:
    """θ, the rows with a leading axis, which of them are valid if x is traced, and whether one row was given."""
    theta = flat_parameters(model, params)
    traced = isinstance(x, jax.core.Tracer)
    x, sizes = x if traced else np.asarray(x), np.array(model.sizes)
    if x.ndim not in (1, 2) or x.shape[-1] != len(sizes) or not x.size or x.dtype.kind not in "biufV":
        raise InputError(
            f"x must be numbers of shape [N, {len(sizes)}] or [{len(sizes)}], but it is {x.dtype} of shape {x.shape}. "
            "To turn labels into states, use fit.encode(table)."
        )
    model._expect_y(y)
    single = x.ndim == 1
    x = x[None] if single else x
    if y is not None:
        y = y if isinstance(y, jax.Array) else np.asarray(y)
        y = y[None] if single else y
        if y.shape[:1] != x.shape[:1]:
            raise InputError(f"y has shape {y.shape}, but x has {len(x)} rows. Give one row of y for each.")
        y = jnp.asarray(y, theta.dtype if jnp.issubdtype(y.dtype, jnp.floating) else None)
    valid = (x >= 0) & (x < sizes) & ((x == x.round()) if jnp.issubdtype(x.dtype, jnp.floating) else True)
    if not traced and not valid.all():
        row, site = np.argwhere(~valid)[0]
        raise InputError(
            f"x[{row}, {site}] is {x[row, site]}, but that site's states are 0…{sizes[site] - 1}. "
            "Recode it; ±1 spins become (s + 1) // 2."
        )
    return theta, Row(jnp.asarray(x), y), valid.all(axis=1) if traced else None, single


def _count(m: Criterion) -> int:
    return m.estimator.neighborhood.count(m.model.sizes)


@jax.jit
def _ratio(m: Criterion, theta: Array, rows: Row) -> Array:
    ratios = map_rows(partial(m.ratio, m.prepare(theta)), rows)
    return jnp.where(ratios.active.reshape(len(rows.x), -1), jnp.exp(ratios.log_r), 1)


@jax.jit
def _log_odds(m: Criterion, theta: Array, rows: Row) -> Array:
    ratios = map_rows(partial(m.ratio, m.prepare(theta)), rows)
    return jnp.where(ratios.active.reshape(len(rows.x), -1), ratios.log_odds, jnp.inf)


@jax.jit
def _conditionals(m: Criterion, theta: Array, rows: Row) -> Array:
    model, sizes = m.model, np.array(m.model.sizes)

    def one(row: Row) -> Array:
        energies = model._conditional(model.unflatten(theta), row.y)
        each = jax.vmap(partial(energies, row.x.astype(theta.dtype)))(jnp.arange(len(sizes)))
        return jax.nn.softmax(-each, where=np.arange(sizes.max()) < sizes[:, None])

    return map_rows(one, rows)


@jax.jit
def _criterion(m: Criterion, theta: Array, rows: Row) -> Array:
    return total(m, theta, Rows.unweighted(rows, theta.dtype)) / float(len(rows.x) * _count(m))


@jax.jit
def _scores(m: Criterion, theta: Array, rows: Row) -> Array:
    return map_rows(score_function(m, theta), rows) / _count(m)


@jax.jit
def _hessian(m: Criterion, theta: Array, rows: Row) -> Array:
    return total_hessian(m, theta, Rows.unweighted(rows, theta.dtype)) / float(len(rows.x) * _count(m))


@jax.jit
def _sandwich(m: Criterion, theta: Array, rows: Row) -> Array:
    weighted = Rows.unweighted(rows, theta.dtype)
    return len(rows.x) * sandwiches.sandwich(total_hessian(m, theta, weighted), sandwiches.meat(m, theta, weighted))


@partial(jax.jit, static_argnames="components")
def _loss(m: Criterion, theta: Array, rows: Row, key: Array | None, components: int | None) -> Array:
    shared, count = m.prepare(theta), _count(m)
    if key is None:
        return -map_rows(partial(m, shared), rows) / count
    keyed = (rows, jax.random.split(key, len(rows.x)))
    return -map_rows(lambda pair: m.sampled_mean(shared, pair[0], pair[1], components), keyed)
