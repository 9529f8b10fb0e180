"""The result of `asymptotics`."""

import numpy as np

from ...errors import printable
from ...results.estimates import Result


class Asymptotics(Result):
    """An estimator's limit, with √N·(θ̂ − θ∞) → Normal(0, Σ). Vectors and matrices are in the order of `names`.

    Attributes:
        theta, bias: θ∞, and θ∞ minus the true parameters.
        H, J, sigma, log_det: E[∇²m], E[∇m ∇mᵀ], Σ = H⁻¹JH⁻¹ and log det Σ, all at θ∞.
        status: `ok`; `inconsistent` if θ∞ is not the true parameters, here or nearby; `singular`; or, if θ∞ was not
            found, `unbounded`, `max_steps` or `stalled`. After `singular`, Σ is NaN for the parameters concerned and
            `log_det` is infinite. Draws that leave its error infinite count as `singular` too. `unmixed` says that the
            draws are not the model's, so no figure can be trusted.
        null: orthonormal columns [P, K] that span the directions in which H is singular.
        exact: whether H and J are sums over all the states.
        method: `exact`, or what stood in for the states: `independent draws`, `given draws`, or a kernel's,
            such as `Gibbs draws`.
        theta_error, sigma_error, log_det_error: Monte Carlo errors, in root mean square. They are 0 if `exact`,
            and otherwise NaN unless `log_det` is finite.
        notes: an explanation of any status other than `ok`.
    """

    label: str
    names: tuple[str, ...]
    theta: np.ndarray
    bias: np.ndarray
    H: np.ndarray
    J: np.ndarray
    sigma: np.ndarray
    log_det: float
    status: str
    null: np.ndarray
    exact: bool
    method: str
    theta_error: np.ndarray
    sigma_error: np.ndarray
    log_det_error: float
    notes: tuple[str, ...]
    _free: np.ndarray  # a mask of the parameters that are estimated
    _replicates: np.ndarray  # for each group left out, the free parameters' log variances and then log det Σ

    def __repr__(self) -> str:
        error = "" if self.exact else f" ± {self.log_det_error:.2g}"
        return f"<Asymptotics of {printable(self.label)}: {self.status}, log det Σ = {self.log_det:.6f}{error}>"
