"""The parts of a large network's summary."""

from collections.abc import Iterator

import numpy as np

from ..data import Coding
from ..errors import plural
from ..models import Model
from .estimates import Section

LONG = 100  # parameters, from which a summary has sections


def network_sections(
    model: Model, coding: Coding, theta: np.ndarray, left_out: np.ndarray, selector: str = "The lasso"
) -> Iterator[Section]:
    """The edges from the strongest down, any other terms, and then the fields. The `selector` left terms out."""
    places = model.definition.places
    if places is None or model.size < LONG or places.tied_couplings or places.tied_fields:
        return
    tables = places.edges.reshape(len(places.pairs), places.edges.shape[1] ** 2)
    kept = tables[~left_out[tables[:, 0]]]
    kept = kept[np.argsort(-np.sum(theta[kept] ** 2 * (kept >= 0), axis=1), kind="stable")]
    dropped = f"{selector} left out the other {plural(len(tables) - len(kept), 'edge')}."
    yield Section("Edges, from the strongest down", kept.ravel(), dropped * (len(kept) < len(tables)))

    others = np.arange(model.definition.layout.groups()["couplings"].stop, model.size)
    if others.size:
        dropped = f"{selector} left out the other {plural(left_out[others].sum(), 'parameter')}."
        title = "Covariates" if model.conditional else "Other terms"
        yield Section(title, others[~left_out[others]], dropped * bool(left_out[others].any()))

    fields = places.fields
    if fields.shape[1] == 1:
        yield Section("Fields", fields.ravel())
        return
    levels = {tuple(map(str, own[places.held :])) for own in coding.values()}
    by_state = [f"state {state}" for state in range(places.held, max(model.sizes))]
    yield Section("Fields, by level", fields, labels=(list(coding), levels.pop() if len(levels) == 1 else by_state))
