"""What a fit asks of a model beside its energy."""

import numpy as np

from .model import Model, Traits


def traits_of(model: Model | type[Model]) -> Traits:
    """What holds for this model, or for every model of this class."""
    return model._traits


def start_for(model: Model, x: np.ndarray, weight: np.ndarray, seed: int) -> np.ndarray:
    """Where a fit to these rows starts, [P]."""
    return model._start(x, weight, seed)


def refuse_hopeless_fit(model: Model, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
    """Refuse a fit that cannot work. `free_unpenalised` is a mask over the parameters, [P]."""
    model._check_fit(x, free_unpenalised)


def spared_by_penalty(model: Model) -> np.ndarray:
    """Which parameters a single penalty strength leaves out, [P]."""
    return model._unpenalised()


def spared_by_lasso(model: Model) -> np.ndarray:
    """Which parameters are no candidates of a lasso that has a single strength or none, [P].

    They are the fields, and the weights of the covariates for which a network is adjusted.
    """
    spared = spared_by_penalty(model)
    if traits_of(model).adjusts_for_covariates:
        spared[model._layout.groups().get("weights", slice(0))] = True
    return spared


def lasso_groups(model: Model) -> np.ndarray:
    """A label per parameter, [P]. A lasso keeps or drops those with the same label together."""
    return model._groups()


def model_notes(model: Model) -> list[str]:
    """What every result of this model should say."""
    return model._notes()
