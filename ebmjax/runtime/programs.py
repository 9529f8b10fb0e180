"""`jax.jit` with compiler options for this library's own functions. They do not affect a user's other code."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from .host import is_under_trace

# XLA would build and time dozens of its own kernels for each matrix product, which is most of a first call on a GPU.
# cuBLAS is about as fast.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def program(
    function: Callable[..., Any], *, gpu_options: dict[str, Any] = _GPU_OPTIONS, **jit_options: Any
) -> Callable[..., Any]:
    """Compile a function as `jax.jit` does, on a GPU with the compiler options `gpu_options`.

    Inside another traced function, it takes the compiler options of that one.
    """
    plain = jax.jit(function, **jit_options)
    for_gpu = jax.jit(function, compiler_options=gpu_options, **jit_options)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return _chosen(plain, for_gpu)(*arguments, **keywords)

    return call


def _chosen(plain: Callable[..., Any], for_gpu: Callable[..., Any]) -> Callable[..., Any]:
    """The form of a program that suits this call. Only an outermost `jit` may have compiler options."""
    return for_gpu if jax.default_backend() == "gpu" and not is_under_trace() else plain
