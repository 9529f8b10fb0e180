"""Pairwise models of sites with several states."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ...data import Coding
from ...data.cells import MOST_LEVELS
from ...data.table import Table
from ...errors import InputError, unknown
from ...keywords import Keyword
from ..definition import Held
from ..model import ColumnRules, site_sizes
from .base import TableShape
from .empty_levels import check_no_empty_level, held_empty_levels
from .pairwise import Pairwise, PairwiseDefinition


class CategoricalDefinition(PairwiseDefinition):
    """A pairwise model whose covariates are there to be adjusted for."""

    def spared_by_lasso(self) -> np.ndarray:
        """The fields, and the weights of the covariates."""
        spared = self.spared_by_penalty()
        spared[self.layout.groups().get("weights", slice(0))] = True
        return spared


class PottsDefinition(CategoricalDefinition):
    def check_fit(self, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
        if not self.places.held and free_unpenalised.any():
            penalty = Keyword("l2", {"*": 1, "fields.*": 0.01})
            raise InputError(
                f"The full gauge has redundant parameters, so both fields and couplings need a penalty: {penalty}. "
                "Or use the reference gauge."
            )


class OrdinalDefinition(CategoricalDefinition):
    def held_parameters(
        self, table: Table, free: np.ndarray, free_unpenalised: np.ndarray, is_made_for_table: bool
    ) -> Held | None:
        return held_empty_levels(self.places, table, free_unpenalised)

    def check_scorable(self, theta: np.ndarray, coding: Coding, x: np.ndarray) -> None:
        check_no_empty_level(self.places, theta, coding, x)


class Categorical(Pairwise):
    """A pairwise model whose sites may have more than two states."""

    column_rules = ColumnRules(most_levels=MOST_LEVELS)

    @classmethod
    def for_table(cls, table: TableShape, **options: Any) -> Self:
        arguments: dict[str, Any] = {"sizes": table.sizes, "features": None if table.y is None else table.y[0].size}
        return cls(**arguments, **options)


def _sizes_and_labels(sizes: Iterable[int] | Mapping[str, int]) -> tuple[list[int], list[str] | None]:
    if isinstance(sizes, Mapping):
        return list(site_sizes(sizes.values())), list(sizes)
    return list(site_sizes(sizes)), None


class Potts(Categorical):
    """E(x) = −Σ_i fields_i[x_i] − Σ_{i<j} couplings_ij[x_i, x_j], on sites with any numbers of states.

    Its `params` are flat `fields` and `couplings`, in the order of `names`. `field_matrix` and `coupling_matrix` give
    them an axis per site and per state.

    Args:
        sizes: each site's number of states, as a list or a mapping from its name.
        gauge: `"reference"` holds every entry for state 0 at zero. `"full"` keeps whole tables, and a fit then needs a
            penalty on both the fields and the couplings.
        graph, tied: as for `Ising`. A tied table is read with the lower-numbered site first.
        features: the number of covariates in y, or their names. Each then shifts each state's field, as in a `CRF`,
            and `params` has their `weights`, with a row for each state.

    >>> Potts({"a": 3, "b": 2}).names
    ('a=1', 'a=2', 'b=1', 'a=1:b=1', 'a=2:b=1')
    """

    kind = "potts"

    def __init__(
        self,
        sizes: Iterable[int] | Mapping[str, int],
        *,
        gauge: str = "reference",
        graph: Any = None,
        tied: bool | str = False,
        features: int | Sequence[str] | None = None,
    ) -> None:
        if gauge not in ("reference", "full"):
            raise unknown("gauge", gauge, ["reference", "full"])
        listed, labels = _sizes_and_labels(sizes)
        held = int(gauge == "reference")
        definition = PottsDefinition(listed, labels, graph, tied, scored=False, held=held, features=features)
        super().__init__(definition, {"sizes": listed, "gauge": gauge} | definition.shared_settings)


class Ordinal(Categorical):
    """E(x) = −Σ_i fields_i[x_i] − Σ_{i<j} couplings_ij·x_i·x_j, on ordered levels scored 0…q−1.

    Each level above the lowest has a field, and each pair has one coupling. The arguments are those of `Potts`.

    Its `params` are flat `fields` [Σ(q − 1)] and `couplings` [edges]. With `features` the energy also has
    −xᵀ·weights·y, so a covariate has one weight on each site's score, and `params` has those `weights` [D, F].

    >>> Ordinal({"a": 3, "b": 2}).names
    ('a=1', 'a=2', 'b=1', 'a:b')
    >>> Ordinal({"a": 3, "b": 2}, features=["age"]).names[-2:]
    ('a~age', 'b~age')
    """

    kind = "ordinal"
    column_rules = Categorical.column_rules._replace(is_ordered=True)

    def __init__(
        self,
        sizes: Iterable[int] | Mapping[str, int],
        *,
        graph: Any = None,
        tied: bool | str = False,
        features: int | Sequence[str] | None = None,
    ) -> None:
        listed, labels = _sizes_and_labels(sizes)
        definition = OrdinalDefinition(listed, labels, graph, tied, features=features)
        super().__init__(definition, {"sizes": listed} | definition.shared_settings)
