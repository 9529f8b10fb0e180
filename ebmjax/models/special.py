"""Special functions that dominate the cost of a fit."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def log_sigmoid(t: Array) -> Array:
    """log σ(t) = min(t, 0) − log(1 + e^−|t|), to rounding error.

    On a CPU, XLA's float64 `log1p` is not vectorised and would take a third of a fit. This is the series
    log(1 + e) = 2·atanh(s), where s = e/(2 + e) is at most 1/3.
    """
    e = jnp.exp(-abs(t))
    if t.dtype != jnp.float64:
        return jnp.minimum(t, 0) - jnp.log1p(e)
    s = e / (2 + e)
    square, series = s * s, jnp.zeros((), t.dtype)
    for k in range(31, 0, -2):
        series = series * square + 2 / k
    return jnp.minimum(t, 0) - s * series


log_sigmoid.defjvps(lambda tangent, _, t: tangent * jax.nn.sigmoid(-t))
