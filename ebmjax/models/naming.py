"""The names of a model's sites, states and parameters, and where each parameter lies in the flat vector."""

import copy
from collections.abc import Sequence
from typing import Any

import jax

from .layout import Layout
from .model import Model


def layout_of(model: Model) -> Layout:
    """The map between the model's pytree and its flat vector."""
    return model._layout


def labelled(model: Model, labels: Sequence[str] | None, levels: Any = None, features: Any = None) -> Model:
    """The same model with these names for its sites, their states and the columns of y."""
    model = copy.copy(model)
    model.labels = None if labels is None else tuple(labels)
    model._levels = levels
    model.features = tuple(features) if features else model.features
    vars(model).pop("names", None)
    return model


def with_parameters(model: Model, names: Sequence[str]) -> Model:
    """The same model, with those of its constants that these names include turned into parameters."""
    layout = model._layout
    leaf_names = {name.rpartition("[")[0] if name.endswith("]") else name for name in names}
    named = {place for place, constant in layout.constants.items() if constant.name in leaf_names}
    if not named:
        return model
    trainable = [place in named or place not in layout.static for place in range(layout.treedef.num_leaves)]
    model = labelled(model, model.labels, model._levels)
    model._layout = Layout(model.params, jax.tree.unflatten(layout.treedef, trainable))
    model._key = object()
    model._snapshots = ()
    model._shortcuts = {}
    model._checked = set()
    return model


def state_labels(model: Model) -> list[Sequence[Any]]:
    """Each site's labels for its states, or else their numbers."""
    return list(model._levels or map(range, model.sizes))


def site_names(model: Model) -> list[str]:
    """The labels as parts of parameter names. One that holds a separator is bracketed, to keep names distinct."""
    labels = model.labels or [f"x{i}" for i in range(len(model.sizes))]
    known = set(labels)
    return [f"({a})" if any(a.partition(mark)[0] in known for mark in ":=~" if mark in a) else a for a in labels]


def parameter_name(model: Model, place: int) -> str:
    """One parameter's name. Making all the names takes seconds for a protein."""
    return model._name(place)


def chosen_names(model: Model) -> Sequence[str]:
    """The names that the user gave to the parameters, or else to the sites."""
    return model._given_names or model.labels or ()
