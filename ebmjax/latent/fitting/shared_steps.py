"""The steps that `fit_graph`, `fit_classes` and `fit_hmm` share, from a table and a start to a result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from ...data.roles import parsed_na
from ...data.table import Table
from ...errors import InputError, warn
from ...fitting.checks.diagnosis import UNCHECKED
from ...inference.known import Known
from ...keywords import Keyword
from ...notes import Note, Remedy, Topic, about
from ...runtime.devices import device_name
from ...runtime.memory import release_programs
from ...runtime.precision import precision, working_dtype
from ...runtime.progress import Progress
from ...runtime.threads import one_blas_thread
from ...sampling.query import check_counts
from ..em.likelihoods import Likelihood
from ..em.runs import EM, smoothed
from ..em.starts import MAX_STEPS, BestRun, best_of, random_start, start_count
from ..graphs.distribution import Tables
from ..graphs.graph import Graph
from ..inference.recipe import LatentRecipe
from ..inference.uncertainty import LatentErrors
from ..moments.views import RANK_TEST_LEVEL
from ..results.base import LatentFit
from ..results.classification import Classified
from ..results.selection import Selection

Fitted = TypeVar("Fitted", bound=LatentFit)
MOST_STATES = 256
_IDENTICAL_STATES = 1e-3  # two states are identical if all their tables differ by less than this
_MOST_SQUARED_DECREMENT = 0.01  # a converged fit is within about a tenth of a standard error of the maximum
_UNREACHED_COUNT = 1e-6  # a row of probabilities with fewer expected observations than this has no data


@dataclass(frozen=True)
class EMOptions:
    """How EM is run: its number of random starts, their seed, and the most steps from one start."""

    starts: int
    seed: int
    max_steps: int | None
    random_start: Callable[[Likelihood, np.random.Generator], np.ndarray] = random_start

    def __post_init__(self) -> None:
        check_counts(seed=self.seed, max_steps=MAX_STEPS if self.max_steps is None else self.max_steps)
        if not isinstance(self.starts, int | np.integer) or not 0 <= self.starts <= 100_000:
            raise InputError(
                f"{Keyword('starts')} is the number of random starts, from 0 to 100,000; got {self.starts!r}."
            )

    def for_states(self, k: int) -> "EMOptions":
        """The options for k hidden states. One state has one optimum, and so needs no random starts."""
        return self if k > 1 else replace(self, starts=0)


@contextmanager
def working_scope(progress: bool | None) -> Iterator[Progress]:
    """The scope of a latent fit: the working precision, one BLAS thread, and the display of progress."""
    release_programs()
    with precision(working_dtype(None)), one_blas_thread(), Progress(progress) as display:
        yield display


def state_counts(k: Any) -> list[int]:
    """The numbers of hidden states that a user asked for, as a checked list."""
    k = k.tolist() if isinstance(k, np.ndarray) else k
    counts = list(k) if isinstance(k, range | list | tuple | set) and len(k) <= MOST_STATES else [k]
    if not counts or not all(isinstance(count, int | np.integer) and 1 <= count <= MOST_STATES for count in counts):
        raise InputError(f"k must be a whole number from 1 to {MOST_STATES}, or a list or range of them; got {k!r}.")
    return [int(count) for count in counts]


def fit_each_k(k: Any, fit: Callable[[int], Fitted]) -> Any:
    """The fit for one k, with its warnings raised, or for several k a `Selection`, whose table shows each status."""
    if isinstance(k, Iterable) and getattr(k, "ndim", None) != 0:
        return Selection(fits={count: fit(count) for count in sorted(set(state_counts(k)))})
    return with_warnings_raised(fit(state_counts(k)[0]))


def with_warnings_raised(result: Fitted) -> Fitted:
    """Warn if the fit did not converge or lacks some standard errors, and return the fit."""
    for note in about(result.notes, Topic.NO_VARIATION):
        warn(note)
    if not result.converged:
        warn(result.notes[-1])
    return result


def table_attributes(table: Table, na: Any, seed: int, **more_settings: Any) -> dict[str, Any]:
    """The attributes of a result that describe its table and how that was read."""
    settings = {
        "na": parsed_na(na),
        "named": table.named,
        "seed": int(seed),
        "device": device_name(None),
        **table.dependence.settings(),
        **more_settings,
    }
    n = int(table.n) if table.n.is_integer() else table.n
    return {"coding": table.coding, "n": n, "_settings": settings}


def no_start(states: str, cause: str) -> list[str]:
    """The note that the method of moments gives EM no start for these `states`, such as `3 classes`."""
    return [f"Moments cannot identify {states} here, since {cause}. EM ran from random starts alone."]


def weak_start(states: str, p: float) -> list[str]:
    """A note that the moment estimate is a weak start, if the p-value of `rank_test` does not confirm the `states`."""
    if p > RANK_TEST_LEVEL:
        finding = f"The rank check cannot confirm {states} (p = {p:.2g})"
        return [f"{finding}, so the moment start is weak, and the random starts matter."]
    return []


def fit_by_em(
    kind: type[Fitted],
    em: EM,
    table: Table,
    moment_start: np.ndarray | None,
    options: EMOptions,
    notes: Iterable[str],
    attributes: dict[str, Any],
) -> Fitted:
    """The best of EM's runs from the moment start and from random ones, as a result of this kind.

    `attributes` are the result's graph and its `table_attributes`.
    """
    layout = em.likelihood.layout
    starts = _starting_points(em, moment_start, options)
    best = best_of(em, starts, options.seed, options.max_steps or MAX_STEPS)
    if not np.isfinite(best.log_likelihood):
        raise InputError("The log-likelihood is not finite from any start. Check the counts and weights.")
    theta, has_unreached_rows = _with_unreached_rows_uniform(em, best.theta, table.observation_weight)

    attributes = attributes | {"_settings": dict(attributes["_settings"])}
    if issubclass(kind, Classified):
        theta, shares = _largest_first(em, theta)
        attributes["_settings"]["shares"] = shares.tolist()
        attributes["recipe"] = LatentRecipe(table, em, theta, options.random_start)
    attributes["_settings"]["starts_at_best"] = best.reached

    cells = layout.cells(theta)
    errors = LatentErrors(em, theta, kind(**attributes).names, table)
    status, status_note = _status(layout.graph, layout.tables(cells), best, errors, table.observation_weight)
    result = kind(
        theta=cells,
        log_likelihood=best.log_likelihood,
        status=status,
        starts=best.starts,
        boundary=errors.boundary,
        notes=(*notes, *_notes_on_optimum(best, errors), status_note),
        errors=errors if status == "converged" else Known.withheld(np.ones(len(cells), bool)),
        **attributes,
    )
    return result.checked() if errors.ready or has_unreached_rows else result


def _starting_points(em: EM, moment_start: np.ndarray | None, options: EMOptions) -> dict[str, np.ndarray]:
    """EM's starts, by their labels. Without a moment start there is at least one random start."""
    starts = {} if moment_start is None else {"moments": smoothed(moment_start, em.block)}
    fewest_random = 0 if starts else 1
    for number in range(max(start_count(em, options.starts), fewest_random)):
        rng = np.random.default_rng([options.seed, number])
        starts[f"random {number + 1}"] = options.random_start(em.likelihood, rng)
    return starts


