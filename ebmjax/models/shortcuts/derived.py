"""The derived shortcut of one frozen energy: whether there is one, whether it is used, and why."""

from collections.abc import Callable
from functools import partial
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
from .routes import (
    ALL_SITES,
    GIVEN_SITES,
    Evaluate,
    Route,
    by_all_sites,
    describe_cost,
    example_x,
    plain_row_cost,
    row_cost,
)

if TYPE_CHECKING:
    from ..definition import Definition
    from ..structure.derivation import Derivation

# If all of a row's changes cost more whole energies than this, a comparison asks only for those that it compares.
_COSTLIEST_COMPARED = 32


class DerivedShortcut:
    """The routes that are derived from a frozen energy's trace. `y` is one row of y.

    For each precision they are derived once. A route is compared with the energy, near the model's start, only when it
    is about to be taken.

    Attributes:
        is_tabulated: whether the energy consists of fields and couplings alone.
        is_in_use: whether any route has been taken.
    """

    def __init__(self, definition: "Definition", y: Any) -> None:
        self._definition = definition
        self._example_y = example_y(y)
        self._derivations: dict[Any, Derivation] = {}
        self._comparisons: dict[str, Comparison] = {}
        self._verdicts: dict[tuple[str, Any], bool] = {}  # by the route's name and the precision
        self._routes = {
            ALL_SITES: by_all_sites(self.site_energies)._replace(confirm=partial(self._confirm, ALL_SITES)),
            GIVEN_SITES: Route(GIVEN_SITES, self._at_given_sites, partial(self._confirm, GIVEN_SITES)),
        }
        self._cost: float | None = None  # that of a row, in whole energies, if the shortcut is worth having
        self._has_obstacles = False
        self._has_sweep = False
        self.is_tabulated = False
        self.is_in_use = False
        self._finding = _REFUTED
        if definition.snapshots[0].refutes_shortcut:
            return
        try:
            in_clean_thread(self._derive)
        except Exception as error:  # a trace may hold anything, and the plain energy still serves
            cause = describe_failure(error)
            self._finding = f"No shortcut was derived, since the energy's trace could not be followed ({cause})."

    def _derive(self) -> None:
        definition = self._definition
        params = definition.layout.unflatten(definition.layout.start)
        derivation, _ = self._derivation(params, np.zeros(len(definition.sizes)), self._example_y)
        self._finding = derivation.description()
        if not derivation.descriptions:
            return
        if not is_worth_deriving(definition.sizes):
            self._finding += " It is not used, since so small a model is as fast without it."
            return
        cost = row_cost(definition, self._routes[ALL_SITES], self._example_y)
        if cost == np.inf:
            self._finding = _UNCONFIRMED
        elif cost * limits().shortcut_gain >= plain_row_cost(definition.sizes):
            self._finding = f"No shortcut is used, since whole energies are about as fast as this one. {self._finding}"
        else:
            self._cost = cost
            self._has_obstacles = bool(derivation.obstacles)
            self._has_sweep = derivation.has_sweep
            self.is_tabulated = derivation.is_tabulated

    def routes(self, block_size: int) -> list[Route]:
        """The routes for blocks of this size. There are none if the shortcut saves little even on all of a row."""
        names = [ALL_SITES, GIVEN_SITES] if block_size == 1 else [GIVEN_SITES]
        return [] if self._cost is None else [self._routes[name] for name in names]

    @property
    def is_used(self) -> bool:
        """Whether the shortcut saves time, and agrees with the energy near the start in the caller's precision."""
        return self._cost is not None and self._confirm(ALL_SITES)

    @property
    def row_cost(self) -> float:
        """What all of a row's single-site changes cost, in whole energies. It compiles no comparison."""
        is_usable = self._cost is not None and all(self._verdicts.values())
        return self._cost if is_usable and self._cost else plain_row_cost(self._definition.sizes)

    @property
    def description(self) -> str:
        """The sentences that `Model.structure` shows."""
        sizes = self._definition.sizes
        if self._cost is None:
            return f"{self._finding} {describe_cost(sizes)}"
        if not self._agrees(ALL_SITES, np.float64):
            return f"{_UNCONFIRMED} {describe_cost(sizes)}"
        description = f"{self._finding} {describe_cost(sizes, self._cost)}"
        for (name, dtype), agrees in list(self._verdicts.items()):
            if not agrees:
                description += f" For {name} it could not be confirmed in {dtype.__name__}, and is not used there."
        return description

    def _confirm(self, name: str) -> bool:
        """Whether the route agrees with the energy near the start, in the caller's precision."""
        is_widest = jax.enable_x64.value or not has_float64()
        self.is_in_use = True
        return self._agrees(name, np.float64) and (is_widest or self._agrees(name, np.float32))

    def _agrees(self, name: str, dtype: Any) -> bool:
        name = self._compared_route(name)
        if (name, dtype) not in self._verdicts:
            self._verdicts[name, dtype] = _confirms(partial(self._comparison(name).near_start, self._example_y, dtype))
        return self._verdicts[name, dtype]

    def _compared_route(self, name: str) -> str:
        """The route that is compared for this one. Both use the same rules, so given sites serve if all are costly."""
        return GIVEN_SITES if self._cost and self._cost > _COSTLIEST_COMPARED else name

    def _comparison(self, name: str) -> Comparison:
        if name not in self._comparisons:
            # Terms without a shortcut hold all of a row's neighbors in memory.
            is_large = self._has_obstacles and name == ALL_SITES
            route = self._routes[name]
            self._comparisons[name] = Comparison(self._definition, route, gradients=True, one_row_at_a_time=is_large)
        return self._comparisons[name]

    def is_confirmed_at(self, theta: np.ndarray, x: Any, y: Any, most_rows: int) -> bool:
        """Whether the shortcut agrees with the energy at θ, on rows from all over the table. x or y may be None."""
        return _confirms(partial(self._comparison(self._compared_route(ALL_SITES)).on_table, theta, x, y, most_rows))

    def _derivation(self, params: Any, x: Any, y: Any) -> tuple["Derivation", list[Any]]:
        """The derivation for arguments of these types, and the arguments as the inputs of its trace."""
        from ..structure.derivation import Derivation

        analysis, inputs = analysis_of(self._definition, self._definition.layout.with_wrapped_constants(params), x, y)
        if analysis not in self._derivations:
            derive = partial(Derivation, analysis, self._definition.sizes)
            self._derivations[analysis] = in_clean_thread(derive, wants_float64=jax.enable_x64.value)
        return self._derivations[analysis], inputs

    def site_energies(self, params: Any, x: Array, y: Any) -> Array:
        derivation, inputs = self._derivation(params, x, y)
        return derivation.site_energies(inputs, x)

    def _at_given_sites(self, params: Any, y: Any) -> Evaluate:
        derivation, inputs = self._derivation(params, example_x(self._definition, params), y)
        return derivation.at_given_sites(inputs)

    def tables(self, theta: Array) -> Any:
        """The fields and couplings at θ, for an energy that takes no y."""
        derivation, inputs = self._derivation(
            self._definition.layout.unflatten(theta), np.zeros(len(self._definition.sizes), theta.dtype), None
        )
        return derivation.tables(inputs)

    def sweep_structure(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if any. x gives only the dtype of the states."""
        if not self._has_sweep or not self.is_used:
            return None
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


def is_worth_deriving(sizes: tuple[int, ...]) -> bool:
    """Whether a row has so many neighbors that a shortcut saves more time than it takes to compile."""
    return plain_row_cost(sizes) > limits().shortcut_neighbors


_UNCONFIRMED = "A shortcut was derived, but could not be confirmed near the start."
_REFUTED = "A shortcut was derived, but disagreed with the energy at the parameters and rows in use."
