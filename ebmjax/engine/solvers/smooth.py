"""Newton's method, BFGS and L-BFGS: each a pure `init` and `step` with an integer status, which work under `vmap`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..factor import is_curved
from ..loops import device_loop
from ..objective import Objective
from ..scale import Scale
from ..status import Status, ran_away
from . import conjugate
from .linesearch import Point, search

_LONG_STEP = 0.05  # in log-odds

# The solvers of one objective share a trace of it.
_evaluate = jax.jit(Objective.value_and_gradient, inline=True)


class State(NamedTuple):
    """A point, the step that would follow it, and the Newton decrement √(gᵀH⁻¹g) there."""

    point: Point
    direction: Array
    decrement: Array
    status: Array
    steps: Array  # −1 until the start has been evaluated
    evaluations: Array
    first_value: Array
    best_decrement: Array
    idle_steps: Array  # steps since either the value or the decrement fell
    memory: Any  # Newton: the Hessian at the point. L-BFGS: its history.

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING

    def relabelled(self, old: Status, new: Status, when: Array | bool = True) -> "State":
        return self._replace(status=jnp.where((self.status == old) & when, new.value, self.status))


class Proposal(NamedTuple):
    direction: Array
    min_curvature: Array
    degenerate: Array
    memory: Any


@dataclass(frozen=True)
class Solver:
    """The loop body and the stopping rules. A subclass proposes directions.

    On separated data the decrement falls to zero while the steps stay about one log-odds long. So `converged` needs a
    short step as well as a decrement below `tol`, and a long step along a flat direction is `unbounded`. So is a
    value that falls without limit.
    """

    tol: Any
    scale: Scale = Scale()  # noqa: RUF009 (immutable)
    settled: Any = 1e-3  # the longest step, in log-odds, that a converged point may still ask for
    patience: ClassVar[int]

    def _memory(self, theta: Array) -> Any:
        raise NotImplementedError

    def _propose(self, objective: Objective, point: Point, length: Array, memory: Any) -> Proposal:
        raise NotImplementedError

    def init(self, theta: Array) -> State:
        """The state before the first step, which evaluates the start without moving."""
        zeros, inf, count = jnp.zeros_like(theta), jnp.asarray(jnp.inf, theta.dtype), jnp.int32(0)
        return State(
            Point(theta, inf, zeros), zeros, inf, count, count - 1, count, inf, inf, count, self._memory(theta)
        )

    def step(self, objective: Objective, state: State) -> State:
        """Search along the pending direction, then propose the next one and judge the new point."""
        old, scale = state.point, self.scale
        # Values that differ by less than this may differ by rounding alone.
        noise = float(jnp.finfo(old.theta.dtype).eps) ** 0.6 * (abs(old.value) + scale.observation_weight)
        # A step moves the log-odds by at most 4, or by as much as they have already.
        longest = jnp.maximum(4, scale.max_logit_change(old.theta)) / scale.max_logit_change(state.direction)
        found = search(partial(_evaluate, objective), old, state.direction, longest, noise)
        point = found.point
        direction, min_curvature, degenerate, memory = self._propose(objective, point, found.length, state.memory)

        decrement = jnp.sqrt(abs(point.gradient @ direction))
        logit_change = scale.max_logit_change(direction)
        first = jnp.where(state.steps < 0, point.value, state.first_value)
        progress = (point.value < old.value - noise) | (decrement < 0.9 * state.best_decrement)
        idle_steps = jnp.where(progress, 0, state.idle_steps + 1)
        is_settled = (decrement < self.tol) & (logit_change < self.settled)
        # The squared decrement is the curvature along the step, times its squared length.
        flat_limit = jnp.minimum(0.1 * jnp.max(min_curvature * direction**2), 1e-3 * scale.observation_weight)
        is_flat = decrement**2 < flat_limit
        runaway = ran_away(point.value, first, objective.rows.mass)
        verdicts = [  # the first that holds decides
            (~jnp.isfinite(point.value), Status.STALLED),
            (runaway | (is_flat & (logit_change > _LONG_STEP)), Status.UNBOUNDED),
            (degenerate & (is_settled | is_flat), Status.SINGULAR),
            (is_settled, Status.CONVERGED),
            ((found.length == 0) | (idle_steps >= self.patience) | ~jnp.isfinite(decrement), Status.STALLED),
        ]
        status = jnp.int32(Status.RUNNING)
        for holds, verdict in reversed(verdicts):
            status = jnp.where(holds, jnp.int32(verdict), status)
        best = jnp.where(progress, decrement, state.best_decrement)
        return State(
            point=point,
            direction=direction,
            decrement=decrement,
            status=status,
            steps=state.steps + 1,
            evaluations=state.evaluations + found.trials,
            first_value=first,
            best_decrement=best,
            idle_steps=idle_steps,
            memory=memory,
        )

    def advance(self, objective: Objective, state: State, last_step: int | Array) -> State:
        """Step until the status is final or that step is reached, with no return to the host."""
        return device_loop(partial(self.step, objective), state, last_step)

    def solve(self, objective: Objective, theta: Array, max_steps: int | Array, slack: float = 1) -> State:
        """The whole way from a start. A stall within `slack` times `tol`, with only a short step left, converged."""
        state = self.advance(objective, self.init(theta), max_steps)
        is_near = (state.decrement < slack * self.tol) & (self.scale.max_logit_change(state.direction) < self.settled)
        state = state.relabelled(Status.STALLED, Status.CONVERGED, is_near & jnp.isfinite(state.point.value))
        return state.relabelled(Status.RUNNING, Status.MAX_STEPS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Solver):
    """Newton's method, damped as far as it takes to make the Hessian positive definite."""

    patience: ClassVar[int] = 8

    def _memory(self, theta: Array) -> Array:
        return jnp.zeros((theta.size, theta.size), theta.dtype)

    def solve(self, objective: Objective, theta: Array, max_steps: int | Array, slack: float = 1) -> State:
        """As for any solver, but an optimum whose Hessian has a flat direction is singular."""
        state = super().solve(objective, theta, max_steps, slack)
        return self.singular_if_flat(state, state.memory, objective.free)

    def singular_if_flat(self, state: State, hessian: Array, free: Any) -> State:
        is_minimum = is_curved(*lax.stop_gradient(self._restricted(hessian, free)))
        return state.relabelled(Status.CONVERGED, Status.SINGULAR, ~is_minimum)

    def _restricted(self, hessian: Array, free: Any) -> tuple[Array, Array]:
        """The Hessian with each fixed entry cut off from the others and well curved, and the least curvatures."""
        min_curvature = self.scale.min_curvature(jnp.diag(hessian), hessian.dtype)
        free = jnp.broadcast_to(free, min_curvature.shape)
        restricted = jnp.where(free & free[:, None], hessian, 0) + jnp.diag(jnp.where(free, 0, 1e3 * min_curvature))
        return restricted, min_curvature

    def _propose(self, objective: Objective, point: Point, length: Array, memory: Any) -> Proposal:
        hessian = objective.hessian(point.theta)
        restricted, min_curvature = self._restricted(hessian, objective.free)

        def factor(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
            damping = 10 * attempt[0]
            return damping, lax.linalg.cholesky(restricted + jnp.diag(damping * min_curvature), symmetrize_input=False)

        damping, lower = lax.while_loop(
            lambda attempt: jnp.isnan(jnp.diag(attempt[1])).any() & (attempt[0] < 1e30),
            factor,
            (jnp.asarray(1e-3, hessian.dtype), jnp.full_like(hessian, jnp.nan)),
        )
        degenerate = (damping > 0.5) | jnp.any(jnp.diag(lower) ** 2 < min_curvature)
        return Proposal(-cho_solve((lower, True), point.gradient), min_curvature, degenerate, hessian)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewtonCG(Solver):
    """Newton's method without the Hessian: each step is found by conjugate gradients, preconditioned by `basis`."""

    basis: Any = None
    patience: ClassVar[int] = 8

    def _memory(self, theta: Array) -> None:
        return None

    def _propose(self, objective: Objective, point: Point, length: Array, memory: None) -> Proposal:
        min_curvature = self.scale.min_curvature(jnp.zeros_like(point.theta), point.theta.dtype)
        found = conjugate.solve(objective, self.basis, point.theta, -point.gradient, 0.03, 1e-2 * min_curvature)
        # Where the very first direction curves downwards, that direction is the step.
        direction = jnp.where(found.solution.any(), found.solution, found.direction)
        return Proposal(direction, min_curvature, jnp.bool_(False), None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BFGS(Solver):
    """BFGS from a given `inverse` Hessian, which is zero for fixed entries. It suits a problem near a solved one."""

    inverse: Any = None
    patience: ClassVar[int] = 8

    def _memory(self, theta: Array) -> tuple[Array, Array, Array]:
        return self.inverse, theta, jnp.zeros_like(theta)

    def _propose(self, objective: Objective, point: Point, length: Array, memory: Any) -> Proposal:
        inverse, step, change = memory[0], point.theta - memory[1], point.gradient - memory[2]
        rho, image = jnp.where(step @ change > 0, 1 / (step @ change), 0), inverse @ change
        other = rho * ((1 + rho * change @ image) / 2 * step - image)
        inverse += step[:, None] * other + other[:, None] * step
        min_curvature = self.scale.min_curvature(jnp.zeros_like(step), step.dtype)
        direction = inverse @ -point.gradient
        return Proposal(direction, min_curvature, jnp.bool_(False), (inverse, point.theta, point.gradient))


class _History(NamedTuple):
    position: Array
    direction: Array
    pairs: Any


def _identity(u: Array) -> Array:
    return u


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LBFGS(Solver):
    """optax's L-BFGS in the variables u of θ = θ₀ + basis(u).

    `basis` is a linear function, and a pytree, that should make the Hessian about the identity.
    """

    basis: Callable[[Array], Array] = jax.tree_util.Partial(_identity)  # noqa: RUF009 (immutable)
    patience: ClassVar[int] = 50

    @staticmethod
    def _transformation(theta: Array) -> Any:
        import optax

        # A long history pays on hard problems, and costs 16 bytes per pair and parameter.
        return optax.scale_by_lbfgs(memory_size=int(np.clip(2**22 // theta.size, 5, 30)))

    def _memory(self, theta: Array) -> _History:
        zeros = jnp.zeros_like(theta)
        pairs = self._transformation(theta).init(zeros)
        return _History(zeros, zeros, pairs._replace(weights_memory=pairs.weights_memory.astype(theta.dtype)))

    def _propose(self, objective: Objective, point: Point, length: Array, memory: _History) -> Proposal:
        position, pairs = memory.position + length * memory.direction, memory.pairs
        (gradient,) = jax.vjp(self.basis, position)[1](point.gradient)
        # A step without positive curvature would spoil the approximation: record it as no step.
        curved = (gradient - pairs.updates) @ (position - pairs.params) > 0
        pairs = pairs._replace(
            params=jnp.where(curved, pairs.params, position), updates=jnp.where(curved, pairs.updates, gradient)
        )
        scaled, following = self._transformation(position).update(gradient, pairs, position)
        # optax would shrink the first step to length 1, but the basis has already scaled it.
        direction = -jnp.where(pairs.count == 0, gradient, scaled)
        step = jnp.where(objective.free, self.basis(direction), 0)
        min_curvature = self.scale.min_curvature(jnp.zeros_like(step), step.dtype)
        return Proposal(step, min_curvature, jnp.bool_(False), _History(position, direction, following))
