"""The true distribution as weighted rows: every state with its probability, or Gibbs draws."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ..engine.rows import Rows
from ..engine.sizes import check_covariance_size
from ..errors import InputError, listing, unknown, warn
from ..estimators import Estimator
from ..estimators.estimator import frozen_for
from ..estimators.row import Row
from ..estimators.row_function import Criterion
from ..fitting import Fit
from ..models import Model
from ..models.copies import frozen_model
from ..runtime.memory import release_programs
from ..runtime.threads import one_blas_thread
from ..sampling.enumeration import MAX_ENUMERATED, all_states, count_text
from ..sampling.gibbs import independent_draws
from ..sampling.query import Query, check_counts, query
from ..sampling.runs import mixed_draws
from .common import flat
from .given_draws import fault_of_draws, given_states

DRAWS, SWEEPS = 2**16, 200
DRAWS_PER_PARAMETER = 20
GROUPS = 16  # of chains, for the jackknife
_AUTO_ENUMERATED = 2**22
_THIN = 10
_UNMIXED = (
    "The Gibbs chains have not mixed ({}), so the draws are not the model's and the Monte Carlo errors are "
    "too small. Raise --sweeps (sweeps=). asymptotics and compare also take tempering=True, for well-separated modes."
)


@dataclass(frozen=True)
class Population:
    """Host rows whose weights sum to 1. `theta` is the truth if `well_specified`, and otherwise a reference or None."""

    model: Model
    theta: np.ndarray | None
    well_specified: bool
    rows: Rows
    notes: tuple[str, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.rows.weight.dtype

    @property
    def unmixed(self) -> bool:
        """Whether the rows are from Gibbs chains that have not mixed, which is all that the notes can say."""
        return bool(self.notes)

    @cached_property
    def device_rows(self) -> Rows:
        return jax.device_put(self.rows)

    @property
    def example_y(self) -> np.ndarray | None:
        return None if self.rows.data.y is None else self.rows.data.y[0]

    def criterion(self, estimator: Estimator) -> Criterion:
        return Criterion(self.model, frozen_for(estimator, self.model, self.example_y))

    def row_capacity(self, n: int) -> int:
        """The length that `tables` all but always gives to a table of n rows, so that one compiled program serves."""
        return n

    def tables(self, n: int, seed: int, numbers: np.ndarray) -> Rows:
        """Samples of n rows, with a leading axis for the tables. Each depends only on n, the seed and its number."""
        raise NotImplementedError


@dataclass(frozen=True)
class Enumerated(Population):
    """Every state for each distinct y in `contexts`. `logits` [K, S] are log-probabilities, up to a constant per y.

    A state that cannot occur is replaced by one that can, with no weight, since m need not be finite there.
    """

    contexts: np.ndarray | None
    logits: np.ndarray

    def criterion(self, estimator: Estimator) -> Criterion:
        return replace(super().criterion(estimator), contexts=self.contexts)

    @cached_property
    def _probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        p = self.rows.weight / self.rows.weight.sum(dtype=float)
        return p, np.cumsum(p)

    def row_capacity(self, n: int) -> int:
        seen = -np.expm1(n * np.log1p(-self.rows.weight.astype(float).clip(max=1 - 1e-12)))
        return min(n, len(seen), 16 * math.ceil((seen.sum() + 6 * math.sqrt(seen @ (1 - seen)) + 2) / 16))

    def tables(self, n: int, seed: int, numbers: np.ndarray) -> Rows:
        samples = [self._sample(n, np.random.default_rng([seed, n, number])) for number in numbers]
        if n not in self._row_capacities:
            self._row_capacities[n] = self.row_capacity(n)
        length = max(self._row_capacities[n], *(len(states) for states, _ in samples))
        places = np.stack([states.take(np.arange(length), mode="clip") for states, _ in samples])
        counts = np.stack([np.pad(counts, (0, length - len(counts))) for _, counts in samples]).astype(self.dtype)
        return Rows(jax.tree.map(itemgetter(places), self.rows.data), counts, counts)

    @cached_property
    def _row_capacities(self) -> dict[int, int]:
        return {}

    def _sample(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The states that n rows have, and their counts."""
        p, below = self._probabilities
        if n < len(p):
            seen, counts = np.unique(below.searchsorted(below[-1] * rng.random(n), "right"), return_counts=True)
        else:
            counts = rng.multinomial(n, p)
            counts = counts[seen := np.flatnonzero(counts)]
        return seen, counts


