"""Models in which each site, given the others, is a logistic regression."""

import copy
from functools import cached_property
from operator import matmul
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..limits import limits
from .copies import with_definition
from .definition import Definition
from .model import Model
from .shortcuts.products import LARGEST_EXACT, has_tensor_cores, indicator_product


class Design(NamedTuple):
    """The parameter behind each regression weight: weights[i, a, k] = coefficient[i, a, k]·θ[place[i, a, k]]."""

    place: Any
    coefficient: Any


class SiteRegressions(Definition):
    """A model in which each site, given the others, is a logistic regression on features that all sites share.

    The weights [D, S, K] belong to the last S states of each site, and the first of the features z [K] is 1. State a
    of site i has the energy −weights[i, a]·z, and earlier states have the energy 0. Each weight is a multiple of one
    parameter. This form gives the site energies, the Hessian by per-site blocks, and centred variables for a solver.
    """

    # False where the regressions are of no use to a fit, as on a sparse graph, or are not the whole model.
    offers_regressions = True
    uses_tensor_cores = False

    @property
    def regressions(self) -> Self | None:
        return self if self.offers_regressions else None

    def features(self, x: Any, y: Any) -> Any:
        """The features z, for one row in JAX or for many rows in NumPy."""
        raise NotImplementedError

    @cached_property
    def design(self) -> Design:
        """The parameter behind each weight, [D, S, K]."""
        raise NotImplementedError

    @cached_property
    def field_design(self) -> Design:
        """The parameter behind each weight of the constant feature, [D, S]."""
        return Design(*(array[..., 0] for array in self.design))

    def weights(self, theta: Any) -> Array:
        """The weights [D, S, K] at the flat parameters θ."""
        return self.weights_of_params(self.layout.unflatten(theta))

    def weights_of_params(self, params: Any) -> Array:
        """The weights [D, S, K] at a pytree of parameters."""
        theta = self.layout.flatten(params)
        return theta[self.design.place] * self.design.coefficient.astype(theta.dtype)

    def weighted_sums(self, theta: Array, features: Array) -> Array:
        """The weights at θ times any vector of features [K], which gives [D, S]."""
        return self.weights(theta) @ features

    def site_energies(self, params: Any, x: Array, y: Any = None) -> Array:
        weights = self.weights_of_params(params)
        product = indicator_product if self.uses_tensor_cores else matmul
        energies = -product(weights.reshape(-1, weights.shape[-1]), self.features(x, y)).reshape(weights.shape[:2])
        baseline_states = max(self.sizes) - weights.shape[1]
        zeros = jnp.zeros_like(energies, shape=(len(energies), baseline_states))
        return jnp.concatenate([zeros, energies], axis=1)


def for_criterion(model: Model, dtype: np.dtype) -> Model:
    """The form of the model that is fastest inside a criterion of this precision. It is usually the model itself.

    A large regression in float32 computes its site energies by `indicator_product`, on a GPU's tensor cores. That has
    no forward-mode derivative, so this form must reach neither a result nor a sampler.
    """
    regressions = model.definition.regressions
    if regressions is None or model.size < limits().large_model_parameters or dtype != np.float32:
        return model
    if model.conditional or max(model.sizes) > LARGEST_EXACT or not has_tensor_cores():
        return model
    regressions = copy.copy(regressions)
    regressions.uses_tensor_cores = True
    regressions.key = (regressions.key, indicator_product)
    return with_definition(model, regressions)
