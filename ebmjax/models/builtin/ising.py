"""The Ising model, and its conditional form."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ...data.table import Table
from ...errors import InputError
from ...keywords import Keyword
from ..definition import Held
from .base import DefaultShape, TableShape, count_sites
from .constant_labels import held_constant_labels
from .pairwise import Pairwise, PairwiseDefinition


class BinaryDefinition(PairwiseDefinition):
    """A pairwise model of binary sites, in which a field is named after its site alone."""

    def _state_names(self) -> list[list[str]]:
        return [[name] for name in self.site_names]


class IsingDefinition(BinaryDefinition):
    def conversions(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        return {"spins": self._to_spins, "w": self._to_w}

    def _to_spins(self, theta: np.ndarray) -> np.ndarray:
        """The parameters for spins s = ±1. x = (1 + s)/2 gives J = coupling/4 and h_i = field_i/2 + Σ_j J_ij."""
        places = self.places
        field_count = places.field_count
        degrees = np.bincount(places.pairs.ravel(), minlength=len(self.sizes))
        if places.tied_fields and not (places.tied_couplings and len(set(degrees)) == 1):
            raise InputError("In spins this model's fields would differ between sites, so its tied field has no value.")
        result = np.concatenate([theta[:field_count] / 2, theta[field_count:] / 4])
        for ends in places.pairs.T:
            has_field = ends < field_count  # a tied field takes the edges of site 0 alone
            np.add.at(result, ends[has_field], theta[field_count + places.tables.ravel()[has_field]] / 4)
        return result

    def _to_w(self, theta: np.ndarray) -> np.ndarray:
        """The entries of W in E = −xᵀWx. It has the fields on its diagonal, and half of each coupling on each side."""
        field_count = self.places.field_count
        return np.concatenate([theta[:field_count], theta[field_count:] / 2])


class CRFDefinition(BinaryDefinition):
    def held_parameters(
        self, table: Table, free: np.ndarray, free_unpenalised: np.ndarray, is_made_for_table: bool
    ) -> Held | None:
        if not is_made_for_table:
            return None
        return held_constant_labels(self.places, self.layout, table, free, free_unpenalised)


class Ising(Pairwise):
    """E(x) = −Σ_i fields_i·x_i − Σ_{i<j} couplings_ij·x_i·x_j, with x ∈ {0, 1}.

    Given the other sites, the log-odds of x_i = 1 is fields_i + Σ_j couplings_ij·x_j.

    Its `params` are `fields` [D] and `couplings` [edges], in the order of `pairs`. A tied leaf has one entry.

    Args:
        d: the number of sites, or their names.
        graph: the pairs that are coupled, as a list, a NetworkX graph or an adjacency matrix. By default all are.
        tied: share one value among all `"fields"`, all `"couplings"`, or with True each of them.

    >>> Ising(["a", "b", "c"]).names
    ('a', 'b', 'c', 'a:b', 'a:c', 'b:c')
    >>> Ising(3, graph=[(0, 1), (1, 2)], tied=True).names
    ('field', 'coupling')
    """

    kind = "ising"

    def __init__(self, d: int | Sequence[str], *, graph: Any = None, tied: bool | str = False) -> None:
        d, labels = count_sites(d)
        definition = IsingDefinition([2] * d, labels, graph, tied)
        super().__init__(definition, {"d": d} | definition.shared_settings)


class CRF(Pairwise):
    """A conditional random field: an Ising model of labels x whose fields are fields + weights·y.

    This is Eq. 2.4 of Marlin and de Freitas. Its `params` are Ising's `fields` [D] and `couplings` [edges], and the
    `weights` [D, F]. A row of y is [F].

    Args:
        d: the number of labels, or their names.
        features: the number of real-valued features in y, or their names.
        graph, tied: as for `Ising`. The weights are never tied.

    >>> CRF(["a", "b"], ["age"]).names
    ('a', 'b', 'a:b', 'a~age', 'b~age')
    """

    kind = "crf"
    column_rules = Pairwise.column_rules._replace(keeps_declared=True)

    def __init__(
        self, d: int | Sequence[str], features: int | Sequence[str], *, graph: Any = None, tied: bool | str = False
    ) -> None:
        d, labels = count_sites(d)
        count_sites(features, "features")  # which refuses None
        definition = CRFDefinition([2] * d, labels, graph, tied, features=features)
        super().__init__(definition, {"d": d} | definition.shared_settings)

    @classmethod
    def for_table(cls, table: TableShape, **options: Any) -> Self:
        if table.y is None:
            raise InputError(f"A CRF needs features. Give them with {Keyword('y')}.")
        return cls(len(table.sizes), table.y[0].size, **options)

    @classmethod
    def default_shape(cls, sites: int | None) -> DefaultShape:
        return super().default_shape(sites)._replace(is_conditional=True)
