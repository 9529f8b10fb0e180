"""The base of the smooth solvers: the line search and the stopping rules that they share.

A solver only proposes a direction at each point. To add one, write a file like this beside `newton.py`:

    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class GradientDescent(Solver):
        name = "gradient"

        def propose(self, objective, point, length, memory):
            return Proposal(-preconditioned(self.basis, objective.free, point.gradient))

Then list the class in `NAMED_SOLVERS`, in this package's `__init__.py`. `fit(…, optimizer="gradient")` now uses it, and
`tests/fitting/test_fit.py` checks its estimate. Mention the name under `optimizer` in `fit`'s docstring, and in
docs/fitting.md. `Solver`, `Proposal` and `preconditioned` all come from this module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...runtime.programs import program
from ..objective import Objective
from ..scale import Scale
from ..status import Status, ran_away
from .linesearch import Point, search

# A linear map B from a solver's variables u to a change in θ, such that BᵀHB is about the identity. It must be a
# pytree, such as a `jax.tree_util.Partial`.
Basis = Callable[[Array], Array]

SHORT_STEP = 1e-3  # the default of `Solver.settled`, in log-odds
_LONG_STEP = 0.05  # A step of more log-odds than this, along a flat direction, shows separation.
_TRUSTED_STEP = 4  # A step moves the log-odds by at most this, or by as much as θ moves them already.

# With `jit`, an objective is traced only once, however many solvers evaluate it.
_evaluate = jax.jit(Objective.value_and_gradient, inline=True)


@program
def transposed(basis: Basis, gradient: Array) -> Array:
    """A gradient in the solver's variables: Bᵀ·gradient, where the basis B maps those variables to θ."""
    return jax.vjp(basis, gradient)[1](gradient)[0]


def preconditioned(basis: Basis, free: Any, gradient: Array) -> Array:
    """BBᵀ·gradient for the basis B, which is about H⁻¹·gradient. It is zero for fixed parameters."""
    return jnp.where(free, basis(transposed(basis, gradient)), 0)


def _identity(variables: Array) -> Array:
    return variables


class State(NamedTuple):
    """A solver's state between two steps.

    Attributes:
        point: θ, with the objective's value and gradient g there.
        direction: the next step [P], before the line search. It approximates −H⁻¹g.
        decrement: √|gᵀ·direction|, which approximates the Newton decrement √(gᵀH⁻¹g).
        status: a number from `Status`.
        steps: the steps taken. It is −1 until the start has been evaluated.
        evaluations: how often the objective has been evaluated.
        first_value: the objective's value at the start.
        runaway: whether the value has fallen so far that the objective can have no lower bound.
        best_decrement: the decrement after the last step that made progress.
        futile_steps: the steps since either the value or the decrement fell.
        memory: the pytree that `Solver.propose` passes from one step to the next.
    """

    point: Point
    direction: Array
    decrement: Array
    status: Array
    steps: Array
    evaluations: Array
    first_value: Array
    runaway: Array
    best_decrement: Array
    futile_steps: Array
    memory: Any

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING


class Proposal(NamedTuple):
    """What a solver proposes at a point.

    Attributes:
        direction: the next step [P]. It must be zero where the objective's `free` is false. The stopping rules take it
            for Newton's step −H⁻¹g, so it should have about that length.
        memory: a pytree for the next call of `propose`, with the shapes and dtypes of `initial_memory`.
        hessian_diagonal: the diagonal of H, [P], if the solver knows it. It bounds the rounding error in a curvature.
        degenerate: whether the solver found that H is not positive definite.
    """

    direction: Array
    memory: Any = None
    hessian_diagonal: Any = 0.0
    degenerate: Any = False


