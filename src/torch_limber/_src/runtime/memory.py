"""How much of the device's memory is in use. Asking runs nothing, and does not start the device."""

import gc
import os

from ..graph import Value
from ..xla import backend

_peak = 0
#: The allocator's own peak when `reset_peak` was called. It cannot be reset, so it counts only once it rises.
_earlier_peak = 0


def values() -> list[Value]:
    """Every value that has data. The collector finds them, so that making one costs no bookkeeping."""
    return [item for item in gc.get_referrers(Value) if type(item) is Value and getattr(item, "data", None) is not None]


def allocated() -> int:
    """The bytes that tensors hold, padding included."""
    used = sum({id(value.data): value.data.nbytes for value in values()}.values())
    ran(used)
    return used


def peak() -> int:
    """The allocator's, where it keeps one. Otherwise the most that a program has needed, or a query has seen."""
    own = _statistics().get("peak_bytes_in_use", 0)
    return max(_peak, own if own > _earlier_peak else 0)


def reserved() -> tuple[int, int]:
    """What the allocator has taken from the device, and the most that it has. The CPU's keeps no pool."""
    statistics = _statistics()
    return statistics.get("pool_bytes", 0), statistics.get("peak_pool_bytes", 0)


def reset_peak() -> None:
    global _peak, _earlier_peak
    _peak, _earlier_peak = 0, _statistics().get("peak_bytes_in_use", 0)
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
