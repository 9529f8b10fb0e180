"""Groups of a network's nodes, such as the items of one scale, from the forms in which a user may give them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...data.columns import with_ranges
from ...data.roles import as_list
from ...errors import InputError, listing, unknown

# The number that ends an item's name, as in A1, anx_2 or Q3b.
_ITEM_NUMBER = re.compile(r"[\W_]*\d+[a-z]?$")


def node_groups(names: Sequence[str], groups: Any) -> list[str] | None:
    """Each node's group, from any of the forms that `centrality` takes."""
    if groups is None:
        return None
    if isinstance(groups, str) and groups == "prefix":
        return [_ITEM_NUMBER.sub("", name) or name for name in names]
    if hasattr(groups, "to_dict") and set(groups.index) & set(names):
        groups = groups.to_dict()
    if isinstance(groups, Mapping):
        group_of = _group_of_each_member(names, groups)
        return [group_of.get(name, "other") for name in names]
    labels = as_list(groups)
    if len(labels) != len(names):
        raise InputError(
            f"groups needs a label for each of the {len(names)} variables, a mapping from each group to its "
            f"variables, or 'prefix'; got {listing(map(repr, labels))}."
        )
    return list(map(str, labels))


def _group_of_each_member(names: Sequence[str], groups: Mapping[Any, Any]) -> dict[str, str]:
    """The mapping from variable to group, given either that mapping or one from group to variables."""
    if _is_keyed_by_variable(names, groups):
        memberships = list(groups.items())
    else:
        memberships = []
        for group, members in groups.items():
            memberships += [(member, group) for member in with_ranges(as_list(members), list(names))]
    group_of: dict[str, str] = {}
    for member, group in memberships:
        if member not in names:
            raise unknown("variable", member, names)
        if group_of.setdefault(member, str(group)) != str(group):
            raise InputError(f"groups puts {member!r} in both {group_of[member]!r} and {group!r}. Keep one.")
    return group_of


def _is_keyed_by_variable(names: Sequence[str], groups: Mapping[Any, Any]) -> bool:
    if not groups.keys() & set(names) or any(np.ndim(value) for value in groups.values()):
        return False
    # If every value is one variable, or one range of variables, then the keys are groups that have variables' names.
    return not all(set(with_ranges([value], list(names))) <= set(names) for value in groups.values())
