"""The training of `sml`: windows of stochastic gradient steps, and checks of their average θ by fresh chains.

The steps are preconditioned ones on all the rows (`persistent.py`), or an optax optimiser's (`minibatches.py`).

Persistent chains understate the error in the moments, since θ keeps moving to make up for their lag. So only fresh
chains, from random starts, can show that the model's moments match the data's.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...engine.loops import HostLoop
from ...engine.minimise import Minimum
from ...engine.status import Status
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.stochastic import windows
from ...fitting.training import Training as MinibatchTraining
from ...keywords import Keyword
from ...limits import limits
from ...notes import Note, Remedy
from ...sampling.kernels import Kernel
from ...sampling.query import Query
from ...sampling.runs import Draws, plain_draws, tempered_draws
from .basis import natural_variables
from .mismatch import Mismatch, MomentByMoment
from .persistent import Learner, Sampler, Window

BURN_IN = 200  # the fewest sweeps of fresh chains
_TEMPERED_BURN_IN_FACTOR = 4
_FIRST_WINDOW = 100  # steps


class Settings(NamedTuple):
    """The user's settings, which `SML` describes, with their defaults filled in and the kernel chosen."""

    chains: int
    sweeps: int
    rate: float
    kernel: Kernel


class StoppedByCallback(Exception):
    """The user's callback ended the minibatch steps, so no check is wanted."""


class Check(NamedTuple):
    """What fresh chains showed at θ.

    Attributes:
        mismatch: how far their moments were from the data's.
        sampler: those chains, which can go on to give further draws at θ.
        mixing_fault: how the chains failed to mix, in words, if they did.
        is_conclusive: whether more steps are needless, because the moments match, or useless, because no chains mix.
    """

    theta: np.ndarray
    mismatch: Mismatch
    sampler: Sampler
    mixing_fault: str = ""
    is_conclusive: bool = False


