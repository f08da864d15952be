"""`explain()`: what cost the most, and what to do about it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import types
from collections.abc import Iterator, Mapping, Sequence

from .. import sites
from ..xla import traffic
from ..xla.program import Program
from . import pending, report
from .report import Event

_MOST_SHOWN = 64
#: The short report has so many causes, and so many lines for each.
_CAUSES, _LINES = 7, 3
#: For each kind of event: the seconds that one is taken to cost beyond what was measured, and what to say of it.
_ADVICE = {
    "stall": (0, "New operators or sizes waited for the compiler. A second run finds their programs on disk."),
    "failed compile": (1, "A faster program could not be compiled, so slower ones ran. Please report that."),
    "fallback": (1e-3, "Operators ran on the CPU. Use others, or write them with torch_limber.from_jax."),
    "size read": (
        5e-4,
        "Sizes were read, and each read splits a step. Use x.shape[0] as it is: no len(), int() or if.",
    ),
    "value read": (2e-4, "Values were read, and each read stops Python. Read less often, and at the end of a step."),
    "untraced": (1e-3, "Calls were recorded one by one, and not replayed. docs/compile.md lists the causes."),
    "ran in pieces": (5e-4, "Graphs ran as small programs. That passes if they repeat; if not, use larger operators."),
    "collective wait": (2e-4, "Work needed a collective's result. Start the collective sooner, with async_op=True."),
    "transfer": (0, "Tensors crossed between the host and the device. Move each once, or make it on the device."),
    "padding": (0, "The device worked on padding. Group batches by length."),
}
_BYTES_A_SECOND = 5e9


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for what cost the most, and its `details()` for all."""

    #: The time spent "keying" graphs and staging inputs, "compiling" programs, "loading" them, and "waiting" for them.
    seconds: Mapping[str, float]
    #: The share of the device's work that went on padding, from 0 to 1.
    padding_waste: float
    _text: str
    _details: str
    _programs: tuple[Program, ...]

    def __repr__(self) -> str:
        return self._text

    def details(self) -> str:
        """Tables of every event, transfer and program."""
        return self._details

    def hlo(self) -> list[str]:
        """Each program's optimised HLO, in the order of the table."""
        return [program.executable.hlo_modules()[0].to_string() for program in self._programs]


def explain() -> Explanation:
    """Reports on all that has happened since `reset_metrics`. It runs nothing."""
    with pending.lock:
        log = report.log
        wastes = {program: program.padding_waste() for program in log.runs}
        loads = {program: program.work * runs for program, runs in log.runs.items()}
        waste = sum(wastes[program] * load for program, load in loads.items()) / max(sum(loads.values()), 1)
        summary, shown = _summary(waste), set(sorted(wastes, key=lambda program: -program.last_used)[:_MOST_SHOWN])
        listed = tuple([program for program in wastes if program in shown])
        events = [
            (event.what, str(event.times), event.why, sites.describe(event.site))
            for event in sorted(log.events.values(), key=lambda event: (event.what, -event.times))
        ]
        rows = [
            (str(i), str(log.runs[program]), *_row(program, log.programs.get(program, report.Use()), wastes[program]))
            for i, program in enumerate(listed)
        ]
        tables = (
            _table(("event", "times", "why", "where"), events),
            _table(("transfer", "times", "bytes", "where"), [*_transfers()]),
            _table(("program", "runs", "nodes", "seconds", "memory", "padding", "capacities", "why"), rows),
        )
        brief = (summary, _device_time(_LINES), _causes(waste), "explain().details() has the full list.")
        text, details = ("\n\n".join(filter(None, p)) for p in (brief, (summary, _device_time(_MOST_SHOWN), *tables)))
        return Explanation(types.MappingProxyType(dict(log.seconds)), waste, sites.shortened(text), details, listed)


