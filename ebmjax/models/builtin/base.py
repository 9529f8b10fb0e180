"""What the built-in models have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from ...errors import InputError
from ..model import Model, Traits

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
    _traits = Traits(is_linear=True, most_levels=2)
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
        return cls(**{"d": len(table.sizes), **options})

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

    def _unpenalised(self) -> np.ndarray:
        mask = np.zeros(self.size, bool)
        mask[self._layout.groups().get("fields", slice(0))] = True
        return mask


def model_for_table(kind: type[BuiltIn], table: TableShape, **options: Any) -> BuiltIn:
    """The model that its name stands for. `options` are the constructor's other arguments."""
    return kind._for_table(table, **options)


def model_settings(model: BuiltIn) -> dict[str, Any]:
    """The constructor's arguments that rebuild the model."""
    return model._settings


def conversion(model: Model, name: str) -> Callable[[np.ndarray], np.ndarray] | None:
    """The linear map of that name, on arrays whose first axis is θ, if the model offers it."""
    offered = model._conversions if isinstance(model, BuiltIn) else {}
    return partial(offered[name], model) if name in offered else None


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
