"""What the runs of one graph have shown: which numbers vary, which move together, and how large they get."""

from __future__ import annotations

import numpy as np

from ... import debug
from ...graph.key import Graph
from ...xla.plan import Grouping, Plan

#: A count is remembered for between one and two times this many runs.
_MEMORY = 128
#: An int this large is the key of a random draw.
_SURE_TO_CHANGE = 1 << 62


class SeenNumbers:
    """Learns only from the runs that no program could serve. Each array has an entry for each number."""

    def __init__(self, graph: Graph, first: np.ndarray) -> None:
        self.graph, self.first, self.peak = graph, first, first
        #: The capacity that a size was last given, or 0.
        self.room = np.zeros_like(first)
        kinds = np.frombuffer(graph.kinds.encode(), "S1")
        varies = ((kinds == b"s") & (debug.mode == "poison")) | ((kinds == b"q") & (first >= _SURE_TO_CHANGE))
        self._regroup(first, varies, (kinds == b"d").astype(np.int64))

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

    def with_sizes_fixed(self, numbers: np.ndarray) -> Grouping:
        """The grouping in which every size is the constant that it is now."""
        grouping = self.grouping
        is_size = np.isin(grouping.labels, grouping.labels[grouping.size_leaders])
        return Grouping(self.graph, numbers, grouping.varies & ~is_size, grouping.labels)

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
    """For each symbol, the largest count of late."""

    def __init__(self, symbols: int) -> None:
        self.peak = [0] * symbols
        self.unseen = set(range(symbols))
        self._newer = [0] * symbols
        self._runs = 0

    def observe(self, counts: dict[int, int]) -> None:
        self.unseen.difference_update(counts)
        for index, count in counts.items():
            self.peak[index] = max(self.peak[index], count)
            self._newer[index] = max(self._newer[index], count)
        self._runs += 1
        if self._runs % _MEMORY == 0:
            self.peak, self._newer = self._newer, [0] * len(self.peak)
