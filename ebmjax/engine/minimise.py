"""`minimise`, which runs every smooth fit: a plan's solvers in turn, under a `device_loop` or a `HostLoop`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ..runtime.devices import on_device, replicated
from ..runtime.programs import program
from .factor import is_curved
from .loops import HostLoop, Report, agreed_stride, device_loop
from .objective import Objective
from .scale import Scale
from .solvers.base import Basis, Solver, State
from .solvers.newton import restricted_to_free
from .status import Status

ANY_ENDING = (Status.CONVERGED, Status.MAX_STEPS, Status.STALLED, Status.UNBOUNDED, Status.SINGULAR)

_compiled_init = program(lambda solver, theta: solver.init(theta))
_compiled_loop = program(device_loop, donate_argnames="state")


class Stage(NamedTuple):
    """One solver's part in a plan. It starts where the stage before it ended.

    Attributes:
        max_steps: the most steps that it takes.
        counts_earlier_steps: whether the steps of earlier stages count towards `max_steps`.
        after: this stage runs only if the one before it ended with one of these statuses. The first stage always
            runs. No stage follows one whose value is not finite or has fallen without limit.
    """

    solver: Solver
    max_steps: Any
    counts_earlier_steps: bool = False
    after: tuple[Status, ...] = ANY_ENDING


# The number of stages and their kinds of solver are static. Their tolerances and numbers of steps may be traced.
Plan = tuple[Stage, ...]


class Minimum(NamedTuple):
    """Where the solvers stopped, which is a true minimum only if the status is `CONVERGED`.

    From `device_loop` its numbers are JAX arrays. From a `HostLoop` they are NumPy arrays and Python scalars.

    Attributes:
        theta: the last point, [P].
        value: the objective there.
        gradient: the objective's gradient there, [P].
        direction: the step that the solver would have taken next, [P].
        decrement: the solver's estimate of the Newton decrement √(gᵀH⁻¹g).
        status: a `Status`, or its number.
        runaway: whether the value fell so far that the objective can have no lower bound.
        hessian: the objective's Hessian at θ, [P, P], if the last solver formed it, and otherwise None.
        optimizer: the names of the solvers that ran, joined by "+".
        steps: the steps of all the solvers.
        evaluations: how often they evaluated the objective.
        tol: the decrement that was asked for.
        settled: the diagnosis accepts convergence only if the exact Newton step moves no log-odds by more than this.
    """

    theta: Any
    value: Any
    gradient: Any
    direction: Any
    decrement: Any
    status: Any
    runaway: Any
    hessian: Any
    optimizer: str
    steps: Any
    evaluations: Any
    tol: Any
    settled: float = 0.1

    def relabelled(self, old: Status, new: Status, when: Array) -> "Minimum":
        """This minimum, with the status `new` in place of `old` if `when` is true. This is a pure function."""
        return self._replace(status=jnp.where((self.status == old) & when, new.value, self.status))

    def singular_if_flat(self, hessian: Array, free: Any, scale: Scale) -> "Minimum":
        """`SINGULAR` in place of `CONVERGED`, if the matrix has a flat direction. This is a pure function."""
        min_curvature = scale.min_curvature(jnp.diag(hessian), hessian.dtype)
        restricted = restricted_to_free(hessian, free, min_curvature)
        is_flat = ~is_curved(*lax.stop_gradient((restricted, min_curvature)))
        return self.relabelled(Status.CONVERGED, Status.SINGULAR, is_flat)


def minimise(
    objective: Objective,
    start: Any,
    plan: Plan,
    preconditioner: Callable[[Any], Basis] | None = None,
    loop: HostLoop | Callable[..., State] = device_loop,
    label: str = "fit",
) -> Minimum:
    """Run the plan's stages from `start` [P], in the dtype of `start`.

    Args:
        preconditioner: gives the `Basis` near a θ. It is called at the start of each stage whose solver uses a basis.
        loop: with `device_loop` this is a pure function, which works under `jit` and `vmap`. A `HostLoop` compiles one
            stage at a time, and adds progress, Ctrl-C and checkpoints.
        label: what is being fitted, for the line of progress.

    >>> from ebmjax.engine.rows import Rows
    >>> from ebmjax.engine.solvers import Newton
    >>> squared_error = Partial(lambda theta, row: -((row - theta[0]) ** 2))
    >>> objective = Objective(squared_error, Rows.unweighted(jnp.array([1.0, 3.0]), "float32"))
    >>> minimum = minimise(objective, jnp.zeros(1), (Stage(Newton(tol=1e-3), max_steps=10),))
    >>> round(float(minimum.theta[0]), 3), Status(int(minimum.status)).name
    (2.0, 'CONVERGED')
    """
    is_on_host = isinstance(loop, HostLoop)
    minimum: Minimum | None = None
    for stage in plan:
        theta = start if minimum is None else minimum.theta
        is_due = minimum is None or _is_due(stage, minimum, np if is_on_host else jnp)
        if is_on_host and not is_due:
            continue
        solver = stage.solver
        if solver.uses_basis and preconditioner is not None:
            solver = replace(solver, basis=preconditioner(theta))
        max_steps = stage.max_steps
        if minimum is not None and stage.counts_earlier_steps:
            max_steps = max_steps - minimum.steps

        if isinstance(loop, HostLoop):
            state = _run_on_host(solver, objective, theta, max_steps, loop, f"{label} by {solver.name}")
        else:
            # A traced condition cannot skip a stage. So one that is not due takes no step, and its result is dropped.
            state = loop(partial(solver.step, objective), solver.init(theta), jnp.where(is_due, max_steps, -1))
        ended = _minimum_at(state, solver, plan[-1].solver.tol, np if is_on_host else jnp)
        minimum = ended if minimum is None else _continued(minimum, ended, None if is_on_host else is_due)
    assert minimum is not None, "a plan has at least one stage"
    return _with_python_scalars(minimum) if is_on_host else minimum


def _is_due(stage: Stage, earlier: Minimum, xp: Any) -> Any:
    """Whether the stage runs, given the `earlier` stages' result. `xp` is NumPy or `jax.numpy`."""
    is_listed = (earlier.status == np.array(stage.after, np.int32)).any()
    return is_listed & xp.isfinite(earlier.value) & ~earlier.runaway


