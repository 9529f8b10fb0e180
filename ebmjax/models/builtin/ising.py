"""The Ising model, and its conditional and K-pairwise extensions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError, listing
from ..naming import site_names
from .base import TableShape, count_sites, zeros
from .pairwise import Pairwise


class Binary(Pairwise):
    """Pairwise on binary sites, where a field is named after its site alone."""

    def _state_names(self) -> list[list[str]]:
        return [[name] for name in site_names(self)]


def _to_spins(model: "Ising", theta: np.ndarray) -> np.ndarray:
    """x = (1 + s)/2 gives J = coupling/4 and h_i = field_i/2 + Σ_j J_ij."""
    split, edges = model.params.fields.size, model._places.tables.ravel()
    degrees = np.bincount(model.pairs.ravel(), minlength=len(model.sizes))
    if model._places.tied_fields and not (model._places.tied_couplings and len(set(degrees)) == 1):
        raise InputError("In spins this model's fields would differ between sites, so its tied field has no value.")
    result = np.concatenate([theta[:split] / 2, theta[split:] / 4])
    for ends in model.pairs.T:
        np.add.at(result, ends[ends < split], theta[split + edges[ends < split]] / 4)
    return result


def _to_w(model: "Ising", theta: np.ndarray) -> np.ndarray:
    """E = −xᵀWx has the fields on its diagonal, and half of each coupling on either side of it."""
    split = model.params.fields.size
    return np.concatenate([theta[:split], theta[split:] / 2])


class Ising(Binary):
    """E(x) = −Σ_i fields_i·x_i − Σ_{i<j} couplings_ij·x_i·x_j, with x ∈ {0, 1}.

    Given the other sites, the log-odds of x_i = 1 is fields_i + Σ_j couplings_ij·x_j.

    Its `params` are `fields` [D] and `couplings` [edges], in the order of `pairs`. A tied leaf has one entry.

    Args:
        d: the number of sites, or their names.
        graph: the pairs that are coupled, as a list or a NetworkX graph. By default all are.
        tied: share one value among all `"fields"`, all `"couplings"`, or with True each of them.

    >>> Ising(["a", "b", "c"]).names
    ('a', 'b', 'c', 'a:b', 'a:c', 'b:c')
    >>> Ising(3, graph=[(0, 1), (1, 2)], tied=True).names
    ('field', 'coupling')
    """

    kind = "ising"
    _conversions: ClassVar = {"spins": _to_spins, "w": _to_w}

    def __init__(self, d: int | Sequence[str], *, graph: Any = None, tied: bool | str = False) -> None:
        d, labels = count_sites(d)
        super().__init__([2] * d, labels, graph, tied, {"d": d})


class CRF(Binary):
    """A conditional random field (Eq. 2.4): an Ising model of labels x whose fields are fields + weights·y.

    Its `params` are Ising's `fields` [D] and `couplings` [edges], and the `weights` [D, F]. A row of y is [F].

    Args:
        d: the number of labels, or their names.
        features: the number of real-valued features in y, or their names.
        graph, tied: as for `Ising`. The weights are never tied.

    >>> CRF(["a", "b"], ["age"]).names
    ('a', 'b', 'a:b', 'a~age', 'b~age')
    """

    kind = "crf"

    def __init__(
        self, d: int | Sequence[str], features: int | Sequence[str], *, graph: Any = None, tied: bool | str = False
    ) -> None:
        d, labels = count_sites(d)
        count_sites(features, "features")  # which refuses None
        super().__init__([2] * d, labels, graph, tied, {"d": d}, features=features)

    @classmethod
    def _for_table(cls, table: TableShape, **options: Any) -> Self:
        if table.y is None:
            raise InputError("A CRF needs features: name their columns with --features (y=).")
        return cls(len(table.sizes), table.y[0].size, **options)


class KPairwiseParams(NamedTuple):
    """Ising's `fields` and `couplings`, and the `potentials` of the seen counts after the lowest three."""

    fields: Any
    couplings: Any
    potentials: Any


class KPairwise(Binary):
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

    def __init__(self, d: int | Sequence[str], *, seen: Sequence[int] | None = None) -> None:
        d, labels = count_sites(d)
        self.seen = tuple(range(d + 1)) if seen is None else tuple(sorted({int(k) for k in seen}))
        if len(self.seen) < 3 or self.seen[0] < 0 or self.seen[-1] > d:
            raise InputError(f"KPairwise needs three or more different counts from 0 to {d}; got {listing(self.seen)}.")
        super().__init__([2] * d, labels, None, False, {})
        self._regression = False
        self._traits = self._traits._replace(is_sitewise=False)
        self._identify({"d": d, "seen": list(self.seen)})

    @classmethod
    def _for_table(cls, table: TableShape, **options: Any) -> Self:
        return cls(len(table.sizes), **{"seen": np.unique(table.x.sum(axis=1)).tolist(), **options})

    def _check_fit(self, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
        if not self.seen[0] <= (counts := x.sum(axis=1)).min() <= counts.max() <= self.seen[-1]:
            raise InputError(f'The table has counts outside {self.seen[0]}…{self.seen[-1]}. Use fit("kpairwise", …).')

    def _parameters(self, fields: np.ndarray, couplings: np.ndarray) -> KPairwiseParams:
        return KPairwiseParams(fields, couplings, zeros(len(self.seen) - 3))

    def potential(self, params: KPairwiseParams) -> Any:
        """V(K) for K = 0…D."""
        counts, dtype = np.arange(len(self.sizes) + 1), params.potentials.dtype
        spread = np.stack([np.interp(counts, self.seen, unit) for unit in np.eye(len(self.seen))], axis=1)[:, 3:]
        wall = 100 * abs(counts - counts.clip(self.seen[0], self.seen[-1]))
        return spread.astype(dtype) @ params.potentials - wall.astype(dtype)

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        return super()._formula(params, x) - jnp.asarray(self.potential(params))[x.sum().astype(int)]

    def _fast_site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        # Only the counts K−1, K and K+1 can arise, so three look-ups serve every site.
        below, now, above = jnp.pad(self.potential(params), 1)[x.sum().astype(int) + np.arange(3)]
        gain = x * (now - below) + (1 - x) * (above - now)
        return super()._fast_site_energies(params, x) - jnp.stack([jnp.zeros_like(gain), gain], axis=1)

    def _conditional(self, params: Any, y: Any) -> Callable[[Array, Array], Array]:
        ising, potential = super()._conditional(params, y), jnp.asarray(self.potential(params))
        return lambda x, i: ising(x, i) - potential[(x.sum() - x[i]).astype(int) + np.arange(2)]

    def _block_changes(self, *arguments: Any) -> None:
        """The count ties all sites together, so whole energies must serve."""

    def _for_sweeps(self, params: Any, x: Array, y: Any) -> None:
        """The count ties all sites together, so they are drawn one at a time."""

    def _names(self) -> Iterator[str]:
        yield from super()._names()
        yield from (f"K={k}" for k in self.seen[3:])

    def _notes(self) -> list[str]:
        notes = [f"The count potential is held at 0 for K = {listing(self.seen[:3])}, which fixes its gauge."]
        if len(self.seen) <= len(self.sizes):
            notes.append(
                f"Counts outside {self.seen[0]}…{self.seen[-1]} are taken as impossible, and unseen ones within that "
                "range have an interpolated potential."
            )
        return notes
