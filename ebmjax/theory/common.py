"""What the laboratory's functions share: their arguments and their results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, listing
from ..estimators import Estimator
from ..estimators.estimator import as_estimator, spelling_of
from ..models.model import Model, check_model
from ..procedures.lasso.penalised import Penalised


def by_name(names: Sequence[str], offered: Sequence[Any], what: str) -> list[Any]:
    """The labels that hold the parameters, in flat order. Labels that name none of them go by position."""
    if set(names) <= set(offered):
        return list(names)
    if len(offered) != len(names) or set(names) & set(offered):
        lacking = listing(name for name in names if name not in offered)
        raise InputError(
            f"{what} must have a value for each parameter, but it lacks {lacking}. It has {listing(offered)}."
        )
    return list(offered)


def flat(model: Model, params: Any) -> np.ndarray:
    """θ from the model's pytree, or from a flat vector."""
    check_model(model)
    theta = np.asarray(model.flatten(params))
    if theta.dtype.kind not in "biufV" or not np.isfinite(theta := theta.astype(float)).all():
        raise InputError("The parameters must be finite numbers.")
    return theta


def label(estimator: Any) -> str:
    if isinstance(estimator, Penalised):
        return f"lasso({label(estimator.estimator)})"
    if isinstance(estimator, Estimator):
        return spelling_of(estimator) or estimator.name
    return estimator.lower() if isinstance(estimator, str) else estimator.name


def labelled(estimators: Any) -> dict[str, Any]:
    """Estimators by label, from one, a list or a mapping. A name that repeats in a list is numbered."""
    if isinstance(estimators, Mapping):
        named = {str(name): estimator for name, estimator in estimators.items()}
    else:
        single = isinstance(estimators, str) or not isinstance(estimators, Iterable)
        named = {}
        for estimator in [estimators] if single else estimators:
            is_lasso = isinstance(estimator, Penalised)
            if not isinstance(estimator, str) and not hasattr(estimator, "name") and not is_lasso:
                as_estimator(estimator)
            names = (f"{label(estimator)}{f'#{k}' * (k > 1)}" for k in range(1, len(named) + 2))
            named[next(name for name in names if name not in named)] = estimator
    if not named:
        raise InputError('Give at least one estimator, as in ["ml", "pl"].')
    return named


def criteria(estimators: Any) -> dict[str, Estimator]:
    return {name: as_estimator(estimator) for name, estimator in labelled(estimators).items()}
