"""The expected score, H and J over weighted rows, and the judgement of whether they give a covariance."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.objective import score_function, total_hessian
from ..engine.rows import Rows
from ..estimators.consistency import is_consistent
from ..estimators.estimator import is_likelihood
from ..estimators.fast_hessians import has_site_blocks
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models import Model
from ..runtime.programs import program


class Moments(NamedTuple):
    """Weighted sums of ∇m, ∇²m and ∇m ∇mᵀ, in JAX or NumPy.

    `unit` is a typical (∇E)², each parameter's scale. `response` is Cov(∇m, ∇E). A consistent estimator has
    E_θ[∇m] = 0 at every θ, and differentiating that makes it equal to H.
    """

    score: Any
    H: Any
    J: Any
    unit: Any
    response: Any

    def restricted(self, free: np.ndarray) -> "Moments":
        return self.at(np.flatnonzero(free))

    def at(self, places: Any) -> "Moments":
        """Those of some parameters, by their numbers. The arrays may have leading axes."""
        h, j, response = (a[..., places[:, None], places] for a in (self.H, self.J, self.response))
        return Moments(self.score[..., places], h, j, self.unit[..., places], response)

    def min_curvature(self, matrix: Any) -> Any:
        """Per parameter, the size below which a direction of H or J may be rounding error."""
        xp, single = matrix.__array_namespace__(), self.unit.dtype.itemsize < 8
        diagonal, unit = abs(matrix.diagonal(0, -2, -1)), xp.where(self.unit > 0, self.unit, 1)
        largest = (diagonal / unit).max(axis=-1, keepdims=True)
        return (1e-5 if single else 1e-11) * (diagonal + 1e-3 * unit * xp.where(largest > 0, largest, 1))

    def is_biased(self) -> Any:
        """Whether the expected score is not zero, here or at parameters nearby.

        An estimator that shrinks towards a point has no bias at that point, and a Σ there that beats `ml`'s. In
        float64, a bias under these limits would take 10^14 rows to show.
        """
        limit = 1e-6 if self.unit.dtype.itemsize < 8 else 1e-14
        here = self.score**2 > limit * (self.J.diagonal(0, -2, -1) + self.min_curvature(self.J))
        size = abs(self.H.diagonal(0, -2, -1)) + 1e5 * self.min_curvature(self.H)
        nearby = (self.H - self.response) ** 2 > 100 * limit * size[..., None] * size[..., None, :]
        return here.any(axis=-1) | nearby.any(axis=(-2, -1))

    def lowest(self, matrix: np.ndarray) -> np.ndarray:
        """The least eigenvalue of −H or J over its `min_curvature`: below 1 it is flat, and below −1 negative."""
        root = np.sqrt(self.min_curvature(matrix))
        return np.linalg.eigvalsh(matrix / root[..., None] / root[..., None, :])[..., 0]


@partial(program, static_argnames="own_law")
def moments(m: Criterion, theta: Array, rows: Rows, own_law: bool = False) -> Moments:
    """`own_law` says that the rows and their weights are exactly the model's distribution at θ.

    A consistent estimator's `response` then serves as H, and saves second derivatives where those are slow.
    """
    score, slope = score_function(m, theta), partial(jax.grad(minus_energy, 1), m.model, theta)
    proven = is_consistent(m.estimator, m.model.sizes)
    by_identity = own_law and proven and not has_site_blocks(m)

    def kernel(chunk: Rows) -> tuple[Array, ...]:
        scores = jax.vmap(score)(chunk.data)
        weighted = chunk.weight[:, None] * scores
        sums = (chunk.weight @ scores, weighted.T @ scores)
        if proven and (not by_identity or is_likelihood(m.estimator)):
            return sums
        slopes = jax.vmap(slope)(chunk.data)
        return *sums, chunk.weight @ slopes, weighted.T @ slopes

    mean, meat, *cross = rows.reduce(kernel)
    response = jnp.outer(mean, cross[0]) / rows.weight.sum() - cross[1] if cross else -meat
    hessian = response if by_identity else total_hessian(m, theta, rows)
    some = np.random.default_rng(0).choice(len(rows.weight), min(len(rows.weight), 256), replace=False)
    unit = rows.weight.sum() * jnp.mean(jax.vmap(slope)(jax.tree.map(lambda a: a[some], rows.data)) ** 2, axis=0)
    count = m.estimator.neighborhood.count(m.model.sizes)
    hessian = (hessian + hessian.T) / (2 * count)
    return Moments(mean / count, hessian, meat / count**2, unit, hessian if proven else response / count)


@partial(program, static_argnames="width")
def sampled_fisher(model: Model, theta: Array, rows: Rows, width: int) -> Moments:
    """`ml`'s moments without Z: −H = J = Cov(∇E | y), from runs of `width` independent draws that share a y."""
    slope = jax.vmap(jax.vmap(partial(jax.grad(minus_energy, 1), model, theta)))
    runs = jax.tree.map(lambda a: a.reshape(-1, width, *a.shape[1:]), rows.data)

    def kernel(chunk: Rows) -> tuple[Array, Array]:
        slopes, p = slope(chunk.data), jnp.repeat(chunk.weight, width)
        centred = (slopes - slopes.mean(axis=1, keepdims=True)).reshape(len(p), -1)
        return (p[:, None] * centred).T @ centred * width / (width - 1), p @ slopes.reshape(len(p), -1) ** 2

    information, unit = Rows(runs, rows.weight[::width], rows.weight[::width]).reduce(kernel)
    return Moments(jnp.zeros_like(theta), -information, information, unit, -information)
