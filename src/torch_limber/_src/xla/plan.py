"""What a program assumes about a run's numbers, and the capacities that follow."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..graph import Failure
from ..graph.key import Graph
from ..graph.node import EMPTY, Formula, Spec, Term, Variable
from ..graph.slots import index_of, position_of
from ..graph.tape import Call
from ..sizes import intervals
from .dtypes import JAX_DTYPE
from .rule import RULES


class Grouping:
    """Which of a graph's numbers are constants, and which of the others move together as one run-time argument."""

    def __init__(self, graph: Graph, numbers: np.ndarray, varies: np.ndarray, labels: np.ndarray) -> None:
        self.graph, self.numbers, self.varies, self.labels = graph, numbers, varies, labels
        self._is_fixed, self._moving = ~varies, np.flatnonzero(varies)
        _, first, group = np.unique(labels[self._moving], return_index=True, return_inverse=True)
        #: For each argument, the first number in its group.
        self.leaders = np.sort(self._moving[first])
        self._leader_of = self._moving[first][group]
        argument = np.full(len(numbers), -1)
        argument[self._moving] = np.searchsorted(self.leaders, self._leader_of)
        self.is_float = graph.is_float[self.leaders]
        #: The arguments reach a program as one array for each of these.
        self.dtypes = [np.int64] * (not self.is_float.all()) + [np.float64] * bool(self.is_float.any())
        #: The arguments that are sizes, and so have capacities.
        self.sized: list[int] = np.unique(argument[varies & graph.is_size]).tolist()
        self.size_leaders = self.leaders[self.sized]
        self._arguments = argument

    @functools.cached_property
    def _terms(self) -> list[Term]:
        numbers, arguments = self.numbers, self._arguments.tolist()
        values = zip(self.graph.kinds, numbers.tolist(), numbers.view(np.float64).tolist(), arguments)
        return [
            Variable("argument", a) if a >= 0 else real if kind == "d" else whole for kind, whole, real, a in values
        ]

    def broken_by(self, numbers: np.ndarray) -> np.ndarray:
        """The numbers that are not the constant, or not equal to the others, that they were taken to be."""
        changed = np.flatnonzero((numbers != self.numbers) & self._is_fixed)
        return changed if len(changed) else self._moving[numbers[self._moving] != numbers[self._leader_of]]

    def sizes(self, numbers: np.ndarray) -> list[int]:
        return numbers[self.size_leaders].tolist()

    def completed(self, numbers: np.ndarray, calls: Sequence[Call]) -> np.ndarray:
        """The numbers of an earlier run, as they will be in the run that starts with `calls`, if the grouping holds."""
        numbers = numbers.copy()
        for start, part in zip((0, self.graph.first_late), self.graph.numbers(calls)):
            numbers[start : start + len(part) // 8] = np.frombuffer(part, np.int64)
        numbers[self._moving] = numbers[self._leader_of]
        return numbers

    def bounds(self, arguments: dict[int, int]) -> list[float]:
        """What each symbol cannot pass, if the sizes do not pass `arguments`."""
        known = Capacities(arguments, ())
        terms = ((count.bound, count.position) for count in self.graph.counts)
        return [math.inf if term is None else known.of(self.resolve(term, position)) for term, position in terms]

    def resolve(self, term: Term, position: int) -> Term:
        """A call's term in the whole graph's words: constants and arguments in place of its own numbers."""
        if isinstance(term, Formula):
            return Formula(term.op, tuple([self.resolve(arg, position) for arg in term.args]), term.is_real)
        if not isinstance(term, Variable):
            return term
        graph = self.graph
        if term.kind == "symbol":
            return Variable("symbol", graph.symbols[position][term.place])
        return self._terms[graph.starts[position + len(graph.patterns) * (term.kind == "late")] + term.place]

    @functools.cached_property
    def work(self) -> dict[tuple[Term, ...], int]:
        """A polynomial in the varying sizes: about how many elements a run touches."""
        return self._polynomial(is_weighed=True)

    @functools.cached_property
    def elements(self) -> dict[tuple[Term, ...], int]:
        """Likewise for the elements of its nodes' results, whatever each costs."""
        return self._polynomial(is_weighed=False)

    def _polynomial(self, is_weighed: bool) -> dict[tuple[Term, ...], int]:
        total: dict[tuple[Term, ...], int] = collections.defaultdict(int)
        for position, pattern in enumerate(self.graph.patterns):
            for node in pattern.nodes:
                weight = RULES[node.rule].weight * is_weighed
                for shape in [spec.sizes for spec in node.results] + [x.sizes for x in node.operands if weight]:
                    sizes = [self.resolve(size, position) for size in shape]
                    fixed = math.prod(size for size in sizes if isinstance(size, int))
                    total[tuple(size for size in sizes if not isinstance(size, int))] += fixed * max(weight, 1)
        return total


class Capacities(NamedTuple):
    #: For each argument that is a size, by its number.
    arguments: dict[int, int]
    symbols: Sequence[int]

    def of(self, term: Term) -> int:
        """The capacity of an axis whose size is a resolved term."""
        return term if isinstance(term, int) else 1 if term == EMPTY else max(int(self._interval(term)[1]), 1)

    def _interval(self, term: Term) -> intervals.Interval:
        if isinstance(term, Variable):
            return (2, self.arguments[term.place]) if term.kind == "argument" else (0, self.symbols[term.place])
        if isinstance(term, Formula):
            return intervals.OPERATIONS[term.op](*map(self._interval, term.args))
        return term, term

    def work(self, grouping: Grouping) -> int:
        return self.evaluate(grouping.work)

    def evaluate(self, polynomial: dict[tuple[Term, ...], int]) -> int:
        return sum(factor * math.prod(map(self.of, sizes)) for sizes, factor in polynomial.items())


class Plan(NamedTuple):
    grouping: Grouping
    capacities: Capacities
    #: The slots of the values that the program returns.
    outputs: tuple[int, ...]
    #: For a leaf whose buffer may be reused, the slot of the value that replaces it.
    replacements: dict[int, int]
    #: A draft is not optimised: it compiles much sooner, to slower code.
    is_draft: bool = False
    #: A cut may be waiting for a piece, so its compile has to be quick.
    is_piece: bool = False
    #: The capacities of the arrays that it takes and returns, where those are larger than the ones that it works on.
    outer: Capacities | None = None

    def has_status(self, checks: Sequence[Failure]) -> bool:
        """A program that has nothing to tell returns no status, unless there is nothing else to wait for."""
        return bool(checks or self.capacities.symbols or not self.outputs)

    def allocated(self, spec: Spec, position: int) -> jax.ShapeDtypeStruct:
        """The array that holds one of a call's values outside the program."""
        terms = (self.grouping.resolve(size, position) for size in spec.sizes)
        return jax.ShapeDtypeStruct(tuple(map((self.outer or self.capacities).of, terms)), JAX_DTYPE[spec.dtype])

    def output(self, slot: int) -> jax.ShapeDtypeStruct:
        position = position_of(slot)
        return self.allocated(self.grouping.graph.patterns[position].results[index_of(slot)], position)

    def holds(self, sizes: Sequence[int], counts: Sequence[int]) -> bool:
        """Whether the capacities suffice for the sizes of a run that does not break the grouping."""
        arguments, symbols = self.capacities
        return all(map(int.__le__, sizes, arguments.values())) and all(map(int.__le__, counts, symbols))
