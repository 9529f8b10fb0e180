"""`sml`'s search for the likelihood's maximum: windows of steps, and checks of their average θ by fresh chains."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...engine.minimise import Minimum
from ...fitting.options import Options
from ...fitting.stochastic import windows
from ...limits import limits
from ...sampling.persistent import PersistentChains
from ...sampling.query import Query
from ...sampling.runs import Draws, plain_draws, tempered_draws
from .learner import BURN_IN, Learner
from .mismatch import Mismatch, MomentByMoment
from .preconditioner import natural_variables

_TOL = 0.5
_MAX_STEPS = 51_100  # nine windows
_FIRST_WINDOW = 100  # steps
_TEMPERED_BURN_IN_FACTOR = 4


class Check(NamedTuple):
    """What fresh chains showed at θ.

    Attributes:
        mismatch: how far their moments were from the data's.
        chains: those chains, which can go on to give further draws at θ.
        mixing_fault: how the chains failed to mix, in words, if they did.
        is_conclusive: whether more steps are needless, because the moments match, or useless, because no chains mix.
    """

    theta: np.ndarray
    mismatch: Mismatch
    chains: PersistentChains
    mixing_fault: str = ""
    is_conclusive: bool = False


class Search:
    """The schedule of one fit's steps and checks.

    Attributes:
        tol: the mismatch that is allowed, in standard errors.
        whitening: the variables for steps that are nearly Newton's, if any are known. A caller may supply better ones.
        has_one_optimum: whether the table shows that the likelihood has one finite maximum.
    """

    def __init__(self, learner: Learner, options: Options) -> None:
        self.learner = learner
        self.problem = learner.problem
        self.options = options
        self.tol = options.tol or _TOL
        self.max_steps = _MAX_STEPS if options.max_steps is None else max(options.max_steps, 1)
        self.whitening, self.has_one_optimum = natural_variables(self.problem, learner.table.moments)
        self._measure_mismatch = MomentByMoment(self.problem)

    def checks(self) -> Iterator[Check]:
        """Take steps in growing windows, and yield a check after each window that may have reached the optimum.

        The last window is always checked. The caller stops when a check satisfies it.
        """
        learner = self.learner
        earlier_checks = 0
        for length in windows(_FIRST_WINDOW, self.max_steps):
            # Noise in θ biases the moments, so the rate falls. It may fall faster in whitened variables.
            rate = min(1, math.sqrt(400 / length) if self.whitening is None else 75 / length)
            theta, gradient = learner.learn(length, self.whitening or self._basis(learner.theta), rate)
            basis = self._basis(theta)
            # The mismatch of fresh chains would be no smaller than that of the persistent ones.
            if self._measure_mismatch(theta, [gradient], basis).distance > self.tol and not self._mixes_slowly():
                if learner.steps < self.max_steps:
                    continue
                learner.stop_checkpoints()
            chains, gradient = learner.measure(self._fresh_chains(theta, length), theta, length)
            check = Check(theta, self._measure_mismatch(theta, [gradient], basis), chains)
            yield self._with_mixing_checked(check, earlier_checks)
            earlier_checks += 1

    def minimum(self, check: Check, has_converged: bool) -> Minimum:
        """The record of a fit that ends at the check's θ."""
        return self.learner.minimum(check.theta, check.mismatch.distance, self.tol, has_converged)

    def _basis(self, theta: Any) -> Any:
        """The preconditioner's variables near θ, in which the mismatch is measured."""
        return self.problem.basis(self.problem.cast(theta))

    def _mixes_slowly(self) -> bool:
        """Whether plain chains need so many sweeps that tempering may be better."""
        return self.learner.chains.betas is None and self.learner.chains.sweeps >= self.learner.most_sweeps

    def _fresh_chains(self, theta: np.ndarray, length: int) -> PersistentChains:
        """Fresh chains like the persistent ones, burned in for a quarter of a window of this length."""
        persistent = self.learner.chains
        burn_in = max(BURN_IN, persistent.sweeps * length // 4)
        if persistent.betas is not None:
            burn_in *= _TEMPERED_BURN_IN_FACTOR
        return self.learner.fresh_chains(theta, burn_in, persistent.sweeps, persistent.betas)

    def _with_mixing_checked(self, check: Check, earlier_checks: int) -> Check:
        """Complete a check by testing whether chains mix at its θ. Temper the persistent ones if only that mixes."""
        learner = self.learner
        is_matched = check.mismatch.is_within(self.tol)
        if not (is_matched or earlier_checks or self._mixes_slowly()):
            return check  # the first check usually fails only because its window was short
        plain_fault = ""
        if learner.chains.betas is None:
            plain_fault = self._diagnostic_draws(plain_draws, check.theta, pairs=32, sweeps=2000).fault
            if not plain_fault:
                return check._replace(is_conclusive=is_matched)
        tempered = self._diagnostic_draws(tempered_draws, check.theta, pairs=8, sweeps=500)
        if tempered.fault:
            gives_up = is_matched or earlier_checks >= limits().sml_checks
            return check._replace(mixing_fault=tempered.fault, is_conclusive=gives_up)
        if not plain_fault:
            learner.chains = learner.chains._replace(betas=tempered.betas)
            return check._replace(is_conclusive=is_matched)
        # Plain chains cannot weigh the modes, so even a match proves nothing. Go on with tempered ones.
        burn_in = _TEMPERED_BURN_IN_FACTOR * BURN_IN
        learner.chains = learner.fresh_chains(check.theta, burn_in, learner.settings.sweeps, tempered.betas)
        return check._replace(mixing_fault=plain_fault)

    def _diagnostic_draws(self, draw: Callable[..., Draws], theta: np.ndarray, pairs: int, sweeps: int) -> Draws:
        """Run pairs of chains at θ, some of them from extreme states, only for their diagnostics of mixing."""
        model = self.problem.model
        settings = self.learner.settings
        seed = self.options.seed
        y = self.problem.rows.sample.data.y
        if y is not None:
            y = np.random.default_rng(seed).choice(y, pairs)
        nothing_clamped = np.full((pairs, len(model.sizes)), -1)
        query = Query(model, self.problem.cast(theta), nothing_clamped, y, False, given_kernel=settings.kernel)
        return draw(query, np.arange(pairs), sweeps * settings.sweeps, 1, 1, seed)
