"""The kernels that move a Markov chain, and the choice among them. `base.py` describes the interface."""

from .base import Kernel, Target
from .choice import check_kernel, choose_kernel, sweep_time
from .gibbs import GIBBS, Gibbs, gibbs, gibbs_step
from .langevin import Langevin, langevin
from .metropolis import metropolis

__all__ = [
    "GIBBS",
    "Gibbs",
    "Kernel",
    "Langevin",
    "Target",
    "check_kernel",
    "choose_kernel",
    "gibbs",
    "gibbs_step",
    "langevin",
    "metropolis",
    "sweep_time",
]
