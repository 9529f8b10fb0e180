"""`fit_classes`: latent class analysis."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...data.building import build_table
from ...data.cells import MOST_LEVELS
from ...data.roles import as_list
from ...data.spec import ModelNeeds, TableSpec
from ...data.table import Table
from ...errors import InputError, warn
from ...inference.survey import sample_notes
from ...io import read_table
from ...keywords import Keyword
from ...runtime.host import Seed, on_host
from ..em.likelihoods import Likelihood
from ..em.regression import RegressionLikelihood
from ..em.runs import em_on
from ..em.starts import AtLeast
from ..graphs.graph import Graph
from ..results.class_fit import ClassFit, ClassRegression
from .class_starts import moment_start
from .shared_steps import (
    EMOptions,
    fit_by_em,
    fit_each_k,
    state_counts,
    table_attributes,
    working_scope,
)

_STARTS = AtLeast(30)
_MOST_PROBABILITIES = 2**20


@on_host()
def fit_classes(
    data: Any,
    k: Any,
    *,
    y: Any = None,
    id: str | None = None,
    counts: Any = None,
    weights: Any = None,
    clusters: Any = None,
    strata: Any = None,
    lags: int | str | None = None,
    small_sample: bool = False,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    starts: int = _STARTS,
    max_steps: int | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Any:
    """Fit k latent classes, within which the columns are independent, by EM from the moments and from random starts.

    It returns a `ClassFit`, or for a list or range of k a `Selection`. The keywords about the table are those of
    `ebmjax.fit`, but rows with missing cells are used. The others are those of `fit_graph`.

    With covariates `y`, the classes' shares are a multinomial logit in them, fitted together with the classes, and the
    result is a `ClassRegression`. `id` names a column of identifiers, which is not fitted and which `posterior_table`
    keeps.

    If `starts` is left out, there are at least 30 random starts, and up to 200 where the table and model are small.

    >>> import ebmjax as ebm
    >>> result = ebm.latent.fit_classes(ebm.rochdale(), 2, counts="count")
    >>> result.status, result.size, result.shares.round(2).tolist()
    ('converged', 17, [0.67, 0.33])
    """
    state_counts(k)
    options = EMOptions(starts, seed, max_steps)
    with working_scope(progress) as display:
        sheet = read_table(data)
        identifiers = [sheet.column(name).name for name in (id, clusters) if isinstance(name, str)]
        spec = TableSpec(
            columns=columns,
            ignore=[*as_list(ignore), *identifiers],
            na=na,
            levels=levels,
            counts=counts,
            weights=weights,
            y=y,
            clusters=clusters,
            strata=strata,
            lags=lags,
            small_sample=small_sample,
        )
        table = build_table(sheet, spec, ModelNeeds(most_levels=MOST_LEVELS, partial=True))
        covariate_moments = _means_and_deviations(table)
        table.raise_warnings()
        items = dict(zip(table.coding, table.coding.sizes, strict=True))
        hidden = "class"
        while hidden in items:
            hidden += "_"

        def fit(count: int) -> ClassFit:
            if count * sum(items.values()) > _MOST_PROBABILITIES:
                raise InputError(f"{count} classes of these items have over 2^20 probabilities. Use fewer.")
            graph = Graph({hidden: count}, items, [(hidden, item) for item in items])
            em = em_on(Likelihood(graph), table, display)
            start, start_notes = moment_start(em, count, seed)
            kind: type[ClassFit] = ClassFit
            settings: dict[str, Any] = {"id": identifiers}
            if covariate_moments and count > 1:
                kind = ClassRegression
                regression = RegressionLikelihood.of(graph, *covariate_moments)
                em = em_on(regression, table, display)
                start = None if start is None else _with_zero_slopes(start, graph, regression)
                settings |= {"features": _feature_names(table, y, regression.features), "covariates": table.covariates}
            attributes = {"graph": graph, **table_attributes(table, na, seed, **settings)}

            warnings, remarks = sample_notes(table, kind(**attributes).size)
            for warning in warnings:
                warn(warning)
            notes = [*table.notes, *warnings, *remarks, *start_notes]
            if isinstance(k, Iterable) and (table.dependence.clusters is not None or table.dependence.lags):
                notes.append("AIC and BIC count the rows as independent, so here they favor too many classes.")
            return fit_by_em(kind, em, table, start, options.for_states(count), notes, attributes)

        return fit_each_k(k, fit)


def _feature_names(table: Table, y: Any, count: int) -> list[str]:
    """The covariates' names: those of their columns, that of a pandas Series, or else y0, y1…"""
    if table.features:
        return list(table.features)
    if isinstance(getattr(y, "name", None), str):
        return [y.name]
    return [f"y{number}" for number in range(count)]


def _means_and_deviations(table: Table) -> tuple[np.ndarray, np.ndarray] | None:
    """The covariates' means and standard deviations, if there are any."""
    if table.y is None:
        return None
    y = table.y.reshape(len(table.y), -1).astype(float)
    weight = table.counts * table.weights
    constant = np.flatnonzero(np.ptp(y, axis=0) == 0)
    if constant.size:
        name = repr(table.features[constant[0]]) if table.features else f"number {constant[0]}"
        raise InputError(
            f"The covariate {name} is constant, and the model has its own intercept. Leave it out of {Keyword('y')}."
        )
    means = np.average(y, axis=0, weights=weight)
    return means, np.sqrt(np.average((y - means) ** 2, axis=0, weights=weight))


def _with_zero_slopes(theta: np.ndarray, graph: Graph, regression: RegressionLikelihood) -> np.ndarray:
    """The θ of a class regression whose slopes are zero, from the θ of classes without covariates."""
    tables = Likelihood(graph).layout.tables(theta)
    (hidden,) = graph.hidden
    log_shares = np.log(tables[hidden].clip(1e-3))
    coefficients = np.pad(log_shares[1:, None] - log_shares[0], [(0, 0), (0, regression.features)])
    return np.concatenate([*(tables[item].ravel() for item in regression.layout.keys), coefficients.ravel()])
