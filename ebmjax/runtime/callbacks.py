"""What a loop on the host calls between its visits to the device."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from .progress import Progress


class Checkpoint(Protocol):
    """Where the loops of one fit keep their states, which are pytrees."""

    def resumed(self, state: Any) -> Any:
        """Begin a loop at this state, or give the one that the loop had already reached."""

    def keep(self, state: Any) -> None:
        """Record the state of the loop that began last."""


class NoCheckpoint:
    """Every loop starts afresh."""

    def resumed(self, state: Any) -> Any:
        return state

    def keep(self, state: Any) -> None:
        pass


@dataclass(frozen=True)
class Callbacks:
    """By default they show nothing and keep nothing."""

    progress: Progress = field(default_factory=lambda: Progress(False))
    checkpoint: Checkpoint = field(default_factory=NoCheckpoint)
