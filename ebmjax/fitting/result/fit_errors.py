"""A fit's standard errors: its sandwich, less the errors that its diagnosis withholds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ...engine.sizes import check_contrasts_size, check_covariance_size
from ...engine.status import Status
from ...errors import listing, warn
from ...inference.contrasts import contrast_errors, is_on_a_ridge, solved_on_a_ridge, solved_without_hessian
from ...inference.known import Known, StandardErrors, blanked
from ...inference.meat import Meat, RowMeat
from ...inference.reference import Reference
from ...inference.sandwich import Sandwich
from ...limits import limits
from ..checks.diagnosis import Diagnosis, diagnose
from ..checks.fitted_problem import FittedProblem

# Conjugate gradients solve one contrast in about the time that this many columns of the Hessian take.
_COLUMNS_PER_CONTRAST = 500


class Debiasing(Protocol):
    """A second fit that starts from a lasso's estimate and has no lasso. It is run when its errors are first needed."""

    @property
    def ready(self) -> bool:
        """Whether the second fit's errors are known already, or are cheap."""

    @property
    def start(self) -> FittedProblem:
        """The problem without the lasso, at the lasso's estimate."""

    @property
    def meat(self) -> Meat:
        """A meat of the kind that the second fit's sandwich will have."""

    @property
    def result(self) -> tuple[Sandwich[FittedProblem], Diagnosis]:
        """The sandwich at the debiased estimate, and that estimate's diagnosis."""


