"""EM's starts: how many to draw, how to draw them, and which to finish."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..engine.rows import Rows
from ..engine.status import Status
from .acceleration import normalised
from .em import EM, smoothed
from .likelihoods import ChainLikelihood, Likelihood

MAX_STEPS = 20_000
_ROUGH, _FINE = 1e-7, 1e-12  # the gain a row, over a cycle of three steps, at which EM stops
_ROUGH_STEPS = 600
_SAMPLE = 4096  # rows on which a large table's starts are compared
_SAMPLE_ROUGH = 1e-5
_FINISHED, _REACH = 3, 5.0  # the fewest runs to finish, if their log-likelihoods are this near the best

_MOST_DEFAULT_STARTS = 200
_DEFAULT_WORK = 2**23  # numbers in one step of all the default starts
_CHAIN_COST = 5  # how many times longer a number takes in a forward recursion, which a CPU does not batch


class Start(NamedTuple):
    """One run of EM. Its log-likelihood is on all rows. Only the most promising are `finished` to full precision."""

    label: str
    log_likelihood: float
    steps: int
    finished: bool


class Best(NamedTuple):
    """The best run's end, how many runs `reached` it, and a record of them all."""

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
    """Dirichlet(1) rows and small contrasts. A root starts uniform, so that none of its states is starved."""
    layout = likelihood.layout
    theta = np.concatenate([rng.exponential(size=len(layout.block)), rng.normal(0, 0.2, layout.contrasts.shape[1])])
    for key, index in layout.index.items():
        if index.ndim == 1 and layout.graph._is_conditional(key):
            theta[index] = 1
    return normalised(theta, layout.block)


def best_of(em: EM, starts: Mapping[str, np.ndarray], seed: int, max_steps: int) -> Best:
    """Run every start roughly, on a sample if the table is large, and finish the best few on all rows."""
    labels = list(starts)
    rough = _on_a_sample(em, seed) if len(starts) > 1 else em
    sampled = rough is not em
    tol = _SAMPLE_ROUGH if sampled else _ROUGH
    first = rough.run(np.array(list(starts.values())), tol, min(_ROUGH_STEPS, max_steps))
    rough_values = _lowest_if_failed(first.point.value)
    values = _lowest_if_failed(em.evaluate(first.point.theta).value if sampled else rough_values)

    ranked = np.argsort(-values, kind="stable")
    if sampled:  # A sample's ranking is less sure, each run is dear, and the sample's zeros are not the table's.
        chosen = np.array([i for i in ranked if i == ranked[0] or labels[i] == "moments"])
        theta = np.array([smoothed(first.point.theta[i], em.block, 1e-3) for i in chosen])
    else:
        chosen = ranked[: max(_FINISHED, len(starts) // 10)]
        chosen = chosen[values[chosen] >= values.max() - _REACH]
        theta = first.point.theta[chosen]
    last = em.run(theta, _FINE, min(max_steps, 2**30) - first.steps[chosen])
    values[chosen] = _lowest_if_failed(last.point.value)
    steps = first.steps.copy()
    steps[chosen] += last.steps
    finished = np.isin(np.arange(len(starts)), chosen)

    winner = int(values[chosen].argmax())
    best = chosen[winner]
    at_best = values > values[best] - 0.01
    # An unfinished run counts if, on the first stage's rows, it ended where the best one did.
    slack = 0.01 + (10 if sampled else 100) * tol * rough.n
    level = rough_values[best] if sampled else values[best]
    at_best |= ~finished & (level - slack < rough_values) & (rough_values < level + slack)
    return Best(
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
    size = max(_SAMPLE, 20 * em.likelihood.layout.size)
    if len(rows.weight) <= 2 * size:
        return em
    weight = rows.weight.astype(float)
    drawn = np.random.default_rng(seed).multinomial(size, weight / weight.sum()).astype(em.dtype)
    kept = drawn > 0
    return EM(em.likelihood, Rows(rows.data[kept], drawn[kept], drawn[kept]), em.progress, len(weight))


def _lowest_if_failed(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, -np.inf)
