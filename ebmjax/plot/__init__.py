"""Figures. Each function returns a Matplotlib `Figure`, and writes it to `path` if that is given."""

from .contacts import contact_map, family_check
from .latent import profiles, sequences, transitions
from .layouts import layout
from .learning import learning_curve
from .networks import heatmap, network
from .nodes import centrality
from .page import report
from .studies import fit_check, intervals, selection_path, stability

__all__ = [
    "centrality",
    "contact_map",
    "family_check",
    "fit_check",
    "heatmap",
    "intervals",
    "layout",
    "learning_curve",
    "network",
    "profiles",
    "report",
    "selection_path",
    "sequences",
    "stability",
    "transitions",
]
