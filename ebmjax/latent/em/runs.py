"""Runs EM on one table from many starts, in batches.

θ holds probabilities, in *blocks* that each sum to 1, followed by the contrasts of any log-potentials. A *pass* is one
evaluation of the log-likelihood and its gradient over all rows. *Work* is about how many numbers are computed.
"""

import sys
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ...data.table import Table
from ...engine.batches import map_batches
from ...engine.loops import HostLoop, Report
from ...engine.objective import total
from ...engine.rows import Parts, Rows
from ...runtime.precision import working_dtype
from ...runtime.programs import program
from ...runtime.progress import Progress
from .likelihoods import ChainLikelihood, Likelihood
from .solver import EMSolver, Point, State, advance, natural_parameters

# A pass with this much work takes less time than calling its compiled program does.
_FREE_WORK = 2**12
# One row cannot be cut into chunks. So if a row takes more work than this, batches run one at a time, to save memory.
_PARALLEL_ROW_WORK = 2**23

# A stride is the steps that a batch takes in one compiled call. After it, the runs that have ended leave their batch.
_STRIDE = 32  # the most steps in a stride
_UNBATCHED_STRIDE = 1024  # the most steps in a stride of a batch that holds one run
_STRIDE_BATCHES = 256  # A stride takes no longer than one step of this many full batches, or else is a single step.

_total = program(total)


class _Rounds(NamedTuple):
    """The states of many runs. `steps` counts the rounds, in each of which every unfinished run takes one stride."""

    states: State
    steps: int

    @property
    def running(self) -> Any:
        return self.states.running


def smoothed(theta: np.ndarray, block: np.ndarray, uniform: float = 0.01) -> np.ndarray:
    """θ with a share of the uniform distribution mixed into each block, since EM never moves a probability off 0."""
    mixed = (1 - uniform) * theta[: len(block)] + uniform / np.bincount(block)[block]
    return np.concatenate([mixed, theta[len(block) :]])


def batch_limits(likelihood: Likelihood) -> tuple[int, int]:
    """The most runs in a batch, and the most numbers that one pass of several runs may hold in memory.

    Batching helps a CPU only while a batch fits in its cache, and does not help an HMM's forward recursion at all. A
    GPU may decompose an undirected graph's Hessians one after another, even for the padding of a batch. So that graph's
    batches are narrow on a GPU too.
    """
    if jax.default_backend() != "cpu":
        most_runs = 256 if likelihood.graph.directed else 8
        return most_runs, 2**24
    most_runs = 1 if isinstance(likelihood, ChainLikelihood) else 8
    return most_runs, 2**19


class EM:
    """EM on one table's distinct rows, given as NumPy arrays. Use it within `precision(dtype)`.

    `run` and `evaluate` use one compiled program, whatever the number of starts. The rows are padded to `row_capacity`,
    so tables with the same capacity share that program.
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
        """About how many numbers one step of one run takes: a pass, the potentials' Hessian and the extrapolation."""
        layout = self.likelihood.layout
        contrasts = layout.contrasts.shape[1]
        return self.pass_work(padded=padded) + contrasts * (contrasts + self.likelihood.work(0)) + 16 * layout.size

    def run(self, starts: np.ndarray, tol: float, max_steps: int | np.ndarray, alone: bool = False) -> State:
        """The state in which EM ends from each of the starts [S, P].

        Each round makes new batches of the unfinished runs, so a slow run holds up no other. The batches share a CPU's
        cores.

        Args:
            tol: a run has converged when a cycle of three steps gains less than this in log-likelihood per row.
            max_steps: a number, or one for each start.
            alone: use a program for batches of one run. It is quicker for a single run that is repeated many times.
        """
        tol = max(tol, float(np.finfo(self.dtype).eps)) * self.n
        solver = EMSolver(self.likelihood, np.asarray(tol, self.dtype), self.pseudo_counts.astype(self.dtype))
        step_limits = np.broadcast_to(np.minimum(max_steps, 2**30), len(starts)).astype(np.int32)
        most_runs, most_work = batch_limits(self.likelihood)
        if alone:
            most_runs = 1
        width = int(np.clip(most_work // self.step_work(padded=True), 1, most_runs))
        affordable_steps = _STRIDE_BATCHES * most_work // (width * self.step_work())
        longest_stride = _STRIDE if width > 1 else _UNBATCHED_STRIDE
        stride = np.int32(np.clip(affordable_steps, 1, longest_stride))
        # The potentials' M-step calls LAPACK, which must not run in two programs at once. Two very long rows at
        # once would take too much memory.
        row_work = self.likelihood.work(self.host_rows.data.shape[1])
        serial = not self.likelihood.graph.directed or row_work > _PARALLEL_ROW_WORK
        states = jax.tree.map(np.array, solver.init(starts.astype(self.dtype)))

        def advance_batch(members: np.ndarray) -> tuple[np.ndarray, State]:
            batch = jax.tree.map(itemgetter(members), states)
            return members, advance(solver, self.rows, batch, step_limits[members], stride)

        def report(rounds: _Rounds) -> Report:
            return Report(
                f"EM, step {states.steps.max()}: {rounds.running.sum():,} of {len(starts):,} starts running, "
                f"best log-likelihood {np.fmax.reduce(states.point.value):.3f}"
            )

        def advance_all(rounds: _Rounds, step: int) -> _Rounds:
            for members, ends in map_batches(advance_batch, np.flatnonzero(rounds.running), width=width, serial=serial):
                for of_all, of_batch in zip(jax.tree.leaves(states), jax.tree.leaves(ends), strict=True):
                    of_all[members] = of_batch
                self.progress.update(*report(rounds))  # since a round of many long runs takes minutes
            return _Rounds(states, step)

        HostLoop(self.progress).drive(advance_all, _Rounds(states, -1), sys.maxsize, report, stride=1)
        return states._replace(point=jax.tree.map(partial(np.asarray, dtype=float), states.point))

    def log_likelihood(self, theta: np.ndarray) -> float:
        """The log-likelihood at θ. This compiles sooner than `evaluate`, so it suits a fit that will not run EM."""
        return float(_total(self.likelihood, natural_parameters(theta, len(self.block), self.dtype), self.rows))

    def evaluate(self, theta: np.ndarray) -> Point:
        """The log-likelihood, the expected counts and EM's next iterate at θ, which is [P] or [S, P]."""
        point = self.run(np.atleast_2d(theta), 0, 1).point
        return point if theta.ndim == 2 else jax.tree.map(itemgetter(0), point)


def em_on(likelihood: Likelihood, table: Table, progress: Progress, row_capacity: int | None = None) -> EM:
    """EM on a table's distinct rows. Tables with the same `row_capacity` share their compiled programs."""
    x, y, weight, weight2 = table.merged()
    dtype = working_dtype(None)
    if row_capacity is None:
        # A little padding costs nothing, and lets tables with different numbers of distinct rows share one program.
        row_capacity = min(len(table.x), _FREE_WORK // likelihood.work(x.shape[1]))
    rows = Rows(likelihood.data(x, y), weight.astype(dtype), weight2.astype(dtype))
    return EM(likelihood, rows, progress, row_capacity)
