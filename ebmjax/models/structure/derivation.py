"""A rule for each of an energy's terms, and the site energies that they give together."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ...errors import listing
from ...limits import limits
from ..conditionals import Colours, Tables, colouring
from .analysis import Analysis
from .rules import (
    EachNeighbor,
    FunctionsOfSums,
    LocalTerms,
    PairTables,
    QuadraticForms,
    SiteTables,
    interactions,
)
from .supports import Support, width
from .terms import Terms
from .trace import Variable

# The most states of all sites together, D·q, for which a table of all their pairs is built.
_MOST_INDICATORS = 8192
# The most couplings that are gathered for the sites of all blocks.
_MOST_GATHERED = 2**25
# The most values that `LocalTerms` computes for one state: the number of colours times the number of entries.
_MOST_RECOLOURED = 2**26


class Derivation:
    """The rules for one traced energy, whose inputs are the parameters' leaves, then x, then y.

    Attributes:
        descriptions: a phrase for each kind of term that has a shortcut.
        obstacles: the names of the operations that leave other terms without a shortcut.
    """

    def __init__(self, analysis: Analysis, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        self._analysis = analysis
        self._tabulating: list[SiteTables | PairTables | QuadraticForms] = []
        self._by_row: list[LocalTerms | FunctionsOfSums | EachNeighbor] = []
        self.descriptions: list[str] = []
        self.obstacles: list[str] = []
        self._choose_rules()

    def _support(self, terms: Sequence[Variable]) -> Support:
        return sparse.vstack([self._analysis.varying[term].support for term in terms], format="csr")

    @property
    def _couplings_fit(self) -> bool:
        """Whether a table of all pairs of states fits in memory, and costs less to use than whole energies."""
        sites = len(self._sizes)
        states = max(self._sizes)
        return sites * states <= _MOST_INDICATORS and states <= sites

    def _is_dense(self, terms: Sequence[Variable]) -> bool:
        """Whether these terms are faster by one product with a table of couplings than by `LocalTerms`."""
        product = len(self._sizes) ** 2 * max(self._sizes)
        return self._couplings_fit and limits().product_advantage * interactions(self._support(terms)).nnz > product

    def _choose_rules(self) -> None:
        """Sort the terms by `_kind`, and make a rule for each kind."""
        analysis = self._analysis
        kinds: dict[str, list[Variable]] = defaultdict(list)
        for term in analysis.terms:
            kinds[self._kind(term)].append(term)
        if kinds["pair"] and not self._is_dense(kinds["pair"]):
            kinds["local"] += kinds.pop("pair")

        if terms := kinds["site"]:
            self._tabulating.append(SiteTables(terms, self._support(terms)))
            self.descriptions.append("terms of one site")
        if terms := kinds["pair"]:
            self._tabulating.append(PairTables(terms, self._support(terms)))
            self.descriptions.append("terms of two sites, by one matrix product")
        if terms := kinds["quadratic"]:
            self._tabulating.append(QuadraticForms(terms))
            self.descriptions.append("a quadratic form, by one matrix product")
        if terms := kinds["local"]:
            support = self._support(terms)
            colour = colouring(interactions(support))
            if (colour.max() + 1) * support.shape[0] > _MOST_RECOLOURED:
                kinds["wide"] += terms
            else:
                self._by_row.append(LocalTerms(terms, support, colour))
                self.descriptions.append(f"local terms of up to {width(support)} sites, by {colour.max() + 1} colours")
        self._choose_for_wide_terms(kinds["wide"])

    def _kind(self, term: Variable) -> str:
        """One of "site", "pair", "quadratic", "local" (at most half of the sites to an entry) and "wide"."""
        support, order = self._analysis.varying[term]
        if width(support) <= 2:
            return "site" if width(support) <= 1 else "pair"
        is_local = width(support) <= len(self._sizes) / 2
        if order == 2 and self._couplings_fit and (not is_local or self._is_dense([term])):
            return "quadratic"
        return "local" if is_local else "wide"

    def _choose_for_wide_terms(self, terms: Sequence[Variable]) -> None:
        """Treat each term as a function of sums over sites if it is one, and otherwise evaluate it anew."""
        # Terms are grouped by their sums, since a sum of one term may lie on the way to those of another.
        by_sums: dict[tuple[Variable, ...], list[Variable]] = defaultdict(list)
        others = []
        for term in terms:
            behind = self._analysis.sums_behind(term)
            if isinstance(behind, list):
                by_sums[tuple(behind)].append(term)
            else:
                others.append(term)
                self.obstacles.append(behind.params.get("name", behind.primitive.name))
        self._by_row += [FunctionsOfSums(group, sums) for sums, group in by_sums.items()]
        if by_sums:
            count = sum(variable.aval.size for variable in set().union(*by_sums))
            self.descriptions.append(f"functions of {count:,} sum{'' if count == 1 else 's'} over the sites")
        if others:
            self._by_row.append(EachNeighbor(others))

    @property
    def is_faster(self) -> bool:
        """Whether the rules save much time. Terms of one site do not count, since they are cheap on any route."""
        saving = [
            rule for rule in (*self._tabulating, *self._by_row) if not isinstance(rule, SiteTables | EachNeighbor)
        ]
        return bool(saving) or (bool(self.descriptions) and not self.obstacles)

    @property
    def is_tabulated(self) -> bool:
        """Whether `tables` are the whole energy."""
        return not self._by_row

    def description(self) -> str:
        """The sentences that `Model.structure` shows."""
        obstacles = listing(f"`{name}`" for name in dict.fromkeys(self.obstacles))
        if not self.is_faster:
            reason = f"{obstacles} mixes many sites" if obstacles else "the energy does not read x"
            return f"No shortcut was derived, since {reason}. Every neighbor takes a whole energy."
        rest = f" Terms that pass through {obstacles} are evaluated at every neighbor." if obstacles else ""
        return f"Derived from the energy: {'; '.join(self.descriptions)}.{rest}"

    def _terms(self, inputs: Sequence[Any]) -> Terms:
        return Terms(self._analysis, self._sizes, dict(zip(self._analysis.trace.inputs, inputs, strict=True)))

    def _tables(self, energy: Terms) -> Tables:
        parts = [rule.tables(energy) for rule in self._tabulating]
        fields = sum((part.fields for part in parts), jnp.zeros((len(self._sizes), energy.states), energy.dtype))
        couplings = [part.couplings for part in parts if part.couplings is not None]
        return Tables(fields, reduce(jnp.add, couplings) if couplings else None)

    def tables(self, inputs: Sequence[Any]) -> Tables:
        """The fields and couplings of the tabulated terms. `inputs` are the trace's, of which x is not read."""
        return self._tables(self._terms(inputs))

    def site_energies(self, inputs: Sequence[Any], x: Array) -> Array:
        """The energy with each site set to each state, [D, max q], up to a constant for each site."""
        energy = self._terms(inputs)
        energies = _tabulated_site_energies(self._tables(energy), x)
        if self._by_row:
            changes = sum(rule.changes(energy, x) for rule in self._by_row)
            # The changes [D, q − 1] skip each site's present state, so those of higher states move up by one place.
            states = jnp.arange(energy.states)
            below = jnp.pad(changes, [(0, 0), (0, 1)])
            above = jnp.pad(changes, [(0, 0), (1, 0)])
            energies += jnp.where(states < x[:, None], below, jnp.where(states > x[:, None], above, 0))
        return energies

    def block_changes(self, inputs: Sequence[Any], x: Array, sites: np.ndarray, states: Array) -> Array | None:
        """`Definition.block_changes` if the energy consists of tables and local terms, and otherwise None."""
        local = [rule for rule in self._by_row if isinstance(rule, LocalTerms)]
        if len(local) < len(self._by_row):
            return None
        energy = self._terms(inputs)
        tables = self._tables(energy)
        if tables.couplings is not None and sites.size * tables.couplings[0].size > _MOST_GATHERED:
            return None
        changes: list[Any] = [rule.block_changes(energy, x, sites, states) for rule in local]
        if any(change is None for change in changes):
            return None
        return sum(changes, _tabulated_block_changes(tables, x, sites, states))

    def sweep_structure(self, inputs: Sequence[Any]) -> Tables | Colours | None:
        """The whole energy as `Tables` or as `Colours`, if it has one of those forms."""
        energy = self._terms(inputs)
        tables = self._tables(energy)
        if not self._by_row and tables.couplings is None:
            return Colours(np.arange(len(self._sizes))[None], lambda x, group: tables.fields)
        if not self._by_row:
            return tables
        first, *others = self._by_row
        if isinstance(first, LocalTerms) and not others and tables.couplings is None:
            return first.colours(energy, tables.fields)
        return None


