"""A result's notes. Code finds a note by its topic and never by its words, so the words can change freely."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from typing import Any, Self

from .keywords import Keyword


class Topic(StrEnum):
    """What a note is about, for the notes that other results pass on or leave out. Saved files hold these values."""

    BLANK_ROWS = auto()
    DROPPED_ROWS = auto()
    EMPTY_CELLS = auto()
    FEW_CLUSTERS = auto()
    FEW_DATA = auto()
    INCONSISTENT_ESTIMATOR = auto()
    LASSO_SELECTION = auto()
    MASK = auto()
    NO_VARIATION = auto()
    PADDING = auto()
    PARTIAL_ROWS = auto()
    RARE_ANSWERS_IN_CLUSTERS = auto()
    RIDGE = auto()
    SERIAL_DEPENDENCE = auto()
    UNCHECKED_HESSIAN = auto()
    UNEQUAL_SHRINKAGE = auto()


class Remedy:
    """What a user can do about a note's finding: a template, and an argument for each `{}` in it.

    A remedy keeps its `Keyword`s apart from its words. A note that the command saved therefore speaks of keywords when
    Python loads it. Users' text goes in the arguments, never in the template.
    """

    def __init__(self, template: str, *arguments: object) -> None:
        self.template = template
        self.arguments = tuple(item if isinstance(item, Keyword) else str(item) for item in arguments)

    def __str__(self) -> str:
        # A template may come from a file, so it gets none of `str.format`'s access to attributes.
        words = self.template.split("{}")
        return "".join(f"{before}{item}" for before, item in zip(words, [*self.arguments, ""], strict=True))


class Note(str):
    """A remark on a result. Its text is the `finding` and then the `remedy`, which a procedure may replace.

    >>> remedy = Remedy("Add a penalty with {}.", Keyword("l2", 1))
    >>> note = Note("There are only 5 rows.", remedy, topic=Topic.FEW_DATA)
    >>> about(["Another remark.", note], Topic.FEW_DATA)
    ['There are only 5 rows. Add a penalty with l2=1.']
    """

    finding: str
    remedy: Remedy | str
    topic: Topic | None

    def __new__(cls, finding: str, remedy: Remedy | str = "", topic: Topic | None = None) -> Self:
        note = super().__new__(cls, " ".join(filter(None, [finding, str(remedy)])))
        note.finding = finding
        note.remedy = remedy
        note.topic = topic
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return Note, (self.finding, self.remedy, self.topic)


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
    return {"notes": notes, "topics": [topic_of(note) for note in notes], "remedies": list(map(_saved_remedy, notes))}


def _saved_remedy(note: str) -> dict[str, Any] | None:
    if not (isinstance(note, Note) and isinstance(note.remedy, Remedy)):
        return None
    arguments = [vars(item) if isinstance(item, Keyword) else item for item in note.remedy.arguments]
    return {"finding": note.finding, "template": note.remedy.template, "arguments": arguments}


def saved_notes(meta: Mapping[str, Any]) -> tuple[str, ...]:
    """The notes in a saved file's `meta.json`, with their topics and remedies."""
    texts = [str(text) for text in meta["notes"]]
    return tuple(_saved_note(*parts) for parts in zip(texts, meta["topics"], meta["remedies"], strict=True))


def _saved_note(text: str, topic: str | None, remedy: Mapping[str, Any] | None) -> Note:
    known_topic = Topic(topic) if topic is not None and topic in list(Topic) else None
    if remedy is None:
        return Note(text, topic=known_topic)
    arguments = [Keyword(**item) if isinstance(item, dict) else item for item in remedy["arguments"]]
    return Note(remedy["finding"], Remedy(remedy["template"], *arguments), known_topic)
