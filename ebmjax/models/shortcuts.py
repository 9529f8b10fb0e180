"""The derived shortcut of one frozen energy: whether there is one, whether it is used, and why."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from ..errors import InputError
from .calling import is_traced
from .checks import MOST_CHANGES, check_shortcut, outside_traces
from .conditionals import Colours, Tables
from .snapshot import in_clean_thread

if TYPE_CHECKING:
    from .model import Model
    from .structure.derivation import Derivation

# With fewer neighbors than this, compiling a shortcut takes longer than it saves.
FEWEST_NEIGHBORS = 20
_MOST_CELLS = 2**21  # in the neighbors of one row that a derived shortcut is compared on


class DerivedShortcut:
    """It is derived once for each precision, and compared with the energy once. `y` is one row of y."""

    def __init__(self, model: "Model", y: Any) -> None:
        self._model = model
        self._derivations: dict[Any, Derivation] = {}
        self.is_used = False
        self.is_tabulated = False
        self.obstacles: list[str] = []
        self.description = ""
        try:
            outside_traces(self._derive_and_check, y)
        except Exception as error:  # a trace may hold anything, and the plain energy still serves
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self.description = f"No shortcut was derived, since the energy's trace could not be followed ({cause})."

    def _derive_and_check(self, y: Any, tolerance: float) -> None:
        model = self._model
        arguments = (model.unflatten(model._layout.start), np.zeros(len(model.sizes)), y)
        derivation, _ = self._derivation(*arguments)
        self.description = derivation.description()
        self.obstacles = derivation.obstacles
        if not derivation.is_faster:
            return
        if not is_worth_deriving(model.sizes):
            self.description += " It is not used, since so small a model is as fast without it."
            return
        count = int(np.clip(_MOST_CELLS // len(model.sizes), 8, MOST_CHANGES))
        try:
            check_shortcut(model, self.site_energies, y, tolerance, count)
        except InputError:
            self.description = _UNCONFIRMED
            return
        self.is_used = True
        self.is_tabulated = derivation.is_tabulated

    def _derivation(self, params: Any, x: Any, y: Any) -> tuple["Derivation", list[Any]]:
        """That for arguments of these types, and the inputs of its trace."""
        from .structure.derivation import Derivation

        arguments = (params, x, y) if self._model.conditional else (params, x)
        jaxpr = self._model._snapshots[0].program(*arguments).jaxpr
        if jaxpr not in self._derivations:
            x_place = sum(map(is_traced, jax.tree.leaves(params)))
            self._derivations[jaxpr] = in_clean_thread(lambda: Derivation(jaxpr, x_place, self._model.sizes))
        return self._derivations[jaxpr], list(filter(is_traced, jax.tree.leaves(arguments)))

    def site_energies(self, params: Any, x: Array, y: Any) -> Array:
        derivation, inputs = self._derivation(params, x, y)
        return derivation.site_energies(inputs, x)

    def block_changes(self, params: Any, x: Array, y: Any, sites: np.ndarray, states: Array) -> Array | None:
        derivation, inputs = self._derivation(params, x, y)
        return derivation.block_changes(inputs, x, sites, states)

    def tables(self, theta: Array) -> Any:
        """The fields and couplings of an energy without y."""
        derivation, inputs = self._derivation(
            self._model.unflatten(theta), np.zeros(len(self._model.sizes), theta.dtype), None
        )
        return derivation.tables(inputs)

    def for_sweeps(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        """What serves a Gibbs sweep. x gives only the type of the states."""
        derivation, inputs = self._derivation(params, x, y)
        return derivation.for_sweeps(inputs)


def interaction_graph(model: "Model", y: Any) -> Any:
    """Which sites share a term of a frozen model's energy, [D, D], or None if a term reads too many to list.

    Each site counts as interacting with itself. `y` is one row of y.
    """
    from scipy import sparse

    from .structure.analysis import Analysis
    from .structure.rules import interactions
    from .structure.trace import Trace

    def energy(theta: Array, x: Array, y: Any) -> Array:
        return model._energy(model.unflatten(theta), x, y)

    arguments = (model._layout.start, np.zeros(len(model.sizes)), y)
    analysis = in_clean_thread(lambda: Analysis(Trace(jax.make_jaxpr(energy)(*arguments)), x_place=1))
    supports = [analysis.varying[variable].support for variable in (analysis.x, *analysis.terms)]
    return None if any(own is None for own in supports) else interactions(sparse.vstack(supports, format="csr"))


def count_neighbors(sizes: tuple[int, ...]) -> int:
    """How many states differ from a row at one site."""
    return sum(sizes) - len(sizes)


def is_worth_deriving(sizes: tuple[int, ...]) -> bool:
    return count_neighbors(sizes) >= FEWEST_NEIGHBORS


_UNCONFIRMED = "A shortcut was derived, but could not be confirmed near the start. Every neighbor takes a whole energy."
