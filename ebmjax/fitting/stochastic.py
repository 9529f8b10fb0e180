"""Steps of any optimiser on minibatches of rows, for any pure loss. `training.py` runs them from the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.rows import Rows
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..models import Model
from .options import Options
from .problem import Problem

_DEFAULT_BATCH_SIZE = 128
# The running average lags the last iterate by about one step in this many (Shamir and Zhang's polynomial decay).
_STEPS_PER_LAG = 10


class Loss(Protocol):
    """A loss on a minibatch, which may carry a state from step to step, such as persistent chains. It is a pytree."""

    def __call__(self, theta: Array, batch: Row, state: Any, key: Array) -> tuple[Array, Any]:
        """The mean loss of the batch's rows at the flat θ, without a penalty, and the state for the next step.

        It is differentiated in θ alone. The state is a pytree of arrays whose shapes and dtypes do not change.
        """


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CriterionLoss:
    """Minus an estimator's criterion m, as a `Loss` with no state.

    Attributes:
        components: how many of each row's components are drawn, or None for all.
    """

    criterion: Criterion
    components: int | None = field(metadata={"static": True})

    def __call__(self, theta: Array, batch: Row, state: Any, key: Array) -> tuple[Array, Any]:
        batch_size = len(batch.x)
        shared = self.criterion.prepare(theta)
        mean = partial(self.criterion.sampled_mean, shared, components=self.components, batch_size=batch_size)
        return -jax.vmap(mean)(batch, jax.random.split(key, batch_size)).mean(), state


class Point(NamedTuple):
    """What a step has found at θ: the penalised loss as a `function` of θ, its `value` and its `gradient` [P]."""

    theta: Array
    function: Callable[[Array], Array]
    value: Array
    gradient: Array
    loss_state: Any


class Optimizer(Protocol):
    """The rule that turns a gradient into a change of the flat θ. It is a pytree."""

    def init(self, solver: "Minibatches", theta: np.ndarray) -> Any:
        """Its memory before the first step."""

    def update(self, solver: "Minibatches", point: Point, memory: Any) -> tuple[Array, Any]:
        """The change in θ, [P], and its memory for the next step."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Optax:
    """An optax optimiser as an `Optimizer`. It sees the model's pytree, so it can treat each leaf in its own way."""

    transformation: Any = field(metadata={"static": True})

    def init(self, solver: "Minibatches", theta: np.ndarray) -> Any:
        return self.transformation.init(solver.model.definition.layout.unflatten(jnp.asarray(theta), static=False))

    def update(self, solver: "Minibatches", point: Point, memory: Any) -> tuple[Array, Any]:
        import optax

        model = solver.model
        as_tree = partial(model.definition.layout.unflatten, static=False)
        gradient = as_tree(point.gradient)
        updates, memory = optax.with_extra_args_support(self.transformation).update(
            gradient,
            memory,
            as_tree(point.theta),
            value=point.value,
            grad=gradient,
            value_fn=lambda params: point.function(model.flatten(params)),
        )
        return model.flatten(updates), memory


