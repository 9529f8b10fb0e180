"""The arguments that the functions of `theory` share: parameters, and estimators with their labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..errors import InputError, listing
from ..estimators import Estimator
from ..estimators.estimator import as_estimator, spelling_of
from ..models.model import Model, check_model
from ..models.offsets import finite
from ..procedures.lasso.penalised import Penalised


def parameter_columns(names: Sequence[str], columns: Sequence[Any], table_name: str) -> list[Any]:
    """The columns of a table that hold the parameters with these names, in the order of the names.

    If no column has a parameter's name, the columns are matched to the parameters by position.
    """
    if set(names) <= set(columns):
        return list(names)
    if len(columns) != len(names) or set(names) & set(columns):
        lacking = listing(name for name in names if name not in columns)
        raise InputError(
            f"{table_name} must have a value for each parameter, but it lacks {lacking}. It has {listing(columns)}."
        )
    return list(columns)


def flat_theta(model: Model, params: Any) -> np.ndarray:
    """θ as a finite float64 vector, from the model's pytree or from a flat vector. An infinity gets its stand-in."""
    check_model(model)
    theta = np.asarray(model.flatten(params))
    is_numeric = theta.dtype.kind in "biufV"  # NumPy gives bfloat16 the kind V
    if not is_numeric or np.isnan(theta.astype(float)).any():
        raise InputError("The parameters must be finite numbers.")
    return np.asarray(finite(theta.astype(float)))


def gives_values(fixed: Any) -> bool:
    """Whether `fixed` gives its parameters' values, and is not just their names or a mask."""
    return isinstance(fixed, Mapping) and any(np.asarray(value).dtype != bool for value in jax.tree.leaves(fixed))


def label_of(estimator: Any) -> str:
    """The name under which results show an estimator or a procedure."""
    if isinstance(estimator, Penalised):
        return f"lasso({label_of(estimator.estimator)})"
    if isinstance(estimator, Estimator):
        return spelling_of(estimator) or estimator.name
    return estimator.lower() if isinstance(estimator, str) else estimator.name


def labelled(estimators: Any) -> dict[str, Any]:
    """Estimators or procedures by label, from one of them, a list or a mapping.

    A label that repeats in a list is numbered: `pl`, `pl#2`, and so on.
    """
    if isinstance(estimators, Mapping):
        by_label = {str(name): estimator for name, estimator in estimators.items()}
    else:
        is_single = isinstance(estimators, str) or not isinstance(estimators, Iterable)
        by_label = {}
        for estimator in [estimators] if is_single else estimators:
            if not isinstance(estimator, str | Penalised) and not hasattr(estimator, "name"):
                as_estimator(estimator)  # raises an error that says what an estimator is
            label = label_of(estimator)
            number = 1
            while label in by_label:
                number += 1
                label = f"{label_of(estimator)}#{number}"
            by_label[label] = estimator
    if not by_label:
        raise InputError('Give at least one estimator, as in ["ml", "pl"].')
    return by_label


def labelled_estimators(estimators: Any) -> dict[str, Estimator]:
    """`Estimator`s by label, from what `labelled` takes. A procedure, such as `sml`, is refused."""
    return {label: as_estimator(estimator) for label, estimator in labelled(estimators).items()}


def theta_matrix(model: Model, thetas: Any) -> np.ndarray:
    """The user's `thetas` as a finite matrix [M, P], in which an infinity has its stand-in.

    It is a copy, unless they are a read-only memory map.
    """
    check_model(model)
    layout = model.definition.layout
    if hasattr(thetas, "columns"):
        thetas = thetas[parameter_columns(model.names, list(thetas.columns), "thetas")]
    if layout.constants and jax.tree.structure(thetas) == layout.treedef:
        layout.check_stacked_constants(thetas)
    try:
        if (leaves := _pytree_leaves(model, thetas)) is not None:
            is_shaped = [leaf.shape[1:] for leaf in leaves] == layout.shapes
            thetas = np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves]) if is_shaped else np.zeros(0)
        cannot_change = isinstance(thetas, np.memmap) and not thetas.flags.writeable
        matrix = thetas if cannot_change else np.array(thetas, float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if len(layout.shapes) == 1 and matrix.ndim and matrix.shape[1:] == layout.shapes[0]:  # the pytree is one array
        matrix = matrix.reshape(len(matrix), model.size)
    if matrix.ndim != 2 or matrix.shape[1] != model.size or not len(matrix):
        got = f"; got shape {matrix.shape}" if matrix.size else ""
        raise InputError(
            f"thetas must be numbers of shape [M, {model.size}], with a row per model, or the model's pytree with a "
            f"leading axis on every leaf{got}."
        )
    with np.errstate(invalid="ignore"):
        if np.isfinite(matrix.sum()):  # a quick test, which needs no second matrix
            return matrix
    if np.isnan(matrix).any():
        row, column = np.argwhere(np.isnan(matrix))[0]
        raise InputError(f"Row {row} of thetas has NaN for {model.names[column]}. Give a number there.")
    return np.asarray(finite(np.asarray(matrix)))


def _pytree_leaves(model: Model, params: Any) -> list[np.ndarray] | None:
    """The arrays that hold parameters, or None if `params` is a bare array or is not laid out as the model's pytree."""
    layout = model.definition.layout
    if hasattr(params, "shape") or jax.tree.structure(params) != layout.treedef:
        return None
    return [np.asarray(leaf) for place, leaf in enumerate(jax.tree.leaves(params)) if place not in layout.static]


def matrix_or_none(model: Model, params: Any) -> np.ndarray | None:
    """The `theta_matrix` of `params`, or None if they are those of one model, or of none."""
    if params is None:
        return None
    try:
        flat_theta(model, params)
    except InputError as as_one:
        try:
            return theta_matrix(model, params)
        except InputError as as_matrix:
            raise (as_matrix if _looks_stacked(model, params) else as_one) from None
    return None


def _looks_stacked(model: Model, params: Any) -> bool:
    """True if faulty parameters were probably meant for many models: a list of rows, or arrays with an extra axis."""
    shapes = model.definition.layout.shapes
    if (leaves := _pytree_leaves(model, params)) is not None:
        return all(leaf.ndim > len(shape) for leaf, shape in zip(leaves, shapes, strict=True))
    if isinstance(params, list):
        return all(isinstance(row, list | tuple | np.ndarray | jax.Array) for row in params)
    return bool(getattr(params, "ndim", 0) > (len(shapes[0]) if len(shapes) == 1 else 1))
