"""Reading tables and alignments from files, and writing results to them. Nothing here imports JAX."""

from .alignments import Alignment, read_alignment
from .files import read_table
from .streams import stream

__all__ = ["Alignment", "read_alignment", "read_table", "stream"]
