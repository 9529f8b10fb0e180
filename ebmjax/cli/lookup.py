"""Finds the models, estimators and saved fits that the options name."""

import runpy
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from .parsing import split, without_none

_MOST_SITES = 1000
# The sizes of a model that has no table, unless the options give others.
_DEFAULT_STATES = 3
_DEFAULT_FEATURES = 2
_ROWS_OF_Y = 4


def _from_file(name: str, kind: type) -> Any:
    """The object of this kind that FILE.py:NAME defines. Any other name is returned as it is."""
    path, _, variable = name.rpartition(":")
    if not path.endswith(".py"):
        return name
    try:
        defined = runpy.run_path(path).get(variable)
    except InputError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"Running {path!r} failed: {type(error).__name__}: {error}") from None
    if not isinstance(defined, kind):
        raise InputError(f"{path!r} defines no {kind.__name__} called {variable!r}.")
    return defined


def find_model(name: str) -> Any:
    """The user's own model for FILE.py:NAME, or else the name of a built-in one."""
    from ..models import Model

    return _from_file(name, Model)


def find_estimator(name: str) -> Any:
    """The user's own estimator for FILE.py:NAME, or else the name of a built-in one."""
    from ..estimators import Estimator

    return _from_file(name, Estimator)


def find_estimators(values: list[str] | None, default: str) -> dict[str, Any]:
    """The listed estimators by label. FILE.py:NAME is labelled NAME, unless another has that label too."""
    from ..estimators.estimator import as_estimator

    names = list(dict.fromkeys(name.strip() for name in split(values) or default.split(",")))
    short_names = [name.rpartition(":")[2] for name in names]
    estimators = {}
    for name, short_name in zip(names, short_names, strict=True):
        label = short_name if short_names.count(short_name) == 1 else name
        # `nodewise` and `sml` are procedures and not estimators, so they stay names.
        estimators[label] = name if name.lower() in ("nodewise", "sml") else as_estimator(find_estimator(name))
    return estimators


def sized_model(name: str, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """A model whose sizes come from a command's arguments and not from a table, and random rows of y if it needs y."""
    import numpy as np

    from ..sampling.query import check_counts

    counts = without_none(sites=arguments["sites"], states=arguments["states"], features=arguments["features"])
    options = without_none(hidden=arguments["hidden"], order=arguments["order"])
    check_counts(seed=arguments["seed"], **counts)
    if max(counts.get("sites", 0), counts.get("features", 0)) > _MOST_SITES:
        raise InputError(f"--sites and --features may be at most {_MOST_SITES:,}.")
    model = find_model(name)
    rng = np.random.default_rng(arguments["seed"])
    y = rng.normal(size=(_ROWS_OF_Y, counts.get("features") or _DEFAULT_FEATURES))
    if isinstance(model, str):
        model = _sized_built_in(model, counts, options, y)
    elif counts.get("sites") or counts.get("states") or options:
        raise InputError("Your own model has its own sizes. Leave out --sites, --states, --hidden and --order.")
    return model, y if model.conditional else None


def _sized_built_in(name: str, counts: Mapping[str, int], options: dict[str, Any], y: Any) -> Any:
    """The built-in model with these `counts` of sites, states and features, and with these `options`."""
    import numpy as np

    from ..api.resolve_model import built_in
    from ..models.builtin.base import BUILT_IN, BuiltIn, TableShape

    default = BUILT_IN.get(name.lower(), BuiltIn).default_shape(counts.get("sites"))
    model_options = default.options | options
    kind = built_in(name, model_options)  # This reports an unknown name or option.
    most_levels = kind.column_rules.most_levels
    if (counts.get("states") or 2) > most_levels:
        raise InputError(f"The model {name} has at most {most_levels} states a site. Try potts or ordinal.")
    sites = default.sites
    sizes = [counts.get("states") or min(_DEFAULT_STATES, most_levels)] * sites
    rows_with_every_sum = np.tri(sites + 1, sites, -1, np.int8)
    is_conditional = counts.get("features") or default.is_conditional
    return kind.for_table(TableShape(sizes, rows_with_every_sum, y if is_conditional else None), **model_options)


def load_fit(path: str, model: str | None, accepts_family: bool = False) -> Any:
    """A saved `Fit` or `LatentFit`, or the `Contacts` of a sequence family if the command accepts them."""
    from .. import load

    fit = load(path, None if model is None else find_model(model))
    if is_family(fit) and not accepts_family:
        raise InputError(f"{path!r} holds a family's contacts. Use: ebmjax contacts {path} --sequences FILE.")
    return fit


def is_family(result: Any) -> bool:
    """True for the `Contacts` of a sequence family. Asking for the class would import the whole of `analysis`."""
    return hasattr(result, "consensus")
