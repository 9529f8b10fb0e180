"""Latent-variable graphical models by moments and likelihoods, after Chaganty and Liang."""

from .builders import bridge, diamond, grid, hmm, mixture, tree
from .classes import fit_classes
from .distribution import exact_moments, marginal, random_tables, sample
from .fitted_models import ClassFit, GraphFit, HMMFit
from .general import fit_graph
from .graph import Graph, read_graph
from .marginals import HiddenMarginal, hidden_marginal
from .markov import fit_hmm
from .planning import Plan, plan
from .results import LatentFit, Selection
from .starts import Start
from .views import Decomposition, decompose, rank_test

__all__ = [
    "ClassFit",
    "Decomposition",
    "Graph",
    "GraphFit",
    "HMMFit",
    "HiddenMarginal",
    "LatentFit",
    "Plan",
    "Selection",
    "Start",
    "bridge",
    "decompose",
    "diamond",
    "exact_moments",
    "fit_classes",
    "fit_graph",
    "fit_hmm",
    "grid",
    "hidden_marginal",
    "hmm",
    "marginal",
    "mixture",
    "plan",
    "random_tables",
    "rank_test",
    "read_graph",
    "sample",
    "tree",
]
