"""A `Fit` from a saved file, which `io/upgrade.py` has brought up to date. docs/files.md describes the format."""

from typing import Any

import numpy as np

from ..data import Coding
from ..errors import InputError, listing
from ..estimators import Estimator
from ..estimators.estimator import as_estimator, frozen_estimator
from ..fitting.result.fit import SAVED_FLOATS, SAVED_SCALARS, Fit, energies_of
from ..fitting.result.history import COLUMNS
from ..fitting.result.means import Frequencies
from ..fitting.runs import Runs
from ..inference.known import Known
from ..inference.reference import Reference
from ..io.container import Container, check_shapes, damage_reported
from ..models import BUILT_IN, Model
from ..models.copies import frozen_model, labelled, with_definition, with_parameters
from ..models.user_definition import UserDefinition
from ..notes import saved_notes
from ..results.lasso_path import ARRAYS, Path
from ..runtime.packed_y import YLayout

# The relative and absolute tolerance between a model's energies and the saved ones, which may come from float32.
_ENERGY_TOLERANCE = 1e-4


def restore_fit(saved: Container, model: Model | None, estimator: Estimator | None) -> Fit:
    """The saved fit. `model` and `estimator` are the user's own, since a file holds no code."""
    meta = saved.meta
    arrays = saved.arrays
    with damage_reported(saved.path):
        described = meta["model"]
        model = _users_model(saved, model) if described["kind"] is None else _built_in_model(saved, model)
        coding = Coding(dict(meta["coding"]))
        model = labelled(model, described["labels"], list(coding.values()), described["features"])
        _check_arrays(arrays, model)
        _check_labels(coding, model)
        if meta["named_estimator"]:
            estimator = as_estimator(meta["settings"]["estimator"])
        elif isinstance(estimator, Estimator):
            estimator = frozen_estimator(estimator, model.sizes)
        result = Fit(
            model=model,
            estimator=estimator,
            theta=arrays["theta"],
            _l2=Runs.of(arrays["l2"]),
            l1=arrays.get("l1", np.zeros(model.size)),
            fixed=arrays["fixed"],
            left_out=arrays.get("left_out", np.zeros(model.size, bool)),
            path=_lasso_path(saved),
            coding=coding,
            notes=saved_notes(meta),
            _settings=meta["settings"],
            errors=Known.from_arrays(arrays),
            frequencies=Frequencies(arrays["shares"], arrays["share_rows"]) if "shares" in arrays else None,
            unused_sites=int(arrays.get("unused_sites", 0)),
            _example_y=arrays.get("check_y"),
            _history=arrays.get("history"),
            **{name: meta[name] for name in SAVED_SCALARS},
            **{name: float(arrays[name]) for name in SAVED_FLOATS},
        )
        repr(result)  # This reads the status, the settings and the coding, so damage to any of them is found now.
        return result


def _lasso_path(saved: Container) -> Path | None:
    if "path_theta" not in saved.arrays:
        return None
    arrays: dict[str, Any] = {name: saved.arrays[f"path_{name}"] for name in ARRAYS}
    return Path(criterion=saved.meta["settings"]["select"], **arrays)


def _check_arrays(arrays: dict[str, np.ndarray], model: Model) -> None:
    """Raise `ValueError` if an array that the file holds does not have the model's shape, or cannot be right."""
    vectors = ["theta", "l2", "l1", "fixed", "left_out", "shift", "withheld", *Reference._fields]
    check_shapes(map(arrays.get, vectors), (model.size,))
    check_shapes(map(arrays.get, ["cov", "H", "J", "working"]), (model.size, model.size))
    if "history" in arrays:
        check_shapes([arrays["history"]], (max(len(arrays["history"]), 1), len(COLUMNS)))
    check_shapes([arrays.get("shares")], (len(model.sizes), max(model.sizes)))
    check_shapes([arrays.get("share_rows")], (len(model.sizes),))
    if np.any(arrays.get("scale", 1) <= 0):
        raise ValueError("the scale of its intervals is not positive")


def _check_labels(coding: Coding, model: Model) -> None:
    """Raise `ValueError` if the file's coding and labels do not describe the model's sites."""
    if coding.sizes != model.sizes or not all(isinstance(name, str) for name in [*coding, *(model.labels or ())]):
        raise ValueError("its coding does not fit its model")
    if len(model.labels or coding) != len(coding) or (model.features and len(model.names) != model.size):
        raise ValueError("its labels do not fit its model")


def _built_in_model(saved: Container, given: Model | None) -> Model:
    """The built-in model that the file describes. A model that the user gave must be equal to it."""
    described = saved.meta["model"]
    if described["kind"] not in BUILT_IN:
        raise InputError(f"{saved.path!r} holds a {described['kind']!r} model, from a newer ebmjax. Upgrade it.")
    model = BUILT_IN[described["kind"]](**described["settings"])
    if given is not None and given != model:
        raise InputError(f"{saved.path!r} holds {model!r}, not the model given. Load it without one.")
    return model


def _users_model(saved: Container, model: Model | None) -> Model:
    """The user's model, frozen, once its names, its sizes and a few of its energies are found to be the saved ones."""
    described = saved.meta["model"]
    expected = f"parameters {listing(described['names'])} and sizes {listing(described['sizes'])}"
    if not isinstance(model, Model):
        raise InputError(
            f"{saved.path!r} was fitted with your own model, and a file holds no code. Pass it back in: "
            f"load(path, model). It has {expected}."
        )
    # The saved names say which leaves were fitted. This model may hold some of those leaves as constants.
    model = with_parameters(model, described["names"])
    has_saved_sizes = list(model.sizes) == described["sizes"]
    if has_saved_sizes and described["labels"] is not None:
        model = labelled(model, described["labels"])
    if not has_saved_sizes or list(model.names) != described["names"]:
        raise InputError(f"This is not the model saved in {saved.path!r}, which has {expected}.")

    arrays = saved.arrays
    y = arrays.get("check_y")
    if "y_layout" in described and isinstance(model.definition, UserDefinition):
        model = with_definition(model, model.definition.with_y_layout(YLayout.from_saved(described["y_layout"])))
    if model.conditional == (y is not None):
        model = frozen_model(model, y)
        energies = energies_of(model, arrays["theta"], arrays["check_x"], y)
        if np.allclose(energies, arrays["check_energies"], _ENERGY_TOLERANCE, _ENERGY_TOLERANCE, equal_nan=True):
            return model
    raise InputError(f"This model's energy differs from the one saved in {saved.path!r}. Pass the original.")
