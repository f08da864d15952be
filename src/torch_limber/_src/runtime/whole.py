"""Runs a graph as one program, once it has earned one."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Set
from typing import NamedTuple

import jax
import numpy as np

from .. import caches, debug, sites, tuning
from ..graph import Failure
from ..graph.key import Graph
from ..graph.slots import Slot
from ..policy import budget, capacity
from ..policy.planner import Planner
from ..policy.reuse import UsedCapacities
from ..policy.stretches import Route
from ..xla import backend
from ..xla.plan import Grouping, Plan
from ..xla.program import Program
from . import refitting, report
from .attempt import Attempt, Job, Outcome
from .programs import Programs, Reason


class Fit(NamedTuple):
    """A program that holds a run's sizes, and the counts that are to be expected."""

    program: Program
    sizes: list[int]
    counts: list[int]


class WholePrograms(Programs):
    """All that is known about one graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.planner = Planner(graph, [program.plan for program in self.ready])
        #: Kept once the graph has come twice in pieces.
        self.route: Route | None = None
        self.used = UsedCapacities()
        #: The numbers of its first run, until there is a second. Most graphs that come once never come again.
        self._first: np.ndarray | None = None
        self.has_recurred = False
        #: The choices that need no second thought, by a run's numbers.
        self._settled: dict[bytes, Program] = {}

    def fitting(self, numbers: np.ndarray, outputs: Set[Slot]) -> Fit | None:
        """The cheapest program whose assumptions all hold."""
        needs: dict[Grouping, tuple[list[int], list[int]] | None] = {}
        for program in self.ready:
            grouping = program.plan.grouping
            if grouping not in needs:
                needs[grouping] = self.planner.needs(grouping, numbers)
            if (need := needs[grouping]) and outputs <= program.outputs and program.plan.holds(*need):
                return Fit(program, *need) if program.work < self.planner.ceiling else None
        return None

    def choose(self, job: Job) -> Program | None:
        """The program for a run, if there is one. What it loses against a better one is charged to that."""
        if self.orders:
            self._settled.clear()
            self.collect()
        program = self._settled.get(job.packed) if self._settled else None
        if not (program and job.outputs.keys() <= program.outputs and program.work < self.planner.ceiling):
            if not (fit := self.fitting(job.numbers, job.outputs.keys())):
                return None
            program, may_tighten = fit.program, tuning.on.tightening and fit.program.work > capacity.free_work()
            if may_tighten and (fit.sizes or fit.counts):
                savings = self.planner.tighter(program.plan.grouping, program.work, fit.sizes, fit.counts)
                self.charge_padding(program.plan, savings, job.tape.cut[1])
            elif not fit.counts and len(job.packed) < tuning.MOST_HASHED:
                caches.keep_latest(self._settled, job.packed, program)
        if program.lost_as_draft:
            self.ran_as_draft(program, job.tape.cut[1])
        return program

    def ran_in_pieces(self, job: Job, attempt: Attempt, counts: dict[int, int]) -> None:
        """Learns from a run, and charges what one program would have saved."""
        planner, work = self.planner, sum(program.work for program in attempt.programs)
        planner.counts.observe(counts)
        planner.ceiling = planner.ceiling if work < planner.ceiling else math.inf  # memory has been freed since
        if self._first is None:
            self._first = job.numbers
            return
        if not self.has_recurred:
            planner.observe(self._first, set())
        self.has_recurred = True
        if tuning.on.whole_programs and self.graph.bulk <= tuning.LARGEST_PROGRAM and debug.unit in (None, "haste"):
            planner.observe(job.numbers, job.outputs.keys())
            if not self.ready:
                apart = sum(program.bulk for program in attempt.programs)
                self.bulk = max(self.graph.bulk, int(tuning.BULK_LEFT_IN_ONE * apart))
            lost = sum(program.lost_as_piece for program in attempt.programs) + tuning.ROUTING
            if work > capacity.free_work():
                lost += max(work - planner.tight_work(job.numbers), 0) * backend.target().prices.element
            self.lose(
                "whole", lost, functools.partial(self._wanted, job), budget.starts_as_draft(work, self.graph.node_count)
            )

    def require(self, job: Job) -> Program | None:
        """Waits for a program for this run, as the tests may ask."""
        self.planner.observe(job.numbers, job.outputs.keys())
        plan, reason = self._wanted(job)
        if plan:
            self.order("at once", plan, reason)
        return self.choose(job)

    def _wanted(self, job: Job) -> tuple[Plan | None, Reason]:
        why = "sizes or counts that outgrew their capacities" if self.ready else "a graph that kept coming"
        if self.ready:
            grouping = max(self.ready, key=lambda program: program.last_used).plan.grouping
            for number in grouping.broken_by(job.numbers)[:1].tolist():
                kind = np.float64 if self.graph.is_float[number] else np.int64
                old, new = (numbers.view(kind)[number] for numbers in (grouping.numbers, job.numbers))
                label, site = job.sources[self.graph.position_of(number)]
                change = f"changed from {old} to {new}" if old != new else "no longer moves with another"
                why = f"a number that {change} in {label} at {sites.describe(site)}"
        return self.planner.plan(job.numbers, job.released), Reason(why, job.tape.cut[1])


class EarlyRun(NamedTuple):
    """A program that was started before it was known to be needed."""

    program: Program
    arguments: list[jax.Array]
    results: list[jax.Array]


class Whole:
    def __init__(self, job: Job, planner: Planner, program: Program, early: EarlyRun | None) -> None:
        self._job: Job = weakref.proxy(job)  # which holds this
        self._planner, self.program, self._early = planner, program, early
        self.programs = [program]
        self.rooms = program.plan.capacities.symbols
        self.is_sure = not (program.interface.checks or self.rooms)
        self._arrays: list[list[jax.Array]] = []

    @property
    def results(self) -> dict[Slot, jax.Array]:
        return dict(zip(self.program.plan.outputs, self._arrays[0]))

    def start(self) -> None:
        if self._arrays:
            return
        job, program, early = self._job, self.program, self._early
        released = job.released if program.interface.donations else {}
        arguments = program.arguments(job.numbers, job.leaves, released, refitting.staged)
        if early and early.program is program and all(a is b for a, b in zip(arguments, early.arguments, strict=True)):
            self._arrays.append(early.results)
            job.used_early_run = True
        else:
            self._early = None
            report.timed("waiting", "limber::run", self._arrays.extend, program.start(arguments))
            report.ran(program)
        backend.target().prefetch(map(self._arrays[0].__getitem__, program.awaited))

    def has_passed(self) -> bool:
        """A first run is waited for, since it may not fit in memory."""
        return self.program.runs > 1 and not self.program.interface.checks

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
