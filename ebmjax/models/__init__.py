"""`Model` and the built-in energies."""

from .builtin.base import BuiltIn
from .builtin.boltzmann import Boltzmann, ThreeSiteMachine
from .builtin.categorical import Ordinal, Potts
from .builtin.ising import CRF, Ising, KPairwise
from .builtin.loglinear import LogLinear
from .builtin.rbm import RBM
from .model import Model

__all__ = [
    "CRF",
    "RBM",
    "Boltzmann",
    "Ising",
    "KPairwise",
    "LogLinear",
    "Model",
    "Ordinal",
    "Potts",
    "ThreeSiteMachine",
]

_KINDS: list[type[BuiltIn]] = [Ising, Potts, Ordinal, CRF, RBM, Boltzmann, KPairwise, ThreeSiteMachine]
BUILT_IN = {model.kind: model for model in _KINDS}
