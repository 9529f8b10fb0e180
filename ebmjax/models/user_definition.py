"""The definition of a model whose energy the user wrote.

The user's function may read variables that later change, while a compiled program would keep their old values. The
function is therefore frozen before each use: it is traced, and the values that it reads are copied. Only the frozen
copy of a definition gives energies.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from ..runtime.packed_y import Unpacking, YLayout
from .conditionals import Colours, Tables
from .definition import Definition, distinct_names, type_of_row
from .factors import Elimination, describe_elimination, plan_if_narrow
from .layout import Layout
from .shortcuts.derived import DerivedShortcut, is_worth_deriving
from .shortcuts.derived_graph import DerivedGraph
from .shortcuts.routes import Route, describe_cost, plain_row_cost
from .tracing.checks import check_energy, snapshot_of
from .tracing.snapshot import Snapshot

# A derived shortcut holds traces of the energy, so only the latest few are kept.
_KEPT_SHORTCUTS = 4
# A fit deserves a note if a row costs more whole energies than this, and no shortcut saves most of them.
_SLOW_ROW = 100
_SLOW_NOTE = (
    f"Each row costs over {_SLOW_ROW} whole energies, which makes fits slow. model.structure says why: write the "
    "costly term otherwise, or give site_energies."
)
_UNUSED_GRAPH = (
    "Variable elimination is not used, since the tables derived for it were too costly or disagreed with the energy."
)


class UserDefinition(Definition):
    """The user's functions, their snapshots, and the shortcuts derived from them. `Model` describes the arguments."""

    is_built_in = False

    def __init__(
        self,
        energy: Callable[..., Array],
        params: Any,
        sizes: Sequence[int],
        trainable: Any,
        *,
        conditional: bool,
        site_energies: Callable[..., Array] | None,
        multilinear: bool,
        names: Sequence[str] | None,
        labels: Sequence[str] | None,
        derive: bool,
    ) -> None:
        super().__init__(params, sizes, labels, conditional=conditional, trainable=trainable)
        self.given_names = None if names is None else distinct_names(names, self.size, "names", "parameter")
        self.energy_function = energy
        self.is_multilinear = multilinear
        self._site_energies_function = site_energies
        self._derives = derive
        # Frozen copies share this dictionary. The shortcut that was used last comes last.
        self._shortcuts: dict[tuple[Snapshot, Hashable], DerivedShortcut] = {}
        self._graphs: dict[tuple[str, Hashable], DerivedGraph | None] = {}  # the same, by the energy's digest
        # Copies share these too. A snapshot is used again only for the very function that it was taken of.
        self._unpacking: dict[tuple[str, YLayout], Unpacking] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be pickled, so an unpickled definition derives its shortcut again."""
        return vars(self) | {"_shortcuts": {}, "_graphs": {}}

    def __copy__(self) -> Self:
        """A shallow copy shares the derived shortcuts, which `__getstate__` would drop."""
        definition = object.__new__(type(self))
        vars(definition).update(vars(self))
        return definition

    def frozen(self, y: Any) -> Self:
        definition = self
        if not self.snapshots:
            functions = {"energy": self.energy_function, "site_energies": self._site_energies_function}
            definition = copy.copy(self)
            definition.snapshots = tuple(
                snapshot_of(self._for_tracing(), self._taking_packed_y(function, name), name, y)
                for name, function in functions.items()
                if function is not None
            )
        definition.check_once("energy", partial(check_energy, definition), y)
        return definition

    @property
    def takes_pytree_y(self) -> bool:  # type: ignore[override]
        """A definition that was frozen with y as one array keeps to that."""
        return self.conditional and (self.y_layout is not None or not self.snapshots)

    def with_y_layout(self, y_layout: YLayout) -> Self:
        """The definition for a y that is packed in this way. One that has a layout already keeps it."""
        if self.y_layout is not None:
            return self
        definition = copy.copy(self)
        definition.y_layout = y_layout
        return definition

    def _taking_packed_y(self, function: Callable[..., Array], name: str) -> Callable[..., Array]:
        if self.y_layout is None:
            return function
        return self._unpacking.setdefault((name, self.y_layout), Unpacking(function, self.y_layout))

    def with_parameters(self, names: Sequence[str]) -> Self:
        """The definition in which the constants that `names` mentions are parameters. Any such copy is not frozen."""
        layout = self.layout
        leaf_names = {name.rpartition("[")[0] if name.endswith("]") else name for name in names}
        named = {place for place, constant in layout.constants.items() if constant.name in leaf_names}
        if not named:
            return self
        trainable = [place in named or place not in layout.static for place in range(layout.treedef.num_leaves)]
        definition = copy.copy(self)
        vars(definition).pop("names", None)
        definition.layout = Layout(layout.start_params(), jax.tree.unflatten(layout.treedef, trainable))
        definition.key = object()
        definition.snapshots = ()
        definition._shortcuts = {}
        definition._graphs = {}
        definition._passed_checks = set()
        return definition

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        return self._call_snapshot(0, params, x, y)

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        if shortcut := self.derived_shortcut(y):
            return shortcut.site_energies(params, x, y)
        if self.is_multilinear:
            definition = self if self.snapshots else self.frozen(y)
            return definition.multilinear_site_energies(params, x, y)
        return self._call_snapshot(1, params, x, y)

    @property
    def written_site_energies(self) -> Callable[..., Array] | None:
        return self.site_energies if self.is_multilinear else self._site_energies_function

    def routes(self, y: Any, block_size: int, may_derive: bool) -> list[Route]:
        shortcut = self._derive(y) if may_derive and self.may_derive_shortcut else None
        return super().routes(y, block_size, may_derive) + (shortcut.routes(block_size) if shortcut else [])

    def sweep_structure(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        shortcut = self._derive(y)
        return shortcut.sweep_structure(params, x, y) if shortcut else None

    @property
    def may_derive_shortcut(self) -> bool:
        return self._derives and self.written_site_energies is None and is_worth_deriving(self.sizes)

    def has_taken_shortcut(self, y: Any) -> bool:
        shortcut = self._derive(y) if self.may_derive_shortcut else None
        return shortcut is not None and shortcut.is_in_use

    def derived_shortcut(self, y: Any) -> DerivedShortcut | None:
        shortcut = self._derive(y) if self.may_derive_shortcut else None
        return shortcut if shortcut and shortcut.is_used else None

    def factor_graph(self, y: Any) -> DerivedGraph | None:
        graph = self._unconfirmed_graph(y)
        return graph if graph and graph.is_confirmed() else None

    def elimination(self, y: Any) -> Elimination | None:
        # To confirm a graph takes a compilation, which a wide one is not worth.
        return super().elimination(y) if self._has_narrow_graph(y) else None

    def describe_sums(self) -> str | None:
        if self.conditional and not self.snapshots:  # The type of y is known only from an earlier use.
            latest = next(reversed(list(self._graphs.values())), None)
            return latest.definition.describe_sums() if latest else None
        definition = self if self.snapshots else self.frozen(None)
        y = definition.snapshots[0].example[-1] if self.conditional else None
        if definition.snapshots[0].refutes_graph or (
            definition._has_narrow_graph(y) and not definition.factor_graph(y)
        ):
            return _UNUSED_GRAPH
        return describe_elimination(definition.elimination(y))

    def derived_graph_in_use(self, y: Any) -> DerivedGraph | None:
        graph = self._graphs.get((self.snapshots[0].digest, type_of_row(y)))
        return self.factor_graph(y) if graph and graph.is_in_use else None

    @property
    def needs_guard(self) -> bool:
        return self.may_derive_shortcut or any(graph and graph.is_in_use for graph in list(self._graphs.values()))

    def derivation_report(self) -> str | None:
        """Which shortcut is derived from the energy, or why none is. None if the user turned derivation off."""
        if not self._derives:
            return None
        if self.conditional:
            latest = self._latest_shortcut()
            return latest.description if latest else "A shortcut is looked for once the model is used with its y."
        shortcut = self.frozen(None)._derive(None)
        if shortcut is None:
            return f"No shortcut is derived for an energy or a start that is traced. {describe_cost(self.sizes)}"
        return shortcut.description

    def spared_by_penalty(self) -> np.ndarray:
        """No parameter is spared, since nothing says which of the user's parameters are fields."""
        return np.zeros(self.size, bool)

    def notes(self) -> list[str]:
        return [self.layout.constants_note()] if self.layout.constants else []

    def notes_on_speed(self) -> list[str]:
        shortcut = self._latest_shortcut()
        if shortcut is None or self.written_site_energies is not None:
            return []
        return [_SLOW_NOTE] if shortcut.row_cost > max(_SLOW_ROW, plain_row_cost(self.sizes) / 4) else []

    def _call_snapshot(self, number: int, params: Any, x: Array, y: Any) -> Array:
        """Call the frozen energy (number 0) or the frozen site energies (number 1)."""
        assert self.snapshots, "a compiled program could outlive the energy of a model that is not frozen"
        snapshot = self.snapshots[number]
        params = self.layout.with_wrapped_constants(params)
        return snapshot(params, x, y) if self.conditional else snapshot(params, x)

    def _for_tracing(self) -> Self:
        """A copy whose layout makes the pytrees that a snapshot takes, in which the constants are no inputs."""
        definition = copy.copy(self)
        definition.layout = self.layout.wrapping_constants()
        return definition

    def _derive(self, y: Any) -> DerivedShortcut | None:
        """The frozen energy's shortcut, whether or not it is used. None if it is unwanted or could not be checked."""
        if not self._can_derive:
            return None
        case = (self.snapshots[0], type_of_row(y))
        return _recall(self._shortcuts, case, lambda: DerivedShortcut(self._for_tracing(), y))

    def _unconfirmed_graph(self, y: Any) -> DerivedGraph | None:
        """The frozen energy's factor graph, whose tables may not yet have been compared with the energy."""
        if not self._can_derive or self.snapshots[0].refutes_graph:
            return None
        case = (self.snapshots[0].digest, type_of_row(y))
        return _recall(self._graphs, case, lambda: DerivedGraph.of(self._for_tracing(), y))

    def _has_narrow_graph(self, y: Any) -> bool:
        graph = self._unconfirmed_graph(y)
        if graph is None or graph.scopes[-1].shape[1] == len(self.sizes) > 2:  # One table of all states saves nothing.
            return False
        return plan_if_narrow(graph.scopes, self.sizes) is not None

    @property
    def _can_derive(self) -> bool:
        """False if the user turned derivation off, or if tracers keep what is derived from being checked."""
        return self._derives and self.layout.traced_start is None and not self.snapshots[0].reads_tracer

    def _latest_shortcut(self) -> DerivedShortcut | None:
        """The shortcut that was used last. A frozen definition considers only those of its own snapshot."""
        cases = [case for case in list(self._shortcuts) if not self.snapshots or case[0] is self.snapshots[0]]
        return self._shortcuts.get(cases[-1]) if cases else None


def _recall(latest: dict[Any, Any], case: Hashable, derive: Callable[[], Any]) -> Any:
    """What was derived for this case, which is derived now if it is not among the few latest. It then comes last."""
    derived = latest.pop(case, ...)
    latest[case] = derived = derive() if derived is ... else derived
    for old_case in list(latest)[:-_KEPT_SHORTCUTS]:
        latest.pop(old_case, None)
    return derived
