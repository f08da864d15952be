"""A thread's pending work, and its cuts.

Each thread records on a tape of its own, so that another thread can neither change its keys nor receive its errors.
A tape is open, then cut and queued, then running, then settled. Python records the next tape meanwhile.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from .. import interrupts, sites
from ..graph import Failure, Storage, Tape, Value, rollback
from ..graph.failure import Milestone
from ..graph.tape import Stale
from ..policy import limits
from ..sizes import DynamicShapeError
from ..threads import context
from ..xla import backend
from . import locking, refitting, report
from .exchanges import Exchanges
from .forecast import Forecaster
from .run import Run

Result = TypeVar("Result")

lock = locking.lock
#: What the rooms above do once tensors have been given their earlier values, with the values that were undone.
after_roll_back: list[Callable[[set[Value]], None]] = []
#: The storages on which `share_memory_()` has been called. Other processes would write to copies of them.
to_be_shared: weakref.WeakSet[Storage] = weakref.WeakSet()
NOT_SHARED = (
    "limber cannot share a tensor with another process, as share_memory() has asked for. Keep what is to be shared on "
    "the CPU, or leave out share_memory(), and the other process gets a copy."
)
TOO_LONG = "too much was pending"
_was_forked_to_share = False


class Pending:
    """One thread's open tape, and those that it has cut and that have yet to settle."""

    def __init__(self) -> None:
        if backend.is_in_bad_fork():
            raise RuntimeError(
                "limber cannot be used in a process that was forked after the device had started. "
                "Keep forked workers on the CPU, or use the 'spawn' start method."
            )
        if _was_forked_to_share:
            raise RuntimeError(NOT_SHARED)
        self.tape = Tape(self)
        #: How many handlers of operators the thread is inside, and how many functions that are bound for this device.
        self.depth = self.lazy_depth = 0
        self.afterwards: list[Callable[[], None]] = []
        self.limit = limits.Limit()
        #: `attend` wants to be called once the tape has this many calls.
        self.alarm = self.limit.calls
        #: The tapes that have been cut and not yet settled. Only the first may be running.
        self._queue: list[Tape] = []
        self._runs: dict[Tape, Run] = {}
        #: Held by the thread that is running the queue: see Note [Locks].
        self._turn = threading.RLock()
        self._forecaster = Forecaster()
        self.exchanges = Exchanges()
        #: An error that the owning thread has yet to hear of.
        self._unreported: Failure | None = None
        #: What was taken back for it.
        self._undone: collections.Counter[Milestone] = collections.Counter()
        #: The tape that makes again what a failure need not have cost.
        self._salvage: Tape | None = None
        #: Whether another thread has heard of it, and so need not again.
        self._told = False
        _everyone.add(self)

    def close(self, reason: str) -> None:
        """Ends the open tape. It runs at the next cut, after all that is ahead of it."""
        with lock:
            tape = self.tape
            tape.particulars += 1
            if tape.calls:
                tape.cut = reason, sites.here()
                report.log.note("cut", *tape.cut)
                run = self._runs[tape] = self._run_of(tape)
                self._queue, self.tape, tape.is_open = [*self._queue, tape], Tape(self), False
                run.early = self._forecaster.cut(run.wholes, run.key, run)
                self.limit = limits.Limit()
                self.alarm = self._forecaster.due or self.limit.calls
            else:
                self._forget_writes()

    def _forget_writes(self) -> None:
        """With nothing ahead of them that could fail, writes from the host need no record."""
        tape = self.tape
        if not (tape.calls or self._queue):
            tape.writes, tape.undo, tape.milestones, tape.uploaded, self.limit = [], [], [], 0, limits.Limit()
            self.alarm = self._forecaster.due or self.limit.calls

    def cut(self, reason: str, wait: bool = True) -> None:
        """Runs what is pending. Without `wait`, the last of it is left running."""
        with lock:
            may_leave = not wait and bool(self.tape.calls)
            self.close(reason)
            self.settle(lambda _: may_leave)
            self._forget_writes()

    def confirm(self, reason: str, is_update: bool = False) -> None:
        """Runs pending work, and waits until its checks have passed. An update has none, so it is only queued."""
        with lock:
            ahead = [self._runs.get(tape) for tape in self._queue]
            self.close(reason)
            may_queue = is_update and ahead and not self.exchanges.open
            if not (may_queue and self._in_turn(lambda: all(run and run.has_passed() for run in ahead))):
                self.settle(Run.has_passed)
                self._forget_writes()

    def launched(self, value: Value, reason: str) -> Any:
        """The array for one of this thread's values, once no check can fail. The device may still be at work on it."""
        with lock:
            self.close(reason)
            self.settle(lambda run: run.is_sure)
            return self._runs[value.tape].result(value) if value.tape else value.data

    def count_block(self, length: int) -> None:
        """Has the block that was just recorded count as the calls that it holds."""
        self.tape.particulars += 1
        self.alarm = min(self.alarm, self.limit.count_trace(length))

    def attend(self) -> None:
        """Between two operators: starts a forecast program, or cuts a tape that has grown too long."""
        tape = self.tape
        if self.alarm == self._forecaster.due and len(tape.calls) >= self.alarm:
            # With anything more ahead of it, Python is ahead of the device already.
            if len(self._queue) == 1 and (run := self._runs.get(self._queue[0])) and run.is_launched and run.is_sure:
                self.settle()
            report.timed("keying", "limber::forecast", self._forecaster.start, tape, not self._queue)
        if (len(tape.calls) >= self.limit.calls or tape.uploaded >= self.limit.bytes) and self.limit.is_due(tape):
            self.cut(TOO_LONG, wait=False)
        else:
            self.alarm = self._forecaster.due or self.limit.calls

    def settle(self, may_leave: Callable[[Run], bool] = lambda _: False) -> None:
        """Runs the tapes that have been cut, and raises the first error. The last is not waited for if `may_leave`."""
        if self._queue or self._unreported or self.exchanges.open:
            self._in_turn(functools.partial(self._settle, may_leave))

    def _in_turn(self, job: Callable[[], Result]) -> Result:
        """Calls a job that runs the queue, once no other thread is doing so."""

        def taking_turn() -> Result:
            with self._turn, lock:
                return job()

        own = context.pending
        tape = own and own.tape
        result = locking.unlocked(taking_turn)
        if own and own.depth and own.tape is not tape:  # another thread has cut it meanwhile
            raise Stale
        return result

    def _settle(self, may_leave: Callable[[Run], bool]) -> None:
        while self._queue:
            tape, counts = self._queue[0], {}
            run = self._runs.get(tape)
            try:
                if run:
                    if self.exchanges.open:
                        self.exchanges.supply(run)
                    run.launch()
                    self._forecaster.launched(run)
                    if len(self._queue) == 1 and tape.failure is None and may_leave(run):
                        return
                    counts = run.settle()
            except Failure as failure:
                self._roll_back(tape, failure.with_traceback(None))  # whose frames would keep the batch alive
                continue
            if tape.origins:
                tape.learn(dict(counts), keep=False)
            selections = [value for value in run.outputs.values() if value.form.symbolic] if run and counts else []
            for value in run.outputs.values() if run else ():
                value.form, value.tape = value.form.substituted(counts) if value.form.symbolic else value.form, None
            self._queue = self._queue[1:]
            self._runs.pop(tape, None)
            tape.close()
            refitting.crop_later(selections)
        if self.exchanges.open and not self.tape.calls and (lost := self.exchanges.give_up()) and not self._unreported:
            self._unreported, self._undone, self._told = lost, collections.Counter(), False
        if (unreported := self._unreported) is not None:
            if self is context.pending:
                self._unreported = None
            elif self._told:
                return
            self._told = True
            raise unreported.error(self._undone)

    def finish(self, tape: Tape, reason: str) -> None:
        with lock:
            if tape is self.tape or (self.exchanges.open and self.exchanges.wait(tape)):
                self.cut(reason)
            elif not tape.is_settled:
                self.settle()

    def uploaded(self, value: Value) -> None:
        self._forecaster.uploaded(value, self.tape)

    def write_from_host(self, storage: Storage, value: Value) -> None:
        self.tape.particulars += 1
        self.tape.write(storage, value)
        if not (self.tape.calls or self._queue) or self.tape.writes[-1][1].is_unwritten:
            self.tape.writes.pop()  # nothing can fail before it, or there is nothing to go back to

    def on_failure(self, undo: Callable[[], None], back_to: Storage | None = None) -> None:
        """Calls `undo` if anything that is pending now turns out to fail, unless what it goes back to is lost too."""
        self.tape.particulars += 1
        if self.tape.calls or self._queue:
            action = undo if back_to is None else lambda: None if back_to.value.error else undo()
            self.tape.undo.append((len(self.tape.calls), action))

    def withdraw(self, tape: Tape, start: int) -> None:
        """Takes back what a call that has raised had recorded. It began when `tape` had `start` calls."""
        with lock:
            start = start if tape is self.tape else 0  # there was a cut in the middle of it
            if len(self.tape.calls) > start:
                with interrupts.deferred():
                    rollback.withdraw(self.tape, start)

    def passed(self, milestone: Milestone) -> None:
        if self.tape.calls or self._queue:
            self.tape.milestones.append((len(self.tape.calls), milestone))

    def read_size(self, tape: Tape, size: Any) -> None:
        with lock:
            if report.is_strict():
                raise DynamicShapeError(
                    f"strict mode forbids reading a size that only the device knows. It comes from {tape.origin(size)}."
                )
            report.size_read(tape.origin(size), sites.here())
            self.finish(tape, "a size was read")

    def await_sizes(self, tape: Tape) -> None:
        """Work that follows a cut needs the sizes from before it. That is counted, but is no fault of the program's."""
        with lock:
            if not tape.is_settled:
                report.size_read(tape.origin(None), sites.here())
                self.finish(tape, "a size from an earlier cut was used")

    def _run_of(self, tape: Tape) -> Run:
        everyone = _everyone if tape.writes and len(_everyone) > 1 else ()
        others = [t for work in everyone for t in (work.tape, *work._queue) if work is not self]
        return report.timed("keying", "limber::key", Run, tape, others)

    def _roll_back(self, tape: Tape, failure: Failure) -> None:
        """Leaves on `tape` only what came before the failure. That part is then run by itself."""
        with interrupts.deferred():
            told = tape.explained(failure)
            if tape is self._salvage:  # a second mistake: these values stay lost, and the first is the one to report
                rollback.take_back([tape], Failure(0, told.kind, told.message))
                del self._runs[tape]
                return
            taken_back = rollback.take_back([tape, *self._queue[1:], self.tape], told)
            self.tape, self._queue, self._runs, self._forecaster = Tape(self), [tape], {}, Forecaster()
            self._undone = taken_back.milestones + self._undone if self._unreported else taken_back.milestones
            self._unreported, self._told = told, False
            for tidy in after_roll_back:
                tidy(taken_back.void)
            salvage = self._salvage = Tape(self)
            rollback.salvage(taken_back, salvage)
            salvage.cut, salvage.is_open = tape.cut, False
            self._queue = [salvage, tape]  # it may need buffers that `tape` uses up
            # Ctrl-C may put off these runs, and by then later writes would hide some of their outputs.
            self._runs = {queued: self._run_of(queued) for queued in self._queue if queued.calls}


