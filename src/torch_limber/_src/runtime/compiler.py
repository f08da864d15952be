"""Compiles plans on other threads. Those that a cut needs run side by side, and the rest in the background."""

import atexit
import concurrent.futures
import contextlib
import ctypes
import os
import platform
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tqdm import tqdm

from .. import interrupts, tuning
from ..xla.plan import Plan
from ..xla.program import Executable, Interface
from . import locking, report
from .cache import executables

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_cores = threading.Semaphore(os.cpu_count() or 1)
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Built(NamedTuple):
    executable: Executable
    interface: Interface
    #: Or else it came from the disk.
    was_compiled: bool
    seconds: float


def submit(plan: Plan, is_urgent: bool) -> concurrent.futures.Future[Built]:
    """Each compile has a thread, so that none queues behind a long one. An executor's would hold up the exit."""
    future = concurrent.futures.Future[Built]()

    def build() -> None:
        try:
            with _asleep_at_exit(), _cores if is_urgent else contextlib.nullcontext():
                start = time.perf_counter()
                future.set_result(Built(*executables.build(plan), time.perf_counter() - start))
        except BaseException as error:
            future.set_exception(error)

    with interrupts.deferred():
        _threads.add(thread := threading.Thread(target=build, name="limber compiler", daemon=True))
        try:
            thread.start()
        except RuntimeError:  # no thread may start while Python shuts down
            build()
    return future


def wait(futures: Collection[concurrent.futures.Future[Built]]) -> float:
    """Waits for compiles while other threads go on, and returns the seconds. On a terminal, a long wait shows."""

    def have_ended(seconds: float) -> bool:
        end = time.perf_counter() + seconds
        try:
            for future in futures:
                future.exception(max(end - time.perf_counter(), 0))
        except interrupts.unless_signalled(TimeoutError):
            return False
        return True

    def show_progress() -> None:
        if not have_ended(tuning.SILENT_WAIT):
            with tqdm(desc="limber is compiling", total=len(futures), unit="program", leave=False, disable=None) as bar:
                while not have_ended(0.25):
                    bar.n = sum(future.done() for future in futures)
                    bar.refresh()

    start = time.perf_counter()
    report.timed("compiling", "limber::compile", lambda: locking.unlocked(show_progress))
    return time.perf_counter() - start


def drain() -> None:
    """Waits until no compile is running."""
    for thread in list(_threads):
        if thread.is_alive():
            thread.join()


@contextlib.contextmanager
def _asleep_at_exit() -> Iterator[None]:
    """Python ends a daemon thread by `pthread_exit`, whose unwinding XLA takes for a crash. It sleeps instead."""
    if _libc is None:
        yield
        return
    handler = ctypes.create_string_buffer(64)
    _libc._pthread_cleanup_push(handler, _libc.pause, None)
    try:
        yield
    finally:
        _libc._pthread_cleanup_pop(handler, 0)


@atexit.register
def _abandon() -> None:
    """Lets the process end in the middle of a compile. C's destructors are then skipped, since XLA is still at work."""
    if _libc is None:
        drain()
    elif any(thread.is_alive() for thread in _threads):
        _libc.on_exit(_libc._exit, None)  # which is given the exit status
        _libc.on_exit(_libc.fcloseall, None)
