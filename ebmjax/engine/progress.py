"""A line on standard error that shows a long computation to be alive."""

import shutil
import sys
import time
from typing import Any, Self


class Progress:
    """Silent for the first two seconds, unless `enabled` is True. A terminal's line is rewritten; a log gets a few."""

    was_resumed = False

    def __init__(self, enabled: bool | None) -> None:
        self._live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._interval = 0.1 if self._live else 10.0
        self._start = time.monotonic()
        self._due = self._start + (0 if enabled else max(2, self._interval))
        self._enabled = enabled is not False and sys.stderr is not None
        self._shown = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown:
            print("\r" + " " * self._shown, end="\r", file=sys.stderr, flush=True)

    def resumed(self, state: Any) -> Any:
        """Begin a loop at this pytree. A subclass that keeps checkpoints gives the one where the loop had got to."""
        return state

    def keep(self, state: Any) -> None:
        """Record where the loop that began last has got to."""

    def update(self, text: str) -> None:
        if self._enabled and (now := time.monotonic()) >= self._due:
            self._due = now + self._interval
            line = f"{now - self._start:.0f} s  {text}"
            if self._live:
                line = line[: shutil.get_terminal_size().columns - 1].ljust(self._shown)
                self._shown = len(line)
            print("\r" * self._live + line, end="" if self._live else "\n", file=sys.stderr, flush=True)
