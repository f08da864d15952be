"""Floats computed from symbolic sizes, such as `1 / n`. They are carried to the device, and hardly reasoned about."""

from __future__ import annotations

import dataclasses
import fractions
import math
import operator
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import caches
from .expr import Expr, Size, Undecided, provably_nonnegative, substitute


def from_bits(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


#: Each works on Python numbers and on arrays alike, but the last, which makes a float of a trace's parameter.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "sub": operator.sub,
    "truediv": operator.truediv,
    "pow": operator.pow,
    "from_bits": from_bits,
}
_DEEPEST = 24
_MOST_TRIED = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Real:
    """Equal ones are one object, so a deep one hashes as quickly as any."""

    op: str
    args: tuple[Size | float | Real, ...]
    depth: int

    @property
    def symbols(self) -> frozenset[int]:
        return frozenset().union(*[arg.symbols for arg in self.args if isinstance(arg, Expr | Real)])


_interned: weakref.WeakValueDictionary[tuple[object, ...], Real] = weakref.WeakValueDictionary()


def apply(op: str, *args: Size | float | Real) -> float | Real:
    if not any(isinstance(arg, Expr | Real) for arg in args):
        return float(OPERATIONS[op](*args))
    depth = 1 + max(arg.depth if isinstance(arg, Real) else 0 for arg in args)
    if depth > _DEEPEST:
        raise Undecided
    key = op, *[arg if isinstance(arg, Expr | Real) else repr(arg) for arg in args]
    return _interned.get(key) or _interned.setdefault(key, Real(op, args, depth))


def floored(number: Real) -> Size | None:
    """A size times a plain float, rounded down. None unless integers give the same for every value of the size."""
    if number.op != "mul":
        return None
    size, factor = sorted(number.args, key=lambda arg: isinstance(arg, int | float))
    if isinstance(size, Real) and size.op == "mul" and size.args[1] == 1:  # that is how a size becomes a float
        size = size.args[0]
    if not (isinstance(size, Expr) and provably_nonnegative(size) and isinstance(factor, int | float)):
        return None
    fraction = _as_fraction(factor, size.high) if 0 < factor < 1024 else None
    return None if fraction is None else size * fraction.numerator // fraction.denominator


@caches.lru()
def _as_fraction(factor: float, bound: float) -> fractions.Fraction | None:
    """A fraction that scales every size up to a bound just as the float does."""
    fraction = fractions.Fraction(factor)
    if fraction.numerator < 1024:  # a product with so few bits is exact, whatever the size
        return fraction
    if bound > _MOST_TRIED:
        return None
    fraction, sizes = fraction.limit_denominator(1000), np.arange(math.floor(bound) + 1)
    agrees = np.array_equal(sizes * fraction.numerator // fraction.denominator, np.floor(sizes * factor))
    return fraction if agrees else None


def substituted(number: Any, facts: Mapping[int, Size]) -> Any:
    """Any number, symbolic or not, with what is known put in."""
    if isinstance(number, Real):
        return apply(number.op, *(substituted(arg, facts) for arg in number.args))
    return substitute(number, facts) if isinstance(number, Expr) else number
