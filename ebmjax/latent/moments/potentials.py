"""Fits an undirected graph's log-potentials to its hidden marginals, by likelihood or pseudolikelihood.

The leaves are conditional on their parents, so they factor out of both criteria, and the fit is over the other
variables.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import Array

from ...elimination.named import product
from ...engine.loops import HostLoop
from ...engine.minimise import minimise
from ...engine.objective import Objective
from ...engine.rows import Rows
from ...engine.scale import Scale
from ...engine.status import Status
from ...estimators.estimator import NAMED
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...fitting.options import Options
from ...fitting.plan import TIGHT_TOL, Task, choose_plan, default_tol
from ...models import Potts
from ...runtime.progress import Progress
from ...sampling.enumeration import all_states
from ..em.parameters import parameters
from ..graphs.distribution import Tables
from ..graphs.graph import Graph
from .planning import Plan
from .views import stochastic

Marginals = Mapping[tuple[str, ...], np.ndarray]

# The ridge on the squared contrasts, against the summed criterion. Without it, noisy marginals let a fit diverge.
_RIDGE = 1.5
_NEWTON_SIZE = 100  # the most contrasts that Newton's method fits. L-BFGS fits more.
_MAX_STEPS = 2_000
_MAX_TOTAL_WEIGHT = 1e6  # A larger sample, or a population, is scaled down to this many rows.
_CANCELLATION = 12  # Signed weights cancel, so a gradient has up to about this many times the usual rounding error.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Contrasts:
    """One row's criterion under a Potts model, as a function of the contrasts of the graph's log-potentials."""

    graph: Graph
    estimator: str

    @cached_property
    def _criterion(self) -> Criterion:
        """The criterion of a Potts model on the graph without its leaves, with a parameter for each cell."""
        core = self.graph._core
        model = Potts({name: self.graph.sizes[name] for name in core}, gauge="full", graph=core)
        return Criterion(model, NAMED[self.estimator])

    @cached_property
    def _cells(self) -> np.ndarray:
        """For each parameter of that Potts model, its place among the graph's log-potentials."""
        layout = parameters(self.graph)
        names = list(self.graph._core)
        tables = [layout.index[name] for name in names]
        model = self._criterion.model
        assert isinstance(model, Potts)
        for i, j in model.pairs:
            edge = (names[i], names[j])
            tables.append(layout.index[edge] if edge in layout.index else layout.index[edge[::-1]].T)
        return np.concatenate([table.ravel() for table in tables]) - len(layout.block)

    def prepare(self, contrasts: Array) -> Any:
        return self._criterion.prepare(parameters(self.graph).potentials(contrasts)[self._cells])

    def __call__(self, shared: Any, row: Row) -> Array:
        return self._criterion(shared, row)


# Equal graphs share one instance, and so build their Potts model once.
_row_function = lru_cache(maxsize=32)(_Contrasts)


def _supervised_rows(graph: Graph, marginals: Marginals) -> tuple[Row, np.ndarray]:
    """Rows with signed weights that sum to 1, under which each edge and each variable has the given marginal.

    The likelihood depends on the rows only through those marginals. Each edge gives a row for each of its cells, with
    all other variables in state 0. Each variable gives rows that remove what its edges count more than once. A row
    of zeros takes the rest of the weight.
    """
    site = {name: i for i, name in enumerate(graph._core)}
    edges = [scope for scope in graph.scopes if isinstance(scope, tuple)]
    terms: dict[tuple[str, ...], np.ndarray] = {edge: marginals[edge] for edge in edges}
    margins_of_edges: dict[str, list[np.ndarray]] = {name: [] for name in site}
    for first, second in edges:
        margins_of_edges[first].append(marginals[first, second].sum(axis=1))
        margins_of_edges[second].append(marginals[first, second].sum(axis=0))
    for name, margins in margins_of_edges.items():
        marginal = np.mean(margins, axis=0) if margins else marginals[name,]
        terms[name,] = (1 - len(margins)) * marginal

    blocks = [np.zeros((1, len(site)), np.int16)]
    weights = []
    for scope, table in terms.items():
        states = np.zeros((table.size, len(site)), np.int16)
        states[:, [site[name] for name in scope]] = all_states(table.shape)
        blocks.append(states)
        weights.append(table.ravel())
    weight_of_zeros = 1 - sum(map(np.sum, weights))
    return Row(np.vstack(blocks)), np.concatenate([[weight_of_zeros], *weights])


