"""The log partition function and the entropy: exact where possible, and otherwise by annealing or tempering."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, warn
from ..keywords import Keyword
from ..models import Model
from ..runtime.host import Seed, on_host
from ..runtime.progress import counted
from .annealing import Estimate, annealed_chains, forbids_states, stepping_stones, with_narrow_modes
from .exact import exact_sums
from .exact.base import check_energy
from .ladder import count_rungs
from .narrow_modes import Weighted, energies_in_blocks
from .query import Query, check_chains, check_counts, query, starting_states
from .runs import can_temper, tempered_draws

_SAMPLING_METHODS = ("ais", "tempering")
_MAX_STARTS = 4096  # the most states of `init` that are considered as starts in the search for narrow modes
# Annealing is trusted if its effective sample size is at least this share of the chains, and at least this count.
_MIN_EFFECTIVE_SHARE = 0.1
_MIN_EFFECTIVE_CHAINS = 10


class Approximation(NamedTuple):
    """A `value` in nats and its Monte Carlo standard `error`, which is 0 when `method` is `exact`.

    For a conditional model both have an entry per row of y.
    """

    value: Any
    error: Any
    method: str

    def __float__(self) -> float:
        return float(self.value)


@on_host()
def log_partition(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int = 1000,
    seed: Seed = 0,
    init: Any = None,
    progress: bool | None = None,
) -> Approximation:
    """log Z = log Σ_x exp(−E(x)).

    `method` is `exact`, for a narrow graph or for up to 2^24 states (for an RBM, of its smaller layer); `ais`, which
    anneals `chains` chains from the uniform distribution in `steps` Gibbs sweeps; `tempering`, which runs an eighth as
    many tempered chains for `steps` sweeps after their burn-in; or `auto`, which tries them in that order.

    Both sampling methods can miss a narrow mode. So such modes are sought from the states `init` [N, D], such as the
    rows of a table, and from the states in which all sites agree, and their mass is estimated separately. The error
    cannot account for a mode that no chain found, so a `FitWarning` says when a few chains carry most of the weight, or
    tempered chains have not mixed.

    Infinite parameters only say which states are allowed: their terms are left out of E.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(3)
    >>> round(float(ebm.log_partition(model, model.params)), 4)
    2.0794
    """
    with query(model, params, y, None, guarded=False) as request:
        # The stand-ins for infinity add one amount to every allowed state's energy, and twice that if they are doubled.
        at_double = request.at_double
        log_sums = None if method in _SAMPLING_METHODS else _exact_log_sums(request.model, request.theta, y, method)
        if log_sums is None:
            return _sampled(request.guarded(), method, chains, steps, seed, init, at_double).log_z
        if at_double is not None:
            log_sums = 2 * log_sums - _exact_log_sums(request.model, at_double, y, method)
        return _approximation(request, log_sums, np.zeros_like(log_sums), "exact")


def _exact_log_sums(model: Model, theta: np.ndarray, y: Any, method: str) -> Any:
    """log Z for each row of y, [N], from the smallest equivalent model. It is None if no exact sum is within reach."""
    params = model.unflatten(theta)
    smallest, params = model.definition.smaller_equivalent(params) or (model, params)
    with query(smallest, params, y, None, guarded=False) as request:
        exact = exact_sums(request, method, _SAMPLING_METHODS, math.inf)
        if exact is None:
            return None
        log_sums = exact.log_sums()
    check_energy(np.isfinite(log_sums).all())
    return log_sums


@on_host()
def entropy(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int = 1000,
    seed: Seed = 0,
    init: Any = None,
    progress: bool | None = None,
) -> Approximation:
    """−Σ_x P(x) log P(x) = log Z + E[E], in nats. The arguments are those of `log_partition`.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> round(float(ebm.entropy(model, model.params).value / np.log(2)), 4)  # in bits
    2.0
    """
    with query(model, params, y, None, guarded=False) as request:
        exact = exact_sums(request, method, _SAMPLING_METHODS, math.inf)
        if exact is not None:
            entropies = exact.entropies()
            return _approximation(request, entropies, np.zeros_like(entropies), "exact")
        return _sampled(request.guarded(), method, chains, steps, seed, init).entropy


class _Approximations(NamedTuple):
    """log Z and the entropy, which come from the same computation."""

    log_z: Approximation
    entropy: Approximation


def _approximation(request: Query, values: np.ndarray, errors: np.ndarray, method: str) -> Approximation:
    """The result for the user, from each row's value and error, [N]."""
    if request.single:
        return Approximation(float(values[0]), float(errors[0]), method)
    return Approximation(values, errors, method)


