"""Runs a graph as one program."""

from __future__ import annotations

import weakref

import jax
import numpy as np

from ..graph import Failure
from ..xla.program import Program
from . import report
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

    @property
    def results(self) -> dict[int, jax.Array]:
        return dict(zip(self.program.plan.outputs, self._arrays[0]))

    def start(self) -> None:
        if self._arrays:
            return
        job, program, head = self._job, self.program, self._head
        arguments = program.arguments(job.numbers, job.leaves, job.released)
        if head and head.is_for(program, arguments):
            return self._arrays.append(head.results)
        if head:
            self._head = None
            head.was_wrong()
        report.timed("waiting", "limber::run", self._arrays.extend, program.start(arguments))
        report.ran(program)

    def wait(self) -> Outcome:
        last = self._arrays[0][-1]
        if self.is_sure:
            last.block_until_ready()
            return None, []
        failed, *found = np.asarray(last).tolist()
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
