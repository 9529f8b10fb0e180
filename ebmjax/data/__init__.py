"""Turns columns of labels into tables of integer states. Nothing here imports JAX or opens a user's file.

A `Sheet` (columns.py) is a table as it was read. `build_table` (building.py) turns it into a `Table` (table.py), as a
`TableSpec` asks (spec.py). A column's distinct labels are its levels, and its `Coding` numbers them as states 0, 1…
"""

from .coding import Coding
from .example import rochdale

__all__ = ["Coding", "rochdale"]
