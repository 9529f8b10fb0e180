"""An analyst's questions: selection, tests, resampling, groups, the check of a fit, and its network."""

from ..procedures.lasso.selection import Lasso
from .checking import check_fit
from .exports import export
from .fit_check import FitCheck
from .group_result import GroupComparison
from .groups import compare_groups
from .inference import InformationCriteria, adjust, contrasts, delta, information_criteria, wald
from .joint_tests import HypothesisTest
from .latent_checks import ClassCheck
from .network import edges, to_networkx
from .nodes import centrality, predictability
from .proteins.contacts import contacts
from .proteins.family_check import FamilyCheck
from .proteins.result import Contacts
from .resampling.bootstrap import Bootstrap, bootstrap
from .resampling.stability import Stability, stability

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
