"""From the arguments of `asymptotics` to a `Population`: what the truth is, and whether to enumerate or sample it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.sizes import check_covariance_size
from ...errors import InputError, listing, unknown, warn
from ...estimators.row import Row
from ...fitting import Fit
from ...keywords import Keyword
from ...models import Model
from ...models.copies import frozen_model
from ...runtime.memory import release_programs
from ...runtime.packed_y import taking_same_y
from ...runtime.threads import one_blas_thread
from ...sampling.enumeration import MAX_ENUMERATED, all_states, count_text
from ...sampling.exact import EnumeratedSums
from ...sampling.kernels import Kernel
from ...sampling.query import Query, check_counts, method_with, query
from ..arguments import flat_theta
from .distributions import Drawn, Enumerated, Population
from .draws import drawn_rows, faults_of_given_draws, given_rows, independent_sampler
from .states import in_every_context, weighted_states

DRAWS = 2**16
SWEEPS = 200

_MAX_AUTOMATIC_STATES = 2**22  # the method `auto` samples a population that is larger than this
_THREADED_PARAMETERS = 1000  # with fewer, BLAS is faster on one thread


@contextmanager
def population(
    model: Model,
    params: Any,
    *,
    truth: Any = None,
    y: Any = None,
    method: str = "exact",
    draws: Any = DRAWS,
    sweeps: int = SWEEPS,
    seed: int = 0,
    tempering: bool | None = None,
    kernel: Kernel | None = None,
) -> Iterator[Population]:
    """The population that these arguments of `asymptotics` describe. In the scope, JAX has the host's precision."""
    has_given_draws = np.ndim(draws) > 0
    check_counts(draws=1 if has_given_draws else draws, sweeps=sweeps, seed=seed)
    if has_given_draws and (truth is not None or method == "exact" or kernel is not None):
        raise InputError("Your own draws stand for the model at params. Leave out truth, kernel and method='exact'.")
    method = method_with(kernel, method)
    if params is None and truth is None:
        raise InputError("Give the true parameters, such as fit.params.")
    theta = flat_theta(model, getattr(model, "params", None) if params is None else params)
    check_covariance_size(model.size)
    release_programs()
    threads = one_blas_thread() if model.size < _THREADED_PARAMETERS else nullcontext()
    with query(model, model.unflatten(theta), y, None, kernel=kernel) as fitted, threads:
        source = fitted if truth is None else _true_distribution(fitted, truth)
        about_model = (fitted.model, None if params is None else fitted.theta, truth is None)
        result: Population
        if has_given_draws:
            rows, run_length = given_rows(fitted, draws)
            result = Drawn(*about_model, rows, (), fitted, SWEEPS, run_length, "given draws")
            result = replace(result, notes=faults_of_given_draws(fitted, result.groups()))
        elif is_sampled(fitted, method, _MAX_AUTOMATIC_STATES) and isinstance(source, Query):
            sampler = None if tempering else independent_sampler(source, method, sweeps)
            rows, run_length, notes, kernel = drawn_rows(source, sampler, model.size, draws, sweeps, seed, tempering)
            origin = "independent draws" if kernel is None else f"{kernel.name} draws"
            source = replace(source, given_kernel=kernel)
            result = Drawn(*about_model, rows, notes, source, sweeps, run_length, origin, sampler)
        else:
            check_enumerable(fitted)
            logits, contexts, shares = _enumerate(fitted, source)
            states = state_rows(model, contexts)
            has_impossible = bool(np.isinf(logits).any())
            rows = weighted_states(states, logits, shares, fitted.theta.dtype, replace_impossible=has_impossible)
            result = Enumerated(*about_model, rows, (), contexts, logits)
        for note in result.notes:
            warn(note)
        yield result


@contextmanager
def enumerated(model: Model, params: Any, y: Any) -> Iterator[Enumerated]:
    """The model's own distribution at `params`, for the functions that need every state."""
    with population(model, params, y=y) as result:
        assert isinstance(result, Enumerated)
        yield result


def is_sampled(source: Query, method: str, max_enumerated: int) -> bool:
    """Whether to sample, given the user's `method` and the largest population that `auto` enumerates."""
    methods = ["auto", "exact", "gibbs"]
    if method not in methods:
        raise unknown("method", method, methods)
    return method == "gibbs" or (method == "auto" and _enumerated_size(source) > max_enumerated)


