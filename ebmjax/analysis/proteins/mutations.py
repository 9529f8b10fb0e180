"""Parsing the mutations of a mutational scan, such as `A12G`, `A12G:L40V`, `L13*` and `WT`."""

import re
from collections.abc import Mapping

from ...errors import InputError

_WILD_TYPE = {"WT", "_WT", "WILDTYPE", "WILD-TYPE", "WILD_TYPE", "WILD TYPE"}
_CHANGE = re.compile(r"([!-/:-~])(\d{1,9})(TER|STOP|DEL|[!-/:-~])", re.ASCII)
_SYMBOLS = {"TER": "*", "STOP": "*", "DEL": "-"}


def parse_mutation(mutation: str, reference: Mapping[int, str], reference_name: str) -> dict[int, str]:
    """The new letter at each position that changes. `reference` has the letters at the modelled positions.

    >>> [parse_mutation(text, {1: "A", 2: "L"}, "focus") for text in ("A1G:L2*", "WT", "L2=")]
    [{1: 'G', 2: '*'}, {}, {}]
    """
    text = mutation.strip().upper()
    if text in _WILD_TYPE:
        return {}
    changes = {}
    positions = set()
    for change in re.split(r"[:,+/;]\s*", text):
        match = _CHANGE.fullmatch(change)
        if match is None:
            position, letter = next(iter(reference.items()))
            raise InputError(
                f"Cannot read the mutation {mutation!r}. Write the old letter, the position and the new letter, as in "
                f"{letter}{position}G. Join several changes with colons, and write WT for none."
            )
        old = match[1]
        position = int(match[2])
        new = _SYMBOLS.get(match[3], match[3])
        if reference.get(position, old) != old:
            raise InputError(
                f"Cannot score {mutation!r}: the {reference_name} has {reference[position]} at {position}. Check the "
                "numbering."
            )
        if position in positions:
            raise InputError(f"Cannot score {mutation!r}: it changes position {position} twice. Give one change.")
        positions.add(position)
        if new not in (old, "="):
            changes[position] = new
    return changes
