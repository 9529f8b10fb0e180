"""Spells Python's keywords as the running command's flags, in its errors and notes."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import typer

from ..keywords import Keyword, python_spelling

# A keyword's flag is its name with hyphens for underscores, unless one of these tables gives another.
_FLAGS = {"y": "--features", "k": "-k", "n": "-n", "covariance": "--se", "resamples": "--bootstrap"}
_FLAGS_BY_COMMAND = {"sweep": {"draws": "--draws-each", "n": "--rows"}}
_FLAGS_OF_FUNCTIONS = {
    "Lasso": "--select",
    "check_fit": "--check",
    "compare_groups": "--by",
    "contrasts": "--errors",
    "edges": "--corrected",
}
# The patterns of parameters for which a mapping `l2` has a flag.
_FLAGS_OF_PENALTIES = {"*": "--l2", "couplings": "--l2", "fields": "--l2-fields", "fields.*": "--l2-fields"}
# These commands use a saved fit, so their advice may be about how to fit it again.
_COMMANDS_AFTER_FIT = ("sample", "score")


class FlagSpelling:
    """Spells a keyword as a flag of the command that the arguments run, or as Python's if it has no such flag.

    >>> from ebmjax.cli import app
    >>> spell = FlagSpelling(app, ["fit", "table.csv"])
    >>> spell(Keyword("max_steps", 500)), spell(Keyword("levels", {"sex": ["m", "f"]})), spell(Keyword("batch_size"))
    ('--max-steps 500', '--levels sex=m,f', 'batch_size= (in Python)')
    """

    def __init__(self, app: typer.Typer, arguments: Sequence[str]) -> None:
        self._app = app
        self._arguments = arguments

    @cached_property
    def _root(self) -> Any:
        return typer.main.get_command(self._app)

    def __call__(self, keyword: Keyword) -> str:
        command = self._root
        for word in self._arguments:
            command = getattr(command, "commands", {}).get(word, command)
        if flags := as_flags(keyword, command):
            return flags
        if keyword.is_bare:
            return keyword.name
        if command.name in _COMMANDS_AFTER_FIT and (flags := as_flags(keyword, self._root.commands["fit"])):
            return f"{flags} (in ebmjax fit)"
        return f"{python_spelling(keyword)} (in Python)"


def as_flags(keyword: Keyword, command: Any) -> str | None:
    """The keyword as it is typed after this command, or None if the command has no flag for it."""
    typed = [_typed(flag, value, command) for flag, value in _flags_and_values(keyword, command.name)]
    return " ".join(map(str, typed)) if typed and all(typed) else None


def _typed(flag: str, value: Any, command: Any) -> str | None:
    """The flag and its value as they are typed in a shell, or None if the command cannot take them."""
    option = next((option for option in command.params if flag in option.opts), None)
    if option is None:
        return None
    if value is None:
        return flag
    if not option.is_flag:
        return f"{flag} {shlex.quote(_value_text(flag, value))}"
    return flag if value else next(iter(option.secondary_opts), None)


def _flags_and_values(keyword: Keyword, command: str) -> list[tuple[str, Any]]:
    """The flags that would stand for the keyword, whether or not the command has them, each with its value or None."""
    name = keyword.name
    value = keyword.value
    if not name:
        return [(_FLAGS_OF_FUNCTIONS.get(str(keyword.function), f"--{keyword.function}"), None)]
    if name == "refit" and isinstance(value, str):
        return [("--refit-by", value)]
    flag = (_FLAGS | _FLAGS_BY_COMMAND.get(command, {})).get(name, flag_of(name))
    if not isinstance(value, Mapping):
        return [(flag, [value] if name == "na" and isinstance(value, str) else value)]  # A label may hold a comma.
    if name == "model_options":
        return [
            (flag_of(option), "both" if option == "tied" and item is True else item) for option, item in value.items()
        ]
    if name == "l2":
        return [(_FLAGS_OF_PENALTIES.get(pattern, ""), strength) for pattern, strength in value.items()]
    by_column = {column: items if isinstance(items, list | tuple) else [items] for column, items in value.items()}
    return [(flag, f"{column}={_value_text(flag, items)}") for column, items in by_column.items()]


def flag_of(name: str) -> str:
    """The flag that Typer makes from a parameter's name."""
    return "--" + name.replace("_", "-")


def _value_text(flag: str, value: Any) -> str:
    """One value, or several with commas between them, quoted as the options' parser expects."""
    if not isinstance(value, list | tuple | range):
        return str(value)
    if flag == "-k" and len(value) > 1 and list(value) == list(range(value[0], value[-1] + 1)):
        return f"{value[0]}..{value[-1]}"
    line = io.StringIO()
    csv.writer(line).writerow(value)
    return line.getvalue().removesuffix("\r\n")
