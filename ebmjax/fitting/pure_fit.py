"""`solve`: the estimate as a pure function, which works under `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..engine.implicit import differentiable_minimum
from ..engine.objective import Objective, gradient_cost
from ..engine.rows import Rows
from ..engine.scale import Scale
from ..engine.solvers import conjugate
from ..engine.solvers.smooth import Newton, NewtonCG, State
from ..engine.status import Status
from ..estimators import Estimator
from ..estimators.arguments import checked_sample
from ..estimators.fast_hessians import hessian_work
from ..estimators.row_function import Criterion
from ..inference.unidentified import gram_objective, singular_if_idle
from ..limits import limits
from ..models import Model
from ..models.naming import layout_of
from ..runtime.programs import program
from .options import Options
from .parameters import penalty
from .plan import hessian_is_affordable, stopping_decrement
from .preconditioning import preconditioner_for

TimesInverse = Callable[[Array], Array]

# In float32, a gradient that is summed over many like rows can keep this many times its usual rounding error.
_ROUNDING_SLACK = 300


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Solution:
    """What `solve` found. It is a pytree, so under `vmap` each of its arrays gains a leading axis.

    Attributes:
        theta: the estimate as a flat vector, [P]. If the solve failed it is the last point, or NaN for invalid input.
        status: a number from `Status`.
        decrement: the Newton decrement, which is about the distance from the optimum in standard errors.
        steps: how many Newton steps were taken.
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
        max_steps: by default 200.

    >>> import ebmjax as ebm
    >>> model, x = ebm.Ising(2), [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> solution = ebm.solve(model, "pl", model.params, x, counts=[40, 10, 10, 40])
    >>> bool(solution.converged), round(float(solution.params.couplings[0]), 3)
    (True, 2.773)
    """
    settings = {"tol": tol, "max_steps": max_steps}
    Options(**{name: value for name, value in settings.items() if not isinstance(value, jax.Array)})
    m, start, rows, valid = checked_sample(model, estimator, params, x, y, counts, weights)
    ridge = jnp.asarray(penalty(model, l2, "l2"), start.dtype)
    with jax.default_matmul_precision("highest"):
        lightest = 1 if counts is None else jnp.asarray(counts, start.dtype).min(initial=1, where=rows.weight > 0)
        max_steps = limits().newton_steps if max_steps is None else max_steps
        theta, status, decrement, steps = _solve(m, rows, ridge, start, valid, lightest, tol, max_steps)
    return Solution(theta, status, decrement, steps, layout_of(model))


@program
def _solve(
    m: Criterion, rows: Rows, ridge: Array, start: Array, valid: Array, lightest: Any, tol: Any, max_steps: Any
) -> tuple[Array, Array, Array, Array]:
    """The fields of a `Solution`. `lightest` is the least count, or 1 if that is less."""
    import chex

    chex.assert_shape([start, ridge], (m.model.size,))
    chex.assert_tree_shape_prefix(rows, rows.weight.shape)
    objective, start, valid = _made_harmless(Objective(m, rows, ridge), start, valid)
    constant, start, lightest, tol = lax.stop_gradient((objective, start, lightest, tol))

    observation_weight = jnp.maximum(jnp.where(valid, lightest, 1), 1e-9 * constant.rows.mass).astype(start.dtype)
    preconditioner = preconditioner_for(m.model)(
        m.model,
        _without_omitted(constant.rows.as_rows()),
        start,
        constant.ridge,
        np.ones(start.size, bool),
        len(rows.weight),
    )
    scale = Scale(preconditioner.unit.astype(start.dtype), observation_weight)
    slack = _ROUNDING_SLACK if tol is None and start.dtype != np.float64 else 1
    tol = stopping_decrement(observation_weight, constant.rows.mass, start.size, start.dtype) if tol is None else tol
    max_steps = jnp.where(valid, max_steps, 0)
    if _can_form_hessian(m, start, rows):
        newton = Newton(tol, scale)
        state = singular_if_idle(newton.solve(constant, start, max_steps, slack), newton, constant)
        times_inverse = _inverse_by_factor(state)
    else:
        solver = NewtonCG(tol, scale, basis=preconditioner.basis())
        state = solver.solve(constant, start, max_steps, slack)
        if (gram := gram_objective(constant)) is not None:
            state = _singular_if_flat(state, solver, gram)
        state = _singular_if_flat(state, solver, constant)
        times_inverse = _inverse_by_products(state, solver, constant)
    # An energy may have captured a variable that is being differentiated.
    state = lax.stop_gradient(state)

    converged = state.status == Status.CONVERGED
    # The step that is left is too short to need checking, and leaves about the square of the decrement.
    theta = state.point.theta + jnp.where(converged, state.direction, 0)
    theta = differentiable_minimum(objective, theta, lambda v: jnp.where(converged, times_inverse(v), jnp.nan))
    status = jnp.where(valid, state.status, Status.INVALID.value)
    return jnp.where(valid, theta, jnp.nan), status, jnp.where(valid, state.decrement, jnp.nan), state.steps


def _made_harmless(objective: Objective, start: Array, valid: Array) -> tuple[Objective, Array, Array]:
    """The objective and the start, and whether all their values are valid. If not, they are replaced by zeros.

    A NaN would otherwise reach the derivative in an argument that a whole batch shares.
    """
    inputs = (objective.rows.as_rows().data, objective.ridge, start)
    for array in jax.tree.leaves(inputs):
        valid &= jnp.isfinite(array).all()
    valid &= (objective.ridge >= 0).all()
    data, ridge, start = jax.tree.map(lambda array: jnp.where(valid, array, jnp.zeros_like(array)), inputs)
    return Objective(objective.m, objective.rows.as_rows()._replace(data=data), ridge), start, valid


def _can_form_hessian(m: Criterion, theta: Array, rows: Rows) -> bool:
    return hessian_is_affordable(theta.size, lambda: hessian_work(m, gradient_cost(m, theta, rows), len(rows.weight)))


def _without_omitted(rows: Rows) -> Rows:
    """With the heaviest row in place of each that has no weight, so that their values set no scale."""
    source = jnp.where(rows.weight > 0, jnp.arange(len(rows.weight)), rows.weight.argmax())
    return rows._replace(data=jax.tree.map(lambda array: array[source], rows.data))


def _inverse_by_factor(state: State) -> TimesInverse:
    """The product with H⁻¹ at Newton's last state."""
    # This factor waits for the status, which took another, since two batched LAPACK calls at once can hang a CPU.
    hessian = jnp.where(state.status == Status.CONVERGED, lax.stop_gradient(state.memory), jnp.nan)
    return partial(cho_solve, (lax.linalg.cholesky(hessian), True))


def _inverse_by_products(state: State, solver: NewtonCG, objective: Objective) -> TimesInverse:
    """The product with H⁻¹ at the last state, without forming H."""
    theta = lax.stop_gradient(state.point.theta)
    tolerance = 1e-9 if theta.dtype == np.float64 else 1e-4

    def times_inverse(vector: Array) -> Array:
        found = conjugate.solve(objective, solver.basis, theta, vector, tolerance)
        return jnp.where(found.converged, found.solution, jnp.nan)

    return times_inverse


def _singular_if_flat(state: State, solver: NewtonCG, objective: Objective) -> State:
    """The last state, singular if the objective's Hessian has a flat direction, without forming that."""
    theta = state.point.theta
    # H⁻¹ turns a random vector towards the flattest direction, so the curvature along the result shows a flat one.
    min_curvature = solver.scale.min_curvature(jnp.zeros_like(theta), theta.dtype)
    probe = np.random.default_rng(0).normal(size=theta.size).astype(theta.dtype) * jnp.sqrt(min_curvature)
    probe = jnp.where(state.status == Status.CONVERGED, probe, 0)
    flattest = _inverse_by_products(state, solver, objective)(probe)
    is_minimum = flattest @ probe > min_curvature @ flattest**2
    return state.relabelled(Status.CONVERGED, Status.SINGULAR, ~is_minimum)
