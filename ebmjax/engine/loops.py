"""The one loop over a solver's steps on the device, and the one on the host that lets it be watched and saved."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from ..limits import limits
from ..runtime.callbacks import Callbacks
from ..runtime.devices import Team


class Run(Protocol):
    """What the loops read of a solver's state, which is a pytree."""

    @property
    def steps(self) -> Any:
        """How many steps were taken. It is −1 before a first step that only evaluates the start."""

    @property
    def running(self) -> Any:
        """Whether another step is wanted. It may have an entry for each of several blocks."""


class Report(NamedTuple):
    """What is being done, and what share of it is over, if that is known."""

    text: str
    share: float | None = None


RunT = TypeVar("RunT", bound=Run)


def iterate(step: Callable[[RunT], RunT], state: RunT, last_step: Any) -> RunT:
    """Step until nothing is running or that step is reached, with no return to the host."""
    return lax.while_loop(lambda s: jnp.any(s.running) & (s.steps < last_step), step, state)


def drive(
    advance: Callable[[RunT, int], RunT],
    state: RunT,
    last_step: int,
    callbacks: Callbacks,
    report: Callable[[RunT], Report],
    stride: int | None = None,
) -> RunT:
    """Do as `iterate` does from the host, where `advance(state, step)` goes on to that step.

    Between strides it reports progress and keeps the checkpoint, from which it also starts. Unless a `stride` is given,
    each has as many steps as take about 0.1 s.
    """
    state = callbacks.checkpoint.resumed(state)
    length = stride or 1
    while _is_running(state) and (step := int(state.steps)) < last_step:
        if step >= 0:
            callbacks.progress.update(*report(state))
        began = time.monotonic()
        state = advance(state, int(min(step + length, last_step)))
        callbacks.checkpoint.keep(state)
        if stride is None:
            jax.block_until_ready(state.steps)
            length = int(np.clip(length * limits().visit_seconds / max(time.monotonic() - began, 1e-4), 1, 4 * length))
    return state


def agreed_stride(mesh: Mesh | None) -> int | None:
    """The `stride` for work on this mesh. Several processes must take the same strides, and their clocks differ."""
    return 1 if Team.of(mesh).size > 1 else None


def _is_running(state: Run) -> bool:
    """`running` is computed from host copies of the state's scalars, since on the device that would be compiled."""
    scalars_on_host = jax.tree.map(lambda leaf: jax.device_get(leaf) if np.ndim(leaf) == 0 else leaf, state)
    return bool(np.any(scalars_on_host.running))
