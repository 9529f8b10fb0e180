"""`sml` with far more parameters than rows, as for a protein family. It gives a model to sample from, and no errors.

The likelihood's maximum would fit the rows' noise, and split into modes that no chain can leave. So the fit starts from
independent sites, damps the steps of rare states, and stops once its moments are within the data's sampling error.
"""

from typing import Any

import numpy as np

from ...engine.status import Status
from ...fitting.checks.diagnosis import Diagnosis, judged
from ...fitting.checks.fitted_problem import FittedProblem
from ...fitting.preconditioning import CentredPreconditioner
from ...fitting.procedure import Estimate
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...keywords import Keyword
from ...limits import limits
from ...notes import Note, Remedy
from .basis import DampedVariables
from .mismatch import AllMomentsTogether
from .persistent import Sampler, Window
from .training import BURN_IN, Check, Training, unfinished_note

_SHORTEST_WINDOW = 50  # steps
_PERSISTENT_SHARE = 0.65  # of the tolerance, which the persistent chains must reach before fresh ones are tried
_LARGEST_Z = 4  # times the tolerance
_CHECK_STEPS = 5


class GenerativeTraining(Training):
    """The schedule of steps and checks for such a fit."""

    default_tol = 1.0
    default_max_steps = 3000
    fewest_sweeps = 16  # with fewer, a protein family's draws drift over thousands of sweeps

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        problem = self.problem
        self.measure_mismatch = AllMomentsTogether(problem)
        self._best: Check | None = None
        self._damped = None
        if isinstance(problem.preconditioner, CentredPreconditioner):
            self._damped = DampedVariables(problem.preconditioner, problem.table.n)

    def window_lengths(self) -> list[int]:
        """Windows that grow slowly, so that the fit stops soon after it could."""
        lengths = []
        done = 0
        while done < self.max_steps:
            lengths.append(min(max(_SHORTEST_WINDOW, done // 4), self.max_steps - done))
            done += lengths[-1]
        return lengths

    def rate(self, length: int) -> float:
        return super().rate(length) / 5

    def basis(self, theta: Any) -> Any:
        return super().basis(theta) if self._damped is None else self._damped.without_gain

    def step_basis(self, theta: Any) -> Any:
        return self.basis(theta) if self._damped is None else self._damped.with_gain

    def is_too_early_to_check(self, window: Window) -> bool:
        """A few strong couplings that are far off would hardly show in the distance, so the largest z counts too."""
        largest_z = 0 if self._damped is None else self._damped.adapt(window.mean_gradient)
        has_lagging_moment = largest_z > _LARGEST_Z * self.tol and self.learner.steps < self.default_max_steps / 3
        return self.persistent_distance(window) > _PERSISTENT_SHARE * self.tol or has_lagging_moment

    def mixes_slowly(self, sampler: Sampler) -> bool:
        """Always False, since tempering a model of this size would take too long."""
        return False

    def check_moments(self, theta: np.ndarray, sweeps: int, length: int, betas: Any = None) -> Check:
        """Compare the data's moments with those of two independent sets of fresh chains."""
        learner = self.learner
        basis = self.basis(theta)
        burn_in = max(2 * BURN_IN, sweeps * length // 2)
        samplers = [learner.burn_in(learner.new_sampler(burn_in // 40), theta, burn_in) for _ in range(2)]
        runs = [learner.run(sampler, theta, self.step_basis(theta), 0, _CHECK_STEPS) for sampler in samplers]
        return Check(theta, self.measure_mismatch(theta, [run.mean_gradient for run in runs], basis), runs[0].sampler)

    def check_mixing(self, check: Check, sampler: Sampler, earlier_checks: int) -> tuple[Check, Sampler]:
        """Take a failed check to mean that the persistent chains lag, and double their sweeps. Keep the best check."""
        if check.mismatch.is_within(self.tol):
            return check._replace(is_conclusive=True), sampler
        self.learner.fewest_sweeps = 2 * sampler.sweeps
        if self._best is None or check.mismatch.distance < self._best.mismatch.distance:
            self._best = check
        if earlier_checks + 1 >= limits().sml_checks:
            return self._best._replace(mixing_fault=_lagging_note(), is_conclusive=True), sampler
        return self._best, sampler._replace(sweeps=2 * sampler.sweeps)


def generative_estimate(training: GenerativeTraining) -> Estimate:
    """Train until fresh chains match the data, or until they have failed to too often."""
    problem = training.problem
    for check in training.checks(problem.start.astype(float)):
        if check.is_conclusive:
            break
    minimum = training.minimum(check, check.mismatch.is_within(training.tol))
    status = Status.STALLED if check.mixing_fault else minimum.status
    notes = [
        f"On fresh chains, the model's moments differ from the data's by {check.mismatch.distance:.2g} times the "
        "data's sampling error. With more parameters than rows, the fit stops early. It is a model to sample from, "
        "and has no standard errors."
    ]
    if status != Status.CONVERGED:
        notes.append(check.mixing_fault or unfinished_note(minimum.steps))
    fitted = FittedProblem(problem, minimum, None, training.learner.data)
    if problem.empty_cells:
        by_cells = judged(fitted, minimum, None, trust_empty_cells=True)
        status = by_cells.status
        notes += by_cells.notes
    return Estimate(minimum, Sandwich(fitted, RowMeat(fitted)), Diagnosis(status, problem.free, tuple(notes)))


def _lagging_note() -> Note:
    return Note(
        "Stalled: the model has not equilibrated. Its training chains match the data, but fresh ones do not, and nor "
        "would your draws.",
        Remedy("Raise the penalty with {}, or accept a looser fit by raising {}.", Keyword("l2"), Keyword("tol")),
    )
