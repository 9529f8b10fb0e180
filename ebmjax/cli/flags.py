"""The flag that stands for each of Python's keywords, in the command's errors and notes."""

import csv
import io
import shlex
from collections.abc import Mapping
from typing import Any

from ..keywords import Keyword

# Any other flag is its keyword's name, with hyphens for underscores.
_FLAG_NAMES = {"y": "features"}


def flag_spelling(keyword: Keyword) -> str:
    """The keyword as it is typed in a shell.

    >>> flag_spelling(Keyword("max_steps", 500)), flag_spelling(Keyword("levels", {"sex": ["m", "f"]}))
    ('--max-steps 500', '--levels sex=m,f')
    """
    name = _FLAG_NAMES.get(keyword.name, keyword.name.replace("_", "-"))
    value = keyword.value
    if value is None or value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    if isinstance(value, Mapping):
        return " ".join(f"--{name} {shlex.quote(f'{column}={_as_list(item)}')}" for column, item in value.items())
    return f"--{name} {shlex.quote(_as_list(value))}"


def _as_list(value: Any) -> str:
    """One value, or several with commas between them, quoted as the flags' parser expects."""
    line = io.StringIO()
    csv.writer(line).writerow(value if isinstance(value, list | tuple) else [value])
    return line.getvalue().removesuffix("\r\n")
