"""What the criterion of one row depends on."""

from typing import Any, NamedTuple

from jax import Array


class Row(NamedTuple):
    """One observation, or many with a leading axis on each field.

    Attributes:
        x, y: the states [D], and the covariates of a conditional model.
        weights: a weight for each of the C components, if some of them do not count.
        context: the number of this row's y among the table's distinct values of y.
        missing_sites: the sites [K] that were not observed, padded with −1. x is 0 at those sites.
        changes: for some neighborhoods, the tabulated `Changes` of an energy that is linear in θ. They belong to this
            x and y, and take the place of the energy.
    """

    x: Any
    y: Any = None
    weights: Any = None
    context: Any = None
    missing_sites: Any = None
    changes: tuple[Any, ...] = ()


class Shared(NamedTuple):
    """What all rows share: θ, and log Z if it was computed once for all rows or once for each distinct y."""

    theta: Array
    log_sums: Array | None
