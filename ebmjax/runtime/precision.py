"""The host layer's precision, set for a scope so that the caller's JAX settings never change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from .interrupts import interruptible


def working_dtype(dtype: Any) -> np.dtype:
    """The precision that the caller asked for. By default it is float64, or float32 on a TPU, which lacks float64."""
    if dtype is None:
        return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)
    try:
        if np.dtype(dtype) in (np.float32, np.float64):
            return np.dtype(dtype)
    except TypeError:
        pass
    raise InputError(f"The dtype must be float64 or float32, not {dtype!r}.")


@contextmanager
def precision(dtype: np.dtype) -> Iterator[None]:
    """A scope in which JAX computes in this precision, and Ctrl-C stays a `KeyboardInterrupt`."""
    # Accelerators multiply float32 matrices with fewer digits by default, too few for a Hessian.
    with jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"), interruptible():
        yield
