"""Which components of a row count, when only some of its sites may be predicted."""

import numpy as np

from .neighborhoods.base import Neighborhood, Union
from .neighborhoods.listed import Blocks
from .neighborhoods.single import SiteChanges


def used_components(neighborhood: Neighborhood, sizes: tuple[int, ...], used_sites: np.ndarray) -> np.ndarray | None:
    """A mask [N, C] of the components that change only `used_sites` [N, D], or None if their sites are not known."""
    if isinstance(neighborhood, SiteChanges):
        return used_sites[:, neighborhood.shifts(sizes)[0]]
    if isinstance(neighborhood, Blocks):
        return np.column_stack([used_sites[:, list(sites)].all(axis=1) for sites, _ in neighborhood.moves(sizes)])
    if isinstance(neighborhood, Union):
        first = used_components(neighborhood.first, sizes, used_sites)
        second = used_components(neighborhood.second, sizes, used_sites)
        return None if first is None or second is None else np.hstack([first, second])
    return None
