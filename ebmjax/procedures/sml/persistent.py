"""The chains of `sml`'s checks, and its preconditioned steps on all the rows.

A step follows the gradient of `sml_loss`, summed over the table. The rows' and the chains' parts are taken apart, since
the rows' part is constant for an energy that is linear in θ.
"""

import math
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
from ...engine.solvers.base import preconditioned
from ...errors import InputError
from ...estimators.row import Row
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.problem import Problem
from ...limits import limits
from ...models import Model
from ...runtime.programs import program
from ...sampling.chains import Chains, advance
from ...sampling.kernels import Kernel

_STRIDE = 10  # steps between returns to the host
_BURN_IN_STRIDE = 50  # sweeps between returns to the host
_CURVATURE_CHAINS = 128  # how many chains of a large model give the curvature along a step
# The sweeps in a step are adapted to keep the chains' autocorrelation over one stride between these bounds.
_MOST_AUTOCORRELATION = 0.2
_LEAST_AUTOCORRELATION = 0.05
# How many states are drawn for H and J.
_FEWEST_DRAWS = 2**15
_MOST_DRAWS = 2**18
_MOST_DRAWN_CELLS = 2**27
_DRAWS_PER_ROW = 4
_DRAWS_PER_ROW_WITH_Y = 64


class Sampler(NamedTuple):
    """A set of chains, with all that is needed to advance them.

    Attributes:
        weight: each chain's weight. The weights sum to the table's.
        done: how many sweeps were made. Only its parity matters, since tempering alternates its swaps.
        sweeps: how many sweeps make one step.
    """

    chains: Chains
    weight: Any
    key: Array
    done: Any
    sweeps: Any

    @property
    def is_tempered(self) -> bool:
        return self.chains.betas is not None


class Window(NamedTuple):
    """A run of steps: the chains and θ at its end, and its means of θ and of the log-likelihood's gradient."""

    sampler: Sampler
    last_theta: Any
    mean_theta: np.ndarray
    mean_gradient: np.ndarray


class _WindowState(NamedTuple):
    """A window that is under way. `sums` [2, P] holds the sums of θ and of the gradient over its `steps`."""

    sampler: Sampler
    theta: Any
    sums: Any
    learning_steps: int  # those that moved θ, in this window and the earlier ones
    steps: int

    @property
    def running(self) -> bool:
        """Always True, since a window runs to its full length."""
        return True


