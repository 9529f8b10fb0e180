"""The start of a fit, the scale of each parameter, and variables in which a criterion is about equally curved.

All three come from the model and the data, whatever the estimator: from how single-site changes move the energy.
`general.py` serves any energy. `centred.py` has closed forms for a model whose sites are regressions, and
`tabulated.py` has them for a user's energy whose fields and couplings were derived from its trace.
"""

from ...models import Model
from .centred import CentredPreconditioner, DevicePreconditioner, prepares_on_device
from .general import DEFAULT_RANK, GRAM, LARGE_SAMPLE, Preconditioner, power_sums

__all__ = [
    "DEFAULT_RANK",
    "GRAM",
    "LARGE_SAMPLE",
    "CentredPreconditioner",
    "DevicePreconditioner",
    "Preconditioner",
    "power_sums",
    "preconditioner_for",
    "prepares_on_device",
]


def preconditioner_for(model: Model) -> type[Preconditioner]:
    """The kind of preconditioner that suits the model."""
    return Preconditioner if model.definition.regressions is None else CentredPreconditioner
