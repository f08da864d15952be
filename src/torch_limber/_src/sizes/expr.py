"""Symbolic integers: polynomials over atoms, in a normal form, with bounds.

Expressions are pure and interned, so `==` is identity and means "provably the same". A symbol is named by its
position in a `Scope`, which makes the expressions of one training step the very objects of the next.
A condition is an expression whose value is 0 or 1.
"""

from __future__ import annotations

import collections
import functools
import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from .. import caches, tuning
from . import intervals

#: Past this length of text an expression costs more to carry than its value costs to read.
LONGEST = 600
_PROOF_DEPTH = 5
_POINTS_TRIED = 48

# Typed, because 2.0 must not be taken for the 2 that it equals.
memoized = caches.lru(tuning.MANY_ENTRIES, typed=True)


class Undecided(Exception):
    """A question about a size, which may be given, that only the device can answer. The dispatcher reads it."""


def undecided(condition: Size) -> Size:
    return condition


#: While a trace is recorded, this answers the conditions on its parameters.
decided: Callable[[Size], Size] = undecided


class Atom:
    """What a polynomial cannot look into: a symbol, or an operation from `intervals.OPERATIONS`."""

    __slots__ = ("__weakref__", "args", "high", "low", "name", "op", "symbols")

    def __init__(self, op: str, args: tuple[Any, ...]) -> None:
        self.op, self.args = op, args
        if op == "symbol":
            index, self.low, self.high = args
            self.name, self.symbols = f"s{index}", frozenset([index])
        else:
            self.low, self.high = intervals.OPERATIONS[op](*map(interval, args))
            self.name = f"{op}({', '.join(map(repr, args))})"
            self.symbols = frozenset().union(*(arg.symbols for arg in args if type(arg) is Expr))


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Expr:
    """A sum of monomials with integer coefficients. Never a constant: those are plain ints."""

    __slots__ = ("__weakref__", "high", "low", "name", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.low, self.high = functools.reduce(intervals.add, (_term_interval(*term) for term in terms))
        self.name = " + ".join("*".join([str(c)] * (c != 1 or not m) + [a.name for a in m]) for m, c in terms)
        self.symbols: frozenset[int] = frozenset().union(*(atom.symbols for m, _ in terms for atom in m))
        if len(self.name) > LONGEST:
            raise Undecided

    def __repr__(self) -> str:
        return self.name

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _mul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return _mul(self, -1)

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _mod(other, self)

    def __ge__(self, other: Size) -> Size:
        return _nonnegative(self - other)

    def __gt__(self, other: Size) -> Size:
        return _nonnegative(self - other - 1)

    def __le__(self, other: Size) -> Size:
        return _nonnegative(other - self)

    def __lt__(self, other: Size) -> Size:
        return _nonnegative(other - self - 1)

    def __bool__(self) -> bool:
        if self.low > 0 or self.high < 0:
            return True
        if decided is not undecided and isinstance(is_zero := _zero(self), int):
            return not is_zero
        raise Undecided(self)

    def __index__(self) -> int:
        raise Undecided(self)


Size: TypeAlias = int | Expr

_atoms: weakref.WeakValueDictionary[tuple[Any, ...], Atom] = weakref.WeakValueDictionary()
_exprs: weakref.WeakValueDictionary[Terms, Expr] = weakref.WeakValueDictionary()


def interval(size: Size) -> intervals.Interval:
    return (size.low, size.high) if isinstance(size, Expr) else (size, size)


def _term_interval(monomial: Monomial, coefficient: int) -> intervals.Interval:
    return functools.reduce(intervals.mul, [interval(coefficient), *((atom.low, atom.high) for atom in monomial)])


def terms_of(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    if not isinstance(size, numbers.Integral):
        raise Undecided  # a polynomial has no place for a float, so such arithmetic needs the size's value
    return (((), int(size)),) if size else ()


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in merged.items() if c), key=lambda t: (-len(t[0]), [a.name for a in t[0]]))
    if not kept or not kept[0][0]:
        return merged.get((), 0)
    key = tuple(kept)
    found = _exprs.get(key)
    return _exprs.setdefault(key, Expr(key)) if found is None else found


