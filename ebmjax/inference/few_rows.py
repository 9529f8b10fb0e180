"""The sandwich's meat J for one or a few rows, such as images: from neighboring sites, or from draws.

If the model is true, a site's score has mean zero given all other sites. It is then uncorrelated with the score of
any site that it does not interact with, so J = Σ s_i s_jᵀ over the pairs that interact, and over i = j
(Comets and Janžura, 1998).

Where most sites interact, as in a network with triangles, J is the covariance of the scores of rows drawn from the fit.

Both assume the model. Several rows may differ by more than it allows, so the variation between them counts too.
"""

from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..engine.objective import score_function, tangents_at_once
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..errors import plural, warn
from ..estimators.neighborhoods.single import SiteChanges
from ..estimators.row import Row
from ..estimators.row_function import Criterion, Terms
from ..estimators.sampled_likelihood import minus_energy
from ..keywords import Keyword
from ..models.shortcuts.derived import interaction_graph
from ..runtime.cost import measure, probe
from ..runtime.precision import precision
from ..runtime.programs import program
from ..runtime.progress import stage
from ..sampling.gibbs import Chains, advance
from ..sampling.sweeps import sweeper
from .fitted import FittedObjective
from .meat import Meat, RowMeat
from .reference import Reference

SITES_PER_PARAMETER = 10  # the fewest sites, over all the rows, for errors from the model
_CHAINS = 32  # shared among the rows
_FEWEST_CHAINS_PER_ROW = 8
_DRAWS_PER_CHAIN = 8
_MOST_MEAN_SCORE = 0.4  # the draws' largest mean score, in standard deviations; it should be zero
_MOST_ENERGY_CHANGE = 20  # the most that a chain's energy may drift, as a multiple of a usual sweep's change
_LEAST_RELATIVE_VARIANCE = 1e-14  # A direction with under this share of the largest variance is not estimated.
_DRAWING = "drawing rows for the standard errors"

_advance = program(advance)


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
        m = _criterion(fitted)
        assert isinstance(m.estimator.neighborhood, SiteChanges)
        site_of_component, _ = m.estimator.neighborhood.shifts(fitted.model.sizes)
        rows = _table_rows(fitted)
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
        return _satterthwaite(terms[self._is_informative])

    def is_usable(self) -> bool:
        sites = int(self._is_informative.sum())
        is_enough = sites >= SITES_PER_PARAMETER * self.fitted.free_count
        if not is_enough:
            warn(
                f"No standard errors: the model forces the states of all but {plural(sites, 'site')}, and one row "
                f"needs {SITES_PER_PARAMETER} free sites for each parameter. Give more rows, or fewer parameters."
            )
        return is_enough


class _Draws(NamedTuple):
    scores: np.ndarray  # [chains, draws, P]
    resemble_table: bool  # whether the chains stayed like the rows at which they started


