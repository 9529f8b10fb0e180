"""Whether the point where the solvers ended is a maximum, and if not, which parameters are to blame and what helps."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..engine.factor import Factor, parameters_in
from ..engine.minimise import Minimum
from ..engine.objective import Objective, evaluate
from ..engine.status import Status
from ..errors import listing
from ..notes import Note, Topic
from .parameters import describe
from .problem import Problem


class Verdict(NamedTuple):
    """`withheld` marks the parameters that get no standard error."""

    status: Status
    withheld: np.ndarray
    notes: tuple[str, ...]


def diagnose(
    problem: Problem, objective: Objective, solution: Minimum, bread: Factor | None, empty_means_unbounded: bool
) -> Verdict:
    """Judge a solution, by its Hessian's `bread` if that was formed.

    `empty_means_unbounded` says that this criterion is known to have no maximum when a cell of the table is empty.
    """
    model, free = problem.model, problem.free
    if solution.runaway:
        moved = abs(solution.theta - problem.theta) * problem.scale.logit_scale
        return Verdict(Status.UNBOUNDED, free, (_RUNAWAY.format(_leading(problem, moved)),))

    stopped_early = solution.status in (Status.MAX_STEPS, Status.STALLED)
    near = not stopped_early or solution.decrement**2 < 1e-3 * problem.scale.observation_weight
    status, concerned = _by_curvature(problem, objective, solution, bread if near else None)
    # With a Hessian, empty cells only explain a failure near the optimum. Without one, they are the only evidence.
    consult_cells = bread is None or (near and status != Status.CONVERGED)
    if empty_means_unbounded and consult_cells and problem.empty_cells:
        status = Status.UNBOUNDED
        concerned[[i for cell in problem.empty_cells for i in cell.direction]] = True

    if status == Status.CONVERGED:
        is_unchecked = bread is None and not problem.has_one_optimum(objective.m)
        return Verdict(status, concerned, (UNCHECKED,) if is_unchecked else ())
    if status in (Status.MAX_STEPS, Status.STALLED):
        logit_changes = abs(solution.direction * problem.scale.logit_scale)
        names = describe(model, concerned) if concerned.any() else _leading(problem, logit_changes)
        template = _MAX_STEPS if status == Status.MAX_STEPS else _STALLED
        return Verdict(status, free, (template.format(solution.steps, solution.decrement, solution.tol, names),))
    has_absent_state = status == Status.UNBOUNDED and any(len(cell.sites) == 1 for cell in problem.empty_cells)
    penalty = "--l2 1 --l2-fields 0.1, or l2={'*': 1, 'fields.*': 0.1}" if has_absent_state else "--l2 1, or l2=1"
    notes = [(_UNBOUNDED if status == Status.UNBOUNDED else _SINGULAR).format(describe(model, concerned), penalty)]
    if status == Status.UNBOUNDED and problem.empty_cells:
        notes.append(_explain_cells(problem))
    # The others' errors rest on H's flat directions having been found and set aside.
    sound = near and (bread is None or bread.flat.size > 0)
    return Verdict(status, concerned if sound else free, tuple(notes))


def _by_curvature(
    problem: Problem, objective: Objective, solution: Minimum, bread: Factor | None
) -> tuple[Status, np.ndarray]:
    """The solver's status as the Hessian's flat directions correct it, and a mask of the parameters concerned."""
    concerned = np.zeros(problem.model.size, bool)
    if bread is not None and bread.flat.size:
        concerned[problem.free] = parameters_in(
            bread.flat * problem.scale.logit_scale[problem.free, None], problem.dtype
        )
        status = _probe(problem, objective, solution, bread) if np.isfinite(solution.value) else Status.SINGULAR
        return status, concerned
    if solution.status == Status.SINGULAR:  # the solver's test is the coarser one
        return Status.CONVERGED if solution.decrement < solution.tol else Status.STALLED, concerned
    if solution.status == Status.UNBOUNDED:
        logit_changes = abs(solution.direction * problem.scale.logit_scale)
        concerned = logit_changes > 0.01 * logit_changes.max()
    return solution.status, concerned


def _probe(problem: Problem, objective: Objective, solution: Minimum, bread: Factor) -> Status:
    """Retrace the flat part of the way from the model's own start, and repeat it.

    Under separation, going back costs much and going on costs nothing. Along a ridge the two cost the same.
    """
    path = np.zeros(problem.model.size)
    path[problem.free] = bread.flat_part((solution.theta - problem.model.definition.layout.start)[problem.free])
    back, on = (
        float(evaluate(objective, problem.cast(solution.theta + s * path))[0]) - solution.value for s in (-1, 1)
    )
    noise = 1e-4 * problem.scale.observation_weight + 10 * np.finfo(problem.dtype).eps * abs(solution.value)
    if back < -10 * noise or (on < -10 * noise and back < -on):
        return Status.STALLED
    return Status.UNBOUNDED if back > 10 * max(on, noise) and on < problem.scale.observation_weight else Status.SINGULAR


def _leading(problem: Problem, sizes: np.ndarray) -> str:
    """The five free parameters for which `sizes` is largest."""
    sizes, count = np.where(problem.free, np.nan_to_num(sizes), -1), min(problem.free.sum(), 5)
    leaders = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count])
    largest = leaders[np.argsort(-sizes[leaders], kind="stable")[:count]]
    return listing(problem.model.definition.parameter_name(place) for place in largest)


def _explain_cells(problem: Problem) -> str:
    columns, levels = list(problem.table.coding), list(problem.table.coding.values())
    groups = defaultdict(list)
    for cell in problem.empty_cells:
        groups[cell.sites].append(cell.states)
    facts = []
    for sites, states in groups.items():
        if sorted(states) in ([(0, 1), (1, 0)], [(0, 0), (1, 1)]) and all(len(levels[i]) == 2 for i in sites):
            relation = "the same" if (0, 1) in states else "opposite"
            facts.append(f"{columns[sites[0]]} and {columns[sites[1]]} are {relation} in every row")
        else:
            for cell_states in states:
                terms = (f"{columns[i]} = {levels[i][a]}" for i, a in zip(sites, cell_states, strict=True))
                facts.append(f"no row has {' with '.join(terms)}")
    has_absent_state = any(len(sites) == 1 for sites in groups)
    remedy = "A single l2 leaves the fields unpenalised, so it would not help." if has_absent_state else ""
    return Note(f"In the data, {listing(facts, 6, '; ')}.", remedy, topic=Topic.EMPTY_CELLS)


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
    "values shown for these are arbitrary and have no standard error. Add a penalty ({}), leave out a "
    "column, or try another estimator."
)
_SINGULAR = (
    "Singular: the data do not determine {}, so the values shown for these are one choice of many and have no standard "
    "error. Hold some fixed (fixed=), add a penalty ({}), remove a redundant term, or centre a large "
    "feature. If the start was a saddle point, such as all zeros in a product, give another (init=)."
)
_MAX_STEPS = (
    "Not converged after {} steps: the Newton decrement is {:.2g}, and tol is {:.2g}. Most unsettled: {}. No standard "
    "errors are given. Raise --max-steps (max_steps=), or add a penalty (--l2 1, or l2=1)."
)
_STALLED = (
    "Stalled after {} steps, at a Newton decrement of {:.2g} where tol is {:.2g}. Most unsettled: {}. No standard "
    "errors are given. Check that the energy is smooth and computed in float64, start elsewhere (init=), or raise tol."
)
