"""One cut, from the closed tape to its outcome.

A run can be interrupted anywhere, by Ctrl-C, and picks up where it was at the next call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence, Set

import jax
import numpy as np
import torch

from .. import caches, debug, interrupts, sites, tuning
from ..graph import Failure, Tape, Value, underflow
from ..graph.key import Graph, Key
from ..graph.slots import Slot, position_of
from ..graph.verify import verify
from ..policy import budget, capacity, seen
from ..policy.stretches import Route
from ..sizes import substitute, typical
from ..xla import backend
from ..xla.program import SHAPE
from . import compare, locking, report
from .attempt import Attempt, Job
from .in_pieces import InPieces
from .whole import EarlyRun, Whole, WholePrograms

_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory")
_NOT_THERE = np.ndarray, type(None)

#: For a tape's key, its graph's programs, and each value's slot in that graph where blocks have moved them.
_graphs: caches.Aging[Key, tuple[WholePrograms, dict[Slot, Slot] | None]] = caches.Aging(
    tuning.CACHE_CALLS, lambda key: len(key.blocks) + tuning.FEW_ENTRIES
)


def _programs_for(key: Key) -> tuple[WholePrograms, dict[Slot, Slot] | None]:
    if (found := _graphs[key]) is None:
        flat, slots = key.flattened()
        found = _graphs.keep(key, (WholePrograms(Graph(key)) if slots is None else _programs_for(flat)[0], slots))
    return found


class Run(Job):
    def __init__(self, tape: Tape, in_use: Sequence[Tape] = ()) -> None:
        """`in_use` are other tapes, whose leaves must survive."""
        backend.follow_deterministic_mode()
        self.key = Key.of(tape.calls)
        self.wholes, slots = _programs_for(self.key)
        super().__init__(tape, self.wholes.graph, slots)
        self.find_outputs(in_use)
        if marked := underflow.marked(self.graph, self.numbers, self.leaves):
            self.wholes = _programs_for(marked.key)[0]
            self.graph = self.wholes.graph
            marked.hand_on(self.outputs)
        self.graph.sources = self.graph.sources or self.sources
        self.early: EarlyRun | None = None
        self.is_launched = False
        self._attempt: Attempt | None = None
        #: For `LIMBER_DEBUG=check`: the same calls, run one at a time.
        self._reference: Attempt | None = None
        #: Set once memory has run out: what to raise if it does so again with no padding.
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
        if debug.mode == "check" and not self._reference:
            self._reference = self._one_by_one()
        if self._attempt is None:
            for position, seconds in self._one_by_one().timed() if report.is_timing_calls else ():
                report.log.device_seconds[self.sources[position][1]] += seconds
            self._attempt = self._choose()
            on_host = tuning.RECORDING * len(self.tape.calls) + tuning.HANDLING * (len(self.leaves) + len(self.outputs))
            budget.spend(on_host + sum([program.seconds for program in self._attempt.programs]))
        self._attempt.start()

    @property
    def is_sure(self) -> bool:
        """Whether what was launched has neither a check to fail nor a count to overflow."""
        return self._attempt is not None and self._attempt.is_sure

    def result(self, value: Value) -> jax.Array:
        """One output of a run that has been launched and is sure."""
        assert self._attempt is not None
        return self._attempt.results[self.slot(value.slot)]

    def has_passed(self) -> bool:
        """Whether no check can fail any more. If not, the caller will wait."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # `settle` raises it
            if self._attempt and self.is_launched and report.timed("waiting", "limber::wait", self._attempt.has_passed):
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
                failure, found = report.timed("waiting", "limber::wait", locking.unlocked, attempt.wait)
            except interrupts.unless_signalled(Exception) as error:
                self._give_up_or_retry(error)
                continue
            counts, overflowed = self._believed(found, attempt.rooms, failure)
            attempt.observe(counts, not (overflowed or failure))
            if self._reference and not overflowed:
                compare.with_reference(self, attempt, self._reference, counts)
            if not (overflowed or failure):
                if isinstance(attempt, InPieces):
                    report.timed("keying", "limber::key", self.wholes.ran_in_pieces, self, attempt, counts)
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
        wholes, early, self.early = self.wholes, self.early, None
        if not self._shortage and debug.unit not in ("pieces", "calls"):
            program = wholes.choose(self) or (wholes.require(self) if debug.unit == "program" else None)
            if program:
                report.log.note("ran whole", "it had a program", self.tape.cut[1])
                return Whole(self, wholes.planner, program, early)
        report.log.note("ran in pieces", "no whole program had paid, or none had room", self.tape.cut[1])
        if self._shortage:
            return InPieces(self, self._route(), None)
        capacities = wholes.used.serving(self.numbers, self._capacities())
        attempt = InPieces(self, self._route(), capacities)
        wholes.used.note(capacities, attempt.programs)
        return attempt

    def _route(self) -> Route:
        route = self.wholes.route
        if route is None or route.outputs != self.outputs.keys():
            route = Route(self.graph, [site for _, site in self.sources], self.outputs)
            self.wholes.route = route if self.wholes.has_recurred else None
        return route

    def _capacities(self) -> np.ndarray:
        return capacity.of_numbers(self.numbers, self.graph.is_size, self._varying())

    def _varying(self) -> Set[int]:
        """The sizes that pieces take as arguments. What is on the device without padding, as a weight is, stays so."""
        varying = capacity.steady_sizes(*self.tape.cut, self.tape.calls[0].site).varying(self.sizes)
        if debug.mode == "poison" or not varying:
            return self.sizes if debug.mode == "poison" else varying
        shapes = {v.form.sizes for v in self.leaves if type(v.data) not in _NOT_THERE and SHAPE(v.data) == v.form.sizes}
        return varying - {size for shape in shapes for size in shape if size != capacity.in_pieces(int(size))}

    def _one_by_one(self) -> InPieces:
        while True:
            attempt = InPieces(self, self._route(), self._capacities(), keeps_all=True)
            attempt.start()
            failure, found = attempt.wait()
            counts, overflowed = self._believed(found, attempt.rooms, failure)
            attempt.observe(counts, False)
            if not overflowed:
                return attempt

    def _give_up_or_retry(self, error: Exception) -> None:
        """Raises, unless memory has run out for the first time and the leaves are whole."""
        attempt, self.is_launched, self._attempt = self._attempt, False, None
        is_memory = isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)
        if is_memory:
            failed = self._out_of_memory(attempt.rooms if attempt else ())
            if attempt is not None:
                self.wholes.planner.ran_out_of_memory(sum(program.work for program in attempt.programs))
            seen.counts_at.cache_clear()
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

    def _out_of_memory(self, rooms: Sequence[int]) -> Failure:
        counts = {index: max(room, 0) for index, room in enumerate(rooms)}

        def nbytes(value: Value) -> int:
            return typical(substitute(value.form.nbytes, counts))

        made = [value for call in self.tape.calls for value in call.outputs]
        most = max(map(nbytes, made), default=0)
        values = sorted([*self.leaves, *made], key=nbytes)
        lines = [f"  {nbytes(v) / 2**20:,.1f} MiB: {v.form} at {sites.describe(v.site)}" for v in values[:-6:-1]]
        message = "\n".join(["limber ran out of memory. The largest tensors in the graph:", *lines])
        # What came before the first really large tensor may well fit, so it is kept and tried again.
        position = next((position_of(self.slot(value.slot)) for value in made if 2 * nbytes(value) >= most), 0)
        return Failure(position if self.tape.failure is None else 0, torch.OutOfMemoryError, message, False)
