"""H, J and the covariance of a fit, each computed on first use."""

from functools import cached_property
from typing import Any

import numpy as np

from ..engine.factor import Factor, Matrix, stays_on_device, where_stored
from ..engine.minimise import Minimum
from ..engine.objective import Objective, objective_hessian
from ..engine.scores import device_meat, summed_scores
from ..engine.sizes import check_covariance_size, hessian_is_affordable
from ..engine.status import Status
from ..errors import InputError, listing, warn
from ..fitting.diagnosis import Verdict, diagnose
from ..fitting.problem import Problem
from ..limits import limits
from ..models.energy import check_callbacks
from ..notes import Topic, about
from ..runtime.precision import precision
from .contrasts import contrast_matrices, solved_beside_flat_directions, solved_without_hessian
from .jackknife import jackknife_reference
from .penalty_meat import penalty_meat
from .reference import Reference
from .survey import small_sample_factor, summing, table_meat
from .unidentified import idle_directions, local_neighborhood

# A variance under this fraction of H⁻¹ is what rounding and the solver's tolerance leave of a J of zero.
_NO_VARIATION = {"float64": 1e-9, "float32": 1e-5}
_SADDLE = 10  # times the least curvature, downwards


@where_stored
def restricted(matrix: Matrix, places: np.ndarray) -> Matrix:
    return matrix[places[:, None], places]


@where_stored
def diagonal_if_finite(matrix: Matrix) -> Matrix:
    xp = matrix.__array_namespace__()
    return xp.where(xp.isfinite(matrix).all(), matrix.diagonal(), np.nan)


@where_stored
def _plus_diagonal(matrix: Matrix, diagonal: np.ndarray) -> Matrix:
    return matrix + matrix.__array_namespace__().diag(diagonal)


@where_stored
def _scaled(matrix: Matrix, factor: float) -> Matrix:
    return matrix * factor


@where_stored
def _embedded(matrix: Matrix, free: np.ndarray) -> Matrix:
    """A matrix over the free parameters as one over all, with zeros for the others."""
    places = (free.cumsum() - 1).clip(0)
    return matrix[places[:, None], places] * (free & free[:, None])


def blanked(cov: np.ndarray, unknown: Any) -> np.ndarray:
    return np.where(unknown | unknown[:, None], np.nan, cov)


