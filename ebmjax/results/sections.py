"""The parts of a large network's summary."""

from collections.abc import Iterator

import numpy as np

from ..data import Coding
from ..errors import plural
from ..models import Model
from .estimates import Section

LONG = 100  # the number of parameters from which a summary has sections
MANY = 1000  # the number of parameters from which any other summary has a line for each array, and not each entry


def network_sections(
    model: Model, coding: Coding, theta: np.ndarray, left_out: np.ndarray, selector: str = "The lasso"
) -> Iterator[Section]:
    """A large pairwise model's sections: its edges from the strongest down, any other terms, and then its fields.

    Parameters that the `selector` has `left_out` are only counted. Any other model gets no sections.
    """
    places = model.definition.places
    if places is None or model.size < LONG or places.tied_couplings or places.tied_fields:
        return
    edges = places.edges.reshape(len(places.pairs), places.edges.shape[1] ** 2)  # each edge's indices into θ
    kept = edges[~left_out[edges[:, 0]]]
    squared_norms = np.sum(np.where(kept >= 0, theta[kept] ** 2, 0), axis=1)
    kept = kept[np.argsort(-squared_norms, kind="stable")]
    yield Section(
        "Edges, from the strongest down", kept.ravel(), _left_out_footer(selector, len(edges) - len(kept), "edge")
    )

    others = np.arange(model.definition.layout.groups()["couplings"].stop, model.size)
    if others.size:
        title = "Covariates" if model.conditional else "Other terms"
        yield Section(title, others[~left_out[others]], _left_out_footer(selector, left_out[others].sum(), "parameter"))

    if places.fields.shape[1] == 1:
        yield Section("Fields", places.fields.ravel())
        return
    distinct_levels = {tuple(map(str, levels[places.held :])) for levels in coding.values()}
    by_state = [f"state {state}" for state in range(places.held, max(model.sizes))]
    column_labels = distinct_levels.pop() if len(distinct_levels) == 1 else by_state
    yield Section("Fields, by level", places.fields, labels=(list(coding), column_labels))


def _left_out_footer(selector: str, count: int, noun: str) -> str:
    return f"{selector} left out the other {plural(count, noun)}." if count else ""
