"""What the three fitting functions share: from a table and a start to a judged result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from ..data.roles import parsed_na
from ..data.table import Table
from ..errors import InputError, warn
from ..fitting.diagnosis import UNCHECKED
from ..inference.known import Known
from ..notes import Topic, about
from ..runtime.devices import device_name
from ..runtime.memory import release_programs
from ..runtime.precision import precision, working_dtype
from ..runtime.progress import Progress
from ..runtime.threads import one_blas_thread
from ..sampling.query import check_counts
from .classification import Classified
from .distribution import Tables
from .em import EM, smoothed
from .graph import Graph
from .likelihoods import Likelihood
from .moments.views import RANK_TEST_LEVEL
from .recipe import LatentRecipe
from .results import LatentFit
from .selection import Selection
from .starts import MAX_STEPS, best_of, random_start, start_count
from .uncertainty import LatentErrors

Fitted = TypeVar("Fitted", bound=LatentFit)
MOST_STATES = 256
_SAME = 1e-3  # states whose tables all differ by less than this are one


@contextmanager
def working_scope(starts: int, seed: int, max_steps: int | None, progress: bool | None) -> Iterator[Progress]:
    """The working scope, once the common options are checked."""
    check_counts(seed=seed, max_steps=MAX_STEPS if max_steps is None else max_steps)
    if not isinstance(starts, int | np.integer) or not 0 <= starts <= 100_000:
        raise InputError(f"starts is the number of random starts, from 0 to 100,000; got {starts!r}.")
    release_programs()
    with precision(working_dtype(None)), one_blas_thread(), Progress(progress) as display:
        yield display


def state_counts(k: Any) -> list[int]:
    k = k.tolist() if isinstance(k, np.ndarray) else k
    counts = list(k) if isinstance(k, range | list | tuple | set) and len(k) <= MOST_STATES else [k]
    if not counts or not all(isinstance(count, int | np.integer) and 1 <= count <= MOST_STATES for count in counts):
        raise InputError(f"k must be a whole number from 1 to {MOST_STATES}, or a list or range of them; got {k!r}.")
    return [int(count) for count in counts]


def over_k(k: Any, fit: Callable[[int], Fitted]) -> Any:
    """One fit, which warns of its faults, or for several k a `Selection`, whose table shows them."""
    if isinstance(k, Iterable) and getattr(k, "ndim", None) != 0:
        return Selection(fits={count: fit(count) for count in sorted(set(state_counts(k)))})
    return warned(fit(state_counts(k)[0]))


def warned(result: Fitted) -> Fitted:
    for note in about(result.notes, Topic.NO_VARIATION):
        warn(note)
    if not result.converged:
        warn(result.notes[-1])
    return result


def description(table: Table, na: Any, seed: int, **more: Any) -> dict[str, Any]:
    """A result's attributes that come from its table."""
    settings = {
        "na": parsed_na(na),
        "named": table.named,
        "seed": int(seed),
        "device": device_name(None),
        **table.dependence.settings(),
        **more,
    }
    return {"coding": table.coding, "n": int(table.n) if table.n.is_integer() else table.n, "_settings": settings}


def no_start(states: str, cause: str) -> list[str]:
    """The note where there is no moment start for these `states`, such as `3 classes`."""
    return [f"Moments cannot identify {states} here, since {cause}. EM ran from random starts alone."]


def weak_start(states: str, p: float) -> list[str]:
    """A note if the rank check's p-value leaves these `states` in doubt."""
    doubt = f"The rank check cannot confirm {states} (p = {p:.2g})"
    return [f"{doubt}, so the moment start is weak, and the random starts matter."] * (p > RANK_TEST_LEVEL)


def unpolished(
    kind: type[Fitted], theta: np.ndarray, value: float, doubts: list[str], notes: Iterable[str], **known: Any
) -> Fitted:
    """The moment estimate as a result. `known` has its graph and `description`."""
    cells = kind._likelihood(known["graph"]).layout.cells(theta)
    return kind(
        theta=cells,
        log_likelihood=value,
        status="singular" if doubts else "converged",
        starts=(),
        boundary=np.zeros(len(cells), bool),
        notes=(*notes, "This is the moment estimate, without EM, so it has no standard errors.", *doubts),
        errors=Known(),
        **known,
    )


