"""The example table."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

ROCHDALE = Path(__file__).with_name("rochdale.csv")
ROCHDALE_CREDIT = (
    "The Rochdale table: 665 households and 8 yes/no items, from Whittaker (1990), Graphical Models in Applied "
    "Multivariate Statistics, as in R's vcd package, with age recoded as Over38."
)


def rochdale() -> "pd.DataFrame":
    """665 households as 91 patterns of 8 yes/no items, with a `count` column.

    From Whittaker (1990), Graphical Models in Applied Multivariate Statistics, as in R's vcd package, with age recoded
    as Over38.

    >>> int(rochdale()["count"].sum())
    665
    """
    import pandas as pd

    return pd.read_csv(ROCHDALE)