def _atom(op: str, *args: Any) -> Size:
    atom = _atoms.get((op, args)) or _atoms.setdefault((op, args), Atom(op, args))
    return int(atom.low) if atom.low == atom.high else polynomial([((atom,), 1)])


@memoized
def symbol(index: int, low: int, high: float) -> Size:
    return _atom("symbol", index, low, high)


def lone_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more."""
    if isinstance(size, Expr) and len(size.terms) == 1 and size.terms[0][1] == 1 and len(size.terms[0][0]) == 1:
        return size.terms[0][0][0]
    return None


def atoms_of(size: Size) -> list[Atom]:
    """Those inside other atoms too."""
    outer = [atom for monomial, _ in terms_of(size) for atom in monomial]
    return outer + [inner for atom in outer if atom.op != "symbol" for arg in atom.args for inner in atoms_of(arg)]


@memoized
def _add(a: Size, b: Size) -> Size:
    return polynomial(terms_of(a) + terms_of(b))


@memoized
def _mul(a: Size, b: Size) -> Size:
    pairs = ((m + n, c * d) for m, c in terms_of(a) for n, d in terms_of(b))
    return polynomial((tuple(sorted(m, key=lambda atom: atom.name)), c) for m, c in pairs)


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Some `(q, r)` with `a == q * b + r`, moving into `q` all that visibly divides."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    return _divide(a, b)


@memoized
def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Long division. Terms are sorted by degree, so each round leaves only later ones to divide."""
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    lead, factor = terms_of(b)[0]
    for monomial, coefficient in terms_of(a):
        rest = collections.Counter(monomial)
        rest.subtract(lead)
        times = coefficient // factor if coefficient % factor == 0 or not monomial else 0
        if times and min(rest.values(), default=0) >= 0:
            step = polynomial([(tuple(rest.elements()), times)])
            quotient, remainder = _divide(a - step * b, b)
            return step + quotient, remainder
    return 0, a


def exact_quotient(a: Size, b: Size) -> Size | None:
    quotient, remainder = divide(a, b)
    return quotient if remainder == 0 else None


@memoized
def _floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, int) and b <= 0:
        return -a // -b if b else 1 // b
    if not provably_nonnegative(b - 1):
        raise Undecided
    quotient, remainder = divide(a, b)
    if isinstance(b, int) and (common := math.gcd(b, *(c for _, c in terms_of(remainder)))) > 1:
        remainder, b = divide(remainder, common)[0], b // common
    return quotient + _atom("floordiv", remainder, b)


@memoized
def _mod(a: Size, b: Size) -> Size:
    if not provably_nonnegative(b - 1):
        return a - a // b * b
    remainder = divide(a, b)[1]
    wraps = remainder // b
    return remainder - wraps * b if isinstance(wraps, int) else _atom("mod", remainder, b)


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("max", a, b)


@memoized
def _extreme(op: str, a: Size, b: Size) -> Size:
    for small, large in ((a, b), (b, a)):
        if provably_nonnegative(large - small):
            return small if op == "min" else large
    if decided is not undecided and isinstance(is_rising := _nonnegative(b - a), int):
        return a if is_rising == (op == "min") else b
    for one, other in ((a, b), (b, a)):  # max(max(x, y) + c, z) is max(x + c, z) if z hides y + c
        if isinstance(one, Expr):
            shift = dict(one.terms).get((), 0)
            inner = lone_atom(one - shift)
            for kept, hidden in (inner.args, inner.args[::-1]) if inner and inner.op == op else ():
                if provably_nonnegative((other - hidden - shift) * (1 if op == "max" else -1)):
                    return APPLY[op](kept + shift, other)
    return _atom(op, *sorted((a, b), key=lambda size: (isinstance(size, int), repr(size))))


def provably_nonnegative(size: Size) -> bool:
    try:
        return _prove(size, _PROOF_DEPTH) if isinstance(size, Expr) else size >= 0
    except Undecided:  # a step of the proof grew too long
        return False


