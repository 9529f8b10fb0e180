"""Finding the state and the parameter at which a user's energy, or its gradient, is NaN or infinite."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.objective import evaluate
from ...errors import InputError
from ...estimators import Estimator
from ...estimators.estimator import NAMED
from ...keywords import Keyword
from ...models.energy import Energy
from ...runtime.precision import precision
from ...sampling.enumeration import all_states
from ..parameters import describe
from ..problem import Problem

# The most cells in the rows' neighbors that are searched, and in the model's other states. It also bounds the entries
# in a batch of gradients.
_MOST_CELLS = 2**18
_LARGEST_BATCH = 256


def refuse_faulty_energy(problem: Problem, estimator: Estimator | None) -> None:
    """Raise `InputError` if a user's energy makes the criterion or its gradient NaN or infinite at the start.

    A fault at a state that the estimator never visits is harmless. A procedure that has no one estimator is judged by
    pseudolikelihood.
    """
    if problem.model.definition.is_built_in:
        return
    with precision(problem.dtype):
        theta = problem.cast(problem.start)
        fault = _energy_fault(problem, theta)
        if fault is None:
            return
        objective = replace(problem.objective(estimator or NAMED["pl"]), free=True)
        value, gradient = evaluate(objective, theta)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise InputError(fault) from None


def _energy_fault(problem: Problem, theta: np.ndarray) -> str | None:
    """A message about the first state at which the energy cannot be fitted from θ, or None if none is found.

    It searches the table's rows and states near them. An infinite energy is a fault only for a row.
    """
    model = problem.model
    x, y = _states_to_search(problem)

    def value_and_gradient(state: tuple[Array, Array | None]) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda theta: Energy.at(model, theta, state[1])(state[0]))(theta)

    def check(state: tuple[Array, Array | None]) -> tuple[Array, Array]:
        energy, gradient = value_and_gradient(state)
        return energy, jnp.isfinite(gradient).all()

    batch_size = int(np.clip(_MOST_CELLS // model.size, 1, _LARGEST_BATCH))
    energies, has_gradient = map(np.asarray, jax.lax.map(check, (problem.cast(x), y), batch_size=batch_size))
    is_row = np.arange(len(x)) < len(problem.rows.sample.data.x)
    has_energy = np.isfinite(energies) | (~is_row & (energies > 0))
    if has_energy.all() and has_gradient.all():
        return None
    first = np.argmin(has_gradient if has_energy.all() else has_energy)
    state = jax.tree.map(lambda values: jnp.asarray(values[first]), (problem.cast(x), y))
    gradient = np.asarray(value_and_gradient(state)[1])

    noun = "row with states" if is_row[first] else "state"
    place = f"{noun} {np.array2string(x[first], threshold=20)}"
    if y is not None:
        layout = problem.model.definition.y_layout
        with np.printoptions(threshold=20, precision=4):
            place += f" and y = {y[first] if layout is None else layout.unpack(y[first])}"
    if not has_energy[first]:
        cause = (
            "An energy of +inf forbids a state, so no row may have one, also with 0 in its missing cells."
            if energies[first] > 0
            else "Note that 0·inf is NaN, so forbid a state with jnp.where(is_forbidden, jnp.inf, 0)."
        )
        return (
            f"The energy is {_nan_or_infinite(energies[first])} at the starting parameters for the {place}. {cause} "
            f"Check the energy, or give another {Keyword('init')}."
        )
    is_faulty = ~np.isfinite(gradient)
    kind = _nan_or_infinite(gradient[is_faulty][0])
    return (
        f"The energy's gradient in {describe(model, is_faulty)} is {kind} at the starting "
        f"parameters for the {place}, where the energy is {energies[first]:g}. jnp.where passes on a NaN gradient from "
        "the branch that it does not take, so make that branch's input safe too, as in "
        "jnp.log(jnp.where(s > 0, s, 1)). jnp.linalg.norm and jnp.sqrt have no gradient at 0, so add a small number "
        f"under the root, or start elsewhere with {Keyword('init')}."
    )


def _nan_or_infinite(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite"


def _states_to_search(problem: Problem) -> tuple[np.ndarray, np.ndarray | None]:
    """The states x [S, D] to search, with their y.

    They are the rows, then the rows' single-site changes, and then all the model's states. If those are too many, the
    state of all zeros and that of all highest levels are searched instead.
    """
    x, y = problem.rows.sample.data[:2]
    sizes = np.array(problem.model.sizes)
    most_states = _MOST_CELLS // len(sizes)
    changes = np.argwhere(np.arange(sizes.max()) < sizes[:, None])  # every (site, state)
    source, change = np.divmod(np.arange(min(len(x) * len(changes), most_states)), len(changes))
    neighbors = x[source]
    neighbors[np.arange(len(source)), changes[change, 0]] = changes[change, 1]
    is_small = math.prod(problem.model.sizes) <= most_states
    others = all_states(problem.model.sizes) if is_small else np.stack([np.zeros_like(sizes), sizes - 1])
    rows_of_y = np.concatenate([np.arange(len(x)), source, np.zeros(len(others), int)])
    return np.concatenate([x, neighbors, others.astype(x.dtype)]), None if y is None else y[rows_of_y]
