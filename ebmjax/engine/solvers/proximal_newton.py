"""Proximal Newton steps for a lasso with few parameters (Lee, Sun and Saunders, 2014).

Each step minimises the smooth part's quadratic expansion plus the penalty. An active-set method does that exactly, so
correlated features cost no extra steps. The functions here solve one problem, and are made to be mapped over many.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_solve

from ..loops import device_loop

_MAX_LOGIT_CHANGE = 16  # in one step
_SUFFICIENT_DECREASE = 1e-4


class Expansion(NamedTuple):
    """A function's value, gradient [P] and Hessian [P, P] at a point."""

    value: Array
    gradient: Array
    hessian: Array


class Penalties(NamedTuple):
    """The penalty Σ strength·|θ| + Σ ridge·θ², and a mask of the parameters that may move. Each array is [P]."""

    strength: Any
    ridge: Any
    free: Any


class LassoMinimum(NamedTuple):
    """The point at which `proximal_newton` stopped.

    Attributes:
        loss: the loss at θ, without any penalty.
        gradient: the gradient of the loss plus the ridge penalty, [P].
        decrement: an estimate of the Newton decrement at θ.
        running: whether the steps ran out before the decrement fell below the tolerance.
    """

    theta: Array
    loss: Array
    gradient: Array
    decrement: Array
    running: Array
    steps: Array


class _ActiveSet(NamedTuple):
    """The state of `quadratic_lasso`. `sign` [P] is the sign of each active parameter, and 0 for the others."""

    point: Array
    sign: Array
    damping: Array
    running: Array
    steps: Array


