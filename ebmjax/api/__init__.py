"""`fit` and `load`, which turn a user's arguments or file into a model, a table and a procedure."""

from ..procedures.lasso.selection import Lasso
from ..procedures.nonlocal_sets import NonLocal
from ..procedures.sml.procedure import SML
from .fitting import fit

__all__ = ["SML", "Lasso", "NonLocal", "fit"]
