"""log Z by annealing in both directions, which is repeated with more steps until its two bounds meet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from ..errors import plural, warn
from ..keywords import Keyword
from ..limits import limits
from ..runtime.progress import Progress, stage
from .annealing import Annealer, burn_in_sweeps
from .bounds import Estimate, from_both_sides
from .kernels import sweep_time, with_one_hot_moves
from .known_rows import KnownRows
from .narrow_modes import Weighted, corners, narrow_modes
from .query import Query

_MET = 0.2  # the nats between bounds that have met
_AIM = 0.16  # A longer run aims for this gap, so that one more is seldom needed.
_WIDE = 1.0  # the gap that draws a warning even if the user chose the number of steps
_FEWEST_STEPS = 50  # of the first run, however slow a sweep is
_MOST_STEPS = 2**16
_LEAST_GROWTH = 2
_MOST_GROWTH = 8
_FEWEST_ROWS_TO_CROSS = 10  # Fewer rows may all lie in a light mode by chance, and then support no upper bound.
_CHAINS_PER_PROBE = 8
_PROBED_CORNERS = 4
_ACCELERATOR_SPEEDUP = 30
_VISIT_WORK = 3e8  # the nanoseconds of sweeps between two updates of the progress
_WORK_PER_STATE = 25  # A sweep takes at least this many nanoseconds for each state of each site.


class Case(NamedTuple):
    """The result for one distinct row of y, after annealing in `steps` steps.

    Attributes:
        has_rows: whether the reverse chains started from rows. If not, `estimate.upper` is not a bound.
        samples: the forward chains.
    """

    estimate: Estimate
    steps: int
    has_rows: bool
    samples: Weighted


@dataclass(frozen=True)
class _Lengths:
    """The steps of the `first` run, the `most` of any run, and the sweeps between two updates of the progress."""

    first: int
    most: int
    visit: int

    def after(self, steps: int, gap: float, chains: int) -> int | None:
        """The steps of the next run, or None if there should be none."""
        if gap <= _meeting_gap(chains) or _LEAST_GROWTH * steps > self.most:
            return None
        # Part of the gap falls as 1/steps, and its margins fall as 1/√steps.
        growth = np.clip((gap / _AIM) ** 1.7, _LEAST_GROWTH, _MOST_GROWTH)
        longer = math.ceil(growth * steps)
        return self.most if _LEAST_GROWTH * longer > self.most else longer


def _meeting_gap(chains: int) -> float:
    """The gap at which the bounds have met. Each margin includes one chain's share, which no more steps can remove."""
    return max(_MET, 4 / chains)


