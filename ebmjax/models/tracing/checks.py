"""Checks of a user's energy: that it gives one finite number, and that its shortcut agrees with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import InputError
from ..shortcuts.comparison import Comparison, spanning_rows
from ..shortcuts.routes import by_all_sites
from .snapshot import Snapshot, has_float64, in_clean_thread

if TYPE_CHECKING:
    from ..definition import Definition
    from ..user_definition import UserDefinition

# A function with Python callbacks is evaluated on this many rows, to detect a later change in a callback.
_PROBED_ROWS = 32


def example_y(y: Any) -> np.ndarray | None:
    """One row of y as a NumPy array. If y is traced, the values are made up."""
    if not isinstance(y, jax.core.Tracer):
        return None if y is None else np.asarray(y)
    if jnp.issubdtype(y.dtype, jnp.floating):
        return np.random.default_rng(0).uniform(0.1, 0.9, y.shape)
    return np.zeros(y.shape, y.dtype)


def outside_traces(check: Callable[[Any, float], None], y: Any) -> None:
    """Run `check(y, tolerance)` on concrete numbers in float64, even under a caller's `jit`. `y` is one row."""
    y = example_y(y)
    in_clean_thread(lambda: check(y, 1e-6 if has_float64() else 1e-3))


def require_real_numbers(definition: "Definition", shortcut: str) -> None:
    """Raise `InputError` if tracers keep a shortcut from being checked. A wrong one would go unnoticed."""
    if definition.layout.traced_start is not None:
        raise InputError(
            f"The starting values are traced, so {shortcut} cannot be checked near them. Give them as NumPy arrays."
        )
    if any(snapshot.reads_tracer for snapshot in definition.snapshots):
        raise InputError(
            f"The energy reads a variable of an enclosing jit, vmap or grad, so {shortcut} cannot be checked against "
            "it. Do without that, or make the model conditional and pass the variable in y."
        )


def snapshot_of(definition: "Definition", function: Callable[..., Any], name: str, y: Any) -> Snapshot:
    """The snapshot of the user's `function`, which messages call `name`. `y` is one row of y."""
    start = definition.layout.start
    y_arguments = (example_y(y),) if definition.conditional else ()

    def probes() -> list[tuple[Any, ...]]:
        rng = np.random.default_rng(0)
        params = definition.layout.unflatten(start + 0.05 * rng.normal(size=start.size))
        return [(params, x.astype(float), *y_arguments) for x in spanning_rows(definition.sizes, _PROBED_ROWS)]

    example = (definition.layout.unflatten(start), np.zeros(len(definition.sizes)), *y_arguments)
    with _failure_named(definition, name):
        return Snapshot.of(function, example, name, probes)


@contextmanager
def _failure_named(definition: "Definition", name: str) -> Iterator[None]:
    """Turn a failure of the user's function into an `InputError` that names the function."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        signature = "(params, x, y)" if definition.conditional else "(params, x)"
        raise InputError(
            f"{name}{signature} failed on a row of {len(definition.sizes)} floats: {describe_failure(error)} It must "
            "be a pure JAX function; to index with a state, use x.astype(int), and pass conditional=True if it takes y."
        ) from error


def describe_failure(error: Exception) -> str:
    """The error's type and the first line of its message. JAX's messages run to many lines."""
    first_line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first_line}"


def check_energy(definition: "UserDefinition", y: Any, tolerance: float) -> None:
    """Raise `InputError` unless the energy is a scalar and any site energies that the user gave agree with it."""
    with jax.enable_x64(has_float64() and all(snapshot.runs_in_float64 for snapshot in definition.snapshots)):
        _check_shapes(definition, y)
    if definition.written_site_energies is not None:
        require_real_numbers(definition, "multilinear or site_energies")
        _check_given_shortcut(definition, y)


def _check_shapes(definition: "Definition", y: Any) -> None:
    def shape_of(function: Any, name: str) -> Any:
        arguments = definition.layout.start, np.zeros(len(definition.sizes)), y
        with _failure_named(definition, name):
            result = jax.eval_shape(lambda theta, x, y: function(definition.layout.unflatten(theta), x, y), *arguments)
        return result.shape if hasattr(result, "shape") else type(result).__name__

    shape = shape_of(definition.energy, "energy")
    if shape != ():
        raise InputError(f"The energy must return one number for one row, but it returned {shape}. Sum its terms.")
    expected = (len(definition.sizes), max(definition.sizes))
    if definition.written_site_energies is None:
        return
    shape = shape_of(definition.site_energies, "site_energies")
    if shape != expected:
        raise InputError(f"site_energies must return shape {expected}, sites by states, but it returned {shape}.")


def _check_given_shortcut(definition: "UserDefinition", y: Any) -> None:
    route = by_all_sites(definition.site_energies)
    agreement = Comparison(definition, route, gradients=False, one_row_at_a_time=True).near_start(y)
    if not agreement.compared:
        raise InputError("The energy is NaN or infinite near the starting parameters. Check it and the start.")
    if agreement.mismatch:
        cause = (
            "multilinear=True needs an energy that is linear in each site on its own (no x[i]**2, no diagonal in "
            "x @ W @ x, no indexing by states); remove it, or supply site_energies"
            if definition.is_multilinear
            else "site_energies disagrees with the energy; correct it or leave it out"
        )
        raise InputError(f"{cause}. At perturbed parameters, {agreement.mismatch}.")
