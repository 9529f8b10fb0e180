"""The log-likelihood of one row, as the engine's per-row function of log-probabilities and contrasts.

Its gradient is EM's expected counts. Its gradient in a nudge to each hidden state's evidence is the posterior, and with
sums replaced by maxima, the most probable states.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.reduction import map_rows
from ..engine.rows import Rows, Source
from ..limits import limits
from ..runtime.programs import program
from .elimination import eliminate, elimination_order
from .graph import Graph
from .parameters import Parameters, parameters


class Shared(NamedTuple):
    emissions: Any  # log-probabilities
    tables: Any
    log_z: Any = 0.0


@dataclass(frozen=True)
class Likelihood:
    """For any graph, by variable elimination. A row has the observed variables' states, and −1 where one is missing."""

    graph: Graph
    has_covariates: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @cached_property
    def layout(self) -> Parameters:
        return parameters(self.graph)

    @cached_property
    def _scopes(self) -> dict[Any, tuple[str, ...]]:
        return {key: scope for key, scope in self.graph.scopes.items() if key not in self.graph.leaves}

    @cached_property
    def _order(self) -> tuple[list[str], int]:
        return elimination_order(self._scopes.values(), self.graph.sizes)

    def work(self, columns: int) -> int:
        """About how many numbers one row takes."""
        return self._order[1] + sum(self.graph.observed.values())

    def data(self, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        """The rows that it takes, from a table's states and covariates."""
        return x

    def visits(self, theta: np.ndarray, counts: np.ndarray, rows: Rows) -> np.ndarray:
        """How often each state is expected, from EM's counts, where all hidden variables share their states."""
        return np.vstack([counts[self.layout.index[h]] for h in self.graph.hidden]).sum(axis=0)

    def curvature(self, z: Array, rows: Source) -> Array:
        """Minus the complete-data log-likelihood's Hessian in the contrasts, for a row."""
        return prior_information(self, z)

    def split(self, rows: Rows) -> list[Rows]:
        """The host's rows, in parts that are quicker to sum apart."""
        return [rows]

    def nudges(self, x: Array, dtype: Any) -> Any:
        return [jnp.zeros(k, dtype) for k in self.graph.hidden.values()]

    def prepare(self, z: Array) -> Shared:
        layout, count = self.layout, len(self.layout.block)
        cells = z if self.graph.directed else jnp.concatenate([z[:count], layout.potentials(z[count:])])
        emissions = {h: cells[index] for h, (_, _, index) in layout.leaf_index.items()}
        tables = [jnp.exp(cells[layout.index[key]]) for key in self._scopes]
        return Shared(emissions, tables, 0.0 if self.graph.directed else self._log_sum(tables, {}, False))

    def _log_sum(self, tables: list[Array], evidence: dict[str, Array], best: bool) -> Any:
        tops = {v: lax.stop_gradient(logs.max()) for v, logs in evidence.items()}
        factors = [
            *zip(self._scopes.values(), tables, strict=True),
            *(((v,), jnp.exp(evidence[v] - tops[v])) for v in tops),
        ]
        scales = eliminate(factors, self._order[0], lambda table: lax.stop_gradient(table.max()), best)[1]
        return sum(tops.values()) + sum(map(jnp.log, scales))

    def __call__(self, shared: Shared, x: Array, nudges: Any = None, best: bool = False) -> Array:
        graph, dtype = self.graph, shared.tables[0].dtype
        evidence = dict(zip(graph.hidden, nudges, strict=True)) if nudges else {}
        for h, (column, state, _) in self.layout.leaf_index.items():
            evidence[h] = evidence.get(h, 0) + (x[column] == state).astype(dtype) @ shared.emissions[h]
        for i, (v, size) in enumerate(graph.observed.items()):
            if v not in graph.leaves:
                evidence[v] = jnp.where((x[i] < 0) | (x[i] == np.arange(size)), 0, -jnp.inf).astype(dtype)
        return self._log_sum(shared.tables, evidence, best) - shared.log_z


jax.tree_util.register_static(Likelihood)


@dataclass(frozen=True)
class ChainLikelihood(Likelihood):
    """For a sequence of any length, by the forward recursion. Its graph is the first two steps of the HMM."""

    def work(self, columns: int) -> int:
        return columns * self.graph.sizes["h1"] * (self.graph.sizes["h1"] + 4)

    def split(self, rows: Rows) -> list[Rows]:
        """Short sequences go apart from long ones and lose their padding, while that saves a third of the steps."""
        x = rows.data
        lengths = sequence_lengths(x)
        cuts = np.sort(lengths)
        savings = np.arange(1, len(x) + 1) * (x.shape[1] - cuts)
        cut = cuts[savings.argmax()]
        if savings.max() < max(x.size / 3, limits().padding_steps):
            return [rows]
        groups = [(lengths > cut, x.shape[1]), (lengths <= cut, cut)]
        parts = [Rows(x[own, :width], rows.weight[own], rows.weight2[own]) for own, width in groups if own.any()]
        return [piece for part in parts for piece in self.split(part)]

    def nudges(self, x: Array, dtype: Any) -> Any:
        return jnp.zeros((len(x), self.graph.sizes["h1"]), dtype)

    def prepare(self, z: Array) -> Shared:
        index = self.layout.index
        return Shared(
            jnp.exp(jnp.pad(z[index["x1"].T], [(0, 1), (0, 0)])), [jnp.exp(z[index[h]]) for h in ("h1", "h2")]
        )

    def __call__(self, shared: Shared, x: Array, nudges: Any = None, best: bool = False) -> Array:
        initial, transition = shared.tables
        evidence = shared.emissions[x.astype(jnp.int32)]  # a missing step's −1 picks the row of ones
        evidence = evidence if nudges is None else evidence * jnp.exp(nudges)
        # Steps after the last observed one would add expected counts that only slow EM down.
        inside = jnp.arange(len(x)) <= jnp.max(jnp.where(x >= 0, jnp.arange(len(x)), 0))

        def step(predicted: Array, now: Array) -> tuple[Array, Array]:
            joint = predicted * now
            total = joint.max() if best else joint.sum()
            following = (joint[:, None] * transition).max(axis=0) if best else joint @ transition
            return following / total, total

        return jnp.log(jnp.where(inside, lax.scan(step, initial, evidence)[1], 1)).sum()


def sequence_lengths(x: np.ndarray) -> np.ndarray:
    """The number of steps up to each row's last observed one. A row with none counts whole."""
    return x.shape[1] - np.argmax(x[:, ::-1] >= 0, axis=1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Normalised:
    """The same likelihood as a function of logits, which need not sum to anything."""

    likelihood: Likelihood

    def prepare(self, logits: Array) -> Shared:
        block = self.likelihood.layout.block
        if not len(block):  # an undirected graph without leaves
            return self.likelihood.prepare(logits)
        totals = jax.ops.segment_sum(jnp.exp(logits[: len(block)]), block, int(block[-1]) + 1)
        return self.likelihood.prepare(logits.at[: len(block)].add(-jnp.log(totals)[block]))

    def __call__(self, shared: Shared, x: Array) -> Array:
        return self.likelihood(shared, x)


@program
def row_scores(likelihood: Likelihood, z: Array, x: Array) -> Array:
    return map_rows(partial(likelihood, likelihood.prepare(z)), x)


@partial(program, static_argnames="best")
def hidden_states(likelihood: Likelihood, z: Array, x: Array, best: bool) -> Any:
    """Each row's posteriors, or with `best` the indicators of its jointly most probable states."""
    shared, nudges = likelihood.prepare(z), likelihood.nudges(x[0], z.dtype)
    if best:  # the gradient of a tied maximum would mix two paths
        rng, size = np.random.default_rng(0), 1e4 * float(jnp.finfo(z.dtype).eps)
        nudges = jax.tree.map(lambda a: a + size * rng.random(a.shape).astype(a.dtype), nudges)
    return map_rows(lambda row: jax.grad(lambda nudges: likelihood(shared, row, nudges, best))(nudges), x)


def prior_information(likelihood: Likelihood, z: Array) -> Array:
    """∇² log Z in an undirected graph's contrasts."""
    count = len(likelihood.layout.block)
    return jax.hessian(lambda free: likelihood.prepare(z.at[count:].set(free)).log_z)(z[count:])
