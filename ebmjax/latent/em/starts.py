"""EM's starting points: how many to draw, how to draw them, and which runs to continue to full precision."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...engine.rows import Rows
from ...engine.status import Status
from .acceleration import normalised
from .likelihoods import ChainLikelihood, Likelihood
from .runs import EM, smoothed

MAX_STEPS = 20_000
# EM stops once a cycle of three steps gains less than this in log-likelihood, for each row.
_ROUGH_GAIN = 1e-7  # while starts are compared
_SAMPLE_GAIN = 1e-5  # while they are compared on a sample
_FINAL_GAIN = 1e-12  # for the runs that are continued to full precision
_ROUGH_STEPS = 600  # the most steps from each start while starts are compared
_SAMPLE_ROWS = 4096  # the size of the sample on which the starts for a large table are compared
_FEWEST_FINISHED = 3  # At least this many runs are continued, if their log-likelihoods are near the best.
_NEAR_BEST = 5.0  # the difference in log-likelihood within which a run is near the best
_SAME_OPTIMUM = 0.01  # the difference in log-likelihood within which two runs have reached the same optimum

_MOST_DEFAULT_STARTS = 200
_DEFAULT_WORK = 2**23  # One step of all the default starts computes about this many numbers.
_CHAIN_COST = 5  # An HMM's forward recursion is this many times slower for each number, since a CPU does not batch it.


class Start(NamedTuple):
    """One run of EM, with its log-likelihood on all rows. Only the best runs are `finished` to full precision."""

    label: str
    log_likelihood: float
    steps: int
    finished: bool


class BestRun(NamedTuple):
    """Where the best run of EM ended, how many runs `reached` that optimum, and a record of all the runs."""

    theta: np.ndarray
    log_likelihood: float
    steps: int
    converged: bool
    reached: int
    starts: tuple[Start, ...]


class AtLeast(int):
    """A default number of starts, which grows where starts are cheap. A caller's own number is taken as it is."""


def start_count(em: EM, starts: int) -> int:
    """The number of random starts. A default depends on the table's and the model's sizes alone, on any device."""
    if not isinstance(starts, AtLeast):
        return starts
    cost = em.step_work() * (_CHAIN_COST if isinstance(em.likelihood, ChainLikelihood) else 1)
    return max(int(starts), min(_DEFAULT_WORK // cost, _MOST_DEFAULT_STARTS))


def random_start(likelihood: Likelihood, rng: np.random.Generator) -> np.ndarray:
    """A θ with Dirichlet(1) conditional distributions, and small contrasts for any log-potentials.

    A variable without parents is uniform, so that each of its states gets some of the rows.
    """
    layout = likelihood.layout
    theta = np.concatenate([rng.exponential(size=len(layout.block)), rng.normal(0, 0.2, layout.contrasts.shape[1])])
    for key, index in layout.index.items():
        if index.ndim == 1 and layout.graph._is_conditional(key):
            theta[index] = 1
    return normalised(theta, layout.block)


def best_of(em: EM, starts: Mapping[str, np.ndarray], seed: int, max_steps: int) -> BestRun:
    """Run every start to a loose tolerance, on a sample if the table is large, and finish the best on all rows."""
    labels = list(starts)
    rough_em = _on_a_sample(em, seed) if len(starts) > 1 else em
    is_sampled = rough_em is not em
    rough_gain = _SAMPLE_GAIN if is_sampled else _ROUGH_GAIN
    first = rough_em.run(np.array(list(starts.values())), rough_gain, min(_ROUGH_STEPS, max_steps))
    rough_values = _lowest_if_failed(first.point.value)
    values = _lowest_if_failed(em.evaluate(first.point.theta).value if is_sampled else rough_values)

    ranked = np.argsort(-values, kind="stable")
    if is_sampled:
        # A run on all rows is costly, so only the best start and the moment start are finished. They are smoothed,
        # since a probability that is zero in the sample need not be zero in the table.
        chosen = np.array([i for i in ranked if i == ranked[0] or labels[i] == "moments"])
        theta = np.array([smoothed(first.point.theta[i], em.block, 1e-3) for i in chosen])
    else:
        chosen = ranked[: max(_FEWEST_FINISHED, len(starts) // 10)]
        chosen = chosen[values[chosen] >= values.max() - _NEAR_BEST]
        theta = first.point.theta[chosen]
    last = em.run(theta, _FINAL_GAIN, min(max_steps, 2**30) - first.steps[chosen])
    values[chosen] = _lowest_if_failed(last.point.value)
    steps = first.steps.copy()
    steps[chosen] += last.steps
    finished = np.isin(np.arange(len(starts)), chosen)

    winner = int(values[chosen].argmax())
    best = chosen[winner]
    at_best = values > values[best] - _SAME_OPTIMUM
    # An unfinished run has also reached the best optimum if, on the first stage's rows, it ended where the best did.
    remaining_cycles = 10 if is_sampled else 100  # an unfinished run may fall short by this many cycles' gains
    slack = _SAME_OPTIMUM + remaining_cycles * rough_gain * rough_em.n
    level = rough_values[best] if is_sampled else values[best]
    at_best |= ~finished & (level - slack < rough_values) & (rough_values < level + slack)
    return BestRun(
        theta=last.point.theta[winner],
        log_likelihood=float(values[best]),
        steps=int(steps[best]),
        converged=bool(last.status[winner] == Status.CONVERGED),
        reached=int(at_best.sum()),
        starts=tuple(map(Start, labels, values.tolist(), steps.tolist(), finished.tolist())),
    )


def _on_a_sample(em: EM, seed: int) -> EM:
    """EM on a sample of a large table's rows, or else `em` itself."""
    rows = em.host_rows
    size = max(_SAMPLE_ROWS, 20 * em.likelihood.layout.size)
    if len(rows.weight) <= 2 * size:
        return em
    weight = rows.weight.astype(float)
    drawn = np.random.default_rng(seed).multinomial(size, weight / weight.sum()).astype(em.dtype)
    kept = drawn > 0
    return EM(em.likelihood, Rows(rows.data[kept], drawn[kept], drawn[kept]), em.progress, len(weight))


def _lowest_if_failed(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, -np.inf)
