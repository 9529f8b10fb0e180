"""EM with Varadhan and Roland's squared extrapolation, as a pure solver. `runs.py` runs it from many starts.

A *cycle* takes two plain steps of EM, extrapolates along them, and takes one more plain step from the point reached.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.loops import device_loop
from ...engine.objective import total_and_gradient
from ...engine.rows import Source
from ...engine.status import Status
from ...runtime.programs import program
from .acceleration import GROWTH, TINY, Vector, extrapolated, normalised
from .likelihoods import Likelihood

Tree = TypeVar("Tree")

# A probability can be too small to move the likelihood, and still be rising. Such a probability is *revived*: it is
# set to a larger value, and the run goes on.
_NEGLIGIBLE_PROBABILITY = 1e-7
_RISING_FACTOR = 1.001
_REVIVED_PROBABILITY = 1e-5
_MOST_REVIVALS = 4  # in one run
_QUIET_CYCLES = 2  # A run has converged after this many cycles in a row that gain no more than the tolerance.


class Phase(IntEnum):
    """Which point of a cycle of squared extrapolation is evaluated next."""

    PLAIN = 0  # a start, or after a failed extrapolation the point that two plain steps gave
    MIDDLE = 1  # one plain step from the last accepted point
    TRIAL = 2  # the extrapolated point
    STABILISED = 3  # one plain step from the extrapolated point. It is accepted if it is no worse than the middle one.


class Point(NamedTuple):
    """One evaluation of EM.

    Attributes:
        theta: the probabilities, followed by the contrasts of any potentials, [P].
        value: the log-likelihood at θ, plus the log-prior of any pseudo-counts.
        counts: the expected counts for the probabilities, followed by the gradient in the contrasts, [P].
        following: the θ that one plain step of EM gives, [P].
    """

    theta: Any
    value: Any
    counts: Any
    following: Any


class State(NamedTuple):
    """The state of one run of EM, or of many with a leading axis. Its arrays may be JAX's or NumPy's.

    Attributes:
        point: the last accepted point.
        pending: the θ to evaluate next.
        phase: the `Phase` of `pending`.
        middle_value: the value one plain step after `point`.
        second: θ two plain steps after `point`.
        length: the length of the last extrapolation.
        max_length: the limit on the next extrapolation's length.
        quiet_cycles: the cycles in a row that gained no more than the tolerance.
        revivals: how often probabilities near zero have been raised, because they were still rising.
    """

    point: Point
    status: Any
    steps: Any
    pending: Any
    phase: Any
    middle_value: Any
    second: Any
    length: Any
    max_length: Any
    quiet_cycles: Any
    revivals: Any

    @property
    def running(self) -> Any:
        return self.status == Status.RUNNING.value


def natural_parameters(theta: Vector, count: int, dtype: Any) -> Vector:
    """The natural parameters: θ with its first `count` entries, which are probabilities, as logarithms."""
    xp: Any = theta.__array_namespace__()
    return xp.concatenate([xp.log(xp.maximum(theta[:count], TINY)), theta[count:]]).astype(dtype)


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
            quiet_cycles=count,
            revivals=count,
        )

    def evaluate(self, rows: Source, theta: Array) -> Point:
        """One plain step of EM. The E-step is the log-likelihood's gradient in the log-probabilities."""
        block = self.likelihood.layout.block
        count = len(block)
        z = natural_parameters(theta, count, theta.dtype)
        # A sample of the rows is padded to the whole table's size. Short chunks let it skip most of that padding.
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
        """Evaluate the pending θ, accept or reject it, and choose the next θ. A run ends only on an accepted point."""
        block = self.likelihood.layout.block
        old = state.point
        new = self.evaluate(rows, state.pending)
        at_plain, at_middle, at_trial, at_stabilised = (state.phase == phase.value for phase in Phase)

        improved = at_stabilised & (new.value >= state.middle_value)
        rejected = at_stabilised & ~improved
        accepted = at_plain | improved
        trial, length = extrapolated(old.theta, old.following, new.following, len(block), state.max_length)
        max_length = state.max_length * jnp.where(improved & (state.length == state.max_length), GROWTH, 1)
        max_length = jnp.where(rejected, jnp.maximum(state.length / GROWTH, 1), max_length)

        quiet_cycles = jnp.where(new.value - old.value <= self.tol, state.quiet_cycles + 1, 0)
        quiet_cycles = jnp.where(accepted, quiet_cycles, state.quiet_cycles)
        is_probability = np.arange(len(new.theta)) < len(block)
        rising = is_probability & (new.theta < _NEGLIGIBLE_PROBABILITY) & (new.following > _RISING_FACTOR * new.theta)
        revived = (quiet_cycles == _QUIET_CYCLES) & rising.any() & (state.revivals < _MOST_REVIVALS)

        status = jnp.where(accepted & (state.steps + 1 >= max_steps), Status.MAX_STEPS.value, state.status)
        status = jnp.where((quiet_cycles == _QUIET_CYCLES) & ~revived, Status.CONVERGED.value, status)
        status = jnp.where(accepted & ~jnp.isfinite(new.value), Status.STALLED.value, status)

        pending = jnp.where(rejected, state.second, new.following)
        pending = jnp.where(at_middle, trial, pending)
        pending = jnp.where(revived, jnp.where(rising, _REVIVED_PROBABILITY, new.theta), pending)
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
            # The value falls at a revived point, which is no sign of convergence.
            quiet_cycles=jnp.where(revived, -1, quiet_cycles),
            revivals=state.revivals + revived,
        )


@program
def advance(solver: EMSolver, rows: Source, states: State, max_steps: Array, stride: Array) -> State:
    """Advance each run of a batch by `stride` steps, or until it ends. `max_steps` [B] is each run's limit."""

    def advance_run(state: State, max_steps: Array) -> State:
        return device_loop(partial(solver.step, rows, max_steps=max_steps), state, state.steps + stride)

    return jax.vmap(advance_run)(states, max_steps)
