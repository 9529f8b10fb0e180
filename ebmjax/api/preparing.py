"""The steps of `fit` between reading the table and running the procedure."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ..data.images import MASK
from ..data.roles import parsed_na
from ..data.spec import TableSpec
from ..data.table import Table
from ..engine.sizes import check_covariance_size, check_fit_size
from ..errors import InputError, warn
from ..estimators.consistency import inconsistency_notes
from ..estimators.estimator import NAMED, frozen_for
from ..estimators.neighborhoods.single import Sites
from ..fitting.checks.forbidden import check_infinite_parameters
from ..fitting.options import Options
from ..fitting.preconditioning import prepares_on_device
from ..fitting.problem import Problem
from ..fitting.procedure import Maximise, Procedure
from ..fitting.recipe import Recipe
from ..fitting.skipped_sites import by_observed_sites, with_drawn_cells, with_skipped_sites
from ..fitting.training import is_trained_without_checks
from ..fitting.validation import training_and_validation
from ..inference.choice import check_one_row
from ..keywords import Keyword
from ..models import Model
from ..notes import Topic, about
from ..procedures.lasso.penalised import Penalised
from ..procedures.nodewise import without_advice_to_marginalize
from ..procedures.registry import with_estimator
from ..runtime.devices import Processes
from ..runtime.precision import precision

# By default, devices share the rows only if each would get at least this many.
_ROWS_PER_DEVICE = 1024
_DEFAULT_VALIDATION = 0.1
_FEWEST_ROWS_TO_SPLIT = 100  # With fewer, the held-out rows' score would be mostly noise.


def check_neighborhood(model: Any, procedure: Procedure) -> None:
    """Refuse a neighborhood that does not suit the sites of a given `Model`, before the table is read."""
    estimator = procedure.traits.estimator
    if isinstance(model, Model) and estimator:
        estimator.neighborhood.count(model.sizes)


def check_minibatch_keywords(procedure: Procedure, options: Options, validation: Any) -> None:
    """Refuse the keywords of a minibatch fit where they do not apply, and those that validation rows make void."""
    keywords = {"validation": validation, "callback": options.callback, "batch_size": options.batch_size}
    given = [name for name, value in keywords.items() if value is not None]
    has_own_optimizer = procedure.traits.takes_minibatches
    needing_optimizer = ([] if has_own_optimizer else given) + ([] if options.components is None else ["components"])
    for name in given:
        if name != "batch_size" and not (has_own_optimizer or isinstance(procedure, Maximise)):
            raise InputError(
                f"{Keyword(name)} is for one criterion by minibatches, or for sml. A lasso, nodewise and "
                "nonlocal take several fits, so leave it out."
            )
    if needing_optimizer and not options.stochastic:
        raise InputError(f"{Keyword(needing_optimizer[0])} needs a stochastic optimizer, such as optax.adam(0.01).")
    if validation is not None and (options.tol is not None or options.covariance):
        raise InputError(
            f"With {Keyword('validation')} a fit stops before the optimum, so it has no tolerance and no standard "
            f"errors. Leave out {Keyword('covariance' if options.covariance else 'tol')}, or the validation rows."
        )


def split_for_validation(
    model: Model, table: Table, validation: Any, spec: TableSpec, seed: int
) -> tuple[Table, Table | None]:
    """The rows to train on and those to stop on, for `fit`'s argument `validation`."""
    if validation is None:
        return table, None
    return training_and_validation(model, table, validation, spec, _table_settings(table, spec), seed)


def with_training_defaults(problem: Problem, options: Options, spec: TableSpec, is_dtype_given: bool) -> Problem:
    """The problem for a procedure that chooses its own optimiser, as `sml` does.

    If it will seek no optimum, it works in float32 as under any optax optimiser. If it has no validation rows either,
    it holds out some to stop on, provided that the table can spare them.
    """
    table = problem.table
    if table.is_one_row or problem.is_streamed:
        return problem
    with precision(problem.dtype):
        if not is_trained_without_checks(problem, options):
            return problem
    if not is_dtype_given:
        problem = replace(problem, dtype=np.dtype(np.float32))
    if problem.validation is None and table.n / table.observation_weight >= _FEWEST_ROWS_TO_SPLIT:
        with suppress(InputError):  # There may be too few clusters.
            kept, held_out = split_for_validation(problem.model, table, _DEFAULT_VALIDATION, spec, problem.seed)
            return replace(problem, table=kept, validation=held_out)
    return problem


