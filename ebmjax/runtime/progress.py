"""What standard error shows of a long computation: its stage, the time taken and the time left."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from ..errors import printable

if TYPE_CHECKING:
    import rich.progress

_TERMINAL_DELAY, _LOG_INTERVAL = 2.0, 10.0  # seconds


class Progress:
    """A bar in a terminal, and elsewhere a line now and then. Both wait a while, unless `enabled` is True."""

    def __init__(self, enabled: bool | None) -> None:
        self._enabled = enabled is not False and sys.stderr is not None
        self._is_terminal = self._enabled and sys.stderr.isatty()
        self._start = time.monotonic()
        delay = _TERMINAL_DELAY if self._is_terminal else _LOG_INTERVAL
        self._due = self._start + (0 if enabled else delay)
        self._bar: rich.progress.Progress | None = None
        self._share: float | None = None
        self._first_report = (self._start, 0.0)  # of this stage: when it came, and the share then done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, text: str, share: float | None = None) -> None:
        """Say what is being done, and what `share` of this stage is over, if that is known."""
        now = time.monotonic()
        left = self._time_left(share, now)
        if not self._enabled or now < self._due:
            return
        text = printable(text) + ("" if left is None else f"; about {timedelta(seconds=round(left))} left")
        taken = now - self._start
        if self._is_terminal:
            self._draw(text, share)
        else:
            print(f"{taken:.0f} s  {text}", file=sys.stderr, flush=True)
            self._due = now + max(_LOG_INTERVAL, taken / 10)

    def _time_left(self, share: float | None, now: float) -> float | None:
        """By the pace since the stage's first report, which leaves out compilation. A share that falls starts anew."""
        previous, self._share = self._share, share
        if share is None:
            return None
        if previous is None or share < previous:
            self._first_report = (now, share)
        then, share_then = self._first_report
        return (now - then) * (1 - share) / (share - share_then) if share > share_then else None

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
    bar.console.show_cursor()  # which a killed process could not restore
    return bar
