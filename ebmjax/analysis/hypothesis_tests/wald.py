"""Wald's test of a linear hypothesis R·θ = value."""

import math
from typing import Any

import numpy as np

from ...errors import InputError, listing
from ...fitting import Estimates
from ...models.offsets import linear_map
from ...pandas_labels import has_labels, in_order, is_pandas, without_labels
from .contrasts import caveats, check_estimates, contrast_errors, contrast_matrix, contrast_name
from .joint import HypothesisTest, joint_test

# A row of R, scaled to length 1, follows from the others if it is this close to their span.
_REDUNDANT_DISTANCE = 1e-9


def wald(fit: Estimates, hypothesis: Any, value: Any = 0) -> HypothesisTest:
    """Test that R·θ = `value`, by (Rθ̂ − value)ᵀ(R·cov·Rᵀ)⁻¹(Rθ̂ − value), on as many `df` as the rank of R.

    With under ten degrees of freedom for each restriction, the covariance is too noisy to invert. Rao and Scott's
    statistic then takes the place of Wald's, and a note says so.

    `hypothesis` gives the rows of R: a parameter's name, a whole leaf's name such as `couplings`, a mapping from names
    to coefficients, a list of any of those, or the matrix itself. A Series, or a DataFrame's columns, are matched to
    the parameters by name. For a nonlinear hypothesis, test the result of `delta`.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", ebm.rochdale(), counts="count")
    >>> ebm.wald(fit, "couplings").df, round(ebm.wald(fit, {"EconActive:Child": 1, "EconActive:Asian": -1}).p, 2)
    (28, 0.23)
    """
    check_estimates(fit, "wald")
    matrix = contrast_matrix(fit, hypothesis)
    value = _values_in_order(fit, hypothesis, matrix, value)
    is_numeric = np.asarray(value).dtype.kind in "iuf"
    if np.size(value) not in (1, len(matrix)) or not is_numeric or not np.isfinite(value).all():
        raise InputError(f"value must be one finite number, or one for each of the {len(matrix)} restrictions.")
    differences = linear_map(matrix, fit.theta + fit.errors.shift) - np.ravel(value)
    if not np.isfinite(differences).all() and np.isinf(fit.theta).any():
        raise InputError("The hypothesis involves a parameter that is fixed at infinity. Test the others alone.")
    independent = _independent_rows(matrix, differences)
    errors = contrast_errors(fit, matrix[independent])
    rows_without_errors = matrix[independent[np.isnan(errors.variances)]]
    if rows_without_errors.any():
        names = listing(fit.names[place] for place in np.flatnonzero(rows_without_errors.any(axis=0)))
        raise InputError(f"{names} cannot be tested, having no standard error. See the fit's notes.")
    test = joint_test(differences[independent], errors)
    if math.isnan(test.p):
        raise InputError(
            f"These {len(independent)} restrictions have a singular covariance: some involve fixed parameters alone, "
            "or follow from the others. Test fewer at once."
        )
    return test._replace(notes=(*caveats(fit), *test.notes))


def _values_in_order(fit: Estimates, hypothesis: Any, matrix: np.ndarray, value: Any) -> Any:
    """Match a Series of values to R's rows, by the hypothesis's row labels or else by the contrasts' names."""
    if not is_pandas(value) or value.ndim == 2:
        return without_labels(value, "value")
    if is_pandas(hypothesis) and hypothesis.ndim == 2 and has_labels(hypothesis.index):
        return in_order(value, list(map(str, hypothesis.index)), "value")
    return in_order(value, [contrast_name(fit, row) for row in matrix], "value")


def _independent_rows(matrix: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """The numbers of linearly independent rows that span R. The other rows' `differences` must follow from theirs."""
    from scipy.linalg import qr

    used_columns = matrix[:, matrix.any(axis=0)]
    triangle, order = qr(used_columns.T / np.linalg.norm(matrix, axis=1), mode="r", pivoting=True)
    independent = order[: np.sum(abs(triangle.diagonal()) > _REDUNDANT_DISTANCE)]
    if len(independent) < len(matrix):
        implied = used_columns @ np.linalg.lstsq(used_columns[independent], differences[independent])[0]
        if not np.allclose(implied, differences, atol=1e-8):
            raise InputError("The restrictions contradict each other. Check value.")
    return independent
