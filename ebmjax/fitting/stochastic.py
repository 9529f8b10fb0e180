"""Fitting by any optax optimiser on minibatches of rows and components. The whole criterion decides when to stop."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..engine.loops import HostLoop, Report, device_loop
from ..engine.minimise import Minimum
from ..engine.objective import Objective
from ..engine.status import Status
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.row_function import Criterion
from ..models import Model
from ..runtime.programs import program
from .options import Options
from .plan import MINIBATCH_SETTLED
from .problem import Problem
from .starts import Start, pseudolikelihood_estimate

_DEFAULT_STEPS = 10_000
_DEFAULT_BATCH_SIZE = 128
_FIRST_WINDOW = 250  # steps
_STRIDE = 50  # steps between returns to the host

_compiled_loop = program(device_loop)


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


class MinibatchState(NamedTuple):
    """The state of `Minibatches`.

    Attributes:
        theta: the last iterate, [P].
        memory: the optax optimiser's state.
        origin: θ at the start of the current window.
        displacements: the sum of θ − `origin` over the window's steps. Unlike a sum of θ, it is accurate in float32.
        steps: the steps of all windows so far.
        running: whether θ is still finite.
    """

    theta: Any
    memory: Any
    origin: Any
    displacements: Any
    steps: Any
    running: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Minibatches:
    """An optax optimiser on the mean loss of random minibatches, as a pure `init` and `step`.

    Attributes:
        key: seeds the draws of all the steps.
        cumulative_weights: the running sum of the rows' weights, [N]. A row is drawn in proportion to its weight.
        components: how many of each row's components a minibatch takes, or None for all.
    """

    key: Array
    cumulative_weights: Any
    optimizer: Any = field(metadata={"static": True})
    batch_size: int = field(metadata={"static": True})
    components: int | None = field(metadata={"static": True})

    def init(self, model: Model, theta: np.ndarray) -> MinibatchState:
        memory = self.optimizer.init(model.definition.layout.unflatten(jnp.asarray(theta), static=False))
        return MinibatchState(theta, memory, theta, np.zeros_like(theta), np.int32(0), np.True_)

    def step(self, objective: Objective, state: MinibatchState) -> MinibatchState:
        import optax

        assert isinstance(objective.m, Criterion)
        model = objective.m.model
        loss = partial(self._batch_loss, objective, jax.random.fold_in(self.key, state.steps))
        value, flat_gradient = jax.value_and_grad(loss)(state.theta)
        # The optimiser sees the model's pytree, so that it can treat each leaf in its own way.
        gradient = model.definition.layout.unflatten(flat_gradient * objective.free, static=False)
        params = model.definition.layout.unflatten(state.theta, static=False)
        updates, memory = optax.with_extra_args_support(self.optimizer).update(
            gradient, state.memory, params, value=value, grad=gradient, value_fn=lambda tree: loss(model.flatten(tree))
        )
        theta = state.theta + jnp.where(objective.free, model.flatten(updates), 0).astype(state.theta.dtype)
        displacements = state.displacements + (theta - state.origin)
        is_finite = jnp.isfinite(displacements).all()
        return MinibatchState(theta, memory, state.origin, displacements, state.steps + 1, is_finite)

    def _batch_loss(self, objective: Objective, key: Array, theta: Array) -> Array:
        """An unbiased estimate of the objective, divided by the total weight of all the rows' components."""
        m = objective.m
        assert isinstance(m, Criterion)
        keys = jax.random.split(key, self.batch_size + 1)
        total_weight = self.cumulative_weights[-1]
        draws = total_weight * jax.random.uniform(keys[0], (self.batch_size,), theta.dtype)
        chosen = jnp.searchsorted(self.cumulative_weights, draws)
        rows = jax.tree.map(lambda array: array[chosen], objective.rows.as_rows().data)
        mean = partial(m.sampled_mean, m.prepare(theta), components=self.components, batch_size=self.batch_size)
        values = jax.vmap(mean)(rows, keys[1:])
        component_count = m.estimator.neighborhood.count(m.model.sizes)
        return jnp.sum(objective.ridge * theta**2) / (total_weight * component_count) - values.mean()


def minimise_by_minibatches(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Minimum:
    """Take windows of steps, until the distance left to the optimum is small beside the sampling error."""
    check = Start.at(_first_iterate(problem, estimator, options, loop), problem, estimator, options)
    solver = Minibatches(
        key=jax.random.key(options.seed),
        cumulative_weights=problem.cast(np.cumsum(check.objective.rows.as_rows().weight, dtype=float)),
        optimizer=options.optimizer,
        batch_size=options.batch_size or _DEFAULT_BATCH_SIZE,
        components=options.components,
    )
    advance = partial(_compiled_loop, Partial(Minibatches.step, solver, check.objective))

    def report(state: MinibatchState) -> Report:
        return Report(f"{estimator.name} by minibatches, step {int(state.steps)}")

    state = solver.init(problem.model, problem.cast(check.theta))
    max_steps = _DEFAULT_STEPS if options.max_steps is None else max(options.max_steps, 1)
    for length in windows(_FIRST_WINDOW, max_steps):
        state = state._replace(origin=state.theta, displacements=problem.cast(np.zeros(problem.model.size)))
        state = loop.drive(advance, state, int(state.steps) + length, report, _STRIDE)
        steps = int(state.steps)
        if not state.running:
            raise InputError(f"The parameters became NaN or infinite by step {steps}. Lower the learning rate.")
        average = np.asarray(state.origin, float) + np.asarray(state.displacements, float) / length
        minimum = _better_of(check, average, np.asarray(state.theta), loop)
        if minimum.status in (Status.CONVERGED, Status.SINGULAR, Status.UNBOUNDED):
            break
    status = Status.MAX_STEPS if minimum.status == Status.STALLED else minimum.status
    return minimum._replace(status=status, optimizer="optax", steps=steps, evaluations=steps, settled=MINIBATCH_SETTLED)


def _first_iterate(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> np.ndarray:
    """The start. A linear energy under a criterion with several maxima starts from the pseudolikelihood estimate."""
    if problem.is_linear and not estimator.transfer.concave and not problem.given[problem.free].any():
        pl_estimate = pseudolikelihood_estimate(problem, options, loop)
        if pl_estimate is not None:
            return pl_estimate
    return problem.start


def _better_of(check: Start, average: np.ndarray, last: np.ndarray, loop: HostLoop) -> Minimum:
    """The better of a window's average and its last iterate, on all the rows. The average wins near an optimum."""
    if check.plan[0].solver.uses_basis:
        basis = check.problem.basis(average, rank=1)
        check = check._replace(preconditioner=lambda theta: basis)
    candidates = [check._replace(theta=theta).descend(loop) for theta in (average, last)]
    return min(candidates, key=lambda candidate: candidate.value)
