"""Runs a graph as one program."""

from __future__ import annotations

import weakref

import jax

from ..graph import Failure
from ..xla import backend
from ..xla.program import Program
from . import preflight, refitting, report
from .attempt import Job, Outcome
from .forecast import Head
from .plan.planner import Planner


class Whole:
    def __init__(self, job: Job, planner: Planner, program: Program, head: Head | None) -> None:
        """`head` was started on a forecast, and may be the very program that is needed."""
        self._job: Job = weakref.proxy(job)  # which holds this
        self._planner, self.program, self._head = planner, program, head
        self.rooms = program.plan.capacities.symbols
        self.is_sure = not (program.interface.checks or self.rooms)
        self._arrays: list[list[jax.Array]] = []
        self._early_status: jax.Array | None = None

    @property
    def results(self) -> dict[int, jax.Array]:
        return dict(zip(self.program.plan.outputs, self._arrays[0]))

    def start(self) -> None:
        if self._arrays:
            return
        job, program, head = self._job, self.program, self._head
        released = job.released if program.interface.donations else {}
        arguments = program.arguments(job.numbers, job.leaves, released, refitting.fit)
        if head and head.is_for(program, arguments):
            self._early_status = head.early_status
            return self._arrays.append(head.results)
        if head:
            self._head = None
            head.was_wrong()
        self._early_status = preflight.start(program, arguments)
        report.timed("waiting", "limber::run", self._arrays.extend, program.start(arguments))
        report.ran(program)

    def has_passed(self, is_idle: bool) -> bool:
        if self.program.runs <= 1:  # it may not fit in memory, and beside its compile one wait is nothing
            return False
        if self._early_status is not None:
            failed, *found = backend.get(self._early_status).tolist()
            return failed < 0 and all(map(int.__le__, found, self.rooms))
        if not self.program.interface.checks:
            return True
        if is_idle and not (self._head and self._head.forecast):  # a program that was forecast has had its overlap
            preflight.note_wait(self.program, self._job.tape.cut)
        return False

    def wait(self) -> Outcome:
        last = self._arrays[0][-1]
        if self.is_sure:
            last.block_until_ready()
            return None, []
        failed, *found = backend.get(last).tolist()
        check = self.program.interface.checks[failed] if failed >= 0 else None
        return check and Failure(check.position, check.kind, check.message), found

    def observe(self, counts: dict[int, int], is_kept: bool) -> None:
        if counts:
            self._planner.counts.observe(counts, self.rooms)
        if is_kept:
            self.program.recent.append((self._job.numbers, list(counts.values())))
        else:
            results = self.results
            for leaf, slot in self.program.interface.donations.items():
                self._job.leaves[leaf].data = results[slot]