class Uncertainty:
    """Where a result's matrices come from. `ready` says that they are known or cheap."""

    ready: bool
    lacks_reference = False  # whether it comes from a file that has errors, but not their distribution
    # What a summary calls errors that do not come from the rows, and what they assume.
    errors_from: str | None = None
    note = ""
    # After a lasso the covariance is that of a debiased estimate, which is the result's own estimate plus the shift.
    is_debiased = False
    shift: Any = 0.0
    H: Any
    J: Any
    cov: Any

    @property
    def hessian_size(self) -> int:
        """The size of the Hessian that the errors are to come from, or 0 if none would give any."""
        return 0

    @property
    def has_hessian(self) -> bool:
        """Whether there are an H and a J beside the covariance."""
        return "H" in vars(self) or hasattr(type(self), "H")

    @property
    def variances(self) -> np.ndarray:
        return self.cov.diagonal()

    @property
    def reference(self) -> Reference:
        """The distribution of each estimate over its standard error."""
        return Reference.normal(len(self.variances))

    @property
    def working(self) -> np.ndarray:
        """A steady guess at the covariance, up to a factor, which weighs a joint test's terms. It is H⁻¹ if known."""
        return np.diag(np.nan_to_num(self.variances))

    def of_parameters(self, places: np.ndarray) -> "Stored":
        """The uncertainty of θ̂[places]."""
        block = np.ix_(places, places)
        reference = {name: values[places] for name, values in self.reference._asdict().items()}
        stored = Stored({"cov": self.cov[block], "working": self.working[block], **reference})
        return stored.shifted(self.shift[places]) if self.is_debiased else stored

    def of_contrasts(self, matrix: np.ndarray) -> "Stored":
        """The uncertainty of matrix·θ̂. Rows that involve a parameter without a standard error get NaN."""
        used = np.flatnonzero(matrix.any(axis=0))
        matrix = matrix[:, used]
        terms = self.of_parameters(used)
        unknown = matrix[:, np.isnan(terms.variances)].any(axis=1)
        stored = Stored(
            {
                "cov": blanked(matrix @ np.nan_to_num(terms.cov) @ matrix.T, unknown),
                "working": matrix @ terms.working @ matrix.T,
                **terms.reference.of_combinations(matrix, terms.variances)._asdict(),
            }
        )
        return stored.shifted(matrix @ terms.shift) if self.is_debiased else stored

    def penalty_noise(self, rng: np.random.Generator, count: int) -> Any:
        """Draws [count, P] with the part of the covariance that is the penalty's, which no resample of rows shows."""
        return 0.0

    def influences(self, unit: np.ndarray, count: int) -> np.ndarray:
        """What each of `count` units adds to θ̂, [P, count], given the unit of each of the table's rows."""
        raise NotImplementedError

    def late_verdict(self) -> Verdict | None:
        """Form the Hessian, if the fit's status did not cover it, and judge by that."""
        return None

    def __getattr__(self, name: str) -> Any:
        if name in ("H", "J") and not hasattr(type(self), name):
            raise InputError("This estimate is a linear map of another's, so it has a covariance but no H or J.")
        raise AttributeError(name)

    def matrices(self) -> dict[str, np.ndarray]:
        """The arrays that a file keeps. The working covariance is among them unless it follows from H."""
        names = ["cov", "H", "J"] if self.has_hessian else ["cov", "working"]
        if self.is_debiased:
            names += ["working", "shift"]
        reference = {} if self.lacks_reference else self.reference._asdict()
        return {name: getattr(self, name) for name in names} | reference

    def __reduce__(self) -> Any:
        """A copy holds the matrices, since the data's device arrays would not keep their precision."""
        return Stored, (self.matrices() if self.ready else {},)


class Stored(Uncertainty):
    """Matrices from a file, which may hold only the covariance, or none."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.ready = "cov" in arrays
        self._arrays = arrays
        self.lacks_reference = self.ready and not all(name in arrays for name in Reference._fields)
        self.is_debiased = "shift" in arrays
        vars(self).update({name: arrays[name] for name in ("H", "J", "cov", "shift") if name in arrays})

    def __getattr__(self, name: str) -> Any:
        if name in ("H", "J", "cov") and not self.ready:
            raise InputError("This fit was saved without its covariance. Refit, and use save(path, covariance=True).")
        return super().__getattr__(name)

    @property
    def reference(self) -> Reference:
        """It is the normal distribution for a file that holds no other."""
        if self.ready and not self.lacks_reference:
            return Reference(*(self._arrays[name] for name in Reference._fields))
        return super().reference

    @cached_property
    def working(self) -> np.ndarray:
        if "working" in self._arrays:
            return self._arrays["working"]
        if "H" not in self._arrays:
            return super().working
        known = np.ix_(self.variances > 0, self.variances > 0)
        inverse = np.zeros(self.H.shape)
        inverse[known] = np.linalg.inv(-self.H[known])
        return inverse

    def shifted(self, shift: np.ndarray) -> "Stored":
        """The same covariance, for the debiased estimates that lie this far from a lasso's."""
        return Stored({**self._arrays, "shift": shift})

    def without(self, unknown: np.ndarray) -> "Stored":
        """With no standard error for the estimates of this mask."""
        return Stored({**self._arrays, "cov": blanked(self.cov, unknown)})


