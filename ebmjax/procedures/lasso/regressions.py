"""A nodewise lasso as many small regressions, one for each site of each table, solved by proximal Newton steps.

In an Ising or ordinal model, state a of a site has the logit fields[a] + a·slopes·x, where x has the sites and then
any covariates. Its fields and slopes are one regression's parameters. Those that the model lacks, such as the site's
own slope, are held at zero.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ...engine.rows import Rows
from ...engine.solvers.proximal import Descent
from ...engine.solvers.proximal_newton import Expansion, LassoMinimum, Penalties, in_turn_on_cpu, proximal_newton
from ...fitting.problem import Problem
from ...limits import limits
from ...models.untied import Untied
from ...runtime.devices import batch_split
from ...runtime.threads import one_blas_thread

_MOST_SLOPES_PER_FIELD = 32  # with more, the Hessian costs more than the gradient steps that it saves


def has_small_regressions(problem: Problem) -> bool:
    """Whether the sites of this tied problem are such regressions, and small enough for Newton's method."""
    model = problem.model
    places = model.definition.places
    if problem.is_streamed or problem.mesh is not None or model.definition.regressions is None:
        return False
    if places is None or not places.scored or places.tied_couplings:
        return False
    slopes = len(model.sizes) + len(getattr(model.params, "weights", [[]])[0])
    fields = max(model.sizes) - 1
    return fields + slopes <= limits().regression_parameters and slopes <= _MOST_SLOPES_PER_FIELD * fields


