"""Checks of a user's energy: that it gives one finite number, and that its shortcut agrees with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError
from .snapshot import Snapshot, has_float64, in_clean_thread

if TYPE_CHECKING:
    from .model import Model

_ROWS = 12
MOST_CHANGES = 512  # single-site changes compared per row


def example_y(y: Any) -> np.ndarray | None:
    """One row of y as real numbers. They are made up if it is traced."""
    if not isinstance(y, jax.core.Tracer):
        return None if y is None else np.asarray(y)
    if jnp.issubdtype(y.dtype, jnp.floating):
        return np.random.default_rng(0).uniform(0.1, 0.9, y.shape)
    return np.zeros(y.shape, y.dtype)


def outside_traces(check: Callable[[Any, float], None], y: Any) -> None:
    """Run `check(y, tolerance)` on real numbers in float64, even under a caller's `jit`. `y` is one row of y."""
    y = example_y(y)
    in_clean_thread(lambda: check(y, 1e-6 if has_float64() else 1e-3))


def require_real_numbers(model: "Model", shortcut: str) -> None:
    """Refuse a shortcut that cannot be checked, since a wrong one would give plausible numbers."""
    if model._layout.traced_start is not None:
        raise InputError(
            f"The starting values are traced, so {shortcut} cannot be checked near them. Give them as NumPy arrays."
        )
    if any(snapshot.reads_tracer for snapshot in model._snapshots):
        raise InputError(
            f"The energy reads a variable of an enclosing jit, vmap or grad, so {shortcut} cannot be checked against "
            "it. Do without that, or make the model conditional and pass the variable in y."
        )


def snapshot_of(model: "Model", name: str, y: Any) -> Snapshot:
    """The model's `energy` or `site_energies` as it is now. `y` is one row of y."""
    example = (model.unflatten(model._layout.start), np.zeros(len(model.sizes)))
    with _failure_named(model, name):
        return Snapshot.of(getattr(model, name), (*example, example_y(y)) if model.conditional else example, name)


@contextmanager
def _failure_named(model: "Model", name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        signature = "(params, x, y)" if model.conditional else "(params, x)"
        raise InputError(
            f"{name}{signature} failed on a row of {len(model.sizes)} floats: {type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]} It must be a pure JAX function; to index with a state, use "
            "x.astype(int), and pass conditional=True if it takes y."
        ) from error


def check_energy(model: "Model", y: Any, tolerance: float) -> None:
    """Raise `InputError` unless the energy, and any shortcut, is sound."""
    _check_shapes(model, y)
    if model.site_energies is not None:
        require_real_numbers(model, "multilinear or site_energies")
        check_shortcut(model, model._site_energies, y, tolerance)


def _check_shapes(model: "Model", y: Any) -> None:
    def shape_of(function: Any, name: str) -> Any:
        arguments = model._layout.start, np.zeros(len(model.sizes)), y
        with _failure_named(model, name):
            result = jax.eval_shape(lambda theta, x, y: function(model.unflatten(theta), x, y), *arguments)
        return result.shape if hasattr(result, "shape") else type(result).__name__

    if (shape := shape_of(model._energy, "energy")) != ():
        raise InputError(f"The energy must return one number for one row, but it returned {shape}. Sum its terms.")
    expected = (len(model.sizes), max(model.sizes))
    if model.site_energies is not None and (shape := shape_of(model._site_energies, "site_energies")) != expected:
        raise InputError(f"site_energies must return shape {expected}, sites by states, but it returned {shape}.")


def check_shortcut(
    model: "Model", site_energies: Callable[..., Array], y: Any, tolerance: float, count: int = MOST_CHANGES
) -> None:
    """Compare at perturbed parameters: at zero, a term that the shortcut misses may vanish too."""
    rng = np.random.default_rng(0)
    sizes, start = np.array(model.sizes), model._layout.start
    # From all-lowest to all-highest states, since some terms act only on nearly empty or nearly full rows.
    x = rng.binomial(sizes - 1, np.linspace(0, 1, _ROWS)[:, None])
    changes = np.argwhere(np.arange(sizes.max()) < sizes[:, None])
    changes = np.stack([rng.permutation(changes)[:count] for _ in x])

    @jax.jit
    def compare(theta: Array, x: Array, changes: Array, y: Any) -> tuple[Array, Array, Array]:
        params = model.unflatten(theta)

        def one_row(row: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            x, (site, state) = row[0].astype(theta.dtype), row[1].T
            others = jnp.where(jnp.arange(x.size) == site[:, None], state[:, None].astype(x.dtype), x)
            energy, fast = model._energy(params, x, y), site_energies(params, x, y)
            plain = lax.map(lambda other: model._energy(params, other, y), others, batch_size=64) - energy
            return plain, fast[site, state] - fast[site, row[0][site]], energy

        return lax.map(one_row, (x, changes))

    for spread in (0.5, 0.05, 0.005):  # a large perturbation may leave the energy's domain
        plain, fast, energy = map(np.asarray, compare(start + spread * rng.normal(size=start.size), x, changes, y))
        finite = np.isfinite(plain)
        if finite.any():
            break
    else:
        raise InputError("The energy is NaN or infinite near the starting parameters. Check it and the start.")
    plain, fast = np.where(finite, plain, 0), np.where(finite, fast, 0)
    allowed = tolerance * (abs(plain).max() + 1e-3 * abs(energy[np.isfinite(energy)]).max())
    if (wrong := np.argwhere(~(abs(plain - fast) <= allowed))).size:
        row, k = wrong[0]
        site, state = changes[row, k]
        cause = (
            "multilinear=True needs an energy that is linear in each site on its own (no x[i]**2, no diagonal in "
            "x @ W @ x, no indexing by states); remove it, or supply site_energies"
            if model._multilinear
            else "site_energies disagrees with the energy; correct it or leave it out"
        )
        raise InputError(
            f"{cause}. At perturbed parameters, changing site {site} from {x[row, site]} to {state} changes the energy "
            f"by {plain[row, k]:.6g}, but the shortcut gives {fast[row, k]:.6g}."
        )
