"""What the runs of one graph have shown: which numbers vary, which move together, and how large they get."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import caches, debug, tuning
from ..graph.key import Graph
from ..sites import Site
from ..xla.plan import Grouping, Plan

#: An int this large is the key of a random draw.
_SURE_TO_CHANGE = 1 << 62


class SeenNumbers:
    """Learns only from the runs that no whole program could serve. Each array has an entry for each number."""

    def __init__(self, graph: Graph, first: np.ndarray) -> None:
        self.graph, self.first, self.peak = graph, first, first
        #: The capacity that a size was last given, or 0.
        self.room = np.zeros_like(first)
        varies = np.where(graph.is_size, debug.mode == "poison", ~graph.is_float & (first >= _SURE_TO_CHANGE))
        self._regroup(first, varies, graph.is_float.astype(np.int64))

    @classmethod
    def behind(cls, plan: Plan) -> SeenNumbers:
        """Takes up where the process that made a plan left off."""
        grouping = plan.grouping
        numbers = cls(grouping.graph, grouping.numbers)
        numbers.grouping = grouping
        numbers.allot(plan.capacities.arguments)
        return numbers

    def observe(self, numbers: np.ndarray) -> None:
        self.peak = np.maximum(self.peak, numbers)
        if len(self.grouping.broken_by(numbers)):
            self._regroup(numbers, self.grouping.varies | (numbers != self.first), self.grouping.labels)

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


class SeenCounts:
    """For each symbol, the largest count of late.

    A short memory lets capacities follow a falling count. It doubles each time that forgetting has led to an overflow,
    so they do not swing.
    """

    def __init__(self, symbols: int) -> None:
        self.peak = [0] * symbols
        self.unseen = set(range(symbols))
        self._newer, self._ever = [0] * symbols, [0] * symbols
        self._runs, self._memory = 0, tuning.SHORTEST_MEMORY

    def observe(self, counts: dict[int, int], rooms: Sequence[int] | None = None) -> None:
        self.unseen.difference_update(counts)
        if rooms and any(rooms[index] < count <= self._ever[index] for index, count in counts.items()):
            self._memory = min(2 * self._memory, tuning.LONGEST_MEMORY)
        for index, count in counts.items():
            if count > self._newer[index]:
                self._newer[index] = count
                self.peak[index], self._ever[index] = max(self.peak[index], count), max(self._ever[index], count)
        self._runs += 1
        if self._runs >= self._memory:
            self.peak, self._newer, self._runs = self._newer, [0] * len(self.peak), 0


@caches.lru()
def counts_at(_site: Site) -> SeenCounts:
    """Pieces know a count by its line, since they have no graph in common."""
    return SeenCounts(1)
