"""The covariance of a few linear combinations of a fit's parameters, for a model whose H is too large to form."""

import jax
import numpy as np

from ..engine import conjugate
from ..engine.objective import Objective
from ..engine.precision import precision
from ..engine.progress import Progress
from .jackknife import jackknife_reference
from .problem import Problem
from .survey import table_meat


def contrast_matrices(
    problem: Problem, objective: Objective, theta: np.ndarray, matrix: np.ndarray, penalty_meat: np.ndarray
) -> dict[str, np.ndarray]:
    """The covariance UᵀJU for U = H⁻¹·matrixᵀ, the working one matrix·U, and the reference, as `Stored` takes them.

    The covariance is NaN for a contrast that H does not determine.
    """
    with precision(problem.dtype), Progress(None) as display:
        basis, point, found = (
            problem.basis(theta),
            jax.device_put(problem.cast(theta)),
            np.zeros_like(matrix, problem.dtype),
        )
        tol, solved = (1e-5 if problem.dtype == np.float64 else 3e-4) ** 2, np.zeros(len(matrix), bool)
        min_curvature = problem.scale.min_curvature(np.zeros(len(theta)), problem.dtype)
        for k, contrast in enumerate(problem.cast(matrix)):
            state = conjugate.start(basis, objective.free, contrast)
            first, gained = float(state.size), 0.0
            # Past this, the contrast's standard error would be that of a flat direction.
            most = float(contrast**2 @ (1 / min_curvature))
            for step in range(conjugate.MAX_STEPS):
                if float(state.size) <= tol * first:
                    found[k], solved[k] = state.solution, True
                    break
                display.update(f"errors of contrast {k + 1} of {len(matrix)}, step {step}", k / len(matrix))
                state = conjugate.advance(objective, basis, point, state)
                if not (float(state.gain) > 0 and (gained := gained + float(state.gain)) < most):
                    break
        along, zeros = conjugate.Along(objective.m, point, found), np.zeros(len(matrix), problem.dtype)
        scored = (along, zeros, objective.rows, problem.table)
        size = int(problem.free.sum())
        penalty_cov = found * penalty_meat @ found.T
        cov = table_meat(*scored, size) + penalty_cov
        reference = jackknife_reference(*scored, np.eye(len(matrix)), penalty_cov.diagonal(), size)
    cov[~solved] = cov[:, ~solved] = np.nan
    shrinkage = (found * matrix) @ (2 * problem.ridge) / np.sum(matrix**2, axis=1).clip(1e-300)
    reference = reference._replace(shrinkage=shrinkage.clip(0, 1))
    working = matrix @ found.T
    return {"cov": cov, "working": (working + working.T) / 2, **reference._asdict()}
