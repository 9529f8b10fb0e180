"""Chosen entries of a value as sums of products of its operands' entries, without the products that are zero."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .indices import before_broadcasting, offsets_along, origins, scatter_targets, window_entries
from .operations import chooser_places, is_linear, rearranges
from .trace import Equation, Variable
from .zeros import Zeros

MOST_SUMMANDS = 2**23  # The most summands that are listed for one value.


class Factor(NamedTuple):
    """K entries of a variable, by their flat indices.

    They multiply a product, unless the factor `divides` it. With a `case`, they are a condition: the product counts
    only where they have that value.
    """

    variable: Variable
    entries: np.ndarray
    divides: bool = False
    case: int | None = None

    def at(self, chosen: np.ndarray) -> "Factor":
        return self._replace(entries=self.entries[chosen])


class Products(NamedTuple):
    """K products of the same `factors`. Product k is added, with this `sign`, to the sum with the number `sums[k]`."""

    sums: np.ndarray
    factors: tuple[Factor, ...]
    sign: int = 1

    def at(self, chosen: np.ndarray) -> "Products":
        return Products(self.sums[chosen], tuple(factor.at(chosen) for factor in self.factors), self.sign)


def summands(zeros: Zeros, value: Variable, entries: np.ndarray, most: float = MOST_SUMMANDS) -> list[Products] | None:
    """The products that add up to each of these entries of the value, in terms of the operands that compute it.

    The result is None if the operation is no sum or product, or if a contraction has more than `most` summands.
    """
    equation = zeros.trace.source[value]
    name = equation.primitive.name
    most = min(most, MOST_SUMMANDS)
    if name in ("dot_general", "reduce_sum"):
        listed = _contraction(zeros, equation, entries, most)
    elif name == "conv_general_dilated":
        listed = _convolution(equation, entries)
    elif name == "scatter-add":
        listed = _scattered(zeros, equation, entries)
    else:
        listed = copies(zeros, value, entries) if rearranges(equation) else None
        listed = _arithmetic(equation, entries) if listed is None else listed
    if listed is None:
        return None
    nonzero = (_without_zeros(zeros, products) for products in listed)
    return [products for products in nonzero if len(products.sums)]


def copies(zeros: Zeros, value: Variable, entries: np.ndarray) -> list[Products] | None:
    """The operands' entries of which these entries of a rearranged value are copies, or None if that is not known."""
    equation = zeros.trace.source[value]
    numbered = origins(equation, zeros.constant)
    if numbered is None:
        return None
    numbers = numbered[equation.outvars.index(value)].flat[entries]
    if not numbers.all():  # a gather filled these entries in
        return None
    listed = []
    first = 1
    for place, operand in enumerate(equation.invars):
        if place not in chooser_places(equation):
            (chosen,) = np.nonzero((first <= numbers) & (numbers < first + operand.aval.size))
            listed.append(Products(chosen, (Factor(operand, numbers[chosen] - first),)))
            first += operand.aval.size
    return [products for products in listed if len(products.sums)]


def _without_zeros(zeros: Zeros, products: Products) -> Products:
    for place, factor in enumerate(products.factors):
        mask = zeros.nonzero(factor.variable)
        if mask is not None and not factor.divides and factor.case is None:
            products = products.at(mask.flat[products.factors[place].entries])
    return products


def _arithmetic(equation: Equation, entries: np.ndarray) -> list[Products] | None:
    """The summands of an entrywise sum, product, quotient or choice."""
    name = equation.primitive.name
    is_conversion = name == "convert_element_type" and is_linear(equation, equation.invars)
    if name not in ("add", "add_any", "sub", "neg", "mul", "div", "select_n") and not is_conversion:
        return None
    sums = np.arange(len(entries))
    shape = equation.outvars[0].aval.shape
    first, *others = (Factor(v, before_broadcasting(entries, v.aval.shape, shape)) for v in equation.invars)
    if name == "select_n":
        return [Products(sums, (first._replace(case=case), factor)) for case, factor in enumerate(others)]
    if name in ("mul", "div"):
        return [Products(sums, (first, others[0]._replace(divides=name == "div")))]
    signs = {"sub": (1, -1), "neg": (-1,)}.get(name, (1, 1))
    return [Products(sums, (factor,), sign) for factor, sign in zip([first, *others], signs, strict=False)]


