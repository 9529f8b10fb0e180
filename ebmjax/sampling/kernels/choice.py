"""Which kernel moves a model's chains: the user's, or else the one that its costs favour."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...errors import InputError
from ...limits import limits
from ...models import Model
from ...models.definition import type_of_row
from ...models.energy import Energy
from ...models.tracing.checks import example_y
from ...models.tracing.jaxprs import dependent_outputs
from ...models.tracing.snapshot import in_clean_thread
from ...runtime.running_time import running_time
from .base import Kernel, Target
from .frozen import FrozenKernel, frozen_kernel
from .gibbs import GIBBS, Gibbs
from .langevin import Langevin
from .one_hot import WithOneHotMoves
from .slopes import energy_and_slopes

_CHAINS = 64  # the work that chains share is spread over this many


def choose_kernel(model: Model, kernel: Kernel | None, y: Any = None) -> Kernel:
    """The kernel for a frozen model, as a pytree without leaves that a compiled program can take. y is one row of y.

    A given kernel is checked and frozen. None gives Gibbs, unless its sweep is slow, Langevin's is several times
    faster, and the energy has a gradient. The choice reads only traces, so it also works under `jit`.
    """
    if kernel is None:
        return Langevin() if _favours_langevin(model, y) else GIBBS
    check_kernel(kernel)
    is_frozen = type(kernel) in (Gibbs, Langevin, FrozenKernel, WithOneHotMoves)
    return kernel if is_frozen else frozen_kernel(kernel, model, y)


def check_kernel(kernel: Any) -> None:
    """Raise `InputError` unless this is a kernel or None."""
    if kernel is not None and (not isinstance(kernel, Kernel) or type(kernel).step is Kernel.step):
        raise InputError(
            "kernel must be ebmjax.kernels.gibbs(), langevin(), metropolis(propose), or an instance of your own "
            f"subclass of ebmjax.kernels.Kernel with a method step; got {kernel!r}."
        )


def sweep_time(model: Model, kernel: Kernel, y: Any = None) -> float:
    """About how many nanoseconds a CPU takes for one sweep of one chain. The model and the kernel are frozen."""

    def sweep_all(theta: Any, y: Any, x: Any) -> Any:
        sweep = kernel.prepare(Target(model, theta, y))
        keys = jax.random.split(jax.random.key(0), _CHAINS)
        return jax.vmap(lambda key, x: sweep(key, x, kernel.init(x), None))(keys, jnp.tile(x, (_CHAINS, 1)))

    return _estimate(model, y, _without_code(kernel), sweep_all, running_time) / _CHAINS


def _without_code(kernel: Kernel) -> Any:
    """What tells a frozen kernel from others. A model remembers it, and must not keep a user's code alive."""
    if isinstance(kernel, WithOneHotMoves):
        return _without_code(kernel.kernel), kernel.groups
    return kernel.digests if isinstance(kernel, FrozenKernel) else kernel


def _favours_langevin(model: Model, y: Any) -> bool:
    if model.definition.is_built_in or sum(model.sizes) <= limits().gibbs_states:
        return False
    if _has_sweep_structure(model, y):
        return False
    gibbs_time = sweep_time(model, GIBBS, y)
    if gibbs_time <= limits().cheap_sweep_work or not _has_gradient(model, y):
        return False
    return gibbs_time > limits().langevin_gain * sweep_time(model, Langevin(), y)


def _has_sweep_structure(model: Model, y: Any) -> bool:
    """Whether Gibbs draws many sites at once. Its sweep then costs about one gradient, and is slow to trace."""

    def outputs(theta: Any, y: Any, x: Any) -> Any:
        return None if Energy.at(model, theta, y).sweep_structure(x) is None else x

    return bool(_estimate(model, y, "sweep structure", outputs, lambda jaxpr: len(jaxpr.outvars)))


def _has_gradient(model: Model, y: Any) -> bool:
    """Whether the slopes depend on the states. Otherwise they know nothing of how the sites interact."""

    def slopes(theta: Any, y: Any, x: Any) -> Any:
        return energy_and_slopes(Energy.at(model, theta, y), x)(x)[1]

    def reads_x(jaxpr: Any) -> float:
        return dependent_outputs(jaxpr, [variable is jaxpr.invars[-1] for variable in jaxpr.invars])[0]

    return bool(_estimate(model, y, "slopes", slopes, reads_x))


def _estimate(model: Model, y: Any, subject: Any, function: Callable[..., Any], read: Callable[[Any], float]) -> float:
    """What `read` finds in the trace of `function(theta, y, x)`. The model remembers it under this subject."""
    definition = model.definition
    marks = [(snapshot.digest, snapshot.refutes_shortcut) for snapshot in definition.snapshots]
    case = (subject, type_of_row(y), *marks)

    def trace() -> Any:
        return jax.make_jaxpr(function)(jnp.zeros(model.size), example_y(y), jnp.zeros(len(model.sizes))).jaxpr

    if case not in definition.route_times:
        definition.route_times[case] = read(in_clean_thread(trace, jax.enable_x64.value))
    return definition.route_times[case]
