"""The persistent chains of `sml`, and the steps that they take."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ...engine.loops import HostLoop, Report
from ...engine.objective import Objective, total_and_gradient
from ...engine.rows import Rows
from ...engine.solvers.conjugate import preconditioned
from ...errors import InputError
from ...estimators.row import Row
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.problem import Problem
from ...models import Model
from ...runtime.programs import program
from ...sampling.gibbs import Chains, advance

_STRIDE = 10  # steps between returns to the host
_PROBED = 128  # chains, in a large model, that give the curvature along a step
_MOST_MEMORY, _LEAST_MEMORY = 0.2, 0.05


class Walkers(NamedTuple):
    """Chains with their weights, their key, and the sweeps that they have made and now make a step."""

    chains: Chains
    weight: Any
    key: Array
    done: Any
    sweeps: Any


class Window(NamedTuple):
    """Where a run of steps ended, and its means of θ and of the log-likelihood's gradient."""

    walkers: Walkers
    last: Any
    theta: np.ndarray
    gradient: np.ndarray


class _Walk(NamedTuple):
    """A window that is under way. `sums` holds those of θ and of the gradient."""

    walkers: Walkers
    theta: Any
    sums: Any
    learning_steps: int  # of this window and those before it
    steps: int

    @property
    def running(self) -> bool:
        """A window is judged only at its end."""
        return True


