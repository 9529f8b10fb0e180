"""The keywords of `fit` that control its solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..engine.solvers import NAMED_SOLVERS
from ..errors import InputError, unknown
from ..keywords import Keyword
from ..sampling.kernels import Kernel, check_kernel
from ..sampling.query import check_counts


@dataclass(frozen=True)
class Options:
    """Keywords of `fit`, which documents them. They are checked on construction, and None stands for a default.

    `solve` may give `tol` and `max_steps` as JAX arrays, which may be traced and so are not checked.
    """

    optimizer: Any = None
    tol: float | None = None
    max_steps: int | None = None
    covariance: bool | None = None
    batch_size: int | None = None
    components: int | None = None
    seed: int = 0
    callback: Callable[[int, Any, dict[str, float]], Any] | None = None
    kernel: Kernel | None = None

    @property
    def stochastic(self) -> bool:
        """Whether the optimizer is one of optax's, which takes minibatches."""
        return hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")

    def __post_init__(self) -> None:
        check_kernel(self.kernel)
        if not self.stochastic and self.optimizer not in (None, *NAMED_SOLVERS):
            raise unknown("optimizer", self.optimizer, [*NAMED_SOLVERS, "an optax optimiser such as optax.adam(0.01)"])
        minibatch = {"batch_size": self.batch_size, "components": self.components}
        given = {name: count for name, count in minibatch.items() if count is not None}
        check_counts(seed=self.seed, **given)
        if not (self.callback is None or callable(self.callback)):
            raise InputError(
                f"{Keyword('callback')} must be a function of the step, the parameters and the scores, not a "
                f"{type(self.callback).__name__}."
            )
        is_sound_tol = isinstance(self.tol, int | float | np.number) and 0 < self.tol < math.inf
        if not (is_sound_tol or isinstance(self.tol, None | jax.Array)):
            raise InputError(f"{Keyword('tol')} must be a positive number, not {self.tol!r}.")
        is_sound_count = isinstance(self.max_steps, int | np.integer) and self.max_steps >= 0
        if not (is_sound_count or isinstance(self.max_steps, None | jax.Array)):
            raise InputError(f"{Keyword('max_steps')} must be a whole number, at least 0, not {self.max_steps!r}.")
