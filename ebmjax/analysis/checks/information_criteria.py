"""AIC and BIC for a composite likelihood."""

import math
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...estimators import transfers
from ...fitting import Fit
from ...models.offsets import finite
from ...runtime.progress import with_progress


class InformationCriteria(NamedTuple):
    """The summed composite `log_likelihood` ℓ, the effective number of parameters `df`, and `aic` and `bic`."""

    log_likelihood: float
    df: float
    aic: float
    bic: float


@with_progress
def information_criteria(fit: Fit) -> InformationCriteria:
    """−2ℓ + 2·df (Varin and Vidoni) and −2ℓ + log(n)·df (Gao and Song), with df = tr(−H⁻¹J).

    They compare models that were fitted to the same rows by the same estimator, whose transfer must be the logarithm.
    Under `pl` an edge is in two conditionals, so it counts about twice. Where the errors come from neighboring sites,
    as for one image, n counts the sites, less those that are missing, skipped or forced to their states.
    """
    if not isinstance(fit, Fit) or fit.estimator is None or getattr(fit.estimator, "transfer", None) != transfers.LOG:
        raise InputError("Information criteria need a fit by a composite likelihood: pl, ml, composite or contrastive.")
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so it has no information criteria. See its notes.")
    log_likelihood = float(_penalty(fit) - fit.objective)
    is_estimated = ~fit.fixed & ~fit.left_out
    block = np.ix_(is_estimated, is_estimated)
    components = fit.estimator.neighborhood.count(fit.model.sizes)
    df = float(np.trace(np.linalg.solve(-fit.H[block], fit.J[block])) * components)
    n = fit.n * len(fit.coding) - fit.unused_sites if "errors" in fit.settings else fit.n
    return InformationCriteria(log_likelihood, df, 2 * df - 2 * log_likelihood, math.log(n) * df - 2 * log_likelihood)


def _penalty(fit: Fit) -> float:
    """The ridge and group lasso penalties at the estimate, which the fit's `objective` includes."""
    groups = fit.model.definition.lasso_groups()
    squares = finite(fit.theta) ** 2
    norms = np.sqrt(np.bincount(groups, squares * (fit.l1 > 0)))[groups]
    return fit.l2 @ squares + fit.l1 @ (squares / np.where(norms > 0, norms, 1))
