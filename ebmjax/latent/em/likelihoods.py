"""The log-likelihood of one row of a latent model, whose derivatives give EM's expected counts and the posteriors.

Its argument z holds the logarithms of the graph's conditional probabilities, followed by the contrasts of any
log-potentials. The gradient in z is EM's expected counts.

The *evidence* for a hidden state is the probability of its observed leaves, given that state. An *offset* is a zero
that is added to the logarithm of that evidence. The gradient in the offsets is the posterior of the hidden states. With
sums replaced by maxima, that gradient marks the most probable states.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...elimination.named import eliminate, elimination_order
from ...engine.reduction import map_rows
from ...engine.rows import Rows, Source
from ...limits import limits
from ...runtime.programs import program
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
        """Where each table's entries lie in θ and in z."""
        return parameters(self.graph)

    @cached_property
    def _scopes(self) -> dict[Any, tuple[str, ...]]:
        """The variables of each table, other than the leaves' tables."""
        return {key: scope for key, scope in self.graph.scopes.items() if key not in self.graph.leaves}

    @cached_property
    def _order(self) -> tuple[list[str], int]:
        """The order in which the variables are summed out, and the total cells of the tables that this builds."""
        return elimination_order(self._scopes.values(), self.graph.sizes)

    def work(self, columns: int) -> int:
        """About how many numbers are computed for one row with this many columns."""
        _, cells = self._order
        return cells + sum(self.graph.observed.values())

    def data(self, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        """The rows as this likelihood reads them, from a table's states x and covariates y."""
        return x

    def visits(self, theta: np.ndarray, counts: np.ndarray, rows: Rows) -> np.ndarray:
        """The expected number of visits to each hidden state, [k], if all hidden variables have the same states."""
        return np.vstack([counts[self.layout.index[h]] for h in self.graph.hidden]).sum(axis=0)

    def curvature(self, z: Array, rows: Source) -> Array:
        """Minus the Hessian of one row's complete-data log-likelihood in the contrasts, which is that of log Z."""
        count = len(self.layout.block)
        return jax.hessian(lambda contrasts: self.prepare(z.at[count:].set(contrasts)).log_z)(z[count:])

    def split(self, rows: Rows) -> list[Rows]:
        """These NumPy rows in parts that are quicker to sum separately. Only sequences are ever split."""
        return [rows]

    def offsets(self, x: Array, dtype: Any) -> Any:
        """A zero for each hidden state of the row x."""
        return [jnp.zeros(k, dtype) for k in self.graph.hidden.values()]

    def prepare(self, z: Array) -> Shared:
        """The tables at z, and an undirected graph's log Z, which are computed once for all rows."""
        layout = self.layout
        count = len(layout.block)
        cells = z if self.graph.directed else jnp.concatenate([z[:count], layout.potentials(z[count:])])
        emissions = {h: cells[index] for h, (_, _, index) in layout.leaf_index.items()}
        tables = [jnp.exp(cells[layout.index[key]]) for key in self._scopes]
        return Shared(emissions, tables, 0.0 if self.graph.directed else self._log_sum(tables, {}, False))

    def _log_sum(self, tables: list[Array], evidence: dict[str, Array], maximise: bool) -> Any:
        """log Σ over all states of the product of the tables and exp(`evidence`). `maximise` replaces Σ by max."""
        largest = {name: lax.stop_gradient(log_evidence.max()) for name, log_evidence in evidence.items()}
        factors = list(zip(self._scopes.values(), tables, strict=True))
        factors += [((name,), jnp.exp(evidence[name] - largest[name])) for name in evidence]
        order, _ = self._order
        _, divisors = eliminate(factors, order, lambda table: lax.stop_gradient(table.max()), maximise)
        return sum(largest.values()) + sum(map(jnp.log, divisors))

    def __call__(self, shared: Shared, x: Array, offsets: Any = None, maximise: bool = False) -> Array:
        """The log-likelihood of the row x. With `maximise`, it is log P(x, the most probable hidden states)."""
        graph = self.graph
        dtype = shared.tables[0].dtype
        evidence = dict(zip(graph.hidden, offsets, strict=True)) if offsets else {}
        for hidden, (column, state, _) in self.layout.leaf_index.items():
            indicators = (x[column] == state).astype(dtype)
            evidence[hidden] = evidence.get(hidden, 0) + indicators @ shared.emissions[hidden]
        for i, (name, size) in enumerate(graph.observed.items()):
            if name not in graph.leaves:
                is_possible = (x[i] < 0) | (x[i] == np.arange(size))
                evidence[name] = jnp.where(is_possible, 0, -jnp.inf).astype(dtype)
        return self._log_sum(shared.tables, evidence, maximise) - shared.log_z


jax.tree_util.register_static(Likelihood)


@dataclass(frozen=True)
class ChainLikelihood(Likelihood):
    """An HMM's likelihood for a sequence of any length, by the forward recursion.

    Its graph has only the first two steps. The table `h1` holds the initial probabilities, `h2` the transitions and
    `x1` the emissions.
    """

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
        parts = []
        for members, width in groups:
            if members.any():
                parts += self.split(Rows(x[members, :width], rows.weight[members], rows.weight2[members]))
        return parts

    def offsets(self, x: Array, dtype: Any) -> Any:
        return jnp.zeros((len(x), self.graph.sizes["h1"]), dtype)

    def prepare(self, z: Array) -> Shared:
        index = self.layout.index
        emissions = jnp.exp(jnp.pad(z[index["x1"].T], [(0, 1), (0, 0)]))  # [symbols + 1, k], whose last row is ones
        return Shared(emissions, [jnp.exp(z[index["h1"]]), jnp.exp(z[index["h2"]])])

    def __call__(self, shared: Shared, x: Array, offsets: Any = None, maximise: bool = False) -> Array:
        initial, transition = shared.tables
        evidence = shared.emissions[x.astype(jnp.int32)]  # a missing step's −1 picks the row of ones
        evidence = evidence if offsets is None else evidence * jnp.exp(offsets)
        # Steps after the last observed one would add expected counts that only slow EM down.
        last_observed = jnp.max(jnp.where(x >= 0, jnp.arange(len(x)), 0))
        is_counted = jnp.arange(len(x)) <= last_observed

        def step(predicted: Array, step_evidence: Array) -> tuple[Array, Array]:
            joint = predicted * step_evidence
            total = joint.max() if maximise else joint.sum()
            following = (joint[:, None] * transition).max(axis=0) if maximise else joint @ transition
            return following / total, total

        _, step_likelihoods = lax.scan(step, initial, evidence)
        return jnp.log(jnp.where(is_counted, step_likelihoods, 1)).sum()


def sequence_lengths(x: np.ndarray) -> np.ndarray:
    """The number of steps up to each row's last observed one. A row with no observed step has the full length."""
    return x.shape[1] - np.argmax(x[:, ::-1] >= 0, axis=1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Normalised:
    """A likelihood as a function of unconstrained logits, which a softmax turns into the tables' probabilities."""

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


@partial(program, static_argnames="maximise")
def hidden_states(likelihood: Likelihood, z: Array, x: Array, maximise: bool) -> Any:
    """The posteriors of each row's hidden states, or with `maximise` the indicators of the most probable ones."""
    shared = likelihood.prepare(z)
    offsets = likelihood.offsets(x[0], z.dtype)
    if maximise:
        # Tiny random offsets break ties, since the gradient of a tied maximum mixes two paths.
        rng = np.random.default_rng(0)
        size = 1e4 * float(jnp.finfo(z.dtype).eps)
        offsets = jax.tree.map(lambda a: a + size * rng.random(a.shape).astype(a.dtype), offsets)
    return map_rows(lambda row: jax.grad(lambda offsets: likelihood(shared, row, offsets, maximise))(offsets), x)
