"""Products of float32 weights with indicators, on a GPU's tensor cores and at float32's accuracy.

Tensor cores multiply bfloat16 numbers, which have 8 significant bits, and add them in float32. Indicators and whole
numbers up to 256 are exact in bfloat16. A float32 number has 24 bits, so it is the sum of three bfloat16 terms.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Whole numbers up to this are exact in bfloat16.
LARGEST_EXACT = 256


def has_tensor_cores() -> bool:
    """Whether the default device multiplies bfloat16 matrices, as NVIDIA's have since Ampere."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.replace(".", "").isdecimal() and float(capability) >= 8


def indicator_product(weights: Array, indicators: Array) -> Array:
    """`weights @ indicators`. Its gradient in the weights is as accurate, and is a product of the same kind.

    It has reverse-mode derivatives, and forward-mode ones of those, but no forward-mode derivative of its own.
    """
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32
    return _added([jnp.dot(term, indicators, precision=precision) for term in _split(weights)])


def _terms(values: Array) -> list[Array]:
    """Three arrays of bfloat16 numbers, stored as float32, whose sum is `values`. The smallest comes first."""
    high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    middle = lax.reduce_precision(values - high, exponent_bits=8, mantissa_bits=7)
    return [values - high - middle, middle, high]


def _total(terms: list[Array]) -> Array:
    return terms[0] + terms[1] + terms[2]


# The gradient's product has the residuals in place of the weights, so going backwards the two steps change places.
_split = jax.custom_vjp(_terms)
_split.defvjp(lambda values: (_terms(values), None), lambda _, terms: (_total(terms),))
_added = jax.custom_vjp(_total)
_added.defvjp(lambda terms: (_total(terms), None), lambda _, values: (_terms(values),))
