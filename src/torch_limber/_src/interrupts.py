"""Ctrl-C, for the few stretches of code that must not be left half done."""

import concurrent.futures
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

Result = TypeVar("Result")


def _may_be_interrupted() -> bool:
    """Only the main thread is, and that counts as dead while Python exits."""
    main = threading.main_thread()
    return threading.current_thread() is main and main.is_alive()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. It costs system calls, so it is for rare and short blocks."""
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or not _may_be_interrupted():
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *details: arrived.append(details))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived.pop())


def aside(job: Callable[[], Result]) -> Result:
    """Runs a long job in a thread, and waits. Ctrl-C ends the wait at once, and Python exits only after the job.

    XLA would leave a thread of its own behind, which crashes as the process ends.
    """
    if not _may_be_interrupted():
        return job()
    with deferred():
        pool = concurrent.futures.ThreadPoolExecutor(1, "limber")
        future = pool.submit(job)
        pool.shutdown(wait=False)
    return future.result()
