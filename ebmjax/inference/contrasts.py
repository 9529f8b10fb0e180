"""The covariance of a few linear combinations of a fit's parameters, where that of all is too large or has gaps."""

from functools import partial

import jax
import numpy as np

from ..engine.factor import Factor
from ..engine.loops import HostLoop, Report, agreed_stride
from ..engine.objective import Objective
from ..engine.solvers import conjugate
from ..fitting.problem import Problem
from ..runtime.precision import precision
from ..runtime.progress import Progress
from .jackknife import jackknife_reference
from .survey import table_meat


def solved_without_hessian(problem: Problem, objective: Objective, theta: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """matrix·H⁻¹ by conjugate gradients, with NaN for a contrast that H does not determine."""
    found = np.full(matrix.shape, np.nan, problem.dtype)
    tolerance = 1e-5 if problem.dtype == np.float64 else 3e-4
    min_curvature = problem.scale.min_curvature(np.zeros(len(theta)), problem.dtype)

    def report(k: int, state: conjugate.Conjugate) -> Report:
        return Report(f"errors of contrast {k + 1} of {len(matrix)}, step {state.steps}", k / len(matrix))

    stride = agreed_stride(problem.mesh)
    with precision(problem.dtype), Progress(None) as display:
        basis = problem.basis(theta)
        advance = partial(conjugate.advance, objective, basis, jax.device_put(problem.cast(theta)))
        for k, contrast in enumerate(problem.cast(matrix)):
            # Past this, the contrast's standard error would be that of a flat direction.
            most = float(contrast**2 @ (1 / min_curvature))
            state = conjugate.start(basis, objective.free, contrast, tolerance, most)
            state = HostLoop(display).drive(advance, state, conjugate.MAX_STEPS, partial(report, k), stride)
            if state.converged:
                found[k] = state.solution
    return found


def solved_beside_flat_directions(problem: Problem, bread: Factor, matrix: np.ndarray) -> np.ndarray:
    """matrix·H⁻¹ for a singular H, with NaN for a contrast that changes along a flat direction."""
    free, unit = problem.free, problem.scale.logit_scale[problem.free]
    flat = np.linalg.qr(bread.flat * unit[:, None])[0]
    slopes = matrix[:, free] / unit
    rounding = 1e-6 if problem.dtype == np.float64 else 1e-3
    is_identified = np.linalg.norm(slopes @ flat, axis=1) <= rounding * np.linalg.norm(slopes, axis=1)
    found = np.zeros(matrix.shape, problem.dtype)
    found[:, free] = bread.solve(matrix[:, free].T).T
    found[~is_identified] = np.nan
    return found


def contrast_matrices(
    problem: Problem,
    objective: Objective,
    theta: np.ndarray,
    matrix: np.ndarray,
    found: np.ndarray,
    penalty_meat: np.ndarray,
) -> dict[str, np.ndarray]:
    """The covariance UJUᵀ, the working one matrix·Uᵀ, and the reference, as `Stored` takes them.

    U = matrix·H⁻¹ is `found`. A contrast that has NaN there has it in the covariance too.
    """
    solved = np.isfinite(found).all(axis=1)
    found = np.where(solved[:, None], found, 0)
    with precision(problem.dtype):
        along = conjugate.Along(objective.m, jax.device_put(problem.cast(theta)), found)
        zeros = np.zeros(len(matrix), problem.dtype)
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
