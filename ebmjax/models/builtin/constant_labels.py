"""Labels of a CRF that have one value in every row, as a rare label has in some training folds.

Such a label says nothing about its couplings or weights, and its field would run off to infinity. It is therefore held
independent of all else, at the rate of Jeffreys's prior: half a row is added to each of its two values.
"""

import math

import numpy as np

from ...data.table import Table
from ...errors import listing
from ..definition import Held
from ..layout import Layout
from ..places import Places


def held_constant_labels(
    places: Places, layout: Layout, table: Table, free: np.ndarray, free_unpenalised: np.ndarray
) -> Held | None:
    """The free parameters that belong to constant labels alone, unless a penalty keeps all of them finite."""
    first_row = table.examples[0]
    is_constant = (table.examples == first_row).all(axis=0)
    if not is_constant.any():
        return None
    fields = places.fields[:, 0]
    weights = np.arange(len(free))[layout.groups()["weights"]].reshape(len(is_constant), -1)
    is_held = free.copy()
    is_held[fields[~is_constant]] = False
    is_held[weights[~is_constant]] = False
    is_held[places.edges[~is_constant[places.pairs].any(axis=1)]] = False
    if not (is_held & free_unpenalised).any():
        return None

    values = np.zeros(len(free))
    # The odds of the value that occurs are (n + ½)/½.
    values[fields] = (2 * first_row.astype(float) - 1) * math.log(2 * table.n + 1)
    names = [repr(name) for name, constant in zip(table.coding, is_constant, strict=True) if constant]
    note = (
        f"Every row has the same value of {listing(names)}. Such a label is fixed as independent of the features and "
        "the other labels, with half a row added to each of its values."
    )
    return Held(is_held, values, note)