class Sandwich(Uncertainty):
    """Matrices from the data. Call the constructor, then `judge` or `accept`, in the fit's precision scope.

    `count` is the number of components C, and `inflation` multiplies the covariance.

    The paper's H and J are means over the n rows, of an m that is a mean over the components. Here `_hessian` is the
    minimised objective's, −nC·H, and `_meat` is nC²·J. Their sandwich is Σ/n, the covariance of the estimate itself.
    """

    no_spread = (
        "No standard error for {}: every row or cluster gives the same estimate, so the table shows nothing of how it "
        "would vary. Add rows that differ, or check that the clusters and strata are not formed from the answers."
    )

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        solution: Minimum,
        count: int,
        empty_means_unbounded: bool,
        inflation: float = 1,
    ) -> None:
        self.problem = problem
        self._objective = objective
        self.solution = solution
        self._count = count
        self._empty_means_unbounded = empty_means_unbounded
        self._inflation = inflation
        self._hessian_checked = False  # whether the verdict covers the Hessian's flat directions
        self.affordable = hessian_is_affordable(problem.model.size, lambda: problem.work(objective)[1])
        self._on_device = problem.mesh is None and stays_on_device(problem.model.size)

    @property
    def objective(self) -> Objective:
        """The fit's objective. Errors come from it when they are first read, so its callbacks must not have changed."""
        check_callbacks(self.problem.model)
        return self._objective

    @property
    def ready(self) -> bool:  # type: ignore[override]
        is_meat_cached = "_meat" in vars(self)
        return self.affordable or is_meat_cached

    @property
    def hessian_size(self) -> int:
        return 0 if self._verdict.withheld[self.problem.free].all() else self.problem.model.size

    def judge(self, form_hessian: bool) -> Verdict:
        """The fit's status, by its Hessian if that is at hand or wanted."""
        self._hessian_checked = (self.solution.hessian is not None or form_hessian) and not self.solution.runaway
        self._verdict = self._diagnose() if self._hessian_checked else self._diagnose_without_hessian()
        return self._verdict

    def accept(self, verdict: Verdict) -> Verdict:
        """Take a procedure's own verdict. Flat directions are still looked for once H is formed."""
        self._hessian_checked = False
        self._verdict = verdict
        return verdict

    def inflate(self, factor: float) -> None:
        """Multiply the covariance by this factor, for noise that does not come from the rows."""
        self._inflation *= factor
        for name in ("_raw_variances", "variances", "cov"):
            vars(self).pop(name, None)

    def late_verdict(self) -> Verdict | None:
        return self.judge(True) if about(self._verdict.notes, Topic.UNCHECKED_HESSIAN) else None

    def _diagnose_without_hessian(self) -> Verdict:
        return diagnose(self.problem, self.objective, self.solution, None, self._empty_means_unbounded)

    def _diagnose(self) -> Verdict:
        problem, solution = self.problem, self.solution
        problem.table.check_unchanged()
        if np.isnan(self._curvatures).any():
            return diagnose(problem, self.objective, solution._replace(status=Status.STALLED), None, False)
        if solution.hessian is None and solution.status == Status.CONVERGED:
            # L-BFGS only estimated the decrement. Hold its end to the true Newton step, with room for that.
            step = np.zeros(problem.model.size)
            step[problem.free] = -self.bread.solve(solution.gradient[problem.free].astype(float))
            decrement = float(np.sqrt(abs(step @ solution.gradient)))
            allowed = np.clip(20 * solution.tol, 0.01, 2 * solution.tol + 0.2)
            if decrement > allowed or problem.scale.max_logit_change(step) > solution.settled:
                solution = solution._replace(direction=step, decrement=decrement, status=Status.STALLED)
        with precision(problem.dtype):
            return diagnose(problem, self.objective, solution, self.bread, self._empty_means_unbounded)

    @cached_property
    def _withheld(self) -> np.ndarray:
        if self._hessian_checked or self._verdict.withheld[self.problem.free].all():
            return self._verdict.withheld
        late = self._diagnose()
        if (late.withheld & ~self._verdict.withheld).any():
            message = " ".join(["The Hessian, now formed, shows a fault that the fit's status does not.", *late.notes])
            warn(message)
        return late.withheld | self._verdict.withheld

    @cached_property
    def _hessian(self) -> Matrix:
        if self.solution.hessian is not None:
            return self.solution.hessian
        check_covariance_size(self.problem.model.size)
        self.problem.table.check_unchanged()
        with precision(self.problem.dtype):
            hessian = objective_hessian(self.objective, self.problem.cast(self.solution.theta))
        return hessian if self._on_device else np.asarray(hessian, float)

    @cached_property
    def _curvatures(self) -> np.ndarray:
        """The Hessian's diagonal, or NaNs if any entry is not finite."""
        return np.asarray(diagonal_if_finite(self._hessian), float)

    @cached_property
    def _meat(self) -> Matrix:
        table, size = self.problem.table, int(self.problem.free.sum())
        check_covariance_size(self.problem.model.size)
        with precision(self.problem.dtype):
            if not (self._on_device and table.dependence.independent):
                return table_meat(*self._scored, table, size)
            meat = device_meat(*self._scored)
        return _scaled(meat, small_sample_factor(table, size)) if table.dependence.small_sample else meat

    @property
    def _scored(self) -> tuple[Any, Any, Any]:
        self.problem.table.check_unchanged()
        return self.objective.m, self.problem.cast(self.solution.theta), self.objective.rows

    def of_contrasts(self, matrix: np.ndarray) -> Stored:
        """Each contrast takes some dozens of Hessian-vector products, where all of H takes one a parameter."""
        size, unknown = matrix.shape[1], np.asarray(matrix[:, self._verdict.withheld].any(axis=1))
        theta = self.solution.theta
        if unknown.any() and self._is_on_a_ridge():
            solved = solved_beside_flat_directions(self.problem, self.bread, matrix)
        elif self.ready or (size <= limits().covariance_parameters and 500 * len(matrix) > size):
            return super().of_contrasts(matrix)
        else:
            solved = solved_without_hessian(self.problem, self.objective, theta, matrix * ~unknown[:, None])
            solved[unknown] = np.nan
        self.problem.table.check_unchanged()
        found = contrast_matrices(self.problem, self.objective, theta, matrix, solved, self._penalty_meat)
        return Stored({**found, "cov": self._inflation * found["cov"]})

    def _is_on_a_ridge(self) -> bool:
        """Whether the estimate is one of many maxima, and no saddle. What is the same at all of them has an error."""
        if self._verdict.status != Status.SINGULAR or not self._hessian_checked or self.errors_from:
            return False
        flat = self.bread.flat
        curvatures = np.linalg.eigvalsh(flat.T @ np.asarray(self._free(self._hessian), float) @ flat)
        return bool(flat.size and curvatures[0] > -_SADDLE)

    @cached_property
    def _penalty_meat(self) -> np.ndarray:
        problem = self.problem
        if not problem.ridge.any() and self.objective.norm is None:
            return np.zeros(len(problem.free))
        with precision(problem.dtype):
            theta = problem.cast(self.solution.theta)
            return np.asarray(penalty_meat(self.objective, theta, problem.logit_scale_at(theta)), float)

    def _whole_meat(self) -> Matrix:
        """The rows' and the penalty's, over the free parameters."""
        meat = self._free(self._meat)
        return _plus_diagonal(meat, self._penalty_meat[self.problem.free]) if self._penalty_meat.any() else meat

    def penalty_noise(self, rng: np.random.Generator, count: int) -> Any:
        if not self._penalty_meat.any():
            return 0.0
        return rng.normal(size=(count, len(self._penalty_meat))) * np.sqrt(self._penalty_meat) @ self.working

    @cached_property
    def working(self) -> np.ndarray:
        return np.asarray(self._stored_working)

    @cached_property
    def _stored_working(self) -> Matrix:
        free = self.problem.free
        if self._withheld[free].all():
            return np.zeros((len(free), len(free)))
        return self.bread.stored_inverse if free.all() else _embedded(self.bread.stored_inverse, free)

    @cached_property
    def _working_variances(self) -> np.ndarray:
        free = self.problem.free
        variances = np.zeros(len(free))
        if not self._withheld[free].all():
            variances[free] = self.bread.diagonal
        return variances

    @cached_property
    def reference(self) -> Reference:
        problem, free = self.problem, self.problem.free
        if not (self.variances > 0).any():
            return super().reference
        penalty_variance = np.zeros(len(free))
        penalty_variance[free] = self.bread.variances(self._penalty_meat[free])
        with precision(problem.dtype):
            inverse, size = self._stored_working, int(free.sum())
            reference = jackknife_reference(*self._scored, problem.table, inverse, penalty_variance, size)
        return reference._replace(shrinkage=2 * problem.ridge * self._working_variances)

    def influences(self, unit: np.ndarray, count: int) -> np.ndarray:
        problem, (m, theta, rows) = self.problem, self._scored
        links = summing(problem.table, unit, problem.table.counts * problem.table.weights, count)
        with precision(problem.dtype):
            scores = summed_scores(m, theta, rows.host(), links)
        result = np.zeros(scores.shape[::-1])
        result[problem.free] = self.bread.solve(scores.T[problem.free]) * np.sqrt(self._inflation)
        result[self._withheld] = np.nan
        return result

    def _free(self, matrix: Matrix) -> Matrix:
        free = self.problem.free
        return matrix if free.all() else restricted(matrix, np.flatnonzero(free))

    @cached_property
    def bread(self) -> Factor:
        min_curvature = self.problem.scale.min_curvature(self._curvatures, self.problem.dtype)
        hessian, min_curvature = self._free(self._hessian), min_curvature[self.problem.free]
        return Factor.of(hessian, min_curvature, self._idle_directions(min_curvature))

    def _idle_directions(self, min_curvature: np.ndarray) -> np.ndarray:
        problem = self.problem
        with precision(problem.dtype):
            if problem.is_linear:
                return np.zeros((len(min_curvature), 0))
            return idle_directions(problem, local_neighborhood(self.objective.m), self.solution.theta, min_curvature)

    @cached_property
    def H(self) -> np.ndarray:
        return np.asarray(self._hessian, float) / -(self.problem.table.n * self._count)

    @cached_property
    def J(self) -> np.ndarray:
        return np.asarray(self._meat, float) / (self.problem.table.n * self._count**2)

    @cached_property
    def _constant(self) -> np.ndarray:
        """Which estimates every unit agrees on, so that their variance is rounding error. They get none."""
        negligible = _NO_VARIATION[self.problem.dtype.name] * self._working_variances
        constant = self.problem.free & ~self._withheld & (self._raw_variances <= negligible)
        if constant.any():
            warn(self.no_spread.format(listing(np.array(self.problem.model.names)[constant])))
        return constant

    @cached_property
    def _raw_variances(self) -> np.ndarray:
        free = self.problem.free
        variances = np.zeros(len(free))
        if not self._withheld[free].all():
            variances[free] = self._inflation * self.bread.variances(self._whole_meat()).clip(0)
        return variances

    @cached_property
    def variances(self) -> np.ndarray:
        return np.where(self._withheld | self._constant, np.nan, self._raw_variances)

    @cached_property
    def cov(self) -> np.ndarray:
        free = self.problem.free
        check_covariance_size(len(free))
        cov = np.zeros((len(free), len(free)))
        if not self._withheld[free].all():
            cov[np.ix_(free, free)] = self._inflation * self.bread.sandwich(self._whole_meat())
        # Whichever is asked for first, the diagonal and the variances are then the same to the last digit.
        np.fill_diagonal(cov, vars(self).setdefault("_raw_variances", cov.diagonal().clip(0)))
        unknown = self._withheld | self._constant
        cov[unknown] = cov[:, unknown] = np.nan
        return cov
