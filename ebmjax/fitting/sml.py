"""`sml`: stochastic maximum likelihood with persistent Gibbs chains and averaged iterates."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from ..engine.callbacks import Callbacks
from ..engine.conjugate import preconditioned, transposed
from ..engine.objective import Objective, total_and_gradient
from ..engine.programs import program
from ..engine.rows import Rows
from ..engine.solvers import Status
from ..errors import InputError, listing
from ..estimators.estimator import NAMED
from ..estimators.row import Row
from ..estimators.sampled_likelihood import minus_energy, sampled_likelihood
from ..models import Model
from ..sampling.gibbs import sweep_chains
from ..sampling.query import MIXED, Query, check_counts
from .diagnosis import Verdict
from .preconditioning import power_sums
from .problem import Problem
from .procedure import Outcome, Procedure, estimate
from .stochastic import strides, windows
from .strategy import Endpoint, Options, starting_point
from .uncertainty import Sandwich

_STEPS = 51_100  # nine windows
_UNMIXED = (
    "Stalled: Gibbs chains do not mix at these parameters (R̂ is {:.3g}), so their moments are not the model's, and no "
    "standard errors are given. Raise SML's sweeps, or use nonlocal or pl."
)


@dataclass(frozen=True)
class SML(Procedure):
    """Stochastic maximum likelihood. `fit(…, "sml")` uses the defaults.

    Each step sweeps `chains` persistent chains `sweeps` times, and moves by `rate` of a preconditioned Newton step
    along the difference of the data's and the chains' moments. Iterates are averaged over doubling windows. After each,
    the chains run on at the average, and the fit stops if the moments there match the data's: within `tol` (by default
    0.5) standard errors in root mean square. The errors come from sampled moments, and include what mismatch is left.
    """

    chains: int = 1024
    sweeps: int = 1
    rate: float = 0.1
    name = "sml"
    _spreads = False

    def __post_init__(self) -> None:
        check_counts(chains=self.chains, sweeps=self.sweeps)
        if not 0 < self.rate <= 1:
            raise InputError(f"rate is a fraction of a Newton step, above 0 and at most 1; got {self.rate!r}.")

    def _run(self, problem: Problem, options: Options, callbacks: Callbacks) -> Outcome:
        if options.optimizer is not None:
            raise InputError("sml has its own steps, so it takes no optimizer. Tune it with SML(chains=, rate=).")
        problem = replace(problem.in_memory("sml"), grouped=False)
        theta, first = starting_point(problem), None
        if problem.model._identifiable:
            # Whatever separates the likelihood separates pseudolikelihood too, and sampling alone could not tell.
            first = estimate(problem, NAMED["pl"], Options(), callbacks)
            theta = theta if problem.given[problem.free].any() else first.solution.theta
        sampler = _Sampler(self, problem, options.seed, callbacks)
        tol, steps = options.tol or 0.5, 0
        last = problem.cast(theta)
        for length in windows(100, max(_STEPS if options.max_steps is None else options.max_steps, 1)):
            basis = problem.basis(last)
            last, theta, _ = sampler.run(last, basis, self.rate * min(1, math.sqrt(400 / length)), length)
            steps += length
            gradient = sampler.run(problem.cast(theta), basis, 0, length)[2]
            z, distance = _mismatch(problem, theta, gradient, basis)
            if matched := bool(distance <= tol and abs(z).max() <= 6 * tol):
                break

        fault = first is not None and first.verdict.status in (Status.UNBOUNDED, Status.SINGULAR)
        status = Status.CONVERGED if matched else Status.MAX_STEPS
        size, zeros = math.sqrt(problem.free.sum()), np.zeros(len(theta))
        theta = np.where(problem.free, theta, problem.theta)
        solution = Endpoint(
            theta, math.nan, zeros, zeros, distance * size, status, False, None, "sml", steps, steps, tol
        )
        m, rows = sampled_likelihood(problem.model, problem.cast(theta), problem.rows, sampler.draws(theta))
        objective = Objective(m, rows, problem.cast(problem.ridge), problem.free)
        sandwich = Sandwich(problem, objective, solution, 1, False, inflation=1 + distance**2)
        worst = listing(problem.model.names[i] for i in np.argsort(-abs(z))[:5])
        note = (
            f"The model's moments are {distance:.2g} standard errors from the data's, and at most {abs(z).max():.2g}."
        )
        if first is not None and fault:
            notes = (note, "sml cannot test for a finite, unique optimum, and pseudolikelihood has none.")
            verdict = first.verdict._replace(notes=(*notes, *first.verdict.notes))
            verdict = verdict if matched else verdict._replace(withheld=problem.free)
        elif matched and (r_hat := sampler.r_hat(theta, options.seed)) > MIXED:
            verdict = Verdict(Status.STALLED, problem.free, (_UNMIXED.format(r_hat),))
        elif matched:
            verdict = sandwich.judge(sandwich.ready if options.covariance is None else options.covariance)
            return Outcome(solution, sandwich, verdict._replace(notes=(note, *verdict.notes)))
        else:
            remedy = f"Not converged after {steps} steps, least so in {worst}. No standard errors are given. Raise "
            verdict = Verdict(
                status, problem.free, (note, remedy + "--max-steps (max_steps=), or SML's chains or sweeps.")
            )
        return Outcome(solution, sandwich, sandwich.accept(verdict))


def _mismatch(problem: Problem, theta: np.ndarray, gradient: np.ndarray, basis: Any) -> tuple[np.ndarray, float]:
    """Each moment's z score, and the larger of their root mean square and that of the decorrelated ones."""
    n, m, theta = problem.table.n, Partial(minus_energy, problem.model), problem.cast(theta)
    total, squares = (np.asarray(a, float) for a in power_sums(m, theta, problem.rows, (1, 2)))
    spread = (
        np.maximum(squares - total**2 / n, problem.scale.observation_weight * problem.scale.unit**2) + 2 * problem.ridge
    )
    z, round_ = gradient / np.sqrt(spread), np.asarray(transposed(basis, problem.cast(gradient)), float)
    return z, math.sqrt(max(z @ z, round_ @ round_) / problem.free.sum())


