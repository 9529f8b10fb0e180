"""Tables to integer states, the example table, and the saved-file container. Nothing here imports JAX."""

from .coding import Coding
from .example import rochdale
from .files import read_table

__all__ = ["Coding", "read_table", "rochdale"]
