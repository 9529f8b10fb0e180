"""Influence functions and gross-error sensitivity: how the transfer affects robustness."""

from typing import Any

import jax
import numpy as np

from ..errors import InputError, printable
from ..estimators import Estimator, scores
from ..estimators.arguments import checked_arguments
from ..estimators.estimator import as_estimator
from ..models import Model
from ..results.estimates import Result
from ..runtime.host import on_host
from ..sampling.enumeration import all_states
from .arguments import label_of
from .covariance.asymptotic import asymptotics_in
from .covariance.result import Asymptotics
from .populations.building import population
from .populations.distributions import Enumerated, Population

_MAX_VALUES = 2**27  # states times parameters, if the influence is given at every state


class Influence(Result):
    """How far a little contamination at each of some rows moves θ∞.

    Attributes:
        x, y: the rows, [N, D] and [N, …] or None. A y that was given as a pytree is one here.
        values: the influence function −H⁻¹∇m, [N, P]. A share ε of rows at x moves θ∞ by ε times this.
        sensitivity: the gross-error sensitivity: the largest Euclidean length of a row of `values`.
        standardized: the largest length in the metric of Σ⁻¹, which does not depend on how θ is scaled.
        worst: the number of the row with that largest standardized length.
        per_parameter: each parameter's largest absolute influence, [P].
        asymptotics: the estimator's θ∞, H and Σ.
    """

    x: np.ndarray
    y: Any
    values: np.ndarray
    sensitivity: float
    standardized: float
    worst: int
    per_parameter: np.ndarray
    asymptotics: Asymptotics

    def __repr__(self) -> str:
        figures = f"sensitivity {self.sensitivity:.4g}, standardized {self.standardized:.4g}"
        return f"<Influence on {printable(self.asymptotics.label)}: {figures}>"


@on_host(pure="solve")
def influence(
    model: Model,
    estimator: Estimator | str,
    params: Any = None,
    x: Any = None,
    y: Any = None,
    *,
    population_y: Any = None,
    fixed: Any = None,
    **options: Any,
) -> Influence:
    """The influence function at every state, or at the rows x, and its largest size: the gross-error sensitivity.

    Over given rows, the sensitivity is a lower bound. For a conditional model, `population_y` holds the rows of y over
    which H is taken, and y goes with the rows x. Without x, either name serves. The options are those of `asymptotics`.

    >>> import ebmjax as ebm
    >>> ebm.influence(ebm.Ising(1), "ml", [0.0]).values.round(6).tolist()
    [[-2.0], [2.0]]
    """
    chosen = as_estimator(estimator)
    if x is not None and y is not None and population_y is None:
        raise InputError(
            "With rows x and their y, also give population_y: the rows of y that the estimator is fitted on."
        )
    options = {"method": "exact" if x is None else "auto", **options}
    with population(model, params, y=y if population_y is None else population_y, **options) as distribution:
        if x is None:
            x, y = _possible_states(distribution)
        else:
            x, y = jax.device_get(checked_arguments(model, model.params, x, y)[1])[:2]
        limit = asymptotics_in(distribution, chosen, label_of(estimator), fixed)
        if not np.isfinite(limit.log_det):
            raise InputError(f"There is no influence function. {limit.notes[-1]}")
        all_scores = np.asarray(scores(model, chosen, model.unflatten(limit.theta), x, y), float)
        if model.definition.y_layout is not None:
            y = jax.device_get(jax.vmap(model.definition.y_layout.unpack)(y))
    free = limit._free
    both_free = np.ix_(free, free)
    free_scores = all_scores[:, free]
    values = np.zeros(all_scores.shape)
    values[:, free] = np.linalg.solve(-limit.H[both_free], free_scores.T).T
    # The squared length of H⁻¹s in the metric Σ⁻¹ = H J⁻¹ H is sᵀJ⁻¹s.
    lengths = np.sqrt(np.sum(free_scores * np.linalg.solve(limit.J[both_free], free_scores.T).T, axis=1))
    return Influence(
        x=np.asarray(x),
        y=y,
        values=values,
        sensitivity=float(np.linalg.norm(values, axis=1).max()),
        standardized=float(lengths.max()),
        worst=int(lengths.argmax()),
        per_parameter=abs(values).max(axis=0),
        asymptotics=limit,
    )


def _possible_states(distribution: Population) -> tuple[np.ndarray, np.ndarray | None]:
    """Every state in every context, as x and y. A state that a true model forbids has no score, and is left out."""
    model = distribution.model
    if not isinstance(distribution, Enumerated) or distribution.logits.size * model.size > _MAX_VALUES:
        raise InputError("There are too many states to give the influence at each. Pass the rows of interest as x.")
    x = np.tile(all_states(model.sizes), (len(distribution.logits), 1))
    y = distribution.rows.data.y
    if not distribution.well_specified:
        return x, y
    is_possible = np.isfinite(distribution.logits).ravel()
    return x[is_possible], None if y is None else y[is_possible]
