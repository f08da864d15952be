"""The collectives that a thread has started, until their results have arrived.

Note [Exchanges]
A collective starts once all work ahead of it is past its checks, so it never runs twice and no roll-back reaches it.
One thread of the process carries them out in order. A result is a value like any other, and only a run that has it for
a leaf waits for it. If a collective fails, so do all that its thread has started since, and none of those is sent. So
each rank goes on as if the error had been raised at the call, however late it hears of it.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import dataclasses
import queue
import sys
import threading
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from .. import interrupts, sites
from ..graph import Failure, Form, Storage, Tape, Value
from ..graph.tape import Runner
from . import locking, report
from .attempt import Job


class Worker:
    """A thread that calls jobs in order. An executor would not do, since Python waits for its threads on exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="limber collectives", daemon=True)

    def submit(self, job: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((job, future := concurrent.futures.Future[Any]()))
        return future

    def drain(self) -> None:
        if self._thread.is_alive():
            self.submit(lambda: None).result()

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error.with_traceback(None))
            del job, future


worker = Worker()


@atexit.register
def _keep_promises() -> None:
    """The other ranks count on what this one has started, unless it is ending in an error."""
    if not hasattr(sys, "last_value"):
        worker.drain()


@dataclasses.dataclass
class _Streak:
    """The collectives that a thread has started since it last heard of an error."""

    error: Exception | None = None

    def run(self, job: Callable[[], Any], site: sites.Site) -> Any:
        if self.error is None:
            try:
                return job()
            except Exception as error:
                kind = type(error) if isinstance(error, RuntimeError) else RuntimeError
                message = f"{error}\nIt was called at {sites.describe(site)}, and the error arrived late."
                self.error = Failure(0, kind, message, blames_call=False)
        raise self.error


class _Exchange(NamedTuple):
    future: concurrent.futures.Future[Any]
    #: What its storage held before, and holds now. The new value's tape is an empty one, which stands for this.
    old: Value
    new: Value


class Exchanges:
    def __init__(self) -> None:
        self.open: list[_Exchange] = []
        self.streak = _Streak()

    def start(self, job: Callable[[], Any], storage: Storage, form: Form, runner: Runner) -> None:
        """Gives a storage the array that a job is going to return."""
        streak, site, old, tape = self.streak, sites.here(), storage.value, Tape(runner)
        tape.is_open = False
        with interrupts.deferred():
            storage.value = Value(form, site, tape, owner=old.owner)
            self.open.append(_Exchange(worker.submit(lambda: streak.run(job, site)), old, storage.value))

    def break_off(self, job: Callable[[], Any]) -> None:
        """Queues a job that tells the other ranks of an error that this thread is about to hear of."""
        streak, site, self.streak = self.streak, sites.here(), _Streak()
        worker.submit(lambda: streak.run(job, site))

    def collect(self, needed: Container[Value] = ()) -> None:
        """Waits for the needed results, and takes in all that have arrived."""
        last = next((exchange.future for exchange in reversed(self.open) if exchange.new in needed), None)
        if last and not last.done():
            report.log.note("collective wait", "", sites.here())
            report.timed("waiting", "limber::wait", lambda: locking.unlocked(last.exception))
        for future, _, new in self.open:
            if future.done() and not future.exception():
                new.data, new.tape = future.result(), None
        self.open = [exchange for exchange in self.open if exchange.new.tape]

    def wait(self, tape: Tape | None = None) -> bool:
        """For the collective that a tape stands for, or for all. False if there is none."""
        self.collect(needed := {new for _, _, new in self.open if tape in (None, new.tape)})
        return bool(needed)

    def supply(self, job: Job) -> None:
        """Waits for the results among a job's leaves, and raises at the first call that takes one that has failed."""
        leaves, uses = job.tape.leaves, job.graph.first_uses
        self.collect(leaves)
        failed = {uses[~leaves[new]]: error for new, error in self._failed() if ~leaves.get(new, 0) in uses}
        for position, error in sorted(failed.items())[:1]:
            raise Failure(position, error.kind, error.message, blames_call=False)

    def _failed(self) -> list[tuple[Value, Any]]:
        return [(new, error) for future, _, new in self.open if future.done() and (error := future.exception())]

    def give_up(self) -> Failure | None:
        """If any has failed, gives their storages what they had before. No call that is pending may take them."""
        self.collect()
        if (failure := next((error for _, error in self._failed()), None)) is not None:
            self.wait()
            with interrupts.deferred():
                for _, old, new in reversed(self.open):
                    new.tape, new.error = None, failure
                    if (storage := new.owner()) and storage.value is new:
                        storage.value = old
                self.open, self.streak = [], _Streak() if self.streak.error else self.streak
        return failure
