"""`sml`: stochastic maximum likelihood with persistent Gibbs chains and averaged iterates, judged by fresh chains."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ...engine.loops import HostLoop
from ...engine.minimise import Minimum
from ...engine.objective import Objective
from ...engine.status import Status
from ...errors import InputError, listing
from ...estimators.estimator import NAMED
from ...estimators.sampled_likelihood import sampled_likelihood
from ...fitting.diagnosis import Diagnosis, diagnose, judged
from ...fitting.fitted_problem import FittedProblem
from ...fitting.options import Options
from ...fitting.preconditioning import CentredPreconditioner
from ...fitting.problem import Problem
from ...fitting.procedure import Estimate, Maximise, Procedure, Traits
from ...fitting.stochastic import windows
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...limits import limits
from ...sampling.query import Query, check_counts
from ...sampling.runs import Draws, plain_draws, tempered_draws
from .basis import Damped, Natural, natural_variables, newton_variables
from .finish import MOST_PARAMETERS, NewtonStep, newton_step
from .mismatch import AllMoments, EachMoment, Mismatch
from .persistent import Learner, Walkers, Window
from .tilting import matching_tilts

_SETS_OF_DRAWS = 3  # that may each lack a rare feature, before learning goes on
_BURN_IN = 200  # sweeps of fresh chains, at least
_MOST_NEWTON_STEPS = 4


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
            raise InputError("sml has its own steps, so it takes no optimizer. Tune it with SML(chains=, rate=).")
        problem = replace(problem.in_memory("sml"), grouped=False)
        has_few_rows = problem.free.sum() > max(problem.table.n, limits().covariance_parameters)
        return (_Generative if has_few_rows else _Training)(self, problem, options, loop).outcome()


class _Check(NamedTuple):
    """What fresh chains showed at θ. `fault` says how they failed to mix, if they did.

    Where their moments matched the data's, there may also be the sampled `sandwich` and the `newton` step from θ.
    """

    theta: np.ndarray
    mismatch: Mismatch
    walkers: Walkers
    fault: str = ""
    sandwich: Sandwich | None = None
    newton: NewtonStep | None = None


class _Training:
    """One fit."""

    default_tol = 0.5
    max_steps = 51_100  # nine windows
    fewest_sweeps, most_sweeps = 1, 32  # times the user's

    def __init__(self, settings: SML, problem: Problem, options: Options, loop: HostLoop) -> None:
        self.settings = settings
        self.problem = problem
        self.options = options
        self.loop = loop
        self.tol = options.tol or self.default_tol
        sweeps = (self.fewest_sweeps * settings.sweeps, self.most_sweeps * settings.sweeps)
        self.learner = Learner(
            problem, settings.chains, *sweeps, loop, problem.model.size > limits().covariance_parameters
        )
        self.mismatch = EachMoment(problem)
        self.natural, self.has_one_optimum = natural_variables(problem) or Natural(None, False)
        self.takes_newton_step = problem.model.size <= MOST_PARAMETERS

    def basis(self, theta: Any) -> Any:
        return self.problem.basis(self.problem.cast(theta))

    def step_basis(self, theta: Any) -> Any:
        return self.natural or self.basis(theta)

    def is_early(self, window: Window) -> bool:
        """The training chains flatter the model, so they can only show that it is too early for fresh ones."""
        return self.mismatch(window.theta, [window.gradient], self.basis(window.theta)).distance > self.tol

    def windows(self, total: int) -> list[int]:
        return list(windows(100, total))

    def rate(self, length: int) -> float:
        """Noise in θ biases the moments, so it falls as the windows grow. Natural steps need few to get anywhere."""
        return self.settings.rate * min(1, math.sqrt(400 / length) if self.natural is None else 75 / length)

    def is_stuck(self, walkers: Walkers) -> bool:
        """Whether plain chains mix so slowly that tempering may be better."""
        return walkers.chains.betas is None and walkers.sweeps >= self.learner.most_sweeps

    def fresh(self, theta: np.ndarray, sweeps: int, length: int, betas: Any = None) -> _Check:
        """Run new chains from random starts at θ, and compare their moments over so many steps with the data's."""
        learner, basis = self.learner, self.basis(theta)
        burn_in = max(_BURN_IN, sweeps * length // 4) * (1 if betas is None else 4)
        window = learner.run(
            learner.burnt_in(learner.walkers(sweeps, betas), theta, burn_in), theta, self.natural or basis, 0, length
        )
        return _Check(theta, self.mismatch(theta, [window.gradient], basis), window.walkers)

    def probed(self, run: Any, theta: np.ndarray, pairs: int, sweeps: int) -> Draws:
        """Pairs of chains at θ, with some from the corners, for their diagnostics."""
        model, y, seed = self.problem.model, self.problem.rows.sample.data.y, self.options.seed
        y = None if y is None else np.random.default_rng(seed).choice(y, pairs)
        query = Query(model, self.problem.cast(theta), np.full((pairs, len(model.sizes)), -1), y, False)
        return run(query, np.arange(pairs), sweeps * self.settings.sweeps, 1, 1, seed)

    def reviewed(self, check: _Check, walkers: Walkers, failures: int) -> tuple[_Check, Walkers, bool]:
        """The check with any fault in its mixing, the chains to go on with, and whether the fit is over."""
        is_matched, is_tempered = check.mismatch.is_within(self.tol), walkers.chains.betas is not None
        if not (is_matched or failures or self.is_stuck(walkers)):  # the first window is seldom long enough
            return check, walkers, False
        plain = None if is_tempered else self.probed(plain_draws, check.theta, 32, 2000)
        if plain is not None and not plain.fault:
            return check, walkers, is_matched
        tempered = self.probed(tempered_draws, check.theta, 8, 500)
        if tempered.fault:
            return check._replace(fault=tempered.fault), walkers, is_matched or failures >= limits().sml_checks
        if is_tempered:
            return check, walkers._replace(chains=walkers.chains._replace(betas=tempered.betas)), is_matched
        # The plain chains cannot weigh the modes, so even a match proves nothing.
        assert plain is not None
        walkers = self.learner.walkers(self.settings.sweeps, tempered.betas)
        return check._replace(fault=plain.fault), self.learner.burnt_in(walkers, check.theta, 4 * _BURN_IN), False

    def with_newton_step(self, check: _Check, most_steps: int) -> _Check:
        """The check with its sandwich, and with the step to the maximum unless H has a flat direction."""
        # Where the maximum is known to be unique, a flat direction only means that the draws lack a rare feature.
        for _ in range(_SETS_OF_DRAWS if self.has_one_optimum else 1):
            sandwich = self.sandwich(check)
            if diagnose(sandwich.fitted, form_hessian=True).status == Status.CONVERGED:
                break
            key = jax.random.fold_in(check.walkers.key, 1)
            check = check._replace(walkers=check.walkers._replace(key=key))
        else:
            return check._replace(sandwich=sandwich)
        basis = self.step_basis(check.theta)
        newton = newton_step(self.learner, check.walkers, basis, sandwich, self.tol, most_steps)
        return check._replace(sandwich=sandwich, newton=newton)

    def with_last_newton_step(self, check: _Check, most_steps: int) -> _Check:
        """Take short Newton steps until the sandwich at the start of the next one also holds at its end."""
        check = self.with_newton_step(check, most_steps)
        for _ in range(_MOST_NEWTON_STEPS - 1):
            newton = check.newton
            if newton is None or not (newton.is_precise(self.tol) and newton.can_be_taken(self.tol)):
                break
            if newton.is_short(self.tol) and not newton.changes_the_errors:
                break
            theta = check.theta + newton.cautious_step
            walkers = self.learner.burnt_in(check.walkers, theta, _BURN_IN * check.walkers.sweeps)
            check = self.with_newton_step(_Check(theta, check.mismatch, walkers), most_steps)
        return check

    def trained(self, theta: np.ndarray) -> _Check:
        """Learn from θ in growing windows, until fresh chains agree with the data or nothing more can be done."""
        walkers, failures = self.learner.walkers(self.learner.fewest_sweeps, at_data=True), 0
        most = self.max_steps if self.options.max_steps is None else max(self.options.max_steps, 1)
        lengths = self.windows(most)
        for number, length in enumerate(lengths, 1):
            window = self.learner.run(walkers, theta, self.step_basis(theta), self.rate(length), length)
            walkers, theta = window.walkers, window.last
            if self.is_early(window) and not self.is_stuck(walkers):
                if number < len(lengths):
                    continue
                # A longer run would skip this check, so a checkpoint that it resumes from must not hold it.
                self.learner.loop = HostLoop(self.loop.progress)
            check = self.fresh(window.theta, walkers.sweeps, length, walkers.chains.betas)
            check, walkers, is_over = self.reviewed(check, walkers, failures)
            failures += 1
            if not is_over:
                continue
            if check.fault or not self.takes_newton_step:
                break
            check = self.with_last_newton_step(check, 2 * most)
            if check.newton is None and self.has_one_optimum:
                continue
            if check.newton is None or check.newton.is_short(self.tol) or not self.can_come_nearer(check.newton):
                break
            assert check.sandwich is not None
            self.natural = newton_variables(self.problem, check.sandwich.working)
        return check

    def can_come_nearer(self, newton: NewtonStep) -> bool:
        """Whether the Newton step is long because θ is far off, and not because the chains are too noisy."""
        return newton.is_precise(self.tol) or newton.is_surely_long(self.tol)

    def has_converged(self, check: _Check) -> bool:
        newton = check.newton
        if newton is None:
            lacks_a_rare_feature = check.sandwich is not None and self.has_one_optimum
            return check.mismatch.is_within(self.tol) and not lacks_a_rare_feature
        is_near = newton.is_short(self.tol) and newton.is_precise(self.tol)
        return check.mismatch.is_within(self.tol) and is_near

    def endpoint(self, check: _Check) -> Minimum:
        problem, steps = self.problem, self.learner.steps
        status = Status.CONVERGED if self.has_converged(check) else Status.MAX_STEPS
        theta, zeros = np.where(problem.free, check.theta, problem.theta), np.zeros(problem.model.size)
        decrement = check.mismatch.distance * math.sqrt(problem.free.sum())
        return Minimum(theta, math.nan, zeros, zeros, decrement, status, False, None, "sml", steps, steps, self.tol)

    def start(self, first: Estimate | None) -> np.ndarray:
        """The user's, or else that of independent sites or of pseudolikelihood, whichever draws more like the data."""
        own = self.problem.start.astype(float)
        if first is None or self.problem.given[self.problem.free].any():
            return own
        checks = [self.fresh(theta, self.settings.sweeps, 10) for theta in (first.minimum.theta, own)]
        return min(checks, key=lambda check: check.mismatch.distance).theta

    def likelihood(self, check: _Check, solution: Minimum) -> Objective:
        """The objective that gives H and J, from draws at the estimate."""
        problem, theta = self.problem, solution.theta
        draws = self.learner.draws(check.walkers, theta)

        def tilted(tilts: np.ndarray) -> Objective:
            m, rows = sampled_likelihood(
                problem.model, problem.cast(theta), problem.rows.source.as_rows(), draws, tilts
            )
            return Objective(m, rows, problem.cast(problem.ridge), problem.free)

        plain = tilted(np.zeros(draws.shape[:-1]))
        if problem.has_linear_model or solution.status != Status.CONVERGED:
            return plain
        return tilted(matching_tilts(problem, plain, theta, draws))

    def sandwich(self, check: _Check) -> Sandwich:
        """The errors at the check's θ. If no Newton step follows, they are widened by the mismatch that is left."""
        solution = self.endpoint(check)
        inflation = 1 if self.takes_newton_step else 1 + check.mismatch.distance**2
        fitted = FittedProblem(self.problem, solution, None, self.likelihood(check, solution))
        return Sandwich(fitted, RowMeat(fitted), inflation=inflation)

    def outcome(self) -> Estimate:
        problem, options = self.problem, self.options
        # Whatever separates the likelihood separates pseudolikelihood too, and sampling alone could not tell.
        is_in_doubt = problem.model.definition.is_identifiable and not self.has_one_optimum
        first = Maximise(NAMED["pl"]).run(problem, Options(), self.loop) if is_in_doubt else None
        has_no_optimum = first is not None and first.diagnosis.status in (Status.UNBOUNDED, Status.SINGULAR)
        self.takes_newton_step &= not has_no_optimum
        check = self.trained(self.start(first))
        solution, (distance, z) = self.endpoint(check), check.mismatch
        assert z is not None
        sandwich = check.sandwich or self.sandwich(check)

        is_matched = solution.status == Status.CONVERGED
        notes = [_MOMENTS.format(distance, abs(z).max()), *([] if check.walkers.chains.betas is None else [_TEMPERED])]
        if is_matched and (newton := check.newton) is not None:
            solution = solution._replace(theta=solution.theta + newton.step)
            notes[0] = _NEWTON_STEP.format(newton.distances.max(), newton.relative_noise.max())
            sandwich = replace(sandwich, inflation=1 + float(np.mean(newton.relative_noise**2)))
            verdict = Diagnosis(Status.CONVERGED, np.zeros_like(problem.free), tuple(notes), covers_hessian=True)
            return Estimate(solution, sandwich, verdict)
        if is_matched and problem.model.size > MOST_PARAMETERS:
            notes.append(_MOMENTS_ALONE)
        if first is not None and has_no_optimum:
            verdict = first.diagnosis._replace(
                notes=(*notes, _NO_OPTIMUM, *first.diagnosis.notes), covers_hessian=False
            )
            verdict = verdict if is_matched and not check.fault else verdict._replace(withheld=problem.free)
        elif check.fault:
            verdict = Diagnosis(Status.STALLED, problem.free, (_UNMIXED.format(check.fault),))
        elif is_matched:
            verdict = diagnose(sandwich.fitted, sandwich.ready if options.covariance is None else options.covariance)
            return Estimate(solution, sandwich, verdict._replace(notes=(*notes, *verdict.notes)))
        else:
            distances = abs(z) if check.newton is None else check.newton.distances
            worst = listing(problem.model.names[i] for i in np.argsort(-distances)[:5])
            verdict = Diagnosis(
                solution.status, problem.free, (*notes, _UNFINISHED.format(solution.steps, f", least so in {worst}"))
            )
        return Estimate(solution, sandwich, verdict)


class _Generative(_Training):
    """A fit with far more parameters than rows.

    Its maximum would learn the rows' noise, and split into modes that no chain can leave. So it starts from independent
    sites, damps the steps of rare states, and stops once it is within the data's own sampling error.
    """

    default_tol = 1.0
    max_steps = 3000
    fewest_sweeps, most_sweeps = 16, 32  # with fewer, a protein family's draws drift over thousands of sweeps

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mismatch = AllMoments(self.problem)
        self.takes_newton_step = False
        self._best: _Check | None = None
        self._damped = None
        if isinstance(preconditioner := self.problem.preconditioner, CentredPreconditioner):
            self._damped = Damped(preconditioner, self.problem.table.n)

    def basis(self, theta: Any) -> Any:
        return super().basis(theta) if self._damped is None else self._damped.plain

    def step_basis(self, theta: Any) -> Any:
        return self.basis(theta) if self._damped is None else self._damped.basis

    def is_early(self, window: Window) -> bool:
        """A few strong couplings that are far off would hardly show in the distance, so the worst z counts too."""
        worst = 0 if self._damped is None else self._damped.follow(window.gradient)
        distance = self.mismatch(window.theta, [window.gradient], self.basis(window.theta)).distance
        return distance > 0.65 * self.tol or (worst > 4 * self.tol and self.learner.steps < self.max_steps / 3)

    def windows(self, total: int) -> list[int]:
        """They grow slowly, so that the fit stops soon after it could."""
        lengths: list[int] = []
        while (done := sum(lengths)) < total:
            lengths.append(min(max(50, done // 4), total - done))
        return lengths

    def rate(self, length: int) -> float:
        return super().rate(length) / 5

    def is_stuck(self, walkers: Walkers) -> bool:
        """Tempering a model of this size would take too long."""
        return False

    def fresh(self, theta: np.ndarray, sweeps: int, length: int, betas: Any = None) -> _Check:
        learner, basis = self.learner, self.basis(theta)
        burn_in = max(2 * _BURN_IN, sweeps * length // 2)
        both = [learner.burnt_in(learner.walkers(burn_in // 40), theta, burn_in) for _ in range(2)]
        ends = [learner.run(walkers, theta, self.step_basis(theta), 0, 5) for walkers in both]
        return _Check(theta, self.mismatch(theta, [end.gradient for end in ends], basis), ends[0].walkers)

    def reviewed(self, check: _Check, walkers: Walkers, failures: int) -> tuple[_Check, Walkers, bool]:
        if check.mismatch.is_within(self.tol):
            return check, walkers, True
        self.learner.fewest_sweeps = 2 * walkers.sweeps
        self._best = min(self._best or check, check, key=lambda own: own.mismatch.distance)
        if failures + 1 >= limits().sml_checks:
            return self._best._replace(fault=_LAGGING), walkers, True
        return self._best, walkers._replace(sweeps=2 * walkers.sweeps), False

    def outcome(self) -> Estimate:
        problem, check = self.problem, self.trained(self.problem.start.astype(float))
        solution = self.endpoint(check)
        fitted = FittedProblem(problem, solution, None, self.learner.data)
        notes = [_GENERATIVE.format(check.mismatch.distance)]
        status = Status.STALLED if check.fault else solution.status
        if status != Status.CONVERGED:
            notes.append(check.fault or _UNFINISHED.format(solution.steps, ""))
        if problem.empty_cells:
            by_cells = judged(fitted, solution, None, trust_empty_cells=True)
            status = by_cells.status
            notes += by_cells.notes
        return Estimate(solution, Sandwich(fitted, RowMeat(fitted)), Diagnosis(status, problem.free, tuple(notes)))


_MOMENTS = "On fresh chains, the model's moments are {:.2g} standard errors from the data's, and at most {:.2g}."
_NEWTON_STEP = (
    "Fresh chains gave a last Newton step of at most {:.2g} standard errors. Its Monte Carlo error is at most {:.2g} "
    "standard errors."
)
_MOMENTS_ALONE = (
    f"With over {MOST_PARAMETERS:,} parameters, sml is judged by its moments alone. Single parameters may be further "
    "from the likelihood's maximum than the moments are."
)
_GENERATIVE = (
    "On fresh chains, the model's moments differ from the data's by {:.2g} times the data's sampling error. With more "
    "parameters than rows, the fit stops early. It is a model to sample from, and has no standard errors."
)
_TEMPERED = "Plain Gibbs chains do not mix at these parameters, so the chains were tempered."
_NO_OPTIMUM = "sml cannot test for a finite, unique optimum, and pseudolikelihood has none."
_UNFINISHED = (
    "Not converged after {} steps{}. No standard errors are given. Raise --max-steps (max_steps=), or SML's chains or "
    "sweeps."
)
_UNMIXED = (
    "Stalled: the model has not equilibrated, since its chains do not mix at these parameters ({}). Their moments may "
    "not be the model's, and no standard errors are given. Raise SML's sweeps, or add a penalty (--l2 1, or l2=1)."
)
_LAGGING = (
    "Stalled: the model has not equilibrated. Its training chains match the data, but fresh ones do not, and nor would "
    "your draws. Raise the penalty (--l2, or l2=), or accept a looser fit by raising --tol (tol=)."
)
