"""What the runs of one graph have shown: which numbers vary, which move together, and how large they get."""

from __future__ import annotations

import difflib
import itertools
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from ... import debug
from ...graph.key import Graph
from ...graph.pattern import Pattern
from ...xla.plan import Grouping, Plan
from . import capacity

#: A count is remembered for between one and two times this many runs, at the least and at the most.
_SHORTEST_MEMORY, _LONGEST_MEMORY = 16, 4096
#: Rules and XLA have quicker ways for these, and a schedule does not stay on one.
_ROUND_FLOATS = [0, 0.5, 1, 2, 3, np.inf]
#: An int this large is the key of a random draw.
_SURE_TO_CHANGE = 1 << 62
#: Two graphs are alike if this share of their patterns is common to both.
_ALIKE = 0.5


#: Which of a pattern's numbers have varied in some graph, by whether each is late and its place. A loop of many small
#: graphs would otherwise compile each again for the same index.
varied: weakref.WeakKeyDictionary[Pattern, set[tuple[bool, int]]] = weakref.WeakKeyDictionary()


def _numbers(graph: Graph, position: int, own: set[tuple[bool, int]]) -> list[int]:
    return [graph.starts[position + is_late * len(graph.patterns)] + place for is_late, place in sorted(own)]


def _counterparts(graph: Graph, other: Graph) -> np.ndarray:
    """For each of a graph's numbers, the one that plays its part in another graph, or -1."""
    found = np.full(len(graph.kinds), -1)
    blocks = difflib.SequenceMatcher(None, graph.patterns, other.patterns, autojunk=False).get_matching_blocks()
    for (own, theirs, calls), is_late in itertools.product(blocks, (False, True)):
        own, theirs = own + is_late * len(graph.patterns), theirs + is_late * len(other.patterns)
        found[graph.starts[own] : graph.starts[own + calls]] = range(other.starts[theirs], other.starts[theirs + calls])
    return found


