"""A thread's pending work, and its cuts.

Each thread records on a tape of its own, so that another thread can neither change its keys nor receive its errors.
At most one run is on its way while the next tape is being recorded.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import sites
from ..graph import Storage, Tape, Value
from ..graph.tape import Failure
from ..sizes import DynamicShapeError
from . import backend, limits, report
from .run import Failed, Run

#: Held while anything is recorded or cut.
lock = threading.RLock()


class Stream:
    def __init__(self) -> None:
        if backend.is_in_bad_fork():
            raise RuntimeError(
                "limber cannot be used in a process that was forked after the device had started. "
                "Keep forked workers on the CPU, or use the 'spawn' start method."
            )
        self.tape = Tape(self)
        self.limit = limits.Limit()
        self._flying: Tape | None = None
        self._run: Run | None = None
        #: An error that the owning thread has yet to hear of.
        self._unreported: Failure | None = None
        _streams.add(self)

    def cut(self, reason: str, wait: bool = True) -> None:
        """Runs what is pending."""
        with lock:
            self.settle()
            tape = self.tape
            if tape.calls:
                report.cut(reason, sites.here())
                run = self._run_of(tape)
                self._flying, self._run, self.tape, tape.is_open = tape, run, Tape(self), False
                self.settle(wait)
            elif tape.writes or tape.undo:
                tape.writes, tape.undo, tape.uploaded = [], [], 0
            self.limit = limits.Limit()

    def settle(self, wait: bool = True) -> None:
        """Waits for the run that is on its way, and raises its error if it has one."""
        while (tape := self._flying) is not None:
            try:
                counts = {}
                if tape.calls:
                    self._run = self._run or self._run_of(tape)
                    if not wait and tape.failure is None:
                        return self._run.launch()
                    counts = self._run.settle()
            except Failed as failed:
                self._roll_back(tape, failed)
                continue
            tape.learn(dict(counts), keep=False)
            for value in self._run.outputs.values() if self._run else ():
                value.form, value.tape = value.form.substituted(counts) if value.form.symbolic else value.form, None
            tape.close()
            self._flying = self._run = None
        if (failure := self._unreported) is not None:
            if self is _local.stream:
                self._unreported = None
            elif self._told:
                return
            self._told = True
            raise failure.kind(failure.message)

    def finish(self, tape: Tape, reason: str) -> None:
        with lock:
            if tape is self.tape:
                self.cut(reason)
            elif not tape.is_settled:
                self.settle()

    def write_from_host(self, storage: Storage, value: Value) -> None:
        self.tape.write(storage, value)
        if not (self.tape.calls or self._flying) or self.tape.writes[-1][1].is_unwritten:
            self.tape.writes.pop()  # nothing can fail before it, or there is nothing to go back to

    def on_failure(self, undo: Callable[[], None]) -> None:
        """Calls `undo` if anything that is pending now turns out to fail."""
        if self.tape.calls or self._flying:
            self.tape.undo.append((len(self.tape.calls), undo))

    def read_size(self, tape: Tape, size: Any) -> None:
        with lock:
            if report.is_strict():
                raise DynamicShapeError(
                    f"strict mode forbids reading a size that only the device knows. It comes from {tape.origin(size)}."
                )
            report.size_read(tape.origin(size), sites.here())
            self.finish(tape, "a size was read")

    def _run_of(self, tape: Tape) -> Run:
        others = [t for stream in _streams for t in (stream.tape, stream._flying) if t and stream is not self]
        with report.timed("keying", "key"):
            return Run(tape, others)

    def _roll_back(self, tape: Tape, failed: Failed) -> None:
        """Leaves on `tape` only what came before the failure. That part is then run by itself."""
        later, self.tape = self.tape, Tape(self)
        later.roll_back(-1, failed.failure)
        later.close()
        tape.roll_back(failed.position, failed.failure)
        self._run, self._unreported, self._told = None, failed.failure, False


class _Local(threading.local):
    stream: Stream | None = None


_local = _Local()
_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def current() -> Stream:
    stream = _local.stream
    if stream is None:
        with lock:
            stream = _local.stream = Stream()
    return stream


def existing() -> Stream | None:
    """This thread's stream, if it has ever used the device."""
    return _local.stream


def finished(storage: Storage, reason: str) -> Value:
    """A storage's value, once all that is pending in this thread, and in the one that wrote it, has run."""
    with lock:
        current().cut(reason)
        if (tape := storage.value.tape) is not None:
            tape.runner.finish(tape, reason)
        if storage.value.error is not None:
            raise storage.value.error.again()
        return storage.value


def sync() -> None:
    """Runs all pending work, of every thread, and waits for it. No program needs this to be correct."""
    with lock:
        for stream in {current(), *_streams}:
            stream.cut("sync()")


def _after_fork() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    if backend.is_in_bad_fork():
        _local.stream = None


os.register_at_fork(after_in_child=_after_fork)
