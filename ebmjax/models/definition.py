"""`Definition`: all that a model offers to the estimators, samplers and solvers. Each `Model` holds one."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import Coding
from ..data.table import Table
from ..errors import InputError, listing
from ..runtime.memory import check_memory
from ..runtime.packed_y import YLayout
from .conditionals import Colours, Tables
from .factors import Elimination, FactorGraph, describe_elimination, plan_if_narrow
from .layout import Layout
from .places import Places
from .shortcuts.routes import Route, by_all_sites, by_whole_energies
from .tracing.checks import outside_traces
from .tracing.jaxprs import dependent_outputs
from .tracing.snapshot import Snapshot

if TYPE_CHECKING:
    from .model import Model
    from .regression import SiteRegressions
    from .shortcuts.derived import DerivedShortcut
    from .shortcuts.derived_graph import DerivedGraph

# A parameter's name, with its estimate and its row of a DataFrame.
_BYTES_PER_NAME = 140


class Held(NamedTuple):
    """The parameters that a model holds fixed on some table: a mask [P], their values, and a note that says why."""

    mask: np.ndarray
    values: np.ndarray | float
    note: str


class EmptyCell(NamedTuple):
    """A combination of some sites' states that no row has.

    `direction` is a sparse vector, as a mapping from an index of θ to its entry. Moving θ along it lowers the
    probability of this cell alone.
    """

    sites: tuple[int, ...]
    states: tuple[int, ...]
    direction: dict[int, int]


class Definition:
    """A model's parameters, names and energy, with any faster methods and any advice on how to fit it.

    A subclass must write `energy`. Every other member has a default that is right for any energy, and is overridden
    to be faster or more informative. Throughout, `params` is the pytree of parameters, x [D] is one row of states as
    floats, and y is one row of covariates, or None.

    Attributes:
        layout: the map between the pytree of parameters and the flat vector θ [P].
        sizes: the number of states q of each of the D sites.
        conditional: whether the energy takes y.
        labels, levels, feature_names: the names of the sites, of each site's states, and of y's columns. Each is None
            if it is unknown.
        key: definitions with equal keys and snapshots share compiled programs.
        route_times: the estimates that `cheapest_route` has made so far.
    """

    is_built_in = True  # False if the user wrote the energy
    is_identifiable = True  # False if several θ give one distribution, as reordering an RBM's hidden units does
    is_sitewise = False  # True if a site's conditional distribution identifies every parameter that it uses
    takes_blanks = False  # True if the state −1 adds nothing to the energy, and stands for no other state
    known_to_be_linear: bool | None = None  # whether the energy is linear in θ; None to find that out by tracing
    # Where a pairwise model's fields and couplings lie in θ. Edge lists, figures and summaries of networks need it.
    places: Places | None = None
    settings: dict[str, Any]  # the arguments that rebuild a built-in model
    given_names: tuple[str, ...] | None = None  # the user's own names for the parameters
    levels: Sequence[Sequence[Any]] | None = None
    feature_names: tuple[str, ...] | None = None
    takes_pytree_y = False  # True if y may be a pytree of arrays
    y_layout: YLayout | None = None  # how such a y is packed into the one array that every method here takes
    snapshots: tuple[Snapshot, ...] = ()  # the traces of the user's functions, once they are frozen

    def __init__(
        self,
        params: Any,
        sizes: Sequence[int],
        labels: Sequence[str] | None = None,
        *,
        conditional: bool = False,
        trainable: Any = None,
    ) -> None:
        if self.is_built_in:
            _refuse_dicts(params)
        self.sizes = tuple(sizes)
        self.labels = None if labels is None else distinct_names(labels, len(self.sizes), "labels", "site")
        self.conditional = conditional
        self.layout = Layout(params, trainable)
        self.key: Any = object()
        self.route_times: dict[Hashable, float] = {}
        self._passed_checks: set[Hashable] = set()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self.key == other.key and self.snapshots == other.snapshots

    @property
    def size(self) -> int:
        """The number of parameters, P."""
        return self.layout.start.size

    # The energy, and faster routes to its changes

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        """The energy E(x) of one row, a scalar."""
        raise NotImplementedError

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        """The energies [D, max q] of x with each site set to each state. A site's row may be off by a constant.

        It is called only if one of the `routes` is that of all sites.
        """
        raise NotImplementedError

    def multilinear_site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        """`site_energies` from one gradient in x, for an energy that is linear in each site on its own."""
        slope = jax.grad(self.energy, argnums=1)(params, x, y)
        return jnp.stack([state * slope if state else jnp.zeros_like(slope) for state in range(max(self.sizes))], 1)

    @property
    def written_site_energies(self) -> Callable[..., Array] | None:
        """The site energies as the model's author wrote them, or None. Derived ones do not count."""
        return None if type(self).site_energies is Definition.site_energies else self.site_energies

    def routes(self, y: Any, block_size: int, may_derive: bool) -> list[Route]:
        """The ways to compute the energy when blocks of `block_size` sites change, of which the fastest is taken.

        A model adds a route if it can serve given sites at the cost of those sites alone. Routes that are derived from
        a user's energy are offered only if `may_derive`.
        """
        routes = [by_whole_energies(self)]
        if block_size == 1 and self.written_site_energies is not None:
            routes.append(by_all_sites(self.site_energies))
        return routes

    def sweep_structure(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        """The structure that makes a Gibbs sweep fast, if there is any. x gives only the dtype of the states."""
        return None

    def block_sweep(self, params: Any) -> Callable[[Array, Array], Array] | None:
        """The function from a random key and x to x after a Gibbs sweep, if that is faster than site by site."""
        return None

    @property
    def regressions(self) -> "SiteRegressions | None":
        """Each site's logistic regression on the other sites, if the model is best fitted in that form."""
        return None

    def smaller_equivalent(self, params: Any) -> "tuple[Model, Any] | None":
        """A model with the same partition function and fewer states, and its parameters, if there is one."""
        return None

    def factor_graph(self, y: Any) -> FactorGraph | None:
        """The energy as a sum of small tables, or None if no such form is known. Only the type of the row y matters."""
        return None

    def elimination(self, y: Any) -> Elimination | None:
        """Exact sums by variable elimination, or None unless the energy has a factor graph that is narrow enough."""
        graph = self.factor_graph(y)
        if graph is None:
            return None
        plan = plan_if_narrow(graph.scopes, self.sizes)
        return None if plan is None else Elimination(plan, graph)

    def describe_sums(self) -> str | None:
        """What `Model.structure` says of exact sums, if anything."""
        return describe_elimination(self.elimination(None))

    def is_linear(self, y: Any) -> bool:
        """True if the energy is known to be linear in θ, or if the trace of its gradient never reads θ."""
        if self.known_to_be_linear is not None:
            return self.known_to_be_linear
        jaxpr = self._gradient_jaxpr(y)
        return not dependent_outputs(jaxpr, [place == 0 for place in range(len(jaxpr.invars))])[0]

    def uses_lapack(self, y: Any) -> bool:
        """Whether the energy factors a matrix. Two batches of such calls at once can hang a CPU."""
        return bool(re.search(r"= (cholesky|eigh?|lu|qr|svd|triangular_solve)\b", str(self._gradient_jaxpr(y))))

    def _gradient_jaxpr(self, y: Any) -> Any:
        x = np.zeros(len(self.sizes), np.float32)
        return _energy_gradient.trace(self, np.zeros(self.size, np.float32), x, y).jaxpr

    # Names

    def parameter_names(self) -> Iterable[str]:
        """A name for each parameter, in flat order. Build them from `site_names`, so that they follow a table's."""
        return self.layout.names()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The user's names for the parameters, or else `parameter_names`."""
        needed = _BYTES_PER_NAME * self.size
        check_memory(needed, f"Naming {self.size:,} parameters", "Read their arrays from params.", on_device=0)
        return self.given_names or tuple(self.parameter_names())

    def parameter_name(self, place: int) -> str:
        """The name of θ[place]. A large model overrides this, since making all the names takes seconds."""
        return self.names[place]

    @property
    def site_names(self) -> list[str]:
        """The sites' labels as parts of parameter names. A label that could be mistaken for two is bracketed."""
        labels = self.labels or [f"x{i}" for i in range(len(self.sizes))]
        known = set(labels)

        def is_ambiguous(label: str) -> bool:
            return any(label.partition(separator)[0] in known for separator in ":=~" if separator in label)

        return [f"({label})" if is_ambiguous(label) else label for label in labels]

    @property
    def state_labels(self) -> list[Sequence[Any]]:
        """Each site's labels for its states, or else the states' numbers."""
        return list(self.levels or map(range, self.sizes))

    # Advice to a fit

    def start(self, x: np.ndarray, weight: np.ndarray, seed: int) -> np.ndarray:
        """The θ [P] at which to start a fit to the rows x [N, D], which have these weights [N]."""
        return self.layout.start

    def check_fit(self, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
        """Raise `InputError` if a fit to the rows x [N, D] cannot work. `free_unpenalised` [P] is a mask over θ."""

    def held_parameters(
        self, table: Table, free: np.ndarray, free_unpenalised: np.ndarray, is_made_for_table: bool
    ) -> Held | None:
        """The parameters that a fit should hold fixed, because their estimates on this table would be infinite.

        `is_made_for_table` is True if the user gave only the model's name, and so did not choose its sites.
        """
        return None

    def empty_cells(self, x: Any, free_unpenalised: np.ndarray) -> list[EmptyCell]:
        """The cells that no row of x [N, D] has, and that send free, unpenalised parameters to infinity.

        x is a NumPy or a JAX array. The list need not be complete, since it only helps to diagnose a fit.
        """
        return []

    def check_scorable(self, theta: np.ndarray, coding: Coding, x: np.ndarray) -> None:
        """Raise `InputError` if the scores of the rows x [N, D] would be meaningless at the fitted θ."""

    def spared_by_penalty(self) -> np.ndarray:
        """A mask [P] of the parameters that a single penalty strength leaves out: those in the array `fields`."""
        mask = np.zeros(self.size, bool)
        mask[self.layout.groups().get("fields", slice(0))] = True
        return mask

    def spared_by_lasso(self) -> np.ndarray:
        """A mask [P] of the parameters that a lasso never drops, unless they are given a strength of their own."""
        return self.spared_by_penalty()

    def lasso_groups(self) -> np.ndarray:
        """A label for each parameter, [P]. A lasso keeps or drops the parameters with one label together."""
        return np.arange(self.size)

    def notes(self) -> list[str]:
        """The remarks that every fit of this model should carry."""
        return []

    def notes_on_speed(self) -> list[str]:
        """The remarks for a fit that evaluates the energy's single-site changes at every step."""
        return []

    def conversions(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        """Linear maps to other parameterisations, by name. Each takes an array whose first axis is θ."""
        return {}

    # Freezing and checking. To freeze a user's function is to record it with the current values of the variables that
    # it reads. A built-in model never changes, so only `UserDefinition` has much to do here.

    def frozen(self, y: Any) -> Self:
        """The definition with its functions as they are now. Raises `InputError` if they are unsound for this y."""
        return self

    def derived_shortcut(self, y: Any) -> "DerivedShortcut | None":
        """The fast way to compute site energies that was derived from the energy's code, if one is in use."""
        return None

    def has_taken_shortcut(self, y: Any) -> bool:
        """Whether any work so far has chosen a derived route. Unlike `derived_shortcut`, it compiles no comparison."""
        return False

    @property
    def may_derive_shortcut(self) -> bool:
        """False if it is clear, without deriving anything, that `derived_shortcut` is None."""
        return False

    def derived_graph_in_use(self, y: Any) -> "DerivedGraph | None":
        """The factor graph that was derived from the energy's code, if it has been asked for. It derives nothing."""
        return None

    @property
    def needs_guard(self) -> bool:
        """False if it is clear that nothing derived from the energy's code must be compared with it."""
        return False

    def derived_tables(self) -> Any:
        """The function from θ to the fields and couplings, if a user's energy consists of those alone, or else None."""
        shortcut = None if self.conditional else self.derived_shortcut(None)
        return shortcut.tables if shortcut and shortcut.is_tabulated else None

    def check_callbacks(self) -> None:
        """Raise `InputError` if a Python callback in the user's functions has changed since they were frozen."""
        for snapshot in self.snapshots:
            snapshot.check_callbacks()

    def check_once(self, subject: Hashable, check: Callable[[Any, float], None], y: Any) -> None:
        """Run `check(y, tolerance)`, unless this subject has already passed with these functions and this type of y."""
        case = (subject, type_of_row(y), *(snapshot.digest for snapshot in self.snapshots))
        if case not in self._passed_checks:
            outside_traces(check, y)
            self._passed_checks.add(case)


jax.tree_util.register_static(Definition)


@jax.jit
def _energy_gradient(definition: Definition, theta: Array, x: Array, y: Any) -> Array:
    return jax.grad(lambda theta: definition.energy(definition.layout.unflatten(theta), x, y))(theta)


def _refuse_dicts(params: Any) -> None:
    """JAX flattens a dict in the sorted order of its keys, so names in the written order would mislabel estimates."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, dict))
    if any(isinstance(node, dict) for node in nodes):
        raise TypeError("Give a built-in model's parameters as a NamedTuple. JAX would reorder the keys of a dict.")


def type_of_row(y: Any) -> Hashable:
    """The shape and kind of one row of y. A check or a derivation depends on nothing else about it."""
    return None if y is None else (y.shape, y.dtype.kind)


def distinct_names(texts: Sequence[str], count: int, argument: str, thing: str) -> tuple[str, ...]:
    """The texts as strings. Raises `InputError`, which names the `argument`, unless there is one for each `thing`."""
    names = tuple(str(text) for text in texts)
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"{argument} must hold {count} different strings, one per {thing}; got {listing(names)}.")
    return names
