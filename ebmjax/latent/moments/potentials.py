"""An undirected graph's log-potentials from its hidden marginals, by the library's own criteria and solvers.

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
from ..distribution import Tables
from ..elimination import product
from ..graph import Graph
from ..parameters import parameters
from .planning import Plan
from .views import stochastic

Marginals = Mapping[tuple[str, ...], np.ndarray]

PENALTY = 1.5  # on the squared contrasts, against the summed criterion. Without it, noisy marginals let fits diverge.
_NEWTON_SIZE = 100  # the most contrasts that Newton's method fits. L-BFGS fits more.
_MAX_STEPS = 2_000
_MAX_TOTAL_WEIGHT = 1e6  # A larger sample, or a population, is scaled down to this many rows.
_CANCELLATION = 12  # Signed weights cancel, so a gradient has up to about this many times the usual rounding error.


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Contrasts:
    """A Potts model's criterion as a function of the graph's contrasts."""

    graph: Graph
    estimator: str

    @cached_property
    def _parts(self) -> tuple[Criterion, np.ndarray]:
        graph, layout = self.graph, parameters(self.graph)
        names = list(graph._core)
        model = Potts({v: graph.sizes[v] for v in names}, gauge="full", graph=graph._core)
        pairs = [(names[i], names[j]) for i, j in model.pairs]
        tables = [
            *(layout.index[v] for v in names),
            *(layout.index[p] if p in layout.index else layout.index[p[::-1]].T for p in pairs),
        ]
        return Criterion(model, NAMED[self.estimator]), np.concatenate([a.ravel() for a in tables]) - len(layout.block)

    def prepare(self, free: Array) -> Any:
        return self._parts[0].prepare(parameters(self.graph).potentials(free)[self._parts[1]])

    def __call__(self, shared: Any, row: Row) -> Array:
        return self._parts[0](shared, row)


def _supervised_rows(graph: Graph, marginals: Marginals) -> tuple[Row, np.ndarray]:
    """Rows whose signed weights give the features the marginals' means, which is all that the likelihood sees."""
    site = {v: i for i, v in enumerate(graph._core)}
    edges = [key for key in graph.scopes if isinstance(key, tuple)]
    terms: dict[tuple[str, ...], np.ndarray] = {edge: marginals[edge] for edge in edges}
    sides: dict[str, list[np.ndarray]] = {v: [] for v in site}
    for a, b in edges:
        sides[a].append(marginals[a, b].sum(axis=1))
        sides[b].append(marginals[a, b].sum(axis=0))
    terms |= {(v,): (1 - len(own)) * np.mean(own or [marginals[v,]], axis=0) for v, own in sides.items()}
    x, weights = [np.zeros((1, len(site)), np.int16)], []
    for scope, table in terms.items():
        x.append(np.zeros((table.size, len(site)), np.int16))
        x[-1][:, [site[v] for v in scope]] = all_states(table.shape)
        weights.append(table.ravel())
    return Row(np.vstack(x)), np.concatenate([[1 - sum(map(np.sum, weights))], *weights])


def _neighborhood_rows(plan: Plan, marginals: Marginals) -> tuple[Row, np.ndarray]:
    """Rows that run through each variable's neighborhood, with its probability as that component's weight.

    Variables whose neighborhoods do not meet share rows, so the number of rows does not grow with the graph.
    """
    graph, core = plan.graph, plan.graph._core
    site, colors = {v: i for i, v in enumerate(core)}, nx.greedy_color(nx.power(core, 2))
    x, weights = [], []
    for color in sorted(set(colors.values())):
        members = [v for v in core if colors[v] == color]
        count = max(math.prod(graph.sizes[u] for u in (v, *core[v])) for v in members)
        x.append(np.zeros((count, len(site)), np.int16))
        weights.append(np.zeros((count, len(site))))
        for v in members:
            flat = {piece: marginals[piece].reshape(graph.sizes[v], -1) for piece in plan._pieces[v]}
            factors = [(piece, stochastic(table).reshape(marginals[piece].shape)) for piece, table in flat.items()]
            own = np.mean([table.sum(axis=1) for table in flat.values()], axis=0)
            joint = product([((v,), own), *factors], scope := (v, *core[v]))
            x[-1][: joint.size, [site[u] for u in scope]] = all_states(joint.shape)
            weights[-1][: joint.size, site[v]] = joint.ravel()
    return Row(np.vstack(x), None, np.vstack(weights)), np.ones(sum(map(len, x)))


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
    ridge = np.asarray(PENALTY * total_weight / n, dtype)
    objective = jax.device_put(Objective(_criterion(graph, plan.estimator), Rows(data, weight, weight), ridge))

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


_criterion = lru_cache(maxsize=32)(_Contrasts)
