"""Draw some of a row's components, in a time that does not grow with the number of all of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A random number, and its place in a ranking, take about as long as this many comparisons.
_COMPARISONS_PER_RANK = 16


def random_subset(key: Array, count: int, size: int) -> Array:
    """`size` different numbers below `count`. Every subset is equally likely, though not every order.

    Floyd's algorithm takes size² comparisons. If that is more work, all the numbers are ranked at random.
    """
    if size**2 > _COMPARISONS_PER_RANK * count:
        return lax.top_k(jax.random.uniform(key, (count,), jnp.float32), size)[1]
    places = np.arange(size, dtype=np.int32)
    highest = count - size + places
    draws = jax.random.randint(key, (size,), 0, highest + 1, jnp.int32)

    def avoid_repeat(place: Array, chosen: Array) -> Array:
        is_repeat = jnp.any((chosen == chosen[place]) & (places < place))
        return jnp.where(is_repeat & (places == place), highest, chosen)

    return lax.fori_loop(1, size, avoid_repeat, draws)