@contextlib.contextmanager
def time_calls() -> Iterator[None]:
    """Has `explain` say which modules and lines the device's time goes to. Each call in the block also runs alone."""
    pending.sync()
    before, report.is_timing_calls = report.is_timing_calls, True
    try:
        yield
        pending.sync()
    finally:
        report.is_timing_calls = before


def _summary(waste: float) -> str:
    counts, times = (
        report.metrics(),
        ", ".join(f"{seconds:.2f} s {what}" for what, seconds in report.log.seconds.items()),
    )
    return (
        f"{counts.compiles} compiles, {counts.executions} executions, {counts.size_reads} size reads, "
        f"{sum(counts.fallbacks.values())} fallbacks, {counts.value_reads} value reads; "
        f"{counts.uploaded_bytes:,} bytes uploaded, {counts.downloaded_bytes:,} downloaded\n"
        f"{times}; {waste:.0%} of the work was padding"
    )


def _causes(waste: float) -> str:
    """The kinds of event that cost the most, each with its worst lines."""
    events = [event for event in report.log.events.values() if event.what in _ADVICE]
    for why, direction in (("uploaded", traffic.uploads), ("downloaded", traffic.downloads)):
        for line in direction.lines.values():
            events.append(
                Event("transfer", f"{line.nbytes:,} bytes {why}", line.site, line.times, line.nbytes / _BYTES_A_SECOND)
            )
    seconds = collections.Counter[str]({"padding": waste * report.log.seconds["waiting"]})
    lines = collections.defaultdict(list)
    for event in sorted(events, key=_cost, reverse=True):
        seconds[event.what] += _cost(event)  # type: ignore[assignment]
        lines[event.what].append(f"{event.times:10,}x {sites.describe(event.site)}  {event.why:.100}".rstrip())
    ranked = [
        [f"{cost:8.3f} s  {_ADVICE[what][1]}", *lines[what][:_LINES]]
        for what, cost in seconds.most_common(_CAUSES)
        if cost
    ]
    return (
        "\n".join(["What cost the most, by estimate:", *(line for part in ranked for line in part)]) if ranked else ""
    )


def _cost(event: Event) -> float:
    return event.seconds + event.times * _ADVICE[event.what][0]


def _device_time(most: int) -> str:
    by_line, total = report.log.device_seconds, sum(report.log.device_seconds.values())
    parts = [f"Where the device's {total:.3f} s went, with each call run alone:"]
    for name in (lambda site: site[0].co_qualname, sites.describe):
        shares = collections.Counter[str]()
        for site, seconds in by_line.items():
            shares[name(site)] += seconds / total  # type: ignore[assignment]
        parts += [f"{share:10.0%}  {where}" for where, share in shares.most_common(most)]
    return "\n".join(parts) if total else ""


def _transfers() -> Iterator[tuple[str, ...]]:
    """An upload is laid to the line that made the tensor, and a download to the line that read it."""
    for name, direction in (("upload", traffic.uploads), ("download", traffic.downloads)):
        lines = sorted(direction.lines.values(), key=lambda line: -line.nbytes)[:_MOST_SHOWN]
        yield from ((name, str(line.times), f"{line.nbytes:,}", sites.describe(line.site)) for line in lines)
        if rest := direction.nbytes - sum(line.nbytes for line in lines):
            yield name, "", f"{rest:,}", "sizes, scalars, checks and all else"


def _row(program: Program, use: report.Use, waste: float) -> tuple[str, ...]:
    arguments, symbols = program.plan.capacities
    rooms = [*map(str, sorted(set(arguments.values()))), *(f"<={room}" for room in symbols)]
    return (
        str(program.plan.grouping.graph.node_count),
        f"{use.seconds:.2f}",
        f"{program.interface.footprint / 2**20:.1f} MiB",
        f"{waste:.0%}",
        " ".join(rooms[:8]) + " ..." * (len(rooms) > 8) or "static",
        use.why,
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)) if rows else ""
