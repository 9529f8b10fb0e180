"""The learning curve of a minibatch fit."""

from typing import TYPE_CHECKING

from ..errors import InputError
from ..fitting import Fit
from ..io.writing import PathLike
from .canvas import NEGATIVE, NEUTRAL, POSITIVE, canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learning_curve(result: Fit, path: PathLike | None = None) -> "Figure":
    """The training and validation scores in `result.history`, with a mark at the step whose average was returned."""
    history = result.history if isinstance(result, Fit) else None
    if history is None:
        raise InputError("learning_curve draws a fit by minibatches, such as one whose optimizer is optax.adam(0.01).")
    criterion = "pl" if result.settings["estimator"] == "sml" else result.settings["estimator"]
    with canvas(6.0, 3.8, path) as figure:
        ax = figure.subplots()
        ax.plot(history["step"], history["training"], ".-", color=POSITIVE, markersize=3, label="training")
        if history["validation"].notna().any():
            ax.plot(history["step"], history["validation"], ".-", color=NEGATIVE, markersize=3, label="validation")
            best_step = history["step"][history["validation"].idxmax()]
            ax.axvline(best_step, color=NEUTRAL, linestyle=":", label=f"the estimate, at step {best_step:,}")
        ax.set_xlabel("step")
        ax.set_ylabel(f"mean criterion of {criterion} (higher is better)")
        ax.set_title(result.heading[0])
        ax.legend()
    return figure
