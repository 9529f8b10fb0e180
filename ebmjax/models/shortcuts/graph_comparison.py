"""Check a factor graph against the plain energy.

A shortcut for changes may be off by a constant, but a graph gives log Z, so here whole energies are compared.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..factors import Elimination, FactorGraph, plan_if_narrow
from ..tracing.snapshot import has_float64, in_clean_thread
from .comparison import rows_to_compare, spanning_rows

if TYPE_CHECKING:
    from ..definition import Definition

# The tables at one row of y are compared with the energy at this many rows of x, by one small program.
_ROWS_PER_CASE = 16
_START_CASES = 4
_MOST_CASES = 32
# The programs run only a few times, so they are compiled without optimisation.
_QUICK_COMPILATION = {"xla_backend_optimization_level": 0}


class GraphComparison:
    """Compares the sum of a graph's tables with the model's plain energy, and in float64 also their gradients."""

    def __init__(self, definition: "Definition", graph: FactorGraph) -> None:
        self._sizes = np.array(definition.sizes)
        self._start = definition.layout.start
        compiled = partial(jax.jit, static_argnums=0, compiler_options=_QUICK_COMPILATION)
        self._plain = compiled(partial(_energies, definition, definition.energy))
        self._tabulated = compiled(partial(_energies, definition, graph.energy))
        self._allowed_rows = jax.jit(partial(_allowed_rows, definition, graph), compiler_options=_QUICK_COMPILATION)

    def near_start(self, y: Any, dtype: Any = None) -> bool:
        """Compare on made-up rows, at random parameters near the model's start. `y` is one row of covariates.

        The `dtype` is by default the widest that the device has.
        """
        dtype = _widest() if dtype is None else dtype
        rng = np.random.default_rng(0)
        cases = [(self._made_up_rows(rng), y) for _ in range(_START_CASES)]
        for spread in (0.5, 0.05, 0.005):  # a large perturbation may leave the energy's domain
            theta = (self._start + spread * rng.normal(size=self._start.size)).astype(dtype)
            agrees = self._compare(theta, cases, dtype == np.float64)
            if agrees is not None:
                return agrees
        return False

    def on_table(self, theta: np.ndarray, x: Any, y: Any, most_rows: int) -> bool:
        """Compare at θ, on at most `most_rows` rows from all over the table x, y. If x is None, states are made up.

        A sum covers all states, so each row comes with some of its neighbors and with made-up rows.
        """
        rng = np.random.default_rng(0)
        tables = [table for table in (x, y) if table is not None]
        cases = []
        for row in rows_to_compare(tables, min(most_rows, _MOST_CASES)):
            states = self._made_up_rows(rng)
            if x is not None:
                # The first row changes at no site, the next at about one, and the last at all.
                shares = np.r_[0, np.geomspace(1 / len(self._sizes), 1, _ROWS_PER_CASE - 1)]
                is_kept = (rng.random(states.shape) >= shares[:, None]) & (x[row] >= 0)
                states = np.where(is_kept, x[row], states)
            cases.append((states, None if y is None else y[row]))
        return self._compare(theta, cases, jax.enable_x64.value) is not False

    def _made_up_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Rows that range from all-lowest to all-highest states, with uniformly random ones in between."""
        rows = spanning_rows(self._sizes, _ROWS_PER_CASE)
        rows[1:-1:2] = rng.integers(self._sizes, size=rows[1:-1:2].shape)
        return rows

    def _compare(self, theta: np.ndarray, cases: list[tuple[np.ndarray, Any]], uses_x64: bool) -> bool | None:
        """Whether the graph agrees with the energy, or None if the energy is NaN in every case."""

        def compare() -> bool | None:
            agrees = None
            for x, y in cases:
                energies, _ = _evaluate(self._plain, _widest(), theta, x, y)
                if np.isnan(energies).all():
                    continue
                agrees = self._agrees(theta, x, y, uses_x64)
                is_finite = np.isfinite(energies)
                # An impossible row says little, and may make the plain gradient NaN. Possible rows take its place.
                if agrees and is_finite.any() and not is_finite.all():
                    agrees = self._agrees(theta, np.resize(x[is_finite], x.shape), y, uses_x64)
                elif agrees and not is_finite.any():
                    drawn = np.asarray(self._allowed_rows(*_with_float_type(_widest(), theta, y)))
                    agrees = bool((drawn < 0).any()) or self._agrees(theta, drawn, y, uses_x64)
                if not agrees:
                    return False
            return agrees

        return in_clean_thread(compare)

    def _agrees(self, theta: np.ndarray, x: np.ndarray, y: Any, uses_x64: bool) -> bool:
        """Compare in the widest precision, and also in θ's type, with JAX's 64-bit types enabled if `uses_x64`."""
        expected, expected_gradient = _evaluate(self._plain, _widest(), theta, x, y)
        energies, gradient = _evaluate(self._tabulated, _widest(), theta, x, y)
        if not (_are_same_energies(energies, expected) and _are_same_gradients(gradient, expected_gradient)):
            return False
        if theta.dtype == _widest():
            return True
        with jax.enable_x64(uses_x64):
            return _are_same_energies(_evaluate(self._tabulated, theta.dtype, theta, x, y)[0], expected)


