"""Runs a graph as pieces, one after the other, with no wait in between.

Note [Donation]
A program may consume the buffer of a large value that dies with it. But an overflow or a failed check has the cut run
again, and so needs its leaves. A piece therefore consumes a leaf only if no check and no count comes after it, and is
launched only once those before it have passed. A whole program that may fail hands back the old contents when it does.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import time
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import debug, tuning
from ..graph import Failure
from ..graph.node import Variable
from ..graph.slots import MOST_RESULTS, Edge, Position, Slot, slot_at
from ..policy import capacity, seen
from ..policy.stretches import Route, Stretch
from ..xla import backend
from ..xla.plan import Plan
from ..xla.program import SHAPE, Program
from . import compiler, locking, pieces, refitting, report
from .attempt import Job, Outcome
from .pieces import Variant
from .programs import Reason

_ON_THE_HOST = types.SimpleNamespace(aval=types.SimpleNamespace(shape=None))
#: Among the results, how many steps have been launched.
_DONE = 1 << 62
_Span = tuple[int, int]


class _Step(NamedTuple):
    stretch: Stretch
    program: Program
    numbers: list[jax.Array]


class InPieces:
    def __init__(self, job: Job, route: Route, capacities: np.ndarray | None, keeps_all: bool = False) -> None:
        """With no `capacities`, nothing is padded. `keeps_all` runs single calls, and drops no value."""
        self._job: Job = weakref.proxy(job)  # which holds this
        self._route, self._keeps_all, self._is_exact = route, keeps_all, capacities is None
        if capacities is None:
            capacities = capacity.of_numbers(job.numbers, route.graph.is_size, set())
        self._seen = [seen.counts_at(job.sources[count.position][1]) for count in route.graph.counts]
        self.rooms: Sequence[int] = self._rooms_for_counts(capacities)
        spans = route.spans() if tuning.on.stretches and not keeps_all and debug.unit != "calls" else route.singles()
        if len(self.rooms) < len(self._seen):  # this attempt only finds that count, and the next will know its room
            last = route.order.index(route.graph.counts[len(self.rooms)].position)
            spans, self.rooms = [span for span in spans if span[0] < last], [*self.rooms, -1]
        self._numbers, self._capacities = job.numbers[route.numbers].tobytes(), capacities[route.numbers].tobytes()
        self._steps = self._steps_for(self._chosen(spans))
        self._checked = [step for step in self._steps if step.program.interface.checks]
        self.is_sure = not (self._checked or self.rooms)
        self.programs = [step.program for step in self._steps]
        self.results: dict[Edge, Any] = {
            ~leaf: _ON_THE_HOST if type(value.data) is np.ndarray else value.data
            for leaf, value in enumerate(job.leaves)
        }
        self.results[_DONE] = 0

    def _rooms_for_counts(self, capacities: np.ndarray) -> list[int]:
        """They end before the first count that has never been seen, and whose bound is too dear to allocate."""
        graph, is_exact, rooms = self._route.graph, self._is_exact, []
        for count, found in zip(graph.counts, self._seen):
            bound, padded = count.bound, 0
            if isinstance(bound, Variable):
                place = graph.starts[count.position] + bound.place
                bound, padded = int(self._job.numbers[place]), max(int(capacities[place]), 0)
            most = bound if isinstance(bound, int) else math.inf
            if most <= tuning.SMALL_BOUND and not is_exact:
                rooms.append(padded or capacity.in_pieces(most))
            elif found.unseen:
                break
            else:
                wanted = max(capacity.for_count(found.peak[0], 1), tuning.SMALL_BOUND // 4)
                room = capacity.rung(wanted, 1) + (debug.mode == "poison")
                most = padded or most  # or each bound would be a capacity
                rooms.append(max(found.peak[0], 1) if is_exact else int(min(room, most)))
        return rooms

    def _variant(self, start: int, stop: int) -> tuple[Stretch, Variant]:
        stretch, offsets = self._route.stretch(start, stop), self._route.offsets
        piece = pieces.piece(stretch.key, stretch.returns)
        capacities = self._capacities[8 * offsets[start] : 8 * offsets[stop]]
        key = capacities, stretch.symbols and tuple(map(self.rooms.__getitem__, stretch.symbols)), self._is_exact
        variant = piece.variants.get(key) or piece.variant(*key)
        if variant.orders and variant not in self._awaited:
            self._collect(stretch, variant, everything=False)
        return stretch, variant

    def _chosen(self, spans: Sequence[_Span]) -> list[tuple[Stretch, Variant]]:
        """For each span its stretch, or else its single calls: whichever is ready, or can be sooner."""
        self._awaited: dict[Variant, Stretch] = {}
        chosen, launch = [], backend.target().prices.launch
        for start, stop in spans:
            stretch, variant = pair = self._variant(start, stop)
            if not (variant.ready or stop - start == 1 or variant in self._awaited):
                singles = [self._variant(i, i + 1) for i in range(start, stop)]
                others = dict.fromkeys(single for _, single in singles if single not in self._awaited)
                if not variant.is_sooner_than(others):
                    apart = [single.ready[0].lost_as_piece if single.ready else launch for _, single in singles[1:]]
                    variant.lose((), sum(apart), functools.partial(self._wanted, stretch, variant))
                    self._awaited.update({single: own for own, single in singles if not single.ready})
                    chosen += singles
                    continue
            if not variant.ready:
                self._awaited[variant] = stretch
            chosen.append(pair)
        return chosen

    def _wanted(self, stretch: Stretch, variant: Variant) -> tuple[Plan, Reason]:
        return variant.plan(self._donated(stretch, variant, True)), self._reason("a stretch that kept coming", stretch)

    def _steps_for(self, chosen: Sequence[tuple[Stretch, Variant]]) -> list[_Step]:
        """Orders all the programs that are lacking, so that they compile side by side, and waits for them."""
        route, offsets = self._route, self._route.offsets
        while True:
            sure_from = route.order.index(route.graph.counts[len(self.rooms) - 1].position) if self.rooms else 0
            steps: list[_Step] = []
            lacking: dict[Variant, Stretch] = {}
            consuming = 0
            #: The steps whose padding may matter, each with its numbers and its symbols.
            self._padded: list[tuple[Variant, Program, bytes, tuple[int, ...]]] = []
            for stretch, variant in reversed(chosen):
                if variant.has_checks:
                    sure_from = len(route.order)
                donated = self._donated(stretch, variant, stretch.start >= sure_from) if variant.reusable else ()
                numbers = self._numbers[8 * offsets[stretch.start] : 8 * offsets[stretch.stop]]
                if (program := variant.program(donated, numbers)) is None:
                    variant.require(donated, self._reason("a new piece", stretch))
                    lacking[variant] = stretch
                    continue
                if donated and any(stretch.inputs[leaf] < 0 for leaf in donated):
                    consuming = len(steps) + 1
                if program.lost_as_draft:
                    variant.ran_as_draft(program, self._job.tape.cut[1])
                if variant.may_waste:
                    self._padded.append((variant, program, numbers, stretch.symbols))
                steps.append(tuple.__new__(_Step, (stretch, program, variant.arguments(numbers))))
            if not lacking:
                #: The steps before this one leave the leaves alone.
                self._consuming = len(steps) - consuming
                return steps[::-1]
            futures = [order.future for variant in lacking for order in variant.orders.values()]
            report.stalled(self._job.tape.cut, compiler.wait(futures))
            for variant, stretch in sorted(lacking.items(), key=lambda pair: pair[1].start):
                self._collect(stretch, variant, everything=True)

    def _collect(self, stretch: Stretch, variant: Variant, everything: bool) -> None:
        try:
            variant.collect(everything)
        except Failure as failure:
            raise Failure(self._position(stretch, failure.position), failure.kind, failure.message) from failure

    def _donated(self, stretch: Stretch, variant: Variant, is_sure: bool) -> tuple[int, ...]:
        """The large buffers that die with a stretch."""
        dying = () if self._keeps_all else stretch.dying
        free = {edge for edge in dying if edge >= 0 or (is_sure and ~edge in self._job.released)}
        return tuple(leaf for leaf in variant.reusable if stretch.inputs[leaf] in free)

    def _reason(self, why: str, stretch: Stretch) -> Reason:
        (label, site), more = self._job.sources[self._route.order[stretch.start]], stretch.stop - stretch.start - 1
        return Reason(f"{why}: {label}" + f" and {more} more" * bool(more), site)

    def _position(self, stretch: Stretch, own: Position) -> Position:
        return self._route.order[stretch.start + max(own - len(stretch.symbols), 0)]

    def start(self) -> None:
        if self.results[_DONE] < self._consuming:
            report.timed("waiting", "limber::run", self._launch, self._consuming)
        if self.results[_DONE] < len(self._steps) and (self.is_sure or self._would_stand()):
            report.timed("waiting", "limber::run", self._launch, len(self._steps))

    def has_passed(self) -> bool:
        return not self._checked or self._would_stand()

    def _would_stand(self) -> bool:
        failure, found = locking.unlocked(self._verdict)
        return failure is None and all(map(int.__le__, found, self.rooms))

    def _launch(self, end: int) -> None:
        values, first = self.results, self.results[_DONE]
        for done, (stretch, program, numbers) in enumerate(self._steps[first:end], first + 1):
            arrays = list(map(values.__getitem__, stretch.inputs))
            if list(map(SHAPE, arrays)) != program.shapes:
                arrays = list(map(self._fitted, stretch.inputs, program.shapes))
            slots = (*stretch.outputs, self._status(stretch)) if program.has_status else stretch.outputs
            results = itertools.chain.from_iterable(program.start(numbers + arrays))
            values.update(zip((*slots, _DONE), itertools.chain(results, (done,))))  # whole, or not at all
            if not self._keeps_all:
                for edge in stretch.dying:
                    del values[edge]
        report.ran(*self.programs[first:end])

    def timed(self) -> Iterator[tuple[Position, float]]:
        """Runs each step of an attempt that keeps all values once more, by itself. Gives its call and its seconds."""
        for done, (stretch, _, _) in enumerate(self._steps):
            self.results[_DONE], start = done, time.perf_counter()
            self._launch(done + 1)
            jax.block_until_ready([self.results[slot] for slot in stretch.outputs])
            yield self._route.order[stretch.start], time.perf_counter() - start

    def _status(self, stretch: Stretch) -> Slot:
        """A step's status is kept as the last result that its first call could have."""
        return slot_at(self._route.order[stretch.start], MOST_RESULTS - 1)

    def _fitted(self, edge: Edge, capacities: tuple[int, ...]) -> jax.Array:
        array = self.results[edge]
        if edge < 0 and SHAPE(array) != capacities:
            array = self.results[edge] = refitting.staged(self._job.leaves[~edge], capacities)
        elif SHAPE(array) != capacities:
            array = refitting.refitted(array, capacities)
        return array

    def _verdict(self) -> Outcome:
        failures, graph, leaves = [], self._route.graph, self._job.leaves
        edges = [graph.edges[count.position][0] for count in graph.counts[: len(self.rooms)]]
        statuses = (self._status(step.stretch) for step in self._checked)
        backend.target().prefetch(self.results[edge] for edge in itertools.chain(statuses, edges) if edge >= 0)
        for stretch, program, _ in self._checked:
            if (failed := int(backend.get(self.results[self._status(stretch)])[0])) >= 0:
                check = program.interface.checks[failed]
                failures.append(Failure(self._position(stretch, check.position), check.kind, check.message))
        found = [int(backend.get(leaves[~edge].data if edge < 0 else self.results[edge]).item()) for edge in edges]
        return min(failures, key=lambda failure: failure.position, default=None), found

    def wait(self) -> Outcome:
        for slot in self._route.outputs:
            if slot in self.results:
                self.results[slot].block_until_ready()
        return self._verdict()

    def observe(self, counts: dict[int, int], is_kept: bool) -> None:
        largest = {self._seen[index]: index for index in sorted(counts, key=counts.__getitem__)}
        for found, index in largest.items():
            found.observe({0: counts[index]}, [self.rooms[index]])
        if is_kept and self._padded:
            for (variant, program, numbers, symbols), times in collections.Counter(self._padded).items():
                variant.ran_padded(program, numbers, [counts[s] for s in symbols], times, self._job.tape.cut[1])
