"""The sandwich's meat J for one or a few rows, such as images: from neighboring sites, or from draws.

If the model is true, a site's score has mean zero given all other sites. It is then uncorrelated with the score of
any site that it does not interact with, so J = Σ s_i s_jᵀ over the pairs that interact, and over i = j
(Comets and Janžura, 1998).

Where most sites interact, as in a network with triangles, J comes from rows drawn from the fit; see `drawn.py`.

Both assume the model. Several rows may differ by more than it allows, so the variation between them counts too.
"""

from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.objective import tangents_at_once
from ..engine.rows import Rows
from ..errors import plural, warn
from ..estimators.neighborhoods.single import SiteChanges
from ..estimators.row import Row
from ..estimators.row_function import Criterion, Terms
from ..models.shortcuts.derived import interaction_graph
from ..runtime.programs import program
from .drawn import DrawnMeat
from .meat import Meat, RowMeat
from .model_meat import criterion_of, satterthwaite, table_rows
from .reference import Reference

SITES_PER_PARAMETER = 10  # the fewest sites, over all the rows, for errors from the model
_LEAST_RELATIVE_VARIANCE = 1e-14  # A direction with under this share of the largest variance is not estimated.


class SiteMeat(Meat):
    """J from the scores of the sites that interact."""

    description = "errors from neighboring sites"
    note = (
        "With one row, the errors come from the scores of neighboring sites. They assume that the model is true: that "
        "each site depends on the others only through those that it shares a term with."
    )
    no_variation = (
        "No standard error for {}: the neighboring sites' scores give it no positive variance, as can happen in a "
        "small image. Give a larger one, or more rows."
    )
    is_cheap = True

    @cached_property
    def interactions(self) -> Any:
        """The sparse matrix [D, D] of the sites that share a term of the energy, or None if most sites do."""
        table = self.fitted.table
        if table.skipping:
            return table.interactions
        return interaction_graph(self.fitted.model.definition, None if table.y is None else table.y[0])

    @property
    def patches(self) -> float:
        """Into how many sets of a site and its neighbors the table's used sites could be cut."""
        if self.interactions is None:
            return 0
        is_used = self.fitted.table.used_sites.T.astype(float)
        used_pairs = np.sum(is_used * (self.interactions @ is_used))
        return float(is_used.sum() ** 2 / max(used_pairs, 1))

    @cached_property
    def _site_scores(self) -> np.ndarray:
        """The score of each site of each row, [N, D, P]."""
        fitted = self.fitted
        m = criterion_of(fitted)
        assert isinstance(m.estimator.neighborhood, SiteChanges)
        site_of_component, _ = m.estimator.neighborhood.shifts(fitted.model.sizes)
        rows = table_rows(fitted)
        scores = np.zeros((*fitted.table.x.shape, len(fitted.theta)))
        for number, row_scores in enumerate(scores):
            row = jax.tree.map(itemgetter(number), rows)
            np.add.at(row_scores, site_of_component, np.asarray(_component_scores(m, fitted.working_theta, row)))
        return np.where(fitted.table.used_sites[..., None], scores, 0)

    @property
    def _is_informative(self) -> np.ndarray:
        """A mask [N, D] of the sites that have a score. A skipped site has none, nor has one whose state is forced."""
        return np.asarray(self._site_scores[..., self.fitted.free].any(axis=-1))

    def compute(self) -> np.ndarray:
        return np.sum([scores.T @ (self.interactions @ scores) for scores in self._site_scores], axis=0)

    def compute_reference(self) -> Reference:
        """Student's t with Satterthwaite's degrees of freedom, as each variance is a sum with a term for each site."""
        influences = self._site_scores @ self.fitted.inverse
        terms = np.stack([of_row * (self.interactions @ of_row) for of_row in influences])
        return satterthwaite(terms[self._is_informative])

    def is_usable(self) -> bool:
        sites = int(self._is_informative.sum())
        is_enough = sites >= SITES_PER_PARAMETER * self.fitted.free_count
        if not is_enough:
            warn(
                f"No standard errors: the model forces the states of all but {plural(sites, 'site')}, and one row "
                f"needs {SITES_PER_PARAMETER} free sites for each parameter. Give more rows, or fewer parameters."
            )
        return is_enough


