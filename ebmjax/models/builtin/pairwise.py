"""What all pairwise models share: a field for each state and a table for each edge, on any graph, tied or not.

Shapes use D sites, E edges, F covariates, S fields at a site, and A entries of the vector φ that codes a site's state.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError, unknown
from ...limits import limits
from ..conditionals import Colours, Tables
from ..definition import EmptyCell
from ..factors import FactorGraph, PairwiseGraph
from ..places import Places, index_dtype, numbered_entries
from ..regression import Design, SiteRegressions
from ..shortcuts.routes import GIVEN_SITES, Evaluate, Route
from .base import BuiltIn, count_sites, zeros
from .graphs import edge_list
from .pairwise_changes import Conditionals, block_energies
from .separation import empty_cells

# From these sizes, of one site's φ and of all sites' together, a CPU gathers couplings faster than it multiplies them.
_GATHERED_STATES = 12
_GATHERED_FEATURES = 400
# Where φ is one number, a CPU sweeps fewer sites than this as fast one at a time as it does with `Tables`.
_FEWEST_SITES_FOR_TABLES = 256


class PairwiseParams(NamedTuple):
    """Flat `fields` and `couplings`, in the order of the model's `names`."""

    fields: Any
    couplings: Any


class CRFParams(NamedTuple):
    """The `fields` and `couplings`, and the features' `weights`: [D, F], or in a Potts model a row for each state."""

    fields: Any
    couplings: Any
    weights: Any


