"""`sml` for one row: its start, its errors and its diagnosis."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ....engine.factor import Factor, parameters_in
from ....engine.loops import HostLoop
from ....engine.minimise import Minimum
from ....engine.status import Status
from ....errors import InputError, plural
from ....fitting.checks.diagnosis import Diagnosis
from ....fitting.checks.fitted_problem import FittedProblem
from ....fitting.options import Options
from ....fitting.parameters import describe
from ....fitting.problem import Problem
from ....fitting.procedure import Estimate
from ....fitting.runs import Runs
from ....fitting.skipped_sites import by_observed_sites
from ....fitting.starts import pseudolikelihood_estimate
from ....inference.information import SampledInformationMeat
from ....inference.sandwich import Sandwich
from ....keywords import Keyword
from ....limits import limits
from ....notes import Note, Remedy
from ....sampling.from_rows import CHAINS, RowChains, kernel_for_row
from ....sampling.kernels import Kernel, sweep_time
from .search import Ending, Search

_TOL = 0.15  # standard errors
_FEWEST_CHAINS = 16  # Their spread gives the Monte Carlo error.
_FIRST_SWEEPS = 4
_SCALE_BATCHES = 8  # of single-site changes, one for each chain
_SWEEP_BUDGET = (2_000, 30_000)  # the least and the most that `max_steps` is by default
# Pseudolikelihood can be unbounded where the likelihood is not. This ridge, on the log-odds, keeps the start finite.
_START_RIDGE = 0.05


def one_row_estimate(
    problem: Problem, options: Options, loop: HostLoop, kernel: Kernel | None, chains: int | None, sweeps: int | None
) -> Estimate:
    """The maximum likelihood estimate from one row. The last three arguments are the settings of `SML`."""
    chains = chains or CHAINS
    given = (options.optimizer, options.batch_size, options.components, options.callback, problem.validation)
    if any(each is not None for each in given):
        raise InputError(
            "sml fits one row by Newton's method, so it takes no optimizer, minibatches, validation or callback."
        )
    if chains < _FEWEST_CHAINS:
        raise InputError(f"sml needs at least {_FEWEST_CHAINS} chains to judge its noise on one row; got {chains}.")
    table = problem.table
    row = problem.cast(table.x[0])
    kernel = kernel_for_row(problem.model, kernel, row, table.y)
    max_sweeps = options.max_steps
    if max_sweeps is None:
        work = chains * sweep_time(problem.model, kernel, None if table.y is None else table.y[0])
        max_sweeps = int(np.clip(limits().affordable_draws_work / work, *_SWEEP_BUDGET))
    tol = options.tol or _TOL

    problem = by_observed_sites(problem)
    free, held = RowChains.of_row(problem.model, kernel, problem.seed, row, problem.rows.sample.data.y, chains)
    problem = replace(problem, logit_scale=_logit_scale(problem, free))
    search = Search(problem, free, held, loop.progress)
    for start in _starts(problem, loop):
        ending = search.run(start, max(sweeps or 0, _FIRST_SWEEPS), tol, max_sweeps)
        if ending.maximum is not None or search.sweeps >= max_sweeps:
            break
    return _estimate(search, ending, tol)


def _logit_scale(problem: Problem, chains: RowChains) -> np.ndarray:
    """How far a change of 1 in each parameter moves one site's log-odds, where it moves them at all, [P].

    A problem's usual scale sums over a row's sites. That serves only for a statistic that no sampled site changes.
    """
    rows = chains.x
    sizes = np.array(problem.model.sizes)
    theta = problem.with_given(problem.model.definition.layout.start)
    observed = chains.advance(theta, 0).statistics
    rng = np.random.default_rng(problem.seed)
    changes = []
    for sites in rng.integers(len(sizes), size=(_SCALE_BATCHES, len(rows))):
        chains.x = rows.copy()
        chains.x[np.arange(len(rows)), sites] = (rows[0, sites] + rng.integers(1, sizes[sites].clip(2))) % sizes[sites]
        changes.append(abs(chains.advance(theta, 0).statistics - observed))
    chains.x = rows
    change = np.concatenate(changes)
    has_effect = np.isfinite(change) & (change > 10 * np.finfo(problem.dtype).eps * abs(observed[0]))
    scale = np.where(has_effect, change, 0).sum(axis=0) / has_effect.sum(axis=0).clip(1)
    if (scale[problem.free] > 0).all():
        return np.where(scale > 0, scale, 1)
    return np.where(scale > 0, scale, problem.scale.logit_scale)


def _starts(problem: Problem, loop: HostLoop) -> Iterator[np.ndarray]:
    """The user's start, if any, and then a lightly penalised `pl` estimate.

    A model can be degenerate at a poor start and not at its maximum, so a search that fails there is tried again.
    """
    if problem.given[problem.free].any():
        yield problem.with_given(problem.start.astype(float))
    ridge = problem.ridge + _START_RIDGE * problem.free * np.asarray(problem.scale.logit_scale, float) ** 2
    theta = pseudolikelihood_estimate(replace(problem, l2=Runs.of(ridge), logit_scale=None), Options(), loop)
    estimate = problem.start if theta is None else theta
    yield np.where(problem.free, estimate, problem.start).astype(float)


class _FittedRow(FittedProblem):
    """One row's likelihood, whose Hessian came from draws. It has no objective that could be evaluated."""

    def unidentified_directions(self, min_curvature: np.ndarray) -> None:
        """None, because the statistics' covariance is flat along every direction that changes no probability."""

    @cached_property
    def penalty_meat(self) -> np.ndarray:
        return 2 * self.ridge


