"""`nodewise`: each site's regression on its own, then the average of the copies of each parameter."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.table import Table
from ..engine.factor import parameters_in
from ..engine.loops import HostLoop
from ..engine.objective import evaluate, total_and_gradient
from ..engine.status import Status
from ..errors import InputError, listing
from ..estimators import neighborhoods
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..fitting.options import Options
from ..fitting.parameters import points_near
from ..fitting.problem import Problem
from ..fitting.procedure import Estimate, Maximise, Procedure, Traits
from ..fitting.unidentified import unidentified_directions
from ..models.untied import Untied
from ..notes import Note, Topic
from ..runtime.programs import program

_MOST_COPIES = 2**22  # sites × parameters, for a model that is not a dense pairwise one
_START_NEARER = "Start from a joint fit, as in init=ebm.fit(model, data), or use pl."


def uses(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The sites and parameters, in order, for which the site's conditional depends on the parameter."""
    model, d = problem.model, len(problem.model.sizes)
    if model.definition.regressions is not None:
        place, coefficient = model.definition.regressions.design
        return np.divmod(np.unique((np.arange(d)[:, None, None] * model.size + place)[coefficient != 0]), model.size)
    if d * model.size > _MOST_COPIES:
        raise InputError(
            f"There are {d * model.size:,} site–parameter pairs to search, and the limit for nodewise and for EBIC is "
            "2^22. Use pl, and cv to select."
        )
    used = _dependence(problem, problem.theta)
    used[0] |= ~used.any(axis=0)  # a parameter that nothing uses keeps one copy, and is then found singular
    return np.nonzero(used)  # type: ignore[return-value]


