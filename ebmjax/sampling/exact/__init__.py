"""Exact answers to a query, by enumeration or by variable elimination, and the choice between the two."""

from .base import ExactSums
from .by_elimination import EliminatedSums, PlannedGraph
from .by_enumeration import EnumeratedSums
from .choice import eliminated_sums, exact_sums

__all__ = ["EliminatedSums", "EnumeratedSums", "ExactSums", "PlannedGraph", "eliminated_sums", "exact_sums"]
