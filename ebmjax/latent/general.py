"""`fit_graph`: any graph, by moments and then EM."""

import math
from typing import Any

from ..data import Coding
from ..data.building import build_table
from ..data.spec import ModelNeeds, TableSpec
from ..errors import InputError, unknown
from ..io import read_table
from ..limits import limits
from ..runtime.devices import device_name
from ..runtime.host import Seed, on_host
from ..runtime.precision import working_dtype
from .distribution import ExactMoments
from .em import em_on
from .estimation import description, polished, unpolished, warned, working_scope
from .fitted_models import GraphFit
from .graph import as_graph
from .likelihoods import Likelihood
from .moments.planning import ESTIMATORS, plan
from .moments.recovery import Recovery
from .results import MOST_ROW_WORK

_AFFORDABLE_VARIABLES = 64  # for EM unasked: numbers in a pass, and variables to compile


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
    """Fit a latent graph by moments, and polish that by EM where exact inference is tractable.

    A graph that moments cannot identify is refused: see `plan`. The keywords about the table are those of `ebmjax.fit`,
    but rows with missing cells are used.

    Args:
        graph: a `Graph`, or the path of its TOML file.
        data: a table with a column per observed variable, or `exact_moments`.
        marginals: `composite` (the default for a table) or `pseudoinverse`, as for `hidden_marginal`.
        estimator: for an undirected graph, `ml`, `pl` or `auto`, as for `plan`.
        moments: False leaves the moments out, and runs EM from random starts alone.
        polish: whether to run EM. By default, for up to 64 variables that are not leaves, if a pass is quick.
        starts: how many random starts EM gets besides the moments'.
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
    exact = isinstance(data, ExactMoments)
    if (exact and (polish or not moments)) or (polish is False and not moments):
        raise InputError("EM needs rows, and without EM the fit needs moments. Change polish= or moments=.")
    if exact and not graph.observed.items() <= data.graph.observed.items():
        raise InputError("These exact moments are of other observed variables than the graph's.")
    steps, likelihood = plan(graph, estimator) if moments else None, Likelihood(graph)
    tractable = likelihood.work(0) <= MOST_ROW_WORK
    if (polish or not moments) and not tractable:
        raise InputError(
            "Exact inference on this graph takes over 2^20 cells a row, too many for EM. Use moments alone."
        )
    settings = {
        "estimator": steps and steps.estimator,
        "marginals": marginals or ("pseudoinverse" if exact else "composite"),
    }

    with working_scope(starts, seed, max_steps, progress) as display:
        if exact:
            coding = Coding({name: range(size) for name, size in graph.observed.items()})
            known: dict[str, Any] = {
                "coding": coding,
                "n": math.inf,
                "_settings": {"na": [], "named": True, "seed": int(seed), "device": device_name(None), **settings},
            }
            source, notes = data, []
        else:
            spec = TableSpec(columns=columns, ignore=ignore, na=na, levels=levels, counts=counts, weights=weights)
            alike = [[i for i, x in enumerate(graph.observed) if x in own] for own in graph._alike]
            needs = ModelNeeds(
                sizes=list(graph.observed.values()), labels=list(graph.observed), partial=True, alike=alike
            )
            table = build_table(read_table(data), spec, needs)
            table.raise_warnings()
            known, notes = description(table, na, seed, **settings), list(table.notes)
            source = (table.x, table.counts * table.weights)
        start, doubts, gap = None, [], math.nan
        if steps is not None:
            found = Recovery(steps, source, marginals, seed, working_dtype(None), display)
            start, doubts, gap = likelihood.layout.theta(found.tables), found.warnings, float(found.gap)
            notes += found.notes
        known |= {"graph": graph, "gap": gap}

        quick = not exact and tractable and len(graph._core) <= _AFFORDABLE_VARIABLES
        em = em_on(likelihood, table, display) if quick or polish or not moments else None
        quick = quick and em is not None and em.pass_work() <= limits().em_work
        if em is not None and (not moments or (quick if polish is None else polish)):
            return warned(polished(GraphFit, em, table, start, starts, max_steps, notes + doubts, **known))
        assert start is not None
        if polish is None and not exact:
            notes.append(
                "EM was not run, since it would be slow. Ask for it with --polish (polish=True)."
                if tractable
                else "EM was not run, since exact inference on this graph is intractable."
            )
        value = math.nan if em is None else em.log_likelihood(start)
        return warned(unpolished(GraphFit, start, value, doubts, notes, **known))