class _Lines:
    """An operand of a contraction as a matrix, with a line for each index of the `kept` axes, to be summed along."""

    def __init__(self, zeros: Zeros, operand: Variable, kept: Sequence[int], summed: Sequence[int]) -> None:
        self.operand = operand
        self.starts = offsets_along(operand.aval.shape, kept)
        self.steps = offsets_along(operand.aval.shape, summed)
        mask = zeros.nonzero(operand)
        shape = (len(self.starts), len(self.steps))
        self.nonzero = None if mask is None else sparse.csr_array(mask.transpose([*kept, *summed]).reshape(shape))

    def count(self, lines: np.ndarray) -> int:
        """The number of entries in these lines that may not be zero."""
        return len(lines) * len(self.steps) if self.nonzero is None else int(np.diff(self.nonzero.indptr)[lines].sum())

    def listed(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each such entry, its line's place among the `lines`, and its place along that line."""
        if self.nonzero is None:
            return np.divmod(np.arange(self.count(lines)), len(self.steps))
        return self.nonzero[lines].nonzero()


def _contraction(zeros: Zeros, equation: Equation, entries: np.ndarray, most: float) -> list[Products] | None:
    """The summands of a `dot_general`, or of a `reduce_sum`, which is like one with a single operand."""
    if not all(operand.aval.size for operand in equation.invars):
        return []
    is_sum = equation.primitive.name == "reduce_sum"
    all_summed, batches = ([equation.params["axes"]], [()]) if is_sum else equation.params["dimension_numbers"]
    matrices = []
    for operand, summed, batch in zip(equation.invars, all_summed, batches, strict=True):
        free = [axis for axis in range(operand.aval.ndim) if axis not in (*summed, *batch)]
        matrices.append(_Lines(zeros, operand, [*batch, *free], summed))
    # The result's axes are the batch axes, and then each operand's free axes in turn.
    batch_size = math.prod(equation.invars[0].aval.shape[axis] for axis in batches[0])
    free_sizes = [len(matrix.starts) // batch_size for matrix in matrices]
    in_batch, *in_free = np.unravel_index(entries, (batch_size, *free_sizes))
    lines = [in_batch * size + place for size, place in zip(free_sizes, in_free, strict=True)]
    counts = [matrix.count(chosen) for matrix, chosen in zip(matrices, lines, strict=True)]
    sparsest = int(np.argmin(counts))
    if counts[sparsest] > most:
        return None
    sums, places = matrices[sparsest].listed(lines[sparsest])
    factors = (
        Factor(matrix.operand, matrix.starts[chosen[sums]] + matrix.steps[places])
        for matrix, chosen in zip(matrices, lines, strict=True)
    )
    return [Products(sums, tuple(factors))]


def _convolution(equation: Equation, entries: np.ndarray) -> list[Products] | None:
    image, kernel = equation.invars
    window = kernel.aval.size // kernel.aval.shape[equation.params["dimension_numbers"][1][0]]
    if equation.params["batch_group_count"] != 1 or len(entries) * window > MOST_SUMMANDS:
        return None
    in_image, in_kernel = window_entries(equation, entries)
    is_inside = in_image >= 0
    sums, _ = np.nonzero(is_inside)
    return [Products(sums, (Factor(image, in_image[is_inside]), Factor(kernel, in_kernel[is_inside])))]


def _scattered(zeros: Zeros, equation: Equation, entries: np.ndarray) -> list[Products] | None:
    """The summands of a `scatter-add`: the operand's own entry, and the updates that are sent to it."""
    operand, chooser, updates = equation.invars
    indices = zeros.constant(chooser)
    if indices is None:
        return None
    targets = scatter_targets(equation, indices)
    (sent,) = np.nonzero(targets >= 0)
    arrivals = sparse.csr_array((np.ones(len(sent), bool), (targets[sent], sent)), (operand.aval.size, len(targets)))
    if np.diff(arrivals.indptr)[entries].sum() > MOST_SUMMANDS:
        return None
    sums, arriving = arrivals[entries].nonzero()
    return [
        Products(np.arange(len(entries)), (Factor(operand, entries),)),
        Products(sums, (Factor(updates, arriving),)),
    ]
