"""The log partition function and the entropy: exact where possible, and otherwise by annealing or tempering."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..keywords import Keyword
from ..models import Model
from ..runtime.host import Seed, on_host
from .approximation import Approximation
from .bounds import Estimate, from_below
from .exact import exact_sums
from .exact.base import check_energy
from .kernels import Kernel
from .known_rows import KnownRows
from .lengthening import annealed_cases, judge
from .narrow_modes import Weighted, energies_in_blocks, narrow_modes
from .query import Query, check_chains, check_counts, query
from .stepping_stones import tempered_samples

_SAMPLING_METHODS = ("ais", "tempering")
_TEMPERING_STEPS = 1000


@on_host()
def log_partition(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    method: str = "auto",
    chains: int = 256,
    steps: int | None = None,
    seed: Seed = 0,
    init: Any = None,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> Approximation:
    """log Z = log Σ_x exp(−E(x)), with its standard `error`, and between the bounds `lower` and `upper`.

    `method` is `exact`, for a narrow graph or for up to 2^24 states (for an RBM, of its smaller layer); `ais`, which
    anneals; `auto`, which is exact if it can be and otherwise anneals; or `tempering`, which runs an eighth as many
    tempered chains for `steps` sweeps after their burn-in, and gives no upper bound.

    Annealing takes `chains` chains forwards from the independent sites of the rows `init` [N, D], with one sweep of the
    `kernel` at each of `steps` temperatures. They give the estimate and the lower bound. As many go in reverse from the
    rows. They give the upper bound, which treats the rows as drawn from the model, and is infinite without rows. For a
    conditional model, give a row for each row of y. Unless `steps` is given, it grows until the bounds are within 0.2
    nats, or the work reaches a few minutes. A `FitWarning` says if they stay apart, or cross.

    Both sampling methods can miss a narrow mode. So such modes are sought from the rows, and from the states in which
    all sites agree, and their mass is estimated separately. Nothing can account for a mode that no chain found.

    Infinite parameters only say which states are allowed: their terms are left out of E.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(3)
    >>> round(float(ebm.log_partition(model, model.params)), 4)
    2.0794
    """
    with query(model, params, y, None, guarded=False, kernel=kernel) as request:
        # The stand-ins for infinity add one amount to every allowed state's energy, and twice that if they are doubled.
        at_double = request.at_double
        log_sums = None if method in _SAMPLING_METHODS else _exact_log_sums(request.model, request.theta, y, method)
        if log_sums is None:
            return _sampled(request.guarded(), method, chains, steps, seed, init).log_z
        if at_double is not None:
            log_sums = 2 * log_sums - _exact_log_sums(request.model, at_double, y, method)
        return _exact(request, log_sums)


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
    steps: int | None = None,
    seed: Seed = 0,
    init: Any = None,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> Approximation:
    """−Σ_x P(x) log P(x) = log Z + E[E], in nats. The arguments are those of `log_partition`.

    A sampled entropy has an `error`, but no bounds.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> round(float(ebm.entropy(model, model.params).value / np.log(2)), 4)  # in bits
    2.0
    """
    with query(model, params, y, None, guarded=False, kernel=kernel) as request:
        exact = exact_sums(request, method, _SAMPLING_METHODS, math.inf)
        if exact is not None:
            return _exact(request, exact.entropies())
        return _sampled(request.guarded(), method, chains, steps, seed, init).entropy


def _exact(request: Query, values: np.ndarray) -> Approximation:
    """The result for the user, from each row's exact value, [N]."""
    value: Any = float(values[0]) if request.single else values
    return Approximation(value, 0.0 if request.single else np.zeros_like(values), "exact", value, value)


class _Approximations(NamedTuple):
    """log Z and the entropy, which come from the same computation."""

    log_z: Approximation
    entropy: Approximation


def _sampled(request: Query, method: str, chains: int, steps: int | None, seed: int, init: Any) -> _Approximations:
    """log Z and the entropy by tempering, if that is the method, and otherwise by annealing."""
    check_counts(chains=chains, steps=1 if steps is None else steps, seed=seed)
    distinct_rows, case_of_row = request.cases()
    known = KnownRows.of(request, init)
    if method == "tempering":
        samples = tempered_samples(request, chains, steps or _TEMPERING_STEPS, seed)
        rng = np.random.default_rng(seed)
        estimates = [
            from_below(chains_of_row, narrow_modes(request, row, known.some(rng), chains_of_row.x, rng))
            for row, chains_of_row in zip(distinct_rows, samples, strict=True)
        ]
        note = "Tempering gives no upper bound on log Z."
    else:
        method = "ais"
        check_chains(request, chains, f"Lower {Keyword('chains')}, and raise {Keyword('steps')} instead.")
        cases = annealed_cases(request, known, chains, steps, seed)
        note = judge(cases, chose_steps=steps is not None)
        samples = [case.samples for case in cases]
        estimates = [case.estimate if case.has_rows else case.estimate._replace(upper=math.inf) for case in cases]
    if request.at_double is not None:
        estimates = [_without_stand_ins(request, *each) for each in zip(distinct_rows, samples, estimates, strict=True)]

    def for_each_row(numbers: Any) -> Any:
        return float(numbers[0]) if request.single else np.array(numbers)[case_of_row]

    log_z, entropy = map(for_each_row, np.transpose([estimate.values for estimate in estimates]))
    log_z_error, entropy_error = map(for_each_row, np.transpose([estimate.errors for estimate in estimates]))
    lower = for_each_row([estimate.lower for estimate in estimates])
    upper = for_each_row([estimate.upper for estimate in estimates])
    unbounded = for_each_row([math.inf] * len(estimates))
    return _Approximations(
        Approximation(log_z, log_z_error, method, lower, upper, note),
        Approximation(entropy, entropy_error, method, -unbounded, unbounded, "A sampled entropy has no bounds."),
    )


def _without_stand_ins(request: Query, row: int, samples: Weighted, estimate: Estimate) -> Estimate:
    """The estimate without the amount that the stand-ins for infinity add to every allowed state's energy."""
    assert request.at_double is not None
    y = request.y_at(row)
    once, twice = (
        energies_in_blocks(request.model, theta, y, samples.x) for theta in (request.theta, request.at_double)
    )
    is_finite = np.isfinite(once)
    return estimate.shifted(np.min(twice[is_finite] - once[is_finite], initial=np.inf))
