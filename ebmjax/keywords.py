"""Keywords in messages. Python shows one as `l2=1`, and the command shows the same one as `--l2 1`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Keyword:
    """A keyword argument that a message names. As text, it has the spelling of the interface that is in use.

    Attributes:
        name: the argument's name. It is empty if the message names the whole `function`.
        value: the value that the message advises, if any, in types that JSON can hold.
        function: the function that takes the keyword, where that may not be the one that the user called.
        is_bare: whether Python shows the name alone, with no equals sign.

    >>> f"Add a penalty with {Keyword('l2', 1)}, or raise {Keyword('max_steps')}."
    'Add a penalty with l2=1, or raise max_steps=.'
    """

    name: str
    value: Any = None
    function: str | None = None
    is_bare: bool = False

    @classmethod
    def call(cls, function: str) -> Self:
        """A function of the library that the command offers as a flag, as `ebmjax.stream()` is `--stream`."""
        return cls("", function=function)

    def __str__(self) -> str:
        return _spelling.get()(self)


def keyword_name(name: str) -> str:
    """A keyword as the subject of a sentence: `max_steps` in Python, and `--max-steps` in the command."""
    return str(Keyword(name, is_bare=True))


def python_spelling(keyword: Keyword) -> str:
    """The keyword as it is typed in a call."""
    if not keyword.name:
        return f"ebmjax.{keyword.function}()"
    if keyword.is_bare:
        return keyword.name
    value = "" if keyword.value is None else repr(keyword.value)
    argument = f"{keyword.name}={value}"
    return argument if keyword.function is None else f"{keyword.function}'s {argument}"


_spelling: ContextVar[Callable[[Keyword], str]] = ContextVar("spelling of keywords", default=python_spelling)


@contextmanager
def spelling_keywords(spelling: Callable[[Keyword], str]) -> Iterator[None]:
    """Spell keywords with this function, in the messages that are made within the scope."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
