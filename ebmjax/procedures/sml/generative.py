"""`sml` with far more parameters than rows, as for a protein family. It gives a model to sample from, and no errors.

The likelihood's maximum would fit the rows' noise, and split into modes that no chain can leave. So the fit starts from
independent sites, damps the steps of rare states, and stops once its moments are within the data's sampling error.
"""

import math

import numpy as np
from jax.tree_util import Partial

from ...engine.objective import Objective
from ...engine.status import Status
from ...estimators.sampled_likelihood import minus_energy
from ...fitting.checks.diagnosis import Diagnosis, judged
from ...fitting.checks.fitted_problem import FittedProblem
from ...fitting.options import Options
from ...fitting.preconditioning import CentredPreconditioner
from ...fitting.procedure import Estimate
from ...inference.meat import RowMeat
from ...inference.sandwich import Sandwich
from ...keywords import Keyword
from ...limits import limits
from ...notes import Note, Remedy
from .learner import BURN_IN, Learner
from .mismatch import AllMomentsTogether
from .preconditioner import DampedVariables

_TOL = 1.0
_MAX_STEPS = 3000
_SWEEPS = 16  # times the user's setting. With fewer, a protein family's draws drift over thousands of sweeps.
_SHORTEST_WINDOW = 50  # steps
_PERSISTENT_SHARE = 0.65  # of the tolerance, which the persistent chains must reach before fresh ones are tried
_LARGEST_Z = 4  # times the tolerance
_CHECK_STEPS = 5


def generative_estimate(learner: Learner, options: Options) -> Estimate:
    """Take windows of steps until fresh chains match the data, or until they have failed to too often."""
    problem = learner.problem
    tol = options.tol or _TOL
    max_steps = _MAX_STEPS if options.max_steps is None else max(options.max_steps, 1)
    measure_mismatch = AllMomentsTogether(problem)
    damped = None
    if isinstance(problem.preconditioner, CentredPreconditioner):
        damped = DampedVariables(problem.preconditioner, problem.table.n)

    _raise_sweeps(learner, _SWEEPS)
    checks: list[tuple[float, np.ndarray]] = []  # the mismatch of fresh chains, and the θ at which they ran
    while learner.steps < max_steps and len(checks) < limits().sml_checks:
        # The windows grow slowly, so that the fit stops soon after it could.
        length = min(max(_SHORTEST_WINDOW, learner.steps // 4), max_steps - learner.steps)
        basis = damped.with_gain if damped else problem.basis(problem.cast(learner.theta))
        theta, gradient = learner.learn(length, basis, min(1, math.sqrt(400 / length)) / 5)

        basis = damped.without_gain if damped else problem.basis(problem.cast(theta))
        # A few strong couplings that are far off would hardly show in the distance, so the largest z counts too.
        largest_z = damped.adapt(gradient) if damped else 0
        has_lagging_moment = largest_z > _LARGEST_Z * tol and learner.steps < _MAX_STEPS / 3
        if has_lagging_moment or measure_mismatch(theta, [gradient], basis).distance > _PERSISTENT_SHARE * tol:
            if learner.steps < max_steps:
                continue
            learner.stop_checkpoints()

        gradients = [_fresh_gradient(learner, theta, length) for _ in range(2)]
        checks.append((measure_mismatch(theta, gradients, basis).distance, theta))
        if checks[-1][0] <= tol:
            break
        _raise_sweeps(learner, 2)  # The persistent chains lag.

    distance, theta = min(checks, key=lambda check: check[0])
    return _estimate(learner, theta, distance, tol, is_stalled=distance > tol and len(checks) == limits().sml_checks)


def _raise_sweeps(learner: Learner, factor: int) -> None:
    learner.fewest_sweeps = factor * learner.chains.sweeps
    learner.chains = learner.chains._replace(sweeps=learner.fewest_sweeps)


def _fresh_gradient(learner: Learner, theta: np.ndarray, length: int) -> np.ndarray:
    """The log-likelihood's gradient by fresh chains, which are burned in for half a window of this length."""
    burn_in = max(2 * BURN_IN, learner.chains.sweeps * length // 2)
    return learner.measure(learner.fresh_chains(theta, burn_in, burn_in // 40), theta, _CHECK_STEPS)[1]


def _estimate(learner: Learner, theta: np.ndarray, distance: float, tol: float, is_stalled: bool) -> Estimate:
    problem = learner.problem
    minimum = learner.minimum(theta, distance, tol, has_converged=distance <= tol)
    status = Status.STALLED if is_stalled else minimum.status
    notes = [
        f"On fresh chains, the model's moments differ from the data's by {distance:.2g} times the data's sampling "
        "error. With more parameters than rows, the fit stops early. It is a model to sample from, and has no "
        "standard errors."
    ]
    if status != Status.CONVERGED:
        notes.append(_lagging_note() if is_stalled else learner.unfinished_note())
    energy = Objective(Partial(minus_energy, problem.model), learner.table.source, problem.ridge, problem.free)
    fitted = FittedProblem(problem, minimum, None, energy)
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
