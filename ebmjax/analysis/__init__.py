"""An analyst's questions: selection, tests, resampling, groups, the check of a fit, and its network."""

from .case_dropping import Stability, stability
from .checking import check_fit
from .contact_result import Contacts
from .exports import export
from .families import contacts
from .family_check import FamilyCheck
from .fit_check import FitCheck
from .group_result import GroupComparison
from .groups import compare_groups
from .inference import InformationCriteria, adjust, contrasts, delta, information_criteria, wald
from .joint_tests import HypothesisTest
from .latent_checks import ClassCheck
from .network import edges, to_networkx
from .nodes import centrality, predictability
from .resampling import Bootstrap, bootstrap
from .selection import Lasso

__all__ = [
    "Bootstrap",
    "ClassCheck",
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
    "predictability",
    "stability",
    "to_networkx",
    "wald",
]
