"""The derived shortcut of one frozen energy: whether there is one, whether it is used, and why."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from ...limits import limits
from ..conditionals import Colours, Tables
from ..tracing.checks import describe_failure, example_y
from ..tracing.snapshot import has_float64, in_clean_thread
from .analyses import analysis_at_start, analysis_of
from .comparison import Agreement, Comparison

if TYPE_CHECKING:
    from ..definition import Definition
    from ..structure.derivation import Derivation


class DerivedShortcut:
    """The site energies derived from a frozen energy's trace. `y` is one row of y.

    For each precision, the shortcut is derived once and compared with the energy near the model's start.

    Attributes:
        description: the sentences that `Model.structure` shows.
        obstacles: the names of the operations that leave some terms without a shortcut.
        is_tabulated: whether the energy consists of fields and couplings alone.
    """

    def __init__(self, definition: "Definition", y: Any) -> None:
        self._definition = definition
        self._example_y = example_y(y)
        self._derivations: dict[Any, Derivation] = {}
        self._is_confirmed = False  # whether the shortcut agrees with the energy in the device's widest precision
        self.is_tabulated = False
        self.obstacles: list[str] = []
        self.description = _REFUTED
        if definition.snapshots[0].refutes_shortcut:
            return
        try:
            in_clean_thread(self._derive_and_check)
        except Exception as error:  # a trace may hold anything, and the plain energy still serves
            cause = describe_failure(error)
            self.description = f"No shortcut was derived, since the energy's trace could not be followed ({cause})."

    def _derive_and_check(self) -> None:
        definition = self._definition
        params = definition.layout.unflatten(definition.layout.start)
        derivation, _ = self._derivation(params, np.zeros(len(definition.sizes)), self._example_y)
        self.description = derivation.description()
        self.obstacles = derivation.obstacles
        if not derivation.is_faster:
            return
        if not is_worth_deriving(definition.sizes):
            self.description += " It is not used, since so small a model is as fast without it."
            return
        if not self._comparison.near_start(self._example_y).is_confirmed:
            self.description = _UNCONFIRMED
            return
        self._is_confirmed = True
        self.is_tabulated = derivation.is_tabulated

    @cached_property
    def _comparison(self) -> Comparison:
        # Terms without a shortcut hold all of a row's neighbors in memory.
        return Comparison(self._definition, self.site_energies, gradients=True, one_row_at_a_time=bool(self.obstacles))

    @property
    def is_used(self) -> bool:
        """Whether the shortcut agrees with the energy near the start, in the caller's precision."""
        is_widest = jax.enable_x64.value or not has_float64()
        return self._is_confirmed and (is_widest or self._is_confirmed_in_float32)

    @cached_property
    def _is_confirmed_in_float32(self) -> bool:
        is_confirmed = _confirms(partial(self._comparison.near_start, self._example_y, np.float32))
        if not is_confirmed:
            self.description += " It could not be confirmed in float32, and is not used there."
        return is_confirmed

    def is_confirmed_at(self, theta: np.ndarray, x: Any, y: Any, most_rows: int) -> bool:
        """Whether the shortcut agrees with the energy at θ, on rows from all over the table. x or y may be None."""
        return _confirms(partial(self._comparison.on_table, theta, x, y, most_rows))

    def _derivation(self, params: Any, x: Any, y: Any) -> tuple["Derivation", list[Any]]:
        """The derivation for arguments of these types, and the arguments as the inputs of its trace."""
        from ..structure.derivation import Derivation

        analysis, inputs = analysis_of(self._definition, params, x, y)
        if analysis not in self._derivations:
            derive = partial(Derivation, analysis, self._definition.sizes)
            self._derivations[analysis] = in_clean_thread(derive, wants_float64=jax.enable_x64.value)
        return self._derivations[analysis], inputs

    def site_energies(self, params: Any, x: Array, y: Any) -> Array:
        derivation, inputs = self._derivation(params, x, y)
        return derivation.site_energies(inputs, x)

    def block_changes(self, params: Any, x: Array, y: Any, sites: np.ndarray, states: Array) -> Array | None:
        derivation, inputs = self._derivation(params, x, y)
        return derivation.block_changes(inputs, x, sites, states)

    def tables(self, theta: Array) -> Any:
        """The fields and couplings at θ, for an energy that takes no y."""
        derivation, inputs = self._derivation(
            self._definition.layout.unflatten(theta), np.zeros(len(self._definition.sizes), theta.dtype), None
        )
        return derivation.tables(inputs)

    def sweep_structure(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if any. x gives only the dtype of the states."""
        derivation, inputs = self._derivation(params, x, y)
        return derivation.sweep_structure(inputs)


def _confirms(compare: Callable[[], Agreement]) -> bool:
    """Whether the comparison runs and finds no mismatch."""
    try:
        return compare().is_confirmed
    except Exception:  # other types need another trace, and if the fault is the energy's, the plain path shows it
        return False


def interaction_graph(definition: "Definition", y: Any) -> Any:
    """Which sites share a term of a frozen model's energy, [D, D], or None if a term has too many to list.

    Each site counts as interacting with itself. `y` is one row of y.
    """
    from scipy import sparse

    from ..structure.rules import interactions
    from ..structure.trace import MutationError

    try:
        analysis = analysis_at_start(definition, y)
    except MutationError:
        return None
    supports = [analysis.varying[variable].support for variable in (analysis.x, *analysis.terms)]
    return None if any(support is None for support in supports) else interactions(sparse.vstack(supports, format="csr"))


def count_neighbors(sizes: tuple[int, ...]) -> int:
    """How many states differ from a row at one site."""
    return sum(sizes) - len(sizes)


def is_worth_deriving(sizes: tuple[int, ...]) -> bool:
    """Whether a row has so many neighbors that a shortcut saves more time than it takes to compile."""
    return count_neighbors(sizes) >= limits().shortcut_neighbors


_UNCONFIRMED = "A shortcut was derived, but could not be confirmed near the start. Every neighbor takes a whole energy."
_REFUTED = (
    "A shortcut was derived, but disagreed with the energy at the parameters and rows in use. Every neighbor takes a "
    "whole energy."
)
