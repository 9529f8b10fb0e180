"""The start of a fit, the scale of each parameter, and variables in which a criterion is about equally curved.

All three come from the model and the data: from how single-site changes move the energy. `general.py` serves any
energy. `centred.py` has closed forms for a model whose sites are regressions, and `tabulated.py` has them for a user's
energy whose fields and couplings were derived from its trace. `redrawn.py` changes all sites at once, for a criterion
that has no other use for single-site changes.
"""

from ...models import Model
from .centred import CentredPreconditioner, Prepared, prepare_on_device, prepares_on_device
from .general import DEFAULT_RANK, GRAM, LARGE_SAMPLE, Preconditioner, power_sums
from .redrawn import RedrawnPreconditioner

__all__ = [
    "DEFAULT_RANK",
    "GRAM",
    "LARGE_SAMPLE",
    "CentredPreconditioner",
    "Preconditioner",
    "Prepared",
    "power_sums",
    "preconditioner_for",
    "prepare_on_device",
    "prepares_on_device",
]


def preconditioner_for(model: Model, sums_whole_rows: bool = False) -> type[Preconditioner]:
    """The kind of preconditioner that suits the model, and a criterion that does or does not sum over whole rows."""
    if model.definition.regressions is not None:
        return CentredPreconditioner
    return RedrawnPreconditioner if sums_whole_rows else Preconditioner
