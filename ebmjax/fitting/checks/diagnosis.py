"""Whether the solvers stopped at a maximum; and if not, which parameters are at fault and what would help."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...engine.factor import Factor, parameters_in
from ...engine.minimise import Minimum
from ...engine.objective import evaluate
from ...engine.status import Status
from ...errors import listing
from ...estimators.estimator import is_named
from ...keywords import Keyword
from ...notes import Note, Remedy, Topic
from ...runtime.precision import precision
from ..parameters import describe
from ..problem import Problem
from .fitted_problem import FittedProblem

_UNFINISHED = (Status.MAX_STEPS, Status.STALLED)
# An unfinished solver is still near the optimum if its squared decrement is under this many observation weights.
_NEAR_OPTIMUM = 1e-3
# A parameter counts as diverging if its entry in a diverging step is over this share of the step's largest entry.
_LEAST_SHARE_OF_STEP = 0.01
_NAMED_PARAMETERS = 5  # the most parameters that a note names as the cause


class Diagnosis(NamedTuple):
    """What is known to be right or wrong with an estimate.

    Attributes:
        withheld: a mask [P] of the parameters that get no standard error.
        notes: the reasons for a status other than `CONVERGED`, with their remedies.
        covers_hessian: whether the Hessian was searched for flat directions. If not, that is done with the errors.
        seeks_optimum: False if the fit only took steps, as a network's does. It then has no errors, and raises no
            warning for not having converged.
    """

    status: Status
    withheld: np.ndarray
    notes: tuple[str, ...] = ()
    covers_hessian: bool = False
    seeks_optimum: bool = True


def diagnose(fitted: FittedProblem, form_hessian: bool) -> Diagnosis:
    """Judge a minimum. The Hessian is used if the solver formed it, or if `form_hessian` allows forming it now."""
    problem = fitted.problem
    minimum = fitted.minimum
    # For the named estimators it is proven that an empty cell of the table leaves the criterion without a maximum.
    trust_empty_cells = fitted.estimator is not None and is_named(fitted.estimator)
    if minimum.runaway:
        moved = abs(minimum.theta - problem.theta) * problem.scale.logit_scale
        return Diagnosis(Status.UNBOUNDED, problem.free, (_RUNAWAY.format(_names_of_largest(problem, moved)),))
    if minimum.hessian is None and not form_hessian:
        return judged(fitted, minimum, None, trust_empty_cells)
    fitted.check_unchanged()
    if np.isnan(fitted.curvatures).any():
        return judged(fitted, minimum._replace(status=Status.STALLED), None, False)._replace(covers_hessian=True)
    if minimum.hessian is None and minimum.status == Status.CONVERGED:
        minimum = _checked_by_newton_step(fitted)
    return judged(fitted, minimum, fitted.factor, trust_empty_cells)._replace(covers_hessian=True)


def judged(fitted: FittedProblem, minimum: Minimum, factor: Factor | None, trust_empty_cells: bool) -> Diagnosis:
    """The diagnosis from the solver's status, the Hessian's `factor` if there is one, and the table's empty cells.

    `trust_empty_cells` says that this criterion has no maximum when a cell of the table is empty.
    """
    problem = fitted.problem
    has_small_decrement = minimum.decrement**2 < _NEAR_OPTIMUM * problem.table.observation_weight
    is_near = minimum.status not in _UNFINISHED or has_small_decrement
    status, at_fault = _by_curvature(fitted, minimum, factor if is_near else None)
    # With a Hessian, empty cells only explain a failure near the optimum. Without one, they are the only evidence.
    consult_cells = factor is None or (is_near and status != Status.CONVERGED)
    if trust_empty_cells and consult_cells and problem.empty_cells:
        status = Status.UNBOUNDED
        at_fault[[place for cell in problem.empty_cells for place in cell.direction]] = True

    if status == Status.CONVERGED:
        is_unchecked = factor is None and not problem.has_one_optimum(fitted.objective.m)
        return Diagnosis(status, at_fault, (UNCHECKED,) if is_unchecked else ())
    if status in _UNFINISHED:
        return Diagnosis(status, problem.free, (_unfinished_note(problem, minimum, status, at_fault),))
    names = describe(problem.model, at_fault)
    notes = _unbounded_notes(problem, names) if status == Status.UNBOUNDED else (_singular_note(names),)
    # The other parameters' errors rest on the Hessian's flat directions having been found and set aside.
    are_others_sound = is_near and (factor is None or factor.flat.size > 0)
    return Diagnosis(status, at_fault if are_others_sound else problem.free, notes)


def _checked_by_newton_step(fitted: FittedProblem) -> Minimum:
    """The minimum, marked as stalled if the true Newton step is long. A solver without H only estimates that step."""
    minimum = fitted.minimum
    step = np.zeros(len(fitted.theta))
    step[fitted.free] = -fitted.factor.solve(minimum.gradient[fitted.free].astype(float))
    decrement = float(np.sqrt(abs(step @ minimum.gradient)))
    # The estimated decrement may be far too small, so the true one may exceed `tol`, up to this limit.
    allowed = np.clip(20 * minimum.tol, 0.01, 2 * minimum.tol + 0.2)
    if decrement > allowed or fitted.scale.max_logit_change(step) > minimum.settled:
        return minimum._replace(direction=step, decrement=decrement, status=Status.STALLED)
    return minimum


def _by_curvature(fitted: FittedProblem, minimum: Minimum, factor: Factor | None) -> tuple[Status, np.ndarray]:
    """The solver's status as the Hessian's flat directions correct it, and a mask of the parameters at fault."""
    at_fault = np.zeros(len(fitted.theta), bool)
    if factor is not None and factor.flat.size:
        at_fault[fitted.free] = parameters_in(factor.flat * fitted.scale.logit_scale[fitted.free, None], fitted.dtype)
        status = _along_flat_directions(fitted, factor) if np.isfinite(minimum.value) else Status.SINGULAR
        return status, at_fault
    if minimum.status == Status.SINGULAR:  # the solver's test for flatness is the coarser one
        return Status.CONVERGED if minimum.decrement < minimum.tol else Status.STALLED, at_fault
    if minimum.status == Status.UNBOUNDED:
        logit_changes = abs(minimum.direction * fitted.scale.logit_scale)
        at_fault = logit_changes > _LEAST_SHARE_OF_STEP * logit_changes.max()
    return minimum.status, at_fault


def _along_flat_directions(fitted: FittedProblem, factor: Factor) -> Status:
    """Distinguish separation from a set of equally good estimates, by probing along the flat directions.

    Take the part of θ̂ − start that lies in those directions. Under separation, subtracting it from θ̂ raises the
    objective by much, and adding it does not. If the parameters are not identified, neither does.
    """
    minimum = fitted.minimum
    observation_weight = fitted.scale.observation_weight
    move = np.zeros(len(fitted.theta))
    move[fitted.free] = factor.flat_part((minimum.theta - fitted.model.definition.layout.start)[fitted.free])

    def rise(theta: np.ndarray) -> float:
        with precision(fitted.dtype):
            return float(evaluate(fitted.objective, theta.astype(fitted.dtype))[0]) - minimum.value

    back = rise(minimum.theta - move)
    onward = rise(minimum.theta + move)
    noise = 1e-4 * observation_weight + 10 * np.finfo(fitted.dtype).eps * abs(minimum.value)
    if back < -10 * noise or (onward < -10 * noise and back < -onward):  # the objective can still fall
        return Status.STALLED
    is_separated = back > 10 * max(onward, noise) and onward < observation_weight
    return Status.UNBOUNDED if is_separated else Status.SINGULAR


def _names_of_largest(problem: Problem, sizes: np.ndarray) -> str:
    """The names of the few free parameters for which `sizes` [P] is largest."""
    sizes = np.where(problem.free, np.nan_to_num(sizes), -1)
    count = min(problem.free.sum(), _NAMED_PARAMETERS)
    candidates = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count])
    largest = candidates[np.argsort(-sizes[candidates], kind="stable")[:count]]
    return listing(problem.model.definition.parameter_name(place) for place in largest)


def _unfinished_note(problem: Problem, minimum: Minimum, status: Status, at_fault: np.ndarray) -> Note:
    if at_fault.any():
        names = describe(problem.model, at_fault)
    else:
        names = _names_of_largest(problem, abs(minimum.direction * problem.scale.logit_scale))
    if status == Status.MAX_STEPS:
        finding = _MAX_STEPS
        remedy = Remedy("Raise {}, or add a penalty with {}.", Keyword("max_steps"), Keyword("l2", 1))
    else:
        finding = _STALLED
        remedy = Remedy(
            "Check that the energy is smooth and computed in float64, start elsewhere with {}, or raise {}.",
            Keyword("init"),
            Keyword("tol"),
        )
    return Note(finding.format(minimum.steps, minimum.decrement, minimum.tol, names), remedy)


def _singular_note(names: str) -> Note:
    remedy = Remedy(
        "Hold some fixed with {}, add a penalty with {}, remove a redundant term, or centre a large feature. If the "
        "start was a saddle point, such as all zeros in a product, give another with {}.",
        Keyword("fixed"),
        Keyword("l2", 1),
        Keyword("init"),
    )
    return Note(_SINGULAR.format(names), remedy)


def _unbounded_notes(problem: Problem, names: str) -> tuple[Note, ...]:
    """The note on separation, and one on the table's empty cells if it has any."""
    has_absent_state = any(len(cell.sites) == 1 for cell in problem.empty_cells)
    penalty = Keyword("l2", {"*": 1, "fields.*": 0.1} if has_absent_state else 1)
    remedy = Remedy("Add a penalty with {}, leave out a column, or try another estimator.", penalty)
    separation = Note(_UNBOUNDED.format(names), remedy)
    if not problem.empty_cells:
        return (separation,)
    caution: Remedy | str = ""
    if has_absent_state:
        caution = Remedy(
            "A single {} leaves the fields unpenalised, so it would not help.", Keyword("l2", is_bare=True)
        )
    facts = listing(_empty_cells_in_words(problem), 6, "; ")
    return separation, Note(f"In the data, {facts}.", caution, topic=Topic.EMPTY_CELLS)


