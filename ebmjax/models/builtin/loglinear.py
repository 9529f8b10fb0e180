"""A log-linear model from any feature function."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ...errors import InputError
from ...runtime.packed_y import YLayout, is_pytree
from ..model import Model, site_sizes
from ..tracing.calling import call_detached


class LogLinear(Model):
    """E(x) = −θ·features(x), with a plain vector θ that starts at zero.

    Args:
        features: a JAX function from one row x [D] to a vector [P].
        sizes, names, labels, multilinear, derive: as for `Model`.
        site_features: a function like `features` that returns [D, max q, P]: the features with site i set to a. It is
            the fast path for features that are not multilinear.
        y: any one row of y, as an array or a pytree. It makes the model conditional, and the functions take `(x, y)`.

    >>> import jax.numpy as jnp
    >>> LogLinear(lambda x: jnp.array([x.sum(), x.prod()]), [2] * 3, names=["each", "all"], multilinear=True).names
    ('each', 'all')
    """

    def __init__(
        self,
        features: Callable[..., Array],
        sizes: Iterable[int],
        *,
        names: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        multilinear: bool = False,
        site_features: Callable[..., Array] | None = None,
        y: Any = None,
        derive: bool = True,
    ) -> None:
        sizes = site_sizes(sizes)
        example_row = [np.zeros(len(sizes))] if y is None else [np.zeros(len(sizes)), _as_arrays(y)]
        shape = getattr(jax.eval_shape(partial(call_detached, features), *example_row), "shape", None)
        if shape is None or len(shape) != 1:
            raise InputError(f"features must return one vector for one row, but it returned shape {shape}.")

        def linear(function: Callable[..., Array]) -> Callable[..., Array]:
            return lambda theta, *row: -(function(*row).astype(theta.dtype) @ theta)

        super().__init__(
            linear(features),
            np.zeros(shape),
            sizes,
            conditional=y is not None,
            site_energies=site_features and linear(site_features),
            multilinear=multilinear,
            names=names,
            labels=labels,
            derive=derive,
        )


def _as_arrays(y: Any) -> Any:
    """One row of y as the features will be given it."""
    if not is_pytree(y):
        return np.asarray(y)
    layout = YLayout.of(y, is_one_row=True)
    return layout.unpack(layout.pack(y, is_one_row=True))