def tables_per_batch(problem: Problem, mesh: Mesh | None) -> int:
    """How many tables of this problem's shape to solve at once. Together they share the host's work on a path."""
    is_cpu = jax.default_backend() == "cpu"
    most_cells = 2**18 if is_cpu else 2**22
    most_tables = 24 if is_cpu else 128
    cells = problem.rows.capacity * sum(q - 1 for q in problem.model.sizes)
    on_each_device = int(np.clip(most_cells // cells, 1, most_tables))
    return on_each_device * (1 if mesh is None else mesh.size)


class Regressions:
    """The regressions of one untied model on at most `tables_per_batch` tables. A `mesh` shares out the tables."""

    def __init__(self, problems: Sequence[Problem], mesh: Mesh | None) -> None:
        first = problems[0]
        assert isinstance(first.model, Untied)
        assert first.model.definition.regressions is not None
        # Each regression takes every state's field, and the slopes of state 1. These arrays are [D, S + D].
        place, coefficient = (np.hstack([a[:, :, 0], a[:, 0, 1:]]) for a in first.model.definition.regressions.design)
        self._place = place  # in the untied model's θ
        self._exists = coefficient != 0  # whether the model has the parameter
        self._order = np.flatnonzero(self._exists)[np.argsort(place[self._exists])]  # from the regressions back to θ
        self._tables = len(problems)
        # An empty place in a batch costs a CPU almost nothing, so there a fit and its resamples share one program.
        alone = len(problems) == 1 and mesh is None and jax.default_backend() != "cpu"
        self._capacity = 1 if alone else tables_per_batch(first, mesh)
        highest = first.cast(first.model.sizes) - 1
        ridge = first.cast(first.ridge[place] * self._exists)
        self._sites = jax.device_put((highest, ridge, first.free[place] & self._exists))
        self._rows = jax.device_put(jax.tree.map(self._padded, _stacked(problems)))
        self._solve = batch_split(_solve_tables, mesh)

    def _padded(self, array: np.ndarray) -> np.ndarray:
        """Add zeros for the tables that the batch lacks."""
        return np.concatenate([array, np.zeros((self._capacity - len(array), *array.shape[1:]), array.dtype)])

    def reweighted(self, weights: np.ndarray) -> "Regressions":
        """The same regressions on one table, with other weights for its distinct rows."""
        padded = np.zeros(self._rows.weight.shape, self._rows.weight.dtype)
        padded[0, : len(weights)] = weights
        other = copy(self)
        other._rows = self._rows._replace(weight=jax.device_put(padded))
        return other

    def descend(
        self, strength: np.ndarray, theta: np.ndarray, running: np.ndarray, tol: np.ndarray, max_steps: int
    ) -> Descent:
        """Solve the `running` regressions, and give the others a loss of 0. Each array lists the tables in turn."""
        tables = self._tables
        parameters = [a.reshape(tables, -1)[:, self._place] * self._exists for a in (strength, theta)]
        blocks = [a.reshape(tables, -1) for a in (running, tol)]
        batch = (self._rows, *map(self._padded, parameters + blocks))
        with one_blas_thread():
            minima = self._solve((*self._sites, np.int32(max_steps)), batch)
            minima = LassoMinimum._make(np.asarray(a)[:tables].reshape(tables, -1) for a in minima)
        unused: Any = np.zeros(0)  # only gradient steps have lengths and past values
        return Descent(
            theta=minima.theta[:, self._order].ravel(),
            gradient=minima.gradient[:, self._order].ravel(),
            loss=minima.loss.ravel(),
            length=unused,
            decrement=minima.decrement.ravel(),
            running=minima.running.ravel(),
            values=unused,
            steps=minima.steps.max(initial=0),
        )


def _stacked(problems: Sequence[Problem]) -> Rows:
    """The tables' distinct rows, [T, N, …], padded to a length that the source table's shape sets."""
    length = max(64, 1 << (problems[0].rows.capacity - 1).bit_length())
    tables = []
    for problem in problems:
        rows = problem.rows.sample
        x, y, *_ = rows.data
        predictors = x if y is None else problem.cast(np.column_stack([x, y]))
        tables.append(rows._replace(data=predictors, used=np.int32(len(rows.weight))).padded(length))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *tables)


def site_expansion(rows: Rows, site: Array, highest: Array, theta: Array) -> Expansion:
    """The value, gradient and Hessian of minus one site's log-likelihood. Its states are 0 to `highest`.

    θ holds the site's fields and then its slopes. The derivatives are written by hand so that, mapped over the sites,
    the sums over rows become matrix products with features that all the sites share. A test compares them with JAX's.
    """
    length, predictors = rows.data.shape
    count = len(theta) - predictors  # of the fields
    states = np.arange(count + 1, dtype=theta.dtype)[:, None]
    fields = jnp.where(states <= highest, jnp.pad(theta[:count], (1, 0))[:, None], -jnp.inf)
    predictor_pairs = np.triu_indices(predictors)
    state_pairs = np.triu_indices(count + 1, 1)

    def kernel(chunk: Rows) -> tuple[Array, ...]:
        # Rows are the last axis, and sums over the states are written out, which a CPU runs faster.
        x = chunk.data.T.astype(theta.dtype)
        weight = chunk.weight
        logits = fields + states * (theta[count:] @ x)
        logits -= reduce(jnp.maximum, logits)
        odds = jnp.exp(logits)
        total = sum(odds)
        p = odds / total
        seen = states == x[site]
        deviation = states - sum(states * p)
        loss = (jnp.log(total) - sum(jnp.where(seen, logits, 0))) @ weight
        field_gradient = (p - seen)[1:] @ weight
        slope_gradient = x @ (weight * sum(p * (states - x[site])))
        products = (p[state_pairs[0]] * p[state_pairs[1]]) @ weight
        mixed_hessian = (weight * p * deviation)[1:] @ x.T
        slope_hessian = (x[predictor_pairs[0]] * x[predictor_pairs[1]]) @ (weight * sum(p * deviation**2))
        return loss, field_gradient, slope_gradient, products, mixed_hessian, slope_hessian

    # A CPU skips the chunks that are all padding, and keeps one in its cache.
    size = int(np.clip(length // 8, 64, 256)) if jax.default_backend() == "cpu" else 4096
    loss, field_gradient, slope_gradient, products, mixed_hessian, slope_hessian = rows.reduce(kernel, chunk=size)
    # As a sum over the other states, p(1 − p) keeps its digits when p is near 1.
    products = _symmetric(products, state_pairs)
    field_hessian = (jnp.diag(products.sum(axis=1)) - products)[1:, 1:]
    hessian = jnp.block([[field_hessian, mixed_hessian], [mixed_hessian.T, _symmetric(slope_hessian, predictor_pairs)]])
    return Expansion(loss, jnp.concatenate([field_gradient, slope_gradient]), hessian)


def _symmetric(entries: Array, pairs: tuple[np.ndarray, ...]) -> Array:
    """The symmetric matrix with these entries at these pairs of indices, and zeros elsewhere."""
    place = np.full((pairs[1].max() + 1,) * 2, len(entries))
    place[pairs] = place[pairs[::-1]] = np.arange(len(entries))
    return jnp.pad(entries, (0, 1))[place]


def _max_logit_change(ranges: Array, highest: Array, step: Array) -> Array:
    """The most by which a step moves the log-odds of two of a site's states, within the predictors' `ranges`."""
    count = len(step) - ranges.shape[1]
    states = np.arange(count + 1, dtype=step.dtype)
    ends = step[count:] * ranges
    extremes = jnp.stack([ends.min(axis=0), ends.max(axis=0)]).sum(axis=1, keepdims=True)
    logits = (jnp.pad(step[:count], (1, 0)) + states * extremes) * (states <= highest)
    return jnp.max(logits[:, :, None] - logits[:, None])


def _solve_tables(highest: Array, ridge: Array, free: Array, max_steps: Array, tables: Any) -> LassoMinimum:
    """Solve the regression of each of D sites in each of T tables.

    `tables` holds the rows [T, N, …], the strengths and starts [T, D, P], and `running` and `tol` [T, D].
    """

    def solve_table(rows: Rows, strength: Array, *start: Array) -> LassoMinimum:
        ranges = jnp.stack([rows.data.min(axis=0), rows.data.max(axis=0)]).astype(highest.dtype)

        def solve_site(site: Array, penalties: Penalties, theta: Array, running: Array, tol: Array) -> LassoMinimum:
            expand = partial(site_expansion, rows, site, highest[site])
            max_logit_change = partial(_max_logit_change, ranges, highest[site])
            return proximal_newton(expand, max_logit_change, penalties, theta, running, tol, max_steps)

        return jax.vmap(solve_site)(jnp.arange(len(highest)), Penalties(strength, ridge, free), *start)

    return jax.vmap(in_turn_on_cpu(solve_table))(*tables)
