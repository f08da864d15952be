"""Chooses a program for each run of one graph, and plans a new one when none will do."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from ... import debug
from ...graph.key import Graph
from ...xla.plan import Capacities, Grouping, Plan
from ...xla.program import Program
from ..cache import loaded
from ..cache.archive import Archive
from . import capacity
from .seen import SeenCounts, SeenNumbers
from .stretches import Route
from .units import Recurrence

MOST_PROGRAMS = 16
_MOST_SETTLED_BYTES = 1 << 14
_WORTH_TIGHTENING = 4 * capacity.FREE
_HEADROOM = (1, 2, 4)
_HEADROOM_FOR_COUNTS = (1, 1.25, 1.5, 2, 4, 16)


class Wanted(NamedTuple):
    """No program will do. `number` is one of those to blame, if any is."""

    reason: str
    number: int | None = None
    #: Given where the program is only wanted for being tighter.
    tighter: tuple[Grouping, Capacities] | None = None


class Fit(NamedTuple):
    """A program that holds a run's sizes, and the counts that are to be expected."""

    program: Program
    sizes: list[int]
    counts: list[int]


class Planner:
    def __init__(self, graph: Graph, is_probe: bool) -> None:
        self.graph, self.is_probe = graph, is_probe
        #: From the cheapest to the dearest.
        self.programs: list[Program] = []
        self.counts = SeenCounts(len(graph.counts))
        self._numbers: SeenNumbers | None = None
        self.recurrence = Recurrence()
        #: For a graph that has come more than once in pieces.
        self.route: Route | None = None
        #: The choices that need no second thought, by a run's numbers.
        self._settled: dict[bytes, Program] = {}
        self._outputs: set[int] = set()
        self._most_work = 0
        #: The work of the program that was last planned or tried, and of the least that did not fit in memory.
        self.latest_work = self._ceiling = math.inf
        self._waste: collections.Counter[tuple[int, ...]] = collections.Counter()
        #: The tight capacities for the sizes of the last few runs.
        self._lately: collections.deque[tuple[int, ...]] = collections.deque(maxlen=16)

    @functools.cached_property
    def _archive(self) -> Archive | None:
        return None if self.is_probe else Archive(self.graph)

    @property
    def grouping(self) -> Grouping:
        """All that is known to vary."""
        assert self._numbers is not None
        return self._numbers.grouping

    @property
    def last_used(self) -> int:
        return max((program.last_used for program in self.programs), default=-1)

    def ran_out_of_memory(self) -> None:
        """Forgets how large sizes and counts have been, and plans nothing as large as the latest program."""
        self._ceiling = min(self._ceiling, self.latest_work)
        self.programs = [program for program in self.programs if program.work < self._ceiling]
        self.counts, self._settled, self._most_work = SeenCounts(len(self.graph.counts)), {}, 0
        if self._numbers is not None:
            self._numbers.forget_sizes()

    def without_padding(self, numbers: np.ndarray) -> Wanted | None:
        """None if that is what has just not fitted."""
        exact = self._exact(self.grouping, numbers)
        if exact.work(self.grouping) >= self._ceiling:
            return None
        return Wanted("padding that did not fit in memory", None, (self.grouping, exact))

    def _exact(self, grouping: Grouping, numbers: np.ndarray) -> Capacities:
        sizes, counts = self._needs(grouping, numbers) or ([], [])
        return Capacities(dict(zip(grouping.sized, sizes)), [max(count, 1) for count in counts])

    def _tight(self, grouping: Grouping, sizes: list[int], counts: Sequence[int]) -> Capacities:
        assert self._numbers is not None
        rooms = capacity.for_sizes(sizes, sizes, grouping.sizes(self._numbers.first), capacity.fine)
        return self._around(grouping, dict(zip(grouping.sized, rooms)), counts)

    @staticmethod
    def _around(grouping: Grouping, arguments: dict[int, int], counts: Sequence[int]) -> Capacities:
        bounds = grouping.bounds(arguments)
        return Capacities(
            arguments, [max(int(min(capacity.for_count(n, len(counts)), b)), 1) for n, b in zip(counts, bounds)]
        )

    def _under_the_ceiling(self, grouping: Grouping, numbers: np.ndarray, roomy: Capacities) -> Capacities:
        exact = self._exact(grouping, numbers)
        choices = (roomy, self._tight(grouping, grouping.sizes(numbers), exact.symbols), exact)
        if exact.work(grouping) >= self._ceiling:  # the program asks for it all the same, so memory may have been freed
            self._ceiling = math.inf
            return exact
        return next(choice for choice in choices if choice.work(grouping) < self._ceiling)

    def fitting(self, numbers: np.ndarray, outputs: Set[int]) -> Fit | None:
        """The cheapest program whose assumptions all hold."""
        needs: dict[Grouping, tuple[list[int], list[int]] | None] = {}
        for program in self.programs:
            grouping = program.plan.grouping
            if grouping not in needs:
                needs[grouping] = self._needs(grouping, numbers)
            if (need := needs[grouping]) and outputs <= program.outputs and program.plan.holds(*need):
                return Fit(program, *need)
        return None

    def choose(self, packed: bytes, numbers: np.ndarray, outputs: Set[int]) -> Program | Wanted:
        """`packed` is the numbers' bytes."""
        is_short = len(packed) < _MOST_SETTLED_BYTES  # or else it takes longer to hash than to check
        program = self._settled.get(packed) if is_short else None
        if program and outputs <= program.outputs and program.runs <= program.plan.patience:
            return program
        if fit := self.fitting(numbers, outputs):
            if is_short and not (fit.counts or (fit.sizes and fit.program.work >= _WORTH_TIGHTENING)):
                if len(self._settled) * len(packed) >= _MOST_SETTLED_BYTES:
                    self._settled.clear()
                self._settled[packed] = fit.program
            return self._tighter(*fit) or fit.program
        if self._numbers is None or not self.programs:
            return Wanted("a new graph")
        if surprise := self._numbers.surprise(numbers):
            return Wanted(*surprise)
        return Wanted("a count that outgrew its capacity" if outputs <= self._outputs else "more tensors being alive")

    def _needs(self, grouping: Grouping, numbers: np.ndarray) -> tuple[list[int], list[int]] | None:
        """The sizes of a run and the counts to be expected, unless the run breaks the grouping."""
        if len(grouping.broken_by(numbers)):
            return None
        sizes = grouping.sizes(numbers)
        bounds = grouping.bounds(dict(zip(grouping.sized, sizes)))
        return sizes, [int(min(count, bound)) for count, bound in zip(self.counts.peak, bounds)]

    def recall(self, numbers: np.ndarray, outputs: Set[int], wanted: Wanted) -> Program | None:
        """A program that an earlier process made, and whose assumptions all hold.

        The oldest comes first, so a script that is run again takes up the same programs at the same steps.
        """
        names = {program.interface.name for program in self.programs}
        for plan, interface in self._archive.plans() if self._archive else ():
            if interface.name in names or (wanted.tighter and (plan.is_draft or plan.capacities != wanted.tighter[1])):
                continue
            need = self._needs(plan.grouping, numbers)
            holds = need and outputs <= set(plan.outputs) and plan.holds(*need)
            if (
                holds
                and plan.capacities.work(plan.grouping) < self._ceiling
                and (program := loaded.recall(plan, interface))
            ):
                if self._numbers is None or len(plan.grouping.leaders) > len(self._numbers.grouping.leaders):
                    self._numbers = SeenNumbers.behind(plan)
                return self._keep(program)
        return None

    def observe(self, numbers: np.ndarray) -> None:
        if self._numbers is None:
            self._numbers = SeenNumbers(self.graph, numbers)
        self._numbers.observe(numbers)

    def join(self, numbers: np.ndarray, siblings: collections.deque[SeenNumbers]) -> None:
        """Before it is compiled, a graph learns from those that were last compiled at its place."""
        if (seen := self._numbers) and not (self.is_probe or debug.mode):
            if seen in siblings:
                siblings.remove(seen)
            seen.inherit(numbers, siblings)
            siblings.appendleft(seen)

    def needs_probe(self, numbers: np.ndarray) -> bool:
        """Whether some count has never been seen, and its bound is too dear to allocate."""
        if self.is_probe or not self.counts.unseen:
            return False
        grouping = self.grouping
        arguments = dict(zip(grouping.sized, grouping.sizes(numbers)))
        bounds = grouping.bounds(arguments)
        if math.inf in bounds:
            return True
        at_bound, at_nothing = Capacities(arguments, list(map(int, bounds))), Capacities(arguments, [0] * len(bounds))
        return at_bound.work(grouping) - at_nothing.work(grouping) > capacity.CHEAP_AT_THE_BOUND

    def build(self, numbers: np.ndarray, wanted: Wanted, outputs: Set[int], replacements: dict[int, int]) -> Program:
        self._outputs |= outputs
        grouping = self.grouping
        grouping, capacities = wanted.tighter or (grouping, self._for_symbols(grouping, self._for_arguments(numbers)))
        if self._ceiling < math.inf:
            capacities = self._under_the_ceiling(grouping, numbers, capacities)
        self.latest_work = capacities.work(grouping)
        if debug.mode == "poison":
            arguments = {argument: room + 1 + argument % 2 for argument, room in capacities.arguments.items()}
            capacities = Capacities(arguments, [room + 3 for room in capacities.symbols])
        patience = capacity.patience(capacities.work(grouping), self.graph.node_count)
        patience = math.inf if wanted.tighter else patience
        plan = Plan(grouping, capacities, tuple(sorted(self._outputs)), replacements, self.is_probe, patience)
        program = loaded.build(plan)
        if self._archive:
            self._archive.add(program)
        return self._keep(program)

    def _keep(self, program: Program) -> Program:
        """A draft goes if it is spent, or assumes what no longer holds: else it would be optimised one day."""
        varies = program.plan.grouping.varies
        kept = (
            other
            for other in self.programs
            if other.runs <= other.plan.patience
            if not other.plan.is_draft or np.array_equal(other.plan.grouping.varies, varies)
        )
        recent = sorted(kept, key=lambda other: -other.last_used)[: MOST_PROGRAMS - 1]
        self._settled.clear()
        self.programs = sorted([program, *recent], key=lambda other: other.work)
        self._outputs |= program.outputs
        return program

    def _for_arguments(self, numbers: np.ndarray) -> dict[int, int]:
        """Room for every size seen so far, and more for one that is about to overflow."""
        seen = self._numbers
        assert seen is not None
        grouping = seen.grouping
        now, first, peak, room = map(grouping.sizes, (numbers, seen.first, seen.peak, seen.room))
        exact = Capacities(dict(zip(grouping.sized, now)), self.counts.peak)
        is_heavy = capacity.is_heavy(exact.work(grouping), self.graph.node_count)

        def capacities(wanted: Sequence[float]) -> Capacities:
            rooms = capacity.for_sizes(wanted, now, first, capacity.thrifty if is_heavy else capacity.coarse)
            if debug.mode == "poison":  # a size may then be an argument without ever having changed
                rooms = [size if size == start == top else r for r, size, start, top in zip(rooms, now, first, peak)]
            arguments = dict(zip(grouping.sized, rooms))
            # More room for a size lifts the bound of a count, which may be all that keeps that count's room down.
            counts = [capacity.for_count(count, len(self.counts.peak)) for count in self.counts.peak]
            return Capacities(arguments, [int(room) for room in map(min, counts, grouping.bounds(arguments))])

        looks_ahead = not is_heavy and any(0 < r < size for size, r in zip(now, room))
        rising = [looks_ahead and size == top > capacity.NEARLY_FULL * r for size, top, r in zip(now, peak, room)]
        wanted = [max(top, r + up) for top, r, up in zip(peak, room, rising)]
        choices = [capacities([max(w, top * headroom) for w, top in zip(wanted, peak)]) for headroom in _HEADROOM]
        # Sizes that trade against each other, as batch and length do under a token budget, never peak together.
        alone = capacities(now)
        self._most_work = max(self._most_work, alone.work(grouping))
        if choices[0].work(grouping) > max(4 * self._most_work, capacity.CHEAP_AT_THE_BOUND):
            return alone.arguments
        most = _HEADROOM[-1] * choices[0].work(grouping)  # a matrix gets less on each axis
        arguments = capacity.roomiest(grouping, [c for c in choices if c.work(grouping) <= most]).arguments
        seen.allot(arguments)
        return arguments

    def _for_symbols(self, grouping: Grouping, arguments: dict[int, int]) -> Capacities:
        bounds = grouping.bounds(arguments)
        if self.counts.unseen and not self.is_probe:
            return Capacities(arguments, [max(int(bound), 1) for bound in bounds])
        latest = max(self.programs, key=lambda program: program.last_used, default=None)
        had = latest.plan.capacities.symbols if latest else [0] * len(bounds)
        rooms = [
            max(int(min(capacity.after_count(count, room, len(bounds)), bound)), 1)
            for count, room, bound in zip(self.counts.peak, had, bounds)
        ]
        if len(rooms) > 64:  # too many to weigh one by one
            return Capacities(arguments, rooms)
        spare = max(capacity.FREE, capacity.SPARE_SHARE * Capacities(arguments, rooms).work(grouping)) / len(
            rooms or [0]
        )

        def roomiest(i: int) -> int:
            roomier = [max(int(min(rooms[i] * factor, bounds[i])), 1) for factor in _HEADROOM_FOR_COUNTS]
            choices = [Capacities(arguments, [*rooms[:i], room, *rooms[i + 1 :]]) for room in roomier]
            return capacity.roomiest(grouping, choices, spare).symbols[i]

        return Capacities(arguments, [roomiest(i) for i in range(len(rooms))])

    def _tighter(self, program: Program, sizes: list[int], counts: list[int]) -> Wanted | None:
        """Asks for tighter capacities once the lack of them has wasted about what their compile will cost."""
        grouping, seen = program.plan.grouping, self._numbers
        price = capacity.compile_cost(self.graph.node_count)
        if debug.mode == "poison" or seen is None:
            return None
        if program.runs > program.plan.patience:
            return Wanted("a draft that had run often enough to optimise", None, (grouping, program.plan.capacities))
        if program.work < _WORTH_TIGHTENING or not (sizes or counts):
            return None
        tight = self._tight(grouping, sizes, counts)
        self._lately.append(tuple(tight.arguments.values()))
        # A size that keeps falling is never the same for long, so one candidate holds all the sizes of late.
        envelope = dict(zip(tight.arguments, map(max, zip(*self._lately))))
        candidates = {self._lately[-1]: tight}
        if sizes and all(len(rooms) == len(sizes) for rooms in self._lately):
            candidates[()] = tight if envelope == tight.arguments else self._around(grouping, envelope, counts)
        if len(self._waste) > 1024:
            self._waste.clear()
        for bucket, candidate in candidates.items():
            saving = program.work - candidate.work(grouping)
            if saving < max(capacity.FREE, 2 * capacity.FREE_SHARE * program.work):
                return None
            self._waste[bucket] += saving
            if self._waste[bucket] >= price:
                del self._waste[bucket], self._waste[()]
                return Wanted("padding that had wasted what a compile costs", None, (grouping, candidate))
        return None
