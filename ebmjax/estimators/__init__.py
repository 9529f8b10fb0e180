"""Neighborhoods, transfers, the ratio and the criterion."""

from . import neighborhoods
from .estimator import Estimator
from .pure import criterion, hessian, log_odds, loss, ratio, sandwich, scores
from .transfers import Transfer

__all__ = [
    "Estimator",
    "Transfer",
    "criterion",
    "hessian",
    "log_odds",
    "loss",
    "neighborhoods",
    "ratio",
    "sandwich",
    "scores",
]
