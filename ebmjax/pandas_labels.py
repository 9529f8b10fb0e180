"""A pandas Series or DataFrame is read by its labels, or refused. Only the default labels 0, 1, 2… go by position."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import zip_longest
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .errors import InputError, listing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The names of the arguments that hold states, that hold covariates, and that have an entry for each row.
_STATES = ("x", "clamp", "clamped", "init")
_COVARIATES = ("y", "population_y")
_PER_ROW = ("x", "y", "clamp", "init", "counts", "weights")

_BY_POSITION = "pass its .to_numpy() to go by position"


def is_pandas(value: Any) -> bool:
    """Whether the value is a Series or a DataFrame. This does not import pandas, which is slow."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def has_labels(axis: Any) -> bool:
    """Whether a pandas index is anything but 0, 1, 2… in order."""
    return list(axis) != list(range(len(axis)))


def _last_labels(values: Any) -> list[str]:
    """The labels of a Series, or the columns of a DataFrame, as text."""
    return [str(label).strip() for label in values.axes[-1]]


def in_order(values: Any, names: Sequence[str], argument: str, fill: float | None = None) -> Any:
    """A Series, or a DataFrame's columns, as an array in the order of `names`. Any other value stays as it is.

    Each name must be among the labels. With `fill`, a name may be absent, and each label must be among the names.

    >>> import pandas as pd
    >>> in_order(pd.Series({"c": 3, "a": 1}), ["a", "b", "c"], "hypothesis", fill=0).tolist()
    [1, 0, 3]
    """
    if not is_pandas(values):
        return values
    labels = _last_labels(values)
    wanted = [name.strip() for name in names]
    if not has_labels(values.axes[-1]) and set(labels) != set(wanted):
        return _numbers(values)
    values = values.set_axis(labels, axis=values.ndim - 1)
    axis = values.axes[-1]
    lacking = [name for name in wanted if name not in axis]
    is_wanted = axis.isin(wanted)
    repeated = list(axis[axis.duplicated() & is_wanted])
    if fill is None and lacking:
        fault = f"lacks {listing(lacking)}. It has {listing(labels)}"
    elif fill is not None and not is_wanted.all():
        fault = f"has {listing(axis[~is_wanted])}, where the choices are {listing(names)}"
    elif repeated:
        fault = f"has {listing(repeated)} more than once"
    else:
        values = values.loc(axis=values.ndim - 1)[is_wanted]
        return _numbers(values.reindex(wanted, axis=values.ndim - 1, fill_value=fill))
    raise InputError(f"{argument} is read by its labels, but it {fault}. Rename them, or {_BY_POSITION}.")


def without_labels(values: Any, argument: str) -> Any:
    """A pandas object as an array, where no names exist to match. Labels other than 0, 1, 2… are refused."""
    if is_pandas(values) and any(map(has_labels, values.axes)):
        raise InputError(
            f"{argument} has pandas labels, which cannot be matched here. Check its order, and {_BY_POSITION}."
        )
    return _numbers(values) if is_pandas(values) else values


def parameter_values(values: Any, names: Sequence[str], argument: str) -> Any:
    """A pandas object with a value for each of these parameters, as an array."""
    return in_order(values, names, argument) if values.ndim == 1 else without_labels(values, argument)


def site_states(model: Any, x: Any, argument: str) -> Any:
    """States in the order of the model's sites. A model without labels goes by position, or by the names x0, x1…"""
    numbered = [f"x{site}" for site in range(len(model.sizes))]
    if is_pandas(x) and not model.labels and set(_last_labels(x)) != set(numbered):
        if has_labels(x.axes[-1]) and set(x.axes[-1]) == set(range(len(numbered))):
            raise InputError(f"The sites of {argument} are numbered out of order. Sort them, or {_BY_POSITION}.")
        return _numbers(x)
    return in_order(x, model.labels or numbered, argument)


