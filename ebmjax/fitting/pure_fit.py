"""`solve`: the estimate as a pure function, which works under `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..engine.implicit import differentiable_minimum
from ..engine.loops import device_loop
from ..engine.minimise import Minimum, minimise
from ..engine.objective import Objective, gradient_cost
from ..engine.rows import Rows
from ..engine.scale import Scale
from ..engine.solvers import conjugate
from ..engine.solvers.base import SHORT_STEP, Basis
from ..engine.status import Status
from ..estimators import Estimator
from ..estimators.arguments import checked_sample
from ..estimators.fast_hessians import hessian_work
from ..estimators.row_function import Criterion
from ..models import Model
from ..runtime.packed_y import with_y_packed
from ..runtime.programs import program
from .checks.unidentified import gram_objective, singular_if_unidentified
from .options import Options
from .parameters import penalty
from .plan import Task, choose_plan
from .preconditioning import preconditioner_for

# In float32, a gradient that is summed over many like rows can keep this many times its usual rounding error.
_ROUNDING_SLACK = 300
# However small a count is, one observation weighs at least this share of the table.
_LEAST_WEIGHT_SHARE = 1e-9
# In a table of this many rows, a flat direction is first looked for in every 16th row, for a limited number of steps.
_SAMPLED_FROM_ROWS = 8192
_SAMPLE_STRIDE = 16
_SAMPLE_STEPS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Solution:
    """What `solve` found. It is a pytree, so under `vmap` each of its arrays gains a leading axis.

    Attributes:
        theta: the estimate as a flat vector, [P]. If the solve failed it is the last point, or NaN for invalid input.
        status: a number from `Status`.
        decrement: the Newton decrement, which is about the distance from the optimum in standard errors.
        steps: how many steps the solvers took.
    """

    theta: Array
    status: Array
    decrement: Array
    steps: Array
    _layout: Any = field(repr=False, metadata={"static": True})

    @property
    def params(self) -> Any:
        """The estimate as the model's pytree."""
        return self._layout.unflatten_batch(self.theta)

    @property
    def converged(self) -> Array:
        """Whether the estimate is a strict maximum of the criterion."""
        return self.status == Status.CONVERGED


@with_y_packed
def solve(
    model: Model,
    estimator: Estimator | str,
    params: Any,
    x: Any,
    y: Any = None,
    counts: Any = None,
    weights: Any = None,
    l2: Any = 0.0,
    tol: Any = None,
    max_steps: Any = None,
) -> Solution:
    """Maximise an estimator's criterion from the start `params`, as a pure function in the dtype of `params`.

    x is [N, D] states. `y`, `counts`, `weights` and `l2` are as for `fit`. A failure raises nothing: check `converged`.
    A criterion with several maxima, such as `rm`'s, is best started from the `pl` estimate, as `fit` starts it.

    The estimate has derivatives in `counts`, `weights`, `l2`, `y` and a transfer's arguments. They come from the
    optimum's equations and not from the steps, and are NaN for a solve that failed.

    Args:
        tol: the Newton decrement at which to stop. By default 1e-7, or in float32 what rounding allows.
        max_steps: the most steps in all. By default each solver may take 200, or L-BFGS 2,000 before Newton's method.

    >>> import ebmjax as ebm
    >>> model, x = ebm.Ising(2), [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> solution = ebm.solve(model, "pl", model.params, x, counts=[40, 10, 10, 40])
    >>> bool(solution.converged), round(float(solution.params.couplings[0]), 3)
    (True, 2.773)
    """
    Options(tol=tol, max_steps=max_steps)  # Check them here, since `_solve` sees only tracers.
    m, start, rows, valid = checked_sample(model, estimator, params, x, y, counts, weights)
    valid &= jnp.isfinite(model.flatten(params)).all()  # No parameter is held here, so none can be infinite.
    ridge = jnp.asarray(penalty(model, l2, "l2"), start.dtype)
    with jax.default_matmul_precision("highest"):
        least_count = 1 if counts is None else jnp.asarray(counts, start.dtype).min(initial=1, where=rows.weight > 0)
        theta, status, decrement, steps = _solve(m, rows, ridge, start, valid, least_count, tol, max_steps)
    return Solution(theta, status, decrement, steps, model.definition.layout)