class Training:
    """The schedule of one fit's steps and checks.

    Attributes:
        minibatches: the optax steps that take the place of preconditioned ones, if any do.
        tol: the mismatch that is allowed, in standard errors.
        whitening: the variables for steps that are nearly Newton's, if any are known. A caller may supply better ones.
        has_one_optimum: whether the table shows that the likelihood has one finite maximum.
    """

    default_tol = 0.5
    default_max_steps = 51_100  # nine windows
    # The bounds on the sweeps in a step, as multiples of the user's setting.
    fewest_sweeps = 1
    most_sweeps = 32

    def __init__(
        self,
        settings: Settings,
        problem: Problem,
        options: Options,
        loop: HostLoop,
        minibatches: MinibatchTraining | None = None,
    ) -> None:
        self.minibatches = minibatches
        self.settings = settings
        self.problem = problem
        self.options = options
        self.loop = loop
        self.tol = options.tol or self.default_tol
        self.max_steps = self.default_max_steps if options.max_steps is None else max(options.max_steps, 1)
        self.learner = Learner(
            problem,
            settings.kernel,
            chain_count=settings.chains,
            fewest_sweeps=self.fewest_sweeps * settings.sweeps,
            most_sweeps=self.most_sweeps * settings.sweeps,
            loop=loop,
        )
        self.measure_mismatch = MomentByMoment(problem)
        self.whitening, self.has_one_optimum = natural_variables(problem, self.learner.constant_moments)

    def checks(self, theta: np.ndarray) -> Iterator[Check]:
        """Take steps from θ in growing windows, and yield a check after each window that may have reached the optimum.

        The last window is always checked. The caller stops when a check satisfies it.
        """
        sampler = self.learner.new_sampler(self.learner.fewest_sweeps, at_data=True)
        lengths = self.window_lengths()
        earlier_checks = 0
        for number, length in enumerate(lengths, 1):
            window = self.take_window(sampler, theta, length)
            sampler = window.sampler
            theta = window.last_theta
            if self.is_too_early_to_check(window) and not self.mixes_slowly(sampler):
                if number < len(lengths):
                    continue
                # A longer run would skip this check, so a checkpoint that it resumes from must not hold it.
                self.learner.loop = HostLoop(self.loop.progress)
            check = self.check_moments(window.mean_theta, sampler.sweeps, length, sampler.chains.betas)
            check, sampler = self.check_mixing(check, sampler, earlier_checks)
            earlier_checks += 1
            yield check

    def take_window(self, sampler: Sampler, theta: np.ndarray, length: int) -> Window:
        """Take `length` steps from θ. After minibatch steps, the sampler gives the gradient at their average."""
        if self.minibatches is None:
            return self.learner.run(sampler, theta, self.step_basis(theta), self.rate(length), length)
        average = self.minibatches.run_window(length)
        if self.minibatches.is_stopped:
            raise StoppedByCallback
        self.learner.steps = int(self.minibatches.state.steps)
        sampler = self.learner.burn_in(sampler, average, BURN_IN)
        window = self.learner.run(sampler, average, self.step_basis(average), 0, math.ceil(length / 2))
        return window._replace(mean_theta=average)

    def window_lengths(self) -> list[int]:
        """The number of steps in each window."""
        return list(windows(_FIRST_WINDOW, self.max_steps))

    def rate(self, length: int) -> float:
        """The learning rate in a window of this length.

        Noise in θ biases the moments, so the rate falls as the windows grow. It falls faster in whitened variables,
        where few steps are needed.
        """
        decay = math.sqrt(400 / length) if self.whitening is None else 75 / length
        return self.settings.rate * min(1, decay)

    def basis(self, theta: Any) -> Any:
        """The preconditioner's variables near θ, in which the mismatch is measured."""
        return self.problem.basis(self.problem.cast(theta))

    def step_basis(self, theta: Any) -> Any:
        """The variables in which steps are taken near θ."""
        return self.whitening or self.basis(theta)

    def persistent_distance(self, window: Window) -> float:
        """The mismatch of the persistent chains over a window. That of fresh chains would be no smaller."""
        return self.measure_mismatch(window.mean_theta, [window.mean_gradient], self.basis(window.mean_theta)).distance

    def is_too_early_to_check(self, window: Window) -> bool:
        return self.persistent_distance(window) > self.tol

    def mixes_slowly(self, sampler: Sampler) -> bool:
        """Whether plain chains need so many sweeps that tempering may be better."""
        return not sampler.is_tempered and sampler.sweeps >= self.learner.most_sweeps

    def check_moments(self, theta: np.ndarray, sweeps: int, length: int, betas: Any = None) -> Check:
        """Run fresh chains at θ for `length` steps of so many `sweeps`, and compare their moments with the data's."""
        basis = self.basis(theta)
        burn_in = max(BURN_IN, sweeps * length // 4)
        if betas is not None:
            burn_in *= _TEMPERED_BURN_IN_FACTOR
        sampler = self.learner.burn_in(self.learner.new_sampler(sweeps, betas), theta, burn_in)
        window = self.learner.run(sampler, theta, self.whitening or basis, rate=0, length=length)
        return Check(theta, self.measure_mismatch(theta, [window.mean_gradient], basis), window.sampler)

    def check_mixing(self, check: Check, sampler: Sampler, earlier_checks: int) -> tuple[Check, Sampler]:
        """Complete a check by testing whether chains mix at its θ. Also give the persistent chains to go on with."""
        is_matched = check.mismatch.is_within(self.tol)
        if not (is_matched or earlier_checks or self.mixes_slowly(sampler)):
            return check, sampler  # the first check usually fails only because its window was short
        plain_fault = ""
        if not sampler.is_tempered:
            plain_fault = self._diagnostic_draws(plain_draws, check.theta, pairs=32, sweeps=2000).fault
            if not plain_fault:
                return check._replace(is_conclusive=is_matched), sampler
        tempered = self._diagnostic_draws(tempered_draws, check.theta, pairs=8, sweeps=500)
        if tempered.fault:
            gives_up = is_matched or earlier_checks >= limits().sml_checks
            return check._replace(mixing_fault=tempered.fault, is_conclusive=gives_up), sampler
        if sampler.is_tempered:
            retuned = sampler._replace(chains=sampler.chains._replace(betas=tempered.betas))
            return check._replace(is_conclusive=is_matched), retuned
        # Plain chains cannot weigh the modes, so even a match proves nothing. Go on with tempered ones.
        sampler = self.learner.new_sampler(self.settings.sweeps, tempered.betas)
        sampler = self.learner.burn_in(sampler, check.theta, _TEMPERED_BURN_IN_FACTOR * BURN_IN)
        return check._replace(mixing_fault=plain_fault), sampler

    def _diagnostic_draws(self, draw: Callable[..., Draws], theta: np.ndarray, pairs: int, sweeps: int) -> Draws:
        """Run pairs of chains at θ, some of them from extreme states, only for their diagnostics of mixing."""
        model = self.problem.model
        seed = self.options.seed
        y = self.problem.rows.sample.data.y
        if y is not None:
            y = np.random.default_rng(seed).choice(y, pairs)
        nothing_clamped = np.full((pairs, len(model.sizes)), -1)
        query = Query(model, self.problem.cast(theta), nothing_clamped, y, False, given_kernel=self.settings.kernel)
        return draw(query, np.arange(pairs), sweeps * self.settings.sweeps, 1, 1, seed)

    def minimum(self, check: Check, has_converged: bool) -> Minimum:
        """The record of a fit that ends at the check's θ. The likelihood's value and exact gradient are unknown."""
        problem = self.problem
        zeros = np.zeros(problem.model.size)
        return Minimum(
            theta=np.where(problem.free, check.theta, problem.theta),
            value=math.nan,
            gradient=zeros,
            direction=zeros,
            decrement=check.mismatch.distance * math.sqrt(problem.free.sum()),
            status=Status.CONVERGED if has_converged else Status.MAX_STEPS,
            runaway=False,
            hessian=None,
            optimizer="sml" if self.minibatches is None else "optax",
            steps=self.learner.steps,
            evaluations=self.learner.steps,
            tol=self.tol,
        )


def unfinished_note(steps: int, furthest: str = "") -> Note:
    """The note of a fit that ran out of steps. `furthest` lists the parameters that are furthest from the optimum."""
    where = f", least so in {furthest}" if furthest else ""
    remedy = Remedy("Raise {}, or SML's chains or sweeps.", Keyword("max_steps"))
    return Note(f"Not converged after {steps} steps{where}. No standard errors are given.", remedy)
