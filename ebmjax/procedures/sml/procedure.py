"""`sml`: stochastic maximum likelihood, with persistent chains and averaged iterates."""

from dataclasses import KW_ONLY, dataclass, replace

from ...engine.loops import HostLoop
from ...errors import InputError
from ...estimators.persistent_chains import check_restart
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Procedure, Traits
from ...fitting.training import Training, is_trained_without_checks
from ...keywords import Keyword
from ...limits import limits
from ...sampling.kernels import Kernel, check_kernel, choose_kernel, with_one_hot_moves
from ...sampling.query import check_counts
from .generative import generative_estimate
from .learner import Learner, Settings, StoppedByCallback
from .maximum import maximum_likelihood_estimate
from .minibatches import ChainLoss, minibatch_training
from .one_row import one_row_estimate

_CHAINS = 1024
_MINIBATCH_CHAINS = 256
_MINIBATCH_SWEEPS = 2
_RESTART = 0.02


@dataclass(frozen=True)
class SML(Procedure):
    """Stochastic maximum likelihood. `fit(…, "sml")` uses the defaults.

    Each step moves persistent chains, and follows the gradient of `sml_loss`: the difference of the data's and the
    chains' moments. The steps are preconditioned ones on all the rows. They are an optax optimiser's on minibatches,
    by default Adam's, if the energy is a neural network or `fit` has an `optimizer`, a `batch_size`, `validation` or a
    `callback`.

    A network, or a fit with `validation`, seeks no maximum and has no errors. Any other fit averages its iterates over
    growing windows, and fresh chains from random starts judge that average. Once they match the data's moments, they
    give a last Newton step. The fit has converged when that leaves each parameter within `tol` (by default 0.5)
    standard errors of the likelihood's maximum. Chains that do not mix are tempered. The errors come from sampled
    moments, and include the chains' noise.

    With over 15,000 parameters and fewer rows, as for a sequence family, it gives a model to sample from and no errors.
    `tol` is then 1 by default.

    One image or network takes Newton steps instead, with 32 chains that start at it and a `tol` of 0.15.

    Args:
        chains: by default 1,024, and 256 for minibatch steps. With y, each distinct row has chains of its own.
        sweeps: the kernel's sweeps in a step: by default 2 for minibatch steps. Other steps make at least 1, and more
            while the chains mix slowly.
        rate: the largest share of a Newton step that a preconditioned step takes.
        kernel: one of `ebmjax.kernels`. By default it is chosen by its cost.
        restart: each chain's probability of starting again at a row, in each minibatch step. By default 0.02, or 0 if
            the fit seeks the maximum.
    """

    chains: int | None = None
    sweeps: int | None = None
    rate: float = 0.1
    _: KW_ONLY
    kernel: Kernel | None = None
    restart: float | None = None
    name = "sml"

    def __post_init__(self) -> None:
        counts = {"chains": self.chains, "sweeps": self.sweeps}
        check_counts(**{name: count for name, count in counts.items() if count is not None})
        if not 0 < self.rate <= 1:
            raise InputError(f"rate is a fraction of a Newton step, above 0 and at most 1; got {self.rate!r}.")
        check_kernel(self.kernel)
        if self.restart is not None:
            check_restart(self.restart)

    @property
    def traits(self) -> Traits:
        settings = {"estimator": self.name} | ({} if self.kernel is None else {"kernel": self.kernel.name})
        return Traits(settings, is_likelihood=True, shares_rows=False, takes_minibatches=True, draws_one_row=True)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        if problem.table.is_one_row:
            return one_row_estimate(problem, options, loop, self.kernel, self.chains, self.sweeps)
        _check_options(options)
        problem = replace(problem.in_memory("sml"), grouped=False)
        y = problem.rows.sample.data.y
        kernel = choose_kernel(problem.model, self.kernel, None if y is None else y[0])
        if is_trained_without_checks(problem, options):
            if self.kernel is None:  # No check would find chains that are stuck in their answers, and temper them.
                kernel = with_one_hot_moves(kernel, problem.rows.sample.data.x, problem.model.sizes)
            return self._minibatches(problem, options, loop, kernel, _RESTART).estimate()
        return self._checked_estimate(problem, options, loop, kernel)

    def _checked_estimate(self, problem: Problem, options: Options, loop: HostLoop, kernel: Kernel) -> Estimate:
        """A fit whose steps go on until fresh chains are satisfied. Too few rows show no maximum worth finding."""
        has_few_rows = problem.free.sum() > max(problem.table.n, limits().covariance_parameters)
        estimate_by = generative_estimate if has_few_rows else maximum_likelihood_estimate
        settings = Settings(self.chains or _CHAINS, self.sweeps or 1, self.rate, kernel)
        if not (options.stochastic or options.batch_size or options.callback):
            if self.restart:
                raise InputError(
                    f"Only minibatch steps start chains again. Leave out SML's restart, or give {Keyword('optimizer')}."
                )
            return estimate_by(Learner(problem, settings, loop, None), options)
        minibatches = self._minibatches(problem, options, loop, kernel, usual_restart=0)
        learner = Learner(problem, settings._replace(sweeps=self.sweeps or _MINIBATCH_SWEEPS), loop, minibatches)
        try:
            return estimate_by(learner, options)._replace(extras={"_history": minibatches.history()})
        except StoppedByCallback:
            return minibatches.estimate()

    def _minibatches(
        self, problem: Problem, options: Options, loop: HostLoop, kernel: Kernel, usual_restart: float
    ) -> Training:
        restart = usual_restart if self.restart is None else float(self.restart)
        loss = ChainLoss(problem.model, self.sweeps or _MINIBATCH_SWEEPS, restart)
        return minibatch_training(problem, options, loop, kernel, self.chains or _MINIBATCH_CHAINS, loss)


def _check_options(options: Options) -> None:
    if options.optimizer is not None and not options.stochastic:
        raise InputError(
            f"sml has its own steps, or takes an optax optimiser's. Leave out {Keyword('optimizer')}, and tune it with "
            "SML's chains and rate."
        )
    if options.components is not None:
        raise InputError(f"sml compares whole rows, so it has no components. Leave out {Keyword('components')}.")
