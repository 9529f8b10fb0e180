"""An analyst's questions: selection, tests, resampling, groups, the check of a fit, and its network."""

from .checking import FitCheck, check_fit
from .contact_result import Contacts
from .exports import export
from .families import contacts
from .family_check import FamilyCheck
from .group_result import GroupComparison
from .groups import compare_groups
from .inference import InformationCriteria, adjust, contrasts, delta, information_criteria, wald
from .joint_tests import HypothesisTest
from .network import centrality, edges, to_networkx
from .resampling import Bootstrap, Stability, bootstrap, stability
from .selection import Lasso

__all__ = [
    "Bootstrap",
    "Contacts",
    "FamilyCheck",
    "FitCheck",
    "GroupComparison",
    "HypothesisTest",
    "InformationCriteria",
    "Lasso",
    "Stability",
    "adjust",
    "bootstrap",
    "centrality",
    "check_fit",
    "compare_groups",
    "contacts",
    "contrasts",
    "delta",
    "edges",
    "export",
    "information_criteria",
    "stability",
    "to_networkx",
    "wald",
]
