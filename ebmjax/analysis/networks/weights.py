"""The weight of each edge of a pairwise model, standardised or not."""

from typing import Any

import numpy as np

from ...errors import InputError
from ...fitting import Fit
from ...keywords import Keyword
from ...models.builtin.pairwise import Pairwise
from ...notes import Note, Remedy


def pairwise(fit: Any) -> Pairwise:
    """The fit's model. It is an error if that model has no edges."""
    if not isinstance(fit, Fit):
        raise InputError(f"A network comes from the result of fit, not from a {type(fit).__name__}.")
    if not isinstance(fit.model, Pairwise):
        raise InputError(f"{fit.model!r} has no edges to show. Networks need ising, potts, ordinal, crf or kpairwise.")
    return fit.model


def is_signed(model: Pairwise) -> bool:
    """True if each edge is one coupling, and so has a sign. A Potts edge is a table, which has only a size."""
    return model.definition.places.edges.shape[1] == 1


def edge_names(model: Pairwise) -> list[str]:
    """Each edge's name, such as `a:b`."""
    sites = model.definition.site_names
    return [f"{sites[i]}:{sites[j]}" for i, j in model.pairs.tolist()]


def answer_shares(fit: Fit, standardised: bool | None) -> np.ndarray | None:
    """Each column's share of each state, [D, max q], by which edges are standardised. It is None unless they are."""
    if not standardised:
        return None
    frequencies = fit.frequencies
    if frequencies is None:
        raise InputError(
            "Standardising needs the columns' frequencies, and this fit holds none. Fit a table of ten rows or more, "
            "in memory."
        )
    return frequencies.shares


def scale_warnings(fit: Fit, standardised: bool | None) -> tuple[str, ...]:
    """A warning if some columns span twice as many steps as others, unless the user has set `standardised`."""
    model = pairwise(fit)
    sizes = np.array(model.sizes)
    if standardised is not None or sizes.max() - 1 < 2 * (sizes.min() - 1):
        return ()
    names = list(fit.coding)
    if is_signed(model):
        effect = "A coupling is per step, so columns with few levels look stronger than they are."
    else:
        effect = "A table's size grows with its cells, so columns with many levels look stronger than they are."
    finding = (
        f"The scales differ: {names[sizes.argmin()]!r} has {sizes.min()} levels, and {names[sizes.argmax()]!r} has "
        f"{sizes.max()}. {effect}"
    )
    return (Note(finding, Remedy("To compare them, use {}.", Keyword("standardised", True))),)


def edge_weights(model: Pairwise, theta: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    """The edges' weights […, E] at parameters […, P]: each coupling, or the size of each table.

    A table's size is twice the Frobenius norm of the doubly centred table. It does not depend on the gauge, and for two
    binary sites it is |coupling|.

    With the states' `shares`, the weights are standardised: a coupling is multiplied by its two columns' standard
    deviations. A table's size is then the standard deviation of its interaction for independent columns, which is the
    same thing for a coupling.
    """
    places = model.definition.places.edges
    tables = np.where(places >= 0, theta[..., places], 0)
    if is_signed(model):
        couplings = tables[..., 0, 0]
        return couplings if shares is None else couplings * _standard_deviations(shares)[model.pairs].prod(axis=1)
    if shares is not None:
        row_shares, column_shares = (shares[sites, -tables.shape[-1] :] for sites in model.pairs.T)
        return _interaction_deviations(tables, row_shares, column_shares)
    rows, columns = np.array(model.sizes)[model.pairs].T
    squares = (tables**2).sum((-2, -1)) + tables.sum((-2, -1)) ** 2 / (rows * columns)
    squares -= (tables.sum(-1) ** 2).sum(-1) / columns + (tables.sum(-2) ** 2).sum(-1) / rows
    return 2 * np.sqrt(squares.clip(0))


def weight_matrix(model: Pairwise, theta: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    """The `edge_weights` as a symmetric matrix, [D, D]."""
    matrix = np.zeros((len(model.sizes), len(model.sizes)))
    matrix[tuple(model.pairs.T)] = edge_weights(model, theta, shares)
    return matrix + matrix.T


def _standard_deviations(shares: np.ndarray) -> np.ndarray:
    """The standard deviation of each column's state, [D]."""
    states = np.arange(shares.shape[1])
    return np.sqrt((shares @ states**2 - (shares @ states) ** 2).clip(0))


def _interaction_deviations(tables: np.ndarray, row_shares: np.ndarray, column_shares: np.ndarray) -> np.ndarray:
    """The standard deviation of each table's entry less its row and column means, if the two sites are independent."""
    row_means = np.einsum("...ab,...b", tables, column_shares)
    column_means = np.einsum("...ab,...a", tables, row_shares)
    grand_mean = np.sum(row_means * row_shares, axis=-1)
    mean_square = np.einsum("...ab,...a,...b", tables**2, row_shares, column_shares)
    main_effects = np.sum(row_means**2 * row_shares + column_means**2 * column_shares, axis=-1)
    return np.sqrt((mean_square + grand_mean**2 - main_effects).clip(0))
