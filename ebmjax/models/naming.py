"""The former names of the members of `Definition`, until every caller has moved to those."""

from typing import Any

from .copies import labelled as labelled
from .copies import with_parameters as with_parameters


def layout_of(model: Any) -> Any:
    return model.definition.layout


def site_names(model: Any) -> Any:
    return model.definition.site_names


def state_labels(model: Any) -> Any:
    return model.definition.state_labels


def parameter_name(model: Any, *arguments: Any) -> Any:
    return model.definition.parameter_name(*arguments)


def chosen_names(model: Any) -> Any:
    return model.definition.given_names or model.labels or ()
