"""`sml` by an optax optimiser: `sml_loss` as the loss of the minibatch solver."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.loops import HostLoop
from ...estimators.estimator import NAMED
from ...estimators.persistent_chains import PersistentChains, chains_at, contrast_with_chains
from ...estimators.row import Row
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.stochastic import Minibatches
from ...fitting.training import Training
from ...models import Model
from ...sampling.kernels import Kernel

_BATCH_SIZE = 256
_LEARNING_RATE = 1e-3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainLoss:
    """`sml_loss` as a `Loss`, whose state is the chains.

    A conditional model has a chain for each distinct row of the table, and a minibatch moves those of its own rows. A
    row's `context` is its number.
    """

    model: Model
    sweeps: int = field(metadata={"static": True})
    restart: float = field(metadata={"static": True})

    def __call__(self, theta: Array, batch: Row, state: PersistentChains, key: Array) -> tuple[Array, Any]:
        if batch.y is None:
            return contrast_with_chains(self.model, theta, batch, state, key, self.sweeps, self.restart)
        of_batch = state._replace(x=state.x[batch.context], y=batch.y)
        loss, moved = contrast_with_chains(self.model, theta, batch, of_batch, key, self.sweeps, self.restart)
        # A row that was drawn twice keeps one of its chains. Writing both might mix their states.
        numbers, first = jnp.unique(batch.context, return_index=True, size=len(batch.x), fill_value=len(state.x))
        return loss, moved._replace(x=state.x.at[numbers].set(moved.x[first], mode="drop"), y=None)


def minibatch_training(
    problem: Problem, options: Options, loop: HostLoop, kernel: Kernel, chain_count: int, loss: ChainLoss
) -> Training:
    """The minibatch steps of a problem, from chains at its rows. Pseudolikelihood scores them, as it needs no log Z."""
    optimizer = options.optimizer if options.stochastic else _default_optimizer()
    options = replace(options, optimizer=optimizer, batch_size=options.batch_size or _BATCH_SIZE)
    rows = problem.rows.source.as_rows()
    states = problem.rows.sample.data.x
    if problem.model.conditional:
        rows = rows._replace(data=rows.data._replace(context=np.arange(len(rows.weight), dtype=np.int32)))
    else:
        weight = problem.rows.sample.weight.astype(float)
        states = np.random.default_rng(problem.seed).choice(states, chain_count, p=weight / weight.sum())
    solver = Minibatches.of(problem, loss, rows, options)
    start = solver.init(problem.cast(problem.start), chains_at(problem.cast(states), None, kernel))
    return Training(problem, solver, start, scored_by=NAMED["pl"], options=options, loop=loop, label="sml")


@cache
def _default_optimizer() -> Any:
    """It is made once, so that fits share their compiled steps."""
    import optax

    return optax.adam(_LEARNING_RATE)
