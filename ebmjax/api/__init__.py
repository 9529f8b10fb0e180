"""The work of `fit` and `load`: from a user's arguments or saved file to a model, a table and a procedure."""

from ..procedures.lasso.selection import Lasso
from ..procedures.nonlocal_sets import NonLocal
from ..procedures.sml.procedure import SML
from .fitting import fit

__all__ = ["SML", "Lasso", "NonLocal", "fit"]
