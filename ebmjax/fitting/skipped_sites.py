"""Fitting rows with missing cells by the sites whose whole neighborhood is observed.

Such a site's distribution given all the other sites involves no missing cell, so its score still has mean zero. The
criterion of these sites alone is therefore consistent, if which cells are missing does not depend on their states. It
costs no more than that of a complete row, however many cells are missing.
"""

from dataclasses import replace

import numpy as np

from ..data.table import Table
from ..errors import InputError, plural
from ..estimators.neighborhoods import Neighborhood
from ..estimators.used_components import used_components
from ..keywords import Keyword
from ..models import Model
from ..models.shortcuts.derived import interaction_graph
from ..notes import Note, Topic, not_about
from .problem import Problem

SUBGRAPH_REMEDY = (
    "If the missing sites do not exist, make a model of the others alone, such as one on their subgraph, and pass only "
    "their cells."
)


def with_skipped_sites(table: Table, model: Model, neighborhood: Neighborhood | None) -> Table:
    """The table that knows its `used_sites`, without the rows that have none, and with a note that counts them.

    `neighborhood` is that of the one criterion to be maximised, or None for a lasso or any other procedure.
    """
    if neighborhood is None or used_components(neighborhood, model.sizes, table.x[:1] >= 0) is None:
        raise InputError(
            f"The missing cells here can only be skipped, with their neighbors ({Keyword('missing', 'skip')}). That "
            f"needs an estimator of sites or blocks, and no lasso. Use {Keyword('estimator', 'pl')}. For one row, sml "
            "draws the missing cells instead, unless it is told to skip them."
        )
    interactions = interaction_graph(model.definition, None if table.y is None else table.y[0])
    table = replace(table, skipping=True, interactions=interactions)
    is_used = used_components(neighborhood, model.sizes, table.used_sites)
    assert is_used is not None
    rows = np.flatnonzero(is_used.any(axis=1))
    missing = plural(table.counts @ (table.x < 0).sum(axis=1), "missing cell")
    if not rows.size:
        raise InputError(
            f"With {missing}, no site or block has all its neighbors observed, so none can be fitted. That is usual "
            f"where most sites interact, as in a network with triangles. Fit one such row by sml, which draws its "
            f"missing cells, or leave out the nodes or columns that have them. {SUBGRAPH_REMEDY}"
        )
    used = table.counts @ table.used_sites.sum(axis=1)
    finding = (
        f"Used {used:,.10g} of {plural(table.n * len(model.sizes), 'site')}: those that are observed with all their "
        f"neighbors, given {missing}. That assumes that the missing sites exist, and that whether a cell is missing "
        "does not depend on the states."
    )
    if len(rows) < len(table.x):
        finding += f" Left out {plural(table.n - table.counts[rows].sum(), 'row')} with no such site."
        table = table.take(rows, table.counts[rows])
    notes = not_about(table.notes, Topic.PARTIAL_ROWS)
    return replace(table, notes=(*notes, Note(finding, topic=Topic.PARTIAL_ROWS)))


def with_drawn_cells(table: Table) -> Table:
    """One row whose missing cells a likelihood will draw, however many there are, with a note that counts them."""
    finding = (
        f"The likelihood is that of the observed cells. It sums out {plural(int((table.x < 0).sum()), 'missing cell')}."
    )
    notes = (*not_about(table.notes, Topic.PARTIAL_ROWS), Note(finding, topic=Topic.PARTIAL_ROWS))
    return replace(table, skipping=False, length=1, notes=notes)


def by_observed_sites(problem: Problem) -> Problem:
    """The problem in which every observed site counts, given neighbors whose missing cells are in state 0.

    Its estimates are not consistent. But it is cheap, and serves for a start, for scales and for checks.
    """
    from scipy.sparse import identity

    if not problem.table.has_missing_cells:
        return problem
    interactions = identity(len(problem.model.sizes), format="csr")
    return replace(problem, table=replace(problem.table, skipping=True, interactions=interactions))
