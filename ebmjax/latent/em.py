"""EM on the whole likelihood: a pure solver, and the batches in which the host runs its many starts."""

import sys
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.table import Table
from ..engine.loops import HostLoop, Report, device_loop
from ..engine.objective import total, total_and_gradient
from ..engine.rows import Parts, Rows, Source
from ..engine.status import Status
from ..runtime.precision import working_dtype
from ..runtime.programs import program
from ..runtime.progress import Progress
from ..runtime.threads import in_parallel
from .acceleration import GROWTH, TINY, Vector, extrapolated, normalised
from .likelihoods import ChainLikelihood, Likelihood

Tree = TypeVar("Tree")

_FREE_WORK = 2**12  # numbers in a pass that take less time than the call
_MOST_REVIVALS = 4  # how often a run may lift probabilities that are near zero but rising
_PARALLEL_ROW_WORK = 2**23  # a row cannot be chunked, so above this its memory is spent on one core at a time
_VISIT_STEPS = 32  # the most steps between visits to the host, where ended runs give up their places in a batch
_LONE_VISIT_STEPS = 1024  # the same for a run that has no batch to share
_VISIT_BATCHES = 256  # a visit takes no longer than one step of this many full batches, or else is a single step

_total = program(total)


class Phase(IntEnum):
    """Which point of a cycle of squared extrapolation is evaluated next."""

    PLAIN = 0  # a start, or the point of two plain steps after a failed extrapolation
    MIDDLE = 1  # one step from the best point
    TRIAL = 2  # the extrapolation
    SETTLED = 3  # one step from that, which is kept if it is no worse than the middle


class Point(NamedTuple):
    """θ with its log-likelihood, its expected counts followed by the gradient in the contrasts, and EM's next θ."""

    theta: Any
    value: Any
    counts: Any
    following: Any


class State(NamedTuple):
    """One run of EM, or with a leading axis many. Its arrays are JAX's in the solver, and NumPy's on the host."""

    point: Point  # the last that was accepted
    status: Any
    steps: Any
    pending: Any  # the θ to evaluate next
    phase: Any
    middle_value: Any
    second: Any  # two plain steps from `point`
    length: Any  # of the last extrapolation
    max_length: Any
    quiet: Any  # cycles in a row that gained no more than the tolerance
    revivals: Any

    @property
    def running(self) -> Any:
        return self.status == Status.RUNNING.value


class _Rounds(NamedTuple):
    """Many runs on the host. In one of these `steps`, each run that goes on visits the device once."""

    states: State
    steps: int

    @property
    def running(self) -> Any:
        return self.states.running


def natural(theta: Vector, count: int, dtype: Any) -> Vector:
    """θ with its first `count` entries, the probabilities, as logarithms."""
    xp: Any = theta.__array_namespace__()
    return xp.concatenate([xp.log(xp.maximum(theta[:count], TINY)), theta[count:]]).astype(dtype)


def smoothed(theta: np.ndarray, block: np.ndarray, uniform: float = 0.01) -> np.ndarray:
    """With a little of the uniform mixed in, since EM keeps zeros."""
    mixed = (1 - uniform) * theta[: len(block)] + uniform / np.bincount(block)[block]
    return np.concatenate([mixed, theta[len(block) :]])


