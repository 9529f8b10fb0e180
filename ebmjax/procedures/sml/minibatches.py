"""`sml_loss` as the loss of the minibatch solver, and that solver under an optax optimiser."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.loops import HostLoop
from ...estimators import Estimator, neighborhoods
from ...estimators.estimator import NAMED, contrastive
from ...estimators.persistent_chains import AllRows, contrast_with_chains
from ...estimators.row import Row
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.stochastic import Minibatches
from ...fitting.training import Training
from ...models import Model
from ...sampling.kernels import Kernel, WithOneHotMoves
from ...sampling.persistent import PersistentChains

_BATCH_SIZE = 256
_LEARNING_RATE = 1e-3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChainLoss:
    """`sml_loss` as a `Loss`, whose state is the chains.

    A conditional model has chains for each distinct row of the table, and a minibatch moves the first of each of its
    rows. A row's `context` is its number. `sweeps` make a step, unless the chains have their own number.
    """

    model: Model
    sweeps: int = field(default=1, metadata={"static": True})
    restart: float = field(default=0.0, metadata={"static": True})
    is_tuning: Any = True

    def __call__(self, theta: Array, batch: Row | AllRows, state: PersistentChains, key: Array) -> tuple[Array, Any]:
        sweeps = self.sweeps if state.sweeps is None else state.sweeps
        contrast = partial(contrast_with_chains, self.model, theta, batch)
        if isinstance(batch, AllRows) or batch.y is None:
            return contrast(state, key, sweeps, self.restart, self.is_tuning)
        of_batch = state._replace(rungs=state.rungs[batch.context], y=batch.y)
        loss, moved = contrast(of_batch, key, sweeps, self.restart, self.is_tuning)
        # A row that was drawn twice keeps one of its chains. Writing both might mix their states.
        numbers, first = jnp.unique(batch.context, return_index=True, size=len(batch.x), fill_value=len(state.rungs))
        return loss, moved._replace(rungs=state.rungs.at[numbers].set(moved.rungs[first], mode="drop"), y=state.y)


def chains_at_rows(problem: Problem, kernel: Kernel, count: int, rng: np.random.Generator) -> PersistentChains:
    """So many chains at random rows of the table. With y, each distinct row has the same number of chains."""
    x, y, *_ = problem.rows.sample.data
    if y is None:
        weight = problem.rows.sample.weight.astype(float)
        return PersistentChains.at(problem.cast(rng.choice(x, count, p=weight / weight.sum())), None, kernel)
    rows = np.tile(np.arange(len(x)), math.ceil(count / len(x)))
    return PersistentChains.at(problem.cast(x[rows]), y[rows], kernel)


def minibatch_training(
    problem: Problem, options: Options, loop: HostLoop, kernel: Kernel, chain_count: int, loss: ChainLoss
) -> Training:
    """The minibatch steps of a problem, from chains at its rows."""
    optimizer = options.optimizer if options.stochastic else _default_optimizer()
    options = replace(options, optimizer=optimizer, batch_size=options.batch_size or _BATCH_SIZE)
    rows = problem.rows.source.as_rows()
    if problem.model.conditional:
        rows = rows._replace(data=rows.data._replace(context=np.arange(len(rows.weight), dtype=np.int32)))
    chains = chains_at_rows(problem, kernel, chain_count, np.random.default_rng(problem.seed))
    solver = Minibatches.of(problem, loss, rows, options)
    start = solver.init(problem.cast(problem.start), chains._replace(y=None))  # A minibatch brings its own y.
    return Training(
        problem, solver, start, scored_by=_scoring_estimator(kernel), options=options, loop=loop, label="sml"
    )


def _scoring_estimator(kernel: Kernel) -> Estimator:
    """Pseudolikelihood, which needs no log Z, with a block for each pair of sites within a one-hot group.

    A single site is all but determined by the rest of its group, so single sites say nothing of which answer is likely.
    """
    if not isinstance(kernel, WithOneHotMoves):
        return NAMED["pl"]
    pairs = [pair for group in kernel.groups for pair in combinations(group, 2)]
    return contrastive(neighborhoods.sites() + neighborhoods.blocks(pairs))


@cache
def _default_optimizer() -> Any:
    """It is made once, so that fits share their compiled steps."""
    import optax

    return optax.adam(_LEARNING_RATE)
