"""The learning curve of a minibatch fit. It is kept as an array [scorings, 3], and shown as a DataFrame."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("step", "training", "validation")


def best_row(history: np.ndarray) -> int:
    """The row with the best validation score, or the last row if there were no validation rows."""
    scores = history[:, COLUMNS.index("validation")]
    return len(history) - 1 if np.isnan(scores).all() else int(np.nanargmax(scores))


def history_frame(history: np.ndarray) -> "pd.DataFrame":
    """The history as a new DataFrame."""
    import pandas as pd

    return pd.DataFrame(history, columns=list(COLUMNS), copy=True).astype({"step": int})
