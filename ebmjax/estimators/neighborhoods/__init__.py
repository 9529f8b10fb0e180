"""Neighborhoods: for each component c, the set N_c(x) of states against which x is compared.

The sum `a + b` of two neighborhoods has the components of both.
"""

from .base import Neighborhood as Neighborhood
from .chained import chains
from .given import custom, sets
from .listed import blocks, hamming_ball, pairs, transpositions
from .single import flips, sites
from .summed import everything

__all__ = [
    "blocks",
    "chains",
    "custom",
    "everything",
    "flips",
    "hamming_ball",
    "pairs",
    "sets",
    "sites",
    "transpositions",
]
