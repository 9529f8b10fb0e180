"""A plan for a factor graph, and the exact answers that it gives for any tables on that graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..runtime.programs import program
from .ordering import candidate_cliques, interaction_graph
from .passes import Reduction, backward, forward, log_sum_exp, maximum
from .stages import EliminationStage, EliminationTree

_CLOSE = 4  # an order with this many times the cells of another is taken to be slower


@dataclass(frozen=True, eq=False, repr=False)
class EliminationPlan:
    """How to sum over the D sites of one factor graph. Its methods are pure, and take the same two arguments.

    `tables` holds an array of energies [F, Q, …, Q] for each array of `scopes`, where Q is the largest size. An energy
    of +inf forbids its states, and the entries for states that a site lacks are ignored. `clamp` [D] gives the state at
    which each site is held, or −1 where it is free.
    """

    scopes: tuple[np.ndarray, ...]
    sizes: np.ndarray
    stages: tuple[EliminationStage, ...]

    @property
    def cells(self) -> int:
        """The table entries that one pass writes, padding included. A gradient holds two to four times as many."""
        return sum(stage.cells for stage in self.stages)

    @property
    def width(self) -> int:
        """The most neighbors that a site has when it is eliminated: 1 for a tree, and n for an n × n lattice."""
        return max(len(stage.shape) for stage in self.stages) - 1

    @partial(program, static_argnums=0)
    def log_sum(self, tables: Sequence[Array], clamp: Any = None) -> Array:
        """log Σ exp(−E) over the free sites. If every state is forbidden it is −inf, with derivatives of zero."""
        return self._forward(tables, self._fields(tables, clamp), log_sum_exp)[0]

    @partial(program, static_argnums=0)
    def marginals(self, tables: Sequence[Array], clamp: Any = None) -> Array:
        """The probability of each state of each site, [D, Q]. They are NaN if every state is forbidden."""
        log_sum_and_marginals = jax.value_and_grad(lambda fields: self._forward(tables, fields, log_sum_exp)[0])
        log_sum, marginals = log_sum_and_marginals(self._fields(tables, clamp))
        # Rounding can leave a probability just outside [0, 1].
        bounded = jnp.where(marginals < 0, 0, jnp.where(marginals > 1, 1, marginals))
        return jnp.where(jnp.isfinite(log_sum), bounded, jnp.nan)

    @partial(program, static_argnums=0)
    def most_probable(self, tables: Sequence[Array], clamp: Any = None) -> Array:
        """One configuration [D] of least energy. It is all −1 if every state is forbidden."""
        largest, joints = self._forward(tables, self._fields(tables, clamp), maximum)
        states = backward(self.stages, joints, 1, lambda _, log_weights: log_weights.argmax(axis=0))
        return jnp.where(jnp.isfinite(largest), states[0], -1)

    @partial(program, static_argnums=(0, 3))
    def draws(self, tables: Sequence[Array], key: Array, count: int, clamp: Any = None) -> Array:
        """Independent configurations [count, D]. They are all −1 if every state is forbidden."""

        def draw(site: Array, log_weights: Array) -> Array:
            return jax.random.categorical(jax.random.fold_in(key, site), log_weights - log_weights.max(axis=0), axis=0)

        log_sum, joints = self._forward(tables, self._fields(tables, clamp), log_sum_exp)
        return jnp.where(jnp.isfinite(log_sum), backward(self.stages, joints, count, draw), -1)

    def _fields(self, tables: Sequence[Array], clamp: Any) -> Array:
        """Log-weights [D, Q], which are 0 for the states that a site may take and −inf for the others."""
        states = np.arange(self.sizes.max(), dtype=np.int32)
        is_allowed = states < self.sizes[:, None]
        if clamp is not None:
            held = jnp.asarray(clamp)
            if held.shape != self.sizes.shape:
                raise ValueError(f"clamp must have a state for each of {len(self.sizes)} sites; got {held.shape}.")
            is_allowed = is_allowed & ((held[:, None] < 0) | (held[:, None] == states))
        return jnp.where(is_allowed, 0, -jnp.inf).astype(jnp.result_type(float, *tables))

    def _forward(self, tables: Sequence[Array], fields: Array, reduce: Reduction) -> tuple[Array, list[Array]]:
        """Reduce −E plus the `fields` over all states. Also returns the tables of the cliques."""
        most_states = fields.shape[1]
        shapes = [(len(scope), *[most_states] * scope.shape[1]) for scope in self.scopes]
        if [table.shape for table in tables] != shapes:
            raise ValueError(f"The scopes need tables of shapes {shapes}; got {[table.shape for table in tables]}.")
        log_weights = [-table.astype(fields.dtype) for table in tables]
        merged = []
        for scopes in _by_arity(self.scopes):
            same_arity = [table for table in log_weights if table.ndim == 1 + scopes.shape[1]]
            merged.append(self._flattened(scopes, jnp.concatenate(same_arity)))
        total, joints = forward(self.stages, merged, fields, reduce)
        total += sum(table.sum() for table in log_weights if table.ndim == 1)
        return jnp.where(total == -jnp.inf, -jnp.inf, total), joints

    def _flattened(self, scopes: np.ndarray, tables: Array) -> Array:
        """Log-weights [F, Q, …, Q] as [F, Qᵏ], with −inf for the states that a site lacks."""
        for axis, sites in enumerate(scopes.T, start=1):
            exists = np.arange(tables.shape[axis]) < self.sizes[sites, None]
            if not exists.all():
                other_axes = [other for other in range(1, tables.ndim) if other != axis]
                tables = jnp.where(np.expand_dims(exists, other_axes), tables, -jnp.inf)
        return tables.reshape(len(tables), -1)


def _by_arity(scopes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The scopes in one array for each number of sites, other than zero."""
    arities = sorted({scope.shape[1] for scope in scopes if scope.size})
    return [np.concatenate([scope for scope in scopes if scope.shape[1] == arity]) for arity in arities]


def plan_elimination(scopes: Sequence[Any], sizes: Sequence[int], most_cells: float) -> EliminationPlan | None:
    """The cheapest plan that is found for a factor graph, or None if it has more than `most_cells` cells.

    `scopes` holds integer arrays [F, k], each with the sites of F factors of k sites. `sizes` gives each site's number
    of states. A chain of three binary sites, with no energy, has eight equally likely states:

    >>> plan = plan_elimination([np.array([[0, 1], [1, 2]])], [2, 2, 2], most_cells=1000)
    >>> round(float(jnp.exp(plan.log_sum([jnp.zeros((2, 2, 2))]))))
    8
    """
    site_sizes = np.asarray(sizes, np.int32)
    scopes = tuple(np.asarray(scope, np.int32) for scope in scopes)
    for scope in scopes:
        if scope.ndim != 2 or ((scope < 0) | (scope >= len(sizes))).any():
            raise ValueError(f"Each array of scopes must be [F, k], with sites from 0 to {len(sizes) - 1}.")
    merged = _by_arity(scopes)
    candidates = candidate_cliques(interaction_graph(merged, len(sizes)), site_sizes, most_cells)
    trees = [EliminationTree(cliques, merged, site_sizes) for cliques in candidates]
    # Only the trees that might be the cheapest are laid out.
    cutoff = min([most_cells, *(_CLOSE * tree.padded_cells() for tree in trees)])
    plans = [EliminationPlan(scopes, site_sizes, tree.stages()) for tree in trees if tree.padded_cells() <= cutoff]
    affordable = [plan for plan in plans if plan.cells <= most_cells]
    return min(affordable, key=lambda plan: sum(stage.cost for stage in plan.stages), default=None)
