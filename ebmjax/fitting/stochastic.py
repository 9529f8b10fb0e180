"""Any optax optimiser on minibatches of rows and components, judged by the whole criterion."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.driver import run_solver
from ..engine.loops import HostLoop, Report
from ..engine.minimise import Minimum
from ..engine.objective import Objective
from ..engine.solvers.smooth import LBFGS, Newton, Solver
from ..engine.status import Status
from ..errors import InputError
from ..estimators import Estimator
from ..estimators.row_function import Criterion
from ..models.naming import layout_of
from ..runtime.programs import program
from .options import Options
from .plan import is_affordable, minimum_of, pl_start, starting_point
from .problem import Problem

_STEPS, _BATCH = 10_000, 128
_STRIDE = 50  # steps between returns to the host
_QUICK_HESSIAN = 2e9


def windows(first: int, total: int) -> Iterator[int]:
    """Doubling lengths that sum to `total`. Iterates are averaged over each, so the start is forgotten."""
    while total > 0:
        length = first if total >= 3 * first else total
        yield length
        first, total = 2 * first, total - length


class _Window(NamedTuple):
    """The optimiser's state, with the sum of a window's iterates so far."""

    theta: Array
    memory: Any
    total: np.ndarray
    steps: int

    @property
    def running(self) -> bool:
        return bool(np.isfinite(self.total).all())


def solve_stochastic(problem: Problem, estimator: Estimator, options: Options, loop: HostLoop) -> Minimum:
    """Converged means that the distance left is small beside the sampling error: by default a fifth of it."""
    objective, model, scale = problem.objective(estimator), problem.model, problem.scale
    tol = options.tol or 0.2 * math.sqrt(problem.free.sum())
    # Under separation the step stays about one log-odds long, so a limit below that still detects it.
    limits = (problem.cast(tol), scale, problem.cast(0.3))
    exact = is_affordable(problem, objective) and problem.work(objective)[1] <= _QUICK_HESSIAN
    start = starting_point(problem)
    first = pl_start(problem, start, options, loop) if problem.is_linear and not estimator.transfer.concave else None
    theta = jnp.asarray(problem.cast(start if first is None else first))
    memory = options.optimizer.init(layout_of(model).unflatten(theta, static=False))
    key = jax.random.key(options.seed)
    earlier = 0  # the steps of finished windows
    cumulative = problem.cast(np.cumsum(objective.rows.as_rows().weight, dtype=float))
    shape = (options.batch_size or _BATCH, options.components)

    def advance(window: _Window, last_step: int) -> _Window:
        start = (window.theta, window.memory, key, earlier + window.steps)
        theta, memory, part = _steps(options.optimizer, shape, objective, cumulative, *start, last_step - window.steps)
        return _Window(theta, memory, window.total + np.asarray(part, float), last_step)

    def report(window: _Window) -> Report:
        return Report(f"{estimator.name} by minibatches, step {earlier + window.steps}")

    for length in windows(250, max(_STEPS if options.max_steps is None else options.max_steps, 1)):
        window = loop.drive(advance, _Window(theta, memory, np.zeros(model.size), 0), length, report, _STRIDE)
        theta, memory, total, _ = window
        earlier += window.steps
        if not window.running:
            raise InputError(f"The parameters became NaN or infinite by step {earlier}. Lower the learning rate.")
        judge: Solver = Newton(*limits) if exact else LBFGS(*limits, problem.basis(total / length, rank=1))
        # The average is the better estimate near an optimum, and the last iterate while it is still travelling.
        ends = [run_solver(judge, objective, problem.cast(t), 0, loop, "check") for t in (total / length, theta)]
        state = min(ends, key=lambda end: end.point.value)
        if state.status in (Status.CONVERGED, Status.SINGULAR, Status.UNBOUNDED):
            break
    solution = minimum_of(problem, state, "optax", earlier, earlier, tol)._replace(settled=0.3)
    return solution._replace(status=Status.MAX_STEPS) if solution.status == Status.STALLED else solution


@partial(program, static_argnums=(0, 1))
def _steps(
    optimizer: Any,
    shape: tuple[int, int | None],
    objective: Objective,
    cumulative: Array,
    theta: Array,
    memory: Any,
    key: Array,
    first: Any,
    count: Any,
) -> tuple[Array, Any, Array]:
    """Take `count` steps on the mean loss, and sum the iterates. Rows are drawn in proportion to their weights."""
    import optax

    m, (batch, components) = objective.m, shape
    assert isinstance(m, Criterion)
    model, total = m.model, cumulative[-1] * m.estimator.neighborhood.count(m.model.sizes)

    def loss(theta: Array, key: Array) -> Array:
        keys = jax.random.split(key, batch + 1)
        chosen = jnp.searchsorted(cumulative, cumulative[-1] * jax.random.uniform(keys[0], (batch,), theta.dtype))
        rows = jax.tree.map(lambda a: a[chosen], objective.rows.as_rows().data)
        values = jax.vmap(partial(m.sampled_mean, m.prepare(theta), components=components))(rows, keys[1:])
        return jnp.sum(objective.ridge * theta**2) / total - values.mean()

    def step(i: Array, carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        theta, memory, summed = carry
        batch_loss = partial(loss, key=jax.random.fold_in(key, first + i))
        value, gradient = jax.value_and_grad(batch_loss)(theta)
        slopes, params = (layout_of(model).unflatten(a, static=False) for a in (gradient * objective.free, theta))
        extras = {"value": value, "grad": slopes, "value_fn": lambda params: batch_loss(model.flatten(params))}
        updates, memory = optax.with_extra_args_support(optimizer).update(slopes, memory, params, **extras)
        theta += jnp.where(objective.free, model.flatten(updates), 0).astype(theta.dtype)
        return theta, memory, summed + theta

    return lax.fori_loop(0, count, step, (theta, memory, jnp.zeros_like(theta)))
