"""Which sites each entry of a value can depend on.

A support is a sparse boolean matrix [entries, D], or None where the entries read too many sites to list. It may name a
site that an entry does not really read, but never leaves one out.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from .indices import (
    Shape,
    apply_to_integers,
    broadcast_along,
    flat_indices,
    offsets_along,
    origins,
    scatter_targets,
    window_entries,
)
from .operations import MOVES, REDUCTIONS, chooser_places, is_entrywise
from .trace import Equation
from .zeros import Zeros

Support = Any

MOST_SITES = 32  # The longest support that is listed for one entry.
_MOST_LISTED = 2**25  # The most sites that are listed for all the entries of one value.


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


def supports_of_results(equation: Equation, supports: Sequence[Support], zeros: Zeros) -> list[Support]:
    """The supports of the equation's results, given the `supports` of its operands."""
    unknown = [None] * len(equation.outvars)
    if any(support is None for support in supports):
        return unknown
    name = equation.primitive.name
    try:
        if is_entrywise(equation):
            results = [_entrywise_support(equation, supports, result.aval.shape) for result in equation.outvars]
        elif name in MOVES:
            results = _rearranged_supports(equation, supports, zeros)
        elif name in REDUCTIONS:
            results = [_merged_support(supports[0], equation.invars[0].aval.shape, equation.params["axes"])]
        elif name == "dot_general":
            results = [_product_support(equation, supports)]
        elif name == "conv_general_dilated":
            results = [_convolution_support(equation, supports, zeros)]
        elif name == "scatter-add":
            results = [_scattered_support(equation, supports, zeros)]
        else:
            results = unknown
    except _TooManyError:
        return unknown
    return [support if width(support) <= MOST_SITES else None for support in results]


def _copied_support(support: Support, entries: np.ndarray) -> Support:
    """The support of a value whose entries are copies of the `entries` of a value with this support."""
    if not support.nnz:
        return sparse.csr_array((entries.size, support.shape[1]), dtype=bool)
    if width(support) > MOST_SITES or entries.size * width(support) > _MOST_LISTED:
        raise _TooManyError
    return support[entries.ravel()]


def _merged_support(support: Support, shape: Shape, axes: Sequence[int]) -> Support:
    """The support of a value that combines the entries along these axes of a value of this `shape`."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    groups = flat_indices(tuple(shape[axis] for axis in kept))
    listed = support.tocoo()
    rows = broadcast_along(groups, shape, kept).ravel()[listed.row]
    return sparse.csr_array((listed.data, (rows, listed.col)), (groups.size, support.shape[1]))


def _entrywise_support(equation: Equation, supports: Sequence[Support], shape: Shape) -> Support:
    """The support of an entrywise operation's result, which has this shape."""
    parts = [
        _copied_support(support, np.broadcast_to(flat_indices(operand.aval.shape), shape))
        for operand, support in zip(equation.invars, supports, strict=True)
        if support.nnz
    ]
    return sum(parts, sparse.csr_array((math.prod(shape), supports[0].shape[1]), dtype=bool))


def _rearranged_supports(equation: Equation, supports: Sequence[Support], zeros: Zeros) -> list[Support]:
    """The supports after an operation that only rearranges entries."""
    is_lookup = equation.primitive.name in ("gather", "dynamic_slice")
    if is_lookup and not supports[0].nnz:
        return [_index_support(equation, supports)]
    numbered = origins(equation, zeros.constant)
    if numbered is None:
        return [_lookup_support(equation, supports) if is_lookup else None]
    copied = [support for place, support in enumerate(supports) if place not in chooser_places(equation)]
    joined = sparse.vstack([sparse.csr_array((1, supports[0].shape[1]), dtype=bool), *copied], format="csr")
    return [_copied_support(joined, numbers) for numbers in numbered]


