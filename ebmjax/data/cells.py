"""What a cell means: missing, a number, a yes or no, or plain text."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from ..errors import printable

Level = bool | int | float | str  # the value of a cell that is not missing

# A column with more levels than this is far more likely to be a measurement than a category.
MOST_LEVELS = 64
BLANK = "(blank)"  # the label of a box that was not ticked

_MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "?", ".", "null", "(null)", "<na>", "\\n", "sysmis", "$sysmis"}
_MISSING_MARK = re.compile(
    r"""
      \#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0]+[!?]    # a spreadsheet's error in any language, such as #NULL! or #WERT!
    | \#(?i:n/?[abdv]|n/a\ n/a|н/д)            # a spreadsheet's "not available"
    | Err:\d{3}                                # LibreOffice's errors
    | \.[A-Za-z_]                              # Stata's and SAS's kinds of missing
    | -?1\.\#(IND|QNAN)                        # NaN from Microsoft's C library
    """,
    re.VERBOSE,
)
_GUARDED = ("'=", "'+", "'-", "'@")  # as `errors.inert` and spreadsheets write text that looks like a formula
# Terminal colours, HTML, Markdown's bold and a closing full stop.
_FORMATTING = re.compile(r"\\x1b\[[\d;]*m|</?[a-z]+ ?/?>|&nbsp;|^\*\*|\*\*$|\.$")
_MEANINGS = {"no": 0, "n": 0, "false": 0, "yes": 1, "y": 1, "true": 1}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，＋－−", "0123456789.,+--")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WITH_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark} '’]\d{{3}})+([.,]\d+)?") for mark in ",."}
_WITH_MARK = re.compile(r"\s*[+−-]?([\d., ]*)([.,])(\d+)([eE]\S+)?\s*")
_MOST_DIGITS = 400  # No float needs more, and Python refuses to read an integer of thousands of digits.

# The kinds of level, in the order of their states.
_NUMERIC = 0
_YES_OR_NO = 1
_TEXT = 2


def tidy(text: str) -> str:
    """The text without what a spreadsheet does not show: outer spaces, invisible characters and a guarding quote."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE)).replace("\xa0", " ").replace("\u202f", " ")
    text = text.strip()
    return text[1:] if text.startswith(_GUARDED) else text


def text_of(cell: Any) -> str:
    """Any cell as tidy text. Bytes are read as UTF-8."""
    return tidy(cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell))


def spelling(label: Level) -> str:
    """A text that is equal for labels that differ only in case, spacing, formatting or escaped control characters."""
    text = unicodedata.normalize("NFKC", printable(tidy(str(label)))).casefold()
    return " ".join(_FORMATTING.sub("", text).split()) or text


def parse(cell: Any, decimal: str | None = ".") -> Level | None:
    """The value of a cell, or None if it is missing.

    `decimal` is the column's decimal mark. Where that is unknown (None), a number such as 1,234 stays text.
    """
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, int | np.integer):
        return int(cell)
    if isinstance(cell, Real):
        return _parse_float(float(cell))
    if cell is None:
        return None
    text = text_of(cell)
    if text.casefold() in _MISSING or _MISSING_MARK.fullmatch(text):
        return None
    digits = text if text.isascii() else text.translate(_FULL_WIDTH)
    if decimal is not None:
        thousands = "," if decimal == "." else "."
        if _WITH_THOUSANDS[thousands].fullmatch(digits):
            digits = re.sub(f"[{thousands} '’]", "", digits)
        digits = digits.replace(decimal, ".")
    elif "." in digits:
        return text
    if len(digits) > _MOST_DIGITS or not _NUMBER.fullmatch(digits):
        return text
    return int(digits) if digits.lstrip("+-").isdigit() else _parse_float(float(digits))


def _parse_float(number: float) -> Level | None:
    """A whole number as an integer, NaN as missing, and an infinity as text, since JSON cannot hold one."""
    if math.isnan(number):
        return None
    if math.isinf(number):
        return str(number)
    return int(number) if number.is_integer() else number


def decimal_mark(cells: Iterable[Any], delimiter: str | None) -> str | None:
    """The decimal mark of a column of text, or None if its cells could be read either way."""
    ambiguous = set()  # the marks of cells such as 1,234, which may be decimal marks or thousands separators
    for cell in cells:
        if isinstance(cell, str) and (match := _WITH_MARK.fullmatch(cell)):
            whole, mark, fraction, exponent = match.groups()
            if mark in whole:  # Only a thousands separator can occur twice.
                return "," if mark == "." else "."
            if len(fraction) != 3 or exponent or not re.fullmatch(r"[1-9]\d{0,2}", whole):
                return mark
            ambiguous.add(mark)
    # Semicolons between cells are the custom of countries that write a decimal comma.
    is_unclear = ("," in ambiguous and delimiter != ",") or (ambiguous and delimiter == ";")
    return None if is_unclear else "."


def meaning(value: Level) -> int | None:
    """0 for a value that means no, 1 for one that means yes, and None for any other, including a number."""
    if isinstance(value, bool):
        return int(value)
    return _MEANINGS.get(value.casefold()) if isinstance(value, str) else None


@lru_cache(4096, typed=True)
def key(value: Level) -> tuple[int, Any]:
    """A key that is equal for values of one level, and that sorts numbers first, then no and yes, and then text."""
    no_or_yes = meaning(value)
    if no_or_yes is not None:
        return _YES_OR_NO, no_or_yes
    if isinstance(value, str):
        return _TEXT, (value.casefold(), value)
    return _NUMERIC, value


def is_number(value: Level) -> bool:
    """True for an integer or a float. A boolean is a yes or a no, and not a number."""
    return key(value)[0] == _NUMERIC


def is_text(value: Level) -> bool:
    """True for a string that means neither yes nor no."""
    return key(value)[0] == _TEXT
