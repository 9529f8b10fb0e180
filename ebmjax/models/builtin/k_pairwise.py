"""The K-pairwise model: an Ising model with a potential for the number of active sites."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError, listing
from ..shortcuts.blocks import BlockEnergies
from ..shortcuts.routes import Evaluate, Route
from .base import TableShape, count_sites, zeros
from .ising import BinaryDefinition
from .pairwise import Pairwise

# A constant, K and K² are confounded with the Ising model's terms, so the potential is held at 0 at three counts.
_HELD_COUNTS = 3
# How far the potential falls for each site beyond the range of the seen counts. e^−100 is in effect impossible.
_FALL_PER_SITE = 100


class KPairwiseParams(NamedTuple):
    """Ising's `fields` and `couplings`, and the `potentials` of the seen counts after the lowest three."""

    fields: Any
    couplings: Any
    potentials: Any


class KPairwiseDefinition(BinaryDefinition):
    def __init__(self, d: int, labels: Sequence[str] | None, seen: tuple[int, ...]) -> None:
        self.seen = seen
        super().__init__([2] * d, labels, graph=None, tied=False)
        self.offers_regressions = False
        self.is_sitewise = False

    def _starting_params(self) -> KPairwiseParams:
        fields, couplings = super()._starting_params()
        return KPairwiseParams(fields, couplings, zeros(len(self.seen) - _HELD_COUNTS))

    def check_fit(self, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
        counts = x.sum(axis=1)
        if counts.min() < self.seen[0] or counts.max() > self.seen[-1]:
            raise InputError(f'The table has counts outside {self.seen[0]}…{self.seen[-1]}. Use fit("kpairwise", …).')

    def potential(self, params: KPairwiseParams) -> Any:
        """V(K) for K = 0…D."""
        counts = np.arange(len(self.sizes) + 1)
        dtype = params.potentials.dtype
        interpolation = np.stack([np.interp(counts, self.seen, row) for row in np.eye(len(self.seen))], axis=1)
        fall = _FALL_PER_SITE * abs(counts - counts.clip(self.seen[0], self.seen[-1]))
        return interpolation[:, _HELD_COUNTS:].astype(dtype) @ params.potentials - fall.astype(dtype)

    def energy(self, params: Any, x: Array, y: Any = None) -> Array:
        return super().energy(params, x) - jnp.asarray(self.potential(params))[x.sum().astype(int)]

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        # Only the counts K−1, K and K+1 can arise, so three look-ups serve every site.
        below, now, above = jnp.pad(self.potential(params), 1)[x.sum().astype(int) + np.arange(3)]
        gain = x * (now - below) + (1 - x) * (above - now)
        return super().site_energies(params, x) - jnp.stack([jnp.zeros_like(gain), gain], axis=1)

    def _pairwise_routes(self, block_size: int) -> list[Route]:
        """The Ising model's routes, with the potential of each count added."""

        def prepare(route: Route, params: Any, y: Any) -> Evaluate:
            ising = route.prepare(params, y)
            potential = jnp.asarray(self.potential(params))

            def evaluate(x: Array, sites: Any, states: Array) -> BlockEnergies:
                count = x.sum()
                counts = count + jnp.where(sites[:, None] >= 0, states - x[sites][:, None], 0).sum(axis=-1)
                present, changed = ising(x, sites, states)
                return BlockEnergies(present - potential[count.astype(int)], changed - potential[counts.astype(int)])

            return evaluate

        return [Route(route.name, partial(prepare, route)) for route in super()._pairwise_routes(block_size)]

    def sweep_structure(self, params: Any, x: Array, y: Any) -> None:
        """The count ties all sites together, so they are drawn one at a time."""

    def factor_graph(self, y: Any) -> None:
        """The count ties all sites together in one factor."""

    def parameter_names(self) -> Iterator[str]:
        yield from super().parameter_names()
        yield from (f"K={k}" for k in self.seen[_HELD_COUNTS:])

    def notes(self) -> list[str]:
        held_counts = listing(self.seen[:_HELD_COUNTS])
        notes = [f"The count potential is held at 0 for K = {held_counts}, which fixes its gauge."]
        if len(self.seen) <= len(self.sizes):
            notes.append(
                f"Counts outside {self.seen[0]}…{self.seen[-1]} are taken as impossible, and unseen ones within that "
                "range have an interpolated potential."
            )
        return notes


class KPairwise(Pairwise):
    """The Ising energy less V(K), a potential for the number K of active sites.

    A constant, K and K² in V are confounded with the other terms, so V is 0 at the three lowest counts of `seen`.
    Between seen counts V is interpolated linearly. Outside their range it falls by 100 per site, so that such rows are
    in effect impossible, as maximum likelihood would make them.

    Its `params` are Ising's `fields` and `couplings`, and the `potentials` of the seen counts after the lowest three.

    Args:
        d: the number of sites, or their names.
        seen: the counts that have a potential. By default all, 0…d; `fit("kpairwise", …)` takes those in the table.

    >>> KPairwise(4).names[-2:]
    ('K=3', 'K=4')
    """

    kind = "kpairwise"
    definition: KPairwiseDefinition

    def __init__(self, d: int | Sequence[str], *, seen: Sequence[int] | None = None) -> None:
        d, labels = count_sites(d)
        self.seen = tuple(range(d + 1)) if seen is None else tuple(sorted({int(k) for k in seen}))
        if len(self.seen) < _HELD_COUNTS or self.seen[0] < 0 or self.seen[-1] > d:
            raise InputError(f"KPairwise needs three or more different counts from 0 to {d}; got {listing(self.seen)}.")
        super().__init__(KPairwiseDefinition(d, labels, self.seen), {"d": d, "seen": list(self.seen)})

    @classmethod
    def for_table(cls, table: TableShape, **options: Any) -> Self:
        options.setdefault("seen", np.unique(table.x.sum(axis=1)).tolist())
        return cls(len(table.sizes), **options)

    def potential(self, params: KPairwiseParams) -> Any:
        """V(K) for K = 0…D."""
        return self.definition.potential(params)
