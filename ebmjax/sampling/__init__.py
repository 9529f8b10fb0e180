"""Exact draws, Gibbs sampling and the log partition function."""

from .draws import marginals, most_probable, sample
from .gibbs import gibbs_step
from .partition import Approximation, entropy, log_partition

__all__ = ["Approximation", "entropy", "gibbs_step", "log_partition", "marginals", "most_probable", "sample"]
