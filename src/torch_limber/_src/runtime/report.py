"""Counts what the runtime does, and enforces strict mode."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..graph.tape import Call
from ..sites import Site
from .program import Program

_MOST_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Metrics:
    """Counts since the process started, or since `reset_metrics`."""

    compiles: int
    executions: int
    #: How often the program asked for a size that only the device knew.
    size_reads: int
    #: How often each operator ran on the CPU.
    fallbacks: Mapping[str, int]


class Compile(NamedTuple):
    program: Program
    reason: str
    #: The operator and the line whose number was to blame, if one was.
    blamed: tuple[str, Site] | None
    cut: tuple[str, Site]


class Log:
    def __init__(self) -> None:
        self.totals: collections.Counter[str] = collections.Counter()
        self.fallbacks: collections.Counter[str] = collections.Counter()
        #: How often each thing happened: (what, why, where).
        self.events: collections.Counter[tuple[str, str, Site]] = collections.Counter()
        self.compiles: collections.deque[Compile] = collections.deque(maxlen=64)

    def note(self, what: str, why: str, site: Site) -> None:
        self.totals[what] += 1
        if len(self.events) < _MOST_ROWS or (what, why, site) in self.events:
            self.events[what, why, site] += 1


log = Log()
_last_cut: tuple[str, Site]
_strict_depth = 0
_strict_lock = threading.Lock()


def cut(reason: str, site: Site) -> None:
    global _last_cut
    _last_cut = reason, site
    log.note("cut", reason, site)


def size_read(origin: str, site: Site) -> None:
    log.note("size read", f"made by {origin}", site)


def fell_back(operator: str, site: Site) -> None:
    log.fallbacks[operator] += 1
    log.note("fallback", operator, site)


def compiled(program: Program, reason: str, blamed: Call | None) -> None:
    log.totals["compile"] += 1
    log.compiles.append(Compile(program, reason, blamed and (blamed.fragment.label, blamed.site), _last_cut))


def ran(program: Program) -> None:
    log.totals["run"] += 1


def metrics() -> Metrics:
    """A snapshot of the counters. It runs nothing."""
    totals = log.totals
    return Metrics(totals["compile"], totals["run"], totals["size read"], types.MappingProxyType(dict(log.fallbacks)))


def reset_metrics() -> None:
    """Sets the counters to zero, and empties what `explain` reports. Compiled programs are kept."""
    global log
    log = Log()


def is_strict() -> bool:
    return _strict_depth > 0


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """While it is open, in every thread, a size read raises `DynamicShapeError` and a CPU fallback raises too."""
    global _strict_depth
    with _strict_lock:
        _strict_depth += 1
    try:
        yield
    finally:
        with _strict_lock:
            _strict_depth -= 1