_everyone: weakref.WeakSet[Pending] = weakref.WeakSet()


def current() -> Pending:
    work = context.pending
    if work is None:
        with lock:
            work = context.pending = Pending()
    return work


def existing() -> Pending | None:
    """This thread's pending work, if it has ever used the device."""
    return context.pending


def is_in_use() -> bool:
    """Whether any thread has used the device."""
    return bool(_everyone)


def finished(storage: Storage, reason: str) -> Value:
    """A storage's value, once all that is pending in this thread, and in the one that wrote it, has run."""
    with lock:
        own = context.pending or current()
        own.close(reason)
        own.settle(lambda run: run.is_sure and run.tape is not storage.value.tape)
        if (tape := storage.value.tape) is not None:
            tape.runner.finish(tape, reason)
        if storage.value.error is not None:
            raise storage.value.error.again()
        return storage.value


def sync() -> None:
    """Runs all pending work, of every thread, and waits for it. No program needs this to be correct."""
    with lock:
        for work in {current(), *_everyone}:
            work.exchanges.wait()
            work.cut("sync()")


def _after_fork() -> None:
    global _was_forked_to_share
    _was_forked_to_share = bool(to_be_shared)
    if backend.is_in_bad_fork() or _was_forked_to_share:
        context.pending = None  # type: ignore[assignment]


os.register_at_fork(after_in_child=_after_fork)
