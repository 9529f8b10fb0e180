"""The paper's quantities on a sample, as pure functions that work under `jit`, `vmap` and `grad`.

All take `(model, estimator, params, x, y=None)`. `x` is [N, D] states, or one row [D]; `y` has a matching leading axis.
They compute in the dtype of `params`. Derivatives are in the flat order of `model.names`. A state that does not exist
is an error, or NaN where x is traced and cannot be inspected. The means over rows also take `counts` and `weights`, as
`fit` does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine import factor
from ..engine.components import map_components
from ..engine.objective import score_function, total, total_hessian
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..engine.scores import meat
from ..errors import InputError
from ..models.energy import Energy
from ..models.model import Model
from ..runtime.packed_y import with_y_packed
from ..runtime.programs import program
from .arguments import checked_arguments, checked_sample, frozen_criterion
from .estimator import Estimator, as_estimator
from .row import Row
from .row_function import Criterion


def ratio(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """R(x, N_c(x)) = exp(−E(x)) / Σ_{x′∈N_c(x)} exp(−E(x′)) for each row and component, [N, C] (Eq. 3.9).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.ratio(model, "ml", model.params, [[0, 1]]).round(2).tolist()
    [[0.25]]
    """
    return _for_each_row(_ratio, model, estimator, params, x, y)


def log_odds(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """t = log R − log(1−R), [N, C]. It keeps its digits where R rounds to 0 or 1.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.log_odds(model, "pl", model.unflatten([1.0, 0.0, 0.5]), [[1, 1]]).tolist()
    [[1.5, 0.5]]
    """
    return _for_each_row(_log_odds, model, estimator, params, x, y)


def conditionals(model: Model, params: Any, x: Any, y: Any = None) -> Array:
    """P(x_i = a | all other sites) for each row, site and state, [N, D, max q].

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.conditionals(model, model.params, [[0, 1]]).tolist()
    [[[0.5, 0.5], [0.5, 0.5]]]
    """
    return _for_each_row(_conditionals, model, "pl", params, x, y)


def criterion(
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any = None,
    *,
    counts: Any = None,
    weights: Any = None,
) -> Array:
    """f, the mean over rows of m = (1/C) Σ_c g(R_c), which the estimator maximises (Eqs. 3.10 and 3.11).

    x is [N, D] states, or one row [D]. The result is a scalar in the dtype of `params`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> float(ebm.criterion(model, "rm", model.params, [[0, 1], [1, 1]]))
    -0.25
    """
    return _over_rows(_criterion, model, estimator, params, x, y, counts, weights)


def scores(model: Model, estimator: Estimator | str, params: Any, x: Any, y: Any = None) -> Array:
    """∇m for each row, [N, P] (Eq. 3.6).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.scores(model, "ml", model.params, [[1, 1]]).round(2).tolist()
    [[0.5, 0.5, 0.75]]
    """
    return _for_each_row(_scores, model, estimator, params, x, y)


def hessian(
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any = None,
    *,
    counts: Any = None,
    weights: Any = None,
) -> Array:
    """H, the mean over rows of ∇²m, [P, P] (Eq. 3.7).

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(1)
    >>> ebm.hessian(model, "pl", model.params, [[0], [1]]).tolist()
    [[-0.25]]
    """
    return _over_rows(_hessian, model, estimator, params, x, y, counts, weights)


def sandwich(
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any = None,
    *,
    counts: Any = None,
    weights: Any = None,
) -> Array:
    """Σ = H⁻¹JH⁻¹, with J the mean of ∇m ∇mᵀ, [P, P] (Eq. 3.14). At the estimate, Var(θ̂) ≈ Σ/N.

    N is the sum of the counts, over the rows whose weight is not 0. Unlike `fit`, it does not check that H is
    invertible.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(1)
    >>> ebm.sandwich(model, "pl", model.params, [[0], [1]]).round(4).tolist()
    [[4.0]]
    """
    return _over_rows(_sandwich, model, estimator, params, x, y, counts, weights)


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
    return _for_each_row(partial(_loss, key=key, components=components), model, estimator, params, x, y, components)


@with_y_packed
def _for_each_row(
    function: Callable[[Criterion, Array, Row], Array],
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any,
    components: int | None = None,
) -> Array:
    """Check the arguments, and return `function(criterion, θ, rows)`, with NaN for any invalid row.

    The result has a leading axis for the rows, unless a single row was given.
    """
    estimator = as_estimator(estimator)
    theta, data, valid, single = checked_arguments(model, params, x, y)
    m = frozen_criterion(model, estimator, data, theta, components)
    with jax.default_matmul_precision("highest"):
        result = function(m, theta, data)
    if valid is not None:
        result = nan_unless(jnp.expand_dims(valid, tuple(range(1, result.ndim))), result)
    return result[0] if single else result


@with_y_packed
def _over_rows(
    function: Callable[[Criterion, Array, Rows], Array],
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any,
    counts: Any,
    weights: Any,
) -> Array:
    """Check the arguments, and return `function(criterion, θ, weighted rows)`. It is NaN if any row is invalid."""
    m, theta, rows, valid = checked_sample(model, estimator, params, x, y, counts, weights)
    with jax.default_matmul_precision("highest"):
        return nan_unless(valid, function(m, theta, rows))


def nan_unless(valid: Array, result: Array) -> Array:
    """The result where it is valid, and otherwise NaN. NaN enters as a factor, so that gradients are NaN too."""
    return result * jnp.where(valid, 1, jnp.nan).astype(result.dtype)


def _component_count(m: Criterion) -> int:
    return m.estimator.neighborhood.count(m.model.sizes)


@program
def _ratio(m: Criterion, theta: Array, rows: Row) -> Array:
    ratios = map_rows(partial(m.ratio, m.prepare(theta)), rows)
    return jnp.where(ratios.active.reshape(len(rows.x), -1), jnp.exp(ratios.log_r), 1)


@program
def _log_odds(m: Criterion, theta: Array, rows: Row) -> Array:
    ratios = map_rows(partial(m.ratio, m.prepare(theta)), rows)
    return jnp.where(ratios.active.reshape(len(rows.x), -1), ratios.log_odds, jnp.inf)


@program
def _conditionals(m: Criterion, theta: Array, rows: Row) -> Array:
    return map_rows(lambda row: map_components(_site_conditionals, (m.model, theta), row, len(m.model.sizes)), rows)


def _site_conditionals(shared: tuple[Model, Array], row: Row, sites: Any) -> Array:
    model, theta = shared
    sites = jnp.arange(len(model.sizes))[sites]
    energies = Energy.at(model, theta, row.y).one_site_energies()
    each = jax.vmap(partial(energies, row.x.astype(theta.dtype)))(sites)
    return jax.nn.softmax(-each, where=np.arange(max(model.sizes)) < jnp.asarray(model.sizes)[sites, None])


@program
def _criterion(m: Criterion, theta: Array, rows: Rows) -> Array:
    return total(m, theta, rows) / (rows.mass * _component_count(m))


@program
def _scores(m: Criterion, theta: Array, rows: Row) -> Array:
    return map_rows(score_function(m, theta), rows) / _component_count(m)


@program
def _hessian(m: Criterion, theta: Array, rows: Rows) -> Array:
    return total_hessian(m, theta, rows) / (rows.mass * _component_count(m))


@program
def _sandwich(m: Criterion, theta: Array, rows: Rows) -> Array:
    # H need not be definite away from the estimate, so it is inverted by LU and not by Cholesky.
    bread = jnp.linalg.inv(total_hessian(m, theta, rows))
    return rows.mass * factor.sandwich(bread, meat(m, theta, rows))


@partial(program, static_argnames="components")
def _loss(m: Criterion, theta: Array, rows: Row, key: Array | None, components: int | None) -> Array:
    shared = m.prepare(theta)
    keys = None if key is None else jax.random.split(key, len(rows.x))
    mean = partial(m.sampled_mean, shared, components=components, batch_size=len(rows.x))
    return -map_rows(lambda pair: mean(*pair), (rows, keys), is_minibatch=True)