def covariate_values(model: Any, y: Any, argument: str) -> Any:
    """y in the order of the model's features, if it knows their names. A Series is one row, or the one feature."""
    if not is_pandas(y):
        return y
    if not model.features:
        return _numbers(y)
    if y.ndim == 2 or _is_row_of_features(model, y):
        return in_order(y, model.features, argument)
    if len(model.features) == 1 and isinstance(y.name, str):
        return in_order(y.to_frame(), model.features, argument)[:, 0]
    return _numbers(y)


def check_same_rows(**arguments: Any) -> None:
    """Refuse pandas objects of one length whose rows are labelled differently, as `fit` does."""
    first: dict[int, tuple[str, Any]] = {}
    for name, values in arguments.items():
        if is_pandas(values):
            other, index = first.setdefault(len(values), (name, values.index))
            if not index.equals(values.index):
                raise InputError(
                    f"{name} and {other} have different row labels. Align them, or pass {name}.to_numpy()."
                )


def with_labels_aligned(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a function of a `model` and its `params`, so that pandas arguments reach it as arrays in model order.

    An argument's role is known by its name, which is the same throughout the library.
    """
    positional = list(inspect.signature(function).parameters)
    if not {"params", "thetas"} & set(positional):
        return function

    @wraps(function)
    def aligned(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        named = list(zip_longest(positional[: len(arguments)], arguments))
        given = dict(named) | keywords
        arrays = _as_arrays(given) if hasattr(given.get("model"), "sizes") else {}
        new_arguments: Any = [arrays.get(name, value) for name, value in named]
        new_keywords: Any = {name: arrays.get(name, value) for name, value in keywords.items()}
        return function(*new_arguments, **new_keywords)

    return aligned


def _as_arrays(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call that are pandas objects or masked arrays, as plain arrays, by their names."""
    model = given["model"]
    labelled = {name: value for name, value in given.items() if is_pandas(value)}
    is_one_row = "x" in labelled and labelled["x"].ndim == 1
    if not is_one_row:
        check_same_rows(**{name: value for name, value in labelled.items() if _has_rows(name, value)})
    arrays = {name: _unmasked(name, value) for name, value in given.items() if isinstance(value, np.ma.MaskedArray)}
    for name, value in labelled.items():
        if name in _STATES:
            arrays[name] = site_states(model, value, name)
        elif name in _COVARIATES:
            arrays[name] = covariate_values(model, value, name)
        elif value.ndim == 2 and (name == "thetas" or (name == "params" and value.columns.isin(model.names).any())):
            arrays[name] = in_order(value, model.names, name)  # a row for each model
        elif name == "params":
            arrays[name] = parameter_values(value, model.names, name)
        elif name == "truth":
            arrays[name] = without_labels(value, name)
    return arrays


def _unmasked(name: str, values: np.ma.MaskedArray) -> np.ndarray:
    """A masked array's values. A masked site of `clamp` is free, and any other masked value is refused."""
    if not np.ma.is_masked(values):
        return values.data
    if name != "clamp":
        raise InputError(
            f"{name} has masked entries, and every entry is needed here. Fill them, as {name}.filled(0) does."
        )
    return np.where(np.ma.getmaskarray(values), np.int16(-1), values.data)


def _has_rows(name: str, value: Any) -> bool:
    """Whether this argument's index labels rows. The index of a Series of states labels sites."""
    return name in _PER_ROW and (value.ndim == 2 or name not in _STATES)


def _is_row_of_features(model: Any, y: Any) -> bool:
    """True if a Series holds all the features of one row, and False if it holds one feature of all the rows."""
    return len(model.features) > 1 or (len(y) == 1 and _last_labels(y) == list(model.features))


def _numbers(values: Any) -> np.ndarray:
    """The values as an array. Columns of mixed or nullable types become floats if they can, and not objects."""
    array = values.to_numpy()
    try:
        return values.to_numpy(float, na_value=np.nan) if array.dtype == object else array
    except (TypeError, ValueError):
        return array
