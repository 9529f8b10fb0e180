"""What an analyst asks of a fit: selection, tests, resampling, group comparisons, checks of fit, and its network."""

from ..procedures.lasso.selection import Lasso
from .checks.check_fit import check_fit
from .checks.information_criteria import InformationCriteria, information_criteria
from .checks.latent_classes import ClassCheck
from .checks.one_row import RowCheck
from .checks.result import FitCheck
from .exports import export
from .groups.compare import compare_groups
from .groups.result import GroupComparison
from .hypothesis_tests.contrasts import contrasts
from .hypothesis_tests.delta import delta
from .hypothesis_tests.joint import HypothesisTest
from .hypothesis_tests.multiple_testing import adjust
from .hypothesis_tests.wald import wald
from .networks.centrality import centrality
from .networks.edges import edges, to_networkx
from .networks.predictability import predictability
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
    "RowCheck",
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