@dataclass(frozen=True, eq=False)
class FitErrors(StandardErrors):
    """The errors of a fit that still has its rows. Nothing is computed until it is read.

    If the diagnosis was made without the Hessian, it is made again once the errors need the Hessian anyway. The fit's
    status cannot change by then, so a new fault raises a warning, and its errors are withheld.

    After a lasso, the errors are those of the `debiasing` fit. H and J are still the lasso's own, since its status and
    its information criteria rest on them.
    """

    sandwich: Sandwich[FittedProblem]
    diagnosis: Diagnosis
    debiasing: Debiasing | None = None

    @property
    def ready(self) -> bool:
        return (self.debiasing or self.sandwich).ready

    @property
    def meat(self) -> Meat:
        """The kind of J behind the errors, which describes them."""
        return (self.debiasing or self.sandwich).meat

    @property
    def hessian_size(self) -> int:
        """The size of the Hessian that the errors would need, or 0 if the diagnosis withholds them all."""
        if self.debiasing is not None:
            return len(self.debiasing.start.theta)
        fitted = self.sandwich.fitted
        return 0 if self.diagnosis.withheld[fitted.free].all() else len(fitted.theta)

    @property
    def is_debiased(self) -> bool:
        return self.debiasing is not None

    @property
    def shift(self) -> Any:
        if self.debiasing is None:
            return 0.0
        sandwich, _ = self.debiasing.result
        return sandwich.fitted.theta - self.debiasing.start.theta

    @cached_property
    def cov(self) -> np.ndarray:
        check_covariance_size(len(self._source[0].fitted.theta))
        cov = self._covariance.cov  # before `_unknown`, which then reads the variances off its diagonal
        return blanked(cov, self._unknown)

    @cached_property
    def variances(self) -> np.ndarray:
        variances = self._covariance.variances
        return np.where(self._unknown, np.nan, variances)

    @property
    def working(self) -> np.ndarray:
        return self._covariance.working

    @property
    def reference(self) -> Reference:
        if not (self.variances > 0).any():
            return Reference.normal(len(self.variances))
        return self._covariance.reference

    def hessian_or_meat(self, name: str) -> np.ndarray | None:
        return getattr(self.sandwich, name) if self.sandwich.linear is None else None

    def influences(self, cluster_of_row: np.ndarray, clusters: int) -> np.ndarray:
        """The sandwich's `influences`, with NaN for the estimates whose errors the diagnosis withholds."""
        sandwich, _ = self._source
        influences = sandwich.influences(cluster_of_row, clusters)
        influences[sandwich.depends_on(self._withheld)] = np.nan
        return influences

    def of_contrasts(self, matrix: np.ndarray) -> Known:
        """The errors of `matrix` times the estimates, without forming H if there are only a few contrasts.

        If H is singular, a contrast that is the same at all the equally good estimates still gets an error.
        """
        sandwich, diagnosis = self._source
        if type(sandwich.meat) is not RowMeat:
            return super().of_contrasts(matrix)
        fitted = sandwich.fitted
        size = len(fitted.theta)
        of_theta = matrix if sandwich.linear is None else matrix @ sandwich.linear
        unknown = np.asarray(of_theta[:, diagnosis.withheld].any(axis=1))
        is_singular = diagnosis.status == Status.SINGULAR and diagnosis.covers_hessian
        is_hessian_quicker = size <= limits().covariance_parameters and size < _COLUMNS_PER_CONTRAST * len(matrix)
        if unknown.any() and is_singular and sandwich.linear is None and is_on_a_ridge(fitted):
            solved = solved_on_a_ridge(fitted, of_theta)
        elif sandwich.ready or is_hessian_quicker:
            return super().of_contrasts(matrix)
        else:
            fitted.check_unchanged()
            check_contrasts_size(size, len(matrix), np.dtype(fitted.dtype))
            solved = solved_without_hessian(fitted, np.where(unknown[:, None], 0, of_theta))
            solved[unknown] = np.nan
        cov, working, reference = contrast_errors(fitted, of_theta, solved)
        return Known(sandwich.inflation * cov, working, reference, matrix @ self.shift if self.is_debiased else None)

    def checked(self) -> "FitErrors":
        """A copy of these errors, whose diagnosis is made again with the Hessian."""
        return replace(self, diagnosis=diagnose(self.sandwich.fitted, form_hessian=True))

    @property
    def _source(self) -> tuple[Sandwich[FittedProblem], Diagnosis]:
        """The sandwich and the diagnosis of the estimate that the errors belong to."""
        return (self.sandwich, self.diagnosis) if self.debiasing is None else self.debiasing.result

    @cached_property
    def _withheld(self) -> np.ndarray:
        """A mask of the sandwich's parameters that get no error, once the Hessian and the meat have been checked."""
        sandwich, diagnosis = self._source
        free = sandwich.fitted.free
        withheld = diagnosis.withheld
        if not diagnosis.covers_hessian and not withheld[free].all():
            late = diagnose(sandwich.fitted, form_hessian=True)
            if (late.withheld & ~withheld).any():
                warn(" ".join(["The Hessian, now formed, shows a fault that the fit's status does not.", *late.notes]))
            withheld = withheld | late.withheld
        return withheld if withheld[free].all() or sandwich.meat.is_usable() else free

    @cached_property
    def _covariance(self) -> Sandwich[FittedProblem] | Known:
        """The sandwich, unless every error is withheld. H and J are then never formed, and might not be finite."""
        sandwich, _ = self._source
        if self._withheld[sandwich.fitted.free].all():
            return Known.withheld(sandwich.depends_on(self._withheld))
        return sandwich

    @cached_property
    def _unknown(self) -> np.ndarray:
        """A mask of the result's estimates that get no error: those withheld, and those that J gives no variance."""
        sandwich, _ = self._source
        if self._covariance is not sandwich:
            return sandwich.depends_on(self._withheld)
        unvarying = sandwich.unvarying & ~self._withheld
        if unvarying.any():
            warn(sandwich.meat.no_variation.format(listing(np.array(sandwich.fitted.model.names)[unvarying])))
        return sandwich.depends_on(self._withheld | unvarying)


@dataclass(frozen=True, eq=False)
class ConvertedErrors(StandardErrors):
    """A fit's errors in another parametrisation. `convert` is linear, and acts on the first axis of an array."""

    source: StandardErrors
    convert: Callable[[np.ndarray], np.ndarray]

    @property
    def ready(self) -> bool:
        return self.source.ready

    @property
    def is_debiased(self) -> bool:
        return self.source.is_debiased

    @property
    def shift(self) -> Any:
        return self.convert(self.source.shift) if self.is_debiased else 0.0

    @cached_property
    def cov(self) -> np.ndarray:
        return self.convert(self.convert(self.source.cov).T)

    @cached_property
    def working(self) -> np.ndarray:
        return self.convert(self.convert(self.source.working).T)

    @cached_property
    def reference(self) -> Reference:
        variances = self.source.variances
        return self.source.reference.of_combinations(self.convert(np.eye(len(variances))), variances)
