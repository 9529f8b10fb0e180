"""A user's function of the parameters, and its standard errors by the delta method."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import InputError, listing
from ...fitting import Estimates, Fit
from ...models.tracing.calling import call_detached
from ...runtime.precision import precision, working_dtype
from ...runtime.progress import with_progress
from .contrasts import caveats, check_estimates, contrast_errors, named_places


@with_progress
def delta(fit: Estimates, function: Callable[[Any], Any], *, by_name: bool = False) -> Estimates:
    """A JAX function of the parameters, with the covariance G·cov·Gᵀ from its Jacobian G.

    The function takes the model's pytree, or with `by_name` a mapping from each parameter's name to its value. For a
    latent model it always takes the mapping. It returns a number, an array, or a mapping from names to those.

    >>> import ebmjax as ebm, jax.numpy as jnp
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> ratio = ebm.delta(fit, lambda p: {"odds ratio": jnp.exp(p["a:b"])}, by_name=True)
    >>> ratio.names, ratio.theta.round(3).tolist(), ratio.se.round(3).tolist()
    (('odds ratio',), [16.0], [8.0])
    """
    check_estimates(fit, "delta")
    names, of_theta = flat_statistic(fit, function, by_name)
    with precision(working_dtype(None)):
        centre = jnp.asarray(fit.theta + fit.errors.shift)
        try:
            value = np.asarray(call_detached(of_theta, jnp.asarray(fit.theta)), float)
            debiased = np.asarray(call_detached(of_theta, centre), float)
            jacobian = np.asarray(call_detached(jax.jacrev(of_theta), centre), float)
        except jax.errors.JAXTypeError:
            raise InputError(
                "delta differentiates the function, so write it with jax.numpy. Or use bootstrap."
            ) from None
    errors = contrast_errors(fit, jacobian)
    if errors.is_debiased:
        errors = errors.shifted(debiased - np.where(np.isfinite(value), value, np.nan))
    notes = list(caveats(fit))
    # A zero variance here means a flat or constant function, for which a linear approximation says nothing.
    lacks_error = ~(errors.variances > 0) | ~np.isfinite(value)
    if lacks_error.any():
        errors = errors.without(lacks_error)
        notes.append(
            f"No standard error for {listing(np.array(names)[lacks_error])}: it depends on parameters that have none, "
            "or its gradient is zero or not finite. A bootstrap may serve."
        )
    heading = ("By the delta method", *fit.heading[:2])
    return Estimates(theta=value, notes=tuple(notes), names=tuple(names), heading=heading, errors=errors)


def flat_statistic(fit: Estimates, function: Any, by_name: bool) -> tuple[list[str], Callable[[Any], Any]]:
    """The names of the values that a user's function returns, and the function from θ to those values as a vector."""
    if not callable(function):
        raise InputError(f"The statistic must be a function of the parameters, not {function!r}.")

    def call(theta: Any) -> Any:
        takes_pytree = isinstance(fit, Fit) and not by_name
        result = function(fit.model.unflatten(theta) if takes_pytree else _ByName(fit, theta))  # type: ignore[attr-defined]
        is_series = hasattr(result, "iloc") and result.ndim == 1
        return dict(result.items()) if is_series else result

    with precision(working_dtype(None)):
        example = call(np.array(fit.theta))
    outputs = example if isinstance(example, Mapping) else {"value": example}
    names = []
    for key, output in outputs.items():
        try:
            shape = np.asarray(output, float).shape
        except (TypeError, ValueError):
            raise InputError("The function must return a number, an array, or a mapping from names to those.") from None
        names += [f"{key}[{','.join(map(str, index))}]" if index else str(key) for index in np.ndindex(shape)]

    def of_theta(theta: Any) -> Any:
        result = call(theta)
        parts = [result[key] for key in outputs] if isinstance(example, Mapping) else [result]
        xp = theta.__array_namespace__()
        return xp.concatenate([xp.ravel(xp.asarray(part, dtype=theta.dtype)) for part in parts])

    return names, of_theta


class _ByName(Mapping[str, Any]):
    """θ as a mapping from each parameter's name to its value. The name of a whole leaf gives a vector."""

    def __init__(self, fit: Estimates, theta: Any) -> None:
        self._fit = fit
        self._theta = theta

    def __getitem__(self, name: str) -> Any:
        places = named_places(self._fit, name)
        return self._theta[places.start] if len(places) == 1 else self._theta[places.start : places.stop]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fit.names)

    def __len__(self) -> int:
        return len(self._theta)
