"""What all pairwise models share: a field per state and a table per edge, on any graph, tied or not."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError, unknown
from ..conditionals import Colours, Tables, colour_groups, colouring, members
from ..naming import site_names, state_labels
from ..places import Places, numbered_entries
from ..regression import Design, Regressors, SiteRegression
from .base import count_sites, zeros
from .graphs import edge_list

_GATHERED_STATES, _GATHERED_FEATURES = 12, 400
_FEWEST_FOR_BLOCKS = 4  # sites for each in a block, below which whole energies are as fast
_FEWEST_BLOCKED = 256  # sites with one number each. A CPU sweeps fewer as fast one at a time.


class PairwiseParams(NamedTuple):
    """Flat `fields` and `couplings`, in the order of the model's `names`."""

    fields: Any
    couplings: Any


class CRFParams(NamedTuple):
    """The `fields` and `couplings`, and the features' `weights`: [D, F], or in a Potts model a row for each state."""

    fields: Any
    couplings: Any
    weights: Any


def _spread(leaf: Any, places: np.ndarray) -> Any:
    """A leaf's entries at these places, with zeros for padding."""
    return leaf.reshape(places.shape) if leaf.size == places.size else leaf[places] * (places >= 0)


class Pairwise(SiteRegression):
    """E(x) = −Σ_i fields[i, x_i] − Σ_{edges} φ(x_i)ᵀ·table_ij·φ(x_j).

    φ is the state's number if `scored`, and otherwise its indicator vector. The first `held` states (0 or 1) have no
    parameters. On the complete graph the sums are matrix products; on a given one they follow its edges.

    With `features`, it is a conditional random field (Eq. 2.4): the energy also has −Σ_i φ(x_i)ᵀ·weights_i·y.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        labels: Sequence[str] | None,
        graph: Any,
        tied: bool | str,
        settings: dict[str, Any],
        *,
        scored: bool = True,
        held: int = 1,
        features: int | Sequence[str] | None = None,
    ) -> None:
        if tied not in (False, True, "fields", "couplings"):
            raise unknown("choice for tied called", tied, ["True", "False", "fields", "couplings"])
        edges = None if graph is None else edge_list(graph, len(sizes), labels)
        self._places = Places(tuple(sizes), edges, held, scored, tied in (True, "fields"), tied in (True, "couplings"))
        self._regression = graph is None
        self._traits = self._traits._replace(is_sitewise=bool(held), takes_blanks=not held)
        if len(set(sizes)) > 1 and (self._places.tied_fields or (self._places.tied_couplings and not scored)):
            raise InputError("Tied tables need sites with the same number of states.")
        ranks = self._places.ranks.astype(object)
        count = (
            (ranks.sum() ** 2 - ranks @ ranks) // 2 if graph is None else ranks[self._places.graph].prod(axis=1).sum()
        )
        couplings = zeros(min(count, ranks[0] ** 2) if self._places.tied_couplings else count)
        fields = zeros(self._places.widths[0] if self._places.tied_fields else self._places.widths.sum())
        settings = {
            **settings,
            "graph": None if self._places.graph is None else self._places.graph.tolist(),
            "tied": tied,
        }
        self._feature_count = 0
        if features is not None:
            self._feature_count, names = count_sites(features, "features")
            self.features = None if names is None else tuple(map(str, names))
            settings["features"] = self._feature_count
        super().__init__(self._parameters(fields, couplings), sizes, labels, settings, features is not None)

    def _parameters(self, fields: np.ndarray, couplings: np.ndarray) -> Any:
        if not self._feature_count:
            return PairwiseParams(fields, couplings)
        weights = zeros(int(self._places.ranks.sum()) * self._feature_count)
        return CRFParams(fields, couplings, weights.reshape(-1, self._feature_count))

    def _check(self, y: Any) -> None:
        if self._feature_count and (y.size != self._feature_count or y.ndim > 1):
            raise InputError(
                f"This {type(self).__name__} has {self._feature_count} features, but a row of y has shape {y.shape}."
            )

    @property
    def pairs(self) -> np.ndarray:
        """The two sites of each edge, [E, 2], in order."""
        return self._places.pairs

    def _groups(self) -> np.ndarray:
        groups, tables = super()._groups(), self._places.edges
        groups[tables[tables >= 0]] = np.broadcast_to(tables[:, :1, :1], tables.shape)[tables >= 0]
        if self._feature_count:  # the weights of a site's states on one feature stay or go together
            weights = groups[self._layout.groups()["weights"]].reshape(-1, self._feature_count)
            weights[:] = weights[np.repeat(self._places.ranks.cumsum() - self._places.ranks, self._places.ranks)]
        return groups

    def _tables(self, params: Any) -> list[Any]:
        """The fields [D, S] and the edges' tables [E, A, A], in JAX or NumPy as `params` are."""
        fields, couplings, rank = params.fields, params.couplings, self._places.ranks.max()
        shape = (len(self.pairs), rank, rank)
        tables = (
            couplings.reshape(shape) if couplings.size == math.prod(shape) else _spread(couplings, self._places.tables)
        )
        return [_spread(fields, self._places.fields), tables]

    def _matrix(self, tables: Any) -> Any:
        """The tables as one symmetric [D, A, D, A] array."""
        (i, j), shape = self.pairs.T, (len(self.sizes), len(self.sizes), *tables.shape[1:])
        if isinstance(tables, Array):
            # Without the promise XLA checks each index as it compiles, which takes minutes for millions of edges.
            places = jnp.zeros(shape, tables.dtype).at[i, j]
            upper: Any = places.set(tables, unique_indices=True, mode="promise_in_bounds")
        else:
            upper = np.zeros(shape)
            upper[i, j] = tables
        return upper.transpose(0, 2, 1, 3) + upper.transpose(1, 3, 0, 2)

    def field_matrix(self, params: Any) -> Any:
        """Each site's field per state, [D, max q], with zeros where there is no parameter."""
        fields = self._tables(params)[0]
        return fields.__array_namespace__().pad(fields, [(0, 0), (self._places.held, 0)])

    def coupling_matrix(self, params: Any) -> Any:
        """The couplings as a symmetric [D, D] matrix with a zero diagonal; for a Potts model, [D, D, max q, max q]."""
        matrix = self._matrix(self._tables(params)[1]).transpose(0, 2, 1, 3)
        padding = [(0, 0), (0, 0), (self._places.held, 0), (self._places.held, 0)]
        return matrix[..., 0, 0] if self._places.scored else matrix.__array_namespace__().pad(matrix, padding)

    def _phi(self, x: Any) -> Any:
        return x[..., None] if self._places.scored else self._places.indicators(x)

    def _per_state(self, pull: Any) -> Any:
        """From coefficients of φ, [D, A, …], to those of the states' indicators, [D, S, …]."""
        if not self._places.scored or max(self.sizes) == 2:
            return pull
        scores = np.arange(1, max(self.sizes)) * (self._places.fields >= 0)
        return pull * scores.reshape(scores.shape + (1,) * (pull.ndim - 2)).astype(pull.dtype)

    def _local_fields(self, params: Any, y: Any) -> Any:
        """The terms [D, S] that involve one site."""
        fields = self._tables(params)[0]
        if not self._feature_count:
            return fields
        return fields + self._feature_weights(params) @ jnp.ravel(y).astype(params.weights.dtype)

    def _feature_weights(self, params: Any) -> Any:
        """Each state's weight on each feature, [D, S, F]."""
        places = numbered_entries(np.arange(self._places.ranks.max()) < self._places.ranks[:, None])
        if places.min() >= 0:
            return self._per_state(params.weights.reshape(*places.shape, -1))
        return self._per_state(params.weights[places] * (places >= 0)[..., None])

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        tables, phi = jnp.asarray(self._tables(params)[1]), self._phi(jnp.asarray(x))
        single = jnp.vdot(self._places.indicators(x), self._local_fields(params, y))
        if self._places.graph is None:
            return -single - phi.ravel() @ (self._matrix(tables).reshape(phi.size, -1) @ phi.ravel()) / 2
        return -single - jnp.sum(phi[self.pairs[:, 0], :, None] * tables * phi[self.pairs[:, 1], None])

    def _fast_site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        if self._places.graph is None:
            mostly_zeros = (
                self._places.ranks.max() >= _GATHERED_STATES and self._places.ranks.sum() >= _GATHERED_FEATURES
            )
            gathers = mostly_zeros and jax.default_backend() == "cpu"
            return self._gathered(params, x, y) if gathers else super()._fast_site_energies(params, x, y)
        (i, j), tables, phi = self.pairs.T, self._tables(params)[1], self._phi(jnp.asarray(x))
        pull = (
            jnp.zeros_like(phi).at[i].add((tables * phi[j, None]).sum(2)).at[j].add((tables * phi[i, :, None]).sum(1))
        )
        return jnp.pad(-self._local_fields(params, y) - self._per_state(pull), [(0, 0), (self._places.held, 0)])

    def _gathered(self, params: Any, x: Array, y: Any) -> Array:
        """The same energies from one row of the couplings a site. For proteins, a CPU does that twice as fast."""
        fields = jnp.asarray(self._local_fields(params, y))
        matrix = self._matrix(jnp.asarray(self._tables(params)[1])).reshape(*fields.shape, -1)

        def add(total: Array, site: tuple[Array, Array]) -> tuple[Array, None]:
            rows, state = site
            return total + rows.at[state].get(mode="fill", fill_value=0, wrap_negative_indices=False), None

        pull = jax.lax.scan(add, fields.ravel(), (matrix, x.astype(jnp.int32) - self._places.held))[0]
        return jnp.pad(-pull.reshape(fields.shape), [(0, 0), (self._places.held, 0)])

    @cached_property
    def _incident(self) -> tuple[np.ndarray, np.ndarray]:
        """Each site's edges [D, K], numbered first one way and then the other, and their far ends. Padding is −1."""
        ends = np.concatenate([self.pairs, self.pairs[:, ::-1]])
        edges = members(ends[:, 0], len(self.sizes))
        return edges, np.append(ends[:, 1], 0)[edges].astype(np.int32)

    @cached_property
    def _colour_groups(self) -> np.ndarray:
        from scipy import sparse

        earlier = sparse.csr_array((np.ones(len(self.pairs)), self.pairs.T[::-1]), (len(self.sizes),) * 2)
        return colour_groups(colouring(earlier))

    def _conditional(self, params: Any, y: Any) -> Callable[[Array, Array], Array]:
        if self._places.graph is not None:
            each_site = self._on_graph(params, y, np.arange(len(self.sizes))[:, None])
            return lambda x, i: each_site(x, i)[0]
        fields, tables = self._local_fields(params, y), self._tables(params)[1]
        rows = self._per_state(self._matrix(tables)).reshape(*fields.shape, -1)
        return lambda x, i: jnp.pad(-fields[i] - rows[i] @ self._phi(x).ravel(), (self._places.held, 0))

    def _on_graph(self, params: Any, y: Any, groups: np.ndarray) -> Callable[[Array, Array], Array]:
        """The function from x and a row of `groups` [G, n] to the energies of those sites' states, [n, max q]."""
        edges, far_ends = self._incident
        tables = self._tables(params)[1]
        tables = jnp.concatenate([tables, tables.transpose(0, 2, 1), jnp.zeros((1, *tables.shape[1:]), tables.dtype)])
        pulls = self._per_state(tables[edges].transpose(0, 2, 1, 3))[groups]  # [G, n, S, K, A]
        fields, neighbors = self._local_fields(params, y)[groups], jnp.asarray(far_ends[groups])

        def energies(x: Array, group: Array) -> Array:
            phi = self._phi(x.at[neighbors[group]].get(mode="promise_in_bounds", wrap_negative_indices=False))
            return jnp.pad(
                -fields[group] - jnp.sum(pulls[group] * phi[:, None], (2, 3)), [(0, 0), (self._places.held, 0)]
            )

        return energies

    def _block_changes(self, params: Any, x: Array, y: Any, sites: np.ndarray, states: Array) -> Array | None:
        """Each site's change on its own, and a correction for each edge within a block."""
        if len(self.sizes) < _FEWEST_FOR_BLOCKS * sites.shape[1]:
            return None
        states = jnp.where(sites[:, None] >= 0, states, x[sites][:, None])
        alone = self._fast_site_energies(params, x, y)
        alone = alone[:, 1:] - alone[:, :1] if self._places.held else alone
        changes = jnp.sum(
            (self._places.indicators(states) - self._places.indicators(x)[sites][:, None]) * alone[sites][:, None],
            (2, 3),
        )

        first, second = np.triu_indices(sites.shape[1], 1)
        ends = np.sort(np.stack([sites[:, first], sites[:, second]], axis=-1)) @ [len(x), 1]
        edges = np.append(self.pairs @ [len(x), 1], len(x) ** 2)
        edge = np.searchsorted(edges, ends)
        block, pair = np.nonzero(edges[edge] == ends)
        first, second = first[pair], second[pair]
        is_in_order = sites[block, first] < sites[block, second]
        moves = self._phi(states) - self._phi(x)[sites][:, None]  # [C, M, K, A]
        lower, higher = (
            moves[block, :, np.where(is_in_order, *places)] for places in [(first, second), (second, first)]
        )
        tables = jnp.asarray(self._tables(params)[1])[edge[block, pair]]
        return changes - jax.ops.segment_sum(
            jnp.sum(lower[..., None] * tables[:, None] * higher[:, :, None], (2, 3)), block, len(sites)
        )

    def _for_sweeps(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        if self._places.graph is not None:
            return Colours(self._colour_groups, self._on_graph(params, y, self._colour_groups))
        if self._places.scored and len(self.sizes) < _FEWEST_BLOCKED and jax.default_backend() == "cpu":
            return None
        # Rounding to float32 changes a draw's probabilities by far less than any sample could show.
        fields, tables = (a.astype(jnp.float32) for a in (self._local_fields(params, y), self._tables(params)[1]))
        one_side = self._per_state(self._matrix(tables))
        couplings = self._per_state(one_side.transpose(2, 3, 0, 1))
        held = [(0, 0), (self._places.held, 0)]
        return Tables(jnp.pad(-fields, held), jnp.pad(-couplings, held * 2))

    def _features(self, x: Any, y: Any) -> Any:
        xp = x.__array_namespace__()
        parts = [xp.ones_like(x[..., :1]), self._phi(x).reshape(*x.shape[:-1], -1)]
        if self._feature_count:
            parts.append(y.reshape(*x.shape[:-1], -1).astype(x.dtype))
        return xp.concatenate(parts, axis=-1)

    def _weights(self, params: Any) -> Any:
        fields, tables = self._tables(params)
        pull = self._per_state(self._matrix(tables)).reshape(*fields.shape, -1)
        parts = [fields[..., None], pull]
        if self._feature_count:
            parts.append(self._feature_weights(params))
        return pull.__array_namespace__().concatenate(parts, axis=-1)

    @cached_property
    def _design(self) -> Design:
        return Regressors(self).design_from(np.ones(self.size), np.arange(self.size * 1.0))

    @cached_property
    def _field_design(self) -> Design:
        return Design(self._places.fields.clip(0), (self._places.fields >= 0).astype(float))

    def _state_names(self) -> list[list[str]]:
        """Per site, a name for each state that has a parameter."""
        levels = state_labels(self)
        return [[f"{a}={v}" for v in vs[self._places.held :]] for a, vs in zip(site_names(self), levels, strict=True)]

    def _term_names(self) -> list[list[str]]:
        """Per site, a name for each entry of φ."""
        return [[a] for a in site_names(self)] if self._places.scored else self._state_names()

    def _name(self, place: int) -> str:
        spans = self._layout.groups()
        if self._places.tied_couplings or not spans["couplings"].start <= place < spans["couplings"].stop:
            return next(islice(self._names(), place, None))
        ends = spans["couplings"].start + self._places.ranks[self.pairs].prod(axis=1).cumsum()
        edge = np.searchsorted(ends, place, "right")
        first, second = (self._term_names()[site] for site in self.pairs[edge])
        return [f"{a}:{b}" for a in first for b in second][place - ends[edge]]

    def _names(self) -> Iterator[str]:
        states, terms, shared = self._state_names(), self._term_names(), range(self._places.held, self.sizes[0])
        if self._places.tied_fields:
            yield from (f"field={a}" if len(shared) > 1 else "field" for a in shared)
        else:
            yield from (name for names in states for name in names)
        if not self._places.tied_couplings:
            yield from (f"{a}:{b}" for i, j in self.pairs.tolist() for a in terms[i] for b in terms[j])
        elif len(self.pairs):
            yield from ["coupling"] if self._places.scored else (f"coupling={a}:{b}" for a in shared for b in shared)
        features = self.features or [f"y{k}" for k in range(self._feature_count)]
        yield from (f"{term}~{feature}" for names in terms for term in names for feature in features)


def places_of(model: Pairwise) -> Places:
    """Where the model's fields and tables lie among its parameters."""
    return model._places
