"""The errors of a few contrasts R·θ̂, where the covariance of all of θ̂ is too large to form, or H is singular.

Both cases first find U = R·H⁻¹, [K, P]. The contrasts' covariance is U·J·Uᵀ, which is summed over the rows without
forming J. So this works only for a sandwich whose J comes from the rows.
"""

from functools import partial

import jax
import numpy as np

from ..engine.factor import sandwich
from ..engine.loops import HostLoop, Report, agreed_stride
from ..engine.solvers import conjugate
from ..runtime.precision import precision
from ..runtime.progress import Progress
from .fitted import FittedObjective
from .jackknife import jackknife_reference
from .reference import Reference
from .survey import table_meat

# A direction whose curvature is below minus this multiple of the least curvature shows a saddle point.
_SADDLE = 10


def solved_without_hessian(fitted: FittedObjective, matrix: np.ndarray) -> np.ndarray:
    """R·H⁻¹ by conjugate gradients, with NaN for a contrast that H does not determine.

    Each contrast takes some dozens of Hessian-vector products, where all of H takes one for each parameter.
    """
    dtype = fitted.dtype
    objective = fitted.objective
    solved = np.full(matrix.shape, np.nan, dtype)
    tolerance = 1e-5 if dtype == np.float64 else 3e-4
    min_curvature = fitted.scale.min_curvature(np.zeros(len(fitted.theta)), dtype)

    def report(number: int, state: conjugate.Conjugate) -> Report:
        return Report(f"errors of contrast {number + 1} of {len(matrix)}, step {state.steps}", number / len(matrix))

    stride = agreed_stride(objective.rows.mesh)
    with precision(dtype), Progress(fitted.progress) as display:
        preconditioner = fitted.preconditioner()
        advance = partial(conjugate.advance, objective, preconditioner, jax.device_put(fitted.working_theta))
        for number, contrast in enumerate(matrix.astype(dtype)):
            # Past this variance, the contrast's standard error would be that of a flat direction.
            most_variance = float(contrast**2 @ (1 / min_curvature))
            state = conjugate.start(preconditioner, objective.free, contrast, tolerance, most_variance)
            state = HostLoop(display).drive(advance, state, conjugate.MAX_STEPS, partial(report, number), stride)
            if state.converged:
                solved[number] = state.solution
    return solved


def is_on_a_ridge(fitted: FittedObjective) -> bool:
    """True if the Hessian has flat directions, and none of them curves downwards as at a saddle point."""
    flat = fitted.factor.flat
    curvatures = np.linalg.eigvalsh(flat.T @ np.asarray(fitted.over_free(fitted.hessian), float) @ flat)
    return bool(flat.size and curvatures[0] > -_SADDLE)


def solved_on_a_ridge(fitted: FittedObjective, matrix: np.ndarray) -> np.ndarray:
    """R·H⁻¹ for a singular H, with NaN for a contrast that changes along a flat direction."""
    free = fitted.free
    logit_scale = fitted.scale.logit_scale[free]
    flat = np.linalg.qr(fitted.factor.flat * logit_scale[:, None])[0]
    slopes = matrix[:, free] / logit_scale
    rounding = 1e-6 if fitted.dtype == np.float64 else 1e-3
    is_identified = np.linalg.norm(slopes @ flat, axis=1) <= rounding * np.linalg.norm(slopes, axis=1)
    solved = np.zeros(matrix.shape, fitted.dtype)
    solved[:, free] = fitted.factor.solve(matrix[:, free].T).T
    solved[~is_identified] = np.nan
    return solved


def contrast_errors(
    fitted: FittedObjective, matrix: np.ndarray, solved: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Reference]:
    """The contrasts' covariance U·J·Uᵀ, their working covariance R·Uᵀ and their reference, given U as `solved`.

    A contrast that has NaN in U has NaN in the covariance too.
    """
    fitted.check_unchanged()
    is_solved = np.isfinite(solved).all(axis=1)
    solved = np.where(is_solved[:, None], solved, 0)
    penalty_cov = sandwich(solved, fitted.penalty_meat)
    with fitted.computing("the contrasts' errors"):
        # A row's criterion at θ̂ + Uᵀt has the score U·∇m at t = 0.
        along = conjugate.Along(fitted.objective.m, jax.device_put(fitted.working_theta), solved)
        scored = (along, np.zeros(len(matrix), fitted.dtype), fitted.objective.rows, fitted.table)
        cov = table_meat(*scored, fitted.free_count) + penalty_cov
        reference = jackknife_reference(*scored, np.eye(len(matrix)), penalty_cov.diagonal(), fitted.free_count)
    cov[~is_solved] = np.nan
    cov[:, ~is_solved] = np.nan
    shrinkage = (solved * matrix) @ (2 * fitted.ridge) / np.sum(matrix**2, axis=1).clip(1e-300)
    working = matrix @ solved.T
    return cov, (working + working.T) / 2, reference._replace(shrinkage=shrinkage.clip(0, 1))
