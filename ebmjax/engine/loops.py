"""The two loops over a solver's steps.

`device_loop` is a `while_loop`, so it works under `jit` and `vmap`. A `HostLoop` runs a compiled `device_loop` for a
few steps at a time. In between it shows progress, saves a checkpoint and lets Ctrl-C through.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from ..limits import limits
from ..runtime.devices import Processes
from ..runtime.progress import Progress

_STRIDE_GROWTH = 4  # A stride has at most this many times the steps of the one before it.
_CLOCK_RESOLUTION = 1e-4  # seconds


class LoopState(Protocol):
    """What the loops read of a solver's state, which is a pytree."""

    @property
    def steps(self) -> Any:
        """How many steps were taken. It is −1 before a first step that only evaluates the start."""

    @property
    def running(self) -> Any:
        """Whether another step is wanted. It may have an entry for each of several independent problems."""


StateT = TypeVar("StateT", bound=LoopState)


def device_loop(step: Callable[[StateT], StateT], state: StateT, last_step: Any) -> StateT:
    """Apply `step` until nothing is running or `last_step` is reached, without returning to the host."""
    return lax.while_loop(lambda state: jnp.any(state.running) & (state.steps < last_step), step, state)


class Report(NamedTuple):
    """A line of progress: what is being done, and the share of it that is finished, if that is known."""

    text: str
    share: float | None = None


class Checkpoint(Protocol):
    """Where the successive loops of one fit keep their states."""

    was_resumed: bool  # whether it began with the states of an earlier run

    def resumed(self, state: Any) -> Any:
        """Begin the next loop. Gives the state that an earlier run of that loop reached, or else this `state`."""

    def keep(self, state: Any) -> None:
        """Record the state of the loop that began last."""


class NoCheckpoint:
    """The `Checkpoint` that keeps nothing, so that every loop starts afresh."""

    was_resumed = False

    def resumed(self, state: Any) -> Any:
        return state

    def keep(self, state: Any) -> None:
        pass


@dataclass(frozen=True)
class HostLoop:
    """A loop that returns to Python after each stride, or run of steps. By default it shows and saves nothing."""

    progress: Progress = field(default_factory=lambda: Progress(False))
    checkpoint: Checkpoint = field(default_factory=NoCheckpoint)

    def drive(
        self,
        advance: Callable[[StateT, int], StateT],
        state: StateT,
        last_step: int,
        report: Callable[[StateT], Report],
        stride: int | None = None,
    ) -> StateT:
        """Advance the state until nothing is running or `last_step` is reached.

        Args:
            advance: `advance(state, step)` goes on to that step at most. It is usually a compiled `device_loop`.
            state: the first state. If the checkpoint holds a later state of this loop, the loop resumes there.
            report: gives the line of progress for a state.
            stride: the steps in one call of `advance`. By default, as many as take `Limits.visit_seconds`.
        """
        state = self.checkpoint.resumed(state)
        length = stride or 1
        while _is_running(state) and int(state.steps) < last_step:
            step = int(state.steps)
            if step >= 0:
                self.progress.update(*report(state))
            began = time.monotonic()
            state = advance(state, int(min(step + length, last_step)))
            self.checkpoint.keep(state)
            if stride is None:
                jax.block_until_ready(state.steps)
                seconds = max(time.monotonic() - began, _CLOCK_RESOLUTION)
                length = int(np.clip(length * limits().visit_seconds / seconds, 1, _STRIDE_GROWTH * length))
        return state


def agreed_stride(mesh: Mesh | None) -> int | None:
    """The `stride` of `HostLoop.drive` on this mesh: None, to go by the clock, or 1 if several processes must agree."""
    return 1 if Processes.of(mesh).size > 1 else None


def _is_running(state: LoopState) -> bool:
    """Evaluate `running` on NumPy copies of the state's scalars. On JAX arrays it would need a compilation."""
    scalars_on_host = jax.tree.map(lambda leaf: jax.device_get(leaf) if np.ndim(leaf) == 0 else leaf, state)
    return bool(np.any(scalars_on_host.running))
