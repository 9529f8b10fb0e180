"""What the built-in models have in common."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import matmul
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import InputError
from .model import Model
from .products import LARGEST_EXACT, indicator_product

MAX_PARAMETERS = 2**27


class TableShape(NamedTuple):
    """What a model given by name may learn from its table."""

    sizes: Sequence[int]
    x: np.ndarray
    y: np.ndarray | None


class BuiltIn(Model):
    """A model that its `kind` and `settings` rebuild, so that it can be saved and compiled programs can be shared.

    A subclass writes its energy as `_formula`. If it has `_fast_site_energies`, that becomes its `site_energies`, which
    the test suite checks once and for all.
    """

    kind: ClassVar[str]
    _most_levels: ClassVar[int] = 2
    # The linear maps that a result offers, by name. Each takes the model and an array whose first axis is θ.
    _conversions: ClassVar[dict[str, Callable[[Any, np.ndarray], np.ndarray]]] = {}

    def __init__(
        self,
        params: Any,
        sizes: Sequence[int],
        labels: Sequence[str] | None,
        settings: dict[str, Any],
        conditional: bool = False,
    ) -> None:
        shortcut = getattr(self, "_fast_site_energies", None)
        super().__init__(
            self._formula, params, sizes, conditional=conditional, site_energies=shortcut, labels=labels, derive=False
        )
        self._identify(settings)

    def _identify(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._key = (type(self), repr(settings))

    @classmethod
    def _for_table(cls, table: TableShape, **options: Any) -> Self:
        """The model that its name stands for. `options` are the constructor's other arguments."""
        return cls._from_settings({"d": len(table.sizes), **options})

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(**settings)

    def _formula(self, params: Any, x: Array, y: Any = None) -> Array:
        raise NotImplementedError

    def _frozen(self, y: Any) -> Self:
        """A built-in model never changes. Its tables are int32 or cast on use, so they suit either precision."""
        if y is not None:
            self._check(y)
        return self

    def _check(self, y: Any) -> None:
        """Refuse this row of y, if it does not suit the model."""

    def _energy(self, params: Any, x: Array, y: Any) -> Array:
        return self.energy(params, x, y)

    def _site_energies(self, params: Any, x: Array, y: Any) -> Array:
        assert self.site_energies is not None
        return self.site_energies(params, x, y)

    def _is_linear(self, y: Any) -> bool:
        return self._identifiable

    def _unpenalised(self) -> np.ndarray:
        mask = np.zeros(self.size, bool)
        mask[self._layout.groups().get("fields", slice(0))] = True
        return mask

    def _site_names(self) -> list[str]:
        """The labels as parts of parameter names. One that holds a separator is bracketed, to keep names distinct."""
        labels = self.labels or [f"x{i}" for i in range(len(self.sizes))]
        known = set(labels)
        return [f"({a})" if any(a.partition(mark)[0] in known for mark in ":=~" if mark in a) else a for a in labels]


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
        """z for one row in JAX, or for many in NumPy."""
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

    def _on_tensor_cores(self) -> Self:
        """The same model with its float32 site energies by `indicator_product`, if its features allow that."""
        if self.conditional or max(self.sizes) > LARGEST_EXACT:
            return self
        model = copy.copy(self)
        model._uses_tensor_cores = True
        model._key = (self._key, indicator_product)
        model.site_energies = model._fast_site_energies
        return model

    @cached_property
    def _design(self) -> Design:
        raise NotImplementedError

    @cached_property
    def _field_design(self) -> Design:
        """The design of the weights of the constant feature, [D, S]."""
        return Design(*(array[..., 0] for array in self._design))

    def _design_from(self, ones: Any, numbers: Any) -> Design:
        """The design, read off the weights at θ = (1, 1, 1…) and at θ = (0, 1, 2…). It is in JAX if they are."""
        # At θₖ = k, a weight is its coefficient times the number of its parameter.
        coefficient, scaled = (self._weights(self.unflatten(theta)) for theta in (ones, numbers))
        return Design((scaled // coefficient.clip(1)).astype(np.int32), coefficient)


def is_regression(model: Model) -> TypeGuard[SiteRegression]:
    return isinstance(model, SiteRegression) and model._regression


def count_sites(sites: Any, what: str = "sites") -> tuple[int, Sequence[str] | None]:
    """The number and labels of the sites, from either."""
    if isinstance(sites, int | np.integer) and sites >= 1:
        zeros(int(sites))
        return int(sites), None
    if isinstance(sites, str) or not hasattr(sites, "__len__") or not len(sites):
        raise InputError(f"Give the number of {what}, or a list of their names; got {sites!r}.")
    return len(sites), list(sites)


def zeros(count: int) -> np.ndarray:
    """Starting values, refused past the limit on parameters."""
    if count > MAX_PARAMETERS:
        raise InputError(
            f"The model would have at least {count:,} parameters; the limit is {MAX_PARAMETERS:,}. Use fewer columns."
        )
    return np.zeros(count)
