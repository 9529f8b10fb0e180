"""Which parameter a name means. A column's own name may hold a colon, so names are compared by their sites."""

import re
from collections.abc import Hashable
from itertools import permutations
from typing import Any

import numpy as np

from ..data.cells import key
from ..errors import InputError, unknown
from ..keywords import Keyword
from ..models import Model
from ..models.copies import labelled


def places(model: Model, name: Any, argument: str) -> slice:
    """The slice of θ that a name means: one parameter, a group (a leaf of the model's pytree), or all for `*`.

    Where a parameter and a group share a name, `(name)` is the parameter and `name.*` is the group. `argument` says
    where the user gave the name, for an error.
    """
    groups = {"*": slice(0, model.size), **model.definition.layout.groups()}
    text = str(name)
    if text in groups:
        # A large model's names take long to list, and only a site's name or a user's own can also be a group's.
        clashes = text in (model.definition.given_names or model.labels or ()) and text in model.names
        if clashes and groups[text] != _one(model.names.index(text)):
            raise InputError(
                f"In {argument}: {text!r} is ambiguous, since it names both one parameter and a whole group. Write "
                f"'({text})' for the parameter, or '{text}.*' for the group."
            )
        return groups[text]
    if text.endswith(".*") and text[:-2] in groups:
        return groups[text[:-2]]
    matches = _called(model, text) or _reordered(model, text)
    if not matches and text.startswith("(") and text.endswith(")"):
        matches = _called(model, text[1:-1])
    if len(matches) > 1:
        raise InputError(
            f"In {argument}: {text!r} is ambiguous, since {len(matches)} parameters can be written so. Rename the "
            "columns whose names hold a colon."
        )
    if not matches:
        choices = dict.fromkeys([*list(groups)[1:], *model.names])
        raise InputError(f"In {argument}: {unknown('parameter', name, choices)}")
    return _one(matches[0])


def carried_over(model: Model, earlier: Any) -> np.ndarray:
    """An earlier fit's values as a θ of this model, matched by name, whatever the order of the columns.

    Parameters that the earlier fit lacks keep the model's own start.
    """
    source = getattr(earlier, "model", None)
    if (source == model and _has_no_labels(model)) or earlier.names == model.names:
        return earlier.theta
    if model.definition.is_built_in and isinstance(source, Model) and source.definition.is_built_in:
        placeholders: dict[Hashable, str] = {}
        old = [name.split(":") for name in _names_with_placeholders(source, placeholders)]
        new = [name.split(":") for name in _names_with_placeholders(model, placeholders)]
    else:
        old = list(map(_pair_or_whole, earlier.names))
        new = list(map(_pair_or_whole, model.names))
    # A match in the same order comes first, since a:b and b:a may be two parameters of a user's model.
    in_order = dict(zip(map(tuple, old), earlier.theta, strict=True))
    in_any_order = dict(zip(map(frozenset, old), earlier.theta, strict=True))
    values = [in_order.get(tuple(terms), in_any_order.get(frozenset(terms))) for terms in new]
    if all(value is None for value in values):
        raise InputError(
            f"The fit given as {Keyword('init')} shares no parameter name with this model. To go by position, pass "
            "its theta."
        )
    starts = model.definition.layout.start
    return np.array([start if value is None else value for value, start in zip(values, starts, strict=True)])


def _one(place: int) -> slice:
    return slice(place, place + 1)


def _called(model: Model, name: str) -> list[int]:
    """The indices of the parameters that have exactly this name."""
    if model.names.count(name) == 1:  # the usual case, without a loop in Python
        return [model.names.index(name)]
    return [place for place, other in enumerate(model.names) if other == name]


def _reordered(model: Model, name: str) -> list[int]:
    """The indices of the parameters that have this name with its sites in another order."""
    pieces = sorted(name.split(":"))
    candidates = [
        place
        for place, other in enumerate(model.names)
        if len(other) == len(name) and sorted(other.split(":")) == pieces
    ]
    terms = _terms(model) if candidates else []
    return [place for place in candidates if name in map(":".join, permutations(terms[place]))]


def _terms(model: Model) -> list[list[str]]:
    """Each parameter's name, cut at the colons that are between sites, and not at those within a label."""
    definition = model.definition
    if not definition.is_built_in:
        return list(map(_pair_or_whole, model.names))
    placeholders: dict[Hashable, str] = {}
    names = _names_with_placeholders(model, placeholders)
    labels = dict(zip((placeholders["site", site] for site in _sites(model)), definition.site_names, strict=True))
    labels |= {placeholders["level", key(level)]: str(level) for levels in definition.state_labels for level in levels}
    labels |= {placeholders["feature", feature]: feature for feature in model.features or ()}

    def with_labels(term: str) -> str:
        return re.sub(r"<\d+>", lambda placeholder: labels[placeholder[0]], term)

    return [list(map(with_labels, name.split(":"))) for name in names]


def _pair_or_whole(name: str) -> list[str]:
    """The terms of a name whose sites are unknown. It is cut only if it has one colon, which is unambiguous."""
    return name.split(":") if name.count(":") == 1 else [name]


def _sites(model: Model) -> list[str]:
    return list(model.labels or _numbered_sites(model))


def _numbered_sites(model: Model) -> list[str]:
    return [f"x{site}" for site in range(len(model.sizes))]


def _names_with_placeholders(model: Model, placeholders: dict[Hashable, str]) -> tuple[str, ...]:
    """The parameters' names, with a placeholder such as `<3>` for each label. New ones are added to `placeholders`."""

    def placeholder(kind: str, label: Any) -> str:
        return placeholders.setdefault((kind, label), f"<{len(placeholders)}>")

    sites = [placeholder("site", site) for site in _sites(model)]
    states = [[placeholder("level", key(level)) for level in levels] for levels in model.definition.state_labels]
    features = [placeholder("feature", feature) for feature in model.features or ()]
    return labelled(model, sites, states, features).names


def _has_no_labels(model: Model) -> bool:
    """True for a model of a plain array, whose sites and states have only their numbers."""
    has_numbered_states = all(list(levels) == list(range(len(levels))) for levels in model.definition.state_labels)
    return has_numbered_states and _sites(model) == _numbered_sites(model)
