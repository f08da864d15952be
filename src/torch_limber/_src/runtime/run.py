"""One cut, from the closed tape to its outcome.

A run can be interrupted anywhere, by Ctrl-C, and picks up where it was at the next call.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import jax
import torch

from .. import debug, interrupts, sites
from ..graph import Failure, Tape, Value, underflow
from ..graph.key import Graph, Key
from ..graph.tape import Call, locate
from ..graph.trace import SLOT_BITS
from ..graph.verify import verify
from ..sizes import substitute, typical
from ..xla.program import Program
from . import compare, report
from .attempt import Attempt, Job
from .forecast import Head
from .in_pieces import InPieces
from .plan import capacity, pieces, seen, units
from .plan.planner import Planner, Wanted
from .plan.stretches import Route, branches
from .whole import Whole

MOST_KEYS = 256
#: The most bytes that a finished run may keep until the next is launched.
_MOST_LINGERING = 1 << 24
_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory")

#: The graphs that have programs, so that a stream of others, each seen once, does not push them out.
_compiled: dict[Key, Planner] = {}


@functools.lru_cache(maxsize=MOST_KEYS)
def _planner(key: Key, is_probe: bool) -> tuple[Planner, dict[int, int] | None]:
    """Also gives each value's slot in the planner's graph, where traces have moved them."""
    expanded, slots = key.expanded()
    if slots is not None:
        return _planner(expanded, is_probe)[0], slots
    return (not is_probe and _compiled.get(key)) or Planner(Graph(key), is_probe), None


def forget_programs() -> None:
    _compiled.clear()
    branches.forget()
    units.forget()
    seen.varied.clear()
    for cache in (_planner, pieces.piece, pieces.refitting, pieces.corner, pieces.counts_at):
        cache.cache_clear()


class Run(Job):
    def __init__(self, tape: Tape, in_use: Sequence[Tape] = (), probe: Sequence[Call] = ()) -> None:
        """`in_use` are other tapes, whose leaves must survive. A `probe` is calls to run for their counts alone."""
        calls = probe or tape.calls
        self.planner, slots = _planner(Key.of(calls), bool(probe))
        super().__init__(tape, calls, self.planner.graph, slots)
        if marked := underflow.marked(self.graph, self.numbers, self.leaves):
            self.planner = _planner(marked.key, bool(probe))[0]
            self.graph = self.planner.graph
        self._place = units.place(tape.cut, calls[0].site)
        if not probe:
            self.find_outputs(in_use)
            if marked:
                marked.hand_on(self.outputs)
            self._place.note(self.planner.recurrence)
        #: A program that was started on a forecast, and may be the very one that is needed.
        self.head: Head | None = None
        self.is_launched = False
        self._attempt: Attempt | None = None
        #: For `LIMBER_DEBUG=check`: the same calls, run one at a time.
        self._reference: Attempt | None = None
        #: Set once memory has run out: what to raise if there is no padding to do without.
        self._shortage: Failure | None = None

    def launch(self) -> None:
        """Starts the work, if it has not been started, and does not wait for it."""
        while not self.is_launched:
            try:
                report.timed("keying", "limber::key", self._start)
                self.is_launched = True
            except Failure:
                raise
            except interrupts.unless_signalled(Exception) as error:
                self._give_up_or_retry(error)

    def _start(self) -> None:
        if debug.verify:
            verify(self.tape)
        if debug.mode == "check" and not (self._reference or self.planner.is_probe):
            self._reference = self._one_by_one()
        self._attempt = self._attempt or self._choose()
        self._attempt.start()

    def follow(self, ahead: Run) -> None:
        """Starts behind a run that has been launched, on the results that it has unless it overflows or fails."""
        first = ahead._attempt
        if self.head is None and isinstance(first, Whole) and first.program.is_long and not debug.mode:
            results = first.results
            leaves = [
                Value(v.form, v.site, v.tape, data=results.get(ahead.slot(v.slot))) if v.tape is ahead.tape else v
                for v in self.leaves
            ]
            run = self.planner, self.numbers, set(self.outputs), leaves
            self.head = report.timed("keying", "limber::forecast", Head.of, *run)

    @property
    def is_sure(self) -> bool:
        """Whether what was launched has neither a check to fail nor a count to overflow."""
        return self._attempt is not None and self._attempt.is_sure

    @property
    def may_linger(self) -> bool:
        """Whether to keep it past its end costs little memory, and keeps no size symbolic."""
        attempt = self._attempt
        return isinstance(attempt, Whole) and attempt.program.footprint <= _MOST_LINGERING and not attempt.rooms

    def has_passed(self, is_idle: bool) -> bool:
        """Whether no check can fail any more. If not, the caller will wait, and with `is_idle` for nothing else."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # `settle` raises it
            if (
                self._attempt
                and self.is_launched
                and report.timed("waiting", "limber::wait", self._attempt.has_passed, is_idle)
            ):
                return True
        report.log.note("wait", "an optimizer's step had checks ahead of it", self.tape.cut[1])
        return False

    def settle(self) -> dict[int, int]:
        """Waits, and runs again for as long as a count overflows. Gives the outputs their data; returns the counts."""
        while True:
            if not self.is_launched:
                self.launch()
            attempt = self._attempt
            assert attempt is not None
            try:
                failure, found = report.timed("waiting", "limber::wait", attempt.wait)
            except interrupts.unless_signalled(Exception) as error:
                self._give_up_or_retry(error)
                continue
            counts, overflowed = self._believed(found, attempt.rooms, failure)
            if self.planner.is_probe and len(counts) == len(found):
                return counts  # a probe needs room only for the counts that others depend on
            attempt.observe(counts, not (overflowed or failure))
            if self._reference and not overflowed:
                compare.with_reference(self, attempt, self._reference, counts)
            if not (overflowed or failure):
                results = attempt.results
                for slot, value in self.outputs.items():
                    value.data = results[slot]
                return counts
            self.is_launched, self._attempt = False, None
            if failure and not overflowed:
                raise failure

    def _believed(self, found: list[int], rooms: Sequence[int], failure: Failure | None) -> tuple[dict[int, int], int]:
        """The counts that owe nothing to an overflow or a failure, and which of them overflowed, as bits."""
        counts, overflowed = {}, 0
        for index, (count, where) in enumerate(zip(found, self.graph.counts)):
            if not (where.needs & overflowed or (failure and where.position >= failure.position)):
                counts[index] = max(count, 0)
                overflowed |= (counts[index] > rooms[index]) << index
        return counts, overflowed

    def _choose(self) -> Attempt:
        planner, head, self.head = self.planner, self.head, None
        if self._shortage:
            return Whole(self, planner, self._without_padding(self._shortage), None)
        found = planner.choose(self.packed, self.numbers, self.outputs.keys())
        if planner.is_probe:
            return Whole(self, planner, self._build(found) if isinstance(found, Wanted) else found, None)
        if isinstance(found, Program) and debug.unit != "pieces":
            report.log.note("ran whole", "it had a program", self.tape.cut[1])
            return Whole(self, planner, found, head)
        self._place.note_sizes(self.sizes)
        is_tighter = isinstance(found, Wanted) and found.tighter and debug.unit != "pieces"
        price = capacity.compile_cost(len(self.graph.patterns))
        why = "it had a program" if is_tighter else self._place.why_compile(planner.recurrence, price)
        if why and isinstance(found, Wanted):
            report.log.note("ran whole", why, self.tape.cut[1])
            return Whole(self, planner, self._build(found), head)
        report.log.note("ran in pieces", "new graphs keep coming here, and do not stay", self.tape.cut[1])
        route = planner.route
        if route is None or route.outputs != self.outputs.keys():
            route = Route(self.graph, self.sites, self.outputs)
            planner.route = route if planner.recurrence.lost else None
        if planner.recurrence.lost:  # so that its first program, if it earns one, knows which numbers vary
            planner.observe(self.numbers)
        attempt = InPieces(self, route, self._place.steady)
        # A graph that has come before needs new pieces only for new sizes, for which one program would have room.
        planner.recurrence.lost += attempt.overhead + attempt.compiled * bool(planner.recurrence.lost)
        return attempt

    def _one_by_one(self) -> Attempt:
        self._place.note_sizes(self.sizes)
        while True:
            attempt = InPieces(self, Route(self.graph, self.sites, self.outputs), self._place.steady, True)
            attempt.start()
            failure, found = attempt.wait()
            counts, overflowed = self._believed(found, attempt.rooms, failure)
            attempt.observe(counts, False)
            if not overflowed:
                return attempt

    def _recall_or_build(self, wanted: Wanted) -> Program:
        planner, numbers, outputs = self.planner, self.numbers, self.outputs.keys()
        if program := planner.recall(numbers, outputs, wanted):
            return program
        planner.observe(numbers)
        if not wanted.tighter:
            planner.join(numbers, self._place.siblings)
        if planner.needs_probe(numbers):
            self._probe()
        return planner.build(numbers, wanted, outputs, self.released)

    def _build(self, wanted: Wanted) -> Program:
        planner = self.planner
        program, seconds = report.compiling(self._recall_or_build, wanted)
        if not planner.is_probe:
            _compiled[self.graph.key] = planner
            if len(_compiled) > MOST_KEYS:
                del _compiled[min(_compiled, key=lambda key: _compiled[key].last_used)]
        blamed = None if wanted.number is None else self.source(self.graph.position_of(wanted.number))
        reason = "counts to find first" if planner.is_probe else wanted.reason
        report.made(program, reason, blamed, self.tape.cut, seconds)
        return program

    def _probe(self) -> None:
        last = locate(self.calls, self.graph.counts[-1].position)[0]
        self.planner.counts.observe(Run(self.tape, probe=self.calls[: last + 1]).settle())

    def _without_padding(self, shortage: Failure) -> Program:
        planner = self.planner
        planner.observe(self.numbers)
        if planner.counts.unseen and not planner.is_probe:
            self._probe()
        wanted = planner.without_padding(self.numbers)
        if wanted is None:
            raise shortage
        return self._build(wanted)

    def _give_up_or_retry(self, error: Exception) -> None:
        """Raises, unless memory has run out for the first time and the leaves are whole."""
        attempt, self.is_launched, self._attempt = self._attempt, False, None
        is_memory = isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)
        if is_memory:
            failed = self._out_of_memory()
            if attempt is not None:  # pieces say nothing of what a program needs
                self.planner.latest_work = attempt.program.work if isinstance(attempt, Whole) else math.inf
            self.planner.ran_out_of_memory()
            pieces.counts_at.cache_clear()
        else:
            failed = Failure(0, RuntimeError, f"limber took back its pending work, which failed with {error!r}", False)
        lost = [leaf for leaf in self.leaves if isinstance(leaf.data, jax.Array) and leaf.data.is_deleted()]
        for leaf in lost:
            leaf.data, leaf.error = None, Failure(0, failed.kind, failed.message)
        if lost:
            lines = sorted({f"  {leaf.form} at {sites.describe(leaf.site)}" for leaf in lost})
            failed.message += "\n".join(["\nThese tensors were being written in place, and are lost:", *lines[:8]])
        if lost or self._shortage or not is_memory:
            raise failed from error
        self._shortage = failed

    def _out_of_memory(self) -> Failure:
        counts = dict(enumerate(self.planner.counts.peak))

        def nbytes(value: Value) -> int:
            return typical(substitute(value.form.nbytes, counts))

        made = [value for call in self.calls for value in call.outputs]
        most = max(map(nbytes, made), default=0)
        values = sorted([*self.leaves, *made], key=nbytes)
        lines = [f"  {nbytes(v) / 2**20:,.1f} MiB: {v.form} at {sites.describe(v.site)}" for v in values[:-6:-1]]
        message = "\n".join(["limber ran out of memory. The largest tensors in the graph:", *lines])
        # What came before the first really large tensor may well fit, so it is kept and tried again.
        position = (
            self.slot(next(value for value in made if 2 * nbytes(value) >= most).slot) >> SLOT_BITS if made else 0
        )
        return Failure(position if self.tape.failure is None else 0, torch.OutOfMemoryError, message, False)