def _estimate(search: Search, ending: Ending, tol: float) -> Estimate:
    problem = search.problem
    maximum = ending.maximum
    size = problem.model.size
    is_free = np.ix_(problem.free, problem.free)
    hessian = np.diag(2 * problem.ridge)
    noise = np.zeros((size, size))
    variances = np.zeros((1, size))
    if maximum is None:
        theta = ending.theta
        hessian[is_free] = np.nan
        diagnosis = Diagnosis(ending.status, problem.free, (_failure_note(search, ending),), covers_hessian=True)
    else:
        theta = search.moved(ending.theta, maximum.step)
        hessian[is_free] += maximum.information
        noise[is_free] = maximum.noise
        variances = np.zeros((len(maximum.variances), size))
        variances[:, problem.free] = maximum.variances
        finding = (
            f"The chains ran for {plural(search.sweeps, 'sweep')}. The estimate's Monte Carlo error is at most "
            f"{search.newton_step(maximum).relative_noise.max():.2g} standard errors."
        )
        diagnosis = _diagnosis_at_maximum(search, maximum.factor, finding)
    slope = ending.likelihood.slope()
    minimum = Minimum(
        theta=theta,
        value=np.nan,
        gradient=-search.moved(np.zeros(size), slope.gradient),
        direction=search.moved(np.zeros(size), slope.step),
        decrement=np.sqrt(slope.squared_decrement),
        status=diagnosis.status,
        runaway=False,
        hessian=hessian,
        optimizer="sml",
        steps=search.sweeps,
        evaluations=search.steps + 1,
        tol=tol,
    )
    fitted = _FittedRow(problem, minimum, None)
    return Estimate(minimum, Sandwich(fitted, SampledInformationMeat(fitted, noise, variances)), diagnosis)


def _diagnosis_at_maximum(search: Search, factor: Factor, finding: str) -> Diagnosis:
    """A flat direction is singular if its statistic never varied, and otherwise the row is at the edge of its range."""
    problem = search.problem
    withheld = np.zeros_like(problem.free)
    if factor.is_curved:
        return Diagnosis(Status.CONVERGED, withheld, (finding,), covers_hessian=True)
    withheld[problem.free] = parameters_in(factor.flat * problem.scale.logit_scale[problem.free, None], problem.dtype)
    names = describe(problem.model, withheld)
    never_varied = Factor.of(search.variation, search.min_curvature(search.variation.diagonal())).flat
    if never_varied.shape[1] < factor.flat.shape[1]:
        status = Status.UNBOUNDED
        fault = (
            f"Unbounded: the likelihood has no finite maximum in {names}. The row's statistic is at the edge of its "
            "range, so the values shown for these are arbitrary and have no standard error."
        )
    else:
        status = Status.SINGULAR
        fault = (
            f"Singular: the data do not determine {names}. A term is redundant, or the kernel never changes its "
            "statistic, so the values shown for these are one choice of many and have no standard error."
        )
    remedy = Remedy("Hold some fixed with {}, or add a penalty with {}.", Keyword("fixed"), Keyword("l2", 1))
    return Diagnosis(status, withheld, (finding, Note(fault, remedy)), covers_hessian=True)


def _failure_note(search: Search, ending: Ending) -> Note:
    problem = search.problem
    if ending.modes is not None:
        return _degeneracy_note(problem, ending.likelihood.observed, ending.modes)
    finding = f"Not converged after {plural(search.sweeps, 'sweep')} at {plural(search.steps + 1, 'point')}"
    is_hidden = np.zeros_like(problem.free)
    is_hidden[problem.free] = ending.likelihood.hidden_parameters()
    if is_hidden.any():
        return Note(
            f"{finding}: the observed cells tell almost nothing about {describe(problem.model, is_hidden)}. "
            "No standard errors are given.",
            Remedy("Hold some fixed with {}, or add a penalty with {}.", Keyword("fixed"), Keyword("l2", 1)),
        )
    return Note(
        f"{finding}: the chains have not mixed, or their noise is still too large. The model may be nearly degenerate, "
        "or many cells may be missing. No standard errors are given.",
        Remedy("Raise {}, or use another kernel.", Keyword("max_steps")),
    )


def _degeneracy_note(problem: Problem, observed: np.ndarray, modes: np.ndarray) -> Note:
    """The note names the statistic in which one of the modes [B, K] is the most sites' changes away from the row."""
    distances = abs(modes - observed) / np.asarray(problem.scale.logit_scale)[problem.free]
    mode, statistic = np.unravel_index(distances.argmax(), distances.shape)
    name = problem.model.definition.parameter_name(int(np.flatnonzero(problem.free)[statistic]))
    return Note(
        "Degenerate: near the parameters that reproduce this row's statistics, the model puts probability on states "
        f"quite unlike the row. The statistic of {name} is {modes[mode, statistic]:,.4g} in some, and "
        f"{observed[statistic]:,.4g} in the row. The values shown are not the likelihood's maximum, and have no "
        "standard errors.",
        "For a network, let each further triangle or star count less, as geometrically weighted terms do. For an "
        "image, fit by pl, or by ml if it is narrow.",
    )
