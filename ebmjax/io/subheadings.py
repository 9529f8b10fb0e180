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


class _Sign(Enum):
    """What one cell says about its line."""

    NOTHING = auto()
    ANSWER = auto()  # a number, or a label that the rows below have too
    HEADING = auto()  # text that does not belong among the column's answers
    TOOLS_MARK = auto()  # a word that SurveyMonkey writes under a question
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
    signs = []
    for cell, column in zip(cells, zip(*following, strict=False), strict=False):
        signs.append(_sign(cell, column[:unsure], column[unsure:]))
        if signs[-1] is _Sign.ANSWER:
            return False
    tally = Counter(signs)
    if tally[_Sign.TOOLS_MARK]:
        return True
    # Outside a survey's export, either of two full rows of headings could be the names, and the user is asked.
    is_survey = tally[_Sign.TICKED] > 0 or any(ID_NAME.fullmatch(tidy(name)) for name in names)
    if is_survey and tally[_Sign.HEADING] >= 2:
        return True
    boxes_headed = tally[_Sign.TICKED] > 0 and not tally[_Sign.NOT_TICKED]
    box_unnamed = any(sign is _Sign.TICKED and not name.strip() for name, sign in zip(names, signs, strict=False))
    hints = [tally[_Sign.HEADING] > 0, tally[_Sign.NO_IDENTIFIER] > 0, boxes_headed, box_unnamed]
    return sum(hints) >= 2


def _sign(cell: str, next_cells: Sequence[str], column: Sequence[str]) -> _Sign:
    """What a cell suggests, given the `next_cells` under it, which may be headings, and the answers under those."""
    value = parse(cell)
    values = [answer for answer in map(parse, column) if answer is not None]
    answers = Counter(map(key, values))
    is_checkbox = len(answers) == 1 and answers.total() < len(column)
    if value is None:
        if is_checkbox:
            return _Sign.NOT_TICKED
        return _Sign.NO_IDENTIFIER if len(answers) == len(column) > 3 else _Sign.NOTHING
    if not isinstance(value, str):
        return _Sign.ANSWER
    if key(value) in answers or cell in next_cells:
        return _Sign.TICKED if is_checkbox else _Sign.ANSWER
    if value in _SURVEYMONKEY_MARKS:
        return _Sign.TOOLS_MARK
    is_numeric = all(map(is_number, values))
    all_labels_recur = len(column) >= _FEWEST_ROWS and 1 not in answers.values()
    return _Sign.HEADING if answers and (is_numeric or all_labels_recur) else _Sign.NOTHING
