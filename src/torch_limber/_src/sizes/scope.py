"""The symbols made between two cuts, and what has been learned about them."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..sites import Site, describe
from ..threads import context
from .expr import Expr, Size, Undecided, equal, exact_quotient, interval, substitute, symbol


class DynamicShapeError(RuntimeError):
    """A plain int was needed where only the device knows the size."""

    __module__ = "torch_limber"


class Demand(NamedTuple):
    """A condition on sizes that the device has to check, and the error if it does not hold."""

    condition: Size
    kind: type[Exception]
    message: str


class Unproved(Undecided):
    """An operator needs two sizes to be one. The dispatcher has the device check that, and asks again."""

    def __init__(self, difference: Size, demand: Demand) -> None:
        self.difference, self.demand = difference, demand


class Scope(abc.ABC):
    """Gives meaning to expressions. A cut ends a scope, and leaves the value of each of its symbols in `facts`."""

    def __init__(self) -> None:
        self.origins: list[tuple[str, Site]] = []
        self.facts: dict[int, Size] = {}
        #: For objects derived from this scope's expressions; emptied whenever `facts` grows.
        self.memo: dict[Any, Any] = {}

    @abc.abstractmethod
    def read(self, size: Any = None) -> None:
        """Finds the value of every symbol, because the program asked about `size`."""

    @abc.abstractmethod
    def check(self, demand: Demand) -> bool:
        """Has the device check a condition from here on. False if it is too late for that."""

    def answer(self, question: Undecided) -> None:
        """Settles what an operator has to know, by a check on the device if that will do."""
        if not self.origins:
            raise AssertionError("a question about a size was left open in a scope without symbols") from question
        if not self.unifies(question):
            self.read()

    def unifies(self, question: Undecided) -> bool:
        return isinstance(question, Unproved) and self.unify(question.difference, question.demand)

    def most(self, size: Size) -> Size | float:
        """What a size can never pass."""
        return interval(size)[1]

    def learn(self, found: dict[int, Size], keep: bool = True) -> None:
        """Adds to the facts, or without `keep` replaces them."""
        self.facts = {index: substitute(size, found) for index, size in self.facts.items() if keep} | found
        self.memo = {}

    def unify(self, difference: Size, demand: Demand) -> bool:
        """Takes `difference == 0` as a fact that the device checks, if it can be solved for a symbol."""
        assert isinstance(difference, Expr)
        for monomial, coefficient in reversed(difference.terms):
            if len(monomial) == 1 and monomial[0].op == "symbol" and monomial[0].args[0] >= 0:  # no parameter
                atom = monomial[0]
                solution = exact_quotient(symbol(*atom.args) * coefficient - difference, coefficient)
                if solution is None or (isinstance(solution, Expr) and atom.args[0] in solution.symbols):
                    continue
                if interval(solution)[0] >= 0 and self.check(demand):
                    self.learn({atom.args[0]: solution})
                    return True
        return False

    def origin(self, size: Any) -> str:
        unknown = set(getattr(size, "symbols", range(len(self.origins)))) - self.facts.keys()
        operator, site = self.origins[max(unknown, default=-1)]
        return f"{operator} at {describe(site)}"


@contextlib.contextmanager
def collecting() -> Iterator[list[Demand]]:
    """Gathers what `require` leaves to the device, so that it can be kept with the operator that needs it."""
    outer, context.demands = context.demands, []
    try:
        yield context.demands
    finally:
        context.demands = outer


def defer(demand: Demand) -> bool:
    """Hands `demand` to the operator that is being worked out. False if there is none."""
    if context.demands is not None:
        context.demands.append(demand)
    return context.demands is not None


def require(condition: Size, message: str, kind: type[Exception] = RuntimeError) -> None:
    """Raises now if `condition` is false, and on the device if only the device can tell."""
    if not (isinstance(condition, Expr) and defer(Demand(condition, kind, message))) and not condition:
        raise kind(message)


def require_equal(a: Size, b: Size, message: str, kind: type[Exception] = RuntimeError) -> None:
    """Returns only if `a` and `b` are the same expression."""
    condition = equal(a, b)
    if isinstance(condition, Expr):
        raise Unproved(a - b, Demand(condition, kind, message))
    if not condition:
        raise kind(message)