def check_sizes(model: Model, procedure: Procedure, options: Options, dtype: np.dtype, has_l1: bool) -> None:
    """Refuse a model whose solver would not fit in memory, or whose Hessian is asked for and would not."""
    is_by_sites = isinstance(procedure, Maximise) and isinstance(procedure.estimator.neighborhood, Sites)
    is_one_criterion = is_by_sites and not (options.stochastic or has_l1)
    # Sites with different numbers of states are padded, and their parameters are found through arrays of places.
    is_lean = is_one_criterion and prepares_on_device(model) and len(set(model.sizes)) == 1
    check_fit_size(model.size, dtype, len(model.sizes), is_lean=is_lean)
    if options.optimizer == "newton" or options.covariance:
        check_covariance_size(model.size)


def mesh_for_rows(
    mesh: Mesh | None, table: Table, procedure: Procedure, options: Options, *, is_users_choice: bool
) -> Mesh | None:
    """The mesh, if its devices should share the table's rows. Otherwise None, for the default device alone."""
    if mesh is None or options.stochastic or not procedure.traits.shares_rows:
        return None
    is_worth_sharing = table.length >= _ROWS_PER_DEVICE * mesh.size
    return mesh if is_users_choice or is_worth_sharing or Processes.of(mesh).size > 1 else None


def table_for_procedure(table: Table, model: Model, procedure: Procedure) -> Table:
    """The table, with no note that advises what the procedure cannot do.

    Raises `InputError` if missing cells are to be ignored, and the model or the procedure cannot do that.
    """
    traits = procedure.traits
    is_plain_pl = traits.estimator is NAMED["pl"] and not traits.refits_by_another
    if table.ignoring and not (model.definition.takes_blanks and is_plain_pl):
        raise InputError(
            f"{Keyword('missing', 'ignore')} is for pl on a Potts model in the full gauge. Use "
            f"{Keyword('missing', 'drop')} or {Keyword('missing', 'marginalize')}."
        )
    return table if traits.takes_partial_rows else without_advice_to_marginalize(table)


def build_recipe(problem: Problem, procedure: Procedure, options: Options, spec: TableSpec) -> Recipe:
    """The problem with its procedure and options, ready to run. Raises `InputError` for a fit that cannot work."""
    model = problem.model
    table = problem.table
    estimator_warnings = []
    if procedure.traits.estimator:
        estimator = frozen_for(procedure.traits.estimator, model, None if table.y is None else table.y[0])
        procedure = with_estimator(procedure, estimator)
        estimator_warnings = inconsistency_notes(estimator, model.sizes)
    if problem.l1 is not None and not isinstance(procedure, Penalised):
        procedure = Penalised(procedure)

    # A lasso scores its fits by pseudolikelihood unless they are by the likelihood, and may refit by another estimator.
    traits = procedure.traits
    if traits.estimator and not traits.refits_by_another and (traits.is_likelihood or not traits.selects):
        problem = problem.suited_to(traits.estimator)

    # Summing out one row's cells would make distant sites interact, so only a likelihood does that.
    is_drawn = table.is_one_row and traits.draws_one_row and spec.missing != "skip"
    if is_drawn and (table.skipping or table.has_missing_cells):
        table = with_drawn_cells(table)
        problem = replace(problem, table=table)
    elif table.skipping or (table.is_one_row and table.has_missing_cells and not procedure.traits.is_likelihood):
        neighborhood = procedure.estimator.neighborhood if isinstance(procedure, Maximise) else None
        table = with_skipped_sites(table, model, neighborhood)
        problem = replace(problem, table=table)
    if table.is_one_row:
        check_one_row(table, int(problem.free.sum()), isinstance(procedure, Maximise) or traits.draws_one_row)
    model.definition.check_fit(table.examples, problem.free_unpenalised)
    check_infinite_parameters(by_observed_sites(problem) if is_drawn else problem)
    for message in estimator_warnings:
        warn(message)
    return Recipe(problem, procedure, options, _table_settings(table, spec), tuple(estimator_warnings))


def _table_settings(table: Table, spec: TableSpec) -> dict[str, Any]:
    """How the table was read, which a fit records so that it can read new rows in the same way."""
    na = parsed_na(spec.na)
    if about(table.notes, Topic.MASK) or about(table.notes, Topic.PADDING):
        na = na | {"*": [*na.get("*", []), MASK]} if isinstance(na, dict) else [*na, MASK]
    missing = spec.missing
    if missing == "auto" or table.has_missing_cells:
        missing = "marginalize" if table.has_missing_cells else "drop"
    settings = {
        "missing": "skip" if table.skipping else missing,
        "weighted": spec.weights is not None,
        "named": table.named,
        "scalar_y": table.y is not None and table.y.ndim == 1,
        "na": na,
    }
    if table.covariates:
        settings["covariates"] = table.covariates
    return settings
