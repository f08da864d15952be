"""The face that PyTorch calls: the node inside our `SymInt`, `SymBool` and `SymFloat`."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from .. import caches, interrupts
from ..threads import context
from ..torch_internals import symbolic as torch_symbolic
from . import parameters, reals
from .expr import (
    Atom,
    Expr,
    Size,
    Undecided,
    both,
    either,
    equal,
    lone_atom,
    maximum,
    memoized,
    minimum,
    product,
    provably,
    provably_nonnegative,
)
from .reals import Real
from .scope import Demand, Scope, defer

#: Where in its source C++ asks.
_Where: TypeAlias = str | int
_Method: TypeAlias = Callable[..., "SizeNode"]

SYMBOLIC = (Expr, Real)
SYM_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SYM_TYPE_OF: dict[type, type] = dict(zip((int, float, bool), SYM_TYPES))
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class Misjudged(RuntimeError):
    """PyTorch took a size not to be 1, and ran into a check. The size has been read since, so it may try again."""


@caches.lru(typed=True)
def _constant(number: int) -> SizeNode:
    return SizeNode(number, None, bool if type(number) is bool else int)


def _read_and_apply(function: Callable[..., float], *nodes: SizeNode) -> SizeNode:
    value = function(*(node.read() for node in nodes))
    return SizeNode(value, None, type(value))


def _binary(name: str, on_sizes: Callable[..., Size] | None, on_values: Callable[..., float] | None = None) -> _Method:
    """A method that stays symbolic where it can, and otherwise reads its operands."""
    on_values = on_values or getattr(operator, name)
    on_sizes = on_sizes and memoized(on_sizes)

    def method(self: SizeNode, other: SizeNode) -> SizeNode:
        a, b = self.expr, other.expr
        scope = self.home if isinstance(a, SYMBOLIC) else other.scope
        if scope is None or (other.home is not scope and isinstance(b, SYMBOLIC)):
            return _read_and_apply(on_values, self, other)
        try:
            if on_sizes is not None and self.pytype is not float and other.pytype is not float:
                return SizeNode(on_sizes(a, b), scope, bool if name in _COMPARISONS else self.pytype)
            if name in reals.OPERATIONS:
                return SizeNode(reals.apply(name, a, b), scope, float)
        except Undecided:
            pass
        if name in _COMPARISONS and (answer := parameters.compared(on_values, a, b)) is not None:
            return SizeNode(answer, None, bool)
        return _read_and_apply(on_values, self, other)

    return method


def _by_value(function: Callable[..., float]) -> _Method:
    return lambda *nodes: _read_and_apply(function, *nodes)


class _ShapeEnv:
    """The two questions that PyTorch's Python helpers put to a node's `shape_env`."""

    def evaluate_sym_node(
        self, node: SizeNode, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> float:
        return node.read() if fallback_value is None else node.guard_or(fallback_value)

    def _maybe_evaluate_static(self, number: Size | float | Real, **_: bool) -> float | None:
        return None if isinstance(number, SYMBOLIC) else number


#: What a signal's handler last raised during a read. PyTorch's parser of arguments keeps only its text.
signalled: list[BaseException] = []


class SizeNode:
    """A number together with the scope that its symbols belong to."""

    __slots__ = ("_expr", "_facts", "_number", "home", "is_bool", "is_int", "pytype")
    shape_env = _ShapeEnv()
    hint = _hint = None

    def __init__(self, number: Any, scope: Scope | None, pytype: type = int) -> None:
        self._number = self._expr = number
        self._facts: dict[int, Size] | None = None
        self.pytype = pytype
        #: C functions. They are quicker, and PyTorch would turn Ctrl-C in the first into a `TypeError`.
        self.is_int, self.is_bool = (pytype is int).__bool__, (pytype is bool).__bool__
        self.home = scope if isinstance(number, SYMBOLIC) else None

    @property
    def expr(self) -> Any:
        """The number in its simplest known form. A fact is never put in for good, since its check may yet fail."""
        home = self.home
        if home is None or not home.facts:
            return self._number
        if home.facts is not self._facts:
            self._expr, self._facts = reals.substituted(self._number, home.facts), home.facts
        return self._expr

    @property
    def scope(self) -> Scope | None:
        """Where the symbols that are still unknown belong."""
        home = self.home
        return home if home is None or not home.facts or isinstance(self.expr, SYMBOLIC) else None

    def read(self, *where: _Where) -> Any:
        number = self.expr
        if self.scope is not None:
            if context.tags:
                return context.tags.of(self, (number, self.home), *where)
            try:
                self.scope.read(number)
            except BaseException as error:
                signalled[:] = [error] if interrupts.is_signalled(error) else []
                raise
        return self.pytype(self.expr)

    int_ = bool_ = guard_int = guard_bool = guard_float = guard_size_oblivious = evaluate = read

    def guard_or(self, default: bool) -> bool:
        condition = self.expr
        if isinstance(condition, Expr):
            context.doubts = (condition, *context.doubts[:3])
            return default
        return bool(condition)

    def guard_or_false(self, *_where: _Where) -> bool:
        return self.guard_or(False)

    def guard_or_true(self, *_where: _Where) -> bool:
        return self.guard_or(True)

    def statically_known_true(self, *_where: _Where) -> bool:
        return provably(self.expr)

    def expect_true(self, file: str = "", line: int = 0) -> bool:
        """Leaves the condition to the device to check, where that is safe."""
        if self.home is None:
            return bool(self._number)
        condition, scope = self.expr, self.scope
        if scope is None:
            return bool(condition)
        demand = Demand(condition, *torch_symbolic.pending_check_error(file))
        atom = lone_atom(condition)
        if atom is None or not any(a.op == "zero" for a in (atom, *_conjuncts(atom))):
            return defer(demand) or scope.check(demand) or self.read()
        # Code that broadcasts assumes that neither size is 1 and then expects them to be equal. That is a guess.
        guessed = any(_asks_if_one(doubt, atom.symbols) for doubt in context.doubts)
        if (atom.op == "zero" and not guessed and scope.unify(atom.args[0], demand)) or self.read():
            return True
        if guessed:
            raise Misjudged(demand.message)
        return False

    add = _binary("add", operator.add)
    sub = _binary("sub", operator.sub)
    mul = _binary("mul", operator.mul)
    mod = _binary("mod", operator.mod)
    floordiv = int_floordiv = _binary("floordiv", operator.floordiv)
    truediv = int_truediv = float_truediv = _binary("truediv", None)
    pow = float_pow = _binary("pow", None)
    pow_by_natural = _binary("natural_pow", lambda a, b: product([a] * operator.index(b)), operator.pow)
    sym_min = _binary("min", minimum, min)
    sym_max = _binary("max", maximum, max)
    sym_and = and_ = _binary("and_", both)
    sym_or = or_ = _binary("or_", either)
    _eq = _binary("eq", equal)
    ne = _binary("ne", lambda a, b: 1 - equal(a, b))
    lt = _binary("lt", operator.lt)
    le = _binary("le", operator.le)
    gt = _binary("gt", operator.gt)
    ge = _binary("ge", operator.ge)

    bitwise_and, bitwise_or, bitwise_xor = map(_by_value, (operator.and_, operator.or_, operator.xor))
    lshift, rshift = map(_by_value, (operator.lshift, operator.rshift))
    is_integer = _by_value(float.is_integer)
    sym_cos, sym_cosh, sym_sin, sym_sinh = map(_by_value, (math.cos, math.cosh, math.sin, math.sinh))
    sym_tan, sym_tanh, sym_log2 = map(_by_value, (math.tan, math.tanh, math.log2))
    sym_asin, sym_acos, sym_atan = map(_by_value, (math.asin, math.acos, math.atan))

    def eq(self, other: SizeNode) -> SizeNode:
        """Autograd compares each gradient's sizes with its tensor's, which are the very same nodes."""
        return _constant(True) if other is self and self.pytype is int else self._eq(other)

    def neg(self) -> SizeNode:
        return self.mul(self.wrap_int(-1))

    def abs(self) -> SizeNode:
        return self.sym_max(self.neg())

    def sym_not(self) -> SizeNode:
        return SizeNode(1 - self.expr, self.scope, bool)

    def sym_float(self) -> SizeNode:
        return self if self.pytype is float else self.mul(self.wrap_float(1.0))

    def sym_sqrt(self) -> SizeNode:
        return self.pow(self.wrap_float(0.5))

    def sym_ite(self, then: SizeNode, otherwise: SizeNode) -> SizeNode:
        return then if self.read() else otherwise

    def sym_sum(self, nodes: Sequence[SizeNode]) -> SizeNode:
        total = self.wrap_int(0)
        for node in nodes:
            total = total.add(node)
        return total

    def floor(self) -> SizeNode:
        return self._rounded_down(math.floor)

    def ceil(self) -> SizeNode:
        return _read_and_apply(math.ceil, self) if self.pytype is float else self

    def trunc(self) -> SizeNode:
        return self._rounded_down(math.trunc)

    def _rounded_down(self, rounding: Callable[[float], int]) -> SizeNode:
        if isinstance(self.expr, Real) and (size := reals.floored(self.expr)) is not None:
            return SizeNode(size, self.scope)
        return _read_and_apply(rounding, self) if self.pytype is float else self

    def round(self, ndigits: int | None = None) -> SizeNode:
        return _read_and_apply(lambda value: round(value, ndigits), self)

    def clone(self) -> SizeNode:
        return self

    pos = clone

    wrap_int = staticmethod(_constant)

    def wrap_float(self, number: float) -> SizeNode:
        return SizeNode(number, None, float)

    def wrap_bool(self, number: bool) -> SizeNode:
        return SizeNode(number, None, bool)

    def is_float(self) -> bool:
        return self.pytype is float

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return isinstance(self.expr, SYMBOLIC)

    def has_hint(self) -> bool:
        return not self.is_symbolic()

    def is_constant(self) -> bool:
        return self.pytype is not float and not self.is_symbolic()

    def maybe_as_int(self) -> int | None:
        home = self.home
        if home is not None and not home.facts:  # C++ asks this several times for each operator
            return None
        return self.expr if self.pytype is int and self.scope is None else None

    def str(self) -> builtins.str:
        number = self.expr
        if self.scope is None:
            return repr(self.pytype(number))
        return f"<={number.high}" if self.pytype is int and number.high < math.inf else "?"

    _graph_repr = str

    # C++ asks these of the first symbolic size, about a whole layout. The layout package fills them in.
    is_contiguous: _Method
    is_channels_last_contiguous_2d: _Method
    is_channels_last_contiguous_3d: _Method
    is_channels_last_strides_2d: _Method
    is_channels_last_strides_3d: _Method
    is_non_overlapping_and_dense: _Method


def _conjuncts(atom: Atom) -> list[Atom]:
    inner = [found for arg in atom.args if (found := lone_atom(arg))] if atom.op == "min" else []
    return inner + [deeper for found in inner for deeper in _conjuncts(found)]


def _asks_if_one(condition: Expr, symbols: frozenset[int]) -> bool:
    atom = lone_atom(condition) or lone_atom(1 - condition)
    return atom is not None and atom.op == "zero" and atom.args[0].low < 0 and not atom.symbols.isdisjoint(symbols)


def to_torch(number: Any, scope: Scope | None) -> Any:
    """`number` as PyTorch wants it: itself if it is plain, and otherwise a `SymInt` or `SymFloat`."""
    if not isinstance(number, SYMBOLIC):
        return number
    assert scope is not None
    pytype = int if isinstance(number, Expr) else float
    return _SYM_TYPE_OF[pytype](SizeNode(number, scope, pytype))


def node_of(number: Any) -> SizeNode | None:
    return number.node if isinstance(number, SYM_TYPES) and isinstance(number.node, SizeNode) else None


def unwrapped(number: Any) -> Any:
    """The plain number or the expression behind `number`, whichever scope it is from."""
    return node.expr if type(number) is not int and (node := node_of(number)) else number


def concrete(number: Any) -> Any:
    """The plain number behind `number`, read from the device if need be."""
    return node.read() if (node := node_of(number)) else number


def bounds(size: int | torch.SymInt) -> tuple[int | None, int | None]:
    """The least and the greatest value that `size` can have. Either is None where there is no bound."""
    number = unwrapped(size)
    if not isinstance(number, Expr):
        return operator.index(number), operator.index(number)
    low = max(number.low, 0) if provably_nonnegative(number) else number.low
    return None if low == -math.inf else low, None if number.high == math.inf else number.high  # type: ignore[return-value]