class RowAndModelMeat(Meat):
    """J for a few rows. In every direction it is at least the rows' own J, and at least that which the model implies.

    The rows' J holds however the rows differ, so it sets the degrees of freedom. But it rests on so few rows that it
    may be near zero by chance, and the model's J keeps the errors from looking smaller than they can be.
    """

    note = (
        "With so few rows, the errors are the larger of those from the rows' disagreement and those that the model "
        "implies. So few rows say little about how rows vary, and the intervals are widened to allow for that."
    )
    is_cheap = True

    def __init__(self, by_model: Meat) -> None:
        super().__init__(by_model.fitted)
        self.by_model = by_model
        self.by_rows = RowMeat(by_model.fitted)

    def model_matrix(self) -> np.ndarray:
        """The J that the model implies."""
        return np.asarray(self.by_model.matrix)

    def compute(self) -> np.ndarray:
        from scipy.linalg import eigh

        rows = len(self.fitted.table.x)
        by_rows = np.asarray(self.by_rows.matrix, float) * rows / (rows - 1)
        # The two are compared in coordinates that make H the identity, so that no parameter's units matter.
        logit_scale = self.fitted.scale.logit_scale
        variances, axes = eigh(self.fitted.inverse * np.outer(logit_scale, logit_scale))
        is_estimated = variances > _LEAST_RELATIVE_VARIANCE * variances.max()
        deviations = np.sqrt(variances[is_estimated])
        to_standard = axes[:, is_estimated] * deviations / logit_scale[:, None]
        from_standard = axes[:, is_estimated] / deviations * logit_scale[:, None]
        excess, directions = eigh(to_standard.T @ (self.model_matrix() - by_rows) @ to_standard)
        added = from_standard @ directions * np.sqrt(excess.clip(0))
        return by_rows + added @ added.T

    def compute_reference(self) -> Reference:
        """The rows' jackknife, whose error takes the place of the standard error only where it is the larger."""
        fitted = self.fitted
        from_rows = fitted.factor.variances(self.by_rows.with_penalty())
        from_both = fitted.factor.variances(self.with_penalty())
        share = np.zeros(len(fitted.free))
        share[fitted.free] = from_rows / np.where(from_both > 0, from_both, np.inf)
        reference = self.by_rows.reference
        return reference._replace(scale=(reference.scale * np.sqrt(share.clip(0))).clip(1))


class RowAndSiteMeat(RowAndModelMeat):
    """J for a few rows of a model in which each site has few neighbors."""

    description = "errors from the rows and from neighboring sites"


class RowAndDrawnMeat(RowAndModelMeat):
    """J for a few rows of any other model."""

    description = "errors from the rows and from draws"
    by_model: DrawnMeat

    def model_matrix(self) -> np.ndarray:
        """The J of the draws, or zero if they do not resemble the table's rows and so say nothing about them."""
        draws = self.by_model.draws
        return (
            super().model_matrix() if draws.resemble_table and draws.are_apart else np.zeros_like(self.fitted.inverse)
        )


@program
def _component_scores(m: Criterion, theta: Array, row: Row) -> Array:
    """The score of each of a row's components, [C, P]."""
    terms = Terms(m, split=True)

    def along(direction: Array) -> Array:
        return jax.jvp(lambda theta: terms(terms.prepare(theta), row), (theta,), (direction,))[1]

    rows = Rows.unweighted(jax.tree.map(itemgetter(None), row), theta.dtype)
    batch_size = min(tangents_at_once(m, theta, rows), theta.size)
    return lax.map(along, jnp.eye(theta.size, dtype=theta.dtype), batch_size=batch_size).T
