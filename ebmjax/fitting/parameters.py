"""The keywords `init`, `fixed`, `l2` and `l1` as one number for each flat parameter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, listing
from ..keywords import Keyword
from ..models import Model
from ..models.constants import changed_constant, has_type, is_numeric
from ..models.layout import as_array
from ..pandas_labels import has_labels, is_pandas, parameter_values
from ..results.parameter_names import carried_over, places
from .runs import Runs

# A message names at most this many parameters, and counts the rest.
_MOST_NAMED = 12


@dataclass(frozen=True, eq=False, kw_only=True)
class Parameters:
    """What a fit is told about each flat parameter. Every array is [P].

    Attributes:
        theta: the user's `init` and `fixed` values, and for the other parameters the model's initial values.
        given: a mask of the values in `theta` from which a solver must start.
        free: a mask of the parameters that are estimated.
        l2: each parameter's `l2`. A large fit keeps only these runs, and never reads `ridge`.
        l1: each parameter's `l1`, or None if there is no lasso.
        infinite: a mask of the parameters that are fixed at ±∞, if any are. `theta` holds their finite stand-ins.
    """

    theta: np.ndarray
    given: np.ndarray
    free: np.ndarray
    l2: Runs
    l1: np.ndarray | None = None
    infinite: np.ndarray | None = None

    @cached_property
    def ridge(self) -> np.ndarray:
        """Each parameter's `l2`, as a vector."""
        return self.l2.expanded()

    @property
    def free_unpenalised(self) -> np.ndarray:
        """A mask of the parameters that are estimated and have no penalty."""
        mask = self.free & self.l2.equals(0)
        return mask if self.l1 is None else mask & (self.l1 == 0)

    def with_given(self, theta: np.ndarray) -> np.ndarray:
        """This θ, with each `given` entry replaced by its given value."""
        return np.where(self.given, self.theta, theta) if self.given.any() else theta

    def with_infinities(self, theta: np.ndarray) -> np.ndarray:
        """This θ as a result shows it, with ±∞ in place of each stand-in."""
        return theta if self.infinite is None else np.where(self.infinite, np.copysign(np.inf, self.theta), theta)

    def starting_at(self, theta: np.ndarray) -> Self:
        """A copy whose solvers start at exactly this θ."""
        return replace(self, theta=theta, given=np.ones_like(self.given))

    def holding(self, mask: np.ndarray, values: Any) -> Self:
        """A copy in which the masked parameters are fixed at these values."""
        theta = np.where(mask, values, self.theta)
        return replace(self, theta=theta, given=self.given | mask, free=self.free & ~mask)


