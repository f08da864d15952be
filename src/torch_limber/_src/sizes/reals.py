"""Floats computed from symbolic sizes, such as `1 / n`. They are carried to the device, and never reasoned about."""

from __future__ import annotations

import dataclasses
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

from .expr import Expr, Size, Undecided, substitute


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
_DEEPEST = 16


@dataclasses.dataclass(frozen=True)
class Real:
    op: str
    args: tuple[Size | float | Real, ...]
    depth: int

    @property
    def symbols(self) -> frozenset[int]:
        return frozenset().union(*[arg.symbols for arg in self.args if isinstance(arg, Expr | Real)])


def apply(op: str, *args: Size | float | Real) -> float | Real:
    if not any(isinstance(arg, Expr | Real) for arg in args):
        return float(OPERATIONS[op](*args))
    depth = 1 + max(arg.depth if isinstance(arg, Real) else 0 for arg in args)
    if depth > _DEEPEST:
        raise Undecided
    return Real(op, args, depth)


def substituted(number: Any, facts: Mapping[int, Size]) -> Any:
    """Any number, symbolic or not, with what is known put in."""
    if isinstance(number, Real):
        return apply(number.op, *(substituted(arg, facts) for arg in number.args))
    return substitute(number, facts) if isinstance(number, Expr) else number
