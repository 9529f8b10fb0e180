"""Special functions that dominate the cost of a fit."""

import jax
import jax.numpy as jnp
from jax import Array


def _decay(t: Array) -> Array:
    """e^−|t|, whose derivatives at 0 are those of the branch t ≤ 0."""
    return jnp.exp(jnp.where(t > 0, -t, t))


@jax.custom_jvp
def log_sigmoid(t: Array) -> Array:
    """log σ(t) = min(t, 0) − log(1 + e^−|t|), to rounding error.

    On a CPU, XLA's `log1p` is slow, and in float64 would take a third of a fit. This is the series
    log(1 + e) = 2·atanh(s), where s = e/(2 + e) is at most 1/3.
    """
    e = _decay(t)
    s = e / (2 + e)
    square = s * s
    series = jnp.zeros((), t.dtype)
    highest_power = 31 if t.dtype == jnp.float64 else 13  # later terms are below the rounding error
    for k in range(highest_power, 0, -2):
        series = series * square + 2 / k
    # Ending on `where` keeps this in one compiled loop. XLA would otherwise hand it, with the sum that follows, to a
    # library that makes a pass over memory for each operation.
    return jnp.where(t > 0, -s * series, t - s * series)


log_sigmoid.defjvps(lambda tangent, _, t: tangent * (jnp.where(t > 0, _decay(t), 1) / (1 + _decay(t))))
