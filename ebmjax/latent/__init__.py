"""Latent-variable graphical models by moments and likelihoods, after Chaganty and Liang."""

from .builders import bridge, diamond, grid, hmm, mixture, tree
from .class_fit import ClassFit, ClassRegression
from .classes import fit_classes
from .distribution import exact_moments, marginal, random_tables, sample
from .fitted_models import GraphFit
from .general import fit_graph
from .graph import Graph, read_graph
from .hmm_fit import HMMFit
from .markov import fit_hmm
from .moments.marginals import HiddenMarginal, hidden_marginal
from .moments.planning import Plan, plan
from .moments.views import Decomposition, decompose, rank_test
from .ratio_test import RatioTest, likelihood_ratio_test
from .results import LatentFit
from .selection import Selection
from .starts import Start

__all__ = [
    "ClassFit",
    "ClassRegression",
    "Decomposition",
    "Graph",
    "GraphFit",
    "HMMFit",
    "HiddenMarginal",
    "LatentFit",
    "Plan",
    "RatioTest",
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
    "likelihood_ratio_test",
    "marginal",
    "mixture",
    "plan",
    "random_tables",
    "rank_test",
    "read_graph",
    "sample",
    "tree",
]
