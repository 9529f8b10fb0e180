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

Level = bool | int | float | str

BLANK = "(blank)"  # the label of a box that was not ticked

_MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "?", ".", "null", "(null)", "<na>", "\\n", "sysmis", "$sysmis"}
_MISSING_MARK = re.compile(
    r"""
      \#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0]+[!?]    # a spreadsheet's error in any language, such as #NULL! or #WERT!
    | \#(?i:n/?[abdv]|n/a\ n/a|н/д)            # and its "not available"
    | Err:\d{3}                                # LibreOffice's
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
_WIDE = str.maketrans("０１２３４５６７８９．，＋－−", "0123456789.,+--")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark} '’]\d{{3}})+([.,]\d+)?") for mark in ",."}


def tidy(text: str) -> str:
    """Without the differences that a reader of a spreadsheet cannot see."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE)).replace("\xa0", " ").replace("\u202f", " ")
    text = text.strip()
    return text[1:] if text.startswith(_GUARDED) else text


def text_of(cell: Any) -> str:
    return tidy(cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell))


def spelling(label: Level) -> str:
    """Equal for labels that differ only in case, spacing or formatting, or in how we write control characters."""
    text = unicodedata.normalize("NFKC", printable(tidy(str(label)))).casefold()
    return " ".join(_FORMATTING.sub("", text).split()) or text


def parse(cell: Any, decimal: str | None = ".") -> Level | None:
    """The value of a cell, or None if it is missing.

    `decimal` is the column's decimal mark. Where that is unknown, a number such as 1,234 stays text.
    """
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, int | np.integer):
        return int(cell)
    if isinstance(cell, Real):
        number = float(cell)
        return None if math.isnan(number) else int(number) if number.is_integer() else _finite(number)
    if cell is None:
        return None
    text = text_of(cell)
    if text.casefold() in _MISSING or _MISSING_MARK.fullmatch(text):
        return None
    digits = text if text.isascii() else text.translate(_WIDE)
    if decimal is not None:
        thousands = "," if decimal == "." else "."
        if _GROUPED[thousands].fullmatch(digits):
            digits = re.sub(f"[{thousands} '’]", "", digits)
        digits = digits.replace(decimal, ".")
    elif "." in digits:
        return text
    if len(digits) > 400 or not _NUMBER.fullmatch(digits):
        return text
    return int(digits) if digits.lstrip("+-").isdigit() else parse(float(digits))


def _finite(number: float) -> Level:
    return number if math.isfinite(number) else str(number)


def decimal_mark(cells: Iterable[Any], delimiter: str | None) -> str | None:
    """The decimal mark of a column of text, or None if its cells could be read either way."""
    unclear = set()
    for cell in cells:
        if isinstance(cell, str) and (found := re.fullmatch(r"\s*[+−-]?([\d., ]*)([.,])(\d+)([eE]\S+)?\s*", cell)):
            whole, mark, fraction, exponent = found.groups()
            if mark in whole:
                return "," if mark == "." else "."
            if len(fraction) != 3 or exponent or not re.fullmatch(r"[1-9]\d{0,2}", whole):
                return mark
            unclear.add(mark)
    return None if ("," in unclear and delimiter != ",") or (unclear and delimiter == ";") else "."


def meaning(value: Level) -> int | None:
    """0 for a word that means no, 1 for one that means yes."""
    return (
        int(value) if isinstance(value, bool) else _MEANINGS.get(value.casefold()) if isinstance(value, str) else None
    )


@lru_cache(4096, typed=True)
def key(value: Level) -> tuple[int, Any]:
    """Equal for cells of the same level, and sorted in the order of states: numbers, then no and yes, then text."""
    if (sense := meaning(value)) is not None:
        return 1, sense
    return (2, (value.casefold(), value)) if isinstance(value, str) else (0, value)
