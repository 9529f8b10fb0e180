"""`nodewise`: each site's regression on its own, then the average of the copies of each parameter."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.objective import total_and_gradient
from ..engine.progress import Progress
from ..errors import InputError
from ..estimators import neighborhoods
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..models import Model
from ..models.builtin import Design, SiteRegression, is_regression
from .estimates import Mapped
from .estimation import Outcome, Procedure, estimate
from .problem import Problem
from .solving import Options
from .uncertainty import idle_directions

_MOST_COPIES = 2**22  # sites × parameters, for a model that is not a dense pairwise one


class Untied(SiteRegression):
    """The model with a copy of each parameter for every site that uses it: copy k is `source[k]` at `site[k]`.

    Its conditionals belong to no joint distribution, so it has site energies and no energy.
    """

    def __init__(self, model: Model, site: np.ndarray, source: np.ndarray) -> None:
        self.model, self.site, self.source = model, site, source
        self._regression = is_regression(model)
        super().__init__(np.zeros(len(source)), model.sizes, None, {}, model.conditional)
        self._key = (Untied, model._key, site.tobytes(), source.tobytes())

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        return jnp.full((), jnp.nan, x.dtype)

    def _features(self, x: Any, y: Any) -> Any:
        assert is_regression(self.model)
        return self.model._features(x, y)

    @cached_property
    def _design(self) -> Design:
        assert is_regression(self.model)
        place, coefficient = self.model._design
        wanted = np.arange(len(place))[:, None, None] * self.model.size + place
        return Design(
            np.searchsorted(self.site * self.model.size + self.source, wanted) * (coefficient != 0), coefficient
        )

    def _shortcut(self, params: Any, x: Array, y: Any = None) -> Array:
        if self._regression:
            return super()._shortcut(params, x, y)
        d = len(self.sizes)
        thetas = (
            jnp.tile(self.model._layout.start.astype(x.dtype), (d, 1))
            .at[self.site.astype(np.int32), self.source.astype(np.int32)]
            .set(params)
        )
        return jax.vmap(lambda theta, i: self.model._conditional(self.model.unflatten(theta), y)(x, i))(
            thetas, jnp.arange(d)
        )

    def _names(self) -> Iterator[str]:
        sites = self.model.labels or [f"x{i}" for i in range(len(self.sizes))]
        for i, p in zip(self.site, self.source, strict=True):
            yield self.model.names[p] + ("" if self.model.names[p] == sites[i] else f" (from {sites[i]})")


def _uses(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The sites and parameters, in order, for which the site's conditional depends on the parameter."""
    model, d = problem.model, len(problem.model.sizes)
    if is_regression(model):
        place, coefficient = model._design
        return np.divmod(np.unique((np.arange(d)[:, None, None] * model.size + place)[coefficient != 0]), model.size)
    if d * model.size > _MOST_COPIES:
        raise InputError(f"nodewise would search {d * model.size:,} site–parameter pairs; the limit is 2^22. Use pl.")
    # Only the table's rows matter, and at random parameters a dependence shows in their summed gradient.
    theta = problem.cast(problem.theta + 0.1 * np.random.default_rng(0).normal(size=model.size))
    gradients = abs(np.asarray(_site_gradients(Criterion(model, NAMED["pl"]), theta, problem.rows)))
    used = gradients > 1e3 * np.finfo(problem.dtype).eps * gradients.max(axis=0)
    used[0] |= ~used.any(axis=0)  # a parameter that nothing uses keeps one copy, and is then found singular
    return np.nonzero(used)  # type: ignore[return-value]


@jax.jit
def _site_gradients(m: Criterion, theta: Array, rows: Any) -> Array:
    def one(site: Array) -> Array:
        weights = jnp.broadcast_to(site, (len(rows.weight), len(site)))
        return total_and_gradient(m, theta, rows._replace(data=rows.data._replace(weights=weights)))[1]

    return jax.lax.map(one, jnp.eye(len(m.model.sizes), dtype=theta.dtype))


def _check_each_site(untied: Problem) -> None:
    """A penalty would settle what a site cannot identify, each site in its own way, and the average would be wrong."""
    unpenalised = replace(untied, ridge=np.zeros_like(untied.ridge))
    small = untied.model.size <= 2000
    if not small or idle_directions(unpenalised, neighborhoods.flips(), untied.theta + 0.01).size:
        raise InputError(
            "In this model a site may not identify its own copies of the parameters, so their average under a penalty "
            "could be wrong. Use pl."
        )


def _average(source: np.ndarray, copies: np.ndarray) -> np.ndarray:
    order, counts = np.argsort(source, kind="stable"), np.bincount(source)
    return (np.add.reduceat(copies[order], np.cumsum(counts) - counts).T / counts).T


@dataclass(frozen=True)
class Nodewise(Procedure):
    """Pseudolikelihood on the untied model, then a linear map that averages the copies and their covariance.

    A parameter's penalty is shared among its copies, so that the objective equals `pl`'s where they agree.
    """

    name = "nodewise"

    def _run(self, problem: Problem, options: Options, progress: Progress) -> Outcome:
        if not problem.model._identifiable:
            raise InputError("nodewise averages each site's estimates, which means nothing for hidden units. Use pl.")
        site, source = _uses(problem)
        copies = {name: getattr(problem, name)[source] for name in ("theta", "given", "free")}
        ridge = (problem.ridge / np.bincount(source))[source]
        untied = replace(problem, model=Untied(problem.model, site, source), ridge=ridge, **copies)
        if ridge.any() and not problem.model._sitewise:
            _check_each_site(untied)
        solution, uncertainty, verdict = estimate(untied, NAMED["pl"], options, progress)
        average = partial(_average, source)
        theta = np.where(problem.free, average(solution.theta), problem.theta)
        return Outcome(solution._replace(theta=theta), Mapped(uncertainty, average), verdict)
