"""Whether an estimator is consistent, and if not, why."""

import numpy as np

from ..notes import Note, Topic
from ..runtime.precision import precision, working_dtype
from . import transfers
from .estimator import Estimator
from .transfers import FOR_PAIRS, PerComponent


def is_consistent(estimator: Estimator, sizes: tuple[int, ...]) -> bool:
    """Whether its expected score is provably zero at the true parameters of every model on these sites."""
    function = getattr(estimator.transfer, "function", None)
    suits = function is transfers.LOG.function or (function in FOR_PAIRS and estimator.neighborhood.pairs_only(sizes))
    return bool(suits and estimator.neighborhood.partitions(sizes))


def consistency_doubts(estimator: Estimator, sizes: tuple[int, ...]) -> list[str]:
    """Why it is inconsistent on these sites, where that is known."""
    for_pairs = getattr(estimator.transfer, "function", None) in FOR_PAIRS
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


def _weighs_evenly(estimator: Estimator, sizes: tuple[int, ...]) -> bool:
    """Whether a user's transfers meet the condition for consistency, at a few ratios."""
    listed = estimator.transfer.transfers if isinstance(estimator.transfer, PerComponent) else (estimator.transfer,)
    with precision(working_dtype(None)):
        weights = np.array([transfer.weight(np.array([0.1, 0.3, 0.45, 0.55, 0.7, 0.9])) for transfer in listed])
    larger = len(listed) == 1 and estimator.neighborhood.pairs_only(sizes) is False
    return bool(np.allclose(weights, weights[:, :1] if larger else weights[:, ::-1], 1e-3, 0, equal_nan=True))
