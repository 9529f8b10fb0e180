"""Interprets a column's labels: which of two means no, which mean no answer, and which are misspellings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from ..errors import listing
from ..keywords import Keyword
from ..notes import Note, Remedy
from .cells import BLANK, Level, is_number, key, meaning, spelling

# Wordings of no and yes, which order a column that has just those two labels. They never merge two labels into one.
_OPPOSITES = {
    ("absent", "present"),
    ("off", "on"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("-", "+"),
    ("f", "t"),
    ("fail", "pass"),
    ("failure", "success"),
    ("wrong", "right"),
    ("wrong", "correct"),
    ("nein", "ja"),
    ("nee", "ja"),
    ("nej", "ja"),
    ("nei", "ja"),
    ("non", "oui"),
    ("não", "sim"),
    ("nie", "tak"),
    ("нет", "да"),
    ("いいえ", "はい"),
    ("否", "是"),
    ("falsch", "wahr"),
    ("faux", "vrai"),
    ("falso", "verdadero"),
    ("falso", "verdadeiro"),
    ("falso", "vero"),
}
_NEGATION = re.compile(r"(un|in|dis|non?|not|never|did not|do not|does not)[ _-]?")
_NEGATIVE_WORDS = {"no", "false", "none", "never", "not selected", "not checked", "unchecked", "unselected"}

# Numbers that questionnaires and statistics packages put in place of an answer: −1 to −9, 9, 99, −999, 98, 777…
MISSING_CODE = re.compile(r"-[1-9]|9|-?(9+[6-9]|66+|77+|88+)")
# Labels that put no answer on a scale, when they are the whole label.
_NO_ANSWER = re.compile(
    r"""
      refus(ed|al) | (refused?|declined?|prefer\ not)\ to\ (answer|say|state|respond)
    | (i\ )?(do|did|does)(n.?t|\ not)\ (know|answer|apply) | (can.?t|cannot)\ (say|choose)
    | no\ (answer|response|opinion) | not\ (applicable|answered|ascertained|asked|stated|in\ universe)
    | inapplicable | (valid|legitimate)\ skip | skipped(\ on\ web)? | missing
    | dk | na | nap | iap | inap | niu
    """,
    re.VERBOSE,
)
# Words which suggest, but do not prove, that a longer label means no answer.
LIKE_NO_ANSWER = re.compile(
    r"(?i)\b(refus(ed|al)|declined( to|$)|(do|did|does)(n.?t| not) (know|answer|apply)|(can.?t|cannot) (say|choose)"
    r"|no (answer|response)|not (applicable|answered|asked|stated)|inapplicable|prefer not|skipped$|missing$|dk$)"
)
# What codebooks put around a label: its own code, as in "-9. Refused", and a remark such as "(volunteered)".
_CODE_PREFIX = re.compile(r"^[(\[]?-?\d+[.:)\]]\s*(?=[^\W\d])")
_REMARK = re.compile(r"\(.*?\)|\[.*?\]")
# "Does not apply" is the low end of a scale that goes on to "Applies fully", and so is "Don't know" before "Know well".
_HIGHER_STEPS = {"appl": r"\b(applies|applied|(?<!not )applicable)\b", "know": r"^(i )?know\b"}
_MISSING_WORDS = {"missing", "<missing>", "(missing)", "--", "---", "–", "—"}


def means_no_answer(label: Level, scale: Iterable[Level]) -> bool:
    """True if a label says that no answer was given. `scale` has all the labels of its column.

    >>> [means_no_answer(label, []) for label in ("-9. Refused", "Don't know/Not sure", "Neutral/No opinion")]
    [True, True, False]
    """
    if not isinstance(label, str):
        return False
    text = _CODE_PREFIX.sub("", spelling(label)).replace("n/a", "na")
    text = _REMARK.sub("", text).strip() or text.strip("()[]")
    # Alone, "Not sure" is often the middle of a scale.
    parts = {part.strip() for part in re.split(r"[/,;]| or ", text)} - {"not sure", "unsure"}
    if not parts or not all(map(_NO_ANSWER.fullmatch, parts)):
        return False
    higher_steps = [pattern for stem, pattern in _HIGHER_STEPS.items() if stem in text]
    return not any(re.search(pattern, spelling(other)) for pattern in higher_steps for other in scale)


def means_undecided(label: Level) -> bool:
    """True if a label, such as "No opinion", could be the middle of a scale."""
    return bool(re.search(r"opinion|know|\bdk\b|(can.?t|cannot) (say|choose)", spelling(label)))


def _is_no_to(no: Level, yes: Level) -> bool:
    """True if the first of two labels is known to mean no, and the second yes."""
    first = _CODE_PREFIX.sub("", spelling(no))
    second = _CODE_PREFIX.sub("", spelling(yes))
    if (first, second) in _OPPOSITES or first in _NEGATIVE_WORDS or second in ("yes", "true"):
        return True
    if re.match(r"(\d+\W+)?no\b", first) and re.match(r"(\d+\W+)?yes\b", second):  # as in "2 No" or "Yes, I have"
        return True
    is_negation = first.endswith(second) and _NEGATION.fullmatch(first.removesuffix(second))
    return bool(is_negation) or (meaning(no) == 0 and meaning(yes) == 1)


def _are_two_words(levels: Sequence[Level]) -> bool:
    return len(levels) == 2 and BLANK not in levels and all(isinstance(label, str) for label in levels)


def in_order(labels: Iterable[Level]) -> list[Level]:
    """The labels in the order of their states, where the user has declared none. Of two words, "no" comes first."""
    levels = sorted(labels, key=lambda label: (label != BLANK, key(label)))
    if not _are_two_words(levels):
        return levels
    if is_alphabetical(levels):
        return sorted(levels, key=spelling)
    return levels if _is_no_to(*levels) else levels[::-1]


def is_alphabetical(levels: Sequence[Level]) -> bool:
    """True for two words whose order only the alphabet can settle."""
    return _are_two_words(levels) and not _is_no_to(levels[0], levels[1]) and not _is_no_to(levels[1], levels[0])


def alphabetical_note(levels: dict[str, list[Level]]) -> list[str]:
    """A note on the columns whose two labels have no known order."""
    names = [name for name, labels in levels.items() if is_alphabetical(labels)]
    if not names:
        return []
    finding = (
        f"The order of the labels of {listing(map(repr, names))} is alphabetical, and it sets the signs of their "
        "parameters."
    )
    reversed_levels = Keyword("levels", {names[0]: levels[names[0]][::-1]})
    return [Note(finding, Remedy("For another order, use {}.", reversed_levels))]


def yes_first_note(levels: dict[str, list[Level]]) -> list[str]:
    """A note on the categoricals that put yes before no, as pandas makes them from a Stata file with 1 for yes."""
    names = [name for name, labels in levels.items() if list(map(meaning, labels)) == [1, 0]]
    if not names:
        return []
    finding = (
        f"The categories of {listing(map(repr, names))} put yes before no, which reverses the signs of their "
        "parameters."
    )
    reversed_levels = Keyword("levels", {names[0]: levels[names[0]][::-1]})
    return [Note(finding, Remedy("For the usual order, use {}.", reversed_levels))]


def na_hint(*values: Level) -> Keyword:
    """The keyword that makes these values missing in all the variables."""
    return Keyword("na", values[0] if len(values) == 1 else list(values))


def missing_codes(levels: Iterable[Level]) -> list[Level]:
    """The levels that look like marks of a missing answer: the usual codes, where they stand apart from the others."""
    levels = list(levels)
    numbers = sorted(key(level)[1] for level in levels if is_number(level))
    # Among numbers a dash marks a missing answer, but among letters it is an alignment's gap.
    marks = _MISSING_WORDS | {"-"} if len(numbers) > 1 else _MISSING_WORDS
    words = [level for level in levels if isinstance(level, str) and level.casefold() in marks]
    codes = [n for n in numbers if MISSING_CODE.fullmatch(str(n)) or (n in (7, 8) and 9 in numbers)]
    answers = [n for n in numbers if n not in codes]
    if not answers:
        has_answers_in_words = len(numbers) + len(words) < len(levels)
        return [*codes, *words] if has_answers_in_words else []
    if len(answers) == 1:  # Beside a lone 1, a −1 is the other spin.
        codes = [code for code in codes if abs(code) >= 9 or code != -answers[0]]
    # A code that is no further from the answers than they are from each other continues their scale.
    step = max((upper - lower for lower, upper in pairwise(answers)), default=1)
    low = answers[0]
    high = answers[-1]
    for code in sorted(codes, key=lambda code: abs(code - answers[0])):
        if low - step <= code <= high + step:
            low = min(low, code)
            high = max(high, code)
    return [*(code for code in codes if not low <= code <= high), *words]


def _spelled_alike(levels: Iterable[Level]) -> list[list[Level]]:
    """The groups of labels that differ only in letter case, spacing or formatting."""
    groups = defaultdict(list)
    for level in levels:
        groups[spelling(level)].append(level)
    return [group for group in groups.values() if len(group) > 1]


def merging_hint(name: str, levels: Sequence[Level]) -> Note | None:
    """A note on how to read a column's labels that are spelled alike as one, or None if there are none."""
    groups = _spelled_alike(levels)
    if not groups:
        return None
    repeats = {label for group in groups for label in group[1:]}
    merged_levels = Keyword("levels", {name: [label for label in levels if label not in repeats]})
    return Note(
        f"In {name!r}, the labels {listing(map(repr, groups[0]))} differ only in letter case or formatting.",
        Remedy("If they are one answer, use {}.", merged_levels),
    )
