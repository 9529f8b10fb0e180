"""Whether an estimator is consistent, and if not, why."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..notes import Note, Topic
from ..runtime.precision import precision, working_dtype
from .estimator import Estimator
from .transfers import PerComponent, Transfer, is_for_pairs, is_logarithm, unweighted


def is_consistent(estimator: Estimator, sizes: tuple[int, ...]) -> bool:
    """Whether the expected score is provably zero at the true parameters of every model on these sites."""
    transfer = unweighted(estimator.transfer)  # Each component's expected score is zero, so any weights will do.
    is_pairwise = is_for_pairs(transfer) and estimator.neighborhood.pairs_only(sizes)
    return bool((is_logarithm(transfer) or is_pairwise) and estimator.neighborhood.partitions(sizes))


def inconsistency_notes(estimator: Estimator, sizes: tuple[int, ...]) -> list[str]:
    """A note that says why the estimator is inconsistent on these sites, if that is known, and else no note."""
    for_pairs = is_for_pairs(unweighted(estimator.transfer))
    if estimator.neighborhood.partitions(sizes) is False:
        cause = "its neighborhoods overlap without partitioning the states. Use sites() or blocks()"
    elif is_consistent(estimator, sizes):
        return []
    elif for_pairs and estimator.neighborhood.pairs_only(sizes) is False and not _weighs_evenly(estimator, sizes):
        cause = "its transfer suits pairs only, and these sets are larger. Use flips(), or the log transfer"
    elif estimator.neighborhood.partitions(sizes) and not _weighs_evenly(estimator, sizes):
        cause = "its R·g′(R) would have to be symmetric about ½ on pairs, and constant on larger sets"
    else:
        return []
    finding = f"This estimator is inconsistent, so its estimates stay biased however many rows there are: {cause}."
    return [Note(finding, topic=Topic.INCONSISTENT_ESTIMATOR)]


def has_consistent_transfer(estimator: Estimator, sizes: tuple[int, ...]) -> Array:
    """Whether the transfer suffices for consistency, if the neighborhoods partition the states. It may be traced."""
    return _has_even_slopes(estimator, must_be_constant=not estimator.neighborhood.pairs_only(sizes))


def _weighs_evenly(estimator: Estimator, sizes: tuple[int, ...]) -> bool:
    """False if the weight R·g′(R) is known not to be symmetric about ½ on pairs, or constant on larger sets."""
    has_larger_sets = len(_each_transfer(estimator)) == 1 and estimator.neighborhood.pairs_only(sizes) is False
    with precision(working_dtype(None)):
        return bool(_has_even_slopes(estimator, must_be_constant=has_larger_sets))


def _has_even_slopes(estimator: Estimator, must_be_constant: bool) -> Array:
    """Whether R·g′(R) is constant, or else symmetric about ½, at a few ratios."""
    ratios = np.array([0.1, 0.3, 0.45, 0.55, 0.7, 0.9])
    slopes = jnp.stack([transfer.weight(ratios) for transfer in _each_transfer(estimator)])
    required = slopes[:, :1] if must_be_constant else slopes[:, ::-1]
    return jnp.allclose(slopes, required, rtol=1e-3, atol=0, equal_nan=True)


def _each_transfer(estimator: Estimator) -> tuple[Transfer, ...]:
    transfer = unweighted(estimator.transfer)
    return transfer.transfers if isinstance(transfer, PerComponent) else (transfer,)
