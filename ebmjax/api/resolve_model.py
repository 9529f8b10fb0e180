"""A model and its coded table, from a model or from the name of a built-in one."""

import inspect
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..data.building import build_table
from ..data.images import check_not_one_image
from ..data.plausibility import suggesting_transposition
from ..data.spec import ModelNeeds, TableSpec
from ..data.table import Table
from ..errors import InputError, unknown
from ..estimators.estimator import Estimator, is_likelihood
from ..io import read_table
from ..io.edge_lists import read_graph
from ..io.stream_coding import build_streamed_table
from ..io.streams import is_large, stream
from ..keywords import Keyword
from ..models import BUILT_IN, Model
from ..models.builtin.base import BuiltIn, TableShape
from ..models.builtin.graphs import edge_list
from ..models.copies import frozen_model, labelled
from ..models.model import expect_y
from ..pandas_labels import check_same_rows
from ..runtime.devices import Processes
from ..runtime.packed_y import is_pytree, labelled_leaf, packed
from .missing_cells import with_usable_rows

# The arguments of a built-in model's constructor that the table supplies.
_FROM_TABLE = {"d", "sizes", "features"}


def model_and_table(
    model: Any,
    options: Mapping[str, Any] | None,
    data: Any,
    spec: TableSpec,
    processes: Processes | None = None,
    estimator: Estimator | None = None,
) -> tuple[Model, Table]:
    """The model, frozen and labelled by the table's columns, and the coded table.

    Args:
        options: the `model_options` of a model that is given by name.
        processes: the processes that fit the table together. Only `fit` passes them, and only then may the table be
            streamed or be a single row.
        estimator: the fit's one estimator, if it has one. It bears on which rows with missing cells can be used.
    """
    is_streamed = processes is not None and is_large(data)
    may_be_narrow = not is_streamed and (isinstance(model, Model) or (options or {}).get("graph") is not None)
    if isinstance(model, Model):
        model, spec = _with_packed_y(model, data, spec)
    # The table may be built twice, but is read only once.
    build = partial(_built, model, options, read_table(data) if may_be_narrow else data, processes)
    frozen, table = with_usable_rows(build, spec, may_be_narrow, estimator is not None and is_likelihood(estimator))
    table.raise_warnings()
    return frozen, table


def _built(
    model: Any,
    options: Mapping[str, Any] | None,
    data: Any,
    processes: Processes | None,
    spec: TableSpec,
    takes_any_missing: bool,
) -> tuple[Model, Table]:
    """The model and its table, for one treatment of the missing cells."""
    if isinstance(model, str):
        kind = built_in(model, options or {})
        rules = kind.column_rules
        options = dict(options or {})
        needs = ModelNeeds(
            most_levels=rules.most_levels,
            ordered=rules.is_ordered,
            keeps_declared=rules.keeps_declared,
            takes_any_missing=takes_any_missing,
            is_tied=options.get("tied") is True and spec.y is None,  # Each site has its own weights on y.
        )
        table = _coded_table(data, spec, needs, processes, options.get("graph"))
        model = _model_for(table, kind, options)
    elif not isinstance(model, Model):
        raise InputError(f'fit takes the model first, as in fit("ising", table); got a {type(model).__name__}.')
    elif options:
        raise InputError(
            f"{Keyword('model_options')} is for a model given by name. Pass them to the model's constructor."
        )
    else:
        ordered = model.column_rules.is_ordered
        needs = ModelNeeds(sizes=model.sizes, labels=model.labels, ordered=ordered, takes_any_missing=takes_any_missing)
        table = _coded_table(data, spec, needs, processes)

    expect_y(model, table.y)
    model = frozen_model(model, None if table.y is None else table.y[0])
    if model.features and table.features and model.features != table.features:
        raise InputError(f"The model's features are {model.features}, but y has {table.features}. Match them.")
    is_by_position = not table.named and list(table.coding) == [f"x{i}" for i in range(len(model.sizes))]
    labels = None if is_by_position else list(table.coding)
    return labelled(model, labels, list(table.coding.values()), table.features), table


