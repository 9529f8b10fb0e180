"""A rule for each of an energy's terms, and the site energies that they give together."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from ...errors import listing
from ...limits import limits
from ..conditionals import Colours, Tables, colouring
from ..shortcuts.blocks import BlockEnergies, in_order_of_states, summed
from ..shortcuts.routes import Evaluate
from .analysis import Analysis
from .rules import EachNeighbor, FunctionsOfSums, LocalTerms, interactions
from .supports import Support, width
from .tables import PairTables, QuadraticForms, SiteTables, tabulated_block_energies, tabulated_site_energies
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
    def is_tabulated(self) -> bool:
        """Whether `tables` are the whole energy."""
        return not self._by_row

    def description(self) -> str:
        """What was derived, or why nothing was."""
        obstacles = listing(f"`{name}`" for name in dict.fromkeys(self.obstacles))
        if not self.descriptions:
            reason = f"{obstacles} mixes many sites" if obstacles else "the energy does not read x"
            return f"No shortcut was derived, since {reason}."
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
        energies = tabulated_site_energies(self._tables(energy), x)
        if self._by_row:
            changes = reduce(jnp.add, (rule.changes(energy, x) for rule in self._by_row))
            energies += in_order_of_states(0, changes, x)
        return energies

    def at_given_sites(self, inputs: Sequence[Any]) -> Evaluate:
        """The function that gives the energies of given blocks. `inputs` are the trace's, of which x is not read."""
        energy = self._terms(inputs)
        tables = self._tables(energy)
        by_row = [rule.prepare(energy) for rule in self._by_row]

        def evaluate(x: Array, sites: Any, states: Array) -> BlockEnergies | None:
            if tables.couplings is not None and sites.size * tables.couplings[0].size > _MOST_GATHERED:
                return None
            parts: list[Evaluate] = [partial(tabulated_block_energies, tables), *by_row]
            return summed([part(x, sites, states) for part in parts])

        return evaluate

    @property
    def has_sweep(self) -> bool:
        """Whether the energy consists of tables, or of fields and local terms."""
        has_couplings = any(not isinstance(rule, SiteTables) for rule in self._tabulating)
        return self.is_tabulated or (not has_couplings and [type(rule) for rule in self._by_row] == [LocalTerms])

    def sweep_structure(self, inputs: Sequence[Any]) -> Tables | Colours:
        """The whole energy as `Tables` or as `Colours`. It must have one of those forms."""
        energy = self._terms(inputs)
        tables = self._tables(energy)
        if self._by_row:
            (local,) = self._by_row
            assert isinstance(local, LocalTerms)
            return local.colours(energy, tables.fields)
        if tables.couplings is None:
            return Colours(np.arange(len(self._sizes))[None], lambda x, group: tables.fields)
        return tables
