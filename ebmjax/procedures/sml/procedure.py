"""`sml`: stochastic maximum likelihood, with persistent Gibbs chains and averaged iterates."""

from dataclasses import dataclass, replace

from ...engine.loops import HostLoop
from ...errors import InputError
from ...fitting.options import Options
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Procedure, Traits
from ...keywords import Keyword
from ...limits import limits
from ...sampling.query import check_counts
from .generative import GenerativeTraining, generative_estimate
from .maximum import maximum_likelihood_estimate
from .training import Settings, Training


@dataclass(frozen=True)
class SML(Procedure):
    """Stochastic maximum likelihood. `fit(…, "sml")` uses the defaults.

    Each step sweeps `chains` persistent chains at least `sweeps` times, and more while they mix slowly. It then moves
    by up to `rate` of a preconditioned Newton step, along the difference of the data's and the chains' moments.
    Iterates are averaged over growing windows, and fresh chains from random starts judge that average. Once they match
    the data's moments, they give a last Newton step. The fit has converged when that leaves each parameter within `tol`
    (by default 0.5) standard errors of the likelihood's maximum. Chains that do not mix are tempered. The errors come
    from sampled moments, and include the chains' noise.

    With over 15,000 parameters and fewer rows, as for a sequence family, it gives a model to sample from and no errors.
    `tol` is then 1 by default.
    """

    chains: int = 1024
    sweeps: int = 1
    rate: float = 0.1
    name = "sml"

    def __post_init__(self) -> None:
        check_counts(chains=self.chains, sweeps=self.sweeps)
        if not 0 < self.rate <= 1:
            raise InputError(f"rate is a fraction of a Newton step, above 0 and at most 1; got {self.rate!r}.")

    @property
    def traits(self) -> Traits:
        return Traits({"estimator": self.name}, is_likelihood=True, shares_rows=False)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        if options.optimizer is not None:
            raise InputError(
                f"sml has its own steps, so it takes no optimizer. Leave out {Keyword('optimizer')}, and tune it with "
                "SML's chains and rate."
            )
        problem = replace(problem.in_memory("sml"), grouped=False)
        settings = Settings(self.chains, self.sweeps, self.rate)
        has_few_rows = problem.free.sum() > max(problem.table.n, limits().covariance_parameters)
        if has_few_rows:
            return generative_estimate(GenerativeTraining(settings, problem, options, loop))
        return maximum_likelihood_estimate(Training(settings, problem, options, loop))