def check_enumerable(source: Query) -> None:
    """Refuse to enumerate a population whose rows would take too much memory."""
    if _enumerated_size(source) > MAX_ENUMERATED:
        each = "" if source.y is None else f" for each of {len(source.cases()[0]):,} distinct rows of y"
        raise InputError(
            f"There are {count_text(source.model.sizes)} states{each}: too many to enumerate, where the limit is 2^24. "
            f"Use a smaller model; asymptotics, compare and sweep can sample, with {Keyword('method', 'auto')}"
            f" or {Keyword('method', 'gibbs')}."
        )


def _enumerated_size(source: Query) -> int:
    """The size of the enumerated rows, in states. Each row holds its y, and four numbers of y count as one state."""
    y_size = 0 if source.y is None else source.y[0].size
    return math.prod(source.model.sizes) * len(source.cases()[0]) * (1 + y_size // 4)


def distinct_contexts(source: Query) -> tuple[np.ndarray | None, np.ndarray]:
    """The distinct rows of y, [K, …] or None, and the share of all rows that each has, [K]."""
    first_rows, case_of_row = source.cases()
    return source.y_at(first_rows), np.bincount(case_of_row) / len(case_of_row)


def state_rows(model: Model, contexts: np.ndarray | None) -> Row:
    """Every state in every context as NumPy rows, in the smallest integer type that holds a state."""
    states = all_states(model.sizes).astype(np.min_scalar_type(-max(model.sizes)), order="C")
    return in_every_context(states, contexts)


def _enumerate(fitted: Query, source: Query | np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The true logits [K, S], their contexts, and the contexts' shares [K]."""
    if isinstance(source, Query):
        sums = EnumeratedSums(source)
        logits = np.stack([sums.logits(case).ravel() for case in range(len(sums.first_rows))])
        return logits, *distinct_contexts(fitted)
    # A table of probabilities has a row for each row of y, even where two rows of y are equal.
    return source, fitted.y_at(np.arange(len(source))), np.full(len(source), 1 / len(source))


def _true_distribution(fitted: Query, truth: Any) -> Query | np.ndarray:
    """The user's `truth`, as a query to another model or as log-probabilities [rows of y, S]."""
    if isinstance(truth, Fit):
        return _true_model(fitted, truth.model, truth.params)
    if isinstance(truth, tuple | list) and len(truth) == 2 and isinstance(truth[0], Model):
        return _true_model(fitted, *truth)
    return _true_logits(fitted, truth)


def _true_model(fitted: Query, true_model: Model, true_params: Any) -> Query:
    model = fitted.model
    if true_model.sizes != model.sizes or (true_model.conditional and not model.conditional):
        raise InputError(
            f"The truth must have the model's sites, with sizes {listing(model.sizes)}, and may need y only if the "
            f"model does. It is {true_model!r}, with sizes {listing(true_model.sizes)}."
        )
    if model.labels and true_model.labels and model.labels != true_model.labels:
        raise InputError(
            f"The truth's sites are {listing(true_model.labels)}, but the model's are {listing(model.labels)}."
        )
    if true_model.conditional:
        true_model = taking_same_y(true_model, model)
    frozen = frozen_model(true_model, fitted.y_at(0) if true_model.conditional else None)
    return replace(fitted, model=frozen, theta=flat_theta(frozen, true_params).astype(fitted.theta.dtype))


def _true_logits(fitted: Query, probabilities: Any) -> np.ndarray:
    model = fitted.model
    row_count = len(fitted.clamp)
    state_count = math.prod(model.sizes)
    try:
        table = np.asarray(probabilities, float)
    except (TypeError, ValueError):
        table = np.zeros(0)
    leading = (row_count,) if model.conditional else ()
    if table.shape not in ((*leading, state_count), (*leading, *model.sizes)):
        raise InputError(
            f"truth must be a Fit, a pair (model, params), or the states' probabilities with shape "
            f"{(*leading, *model.sizes)}, which may be flat over the sites with the last changing fastest."
        )
    table = table.reshape(row_count, state_count)
    if not (np.isfinite(table).all() and table.min() >= 0 and table.sum(axis=1).min() > 0):
        raise InputError("The probabilities in truth must be finite, at least 0, and not all 0.")
    with np.errstate(divide="ignore"):
        return np.log(table)