class Learner:
    """Stochastic gradient ascent on the likelihood, whose gradient is the data's moments less those of the chains.

    Without y, the chains have equal weights. With y, each distinct row has the same number of chains, which share its
    weight.

    Attributes:
        fewest_sweeps, most_sweeps: the bounds on the sweeps in one step.
        data: the objective −E on the table's rows, whose gradient is the data's moments.
        constant_moments: those moments, if they do not depend on θ, and otherwise None.
        steps: how many steps have moved θ.
    """

    def __init__(
        self, problem: Problem, kernel: Kernel, chain_count: int, fewest_sweeps: int, most_sweeps: int, loop: HostLoop
    ) -> None:
        self.problem = problem
        self.kernel = kernel
        self.chain_count = chain_count
        self.fewest_sweeps = fewest_sweeps
        self.most_sweeps = most_sweeps
        self.loop = loop
        self.steps = 0
        energy = Partial(minus_energy, problem.model)
        self.data = jax.device_put(Objective(energy, problem.rows.source, problem.cast(problem.ridge), problem.free))
        self._rng = np.random.default_rng(problem.seed)
        self.constant_moments = _data_moments(self.data, problem.cast(problem.theta)) if problem.is_linear else None
        self._curvature_chains = _CURVATURE_CHAINS if problem.model.size > limits().covariance_parameters else None

    def new_sampler(self, sweeps: int, betas: Any = None, at_data: bool = False) -> Sampler:
        """New chains, at random states or at rows of the table. With `betas` they are tempered, and fewer."""
        problem = self.problem
        count = self.chain_count if betas is None else max(self.chain_count // 4, 1)
        x, y, *_ = problem.rows.sample.data
        weight = problem.rows.sample.weight.astype(float)
        if y is None:
            rows = self._rng.choice(len(x), count, p=weight / weight.sum())
            weight = np.full(count, weight.sum() / count)
        else:
            rows = np.tile(np.arange(len(x)), math.ceil(count / len(x)))
            y = y[rows]
            weight = weight[rows] * len(x) / len(rows)
        starts = x[rows] if at_data else self._rng.integers(0, problem.model.sizes, x[rows].shape)
        rungs = 1 if betas is None else len(betas)
        chains = Chains.at(problem.cast(starts), y, None, rungs, self.kernel)._replace(betas=betas)
        return Sampler(chains, problem.cast(weight), jax.random.key(self._rng.integers(2**31)), 0, sweeps)

    def run(self, sampler: Sampler, theta: Any, basis: Any, rate: float, length: int) -> Window:
        """Take `length` steps from θ in the variables of `basis`. At a rate of 0, only the chains move."""
        problem = self.problem
        is_learning = rate > 0

        def take_stride(state: _WindowState, last_step: int) -> _WindowState:
            count = last_step - state.steps
            sampler, theta, sums = _take_steps(
                problem.model,
                self.data,
                self.constant_moments,
                basis,
                (state.sampler, state.theta, state.sums),
                problem.cast(rate),
                count,
                self._curvature_chains,
            )
            sampler = sampler._replace(done=int(sampler.done) % 2, sweeps=int(sampler.sweeps))
            if is_learning and count == _STRIDE:
                sampler = sampler._replace(sweeps=self._sweeps_needed(state.sampler, sampler))
            learning_steps = state.learning_steps + count if is_learning else state.learning_steps
            return _WindowState(sampler, theta, sums, learning_steps, last_step)

        def report(state: _WindowState) -> Report:
            text = f"sml, step {state.learning_steps}"
            return Report(text if is_learning else f"{text}, checking on fresh chains")

        start = _WindowState(sampler, problem.cast(theta), problem.cast(np.zeros((2, len(theta)))), self.steps, 0)
        end = self.loop.drive(take_stride, start, length, report, _STRIDE)
        self.steps = end.learning_steps
        means = np.asarray(end.sums, float) / length
        if not np.isfinite(means).all():
            raise InputError(f"The parameters became NaN or infinite by step {self.steps}. Lower SML's rate.")
        return Window(end.sampler, end.theta, *means)

    def _sweeps_needed(self, earlier: Sampler, sampler: Sampler) -> int:
        """The sweeps for the next steps: more if the chains still resemble their `earlier` states, fewer if not."""
        before = np.asarray(earlier.chains.x)[:, -1]
        now = np.asarray(sampler.chains.x)[:, -1]
        period = 1 if sampler.chains.y is None else len(self.problem.rows.sample.weight)  # chains so far apart share y
        if len(now) < 2 * period:
            return sampler.sweeps
        distance_to_itself = np.mean(before != now)
        distance_to_another = np.mean(before != np.roll(now, period, axis=0))
        autocorrelation = 1 - distance_to_itself / distance_to_another if distance_to_another else 0
        sweeps = sampler.sweeps
        if autocorrelation > _MOST_AUTOCORRELATION:
            sweeps *= 2
        elif autocorrelation < _LEAST_AUTOCORRELATION:
            sweeps //= 2
        return max(min(sweeps, self.most_sweeps), self.fewest_sweeps)

    def draws(self, sampler: Sampler, theta: np.ndarray) -> np.ndarray:
        """States drawn at θ, for H and J. They are [K, D], or [rows, K, D] for a model with y."""
        problem = self.problem
        chain_count, _, sites = sampler.chains.x.shape
        rows = len(problem.rows.sample.weight)
        if problem.model.conditional:
            wanted = max(_DRAWS_PER_ROW_WITH_Y * rows, _FEWEST_DRAWS)
        else:
            wanted = int(np.clip(_DRAWS_PER_ROW * problem.table.n, _FEWEST_DRAWS, _MOST_DRAWS))
        wanted = min(wanted, _MOST_DRAWN_CELLS // sites)
        sampler = sampler._replace(sweeps=3 * sampler.sweeps)  # thinning, so that the draws are nearly independent
        rounds = []
        for _ in range(math.ceil(wanted / chain_count)):
            sampler = _sweep(problem.model, problem.cast(theta), sampler, False)
            rounds.append(np.asarray(sampler.chains.x, problem.rows.sample.data.x.dtype)[:, -1])
        states = np.concatenate(rounds)
        return states.reshape(-1, rows, sites).swapaxes(0, 1) if problem.model.conditional else states

    def burn_in(self, sampler: Sampler, theta: np.ndarray, sweeps: int) -> Sampler:
        """The chains after so many sweeps at θ, during which their kernel tunes itself."""
        theta = self.problem.cast(theta)
        strides = math.ceil(sweeps / _BURN_IN_STRIDE)
        for length in np.diff(np.linspace(0, sweeps, strides + 1).astype(int)).tolist():
            self.loop.progress.update(f"sml, step {self.steps}, running fresh chains")
            swept = _sweep(self.problem.model, theta, sampler._replace(sweeps=length), True)
            sampler = swept._replace(done=int(swept.done) % 2, sweeps=sampler.sweeps)
        return sampler


@program
def _data_moments(data: Objective, theta: Array) -> Array:
    """The weighted sum of −∇E over the table's rows."""
    return total_and_gradient(data.m, theta, data.rows)[1]


@program
def _sweep(model: Model, theta: Array, sampler: Sampler, is_tuning: Any) -> Sampler:
    """The chains after the sweeps of one step. Unless their kernel `is_tuning`, they leave the model invariant."""
    next_key, key = jax.random.split(sampler.key)
    chains = advance(model, theta, key, sampler.chains, sampler.sweeps, sampler.done, is_tuning * sampler.sweeps)
    chains = chains.pooled()
    return sampler._replace(chains=chains, key=next_key, done=sampler.done + sampler.sweeps)


@partial(program, static_argnames="curvature_chains")
def _take_steps(
    model: Model,
    data: Objective,
    constant_moments: Array | None,
    basis: Any,
    start: tuple[Sampler, Array, Array],
    rate: Array,
    count: Any,
    curvature_chains: int | None,
) -> tuple[Sampler, Array, Array]:
    """Take `count` steps. `start` and the result hold the chains, θ, and the running sums of θ and of the gradient.

    Args:
        constant_moments: the data's moments, if they do not depend on θ.
        curvature_chains: how many of the chains give the curvature along a step, or None for all.
    """

    def next_theta(theta: Array, gradient: Array, draws: Rows) -> Array:
        direction = preconditioned(basis, data.free, gradient)
        # Collective modes make the likelihood stiffer than the basis knows, so never go past the optimum on this line.
        subset = jax.tree.map(lambda array: array[:curvature_chains], draws)
        slopes = jax.jvp(lambda point: jax.vmap(data.m, (None, 0))(point, subset.data), (theta,), (direction,))[1]
        shares = subset.weight / subset.weight.sum()
        curvature = draws.weight.sum() * shares @ (slopes - shares @ slopes) ** 2
        curvature += 2 * jnp.sum(data.ridge * direction**2)
        length = jnp.minimum(rate, gradient @ direction / jnp.maximum(curvature, jnp.finfo(theta.dtype).tiny))
        return theta + length * direction

    def step(_: Array, carry: tuple[Sampler, Array, Array]) -> tuple[Sampler, Array, Array]:
        sampler, theta, sums = carry
        sampler = _sweep(model, theta, sampler, rate > 0)
        draws = Rows(Row(sampler.chains.x[:, -1], sampler.chains.y), sampler.weight, sampler.weight)
        moments = _data_moments(data, theta) if constant_moments is None else constant_moments
        gradient = moments - total_and_gradient(data.m, theta, draws)[1]
        gradient = jnp.where(data.free, gradient - 2 * data.ridge * theta, 0)
        following = lax.cond(rate > 0, lambda: next_theta(theta, gradient, draws), lambda: theta)
        return sampler, following, sums + jnp.stack([theta, gradient])

    return lax.fori_loop(0, count, step, start)
