"""Boltzmann machines of any order, and the paper's own."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ..naming import site_names
from .base import BuiltIn, TableShape, count_sites, zeros
from .pairwise import PairwiseParams


class Boltzmann(BuiltIn):
    """E(x) = −Σ_A θ_A·Π_{i∈A} x_i over all sets A of up to `order` binary sites. Order 2 is the Ising model.

    The `couplings` run through the pairs, then the triples and so on, each in dictionary order.

    >>> Boltzmann(["a", "b", "c"], 3).names[3:]
    ('a:b', 'a:c', 'b:c', 'a:b:c')
    """

    kind = "boltzmann"
    _traits = BuiltIn._traits._replace(is_sitewise=True)
    _fast_site_energies = BuiltIn._from_gradient

    def __init__(self, d: int | Sequence[str], order: int) -> None:
        d, labels = count_sites(d)
        if not isinstance(order, int | np.integer) or not 1 <= order <= d:
            raise InputError(f"order must be a whole number from 1 to the number of sites, {d}; got {order!r}.")
        self.order = int(order)
        params = PairwiseParams(zeros(d), zeros(sum(math.comb(d, k) for k in range(2, order + 1))))
        super().__init__(params, [2] * d, labels, {"d": d, "order": self.order})

    @cached_property
    def _sets(self) -> list[np.ndarray]:
        return [np.array(list(combinations(range(len(self.sizes)), k))) for k in range(1, self.order + 1)]

    def _formula(self, params: PairwiseParams, x: Array, y: Any = None) -> Array:
        products = [math.prod(x[sites] for sites in sets.T) for sets in self._sets]
        return -jnp.concatenate(products) @ self.flatten(params)

    def _names(self) -> Iterator[str]:
        sites = site_names(self)
        return (":".join(sites[i] for i in members) for sets in self._sets for members in sets.tolist())


class ThreeSiteMachine(BuiltIn):
    """The six-parameter, third-order machine of the paper's §5.1. Its parameters are a plain vector W.

    E(x) is −W_k at the states 000, 100, 010, 001, 110 and 101 in turn, and 0 at 011 and 111.

    >>> ThreeSiteMachine().names
    ('W1', 'W2', 'W3', 'W4', 'W5', 'W6')
    """

    kind = "three-site"
    _fast_site_energies = BuiltIn._from_gradient

    def __init__(self) -> None:
        super().__init__(zeros(6), [2] * 3, None, {})

    @classmethod
    def _for_table(cls, table: TableShape, **options: Any) -> Self:
        if len(table.sizes) != 3:
            raise InputError(f"This model has 3 sites, but the table has {len(table.sizes)}. Choose with --columns.")
        return cls(**options)

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        (a, b, c), (na, nb, nc) = x, 1 - x
        return -jnp.stack([na * nb * nc, a * nb * nc, na * b * nc, na * nb * c, a * b * nc, a * nb * c]) @ params

    def _names(self) -> Iterator[str]:
        return (f"W{k}" for k in range(1, 7))
