"""Counts what the runtime does, and enforces strict mode."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, TypeVarTuple

from .. import debug
from ..sites import Site, describe
from ..threads import context
from ..torch_internals.profiling import span
from ..xla import traffic
from ..xla.program import Program
from . import memory

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_MOST_ROWS = 512
_MOST_PROGRAMS = 1024
_TOO_MANY_STALLS = 48
#: A compile of so many seconds is logged as information, and a shorter one for debugging.
_NOTABLE = 1.0

logger = logging.getLogger("torch_limber")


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
    #: How often the program had to wait for a collective to end.
    collective_waits: int


@dataclasses.dataclass
class Use:
    """How a program came to be."""

    why: str = "made earlier, or loaded from the cache"
    seconds: float = 0.0


@dataclasses.dataclass
class Event:
    what: str
    why: str
    site: Site
    times: int = 0
    #: Where they were measured.
    seconds: float = 0.0


class Log:
    def __init__(self) -> None:
        self.totals: collections.Counter[str] = collections.Counter()
        self.fallbacks: collections.Counter[str] = collections.Counter()
        #: Keyed by the `id` of a site's code, whose own hash reads all of it.
        self.events: dict[tuple[str, str, int, int], Event] = {}
        self.programs: dict[Program, Use] = {}
        self.runs: collections.Counter[Program] = collections.Counter()
        self.seconds = {"keying": 0.0, "compiling": 0.0, "loading": 0.0, "waiting": 0.0}
        #: What each line's calls took on the device, under `time_calls`.
        self.device_seconds: collections.defaultdict[Site, float] = collections.defaultdict(float)

    def age(self) -> None:
        for program in sorted(self.runs, key=lambda other: -other.last_used)[_MOST_PROGRAMS // 2 :]:
            del self.runs[program]
            self.programs.pop(program, None)

    def note(self, what: str, why: str, site: Site, seconds: float = 0.0) -> None:
        self.totals[what] += 1
        if event := self.events.get(key := (what, why, id(site[0]), site[1])):
            event.times += 1
            event.seconds += seconds
        elif len(self.events) < _MOST_ROWS:
            self.events[key] = Event(what, why, site, 1, seconds)

    def times(self, what: str, why: str, site: Site) -> int:
        event = self.events.get((what, why, id(site[0]), site[1]))
        return event.times if event else 0


log = Log()
is_timing_calls = False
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


def made(program: Program, why: str, site: Site, was_compiled: bool, seconds: float) -> None:
    log.programs[program] = Use(f"{why if was_compiled else 'loaded from the cache'}; at {describe(site)}", seconds)
    log.runs[program] += 0
    if was_compiled:
        log.note("compile", why.partition(":")[0], site)
    level, nodes = logging.INFO if seconds >= _NOTABLE else logging.DEBUG, program.plan.grouping.graph.node_count
    verb = "compiled" if was_compiled else "loaded"
    logger.log(level, "%s %d nodes in %.2f s, for %s at %s", verb, nodes, seconds, why, describe(site))


def stalled(cut: tuple[str, Site], seconds: float) -> None:
    """Notes that a cut has had to wait for the compiler, and warns once if those at its line keep doing so."""
    global _has_warned
    log.note("stall", *cut, seconds)
    stalls, cuts = (log.times(what, *cut) for what in ("stall", "cut"))
    if stalls >= _TOO_MANY_STALLS and 2 * stalls >= cuts and not (_has_warned or debug.mode):
        _has_warned = True
        advice = "print(torch_limber.explain()) tells more."
        warnings.warn(
            f"limber has had to compile in {stalls} of {cuts} cuts at {describe(cut[1])}. {advice}", stacklevel=1
        )


def ran(*programs: Program) -> None:
    log.totals["run"] += len(programs)
    runs = log.runs
    for program in programs:
        runs[program] += 1
        memory.ran(program.interface.footprint)
    if len(runs) > _MOST_PROGRAMS:
        log.age()


def timed(what: str, name: str, job: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
    """Books the time of a job, less that of the jobs inside it, and shows it as a span in `torch.profiler`."""
    start, booked = time.perf_counter(), context.booked
    try:
        with span(name):
            return job(*args)
    finally:
        spent = time.perf_counter() - start
        log.seconds[what] += spent - (context.booked - booked)
        context.booked = booked + spent


def metrics() -> Metrics:
    """A snapshot of the counters. It runs nothing."""
    totals = log.totals
    crossed = totals["value read"], traffic.uploads.nbytes, traffic.downloads.nbytes, totals["collective wait"]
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
