"""The one step that brings the content of an older saved file up to date. No other code knows of older files."""

import numpy as np

from ..notes import Topic
from .container import Container, damage_reported

# Before files held topics, a note's opening words stood for its topic. These are the ones that a loaded result uses.
_TOPIC_OF_OPENING = {
    "Few clusters": Topic.FEW_CLUSTERS,
    "Few data": Topic.FEW_DATA,
    "Penalised": Topic.RIDGE,
    "The lasso kept": Topic.LASSO_SELECTION,
    "The rows look serially dependent": Topic.SERIAL_DEPENDENCE,
    "This estimator is inconsistent": Topic.INCONSISTENT_ESTIMATOR,
}
# The entries of a reference distribution that make it the normal one.
_NORMAL_REFERENCE = {"scale": 1.0, "df_above": np.inf, "df_below": np.inf, "shrinkage": 0.0}
_NO_REFERENCE = (
    "This file holds no small-sample reference, so its p-values and intervals are the normal ones. They are too sure "
    "with rare answers, a penalty or few clusters. Fit the table again to allow for those."
)


def upgrade(saved: Container) -> Container:
    """The file's content, with what earlier releases did not save filled in."""
    with damage_reported(saved.path):
        saved = _with_topics(saved)
        if saved.meta["kind"] in ("fit", "contacts"):
            saved = _with_reference(saved)
        if saved.meta["kind"] == "contacts":
            saved = _with_held_out_sequences(saved)
        if saved.meta["kind"] == "hmm":
            saved = _with_shares_of_states(saved)
        return saved


def _with_topics(saved: Container) -> Container:
    """Give each note a topic and a remedy, either of which may be None."""
    notes = saved.meta["notes"]
    defaults = {"topics": [_topic_by_opening(str(note)) for note in notes], "remedies": [None] * len(notes)}
    return saved._replace(meta=defaults | saved.meta)


def _topic_by_opening(note: str) -> Topic | None:
    return next((topic for opening, topic in _TOPIC_OF_OPENING.items() if note.startswith(opening)), None)


def _with_reference(saved: Container) -> Container:
    """Give a covariance that has no small-sample reference the normal one, and its summary a caveat that says so."""
    if "cov" not in saved.arrays or saved.arrays.keys() >= _NORMAL_REFERENCE.keys():
        return saved
    reference = {name: np.full(saved.arrays["theta"].shape, value) for name, value in _NORMAL_REFERENCE.items()}
    settings = saved.meta["settings"] | {"caveats": [_NO_REFERENCE]}
    return saved._replace(meta=saved.meta | {"settings": settings}, arrays=saved.arrays | reference)


def _with_shares_of_states(saved: Container) -> Container:
    """Give NaN as the share of each hidden state of an HMM that was saved without those shares."""
    if "shares" in saved.meta["settings"]:
        return saved
    states = saved.meta["graph"]["hidden"]["h1"]
    initial_probabilities = saved.arrays["theta"][:states]
    settings = saved.meta["settings"] | {"shares": [np.nan] * len(initial_probabilities)}
    return saved._replace(meta=saved.meta | {"settings": settings})


def _with_held_out_sequences(saved: Container) -> Container:
    """Say of a protein's contacts that no sequence was held out, and that the focus's whole sequence is unknown."""
    contacts = {"whole_focus": None} | saved.meta["contacts"]
    arrays = {"held_out": np.zeros_like(saved.arrays["counts"])} | saved.arrays
    return saved._replace(meta=saved.meta | {"contacts": contacts}, arrays=arrays)
