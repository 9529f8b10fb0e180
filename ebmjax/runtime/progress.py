"""What standard error shows of a long computation: its stage, the time taken and the time left.

Each piece of work opens a `Progress`. Nested ones share the outermost one's display and obey its `progress=False`, so
no function needs to pass either on. The display has its own thread, and so appears even during one long compiled call.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from inspect import signature
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from ..errors import printable

if TYPE_CHECKING:
    import rich.progress

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The seconds before a terminal shows its bar.
_TERMINAL_DELAY = 2.0
# The least seconds before each line of a log.
_LOG_INTERVAL = 10.0
# The seconds between two looks at the clock by the display's thread.
_TICK = 1.0

_innermost: ContextVar["Progress | None"] = ContextVar("progress", default=None)


def inherited_progress() -> bool | None:
    """False if the work that is running was told to show no progress, and otherwise None."""
    outer = _innermost.get()
    return None if outer is None or outer.is_enabled else False


class Progress:
    """A scope of work. It shows a bar in a terminal, and elsewhere prints a line now and then.

    If `enabled` is None it waits a while, so that a short computation shows nothing. If False it never shows anything,
    and neither does the work within it. The `title` is shown until the first `update`.
    """

    def __init__(self, enabled: bool | None, title: str = "") -> None:
        self._setting = inherited_progress() if enabled is None else enabled
        self.is_enabled = self._setting is not False and sys.stderr is not None
        self.text = title
        self.share: float | None = None
        self.expected_end: float | None = None
        self._display: _Display | None = None
        # When this stage's first report came, and the share that was then done.
        self._first_report = (0.0, 0.0)

    def __enter__(self) -> Self:
        outer = _innermost.get()
        self._display = None if outer is None else outer._display
        if self.is_enabled and (self._display is None or self._display.is_closed):
            self._display = _Display()
        if self._display is not None:
            self._display.add(self, at_once=bool(self._setting))
        self._token = _innermost.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _innermost.reset(self._token)
        if self._display is not None:
            self._display.remove(self)

    def update(self, text: str, share: float | None = None) -> None:
        """Say what is being done, and what `share` of this stage is over, if that is known."""
        if self.is_enabled and self._display is not None:
            now = time.monotonic()
            self.expected_end = self._end_at_this_pace(share, now)
            self.text = text
            self.share = share
            self._display.refresh(now)

    def _end_at_this_pace(self, share: float | None, now: float) -> float | None:
        """When the stage will end, at the pace since its first report, which leaves out the time spent compiling.

        A share that is smaller than the last one begins a new stage.
        """
        if share is None:
            return None
        if self.share is None or share < self.share:
            self._first_report = (now, share)
        then, share_then = self._first_report
        return now + (now - then) * (1 - share) / (share - share_then) if share > share_then else None


@contextmanager
def stage(text: str, enabled: bool | None = None) -> Iterator[Progress]:
    """A `Progress` that begins by saying what is being done."""
    with Progress(enabled) as progress:
        progress.update(text)
        yield progress


@contextmanager
def counted(text: str, cases: int) -> Iterator[Iterator[int]]:
    """A `stage` that gives the numbers of these many cases, and shows how many of them the caller has finished."""

    def numbers(progress: Progress) -> Iterator[int]:
        for done in range(cases):
            if cases > 1:
                progress.update(f"{text}: {done:,} of {cases:,} cases", done / cases)
            yield done

    with stage(text) as progress:
        yield numbers(progress)


def with_progress(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public function within a `Progress` that bears its name, and that obeys the keyword `progress`."""
    takes_keyword = "progress" in signature(function).parameters

    @wraps(function)
    def shown(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        enabled: Any = keywords.get("progress") if takes_keyword else keywords.pop("progress", None)
        with Progress(enabled, function.__name__):
            return function(*arguments, **keywords)

    return shown


class _Display:
    """The bar or the log that nested scopes share. It closes when the last of them ends."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        delay = _TERMINAL_DELAY if self._is_terminal else _LOG_INTERVAL
        self._due = self._start + delay
        self._scopes: list[Progress] = []
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_showing, args=(delay,), daemon=True).start()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def add(self, scope: Progress, at_once: bool) -> None:
        with self._lock:
            self._scopes.append(scope)
            if at_once:
                self._due = self._start

    def remove(self, scope: Progress) -> None:
        with self._lock:
            self._scopes.remove(scope)
            if not self._scopes:
                self._closed.set()
                if self._bar is not None:
                    self._bar.stop()

    def _keep_showing(self, delay: float) -> None:
        while not self._closed.wait(min(delay, threading.TIMEOUT_MAX)):
            self.refresh(time.monotonic())
            delay = _TICK

    def _shown_scope(self) -> Progress | None:
        """The outermost scope that knows its share, as it tells how much is left, or else the innermost with a text."""
        counting = [scope for scope in self._scopes if scope.share is not None]
        speaking = [scope for scope in reversed(self._scopes) if scope.text or not scope.is_enabled]
        scope = next(iter(counting + speaking), None)
        return scope if scope is not None and scope.is_enabled else None

    def refresh(self, now: float) -> None:
        """Redraw the bar or print a line, if one is due."""
        with self._lock:
            scope = self._shown_scope() if now >= self._due else None
            if scope is None:
                return
            text = printable(scope.text)
            end = scope.expected_end
            if end is not None and end >= now:
                text += f"; about {timedelta(seconds=round(end - now))} left"
            taken = now - self._start
            if self._is_terminal:
                self._draw(text, scope.share)
            else:
                print(f"{taken:.0f} s  {text}", file=sys.stderr, flush=True)
                self._due = now + max(_LOG_INTERVAL, taken / 10)

    def _draw(self, text: str, share: float | None) -> None:
        if self._bar is None:
            self._bar = _started_bar(self._start)
        (task,) = self._bar.tasks
        task.total = None if share is None else 1
        self._bar.update(task.id, description=text, completed=min(share or 0, 0.999))


def _started_bar(start: float) -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TimeElapsedColumn(), BarColumn(15), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4)
    bar.add_task("")
    bar.tasks[0].start_time = start
    bar.start()
    bar.console.show_cursor()  # A killed process could not restore a hidden cursor.
    return bar
