"""`init`, `fixed` and `l2` as one number per flat parameter."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, listing
from ..models import Model
from ..models.constants import changed_constant, has_type, is_numeric
from ..models.layout import as_array
from ..pandas_labels import has_labels, is_pandas, parameter_values
from ..results.parameter_names import carried_over, places


def _entries(model: Model, given: Any, argument: str) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of θ and their values, from a mapping by name, a pytree like the model's, or a flat vector."""
    layout = model.definition.layout
    if is_pandas(given) and given.ndim == 1 and has_labels(given.index) and given.index.is_unique:
        # A Series of some of the parameters is a mapping. One of them all is quicker to read as the flat vector.
        given = given if set(given.index) == set(model.names) else given.to_dict()
    if _is_by_name(model, given):
        named = _without_constants(model, given, argument)
        pairs = [(places(model, name, argument), name, value) for name, value in named.items()]
        pairs.sort(key=lambda pair: pair[0].start - pair[0].stop)  # a single name overrides its leaf
    elif layout.treedef == jax.tree.structure(given) and not jax.tree_util.all_leaves([given]):
        leaves = jax.tree.leaves(given)
        _without_constants(model, {held.name: leaves[place] for place, held in layout.constants.items()}, argument)
        pairs = list(zip(layout.spans, layout.paths, layout.parameter_leaves(given), strict=True))
    else:
        pairs = [(slice(0, model.size), "the flat vector", given)]
    for span, name, value in pairs:
        if is_pandas(value):
            value = parameter_values(value, model.names[span], f"In {argument}, {name}")
        array = as_array(value)
        traced = isinstance(array, jax.core.Tracer)
        array = array if traced else np.asarray(array)
        size = span.stop - span.start
        finite = array.dtype.kind in "biuf" and (traced or np.isfinite(array).all())
        if not finite or (array.ndim and array.size != size):
            raise InputError(
                f"In {argument}, {name} needs {size} finite numbers, or one for all; got {array.dtype} of shape "
                f"{array.shape}. Give a pytree like model.params, a flat vector, or a mapping by name."
            )
        yield span, array.ravel()


def _is_by_name(model: Model, given: Any) -> bool:
    """True for a mapping from names to numbers, and False for a pytree with branches, such as a dict of layers."""
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        return False
    return (
        jax.tree_util.all_leaves(list(given.values())) or jax.tree.structure(given) != model.definition.layout.treedef
    )


def _without_constants(model: Model, given: Mapping[Any, Any], argument: str) -> dict[Any, Any]:
    """The entries that name no constant. Holding or penalising one changes nothing, and a new value is refused."""
    constants = {constant.name: constant for constant in model.definition.layout.constants.values()}
    for name in given.keys() & constants.keys():
        value = given[name] if is_numeric(given[name]) else np.asarray(given[name])
        sets_value = argument == "init" or (argument == "fixed" and not has_type(value, np.bool_))
        if sets_value and not constants[name].matches(value):
            raise changed_constant(constants[name])
    return {name: value for name, value in given.items() if name not in constants}


def start_and_free(model: Model, init: Any, fixed: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starting θ, which entries of it the user set, and which entries may move."""
    theta, given, free = model.definition.layout.start.copy(), np.zeros(model.size, bool), np.ones(model.size, bool)
    init = getattr(init, "fit", init) if hasattr(init, "consensus") else init
    if hasattr(init, "theta") and "names" in dir(init):
        init = carried_over(model, init)
    for span, values in _entries(model, init, "init") if init is not None else ():
        theta[span], given[span] = values, True
    names = [fixed] if isinstance(fixed, str) else fixed
    if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
        fixed = dict.fromkeys(names, True)
    is_by_name = isinstance(fixed, Mapping) or (is_pandas(fixed) and has_labels(fixed.index))
    for span, values in _entries(model, fixed, "fixed") if fixed is not None else ():
        if values.dtype == bool:
            free[span] = ~values
        elif is_by_name:
            theta[span], free[span] = values, False
        else:
            raise InputError("fixed must be names, a mapping from names to values, or a mask of True and False.")
    if not free.any():
        raise InputError("fixed holds every parameter, so there is nothing to fit. Use criterion() to evaluate.")
    return theta, given | ~free, free


def penalty(model: Model, strength: Any, argument: str) -> np.ndarray:
    """The strength of a penalty on each parameter, [P]. It is traced if any part of `strength` is."""
    result: Any = np.zeros(model.size)
    for span, values in _entries(model, strength, argument) if strength is not None else ():
        if isinstance(values, np.ndarray) and (values < 0).any():
            raise InputError(f"{argument} must be at least 0, but it is {values.min():g}.")
        if isinstance(values, np.ndarray) and isinstance(result, np.ndarray):
            result[span] = values
        else:
            result = jnp.asarray(result).at[span].set(values)
    if not (np.isscalar(strength) or _is_0d(strength)):
        return result
    return result * ~(model.definition.spared_by_lasso() if argument == "l1" else model.definition.spared_by_penalty())


def _is_0d(value: Any) -> bool:
    return getattr(value, "shape", None) == ()


def describe(model: Model, mask: np.ndarray) -> str:
    """These parameters in words, by whole leaves where possible."""
    mask, parts = mask.copy(), []
    for name, span in model.definition.layout.groups().items():
        if span.stop - span.start > 1 and mask[span].all():
            parts.append(f"all {span.stop - span.start:,} {name}" if name.endswith("s") else f"all of {name}")
            mask[span] = False
    shown, counted = np.split(np.flatnonzero(mask), [12])
    return listing([*parts, *(model.definition.parameter_name(place) for place in shown), *counted], 12)


def points_near(theta: np.ndarray) -> list[np.ndarray]:
    """Random points at which to see what an energy depends on.

    They lie on both sides of θ, since one may be flat. Two keep every sign, as a root or a logarithm needs.
    """
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, len(theta))
    relative = noise * np.where(theta == 0, 1, abs(theta))
    return [theta + step for step in (noise, -noise, relative, -relative)]