def _dependence(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """A mask [D, P] of the sites' dependence on the parameters near θ, as the table's summed gradients show it."""
    m = Criterion(problem.model, NAMED["pl"])
    rows = problem.in_memory("For this model, nodewise or EBIC").rows.sample.packed(problem.rows.capacity)
    gradients = np.array([_site_gradients(m, problem.cast(point), rows) for point in points_near(theta)])
    largest = np.nan_to_num(abs(gradients), posinf=0).max(axis=0)
    return largest > 1e3 * np.finfo(problem.dtype).eps * largest.max(axis=0)


def _check_dependence(problem: Problem, untied: Untied, mean: np.ndarray) -> None:
    """A site of a nonlinear energy may depend on a parameter at the estimate, and have got no copy at the start."""
    lacking = _dependence(problem, mean) & problem.free
    lacking[untied.site, untied.source] = False
    if lacking.any():
        names = listing(np.array(problem.model.names)[lacking.any(axis=0)])
        raise InputError(
            f"Some sites depend on {names} at the estimate but not near the start, so nodewise left that out of their "
            f"regressions. {_START_NEARER}"
        )


def _check_agreement(problem: Problem, copies: np.ndarray, matrix: Any, mean: np.ndarray) -> None:
    """Copies of a nonlinear energy's parameter may end at b and −b, with a valley between them."""
    objective = problem.objective(NAMED["pl"])
    groups = np.split(copies[matrix.indices], matrix.indptr[1:-1])
    groups = [group if group.size else np.array([value]) for group, value in zip(groups, mean, strict=True)]
    # One parameter's change of sign shows in its extremes, and a whole vector's in the first and last sites.
    extremes = np.array([(group.min(), group.max()) for group in groups])
    first_and_last = np.array([group[[0, -1]] for group in groups])
    for one, other in (extremes.T, first_and_last.T):
        between, *ends = (evaluate(objective, problem.cast(at))[0] for at in ((one + other) / 2, one, other))
        if between > max(ends) + problem.table.observation_weight:
            name = problem.model.names[np.argmax(abs(one - other) * problem.scale.logit_scale)]
            raise InputError(
                f"The sites' estimates of {name} lie at different maxima, so their mean is no estimate. {_START_NEARER}"
            )


@program
def _site_gradients(m: Criterion, theta: Array, rows: Any) -> Array:
    def one(site: Array) -> Array:
        weights = jnp.broadcast_to(site, (len(rows.weight), len(site)))
        return total_and_gradient(m, theta, rows._replace(data=rows.data._replace(weights=weights)))[1]

    return jax.lax.map(one, jnp.eye(len(m.model.sizes), dtype=theta.dtype))


def _unidentified_copies(untied: Problem) -> np.ndarray:
    """A mask of the free copies that their site identifies at no point near the start.

    A nonlinear energy may be flat or undefined on one side of its start, so several points are tried.
    """
    unpenalised = replace(untied, ridge=np.zeros_like(untied.ridge))
    unidentified = np.ones(untied.free.sum(), bool)
    for point in points_near(untied.theta):
        directions = unidentified_directions(
            unpenalised, neighborhoods.flips(), np.where(untied.free, point, untied.theta)
        )
        unidentified &= parameters_in(directions * untied.scale.logit_scale[untied.free, None], untied.dtype)
        if untied.has_linear_model or not unidentified.any():
            break
    return unidentified


def _check_each_site(untied: Problem) -> None:
    """A penalty would settle what a site cannot identify, each site in its own way, and the average would be wrong."""
    if untied.model.size > 2000 or _unidentified_copies(untied).any():
        raise InputError(
            "In this model a site may not identify its own copies of the parameters, so their average under a penalty "
            "could be wrong. Use pl."
        )


def without_advice_to_marginalize(table: Table) -> Table:
    """With advice on partial rows that a nodewise fit can follow."""
    remedy = (
        "A nodewise fit cannot use partial rows. A joint one can: give --estimator pl --missing marginalize "
        "(pl in place of nodewise, and missing='marginalize')."
    )

    def reworded(note: str) -> str:
        if isinstance(note, Note) and note.topic is Topic.DROPPED_ROWS and note.remedy:
            return Note(note.finding, remedy, topic=note.topic)
        return note

    notes = tuple(map(reworded, table.notes))
    return table if notes == table.notes else replace(table, notes=notes)


def untie(problem: Problem) -> Problem:
    """The problem of the untied model. A parameter's penalties are shared among its copies."""
    if not problem.model.definition.is_identifiable:
        raise InputError("nodewise averages each site's estimates, which means nothing for hidden units. Use pl.")
    if problem.table.has_gaps:
        raise InputError(
            "nodewise has no joint distribution over which to sum missing cells. Use --estimator pl (estimator='pl'), "
            "or --missing drop (missing='drop')."
        )
    site, source = uses(problem)
    copies = {name: getattr(problem, name)[source] for name in ("theta", "given", "free")}
    for name in ("ridge", "l1"):
        copies[name] = None if (s := getattr(problem, name)) is None else (s / np.bincount(source))[source]
    untied = replace(problem, model=Untied(problem.model, site, source, problem.theta), **copies)
    if not untied.free_unpenalised[untied.free].all() and not problem.model.definition.is_sitewise:
        _check_each_site(untied)
    return untied


def averaging(source: np.ndarray, kept: Any = True) -> Any:
    """The sparse matrix that averages each parameter's copies, with those that are not `kept` as zero."""
    from scipy.sparse import csr_array

    matrix = csr_array((kept / np.bincount(source)[source], (source, np.arange(len(source)))))
    matrix.eliminate_zeros()
    return matrix


def averaged(problem: Problem, untied: Problem, outcome: Estimate, matrix: Any) -> Estimate:
    """The untied problem's outcome, for the parameters of this one."""
    theta = np.where(problem.free, matrix @ outcome.minimum.theta, problem.theta)
    if outcome.diagnosis.status == Status.CONVERGED and not problem.has_linear_model:
        assert isinstance(untied.model, Untied)
        _check_dependence(problem, untied.model, theta)
        _check_agreement(problem, outcome.minimum.theta, matrix, theta)
    sandwich = replace(outcome.covariance, linear=matrix)
    return outcome._replace(minimum=outcome.minimum._replace(theta=theta), covariance=sandwich)


@dataclass(frozen=True)
class Nodewise(Procedure):
    """Pseudolikelihood on the untied model, then a linear map that averages the copies and their covariance."""

    name = "nodewise"

    @property
    def traits(self) -> Traits:
        return Traits({"estimator": self.name}, takes_partial_rows=False, is_one_minimum=True)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        untied = untie(problem)  # which refuses what cannot be untied, before any fit
        if not problem.has_linear_model:
            # From a joint estimate, all the sites climb the same maximum.
            joint = Maximise(NAMED["pl"]).run(problem, options, loop)
            if joint.diagnosis.status == Status.CONVERGED:
                problem = problem.starting_at(joint.minimum.theta)
                untied = untie(problem)
        assert isinstance(untied.model, Untied)
        outcome = Maximise(NAMED["pl"]).run(untied, options, loop)
        return averaged(problem, untied, outcome, averaging(untied.model.source))
