"""The library's error and warning, and the helpers that word their messages."""

import sys
import traceback
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import takewhile

__all__ = ["FitWarning", "InputError", "PeerError"]


class InputError(ValueError):
    """Input that cannot be used. The message names the cause, the place and the remedy."""


class NoRowsError(InputError):
    """A table has no rows. It has a type of its own because one part of a stream is allowed to be empty."""


class PeerError(RuntimeError):
    """Another process of a distributed run stopped, or could not be reached."""


class FitWarning(UserWarning):
    """A result that should not be taken at face value."""


_collected: ContextVar[list[str] | None] = ContextVar("collected warnings", default=None)


def _depth_of_caller() -> int:
    """The `stacklevel` of the nearest code that is neither in this package nor in a context manager's machinery."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inner_modules = takewhile(lambda name: name.partition(".")[0] in (__package__, "contextlib"), modules)
    return 1 + len(list(inner_modules))


def warn(message: str) -> None:
    """Raise a `FitWarning` at the user's line, unless `collected_warnings` is gathering them."""
    collected = _collected.get()
    if collected is None:
        warnings.warn(printable(message), FitWarning, stacklevel=_depth_of_caller())
    else:
        collected.append(message if message.isprintable() else printable(message))  # A `Note` keeps its topic.


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Gather this thread's `FitWarning`s in a list, instead of raising them.

    `warnings.catch_warnings` is not safe here. It swaps the whole process's filters, so two threads that use it at
    once can leave the warning muted permanently.
    """
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def printable(text: object) -> str:
    """Users' text with control characters spelled out, so that it cannot drive a terminal."""
    if str(text).isprintable():
        return str(text)
    return "".join(c if c.isprintable() or _is_spacing(c) else ascii(c)[1:-1] for c in str(text))


def _is_spacing(character: str) -> bool:
    """Whether the character is a space or a joiner, which Japanese, Persian and other ordinary text has."""
    return unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def inert(cell: object) -> object:
    """A CSV cell that a spreadsheet will not run as a formula, nor a terminal as a command."""
    if not isinstance(cell, str):
        return cell
    looks_like_formula = cell.startswith(("=", "+", "-", "@"))
    return f"'{printable(cell)}" if looks_like_formula else printable(cell)


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """The first few items and a count of the rest."""
    items = list(items)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return separator.join(map(str, items[:limit])) + rest


def plural(count: float, noun: str) -> str:
    """The count with its noun, such as `1 row` or `2 rows`."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among the choices."""
    choices = list(choices)
    close = get_close_matches(str(name), choices[:10_000], n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return InputError(f"There is no {kind} {name!r}. {hint}The choices are: {listing(choices, 20)}.")
