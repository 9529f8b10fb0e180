"""Which leaves of a user's pytree are parameters, and which are constants such as masks, flags and statistics."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError


def is_numeric(leaf: Any) -> bool:
    """True for numbers, arrays and random keys, and False for other leaves, such as activations."""
    return isinstance(leaf, Number | np.generic | np.ndarray | jax.Array)


def is_array(leaf: Any) -> bool:
    """True for a NumPy or JAX value, and False for a Python number."""
    return isinstance(leaf, np.generic | np.ndarray | jax.Array)


def has_type(leaf: Any, kind: Any) -> bool:
    """Whether a numeric leaf's type is of this kind, such as `jnp.integer` or `jax.dtypes.prng_key`."""
    return jax.dtypes.issubdtype(leaf.dtype if is_array(leaf) else np.asarray(leaf).dtype, kind)


class Constant:
    """A numeric leaf that is not fitted. JAX cannot see into this wrapper, so a trace does not take it as an input."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        if isinstance(value, np.ndarray):
            self.value = value.copy()
            self.value.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return NotImplemented
        return self.value is other.value or self.matches(other.value) is True

    def __hash__(self) -> int:
        return hash(self.name)

    def matches(self, leaf: Any) -> Any:
        """Whether a leaf has this value, to float32's precision. The answer is traced if either value is."""
        if not is_numeric(leaf):
            return False
        values = [
            jax.random.key_data(value) if has_type(value, jax.dtypes.prng_key) else value
            for value in (self.value, leaf)
        ]
        if np.shape(values[0]) != np.shape(values[1]):
            return False
        is_traced = any(isinstance(value, jax.core.Tracer) for value in values)
        xp: Any = jnp if is_traced else np
        if has_type(values[0], jnp.floating):
            values = [xp.asarray(value, np.float32) for value in values]
        is_equal = xp.array_equal(*values, equal_nan=True)
        return is_equal if is_traced else bool(is_equal)

    def for_energy(self, dtype: Any) -> Any:
        """The value that the energy receives when the parameters have this dtype.

        An array becomes a concrete JAX array, which can be indexed by a traced state and can also serve as a boolean
        index.
        """
        if not isinstance(self.value, np.ndarray | jax.Array) or has_type(self.value, jax.dtypes.prng_key):
            return self.value
        dtype = dtype if has_type(self.value, jnp.floating) else self.value.dtype
        if isinstance(self.value, jax.core.Tracer):
            return self.value.astype(dtype)
        with jax.ensure_compile_time_eval():
            return jnp.asarray(np.array(self.value, dtype))


def changed_constant(constant: Constant) -> InputError:
    """The error for a constant that was given another value than the model's."""
    return InputError(
        f"{constant.name!r} is a constant of the model, and was given another value. Build a Model with the new value. "
        "To make it a parameter, start it as floats or mark it True in trainable=."
    )


def parameter_mask(params: Any, trainable: Any) -> list[bool]:
    """For each leaf of `params`, whether it is fitted. `trainable` is a prefix of that tree, as `Model` describes."""
    return [
        is_parameter and flag is not False
        for flag, branch in _flagged_branches(params, trainable)
        for is_parameter in _default_mask(branch, any_type=flag is True)
    ]


def integer_starts(params: Any, trainable: Any) -> list[bool]:
    """For each leaf, whether it is a constant that looks like a starting value, such as `np.zeros(3, int)`.

    An integer array whose entries are all equal is of no use as an index or a mask.
    """
    flags = [flag for flag, branch in _flagged_branches(params, trainable) for _ in jax.tree.leaves(branch)]
    leaves = zip(jax.tree.leaves(params), flags, parameter_mask(params, trainable), _state_mask(params), strict=True)
    return [
        flag is not False and not is_parameter and not is_state and _is_one_integer_repeated(leaf)
        for leaf, flag, is_parameter, is_state in leaves
    ]


def _flagged_branches(params: Any, trainable: Any) -> list[tuple[bool | None, Any]]:
    """Each flag of `trainable`, with the branch of `params` that it covers."""
    prefix: Any
    flags, prefix = jax.tree.flatten(trainable, is_leaf=lambda flag: flag is None)
    for flag in flags:
        if not isinstance(flag, bool | np.bool_ | None):
            raise InputError(
                f"trainable must hold one True, False or None for a whole leaf or branch, not {type(flag).__name__}. "
                "To hold single entries of an array, pass fixed= to fit."
            )
    try:
        branches = prefix.flatten_up_to(params)
    except (TypeError, ValueError) as error:
        raise InputError(f"trainable must have the structure of params, or of its top levels. {error}") from None
    return [(None if flag is None else bool(flag), branch) for flag, branch in zip(flags, branches, strict=True)]


def _is_one_integer_repeated(leaf: Any) -> bool:
    if not is_array(leaf) or isinstance(leaf, jax.core.Tracer):
        return False
    return has_type(leaf, jnp.signedinteger) and len(np.unique(leaf)) == 1


def _default_mask(tree: Any, any_type: bool) -> list[bool]:
    """For each leaf, whether it is fitted by default.

    With `any_type`, integers and booleans are fitted too, unless they belong to a module within `tree` or to its state.
    """
    mask = []
    places = zip(_state_mask(tree), _inside(tree, _is_module), _inside(tree, _is_nnx_param), strict=True)
    for leaf, (is_state, in_module, in_nnx_param) in zip(jax.tree.leaves(tree), places, strict=True):
        if is_state or not is_numeric(leaf) or has_type(leaf, jax.dtypes.prng_key):
            is_parameter = False
        elif any_type and not in_module:
            is_parameter = True
        elif is_array(leaf):
            is_parameter = has_type(leaf, jnp.inexact)
        else:
            is_parameter = not isinstance(leaf, bool) and (in_nnx_param or not in_module)
        mask.append(is_parameter)
    return mask


def _state_mask(tree: Any) -> list[bool]:
    """For each leaf, whether Flax or Equinox marks it as a layer's state, as they do BatchNorm's statistics."""
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(tree)]
    in_batch_stats = [jax.tree_util.DictKey("batch_stats") in path for path in paths]
    return [any(marks) for marks in zip(in_batch_stats, _inside(tree, _is_state), strict=True)]


def _inside(tree: Any, is_container: Callable[[Any], bool]) -> list[bool]:
    """For each leaf, whether it lies within a node that passes the test."""
    nodes = jax.tree.leaves(tree, is_leaf=is_container)
    return [is_container(node) for node in nodes for _ in jax.tree.leaves(node)]


def _is_instance(node: Any, *classes: str) -> bool:
    """`isinstance` for classes given as `package.Name`, since ebmjax depends on neither Flax nor Equinox."""
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" in classes for base in type(node).__mro__)


def _is_module(node: Any) -> bool:
    return _is_instance(node, "equinox.Module", "flax.Module")


def _is_nnx_param(node: Any) -> bool:
    return _is_instance(node, "flax.Param")


def _is_state(node: Any) -> bool:
    return _is_instance(node, "equinox.State", "equinox.StateIndex", "flax.Variable") and not _is_nnx_param(node)
