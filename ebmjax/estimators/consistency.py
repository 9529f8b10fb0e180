"""Whether an estimator is consistent, and if not, why."""

import numpy as np

from ..notes import Note, Topic
from ..runtime.precision import precision, working_dtype
from .estimator import Estimator
from .transfers import PerComponent, is_for_pairs, is_logarithm


def is_consistent(estimator: Estimator, sizes: tuple[int, ...]) -> bool:
    """Whether the expected score is provably zero at the true parameters of every model on these sites."""
    is_pairwise = is_for_pairs(estimator.transfer) and estimator.neighborhood.pairs_only(sizes)
    return bool((is_logarithm(estimator.transfer) or is_pairwise) and estimator.neighborhood.partitions(sizes))


def inconsistency_notes(estimator: Estimator, sizes: tuple[int, ...]) -> list[str]:
    """A note that says why the estimator is inconsistent on these sites, if that is known, and else no note."""
    for_pairs = is_for_pairs(estimator.transfer)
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
    """Whether the weight R·g′(R) is symmetric about ½ on pairs, or constant on larger sets, at a few ratios."""
    listed = estimator.transfer.transfers if isinstance(estimator.transfer, PerComponent) else (estimator.transfer,)
    with precision(working_dtype(None)):
        weights = np.array([transfer.weight(np.array([0.1, 0.3, 0.45, 0.55, 0.7, 0.9])) for transfer in listed])
    has_larger_sets = len(listed) == 1 and estimator.neighborhood.pairs_only(sizes) is False
    required = weights[:, :1] if has_larger_sets else weights[:, ::-1]
    return bool(np.allclose(weights, required, rtol=1e-3, atol=0, equal_nan=True))
