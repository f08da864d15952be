"""Interval arithmetic. It bounds expressions when they are built, and gives them capacities when they are planned."""

import math
from collections.abc import Callable
from typing import TypeAlias

#: Closed at both ends. An end is an int, or an infinite float.
Interval: TypeAlias = tuple[float, float]


def add(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def mul(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def floordiv(a: Interval, b: Interval) -> Interval:
    """For a divisor that is known to be positive."""
    corners = [x if math.isinf(x) else -(x < 0) if y == math.inf else x // max(y, 1) for x in a for y in b]
    return min(corners), max(corners)


def mod(a: Interval, b: Interval) -> Interval:
    """For a divisor that is known to be positive."""
    return 0, min(b[1] - 1, a[1]) if a[0] >= 0 else b[1] - 1


OPERATIONS: dict[str, Callable[..., Interval]] = {
    "add": add,
    "mul": mul,
    "floordiv": floordiv,
    "mod": mod,
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "nonnegative": lambda _: (0, 1),
    "zero": lambda _: (0, 1),
}
