"""Which kind of standard error a fit gets."""

from ..data.streamed import StreamedTable
from ..data.table import Table
from ..errors import InputError, plural
from ..estimators.consistency import is_consistent
from ..estimators.neighborhoods.single import SiteChanges
from .few_rows import DrawnMeat, NoMeat, RowAndDrawnMeat, RowAndSiteMeat, SiteMeat
from .fitted import FittedObjective
from .meat import Meat, RowMeat

FEW_ROWS = 9  # the most rows whose errors may also come from the model
_SITES_PER_PARAMETER = 10  # the fewest sites, over all the rows, for errors from the model
_FEWEST_PATCHES = 20  # the fewest disjoint sets of a site and its neighbors, for errors from neighboring sites
_FEWEST_SITES = 50  # the fewest sites in each of several rows, for errors from draws


def meat_for(fitted: FittedObjective) -> Meat:
    """The fit's J: from the model for one row, from the model and the rows for a few, and otherwise from the rows.

    It computes nothing that depends on θ̂.
    """
    table = fitted.table
    estimator = fitted.estimator
    if estimator is None or not _has_few_plain_rows(table) or not _has_enough_sites(table, fitted.free_count):
        return RowMeat(fitted)
    is_one_row = len(table.x) == 1
    if not is_consistent(estimator, fitted.model.sizes):
        return NoMeat(fitted) if is_one_row else RowMeat(fitted)
    if isinstance(estimator.neighborhood, SiteChanges):
        by_sites = SiteMeat(fitted)
        if by_sites.patches >= _FEWEST_PATCHES:
            return by_sites if is_one_row else RowAndSiteMeat(by_sites)
    if is_one_row:
        return DrawnMeat(fitted)
    return RowAndDrawnMeat(DrawnMeat(fitted)) if len(fitted.model.sizes) >= _FEWEST_SITES else RowMeat(fitted)


def check_one_row(table: Table, free_count: int, has_smooth_criterion: bool) -> None:
    """Refuse a fit to a single row if it could not be trusted."""
    if not has_smooth_criterion or not _has_few_plain_rows(table):
        raise InputError(
            "The table has only one row. That can be fitted by an estimator such as pl, with no lasso, counts, "
            "design or missing cells. Leave those out, or give more rows."
        )
    if not _has_enough_sites(table, free_count):
        raise InputError(
            f"The table has only one row, of {plural(table.x.size, 'site')}, and the model has "
            f"{plural(free_count, 'free parameter')}. One row needs {_SITES_PER_PARAMETER} sites for each. Share "
            "parameters among the sites (tied=True), or give more rows."
        )


def _has_few_plain_rows(table: Table) -> bool:
    """True for at most `FEW_ROWS` complete rows, with no counts, weights or design."""
    if isinstance(table, StreamedTable) or len(table.x) > FEW_ROWS:
        return False
    if not table.dependence.independent or table.dependence.small_sample:
        return False
    return bool((table.counts == 1).all() and (table.weights == 1).all() and table.x.min() >= 0)


def _has_enough_sites(table: Table, free_count: int) -> bool:
    return table.x.size >= _SITES_PER_PARAMETER * free_count
