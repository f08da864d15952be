"""How much of the device's memory is in use. Asking runs nothing, and does not start the device."""

import gc
import os
import weakref
from typing import Any

from ..graph import Value
from ..xla import backend

#: The programs that have run since the peak was reset.
_counted: weakref.WeakSet[Any] = weakref.WeakSet()
_peak = 0


def values() -> list[Value]:
    """Every value that has data. The collector finds them, so that making one costs no bookkeeping."""
    return [item for item in gc.get_referrers(Value) if type(item) is Value and getattr(item, "data", None) is not None]


def allocated() -> int:
    """The bytes that tensors hold, padding included. XLA keeps no count for the CPU, so there they are added up."""
    global _peak
    used = _statistics().get("bytes_in_use") or sum({id(value.data): value.data.nbytes for value in values()}.values())
    _peak = max(_peak, used)
    return used


def peak() -> int:
    """The most that one program has needed, with its arguments and results, or that `allocated` has returned."""
    return _peak


def reset_peak() -> None:
    global _peak
    _peak = 0
    _counted.clear()
    allocated()


def total() -> int:
    backend.device()
    return _statistics().get("bytes_limit") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def footprint(executable: Any) -> int:
    sizes = executable.get_compiled_memory_stats()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def ran(program: Any) -> None:
    global _peak
    if program not in _counted:
        _counted.add(program)
        _peak = max(_peak, footprint(program.executable))


def _statistics() -> dict[str, int]:
    return (backend.is_started() and backend.device().memory_stats()) or {}
