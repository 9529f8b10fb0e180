"""A model and its table, from a model or from a built-in one's name."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..data.building import build_table
from ..data.plausibility import suggesting_transposition
from ..data.spec import ModelNeeds, TableSpec
from ..data.table import Table
from ..errors import InputError, unknown
from ..io import read_table
from ..io.edge_lists import read_graph
from ..io.stream_coding import build_streamed_table
from ..io.streams import is_large, stream
from ..models import BUILT_IN, Model
from ..models.builtin.base import BuiltIn, TableShape
from ..models.builtin.graphs import edge_list
from ..models.copies import frozen_model, labelled
from ..models.model import expect_y
from ..runtime.devices import Processes

_FROM_TABLE = {"d", "sizes", "features"}


def model_and_table(
    model: Any, options: Mapping[str, Any] | None, data: Any, spec: TableSpec, team: Processes | None = None
) -> tuple[Model, Table]:
    """The model, labelled by the table, and the table. With a `team`, the table may be streamed."""

    def build(needs: ModelNeeds) -> Table:
        if team is not None and is_large(data):
            return build_streamed_table(stream(data), spec, needs, team)
        sheet = read_table(data)
        with suggesting_transposition(sheet):
            # Only a given model has the shared parameters that one row needs, and only `fit` has errors for it.
            is_one_row = len(sheet) == 1 and needs.sizes is not None and team is not None
            return build_table(sheet, spec, replace(needs, fewest_rows=1) if is_one_row else needs)

    if isinstance(model, str):
        model, table = _by_name(model, dict(options or {}), build)
    elif not isinstance(model, Model):
        raise InputError(f'fit takes the model first, as in fit("ising", table); got a {type(model).__name__}.')
    elif options:
        raise InputError("model_options is for a model given by name. Pass them to the model's constructor.")
    else:
        table = build(ModelNeeds(sizes=model.sizes, labels=model.labels, ordered=model.column_rules.is_ordered))
    table.raise_warnings()
    expect_y(model, table.y)
    model = frozen_model(model, None if table.y is None else table.y[0])
    if model.features and table.features and model.features != table.features:
        raise InputError(f"The model's features are {model.features}, but y has {table.features}. Match them.")
    by_position = not table.named and list(table.coding) == [f"x{i}" for i in range(len(model.sizes))]
    return labelled(
        model, None if by_position else list(table.coding), list(table.coding.values()), table.features
    ), table


def built_in(name: str, options: Mapping[str, Any]) -> type[BuiltIn]:
    """The class with this name, once the options are found to suit it."""
    name = name.lower()
    if name not in BUILT_IN:
        raise unknown("model", name, BUILT_IN)
    kind = BUILT_IN[name]
    accepted = {k: p for k, p in inspect.signature(kind).parameters.items() if k not in _FROM_TABLE}
    for option in options.keys() - accepted.keys():
        raise InputError(
            f"The model {name} has no option {option!r}. Its options are: {', '.join(accepted) or 'none'}."
        )
    for option, parameter in accepted.items():
        if option not in options and parameter.default is parameter.empty:
            raise InputError(f"The model {name} needs --{option} N (model_options={{{option!r}: N}}).")
    return kind


def _by_name(name: str, options: dict[str, Any], build: Callable[[ModelNeeds], Table]) -> tuple[Model, Table]:
    kind = built_in(name, options)
    table = build(
        ModelNeeds(
            most_levels=kind.column_rules.most_levels,
            ordered=kind.column_rules.is_ordered,
            keeps_declared=kind.column_rules.keeps_declared,
        )
    )
    if options.get("graph") is not None:
        # Nodes refer to the columns on offer, so that leaving out a constant one renumbers nothing.
        site = {label: i for i, label in enumerate(table.coding)}
        graph = options["graph"]
        graph = read_graph(graph, table.offered) if isinstance(graph, str | os.PathLike) else graph
        edges = edge_list(graph, len(table.offered), table.offered)
        ends = [[site.get(table.offered[node]) for node in edge] for edge in edges]
        options["graph"] = [edge for edge in ends if None not in edge]
    return kind.for_table(TableShape(table.coding.sizes, table.examples, table.y), **options), table
