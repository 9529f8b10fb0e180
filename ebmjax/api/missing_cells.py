"""Which rows with missing cells a fit uses. That depends on the model's graph, which may depend on the table."""

from collections.abc import Callable
from dataclasses import replace

from ..data.missing import DEFAULT_COMPLETIONS
from ..data.padding import looks_padded
from ..data.spec import TableSpec
from ..data.table import Table
from ..errors import InputError
from ..models import Model
from ..models.marginal import cost_in_energies, narrow_elimination
from ..notes import Topic, about
from ..runtime.precision import precision, working_dtype
from ..sampling.enumeration import elimination_for_log_partition

# Builds the frozen model and its table. The second argument says that a row may lack any number of cells.
Builder = Callable[[TableSpec, bool], tuple[Model, Table]]


def with_usable_rows(build: Builder, spec: TableSpec, may_be_narrow: bool, is_likelihood: bool) -> tuple[Model, Table]:
    """The model and its table, with `missing="auto"` resolved, and with no cap on a narrow model's missing cells.

    If the model `may_be_narrow`, it is first built for all the rows. It is built again if it cannot use them all.
    """
    is_automatic = spec.missing == "auto" and spec.max_missing is None
    usual_spec = replace(spec, missing="drop") if spec.missing == "auto" else spec
    if not may_be_narrow or not (is_automatic or spec.missing == "marginalize"):
        return build(usual_spec, False)
    summing_spec = replace(spec, missing="marginalize")
    try:
        model, table = build(summing_spec, True)
    except InputError:  # The fault may lie in a row that is usually dropped. If not, it is raised again.
        return build(usual_spec, False)
    if table.kept is None and table.x.min() >= 0 and spec.max_missing is None:
        return model, table

    with precision(working_dtype(None)):  # A derived graph is checked anew in each precision in which it is asked for.
        if is_automatic and not _sums_out_unasked(model, table, is_likelihood):
            return build(usual_spec, False)
        if _takes_any_missing(model, table, is_likelihood, has_users_cap=spec.max_missing is not None):
            return model, table
    model, table = build(summing_spec, False)
    if is_automatic:  # To drop the shortest sequences would bias the fit, and nobody asked for that.
        table = replace(table, warnings=(*table.warnings, *about(table.notes, Topic.DROPPED_ROWS)))
    return model, table


def _sums_out_unasked(model: Model, table: Table, is_likelihood: bool) -> bool:
    """True for padded sequences, and for a likelihood that has only one row or is summed by elimination anyway."""
    if about(table.notes, Topic.PADDING):
        return True
    if not table.has_missing_cells:
        return False
    # A built-in model's rows that end in blanks are more likely questionnaires that were given up.
    if not model.definition.is_built_in and looks_padded(table.x < 0):
        return True
    y = None if table.y is None else table.y[0]
    return is_likelihood and (table.is_one_row or elimination_for_log_partition(model, y) is not None)


def _takes_any_missing(model: Model, table: Table, is_likelihood: bool, has_users_cap: bool) -> bool:
    """Whether some rows lack too many cells to list their states, and elimination should sum those out."""
    most_missing = int((table.x < 0).sum(axis=1).max())
    if max(model.sizes) ** most_missing <= DEFAULT_COMPLETIONS and not has_users_cap:
        return False
    elimination = narrow_elimination(model, None if table.y is None else table.y[0])
    if elimination is None:
        return False
    # A likelihood takes one elimination for each row, but another estimator takes one for each of the row's neighbors.
    return is_likelihood or has_users_cap or cost_in_energies(elimination) <= DEFAULT_COMPLETIONS