@dataclass(frozen=True)
class Drawn(Population):
    """Gibbs draws, in `GROUPS` independent runs of rows. Each `width` rows share a y, and are about independent."""

    source: Query
    sweeps: int
    width: int

    def groups(self) -> list[Rows]:
        """Each group's rows, with the weights that they have in the whole."""
        size = len(self.rows.weight) // GROUPS
        return [jax.tree.map(lambda a, k=k: a[k * size : (k + 1) * size], self.rows) for k in range(GROUPS)]

    def tables(self, n: int, seed: int, numbers: np.ndarray) -> Rows:
        source = self.source
        x, y, finite = independent_draws(source.model, source.theta, source.y, seed, numbers, self.sweeps, n)
        if not finite:
            raise InputError("The energy is NaN or infinite at a sampled state. Check it and the parameters.")
        ones = np.ones(x.shape[:2], self.dtype)
        return Rows(Row(x, y), ones, ones)


_Known = tuple[Model, np.ndarray | None, bool]  # the first fields of a `Population`


def _take(y: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if y is None else y[rows]


def _enumerated_size(source: Query) -> int:
    """A row of y is repeated for every state, and four of its numbers take the room of one state."""
    y_size = 0 if source.y is None else source.y[0].size
    return math.prod(source.model.sizes) * len(source.cases()[0]) * (1 + y_size // 4)


def is_sampled(source: Query, method: str, most_enumerated: int) -> bool:
    """Whether to draw, given the user's choice of method."""
    if method not in ("auto", "exact", "gibbs"):
        raise unknown("method", method, ["auto", "exact", "gibbs"])
    return method == "gibbs" or (method == "auto" and _enumerated_size(source) > most_enumerated)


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
    _uniform: bool = False,
) -> Iterator[Population]:
    """The validated population, inside the host layer's precision scope. The arguments are `asymptotics`'s."""
    is_given = np.ndim(draws) > 0
    check_counts(draws=1 if is_given else draws, sweeps=sweeps, seed=seed)
    if is_given and (truth is not None or method == "exact"):
        raise InputError("Your own draws stand for the model at params. Leave out truth and method='exact'.")
    if params is None and truth is None:
        raise InputError("Give the true parameters, such as fit.params.")
    theta = flat(model, getattr(model, "params", None) if params is None else params)
    check_covariance_size(model.size)
    release_programs()
    with (
        query(model, model.unflatten(theta), y, None) as own,
        one_blas_thread() if model.size < 1000 else nullcontext(),
    ):
        source = own if truth is None else _source(own, truth)
        known = (own.model, None if params is None else own.theta, truth is None)
        if is_given:
            yield _given(known, own, draws)
            return
        first, case = own.cases()
        if is_sampled(own, method, _AUTO_ENUMERATED) and isinstance(source, Query):
            yield _drawn(known, source, draws, sweeps, seed, tempering)
            return
        if _enumerated_size(own) > MAX_ENUMERATED:
            each = "" if own.y is None else f" for each of {len(first):,} distinct rows of y"
            raise InputError(
                f"There are {count_text(model.sizes)} states{each}: too many to enumerate, where the limit is 2^24. "
                "Use a smaller model; asymptotics, compare and sweep can sample, with --method gibbs (method='gibbs')."
            )
        if _uniform:
            logits = np.zeros((len(first), math.prod(model.sizes)))
        else:
            logits = np.stack([a.ravel() for *_, a in source.enumerated()]) if isinstance(source, Query) else source
        if len(logits) != len(first) or not isinstance(source, Query):
            first = case = np.arange(len(logits))  # a table has a row for each row of y, equal or not
        yield _enumerated(known, logits, _take(own.y, first), np.bincount(case) / len(case), own.theta.dtype)


@contextmanager
def enumerated(model: Model, params: Any, y: Any, uniform: bool = False) -> Iterator[Enumerated]:
    """The model's own distribution, or the `uniform` one, for the functions that need every state."""
    with population(model, params, y=y, _uniform=uniform) as every:
        assert isinstance(every, Enumerated)
        yield every


def _source(own: Query, truth: Any) -> Query | np.ndarray:
    """Another model to ask, or log-probabilities [rows of y, S]."""
    model = own.model
    truth = (truth.model, truth.params) if isinstance(truth, Fit) else truth
    if isinstance(truth, tuple | list) and len(truth) == 2 and isinstance(other := truth[0], Model):
        if other.sizes != model.sizes or other.conditional > model.conditional:
            raise InputError(
                f"The truth must have the model's sites, with sizes {listing(model.sizes)}, and may need y only if the "
                f"model does. It is {other!r}, with sizes {listing(other.sizes)}."
            )
        if model.labels and other.labels and model.labels != other.labels:
            raise InputError(
                f"The truth's sites are {listing(other.labels)}, but the model's are {listing(model.labels)}."
            )
        other = frozen_model(other, own.y[0] if other.conditional and own.y is not None else None)
        return replace(own, model=other, theta=flat(other, truth[1]).astype(own.theta.dtype))
    cases, count = len(own.clamp), math.prod(model.sizes)
    try:
        table = np.asarray(truth, float)
    except (TypeError, ValueError):
        table = np.zeros(0)
    lead = (cases,) * model.conditional
    if table.shape not in ((*lead, count), (*lead, *model.sizes)):
        raise InputError(
            f"truth must be a Fit, a pair (model, params), or the states' probabilities with shape "
            f"{(*lead, *model.sizes)}, which may be flat over the sites with the last changing fastest."
        )
    table = table.reshape(cases, count)
    if not (np.isfinite(table).all() and table.min() >= 0 and table.sum(axis=1).min() > 0):
        raise InputError("The probabilities in truth must be finite, at least 0, and not all 0.")
    with np.errstate(divide="ignore"):
        return np.log(table)


def _enumerated(known: _Known, logits: np.ndarray, contexts: Any, shares: np.ndarray, dtype: np.dtype) -> Enumerated:
    sizes, (cases, count) = known[0].sizes, logits.shape
    mass = np.exp(logits - logits.max(axis=1, keepdims=True))
    weight = (mass * (shares / mass.sum(axis=1))[:, None]).ravel().astype(dtype)
    x = all_states(sizes).astype(np.min_scalar_type(-max(sizes)), order="C")
    row = Row(x)
    if contexts is not None or np.isinf(logits).any():
        states = np.where(np.isinf(logits), logits.argmax(axis=1, keepdims=True), np.arange(count))
        context = None if contexts is None else np.repeat(np.arange(cases, dtype=np.int32), count)
        row = Row(x[states.ravel()], None if contexts is None else contexts[context], None, context)
    return Enumerated(*known, Rows(row, weight, weight), (), contexts, logits)


def check_enough_draws(draws: int, size: int, flag: str = "--draws") -> None:
    if draws < DRAWS_PER_PARAMETER * size:
        raise InputError(
            f"{draws:,} draws are too few for {size:,} parameters. Raise {flag} (draws=) to at least "
            f"{DRAWS_PER_PARAMETER * size:,}."
        )


def _equal_rows(x: np.ndarray, y: Any, dtype: np.dtype) -> Rows:
    weight = np.full(len(x), 1 / len(x), dtype)
    return Rows(Row(x, y), weight, weight)


def _drawn(known: _Known, source: Query, draws: int, sweeps: int, seed: int, tempering: bool | None) -> Drawn:
    model, cases = known[0], len(source.clamp)
    check_enough_draws(draws, model.size)
    width = 64 if cases == 1 else 8
    # Each group sees every y equally often, unless there are too many: then each has its own random share of them.
    per_group = -(-draws // (GROUPS * width))
    rng = np.random.default_rng(seed)
    if cases <= per_group:
        slots = np.tile(np.arange(cases), GROUPS * -(-64 // (cases * width)))
    else:
        slots = rng.permutation(np.resize(rng.permutation(cases), GROUPS * per_group))
    kept, pairs = -(-draws // (len(slots) * width)), width // 2
    found = mixed_draws(
        source, np.repeat(slots, pairs), sweeps, _THIN, kept, seed, rows_per_tempered_pair=pairs, tempering=tempering
    )
    x = found.x.reshape(len(slots), width, kept, -1).swapaxes(1, 2).reshape(-1, len(model.sizes))
    notes = (_UNMIXED.format(found.fault),) if found.fault else ()
    for note in notes:
        warn(note)
    rows = _equal_rows(x, _take(source.y, np.repeat(slots, kept * width)), source.theta.dtype)
    return Drawn(*known, rows, notes, source, sweeps, width)


def _given(known: _Known, source: Query, draws: Any) -> Drawn:
    states = given_states(source, draws, GROUPS)
    _, cases, kept, sites = states.shape
    check_enough_draws(GROUPS * cases * kept, known[0].size)
    # Successive draws may be alike, so each run of `width` takes draws that lie far apart.
    width = max(divisor for divisor in range(1, 65) if kept % divisor == 0)
    width = kept if width == 1 else width
    x = states.reshape(GROUPS, cases, width, -1, sites).swapaxes(2, 3).reshape(-1, sites)
    y = _take(source.y, np.tile(np.repeat(np.arange(cases), kept), GROUPS))
    drawn = Drawn(*known, _equal_rows(x, y, source.theta.dtype), (), source, SWEEPS, width)
    if fault := fault_of_draws(source, drawn.groups()):
        warn(fault)
    return replace(drawn, notes=(fault,) if fault else ())