def _where(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), chosen, otherwise)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EMSolver:
    """EM with squared extrapolation, as a pure `init` and `step` that work under `jit` and `vmap`.

    Each step is one pass over the rows, whatever its `Phase`. So the pass is compiled once, and runs that are in
    different phases share a batch. A run is `CONVERGED` after two cycles in a row that gain at most `tol`, and
    `STALLED` if its log-likelihood is not finite. `pseudo_counts` add a Dirichlet prior on the probabilities.
    """

    likelihood: Likelihood
    tol: Any
    pseudo_counts: Any

    @staticmethod
    def init(theta: Vector) -> State:
        """The state before the first step, which evaluates the start. θ is [P], or [starts, P]."""
        xp: Any = theta.__array_namespace__()
        zero = xp.zeros(theta.shape[:-1], theta.dtype)
        count = xp.zeros(theta.shape[:-1], np.int32)
        return State(
            point=Point(theta, zero - np.inf, xp.zeros_like(theta), theta),
            status=count + Status.RUNNING.value,
            steps=count,
            pending=theta,
            phase=count + Phase.PLAIN.value,
            middle_value=zero,
            second=theta,
            length=zero,
            max_length=zero + GROWTH,
            quiet=count,
            revivals=count,
        )

    def evaluate(self, rows: Source, theta: Array) -> Point:
        """One plain step of EM. The E-step is the log-likelihood's gradient in the log-probabilities."""
        block = self.likelihood.layout.block
        count = len(block)
        z = natural(theta, count, theta.dtype)
        # A sample that shares its table's program pays for whole chunks, so they are short.
        chunk = 2**11 if jax.default_backend() == "cpu" else 2**16
        value, gradient = rows.reduce(partial(total_and_gradient, self.likelihood, z), chunk=chunk)
        counts = gradient[:count] + self.pseudo_counts
        contrasts = theta[count:]
        if contrasts.size:
            # The potentials' M-step has no closed form. One Newton step towards it has the same fixed points and rate.
            curvature = jnp.nan_to_num(self.likelihood.curvature(z, rows))
            cutoff = max(1e-12, 10 * float(jnp.finfo(z.dtype).eps))
            move = jnp.linalg.pinv(curvature, cutoff, hermitian=True) @ gradient[count:] / rows.mass
            contrasts += move / jnp.maximum(1, 2 * abs(move).max())
        return Point(
            theta=theta,
            value=value + self.pseudo_counts @ z[:count],
            counts=jnp.concatenate([counts, gradient[count:]]),
            following=normalised(jnp.concatenate([counts, contrasts]), block),
        )

    def step(self, rows: Source, state: State, max_steps: Any) -> State:
        """Evaluate the pending θ, judge it, and choose the next. A run ends only on a point that it accepts."""
        block = self.likelihood.layout.block
        old = state.point
        new = self.evaluate(rows, state.pending)
        at_plain, at_middle, at_trial, at_settled = (state.phase == phase.value for phase in Phase)

        improved = at_settled & (new.value >= state.middle_value)
        rejected = at_settled & ~improved
        accepted = at_plain | improved
        trial, length = extrapolated(old.theta, old.following, new.following, len(block), state.max_length)
        max_length = state.max_length * jnp.where(improved & (state.length == state.max_length), GROWTH, 1)
        max_length = jnp.where(rejected, jnp.maximum(state.length / GROWTH, 1), max_length)

        quiet = jnp.where(new.value - old.value <= self.tol, state.quiet + 1, 0)
        quiet = jnp.where(accepted, quiet, state.quiet)
        # A probability so small that it cannot move the likelihood may still be on its way up.
        is_probability = np.arange(len(new.theta)) < len(block)
        rising = is_probability & (new.theta < 1e-7) & (new.following > 1.001 * new.theta)
        revived = (quiet == 2) & rising.any() & (state.revivals < _MOST_REVIVALS)

        status = jnp.where(accepted & (state.steps + 1 >= max_steps), Status.MAX_STEPS.value, state.status)
        status = jnp.where((quiet == 2) & ~revived, Status.CONVERGED.value, status)
        status = jnp.where(accepted & ~jnp.isfinite(new.value), Status.STALLED.value, status)

        pending = jnp.where(at_middle, trial, jnp.where(rejected, state.second, new.following))
        pending = jnp.where(revived, jnp.where(rising, 1e-5, new.theta), pending)
        phase = jnp.where(at_middle | at_trial, state.phase + 1, Phase.MIDDLE.value)
        return State(
            point=_where(accepted, new, old),
            status=status,
            steps=state.steps + 1,
            pending=normalised(pending, block),
            phase=jnp.where(rejected | revived, Phase.PLAIN.value, phase),
            middle_value=jnp.where(at_middle, new.value, state.middle_value),
            second=jnp.where(at_middle, new.following, state.second),
            length=jnp.where(at_middle, length, state.length),
            max_length=jnp.where(revived, GROWTH, max_length),
            quiet=jnp.where(revived, -1, quiet),  # the fall at the revived point is no sign of convergence
            revivals=state.revivals + revived,
        )


@program
def advance(solver: EMSolver, rows: Source, states: State, max_steps: Array, visit_steps: Array) -> State:
    """A batch of runs after `visit_steps` more steps, or at their ends. Each run has its own `max_steps`."""

    def visit(state: State, max_steps: Array) -> State:
        return device_loop(partial(solver.step, rows, max_steps=max_steps), state, state.steps + visit_steps)

    return jax.vmap(visit)(states, max_steps)


def batch_limits(likelihood: Likelihood) -> tuple[int, int]:
    """The most runs in a batch, and the most numbers in a pass of a batch of several, which bounds its memory.

    A CPU gains only while a batch fits its cache, and runs a forward recursion fastest alone. A batch is always
    filled, and a GPU may decompose the potentials' Hessians one after another, so their batches are narrow there too.
    """
    if jax.default_backend() != "cpu":
        return 256 if likelihood.graph.directed else 8, 2**24
    return 1 if isinstance(likelihood, ChainLikelihood) else 8, 2**19


