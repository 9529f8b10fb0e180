"""What the criterion of one row depends on."""

from typing import Any, NamedTuple

from jax import Array


class Row(NamedTuple):
    """One observation, or many with a leading axis on each field.

    Attributes:
        x, y: the states [D], and what a conditional model is given.
        weights: a weight for each of the C components, where some do not count.
        context: which of the table's distinct values of y this one is.
        missing_sites: the sites [K] that were not observed, padded with −1. x is 0 at those.
    """

    x: Any
    y: Any = None
    weights: Any = None
    context: Any = None
    missing_sites: Any = None


class Shared(NamedTuple):
    """What all rows share: the flat parameters, and log Z if it was computed once for all, or once a context."""

    theta: Array
    log_sums: Array | None
