"""Tables to integer states, the example table, and the saved-file container. Nothing here imports JAX."""

from .alignments import Alignment, read_alignment
from .coding import Coding
from .example import rochdale
from .files import read_table
from .streams import stream

__all__ = ["Alignment", "Coding", "read_alignment", "read_table", "rochdale", "stream"]
