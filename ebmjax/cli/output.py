"""Results to standard output, and notes to standard error."""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any

from ..errors import printable


def strict(value: Any) -> Any:
    """A number as JSON can hold it: null in place of NaN and infinity."""
    return float(value) if math.isfinite(value) else None


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False), flush=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
