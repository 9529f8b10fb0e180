"""What fitted classes or an HMM keep of their table, so that they can be judged, resampled and simulated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..data.table import Table
from ..engine.rows import Rows
from ..engine.status import Status
from ..errors import InputError
from ..runtime.precision import precision
from ..runtime.progress import Progress
from ..runtime.threads import in_parallel, one_blas_thread
from .em import EM, smoothed
from .em_solver import natural
from .likelihoods import ChainLikelihood, Likelihood, hidden_states
from .regression import RegressionLikelihood
from .starts import MAX_STEPS

_GAIN = 1e-10  # a row, at which a refit stops
_RUNAWAY = 15  # log-odds for one standard deviation of a covariate


@dataclass(frozen=True)
class LatentRecipe:
    """`theta` is where `em` ended on the `table`, and `draw` gives a random start."""

    table: Table
    em: EM
    theta: np.ndarray
    draw: Callable[[Likelihood, np.random.Generator], np.ndarray]

    def __reduce__(self) -> Any:
        """A copy of a result holds no rows."""
        return type(None), ()

    def _posteriors(self, x: np.ndarray) -> np.ndarray:
        em = self.em
        with precision(em.dtype):
            z = natural(self.theta, len(em.block), em.dtype)
            found = jax.device_get(hidden_states(em.likelihood, z, x, False))
        return np.asarray(found[0] if isinstance(found, list) else found, float)

    @cached_property
    def memberships(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights [N] and the posteriors [N, k] of the distinct rows, or of an HMM's observed steps."""
        weights, posteriors = [], []
        for part in self.em.parts:
            p = self._posteriors(part.data)
            if p.ndim == 2:
                return part.weight.astype(float), p
            weights.append(np.broadcast_to(part.weight[:, None], part.data.shape)[part.data >= 0])
            posteriors.append(p[part.data >= 0])
        return np.concatenate(weights, dtype=float), np.concatenate(posteriors)

    def simulated(self, table: Table, rng: np.random.Generator) -> Table:
        """These rows with their answers drawn afresh from the fit. Their covariates and missing cells stay."""
        return replace(table, x=np.where(table.x < 0, table.x, self.drawn(table, rng)))

    def drawn(self, table: Table, rng: np.random.Generator) -> np.ndarray:
        """A complete row from the fit for each of the table's, given its covariates."""
        likelihood, x = self.em.likelihood, np.empty_like(table.x)
        tables = likelihood.layout.tables(self.theta)
        if isinstance(likelihood, ChainLikelihood):
            chances = np.tile(tables["h1"], (len(x), 1))
            for step in range(x.shape[1]):
                states = draw_states(rng, chances)
                x[:, step] = draw_states(rng, tables["x1"][states])
                chances = tables["h2"][states]
            return x
        if isinstance(likelihood, RegressionLikelihood):
            chances = np.exp(likelihood.priors(self.theta, likelihood.data(table.x, table.y)))
        else:
            chances = np.tile(tables[next(iter(likelihood.graph.hidden))], (len(x), 1))
        return self.answers_of(draw_states(rng, chances), rng)

    def answers_of(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row of answers drawn for a member of each of these classes."""
        likelihood = self.em.likelihood
        tables = likelihood.layout.tables(self.theta)
        answers = [draw_states(rng, tables[item][classes]) for item in likelihood.graph.observed]
        return np.column_stack(answers).astype(self.table.x.dtype)

    def refits(self, weights: Iterable[np.ndarray], total: int, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
        """The cells [total, P] under each set of weights for the distinct rows, or NaN; and the statuses."""
        em, layout = self.em, self.em.likelihood.layout
        start = smoothed(self.theta, em.block)[None]

        def refit(weight: np.ndarray) -> tuple[np.ndarray, Status]:
            weight = weight.astype(em.dtype)
            own = EM(em.likelihood, Rows(em.host_rows.data, weight, weight), Progress(False), em.row_capacity)
            end = own.run(start, _GAIN, MAX_STEPS, alone=True)
            theta = self._aligned(end.point.theta[0])
            has_run_away = abs(theta[len(em.block) :]).max(initial=0) > _RUNAWAY
            return layout.cells(theta), Status.UNBOUNDED if has_run_away else Status(end.status[0])

        cells, statuses = np.full((total, len(self.theta)), np.nan), list[str]()
        with precision(em.dtype), one_blas_thread():
            for own, status in in_parallel(refit, weights, serial=not em.likelihood.graph.directed):
                cells[len(statuses)] = own if status == Status.CONVERGED else np.nan
                statuses.append(status.name.lower())
                progress.update(f"refitted {len(statuses):,} of {total:,}", len(statuses) / total)
        return cells, np.array(statuses)

    def _aligned(self, theta: np.ndarray) -> np.ndarray:
        """With each state given the label of the estimate's state whose answers it matches best."""
        from scipy.optimize import linear_sum_assignment

        layout = self.em.likelihood.layout
        profiles = np.hstack([layout.index[leaf] for leaf in layout.graph.leaves])
        distances = np.sum((self.theta[profiles][:, None] - theta[profiles]) ** 2, axis=2)
        order = linear_sum_assignment(np.nan_to_num(distances))[1]
        return layout.relabelled(theta, dict.fromkeys(layout.graph.hidden, order))


def draw_states(rng: np.random.Generator, chances: np.ndarray) -> np.ndarray:
    """A state for each row of probabilities."""
    return np.sum(chances.cumsum(axis=1)[:, :-1] < rng.random((len(chances), 1)), axis=1)


def latent_recipe(fit: Any, purpose: str) -> LatentRecipe:
    if not hasattr(fit, "_recipe"):
        raise InputError(f"{purpose} takes the result of fit_classes or fit_hmm, not a {type(fit).__name__}.")
    if fit._recipe is None:
        raise InputError(f"{purpose} needs the table, and a loaded or copied fit holds no rows. Fit the table again.")
    if not isinstance(fit._recipe, LatentRecipe):
        raise InputError(f"{purpose} takes the result of fit_classes or fit_hmm, not of fit.")
    return fit._recipe