class SeenNumbers:
    """Learns only from the runs that no program could serve. Each array has an entry for each number."""

    def __init__(self, graph: Graph, first: np.ndarray) -> None:
        self.graph, self.first, self.peak = graph, first, first
        #: The capacity that a size was last given, or 0.
        self.room = np.zeros_like(first)
        varies = np.where(graph.is_size, debug.mode == "poison", ~graph.is_float & (first >= _SURE_TO_CHANGE))
        labels = graph.is_float.astype(np.int64)
        if graph.node_count >= capacity.LARGE:
            # Its floats are arguments from the start. Equal ones share one only if they play the same part.
            parts: dict[tuple[Pattern, int], int] = {}
            late = [parts.setdefault((p, i), len(parts)) for p in graph.patterns for i in range(len(p.late))]
            labels[graph.first_late :] *= 2 + np.array(late, np.int64)
            varies |= (labels > 1) & ~np.isin(np.abs(first.view(np.float64)), _ROUND_FLOATS)
        else:
            known = [n for at, p in enumerate(graph.patterns) if p in varied for n in _numbers(graph, at, varied[p])]
            known = [n for n in known if abs(first.view(np.float64)[n]) not in _ROUND_FLOATS[1:]]
            varies[known], labels[known] = True, 2 + np.arange(len(known))
        self._regroup(first, varies, labels)

    @classmethod
    def behind(cls, plan: Plan) -> SeenNumbers:
        """Takes up where the process that made a plan left off."""
        grouping = plan.grouping
        numbers = cls(grouping.graph, grouping.numbers)
        numbers.grouping = grouping
        numbers.allot(plan.capacities.arguments)
        return numbers

    def inherit(self, numbers: np.ndarray, others: Iterable[SeenNumbers]) -> None:
        """Expects the numbers to vary that have in the graph most like this one, each of which would cost a compile."""
        own = set(self.graph.patterns)
        likeness = {other: len(own & (p := set(other.graph.patterns))) / len(own | p) for other in others}
        other = max(likeness, key=likeness.__getitem__, default=None)
        if other is None or likeness[other] < _ALIKE or not other.grouping.sized:
            return
        source, is_size = _counterparts(self.graph, other.graph), self.graph.is_size
        moved = (source >= 0) & other.grouping.varies[source]
        # In a call that the other graph lacks, a size is taken to move with one that it is equal to.
        twins = dict(zip(numbers[moved & is_size].tolist(), source[moved & is_size].tolist()))
        for number in np.flatnonzero((source < 0) & is_size).tolist():
            source[number] = twins.get(int(numbers[number]), -1)
        moved = (source >= 0) & other.grouping.varies[source]
        self.first = np.where(moved & ~self.grouping.varies, other.first[source], self.first)
        self.peak = np.where(moved, np.maximum(other.peak[source], self.peak), self.peak)
        theirs = np.where(moved, other.grouping.labels[source] + 1, 0)
        self._regroup(
            numbers, self.grouping.varies | moved, self.grouping.labels * (theirs.max(initial=0) + 1) + theirs
        )

    def observe(self, numbers: np.ndarray) -> None:
        self.peak = np.maximum(self.peak, numbers)
        if len(self.grouping.broken_by(numbers)):
            graph, changed = self.graph, numbers != self.first
            for number in np.flatnonzero(changed & ~self.grouping.varies & ~graph.is_size).tolist():
                at, is_late = graph.position_of(number), number >= graph.first_late
                place = number - graph.starts[at + is_late * len(graph.patterns)]
                varied.setdefault(graph.patterns[at], set()).add((is_late, place))
            self._regroup(numbers, self.grouping.varies | changed, self.grouping.labels)

    def _regroup(self, numbers: np.ndarray, varies: np.ndarray, labels: np.ndarray) -> None:
        """Numbers share a label for as long as they have always been equal, so equal sizes get equal capacities."""
        values = np.unique(numbers, return_inverse=True)[1]
        labels = np.unique(labels * len(numbers) + values, return_inverse=True)[1]
        self.grouping = Grouping(self.graph, numbers, np.isin(labels, labels[varies]), labels)

    def allot(self, arguments: dict[int, int]) -> None:
        labels = self.grouping.labels
        by_label = np.zeros(len(labels), np.int64)
        by_label[labels[self.grouping.size_leaders]] = list(arguments.values())
        self.room = by_label[labels]

    def forget_sizes(self) -> None:
        self.peak, self.room = np.zeros_like(self.peak), np.zeros_like(self.room)

    def surprise(self, numbers: np.ndarray) -> tuple[str, int] | None:
        """What is new about a run, and one number that shows it."""
        grouping = self.grouping
        if len(broken := grouping.broken_by(numbers)):
            number = int(broken[0])
            old, new = (
                n.view(np.float64 if self.graph.kinds[number] == "d" else np.int64) for n in (grouping.numbers, numbers)
            )
            if old[number] == new[number]:
                return f"the number {new[number]}, which no longer moves with another", number
            return f"a number that changed from {old[number]} to {new[number]}", number
        for number in grouping.size_leaders.tolist():
            if 0 < self.room[number] < numbers[number]:
                return f"the size {numbers[number]}, which outgrew the capacity {self.room[number]}", number
        return None


class SeenCounts:
    """For each symbol, the largest count of late.

    A short memory lets capacities follow a falling count. It doubles each time that forgetting has led to an overflow,
    so they do not swing.
    """

    def __init__(self, symbols: int) -> None:
        self.peak = [0] * symbols
        self.unseen = set(range(symbols))
        self._newer, self._ever = [0] * symbols, [0] * symbols
        self._runs, self._memory = 0, _SHORTEST_MEMORY

    def observe(self, counts: dict[int, int], rooms: Sequence[int] | None = None) -> None:
        self.unseen.difference_update(counts)
        if rooms and any(rooms[index] < count <= self._ever[index] for index, count in counts.items()):
            self._memory = min(2 * self._memory, _LONGEST_MEMORY)
        for index, count in counts.items():
            if count > self._newer[index]:
                self._newer[index] = count
                self.peak[index], self._ever[index] = max(self.peak[index], count), max(self._ever[index], count)
        self._runs += 1
        if self._runs >= self._memory:
            self.peak, self._newer, self._runs = self._newer, [0] * len(self.peak), 0