def polished(
    kind: type[Fitted],
    em: EM,
    table: Table,
    start: np.ndarray | None,
    starts: int,
    max_steps: int | None,
    notes: Iterable[str],
    *,
    draw: Callable[[Likelihood, np.random.Generator], np.ndarray] = random_start,
    **known: Any,
) -> Fitted:
    """The best of EM's runs from the moment `start` and from random ones."""
    likelihood, layout, seed = em.likelihood, em.likelihood.layout, known["_settings"]["seed"]
    points = {} if start is None else {"moments": smoothed(start, layout.block)}
    count = max(start_count(em, starts), 0 if points else 1)
    points |= {f"random {i + 1}": draw(likelihood, np.random.default_rng([seed, i])) for i in range(count)}
    best = best_of(em, points, seed, max_steps or MAX_STEPS)
    if not np.isfinite(best.log_likelihood):
        raise InputError("The log-likelihood is not finite from any start. Check the counts and weights.")
    theta, unreached = _tidied(em, best.theta, table.observation_weight)
    if issubclass(kind, Classified):
        theta, shares = _largest_first(em, theta)
        known["_settings"] |= {"shares": shares.tolist()}
        known["recipe"] = LatentRecipe(table, em, theta, draw)
    errors = LatentErrors(em, theta, kind(**known).names, table)
    known["_settings"] |= {"starts_at_best": best.reached}
    remarks = [
        (_ALONE.format(len(points)), len(points) > 2 and best.reached == 1),
        (_BOUNDARY.format(errors.boundary.sum()), errors.boundary.any()),
        (_MODEL_BASED, errors.model_based),
    ]
    status = "converged"
    verdict: str = UNCHECKED
    cells = layout.cells(theta)
    if twins := _twins(layout.graph, layout.tables(cells)):
        status, verdict = "singular", _TWINS.format(twins)
    elif not best.converged or (
        errors.ready and not errors.undetermined.any() and errors.decrement**2 > 0.01 * table.observation_weight
    ):
        status, verdict = "max_steps", _MAX_STEPS.format(best.steps)
    result = kind(
        theta=cells,
        log_likelihood=best.log_likelihood,
        status=status,
        starts=best.starts,
        boundary=errors.boundary,
        notes=(*notes, *(text for text, holds in remarks if holds), verdict),
        errors=errors if status == "converged" else Known.withheld(np.ones(len(cells), bool)),
        **known,
    )
    return result._checked() if errors.ready or unreached else result


def _tidied(em: EM, theta: np.ndarray, observation_weight: float) -> tuple[np.ndarray, bool]:
    """θ with its rows that no data reach made uniform; and whether there are any.

    Such a row could be anything, and must not pass for a certain 0 or 1.
    """
    block, counts = em.block, em.evaluate(theta).counts
    unreached = np.flatnonzero(np.bincount(block, counts[: len(block)])[block] < 1e-6 * observation_weight)
    theta = theta.copy()
    theta[unreached] = 1 / np.bincount(block)[block[unreached]]
    return theta, bool(unreached.size)


def _largest_first(em: EM, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """θ with its states from the commonest to the rarest, and their shares."""
    layout = em.likelihood.layout
    visits = em.likelihood.visits(theta, em.evaluate(theta).counts, em.host_rows)
    shares = visits / visits.sum()
    profile = np.hstack([theta[layout.index[x]] for x in layout.graph.leaves]).round(3)
    order = np.lexsort([*-profile.T[::-1], -shares.round(4)])
    return layout.relabelled(theta, dict.fromkeys(layout.graph.hidden, order)), shares[order]


def _twins(graph: Graph, tables: Tables) -> str:
    """Two states that act alike on everything, in words. Variables that share their labels are judged together."""
    groups = {frozenset(next((own for own in graph._alike if h in own), [h])): h for h in reversed(list(graph.hidden))}
    for group, h in groups.items():
        effects = [
            np.moveaxis(tables[key], axis, 0).reshape(graph.sizes[h], -1)
            for key, scope in graph.scopes.items()
            for axis, v in enumerate(scope)
            if v in group and key != v
        ]
        rows = np.hstack(effects) if effects else np.zeros((0, 0))
        for a, b in combinations(range(len(rows)), 2):
            if abs(rows[a] - rows[b]).max() < _SAME:
                return f"{a} and {b}" + f" of {h}" * (len(groups) > 1)
    return ""


_ALONE = "Only one of {} starts reached this log-likelihood, so a higher one may exist. Raise --starts (starts=)."
_BOUNDARY = (
    "Probabilities on the boundary, at 0 or 1: {:,}. They have no standard error, and the others' errors take them as "
    "known. The intervals do not, and these have one too."
)
_MODEL_BASED = (
    "Given their lengths and weights, there are too few sequences for a sandwich, so the errors are the inverse "
    "Hessian's, and assume the model."
)
_TWINS = "Singular: the hidden states {} are identical, so the data support fewer than were asked for. Use fewer."
_MAX_STEPS = "Not converged after {:,} EM steps, so no standard errors are given. Raise --max-steps (max_steps=)."
