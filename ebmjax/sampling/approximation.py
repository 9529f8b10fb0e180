"""`Approximation`, the result of `log_partition` and `entropy`."""

import math
from typing import Any, NamedTuple, Self


class _ValueAndError(NamedTuple):
    value: Any
    error: Any
    method: str


class Approximation(_ValueAndError):
    """A `value` in nats and its Monte Carlo standard `error`, which is 0 when `method` is `exact`.

    It unpacks as those three. For a conditional model its numbers have an entry per row of y.

    Attributes:
        lower, upper: bounds that hold the true value in at least 95% of runs. They equal an exact value, and a bound
            that nothing supports is infinite.
        note: what the bounds assume. It is empty if the value is exact.
    """

    lower: Any = -math.inf
    upper: Any = math.inf
    note: str = ""

    def __new__(
        cls, value: Any, error: Any, method: str, lower: Any = -math.inf, upper: Any = math.inf, note: str = ""
    ) -> Self:
        approximation = super().__new__(cls, value, error, method)
        approximation.lower = lower
        approximation.upper = upper
        approximation.note = note
        return approximation

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        names = self._fields if self.method == "exact" else (*self._fields, "lower", "upper", "note")
        return f"Approximation({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