def _status(
    graph: Graph, tables: Tables, best: BestRun, errors: LatentErrors, observation_weight: float
) -> tuple[str, str]:
    """The status of EM's best run, before any search for flat directions, and the note that explains it."""
    identical = _identical_states(graph, tables)
    if identical:
        finding = f"the hidden states {identical} are identical, so the data support fewer than were asked for"
        return "singular", f"Singular: {finding}. Use fewer."
    # EM's steps can be tiny far from the maximum, so its stopping rule is checked by the Newton decrement if cheap.
    can_check = best.converged and errors.ready and not errors.undetermined.any()
    stopped_short = can_check and errors.decrement**2 > _MOST_SQUARED_DECREMENT * observation_weight
    if not best.converged or stopped_short:
        finding = f"Not converged after {best.steps:,} EM steps, so no standard errors are given."
        return "max_steps", Note(finding, Remedy("Raise {}.", Keyword("max_steps")))
    return "converged", UNCHECKED


def _notes_on_optimum(best: BestRun, errors: LatentErrors) -> Iterator[str]:
    """Notes on an optimum that one start alone reached, on boundary estimates, and on errors that assume the model."""
    if len(best.starts) > 2 and best.reached == 1:
        finding = f"Only one of {len(best.starts)} starts reached this log-likelihood, so a higher one may exist."
        yield Note(finding, Remedy("Raise {}.", Keyword("starts")))
    if errors.boundary.any():
        yield (
            f"Probabilities on the boundary, at 0 or 1: {errors.boundary.sum():,}. They have no standard error, and "
            "the others' errors take them as known. The confidence intervals do not, and every probability has one."
        )
    if errors.model_based:
        yield (
            "Given their lengths and weights, there are too few sequences for a sandwich, so the errors are the "
            "inverse Hessian's, and assume the model."
        )


def _with_unreached_rows_uniform(em: EM, theta: np.ndarray, observation_weight: float) -> tuple[np.ndarray, bool]:
    """θ with a uniform distribution for each row of probabilities that no data reach, and whether there is such a row.

    Such a row could be anything, and must not pass for a certain 0 or 1.
    """
    block = em.block
    row_counts = np.bincount(block, em.evaluate(theta).counts[: len(block)])
    unreached = np.flatnonzero(row_counts[block] < _UNREACHED_COUNT * observation_weight)
    theta = theta.copy()
    theta[unreached] = 1 / np.bincount(block)[block[unreached]]
    return theta, bool(unreached.size)


def _largest_first(em: EM, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """θ with its hidden states in order from the commonest to the rarest, and those states' shares.

    States with equal shares are ordered by the probabilities of their answers.
    """
    layout = em.likelihood.layout
    visits = em.likelihood.visits(theta, em.evaluate(theta).counts, em.host_rows)
    shares = visits / visits.sum()
    profiles = np.hstack([theta[layout.index[leaf]] for leaf in layout.graph.leaves]).round(3)
    order = np.lexsort([*-profiles.T[::-1], -shares.round(4)])
    return layout.relabelled(theta, dict.fromkeys(layout.graph.hidden, order)), shares[order]


def _identical_states(graph: Graph, tables: Tables) -> str:
    """Text such as `0 and 2` for two hidden states that imply the same distributions, or else an empty string.

    Hidden variables that share their labels, because their tables are tied, are judged together.
    """
    first_of_group: dict[frozenset[str], str] = {}
    for hidden in reversed(list(graph.hidden)):
        alike = next((variables for variables in graph._tied_variables if hidden in variables), {hidden})
        first_of_group[frozenset(alike)] = hidden
    for group, hidden in first_of_group.items():
        effects = [
            np.moveaxis(tables[key], axis, 0).reshape(graph.sizes[hidden], -1)
            for key, scope in graph.scopes.items()
            for axis, variable in enumerate(scope)
            if variable in group and key != variable
        ]
        rows = np.hstack(effects) if effects else np.zeros((0, 0))
        for a, b in combinations(range(len(rows)), 2):
            if abs(rows[a] - rows[b]).max() < _IDENTICAL_STATES:
                return f"{a} and {b} of {hidden}" if len(first_of_group) > 1 else f"{a} and {b}"
    return ""
