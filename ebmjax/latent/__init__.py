"""Latent-variable graphical models by moments and likelihoods, after Chaganty and Liang."""

from .em.starts import Start
from .fitting.fit_classes import fit_classes
from .fitting.fit_graph import fit_graph
from .fitting.fit_hmm import fit_hmm
from .graphs.builders import bridge, diamond, grid, hmm, mixture, tree
from .graphs.distribution import exact_moments, marginal, random_tables, sample
from .graphs.graph import Graph, read_graph
from .inference.ratio_test import RatioTest, likelihood_ratio_test
from .moments.marginals import HiddenMarginal, hidden_marginal
from .moments.planning import Plan, plan
from .moments.views import Decomposition, decompose, rank_test
from .results.base import LatentFit
from .results.class_fit import ClassFit, ClassRegression
from .results.graph_fit import GraphFit
from .results.hmm_fit import HMMFit
from .results.selection import Selection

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
