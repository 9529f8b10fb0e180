"""A result's notes. Code finds a note by its topic and never by its words, so the words can change freely."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from typing import Any, Self


class Topic(StrEnum):
    """What a note is about, for the notes that other results pass on or leave out. Saved files hold these values."""

    BLANK_ROWS = auto()
    DROPPED_ROWS = auto()
    EMPTY_CELLS = auto()
    FEW_CLUSTERS = auto()
    FEW_DATA = auto()
    INCONSISTENT_ESTIMATOR = auto()
    LASSO_SELECTION = auto()
    NO_VARIATION = auto()
    PARTIAL_ROWS = auto()
    RARE_ANSWERS_IN_CLUSTERS = auto()
    RIDGE = auto()
    SERIAL_DEPENDENCE = auto()
    UNCHECKED_HESSIAN = auto()


class Note(str):
    """A string with a `topic`. Its text is the `finding` and then the `remedy`, which a procedure may replace.

    >>> note = Note(Topic.FEW_DATA, "There are 5 rows.", "Give more.")
    >>> note, about(["Another remark.", note], Topic.FEW_DATA)
    ('There are 5 rows. Give more.', ['There are 5 rows. Give more.'])
    """

    topic: Topic
    finding: str
    remedy: str

    def __new__(cls, topic: Topic, finding: str, remedy: str = "") -> Self:
        note = super().__new__(cls, f"{finding} {remedy}" if remedy else finding)
        note.topic = topic
        note.finding = finding
        note.remedy = remedy
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return Note, (self.topic, self.finding, self.remedy)


def topic_of(note: str) -> Topic | None:
    """The note's topic. A plain string has none."""
    return note.topic if isinstance(note, Note) else None


def about(notes: Iterable[str], *topics: Topic) -> list[str]:
    """The notes that have one of these topics."""
    return [note for note in notes if topic_of(note) in topics]


def not_about(notes: Iterable[str], *topics: Topic) -> list[str]:
    """The notes that have none of these topics."""
    return [note for note in notes if topic_of(note) not in topics]


def notes_to_save(notes: tuple[str, ...]) -> dict[str, Any]:
    """The entries of a saved file's `meta.json` that hold these notes."""
    return {"notes": notes, "topics": [topic_of(note) for note in notes]}


def saved_notes(meta: Mapping[str, Any]) -> tuple[str, ...]:
    """The notes in a saved file's `meta.json`, with their topics."""
    texts = [str(text) for text in meta["notes"]]
    topics = meta["topics"] if "topics" in meta else [_topic_by_opening(text) for text in texts]
    pairs = zip(topics, texts, strict=True)
    return tuple(Note(Topic(topic), text) if topic in list(Topic) else text for topic, text in pairs)


def _topic_by_opening(text: str) -> Topic | None:
    return next((topic for opening, topic in _OPENINGS.items() if text.startswith(opening)), None)


# A file that holds no topics was saved when these opening words stood for them. Only those that a loaded result uses
# are listed.
_OPENINGS = {
    "Few clusters": Topic.FEW_CLUSTERS,
    "Few data": Topic.FEW_DATA,
    "Penalised": Topic.RIDGE,
    "The lasso kept": Topic.LASSO_SELECTION,
    "The rows look serially dependent": Topic.SERIAL_DEPENDENCE,
    "This estimator is inconsistent": Topic.INCONSISTENT_ESTIMATOR,
}
