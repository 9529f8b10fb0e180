"""A y that is a pytree of arrays, such as word ids beside features.

The library handles y as one array with a row for each case. A public function therefore packs a pytree into such an
array, and the model unpacks each row just before it calls the user's energy.
"""

import copy
import inspect
import math
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from ..errors import InputError, listing, plural
from ..pandas_labels import check_same_rows, is_pandas

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# An integer is packed as its quotient and its remainder by this number, so that float32 holds it exactly.
_BASE = 2**16
_TYPES = {"b": bool, "i": int, "f": float}


class Leaf(NamedTuple):
    """One array of a row of y.

    Attributes:
        path: the steps from the root. Each is ("key", a dict's key), ("attribute", a name) or ("index", a number).
        kind: "b" for booleans, "i" for integers or "f" for floats.
    """

    path: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]
    kind: str

    @property
    def name(self) -> str:
        """The leaf as the user would write it, such as `y['words']`."""
        return "y" + "".join(f".{step}" if how == "attribute" else f"[{step!r}]" for how, step in self.path)

    @property
    def columns(self) -> int:
        return math.prod(self.shape) * (2 if self.kind == "i" else 1)


def is_pytree(y: Any) -> bool:
    """True for a dict, a tuple or another container of arrays. A list holds rows, and so does a tuple of numbers."""
    if type(y) is tuple:
        return any(np.ndim(leaf) and not isinstance(leaf, list | tuple) for _, leaf in _flatten(y)[0])
    return y is not None and not isinstance(y, list) and not jax.tree_util.all_leaves([y])