@dataclass(frozen=True)
class Solver:
    """A method of descent, as a pure `init` and `step` that work under `jit` and `vmap`.

    A subclass is a registered dataclass that sets `name` and defines `propose`. It defines `initial_memory` if it
    remembers anything between steps.

    On separated data the decrement falls to zero while the steps stay about one log-odds long. So `CONVERGED` needs a
    short step as well as a small decrement, and a long step along a flat direction is `UNBOUNDED`. So is a value that
    falls without limit.

    Attributes:
        tol: the decrement below which a point has converged.
        scale: the problem's scale.
        settled: the longest next step, in log-odds, that a converged point may have.
        basis: a preconditioner. `minimise` sets it, if `uses_basis` is true.
        tol_if_stuck: a larger decrement that will do, once the solver can get no further.
        name: what `fit` takes as its `optimizer`, and records in its settings.
        patience: the solver has `STALLED` after this many steps in a row without progress.
        uses_basis: whether `propose` reads `basis`, which takes time to compute.
        forms_hessian: whether the solver's memory is the Hessian [P, P] at its point.
    """

    tol: Any
    scale: Scale = Scale()  # noqa: RUF009 (immutable)
    settled: Any = SHORT_STEP
    basis: Basis = jax.tree_util.Partial(_identity)  # noqa: RUF009 (immutable)
    tol_if_stuck: Any = 0.0

    name: ClassVar[str]
    patience: ClassVar[int] = 50
    uses_basis: ClassVar[bool] = True
    forms_hessian: ClassVar[bool] = False

    def initial_memory(self, theta: Array) -> Any:
        """The `memory` for the first call of `propose`, which is at the start θ."""
        return None

    def propose(self, objective: Objective, point: Point, length: Array, memory: Any) -> Proposal:
        """The next direction from `point`, which the line search reached by `length` times the last direction."""
        raise NotImplementedError

    def init(self, theta: Array) -> State:
        """The state before the first step. That step only evaluates the start, so the objective is compiled once."""
        zeros = jnp.zeros_like(theta)
        infinity = jnp.asarray(jnp.inf, theta.dtype)
        return State(
            point=Point(theta, infinity, zeros),
            direction=zeros,
            decrement=infinity,
            status=jnp.int32(Status.RUNNING),
            steps=jnp.int32(-1),
            evaluations=jnp.int32(0),
            first_value=infinity,
            runaway=jnp.bool_(False),
            best_decrement=infinity,
            futile_steps=jnp.int32(0),
            memory=self.initial_memory(theta),
        )

    def step(self, objective: Objective, state: State) -> State:
        """Search along the state's direction, propose the next direction, and decide whether to stop."""
        old = state.point
        scale = self.scale
        # Values that differ by less than this may differ by rounding alone.
        noise = float(jnp.finfo(old.theta.dtype).eps) ** 0.6 * (abs(old.value) + scale.observation_weight)
        trusted_change = jnp.maximum(_TRUSTED_STEP, scale.max_logit_change(old.theta))
        max_length = trusted_change / scale.max_logit_change(state.direction)
        searched = search(partial(_evaluate, objective), old, state.direction, max_length, noise)
        point = searched.point
        proposal = self.propose(objective, point, searched.length, state.memory)

        decrement = jnp.sqrt(abs(point.gradient @ proposal.direction))
        first_value = jnp.where(state.steps < 0, point.value, state.first_value)
        runaway = ran_away(point.value, first_value, objective.rows.mass)
        made_progress = (point.value < old.value - noise) | (decrement < 0.9 * state.best_decrement)
        futile_steps = jnp.where(made_progress, 0, state.futile_steps + 1)
        is_stuck = (searched.length == 0) | (futile_steps >= self.patience)
        return State(
            point=point,
            direction=proposal.direction,
            decrement=decrement,
            status=self._status(point, proposal, decrement, runaway, is_stuck),
            steps=state.steps + 1,
            evaluations=state.evaluations + searched.trials,
            first_value=first_value,
            runaway=runaway,
            best_decrement=jnp.where(made_progress, decrement, state.best_decrement),
            futile_steps=futile_steps,
            memory=proposal.memory,
        )

    def _status(self, point: Point, proposal: Proposal, decrement: Array, runaway: Array, is_stuck: Array) -> Array:
        """The number of the `Status` that the stopping rules give this point."""
        scale = self.scale
        logit_change = scale.max_logit_change(proposal.direction)
        is_close = (decrement < self.tol) | (is_stuck & (decrement < self.tol_if_stuck))
        is_settled = is_close & (logit_change < self.settled)
        # The squared decrement is the curvature along the step, times the step's squared length.
        min_curvature = scale.min_curvature(proposal.hessian_diagonal, point.theta.dtype, proposal.direction)
        flat_limit = jnp.minimum(0.1 * jnp.max(min_curvature), 1e-3 * scale.observation_weight)
        is_flat = decrement**2 < flat_limit
        rules = [  # The first rule that holds decides.
            (~jnp.isfinite(point.value), Status.STALLED),
            (runaway | (is_flat & (logit_change > _LONG_STEP)), Status.UNBOUNDED),
            (proposal.degenerate & (is_settled | is_flat), Status.SINGULAR),
            (is_settled, Status.CONVERGED),
            (is_stuck | ~jnp.isfinite(decrement), Status.STALLED),
        ]
        status = jnp.int32(Status.RUNNING)
        for holds, ending in reversed(rules):
            status = jnp.where(holds, jnp.int32(ending), status)
        return status
