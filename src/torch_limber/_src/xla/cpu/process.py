"""Settings of the process itself, which decide how well XLA's threads share the cores with Python."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def yield_to_python() -> None:
    """XLA's threads keep their full share of the cores, but do not push Python off one on each wake-up."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread may have ended, and a sandbox may forbid this
            is_ours = (thread / "comm").read_text().startswith("tf_XLA")
            if is_ours and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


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
