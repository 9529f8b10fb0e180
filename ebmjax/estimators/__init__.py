"""Estimators. Each compares a row with its neighboring states, and scores the comparison by a transfer function."""

from . import neighborhoods
from .estimator import Estimator, composite, contrastive, power
from .persistent_chains import sml_chains, sml_loss
from .pure import conditionals, criterion, hessian, log_odds, loss, ratio, sandwich, scores
from .transfers import Transfer

__all__ = [
    "Estimator",
    "Transfer",
    "composite",
    "conditionals",
    "contrastive",
    "criterion",
    "hessian",
    "log_odds",
    "loss",
    "neighborhoods",
    "power",
    "ratio",
    "sandwich",
    "scores",
    "sml_chains",
    "sml_loss",
]
