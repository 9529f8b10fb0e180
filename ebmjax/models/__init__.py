"""`Model` and the built-in energies. To add a built-in model, see `BuiltIn` in builtin/base.py."""

from .builtin.base import BUILT_IN
from .builtin.boltzmann import Boltzmann as Boltzmann
from .builtin.boltzmann import ThreeSiteMachine as ThreeSiteMachine
from .builtin.categorical import Ordinal as Ordinal
from .builtin.categorical import Potts as Potts
from .builtin.ising import CRF as CRF
from .builtin.ising import Ising as Ising
from .builtin.k_pairwise import KPairwise as KPairwise
from .builtin.loglinear import LogLinear
from .builtin.rbm import RBM as RBM
from .model import Model

__all__ = ["LogLinear", "Model"]
__all__ += [model.__name__ for model in BUILT_IN.values()]
