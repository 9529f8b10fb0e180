"""Which sites each entry of a value can depend on.

A support is a sparse boolean matrix [entries, D], or None where the entries read too many sites to list. It may name a
site that an entry does not really read, but never leaves one out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from ..tracing.snapshot import has_float64
from .operations import MOVES, REDUCTIONS, chooser_places, is_entrywise
from .trace import Equation

Support = Any
Shape = tuple[int, ...]

_MOST_SITES = 32  # The longest support that is listed for one entry.
_MOST_LISTED = 2**25  # The most sites that are listed for all the entries of one value.

# Binding a primitive compiles it, which would be slow for an energy that takes hundreds of slices in a Python loop.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "squeeze": lambda shape, a, **_: a.reshape(shape),
    "transpose": lambda _, a, permutation: a.transpose(permutation),
    "broadcast_in_dim": lambda out, a, broadcast_dimensions, **_: _broadcast_along(a, out, broadcast_dimensions),
    "concatenate": lambda _, *arrays, dimension: np.concatenate(arrays, dimension),
    "slice": lambda _, a, start_indices, limit_indices, strides: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
}


class _TooManyError(Exception):
    """A support would be too long to list."""


def width(support: Support) -> float:
    """The largest number of sites on which one entry depends."""
    return math.inf if support is None else int(np.diff(support.indptr).max(initial=0))


def end_sites(support: Support) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last site of each entry's support. An entry with an empty support gets D for both."""
    sites = np.r_[support.indices, 0]
    is_constant = np.diff(support.indptr) == 0
    first = np.where(is_constant, support.shape[1], sites[support.indptr[:-1]])
    last = np.where(is_constant, support.shape[1], sites[support.indptr[1:] - 1])
    return first.astype(np.int32), last.astype(np.int32)


def supports_of_results(
    equation: Equation, supports: Sequence[Support], constant: Callable[[int], Any]
) -> list[Support]:
    """The supports of the equation's results, given the `supports` of its operands.

    `constant(place)` gives the value of the operand at that place, or None if it can vary.
    """
    unknown = [None] * len(equation.outvars)
    if any(support is None for support in supports):
        return unknown
    name = equation.primitive.name
    try:
        if is_entrywise(equation):
            results = [_entrywise_support(equation, supports, result.aval.shape) for result in equation.outvars]
        elif name in MOVES:
            results = _rearranged_supports(equation, supports, constant)
        elif name in REDUCTIONS:
            results = [_merged_support(supports[0], equation.invars[0].aval.shape, equation.params["axes"])]
        elif name == "dot_general":
            results = [_product_support(equation, supports)]
        elif name == "conv_general_dilated":
            results = [_convolution_support(equation, supports)]
        else:
            results = unknown
    except _TooManyError:
        return unknown
    return [support if width(support) <= _MOST_SITES else None for support in results]


def _flat_indices(shape: Shape) -> np.ndarray:
    """An array of this shape that holds each entry's flat index."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _broadcast_along(array: np.ndarray, shape: Shape, axes: Sequence[int]) -> np.ndarray:
    """The array broadcast to `shape`, in which the array's axes become the `axes`."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(array.transpose(np.argsort(axes)), others), shape)


def _copied_support(support: Support, entries: np.ndarray) -> Support:
    """The support of a value whose entries are copies of the `entries` of a value with this support."""
    if not support.nnz:
        return sparse.csr_array((entries.size, support.shape[1]), dtype=bool)
    if width(support) > _MOST_SITES or entries.size * width(support) > _MOST_LISTED:
        raise _TooManyError
    return support[entries.ravel()]


def _merged_support(support: Support, shape: Shape, axes: Sequence[int]) -> Support:
    """The support of a value that combines the entries along these axes of a value of this `shape`."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    groups = _flat_indices(tuple(shape[axis] for axis in kept))
    listed = support.tocoo()
    rows = _broadcast_along(groups, shape, kept).ravel()[listed.row]
    return sparse.csr_array((listed.data, (rows, listed.col)), (groups.size, support.shape[1]))


def _entrywise_support(equation: Equation, supports: Sequence[Support], shape: Shape) -> Support:
    """The support of an entrywise operation's result, which has this shape."""
    parts = [
        _copied_support(support, np.broadcast_to(_flat_indices(operand.aval.shape), shape))
        for operand, support in zip(equation.invars, supports, strict=True)
        if support.nnz
    ]
    return sum(parts, sparse.csr_array((math.prod(shape), supports[0].shape[1]), dtype=bool))