@program
def _solve(
    m: Criterion, rows: Rows, ridge: Array, start: Array, valid: Array, least_count: Any, tol: Any, max_steps: Any
) -> tuple[Array, Array, Array, Array]:
    """The arrays of a `Solution`. `least_count` is the least positive count, or 1 if that is less."""
    import chex

    chex.assert_shape([start, ridge], (m.model.size,))
    chex.assert_tree_shape_prefix(rows, rows.weight.shape)
    inputs, valid = _zeros_if_invalid((rows.data, ridge, start), valid & (ridge >= 0).all())
    data, ridge, start = inputs
    objective = Objective(m, rows._replace(data=data), ridge)
    # The steps are not differentiated. Only `differentiable_minimum` sees the objective's derivatives.
    constant, start, least_count, tol = lax.stop_gradient((objective, start, least_count, tol))

    sample = _with_weightless_rows_replaced(constant.rows.as_rows())
    all_free = np.ones(start.size, bool)
    preconditioner = preconditioner_for(m.model)(m.model, sample, start, constant.ridge, all_free, len(rows.weight))
    basis = cache(preconditioner.basis)  # Only some plans need it.
    observation_weight = jnp.maximum(jnp.where(valid, least_count, 1), _LEAST_WEIGHT_SHARE * constant.rows.mass)
    scale = Scale(preconditioner.logit_scale.astype(start.dtype), observation_weight.astype(start.dtype))
    gram = gram_objective(constant)
    task = Task(
        size=start.size,
        dtype=start.dtype,
        total_weight=constant.rows.mass,
        scale=scale,
        work=cache(partial(_work, m, start, rows)),
        is_linear=gram is None,
        is_traced=True,
    )
    plan = choose_plan(task, Options(tol=tol, max_steps=max_steps))
    plan = tuple(stage._replace(max_steps=jnp.where(valid, stage.max_steps, 0)) for stage in plan)
    minimum = minimise(constant, start, plan, lambda theta: basis(), device_loop)
    if tol is None and start.dtype != np.float64:
        minimum = _converged_if_stalled_by_rounding(minimum, scale)

    if minimum.hessian is not None:
        minimum = singular_if_unidentified(minimum.singular_if_flat(minimum.hessian, True, scale), constant, scale)
        times_inverse = _inverse_by_factor(minimum)
    else:
        if gram is not None:
            minimum = _singular_if_flat_by_products(minimum, gram, basis(), scale, is_convex=True)
        is_convex = gram is None and m.estimator.transfer.concave
        minimum = _singular_if_flat_by_products(minimum, constant, basis(), scale, is_convex)
        times_inverse = partial(_times_inverse_by_products, constant, basis(), lax.stop_gradient(minimum.theta))

    # An energy may have captured a variable that is being differentiated.
    theta, direction, decrement = lax.stop_gradient((minimum.theta, minimum.direction, minimum.decrement))
    converged = minimum.status == Status.CONVERGED
    # The step that is left is too short to need checking, and leaves about the square of the decrement.
    theta += jnp.where(converged, direction, 0)
    theta = differentiable_minimum(objective, theta, lambda v: jnp.where(converged, times_inverse(v), jnp.nan))
    status = jnp.where(valid, minimum.status, Status.INVALID.value)
    return jnp.where(valid, theta, jnp.nan), status, jnp.where(valid, decrement, jnp.nan), minimum.steps


def _zeros_if_invalid(inputs: Any, valid: Array) -> tuple[Any, Array]:
    """The pytree of inputs, and whether they are `valid` and finite. If they are not, they are replaced by zeros.

    A NaN would otherwise reach the derivative in an argument that a whole batch shares.
    """
    for array in jax.tree.leaves(inputs):
        valid &= jnp.isfinite(array).all()
    return jax.tree.map(lambda array: jnp.where(valid, array, jnp.zeros_like(array)), inputs), valid