def _widest() -> np.dtype:
    return np.dtype(np.float64 if has_float64() else np.float32)


def _with_float_type(dtype: np.dtype, *arrays: Any) -> Any:
    """The arrays, with those that hold floats in this dtype."""
    return jax.tree.map(lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, arrays)


def _evaluate(program: Any, dtype: np.dtype, theta: np.ndarray, x: np.ndarray, y: Any) -> Any:
    """The results of a compiled `_energies` in this dtype, as NumPy arrays."""
    return jax.device_get(program(dtype == np.float64, *_with_float_type(dtype, theta, x.astype(float), y)))


def _energies(
    definition: "Definition", energy: Any, with_gradient: bool, theta: Array, x: Array, y: Any
) -> tuple[Array, Array]:
    """The energies of the rows x, and the gradient of a weighted sum of those that are finite."""

    def at(theta: Array) -> Array:
        return jax.vmap(lambda row: energy(definition.layout.unflatten(theta), row, y))(x).astype(theta.dtype)

    if not with_gradient:
        return at(theta), jnp.zeros(0)
    weights = np.random.default_rng(0).uniform(0.5, 1, len(x))
    energies, pull_back = jax.vjp(at, theta)
    return energies, pull_back(jnp.where(jnp.isfinite(energies), weights, 0))[0]


def _allowed_rows(definition: "Definition", graph: FactorGraph, theta: Array, y: Any) -> Array:
    """Rows that are possible according to the graph. They hold −1 if there are none, or if the graph is too wide."""
    plan = plan_if_narrow(graph.scopes, definition.sizes)
    if plan is None:
        return jnp.array(-1)
    return Elimination(plan, graph).draws(definition.layout.unflatten(theta), y, jax.random.key(0), _ROWS_PER_CASE)


def _are_same_energies(energies: np.ndarray, expected: np.ndarray) -> bool:
    """An energy is a log-probability, so its tolerance has a floor. Where the energy is NaN, anything agrees."""
    floor, relative = (1e-8, 1e-11) if energies.dtype == np.float64 else (1e-3, 1e-5)
    return bool(np.all(np.isclose(energies, expected, rtol=relative, atol=floor) | np.isnan(expected)))


def _are_same_gradients(gradient: np.ndarray, expected: np.ndarray) -> bool:
    is_defined = np.isfinite(expected)
    allowed = 1e-6 * (1 + abs(expected[is_defined]).max(initial=0))
    return bool(np.all(abs(gradient[is_defined] - expected[is_defined]) <= allowed))
