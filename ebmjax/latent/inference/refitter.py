"""Fits latent classes or an HMM again on resamples of their table, for the bootstrap."""

from typing import TYPE_CHECKING

import numpy as np

from ...engine.batches import itemwise
from ...engine.rows import Rows
from ...engine.status import Status
from ...fitting.refitting.refitter import Refitter
from ...notes import Remedy
from ...runtime.progress import Progress
from ..em.likelihoods import ChainLikelihood
from ..em.parameters import Parameters
from ..em.runs import EM, smoothed
from ..em.starts import MAX_STEPS

if TYPE_CHECKING:
    from .recipe import LatentRecipe

# A refit stops when a cycle of three EM steps gains less than this in log-likelihood for each row.
_TOLERANCE = 1e-10
# A coefficient is unbounded if it moves the log-odds by more than this for one standard deviation of its covariate.
_UNBOUNDED_LOG_ODDS = 15


class LatentRefitter(Refitter):
    """Runs EM from the fit's estimate under each resample's weights, and matches the states' labels to the fit's."""

    remedy = Remedy("Fewer classes, states or covariates would fail less often.")
    description = "with labels aligned"

    def __init__(self, recipe: "LatentRecipe", on_boundary: np.ndarray) -> None:
        self._em = recipe.em
        self._theta = recipe.theta
        self._start = smoothed(recipe.theta, recipe.em.block)[None]
        self.table = recipe.table
        self.size = len(recipe.theta)
        self.dtype = recipe.em.dtype
        self.serial = not recipe.em.likelihood.graph.directed  # the potentials' M-step calls LAPACK
        self.on_boundary = on_boundary

    @property
    def unit_name(self) -> str:
        return "sequences" if isinstance(self._em.likelihood, ChainLikelihood) else super().unit_name

    def fit_batch(self, batch: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return itemwise(self._fit_one)(batch)

    def _fit_one(self, weight: np.ndarray) -> tuple[np.ndarray, Status]:
        """The estimates and the status of one refit, under these weights for the distinct rows."""
        likelihood = self._em.likelihood
        weight = weight.astype(self.dtype)
        em = EM(likelihood, Rows(self._em.host_rows.data, weight, weight), Progress(False), self._em.row_capacity)
        end = em.run(self._start, _TOLERANCE, MAX_STEPS, alone=True)
        theta = aligned_labels(likelihood.layout, end.point.theta[0], self._theta)
        coefficients = theta[len(em.block) :]
        is_unbounded = abs(coefficients).max(initial=0) > _UNBOUNDED_LOG_ODDS
        return likelihood.layout.cells(theta), Status.UNBOUNDED if is_unbounded else Status(end.status[0])


def aligned_labels(layout: Parameters, theta: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """θ with each hidden state given the label of the `reference`'s state whose answers it matches best."""
    from scipy.optimize import linear_sum_assignment

    profiles = np.hstack([layout.index[leaf] for leaf in layout.graph.leaves])
    distances = np.sum((reference[profiles][:, None] - theta[profiles]) ** 2, axis=2)
    order = linear_sum_assignment(np.nan_to_num(distances))[1]
    return layout.relabelled(theta, dict.fromkeys(layout.graph.hidden, order))