def _with_packed_y(model: Model, data: Any, spec: TableSpec) -> tuple[Model, TableSpec]:
    """The model and the table's keywords, with one array in place of a y that is a pytree."""
    if not is_pytree(spec.y):
        return model, spec
    expect_y(model, spec.y)
    check_same_rows(data=data, y=labelled_leaf(spec.y))
    model, y = packed(model, spec.y)
    return model, replace(spec, y=y)


def built_in(name: str, options: Mapping[str, Any]) -> type[BuiltIn]:
    """The built-in model's class. Raises `InputError` if there is none, or if the options do not suit it."""
    name = name.lower()
    if name not in BUILT_IN:
        raise unknown("model", name, BUILT_IN)
    kind = BUILT_IN[name]
    parameters = inspect.signature(kind).parameters
    accepted = [option for option in parameters if option not in _FROM_TABLE]
    for option in options:
        if option not in accepted:
            choices = ", ".join(accepted) or "none"
            raise InputError(f"The model {name} has no option {option!r}. Its options are: {choices}.")
    for option in accepted:
        if option not in options and parameters[option].default is inspect.Parameter.empty:
            example = Keyword("model_options", {option: 2})
            raise InputError(f"The model {name} needs {example}, or another number.")
    return kind


def _coded_table(
    data: Any, spec: TableSpec, needs: ModelNeeds, processes: Processes | None, graph: Any = None
) -> Table:
    if processes is not None and is_large(data):
        return build_streamed_table(stream(data), spec, needs, processes)
    sheet = read_table(data)
    if graph is not None:
        check_not_one_image(len(sheet), len(sheet.columns), _count_nodes(graph), "graph")
    elif needs.is_tied and len(sheet.columns) == 1:
        check_not_one_image(len(sheet), 1, len(sheet), "tied model")
    # A single row needs shared parameters, which a tied model has and a `Model` of the user's may have.
    if len(sheet) == 1 and (needs.is_tied or needs.sizes is not None) and processes is not None:
        needs = replace(needs, fewest_rows=1)
    # Images are meant to be wide, so no error should suggest that they are transposed.
    is_meant = needs.is_tied or len(sheet.columns) == len(needs.sizes or ())
    with nullcontext() if is_meant else suggesting_transposition(sheet):
        return build_table(sheet, spec, needs)


def _count_nodes(graph: Any) -> int:
    """The nodes of a NetworkX graph, an adjacency matrix or a list of pairs. It is 0 for anything else."""
    if hasattr(graph, "number_of_nodes"):
        return int(graph.number_of_nodes())
    shape: tuple[int, ...] = getattr(graph, "shape", ())
    if len(shape) == 2 and shape[0] == shape[1]:
        return int(shape[0])
    if not isinstance(graph, list | tuple | np.ndarray):
        return 0
    try:
        return len({node for edge in graph for node in edge})
    except TypeError:  # `edge_list` will say what is wrong with it.
        return 0


def _model_for(table: Table, kind: type[BuiltIn], options: dict[str, Any]) -> Model:
    """A built-in model of this kind, with a site for each of the table's columns."""
    if options.get("graph") is not None:
        options["graph"] = _edges_among_sites(options["graph"], table)
    return kind.for_table(TableShape(table.coding.sizes, table.examples, table.y), **options)


def _edges_among_sites(graph: Any, table: Table) -> list[list[int]]:
    """The edges of a graph, or of a file that holds one, as pairs of sites.

    Its nodes refer to all the columns that were offered, so that leaving out a constant column renumbers nothing.
    """
    if isinstance(graph, str | os.PathLike):
        graph = read_graph(graph, table.offered)
    site_of = {label: site for site, label in enumerate(table.coding)}
    edges = [[table.offered[node] for node in edge] for edge in edge_list(graph, len(table.offered), table.offered)]
    return [[site_of[first], site_of[second]] for first, second in edges if first in site_of and second in site_of]
