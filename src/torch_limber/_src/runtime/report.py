"""Counts what the runtime does, and enforces strict mode."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, TypeVarTuple

from .. import debug
from ..sites import Site, describe
from ..torch_internals.profiling import span
from ..xla import traffic
from ..xla.program import Program
from . import memory

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_MOST_ROWS = 512
_MOST_PROGRAMS = 1024
_TOO_MANY_COMPILES = 24


@dataclasses.dataclass(frozen=True)
class Metrics:
    """Counts since the process started, or since `reset_metrics`."""

    compiles: int
    executions: int
    #: How often the program asked for a size that only the device knew.
    size_reads: int
    #: How often each operator ran on the CPU.
    fallbacks: Mapping[str, int]
    #: How often the program waited for a tensor's values.
    value_reads: int
    #: All that crossed between the host and the device, whatever the cause.
    uploaded_bytes: int
    downloaded_bytes: int


@dataclasses.dataclass
class Use:
    """How a program came to be."""

    why: str = "made earlier"
    seconds: float = 0.0


@dataclasses.dataclass
class Event:
    what: str
    why: str
    site: Site
    times: int = 0


class Log:
    def __init__(self) -> None:
        self.totals: collections.Counter[str] = collections.Counter()
        self.fallbacks: collections.Counter[str] = collections.Counter()
        #: Keyed by the `id` of a site's code, whose own hash reads all of it.
        self.events: dict[tuple[str, str, int, int], Event] = {}
        self.programs: dict[Program, Use] = {}
        self.runs: collections.Counter[Program] = collections.Counter()
        self.seconds = {"keying": 0.0, "compiling": 0.0, "waiting": 0.0}

    def age(self) -> None:
        for program in sorted(self.runs, key=lambda other: -other.last_used)[_MOST_PROGRAMS // 2 :]:
            del self.runs[program]
            self.programs.pop(program, None)

    def note(self, what: str, why: str, site: Site) -> None:
        self.totals[what] += 1
        if event := self.events.get(key := (what, why, id(site[0]), site[1])):
            event.times += 1
        elif len(self.events) < _MOST_ROWS:
            self.events[key] = Event(what, why, site, 1)

    def times(self, what: str, why: str, site: Site) -> int:
        event = self.events.get((what, why, id(site[0]), site[1]))
        return event.times if event else 0


log = Log()
_booked = 0.0
_has_warned = False
_strict_depth = 0
_strict_lock = threading.Lock()


def size_read(origin: str, site: Site) -> None:
    log.note("size read", f"made by {origin}", site)


def value_read(site: Site) -> None:
    log.note("value read", "", site)


def fell_back(operator: str, site: Site) -> None:
    log.fallbacks[operator] += 1
    log.note("fallback", operator, site)


def made(program: Program, reason: str, blamed: tuple[str, Site] | None, cut: tuple[str, Site], seconds: float) -> None:
    cut_reason, site = cut
    if blamed is not None:
        reason += f" in {blamed[0]} at {describe(blamed[1])}"
    _made(program, reason, f"cut at {describe(site)}", seconds)
    if program.was_compiled:
        log.note("compile", cut_reason, site)
        _warn_if_endless(cut_reason, site, reason)


def made_piece(program: Program, what: str, site: Site, seconds: float) -> None:
    _made(program, "a new piece", f"{what} at {describe(site)}", seconds)
    if program.was_compiled:
        log.note("compile", "a new piece", site)


def _made(program: Program, why: str, where: str, seconds: float) -> None:
    log.programs[program] = Use(f"{why if program.was_compiled else 'loaded from the cache'}; {where}", seconds)
    log.runs[program] += 0


def _warn_if_endless(cut_reason: str, site: Site, reason: str) -> None:
    global _has_warned
    compiles, cuts = (log.times(what, cut_reason, site) for what in ("compile", "cut"))
    if compiles >= _TOO_MANY_COMPILES and 2 * compiles >= cuts and not (_has_warned or debug.mode):
        _has_warned = True
        warnings.warn(
            f"limber has compiled {compiles} programs in {cuts} cuts at {describe(site)}, "
            f"the last because of {reason}. "
            "print(torch_limber.explain()) tells more.",
            stacklevel=1,
        )


def ran(program: Program) -> None:
    log.totals["run"] += 1
    log.runs[program] += 1
    memory.ran(program.footprint)
    if len(log.runs) > _MOST_PROGRAMS:
        log.age()


def ran_pieces(programs: Sequence[Program]) -> None:
    log.totals["run"] += len(programs)
    log.runs.update(programs)
    memory.ran(max([program.footprint for program in programs], default=0))
    if len(log.runs) > _MOST_PROGRAMS:
        log.age()


def timed(what: str, name: str, job: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Books the time of a job, less that of the jobs inside it, and shows it as a span in `torch.profiler`."""
    global _booked
    start, booked = time.perf_counter(), _booked
    try:
        with span(name):
            return job(*args)
    finally:
        own = time.perf_counter() - start - (_booked - booked)
        log.seconds[what] += own
        _booked += own


def compiling(job: Callable[[*Arguments], Program], *args: *Arguments) -> tuple[Program, float]:
    """Also gives the seconds that it took."""
    start = time.perf_counter()
    return timed("compiling", "limber::compile", job, *args), time.perf_counter() - start


def metrics() -> Metrics:
    """A snapshot of the counters. It runs nothing."""
    totals = log.totals
    crossed = totals["value read"], traffic.uploads.nbytes, traffic.downloads.nbytes
    return Metrics(totals["compile"], totals["run"], totals["size read"], dict(log.fallbacks), *crossed)


def reset_metrics() -> None:
    """Sets the counters to zero, and empties what `explain` reports. Compiled programs are kept."""
    global log
    log = Log()
    traffic.uploads.clear()
    traffic.downloads.clear()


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
