"""The steps of an `sml` fit that fresh chains judge, and those chains.

Every step is the minibatch solver's, on `sml_loss`. Only its optimiser varies: an optax optimiser takes minibatches,
`Preconditioned` takes all the rows, and at a rate of 0 that one measures the gradient at a fixed θ.

Persistent chains understate the error in the moments, since θ keeps moving to make up for their lag. So only fresh
chains, from random starts, can show that the model's moments match the data's.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ...engine.loops import HostLoop, Report, device_loop
from ...engine.minimise import Minimum
from ...engine.status import Status
from ...errors import InputError
from ...estimators.persistent_chains import AllRows, mean_moments
from ...fitting.problem import Problem
from ...fitting.stochastic import Minibatches, MinibatchState
from ...fitting.training import Training
from ...keywords import Keyword
from ...notes import Note, Remedy
from ...runtime.programs import program
from ...sampling.kernels import Kernel
from ...sampling.persistent import PersistentChains, advanced
from .minibatches import ChainLoss, chains_at_rows
from .preconditioner import Preconditioned

BURN_IN = 200  # the fewest sweeps of fresh chains
_STRIDE = 10  # steps between returns to the host
_BURN_IN_STRIDE = 50  # sweeps between returns to the host
# The sweeps in a step are adapted to keep the chains' autocorrelation over one stride between these bounds.
_MOST_AUTOCORRELATION = 0.2
_LEAST_AUTOCORRELATION = 0.05
_MOST_SWEEPS = 32  # times the user's setting

_advanced = program(advanced)


class Settings(NamedTuple):
    """The user's settings, which `SML` describes, with their defaults filled in and the kernel chosen."""

    chains: int
    sweeps: int
    rate: float
    kernel: Kernel


class StoppedByCallback(Exception):
    """The user's callback ended the minibatch steps, so no check is wanted."""


