"""The kernels that move a Markov chain, and the choice among them. `base.py` describes the interface."""

from .base import Kernel, Target
from .choice import check_kernel, choose_kernel, sweep_time
from .frozen import keeps_to_a_constraint
from .gibbs import GIBBS, Gibbs, gibbs, gibbs_step
from .langevin import Langevin, langevin
from .metropolis import metropolis
from .one_hot import WithOneHotMoves, with_one_hot_moves

__all__ = [
    "GIBBS",
    "Gibbs",
    "Kernel",
    "Langevin",
    "Target",
    "WithOneHotMoves",
    "check_kernel",
    "choose_kernel",
    "gibbs",
    "gibbs_step",
    "keeps_to_a_constraint",
    "langevin",
    "metropolis",
    "sweep_time",
    "with_one_hot_moves",
]
