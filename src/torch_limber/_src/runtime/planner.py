"""What has been learned about one key, and the choice of a program for each of its runs."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import debug
from . import capacity
from .graph import Graph
from .plan import Capacities, Grouping, Plan
from .program import Program

MOST_PROGRAMS = 16
#: A count is remembered for between one and two times this many runs.
_MEMORY = 128
_HEADROOM = (1, 2, 4)


class Wanted(NamedTuple):
    """No program will do. `number` is one of those to blame, if any is."""

    reason: str
    number: int | None = None
    capacities: Capacities | None = None


class Planner:
    def __init__(self, graph: Graph, is_probe: bool) -> None:
        self.graph, self.is_probe = graph, is_probe
        self.programs: list[Program] = []
        self.outputs: set[int] = set()
        self.grouping: Grouping
        #: For each symbol the largest recent count, or None while there has been none.
        self.counts: list[int | None] = [None] * len(graph.counts)
        self._newer_counts = [0] * len(graph.counts)
        self._first: np.ndarray | None = None
        self._runs = 0
        self._most_work = 0
        self._waste: collections.Counter[tuple[int, ...]] = collections.Counter()

    def choose(self, numbers: np.ndarray, outputs: set[int]) -> Program | Wanted:
        """The cheapest program whose assumptions all hold."""
        if not self.programs:
            return Wanted("a new graph")
        counts = [count or 0 for count in self.counts]
        sizes: dict[Grouping, list[int] | None] = {}
        for program in self.programs:
            grouping = program.plan.grouping
            if grouping not in sizes:
                sizes[grouping] = None if len(grouping.broken_by(numbers)) else grouping.sizes(numbers)
            if (known := sizes[grouping]) is not None and outputs <= program.outputs:
                needed = counts and self._within_bounds(grouping, known, counts)
                if program.plan.holds(known, needed):
                    return self._tighter(program, known, needed) or program
        return self._diagnose(numbers, outputs)

    def add(self, program: Program) -> None:
        oldest = min(self.programs, key=lambda other: other.last_used) if len(self.programs) >= MOST_PROGRAMS else None
        kept = [other for other in self.programs if other is not oldest]
        self.programs = sorted([program, *kept], key=lambda other: other.work)

    def found(self, counts: dict[int, int]) -> None:
        for index, count in counts.items():
            self.counts[index] = max(self.counts[index] or 0, count)
            self._newer_counts[index] = max(self._newer_counts[index], count)
        self._runs += 1
        if self._runs % _MEMORY == 0:
            self.counts, self._newer_counts = list(self._newer_counts), [0] * len(self.counts)

    def observe(self, numbers: np.ndarray) -> None:
        """Learns from a run that no program could serve: what varies, and what no longer moves together."""
        if self._first is None:
            kinds = np.frombuffer(self.graph.kinds.encode(), "S1")
            self._first, self._peak, self._labels = numbers, numbers, (kinds == b"d").astype(np.int64)
            self._varies = (kinds == b"s") & (debug.mode == "poison")
            self._room = np.zeros_like(numbers)
        elif not len(self.grouping.broken_by(numbers)):
            self._peak = np.maximum(self._peak, numbers)
            return
        self._peak, self._varies = np.maximum(self._peak, numbers), self._varies | (numbers != self._first)
        values = np.unique(numbers, return_inverse=True)[1]
        self._labels = np.unique(self._labels * len(numbers) + values, return_inverse=True)[1]
        self._varies = np.isin(self._labels, self._labels[self._varies])
        self.grouping = Grouping(self.graph, numbers, self._varies, self._labels)
        self._waste.clear()

    def needs_probe(self, numbers: np.ndarray) -> bool:
        """Whether some count has never been seen, and its bound is too dear to allocate."""
        if self.is_probe or None not in self.counts:
            return False
        arguments = dict(zip(self.grouping.sized, self.grouping.sizes(numbers)))
        bounds = self._bounds(self.grouping, arguments)
        if math.inf in bounds:
            return True
        at_bound, at_nothing = Capacities(arguments, list(map(int, bounds))), Capacities(arguments, [0] * len(bounds))
        return at_bound.work(self.grouping) - at_nothing.work(self.grouping) > capacity.CHEAP_AT_THE_BOUND

    def plan(self, numbers: np.ndarray, wanted: Wanted, outputs: set[int], replacements: dict[int, int]) -> Plan:
        self.outputs |= outputs
        capacities = wanted.capacities or self._for_symbols(self._for_arguments(numbers))
        if debug.mode == "poison":
            arguments = {argument: room + 1 + argument % 2 for argument, room in capacities.arguments.items()}
            capacities = Capacities(arguments, [room + 3 for room in capacities.symbols])
        return Plan(self.grouping, capacities, tuple(sorted(self.outputs)), replacements, self.is_probe)

    def _for_arguments(self, numbers: np.ndarray) -> dict[int, int]:
        """Room for every size seen so far, and more for one that is about to overflow."""
        grouping = self.grouping
        assert self._first is not None
        now, first, peak, room = map(grouping.sizes, (numbers, self._first, self._peak, self._room))
        counts = [count or 0 for count in self.counts]

        def capacities(wanted: Sequence[float]) -> Capacities:
            rooms = capacity.for_sizes(wanted, now, first, capacity.coarse)
            rooms = [size if size == start == top else r for r, size, start, top in zip(rooms, now, first, peak)]
            return Capacities(dict(zip(grouping.sized, rooms)), counts)

        overflowed = any(0 < r < size for size, r in zip(now, room))
        rising = [overflowed and size == top > capacity.NEARLY_FULL * r for size, top, r in zip(now, peak, room)]
        wanted = [max(top, r + up) for top, r, up in zip(peak, room, rising)]
        choices = [capacities([max(w, top * headroom) for w, top in zip(wanted, peak)]) for headroom in _HEADROOM]
        # Sizes that trade against each other, as batch and length do under a token budget, must not all be at their peak.
        alone = capacities(now)
        self._most_work = max(self._most_work, alone.work(grouping))
        if choices[0].work(grouping) > max(4 * self._most_work, capacity.CHEAP_AT_THE_BOUND):
            return alone.arguments
        arguments = capacity.roomiest(grouping, choices).arguments
        by_label = np.zeros(len(numbers), np.int64)
        by_label[self._labels[grouping.leaders[grouping.sized]]] = list(arguments.values())
        self._room = by_label[self._labels]
        return arguments

    def _for_symbols(self, arguments: dict[int, int]) -> Capacities:
        bounds = self._bounds(self.grouping, arguments)
        if None in self.counts and not self.is_probe:
            return Capacities(arguments, [max(int(bound), 1) for bound in bounds])
        counts = [count or 0 for count in self.counts]
        latest = max(self.programs, key=lambda program: program.last_used, default=None)
        rooms = []
        for count, bound, had in zip(counts, bounds, latest.plan.capacities.symbols if latest else [0] * len(counts)):
            grown = capacity.rung(had * 1.25, 8) if count > capacity.NEARLY_FULL * had else had
            rooms.append(max(int(min(max(capacity.for_count(count), grown), bound)), 1))
        chosen = list(rooms)
        for i, bound in enumerate(bounds):
            roomier = [max(int(min(rooms[i] * factor, bound)), 1) for factor in (1, 1.25, 1.5, 2, 4, 16)]
            choices = [Capacities(arguments, [*rooms[:i], room, *rooms[i + 1 :]]) for room in roomier]
            chosen[i] = (
                capacity.roomiest(self.grouping, choices, len(rooms)).symbols[i] if len(rooms) <= 64 else rooms[i]
            )
        return Capacities(arguments, chosen)

    def _bounds(self, grouping: Grouping, arguments: dict[int, int]) -> list[float]:
        known = Capacities(arguments, ())
        return [
            math.inf if count.bound is None else known.of(grouping.resolve(count.bound, count.position))
            for count in self.graph.counts
        ]

    def _within_bounds(self, grouping: Grouping, sizes: list[int], counts: list[int]) -> list[int]:
        bounds = self._bounds(grouping, dict(zip(grouping.sized, sizes)))
        return [int(min(count, bound)) for count, bound in zip(counts, bounds)]

    def _tighter(self, program: Program, sizes: list[int], counts: list[int]) -> Wanted | None:
        """Asks for tighter capacities once the lack of them has wasted about what their compile will cost."""
        grouping = program.plan.grouping
        if program.work < 4 * capacity.FREE or not (sizes or counts) or grouping is not self.grouping or debug.mode:
            return None
        assert self._first is not None
        rooms = capacity.for_sizes(sizes, sizes, grouping.sizes(self._first), capacity.fine)
        arguments = dict(zip(grouping.sized, rooms))
        bounds = self._bounds(grouping, arguments)
        tight = Capacities(arguments, [max(int(min(capacity.for_count(n), b)), 1) for n, b in zip(counts, bounds)])
        saving = program.work - tight.work(grouping)
        if saving < max(capacity.FREE, 2 * capacity.FREE_SHARE * program.work):
            return None
        if len(self._waste) > 1024:
            self._waste.clear()
        self._waste[tuple(rooms)] += saving
        if self._waste[tuple(rooms)] < capacity.compile_cost(self.graph.node_count):
            return None
        del self._waste[tuple(rooms)]
        return Wanted("padding had wasted what a compile costs", capacities=tight)

    def _diagnose(self, numbers: np.ndarray, outputs: set[int]) -> Wanted:
        assert self._first is not None
        if len(broken := self.grouping.broken_by(numbers)):
            number = int(broken[0])
            kind = np.float64 if self.graph.kinds[number] == "d" else np.int64
            return Wanted(
                f"a number changed from {self._first.view(kind)[number]} to {numbers.view(kind)[number]}", number
            )
        for number in self.grouping.leaders[self.grouping.sized].tolist():
            if 0 < self._room[number] < numbers[number]:
                return Wanted(f"the size {numbers[number]} outgrew the capacity {self._room[number]}", number)
        return Wanted("a count outgrew its capacity" if outputs <= self.outputs else "more values were still in use")
