"""The solvers, one in each file.

The smooth solvers derive from `base.Solver`, whose module says how to add one. `proximal.py` and `proximal_newton.py`
solve a lasso. `conjugate.py` solves a linear system in the Hessian.
"""

from .base import Solver
from .lbfgs import LBFGS
from .newton import Newton

# The solvers that a user can choose, by `fit(…, optimizer=name)`.
NAMED_SOLVERS: dict[str, type[Solver]] = {solver.name: solver for solver in (Newton, LBFGS)}
