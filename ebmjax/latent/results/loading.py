"""A fitted latent model from a saved file. docs/files.md describes the format."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...data import Coding
from ...data.sequences import LongLayout
from ...errors import InputError
from ...inference.known import Known
from ...io.container import Container, check_shapes, damage_reported
from ...notes import saved_notes
from ..em.parameters import parameters
from ..em.starts import Start
from ..graphs.graph import from_settings
from ..inference.intervals import IntervalBasis
from .base import LatentFit
from .class_fit import ClassFit, ClassRegression
from .graph_fit import GraphFit
from .hmm_fit import HMMFit

_KINDS = {kind._kind: kind for kind in (ClassFit, ClassRegression, GraphFit, HMMFit)}


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _list_of(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(item) in types for item in value)


def _mapping_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


_is_labels = _list_of(str, int, float, bool)


def _is_shares(value: Any) -> bool:
    """Whether the value is a list of probabilities that sum to 1, or of NaN for shares that are unknown."""
    if not _list_of(int, float)(value):
        return False
    shares = np.array(value, float)
    return bool(np.isnan(shares).all()) or _is_distribution(shares, np.zeros(len(shares), int))


# The test that each setting must pass, if a file has it.
_SETTINGS: dict[str, Callable[[Any], bool]] = {
    "na": lambda value: _is_labels(value) or _mapping_of(_is_labels)(value),
    "named": _is(bool),
    "device": _is(str),
    "entropy": _is(int, float),
    "steps": lambda value: _is(int, float)(value) and value > 0,
    "shares": _is_shares,
    "estimator": _is(str, type(None)),
    "covariates": lambda value: (
        value is None or _mapping_of(lambda levels: levels is None or _is_labels(levels))(value)
    ),
    "long": lambda value: isinstance(value, list) and len(value) in (0, len(LongLayout._fields)),
    **dict.fromkeys(["features", "id", "left_out", "identifiers", "marks"], _list_of(str)),
    **dict.fromkeys(["starts_at_best", "clusters", "strata", "lags"], _is(int, type(None))),
}
# The settings that every file must have, and those that a file of each kind must have.
_ALWAYS_REQUIRED = ("na", "named", "device")
_REQUIRED = {"class regression": ("features", "shares"), "hmm": ("steps",), "graph": ("estimator",)}


def restore_latent(saved: Container) -> LatentFit:
    """The fit that `LatentFit.save` wrote."""
    meta = saved.meta
    arrays = saved.arrays
    with damage_reported(saved.path):
        _check_settings(meta["kind"], meta["settings"])
        try:
            graph = from_settings(meta["graph"])
        except InputError as error:
            raise ValueError(f"its graph is malformed: {error}") from None
        check_shapes([arrays["n"], arrays["log_likelihood"], arrays["gap"]], ())
        check_shapes([arrays["start_log_likelihoods"]], (len(meta["starts"]),))
        check_shapes([arrays["boundary"]], arrays["theta"].shape, "b")
        n = float(arrays["n"])
        shape = (len(arrays["theta"]),)
        check_shapes([arrays["theta"]], shape, "f")
        check_shapes([arrays.get("cov")], 2 * shape)
        check_shapes([arrays.get("intervals")], (len(IntervalBasis._fields), *shape))
        runs = zip(meta["starts"], arrays["start_log_likelihoods"].tolist(), strict=True)
        cov = arrays.get("cov")
        basis = IntervalBasis(*arrays["intervals"]) if cov is not None and "intervals" in arrays else None
        result = _KINDS[meta["kind"]](
            graph=graph,
            theta=arrays["theta"],
            boundary=arrays["boundary"],
            log_likelihood=float(arrays["log_likelihood"]),
            gap=float(arrays["gap"]),
            n=int(n) if n.is_integer() else n,
            coding=Coding(dict(meta["coding"])),
            status=meta["status"],
            notes=saved_notes(meta),
            starts=tuple(Start(label, value, steps, finished) for (label, steps, finished), value in runs),
            _settings=meta["settings"],
            errors=Known(cov, reference=None if basis is None else basis.reference(arrays["cov"].diagonal())),
            _saved_intervals=basis,
        )
        _check_agreement(result)
        repr(result)  # This fails now, and not at a later use, if the status or the starts are malformed.
        return result


def _check_settings(kind: str, settings: dict[str, Any]) -> None:
    for name in (*_ALWAYS_REQUIRED, *_REQUIRED.get(kind, ())):
        if name not in settings:
            raise ValueError(f"its settings lack {name!r}")
    for name, value in settings.items():
        if name in _SETTINGS and not _SETTINGS[name](value):
            raise ValueError(f"its setting {name!r} is malformed")


def _check_agreement(fit: LatentFit) -> None:
    """Refuse a file whose parts are each well formed, but do not describe one model."""
    graph = fit.graph
    levels = {name: len(labels) for name, labels in fit.coding.items()}
    expected = {"symbol": graph.sizes["x1"]} if isinstance(fit, HMMFit) else dict(graph.observed)
    if levels != expected or len(fit.names) != len(fit.theta):
        raise ValueError("its coding does not fit its graph")
    block = (fit._in_original_units.layout if isinstance(fit, ClassRegression) else parameters(graph)).block
    if not np.isfinite(fit.theta).all() or not _is_distribution(fit.theta[: len(block)], block):
        raise ValueError("its tables are not probabilities")
    if "shares" in fit._settings and len(fit._settings["shares"]) != next(iter(graph.hidden.values())):
        raise ValueError("its shares do not fit its graph")
    if not fit.n > 0:
        raise ValueError("its n is not positive")


def _is_distribution(cells: np.ndarray, block: np.ndarray) -> bool:
    """Whether the cells of each block are probabilities that sum to 1."""
    return bool(np.all(cells >= 0) and np.allclose(np.bincount(block, cells), 1, atol=1e-3))
