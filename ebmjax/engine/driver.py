"""A solver run from the host, a stride of steps at a time, so that it can be watched, saved and interrupted."""

import math
import time
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from .callbacks import Callbacks
from .devices import Team, on_device, replicated
from .objective import Objective
from .programs import program
from .solvers import Newton, Solver, State, Status

_VISIT_INTERVAL = 0.1  # seconds, about, for which a solver runs before the host can show, save or stop it


@program
def _init(solver: Solver, theta: Array) -> State:
    return solver.init(theta)


@partial(program, donate_argnames="state")
def _advance(solver: Solver, objective: Objective, state: State, last_step: int) -> State:
    return solver.advance(objective, state, last_step)


def run_solver(
    solver: Solver, objective: Objective, theta: np.ndarray, steps: int, callbacks: Callbacks, label: str
) -> Any:
    """The last state, as NumPy arrays and without an L-BFGS history."""
    mesh = objective.rows.placement and objective.rows.placement.mesh
    tol, solver = float(solver.tol), on_device(solver)
    state = replicated(callbacks.checkpoint.resumed(_init(solver, theta)), mesh)
    stride = 1
    decrements: list[float] = []
    while int(state.status) == Status.RUNNING and (step := int(state.steps)) < steps:
        if step >= 0:
            decrements.append(float(state.decrement))
            text = f"{label}, step {step}: decrement {decrements[-1]:.1e}, to reach {tol:.0e}"
            callbacks.progress.update(text, _share_of_the_way(decrements[0], min(decrements), tol))
        began = time.monotonic()
        state = _advance(solver, objective, state, int(min(step + stride, steps)))
        callbacks.checkpoint.keep(state)
        if Team.of(mesh).size == 1:  # several processes must take the same strides, and their clocks differ
            state.status.block_until_ready()
            stride = int(np.clip(stride * _VISIT_INTERVAL / max(time.monotonic() - began, 1e-4), 1, 4 * stride))
    return jax.device_get(state._replace(memory=state.memory if isinstance(solver, Newton) else None))


def _share_of_the_way(first: float, least: float, tol: float) -> float | None:
    """A solver shrinks the decrement by a roughly steady factor a step, so its way is measured in logarithms."""
    return math.log(first / least) / math.log(first / tol) if 0 < tol < least <= first < math.inf else None
