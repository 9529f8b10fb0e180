"""What a model's energy offers to samplers, estimators and solvers."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from ..errors import InputError
from .conditionals import Colours, Tables
from .jaxprs import is_reference
from .model import Model
from .shortcuts import is_worth_deriving


def frozen_model(model: Model, y: Any) -> Model:
    """The model with its functions as they are now, checked. `y` is one row of y.

    Only a frozen model gives energies, so every public function begins by freezing the one that it is given.
    """
    check_callbacks(model)
    return model._frozen(y)


def check_callbacks(model: Model) -> None:
    """Refuse a frozen model if a Python callback in its functions has changed since it was frozen."""
    for snapshot in model._snapshots:
        snapshot.check_callbacks()


def guarded_model(model: Model, theta: Any, x: Any, y: Any, most_rows: int = 32) -> Model:
    """The frozen model, or a copy that takes the plain path if its derived shortcut is wrong at θ on these rows.

    x [N, D] may be None, and y has a leading axis for the rows. The shortcut is evaluated in θ's type. Traced values
    cannot be read, so for them the comparison near the start is all there is.
    """
    if not may_use_derived_shortcut(model) or not all(map(_is_readable, (theta, x, y))):
        return model
    theta, x, y = jax.device_get((theta, x, y))
    shortcut = model._used_shortcut(None if y is None else y[0])
    return model if shortcut is None or shortcut.is_confirmed_at(theta, x, y, most_rows) else without_shortcut(model)


def may_use_derived_shortcut(model: Model) -> bool:
    """False if it is plain, without deriving anything, that the model uses none."""
    return model._derives and model.site_energies is None and is_worth_deriving(model.sizes)


def without_shortcut(model: Model) -> Model:
    """A copy of the frozen model, whose derived shortcut counts as refuted."""
    plain = copy.copy(model)
    plain._snapshots = (model._snapshots[0].refuted,)
    return plain


def _is_readable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def expect_y(model: Model, y: Any) -> None:
    """Refuse a y that the model does not take, or the lack of one that it needs."""
    if model.conditional != (y is not None):
        unwanted = "This model takes no y or features. The models crf, ordinal and potts can."
        raise InputError("This model is conditional: pass y." if y is None else unwanted)


@dataclass(frozen=True, eq=False)
class Energy:
    """A frozen model's energy at these parameters and this row of y, as a function of a row x, with its shortcuts."""

    model: Model
    params: Any
    y: Any = None

    @classmethod
    def at(cls, model: Model, theta: Array, y: Any = None) -> Self:
        """The same from the flat parameters."""
        return cls(model, model.unflatten(theta), y)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.model.sizes

    def __call__(self, x: Array) -> Array:
        return self.model._energy(self.params, x, self.y)

    @property
    def has_site_energies(self) -> bool:
        """Whether `site_energies` serves: the model was given them, or has derived them."""
        return self.model._has_site_energies(self.y)

    def site_energies(self, x: Array) -> Array:
        """The energies [D, max q] of x with each site set to each state. Each site's may be off by a constant."""
        return self.model._site_energies(self.params, x, self.y)

    def conditional(self) -> Callable[[Array, Array], Array]:
        """The function from x and a site to the energies [max q] of that site's states, up to a constant."""
        return self.model._conditional(self.params, self.y)

    def block_changes(self, x: Array, sites: np.ndarray, states: Array) -> Array | None:
        """What the energy gains, [C, M], when each block's sites [C, K] take each of its states [C, M, K].

        Blocks are padded with −1. It is None if the energy's structure offers nothing faster than whole energies.
        """
        return self.model._block_changes(self.params, x, self.y, sites, states)

    def for_sweeps(self, x: Array) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if there is any. x gives the states' type."""
        return self.model._for_sweeps(self.params, x, self.y)

    @property
    def block_sweep(self) -> Callable[[Array, Array], Array] | None:
        """The function from a key and x to x after a Gibbs sweep, if the model has a faster one than site by site."""
        sweep = self.model._block_sweep
        return sweep and (lambda key, x: sweep(self.params, key, x))


def smaller_model(model: Model, params: Any) -> tuple[Model, Any]:
    """A model with the same partition function and as few states as possible, and its parameters."""
    return model._smaller(params)


def derived_tables(model: Model) -> Any:
    """The function from θ to the fields and couplings, if the energy is found to be those alone. Otherwise None."""
    shortcut = None if model.conditional else model._used_shortcut(None)
    return shortcut.tables if shortcut and shortcut.is_tabulated else None


def uses_lapack(model: Model, y: Any) -> bool:
    """Whether the energy factors a matrix. `y` is one row of y."""
    return bool(re.search(r"= (cholesky|eigh?|lu|qr|svd|triangular_solve)\b", str(_gradient_jaxpr(model, y))))


def is_linear(model: Model, y: Any) -> bool:
    """Whether the energy is known to be linear in θ, or its traced gradient never reads θ. `y` is one row of y."""
    if model._traits.is_linear is not None:
        return model._traits.is_linear
    jaxpr = _gradient_jaxpr(model, y)
    tainted = {id(jaxpr.invars[0])}
    for eqn in jaxpr.eqns:
        if any(id(variable) in tainted for variable in eqn.invars):
            tainted.update(map(id, [*eqn.outvars, *filter(is_reference, eqn.invars)]))
    return id(jaxpr.outvars[0]) not in tainted


def _gradient_jaxpr(model: Model, y: Any) -> Any:
    x = np.zeros(len(model.sizes), np.float32)
    return _energy_gradient.trace(model, np.zeros(model.size, np.float32), x, y).jaxpr


@jax.jit
def _energy_gradient(model: Model, theta: Array, x: Array, y: Any) -> Array:
    return jax.grad(lambda theta: Energy.at(model, theta, y)(x))(theta)
