"""Reads the rows of an xlsx worksheet as records."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ..errors import InputError, unknown
from ..keywords import Keyword
from ..notes import Note, Remedy
from .content import check_size
from .delimited import Record

ZIP_SIGNATURE = b"PK\x03\x04"  # An xlsx workbook is a zip file.

_Rows = list[tuple[Any, ...]]


def read_workbook(content: bytes, sheet: str | None, notes: list[str]) -> Iterator[Record]:
    """The rows of the named worksheet, or else of the first that holds a table."""
    try:
        worksheets = _read_worksheets(content, sheet, formulas=False)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and the XML parser.
        raise InputError(
            f"This zip file is not a whole xlsx workbook ({error}). Unpack it, or save it again."
        ) from None
    if sheet is None:
        sheet = _main_worksheet(worksheets, notes)
    if sheet not in worksheets:
        raise unknown("worksheet", sheet, worksheets)
    rows = worksheets[sheet]
    if any(None in row for row in rows):
        _check_calculated(rows, _read_worksheets(content, sheet, formulas=True)[sheet])
    width = max(map(len, rows), default=0)
    for number, row in enumerate(rows, 1):
        cells = ["" if cell is None else str(cell) for cell in row]
        yield number, cells + [""] * (width - len(cells))


def _read_worksheets(content: bytes, wanted: str | None, formulas: bool) -> dict[str, _Rows]:
    """By name, the rows of the visible worksheets and of the `wanted` one. A cell is its formula or its saved value."""
    import openpyxl

    # openpyxl warns of styles and other things that hold no data. `catch_warnings` is not safe among threads.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=not formulas)
    rows = {}
    for worksheet in workbook.worksheets:
        worksheet.reset_dimensions()  # Some programs record a wrong size.
        if worksheet.sheet_state == "visible" or worksheet.title == wanted:
            rows[worksheet.title] = [tuple(row) for row in worksheet.iter_rows(values_only=True)]
    return rows


def _main_worksheet(worksheets: dict[str, _Rows], notes: list[str]) -> str:
    """The name of the first worksheet with at least a tenth as many cells as the fullest, which a cover page lacks."""
    cells = {name: sum(cell is not None for cell in chain(*rows)) for name, rows in worksheets.items()}
    chosen = next((name for name, count in cells.items() if 10 * count >= max(cells.values())), "")
    if sum(count > 0 for count in cells.values()) > 1:
        remedy = Remedy("choose another with {}.", Keyword("sheet", function="read_table"))
        notes.append(Note(f"Read the worksheet {chosen!r};", remedy))
    return chosen


def _check_calculated(values: _Rows, formulas: _Rows) -> None:
    """Refuse a worksheet whose formulas all lack a value. Some may rightly give a blank, but not all."""
    cells = zip(chain(*values), chain(*formulas), strict=True)
    results = [value for value, formula in cells if isinstance(formula, str) and formula.startswith("=")]
    if results and all(value is None for value in results):
        raise InputError("The worksheet's formulas have no saved values. Open it in a spreadsheet and save it.")