def _sampled(
    request: Query, method: str, chains: int, steps: int, seed: int, init: Any, at_double: np.ndarray | None = None
) -> _Approximations:
    """log Z and the entropy by annealing or by tempering.

    Tempering is used if it is asked for, or if a few annealed chains carry most of the weight and tempered chains mix.
    Given `at_double`, which is θ with its stand-ins for infinity doubled, log Z leaves their terms out.
    """
    check_counts(chains=chains, steps=steps, seed=seed)
    model = request.model
    distinct_rows, case_of_row = request.cases()
    rng = np.random.default_rng(seed)
    starts = np.zeros((0, len(model.sizes)), int) if init is None else starting_states(model, init)
    starts = starts[rng.permutation(len(starts))[:_MAX_STARTS]]

    def estimate_for(row: int, samples: Weighted) -> Estimate:
        estimate = with_narrow_modes(request, row, samples, starts, rng)
        if at_double is None:
            return estimate
        x = samples.x.reshape(-1, len(model.sizes))
        once, twice = (energies_in_blocks(model, theta, request.y_at(row), x) for theta in (request.theta, at_double))
        is_finite = np.isfinite(once)
        of_stand_ins = np.min(twice[is_finite] - once[is_finite], initial=np.inf)  # as it is in an allowed state
        return estimate._replace(values=estimate.values + np.array([of_stand_ins, 0]))

    def for_each_row(estimates: list[Estimate], method_used: str) -> _Approximations:
        values = np.array([estimate.values for estimate in estimates])
        errors = np.array([estimate.errors for estimate in estimates])
        log_z = _approximation(request, values[case_of_row, 0], errors[case_of_row, 0], method_used)
        entropy = _approximation(request, values[case_of_row, 1], errors[case_of_row, 1], method_used)
        return _Approximations(log_z, entropy)

    if method != "tempering":
        check_chains(request, chains, f"Lower {Keyword('chains')}, and raise {Keyword('steps')} instead.")
        estimates = []
        with counted("annealing", len(distinct_rows)) as cases:
            for case in cases:
                samples = annealed_chains(request, distinct_rows[case], case, chains, steps, seed)
                estimates.append(estimate_for(distinct_rows[case], samples))
        effective_chains = np.min([estimate.effective_chains for estimate in estimates])
        by_annealing = for_each_row(estimates, "ais")
        if effective_chains >= max(_MIN_EFFECTIVE_SHARE * chains, _MIN_EFFECTIVE_CHAINS):
            return by_annealing

    pairs = max(chains // 16, 4)  # an eighth as many chains as annealing has
    may_temper = method == "tempering" or (
        method == "auto" and can_temper(request, pairs * len(distinct_rows), 4 * steps)
    )
    if may_temper and any(forbids_states(model, request.theta, request.y_at(row)) for row in distinct_rows):
        if method == "tempering":
            raise InputError("Tempering cannot count the states that this energy forbids. Use the method 'ais'.")
    elif may_temper:
        rows = np.repeat(distinct_rows, pairs)
        check_chains(request, 2 * len(rows), f"Lower {Keyword('chains')}.", rungs=count_rungs(model.sizes))
        draws = tempered_draws(request, rows, sweeps=max(steps // 4, 50), thin=max(steps, 200), kept=1, seed=seed)
        if draws.fault and method == "tempering":
            warn(
                f"The tempered chains have not mixed: {draws.fault}. The estimate may be too low. "
                f"Raise {Keyword('steps')}."
            )
        if not draws.fault or method == "tempering":
            each_case = zip(distinct_rows, stepping_stones(request, draws, len(distinct_rows)), strict=True)
            estimates = [estimate_for(row, samples) for row, samples in each_case]
            return for_each_row(estimates, "tempering")
    warn(
        f"In effect {effective_chains:.1f} of {chains} annealing chains carry the estimate, so it and its error are "
        f"likely too low. Raise {Keyword('steps')}.",
    )
    return by_annealing
