"""Which parameter a name means. A column's own name may hold a colon, so names are compared by their sites."""

import re
from collections.abc import Hashable
from itertools import permutations
from typing import Any

import numpy as np

from ..data.cells import key
from ..errors import InputError, unknown
from ..models import Model
from ..models.copies import labelled


def places(model: Model, name: Any, argument: str) -> slice:
    """A parameter's name, a whole leaf's, or `*` for all, as a slice of θ.

    Where a parameter and a leaf share a name, `(name)` is the parameter and `name.*` is the leaf.
    """
    groups = {"*": slice(0, model.size), **model.definition.layout.groups()}
    text = str(name)
    if text in groups:
        # A large model's names take long to list, and only a site's or a given one can be a leaf's too.
        clashes = text in (model.definition.given_names or model.labels or ()) and text in model.names
        if clashes and groups[text] != _one(model.names.index(text)):
            raise InputError(
                f"In {argument}: {text!r} is ambiguous, since it names both one parameter and a whole group. Write "
                f"'({text})' for the parameter, or '{text}.*' for the group."
            )
        return groups[text]
    if text.endswith(".*") and text[:-2] in groups:
        return groups[text[:-2]]
    found = _called(model, text) or _reordered(model, text)
    if not found and text.startswith("(") and text.endswith(")"):
        found = _called(model, text[1:-1])
    if len(found) > 1:
        raise InputError(
            f"In {argument}: {text!r} is ambiguous, since {len(found)} parameters can be written so. Rename the "
            "columns whose names hold a colon."
        )
    if not found:
        choices = dict.fromkeys([*list(groups)[1:], *model.names])
        raise InputError(f"In {argument}: {unknown('parameter', name, choices)}")
    return _one(found[0])


def _one(place: int) -> slice:
    return slice(place, place + 1)


def _called(model: Model, name: str) -> list[int]:
    if model.names.count(name) == 1:  # the usual case, without a loop in Python
        return [model.names.index(name)]
    return [i for i, own in enumerate(model.names) if own == name]


def _reordered(model: Model, name: str) -> list[int]:
    """The parameters that have this name with its sites in another order."""
    pieces = sorted(name.split(":"))
    near = [i for i, own in enumerate(model.names) if len(own) == len(name) and sorted(own.split(":")) == pieces]
    terms = _terms(model) if near else []
    return [i for i in near if any(":".join(order) == name for order in permutations(terms[i]))]


def _terms(model: Model) -> list[list[str]]:
    """Each parameter's name, cut at the colons that are between sites."""
    if not model.definition.is_built_in:
        return list(map(_pair_or_whole, model.names))
    words: dict[Hashable, str] = {}
    masked = _masked_names(model, words)
    shown = dict(zip((words["site", site] for site in _sites(model)), model.definition.site_names, strict=True))
    shown |= {words["level", key(level)]: str(level) for levels in model.definition.state_labels for level in levels}
    shown |= {words["feature", feature]: feature for feature in model.features or ()}
    return [[re.sub(r"<\d+>", lambda mask: shown[mask[0]], term) for term in name.split(":")] for name in masked]


def _pair_or_whole(name: str) -> list[str]:
    """A name whose sites are unknown is cut only if it has one colon, which leaves no doubt."""
    return name.split(":") if name.count(":") == 1 else [name]


def _sites(model: Model) -> list[str]:
    return list(model.labels or [f"x{i}" for i in range(len(model.sizes))])


def _masked_names(model: Model, masks: dict[Hashable, str]) -> tuple[str, ...]:
    """The names with a mask such as `<3>` for each of the user's words. `masks` gains those that it lacks."""

    def mask(kind: str, word: Any) -> str:
        return masks.setdefault((kind, word), f"<{len(masks)}>")

    sites = [mask("site", site) for site in _sites(model)]
    levels = [[mask("level", key(level)) for level in own] for own in model.definition.state_labels]
    return labelled(model, sites, levels, [mask("feature", feature) for feature in model.features or ()]).names


def _is_bare(model: Model) -> bool:
    """Whether it is fitted to an array of states, whose sites and states have only their numbers."""
    numbered = [f"x{i}" for i in range(len(model.sizes))]
    return _sites(model) == numbered and all(
        list(own) == list(range(len(own))) for own in model.definition.state_labels
    )


def carried_over(model: Model, earlier: Any) -> np.ndarray:
    """An earlier fit's values, whatever the order of the columns. Parameters that it lacks keep their start."""
    source = getattr(earlier, "model", None)
    if (source == model and _is_bare(model)) or earlier.names == model.names:
        return earlier.theta
    if model.definition.is_built_in and isinstance(source, Model) and source.definition.is_built_in:
        masks: dict[Hashable, str] = {}
        old, new = ([name.split(":") for name in _masked_names(own, masks)] for own in (source, model))
    else:
        old, new = (list(map(_pair_or_whole, own.names)) for own in (earlier, model))
    values: dict[Hashable, float] = dict(zip(map(frozenset, old), earlier.theta, strict=True))
    values |= dict(zip(map(tuple, old), earlier.theta, strict=True))  # your own a:b and b:a may be two parameters
    found = [values.get(tuple(terms), values.get(frozenset(terms))) for terms in new]
    if all(value is None for value in found):
        raise InputError(
            "init is a fit that shares no parameter name with this model. To go by position, pass its theta."
        )
    return np.array([start if v is None else v for v, start in zip(found, model.definition.layout.start, strict=True)])
