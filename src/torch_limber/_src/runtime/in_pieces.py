"""Runs a graph as pieces, one after the other, with no wait in between."""

from __future__ import annotations

import itertools
import math
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..graph import Failure
from ..graph.pattern import Variable
from ..graph.trace import SLOT_BITS
from ..xla import backend
from ..xla.program import SHAPE, Program
from . import refitting, report
from .attempt import Job, Outcome
from .plan import capacity, pieces, units
from .plan.pieces import Variant
from .plan.stretches import Route, Stretch

#: A count with no larger a bound gets that for its capacity, and so can never overflow.
_SMALL_BOUND = 128
#: A step's status has this place among the outputs of its first call.
_STATUS = (1 << SLOT_BITS) - 1
_ON_THE_HOST = types.SimpleNamespace(aval=types.SimpleNamespace(shape=None))
_DONE = 1 << 62

#: How many pieces have been launched.
_clock = 0


class _Step(NamedTuple):
    stretch: Stretch
    program: Program
    numbers: list[jax.Array]


class InPieces:
    def __init__(self, job: Job, route: Route, steady: frozenset[int], is_one_by_one: bool = False) -> None:
        """`is_one_by_one` takes no stretches, and leaves every value in `results`."""
        self._job: Job = weakref.proxy(job)  # which holds this
        self._route, self._keeps_all = route, is_one_by_one
        self._seen = [pieces.counts_at(job.sites[count.position]) for count in route.graph.counts]
        self.rooms: Sequence[int] = self._rooms_for_counts()
        spans = route.singles() if is_one_by_one else route.spans()
        if len(self.rooms) < len(self._seen):  # this attempt only finds that count, and the next will know its room
            last = route.order.index(route.graph.counts[len(self.rooms)].position)
            spans, self.rooms = [span for span in spans if span[0] < last], [*self.rooms, -1]
        #: The steps before this one leave the leaves alone.
        self._consuming = 0
        #: The cost of the single calls that had to be compiled for this run.
        self.compiled = 0
        self._steps = self._steps_for(spans, steady)
        self._checked = [step for step in self._steps if step.program.interface.checks]
        self.is_sure = not (self._checked or self.rooms)
        self.results: dict[int, Any] = {
            ~leaf: _ON_THE_HOST if type(value.data) is np.ndarray else value.data
            for leaf, value in enumerate(job.leaves)
        }
        self.results[_DONE] = 0

    @property
    def overhead(self) -> int:
        """About how much work one program would have saved."""
        return sum(capacity.LAUNCH + step.program.work // 2 for step in self._steps)

    def _rooms_for_counts(self) -> list[int]:
        """They end before the first count that has never been seen, and whose bound is too dear to allocate."""
        graph, rooms = self._route.graph, []
        for count, seen in zip(graph.counts, self._seen):
            bound = count.bound
            if isinstance(bound, Variable):
                bound = int(self._job.numbers[graph.starts[count.position] + bound.place])
            most = bound if isinstance(bound, int) else math.inf
            if most > _SMALL_BOUND and seen.unseen:
                break
            wanted = max(capacity.for_count(seen.peak[0], 1), _SMALL_BOUND // 4)
            rooms.append(pieces.room(most if most <= _SMALL_BOUND else min(wanted, most)))
        return rooms

    def _steps_for(self, spans: list[tuple[int, int]], steady: frozenset[int]) -> list[_Step]:
        global _clock
        job, route, offsets = self._job, self._route, self._route.offsets
        ordered = job.numbers[route.numbers]
        if not job.sizes <= steady:  # what is on the device without padding, as a weight is, stays so
            shapes = {
                v.form.sizes for v in job.leaves if type(v.data) is not np.ndarray and v.data.shape == v.form.sizes
            }
            steady |= {n for shape in shapes for n in shape if isinstance(n, int) and n != pieces.room(n)}
        numbers, rooms = ordered.tobytes(), pieces.rooms(ordered, route.is_size, job.sizes, steady).tobytes()
        # A roll-back needs the leaves, so only steps after the last check and the last count may consume one.
        sure_from = route.order.index(route.graph.counts[-1].position) if self.rooms else 0
        steps: list[_Step] = []
        spans, consuming = spans.copy(), 0
        while spans:
            start, stop = spans.pop()
            stretch = route.stretch(start, stop)
            piece = pieces.piece(stretch.key, stretch.returns)
            own = slice(8 * offsets[start], 8 * offsets[stop])
            key = rooms[own], stretch.symbols and tuple(map(self.rooms.__getitem__, stretch.symbols))
            variant = piece.variants.get(key) or piece.variant(*key)
            if not (variant.is_earned or variant.earn(_clock)):
                spans += [(i, i + 1) for i in range(start, stop)]
                continue
            donated = self._donated(variant, stretch, start >= sure_from) if variant.reusable else ()
            program = self._program(variant, donated, stretch)
            if program.interface.checks:
                sure_from = len(route.order)
                program = self._program(variant, self._donated(variant, stretch, False), stretch)
            elif donated and any(stretch.inputs[leaf] < 0 for leaf in donated):
                consuming = len(steps) + 1
            arguments = variant.arguments.get(numbers[own])
            arguments = variant.staged(numbers[own]) if arguments is None else arguments
            steps.append(tuple.__new__(_Step, (stretch, program, arguments)))
        self._consuming, _clock = len(steps) - consuming, _clock + len(steps)
        return steps[::-1]

    def _donated(self, variant: Variant, stretch: Stretch, is_sure: bool) -> tuple[int, ...]:
        """The large buffers that die with a stretch."""
        dying = () if self._keeps_all else stretch.dying
        free = {edge for edge in dying if edge >= 0 or (is_sure and ~edge in self._job.released)}
        return tuple(leaf for leaf in variant.reusable if stretch.inputs[leaf] in free)

    def _program(self, variant: Variant, donated: tuple[int, ...], stretch: Stretch) -> Program:
        program = variant.programs.get(donated)
        if program is not None and program.runs <= program.plan.patience:
            return program
        try:
            program, seconds = report.compiling(variant.build, donated)
        except Failure as failure:
            failure.position = self._position(stretch, failure.position)
            raise
        label, site = self._job.source(self._route.order[stretch.start])
        if stretch.stop - stretch.start == 1:
            self.compiled += capacity.compile_cost(program.plan.grouping.graph.node_count)
            if label.startswith(("aten.cat", "aten.stack")):
                units.note_list(site, [program.shapes[~edge] for edge in stretch.key.edges[-1]])
        more = f" and {stretch.stop - stretch.start - 1} more" * (stretch.stop - stretch.start > 1)
        report.made_piece(program, label + more, site, seconds)
        return program

    def _position(self, stretch: Stretch, own: int) -> int:
        return self._route.order[stretch.start + max(own - len(stretch.symbols), 0)]

    def start(self) -> None:
        if self.results[_DONE] < self._consuming:
            report.timed("waiting", "limber::run", self._launch, self._consuming)
        if self.results[_DONE] < len(self._steps) and (self.is_sure or self._would_stand()):
            report.timed("waiting", "limber::run", self._launch, len(self._steps))

    def has_passed(self, is_idle: bool) -> bool:
        return not self._checked or self._would_stand()

    def _would_stand(self) -> bool:
        failure, found = self._verdict()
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
        report.ran_pieces([step.program for step in self._steps[first:end]])

    def _status(self, stretch: Stretch) -> int:
        return (self._route.order[stretch.start] << SLOT_BITS) + _STATUS

    def _fitted(self, edge: int, capacities: tuple[int, ...]) -> jax.Array:
        array = self.results[edge]
        if edge < 0 and SHAPE(array) != capacities:
            array = self.results[edge] = refitting.staged(self._job.leaves[~edge], capacities)
        elif SHAPE(array) != capacities:
            [array] = refitting.refitted([array], [capacities])
        return array

    def _verdict(self) -> Outcome:
        failures = []
        for stretch, program, _ in self._checked:
            if (failed := int(backend.get(self.results[self._status(stretch)])[0])) >= 0:
                check = program.interface.checks[failed]
                failures.append(Failure(self._position(stretch, check.position), check.kind, check.message))
        graph, leaves = self._route.graph, self._job.leaves
        edges = [graph.edges[count.position][0] for count in graph.counts[: len(self.rooms)]]
        found = [int(backend.get(leaves[~edge].data if edge < 0 else self.results[edge]).item()) for edge in edges]
        return min(failures, key=lambda failure: failure.position, default=None), found

    def wait(self) -> Outcome:
        for slot in self._route.outputs:
            if slot in self.results:
                self.results[slot].block_until_ready()
        return self._verdict()

    def observe(self, counts: dict[int, int], is_kept: bool) -> None:
        largest = {self._seen[index]: index for index in sorted(counts, key=counts.__getitem__)}
        for seen, index in largest.items():
            seen.observe({0: counts[index]}, [self.rooms[index]])
