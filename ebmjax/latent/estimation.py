"""What the three fitting functions share: from a table and a start to a judged result."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from ..data.roles import parsed_na
from ..data.table import Table
from ..engine.parallel import one_blas_thread
from ..engine.precision import precision, working_dtype
from ..engine.progress import Progress
from ..engine.reduction import Rows
from ..errors import FitWarning, InputError, printable
from ..fitting.diagnosis import UNCHECKED
from ..fitting.uncertainty import Stored
from ..sampling.query import check_counts
from .errors import LatentSandwich
from .likelihoods import Likelihood
from .polishing import EM, MAX_STEPS, random_start, smoothed
from .results import LatentFit, Selection

Fitted = TypeVar("Fitted", bound=LatentFit)
MOST_STATES = 256
_SAME = 1e-3  # states whose tables all differ by less than this are one


@contextmanager
def working_scope(starts: int, seed: int, max_steps: int | None, progress: bool | None) -> Iterator[Progress]:
    """The working scope, once the common options are checked."""
    check_counts(seed=seed, max_steps=MAX_STEPS if max_steps is None else max_steps)
    if not isinstance(starts, int | np.integer) or not 0 <= starts <= 100_000:
        raise InputError(f"starts is the number of random starts, from 0 to 100,000; got {starts!r}.")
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
    return warned(fit(state_counts(k)[0]), 4)


def warned(result: Fitted, level: int) -> Fitted:
    if not result.converged:
        warnings.warn(printable(result.notes[-1]), FitWarning, stacklevel=level)
    return result


def em_on(likelihood: Likelihood, table: Table, progress: Progress) -> EM:
    x, _, weight, weight2 = table.merged()
    dtype = working_dtype(None)
    return EM(likelihood, Rows(x, weight.astype(dtype), weight2.astype(dtype)), progress)


def description(table: Table, na: Any, seed: int, **more: Any) -> dict[str, Any]:
    """A result's attributes that come from its table."""
    settings = {"na": parsed_na(na), "named": table.named, "seed": int(seed), **more}
    return {"coding": table.coding, "n": int(table.n) if table.n.is_integer() else table.n, "_settings": settings}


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
        _uncertainty=Stored({}),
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
    ordered: bool = False,
    **known: Any,
) -> Fitted:
    """The best of EM's runs from the moment `start` and from random ones. `ordered` puts common states first."""
    likelihood, layout, seed = em.likelihood, em.likelihood.layout, known["_settings"]["seed"]
    points = {} if start is None else {"moments": smoothed(start, layout.block)}
    count = starts if points else max(starts, 1)
    points |= {f"random {i + 1}": draw(likelihood, np.random.default_rng([seed, i])) for i in range(count)}
    end, converged, report = em.best_of(points, seed, max_steps or MAX_STEPS)
    theta, notes = end.theta, list(notes)
    if not np.isfinite(end.value):
        raise InputError("The log-likelihood is not finite from any start. Check the counts and weights.")
    if ordered:
        leaf = layout.index[next(iter(layout.graph.leaves))]
        root = layout.index[next(iter(layout.graph.hidden))]
        mass = theta[root] if len(layout.graph.hidden) == 1 else em.counts(theta)[1][leaf].sum(axis=1)
        profile = np.hstack([theta[layout.index[x]] for x in layout.graph.leaves]).round(3)
        order = np.lexsort([*-profile.T[::-1], -(mass / mass.sum()).round(4)])
        theta = layout.relabelled(theta, dict.fromkeys(layout.graph.hidden, order))
    agreeing = sum(run.log_likelihood > end.value - 0.01 - 1e-5 * em.n * (not run.finished) for run in report)
    if len(report) > 2 and agreeing == 1 and len(em.host_rows.weight) < 2**13:
        notes.append(
            f"Only one of {len(report)} starts reached this log-likelihood, so a higher one may exist. Raise --starts "
            "(starts=)."
        )

    grain = max(min(float(table.counts.min()), 1), 1e-9 * table.n)
    # A row that no data reach could be anything, and must not pass for a certain 0 or 1.
    unreached = np.flatnonzero(
        np.bincount(layout.block, em.counts(theta)[1][: len(layout.block)])[layout.block] < 1e-6 * grain
    )
    theta[unreached] = 1 / np.bincount(layout.block)[layout.block[unreached]]
    names = kind._names_for(layout.graph, known["coding"])
    twins = _twins(likelihood, theta)
    errors = LatentSandwich(em, theta, names, grain, bool(twins) or not converged)
    status = "converged"
    if errors.boundary.any():
        notes.append(
            f"{errors.boundary.sum():,} probabilities are on the boundary, at 0 or 1. They have no standard error, and "
            "the others' errors take them as known."
        )
    if errors.model_based:
        notes.append(
            "There are too few sequences for a sandwich, so the errors are the inverse Hessian's, and assume the model."
        )
    if twins:
        status = "singular"
        notes.append(f"Singular: {twins}, so the data support fewer states than were asked for. Lower their number.")
    elif not converged or (
        errors.ready and not errors.undetermined.any() and errors.decrement > 0.1 * math.sqrt(grain)
    ):
        status, errors._doubt = "max_steps", True
        notes.append(
            f"Not converged after {end.steps:,} EM steps, so no standard errors are given. Raise --max-steps "
            "(max_steps=)."
        )
    else:
        notes.append(UNCHECKED)
    result = kind(
        theta=layout.cells(theta),
        log_likelihood=end.value,
        status=status,
        starts=tuple(report),
        boundary=errors.boundary,
        notes=tuple(notes),
        _uncertainty=errors,
        **known,
    )
    return result._checked() if errors.ready or unreached.size else result


def _twins(likelihood: Likelihood, theta: np.ndarray) -> str:
    """Two states of a hidden variable that act alike on everything, in words."""
    graph, layout = likelihood.graph, likelihood.layout
    tables: Mapping[Any, np.ndarray] = layout.tables(layout.cells(theta))
    for h, k in graph.hidden.items():
        effects = [
            np.moveaxis(tables[key], scope.index(h), 0).reshape(k, -1)
            for key, scope in graph.scopes.items()
            if h in scope and key != h
        ]
        # An HMM's graph ends after two steps, so only its first has all the effects of a state.
        if not effects or (type(likelihood) is not Likelihood and h != "h1"):
            continue
        rows = np.hstack(effects)
        for a, b in combinations(range(k), 2):
            if abs(rows[a] - rows[b]).max() < _SAME:
                return f"states {a} and {b} of {h if type(likelihood) is Likelihood else 'the chain'} are identical"
    return ""
