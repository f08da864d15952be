"""How much of the device's memory is in use. Asking runs nothing, and does not start the device."""

import gc
import os

from ..graph import Value
from ..xla import backend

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
    allocated()


def total() -> int:
    backend.device()
    return _statistics().get("bytes_limit") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def ran(footprint: int) -> None:
    global _peak
    if footprint > _peak:
        _peak = footprint


def _statistics() -> dict[str, int]:
    return (backend.is_started() and backend.device().memory_stats()) or {}