@dataclass
class Learner:
    """It moves θ by the difference between the data's moments and those of `count` chains.

    Without y the chains are equal. With y each distinct row has as many, which share its weight.
    """

    problem: Problem
    count: int
    fewest_sweeps: int
    most_sweeps: int
    loop: HostLoop
    is_large: bool
    steps: int = 0
    _rng: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        problem = self.problem
        self._rng = np.random.default_rng(problem.seed)
        energy = Partial(minus_energy, problem.model)
        self.data = jax.device_put(Objective(energy, problem.rows.source, problem.cast(problem.ridge), problem.free))
        self._moments = _observed(self.data, problem.cast(problem.theta)) if problem.is_linear else None

    def walkers(self, sweeps: int, betas: Any = None, at_data: bool = False) -> Walkers:
        """New chains, at random states or at rows of the table. With `betas` they are tempered, and fewer."""
        problem, count = self.problem, self.count if betas is None else max(self.count // 4, 1)
        (x, y, *_), weight = problem.rows.sample.data, problem.rows.sample.weight.astype(float)
        if y is None:
            rows = self._rng.choice(len(x), count, p=weight / weight.sum())
            weight = np.full(count, weight.sum() / count)
        else:
            rows = np.tile(np.arange(len(x)), -(-count // len(x)))
            y, weight = y[rows], weight[rows] * len(x) / len(rows)
        starts = x[rows] if at_data else self._rng.integers(0, problem.model.sizes, x[rows].shape)
        chains = Chains.at(problem.cast(starts), y, None, 1 if betas is None else len(betas))._replace(betas=betas)
        return Walkers(chains, problem.cast(weight), jax.random.key(self._rng.integers(2**31)), 0, sweeps)

    def run(self, walkers: Walkers, theta: Any, basis: Any, rate: float, length: int) -> Window:
        """Take so many steps, with sweeps that follow the chains' mixing. At a rate of 0, only the chains move."""
        problem = self.problem

        def advance(walk: _Walk, last_step: int) -> _Walk:
            count = last_step - walk.steps
            arguments = (self.data, self._moments, basis, walk.walkers, walk.theta, walk.sums, problem.cast(rate))
            walkers, theta, sums = _steps(problem.model, *arguments, count, _PROBED if self.is_large else None)
            walkers = walkers._replace(done=int(walkers.done) % 2, sweeps=int(walkers.sweeps))
            if rate and count == _STRIDE:
                walkers = walkers._replace(sweeps=self._sweeps_needed(walk.walkers.chains.x, walkers))
            return _Walk(walkers, theta, sums, walk.learning_steps + count * bool(rate), last_step)

        def report(walk: _Walk) -> Report:
            return Report(f"sml, step {walk.learning_steps}{'' if rate else ', checking on fresh chains'}")

        start = _Walk(walkers, problem.cast(theta), problem.cast(np.zeros((2, len(theta)))), self.steps, 0)
        walkers, theta, sums, self.steps, _ = self.loop.drive(advance, start, length, report, _STRIDE)
        means = np.asarray(sums, float) / length
        if not np.isfinite(means).all():
            raise InputError(f"The parameters became NaN or infinite by step {self.steps}. Lower SML's rate.")
        return Window(walkers, theta, *means)

    def _sweeps_needed(self, before: Any, walkers: Walkers) -> int:
        """More if the chains still resemble what they were a stride ago, and fewer if they hardly do."""
        before, now = np.asarray(before)[:, -1], np.asarray(walkers.chains.x)[:, -1]
        cases = 1 if walkers.chains.y is None else len(self.problem.rows.sample.weight)
        if len(now) < 2 * cases:  # no other chain has the same y
            return walkers.sweeps
        to_itself, to_another = np.mean(before != now), np.mean(before != np.roll(now, cases, axis=0))
        memory = 1 - to_itself / to_another if to_another else 0
        factor = 2 if memory > _MOST_MEMORY else 0.5 if memory < _LEAST_MEMORY else 1
        return int(max(min(walkers.sweeps * factor, self.most_sweeps), self.fewest_sweeps))

    def draws(self, walkers: Walkers, theta: np.ndarray) -> np.ndarray:
        """States at θ for H and J: [K, D], about four for each row; with y, [rows, K, D]."""
        problem, (count, _, sites) = self.problem, walkers.chains.x.shape
        rows = len(problem.rows.sample.weight)
        wanted = max(64 * rows, 2**15) if problem.model.conditional else np.clip(4 * problem.table.n, 2**15, 2**18)
        walkers, kept = walkers._replace(sweeps=3 * walkers.sweeps), []
        for _ in range(-(-int(min(wanted, 2**27 / sites)) // count)):
            walkers = _swept(problem.model, problem.cast(theta), walkers)
            kept.append(np.asarray(walkers.chains.x, problem.rows.sample.data.x.dtype)[:, -1])
        states = np.concatenate(kept)
        return states.reshape(-1, rows, sites).swapaxes(0, 1) if problem.model.conditional else states

    def burnt_in(self, walkers: Walkers, theta: np.ndarray, sweeps: int) -> Walkers:
        """The chains after so many sweeps at θ."""
        arguments = (self.problem.model, self.problem.cast(theta))
        for length in np.diff(np.linspace(0, sweeps, 1 + -(-sweeps // 50)).astype(int)).tolist():
            self.loop.progress.update(f"sml, step {self.steps}, running fresh chains")
            swept = _swept(*arguments, walkers._replace(sweeps=length))
            walkers = swept._replace(done=int(swept.done) % 2, sweeps=walkers.sweeps)
        return walkers


@program
def _observed(data: Objective, theta: Array) -> Array:
    return total_and_gradient(data.m, theta, data.rows)[1]


@program
def _swept(model: Model, theta: Array, walkers: Walkers) -> Walkers:
    key, used = jax.random.split(walkers.key)
    chains = advance(model, theta, used, walkers.chains, walkers.sweeps, walkers.done)
    return walkers._replace(chains=chains, key=key, done=walkers.done + walkers.sweeps)


@partial(program, static_argnames="probed")
def _steps(
    model: Model,
    data: Objective,
    moments: Array | None,
    basis: Any,
    walkers: Walkers,
    theta: Array,
    sums: Array,
    rate: Array,
    count: Any,
    probed: int | None,
) -> tuple[Walkers, Array, Array]:
    """`moments` are the data's, if they do not depend on θ. `sums` gains each step's θ and gradient."""

    def moved(theta: Array, gradient: Array, rows: Rows) -> Array:
        direction = preconditioned(basis, data.free, gradient)
        # Collective modes make the likelihood stiffer than the basis knows, so never go past the optimum on this line.
        some = jax.tree.map(lambda a: a[:probed], rows)
        change = jax.jvp(lambda t: jax.vmap(data.m, (None, 0))(t, some.data), (theta,), (direction,))[1]
        shares = some.weight / some.weight.sum()
        curvature = rows.weight.sum() * shares @ (change - shares @ change) ** 2
        curvature += 2 * jnp.sum(data.ridge * direction**2)
        length = jnp.minimum(rate, gradient @ direction / jnp.maximum(curvature, jnp.finfo(theta.dtype).tiny))
        return theta + length * direction

    def step(_: Array, carry: tuple[Walkers, Array, Array]) -> tuple[Walkers, Array, Array]:
        walkers, theta, sums = carry
        walkers = _swept(model, theta, walkers)
        rows = Rows(Row(walkers.chains.x[:, -1], walkers.chains.y), walkers.weight, walkers.weight)
        observed = _observed(data, theta) if moments is None else moments
        gradient = observed - total_and_gradient(data.m, theta, rows)[1]
        gradient = jnp.where(data.free, gradient - 2 * data.ridge * theta, 0)
        following = lax.cond(rate > 0, lambda: moved(theta, gradient, rows), lambda: theta)
        return walkers, following, sums + jnp.stack([theta, gradient])

    return lax.fori_loop(0, count, step, (walkers, theta, sums))