@memoized
def _prove(size: Size, depth: int) -> bool:
    """Interval arithmetic, helped by splitting cases on `min` and `max` and by relaxing floors."""
    low, high = interval(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    alternatives = []
    for monomial, coefficient in terms_of(size):
        for i, atom in enumerate(monomial):
            factor = polynomial([(monomial[:i] + monomial[i + 1 :], coefficient)])
            rest = size - polynomial([(monomial, coefficient)])
            positive, negative = interval(factor)[0] >= 0, interval(factor)[1] <= 0
            if atom.op in ("min", "max"):
                cases = [rest + factor * arg for arg in atom.args]
                if not (positive if atom.op == "max" else negative):
                    return all(_prove(case, depth - 1) for case in cases)
                alternatives += cases
            elif atom.op == "floordiv" and isinstance(atom.args[1], int) and (positive or negative):
                top, bottom = atom.args
                alternatives.append(rest * bottom + factor * (top - (bottom - 1) * positive) + bottom - 1)
    return any(_prove(case, depth - 1) for case in alternatives)


@memoized
def _nonnegative(size: Size) -> Size:
    if provably_nonnegative(size):
        return 1
    return 0 if provably_nonnegative(-size - 1) else decided(_atom("nonnegative", size))


def equal(a: Size, b: Size) -> Size:
    """The condition `a == b`. It is the constant 1 only for identical expressions, which share a capacity."""
    return 1 if a == b else 0 if isinstance(a, int) and isinstance(b, int) else _zero(a - b)


@memoized
def _zero(size: Size) -> Size:
    if isinstance(size, int):
        return int(size == 0)
    if provably_nonnegative(size - 1) or provably_nonnegative(-size - 1):
        return 0
    common = math.gcd(*(c for m, c in size.terms if m)) * (1 if size.terms[0][1] > 0 else -1)
    reduced = exact_quotient(size, common)
    return 0 if reduced is None else decided(_atom("zero", reduced))


def both(a: Size, b: Size) -> Size:
    return minimum(a, b)


def either(a: Size, b: Size) -> Size:
    return maximum(a, b)


def provably(condition: Size) -> bool:
    return condition == 1


APPLY: dict[str, Callable[..., Size]] = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": minimum,
    "max": maximum,
    "nonnegative": lambda a: _nonnegative(a),
    "zero": lambda a: equal(a, 0),
}


def rewrite(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """`size` with each atom for which `replace` has an answer replaced by it."""

    def visit(atom: Atom) -> Size:
        if (replaced := replace(atom)) is not None:
            return replaced
        if atom.op == "symbol":
            return symbol(*atom.args)
        return APPLY[atom.op](*(rewrite(arg, replace) for arg in atom.args))

    if isinstance(size, int):
        return size
    return sum(product(map(visit, monomial)) * coefficient for monomial, coefficient in size.terms)


def substitute(size: Size, facts: Mapping[int, Size]) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(facts):
        return size
    return rewrite(size, lambda atom: facts.get(atom.args[0]) if atom.op == "symbol" else None)


def typical(size: Size) -> int:
    """A value that `size` could have, and a large one. It must never stand in for the size."""
    return size if isinstance(size, int) else typical_together((size,))[0]


@memoized
def typical_together(sizes: tuple[Expr, ...]) -> tuple[int, ...]:
    """Values that `sizes` could have at once, with as few as possible under 2. They order strides."""
    tried = []
    # Large symbols do not make `6 - n` or `n - m` large, so other points between the bounds are tried too.
    for attempt in range(_POINTS_TRIED):
        found = tuple(int(rewrite(size, functools.partial(_at_point, attempt))) for size in sizes)
        if min(found) >= 2:
            return found
        tried.append(found)
    return max(tried, key=lambda found: sum(min(value, 2) for value in found))


def _at_point(attempt: int, atom: Atom) -> int | None:
    if atom.op != "symbol":
        return None
    span = int(min(atom.high - atom.low, 1 << 20))
    return int(atom.low) + (hash((attempt, atom.args[0])) % (span + 1) if attempt else span)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)
