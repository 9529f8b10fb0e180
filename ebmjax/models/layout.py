"""The map between a pytree of parameters and a flat, named vector."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, listing, warn
from ..pandas_labels import is_pandas
from .constants import Constant, changed_constant, has_type, integer_starts, is_numeric, parameter_mask


def _leaf_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name[:1].isalpha() else f"theta.{name}".rstrip(".")


def _in_numpy(leaf: Any) -> Any:
    """A concrete JAX array as a NumPy array. Any other leaf, such as a key or a tracer, is unchanged."""
    is_concrete_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return np.asarray(leaf) if is_concrete_array and not has_type(leaf, jax.dtypes.prng_key) else leaf


def as_array(values: Any) -> Any:
    """The numbers as one array. It is a JAX array if they are one or hold a tracer, and otherwise NumPy's."""
    holds_tracer = type(values) in (list, tuple) and any(isinstance(value, jax.core.Tracer) for value in values)
    return jnp.asarray(values) if holds_tracer or isinstance(values, jax.Array) else np.asarray(values)


class Layout:
    """The flat vector θ holds the leaves that are parameters, in JAX's order, each flattened row by row.

    Attributes:
        paths, shapes, spans: each parameter leaf's name, its shape, and its slice of θ.
        start: θ at the starting values, [P]. It holds zeros if the starting values are traced.
        traced_start: the pytree of starting values if any is traced, and otherwise None.
        static: the other leaves, by their place among all leaves. Every pytree gets them back unchanged.
        constants: the static leaves that are numbers, arrays or keys.
    """

    traced_start: Any = None

    def __init__(self, params: Any, trainable: Any = None) -> None:
        self.treedef: Any
        with_paths, self.treedef = jax.tree_util.tree_flatten_with_path(params)
        is_parameter = parameter_mask(params, trainable)
        self.static: dict[int, Any] = {}
        self.constants: dict[int, Constant] = {}
        self.paths: list[str] = []
        leaves = []
        for place, (path, leaf) in enumerate(with_paths):
            if is_parameter[place]:
                self.paths.append(_leaf_name(path))
                leaves.append(leaf)
            elif is_numeric(leaf):
                self.constants[place] = Constant(_leaf_name(path), leaf)
                self.static[place] = self.constants[place].value
            elif is_pandas(leaf):
                raise InputError(f"The start {_leaf_name(path)!r} is a pandas object. Give its .to_numpy().")
            else:
                self.static[place] = leaf
        self.shapes = [np.shape(leaf) for leaf in leaves]
        ends = np.cumsum([0, *map(np.size, leaves)]).tolist()
        self.spans = [slice(a, b) for a, b in pairwise(ends)]
        if not ends[-1] and self.constants:
            raise InputError(f"params holds nothing to fit. {self.constants_note()}")
        if not ends[-1]:
            raise InputError("params holds no numbers. Give the starting values, such as {'a': jnp.zeros(4)}.")
        self._refuse_complex(leaves)
        # Under a trace the starting values are unknown, and zeros stand for them wherever real numbers are needed.
        is_traced = any(isinstance(leaf, jax.core.Tracer) for _, leaf in with_paths)
        self.traced_start = params if is_traced else None
        self.start = np.zeros(ends[-1])
        for name, span, leaf in zip(self.paths, self.spans, leaves, strict=True):
            if is_traced or not np.asarray(leaf).any():  # Zeros that are never written take no memory.
                continue
            self.start[span] = np.asarray(leaf, np.float64).ravel()
            if not np.isfinite(self.start[span]).all():
                raise InputError(f"The starting value of {name!r} is not finite.")
        for place in np.flatnonzero(integer_starts(params, trainable)).tolist():
            warn(
                f"{self.constants[place].name!r} holds integers, so it is a constant and is not fitted. If it is a "
                "start, write it as floats. If it is a constant, mark it False in trainable=."
            )

    def __eq__(self, other: object) -> bool:
        """Layouts are equal if they make the same pytree of a vector."""
        if not isinstance(other, Layout):
            return NotImplemented
        is_same_structure = self.treedef == other.treedef and self.shapes == other.shapes
        return is_same_structure and (self.static | self.constants) == (other.static | other.constants)

    def __hash__(self) -> int:
        return hash(tuple(self.shapes))

    def start_params(self) -> Any:
        """The pytree of starting values, as NumPy arrays unless they were traced."""
        return self.unflatten(self.start.copy()) if self.traced_start is None else self.traced_start

    def names(self) -> Iterator[str]:
        """A name for each parameter, from its leaf's path and its index in the leaf."""
        for path, shape in zip(self.paths, self.shapes, strict=True):
            for index in np.ndindex(shape):
                yield f"{path}[{','.join(map(str, index))}]" if index else path

    def groups(self) -> dict[str, slice]:
        """The slice of θ that each parameter leaf takes, by the leaf's name."""
        return dict(zip(self.paths, self.spans, strict=True))

    def constants_note(self) -> str:
        """Which leaves are not fitted, and how to change that."""
        names = [constant.name for constant in self.constants.values()]
        count = "1 leaf of params is" if len(names) == 1 else f"{len(names):,} leaves of params are"
        return (
            f"{count} held constant: {listing(names)}. By default that is so for integer and boolean arrays, keys, and "
            "a module's settings and statistics. To fit one, give it as floats or mark it True in trainable=."
        )

    def parameter_leaves(self, tree: Any) -> list[Any]:
        """The branches of a tree with the model's structure that stand in the places of the parameter leaves."""
        return [leaf for place, leaf in enumerate(self.treedef.flatten_up_to(tree)) if place not in self.static]

    def with_wrapped_constants(self, params: Any) -> Any:
        """The pytree with each constant wrapped in its `Constant`, so that a trace does not take it as an input."""
        if not self.constants:
            return params
        leaves = self.treedef.flatten_up_to(params)
        return self.treedef.unflatten(self.constants.get(place, leaf) for place, leaf in enumerate(leaves))

    def wrapping_constants(self) -> "Layout":
        """A copy of the layout whose `unflatten` gives pytrees in which each constant is wrapped in its `Constant`."""
        layout = copy.copy(self)
        layout.static = self.static | self.constants
        return layout

    def _is_flat(self, params: Any) -> bool:
        """Whether these parameters are the flat vector, as an array or a list of numbers, and not the pytree."""
        if jax.tree.structure(params) == self.treedef and np.shape(self.parameter_leaves(params)[0]) == self.shapes[0]:
            return False
        is_list = type(params) in (list, tuple) and all(is_numeric(v) and np.ndim(v) == 0 for v in params)
        return is_list or (isinstance(params, np.ndarray | jax.Array) and params.ndim == 1)

    def flatten(self, params: Any) -> Any:
        """The vector θ, from a pytree or from a flat vector. It is NaN if a traced constant is not the model's."""
        if self._is_flat(params):
            params = self.unflatten(as_array(params))
        try:
            leaves = self.parameter_leaves(params)
        except (ValueError, TypeError):
            raise InputError(
                f"The parameters do not have the model's structure, {self.treedef}. Start from model.params, or give "
                f"a flat vector of {self.start.size} numbers."
            ) from None
        xp: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
        arrays = [xp.asarray(leaf) for leaf in leaves]
        self._refuse_complex(arrays)
        for path, shape, array in zip(self.paths, self.shapes, arrays, strict=True):
            if array.shape != shape:
                raise InputError(f"The parameter {path!r} has shape {array.shape}, but the model's has {shape}.")
        theta = xp.concatenate([array.ravel() for array in arrays])
        for is_unchanged in self.check_constants(params):
            theta = theta * jnp.where(is_unchanged, 1, jnp.nan)
        return theta

    def check_constants(self, params: Any) -> list[jax.Array]:
        """Raise `InputError` if the pytree's constants are not the model's, since the energy would ignore them.

        A traced constant cannot be refused. For each of those, the result holds a traced boolean that says whether it
        is the model's. A leaf that is None, or is JAX's gradient in an integer, stands for no value and is accepted.
        """
        leaves = self.treedef.flatten_up_to(params)
        traced = []
        for place, constant in self.constants.items():
            leaf = leaves[place]
            if leaf is self.static[place] or leaf is None or getattr(leaf, "dtype", None) == jax.dtypes.float0:
                continue
            is_unchanged = constant.matches(leaf)
            if is_unchanged is False:
                raise changed_constant(constant)
            if is_unchanged is not True:
                traced.append(is_unchanged)
        return traced

    def check_stacked_constants(self, stacked: Any) -> None:
        """`check_constants` for pytrees that are stacked on a leading axis, which a constant may have or lack."""
        leaves = self.treedef.flatten_up_to(stacked)
        for place, constant in self.constants.items():
            is_stacked = np.ndim(leaves[place]) > np.ndim(constant.value)
            if not all(map(constant.matches, leaves[place] if is_stacked else [leaves[place]])):
                raise changed_constant(constant)

    def _refuse_complex(self, leaves: list[Any]) -> None:
        for name, leaf in zip(self.paths, leaves, strict=True):
            if np.iscomplexobj(leaf):
                raise InputError(
                    f"The parameter {name!r} is complex. Give its real and imaginary parts as two leaves, and join "
                    "them in the energy."
                )

    def unflatten_batch(self, thetas: jax.Array) -> Any:
        """The pytree for vectors […, P]. Each parameter leaf gets their leading axes."""
        pieces = (thetas[..., span] for span in self.spans)
        parts = (piece.reshape((*thetas.shape[:-1], *shape)) for piece, shape in zip(pieces, self.shapes, strict=True))
        return self._tree(parts, self.static)

    def unflatten(self, theta: Any, static: bool = True) -> Any:
        """The pytree for θ [P]. Unless `static`, the leaves that are no parameters are None, as optimisers need."""
        theta = theta if isinstance(theta, jax.Array) else np.asarray(theta)
        if theta.shape != self.start.shape:
            raise InputError(f"theta has shape {theta.shape}, but the model has {self.start.size} parameters.")
        pieces = theta.__array_namespace__().split(theta, [span.start for span in self.spans[1:]])
        parts = (piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=True))
        if not static:
            return self._tree(parts, dict.fromkeys(self.static))
        if isinstance(theta, jax.Array):
            return self._tree(parts, self.static)
        return self._tree(parts, {place: _in_numpy(leaf) for place, leaf in self.static.items()})

    def _tree(self, parts: Iterator[Any], others: dict[int, Any]) -> Any:
        """The pytree whose leaves are the `others` at their places, and the `parts` in turn everywhere else."""
        places = range(self.treedef.num_leaves)
        return self.treedef.unflatten(others[place] if place in others else next(parts) for place in places)