def _neighborhood_rows(plan: Plan, marginals: Marginals) -> tuple[Row, np.ndarray]:
    """Rows that run through the joint states of each variable and its neighbors, and the rows' weights, which are 1.

    A state's probability is the weight of that variable's component of the pseudolikelihood. Variables whose
    neighborhoods do not meet share rows, so the number of rows does not grow with the graph.
    """
    graph = plan.graph
    core = graph._core
    site = {name: i for i, name in enumerate(core)}
    colors = nx.greedy_color(nx.power(core, 2))
    blocks = []
    component_weights = []
    for color in sorted(set(colors.values())):
        scopes = {name: (name, *core[name]) for name in core if colors[name] == color}
        row_count = max(math.prod(graph.sizes[name] for name in scope) for scope in scopes.values())
        states = np.zeros((row_count, len(site)), np.int16)
        weights = np.zeros((row_count, len(site)))
        for centre, scope in scopes.items():
            joint = _neighborhood_marginal(plan, marginals, scope)
            states[: joint.size, [site[name] for name in scope]] = all_states(joint.shape)
            weights[: joint.size, site[centre]] = joint.ravel()
        blocks.append(states)
        component_weights.append(weights)
    x = np.vstack(blocks)
    return Row(x, None, np.vstack(component_weights)), np.ones(len(x))


def _neighborhood_marginal(plan: Plan, marginals: Marginals, scope: tuple[str, ...]) -> np.ndarray:
    """The joint distribution of the variable `scope[0]` and its neighbors, with an axis for each.

    The plan splits the neighbors into pieces that are independent given the variable. Each piece has a marginal.
    """
    centre = scope[0]
    by_centre = {piece: marginals[piece].reshape(plan.graph.sizes[centre], -1) for piece in plan._pieces[centre]}
    conditionals = [(piece, stochastic(table).reshape(marginals[piece].shape)) for piece, table in by_centre.items()]
    centre_marginal = np.mean([table.sum(axis=1) for table in by_centre.values()], axis=0)
    return product([((centre,), centre_marginal), *conditionals], scope)


def fit_potentials(
    plan: Plan, graph: Graph, marginals: Marginals, n: float, dtype: np.dtype, progress: Progress
) -> tuple[Tables, bool]:
    """The log-potentials that give these marginals, and whether their fit converged.

    `graph` is the plan's graph, or that graph without its ties. n is the sample size, which may be infinite.
    """
    layout = parameters(graph)
    size = layout.contrasts.shape[1]
    total_weight = min(n, _MAX_TOTAL_WEIGHT)
    if plan.estimator == "pl":
        data, shares = _neighborhood_rows(plan, marginals)
        data = data._replace(weights=np.asarray(data.weights, dtype))
    else:
        data, shares = _supervised_rows(graph, marginals)
    weight = (total_weight * shares).astype(dtype)
    ridge = np.asarray(_RIDGE * total_weight / n, dtype)
    objective = jax.device_put(Objective(_row_function(graph, plan.estimator), Rows(data, weight, weight), ridge))

    scale = Scale(np.ones((), dtype), np.ones((), dtype))
    options = Options(
        optimizer="newton" if size <= _NEWTON_SIZE else "lbfgs",
        tol=float(default_tol(TIGHT_TOL, scale, _CANCELLATION**2 * total_weight, size, dtype)),
        max_steps=_MAX_STEPS,
    )
    solvers = choose_plan(Task(size, dtype, total_weight, scale), options)
    basis = jax.tree_util.Partial(jnp.multiply, np.asarray(total_weight**-0.5, dtype))
    label = f"potentials by {plan.estimator}"
    minimum = minimise(objective, np.zeros(size, dtype), solvers, lambda theta: basis, HostLoop(progress), label)

    tables = layout.tables(layout.cells(np.concatenate([np.zeros(len(layout.block)), minimum.theta])))
    potentials = {key: table for key, table in tables.items() if not graph._is_conditional(key)}
    return potentials, minimum.status == Status.CONVERGED
