"""Models in which each site, given the others, is a logistic regression."""

import copy
from dataclasses import dataclass
from functools import cached_property
from operator import matmul
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array

from .builtin.base import BuiltIn
from .model import Model
from .products import LARGEST_EXACT, indicator_product


class Design(NamedTuple):
    """Which parameter each site weight is: weights[i, a, k] = coefficient[i, a, k]·θ[place[i, a, k]]."""

    place: Any
    coefficient: Any


class SiteRegression(BuiltIn):
    """A model in which each site, given the others, is a logistic regression on features that all sites share.

    With weights [D, S, K] for the last S states of each site, and features z [K] whose first entry is 1, state a of
    site i has energy −weights[i, a]·z, and earlier states have energy 0. Each weight is a multiple of one parameter.
    From this follow the shortcut, the Hessian by per-site blocks, and centred variables for the solver. An instance
    that is better served without them, such as one on a sparse graph, clears `_regression`.
    """

    _regression = True
    _uses_tensor_cores = False

    def _features(self, x: Any, y: Any) -> Any:
        raise NotImplementedError

    def _weights(self, params: Any) -> Array:
        theta = self.flatten(params)
        return theta[self._design.place] * self._design.coefficient.astype(theta.dtype)

    def _fast_site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        weights = self._weights(params)
        product = indicator_product if self._uses_tensor_cores else matmul
        energies = -product(weights.reshape(-1, weights.shape[-1]), self._features(x, y)).reshape(weights.shape[:2])
        baseline_states = max(self.sizes) - weights.shape[1]
        zeros = jnp.zeros_like(energies, shape=(len(energies), baseline_states))
        return jnp.concatenate([zeros, energies], axis=1)

    @cached_property
    def _design(self) -> Design:
        raise NotImplementedError

    @cached_property
    def _field_design(self) -> Design:
        return Design(*(array[..., 0] for array in self._design))


def is_regression(model: Model) -> TypeGuard[SiteRegression]:
    return isinstance(model, SiteRegression) and model._regression


@dataclass(frozen=True)
class Regressors:
    """The features and weights of a model's regressions, as solvers and fast Hessians read them."""

    model: SiteRegression

    @property
    def design(self) -> Design:
        return self.model._design

    @property
    def field_design(self) -> Design:
        """The design of the weights of the constant feature, [D, S]."""
        return self.model._field_design

    def features(self, x: Any, y: Any) -> Any:
        """z for one row in JAX, or for many in NumPy."""
        return self.model._features(x, y)

    def weights(self, theta: Any) -> Array:
        """The weights [D, S, K] at these flat parameters."""
        return self.model._weights(self.model.unflatten(theta))

    def design_from(self, ones: Any, numbers: Any) -> Design:
        """The design, read off the weights at θ = (1, 1, 1…) and at θ = (0, 1, 2…). It is in JAX if they are."""
        # At θₖ = k, a weight is its coefficient times the number of its parameter.
        coefficient = self.weights(ones)
        return Design((self.weights(numbers) // coefficient.clip(1)).astype(np.int32), coefficient)


def on_tensor_cores(model: SiteRegression) -> SiteRegression:
    """The same model with its float32 site energies by `indicator_product`, if its features allow that."""
    if model.conditional or max(model.sizes) > LARGEST_EXACT:
        return model
    model = copy.copy(model)
    model._uses_tensor_cores = True
    model._key = (model._key, indicator_product)
    model.site_energies = model._fast_site_energies
    return model
