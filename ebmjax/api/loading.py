"""A `Fit` from a saved file. docs/files.md describes the format."""

import numpy as np

from ..data import Coding
from ..errors import InputError, listing
from ..estimators import Estimator
from ..estimators.estimator import as_estimator, frozen_estimator
from ..fitting.means import Frequencies
from ..fitting.result import SAVED_FLOATS, SAVED_SCALARS, Fit, energies_of
from ..inference.known import Known
from ..inference.reference import Reference
from ..io.container import Container, check_shapes, damage_reported
from ..models import BUILT_IN, Model
from ..models.copies import frozen_model, labelled, with_parameters
from ..notes import saved_notes
from ..procedures.lasso.path import ARRAYS, Path

_NO_REFERENCE = (
    "This file holds no small-sample reference, so its p-values and intervals are the normal ones. They are too sure "
    "with rare answers, a penalty or few clusters. Fit the table again to allow for those."
)


def restore_fit(saved: Container, model: Model | None, estimator: Estimator | None) -> Fit:
    meta, arrays = saved.meta, saved.arrays
    with damage_reported(saved.path):
        described = meta["model"]
        if described["kind"] is None:
            model = _users_model(saved, model)
        elif described["kind"] not in BUILT_IN:
            raise InputError(f"{saved.path!r} holds a {described['kind']!r} model, from a newer ebmjax. Upgrade it.")
        else:
            built = BUILT_IN[described["kind"]](**described["settings"])
            if model is not None and model != built:
                raise InputError(f"{saved.path!r} holds {built!r}, not the model given. Load it without one.")
            model = built
        coding = Coding(dict(meta["coding"]))
        model = labelled(model, described["labels"], list(coding.values()), described["features"])
        check_shapes(map(arrays.get, ["theta", "l2", "l1", "fixed", "left_out", "shift"]), (model.size,))
        check_shapes(map(arrays.get, Reference._fields), (model.size,))
        check_shapes(map(arrays.get, ["cov", "H", "J", "working"]), (model.size,) * 2)
        check_shapes([arrays.get("shares")], (len(model.sizes), max(model.sizes)))
        check_shapes([arrays.get("share_rows")], (len(model.sizes),))
        steps = {name: arrays[f"path_{name}"] for name in ARRAYS} if "path_theta" in arrays else None
        own_estimator = frozen_estimator(estimator, model.sizes) if isinstance(estimator, Estimator) else estimator
        notes = saved_notes(meta)
        if "cov" in arrays and not arrays.keys() >= set(Reference._fields):
            arrays = {**arrays, **Reference.normal(model.size)._asdict()}
            notes += (_NO_REFERENCE,)
        result = Fit(
            model=model,
            estimator=as_estimator(meta["settings"]["estimator"]) if meta["named_estimator"] else own_estimator,
            theta=arrays["theta"],
            l2=arrays["l2"],
            l1=arrays.get("l1", np.zeros(model.size)),
            fixed=arrays["fixed"],
            left_out=arrays.get("left_out", np.zeros(model.size, bool)),
            path=steps and Path(criterion=meta["settings"]["select"], **steps),
            coding=coding,
            notes=notes,
            _settings=meta["settings"],
            errors=Known.from_arrays(arrays),
            _frequencies=Frequencies(arrays["shares"], arrays["share_rows"]) if "shares" in arrays else None,
            _example_y=arrays.get("check_y"),
            **{name: meta[name] for name in SAVED_SCALARS},
            **{name: float(arrays[name]) for name in SAVED_FLOATS},
        )
        if coding.sizes != model.sizes or not all(isinstance(name, str) for name in [*coding, *(model.labels or ())]):
            raise ValueError("its coding does not fit its model")
        if len(model.labels or coding) != len(coding) or (model.features and len(model.names) != model.size):
            raise ValueError("its labels do not fit its model")
        repr(result)  # which reads the status, the settings and the coding
        return result


def _users_model(saved: Container, model: Model | None) -> Model:
    described, arrays = saved.meta["model"], saved.arrays
    expected = f"parameters {listing(described['names'])} and sizes {listing(described['sizes'])}"
    if not isinstance(model, Model):
        raise InputError(
            f"{saved.path!r} was fitted with your own model, and a file holds no code. Pass it back in: "
            f"load(path, model). It has {expected}."
        )
    model = with_parameters(model, described["names"])  # a file may have fitted leaves that this model holds
    if described["labels"] is not None and list(model.sizes) == described["sizes"]:
        model = labelled(model, described["labels"])
    if list(model.names) != described["names"] or list(model.sizes) != described["sizes"]:
        raise InputError(f"This is not the model saved in {saved.path!r}, which has {expected}.")
    then, y = arrays["check_energies"], arrays.get("check_y")
    same = model.conditional == (y is not None)
    model = frozen_model(model, y) if same else model
    if not same or not np.allclose(energies_of(model, arrays["theta"], arrays["check_x"], y), then, 1e-4, 1e-4, True):
        raise InputError(f"This model's energy differs from the one saved in {saved.path!r}. Pass the original.")
    return model
