"""Exact answers by variable elimination, for a batch of cases at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...elimination import EliminationPlan
from ...engine.batches import concatenated, counter, map_batches
from ...engine.reduction import map_rows, power_of_two_within
from ...models import Model
from ...runtime.programs import program
from ...runtime.progress import stage
from ..query import Query
from .base import ExactSums, check_energy
from .held_sites import tables_given

# A batch works through about this many table entries, which takes under a second, before it returns to Python.
_BATCH_CELLS = 2**26
# The draws from one forward pass may cover this many states of sites, or as many as the pass has entries.
_DRAWN_CELLS = 2**20


@dataclass(frozen=True)
class PlannedGraph:
    """A model's factor graph with a plan for it. The plan cuts out the `held` sites, which every row clamps."""

    model: Model
    plan: EliminationPlan
    held: tuple[int, ...] = ()

    def tables(self, theta: Array, y: Any, clamp: Any = None) -> tuple[Array, ...]:
        """The tables of energies for the plan, at θ and one row of y."""
        y = y if self.model.conditional else None  # A true model may ignore the y of the one fitted to it.
        graph = self.model.definition.factor_graph(y)
        assert graph is not None
        tables = graph.tables(self.model.unflatten(theta), y)
        if not self.held:
            return tables
        is_held = np.isin(np.arange(len(self.model.sizes)), self.held)
        return tables_given(graph.scopes, tables, is_held, clamp)


jax.tree_util.register_static(PlannedGraph)


class _Case(NamedTuple):
    """One row's y and clamped states, and a seed for its draws. Each is None if there is none."""

    y: Any
    clamp: Any
    seed: Any


class EliminatedSums(ExactSums):
    """`ExactSums` for a narrow graph. Each question compiles one program, however many cases there are."""

    def __init__(self, query: Query, graph: PlannedGraph) -> None:
        super().__init__(query)
        self.graph = graph

    @property
    def work(self) -> int:
        """The table entries that one pass over all the cases writes."""
        return len(self.first_rows) * self.graph.plan.cells

    def log_sums(self) -> np.ndarray:
        values = self._answers(_log_sum, self.first_rows).astype(float)
        check_energy((values < np.inf).all())
        return values[self.case_of_row]

    def entropies(self) -> np.ndarray:
        values = self._answers(_entropy, self.first_rows).astype(float)
        check_energy(np.isfinite(values).all())
        return values.clip(0)[self.case_of_row]

    def marginals(self) -> np.ndarray:
        values = self._answers(_marginals, self.first_rows).astype(float)
        check_energy(np.isfinite(values).all())
        return values[self.case_of_row]

    def most_probable(self) -> np.ndarray:
        x = self._answers(_most_probable, self.first_rows)
        check_energy(x.min() >= 0)
        return x[self.case_of_row].astype(int)

    def draws(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Each forward pass gives `count` draws of one case, and a case has as many passes as its rows need.
        cases, case_of_draw, wanted = np.unique(self.case_of_row[rows], return_inverse=True, return_counts=True)
        sizes = self.query.model.sizes
        most_draws = max(_DRAWN_CELLS, self.graph.plan.cells) / (len(sizes) * max(sizes))
        count = power_of_two_within(min(wanted.mean(), most_draws))
        passes = -(-wanted // count)
        seeds = rng.integers(2**32, size=(passes.sum(), 2), dtype=np.uint32)
        drawn = self._answers(_Draws(count), self.first_rows[np.repeat(cases, passes)], seeds, count * sum(sizes))
        check_energy(drawn.min() >= 0)
        unused = passes * count - wanted
        places = np.empty(len(rows), int)
        places[np.argsort(case_of_draw, kind="stable")] = np.arange(len(rows))
        places += (np.cumsum(unused) - unused)[case_of_draw]
        return drawn.reshape(-1, len(sizes))[places].astype(int)

    def _answers(
        self, question: Callable[..., Array], rows: np.ndarray, seeds: Any = None, more_cells: int = 0
    ) -> np.ndarray:
        """The answers to one question for these rows. Each takes one pass, and `more_cells` of other work."""
        query = self.query
        is_clamped = query.clamp[self.first_rows].max() >= 0

        def answer(numbers: np.ndarray) -> Any:
            clamp = query.clamp[rows[numbers]] if is_clamped else None
            cases = _Case(query.y_at(rows[numbers]), clamp, None if seeds is None else seeds[numbers])
            return _answer_batch(question, self.graph, query.theta, numbers, cases)

        # Widths are powers of two, so that similar numbers of rows share a program.
        widest = _BATCH_CELLS / (self.graph.plan.cells + more_cells)
        width = power_of_two_within(min(2 * len(rows) - 1, widest))
        with stage("eliminating the sites") as progress:
            report = counter(progress, "eliminating the sites: {} passes", len(rows))
            batches = map_batches(answer, range(len(rows)), width=width, serial=True, report=report)
            return concatenated(batches, len(rows))


@partial(program, static_argnames="question")
def _answer_batch(question: Any, graph: PlannedGraph, theta: Array, numbers: Array, cases: _Case) -> Array:
    """The answer for each case, in bounded memory. The `numbers` give the length, as the cases may be empty."""

    @jax.jit  # `map_rows` traces it twice
    def answer(numbered: tuple[Array, _Case]) -> Array:
        _, case = numbered
        return question(graph.plan, graph.tables(theta, case.y, case.clamp), case)

    return map_rows(answer, (numbers, cases))


def _log_sum(plan: EliminationPlan, tables: Any, case: _Case) -> Array:
    return plan.log_sum(tables, case.clamp)


def _entropy(plan: EliminationPlan, tables: Any, case: _Case) -> Array:
    """log Z + E[E]. The mean energy is minus the derivative of log Z as all the energies are scaled up."""
    finite_tables = tuple(jnp.where(jnp.isfinite(table), table, 0) for table in tables)
    log_sum, slope = jax.jvp(lambda tables: plan.log_sum(tables, case.clamp), (tuple(tables),), (finite_tables,))
    return log_sum - slope


def _marginals(plan: EliminationPlan, tables: Any, case: _Case) -> Array:
    return plan.marginals(tables, case.clamp)


def _most_probable(plan: EliminationPlan, tables: Any, case: _Case) -> Array:
    return plan.most_probable(tables, case.clamp).astype(jnp.int16)


@dataclass(frozen=True)
class _Draws:
    """The question that asks for `count` draws."""

    count: int

    def __call__(self, plan: EliminationPlan, tables: Any, case: _Case) -> Array:
        key = jax.random.wrap_key_data(case.seed, impl="threefry2x32")
        return plan.draws(tables, key, self.count, case.clamp).astype(jnp.int16)
