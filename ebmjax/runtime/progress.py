"""What standard error shows of a long computation: its stage, the time taken and the time left."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from ..errors import printable

if TYPE_CHECKING:
    import rich.progress

# The seconds before a terminal shows its bar.
_TERMINAL_DELAY = 2.0
# The least seconds before each line of a log.
_LOG_INTERVAL = 10.0


class Progress:
    """Shows a bar in a terminal, and elsewhere prints a line now and then.

    If `enabled` is None it waits a while, so that a short computation shows nothing. If False it never shows anything.
    """

    def __init__(self, enabled: bool | None) -> None:
        self._enabled = enabled is not False and sys.stderr is not None
        self._is_terminal = self._enabled and sys.stderr.isatty()
        self._start = time.monotonic()
        delay = _TERMINAL_DELAY if self._is_terminal else _LOG_INTERVAL
        self._due = self._start + (0 if enabled else delay)
        self._bar: rich.progress.Progress | None = None
        self._share: float | None = None
        # When this stage's first report came, and the share that was then done.
        self._first_report = (self._start, 0.0)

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
        text = printable(text)
        if left is not None:
            text += f"; about {timedelta(seconds=round(left))} left"
        taken = now - self._start
        if self._is_terminal:
            self._draw(text, share)
        else:
            print(f"{taken:.0f} s  {text}", file=sys.stderr, flush=True)
            self._due = now + max(_LOG_INTERVAL, taken / 10)

    def _time_left(self, share: float | None, now: float) -> float | None:
        """The seconds left, at the pace since the stage's first report, which leaves out the time spent compiling.

        A share that is smaller than the last one begins a new stage.
        """
        previous = self._share
        self._share = share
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
    bar.console.show_cursor()  # A killed process could not restore a hidden cursor.
    return bar
