"""A population on the host: its weighted rows, and the random tables that can be sampled from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import jax
import numpy as np

from ...engine.rows import Rows
from ...errors import InputError
from ...estimators import Estimator
from ...estimators.estimator import frozen_for
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...models import Model
from ...sampling.chains import independent_draws
from ...sampling.exact import EliminatedSums
from ...sampling.query import Query

GROUPS = 16  # draws come in this many independent groups, whose spread gives their Monte Carlo errors

# A table has room for the expected number of distinct states plus this many standard deviations of that number.
_CAPACITY_DEVIATIONS = 6
_CAPACITY_STEP = 16
_LEAST_COARSE_CAPACITY = 256  # a shorter table would not save the time that its program takes to compile


@dataclass(frozen=True)
class Population:
    """The true distribution of the rows, and the model that is fitted to it.

    Attributes:
        model: the frozen model.
        theta: the true parameters if `well_specified`. Otherwise they are what a bias is measured from, or None.
        well_specified: whether the true distribution is the model's at `theta`.
        rows: NumPy rows whose weights sum to 1.
        notes: the reasons, if any, why the rows are draws that do not follow the true distribution.
    """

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
        """True if the rows are draws that failed their checks, as when the chains have not mixed."""
        return bool(self.notes)

    @cached_property
    def device_rows(self) -> Rows:
        return jax.device_put(self.rows)

    @property
    def example_y(self) -> np.ndarray | None:
        """One row of y, or None if the model has no y."""
        return None if self.rows.data.y is None else self.rows.data.y[0]

    def criterion(self, estimator: Estimator) -> Criterion:
        """The estimator's criterion m(θ, row) for this population's rows."""
        return Criterion(self.model, frozen_for(estimator, self.model, self.example_y))

    def row_capacity(self, n: int, coarse: bool) -> int:
        """A round length that nearly always holds the distinct rows of a sample of n, so that one program fits all.

        A `coarse` length has more padding, but is the same for most true parameters, which then share that program.
        """
        return n

    def tables(self, n: int, seed: int, numbers: np.ndarray, capacity: int = 0) -> Rows:
        """Samples of n rows, with a leading axis for the tables. Each depends only on n, the seed and its number.

        If equal rows are merged, the tables are padded to at least the `capacity`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Enumerated(Population):
    """A population whose rows are all S states in each of K contexts, as `weighted_states` gives them.

    Attributes:
        contexts: the distinct rows of y, [K, …], or None.
        logits: the states' log-probabilities [K, S], up to a constant in each context.
    """

    contexts: np.ndarray | None
    logits: np.ndarray

    def criterion(self, estimator: Estimator) -> Criterion:
        return replace(super().criterion(estimator), contexts=self.contexts)

    def row_capacity(self, n: int, coarse: bool) -> int:
        p = self.rows.weight.astype(float).clip(max=1 - 1e-12)
        p_seen = -np.expm1(n * np.log1p(-p))
        enough = p_seen.sum() + _CAPACITY_DEVIATIONS * math.sqrt(p_seen @ (1 - p_seen)) + 2
        power_of_two = 2 ** int(math.log2(enough))
        step = max(_LEAST_COARSE_CAPACITY, power_of_two) if coarse else max(_CAPACITY_STEP, power_of_two // 8)
        return min(n, len(p), step * math.ceil(enough / step))

    def tables(self, n: int, seed: int, numbers: np.ndarray, capacity: int = 0) -> Rows:
        samples = [self._sample(n, np.random.default_rng([seed, n, number])) for number in numbers]
        shape = (len(samples), max(capacity, *(len(states) for states, _ in samples)))
        places = np.empty(shape, int)
        counts = np.zeros(shape, self.dtype)
        for table, (states, state_counts) in enumerate(samples):
            places[table] = states[-1]  # The padding is a state that occurs, where the criterion is finite.
            places[table, : len(states)] = states
            counts[table, : len(states)] = state_counts
        return Rows(jax.tree.map(itemgetter(places), self.rows.data), counts, counts)

    @cached_property
    def _probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' probabilities in float64, and their running sum."""
        p = self.rows.weight / self.rows.weight.sum(dtype=float)
        return p, np.cumsum(p)

    def _sample(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the distinct states in a sample of n rows, and their counts."""
        p, cumulative = self._probabilities
        if n < len(p):
            return np.unique(cumulative.searchsorted(cumulative[-1] * rng.random(n), "right"), return_counts=True)
        counts = rng.multinomial(n, p)
        seen = np.flatnonzero(counts)
        return seen, counts[seen]


@dataclass(frozen=True)
class Drawn(Population):
    """A population whose rows are equally weighted draws, in `GROUPS` independent groups of successive rows.

    Attributes:
        source: the true model, its parameters, its rows of y and its kernel.
        sweeps: the burn-in of the chains that give `tables`.
        run_length: the rows come in runs of this length, which share a y and are nearly independent.
        origin: what the rows are, in words: `independent draws`, `given draws`, or a kernel's, as `Gibbs draws`.
        sampler: the variable elimination that gives independent draws from the `source`, if its graph is narrow.
    """

    source: Query
    sweeps: int
    run_length: int
    origin: str
    sampler: EliminatedSums | None = None

    def groups(self) -> list[Rows]:
        """Each group's rows, with the weights that they have in the whole population."""
        size = len(self.rows.weight) // GROUPS
        return [jax.tree.map(itemgetter(slice(k * size, (k + 1) * size)), self.rows) for k in range(GROUPS)]

    def tables(self, n: int, seed: int, numbers: np.ndarray, capacity: int = 0) -> Rows:
        ones = np.ones((len(numbers), n), self.dtype)
        source = self.source
        if self.sampler is not None:
            generators = [np.random.default_rng([seed, n, number]) for number in numbers]
            y_rows = np.stack([rng.integers(len(source.clamp), size=n) for rng in generators])
            drawn = np.stack(list(map(self.sampler.draws, y_rows, generators)), dtype=np.int16, casting="unsafe")
            return Rows(Row(drawn, source.y_at(y_rows)), ones, ones)
        x, y, is_finite = independent_draws(
            source.model, source.kernel, source.theta, source.y, seed, numbers, self.sweeps, n
        )
        if not is_finite:
            raise InputError("The energy is NaN or infinite at a sampled state. Check it and the parameters.")
        return Rows(Row(x, y), ones, ones)
