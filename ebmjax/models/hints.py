"""The former names of the members of `Definition`, until every caller has moved to those."""

from types import SimpleNamespace
from typing import Any


def traits_of(model: Any) -> Any:
    return SimpleNamespace(
        **model.column_rules._asdict(),
        **{
            name: getattr(getattr(model, "definition", None), name, None)
            for name in ("is_identifiable", "is_sitewise", "takes_blanks")
        },
    )


def start_for(model: Any, *arguments: Any) -> Any:
    return model.definition.start(*arguments)


def refuse_hopeless_fit(model: Any, *arguments: Any) -> Any:
    return model.definition.check_fit(*arguments)


def spared_by_penalty(model: Any, *arguments: Any) -> Any:
    return model.definition.spared_by_penalty(*arguments)


def spared_by_lasso(model: Any, *arguments: Any) -> Any:
    return model.definition.spared_by_lasso(*arguments)


def lasso_groups(model: Any, *arguments: Any) -> Any:
    return model.definition.lasso_groups(*arguments)


def model_notes(model: Any, *arguments: Any) -> Any:
    return model.definition.notes(*arguments)
