"""Standard errors at EM's end, by the engine's sandwich, and what its matrices say of that point."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..data.table import Table
from ..engine.objective import total_hessian
from ..engine.precision import precision
from ..engine.sandwich import Bread, host_meat
from ..errors import listing, warn
from ..fitting.diagnosis import loaded
from ..fitting.solving import check_covariance_size
from ..fitting.survey import table_meat
from ..fitting.uncertainty import Uncertainty
from .likelihoods import ChainLikelihood, Normalised
from .polishing import EM, natural

_AFFORDABLE_WORK = 2e8  # rows × a row's work × parameters
_ROWS_PER_PARAMETER = 5

_hessian = jax.jit(total_hessian)


class LatentSandwich(Uncertainty):
    """The covariance of the cells, computed on first use. Probabilities on the `boundary` are held there.

    Within each row of probabilities, the free parameters are the logits against the largest.
    """

    def __init__(self, em: EM, theta: np.ndarray, names: Any, table: Table) -> None:
        grain = table.grain
        self._em, self._theta, self._names, self._table, self._grain = em, theta, names, table, grain
        block, layout = em.block, em.likelihood.layout
        self._counts = em.counts(theta)[1]
        p, counts = theta[: len(block)], self._counts[: len(block)]
        zero = (counts < 1e-3 * grain) & (p < 1e-3)
        order = np.lexsort([p, block])
        largest = order[np.flatnonzero(np.diff(block[order], append=len(block)))]
        self._free = np.ones(len(theta), bool)
        self._free[np.flatnonzero(zero)] = self._free[largest] = False
        sure = (np.bincount(block, ~zero) == 1) & (np.bincount(block) > 1)
        self.boundary = np.pad(zero | sure[block], (0, layout.contrasts.shape[0]))
        rows = em.host_rows
        self._affordable = len(rows.weight) * em.likelihood.work(rows.data.shape[1]) * len(theta) <= _AFFORDABLE_WORK
        self._affordable &= len(theta) <= 2000
        # J has the rank of the rows at most, so it cannot serve a few long sequences.
        few = em.n < _ROWS_PER_PARAMETER * grain * self._free.sum()
        self.model_based = few and isinstance(em.likelihood, ChainLikelihood)

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self._affordable or "_inverse" in vars(self)

    @cached_property
    def _inverse(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """H⁻¹, J and the flat directions, over the free parameters."""
        em, free = self._em, np.ix_(self._free, self._free)
        check_covariance_size(len(self._theta))
        if not self._free.any():
            return np.zeros((0, 0)), np.zeros((0, 0)), np.zeros((0, 0))
        with precision(em.dtype):
            m, z = Normalised(em.likelihood), jax.numpy.asarray(natural(self._theta, len(em.block), em.dtype))
            hessian = -np.asarray(_hessian(m, z, em.rows), float)[free]
            meat = plain = hessian if self.model_based else host_meat(m, z, em.rows)[free]
            if not self._table.dependence.independent or self._table.dependence.small_sample:
                meat = table_meat(m, z, em.rows, self._table, int(self._free.sum()))[free]
        # Against the information that the hidden states would give if they were seen.
        complete = np.concatenate([self._counts[: len(em.block)], np.full(len(z) - len(em.block), em.n)])[self._free]
        floor = (1e-7 if em.dtype == np.float64 else 1e-4) * complete + 1e-6 * self._grain
        # On a ridge H is flat only at the very crest, but J is flat anywhere.
        bread = Bread.of(hessian, floor, Bread.of(plain, floor).flat)
        return bread.inverse, meat, bread.flat

    @cached_property
    def _slopes(self) -> Any:
        """The cells' derivatives in the free parameters, as a sparse matrix."""
        from scipy.sparse import block_diag, csr_array, diags_array

        block = self._em.block
        p = self._theta[: len(block)]
        shares = csr_array((p, (np.arange(len(p)), block)), (len(p), len(np.bincount(block))))
        whole = block_diag([diags_array(p) - shares @ shares.T, self._em.likelihood.layout.contrasts], "csr")
        return whole[:, self._free]

    @cached_property
    def undetermined(self) -> np.ndarray:
        """Which cells move along a flat direction."""
        flat = self._inverse[2]
        return loaded(self._slopes @ flat, self._em.dtype) if flat.size else np.zeros(len(self.boundary), bool)

    @property
    def decrement(self) -> float:
        """How far the maximum still is, in standard errors."""
        block, gradient = self._em.block, self._counts.copy()
        gradient[: len(block)] -= self._theta[: len(block)] * np.bincount(block, gradient[: len(block)])[block]
        return float(np.sqrt(abs(gradient[self._free] @ self._inverse[0] @ gradient[self._free])))

    def singular_note(self) -> str:
        names = listing(np.array(self._names)[self.undetermined], 6)
        return (
            f"Singular: the data do not determine {names}. Their values are one choice of many with this "
            "log-likelihood, and have no standard error. There may be too many hidden states for these "
            "observed variables, or a state in which some variable is never observed."
        )

    @cached_property
    def cov(self) -> np.ndarray:
        late = not self.ready
        inverse, meat, _ = self._inverse
        spread = self._slopes @ inverse
        cov, withheld = spread @ meat @ spread.T, self.boundary | self.undetermined
        cov[withheld] = cov[:, withheld] = np.nan
        if late and self.undetermined.any():
            warn(self.singular_note())
        return cov


class Withheld(Uncertainty):
    """No cell has a standard error."""

    ready = True

    def __init__(self, size: int) -> None:
        self.cov = np.broadcast_to(np.nan, (size, size))