def _lengths(query: Query, chains: int, steps: int | None) -> _Lengths:
    """The lengths that the work allows. It is estimated and not timed, so that a seed always gives one result."""
    model = query.model
    step_work = chains * (sweep_time(model, query.kernel, query.y_at(0)) + _WORK_PER_STATE * sum(model.sizes))
    if jax.default_backend() != "cpu":
        step_work /= _ACCELERATOR_SPEEDUP
    visit = math.ceil(_VISIT_WORK / step_work)
    if steps is not None:
        return _Lengths(steps, steps, visit)
    affordable = int(limits().annealing_work / (2 * step_work * len(query.cases()[0])))
    first = min(max(affordable // _MOST_GROWTH, _FEWEST_STEPS), limits().first_annealing_steps)
    return _Lengths(first, min(max(affordable, first), _MOST_STEPS), visit)


def annealed_cases(query: Query, known: KnownRows, chains: int, steps: int | None, seed: int) -> list[Case]:
    """The result for each distinct row of y. If `steps` is None, each is annealed for as long as it needs."""
    # The rows come from a fixed seed, so that every run on one table finds the same groups, and shares a program.
    kernel = with_one_hot_moves(query.kernel, known.some(np.random.default_rng(0)), query.model.sizes)
    query = replace(query, given_kernel=kernel)
    distinct_rows = query.cases()[0]
    lengths = _lengths(query, chains, steps)
    shares = known.independent_sites(query)
    cases = []
    with stage("annealing") as progress:
        for case, row in enumerate(distinct_rows):
            meter = _Meter(progress, case, len(distinct_rows))
            annealer = Annealer(query, row, shares, np.random.default_rng([seed, case]), lengths.visit, meter.add)
            cases.append(_until_bounds_meet(annealer, known, case, chains, lengths, meter.begin))
    return cases


def _until_bounds_meet(
    annealer: Annealer, known: KnownRows, case: int, chains: int, lengths: _Lengths, begin: Callable[[int, float], None]
) -> Case:
    query = annealer.query
    rng = annealer.rng
    weights = known.weights_in_case(query, case)
    searched = known.some(rng)
    steps = lengths.first
    before: Estimate | None = None
    while True:
        begin(steps, math.inf if before is None else before.gap)
        starts = annealer.starts(chains)
        forward = annealer.forward(starts, steps)
        rows = _rows_to_return_from(annealer, known.x, weights, chains)
        reverse_starts, origins = _reverse_starts(annealer, known.x, rows, forward)
        reverse = annealer.reverse(reverse_starts, starts, steps)
        modes = narrow_modes(query, annealer.row, searched, forward.x, rng, probes=reverse.x[origins < 0])
        has_rows = rows is not None
        estimate = from_both_sides(forward, reverse, modes, starts.error, origins, has_rows)
        if estimate.has_crossed and max(weights.sum(), np.count_nonzero(weights)) < _FEWEST_ROWS_TO_CROSS:
            has_rows = False
            estimate = from_both_sides(forward, reverse, modes, starts.error, origins, has_rows)
        # Bounds that have crossed twice are not short of steps: the rows are unlike the model.
        stays_crossed = estimate.has_crossed and before is not None and before.has_crossed
        longer = None if stays_crossed else lengths.after(steps, estimate.gap, chains)
        if longer is None:
            return Case(estimate, steps, has_rows, forward)
        steps = longer
        before = estimate


def _rows_to_return_from(annealer: Annealer, x: np.ndarray, weights: np.ndarray, chains: int) -> np.ndarray | None:
    """The number of an allowed row of x for each chain, drawn by the weights. It is None if there is no such row."""
    if not weights.any():
        return None
    rows = annealer.rng.choice(len(weights), chains, p=weights / weights.sum())
    rows = rows[np.isfinite(annealer.energies(x[rows]))]
    return np.resize(rows, chains) if len(rows) else None


def _reverse_starts(
    annealer: Annealer, x: np.ndarray, rows: np.ndarray | None, forward: Weighted
) -> tuple[np.ndarray, np.ndarray]:
    """The reverse chains' first states, and their origins as `from_both_sides` takes them.

    They start at those rows of x, or without any at the forward chains' ends. A few start at the corners of least
    energy instead, since an ordered phase that the forward chains missed usually holds a corner.
    """
    chains = len(forward.x)
    if rows is None:
        weights = np.exp(forward.log_weights - forward.log_weights.max())
        starts = forward.x[annealer.rng.choice(chains, chains, p=weights / weights.sum())]
    else:
        starts = x[rows]
    origins = np.arange(chains) if rows is None else rows.copy()
    all_corners = corners(annealer.query.model.sizes)
    energies = annealer.energies(all_corners)
    probed = np.argsort(energies)[: min(np.isfinite(energies).sum(), _PROBED_CORNERS)]
    if len(probed):
        corner_of_probe = np.resize(probed, chains // _CHAINS_PER_PROBE)
        starts[: len(corner_of_probe)] = all_corners[corner_of_probe]
        origins[: len(corner_of_probe)] = -1 - corner_of_probe
    return starts, origins


class _Meter:
    """Shows how far one case's present run has come, or with several cases how many of them are done."""

    def __init__(self, progress: Progress, case: int, cases: int) -> None:
        self._progress = progress
        self._case = case
        self._cases = cases
        self._text = ""
        self._done = 0
        self._sweeps = 1

    def begin(self, steps: int, gap: float) -> None:
        self._text = f"annealing both ways in {plural(steps, 'step')}"
        if math.isfinite(gap):
            self._text += f", since the bounds were {gap:.2g} nats apart"
        self._done = 0
        self._sweeps = 2 * (steps + burn_in_sweeps(steps))
        self.add(0)

    def add(self, sweeps: int) -> None:
        self._done += sweeps
        if self._cases > 1:
            self._progress.update(f"annealing: {self._case:,} of {self._cases:,} cases", self._case / self._cases)
        else:
            self._progress.update(self._text, self._done / self._sweeps)


def judge(cases: list[Case], chose_steps: bool) -> str:
    """What the bounds assume. It also warns if they have crossed, or are far apart."""
    widest = max(cases, key=lambda case: case.estimate.gap)
    crossed = [case.estimate.gap for case in cases if case.estimate.has_crossed]
    if crossed:
        note = (
            f"The bounds on log Z cross by {max(crossed):.2g} nats: annealing found more mass than the rows lead to, "
            "so the model probably has a mode far from the data. The larger log Z is taken as the upper, cautious one, "
            "but the truth may be larger still."
        )
        if max(crossed) > _MET:
            warn(note)
    elif not all(case.has_rows for case in cases):
        note = f"log Z has no upper bound without typical rows to anneal back from. Give them as {Keyword('init')}."
    else:
        note = (
            "The upper bound on log Z treats the rows as drawn from the model. It fails if the model has a mode far "
            "from them that no chain found."
        )
    gap = widest.estimate.gap
    if not widest.estimate.has_crossed and gap > (
        _WIDE if chose_steps else _meeting_gap(len(widest.samples.log_weights))
    ):
        warn(
            f"After {plural(widest.steps, 'step')}, the forward and reverse annealing chains leave log Z open by "
            f"{gap:.2g} nats, and the estimate may be too low. Raise {Keyword('steps')}."
        )
    return note