class EM:
    """EM on one table's distinct rows, which are on the host. Use it in the working precision's scope.

    `run` and `evaluate` use one compiled program, whatever the number of starts. Tables with the same `row_capacity`
    share it.
    """

    def __init__(self, likelihood: Likelihood, rows: Rows, progress: Progress, row_capacity: int = 0) -> None:
        self.likelihood = likelihood
        self.block = likelihood.layout.block
        self.progress = progress
        self.host_rows = rows
        self.row_capacity = row_capacity
        self.parts = likelihood.split(rows)
        shared_capacity = row_capacity if len(self.parts) == 1 else 0
        self.rows = Parts.of([part.packed(shared_capacity, 16) for part in self.parts])
        self.n = float(rows.weight.sum(dtype=float))
        self.dtype = rows.weight.dtype
        self.pseudo_counts = np.zeros(len(self.block))

    def pass_work(self, *, padded: bool = False) -> int:
        """About how many numbers one pass over the rows takes, with or without the rows of padding."""
        parts = [part.shapes() for part in self.rows.parts()] if padded else self.parts
        return sum(part.weight.shape[0] * self.likelihood.work(part.data.shape[1]) for part in parts)

    def step_work(self, *, padded: bool = False) -> int:
        """The same for one step of one run, with the potentials' Hessian and the extrapolation."""
        layout = self.likelihood.layout
        contrasts = layout.contrasts.shape[1]
        return self.pass_work(padded=padded) + contrasts * (contrasts + self.likelihood.work(0)) + 16 * layout.size

    def run(self, starts: np.ndarray, tol: float, max_steps: int | np.ndarray, alone: bool = False) -> State:
        """Where EM ends from each of the starts [S, P]. `tol` is the gain a row, and `max_steps` is a number or [S].

        Batches are made anew from the runs that go on, so a slow run holds up no other. They share a CPU's cores.
        A lone run that will be repeated many times is quicker `alone`, by a program of its own.
        """
        tol = max(tol, float(np.finfo(self.dtype).eps)) * self.n
        solver = EMSolver(self.likelihood, np.asarray(tol, self.dtype), self.pseudo_counts.astype(self.dtype))
        limits = np.broadcast_to(np.minimum(max_steps, 2**30), len(starts)).astype(np.int32)
        most_runs, most_work = batch_limits(self.likelihood)
        width = int(np.clip(most_work // self.step_work(padded=True), 1, 1 if alone else most_runs))
        affordable_steps = _VISIT_BATCHES * most_work // (width * self.step_work())
        visit_steps = np.int32(np.clip(affordable_steps, 1, _VISIT_STEPS if width > 1 else _LONE_VISIT_STEPS))
        # The potentials' M-step calls LAPACK, which must not run in two programs at once. Nor must a very long row.
        row_work = self.likelihood.work(self.host_rows.data.shape[1])
        serial = not self.likelihood.graph.directed or row_work > _PARALLEL_ROW_WORK
        states = jax.tree.map(np.array, solver.init(starts.astype(self.dtype)))

        def visit(members: np.ndarray) -> State:
            filled = np.resize(members, width)
            batch = jax.tree.map(itemgetter(filled), states)
            return jax.device_get(advance(solver, self.rows, batch, limits[filled], visit_steps))

        def report(rounds: _Rounds) -> Report:
            return Report(
                f"EM, step {states.steps.max()}: {rounds.running.sum():,} of {len(starts):,} starts running, "
                f"best log-likelihood {np.fmax.reduce(states.point.value):.3f}"
            )

        def visit_all(rounds: _Rounds, step: int) -> _Rounds:
            running = np.flatnonzero(rounds.running)
            batches = np.split(running, range(width, len(running), width))
            for members, end in zip(batches, in_parallel(visit, batches, serial=serial), strict=True):
                for every, own in zip(jax.tree.leaves(states), jax.tree.leaves(end), strict=True):
                    every[members] = own[: len(members)]
                self.progress.update(*report(rounds))  # since a round of many long runs takes minutes
            return _Rounds(states, step)

        HostLoop(self.progress).drive(visit_all, _Rounds(states, -1), sys.maxsize, report, 1)
        return states._replace(point=jax.tree.map(partial(np.asarray, dtype=float), states.point))

    def log_likelihood(self, theta: np.ndarray) -> float:
        """The log-likelihood alone, by a program that is quicker to compile where EM will not run."""
        return float(_total(self.likelihood, natural(theta, len(self.block), self.dtype), self.rows))

    def evaluate(self, theta: np.ndarray) -> Point:
        """One plain step from θ, which is [P] or [S, P]."""
        point = self.run(np.atleast_2d(theta), 0, 1).point
        return point if theta.ndim == 2 else jax.tree.map(itemgetter(0), point)


def em_on(likelihood: Likelihood, table: Table, progress: Progress, row_capacity: int | None = None) -> EM:
    """EM on a table's distinct rows."""
    x, y, weight, weight2 = table.merged()
    dtype = working_dtype(None)
    if row_capacity is None:
        # A little padding costs nothing, and lets tables with different numbers of distinct rows share one program.
        row_capacity = min(len(table.x), _FREE_WORK // likelihood.work(x.shape[1]))
    rows = Rows(likelihood.data(x, y), weight.astype(dtype), weight2.astype(dtype))
    return EM(likelihood, rows, progress, row_capacity)
