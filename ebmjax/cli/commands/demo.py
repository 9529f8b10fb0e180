"""`ebmjax demo`, which fits the example table."""

from .. import options
from ..output import print_notes
from . import fit


def run(as_json: options.Json = False) -> None:
    """Fit an Ising model to the Rochdale table, which comes with the package."""
    from ...data.example import ROCHDALE, ROCHDALE_CREDIT

    fit.run(str(ROCHDALE), counts="count", as_json=as_json)
    print_notes([ROCHDALE_CREDIT])
