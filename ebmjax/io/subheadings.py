"""Recognises the lines that survey tools write between the columns' names and the first respondent."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from ..data.cells import is_number, key, parse, tidy
from ..data.identifiers import ID_NAME

_MOST_SUBHEADINGS = 3
_FEWEST_ROWS = 10  # In a smaller table, a label that occurs once is no surprise.
_QUALTRICS_MARK = '{"ImportId"'
_SURVEYMONKEY_MARKS = ("Response", "Open-Ended Response")


class _Clue(Enum):
    """What one cell says about its line."""

    NOTHING = auto()
    ANSWER = auto()  # a number, or a label that the rows below have too
    HEADING = auto()  # text that does not belong among the column's answers
    SURVEYMONKEY_MARK = auto()  # a word that SurveyMonkey writes under a question
    NO_IDENTIFIER = auto()  # a blank where every row below has its own value
    TICKED = auto()  # the one label of a checkbox column, which is also what such a column is headed with
    NOT_TICKED = auto()  # a blank in a checkbox column


def count_subheadings(names: Sequence[str], lines: Sequence[Sequence[str]]) -> int:
    """How many of the lines under the `names` are more rows of the header."""
    for number, cells in enumerate(lines[:_MOST_SUBHEADINGS], 1):
        if any(cell.startswith(_QUALTRICS_MARK) for cell in cells):
            return number
    count = 0
    while count < min(_MOST_SUBHEADINGS, len(lines) - 2) and _is_subheading(names, lines, count):
        count += 1
    return count


def _is_subheading(names: Sequence[str], lines: Sequence[Sequence[str]], place: int) -> bool:
    """True if `lines[place]` is a row of headings, judged by comparing each cell with the cells under it."""
    cells = lines[place]
    following = [line for line in lines[place + 1 :] if len(line) >= len(cells)]
    if len(following) < 2:
        return False
    # The next lines may be headings too, so they do not show what a column's answers are like.
    unsure = min(_MOST_SUBHEADINGS - place - 1, len(following) // 3)
    clues = []
    for cell, column in zip(cells, zip(*following, strict=False), strict=False):
        clues.append(_clue(cell, column[:unsure], column[unsure:]))
        if clues[-1] is _Clue.ANSWER:
            return False
    tally = Counter(clues)
    if tally[_Clue.SURVEYMONKEY_MARK]:
        return True
    # Outside a survey's export, either of two full rows of headings could be the names, and the user is asked.
    is_survey = tally[_Clue.TICKED] > 0 or any(ID_NAME.fullmatch(tidy(name)) for name in names)
    if is_survey and tally[_Clue.HEADING] >= 2:
        return True
    boxes_headed = tally[_Clue.TICKED] > 0 and not tally[_Clue.NOT_TICKED]
    box_unnamed = any(clue is _Clue.TICKED and not name.strip() for name, clue in zip(names, clues, strict=False))
    hints = [tally[_Clue.HEADING] > 0, tally[_Clue.NO_IDENTIFIER] > 0, boxes_headed, box_unnamed]
    return sum(hints) >= 2


def _clue(cell: str, next_cells: Sequence[str], column: Sequence[str]) -> _Clue:
    """What a cell suggests, given the `next_cells` under it, which may be headings, and the answers under those."""
    value = parse(cell)
    values = [answer for answer in map(parse, column) if answer is not None]
    answers = Counter(map(key, values))
    is_checkbox = len(answers) == 1 and answers.total() < len(column)
    if value is None:
        if is_checkbox:
            return _Clue.NOT_TICKED
        return _Clue.NO_IDENTIFIER if len(answers) == len(column) > 3 else _Clue.NOTHING
    if not isinstance(value, str):
        return _Clue.ANSWER
    if key(value) in answers or cell in next_cells:
        return _Clue.TICKED if is_checkbox else _Clue.ANSWER
    if value in _SURVEYMONKEY_MARKS:
        return _Clue.SURVEYMONKEY_MARK
    is_numeric = all(map(is_number, values))
    all_labels_recur = len(column) >= _FEWEST_ROWS and 1 not in answers.values()
    return _Clue.HEADING if answers and (is_numeric or all_labels_recur) else _Clue.NOTHING
