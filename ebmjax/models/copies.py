"""Copies of a model: frozen, relabelled, or without a derived shortcut. The original never changes."""

import copy
from collections.abc import Sequence
from typing import Any

import jax

from .definition import Definition
from .model import Model
from .user_definition import UserDefinition


def with_definition(model: Model, definition: Definition) -> Model:
    """A model of the same class with this definition. It is the model itself if that is its definition already."""
    if definition is model.definition:
        return model
    model = copy.copy(model)
    model.definition = definition
    return model


def frozen_model(model: Model, y: Any) -> Model:
    """The model with the user's functions as they are now, and checked. `y` is one row of y.

    Only a frozen model gives energies, so every public function begins by freezing the model that it is given.
    """
    model.definition.check_callbacks()
    return with_definition(model, model.definition.frozen(y))


def guarded_model(model: Model, theta: Any, x: Any, y: Any, most_rows: int = 32) -> Model:
    """The frozen model, or a copy without a derived shortcut or factor graph that disagrees with the energy at θ.

    x [N, D] may be None, and y has a leading axis for the rows. The derived forms are evaluated in θ's dtype. Traced
    values cannot be read, so with those they are only ever checked near the model's start.
    """
    return without_derived(model, *refutations(model, theta, x, y, most_rows))


def refutations(
    model: Model, theta: Any, x: Any, y: Any, most_rows: int, uses_shortcut: bool = True
) -> tuple[bool, bool]:
    """Whether the derived shortcut, and whether the derived factor graph, is wrong at θ on these rows.

    A graph is checked only once it has been asked for, so work that needs no exact sums does not pay for it.
    """
    definition = model.definition
    if not definition.needs_guard or not all(map(_is_readable, (theta, x, y))):
        return False, False
    theta, x, y = jax.device_get((theta, x, y))
    first_y = None if y is None else y[0]
    derived_shortcut = definition.derived_shortcut(first_y) if uses_shortcut else None
    shortcut, graph = (
        derived is not None and not derived.is_confirmed_at(theta, x, y, most_rows)
        for derived in (derived_shortcut, definition.derived_graph_in_use(first_y))
    )
    return shortcut, graph


def without_derived(model: Model, shortcut: bool, graph: bool) -> Model:
    """The frozen model without its derived `shortcut`, its derived factor `graph`, both or neither."""
    if not (shortcut or graph):
        return model
    definition = copy.copy(model.definition)
    snapshot, *others = definition.snapshots
    snapshot = snapshot.refuted if shortcut else snapshot
    definition.snapshots = (snapshot.with_refuted_graph if graph else snapshot, *others)
    return with_definition(model, definition)


def labelled(model: Model, labels: Sequence[str] | None, levels: Any = None, features: Any = None) -> Model:
    """A copy of the model with these names for its sites, their states and the columns of y."""
    definition = copy.copy(model.definition)
    definition.labels = None if labels is None else tuple(labels)
    definition.levels = levels
    definition.feature_names = tuple(features) if features else definition.feature_names
    vars(definition).pop("names", None)
    return with_definition(model, definition)


def with_parameters(model: Model, names: Sequence[str]) -> Model:
    """The model in which any constant that these parameter names mention is a parameter."""
    if not isinstance(model.definition, UserDefinition):
        return model
    return with_definition(model, model.definition.with_parameters(names))


def _is_readable(array: Any) -> bool:
    """False for a tracer, and for an array of which other processes hold a part."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable
