"""Finds the parameters of a latent model that the data do not determine, even if some probabilities are at 0 or 1.

θ holds probabilities, followed by the contrasts of any log-potentials. `block` numbers the sets of probabilities that
each sum to 1. The *cells* are the entries of the model's tables, which users see.

A *ridge* is a curve along which the likelihood is constant. Its direction is a null vector of J, the sum of the outer
products of the rows' scores. The standard errors hold boundary probabilities fixed, and that can hide a ridge.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...engine.factor import Factor, parameters_in
from ...engine.rows import Rows, Source
from ...engine.scores import host_meat
from ...limits import limits
from ..em.acceleration import normalised
from ..em.likelihoods import Normalised
from ..em.parameters import Parameters
from ..em.runs import EM, smoothed
from ..em.solver import natural_parameters

# The data do not hold a probability at 0 if a step of EM multiplies it by more than this.
_LEAST_UNHELD_RATIO = 0.999
_LIFT = 1e-9  # A probability of 0 is raised to this, so that its score is not lost in rounding.
_INSIDE = 0.1  # the share of a uniform distribution that is mixed in, to move θ well inside the boundary
_ROUNDING = {"float64": 1e-9, "float32": 1e-5}  # the rounding error of J's entries, relative to its diagonal


def in_logits(em: EM, theta: np.ndarray) -> tuple[Normalised, Any]:
    """A row's log-likelihood as a function of the logits and contrasts, and their values at θ."""
    return Normalised(em.likelihood), jnp.asarray(natural_parameters(theta, len(em.block), em.dtype))


def free_logits(theta: np.ndarray, block: np.ndarray) -> np.ndarray:
    """A mask of the free entries of θ: all but each block's largest probability, against which the logits are taken."""
    order = np.lexsort([theta[: len(block)], block])
    largest = order[np.flatnonzero(np.diff(block[order], append=len(block)))]
    free = np.ones(len(theta), bool)
    free[largest] = False
    return free


def cell_jacobian(layout: Parameters, theta: np.ndarray) -> Any:
    """The derivatives of the tables' cells in the logits and contrasts, as a sparse matrix [cells, P]."""
    from scipy.sparse import block_diag, csr_array, diags_array

    block = layout.block
    p = theta[: len(block)]
    by_block = csr_array((p, (np.arange(len(p)), block)), (len(p), len(np.bincount(block))))
    return block_diag([diags_array(p) - by_block @ by_block.T, layout.contrasts], "csr")


def never_identified(em: EM, theta: np.ndarray, sizes: list[int]) -> np.ndarray:
    """A mask of the cells that no table with columns of these `sizes` could determine.

    The probabilities of all response patterns are differentiated a little inside the boundary, where every cell can
    move. If the patterns are too many to list, or there are covariates, no cell is marked.
    """
    most_patterns = limits().information_patterns
    has_many_patterns = len(sizes) > math.log2(most_patterns) or math.prod(sizes) > most_patterns
    if em.likelihood.has_covariates or has_many_patterns:
        return np.zeros(len(em.likelihood.layout.cells(theta)), bool)
    patterns = np.indices(sizes, em.host_rows.data.dtype).reshape(len(sizes), -1).T
    inside = smoothed(theta, em.block, _INSIDE)
    return _on_a_ridge(em, inside, Rows.unweighted(patterns, em.dtype), free_logits(inside, em.block))


def free_to_leave(em: EM, theta: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
    """A mask of the cells on a ridge that ends on the boundary. `is_zero` marks the entries of θ that are 0.

    EM may stop at such an end by chance. A step of EM then does not shrink the probability that is at 0. So each such
    probability is treated as free, and J is searched again for null vectors.
    """
    lifted = normalised(np.where(is_zero, np.maximum(theta, _LIFT), theta), em.block)
    is_not_held = is_zero & (em.evaluate(lifted).following > _LEAST_UNHELD_RATIO * lifted)
    if not is_not_held.any():
        return np.zeros(len(em.likelihood.layout.cells(theta)), bool)
    free = free_logits(theta, em.block) & (is_not_held | ~is_zero)
    return _on_a_ridge(em, lifted, em.rows, free)


def _on_a_ridge(em: EM, theta: np.ndarray, rows: Source, free: np.ndarray) -> np.ndarray:
    """A mask of the cells that move along a direction in which no row's probability changes."""
    meat = host_meat(*in_logits(em, theta), rows)[np.ix_(free, free)]
    # A cell near 0 has a tiny score, which must not pass for flatness. So only rounding sets the threshold.
    min_curvature = _ROUNDING[em.dtype.name] * meat.diagonal() + 1e-100
    moves = cell_jacobian(em.likelihood.layout, theta)[:, free] @ Factor.of(meat, min_curvature).flat
    return moving_cells(em, moves)


def moving_cells(em: EM, moves: np.ndarray) -> np.ndarray:
    """A mask of the cells that move along these directions [cells, K], whatever the units of any covariates."""
    if not moves.size:
        return np.zeros(len(moves), bool)
    layout = em.likelihood.layout
    cell_scale = np.append(np.ones(len(layout.block)), np.sqrt(layout.contrasts.power(2).sum(axis=1)))
    return parameters_in(moves / np.where(cell_scale > 0, cell_scale, 1)[:, None], em.dtype)
