"""What a comparison of groups tests, and what either kind of test finds."""

from typing import NamedTuple, Self

import numpy as np

from ...models import Model
from ...models.builtin.pairwise import Pairwise
from ..hypothesis_tests.joint import HypothesisTest
from ..networks.weights import edge_names, edge_weights


class Terms(NamedTuple):
    """The T terms that are tested one by one. A term is one parameter, or a Potts edge's whole table.

    Attributes:
        places: each term's places in θ.
        estimates: [groups, T]. An edge's estimate is its weight.
        families: the sets of parameters that are tested together, as masks [P]: `all`, and `edges` if there are any.
    """

    names: tuple[str, ...]
    places: list[np.ndarray]
    is_edge: np.ndarray
    estimates: np.ndarray
    families: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: Model, free: np.ndarray, thetas: np.ndarray) -> Self:
        """The terms of a model with these `free` parameters, and the groups' estimates [groups, P]. Edges come last."""
        edges = []
        names = []
        weights = thetas[:, :0]
        if isinstance(model, Pairwise) and not model.definition.places.tied_couplings:
            edges = [table[table >= 0] for table in model.definition.places.edges]
            names = edge_names(model)
            weights = edge_weights(model, thetas)
        in_an_edge = np.isin(np.arange(model.size), np.concatenate([[], *edges]))
        others = np.flatnonzero(~in_an_edge)
        return cls(
            names=(*(model.names[place] for place in others), *names),
            places=[*others[:, None], *edges],
            is_edge=np.arange(len(others) + len(edges)) >= len(others),
            estimates=np.hstack([thetas[:, others], weights]),
            families={"all": free, "edges": free & in_an_edge} if edges else {"all": free},
        )


class Findings(NamedTuple):
    """The results of the tests.

    Attributes:
        overall: the test of each family of parameters, by name.
        p: each term's p-value.
        se: the standard error of each term's difference, if there are two groups and the test gives one.
        warnings: notes that deserve a warning.
    """

    overall: dict[str, HypothesisTest]
    p: np.ndarray
    se: np.ndarray
    notes: list[str]
    warnings: tuple[str, ...] = ()
