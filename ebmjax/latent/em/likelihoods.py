"""The log-likelihood of one row of a latent model, as a per-row function for the engine.

Its argument z holds the tables' log-probabilities, followed by the contrasts of any log-potentials. Derivatives give
the rest. The gradient in z is EM's expected counts. A *nudge* is a zero that is added to the log-evidence of a hidden
state, and the gradient in the nudges is the posterior. With sums replaced by maxima, that gradient marks the most
probable states.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...engine.reduction import map_rows
from ...engine.rows import Rows, Source
from ...limits import limits
from ...runtime.programs import program
from ..graphs.elimination import eliminate, elimination_order
from ..graphs.graph import Graph
from .parameters import Parameters, parameters


class Shared(NamedTuple):
    """What all rows share at one z: the leaves' tables, the other tables, and an undirected graph's log Z."""

    emissions: Any
    tables: Any
    log_z: Any = 0.0


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of any graph, by variable elimination.

    A row holds the observed variables' states, with −1 where one is missing.
    """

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
        """About how many numbers are computed for one row with this many columns."""
        return self._order[1] + sum(self.graph.observed.values())

    def data(self, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        """The rows as this likelihood reads them, from a table's states x and covariates y."""
        return x

    def visits(self, theta: np.ndarray, counts: np.ndarray, rows: Rows) -> np.ndarray:
        """The expected number of visits to each hidden state, [k], if all hidden variables have the same states."""
        return np.vstack([counts[self.layout.index[h]] for h in self.graph.hidden]).sum(axis=0)

    def curvature(self, z: Array, rows: Source) -> Array:
        """Minus the complete-data log-likelihood's Hessian in the contrasts, for a row."""
        return prior_information(self, z)

    def split(self, rows: Rows) -> list[Rows]:
        """NumPy rows, split into parts that are quicker to sum separately."""
        return [rows]

    def nudges(self, x: Array, dtype: Any) -> Any:
        """A zero for each hidden state of the row x."""
        return [jnp.zeros(k, dtype) for k in self.graph.hidden.values()]

    def prepare(self, z: Array) -> Shared:
        """Compute what all rows share."""
        layout = self.layout
        count = len(layout.block)
        cells = z if self.graph.directed else jnp.concatenate([z[:count], layout.potentials(z[count:])])
        emissions = {h: cells[index] for h, (_, _, index) in layout.leaf_index.items()}
        tables = [jnp.exp(cells[layout.index[key]]) for key in self._scopes]
        return Shared(emissions, tables, 0.0 if self.graph.directed else self._log_sum(tables, {}, False))

    def _log_sum(self, tables: list[Array], evidence: dict[str, Array], best: bool) -> Any:
        """The log of the sum, over all states, of the tables' product and each variable's evidence."""
        largest = {name: lax.stop_gradient(log_evidence.max()) for name, log_evidence in evidence.items()}
        factors = list(zip(self._scopes.values(), tables, strict=True))
        factors += [((name,), jnp.exp(evidence[name] - largest[name])) for name in evidence]
        order, _ = self._order
        _, divisors = eliminate(factors, order, lambda table: lax.stop_gradient(table.max()), best)
        return sum(largest.values()) + sum(map(jnp.log, divisors))

    def __call__(self, shared: Shared, x: Array, nudges: Any = None, best: bool = False) -> Array:
        graph = self.graph
        dtype = shared.tables[0].dtype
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
    """An HMM's likelihood for a sequence of any length, by the forward recursion. Its graph has the first two steps."""

    def work(self, columns: int) -> int:
        return columns * self.graph.sizes["h1"] * (self.graph.sizes["h1"] + 4)

    def split(self, rows: Rows) -> list[Rows]:
        """Separate short sequences from long ones and drop their padding, while that saves a third of the steps."""
        x = rows.data
        lengths = sequence_lengths(x)
        cuts = np.sort(lengths)
        savings = np.arange(1, len(x) + 1) * (x.shape[1] - cuts)
        cut = cuts[savings.argmax()]
        if savings.max() < max(x.size / 3, limits().padding_steps):
            return [rows]
        groups = [(lengths > cut, x.shape[1]), (lengths <= cut, cut)]
        parts = [
            Rows(x[group, :width], rows.weight[group], rows.weight2[group]) for group, width in groups if group.any()
        ]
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
    """The number of steps up to each row's last observed one. A row with no observed step has the full length."""
    return x.shape[1] - np.argmax(x[:, ::-1] >= 0, axis=1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Normalised:
    """A likelihood as a function of unconstrained logits, which a softmax turns into each row of probabilities."""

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
    """The log-likelihood of each row, [N]."""
    return map_rows(partial(likelihood, likelihood.prepare(z)), x)


@partial(program, static_argnames="best")
def hidden_states(likelihood: Likelihood, z: Array, x: Array, best: bool) -> Any:
    """Each row's posteriors, or with `best` the indicators of its jointly most probable states."""
    shared = likelihood.prepare(z)
    nudges = likelihood.nudges(x[0], z.dtype)
    if best:
        # Tiny random nudges break ties, since the gradient of a tied maximum would mix two paths.
        rng = np.random.default_rng(0)
        size = 1e4 * float(jnp.finfo(z.dtype).eps)
        nudges = jax.tree.map(lambda a: a + size * rng.random(a.shape).astype(a.dtype), nudges)
    return map_rows(lambda row: jax.grad(lambda nudges: likelihood(shared, row, nudges, best))(nudges), x)


def prior_information(likelihood: Likelihood, z: Array) -> Array:
    """The Hessian of an undirected graph's log Z, in its contrasts."""
    count = len(likelihood.layout.block)
    return jax.hessian(lambda free: likelihood.prepare(z.at[count:].set(free)).log_z)(z[count:])
