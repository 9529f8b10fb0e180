"""Where the entries of an operation's result come from, worked out with arrays of flat indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .operations import chooser_places
from .trace import Equation

Shape = tuple[int, ...]

# Binding a primitive compiles it, which would be slow for an energy that takes hundreds of slices in a Python loop.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "squeeze": lambda shape, a, **_: a.reshape(shape),
    "transpose": lambda _, a, permutation: a.transpose(permutation),
    "broadcast_in_dim": lambda out, a, broadcast_dimensions, **_: broadcast_along(a, out, broadcast_dimensions),
    "concatenate": lambda _, *arrays, dimension: np.concatenate(arrays, dimension),
    "slice": lambda _, a, start_indices, limit_indices, strides: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
    "select_n": lambda _, which, *cases: np.choose(which, cases, mode="clip"),
}


def flat_indices(shape: Shape) -> np.ndarray:
    """An array of this shape that holds each entry's flat index."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def broadcast_along(array: np.ndarray, shape: Shape, axes: Sequence[int]) -> np.ndarray:
    """The array broadcast to `shape`, in which the array's axes become the `axes`."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(array.transpose(np.argsort(axes)), others), shape)


def offsets_along(shape: Shape, axes: Sequence[int]) -> np.ndarray:
    """The flat indices of the entries that lie along these axes, taken in this order, and first along all others."""
    offsets = np.zeros(1, int)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(shape[axis]) * math.prod(shape[axis + 1 :])).ravel()
    return offsets


def before_broadcasting(entries: np.ndarray, operand: Shape, result: Shape) -> np.ndarray:
    """The entries of an entrywise operation's operand that these entries of its result read."""
    return entries if operand == result else np.broadcast_to(flat_indices(operand), result).flat[entries]


def apply_to_integers(equation: Equation, operands: Sequence[Any]) -> list[np.ndarray]:
    """The results of a rearranging operation on arrays of integers. An index that is out of bounds gives 0."""
    name = equation.primitive.name
    params = equation.params
    if name in _IN_NUMPY:
        return [np.asarray(_IN_NUMPY[name](equation.outvars[0].aval.shape, *operands, **params))]
    if name == "reshape" and params["dimensions"] is None:
        return [operands[0].reshape(params["new_sizes"])]
    if name == "gather":
        params = {**params, "fill_value": 0}
    results = equation.primitive.bind(*operands, **params)
    return [np.asarray(result) for result in (results if equation.primitive.multiple_results else [results])]


def origins(equation: Equation, constant: Callable[[Any], Any]) -> list[np.ndarray] | None:
    """For each entry of a rearranging operation's results, the number of the entry that it copies.

    The entries of all operands, other than indices and conditions, are numbered in turn from 1, and 0 is no entry.
    `constant(variable)` gives a variable's value, or None if it can vary. The origins are None if they can vary.
    """
    choosers = {place: constant(equation.invars[place]) for place in chooser_places(equation)}
    if any(chooser is None for chooser in choosers.values()):
        return None
    operands = []
    first = 1
    for place, operand in enumerate(equation.invars):
        if place in choosers:
            operands.append(choosers[place])
        else:
            operands.append(np.arange(first, first + operand.aval.size, dtype=np.int32).reshape(operand.aval.shape))
            first += operand.aval.size
    return apply_to_integers(equation, operands)


def scatter_targets(equation: Equation, indices: np.ndarray) -> np.ndarray:
    """For each update of a `scatter-add`, the flat index of the entry that it is added to, or −1 if it is dropped."""
    operand, _, updates = (variable.aval for variable in equation.invars)
    numbers = equation.params["dimension_numbers"]
    is_clipped = equation.params["mode"] == lax.GatherScatterMode.CLIP
    single_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    slice_sizes = tuple(1 if axis in single_axes else next(window) for axis in range(operand.ndim))
    reversed_numbers = lax.GatherDimensionNumbers(
        offset_dims=numbers.update_window_dims,
        collapsed_slice_dims=numbers.inserted_window_dims,
        start_index_map=numbers.scatter_dims_to_operand_dims,
        operand_batching_dims=numbers.operand_batching_dims,
        start_indices_batching_dims=numbers.scatter_indices_batching_dims,
    )
    entries = jnp.asarray(flat_indices(operand.shape))
    mode = "clip" if is_clipped else "fill"
    return np.asarray(lax.gather(entries, indices, reversed_numbers, slice_sizes, mode=mode, fill_value=-1)).ravel()


def window_entries(
    equation: Equation, entries: np.ndarray, channels: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The entries of the image and of the kernel that these entries [K] of a convolution multiply, each [K, window].

    The image's entry is −1 where the window lies on padding. If `channels` is given, only that many of the kernel's
    input channels are listed.
    """
    params = equation.params
    image, kernel = (operand.aval.shape for operand in equation.invars)
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    in_result = np.unravel_index(entries[:, None], equation.outvars[0].aval.shape)
    output_channel = in_result[result_axes[1]]
    window_shape = [channels or kernel[kernel_axes[1]], *(kernel[axis] for axis in kernel_axes[2:])]
    channel, *window = np.indices(window_shape).reshape(len(window_shape), -1)
    in_window = offsets_along(kernel, kernel_axes[1:])[: len(channel)]
    in_kernel = offsets_along(kernel, kernel_axes[:1])[output_channel] + in_window
    group = output_channel // (kernel[kernel_axes[0]] // params["feature_group_count"])
    in_image = offsets_along(image, image_axes[:1])[in_result[result_axes[0]]]
    in_image = in_image + offsets_along(image, image_axes[1:2])[group * kernel[kernel_axes[1]] + channel]
    is_inside = np.ones(in_image.shape, bool)
    for number, axis in enumerate(image_axes[2:]):
        start = in_result[result_axes[2 + number]] * params["window_strides"][number] - params["padding"][number][0]
        pixel, gap = np.divmod(start + window[number] * params["rhs_dilation"][number], params["lhs_dilation"][number])
        is_inside &= (gap == 0) & (pixel >= 0) & (pixel < image[axis])
        in_image = in_image + pixel * math.prod(image[axis + 1 :])
    return np.where(is_inside, in_image, -1), in_kernel
