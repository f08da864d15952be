"""Divides a graph into stretches of calls, in such a way that other graphs have the same ones.

A stretch ends where the same few calls have been seen to go on in different ways, as a basic block ends at a branch.
So a layer that may be skipped, or the body of a loop, becomes one.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import caches, tuning
from ..graph.block import Pattern
from ..graph.key import Graph, Key
from ..graph.node import Constant, Node
from ..graph.slots import position_of, slot_at


class _Branches:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        #: For some calls in a row, the one that has always followed them, or None if several have.
        self._next: dict[tuple[Pattern, ...], Pattern | None] = {}
        self.found = 0

    def among(self, patterns: Sequence[Pattern]) -> list[int]:
        """Learns from some calls, and gives the indices of those that follow a branch."""
        if len(self._next) > tuning.CACHE_CALLS:
            self._next = dict(itertools.islice(self._next.items(), tuning.CACHE_CALLS // 2, None))
        known = self._next
        contexts = list(zip(*(patterns[i:-1] for i in range(tuning.BRANCH_CONTEXT))))
        for context, pattern in zip(contexts, patterns[tuning.BRANCH_CONTEXT :]):
            if known.setdefault(context, pattern) not in (pattern, None):
                known[context], self.found = None, self.found + 1
        return [index for index, context in enumerate(contexts, tuning.BRANCH_CONTEXT) if known[context] is None]


branches = _Branches()
caches.learners.add(branches)


class Stretch(NamedTuple):
    """Some calls of a graph, as a graph of their own."""

    key: Key
    #: The slots of its results that are needed after it, in its own words and in the whole graph's.
    returns: tuple[int, ...]
    outputs: tuple[int, ...]
    #: For each of its leaves, the whole graph's edge.
    inputs: tuple[int, ...]
    #: For each of its symbols, the whole graph's. It begins with a call for each, which takes the count from a leaf.
    symbols: tuple[int, ...]
    #: Its other calls are those from `start` to `stop` in the route's order.
    start: int
    stop: int
    #: The edges that nothing needs after it.
    dying: tuple[int, ...]


class Route:
    """A graph's calls in the order in which its pieces run."""

    def __init__(self, graph: Graph, lines: Sequence[Hashable], outputs: Collection[int]) -> None:
        """`lines` has the user's line for each call."""
        self.graph, self.outputs = graph, frozenset(outputs)
        self.order = order = list(_by_components(graph, lines))
        self._counted = [graph.edges[count.position][0] for count in graph.counts]
        #: For each edge, the index in the order of the last call that needs it.
        self._last_use = {edge: index for index, position in enumerate(order) for edge in graph.edges[position]}
        self._last_use.update(dict.fromkeys((*outputs, *self._counted), len(order)))
        starts = np.array(graph.starts)
        parts = np.add.outer(order, [0, len(order)]).ravel()
        lengths = starts[parts + 1] - starts[parts]
        ends = np.cumsum(lengths)
        #: Indexes a run's numbers so that they come call by call; and where those of each call then begin.
        self.numbers = np.arange(ends[-1]) + np.repeat(starts[parts + 1] - ends, lengths)
        self.offsets: list[int] = [0, *ends[1::2].tolist()]
        self._stretches: dict[tuple[int, int], Stretch] = {}
        self._spans: tuple[int, list[tuple[int, int]]] = -1, []

    def spans(self) -> list[tuple[int, int]]:
        """Where each stretch starts and stops. A count is in none, since it only names a value."""
        if self._spans[0] != branches.found:
            order, patterns = self.order, list(map(self.graph.patterns.__getitem__, self.order))
            counts = {i for i, pattern in enumerate(patterns) if pattern.is_count} if self._counted else set()
            # Within a stretch, the first check that fails has to be that of the earliest call.
            turns = (i for i in range(1, len(order)) if order[i] < order[i - 1])
            ends = sorted({0, len(order), *branches.among(patterns), *turns, *counts, *(i + 1 for i in counts)})
            blocks = (block for block in itertools.pairwise(ends) if block[0] not in counts)
            spans = [span for start, stop in blocks for span in _within_limit(patterns, start, stop)]
            self._spans = branches.found, spans
        return self._spans[1]

    def singles(self) -> list[tuple[int, int]]:
        return [(i, i + 1) for i, position in enumerate(self.order) if not self.graph.patterns[position].is_count]

    def stretch(self, start: int, stop: int) -> Stretch:
        return self._stretches.get((start, stop)) or self._stretches.setdefault((start, stop), self._cut(start, stop))

    def _cut(self, start: int, stop: int) -> Stretch:
        graph, last_use, positions = self.graph, self._last_use, self.order[start:stop]
        symbols = tuple({symbol: 0 for p in positions for symbol in graph.symbols[p]}) if self._counted else ()
        #: For each edge of the whole graph's, the stretch's own.
        names: dict[int, int] = {}
        inputs: list[int] = []
        returns, outputs, dying = [], [], []
        calls: list[tuple[Pattern, tuple[int, ...], tuple[int, ...]]]
        calls = [(_taking(graph.patterns[graph.counts[s].position]), (self._counted[s],), ()) for s in symbols]
        calls += [(graph.patterns[p], graph.edges[p], graph.symbols[p]) for p in positions]
        rows = []
        for index, (pattern, edges, used) in enumerate(calls):
            for edge in edges:
                if edge not in names:
                    names[edge] = ~len(inputs)
                    inputs.append(edge)
                    if last_use[edge] < stop:
                        dying.append(edge)
            rows.append((pattern, tuple(map(names.__getitem__, edges)), used and tuple(map(symbols.index, used))))
            for i in range(len(pattern.outputs)):
                slot = slot_at(positions[index - len(symbols)], i)
                names[slot] = slot_at(index, i)
                if last_use.get(slot, 0) >= stop:
                    returns.append(names[slot])
                    outputs.append(slot)
        own = tuple(returns), tuple(outputs), tuple(inputs), symbols
        return Stretch(Key(*zip(*rows)), *own, start, stop, tuple(dying))


