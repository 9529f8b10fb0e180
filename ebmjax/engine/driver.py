"""A `Solver` driven from the host, with its state on the objective's devices."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ..runtime.devices import on_device, replicated
from ..runtime.programs import program
from .loops import HostLoop, Report, agreed_stride
from .objective import Objective
from .solvers.smooth import Newton, Solver, State


@program
def _init(solver: Solver, theta: Array) -> State:
    return solver.init(theta)


@partial(program, donate_argnames="state")
def _advance(solver: Solver, objective: Objective, state: State, last_step: int) -> State:
    return solver.advance(objective, state, last_step)


def run_solver(solver: Solver, objective: Objective, theta: np.ndarray, steps: int, loop: HostLoop, label: str) -> Any:
    """The last state, as NumPy arrays and without an L-BFGS history."""
    mesh = objective.rows.mesh
    tol, solver = float(solver.tol), on_device(solver)
    decrements: list[float] = []

    def advance(state: State, last_step: int) -> State:
        is_from_checkpoint = isinstance(state.steps, np.ndarray)
        return _advance(solver, objective, replicated(state, mesh) if is_from_checkpoint else state, last_step)

    def report(state: State) -> Report:
        decrements.append(float(state.decrement))
        text = f"{label}, step {int(state.steps)}: decrement {decrements[-1]:.1e}, to reach {tol:.0e}"
        return Report(text, _share_of_the_way(decrements[0], min(decrements), tol))

    state = loop.drive(advance, replicated(_init(solver, theta), mesh), steps, report, agreed_stride(mesh))
    return jax.device_get(state._replace(memory=state.memory if isinstance(solver, Newton) else None))


def _share_of_the_way(first: float, least: float, tol: float) -> float | None:
    """A solver shrinks the decrement by a roughly steady factor a step, so its way is measured in logarithms."""
    return math.log(first / least) / math.log(first / tol) if 0 < tol < least <= first < math.inf else None
