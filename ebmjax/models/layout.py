"""The map between a pytree of parameters and a flat, named vector."""

from collections.abc import Iterator
from itertools import pairwise
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Real | np.ndarray | jax.Array)


def as_array(values: Any) -> Any:
    """Numbers as one array: JAX's if they are one or hold a tracer, and otherwise NumPy's."""
    holds_tracer = type(values) in (list, tuple) and any(isinstance(value, jax.core.Tracer) for value in values)
    return jnp.asarray(values) if holds_tracer or isinstance(values, jax.Array) else np.asarray(values)


class Layout:
    """Leaves in JAX's order, each row by row. Leaves that are no numbers, such as activations, stay put."""

    traced_start: Any = None

    def __init__(self, params: Any) -> None:
        self.treedef: Any
        with_paths, self.treedef = jax.tree_util.tree_flatten_with_path(params)
        self.static = {i: leaf for i, (_, leaf) in enumerate(with_paths) if not _is_numeric(leaf)}
        numeric = [(path, leaf) for path, leaf in with_paths if _is_numeric(leaf)]
        self.shapes = [np.shape(leaf) for _, leaf in numeric]
        ends = np.cumsum([0, *(np.size(leaf) for _, leaf in numeric)]).tolist()
        self.spans = [slice(a, b) for a, b in pairwise(ends)]
        self.paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in numeric]
        self.paths = [name if name[:1].isalpha() else f"theta.{name}".rstrip(".") for name in self.paths]
        if not ends[-1]:
            raise InputError("params holds no numbers. Give the starting values, such as {'a': jnp.zeros(4)}.")
        # Under a trace the starting values are unknown, and zeros stand for them wherever real numbers are needed.
        is_traced = any(isinstance(leaf, jax.core.Tracer) for _, leaf in numeric)
        self.traced_start = params if is_traced else None
        known = [np.zeros(ends[-1])] if is_traced else [np.asarray(leaf, np.float64).ravel() for _, leaf in numeric]
        self.start = np.concatenate(known)
        for name, span in zip(self.paths, self.spans, strict=True):
            if not np.isfinite(self.start[span]).all():
                raise InputError(f"The starting value of {name!r} is not finite.")

    def __eq__(self, other: object) -> bool:
        """Layouts are equal if they make the same pytree of a vector."""
        if not isinstance(other, Layout):
            return NotImplemented
        return (self.treedef, self.shapes, self.static) == (other.treedef, other.shapes, other.static)

    def __hash__(self) -> int:
        return hash(tuple(self.shapes))

    def names(self) -> Iterator[str]:
        for path, shape in zip(self.paths, self.shapes, strict=True):
            for index in np.ndindex(shape):
                yield f"{path}[{','.join(map(str, index))}]" if index else path

    def groups(self) -> dict[str, slice]:
        """Where each whole leaf lies in the flat vector."""
        return dict(zip(self.paths, self.spans, strict=True))

    def _is_flat(self, params: Any) -> bool:
        """Whether these parameters are the flat vector, as an array or a list of numbers, and not the pytree."""
        if jax.tree.structure(params) == self.treedef and np.shape(jax.tree.leaves(params)[0]) == self.shapes[0]:
            return False
        is_list = type(params) in (list, tuple) and all(_is_numeric(v) and np.ndim(v) == 0 for v in params)
        return is_list or (isinstance(params, np.ndarray | jax.Array) and params.ndim == 1)

    def flatten(self, params: Any) -> Any:
        if self._is_flat(params):
            params = self.unflatten(as_array(params))
        try:
            leaves = [leaf for i, leaf in enumerate(self.treedef.flatten_up_to(params)) if i not in self.static]
        except (ValueError, TypeError):
            raise InputError(
                f"The parameters do not have the model's structure, {self.treedef}. Start from model.params, or give "
                f"a flat vector of {self.start.size} numbers."
            ) from None
        xp: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
        arrays = [xp.asarray(leaf) for leaf in leaves]
        for path, shape, array in zip(self.paths, self.shapes, arrays, strict=True):
            if array.shape != shape:
                raise InputError(f"The parameter {path!r} has shape {array.shape}, but the model's has {shape}.")
        return xp.concatenate([array.ravel() for array in arrays])

    def unflatten_batch(self, thetas: jax.Array) -> Any:
        """The pytree of vectors […, P], whose leading axes each leaf then has too."""
        pieces = (thetas[..., span] for span in self.spans)
        return self._tree(
            piece.reshape((*thetas.shape[:-1], *shape)) for piece, shape in zip(pieces, self.shapes, strict=True)
        )

    def unflatten(self, theta: Any, static: bool = True) -> Any:
        """Without `static`, the leaves that are no numbers are None, which an optimiser passes over."""
        theta = theta if isinstance(theta, jax.Array) else np.asarray(theta)
        if theta.shape != self.start.shape:
            raise InputError(f"theta has shape {theta.shape}, but the model has {self.start.size} parameters.")
        pieces = theta.__array_namespace__().split(theta, [span.start for span in self.spans[1:]])
        parts = (piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=True))
        return self._tree(parts, static)

    def _tree(self, parts: Iterator[Any], static: bool = True) -> Any:
        return self.treedef.unflatten(
            (self.static[i] if static else None) if i in self.static else next(parts)
            for i in range(self.treedef.num_leaves)
        )
