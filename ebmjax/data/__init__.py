"""Columns of labels as tables of integer states, and the example table. Nothing here imports JAX."""

from .coding import Coding
from .example import rochdale

__all__ = ["Coding", "rochdale"]