def _minimum_at(state: State, solver: Solver, tol: Any, xp: Any) -> Minimum:
    """A solver's last state as a `Minimum`."""
    return Minimum(
        theta=state.point.theta,
        value=state.point.value,
        gradient=state.point.gradient,
        direction=state.direction,
        decrement=state.decrement,
        status=xp.where(state.running, Status.MAX_STEPS.value, state.status),
        runaway=state.runaway,
        hessian=state.memory if solver.forms_hessian else None,
        optimizer=solver.name,
        steps=state.steps,
        evaluations=state.evaluations,
        tol=tol,
    )


def _continued(earlier: Minimum, later: Minimum, was_due: Any) -> Minimum:
    """The end of a later stage, with the counts of both. `was_due` is None on the host, where it ran for certain.

    Under `device_loop`, a stage that was not due leaves the earlier result, with a meaningless `hessian`.
    """
    names = dict.fromkeys([*earlier.optimizer.split("+"), later.optimizer])
    later = later._replace(
        optimizer="+".join(names),
        steps=earlier.steps + later.steps,
        evaluations=earlier.evaluations + later.evaluations,
    )
    if was_due is None:
        return later
    fields = ("theta", "value", "gradient", "direction", "decrement", "status", "runaway", "steps", "evaluations")
    chosen: dict[str, Any] = {name: jnp.where(was_due, getattr(later, name), getattr(earlier, name)) for name in fields}
    return later._replace(**chosen)


def _with_python_scalars(minimum: Minimum) -> Minimum:
    """The minimum with Python numbers for its scalars, and with θ and the Hessian in float64."""
    return minimum._replace(
        theta=minimum.theta.astype(float),
        value=float(minimum.value),
        decrement=float(minimum.decrement),
        status=Status(int(minimum.status)),
        runaway=bool(minimum.runaway),
        hessian=None if minimum.hessian is None else np.asarray(minimum.hessian, float),
        steps=int(minimum.steps),
        evaluations=int(minimum.evaluations),
        tol=float(minimum.tol),
    )


def _run_on_host(
    solver: Solver, objective: Objective, theta: np.ndarray, max_steps: Any, loop: HostLoop, label: str
) -> State:
    """One solver's last state, as NumPy arrays. Between strides the state stays on the objective's devices."""
    mesh = objective.rows.mesh
    tol = float(solver.tol)
    # With tolerances of θ's dtype, all stages of one kind share a compiled program.
    solver = replace(solver, tol=np.asarray(tol, theta.dtype), settled=np.asarray(solver.settled, theta.dtype))
    solver = on_device(solver)
    step = Partial(type(solver).step, solver, objective)
    decrements: list[float] = []

    def advance(state: State, last_step: int) -> State:
        is_from_checkpoint = isinstance(state.steps, np.ndarray)
        return _compiled_loop(step, replicated(state, mesh) if is_from_checkpoint else state, last_step)

    def report(state: State) -> Report:
        decrements.append(float(state.decrement))
        text = f"{label}, step {int(state.steps)}: decrement {decrements[-1]:.1e}, to reach {tol:.0e}"
        return Report(text, _share_done(decrements[0], min(decrements), tol))

    first_state = replicated(_compiled_init(solver, theta), mesh)
    last_state = loop.drive(advance, first_state, int(max_steps), report, agreed_stride(mesh))
    if not solver.forms_hessian:
        last_state = last_state._replace(memory=None)  # The memory is large, and of no further use.
    return jax.device_get(last_state)


def _share_done(first_decrement: float, least_decrement: float, tol: float) -> float | None:
    """A solver shrinks the decrement by a roughly steady factor a step, so its progress is measured in logarithms."""
    if not 0 < tol < least_decrement <= first_decrement < math.inf:
        return None
    return math.log(first_decrement / least_decrement) / math.log(first_decrement / tol)
