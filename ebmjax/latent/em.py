"""EM on the whole likelihood, from several starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..engine.objective import total_and_gradient
from ..engine.progress import Progress
from ..engine.rows import Rows
from .acceleration import TINY, Iterate, accelerated, normalised
from .likelihoods import Likelihood, prior_information

MAX_STEPS = 20_000
_ROUGH, _FINE = 1e-7, 1e-12  # the gain a row, over a cycle of three steps, at which EM stops
_ROUGH_STEPS = 600
_SAMPLE = 4096  # rows on which a large table's starts are compared
_FINISHED, _REACH = 3, 5.0  # how many runs are finished, if their log-likelihoods are this near the best

_counts = jax.jit(total_and_gradient)


class Start(NamedTuple):
    """One run of EM. Its log-likelihood is on all rows. Only the most promising are `finished` to full precision."""

    label: str
    log_likelihood: float
    steps: int
    finished: bool


def natural(theta: np.ndarray, count: int, dtype: Any) -> np.ndarray:
    """θ with its first `count` entries, the probabilities, as logarithms."""
    return np.concatenate([np.log(np.maximum(theta[:count], TINY)), theta[count:]]).astype(dtype)


class EM:
    """EM on one table's distinct rows, which are on the host. Use it in the working precision's scope."""

    def __init__(self, likelihood: Likelihood, rows: Rows, progress: Progress, room: int = 0) -> None:
        self.likelihood, self.block, self.progress = likelihood, likelihood.layout.block, progress
        self.host_rows, self.rows, self.n = rows, rows.packed(room, 16), float(rows.weight.sum(dtype=float))
        self.dtype = rows.weight.dtype
        self.room = room

    def counts(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The log-likelihood, and the expected counts followed by the gradient in the contrasts."""
        value, gradient = _counts(self.likelihood, natural(theta, len(self.block), self.dtype), self.rows)
        return float(value), np.array(gradient, float)

    def step(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, following = self.counts(theta)
        if (count := len(self.block)) < len(theta):
            # The potentials' M-step has no closed form. One Newton step towards it has the same fixed points and rate.
            curvature = np.asarray(prior_information(self.likelihood, natural(theta, count, self.dtype)), float)
            move = np.linalg.lstsq(np.nan_to_num(curvature), np.nan_to_num(following[count:]) / self.n, rcond=1e-12)[0]
            following[count:] = theta[count:] + move / max(1, 2 * abs(move).max())
        return value, normalised(following, self.block)

    def climb(self, theta: np.ndarray, tol: float, most: int, label: str) -> tuple[Iterate, bool]:
        """Where EM ends, and whether it converged."""
        tol, spent, count = max(tol, float(np.finfo(self.dtype).eps)) * self.n, 0, len(self.block)
        for _ in range(5):
            before, quiet = -np.inf, 0
            for now in accelerated(self.step, theta, self.block):
                self.progress.update(f"EM from {label}, step {spent + now.steps}: log-likelihood {now.value:.3f}")
                quiet, before = quiet + 1 if now.value - before <= tol else 0, now.value
                if quiet == 2 or spent + now.steps >= most or not np.isfinite(now.value):
                    break
            spent += now.steps
            # A probability so small that it cannot move the likelihood may still be on its way up.
            rising = (now.theta[:count] < 1e-7) & (now.following[:count] > 1.001 * now.theta[:count])
            if quiet < 2 or not rising.any():
                break
            theta = now.theta.copy()
            theta[:count][rising] = 1e-5
            theta = normalised(theta, self.block)
        return now._replace(steps=spent), quiet == 2

    def best_of(self, starts: Mapping[str, np.ndarray], seed: int, max_steps: int) -> tuple[Iterate, bool, list[Start]]:
        """Run every start roughly, on a sample if the table is large, and finish the best few on all rows."""
        rough, size, rows = self, max(_SAMPLE, 20 * self.likelihood.layout.size), self.host_rows
        if len(rows.weight) > 2 * size and len(starts) > 1:
            weight = rows.weight.astype(float)
            drawn = np.random.default_rng(seed).multinomial(size, weight / weight.sum()).astype(self.dtype)
            rough = EM(self.likelihood, Rows(rows.data[drawn > 0], *[drawn[drawn > 0]] * 2), self.progress, len(weight))
        ends, converged = {}, {}
        for label, theta in starts.items():
            tol = _ROUGH if rough is self else 100 * _ROUGH
            end = rough.climb(theta, tol, min(_ROUGH_STEPS, max_steps), label)[0]
            value = end.value if rough is self else self.counts(end.theta)[0]
            ends[label] = end._replace(value=value if np.isfinite(value) else -np.inf)

        def ranked() -> list[str]:
            return sorted(ends, key=lambda label: -ends[label].value)

        chosen = [label for label in ranked()[:_FINISHED] if ends[label].value >= ends[ranked()[0]].value - _REACH]
        if rough is not self:  # a sample's ranking is less sure, and each run is dear
            chosen = list(dict.fromkeys([ranked()[0], *(["moments"] * ("moments" in ends))]))
        for label in chosen:
            theta = ends[label].theta
            if rough is not self:  # the sample's zeros are not the table's
                theta = smoothed(theta, self.block, 1e-3)
            end, converged[label] = self.climb(theta, _FINE, max(max_steps - ends[label].steps, 1), label)
            ends[label] = end._replace(steps=ends[label].steps + end.steps)
        best = next(label for label in ranked() if label in converged)
        report = [Start(label, end.value, end.steps, label in converged) for label, end in ends.items()]
        return ends[best], converged[best], report


def smoothed(theta: np.ndarray, block: np.ndarray, uniform: float = 0.01) -> np.ndarray:
    """With a little of the uniform mixed in, since EM keeps zeros."""
    mixed = (1 - uniform) * theta[: len(block)] + uniform / np.bincount(block)[block]
    return np.concatenate([mixed, theta[len(block) :]])


def random_start(likelihood: Likelihood, rng: np.random.Generator) -> np.ndarray:
    """Dirichlet(1) rows and small contrasts. A root starts uniform, so that none of its states is starved."""
    layout = likelihood.layout
    theta = np.concatenate([rng.exponential(size=len(layout.block)), rng.normal(0, 0.2, layout.contrasts.shape[1])])
    for key, index in layout.index.items():
        if index.ndim == 1 and layout.graph._is_conditional(key):
            theta[index] = 1
    return normalised(theta, layout.block)
