"""The lock under which operators are recorded and cuts are planned.

Note [Locks]
No thread holds `lock` while it waits, whether for the compiler, the device or another rank: see `unlocked`. So any
state may have changed across such a wait. A thread's queue is run by one thread at a time, under a lock of that queue's
own, for which only those wait that need its results. A thread never holds those of two queues.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

lock: Any = threading.RLock()
_release = type(lock)._release_save


def unlocked(job: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Calls a job without the lock, however often this thread holds it."""
    held: list[object] = []
    try:
        if lock._is_owned():
            held.extend(map(_release, (lock,)))  # with no bytecode in between for a signal to land on
        return job(*args)
    finally:
        if held:
            lock._acquire_restore(held[0])


os.register_at_fork(after_in_child=lock._at_fork_reinit)
