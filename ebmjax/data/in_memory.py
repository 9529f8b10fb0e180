"""Makes a sheet from an array, a list of rows, a DataFrame or a mapping of columns."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import InputError, listing
from .columns import Column, Sheet, name_columns
from .transposing import transposed

_NUMERIC_KINDS = "biuf"


def column_of(cells: Any) -> Column:
    """An unnamed column, from a list, an array or a pandas Series."""
    if hasattr(cells, "factorize"):
        if hasattr(cells, "cat"):
            return _from_categorical(cells.cat)
        if not isinstance(cells.dtype, np.dtype) or cells.dtype.kind not in _NUMERIC_KINDS:
            cells = cells.astype(object).where(cells.notna(), None)
    array = _as_array(cells)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    if array.ndim != 1:
        raise InputError(f"A column must hold one value per row, but one has shape {array.shape}.")
    if array.dtype.kind in _NUMERIC_KINDS and array.size:
        return _from_numbers(array)
    listed = [None if cell is np.ma.masked else cell for cell in array.tolist()]
    try:
        code_of = {cell: code for code, cell in enumerate(dict.fromkeys(listed))}
    except TypeError:
        raise InputError("A cell holds a list or the like. Each cell must be one number or label.") from None
    return Column.of("", code_of, np.fromiter(map(code_of.__getitem__, listed), np.int32, len(listed)))


def _as_array(data: Any) -> np.ndarray:
    """The data as an array. A list's cells keep their own types, where NumPy would turn 1 and "a" both into text."""
    if not isinstance(data, list | tuple):
        return np.asanyarray(data)
    # NumPy would drop the masks of a list's items, and show what they hide.
    return np.asanyarray([item.tolist() if isinstance(item, np.ma.MaskedArray) else item for item in data], object)


def _from_categorical(categorical: Any) -> Column:
    # pandas sorts the categories unless it is told otherwise, so a sorted order declares nothing.
    declared = bool(categorical.ordered) or not categorical.categories.is_monotonic_increasing
    return replace(Column.of("", list(categorical.categories), categorical.codes.to_numpy()), declared=declared)


def _from_numbers(array: np.ndarray) -> Column:
    # `np.unique` sorts, which is slow, and most columns hold only two numbers.
    low = array.min()
    high = array.max()
    if low < high:
        is_high = array == high
        if np.all(is_high | (array == low)):
            return Column.of("", [low, high], is_high.view(np.int8))
    return Column.of("", *np.unique(array, return_inverse=True))


def from_memory(data: Any) -> Sheet:
    """A sheet from a DataFrame, a Series, a mapping of columns, or anything that NumPy reads as rows."""
    pandas = sys.modules.get("pandas")  # If pandas has not been imported, the data cannot be of its types.
    if pandas and isinstance(data, pandas.Series):
        data = data.to_frame()
    if pandas and isinstance(data, pandas.DataFrame):
        is_unnamed = data.columns.equals(pandas.RangeIndex(data.shape[1]))
        named = name_columns([column_of(series) for _, series in data.items()], None if is_unnamed else data.columns)
        return Sheet(named, lambda row: f"row {data.index[row]}", index=data.index)

    index = None
    if isinstance(data, Mapping):
        names = list(data)
        cells = list(data.values())
        index = _shared_index(cells)
    else:
        names = _field_names(data)
        cells = [data[name] for name in names] if names else list(_columns_of(data))
    columns = [column_of(column_cells) for column_cells in cells]
    lengths = [len(column.codes) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"The columns differ in length: {listing(lengths)}.")
    return Sheet(name_columns(columns, names or None), "row {}".format, index=index)


def _field_names(data: Any) -> list[Any]:
    """The column names of a structured array, or of another library's data frame. Other data have none."""
    return list(getattr(data, "columns", None) or getattr(getattr(data, "dtype", None), "names", None) or ())


def _shared_index(columns: list[Any]) -> Any:
    """The row labels of the columns that are pandas Series, which must agree, or None if there is no Series."""
    indexes = [column.index for column in columns if hasattr(column, "iloc")]
    if not all(indexes[0].equals(index) for index in indexes):
        raise InputError("The columns are Series with different row labels. Make them one DataFrame, to align them.")
    return indexes[0] if indexes else None


def _columns_of(data: Any) -> np.ndarray:
    """The columns, [D, N], of a dense or sparse array or of a list of rows. A vector is one column."""
    if hasattr(data, "toarray"):
        data = data.toarray()
    if isinstance(data, np.matrix):  # `todense` returns one, and each of its rows would keep two axes.
        data = np.asarray(data)
    if isinstance(data, list | tuple) and data and all(isinstance(row, list | tuple | np.ndarray) for row in data):
        for i, row in enumerate(data):
            if len(row) != len(data[0]):
                raise InputError(f"The table is ragged: row {i} has {len(row)} cells, but row 0 has {len(data[0])}.")
    array = _as_array(data)
    if array.ndim not in (1, 2):
        advice = " Make each image or the like one row: x.reshape(len(x), -1)." if array.ndim > 2 else ""
        raise InputError(
            "A table must be a file, a DataFrame or an array of rows by columns, but this is a "
            f"{type(data).__name__} of shape {array.shape}.{advice}"
        )
    return transposed(array[:, None] if array.ndim == 1 else array)
