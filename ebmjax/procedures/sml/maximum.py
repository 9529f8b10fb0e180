"""`sml`'s search for the likelihood's maximum, and its diagnosis of where that search ended.

The fit has converged when three things hold, which are tested in this order:

1. Fresh chains match the data's moments (`search.py`).
2. Chains mix at that θ, with tempering if they need it (`search.py`).
3. A Newton step from the sampled Hessian is short, and its Monte Carlo error is small (`finish.py`).

The last step is then taken. The third test is left out for a model that is too large, or that has no unique maximum.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from ...engine.loops import HostLoop
from ...engine.status import Status
from ...errors import listing
from ...estimators.estimator import NAMED
from ...fitting.checks.diagnosis import Diagnosis, diagnose
from ...fitting.options import Options
from ...fitting.procedure import Estimate, Maximise
from ...inference.sandwich import Sandwich
from ...keywords import Keyword
from ...notes import Note, Remedy
from .finish import Finish, newton_finish, sampled_sandwich
from .learner import Learner
from .preconditioner import newton_variables
from .search import Check, Search

_MOST_NEWTON_PARAMETERS = 6000  # beyond this, forming H would take far longer than the fit


def maximum_likelihood_estimate(learner: Learner, options: Options) -> Estimate:
    """Train until the three tests pass, or until more steps cannot help."""
    search = Search(learner, options)
    problem = search.problem
    failed_pl = cache(partial(_failed_pseudolikelihood, search))

    def takes_newton_step() -> bool:
        return problem.model.size <= _MOST_NEWTON_PARAMETERS and failed_pl() is None

    for check in search.checks():
        finish = None
        if not check.is_conclusive:
            continue
        if check.mixing_fault or not takes_newton_step():
            break
        finish = newton_finish(search, check)
        if not finish.needs_more_training(search):
            break
        if finish.newton is not None:
            search.whitening = newton_variables(problem, finish.sandwich.working)

    if finish is None:
        # With no Newton step to remove it, the mismatch that is left widens the errors.
        inflation = 1 if takes_newton_step() else 1 + check.mismatch.distance**2
        return _estimate_by_moments(search, check, inflation, failed_pl())
    return _estimate_by_newton_step(search, finish)


def _failed_pseudolikelihood(search: Search) -> Estimate | None:
    """The `pl` fit, if it has no finite, unique optimum. It is not needed until the steps are over.

    Whatever separates the likelihood separates pseudolikelihood too, and sampling alone could not tell.
    """
    problem = search.problem
    if search.has_one_optimum or not problem.model.definition.is_identifiable:
        return None
    # A longer run would make this fit at another point, so no checkpoint holds it.
    pl = Maximise(NAMED["pl"]).run(problem, Options(), HostLoop(search.learner.loop.progress))
    return pl if pl.diagnosis.status in (Status.UNBOUNDED, Status.SINGULAR) else None


def _estimate_by_newton_step(search: Search, finish: Finish) -> Estimate:
    """The estimate of a fit that passed the first two tests, and so was given the third."""
    check, sandwich, newton = finish
    free = search.problem.free
    minimum = search.minimum(check, finish.has_converged(search))
    notes = _check_notes(check)
    if minimum.status != Status.CONVERGED:
        notes.append(_unfinished_note(search, check.mismatch.z if newton is None else newton.distances))
        return Estimate(minimum, sandwich, Diagnosis(minimum.status, free, tuple(notes)))
    if newton is None:  # H has a flat direction, which its diagnosis names
        return Estimate(minimum, sandwich, _diagnosis_by_hessian(search, sandwich, notes))
    notes[0] = (
        f"Fresh chains gave a last Newton step of at most {newton.distances.max():.2g} standard errors. Its Monte "
        f"Carlo error is at most {newton.relative_noise.max():.2g} standard errors."
    )
    sandwich = replace(sandwich, inflation=1 + float(np.mean(newton.relative_noise**2)))
    diagnosis = Diagnosis(Status.CONVERGED, np.zeros_like(free), tuple(notes), covers_hessian=True)
    return Estimate(minimum._replace(theta=minimum.theta + newton.step), sandwich, diagnosis)


def _estimate_by_moments(search: Search, check: Check, inflation: float, failed_pl: Estimate | None) -> Estimate:
    """The estimate of a fit that took no Newton step. `failed_pl` is the `pl` fit, if it had no unique optimum."""
    problem = search.problem
    is_matched = check.mismatch.is_within(search.tol)
    minimum = search.minimum(check, is_matched)
    sandwich = sampled_sandwich(search, check.chains, minimum, inflation)
    notes = _check_notes(check)
    if is_matched and problem.model.size > _MOST_NEWTON_PARAMETERS:
        notes.append(
            f"With over {_MOST_NEWTON_PARAMETERS:,} parameters, sml is judged by its moments alone. Single parameters "
            "may be further from the likelihood's maximum than the moments are."
        )
    if failed_pl is not None:
        notes.append("sml cannot test for a finite, unique optimum, and pseudolikelihood has none.")
        diagnosis = failed_pl.diagnosis._replace(notes=(*notes, *failed_pl.diagnosis.notes), covers_hessian=False)
        if check.mixing_fault or not is_matched:
            diagnosis = diagnosis._replace(withheld=problem.free)
    elif check.mixing_fault:
        diagnosis = Diagnosis(Status.STALLED, problem.free, (_unmixed_note(check.mixing_fault),))
    elif not is_matched:
        diagnosis = Diagnosis(minimum.status, problem.free, (*notes, _unfinished_note(search, check.mismatch.z)))
    else:
        diagnosis = _diagnosis_by_hessian(search, sandwich, notes)
    return Estimate(minimum, sandwich, diagnosis)


def _diagnosis_by_hessian(search: Search, sandwich: Sandwich, notes: list[str]) -> Diagnosis:
    """The usual diagnosis of a fit whose moments match, by its sampled Hessian if that is cheap or was asked for."""
    wants_covariance = search.options.covariance
    diagnosis = diagnose(sandwich.fitted, sandwich.ready if wants_covariance is None else wants_covariance)
    return diagnosis._replace(notes=(*notes, *diagnosis.notes))


def _check_notes(check: Check) -> list[str]:
    """A note on how well the moments match, and another if the chains were tempered."""
    distance, z = check.mismatch
    assert z is not None
    notes = [
        f"On fresh chains, the model's moments are {distance:.2g} standard errors from the data's, and at most "
        f"{abs(z).max():.2g}."
    ]
    if check.chains.betas is not None:
        notes.append("Plain chains do not mix at these parameters, so the chains were tempered.")
    return notes


def _unfinished_note(search: Search, distances: np.ndarray | None) -> Note:
    """The note of a fit that ran out of steps. It names the five parameters with the largest of the `distances`."""
    assert distances is not None
    names = search.problem.model.names
    return search.learner.unfinished_note(listing(names[i] for i in np.argsort(-abs(distances))[:5]))


def _unmixed_note(fault: str) -> Note:
    return Note(
        f"Stalled: the model has not equilibrated, since its chains do not mix at these parameters ({fault}). Their "
        "moments may not be the model's, and no standard errors are given.",
        Remedy("Raise SML's sweeps, or add a penalty with {}.", Keyword("l2", 1)),
    )
