"""Which kind of standard error a fit gets."""

from ..data.images import FEW_ROWS
from ..data.streamed import StreamedTable
from ..data.table import Table
from ..errors import InputError, plural
from ..estimators.consistency import is_consistent
from ..estimators.estimator import is_likelihood
from ..estimators.neighborhoods.single import SiteChanges
from ..limits import limits
from ..sampling.kernels import Kernel
from .drawn import DrawnMeat, UndrawnMeat
from .few_rows import SITES_PER_PARAMETER, RowAndDrawnMeat, RowAndSiteMeat, SiteMeat
from .fitted import FittedObjective
from .information import InformationMeat, RowAndInformationMeat
from .meat import Meat, RowMeat
from .model_meat import NoMeat

_FEWEST_PATCHES = 20  # the fewest disjoint sets of a site and its neighbors, for errors from neighboring sites
_FEWEST_SITES = 50  # the fewest sites in each of several rows, for errors from draws


def meat_for(fitted: FittedObjective, at_any_cost: bool = False, kernel: Kernel | None = None) -> Meat:
    """The fit's J: from the model for one row, from the model and the rows for a few, and otherwise from the rows.

    It computes nothing that depends on θ̂. Draws that would take very long are made only `at_any_cost`. Their
    chains move by the `kernel`, which is Gibbs by default.
    """
    table = fitted.table
    estimator = fitted.estimator
    if estimator is None or not _has_few_plain_rows(table) or not _has_enough_sites(table, fitted.free_count):
        return RowMeat(fitted)
    is_one_row = len(table.x) == 1
    if is_likelihood(estimator) and (is_one_row or len(fitted.model.sizes) >= _FEWEST_SITES):
        return InformationMeat(fitted) if is_one_row else RowAndInformationMeat(InformationMeat(fitted))
    if table.has_missing_cells:
        return RowMeat(fitted)
    if not is_consistent(estimator, fitted.model.sizes):
        return NoMeat(fitted) if is_one_row else RowMeat(fitted)
    if isinstance(estimator.neighborhood, SiteChanges):
        by_sites = SiteMeat(fitted)
        if by_sites.patches >= _FEWEST_PATCHES:
            return by_sites if is_one_row else RowAndSiteMeat(by_sites)
    if not is_one_row and len(fitted.model.sizes) < _FEWEST_SITES:
        return RowMeat(fitted)
    by_draws = DrawnMeat(fitted, kernel)
    if at_any_cost or by_draws.work <= limits().affordable_draws_work:
        return by_draws if is_one_row else RowAndDrawnMeat(by_draws)
    return UndrawnMeat(by_draws) if is_one_row else RowMeat(fitted)


def check_one_row(table: Table, free_count: int, can_fit_one_row: bool) -> None:
    """Refuse a fit to a single row if it could not be trusted."""
    if not can_fit_one_row or not _has_few_plain_rows(table):
        raise InputError(
            "The table has only one row. That can be fitted by an estimator such as pl, or by sml, with no lasso, "
            "counts, design or ignored cells. Leave those out, or give more rows."
        )
    if table.skipping and not _has_enough_sites(table, free_count) and table.x.size >= SITES_PER_PARAMETER * free_count:
        raise InputError(
            f"Only {table.used_sites.sum():,} of the row's {table.x.size:,} sites are observed with all their "
            f"neighbors. One row needs {SITES_PER_PARAMETER} such sites for each of the model's "
            f"{plural(free_count, 'free parameter')}. Fit it by sml, which uses them all, or give more rows. "
            "If the missing sites do not exist, remove their edges from the graph."
        )
    if not _has_enough_sites(table, free_count):
        raise InputError(
            f"The table has only one row, of {plural(table.used_sites.sum(), 'site')} that can be used, and the "
            f"model has {plural(free_count, 'free parameter')}. One row needs {SITES_PER_PARAMETER} sites for each. "
            "Share parameters among the sites (tied=True), or give more rows."
        )


def _has_few_plain_rows(table: Table) -> bool:
    """True for at most `FEW_ROWS` rows with no counts, weights or design, and no ignored cells."""
    if isinstance(table, StreamedTable) or len(table.x) > FEW_ROWS:
        return False
    if not table.dependence.independent or table.dependence.small_sample:
        return False
    return bool((table.counts == 1).all() and (table.weights == 1).all() and not (table.ignoring and table.x.min() < 0))


def _has_enough_sites(table: Table, free_count: int) -> bool:
    return bool(table.used_sites.sum() >= SITES_PER_PARAMETER * free_count)