def _scattered_support(equation: Equation, supports: Sequence[Support], zeros: Zeros) -> Support:
    """The support of a `scatter-add`, each entry of which also depends on the updates that are sent to it."""
    indices = zeros.constant(equation.invars[1])
    if indices is None:
        return None
    updates = supports[2].tocoo()
    targets = scatter_targets(equation, indices)[updates.row]
    is_sent = targets >= 0
    arrivals = (updates.data[is_sent], (targets[is_sent], updates.col[is_sent]))
    return supports[0] + sparse.csr_array(arrivals, supports[0].shape)


def _index_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The sites on which the entries of a `gather` or a `dynamic_slice` depend through their indices."""
    shape = equation.outvars[0].aval.shape
    if equation.primitive.name == "dynamic_slice":
        return _copied_support(sum(supports[2:], supports[1]), np.zeros(shape, int))
    index_shape = equation.invars[1].aval.shape
    of_each_index = _merged_support(supports[1], index_shape, [len(index_shape) - 1])
    offsets = equation.params["dimension_numbers"].offset_dims
    axes = [axis for axis in range(len(shape)) if axis not in offsets]
    return _copied_support(of_each_index, broadcast_along(flat_indices(index_shape[:-1]), shape, axes))


def _lookup_support(equation: Equation, supports: Sequence[Support]) -> Support:
    """The support of a look-up with unknown indices. An entry may come from anywhere along the indexed axes."""
    table, *indices = (operand.aval for operand in equation.invars)
    is_gather = equation.primitive.name == "gather"
    axes = equation.params["dimension_numbers"].start_index_map if is_gather else range(table.ndim)
    kept = [axis for axis in range(table.ndim) if axis not in axes]
    lines = broadcast_along(flat_indices(tuple(table.shape[axis] for axis in kept)), table.shape, kept)
    (chosen,) = apply_to_integers(equation, [lines, *(np.zeros(index.shape, index.dtype) for index in indices)])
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
        entries = broadcast_along(flat_indices(tuple(operand.aval.shape[axis] for axis in kept)), shape, places)
        parts.append(_copied_support(_merged_support(support, operand.aval.shape, summed), entries))
    return parts[0] + parts[1]


def _convolution_support(equation: Equation, supports: Sequence[Support], zeros: Zeros) -> Support:
    """The support of a convolution. An entry depends on every channel of the pixels in its window.

    A place in the window is left out if the kernel is zero there for all channels.
    """
    image, kernel = equation.invars
    image_axes, kernel_axes, result_axes = equation.params["dimension_numbers"]
    mask = zeros.nonzero(kernel)
    window = math.prod(kernel.aval.shape[axis] for axis in kernel_axes[2:])
    is_used = np.ones(window, bool) if mask is None else mask.transpose(kernel_axes).reshape(-1, window).any(axis=0)
    shape = equation.outvars[0].aval.shape
    places = [axis for axis in range(len(shape)) if axis != result_axes[1]]
    first_channel = offsets_along(shape, places)
    if supports[1].nnz or equation.params["batch_group_count"] != 1 or is_used.sum() > MOST_SITES:
        return None
    in_image, _ = window_entries(equation, first_channel, channels=1)
    pixel_axes = [axis for axis in range(len(shape)) if axis != image_axes[1]]
    pixel_shape = tuple(image.aval.shape[axis] for axis in pixel_axes)
    pixel_of_entry = broadcast_along(flat_indices(pixel_shape), image.aval.shape, pixel_axes)
    entries, in_window = np.nonzero((in_image >= 0) & is_used)
    pixels = _merged_support(supports[0], image.aval.shape, [image_axes[1]])
    read = _copied_support(pixels, pixel_of_entry.flat[in_image[entries, in_window]]).tocoo()
    windows = sparse.csr_array((read.data, (entries[read.row], read.col)), (len(first_channel), pixels.shape[1]))
    return _copied_support(windows, broadcast_along(flat_indices(tuple(shape[axis] for axis in places)), shape, places))