class PairwiseDefinition(SiteRegressions):
    """E(x) = −Σ_i fields[i, x_i] − Σ_{edges} φ(x_i)ᵀ·table_ij·φ(x_j).

    φ is the state's number if `scored`, and otherwise its indicator vector. The first `held` states (0 or 1) have no
    parameters. On the complete graph the sums are matrix products, and on a given graph they follow its edges.

    With `features`, it is a conditional random field: the energy also has −Σ_i φ(x_i)ᵀ·weights_i·y.
    """

    known_to_be_linear = True
    places: Places

    def __init__(
        self,
        sizes: Sequence[int],
        labels: Sequence[str] | None,
        graph: Any,
        tied: bool | str,
        *,
        scored: bool = True,
        held: int = 1,
        features: int | Sequence[str] | None = None,
    ) -> None:
        if tied not in (False, True, "fields", "couplings"):
            raise unknown("choice for tied called", tied, ["True", "False", "fields", "couplings"])
        edges = None if graph is None else edge_list(graph, len(sizes), labels)
        self.places = Places(tuple(sizes), edges, held, scored, tied in (True, "fields"), tied in (True, "couplings"))
        if len(set(sizes)) > 1 and (self.places.tied_fields or (self.places.tied_couplings and not scored)):
            raise InputError("Tied tables need sites with the same number of states.")
        self.offers_regressions = graph is None
        self.is_sitewise = bool(held)
        self.takes_blanks = not held
        # The arguments that most pairwise models share, as they are saved.
        self.shared_settings: dict[str, Any] = {"graph": None if edges is None else edges.tolist(), "tied": tied}
        self._feature_count = 0
        if features is not None:
            self._feature_count, names = count_sites(features, "features")
            self.feature_names = None if names is None else tuple(map(str, names))
            self.shared_settings["features"] = self._feature_count
        super().__init__(self._starting_params(), sizes, labels, conditional=features is not None)

    def _starting_params(self) -> Any:
        couplings = zeros(self.places.coupling_count)
        fields = zeros(self.places.field_count)
        if not self._feature_count:
            return PairwiseParams(fields, couplings)
        weights = zeros(int(self.places.phi_lengths.sum()) * self._feature_count)
        return CRFParams(fields, couplings, weights.reshape(-1, self._feature_count))

    def frozen(self, y: Any) -> Self:
        if y is not None and self._feature_count and (y.size != self._feature_count or y.ndim > 1):
            raise InputError(f"This model has {self._feature_count} features, but a row of y has shape {y.shape}.")
        return self

    def _local_fields(self, params: Any, y: Any) -> Any:
        """The terms [D, S] that involve one site: its fields, and the effects of the covariates."""
        fields = self.places.site_fields(params)
        if not self._feature_count:
            return fields
        return fields + self._feature_weights(params) @ jnp.ravel(y).astype(params.weights.dtype)

    def _feature_weights(self, params: Any) -> Any:
        """Each state's weight on each covariate, [D, S, F]."""
        rows = numbered_entries(np.arange(self.places.phi_lengths.max()) < self.places.phi_lengths[:, None])
        if rows.min() >= 0:
            return self.places.per_state(params.weights.reshape(*rows.shape, -1))
        return self.places.per_state(params.weights[rows] * (rows >= 0)[..., None])

    def _coupling_rows(self, params: Any) -> Any:
        """Each state's coefficients on the φ of all sites, [D, S, D·A]."""
        rows = self.places.per_state(self.places.symmetric_matrix(self.places.edge_tables(params)))
        return rows.reshape(*self.places.fields.shape, -1)

    def _with_held_states(self, energies: Array) -> Array:
        """The energies […, S] of the states that have parameters, after a zero for any state that has none."""
        return jnp.pad(energies, [(0, 0)] * (energies.ndim - 1) + [(self.places.held, 0)])

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        places = self.places
        tables = jnp.asarray(places.edge_tables(params))
        phi = places.phi(jnp.asarray(x))
        single = jnp.vdot(places.indicators(x), self._local_fields(params, y))
        if places.graph is None:
            return -single - phi.ravel() @ (places.symmetric_matrix(tables).reshape(phi.size, -1) @ phi.ravel()) / 2
        return -single - jnp.sum(phi[places.pairs[:, 0], :, None] * tables * phi[places.pairs[:, 1], None])

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        places = self.places
        if places.graph is None:
            if self._has_large_tables and jax.default_backend() == "cpu":
                return self._gathered_site_energies(params, x, y)
            return super().site_energies(params, x, y)
        from_neighbors = self._from_neighbors(params, places.phi(jnp.asarray(x)))
        return self._with_held_states(-self._local_fields(params, y) - from_neighbors)

    @property
    def _has_large_tables(self) -> bool:
        """Whether there are many sites with many states each, as in a protein."""
        phi_lengths = self.places.phi_lengths
        return bool(phi_lengths.max() >= _GATHERED_STATES and phi_lengths.sum() >= _GATHERED_FEATURES)

    def _from_neighbors(self, params: Any, phi: Array) -> Array:
        """Each state's couplings times the other sites' φ [D, A], summed edge by edge, which gives [D, S]."""
        i, j = self.places.pairs.T
        tables = self.places.edge_tables(params)
        sums = jnp.zeros_like(phi).at[i].add((tables * phi[j, None]).sum(2))
        return self.places.per_state(sums.at[j].add((tables * phi[i, :, None]).sum(1)))

    def weighted_sums(self, theta: Array, features: Array) -> Array:
        """Large tables are read where they lie, since the matrix of weights holds each of them twice."""
        if not self._has_large_tables or self._feature_count:
            return super().weighted_sums(theta, features)
        params = self.layout.unflatten(theta)
        phi = features[1:].reshape(len(self.sizes), -1)
        return features[0] * self.places.site_fields(params) + self._from_neighbors(params, phi)

    def _gathered_site_energies(self, params: Any, x: Array, y: Any) -> Array:
        """`site_energies` by adding up one row of the couplings for each site. On proteins it is twice as fast."""
        fields = jnp.asarray(self._local_fields(params, y))
        matrix = self.places.symmetric_matrix(jnp.asarray(self.places.edge_tables(params))).reshape(*fields.shape, -1)

        def add(total: Array, site: tuple[Array, Array]) -> tuple[Array, None]:
            rows, state = site
            return total + rows.at[state].get(mode="fill", fill_value=0, wrap_negative_indices=False), None

        total, _ = jax.lax.scan(add, fields.ravel(), (matrix, x.astype(jnp.int32) - self.places.held))
        return self._with_held_states(-total.reshape(fields.shape))

    def routes(self, y: Any, block_size: int, may_derive: bool) -> list[Route]:
        return [*super().routes(y, block_size, may_derive), *self._pairwise_routes(block_size)]

    def _pairwise_routes(self, block_size: int) -> list[Route]:
        """The routes for the fields and the couplings. They differ in how they get the given sites' conditionals."""
        methods = {
            GIVEN_SITES: self._conditionals_by_rows if self.places.graph is None else self._conditionals_by_edges
        }
        if self.places.graph is None and self.places.phi_lengths.max() > 1:
            methods["given sites, by lookups"] = self._conditionals_by_lookups
        if block_size > 1:
            methods["blocks from all sites"] = self._conditionals_from_all_sites

        def prepare(method: Callable[[Any, Any], Conditionals], params: Any, y: Any) -> Evaluate:
            return partial(block_energies, self.places, jnp.asarray(self.places.edge_tables(params)), method(params, y))

        return [Route(name, partial(prepare, method)) for name, method in methods.items()]

    def _conditionals_from_all_sites(self, params: Any, y: Any) -> Conditionals:
        return lambda x, sites: PairwiseDefinition.site_energies(self, params, x, y)[sites]

    def _conditionals_by_rows(self, params: Any, y: Any) -> Conditionals:
        fields = jnp.asarray(self._local_fields(params, y))
        rows = jnp.asarray(self._coupling_rows(params))
        return lambda x, sites: self._with_held_states(-fields[sites] - rows[sites] @ self.places.phi(x).ravel())

    def _conditionals_by_lookups(self, params: Any, y: Any) -> Conditionals:
        """Of each table, only the row of the other site's state is read."""
        fields = jnp.asarray(self._local_fields(params, y))
        matrix = self.places.symmetric_matrix(jnp.asarray(self.places.edge_tables(params)))

        def energies(x: Array, sites: Any) -> Array:
            places = (np.arange(len(x)), x.astype(jnp.int32) - self.places.held, sites[:, None])
            rows = matrix.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)  # [n, D, S]
            return self._with_held_states(-fields[sites] - rows.sum(axis=1))

        return energies

    def _conditionals_by_edges(self, params: Any, y: Any) -> Conditionals:
        of_group = self._group_energies(params, y, np.arange(len(self.sizes))[:, None])
        return lambda x, sites: jax.vmap(partial(of_group, x))(sites)[:, 0]

    def _group_energies(self, params: Any, y: Any, groups: np.ndarray) -> Callable[[Array, Array], Array]:
        """The function from x and a row number of `groups` [G, n] to those sites' energies [n, max q], on a graph."""
        edges, far_ends = self.places.incident_edges
        tables = self.places.edge_tables(params)
        padding = jnp.zeros((1, *tables.shape[1:]), tables.dtype)
        tables = jnp.concatenate([tables, tables.transpose(0, 2, 1), padding])
        couplings = self.places.per_state(tables[edges].transpose(0, 2, 1, 3))[groups]  # [G, n, S, neighbors, A]
        fields = jnp.asarray(self._local_fields(params, y)[groups])
        neighbors = jnp.asarray(far_ends[groups])

        def energies(x: Array, group: Array) -> Array:
            phi = self.places.phi(x.at[neighbors[group]].get(mode="promise_in_bounds", wrap_negative_indices=False))
            return self._with_held_states(-fields[group] - jnp.sum(couplings[group] * phi[:, None], (2, 3)))

        return energies

    def sweep_structure(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        places = self.places
        if places.graph is not None:
            return Colours(places.colour_groups, self._group_energies(params, y, places.colour_groups))
        if places.scored and len(self.sizes) < _FEWEST_SITES_FOR_TABLES and jax.default_backend() == "cpu":
            return None
        # Rounding to float32 changes a draw's probabilities by far less than any sample could show.
        fields = self._local_fields(params, y).astype(jnp.float32)
        matrix = places.symmetric_matrix(places.edge_tables(params).astype(jnp.float32))
        couplings = places.per_state(places.per_state(matrix).transpose(2, 3, 0, 1))
        padding = [(0, 0), (places.held, 0)]
        return Tables(jnp.pad(-fields, padding), jnp.pad(-couplings, [*padding, *padding]))

    def factor_graph(self, y: Any) -> FactorGraph | None:
        # To sum over the complete graph takes a table of all the sites' states. Any 64 sites already have too many.
        is_too_dense = self.places.graph is None and math.prod(self.sizes[:64]) > limits().elimination_cells
        return None if is_too_dense else PairwiseGraph(self.places, self._local_fields)

    def features(self, x: Any, y: Any) -> Any:
        xp = x.__array_namespace__()
        parts = [xp.ones_like(x[..., :1]), self.places.phi(x).reshape(*x.shape[:-1], -1)]
        if self._feature_count:
            parts.append(y.reshape(*x.shape[:-1], -1).astype(x.dtype))
        return xp.concatenate(parts, axis=-1)

    def weights_of_params(self, params: Any) -> Any:
        couplings = self._coupling_rows(params)
        parts = [self.places.site_fields(params)[..., None], couplings]
        if self._feature_count:
            parts.append(self._feature_weights(params))
        return couplings.__array_namespace__().concatenate(parts, axis=-1)

    @cached_property
    def design(self) -> Design:
        # At θₖ = k, a weight is its coefficient times the number of its parameter.
        coefficient = self.weights(np.ones(self.size))
        places = self.weights(np.arange(self.size, dtype=float)) // coefficient.clip(1)
        return Design(places.astype(index_dtype(self.size)), coefficient)

    @cached_property
    def field_design(self) -> Design:
        return Design(self.places.fields.clip(0), (self.places.fields >= 0).astype(float))

    def empty_cells(self, x: Any, free_unpenalised: np.ndarray) -> list[EmptyCell]:
        return empty_cells(self, x, free_unpenalised)

    def lasso_groups(self) -> np.ndarray:
        """Each edge's table is a group, and so are the weights of one site's states on one covariate."""
        groups = super().lasso_groups()
        tables = self.places.edges
        groups[tables[tables >= 0]] = np.broadcast_to(tables[:, :1, :1], tables.shape)[tables >= 0]
        if self._feature_count:
            phi_lengths = self.places.phi_lengths
            weights = groups[self.layout.groups()["weights"]].reshape(-1, self._feature_count)
            weights[:] = weights[np.repeat(phi_lengths.cumsum() - phi_lengths, phi_lengths)]
        return groups

    def _state_names(self) -> list[list[str]]:
        """For each site, the names of its states that have a field."""
        sites = zip(self.site_names, self.state_labels, strict=True)
        return [[f"{site}={level}" for level in levels[self.places.held :]] for site, levels in sites]

    def _phi_names(self) -> list[list[str]]:
        """For each site, the names of the entries of φ."""
        return [[site] for site in self.site_names] if self.places.scored else self._state_names()

    def parameter_name(self, place: int) -> str:
        couplings = self.layout.groups()["couplings"]
        if self.places.tied_couplings or not couplings.start <= place < couplings.stop:
            return next(islice(self.parameter_names(), place, None))
        table_ends = couplings.start + self.places.phi_lengths[self.places.pairs].prod(axis=1).cumsum()
        edge = np.searchsorted(table_ends, place, "right")
        first, second = (self._phi_names()[site] for site in self.places.pairs[edge])
        return [f"{a}:{b}" for a in first for b in second][place - table_ends[edge]]

    def parameter_names(self) -> Iterator[str]:
        places = self.places
        phi_names = self._phi_names()
        tied_states = range(places.held, self.sizes[0])
        if places.tied_fields:
            yield from (f"field={state}" if len(tied_states) > 1 else "field" for state in tied_states)
        else:
            yield from (name for names in self._state_names() for name in names)
        if not places.tied_couplings:
            yield from (f"{a}:{b}" for i, j in places.pairs.tolist() for a in phi_names[i] for b in phi_names[j])
        elif len(places.pairs):
            yield from (
                ["coupling"] if places.scored else (f"coupling={a}:{b}" for a in tied_states for b in tied_states)
            )
        features = self.feature_names or [f"y{k}" for k in range(self._feature_count)]
        yield from (f"{name}~{feature}" for names in phi_names for name in names for feature in features)


class Pairwise(BuiltIn):
    """A built-in model with a field for each state and a table of couplings for each edge."""

    definition: PairwiseDefinition

    @property
    def pairs(self) -> np.ndarray:
        """The two sites of each edge, [E, 2], in order."""
        return self.definition.places.pairs

    def field_matrix(self, params: Any) -> Any:
        """Each site's field per state, [D, max q], with zeros where there is no parameter."""
        places = self.definition.places
        fields = places.site_fields(params)
        return fields.__array_namespace__().pad(fields, [(0, 0), (places.held, 0)])

    def coupling_matrix(self, params: Any) -> Any:
        """The couplings as a symmetric [D, D] matrix with a zero diagonal; for a Potts model, [D, D, max q, max q]."""
        places = self.definition.places
        matrix = places.symmetric_matrix(places.edge_tables(params)).transpose(0, 2, 1, 3)
        padding = [(0, 0), (0, 0), (places.held, 0), (places.held, 0)]
        return matrix[..., 0, 0] if places.scored else matrix.__array_namespace__().pad(matrix, padding)