def _with_weightless_rows_replaced(rows: Rows) -> Rows:
    """The rows, with the heaviest in place of each row of weight zero, whose values must not set the scale."""
    source = jnp.where(rows.weight > 0, jnp.arange(len(rows.weight)), rows.weight.argmax())
    return rows._replace(data=jax.tree.map(lambda array: array[source], rows.data))


def _work(m: Criterion, theta: Array, rows: Rows) -> tuple[float, float]:
    """The work of one gradient and of one Hessian, in nanoseconds on a CPU."""
    cost = gradient_cost(m, theta, rows)
    return cost.total(len(rows.weight)), hessian_work(m, cost, len(rows.weight))


def _converged_if_stalled_by_rounding(minimum: Minimum, scale: Scale) -> Minimum:
    """`CONVERGED` in place of `STALLED`, if the decrement and the next step are as small as float32 allows."""
    is_near = minimum.decrement < _ROUNDING_SLACK * minimum.tol
    is_settled = scale.max_logit_change(minimum.direction) < SHORT_STEP
    return minimum.relabelled(Status.STALLED, Status.CONVERGED, is_near & is_settled & jnp.isfinite(minimum.value))


def _inverse_by_factor(minimum: Minimum) -> Callable[[Array], Array]:
    """The function that multiplies a vector by H⁻¹, from the Hessian that Newton's method formed."""
    # Two batched LAPACK calls at once can hang a CPU. Reading the status makes this one wait for the one behind it.
    hessian = jnp.where(minimum.status == Status.CONVERGED, lax.stop_gradient(minimum.hessian), jnp.nan)
    return partial(cho_solve, (lax.linalg.cholesky(hessian), True))


def _times_inverse_by_products(
    objective: Objective, basis: Basis, theta: Array, vector: Array, max_steps: int = conjugate.MAX_STEPS
) -> Array:
    """H⁻¹·vector at θ, by conjugate gradients. It is NaN if they fail."""
    tolerance = 1e-9 if theta.dtype == np.float64 else 1e-4
    first = conjugate.start(basis, objective.free, vector, tolerance)
    last = conjugate.advance(objective, basis, theta, first, max_steps)
    return jnp.where(last.converged, last.solution, jnp.nan)


def _singular_if_flat_by_products(
    minimum: Minimum, objective: Objective, basis: Basis, scale: Scale, is_convex: bool
) -> Minimum:
    """`SINGULAR` in place of `CONVERGED` if the objective's Hessian has a flat direction, without forming the Hessian.

    H⁻¹ turns a random vector towards the flattest direction, so the curvature along the result shows a flat one. If
    each row's term `is_convex`, more rows can only add curvature. A sample of the rows may then settle the question.
    """
    theta = lax.stop_gradient(minimum.theta)
    min_curvature = scale.min_curvature(jnp.zeros_like(theta), theta.dtype)
    probe = np.random.default_rng(0).normal(size=theta.size).astype(theta.dtype) * jnp.sqrt(min_curvature)

    def is_curved(rows: Rows, is_needed: Array, max_steps: int) -> Array:
        vector = jnp.where(is_needed, probe, 0)  # A zero vector takes no steps.
        flattest = _times_inverse_by_products(replace(objective, rows=rows), basis, theta, vector, max_steps)
        return flattest @ vector > min_curvature @ flattest**2

    rows = objective.rows.as_rows()
    may_be_flat = minimum.status == Status.CONVERGED
    if is_convex and len(rows.weight) >= _SAMPLED_FROM_ROWS:
        sample = jax.tree.map(lambda array: array[::_SAMPLE_STRIDE], rows)
        may_be_flat &= ~is_curved(sample, may_be_flat, _SAMPLE_STEPS)
    may_be_flat &= ~is_curved(rows, may_be_flat, conjugate.MAX_STEPS)
    return minimum.relabelled(Status.CONVERGED, Status.SINGULAR, may_be_flat)