def start_and_free(model: Model, init: Any, fixed: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starting θ, a mask of the entries that the user set, and a mask of the entries that may move.

    An entry that may not move may be infinite. Do not change θ, which may be the model's own array.
    """
    theta = model.definition.layout.start
    given = np.zeros(model.size, bool)
    free = np.ones(model.size, bool)
    if init is None and fixed is None:
        return theta, given, free
    theta = theta.copy()

    if hasattr(init, "theta") and "names" in dir(init):  # It is an earlier result, whose names may be slow to make.
        init = carried_over(model, init)
    for span, values in _entries(model, init, "init"):
        theta[span] = values
        given[span] = True

    names = [fixed] if isinstance(fixed, str) else fixed
    if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
        fixed = dict.fromkeys(names, True)
    is_by_name = isinstance(fixed, Mapping) or (is_pandas(fixed) and has_labels(fixed.index))
    for span, values in _entries(model, fixed, "fixed"):
        if values.dtype == bool:
            free[span] = ~values
        elif is_by_name:
            theta[span] = values
            free[span] = False
        else:
            raise InputError("fixed must be names, a mapping from names to values, or a mask of True and False.")
    if not free.any():
        raise InputError(
            f"{Keyword('fixed')} holds every parameter, so there is nothing to fit. Use criterion() to evaluate."
        )
    if (is_stuck := np.isinf(theta) & free).any():
        raise InputError(
            f"In init, {describe(model, is_stuck)} is infinite, and no solver could move it. Give a finite start, or "
            f"hold it with {Keyword('fixed')}."
        )
    return theta, given | ~free, free


def penalty(model: Model, strength: Any, argument: str) -> np.ndarray:
    """The strength of the penalty `argument` on each parameter, [P]. It is traced if any part of `strength` is.

    A single number does not apply to the parameters that the model exempts, such as its fields.
    """
    strengths: Any = np.zeros(model.size)
    for span, values in _entries(model, strength, argument):
        is_concrete = isinstance(values, np.ndarray)
        if is_concrete and (values < 0).any():
            raise InputError(f"The penalty {argument} must be at least 0, but it is {values.min():g}.")
        if is_concrete and isinstance(strengths, np.ndarray):
            strengths[span] = values
        else:
            strengths = jnp.asarray(strengths).at[span].set(values)
    is_single_number = np.isscalar(strength) or getattr(strength, "shape", None) == ()
    if not is_single_number:
        return strengths
    spared = model.definition.spared_by_lasso() if argument == "l1" else model.definition.spared_by_penalty()
    return strengths * ~spared


def _entries(model: Model, given: Any, argument: str) -> Iterator[tuple[slice, np.ndarray]]:
    """The slices of θ that the keyword `argument` sets, each with its flat values. A penalty must be finite."""
    for span, name, value in _named_spans(model, given, argument):
        if is_pandas(value):
            value = parameter_values(value, model.names[span], f"In {argument}, {name}")
        array = as_array(value)
        is_traced = isinstance(array, jax.core.Tracer)
        if not is_traced:
            array = np.asarray(array)
        size = span.stop - span.start
        is_faulty = np.isnan if argument in ("init", "fixed") else lambda values: ~np.isfinite(values)
        are_numbers = array.dtype.kind in "biuf" and (is_traced or not is_faulty(array).any())
        if not are_numbers or (array.ndim and array.size != size):
            raise InputError(
                f"In {argument}, {name} needs {size} finite numbers, or one for all; got {array.dtype} of shape "
                f"{array.shape}. Give a pytree like model.params, a flat vector, or a mapping by name."
            )
        yield span, array.ravel()


def _named_spans(model: Model, given: Any, argument: str) -> list[tuple[slice, str, Any]]:
    """Slices of θ with their names and values, from a mapping by name, a pytree like the model's, or a flat vector."""
    if given is None:
        return []
    layout = model.definition.layout
    # A Series of some of the parameters is a mapping. A Series of them all is quicker to read as the flat vector.
    is_labelled_series = is_pandas(given) and given.ndim == 1 and has_labels(given.index) and given.index.is_unique
    if is_labelled_series and set(given.index) != set(model.names):
        given = given.to_dict()
    if _is_by_name(model, given):
        named = _without_constants(model, given, argument)
        spans = [(places(model, name, argument), name, value) for name, value in named.items()]
        # The widest come first, so that a single parameter's name overrides that of its leaf.
        return sorted(spans, key=lambda entry: entry[0].start - entry[0].stop)
    if layout.treedef == jax.tree.structure(given) and not jax.tree_util.all_leaves([given]):
        leaves = jax.tree.leaves(given)
        constants = {constant.name: leaves[place] for place, constant in layout.constants.items()}
        _without_constants(model, constants, argument)
        return list(zip(layout.spans, layout.paths, layout.parameter_leaves(given), strict=True))
    return [(slice(0, model.size), "the flat vector", given)]


def _is_by_name(model: Model, given: Any) -> bool:
    """True for a mapping from names to numbers, and False for a pytree with branches, such as a dict of layers."""
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        return False
    is_flat = jax.tree_util.all_leaves(list(given.values()))
    return is_flat or jax.tree.structure(given) != model.definition.layout.treedef


def _without_constants(model: Model, given: Mapping[Any, Any], argument: str) -> dict[Any, Any]:
    """The entries that name no constant of the model.

    Holding or penalising a constant changes nothing, and a new value for one is refused.
    """
    constants = {constant.name: constant for constant in model.definition.layout.constants.values()}
    for name in given.keys() & constants.keys():
        value = given[name] if is_numeric(given[name]) else np.asarray(given[name])
        sets_value = argument == "init" or (argument == "fixed" and not has_type(value, np.bool_))
        if sets_value and not constants[name].matches(value):
            raise changed_constant(constants[name])
    return {name: value for name, value in given.items() if name not in constants}


def describe(model: Model, mask: np.ndarray) -> str:
    """The masked parameters in words. A leaf whose parameters are all masked is named as a whole."""
    remaining = mask.copy()
    whole_leaves = []
    for name, span in model.definition.layout.groups().items():
        size = span.stop - span.start
        if size > 1 and remaining[span].all():
            whole_leaves.append(f"all {size:,} {name}" if name.endswith("s") else f"all of {name}")
            remaining[span] = False
    named, only_counted = np.split(np.flatnonzero(remaining), [_MOST_NAMED])
    names = [model.definition.parameter_name(place) for place in named]
    return listing([*whole_leaves, *names, *only_counted], _MOST_NAMED)


def points_near(theta: np.ndarray) -> list[np.ndarray]:
    """Four random points near θ, at which to see what an energy depends on.

    They lie on both sides of θ, since the energy may be flat on one side. Two of them keep the sign of every entry, as
    a square root or a logarithm needs.
    """
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, len(theta))
    relative = noise * np.where(theta == 0, 1, abs(theta))
    return [theta + step for step in (noise, -noise, relative, -relative)]
