"""The keywords of `fit` that steer its solver."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError, unknown
from ..sampling.query import check_counts


@dataclass(frozen=True)
class Options:
    optimizer: Any = None
    tol: float | None = None
    max_steps: int | None = None
    covariance: bool | None = None
    batch_size: int | None = None
    components: int | None = None
    seed: int = 0

    @property
    def stochastic(self) -> bool:
        return hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")

    def __post_init__(self) -> None:
        if not self.stochastic and self.optimizer not in (None, "newton", "lbfgs"):
            raise unknown("optimizer", self.optimizer, ["newton", "lbfgs", "any optax optimiser"])
        batches = {name: v for name in ("batch_size", "components") if (v := getattr(self, name)) is not None}
        check_counts(seed=self.seed, **batches)
        if batches and not self.stochastic:
            raise InputError("batch_size and components need a stochastic optimizer, such as optax.adam(0.01).")
        if self.tol is not None and not (isinstance(self.tol, int | float | np.number) and 0 < self.tol < math.inf):
            raise InputError(f"tol must be a positive number, not {self.tol!r}.")
        if self.max_steps is not None and not (isinstance(self.max_steps, int | np.integer) and self.max_steps >= 0):
            raise InputError(f"max_steps must be a whole number, at least 0, not {self.max_steps!r}.")
