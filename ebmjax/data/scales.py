"""The steps of a numeric scale, including those that nobody chose."""

import math
from collections.abc import Sequence
from fractions import Fraction

from .cells import MOST_LEVELS, Level, is_number
from .labels import missing_codes


def with_empty_steps(levels: Sequence[Level], other_scales: Sequence[Sequence[Level]] = ()) -> list[Level]:
    """Fill the gaps between increasing numbers, so that the levels are evenly spaced.

    The step is the largest that reaches every number, or 1 if one of `other_scales` counts by ones over their range.
    The levels are left as they are if they are not all numbers, if one looks like a code for missing, or if most
    steps would be empty.

    >>> with_empty_steps([1, 2, 4, 5]), with_empty_steps([0, 25, 100]), with_empty_steps([1, 2, 3, 99])
    ([1, 2, 3, 4, 5], [0, 25, 50, 75, 100], [1, 2, 3, 99])
    >>> with_empty_steps([1, 3, 5]), with_empty_steps([1, 3, 5], [[1, 2, 3, 4, 5]])
    ([1, 3, 5], [1, 2, 3, 4, 5])
    """
    are_spins = list(levels) == [-1, 1]
    if len(levels) < 2 or are_spins or not all(map(is_number, levels)) or missing_codes(levels):
        return list(levels)
    numbers = [Fraction(str(level)) for level in levels]
    low = numbers[0]
    high = numbers[-1]
    denominator = math.lcm(*(number.denominator for number in numbers))
    step = Fraction(math.gcd(*(int((number - low) * denominator) for number in numbers)), denominator)
    if denominator == 1 and step > 1 and any(_counts_by_ones(scale, int(low), int(high)) for scale in other_scales):
        step = Fraction(1)
    count = (high - low) // step + 1
    if not len(levels) < count <= min(2 * len(levels), MOST_LEVELS):
        return list(levels)
    steps = [low + i * step for i in range(count)]
    return [int(number) if number.denominator == 1 else float(number) for number in steps]


def _counts_by_ones(scale: Sequence[Level], low: int, high: int) -> bool:
    return high - low < len(scale) and set(range(low, high + 1)) <= set(scale)
