"""Settings of the process itself, which decide how well XLA shares the host with Python."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
#: About as many objects as a tape of two thousand calls holds.
_YOUNG_OBJECTS = 20_000
_GNU_OPENMP = _HAS_GLIBC and hasattr(ctypes.CDLL(None), "GOMP_parallel")


@contextlib.contextmanager
def as_batch_work() -> Iterator[None]:
    """Threads that start in here get their full share of the cores, but do not push Python off one on each wake-up."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def collect_less_often() -> None:
    """A tape's objects die together, at its cut. The cycle collector would first walk them and take them for old ones.

    That in turn brings on full collections, each as long as ten training steps.
    """
    young, *older = gc.get_threshold()
    if young:
        gc.set_threshold(max(young, _YOUNG_OBJECTS), *older)


class _StandIn(threading.Thread):
    """An idle OpenMP team, as large as XLA's pool of threads. It lasts until a second after the last long program."""

    def __init__(self) -> None:
        super().__init__(name="limber-openmp", daemon=True)
        self.is_wanted = True

    def run(self) -> None:
        library = ctypes.CDLL(None)
        library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
        while self.is_wanted:
            self.is_wanted = False
            time.sleep(1)


_stand_in = _StandIn()


def claim_cores() -> None:
    """Stops PyTorch's threads from spinning for milliseconds after each large CPU operator, while XLA needs the cores.

    GNU OpenMP lets idle threads sleep once it has more threads than cores, but it only counts its own.
    """
    global _stand_in
    _stand_in.is_wanted = True
    if _GNU_OPENMP and not _stand_in.is_alive():
        _stand_in = _StandIn()
        with contextlib.suppress(RuntimeError):  # no thread may start while Python shuts down
            _stand_in.start()


def keep_freed_memory() -> None:
    """XLA's CPU back end has no memory pool: it asks glibc for all its scratch space on each run.

    By default glibc maps each large block afresh, and faulting its pages in takes as long as the run's arithmetic.
    """
    if _HAS_GLIBC:
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        settings = {mmap_threshold: 1 << 28, trim_threshold: 1 << 30, top_pad: 1 << 26}
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """The compiler's threads leave a hundred megabytes or more behind, where no run would reuse them."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