class DrawnMeat(Meat):
    """J from rows drawn at the estimate.

    The chains start at the table's own rows. If the model is true those are draws already, and need no burn-in. Skipped
    sites keep their states, so that the others are drawn given the observed cells around them.
    """

    description = "errors from draws"
    note = (
        "With one row, the errors come from the scores of rows drawn from the fit, by chains that start at yours. They "
        "assume that the model is true."
    )
    is_cheap = True

    @cached_property
    def _starts(self) -> Row:
        """The row at which each chain starts."""
        fitted = self.fitted
        x = fitted.table.x.clip(0).astype(fitted.dtype)
        row_of_chain = np.repeat(np.arange(len(x)), max(_CHAINS // len(x), _FEWEST_CHAINS_PER_ROW))
        rows = _table_rows(fitted)
        starts = Row(x, rows.y, rows.weights if fitted.table.skipping else None)
        return jax.tree.map(itemgetter(row_of_chain), starts)

    @cached_property
    def work(self) -> float:
        """About the work of all the sweeps and scores, in nanoseconds on a CPU."""
        fitted = self.fitted
        m = replace(_criterion(fitted), contexts=None)

        def draw_and_score(theta: Array, row: Row) -> tuple[Array, Array]:
            sweep = sweeper(fitted.model, theta, row.y, None)
            return sweep(jax.random.key(0), row.x, None), score_function(m, theta)(row)

        with precision(fitted.dtype):
            traced = jax.make_jaxpr(jax.vmap(draw_and_score, (None, 0)))(fitted.working_theta, probe(self._starts))
        return (1 + _DRAWS_PER_CHAIN) * measure(traced).total(len(self._starts.x))

    @cached_property
    def draws(self) -> _Draws:
        """The scores of the drawn rows, and whether those rows resemble the table's."""
        fitted = self.fitted
        fitted.check_unchanged()
        theta = fitted.working_theta
        starts = self._starts
        m = replace(_criterion(fitted), contexts=None)
        chains_per_row = len(starts.x) // len(fitted.table.x)
        clamped = np.repeat(~fitted.table.used_sites, chains_per_row, axis=0) if fitted.table.skipping else None
        with precision(fitted.dtype), stage(_DRAWING, fitted.progress) as progress:
            key = jax.random.key(fitted.seed)
            results = [jax.device_get(_scores_and_energies(m, theta, starts))]
            chains = _advance(fitted.model, theta, key, Chains.at(starts.x, starts.y, clamped), 1, 0)
            for number in range(1, 1 + _DRAWS_PER_CHAIN):
                progress.update(_DRAWING, number / (1 + _DRAWS_PER_CHAIN))
                chains = _advance(fitted.model, theta, key, chains, 1, number)
                drawn = starts._replace(x=np.asarray(chains.x)[:, 0])
                results.append(jax.device_get(_scores_and_energies(m, theta, drawn)))

        scores, energies = (np.stack(each, axis=1) for each in zip(*results, strict=True))
        usual_change = np.quantile(abs(np.diff(energies)), 0.75)
        has_strayed = abs(energies[:, -1] - energies[:, 0]) > _MOST_ENERGY_CHANGE * usual_change
        scores = scores[:, 1:].astype(float)
        is_off_centre = abs(scores.mean(axis=(0, 1))) > _MOST_MEAN_SCORE * scores.std(axis=(0, 1))
        return _Draws(scores, not has_strayed.any() and not is_off_centre.any())

    def compute(self) -> np.ndarray:
        scores = self.draws.scores.reshape(-1, len(self.fitted.theta))
        return len(self.fitted.table.x) * scores.T @ scores / len(scores)

    def compute_reference(self) -> Reference:
        """Student's t, for the noise in J. The chains give independent estimates of each variance."""
        return _satterthwaite(np.mean((self.draws.scores @ self.fitted.inverse) ** 2, axis=1))

    def is_usable(self) -> bool:
        if not self.draws.resemble_table:
            warn(
                "No standard errors: rows drawn from this fit soon become quite unlike yours, so the model is "
                "degenerate here. For a network, let each further triangle or star count less, as geometrically "
                "weighted terms do."
            )
        return self.draws.resemble_table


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
        return super().model_matrix() if self.by_model.draws.resemble_table else np.zeros_like(self.fitted.inverse)


class NoMeat(Meat):
    """No errors at all. One row gives no estimate of J if the estimator's score need not have mean zero."""

    description = "no standard errors"
    note = (
        "One row gives standard errors only for an estimator that is known to be consistent, such as pl, rm, mpf or "
        "composite. Use one of those."
    )

    def compute(self) -> np.ndarray:
        return np.full((len(self.fitted.theta),) * 2, np.nan)

    def is_usable(self) -> bool:
        return False


class UndrawnMeat(NoMeat):
    """No errors for one row, since the draws of a `DrawnMeat` would take very long and were not asked for."""

    def __init__(self, by_draws: DrawnMeat) -> None:
        super().__init__(by_draws.fitted)
        self._minutes = by_draws.work / 6e10

    @property
    def note(self) -> str:  # type: ignore[override]
        return (
            "No standard errors: with one row they come from rows drawn from the fit, which would take roughly "
            f"{self._minutes:,.0f} minutes on a CPU, as each site of each draw costs a whole energy. To draw them "
            f"anyway, fit with {Keyword('covariance', True)}. To draw them faster, give the model its site_energies or "
            "site_features, or multilinear=True if the energy is linear in each site."
        )

    def is_usable(self) -> bool:
        warn(self.note)
        return False


def _criterion(fitted: FittedObjective) -> Criterion:
    assert isinstance(fitted.objective.m, Criterion)
    return fitted.objective.m


def _table_rows(fitted: FittedObjective) -> Row:
    """The objective's rows in the table's order. The objective itself holds equal rows only once."""
    (distinct,) = fitted.objective.rows.numpy_parts()
    _, place_of_row = fitted.table.unique_rows
    return jax.tree.map(itemgetter(place_of_row), distinct.data)


def _satterthwaite(terms: np.ndarray) -> Reference:
    """Student's t for variances that are each the sum or the mean of K independent `terms`, [K, P]."""
    df = (2 * len(terms) * terms.mean(axis=0) ** 2 / terms.var(axis=0).clip(1e-200)).clip(1)
    return Reference.normal(len(df))._replace(df_above=df, df_below=df)


@program
def _component_scores(m: Criterion, theta: Array, row: Row) -> Array:
    """The score of each of a row's components, [C, P]."""
    terms = Terms(m, split=True)

    def along(direction: Array) -> Array:
        return jax.jvp(lambda theta: terms(terms.prepare(theta), row), (theta,), (direction,))[1]

    rows = Rows.unweighted(jax.tree.map(itemgetter(None), row), theta.dtype)
    batch_size = min(tangents_at_once(m, theta, rows), theta.size)
    return lax.map(along, jnp.eye(theta.size, dtype=theta.dtype), batch_size=batch_size).T


@program
def _scores_and_energies(m: Criterion, theta: Array, rows: Row) -> tuple[Array, Array]:
    return map_rows(score_function(m, theta), rows), -map_rows(partial(minus_energy, m.model, theta), rows)
