"""The ratio R(x, A) = exp(−E(x)) / Σ_{x′∈A} exp(−E(x′)), kept in logarithms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..models.special import log_sigmoid


class Ratio(NamedTuple):
    """log R and the log-odds t = log R − log(1−R) of each component. R itself often rounds to 1.

    `active` is False where a component's set holds x alone. Such a component adds nothing to the criterion, and its
    other entries are placeholders.
    """

    log_r: Array
    log_odds: Array
    active: Any = True

    @classmethod
    def from_log_odds(cls, t: Array, active: Any = True) -> "Ratio":
        return cls(log_sigmoid(t), t, active)

    @classmethod
    def from_log_r(cls, log_r: Array) -> "Ratio":
        """The ratio from log R, for a set that was summed with x in it. 1−R then has the rounding error of R."""
        return cls(log_r, log_r - jnp.log(-jnp.expm1(jnp.minimum(log_r, -jnp.finfo(log_r.dtype).eps))))

    @classmethod
    def from_energy_differences(cls, differences: Array, mask: Any) -> "Ratio":
        """The ratio from E(x′) − E(x) for the other members x′, [C, M]. `mask` marks the members that exist."""
        if isinstance(mask, np.ndarray) and mask.all() and differences.shape[-1] == 1:
            return cls.from_log_odds(differences[:, 0])
        active = jnp.any(mask, axis=-1)
        logits = jnp.where(mask, -differences, -jnp.inf)
        # If every other member is padding or is forbidden, their log-sum would have a NaN gradient.
        is_alone = jnp.all(logits == -jnp.inf, axis=-1)
        log_odds = -jax.nn.logsumexp(jnp.where(is_alone[:, None], 0, logits), axis=-1)
        return cls.from_log_odds(jnp.where(is_alone & active, jnp.inf, log_odds), active)

    def only(self, is_kept: Array) -> "Ratio":
        """The ratio with the other components inactive, and near ½, where no transfer can leak a NaN gradient."""
        log_r = jnp.where(is_kept, self.log_r, -0.7)
        return Ratio(log_r, jnp.where(is_kept, self.log_odds, 0), is_kept & self.active)

    @classmethod
    def joined(cls, parts: Sequence["Ratio"], components: Any) -> "Ratio":
        """The chosen components of several neighborhoods' ratios, which are numbered in turn."""
        arrays = zip(*(jnp.broadcast_arrays(*part) for part in parts), strict=True)
        return cls(*(jnp.concatenate(same)[components] for same in arrays))
