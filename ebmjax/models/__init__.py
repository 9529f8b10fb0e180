"""`Model` and the built-in energies."""

from .boltzmann import Boltzmann, ThreeSiteMachine
from .builtin import BuiltIn
from .categorical import Ordinal, Potts
from .ising import CRF, Ising, KPairwise
from .loglinear import LogLinear
from .model import Model
from .rbm import RBM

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
