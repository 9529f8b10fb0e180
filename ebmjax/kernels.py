"""The kernels that move Markov chains, for the argument `kernel`, and the classes with which to write your own."""

from .sampling.kernels import Kernel, Target, gibbs, langevin, metropolis

__all__ = ["Kernel", "Target", "gibbs", "langevin", "metropolis"]
