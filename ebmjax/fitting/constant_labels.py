"""Labels of a CRF that have one value in every row, as a rare label has in some training folds.

Such a label says nothing about its couplings or weights, and its field would run off to infinity. It is therefore held
independent of all else, at the rate of Jeffreys's prior: half a row is added to each of its two values.
"""

import math
from dataclasses import replace

import numpy as np

from ..errors import listing
from ..models import CRF
from .problem import Problem


def hold_constant_labels(problem: Problem) -> Problem:
    """Fix the parameters that belong to constant labels alone, unless a penalty keeps all of them finite."""
    model = problem.model
    table = problem.table
    assert isinstance(model, CRF)
    is_constant = (table.examples == table.examples[0]).all(axis=0)
    if not is_constant.any():
        return problem
    places = model.definition.places
    fields = places.fields[:, 0]
    weights = np.arange(model.size)[model.definition.layout.groups()["weights"]].reshape(len(is_constant), -1)
    held = problem.free.copy()
    held[fields[~is_constant]] = False
    held[weights[~is_constant]] = False
    held[places.edges[~is_constant[places.pairs].any(axis=1)]] = False
    if not (held & problem.free_unpenalised).any():
        return problem

    theta = np.zeros(model.size)
    theta[fields] = (2 * table.examples[0].astype(float) - 1) * math.log(2 * table.n + 1)
    names = [repr(name) for name, constant in zip(table.coding, is_constant, strict=True) if constant]
    note = (
        f"Every row has the same value of {listing(names)}. Such a label is fixed as independent of the features and "
        "the other labels, with half a row added to each of its values."
    )
    return replace(
        problem,
        table=replace(table, notes=(*table.notes, note)),
        theta=np.where(held, theta, problem.theta),
        given=problem.given | held,
        free=problem.free & ~held,
    )
