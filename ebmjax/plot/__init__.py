"""Figures. Each function returns a Matplotlib `Figure`, and writes it to `path` if that is given."""

from .contacts import contact_map, family_check
from .latent import profiles
from .networks import heatmap, layout, network
from .page import report
from .studies import fit_check, intervals, selection_path, stability

__all__ = [
    "contact_map",
    "family_check",
    "fit_check",
    "heatmap",
    "intervals",
    "layout",
    "network",
    "profiles",
    "report",
    "selection_path",
    "stability",
]
