"""Sorts scalars into *bands*, so that what a CPU kernel says of one value holds for those that come later.

A kernel refuses a number for its sign, or because a dtype cannot hold it. So it takes all of a band, or none.
"""

import bisect
import contextlib
import math
import operator
from collections.abc import Callable

import torch

from .expr import Expr, Undecided
from .parameters import compared, example, is_formula
from .reals import Real

_INTS = [*map(torch.iinfo, (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32))]
_FLOATS = torch.float8_e4m3fnuz, torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float
_HIGHS = [0, *(info.max for info in _INTS), *(torch.finfo(dtype).max for dtype in _FLOATS)]
#: Where each band but the first begins. An unsigned dtype takes an int down to minus its greatest.
EDGES = sorted(
    {*(float(-high) for high in _HIGHS), *(float(info.min) for info in _INTS)}
    | {math.nextafter(high, math.inf) for high in _HIGHS}
    | {float(info.max + 1) for info in _INTS}  # newer releases let a float round down to the greatest int
)
#: No dtype of 16 bits holds the first, and every wider one holds the second. Some kernels count up to a scalar.
_PAST_NARROW, _WIDE = 1 << 16, (1 << 31) - 1
REFUSALS = RuntimeError, IndexError, ValueError


def try_out(number: Expr | Real, kernel: Callable[[float], object]) -> None:
    """Raises `Undecided` if a kernel may refuse a symbolic scalar, so that it gets to see the value."""
    try:
        if is_formula(number):
            _guard(number, kernel)
        elif isinstance(number, Expr):
            kernel(int(min(number.high, _PAST_NARROW)))
    except REFUSALS:
        raise Undecided from None


def _guard(formula: Expr | Real, kernel: Callable[[float], object]) -> None:
    """A trace is held to one band only if the kernel is particular."""
    value = example(formula)
    with contextlib.suppress(*REFUSALS):
        for other in (-_PAST_NARROW, 0, _PAST_NARROW):
            kernel(type(value)(other))
        if compared(operator.ge, formula, -_WIDE) and compared(operator.le, formula, _WIDE):
            return
    bisect.bisect(EDGES, False, key=lambda edge: bool(compared(operator.lt, formula, edge)))  # for its comparisons
    kernel(value)
