"""Two signs that a model is degenerate: that it puts its probability on states quite unlike the observation.

Both compare *summaries* of the states, which are their energy and their total, such as a network's number of ties.
"""

import numpy as np

from ....sampling.from_rows import Draw, RowChains

_FAR = 15  # standard deviations within one chain, by which two modes are apart
_FEWEST_DRAWS = 8
_FIRST_PROBE_SWEEPS = 8


def summaries(draw: Draw) -> np.ndarray:
    """The energy and the total of each chain's states, [chains, 2]."""
    return np.column_stack([draw.energies, draw.x.sum(axis=1, dtype=float)])


def have_split(history: np.ndarray) -> bool:
    """Whether some chains have left the others for another mode, given their summaries [draws, chains, 2]."""
    recent = history[len(history) // 2 :]
    return len(recent) >= _FEWEST_DRAWS and bool(_are_far(recent.mean(axis=0), recent).any())


def heavier_mode(chains: RowChains, theta: np.ndarray, history: np.ndarray, sweeps: int) -> np.ndarray | None:
    """A state [D] in a mode that outweighs the one in which the chains have mixed, or None if there is no sign of one.

    A network's chains may stay near the observation for ever, though the complete graph has nearly all the
    probability. So the chains are moved to the corners, where all sites have one state. A mode counts if they stay in
    it for as many `sweeps` as sufficed to mix.
    """
    if np.ptp(history[..., 1]) == 0:  # The kernel keeps the total, so the corners are outside the model's support.
        return None
    sizes = np.array(chains.model.sizes)
    usual_weight = np.median(_log_weights(chains.advance(theta, 0)))
    corners = np.resize(np.arange(sizes.max()), len(chains.x))
    chains.x = np.minimum(corners[:, None], sizes - 1).astype(chains.x.dtype)
    done = 0
    while True:
        stretch = max(done, _FIRST_PROBE_SWEEPS)
        draw = chains.advance(theta, stretch)
        done += stretch
        is_suspect = _are_far(summaries(draw), history) & (_log_weights(draw) > usual_weight)
        if not is_suspect.any():
            return None
        if done >= sweeps:
            return np.asarray(draw.x[is_suspect.argmax()])


def _are_far(points: np.ndarray, history: np.ndarray) -> np.ndarray:
    """A mask of the summaries [B, 2] that are far from those of the median chain."""
    deviation = np.maximum(np.median(history.std(axis=0), axis=0), 1)
    return np.asarray((abs(points - np.median(history.mean(axis=0), axis=0)) > _FAR * deviation).any(axis=1))


def _log_weights(draw: Draw) -> np.ndarray:
    """About the log weight of each chain's mode: the entropy of independent sites like its own, less its energy."""
    from scipy.stats import entropy

    entropies = [len(x) * entropy(np.bincount(x.astype(int))) for x in draw.x]
    return np.asarray(entropies - draw.energies)
