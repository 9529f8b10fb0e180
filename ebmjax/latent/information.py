"""H and J in the logits of the probabilities, and the ridges that probabilities on the boundary can hide."""

import math
from typing import Any

import jax
import numpy as np

from ..engine.factor import Factor, parameters_in
from ..engine.objective import total_hessian
from ..engine.rows import Rows, Source
from ..engine.scores import host_meat
from ..limits import limits
from ..runtime.programs import program
from .acceleration import normalised
from .em import EM, smoothed
from .em_solver import natural
from .likelihoods import Normalised
from .parameters import Parameters

_NO_PULL = 0.999  # a boundary cell that a step of EM shrinks by less than this is not held there by the data
_LIFT = 1e-9  # far enough from 0 for a cell's score to keep its digits

_hessian = program(total_hessian)


def in_logits(em: EM, theta: np.ndarray) -> tuple[Normalised, Any]:
    """A row's log-likelihood as a function of logits and contrasts, and their values at θ."""
    return Normalised(em.likelihood), jax.numpy.asarray(natural(theta, len(em.block), em.dtype))


def observed_information(em: EM, theta: np.ndarray) -> np.ndarray:
    """Minus the log-likelihood's Hessian in all the logits and contrasts."""
    return -np.asarray(_hessian(*in_logits(em, theta), em.rows), float)


def free_logits(theta: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Which entries of θ are free: all but each row's largest probability, against which the logits are taken."""
    order = np.lexsort([theta[: len(block)], block])
    largest = order[np.flatnonzero(np.diff(block[order], append=len(block)))]
    free = np.ones(len(theta), bool)
    free[largest] = False
    return free


def slopes(layout: Parameters, theta: np.ndarray) -> Any:
    """The cells' derivatives in the logits and contrasts, as a sparse matrix."""
    from scipy.sparse import block_diag, csr_array, diags_array

    block = layout.block
    p = theta[: len(block)]
    shares = csr_array((p, (np.arange(len(p)), block)), (len(p), len(np.bincount(block))))
    return block_diag([diags_array(p) - shares @ shares.T, layout.contrasts], "csr")


def unidentified(em: EM, theta: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Which cells no table of these columns could determine, if the columns' patterns are few enough to list.

    The probabilities of all patterns are differentiated a little inside the boundary, where every cell can move.
    """
    if (
        em.likelihood.has_covariates
        or len(sizes) > math.log2(limits().information_patterns)
        or math.prod(sizes) > limits().information_patterns
    ):
        return np.zeros(len(em.likelihood.layout.cells(theta)), bool)
    patterns = np.indices(sizes, em.host_rows.data.dtype).reshape(len(sizes), -1).T
    inside = smoothed(theta, em.block, 0.1)
    return _on_a_ridge(em, inside, Rows.unweighted(patterns, em.dtype), free_logits(inside, em.block))


def free_to_leave(em: EM, theta: np.ndarray, zero: np.ndarray) -> np.ndarray:
    """Which cells lie on a ridge that ends on the boundary. `zero` marks the entries of θ that are 0.

    EM may stop at such an end by chance. Nothing then pulls the cell outwards, so it is released and J is judged again.
    """
    lifted = normalised(np.where(zero, np.maximum(theta, _LIFT), theta), em.block)
    pulled_up = zero & (em.evaluate(lifted).following > _NO_PULL * lifted)
    if not pulled_up.any():
        return np.zeros(len(em.likelihood.layout.cells(theta)), bool)
    return _on_a_ridge(em, lifted, em.rows, free_logits(theta, em.block) & (pulled_up | ~zero))


def _on_a_ridge(em: EM, theta: np.ndarray, rows: Source, free: np.ndarray) -> np.ndarray:
    """Which cells move along a direction in which no row's probability changes."""
    meat = host_meat(*in_logits(em, theta), rows)[np.ix_(free, free)]
    min_curvature = (1e-9 if em.dtype == np.float64 else 1e-5) * meat.diagonal() + 1e-100
    moves = slopes(em.likelihood.layout, theta)[:, free] @ Factor.of(meat, min_curvature).flat
    return moving_cells(em, moves)


def moving_cells(em: EM, moves: np.ndarray) -> np.ndarray:
    """Which cells take part in these directions, whatever the units of any covariates."""
    if not moves.size:
        return np.zeros(len(moves), bool)
    layout = em.likelihood.layout
    units = np.append(np.ones(len(layout.block)), np.sqrt(layout.contrasts.power(2).sum(axis=1)))
    return parameters_in(moves / np.where(units > 0, units, 1)[:, None], em.dtype)
