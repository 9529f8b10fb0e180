"""`Model` and the built-in energies."""

from .builtin import BuiltIn
from .ising import Ising, IsingParams
from .model import Model

__all__ = ["Ising", "IsingParams", "Model"]

BUILT_IN: dict[str, type[BuiltIn]] = {model.kind: model for model in [Ising]}
