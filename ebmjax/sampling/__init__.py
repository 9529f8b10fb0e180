"""Exact draws, Markov chains, tempering and the log partition function."""

from .approximation import Approximation
from .draws import marginals, most_probable, sample
from .kernels import gibbs_step
from .partition import entropy, log_partition
from .tempering import Tempered, temper

__all__ = [
    "Approximation",
    "Tempered",
    "entropy",
    "gibbs_step",
    "log_partition",
    "marginals",
    "most_probable",
    "sample",
    "temper",
]
