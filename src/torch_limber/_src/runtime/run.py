"""One cut, from the closed tape to its outcome.

A run can be interrupted anywhere, by Ctrl-C, and picks up where it was at the next call.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from .. import debug, sites
from ..graph import Failure, Tape, Value
from ..graph.key import Graph, Key
from ..graph.tape import Call, locate, source
from ..graph.trace import SLOT_BITS
from ..graph.verify import verify
from ..sizes import substitute, typical
from ..xla.program import Program
from . import report
from .forecast import Head
from .plan.planner import Planner, Wanted

MOST_KEYS = 256
_OUTPUTS = operator.attrgetter("outputs")
_PRECISIONS = {"highest": "highest", "high": "tensorfloat32", "medium": "bfloat16"}


@functools.lru_cache(maxsize=MOST_KEYS)
def _planner(key: Key, precision: str, is_probe: bool) -> tuple[Planner, dict[int, int] | None]:
    """Also gives each value's slot in the planner's graph, where traces have moved them."""
    expanded, slots = key.expanded()
    planner = Planner(Graph(key), precision, is_probe) if slots is None else _planner(expanded, precision, is_probe)[0]
    return planner, slots


def forget_programs() -> None:
    _planner.cache_clear()


class Run:
    def __init__(self, tape: Tape, in_use: Sequence[Tape] = (), probe: Sequence[Call] = ()) -> None:
        """`in_use` are other tapes, whose leaves must survive. A `probe` is calls to run for their counts alone."""
        self.tape, self.calls = tape, probe or tape.calls
        precision = _PRECISIONS[torch.get_float32_matmul_precision()]
        self.planner, slots = _planner(Key.of(self.calls), precision, bool(probe))
        self._slot: Callable[[int], int] = int if slots is None else slots.__getitem__
        self.numbers = np.frombuffer(b"".join(self.planner.graph.numbers(self.calls)), np.int64)
        self.leaves = list(tape.leaves)
        made = () if probe else itertools.chain.from_iterable(map(_OUTPUTS, self.calls))
        self.outputs = {self._slot(v.slot): v for v in made if (storage := v.owner()) and storage.value is v}
        self.released = {} if probe else self._released(in_use)
        #: A program that was started on a forecast, and may be the very one that is needed.
        self.head: Head | None = None
        self.program: Program
        self._results: list[list[Any]] = []

    def launch(self) -> None:
        """Starts the program, if it has not been started, and does not wait for it."""
        if self._results:
            return
        try:
            with report.timed("keying", "key"):
                if debug.verify:
                    verify(self.tape)
                self.program = self._program()
                arguments = self.program.arguments(self.numbers, self.leaves, self.released)
            head, self.head = self.head, None
            if head and head.is_for(self.program, arguments):
                return self._results.append(head.results)
            if head:
                head.was_wrong()
            with report.timed("waiting", "run"):
                self._results.extend(self.program.start(arguments))
        except Failure:
            raise
        except Exception as error:
            raise self._failed(error) from error
        report.ran(self.program)

    def follow(self, ahead: Run) -> None:
        """Starts behind a run that has been launched, on the results that it has unless it overflows or fails."""
        if self.head is None and ahead.program.is_long and not debug.mode:
            results = dict(zip(ahead.program.plan.outputs, ahead._results[0][1:]))
            leaves = [
                Value(v.form, v.site, v.tape, data=results.get(ahead._slot(v.slot))) if v.tape is ahead.tape else v
                for v in self.leaves
            ]
            with report.timed("keying", "forecast"):
                self.head = Head.of(self.planner, self.numbers, set(self.outputs), leaves)

    @property
    def is_launched(self) -> bool:
        return bool(self._results)

    @property
    def is_sure(self) -> bool:
        """Whether the launched program has neither a check to fail nor a count to overflow."""
        return not (self.program.interface.checks or self.planner.graph.counts)

    def settle(self) -> dict[int, int]:
        """Waits, and runs again for as long as a count overflows. Gives the outputs their data; returns the counts."""
        while True:
            self.launch()
            program, (status, *arrays) = self.program, self._results[0]
            try:
                with report.timed("waiting", "wait"):
                    failed, *found = np.asarray(status).tolist()
            except Exception as error:
                raise self._failed(error) from error
            results = dict(zip(program.plan.outputs, arrays))
            fault = program.interface.checks[failed] if failed >= 0 else None
            counts, overflowed = self._believed(found, fault.position if fault else len(self.planner.graph.patterns))
            if self.planner.is_probe and len(counts) == len(found):
                return counts  # a probe needs room only for the counts that others depend on
            self.planner.counts.observe(counts)
            if not overflowed and fault is None:
                program.recent.append((self.numbers, found))
                for slot, value in self.outputs.items():
                    value.data = results[slot]
                return counts
            for leaf, slot in program.interface.donations.items():
                self.leaves[leaf].data = results[slot]
            self._results.clear()
            if not overflowed and fault is not None:
                raise Failure(fault.position, fault.kind, fault.message)

    def _believed(self, found: list[int], end: int) -> tuple[dict[int, int], int]:
        """The counts before `end` that owe nothing to an overflow, and which of them overflowed, as bits."""
        counts, overflowed = {}, 0
        rooms = self.program.plan.capacities.symbols
        for index, (count, where) in enumerate(zip(found, self.planner.graph.counts)):
            if where.position < end and not where.needs & overflowed:
                counts[index] = max(count, 0)
                overflowed |= (count > rooms[index]) << index
        return counts, overflowed

    def _released(self, in_use: Sequence[Tape]) -> dict[int, int]:
        """The leaves that this tape overwrote and nothing else needs, each with the slot of what replaces it."""
        released, tape, needed = {}, self.tape, set().union(*(other.leaves for other in in_use))
        for _, old, _ in tape.writes:
            if old in tape.leaves and (storage := old.owner()) and storage.value.tape is tape and old not in needed:
                released[~tape.leaves[old]] = self._slot(storage.value.slot)
        return released

    def _program(self) -> Program:
        planner, numbers, outputs = self.planner, self.numbers, set(self.outputs)
        wanted = planner.choose(numbers, outputs)
        if not isinstance(wanted, Wanted):
            return wanted
        with report.timed("compiling", "compile") as timer:
            program = None if wanted.tighter else planner.recall(numbers, outputs)
            if program is None:
                planner.observe(numbers)
                if planner.needs_probe(numbers):
                    last = locate(self.calls, planner.graph.counts[-1].position)[0]
                    probe = Run(self.tape, probe=self.calls[: last + 1])
                    planner.counts.observe(probe.settle())
                program = planner.build(numbers, wanted, outputs, self.released)
        blamed = None if wanted.number is None else source(self.calls, planner.graph.position_of(wanted.number))
        report.made(
            program, "counts to find first" if planner.is_probe else wanted.reason, blamed, self.tape.cut, timer.seconds
        )
        return program

    def _failed(self, error: Exception) -> Failure:
        self._results.clear()
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            failed = self._out_of_memory()
        else:
            failed = Failure(0, RuntimeError, f"limber took back its pending work, which failed with {error!r}", False)
        for leaf in self.leaves:
            if isinstance(leaf.data, jax.Array) and leaf.data.is_deleted():
                leaf.data, leaf.error = None, Failure(0, failed.kind, failed.message)
        return failed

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
            self._slot(next(value for value in made if 2 * nbytes(value) >= most).slot) >> SLOT_BITS if made else 0
        )
        return Failure(position if self.tape.failure is None else 0, torch.OutOfMemoryError, message, False)
