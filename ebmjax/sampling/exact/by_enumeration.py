"""Exact answers from the energies of all the states of the free sites."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...models import Model
from ...models.energy import Energy
from ...runtime.programs import program
from ...runtime.progress import counted
from ..enumeration import state_blocks
from .base import ExactSums, check_energy

_LEAST_LOGIT = -800  # its exponential is 0 in float64, and unlike −∞ it gives no NaN when multiplied by 0


class EnumeratedSums(ExactSums):
    """`ExactSums` for any energy, by listing the states of one case at a time."""

    def logits(self, case: int, may_be_impossible: bool = False) -> np.ndarray:
        """−E over the states of one case, with an axis for each free site."""
        query = self.query
        row = self.first_rows[case]
        free = self._free_sites(case)
        sizes = tuple(query.model.sizes[site] for site in free)
        on_device = _logits(query.model, sizes or (1,), query.theta, query.clamp[row], free, query.y_at(row))
        logits = np.asarray(on_device, float)
        largest = logits.max()
        check_energy(largest < np.inf if may_be_impossible else np.isfinite(largest))
        return logits.reshape(sizes)

    def log_sums(self) -> np.ndarray:
        values = np.full(len(self.first_rows), -np.inf)
        with self._counted_cases() as cases:
            for case in cases:
                logits = self.logits(case, may_be_impossible=True)
                largest = logits.max()
                if largest > -np.inf:
                    values[case] = largest + np.log(np.exp(logits - largest).sum())
        return values[self.case_of_row]

    def entropies(self) -> np.ndarray:
        values = np.zeros(len(self.first_rows))
        with self._counted_cases() as cases:
            for case in cases:
                logits = self.logits(case)
                shifted = np.maximum(logits - logits.max(), _LEAST_LOGIT)
                mass = np.exp(shifted)
                values[case] = np.log(mass.sum()) - np.vdot(mass, shifted) / mass.sum()
        return values[self.case_of_row]

    def marginals(self) -> np.ndarray:
        states = np.arange(max(self.query.model.sizes))
        result = (self.query.clamp[self.first_rows, :, None] == states).astype(float)
        with self._counted_cases() as cases:
            for case in cases:
                p = _probabilities(self.logits(case))
                for site in self._free_sites(case):
                    result[case, site, : len(p)] = p.reshape(len(p), -1).sum(axis=1)
                    p = p.sum(axis=0)
        return result[self.case_of_row]

    def most_probable(self) -> np.ndarray:
        x = self.query.clamp[self.first_rows].astype(int)
        with self._counted_cases() as cases:
            for case in cases:
                logits = self.logits(case)
                x[case, self._free_sites(case)] = np.unravel_index(logits.argmax(), logits.shape)
        return x[self.case_of_row]

    def draws(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        x = self.query.clamp[rows].astype(int)
        case_of_draw = self.case_of_row[rows]
        ends = np.cumsum(np.bincount(case_of_draw, minlength=len(self.first_rows)))
        draws_of_case = np.split(np.argsort(case_of_draw, kind="stable"), ends[:-1])
        with self._counted_cases() as cases:
            for case in cases:
                logits = self.logits(case)
                if logits.ndim:
                    places = draws_of_case[case]
                    picks = rng.choice(logits.size, len(places), p=_probabilities(logits).ravel())
                    x[np.ix_(places, self._free_sites(case))] = np.transpose(np.unravel_index(picks, logits.shape))
        return x

    def _free_sites(self, case: int) -> np.ndarray:
        return np.flatnonzero(self.query.clamp[self.first_rows[case]] < 0)

    def _counted_cases(self) -> AbstractContextManager[Iterator[int]]:
        return counted("listing the states", len(self.first_rows))


def _probabilities(logits: np.ndarray) -> np.ndarray:
    mass = np.exp(logits - logits.max())
    return mass / mass.sum()


@partial(program, static_argnames="sizes")
def _logits(model: Model, sizes: tuple[int, ...], theta: Array, clamp: Array, free: Array, y: Any) -> Array:
    """−E at every state of the `free` sites, which have these `sizes`, [blocks, states in a block]."""
    count, states = state_blocks(sizes, theta.dtype)

    def block(number: Array) -> Array:
        x = jnp.maximum(clamp, 0) + states(number)[:, : len(free)] @ jax.nn.one_hot(free, len(clamp), dtype=theta.dtype)
        return -jax.vmap(Energy.at(model, theta, y))(x.astype(theta.dtype))

    return lax.map(block, jnp.arange(count, dtype=jnp.int32))