def in_turn_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which on a CPU takes one problem at a time under `vmap`.

    No problem then waits for the slowest, and no LAPACK call is batched.
    """
    return sequential_vmap(function) if jax.default_backend() == "cpu" else function


def quadratic_lasso(theta: Array, gradient: Array, hessian: Array, strength: Array, free: Array) -> tuple[Array, Array]:
    """The x that minimises gᵀ(x − θ) + ½(x − θ)ᵀH(x − θ) + Σ strength·|x|, and whether it was reached.

    Each round solves for the active parameters with their signs held. If that takes one across zero, the round stops
    there and the parameter leaves the set. Otherwise every parameter whose slope exceeds its strength joins the set.
    No round raises the objective.
    """
    eps = float(jnp.finfo(theta.dtype).eps)
    scale = hessian.diagonal() + eps * hessian.diagonal().max() + jnp.finfo(theta.dtype).tiny
    penalised = strength > 0

    def slope(point: Array) -> Array:
        return gradient + jnp.sum(hessian * (point - theta), axis=1)

    def signs(point: Array, slope: Array) -> Array:
        # The margin keeps rounding from making a parameter enter and leave the active set for ever.
        entering = abs(slope) > strength * (1 + 64 * eps)
        sign = jnp.where(point != 0, jnp.sign(point), -jnp.sign(slope) * entering)
        return jnp.where(penalised, sign, 1) * free

    def advance(state: _ActiveSet) -> _ActiveSet:
        active = state.sign != 0
        # The damping keeps collinear features solvable. It shortens steps, and does not move the minimum.
        matrix = jnp.where(active & active[:, None], hessian, 0) + jnp.diag(jnp.where(active, state.damping * scale, 1))
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        step = -cho_solve((factor, True), jnp.where(active, slope(state.point) + strength * state.sign, 0))
        solved = jnp.isfinite(step).all()
        to_zero = jnp.where(penalised & (step * state.sign < 0), -state.point / step, jnp.inf)
        length = to_zero.min(initial=1)
        leaving = to_zero <= length
        point = jnp.where(leaving, 0, state.point + length * step)
        sign = jnp.where(leaving.any(), state.sign * ~leaving, signs(point, slope(point)))
        return _ActiveSet(
            point=jnp.where(solved, point, state.point),
            sign=jnp.where(solved, sign, state.sign),
            damping=jnp.where(solved, state.damping, 100 * state.damping),
            running=~solved | (sign != state.sign).any(),
            steps=state.steps + 1,
        )

    start = _ActiveSet(
        point=theta,
        sign=signs(theta, gradient),
        damping=jnp.asarray(eps**0.75, theta.dtype),
        running=free.any(),
        steps=jnp.int32(0),
    )
    end = device_loop(advance, start, 4 * len(theta) + 8)
    return end.point, ~end.running


class _Search(NamedTuple):
    """The state of `proximal_newton`.

    Attributes:
        best: the last accepted point.
        value: the loss plus the penalties there.
        step: the proximal Newton step from there, [P].
        gain: at least the decrease that the whole step promises, to first order.
        length: the share of the step to try next.
    """

    best: LassoMinimum
    value: Array
    step: Array
    gain: Array
    length: Array

    @property
    def running(self) -> Array:
        return self.best.running

    @property
    def steps(self) -> Array:
        return self.best.steps


def proximal_newton(
    expand: Callable[[Array], Expansion],
    max_logit_change: Callable[[Array], Array],
    penalties: Penalties,
    theta: Array,
    running: Array,
    tol: Array,
    max_steps: Array,
) -> LassoMinimum:
    """Minimise a logistic loss plus the penalties, from θ. If not `running`, return θ without evaluating anything.

    `expand` gives the loss's expansion. `max_logit_change` bounds how far a step moves any row's log-odds.

    A step that moves no log-odds by more than r < 1 changes the curvature by at most a factor of exp(r), and so leaves
    at most about r/2 times its Newton decrement (Bach, 2010). Once that is below `tol`, the last step is taken without
    another pass over the rows, and the loss after it comes from the expansion.
    """
    strength, ridge, free = penalties
    eps = float(jnp.finfo(theta.dtype).eps)

    def advance(state: _Search) -> _Search:
        steps = state.best.steps + 1
        theta = state.best.theta + state.length * state.step
        loss, loss_gradient, loss_hessian = expand(theta)
        value = loss + jnp.sum(free * (ridge * theta**2 + strength * abs(theta)))
        highest_accepted = state.value - _SUFFICIENT_DECREASE * state.length * state.gain + eps**0.75 * abs(state.value)
        is_accepted = (steps == 0) | (value <= highest_accepted)

        gradient = loss_gradient + 2 * ridge * theta
        hessian = loss_hessian + jnp.diag(2 * ridge)
        # Under vmap this body also runs for problems that have ended, which get no free parameters.
        target, is_exact = in_turn_on_cpu(quadratic_lasso)(
            theta, gradient, hessian, strength, free & state.best.running
        )
        step = target - theta
        gradient_change = loss_hessian @ step
        change = gradient_change + 2 * ridge * step
        # stepᵀ·H·step is the squared decrement. The first-order decrease bounds it from above, and stays positive for
        # a step along which there is no curvature.
        first_order = -jnp.sum(gradient * step + free * strength * (abs(target) - abs(theta)))
        rounding = 8 * eps * jnp.sum(free * strength * abs(theta))
        gain = jnp.maximum(jnp.sum(step * change), first_order - rounding).clip(0)
        logit_change = max_logit_change(step)
        is_trusted = is_exact & (logit_change < 1) & (steps < max_steps)
        decrement_left = jnp.sqrt(gain) * jnp.where(is_trusted, logit_change / 2, 1)
        is_last = is_trusted & (decrement_left < tol)
        best = LassoMinimum(
            theta=jnp.where(is_last, target, theta),
            loss=loss + jnp.where(is_last, jnp.sum(step * (loss_gradient + gradient_change / 2)), 0),
            gradient=gradient + jnp.where(is_last, change, 0),
            decrement=jnp.where(is_last, decrement_left, jnp.sqrt(gain)),
            running=~(decrement_left < tol),
            steps=steps + is_last,
        )
        accepted = _Search(best, value, step, gain, jnp.minimum(1, _MAX_LOGIT_CHANGE / logit_change))
        rejected = state._replace(best=state.best._replace(steps=steps), length=state.length / 2)
        return jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), accepted, rejected)

    zero = jnp.zeros((), theta.dtype)
    zeros = jnp.zeros_like(theta)
    unevaluated = LassoMinimum(
        theta=theta, loss=zero, gradient=zeros, decrement=zero, running=running, steps=jnp.int32(-1)
    )
    start = _Search(best=unevaluated, value=zero, step=zeros, gain=zero, length=zero)
    return device_loop(advance, start, max_steps).best
