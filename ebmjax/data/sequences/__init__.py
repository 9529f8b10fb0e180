"""Turns sequences of labels, of any lengths, into a table of states with one coding for all its columns.

A wide table has a row for each sequence and a column for each step. A long table has a row for each step, with the
sequence's id and the step's time. The labels that the steps share are called symbols.
"""

from .building import build_sequences
from .cells import FittedReading, SequenceCells
from .long_tables import LongLayout, check_padded_size
from .reading import read_cells

__all__ = ["FittedReading", "LongLayout", "SequenceCells", "build_sequences", "check_padded_size", "read_cells"]