class Learner:
    """One fit's θ and persistent chains, which `learn` moves a window at a time.

    Attributes:
        minibatches: the steps of the user's optax optimiser, or None for preconditioned ones.
        table: the table as the loss takes it.
        fewest_sweeps, most_sweeps: the bounds on the sweeps in one step.
        steps: how many steps have moved θ.
    """

    def __init__(self, problem: Problem, settings: Settings, loop: HostLoop, minibatches: Training | None) -> None:
        self.problem = problem
        self.settings = settings
        self.loop = loop
        self.minibatches = minibatches
        self.fewest_sweeps = settings.sweeps
        self.most_sweeps = _MOST_SWEEPS * settings.sweeps
        self.steps = 0
        self.theta = problem.start
        self._basis: Any = None  # that of the latest window
        self._rng = np.random.default_rng(problem.seed)
        if minibatches is None:
            chains = chains_at_rows(problem, settings.kernel, settings.chains, self._rng)
        else:
            chains = minibatches.state.solver.loss_state
        self.chains = chains._replace(sweeps=settings.sweeps)

        source = problem.rows.source
        weight = problem.rows.sample.weight
        moments = mean_moments(problem.model, problem.cast(problem.theta), source) if problem.is_linear else None
        self.table = jax.device_put(AllRows(source, problem.cast(weight if problem.model.conditional else 1), moments))
        self._ridge_and_free = jax.device_put((problem.cast(problem.ridge / problem.table.n), problem.free))

    def learn(self, length: int, basis: Any, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Take `length` steps, and give their means of θ and of the log-likelihood's gradient.

        A preconditioned step takes the share `rate` of SML's own, in the variables of `basis`.
        """
        self._basis = basis
        if self.minibatches is None:
            end = self._run(self.chains, self.theta, length, rate * self.settings.rate)
            mean_theta = np.asarray(end.origin, float) + np.asarray(end.displacements, float) / length
        else:
            state = self.minibatches.state
            self.minibatches.state = replace(state, solver=_starting(state.solver, self.chains))
            mean_theta = self.minibatches.run_window(length)
            if self.minibatches.is_stopped:
                raise StoppedByCallback
            end = self.minibatches.state.solver
        self.steps += length
        self.theta = end.theta
        self.chains, mean_gradient = self._ending(end, length)
        return mean_theta, mean_gradient

    def measure(self, chains: PersistentChains, theta: np.ndarray, length: int) -> tuple[PersistentChains, np.ndarray]:
        """The chains after `length` steps at a fixed θ, and their mean of the log-likelihood's gradient."""
        return self._ending(self._run(chains, theta, length, rate=0), length)

    def _run(self, chains: PersistentChains, theta: Any, length: int, rate: float) -> MinibatchState:
        """Take `length` steps on all the rows. Every rate takes the latest basis, and so the same compiled program."""
        problem = self.problem
        loss = ChainLoss(problem.model, is_tuning=rate > 0)
        optimizer = Preconditioned(self._basis, problem.cast(rate), problem.cast(problem.table.n))
        ridge, free = self._ridge_and_free
        solver = Minibatches(problem.model, loss, self.table, None, ridge, free, self._key(), optimizer, None)

        def take_stride(state: MinibatchState, last_step: int) -> MinibatchState:
            end = _take_steps(solver, state, last_step)
            if rate == 0 or last_step % _STRIDE:
                return end
            sweeps = self._sweeps_needed(state.loss_state, end.loss_state)
            return end._replace(loss_state=end.loss_state._replace(sweeps=np.int32(sweeps)))

        def report(state: MinibatchState) -> Report:
            if rate == 0:
                return Report(f"sml, step {self.steps}, checking on fresh chains")
            return Report(f"sml, step {self.steps + int(state.steps)}")

        start = _starting(solver.init(problem.cast(theta)), chains)
        return self.loop.drive(take_stride, start, length, report, _STRIDE)

    def _ending(self, end: MinibatchState, length: int) -> tuple[PersistentChains, np.ndarray]:
        """The chains after a window, and its mean gradient of the log-likelihood of the whole table."""
        mean_gradient = -self.problem.table.n * np.asarray(end.gradient_sum, float) / length
        if not (end.running and np.isfinite(mean_gradient).all()):
            raise InputError(f"The parameters became NaN or infinite by step {self.steps}. Lower SML's rate.")
        return end.loss_state._replace(sweeps=int(end.loss_state.sweeps)), mean_gradient

    def _sweeps_needed(self, earlier: PersistentChains, chains: PersistentChains) -> int:
        """The sweeps for the next steps: more if the chains still resemble their `earlier` states, fewer if not."""
        before = np.asarray(earlier.rungs)[:, -1]
        now = np.asarray(chains.rungs)[:, -1]
        sweeps = int(chains.sweeps)
        period = self.table.chain_weights.size  # chains so far apart share y
        if len(now) < 2 * period:
            return sweeps
        distance_to_itself = np.mean(before != now)
        distance_to_another = np.mean(before != np.roll(now, period, axis=0))
        autocorrelation = 1 - distance_to_itself / distance_to_another if distance_to_another else 0
        if autocorrelation > _MOST_AUTOCORRELATION:
            sweeps *= 2
        elif autocorrelation < _LEAST_AUTOCORRELATION:
            sweeps //= 2
        return max(min(sweeps, self.most_sweeps), self.fewest_sweeps)

    def fresh_chains(self, theta: np.ndarray, burn_in: int, sweeps: int, betas: Any = None) -> PersistentChains:
        """Chains from random states, burned in at θ, for steps of so many `sweeps`. Tempered ones are fewer."""
        problem = self.problem
        kernel = self.settings.kernel
        count = self.settings.chains if betas is None else max(self.settings.chains // 4, 1)
        at_rows = chains_at_rows(problem, kernel, count, self._rng)
        states = problem.cast(self._rng.integers(0, problem.model.sizes, at_rows.x.shape))
        chains = PersistentChains.at(states, at_rows.y, kernel, betas)._replace(sweeps=sweeps)
        return self.burn_in(chains, theta, burn_in)

    def burn_in(self, chains: PersistentChains, theta: np.ndarray, sweeps: int) -> PersistentChains:
        """The chains after so many sweeps at θ, during which their kernel tunes itself."""
        strides = math.ceil(sweeps / _BURN_IN_STRIDE)
        for length in np.diff(np.linspace(0, sweeps, strides + 1).astype(int)).tolist():
            self.loop.progress.update(f"sml, step {self.steps}, running fresh chains")
            chains = jax.block_until_ready(self.swept(chains, theta, length, is_tuning=True))
        return chains

    def swept(self, chains: PersistentChains, theta: np.ndarray, sweeps: int, is_tuning: bool) -> PersistentChains:
        """The chains after so many sweeps at θ."""
        theta = self.problem.cast(theta)
        moved = _advanced(self.problem.model, theta, self._key(), chains._replace(sweeps=None), sweeps, is_tuning)
        return moved._replace(sweeps=chains.sweeps)

    def _key(self) -> jax.Array:
        return jax.random.key(self._rng.integers(2**31))

    def stop_checkpoints(self) -> None:
        """Keep what follows out of the checkpoint, since a longer run that resumed from it would not do the same."""
        self.loop = HostLoop(self.loop.progress)

    def minimum(self, theta: np.ndarray, distance: float, tol: float, has_converged: bool) -> Minimum:
        """The record of a fit that ends at θ. The likelihood's value and exact gradient are unknown."""
        problem = self.problem
        zeros = np.zeros(problem.model.size)
        return Minimum(
            theta=np.where(problem.free, theta, problem.theta),
            value=math.nan,
            gradient=zeros,
            direction=zeros,
            decrement=distance * math.sqrt(problem.free.sum()),
            status=Status.CONVERGED if has_converged else Status.MAX_STEPS,
            runaway=False,
            hessian=None,
            optimizer="sml" if self.minibatches is None else "optax",
            steps=self.steps,
            evaluations=self.steps,
            tol=tol,
        )

    def unfinished_note(self, furthest: str = "") -> Note:
        """The note of a fit that ran out of steps. `furthest` lists the parameters furthest from the optimum."""
        where = f", least so in {furthest}" if furthest else ""
        remedy = Remedy("Raise {}, or SML's chains or sweeps.", Keyword("max_steps"))
        return Note(f"Not converged after {self.steps} steps{where}. No standard errors are given.", remedy)


def _starting(state: MinibatchState, chains: PersistentChains) -> MinibatchState:
    """The solver's state at the start of a window with these chains."""
    chains = chains._replace(sweeps=np.int32(chains.sweeps))
    return state._replace(loss_state=chains, gradient_sum=np.zeros(state.theta.shape, state.theta.dtype))


@program
def _take_steps(solver: Minibatches, state: MinibatchState, last_step: int) -> MinibatchState:
    return device_loop(solver.step, state, last_step)