def _rearranged_supports(
    equation: Equation, supports: Sequence[Support], constant: Callable[[int], Any]
) -> list[Support]:
    """The supports after an operation that only rearranges entries.

    The operation is applied to arrays that number the operands' entries from 1. A result of 0 comes from no entry.
    """
    choosers = chooser_places(equation)
    if equation.primitive.name in ("gather", "dynamic_slice") and not supports[0].nnz:
        return [_index_support(equation, supports)]
    indices = {place: constant(place) for place in choosers}
    if any(index is None for index in indices.values()):
        return (
            [_lookup_support(equation, supports)] if equation.primitive.name in ("gather", "dynamic_slice") else [None]
        )
    operands = []
    listed = [sparse.csr_array((1, supports[0].shape[1]), dtype=bool)]
    count = 1
    for place, (operand, support) in enumerate(zip(equation.invars, supports, strict=True)):
        operands.append(indices[place] if place in choosers else count + _flat_indices(operand.aval.shape))
        listed.append(support)
        count += support.shape[0]
    joined = sparse.vstack(listed, format="csr")
    return [_copied_support(joined, numbers) for numbers in _apply_to_integers(equation, operands)]


def _apply_to_integers(equation: Equation, operands: Sequence[Any]) -> list[np.ndarray]:
    """The results of a rearranging operation on arrays of integers. An index that is out of bounds gives 0."""
    name = equation.primitive.name
    params = equation.params
    if name in _IN_NUMPY:
        return [_IN_NUMPY[name](equation.outvars[0].aval.shape, *operands, **params)]
    if name == "reshape" and params["dimensions"] is None:
        return [operands[0].reshape(params["new_sizes"])]
    if name == "gather":
        params = {**params, "fill_value": 0}
    results = equation.primitive.bind(*operands, **params)
    return [np.asarray(result) for result in (results if equation.primitive.multiple_results else [results])]


def _index_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The sites on which the entries of a `gather` or a `dynamic_slice` depend through their indices."""
    shape = equation.outvars[0].aval.shape
    if equation.primitive.name == "dynamic_slice":
        return _copied_support(sum(supports[2:], supports[1]), np.zeros(shape, int))
    index_shape = equation.invars[1].aval.shape
    of_each_index = _merged_support(supports[1], index_shape, [len(index_shape) - 1])
    offsets = equation.params["dimension_numbers"].offset_dims
    axes = [axis for axis in range(len(shape)) if axis not in offsets]
    return _copied_support(of_each_index, _broadcast_along(_flat_indices(index_shape[:-1]), shape, axes))


def _lookup_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The support of a look-up with unknown indices. An entry may come from anywhere along the indexed axes."""
    table, *indices = (operand.aval for operand in equation.invars)
    is_gather = equation.primitive.name == "gather"
    axes = equation.params["dimension_numbers"].start_index_map if is_gather else range(table.ndim)
    kept = [axis for axis in range(table.ndim) if axis not in axes]
    lines = _broadcast_along(_flat_indices(tuple(table.shape[axis] for axis in kept)), table.shape, kept)
    (chosen,) = _apply_to_integers(equation, [lines, *(np.zeros(index.shape, index.dtype) for index in indices)])
    return _copied_support(_merged_support(supports[0], table.shape, axes), chosen) + _index_support(equation, supports)


def _product_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The support of a `dot_general`. Its axes are the batch axes, and then each operand's remaining axes in turn."""
    contracted, batches = equation.params["dimension_numbers"]
    shape = equation.outvars[0].aval.shape
    first_free_place = len(batches[0])
    parts = []
    for operand, support, summed, batch in zip(equation.invars, supports, contracted, batches, strict=True):
        kept = [axis for axis in range(operand.aval.ndim) if axis not in summed]
        free = [axis for axis in kept if axis not in batch]
        places = [list(batch).index(axis) if axis in batch else first_free_place + free.index(axis) for axis in kept]
        first_free_place += len(free)
        entries = _broadcast_along(_flat_indices(tuple(operand.aval.shape[axis] for axis in kept)), shape, places)
        parts.append(_copied_support(_merged_support(support, operand.aval.shape, summed), entries))
    return parts[0] + parts[1]


def _convolution_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The support of a convolution, each entry of which depends on every channel of the pixels in its window."""
    params = equation.params
    image, kernel = (operand.aval.shape for operand in equation.invars)
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    window = [kernel[axis] for axis in kernel_axes[2:]]
    if supports[1].nnz or params["batch_group_count"] != 1 or math.prod(window) > _MOST_SITES:
        return None
    pixels = _merged_support(supports[0], image, [image_axes[1]])
    numbers = 1 + _flat_indices(tuple(1 if axis == image_axes[1] else size for axis, size in enumerate(image)))
    # A kernel with a single 1 picks the pixel at one place in each window, and gives 0 for padding.
    picks = np.eye(math.prod(window)).reshape(-1, 1, *window)
    geometry = [params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    with jax.enable_x64(has_float64()):
        numbered_image = jnp.asarray(numbers.transpose(image_axes), float)
        picked = np.asarray(lax.conv_general_dilated(numbered_image, jnp.asarray(picks), *geometry))
    padded = sparse.vstack([sparse.csr_array((1, pixels.shape[1]), dtype=bool), pixels], format="csr")
    windows = _merged_support(_copied_support(padded, np.rint(picked).astype(int)), picked.shape, [1])
    entries = _flat_indices((picked.shape[0], *picked.shape[2:]))
    return _copied_support(
        windows, _broadcast_along(entries, equation.outvars[0].aval.shape, [result_axes[0], *result_axes[2:]])
    )
