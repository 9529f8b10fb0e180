"""Whether a fit or its Hessian is small enough to be computed."""

import math
from collections.abc import Callable

import numpy as np

from ..errors import InputError
from ..keywords import Keyword
from ..limits import limits
from ..runtime.memory import check_memory, gigabytes

_SMALL_HESSIAN = 64  # A Hessian of at most this many parameters counts as affordable, whatever its work.
_MATRICES_IN_SANDWICH = 7  # the most P × P matrices of float64 that are held at once
# The numbers that a fit holds for each parameter: in float64 on the host, and in the fit's dtype in the solver.
_HOST_NUMBERS = 20
_SOLVER_NUMBERS = 30
_LEAN_HOST_NUMBERS = 3  # in place of `_HOST_NUMBERS`, if the device prepares the fit and L-BFGS is all of it
_NUMBERS_PER_CONTRAST = 4
_BYTES_PER_PAIR = 340  # for the name of a linked pair of sites, and its places in D × D arrays


def hessian_is_affordable(size: int, work: Callable[[], float]) -> bool:
    """Whether a Hessian of `size` parameters may be formed without being asked for.

    `work` gives its cost in nanoseconds on a CPU. That needs tracing, so it is called only if it decides the answer.
    """
    if size > limits().affordable_hessian_parameters:
        return False
    return size <= _SMALL_HESSIAN or work() <= limits().affordable_hessian_work


def check_covariance_size(size: int) -> None:
    """Raise `InputError` if the full covariance of this many parameters is too large."""
    remedy = f"For the errors of chosen parameters use {Keyword.call('contrasts')}, which never forms it."
    if size > limits().covariance_parameters:
        raise InputError(
            f"A Hessian of {size:,} parameters would take {gigabytes(8 * size**2)}, and the limit is "
            f"{limits().covariance_parameters:,} parameters. {remedy}"
        )
    check_memory(_MATRICES_IN_SANDWICH * 8 * size**2, f"The covariance of {size:,} parameters", remedy)


def check_contrasts_size(size: int, count: int, dtype: np.dtype) -> None:
    """Raise `InputError` if conjugate gradients for `count` contrasts would run out of memory, with their fit's."""
    on_host = size * 8 * (_HOST_NUMBERS + _NUMBERS_PER_CONTRAST * (count - 1))
    on_device = size * _SOLVER_NUMBERS * dtype.itemsize
    remedy = "Ask for fewer at once." if count > 1 else "Use fewer columns."
    check_memory(on_host + on_device, f"Solving for contrasts of {size:,} parameters", remedy, on_device)


def check_fit_size(size: int, dtype: np.dtype, sites: int = 0, *, is_lean: bool = False) -> None:
    """Raise `InputError` if a fit of this many parameters would run out of memory.

    Each linked pair of the `sites` takes further memory. In a dense Ising model, every coupling is such a pair. A lean
    fit is a large pairwise model's by one criterion of single sites, such as a protein's.
    """
    pairs = min(size, math.comb(sites, 2))
    on_host = size * 8 * (_LEAN_HOST_NUMBERS if is_lean else _HOST_NUMBERS) + pairs * _BYTES_PER_PAIR
    on_device = size * _SOLVER_NUMBERS * dtype.itemsize
    check_memory(on_host + on_device, f"A fit of {size:,} parameters", "Use fewer columns.", on_device)
