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


class Expansion(NamedTuple):
    """A function's value, gradient [P] and Hessian [P, P] at a point."""

    value: Array
    gradient: Array
    hessian: Array


class Penalties(NamedTuple):
    """Σ strength·|θ| + Σ ridge·θ², where only the `free` entries move. All are [P]."""

    strength: Any
    ridge: Any
    free: Any


class Minimum(NamedTuple):
    """Where the steps ended. `loss` has no penalty, and `gradient` has the ridge's. It is `running` if unfinished."""

    theta: Array
    loss: Array
    gradient: Array
    decrement: Array
    running: Array
    steps: Array


class _ActiveSet(NamedTuple):
    point: Array
    sign: Array  # of each active parameter, and 0 for the others
    damping: Array
    running: Array
    steps: Array


def in_turn_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, a CPU then takes one problem at a time, so that none waits for the slowest or batches LAPACK."""
    return sequential_vmap(function) if jax.default_backend() == "cpu" else function


def quadratic_lasso(theta: Array, gradient: Array, hessian: Array, strength: Array, free: Array) -> tuple[Array, Array]:
    """The x that minimises gᵀ(x − θ) + ½(x − θ)ᵀH(x − θ) + Σ strength·|x|, and whether it was reached.

    Each round solves for the active parameters with their signs held. If that takes one across zero, the round stops
    there and the parameter leaves the set. Otherwise all whose slope exceeds their strength join it. No round raises
    the objective.
    """
    eps = float(jnp.finfo(theta.dtype).eps)
    scale = hessian.diagonal() + eps * hessian.diagonal().max() + jnp.finfo(theta.dtype).tiny
    penalised = strength > 0

    def slope(point: Array) -> Array:
        return gradient + jnp.sum(hessian * (point - theta), axis=1)

    def signs(point: Array, slope: Array) -> Array:
        # The margin keeps rounding from letting a parameter in and out for ever.
        entering = abs(slope) > strength * (1 + 64 * eps)
        sign = jnp.where(point != 0, jnp.sign(point), -jnp.sign(slope) * entering)
        return jnp.where(penalised, sign, 1) * free

    def advance(s: _ActiveSet) -> _ActiveSet:
        active = s.sign != 0
        # The damping settles features that are collinear. It shortens steps, and does not move the minimum.
        matrix = jnp.where(active & active[:, None], hessian, 0) + jnp.diag(jnp.where(active, s.damping * scale, 1))
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        step = -cho_solve((factor, True), jnp.where(active, slope(s.point) + strength * s.sign, 0))
        solved = jnp.isfinite(step).all()
        to_zero = jnp.where(penalised & (step * s.sign < 0), -s.point / step, jnp.inf)
        length = to_zero.min(initial=1)
        leaving = to_zero <= length
        point = jnp.where(leaving, 0, s.point + length * step)
        sign = jnp.where(leaving.any(), s.sign * ~leaving, signs(point, slope(point)))
        return _ActiveSet(
            point=jnp.where(solved, point, s.point),
            sign=jnp.where(solved, sign, s.sign),
            damping=jnp.where(solved, s.damping, 100 * s.damping),
            running=~solved | (sign != s.sign).any(),
            steps=s.steps + 1,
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
    best: Minimum
    value: Array  # at `best`, with the penalties
    step: Array
    gain: Array  # at least what the whole step promises, to first order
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
) -> Minimum:
    """Minimise a logistic loss plus the penalties, from θ. If not `running`, return θ without evaluating anything.

    `expand` gives the loss's expansion. `max_logit_change` bounds how far a step moves any row's log-odds.

    A step that moves no log-odds by more than r < 1 changes the curvature by at most a factor of exp(r), and so leaves
    at most about r/2 times its Newton decrement (Bach, 2010). Once that is below `tol`, the last step is taken without
    another pass over the rows, and the loss after it comes from the expansion.
    """
    strength, ridge, free = penalties
    eps = float(jnp.finfo(theta.dtype).eps)

    def advance(s: _Search) -> _Search:
        steps = s.best.steps + 1
        theta = s.best.theta + s.length * s.step
        loss, loss_gradient, loss_hessian = expand(theta)
        value = loss + jnp.sum(free * (ridge * theta**2 + strength * abs(theta)))
        better = (steps == 0) | (value <= s.value - 1e-4 * s.length * s.gain + eps**0.75 * abs(s.value))

        gradient = loss_gradient + 2 * ridge * theta
        hessian = loss_hessian + jnp.diag(2 * ridge)
        # Under vmap this body also runs for problems that have ended, which are then left nothing to solve.
        target, exact = in_turn_on_cpu(quadratic_lasso)(theta, gradient, hessian, strength, free & s.best.running)
        step = target - theta
        gradient_change = loss_hessian @ step
        change = gradient_change + 2 * ridge * step
        # The first is the squared decrement. The second, its bound, also sees steps along which nothing curves.
        first_order = -jnp.sum(gradient * step + free * strength * (abs(target) - abs(theta)))
        rounding = 8 * eps * jnp.sum(free * strength * abs(theta))
        gain = jnp.maximum(jnp.sum(step * change), first_order - rounding).clip(0)
        logit_change = max_logit_change(step)
        trusted = exact & (logit_change < 1) & (steps < max_steps)
        left = jnp.sqrt(gain) * jnp.where(trusted, logit_change / 2, 1)
        last = trusted & (left < tol)
        best = Minimum(
            theta=jnp.where(last, target, theta),
            loss=loss + jnp.where(last, jnp.sum(step * (loss_gradient + gradient_change / 2)), 0),
            gradient=gradient + jnp.where(last, change, 0),
            decrement=jnp.where(last, left, jnp.sqrt(gain)),
            running=~(left < tol),
            steps=steps + last,
        )
        accepted = _Search(best, value, step, gain, jnp.minimum(1, _MAX_LOGIT_CHANGE / logit_change))
        rejected = s._replace(best=s.best._replace(steps=steps), length=s.length / 2)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, rejected)

    zero, zeros = jnp.zeros((), theta.dtype), jnp.zeros_like(theta)
    unevaluated = Minimum(theta=theta, loss=zero, gradient=zeros, decrement=zero, running=running, steps=jnp.int32(-1))
    start = _Search(best=unevaluated, value=zero, step=zeros, gain=zero, length=zero)
    return device_loop(advance, start, max_steps).best
