"""What fitted classes or an HMM keep of their table, so that they can be checked, resampled and simulated."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ...data.table import Table
from ...errors import InputError
from ...fitting.refitting.refitter import Refitter, required_recipe
from ...runtime.precision import precision
from ...runtime.progress import Progress
from ..em.likelihoods import ChainLikelihood, Likelihood, hidden_states
from ..em.regression import RegressionLikelihood
from ..em.runs import EM, em_on, smoothed
from ..em.solver import natural_parameters
from ..em.starts import best_of
from ..graphs.distribution import draw_states
from .refitter import LatentRefitter

# The most steps of EM from each start on a simulated table.
_SIMULATED_STEPS = 2000


@dataclass(frozen=True)
class LatentRecipe:
    """All that is needed to fit latent classes or an HMM again.

    Attributes:
        table: the rows that were fitted.
        em: EM on the table's distinct rows.
        theta: the estimate at which `em` ended.
        random_start: the function that draws a start for EM.
    """

    table: Table
    em: EM
    theta: np.ndarray
    random_start: Callable[[Likelihood, np.random.Generator], np.ndarray]

    def __reduce__(self) -> Any:
        """A recipe is pickled or copied as None, so that a copy of a result holds no rows."""
        return type(None), ()

    def refitter(self, fit: Any, purpose: str) -> Refitter:
        """The object that repeats this fit under other counts for its rows, as the bootstrap needs."""
        return LatentRefitter(self, fit.boundary)

    def best_log_likelihood(self, table: Table, starts: int, rng: np.random.Generator) -> float:
        """The best log-likelihood that EM reaches on a simulated table, from the estimate and from random starts."""
        likelihood = self.em.likelihood
        # All simulated tables are padded to the most distinct rows that one could have, and so share a program.
        row_capacity = len(table.x)
        if table.y is None and not isinstance(likelihood, ChainLikelihood):
            has_missing = int(table.x.min() < 0)
            row_capacity = min(row_capacity, math.prod(size + has_missing for size in table.coding.sizes))
        em = em_on(likelihood, table, Progress(False), row_capacity)
        points = {"estimate": smoothed(self.theta, em.block)}
        points |= {f"random {number}": self.random_start(likelihood, rng) for number in range(starts)}
        return best_of(em, points, 0, _SIMULATED_STEPS).log_likelihood

    @cached_property
    def memberships(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights [N] and the posteriors [N, k] of the distinct rows, or of an HMM's observed steps."""
        weights = []
        posteriors = []
        for part in self.em.parts:
            probabilities = self._posteriors(part.data)
            if probabilities.ndim == 2:
                return part.weight.astype(float), probabilities
            is_observed = part.data >= 0
            weights.append(np.broadcast_to(part.weight[:, None], part.data.shape)[is_observed])
            posteriors.append(probabilities[is_observed])
        return np.concatenate(weights, dtype=float), np.concatenate(posteriors)

    def _posteriors(self, x: np.ndarray) -> np.ndarray:
        """The hidden state's probabilities given each row, [N, k], or at each step of each sequence, [N, T, k]."""
        em = self.em
        with precision(em.dtype):
            log_parameters = natural_parameters(self.theta, len(em.block), em.dtype)
            posteriors = jax.device_get(hidden_states(em.likelihood, log_parameters, x, False))
        return np.asarray(posteriors[0] if isinstance(posteriors, list) else posteriors, float)

    def simulated(self, table: Table, rng: np.random.Generator) -> Table:
        """The table with its answers drawn afresh from the fit. Its covariates and its missing cells stay."""
        return replace(table, x=np.where(table.x < 0, table.x, self.drawn(table, rng)))

    def drawn(self, table: Table, rng: np.random.Generator) -> np.ndarray:
        """A complete row drawn from the fit for each of the table's rows, given its covariates."""
        likelihood = self.em.likelihood
        tables = likelihood.layout.tables(self.theta)
        if isinstance(likelihood, ChainLikelihood):
            x = np.empty_like(table.x)
            probabilities = np.tile(tables["h1"], (len(x), 1))
            for step in range(x.shape[1]):
                states = draw_states(rng, probabilities)
                x[:, step] = draw_states(rng, tables["x1"][states])
                probabilities = tables["h2"][states]
            return x
        if isinstance(likelihood, RegressionLikelihood):
            probabilities = np.exp(likelihood.priors(self.theta, likelihood.data(table.x, table.y)))
        else:
            probabilities = np.tile(tables[next(iter(likelihood.graph.hidden))], (len(table.x), 1))
        return self.answers_of(draw_states(rng, probabilities), rng)

    def answers_of(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row of answers drawn for a member of each of these classes."""
        likelihood = self.em.likelihood
        tables = likelihood.layout.tables(self.theta)
        answers = [draw_states(rng, tables[item][classes]) for item in likelihood.graph.observed]
        return np.column_stack(answers).astype(self.table.x.dtype)


def latent_recipe(fit: Any, purpose: str) -> LatentRecipe:
    """The recipe of fitted classes or of an HMM. `purpose` names the caller in errors."""
    if not hasattr(fit, "recipe"):
        raise InputError(f"{purpose} takes the result of fit_classes or fit_hmm, not a {type(fit).__name__}.")
    recipe = required_recipe(fit, purpose)
    if not isinstance(recipe, LatentRecipe):
        raise InputError(f"{purpose} takes the result of fit_classes or fit_hmm, not of fit.")
    return recipe
