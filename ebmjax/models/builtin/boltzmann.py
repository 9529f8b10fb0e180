"""Boltzmann machines of any order, and the three-site machine of Marlin and de Freitas."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ...keywords import Keyword
from ..definition import Definition
from .base import BuiltIn, DefaultShape, TableShape, count_sites, zeros
from .pairwise import PairwiseParams


class BoltzmannDefinition(Definition):
    known_to_be_linear = True
    is_sitewise = True
    site_energies = Definition.multilinear_site_energies

    def __init__(self, d: int, labels: Sequence[str] | None, order: int) -> None:
        self.order = order
        couplings = zeros(sum(math.comb(d, k) for k in range(2, order + 1)))
        super().__init__(PairwiseParams(zeros(d), couplings), [2] * d, labels)

    @cached_property
    def _sets(self) -> list[np.ndarray]:
        """For each order k, all the sets of k sites, [sets, k]."""
        return [np.array(list(combinations(range(len(self.sizes)), k))) for k in range(1, self.order + 1)]

    def energy(self, params: PairwiseParams, x: Array, y: Any = None) -> Array:
        products = [math.prod(x[sites] for sites in sets.T) for sets in self._sets]
        return -jnp.concatenate(products) @ self.layout.flatten(params)

    def parameter_names(self) -> Iterator[str]:
        sites = self.site_names
        return (":".join(sites[i] for i in members) for sets in self._sets for members in sets.tolist())


class Boltzmann(BuiltIn):
    """E(x) = −Σ_A θ_A·Π_{i∈A} x_i over all sets A of up to `order` binary sites. Order 2 is the Ising model.

    The `couplings` run through the pairs, then the triples and so on, each in dictionary order.

    >>> Boltzmann(["a", "b", "c"], 3).names[3:]
    ('a:b', 'a:c', 'b:c', 'a:b:c')
    """

    kind = "boltzmann"

    def __init__(self, d: int | Sequence[str], order: int) -> None:
        d, labels = count_sites(d)
        if not isinstance(order, int | np.integer) or not 1 <= order <= d:
            raise InputError(f"order must be a whole number from 1 to the number of sites, {d}; got {order!r}.")
        self.order = int(order)
        super().__init__(BoltzmannDefinition(d, labels, self.order), {"d": d, "order": self.order})

    @classmethod
    def default_shape(cls, sites: int | None) -> DefaultShape:
        shape = super().default_shape(sites)
        return shape._replace(options={"order": min(3, shape.sites)})


class ThreeSiteDefinition(Definition):
    known_to_be_linear = True
    site_energies = Definition.multilinear_site_energies

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        a, b, c = x
        not_a, not_b, not_c = 1 - x
        state_indicators = [
            not_a * not_b * not_c,
            a * not_b * not_c,
            not_a * b * not_c,
            not_a * not_b * c,
            a * b * not_c,
            a * not_b * c,
        ]
        return -jnp.stack(state_indicators) @ params

    def parameter_names(self) -> Iterator[str]:
        return (f"W{k}" for k in range(1, 7))


class ThreeSiteMachine(BuiltIn):
    """The six-parameter, third-order machine in §5.1 of Marlin and de Freitas. Its parameters are a plain vector W.

    E(x) is −W_k at the states 000, 100, 010, 001, 110 and 101 in turn, and 0 at 011 and 111.

    >>> ThreeSiteMachine().names
    ('W1', 'W2', 'W3', 'W4', 'W5', 'W6')
    """

    kind = "three-site"

    def __init__(self) -> None:
        super().__init__(ThreeSiteDefinition(zeros(6), [2] * 3), {})

    @classmethod
    def for_table(cls, table: TableShape, **options: Any) -> Self:
        if len(table.sizes) != 3:
            raise InputError(
                f"This model has 3 sites, but the table has {len(table.sizes)}. Choose with {Keyword('columns')}."
            )
        return cls(**options)

    @classmethod
    def default_shape(cls, sites: int | None) -> DefaultShape:
        return super().default_shape(sites or 3)