def _flatten(y: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(y, is_leaf=lambda node: isinstance(node, list))


def _step(key: Any) -> tuple[str, Any]:
    if isinstance(key, DictKey):
        return "key", key.key
    if isinstance(key, GetAttrKey):
        return "attribute", key.name
    return "index", key.idx if hasattr(key, "idx") else key.key


def _arrays(y: Any, is_one_row: bool) -> dict[Leaf, Any]:
    """y's leaves as arrays of numbers, each with a leading axis for the rows."""
    given = {Leaf(tuple(map(_step, path)), (), ""): values for path, values in _flatten(y)[0]}
    if not given:
        raise InputError("y holds no arrays. Give it at least one, with a row for each case.")
    check_same_rows(**{leaf.name: values for leaf, values in given.items()})
    arrays = {}
    for leaf, values in given.items():
        array = _numbers(values, leaf.name)[None] if is_one_row else _numbers(values, leaf.name)
        if not array.ndim:
            raise InputError(f"{leaf.name} is one number. Give each array in y a leading axis for the rows.")
        arrays[Leaf(leaf.path, array.shape[1:], _kind(values, array))] = array
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = listing(f"{leaf.name} has {plural(len(array), 'row')}" for leaf, array in arrays.items())
        raise InputError(f"Each array in y needs a row for each case, but {lengths}.")
    return arrays


def _kind(values: Any, array: Any) -> str:
    """A leaf's kind as it was given. Its `array` may have become floats only to hold NaN for missing values."""
    if is_pandas(values):
        dtypes = list(values.dtypes) if values.ndim == 2 else [values.dtype]
    else:
        dtypes = [values.dtype if np.ma.is_masked(values) else array.dtype]
    kinds = {dtype.kind for dtype in dtypes}
    if kinds == {"b"}:
        return "b"
    return "i" if kinds <= set("biu") or array.dtype.kind in "iu" else "f"


def _numbers(values: Any, name: str) -> Any:
    try:
        if is_pandas(values) and values.to_numpy().dtype == object:
            values = values.to_numpy(float, na_value=np.nan)
        elif np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        elif not isinstance(values, jax.core.Tracer):
            values = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if values.dtype.kind in "biu" or jnp.issubdtype(values.dtype, jnp.floating):
            return values
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be an array of real numbers. Number any words, and pad sequences to one length.")


@dataclass(frozen=True)
class YLayout:
    """Where each leaf of a pytree lies in a packed row of y."""

    structure: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, y: Any, is_one_row: bool = False) -> Self:
        return cls(_flatten(y)[1], tuple(_arrays(y, is_one_row)))

    @classmethod
    def from_saved(cls, saved: Sequence[Sequence[Any]]) -> Self:
        """The layout from its leaves in JSON. A named tuple stands in for any container that had attributes."""
        leaves = [Leaf(tuple(map(tuple, path)), tuple(shape), kind) for path, shape, kind in saved]
        numbered = _tree_of({leaf.path: number for number, leaf in enumerate(leaves)})
        order, structure = jax.tree.flatten(numbered)
        if order != list(range(len(leaves))):
            raise ValueError("its layout of y is out of order")
        return cls(structure, tuple(leaves))

    def pack(self, y: Any, is_one_row: bool = False) -> Any:
        """The pytree as floats [N, F], or [F] for one row. They are NumPy's unless a leaf is traced."""
        given = {leaf.path: (leaf, array) for leaf, array in _arrays(y, is_one_row).items()}
        if given.keys() != {leaf.path for leaf in self.leaves}:
            raise InputError(
                f"This model was fitted with {self._names()}, but y has "
                f"{listing(leaf.name for leaf, _ in given.values())}. Give it the same arrays."
            )
        columns: list[Any] = []
        for leaf in self.leaves:
            new, array = given[leaf.path]
            if new.shape != leaf.shape or not np.can_cast(_TYPES[new.kind], _TYPES[leaf.kind]):
                raise InputError(
                    f"A row of {leaf.name} had shape {leaf.shape} and type {_TYPES[leaf.kind].__name__} when the model "
                    f"was fitted, but now has {new.shape} and {array.dtype}. Give it as it was."
                )
            flat = array.reshape(len(array), math.prod(leaf.shape))
            columns += _quotients_and_remainders(flat) if leaf.kind == "i" else [flat]
        numpy: Any = jnp if any(isinstance(part, jax.core.Tracer) for part in columns) else np
        packed = numpy.concatenate([part.astype(float) for part in columns], axis=1)
        return packed[0] if is_one_row else packed

    def unpack(self, row: Any) -> Any:
        """The pytree of one packed row [F]."""
        ends = np.cumsum([leaf.columns for leaf in self.leaves])
        if row.shape != (ends[-1],):
            raise self.form_error()
        values = []
        for leaf, end in zip(self.leaves, ends.tolist(), strict=True):
            part = row[end - leaf.columns : end]
            if leaf.kind == "i":
                quotient, remainder = part.astype(int).reshape(2, leaf.columns // 2)
                part = quotient * _BASE + remainder
            values.append((part != 0 if leaf.kind == "b" else part).reshape(leaf.shape))
        return self.structure.unflatten(values)

    def form_error(self) -> InputError:
        """The error for a y that is one array, whose columns cannot be matched to the leaves."""
        return InputError(f"This model was fitted with {self._names()}. Give y in the same form.")

    def _names(self) -> str:
        return listing(leaf.name for leaf in self.leaves)


def _quotients_and_remainders(integers: Any) -> tuple[Any, Any]:
    """Integers split by `_BASE`. They are held as floats if some are missing, and then the NaNs must stay."""
    if integers.dtype.kind != "f":
        integers = integers.astype(int)
    return divmod(integers, _BASE)


def _tree_of(leaves: Mapping[tuple[tuple[str, Any], ...], Any]) -> Any:
    """The tree of dicts, tuples and named tuples that has these leaves at these paths."""
    if () in leaves:
        return leaves[()]
    children = {
        step: _tree_of({path[1:]: leaf for path, leaf in leaves.items() if path[0][1] == step})
        for step in dict.fromkeys(path[0][1] for path in leaves)
    }
    how = next(iter(leaves))[0][0]
    if how == "attribute":
        return namedtuple("Y", children)(**children)
    return children if how == "key" else tuple(map(children.get, range(max(children) + 1)))


@dataclass(frozen=True)
class Unpacking:
    """A user's function of (params, x, y), as a function of a packed row of y."""

    function: Callable[..., Any]
    layout: YLayout

    def __call__(self, params: Any, x: Any, y: Any) -> Any:
        return self.function(params, x, self.layout.unpack(y))


def packed(model: Any, y: Any, is_one_row: bool = False) -> tuple[Any, Any]:
    """A copy of the model that unpacks y, and y as one array. Both stay as they are unless they take a pytree."""
    if not hasattr(model, "definition") or not model.definition.takes_pytree_y or not is_pytree(y):
        return model, y
    model = copy.copy(model)
    model.definition = model.definition.with_y_layout(YLayout.of(y, is_one_row))
    return model, model.definition.y_layout.pack(y, is_one_row)


def taking_same_y(model: Any, other: Any) -> Any:
    """The model, or a copy of it, that reads the packed rows of y that the `other` model reads."""
    layout = other.definition.y_layout
    if layout is not None and model.definition.takes_pytree_y:
        model = copy.copy(model)
        model.definition = model.definition.with_y_layout(layout)
    if model.definition.y_layout != layout:
        raise InputError("The two models must take y in the same form: the same arrays, shapes and types.")
    return model


def with_y_packed(function: Callable[Arguments, Result], is_one_row: bool = False) -> Callable[Arguments, Result]:
    """Wrap a function of a `model` and its `params`, so that a pytree y reaches it packed.

    y is one row if `is_one_row`, or if the function's x is one row.
    """
    positional = list(inspect.signature(function).parameters)
    if not {"params", "thetas"} & set(positional):
        return function

    @wraps(function)
    def packing(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        by_position = dict(zip(positional, arguments, strict=False))
        given: dict[str, Any] = by_position | keywords
        for name in ("population_y", "y"):
            if "model" in given and is_pytree(given.get(name)):
                is_single = name == "y" and (is_one_row or np.ndim(given.get("x", 0)) == 1)
                check_same_rows(**_with_rows(given.get("x"), given[name]))
                given["model"], given[name] = packed(given["model"], given[name], is_single)
        new_arguments: Any = [*(given[name] for name in by_position), *arguments[len(by_position) :]]
        new_keywords: Any = {name: given[name] for name in keywords}
        return function(*new_arguments, **new_keywords)

    return packing


def _with_rows(x: Any, y: Any) -> dict[str, Any]:
    """The arrays that have an entry for each row, by name, so that their pandas labels can be compared."""
    return {"x": x, "y": labelled_leaf(y)} if np.ndim(x) == 2 else {}


def labelled_leaf(y: Any) -> Any:
    """y if it is a pandas object, or else a leaf of it that is one, or None. All such leaves have the same rows."""
    return next((leaf for _, leaf in _flatten(y)[0] if is_pandas(leaf)), None)