def _tabulated_block_changes(tables: Tables, x: Array, sites: np.ndarray, states: Array) -> Array:
    """The change in the tabulated terms, [C, M], when each block's `sites` [C, K] take each of its `states`.

    No coupling is added and then subtracted, since a huge one would cancel the digits of the others.
    """
    fields, couplings = tables
    x = x.astype(int)
    is_site = sites >= 0
    states = jnp.concatenate([x[sites][:, None], states.astype(int)], axis=1)
    outside = fields[sites]
    inside: Any = 0
    if couplings is not None:
        is_outside = (sites[..., None] != np.arange(len(x))).all(axis=1)
        to_outside = jnp.where(is_outside[:, None, None, :, None], couplings[sites], 0)  # the same for all rows
        outside += jnp.einsum("ckajb,jb->cka", to_outside, jax.nn.one_hot(x, fields.shape[1], dtype=couplings.dtype))
        first, second = np.triu_indices(sites.shape[1], 1)
        pairs = couplings[sites[:, None, first], states[..., first], sites[:, None, second], states[..., second]]
        inside = jnp.where((is_site[:, first] & is_site[:, second])[:, None], pairs, 0).sum(axis=-1)
    is_chosen = (states[..., None] == np.arange(fields.shape[1])) & is_site[:, None, :, None]
    energies = inside + jnp.where(is_chosen, outside[:, None], 0).sum(axis=(2, 3))
    return energies[:, 1:] - energies[:, :1]


def _tabulated_site_energies(tables: Tables, x: Array) -> Array:
    """The tabulated energy of each state of each site, [D, q], when the other sites are as in x."""
    fields, couplings = tables
    if couplings is None:
        return fields
    indicators = (x[:, None] == jnp.arange(fields.shape[-1])).astype(x.dtype).ravel()
    couplings = couplings.reshape(*fields.shape, indicators.size)
    if fields.shape[-1] == 2:  # only their difference matters, which halves the product
        difference = (couplings[..., 1, :] - couplings[..., 0, :]) @ indicators
        return fields + jnp.stack([jnp.zeros_like(difference), difference], axis=-1)
    return fields + (couplings.reshape(-1, indicators.size) @ indicators).reshape(fields.shape)
