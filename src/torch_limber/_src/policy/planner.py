"""Plans the whole programs of one graph, from what its runs have shown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set

import numpy as np

from .. import caches, debug, tuning
from ..graph.key import Graph
from ..xla import backend
from ..xla.plan import Capacities, Grouping, Plan
from . import budget, capacity
from .seen import SeenCounts, SeenNumbers
from .tightening import Proposals, Saving


class Planner:
    def __init__(self, graph: Graph, earlier: Sequence[Plan]) -> None:
        """`earlier` are the plans of another process."""
        self.graph, self.counts = graph, SeenCounts(len(graph.counts))
        widest = max(earlier, key=lambda plan: len(plan.grouping.leaders), default=None)
        self._numbers, self._is_recalled = widest and SeenNumbers.behind(widest), True
        self._outputs = {slot for plan in earlier for slot in plan.outputs}
        self._symbols: Sequence[int] = widest.capacities.symbols if widest else [0] * len(graph.counts)
        self._most_work = 0
        #: The least work that did not fit in memory.
        self.ceiling = math.inf
        self._proposals: dict[Grouping, Proposals] = {}

    @property
    def grouping(self) -> Grouping:
        """All that is known to vary."""
        assert self._numbers is not None
        return self._numbers.grouping

    def observe(self, numbers: np.ndarray, outputs: Set[int]) -> None:
        # The same code may have run another model in the earlier process, whose widths are no sizes that vary.
        if self._numbers is None or (self._is_recalled and len(self.grouping.broken_by(numbers))):
            self._numbers = SeenNumbers(self.graph, numbers)
        self._is_recalled = False
        self._numbers.observe(numbers)
        self._outputs |= outputs

    def ran_out_of_memory(self, work: int) -> None:
        """Forgets how large sizes and counts have been, and plans nothing of so much work again."""
        self.ceiling, self.counts, self._most_work = min(self.ceiling, work), SeenCounts(len(self.graph.counts)), 0
        self._symbols = [0] * len(self.graph.counts)
        if self._numbers is not None:
            self._numbers.forget_sizes()

    def needs(self, grouping: Grouping, numbers: np.ndarray) -> tuple[list[int], list[int]] | None:
        """The sizes of a run and the counts to be expected, unless the run breaks the grouping."""
        if len(grouping.broken_by(numbers)):
            return None
        sizes = grouping.sizes(numbers)
        bounds = grouping.bounds(dict(zip(grouping.sized, sizes)))
        return sizes, [int(min(count, bound)) for count, bound in zip(self.counts.peak, bounds)]

    def tight_work(self, numbers: np.ndarray) -> int:
        """The work of the run that was last observed, in a program that fits it closely."""
        grouping = self.grouping
        return self._tight(grouping, grouping.sizes(numbers), self.counts.peak).work(grouping)

    def plan(self, numbers: np.ndarray, replacements: dict[int, int]) -> Plan | None:
        """A plan with room for all that has been observed. None if it would not fit in memory."""
        grouping = self.grouping
        capacities = self._for_symbols(grouping, self._for_arguments(numbers))
        if capacities.work(grouping) >= self.ceiling:
            capacities = self._tight(grouping, grouping.sizes(numbers), self.counts.peak)
        if (work := capacities.work(grouping)) >= self.ceiling:
            return None
        if debug.mode == "poison":
            arguments = {argument: room + 1 + argument % 2 for argument, room in capacities.arguments.items()}
            capacities = Capacities(arguments, [room + 3 for room in capacities.symbols])
        self._symbols, is_draft = capacities.symbols, budget.starts_as_draft(work, self.graph.node_count)
        return Plan(grouping, capacities, tuple(sorted(self._outputs)), replacements, is_draft)

    def tighter(self, grouping: Grouping, work: int, sizes: list[int], counts: list[int]) -> Iterator[Saving]:
        """The capacities that would have served a run with much less than its `work`."""
        proposals = self._proposals.get(grouping) or caches.keep_latest(self._proposals, grouping, Proposals(grouping))
        own = self._tight_rooms(grouping, sizes)
        return proposals.savings(work, sizes, own, lambda arguments: self._around(grouping, arguments, counts).symbols)

    def _tight_rooms(self, grouping: Grouping, sizes: list[int]) -> tuple[int, ...]:
        assert self._numbers is not None
        return tuple(capacity.for_sizes(sizes, sizes, grouping.sizes(self._numbers.first), capacity.fine))

    def _tight(self, grouping: Grouping, sizes: list[int], counts: Sequence[int]) -> Capacities:
        return self._around(grouping, dict(zip(grouping.sized, self._tight_rooms(grouping, sizes))), counts)

    @staticmethod
    def _around(grouping: Grouping, arguments: dict[int, int], counts: Sequence[int]) -> Capacities:
        bounds = grouping.bounds(arguments)
        return Capacities(
            arguments, [max(int(min(capacity.for_count(n, len(counts)), b)), 1) for n, b in zip(counts, bounds)]
        )

    def _for_arguments(self, numbers: np.ndarray) -> dict[int, int]:
        """Room for every size seen so far, and more for one that is about to overflow."""
        seen = self._numbers
        assert seen is not None
        grouping = seen.grouping
        now, first, peak, room = map(grouping.sizes, (numbers, seen.first, seen.peak, seen.room))
        exact = Capacities(dict(zip(grouping.sized, now)), self.counts.peak)
        seconds = exact.work(grouping) * backend.target().prices.element
        is_heavy = tuning.FEW_RUNS * seconds > budget.price(self.graph.bulk)  # room is dearer than a compile

        def capacities(wanted: Sequence[float]) -> Capacities:
            rooms = capacity.for_sizes(wanted, now, first, capacity.thrifty if is_heavy else capacity.coarse)
            if debug.mode == "poison":  # a size may then be an argument without ever having changed
                rooms = [size if size == start == top else r for r, size, start, top in zip(rooms, now, first, peak)]
            # More room for a size lifts the bound of a count, which may be all that keeps that count's room down.
            return self._around(grouping, dict(zip(grouping.sized, rooms)), self.counts.peak)

        looks_ahead = not is_heavy and any(0 < r < size for size, r in zip(now, room))
        rising = [looks_ahead and size == top > tuning.NEARLY_FULL * r for size, top, r in zip(now, peak, room)]
        wanted = [max(top, r + up) for top, r, up in zip(peak, room, rising)]
        choices = [capacities([max(w, top * headroom) for w, top in zip(wanted, peak)]) for headroom in tuning.HEADROOM]
        # Sizes that trade against each other, as batch and length do under a token budget, never peak together.
        alone = capacities(now)
        self._most_work = max(self._most_work, alone.work(grouping))
        if choices[0].work(grouping) > 4 * max(self._most_work, 4 * capacity.free_work()):
            return alone.arguments
        most = tuning.HEADROOM[-1] * choices[0].work(grouping)  # a matrix gets less on each axis
        arguments = capacity.roomiest(grouping, [c for c in choices if c.work(grouping) <= most]).arguments
        seen.allot(arguments)
        return arguments

    def _for_symbols(self, grouping: Grouping, arguments: dict[int, int]) -> Capacities:
        bounds = grouping.bounds(arguments)
        expected = [tuning.SMALL_BOUND if i in self.counts.unseen else n for i, n in enumerate(self.counts.peak)]
        rooms = [
            max(int(min(capacity.after_count(count, room, len(bounds)), bound)), 1)
            for count, room, bound in zip(expected, self._symbols, bounds)
        ]
        if not 0 < len(rooms) <= tuning.FEW_ENTRIES:  # or else there are too many to weigh one by one
            return Capacities(arguments, rooms)
        spare = max(capacity.free_work(), tuning.SPARE_SHARE * Capacities(arguments, rooms).work(grouping)) / len(rooms)

        def roomiest(i: int) -> int:
            roomier = [max(int(min(rooms[i] * factor, bounds[i])), 1) for factor in tuning.HEADROOM_FOR_COUNTS]
            choices = [Capacities(arguments, [*rooms[:i], room, *rooms[i + 1 :]]) for room in roomier]
            return capacity.roomiest(grouping, choices, spare).symbols[i]

        return Capacities(arguments, [roomiest(i) for i in range(len(rooms))])
