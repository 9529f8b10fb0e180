"""Check a shortcut against the plain energy.

A change is the difference in energy between a row and the same row with one site in another state. A shortcut gives
many changes at once. The plain energy gives each by evaluating the changed row, which is slow but surely right.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..tracing.large_constants import jit_passing_constants
from ..tracing.snapshot import has_float64, in_clean_thread
from .routes import Route

if TYPE_CHECKING:
    from ..definition import Definition

# A case is one row with some of its changes. Cases are compared a batch at a time, by programs of one shape.
_CHANGES_PER_CASE = 32
_CASES_PER_BATCH = 8
_CELLS_PER_BATCH = 2**18  # A batch has fewer cases if its rows would have more sites in all than this.
_MOST_CHANGES = 512  # The most changes of one row that are compared.
_MOST_CELLS = 2**21  # The most sites in all the compared neighbors of one row.
_ENTRIES_PER_CELL = 32  # Reading this many entries of a captured matrix takes about as long as one site's terms do.
_LARGE_CONSTANT = 2**20  # From this many entries, a captured array is not built into the plain energy's program.
_START_ROWS = 12  # The number of made-up rows on which a shortcut is compared near the start.
_AS_IF_INFINITE = 1e3  # A change this large leaves a state as improbable as an infinite change does.


class Agreement(NamedTuple):
    """The result of a comparison.

    Attributes:
        compared: the number of changes at which the plain energy is defined.
        mismatch: a description of a change that the shortcut gets wrong, if there is one.
    """

    compared: int
    mismatch: str | None = None

    @property
    def is_confirmed(self) -> bool:
        return self.compared > 0 and self.mismatch is None


class _Batch(NamedTuple):
    """Rows x [B, D] with their y, and for each row the `site` [B, K] and new `state` of some changes."""

    x: Any
    y: Any
    site: Any
    state: Any


class _Plain(NamedTuple):
    """The plain energy's `changes` [B, K] from the rows' `energies` [B].

    `gradient` is that of the sum of the changes times `weights`. `row_gradient` is the part that the rows' own energies
    take from it, and so sets its rounding.
    """

    changes: Any
    energies: Any
    weights: Any
    gradient: Any
    row_gradient: Any


class Comparison:
    """Compares a route to single-site changes with the model's plain energy.

    The plain energy is evaluated in float64 where the device has it, and the shortcut also in the parameters' own type.
    With `gradients`, the changes' gradients in the parameters are compared too, but only in float64. In float32,
    rounding could put the shortcut and the energy on different sides of a kink.
    """

    def __init__(self, definition: "Definition", route: Route, *, gradients: bool, one_row_at_a_time: bool) -> None:
        self._sizes = np.array(definition.sizes)
        self._start = definition.layout.start
        self._has_gradients = gradients and has_float64()
        captured = max((snapshot.largest_constant for snapshot in definition.snapshots), default=0)
        compiled: Any = jit_passing_constants if captured >= _LARGE_CONSTANT else jax.jit
        self._plain = compiled(partial(_plain_changes, definition, self._has_gradients))
        self._fast = jax.jit(partial(_fast_changes, definition, route))
        sites = len(self._sizes)
        # The plain energy reads all of a captured matrix for each change, so such a row counts as a longer one.
        self._cells = max(sites, captured // _ENTRIES_PER_CELL)
        self._changes_per_row = min(
            int(np.clip(_MOST_CELLS // self._cells, 8, _MOST_CHANGES)), self._sizes.sum() - sites
        )
        self._changes_per_case = min(self._changes_per_row, _CHANGES_PER_CASE)
        self._batch_size = 1 if one_row_at_a_time else int(np.clip(_CELLS_PER_BATCH // sites, 1, _CASES_PER_BATCH))

    def near_start(self, y: Any, dtype: Any = np.float64) -> Agreement:
        """Compare at random parameters near the model's start. `y` is one row of covariates.

        The start itself would not do, since a term that the shortcut misses may vanish where the parameters are zero.
        """
        rng = np.random.default_rng(0)
        x = spanning_rows(self._sizes, _START_ROWS)
        y = None if y is None else np.broadcast_to(y, (len(x), *np.shape(y)))
        for spread in (0.5, 0.05, 0.005):  # a large perturbation may leave the energy's domain
            theta = (self._start + spread * rng.normal(size=self._start.size)).astype(dtype)
            agreement = self._compare(theta, self._batches(x, y, self._changes_per_row), dtype == np.float64)
            if agreement.compared:
                break
        return agreement

    def on_table(self, theta: np.ndarray, x: Any, y: Any, most_rows: int) -> Agreement:
        """Compare at θ, on at most `most_rows` rows from all over the table x, y. If x is None, states are made up."""
        cells_per_case = self._cells * self._changes_per_case
        most_cases = int(np.clip(_START_ROWS * _MOST_CELLS // cells_per_case, 1, most_rows))
        rows = rows_to_compare([table for table in (x, y) if table is not None], most_cases)
        if x is None:
            rows = np.resize(rows, max(len(rows), _START_ROWS))
        x = spanning_rows(self._sizes, len(rows)) if x is None else x[rows]
        changes = min(self._changes_per_row, self._changes_per_case * max(most_cases // len(rows), 1))
        batches = self._batches(x, None if y is None else y[rows], changes)
        return self._compare(theta, batches, jax.enable_x64.value)

    def _batches(self, x: np.ndarray, y: Any, changes_per_row: int) -> Iterator[_Batch]:
        """Batches of cases, with `changes_per_row` changes of each row, chosen at random."""
        rng = np.random.default_rng(0)
        x = x.astype(np.int32)
        sites, shifts = np.nonzero(np.arange(1, self._sizes.max()) < self._sizes[:, None])
        shape = (math.ceil(changes_per_row / self._changes_per_case), self._changes_per_case)
        changes = np.concatenate([np.resize(rng.choice(len(sites), changes_per_row, replace=False), shape) for _ in x])
        for first in range(0, len(changes), self._batch_size):
            cases = (first + np.arange(self._batch_size)) % len(changes)
            rows = cases // shape[0]
            site = sites[changes[cases]]
            state = (x[rows[:, None], site] + 1 + shifts[changes[cases]]) % self._sizes[site]
            yield _Batch(x[rows], None if y is None else y[rows], site.astype(np.int32), state.astype(np.int32))

    def _compare(self, theta: np.ndarray, batches: Iterator[_Batch], uses_x64: bool) -> Agreement:
        """The shortcut is evaluated in θ's type, with JAX's 64-bit types enabled if `uses_x64`."""
        widest = np.float64 if has_float64() else np.float32

        def compare() -> Agreement:
            wide_theta = jnp.asarray(theta, widest)
            compared = 0
            for batch in batches:
                plain = jax.device_get(self._plain(wide_theta, _with_float_type(batch, widest)))
                compared += int(np.sum(plain.weights > 0))
                weights = plain.weights if self._has_gradients else None
                changes, gradient = jax.device_get(self._fast(wide_theta, _with_float_type(batch, widest), weights))
                mismatch = _mismatch_in_changes(batch, plain, changes) or _mismatch_in_gradients(plain, gradient)
                if not mismatch and theta.dtype.itemsize < wide_theta.dtype.itemsize:
                    with jax.enable_x64(uses_x64):
                        changes, _ = jax.device_get(self._fast(theta, _with_float_type(batch, theta.dtype), None))
                    mismatch = _mismatch_in_changes(batch, plain, changes)
                if mismatch:
                    return Agreement(compared, mismatch)
            return Agreement(compared)

        return in_clean_thread(compare)


def spanning_rows(sizes: Any, count: int) -> np.ndarray:
    """Random rows that range from all-lowest to all-highest states, since some terms act only near those ends."""
    return np.random.default_rng(0).binomial(np.array(sizes) - 1, np.linspace(0, 1, count)[:, None])


def rows_to_compare(tables: list[np.ndarray], count: int) -> np.ndarray:
    """The indices of at most `count` rows: those where a row's sum or a column is extreme, and others spread evenly."""
    length = len(tables[0]) if tables else 1
    if length <= count:
        return np.arange(length)
    matrices = [table.reshape(length, -1) for table in tables]
    measures = [matrix.sum(axis=1, dtype=float) for matrix in matrices] + list(matrices[-1].T[:count])
    extremes = dict.fromkeys(int(row) for measure in measures for row in (measure.argmin(), measure.argmax()))
    chosen = list(extremes)[: count // 2]
    return np.union1d(chosen, np.linspace(0, length - 1, count - len(chosen))).astype(int)


def _with_float_type(batch: _Batch, dtype: Any) -> _Batch:
    """The batch with x, and any y that holds floats, in this dtype."""
    has_float_y = batch.y is not None and jnp.issubdtype(batch.y.dtype, jnp.floating)
    return batch._replace(x=batch.x.astype(dtype), y=batch.y.astype(dtype) if has_float_y else batch.y)


def _plain_changes(definition: "Definition", with_gradients: bool, theta: Array, batch: _Batch) -> _Plain:
    """The batch's changes from the plain energy, one change of each row at a time."""

    def energies_of(x: Array) -> tuple[Array, Callable[[Array], Any]]:
        def function(theta: Array) -> Array:
            return jax.vmap(partial(definition.energy, definition.layout.unflatten(theta)))(x, batch.y).astype(
                theta.dtype
            )

        return jax.vjp(function, theta) if with_gradients else (function(theta), lambda _: (jnp.zeros(()),))

    energies, row_pull_back = energies_of(batch.x)

    def change(gradient: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        site, state, weights = step
        is_changed = jnp.arange(batch.x.shape[1]) == site[:, None]
        changed, pull_back = energies_of(jnp.where(is_changed, state[:, None].astype(theta.dtype), batch.x))
        weights = jnp.where(jnp.isfinite(changed - energies), weights, 0)
        return gradient + pull_back(weights)[0], (changed - energies, weights)

    weights = np.random.default_rng(0).uniform(0.5, 1, batch.site.T.shape).astype(theta.dtype)
    zero_gradient = jnp.zeros(theta.shape if with_gradients else ())
    steps: Any = (batch.site.T, batch.state.T, weights)
    gradient, (changes, used) = lax.scan(change, zero_gradient, steps)
    (row_gradient,) = row_pull_back(used.sum(axis=0))
    return _Plain(changes.T, energies, used.T, gradient - row_gradient, row_gradient)


def _fast_changes(
    definition: "Definition", route: Route, theta: Array, batch: _Batch, weights: Array | None
) -> tuple[Array, Array | None]:
    """The shortcut's changes, and the gradient of their sum times the weights, if there are any."""

    def of_row(params: Any, row: _Batch) -> Array:
        return route.prepare(params, row.y)(row.x, row.site[:, None], row.state[:, None, None]).changes[:, 0]

    def changes_at(theta: Array) -> Array:
        return jax.vmap(partial(of_row, definition.layout.unflatten(theta)))(batch).astype(theta.dtype)

    if weights is None:
        return changes_at(theta), None
    changes, pull_back = jax.vjp(changes_at, theta)
    return changes, pull_back(weights)[0]


def _mismatch_in_changes(batch: _Batch, plain: _Plain, fast: np.ndarray) -> str | None:
    """Describe the first change that the shortcut gets wrong, or return None if there is none.

    A change is a log-odds, so its tolerance has a floor. It is a difference of energies, so it has their rounding too.
    """
    tolerance = 1e-6 if fast.dtype == np.float64 else 1e-3
    rounding = 16 * float(jnp.finfo(fast.dtype).eps) * abs(plain.energies)[:, None]
    with np.errstate(invalid="ignore"):
        is_close = abs(fast - plain.changes) <= tolerance * (1 + abs(plain.changes)) + rounding
    is_wrong = np.where(np.isposinf(plain.changes), ~(fast > _AS_IF_INFINITE), np.isfinite(plain.changes) & ~is_close)
    wrong = np.argwhere(is_wrong & np.isfinite(plain.energies)[:, None])
    if not wrong.size:
        return None
    row, change = wrong[0]
    site = batch.site[row, change]
    return (
        f"changing site {site} from {batch.x[row, site]} to {batch.state[row, change]} changes the energy by "
        f"{plain.changes[row, change]:.6g}, but the shortcut gives {fast[row, change]:.6g}"
    )


def _mismatch_in_gradients(plain: _Plain, fast: np.ndarray | None) -> str | None:
    """Describe the mismatch if the shortcut's gradient is not the plain energy's, or else return None."""
    if fast is None:
        return None
    is_defined = np.isfinite(plain.gradient)
    expected = plain.gradient[is_defined]
    allowed = 1e-6 * (1 + abs(expected).max(initial=0)) + 1e-11 * abs(plain.row_gradient[is_defined])
    is_close = abs(fast[is_defined] - expected) <= allowed
    return None if is_close.all() else "the shortcut's gradient is not the energy's"
