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
from ..fitting.checks.unidentified import unidentified_directions
from ..fitting.options import Options
from ..fitting.parameters import points_near
from ..fitting.problem import Problem
from ..fitting.procedure import Estimate, Maximise, Procedure, Traits
from ..fitting.runs import Runs
from ..keywords import Keyword
from ..models.model import Model
from ..models.untied import Untied
from ..notes import Note, Remedy, Topic
from ..runtime.programs import program

_MOST_COPIES = 2**22  # sites × parameters, for a model that is not a dense pairwise one
_MOST_CHECKED_COPIES = 2000  # of which the identifiability is checked
_START_FROM_JOINT_FIT = Remedy("Start from a joint fit, by giving it as {}, or use pl.", Keyword("init"))


def site_parameter_pairs(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The sorted pairs in which a site's conditional depends on a parameter, as two arrays of indices."""
    model = problem.model
    d = len(model.sizes)
    if model.definition.regressions is not None:
        return regression_pairs(model)
    if d * model.size > _MOST_COPIES:
        raise InputError(
            f"There are {d * model.size:,} site–parameter pairs to search, and the limit for nodewise and for EBIC is "
            "2^22. Use pl, and cv to select."
        )
    used = _dependence_mask(problem, problem.theta)
    used[0] |= ~used.any(axis=0)  # a parameter that nothing uses keeps one copy, and is then found singular
    return np.nonzero(used)  # type: ignore[return-value]


def regression_pairs(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """`site_parameter_pairs` for a model whose sites are regressions, where they do not depend on the table."""
    assert model.definition.regressions is not None
    place, coefficient = model.definition.regressions.design
    pair_numbers = np.arange(len(model.sizes))[:, None, None] * model.size + place
    return np.divmod(np.unique(pair_numbers[coefficient != 0]), model.size)


def _dependence_mask(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """A mask [D, P] of the sites' dependence on the parameters near θ, as the table's summed gradients show it."""
    m = Criterion(problem.model, NAMED["pl"])
    rows = problem.in_memory("For this model, nodewise or EBIC").rows.sample.packed(problem.rows.capacity)
    gradients = np.array([_site_gradients(m, problem.cast(point), rows) for point in points_near(theta)])
    largest = np.nan_to_num(abs(gradients), posinf=0).max(axis=0)
    return largest > 1e3 * np.finfo(problem.dtype).eps * largest.max(axis=0)


def _check_dependence(problem: Problem, untied: Untied, mean: np.ndarray) -> None:
    """Refuse a nonlinear energy's estimate if a site depends there on a parameter of which it was given no copy."""
    lacking = _dependence_mask(problem, mean) & problem.free
    lacking[untied.site, untied.source] = False
    if lacking.any():
        names = listing(np.array(problem.model.names)[lacking.any(axis=0)])
        raise InputError(
            f"Some sites depend on {names} at the estimate but not near the start, so nodewise left that out of their "
            f"regressions. {_START_FROM_JOINT_FIT}"
        )


def _check_agreement(problem: Problem, copies: np.ndarray, matrix: Any, mean: np.ndarray) -> None:
    """Refuse a nonlinear energy's estimate if copies lie at different maxima, such as b and −b, with a dip between."""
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
                f"The sites' estimates of {name} lie at different maxima, so their mean is no estimate. "
                f"{_START_FROM_JOINT_FIT}"
            )


@program
def _site_gradients(m: Criterion, theta: Array, rows: Any) -> Array:
    """The gradient of each site's term of the criterion, summed over the rows, [D, P]."""

    def of_site(site: Array) -> Array:
        weights = jnp.broadcast_to(site, (len(rows.weight), len(site)))
        return total_and_gradient(m, theta, rows._replace(data=rows.data._replace(weights=weights)))[1]

    return jax.lax.map(of_site, jnp.eye(len(m.model.sizes), dtype=theta.dtype))


def _unidentified_copies(untied: Problem) -> np.ndarray:
    """A mask of the free copies that their site identifies at no point near the start.

    A nonlinear energy may be flat or undefined on one side of its start, so several points are tried.
    """
    unpenalised = replace(untied, l2=Runs.of(np.zeros_like(untied.ridge)))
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
    """Refuse a penalised fit unless each site identifies its own copies.

    Otherwise the penalty would settle them, in a different way for each site, and their average would be wrong.
    """
    if untied.model.size > _MOST_CHECKED_COPIES or _unidentified_copies(untied).any():
        raise InputError(
            "In this model a site may not identify its own copies of the parameters, so their average under a penalty "
            "could be wrong. Use pl."
        )


def without_advice_to_marginalize(table: Table) -> Table:
    """The table, with a remedy for its dropped rows that does not ask a nodewise fit to sum out missing cells."""
    remedy = Remedy(
        "A nodewise fit cannot use partial rows. A joint one can: give {} and {}.",
        Keyword("estimator", "pl"),
        Keyword("missing", "marginalize"),
    )

    def with_remedy(note: str) -> str:
        if isinstance(note, Note) and note.topic is Topic.DROPPED_ROWS and note.remedy:
            return Note(note.finding, remedy, topic=note.topic)
        return note

    notes = tuple(map(with_remedy, table.notes))
    return table if notes == table.notes else replace(table, notes=notes)


def untie(problem: Problem) -> Problem:
    """The problem in which each site has its own copy of every parameter that it uses. Copies share the penalties."""
    if not problem.model.definition.is_identifiable:
        raise InputError("nodewise averages each site's estimates, which means nothing for hidden units. Use pl.")
    if problem.table.has_missing_cells:
        raise InputError(
            f"nodewise has no joint distribution over which to sum missing cells. Use {Keyword('estimator', 'pl')}, "
            f"or {Keyword('missing', 'drop')}."
        )
    site, source = site_parameter_pairs(problem)
    copies = {name: getattr(problem, name)[source] for name in ("theta", "given", "free")}
    copy_count = np.bincount(source)
    copies["l2"] = Runs.of((problem.ridge / copy_count)[source])
    copies["l1"] = None if problem.l1 is None else (problem.l1 / copy_count)[source]
    untied = replace(problem, model=Untied(problem.model, site, source, problem.theta), **copies)
    if not untied.free_unpenalised[untied.free].all() and not problem.model.definition.is_sitewise:
        _check_each_site(untied)
    return untied


def averaging_matrix(source: np.ndarray, kept: Any = True) -> Any:
    """The sparse matrix that averages each parameter's copies, with those that are not `kept` as zero."""
    from scipy.sparse import csr_array

    matrix = csr_array((kept / np.bincount(source)[source], (source, np.arange(len(source)))))
    matrix.eliminate_zeros()
    return matrix


def averaged_estimate(problem: Problem, untied: Problem, estimate: Estimate, matrix: Any) -> Estimate:
    """The `untied` problem's estimate as one of the tied `problem`. The `matrix` averages the copies."""
    theta = np.where(problem.free, matrix @ estimate.minimum.theta, problem.theta)
    if estimate.diagnosis.status == Status.CONVERGED and not problem.has_linear_model:
        assert isinstance(untied.model, Untied)
        _check_dependence(problem, untied.model, theta)
        _check_agreement(problem, estimate.minimum.theta, matrix, theta)
    sandwich = replace(estimate.covariance, linear=matrix)
    return estimate._replace(minimum=estimate.minimum._replace(theta=theta), covariance=sandwich)


@dataclass(frozen=True)
class Nodewise(Procedure):
    """Pseudolikelihood on the untied model, then a linear map that averages the copies and their covariance."""

    name = "nodewise"

    @property
    def traits(self) -> Traits:
        return Traits({"estimator": self.name}, takes_partial_rows=False, is_one_minimum=True)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        untied = untie(problem)  # this refuses a model that cannot be untied, before any fit
        if not problem.has_linear_model:
            # From a joint estimate, all the sites climb the same maximum.
            joint = Maximise(NAMED["pl"]).run(problem, options, loop)
            if joint.diagnosis.status == Status.CONVERGED:
                problem = problem.starting_at(joint.minimum.theta)
                untied = untie(problem)
        assert isinstance(untied.model, Untied)
        estimate = Maximise(NAMED["pl"]).run(untied, options, loop)
        return averaged_estimate(problem, untied, estimate, averaging_matrix(untied.model.source))
