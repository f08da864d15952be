"""Sizes and floats that the host knows, but that a trace leaves open so that it holds for other values too.

A parameter is a symbol, numbered below 0, with an *example*: its value in the call that is being recorded. A comparison
of parameters is answered from the examples, and the answer is kept as a *guard*, which every replay has to meet.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable
from typing import TypeAlias, TypeGuard

from . import expr, reals
from .expr import Expr, Size, exact_quotient, lone_atom, substitute, symbol
from .reals import Real
from .scope import Scope

Number: TypeAlias = Size | float | Real
Comparison: TypeAlias = Callable[..., float]

#: No two recordings share a symbol, so nothing that is cached for one can rest on the guards of another.
_indices = itertools.count(-1 << 10, -1)
#: In a fragment's packed numbers a formula is this plus its place: bits that nobody would choose for an int or a float.
MARK = 0x1D3C_9A71 << 32


class Parameters:
    """Those of one recording. While it is open, as one is at most, they answer the questions that are put to them."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.examples: dict[int, Size] = {}
        #: The value that each of these expressions has to have.
        self.guards: dict[Expr, Size] = {}
        #: Likewise the answers of comparisons between floats.
        self.comparisons: dict[tuple[Comparison, Number, Number], bool] = {}
        self.formulas: dict[Expr | Real, int] = {}

    def __enter__(self) -> None:
        global _open
        _open, expr.decided = self, self._decided

    def __exit__(self, *_: object) -> None:
        global _open
        _open, expr.decided = None, expr.undecided

    def new(self, example: int, low: float = 2) -> Size:
        index = next(_indices)
        self.examples[index] = example
        return symbol(index, low, math.inf)

    def determine(self, number: Number) -> bool:
        """Whether a number is symbolic, and follows from the parameters alone."""
        return isinstance(number, Expr | Real) and number.symbols <= self.examples.keys()

    def fix(self, number: Expr | Real | None) -> bool:
        """Gives up some generality to know a number, or without one all of it. False if there is none to give up."""
        facts = self._scope.facts
        if isinstance(number, Expr) and self.determine(number):
            self.guards[number] = value = substitute(number, self.examples)
            self._solve(number - value)
        else:
            self._fix_symbols(frozenset(self.examples) if number is None else number.symbols)
        return self._scope.facts is not facts

    def _decided(self, condition: Size) -> Size:
        atom = lone_atom(condition)
        if atom is None or not isinstance(condition, Expr) or not self.determine(condition):
            return condition
        answer = self.guards[condition] = substitute(condition, self.examples)
        if answer and atom.op == "zero":  # sizes that are equal have to be one expression
            self._solve(atom.args[0])
        return answer

    def _solve(self, zero: Size) -> None:
        zero = substitute(zero, self._scope.facts)
        if isinstance(zero, Expr):
            for monomial, coefficient in zero.terms:
                if len(monomial) == 1 and monomial[0].op == "symbol":
                    index = monomial[0].args[0]
                    solution = exact_quotient(symbol(*monomial[0].args) * coefficient - zero, coefficient)
                    if solution is not None and index not in getattr(solution, "symbols", ()):
                        return self._scope.learn({index: solution})
            self._fix_symbols(zero.symbols)

    def _fix_symbols(self, symbols: frozenset[int]) -> None:
        fixed = {index: self.examples[index] for index in (symbols & self.examples.keys()) - self._scope.facts.keys()}
        for index, example in fixed.items():
            self.guards[symbol(index, -math.inf, math.inf)] = example  # type: ignore[index]
        if fixed:
            self._scope.learn(fixed)


_open: Parameters | None = None


def are_open() -> bool:
    return _open is not None


def is_formula(number: Number) -> TypeGuard[Expr | Real]:
    """Whether a number is one that each replay works out on the host."""
    return _open is not None and _open.determine(number)


def example(formula: Expr | Real) -> float:
    assert _open is not None
    return reals.substituted(formula, _open.examples)


def compared(comparison: Comparison, a: Number, b: Number) -> bool | None:
    """The answer for the examples, which becomes a guard. None unless both are formulas or plain numbers."""
    if _open is None or any(isinstance(n, Expr | Real) and not _open.determine(n) for n in (a, b)):
        return None
    answer = bool(comparison(reals.substituted(a, _open.examples), reals.substituted(b, _open.examples)))
    return _open.comparisons.setdefault((comparison, a, b), answer)


def marked(formula: Expr | Real) -> float:
    """What stands for such a formula among a fragment's numbers."""
    assert _open is not None
    bits = MARK + _open.formulas.setdefault(formula, len(_open.formulas))
    return reals.from_bits(bits) if isinstance(formula, Real) else bits


def by_monomial(size: Expr) -> list[tuple[expr.Monomial, Size]]:
    """An expression's terms in the device's symbols. Parameters go into the coefficients, as their values would."""
    if _open is None or size.symbols.isdisjoint(_open.examples):
        return list(size.terms)
    terms: dict[expr.Monomial, Size] = {}
    for atoms, coefficient in size.terms:
        found = tuple([atom for atom in atoms if not atom.symbols <= _open.examples.keys()])
        terms[found] = terms.get(found, 0) + expr.polynomial([(tuple(a for a in atoms if a not in found), coefficient)])
    return sorted(terms.items(), key=lambda term: (-len(term[0]), [atom.name for atom in term[0]]))


def bits_of(floats: list[float]) -> tuple[int, ...]:
    return struct.unpack(f"{len(floats)}q", struct.pack(f"{len(floats)}d", *floats))