class _Chains(NamedTuple):
    """Without y, equal chains. With y, the same number for each distinct row, sharing its weight."""

    x: Array
    y: Any
    weight: Array
    key: Array


class _Sampler:
    def __init__(self, settings: SML, problem: Problem, seed: int, callbacks: Callbacks) -> None:
        self.settings, self.problem, self.callbacks, self.steps = settings, problem, callbacks, 0
        (x, y, *_), weight = problem.host_rows.data, problem.host_rows.weight.astype(float)
        if y is None:
            rows = np.random.default_rng(seed).choice(len(x), settings.chains, p=weight / weight.sum())
            weight = np.full(len(rows), weight.sum() / len(rows))
        else:
            rows = np.tile(np.arange(len(x)), -(-settings.chains // len(x)))
            y, weight = y[rows], weight[rows] * len(x) / len(rows)
        self.chains = _Chains(problem.cast(x[rows]), y, problem.cast(weight), jax.random.key(seed))
        m = Partial(minus_energy, problem.model)
        self.data = jax.device_put(Objective(m, problem.rows, problem.cast(problem.ridge), problem.free))

    def run(self, theta: Any, basis: Any, rate: float, length: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """The last θ, and the means of θ and of the log-likelihood's gradient."""
        done, sums = 0, np.zeros((2, len(theta)))
        self.chains, theta, sums, self.steps, done = self.callbacks.checkpoint.resumed(
            (self.chains, theta, sums, self.steps, done)
        )
        for count in strides(length - int(done)):
            arguments = (self.data, basis, self.chains, theta, self.problem.cast(rate), self.settings.sweeps, count)
            self.chains, theta, part = _steps(self.problem.model, self.problem.is_linear, *arguments)
            sums, self.steps = sums + np.asarray(part, float), self.steps + count * bool(rate)
            self.callbacks.checkpoint.keep((self.chains, theta, sums, self.steps, done := done + count))
            self.callbacks.progress.update(f"sml, step {self.steps}{'' if rate else ', checking the moments'}")
        if not np.isfinite(sums).all():
            raise InputError(f"The parameters became NaN or infinite by step {self.steps}. Lower SML's rate.")
        return np.asarray(theta), sums[0] / length, sums[1] / length

    def r_hat(self, theta: np.ndarray, seed: int) -> float:
        """From fresh chains with far-apart starts. The persistent ones began at the data, and may never have left."""
        model, y = self.problem.model, self.problem.host_rows.data.y
        y = None if y is None else np.random.default_rng(seed).choice(y, 64)
        query = Query(model, self.problem.cast(theta), np.full((64, len(model.sizes)), -1), y, False)
        return query.paired_chains(np.arange(64), 2000 * self.settings.sweeps, 1, 1, seed)[1]

    def draws(self, theta: np.ndarray) -> np.ndarray:
        """States at θ for H and J: [K, D], about four for each row; with y, [rows, K, D]."""
        problem, (count, d) = self.problem, self.chains.x.shape
        rows = len(problem.host_rows.weight)
        wanted = max(64 * rows, 2**15) if problem.model.conditional else np.clip(4 * problem.table.n, 2**15, 2**18)
        kept = []
        for _ in range(-(-int(min(wanted, 2**27 / d)) // count)):
            self.chains = _sweeps(problem.model, problem.cast(theta), self.chains, 3 * self.settings.sweeps)
            kept.append(np.asarray(self.chains.x, problem.host_rows.data.x.dtype))
        states = np.concatenate(kept)
        return states.reshape(-1, rows, d).swapaxes(0, 1) if problem.model.conditional else states


@program
def _sweeps(model: Model, theta: Array, chains: _Chains, count: Any) -> _Chains:
    def sweep(_: Array, chains: _Chains) -> _Chains:
        key, used = jax.random.split(chains.key)
        return chains._replace(x=sweep_chains(model, theta, used, chains.x, chains.y), key=key)

    return lax.fori_loop(0, count, sweep, chains)


@partial(program, static_argnames="linear")
def _steps(
    model: Model,
    linear: bool,
    data: Objective,
    basis: Any,
    chains: _Chains,
    theta: Array,
    rate: Array,
    sweeps: Any,
    count: Any,
) -> tuple[_Chains, Array, Array]:
    def observed(theta: Array) -> Array:
        return total_and_gradient(data.m, theta, data.rows)[1]

    constant = observed(theta) if linear else None

    def step(_: Array, carry: tuple[_Chains, Array, Array]) -> tuple[_Chains, Array, Array]:
        chains, theta, sums = carry
        chains = _sweeps(model, theta, chains, sweeps)
        rows = Rows(Row(chains.x, chains.y), chains.weight, chains.weight)
        gradient = (observed(theta) if constant is None else constant) - total_and_gradient(data.m, theta, rows)[1]
        gradient = jnp.where(data.free, gradient - 2 * data.ridge * theta, 0)
        direction = preconditioned(basis, data.free, gradient)
        # Collective modes make the likelihood stiffer than the basis knows, so never go past the optimum on this line.
        change = jax.jvp(lambda t: jax.vmap(data.m, (None, 0))(t, rows.data), (theta,), (direction,))[1]
        change -= chains.weight @ change / chains.weight.sum()
        curvature = chains.weight @ change**2 + 2 * jnp.sum(data.ridge * direction**2)
        length = jnp.minimum(rate, gradient @ direction / jnp.maximum(curvature, jnp.finfo(theta.dtype).tiny))
        return chains, theta + length * direction, sums + jnp.stack([theta, gradient])

    return lax.fori_loop(0, count, step, (chains, theta, jnp.zeros((2, theta.size), theta.dtype)))