def _within_limit(patterns: Sequence[Pattern], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """A stretch that is too long ends where its first calls come again, if they do, so that a loop needs only one."""
    while start < stop:
        end, bulk = start + 1, patterns[start].bulk
        while end < stop and (bulk := bulk + patterns[end].bulk) <= tuning.LARGEST_STRETCH:
            end += 1
        if end < stop:
            first, late = patterns[start : start + tuning.BRANCH_CONTEXT], range(end, (start + end) // 2, -1)
            end = next((i for i in late if patterns[i : i + tuning.BRANCH_CONTEXT] == first), end)
        yield start, end
        start = end


@caches.lru(tuning.FEW_ENTRIES)
def _taking(count: Pattern) -> Pattern:
    """A count without its bound."""
    arguments = dict(count.nodes[0].arguments) | {"bound": Constant(None, "None")}
    return Pattern.of(count.inputs, (Node("count", tuple(arguments.items()), ()),), (), "", "", 0)


def _by_components(graph: Graph, lines: Sequence[Hashable]) -> Iterator[int]:
    """Among the calls of one line, those that depend on each other come together.

    An optimizer applies each operator to all weights in turn. In this order each weight's update is a stretch.
    """
    start = 0
    for _, same in itertools.groupby(lines):
        stop = start + len(list(same))
        if stop - start < 8 or (graph.counts and (any(graph.symbols[start:stop]) or _has_count(graph, start, stop))):
            yield from range(start, stop)
        else:
            yield from _components(graph.edges, start, stop)
        start = stop


def _has_count(graph: Graph, start: int, stop: int) -> bool:
    return any(pattern.is_count for pattern in graph.patterns[start:stop])


def _components(edges: Sequence[tuple[int, ...]], start: int, stop: int) -> list[int]:
    first = list(range(stop - start))  # a forest in which each root is the first call of its component
    for index in range(stop - start):
        for edge in edges[start + index]:
            if (other := (position_of(edge)) - start) >= 0:
                while first[other] != other:
                    other = first[other]
                own = first[index]
                first[max(own, other)] = first[index] = min(own, other)
    for index, parent in enumerate(first):
        first[index] = first[parent]
    return [start + index for index in sorted(range(stop - start), key=first.__getitem__)]