class MinibatchState(NamedTuple):
    """The state of `Minibatches`.

    Attributes:
        theta: the last iterate, [P].
        memory: the optimiser's state.
        loss_state: the loss's own state.
        average: the running average of the iterates, which forgets all but about the last fifth of them, [P].
        origin: θ at the start of the current window.
        displacements: the sum of θ − `origin` over the window's steps. Unlike a sum of θ, it is accurate in float32.
        loss_sum: the sum of the minibatches' losses, since the host last set it to zero.
        steps: the steps of all windows so far.
        running: whether θ is still finite.
        gradient_sum: the sum of the penalised loss's gradients, [P], since the host set it to zero, if it ever did.
    """

    theta: Any
    memory: Any
    loss_state: Any
    average: Any
    origin: Any
    displacements: Any
    loss_sum: Any
    steps: Any
    running: Any
    gradient_sum: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minibatches:
    """An optimiser on a loss of random minibatches plus a ridge penalty, as a pure `init` and `step`.

    Attributes:
        rows: the rows from which minibatches are drawn, with a leading axis [N].
        cumulative_weights: the running sum of the rows' weights, [N]. A row is drawn in proportion to its weight.
        ridge: the penalty's strength on the scale of the loss, [P].
        free: whether each parameter may move, [P].
        key: seeds the draws of all the steps.
        batch_size: the rows in a minibatch. If it is None, each step gives the loss `rows` as they are.
    """

    model: Model
    loss: Loss
    rows: Any
    cumulative_weights: Any
    ridge: Any
    free: Any
    key: Array
    optimizer: Optimizer
    batch_size: int | None = field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, loss: Loss, rows: Rows, options: Options, terms: int = 1) -> "Minibatches":
        """The solver for a problem. A row's loss is the mean of that many `terms`, and `l2` goes with their sum."""
        cumulative_weights = np.cumsum(rows.weight, dtype=float)
        ridge = problem.ridge / (cumulative_weights[-1] * terms)
        return cls(
            model=problem.model,
            loss=loss,
            rows=jax.device_put(rows.data),
            cumulative_weights=jax.device_put(problem.cast(cumulative_weights)),
            ridge=jax.device_put(problem.cast(ridge)),
            free=jax.device_put(problem.free),
            key=jax.random.key(options.seed),
            optimizer=Optax(options.optimizer),
            batch_size=options.batch_size or _DEFAULT_BATCH_SIZE,
        )

    def init(self, theta: np.ndarray, loss_state: Any = None) -> MinibatchState:
        """The state before the first step. θ is in the working precision."""
        return MinibatchState(
            theta=theta,
            memory=self.optimizer.init(self, theta),
            loss_state=loss_state,
            average=theta,
            origin=theta,
            displacements=np.zeros_like(theta),
            loss_sum=np.zeros((), theta.dtype),
            steps=np.int32(0),
            running=np.True_,
        )

    def step(self, state: MinibatchState) -> MinibatchState:
        dtype = state.theta.dtype
        batch_key, loss_key = jax.random.split(jax.random.fold_in(self.key, state.steps))
        batch = self._batch(batch_key)

        def penalised(theta: Array) -> tuple[Array, tuple[Array, Any]]:
            loss, loss_state = self.loss(theta, batch, state.loss_state, loss_key)
            return loss + jnp.sum(self.ridge * theta**2), (loss, loss_state)

        (value, (loss, loss_state)), gradient = jax.value_and_grad(penalised, has_aux=True)(state.theta)
        gradient = jnp.where(self.free, gradient, 0)
        point = Point(state.theta, lambda theta: penalised(theta)[0], value, gradient, loss_state)
        change, memory = self.optimizer.update(self, point, state.memory)
        theta = state.theta + jnp.where(self.free, change, 0).astype(dtype)

        share_of_latest = (_STEPS_PER_LAG - 1) / (state.steps.astype(dtype) + _STEPS_PER_LAG - 1)
        displacements = state.displacements + (theta - state.origin)
        return MinibatchState(
            theta=theta,
            memory=memory,
            loss_state=loss_state,
            average=state.average + share_of_latest * (theta - state.average),
            origin=state.origin,
            displacements=displacements,
            loss_sum=state.loss_sum + loss.astype(dtype),
            steps=state.steps + 1,
            running=jnp.isfinite(displacements).all(),
            gradient_sum=None if state.gradient_sum is None else state.gradient_sum + gradient,
        )

    def _batch(self, key: Array) -> Any:
        """Rows drawn with replacement, in proportion to their weights."""
        if self.batch_size is None:
            return self.rows
        total_weight = self.cumulative_weights[-1]
        draws = total_weight * jax.random.uniform(key, (self.batch_size,), total_weight.dtype)
        chosen = jnp.searchsorted(self.cumulative_weights, draws)
        return jax.tree.map(lambda array: array[chosen], self.rows)


def windows(first: int, total: int) -> Iterator[int]:
    """Doubling lengths that sum to `total`. The iterates are averaged over each window, so the start is forgotten.

    >>> list(windows(100, 1000))
    [100, 200, 700]
    """
    length = first
    while total >= 3 * length:
        yield length
        total -= length
        length *= 2
    if total > 0:
        yield total