def _empty_cells_in_words(problem: Problem) -> list[str]:
    columns = list(problem.table.coding)
    levels = list(problem.table.coding.values())
    empty_states = defaultdict(list)
    for cell in problem.empty_cells:
        empty_states[cell.sites].append(cell.states)
    facts = []
    for sites, states in empty_states.items():
        are_binary = all(len(levels[site]) == 2 for site in sites)
        if are_binary and sorted(states) in ([(0, 1), (1, 0)], [(0, 0), (1, 1)]):
            relation = "the same" if (0, 1) in states else "opposite"
            facts.append(f"{columns[sites[0]]} and {columns[sites[1]]} are {relation} in every row")
            continue
        for cell_states in states:
            terms = (f"{columns[site]} = {levels[site][state]}" for site, state in zip(sites, cell_states, strict=True))
            facts.append(f"no row has {' with '.join(terms)}")
    return facts


UNCHECKED = Note(
    "The Hessian was not formed, so singularity was not checked. It is checked when standard errors are computed.",
    topic=Topic.UNCHECKED_HESSIAN,
)
_RUNAWAY = (
    "Unbounded: the criterion grows without limit on these data, most of all through {}, so it gives no estimate. gsm "
    "does this when rows' neighbors are absent from the data, and a penalty does not stop it. Use pl."
)
_UNBOUNDED = (
    "Unbounded: the criterion has no finite maximum in {}. Some states are predicted perfectly (separation), so the "
    "values shown for these are arbitrary and have no standard error."
)
_SINGULAR = (
    "Singular: the data do not determine {}, so the values shown for these are one choice of many and have no standard "
    "error."
)
_MAX_STEPS = (
    "Not converged after {} steps: the Newton decrement is {:.2g}, and tol is {:.2g}. Most unsettled: {}. No standard "
    "errors are given."
)
_STALLED = (
    "Stalled after {} steps, at a Newton decrement of {:.2g} where tol is {:.2g}. Most unsettled: {}. No standard "
    "errors are given."
)
