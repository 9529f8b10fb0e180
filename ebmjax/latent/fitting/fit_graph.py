"""`fit_graph`, which fits any latent graph by the method of moments and then by EM."""

import math
from typing import Any

import numpy as np

from ...data import Coding
from ...data.building import build_table
from ...data.spec import ModelNeeds, TableSpec
from ...errors import InputError, unknown
from ...inference.known import Known
from ...io import read_table
from ...keywords import Keyword
from ...limits import limits
from ...notes import Note, Remedy
from ...runtime.devices import device_name
from ...runtime.host import Seed, on_host
from ...runtime.precision import working_dtype
from ..em.likelihoods import Likelihood
from ..em.parameters import parameters
from ..em.runs import em_on
from ..graphs.distribution import ExactMoments
from ..graphs.graph import Graph, as_graph
from ..moments.planning import ESTIMATORS, plan
from ..moments.recovery import Recovery
from ..results.base import MOST_ROW_WORK
from ..results.graph_fit import GraphFit
from .shared_steps import EMOptions, fit_by_em, table_attributes, with_warnings_raised, working_scope

# By default EM runs only for up to this many variables, not counting the leaves, since it is slow to compile for more.
_MOST_VARIABLES_FOR_EM = 64


@on_host()
def fit_graph(
    graph: Any,
    data: Any,
    *,
    counts: Any = None,
    weights: Any = None,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    marginals: str | None = None,
    estimator: str = "auto",
    moments: bool = True,
    polish: bool | None = None,
    starts: int = 5,
    max_steps: int | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> GraphFit:
    """Fit a latent graph by the method of moments, and refine that estimate by EM where exact inference is tractable.

    A graph that moments cannot identify is refused: see `plan`. The keywords about the table are those of `ebmjax.fit`,
    but rows with missing cells are used.

    Args:
        graph: a `Graph`, or the path of its TOML file.
        data: a table with a column per observed variable, or `exact_moments`.
        marginals: `composite` (the default for a table) or `pseudoinverse`, as for `hidden_marginal`.
        estimator: for an undirected graph, `ml`, `pl` or `auto`, as for `plan`.
        moments: False leaves the moments out, and runs EM from random starts alone.
        polish: whether to run EM. By default it runs if at most 64 variables are not leaves, and a pass over the
            rows is quick.
        starts: how many random starts EM gets, besides the start at the moment estimate.
        max_steps: the most EM steps from one start, by default 20,000.

    >>> from ebmjax import latent
    >>> graph = latent.bridge(3, 5)
    >>> truth = latent.random_tables(graph)
    >>> result = latent.fit_graph(graph, latent.exact_moments(graph, truth))
    >>> bool(abs(result.relabelled(truth)["h2"] - truth["h2"]).max() < 1e-10)
    True
    """
    graph = as_graph(graph)
    if marginals not in (None, "composite", "pseudoinverse"):
        raise unknown("method", marginals, ["composite", "pseudoinverse"])
    if estimator not in ESTIMATORS:
        raise unknown("estimator", estimator, ESTIMATORS)
    if polish is False and not moments:
        raise InputError(
            f"A fit needs EM or moments. Leave out {Keyword('polish', False)} or {Keyword('moments', False)}."
        )
    needs_em = bool(polish) or not moments
    is_exact = isinstance(data, ExactMoments)
    if is_exact:
        _check_exact_moments(graph, data, needs_em)
    moment_plan = plan(graph, estimator) if moments else None
    likelihood = Likelihood(graph)
    is_tractable = likelihood.work(0) <= MOST_ROW_WORK
    if needs_em and not is_tractable:
        raise InputError(
            "Exact inference on this graph takes over 2^20 cells a row, too many for EM. Use moments alone."
        )
    options = EMOptions(starts, seed, max_steps)
    settings = {
        "estimator": None if moment_plan is None else moment_plan.estimator,
        "marginals": marginals or ("pseudoinverse" if is_exact else "composite"),
    }

    with working_scope(progress) as display:
        if is_exact:
            assert moment_plan is not None
            recovery = Recovery(moment_plan, data, marginals, seed, working_dtype(None), display)
            return _moment_fit(recovery, math.nan, recovery.notes, _exact_attributes(graph, seed, settings))

        spec = TableSpec(columns=columns, ignore=ignore, na=na, levels=levels, counts=counts, weights=weights)
        table = build_table(read_table(data), spec, _needs_of(graph))
        table.raise_warnings()
        attributes = {"graph": graph, **table_attributes(table, na, seed, **settings)}
        if moment_plan is None:
            em = em_on(likelihood, table, display)
            result = fit_by_em(GraphFit, em, table, None, options, table.notes, attributes | {"gap": math.nan})
            return with_warnings_raised(result)

        rows = (table.x, table.counts * table.weights)
        recovery = Recovery(moment_plan, rows, marginals, seed, working_dtype(None), display)
        notes = [*table.notes, *recovery.notes]
        start = likelihood.layout.theta(recovery.tables)
        log_likelihood = math.nan
        if polish or (is_tractable and len(graph._core) <= _MOST_VARIABLES_FOR_EM):
            em = em_on(likelihood, table, display)
            if polish or (polish is None and em.pass_work() <= limits().em_work):
                attributes["gap"] = float(recovery.gap)
                result = fit_by_em(GraphFit, em, table, start, options, notes + recovery.warnings, attributes)
                return with_warnings_raised(result)
            log_likelihood = em.log_likelihood(start)
        if polish is None:
            notes.append(_why_em_was_not_run(is_tractable))
        return _moment_fit(recovery, log_likelihood, notes, attributes)


def _check_exact_moments(graph: Graph, moments: ExactMoments, needs_em: bool) -> None:
    if needs_em:
        raise InputError(
            f"EM needs rows, and exact moments have none. Leave out {Keyword('polish')} and {Keyword('moments')}."
        )
    if not graph.observed.items() <= moments.graph.observed.items():
        raise InputError("These exact moments are of other observed variables than the graph's.")


def _needs_of(graph: Graph) -> ModelNeeds:
    """What a graph asks of its table: a column for each observed variable, with one coding where tables are tied."""
    names = list(graph.observed)
    tied_columns = [[i for i, name in enumerate(names) if name in variables] for variables in graph._tied_variables]
    alike = [columns for columns in tied_columns if columns]  # A set of hidden variables has no columns.
    return ModelNeeds(sizes=list(graph.observed.values()), labels=names, partial=True, alike=alike)


def _exact_attributes(graph: Graph, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a result takes from its table, for exact moments, which have no table."""
    return {
        "graph": graph,
        "coding": Coding({name: range(size) for name, size in graph.observed.items()}),
        "n": math.inf,
        "_settings": {"na": [], "named": True, "seed": int(seed), "device": device_name(None), **settings},
    }


def _why_em_was_not_run(is_tractable: bool) -> str:
    if is_tractable:
        return Note("EM was not run, since it would be slow.", Remedy("Ask for it with {}.", Keyword("polish", True)))
    return "EM was not run, since exact inference on this graph is intractable."


def _moment_fit(recovery: Recovery, log_likelihood: float, notes: list[str], attributes: dict[str, Any]) -> GraphFit:
    """The moment estimate as a result, which has no standard errors."""
    layout = parameters(attributes["graph"])
    cells = layout.cells(layout.theta(recovery.tables))
    result = GraphFit(
        theta=cells,
        log_likelihood=log_likelihood,
        gap=float(recovery.gap),
        status="singular" if recovery.warnings else "converged",
        starts=(),
        boundary=np.zeros(len(cells), bool),
        notes=(*notes, "This is the moment estimate, without EM, so it has no standard errors.", *recovery.warnings),
        errors=Known(),
        **attributes,
    )
    return with_warnings_raised(result)
