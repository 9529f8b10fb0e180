"""An xlsx workbook to records."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ..errors import InputError, unknown
from .content import check_size
from .records import Record


def read_workbook(content: bytes, sheet: str | None, notes: list[str]) -> Iterator[Record]:
    """The rows of this worksheet, or else of the first that holds a table."""
    import openpyxl

    # It warns of styles and other things that hold no data. `catch_warnings` is not safe among threads.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")

    def read(values: bool) -> dict[str, list[tuple[Any, ...]]]:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)
        for page in book.worksheets:
            page.reset_dimensions()  # some programs record a wrong size
        visible = [page for page in book.worksheets if page.sheet_state == "visible" or page.title == sheet]
        return {page.title: [tuple(row) for row in page.iter_rows(values_only=True)] for page in visible}

    try:
        pages = read(values=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and the XML parser
        raise InputError(
            f"This zip file is not a whole xlsx workbook ({error}). Unpack it, or save it again."
        ) from None
    if sheet is None:
        filled = {name: sum(cell is not None for row in rows for cell in row) for name, rows in pages.items()}
        sheet = next((name for name, size in filled.items() if 10 * size >= max(filled.values())), "")
        if sum(map(bool, filled.values())) > 1:
            notes.append(f"Read the worksheet {sheet!r}; choose another with --sheet (read_table's sheet=).")
    if sheet not in pages:
        raise unknown("worksheet", sheet, pages)
    rows = pages[sheet]
    if any(None in row for row in rows):
        cells = zip(chain(*rows), chain(*read(values=False)[sheet]), strict=True)
        results = [value for value, written in cells if isinstance(written, str) and written.startswith("=")]
        # A formula may rightly give a blank, but a workbook that was never calculated gives nothing else.
        if results and all(value is None for value in results):
            raise InputError("The worksheet's formulas have no saved values. Open it in a spreadsheet and save it.")
    width = max(map(len, rows), default=0)
    for number, row in enumerate(rows, 1):
        yield number, ["" if cell is None else str(cell) for cell in (*row, *[None] * (width - len(row)))]
