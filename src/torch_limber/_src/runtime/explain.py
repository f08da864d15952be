"""`explain()`: what was cut and compiled, why, and at what cost."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterator, Mapping, Sequence

from .. import sites
from ..xla import traffic
from ..xla.program import Program
from . import pending, report

_MOST_SHOWN = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for the tables."""

    #: The time spent "keying" graphs and staging their inputs, "compiling" or loading programs, and "waiting" for them.
    seconds: Mapping[str, float]
    #: The share of the device's work that went on padding, from 0 to 1.
    padding_waste: float
    _text: str
    _programs: tuple[Program, ...]

    def __repr__(self) -> str:
        return self._text

    def hlo(self) -> list[str]:
        """Each program's optimised HLO, in the order of the table."""
        return [program.executable.hlo_modules()[0].to_string() for program in self._programs]


def explain() -> Explanation:
    """Reports on all that has happened since `reset_metrics`. It runs nothing."""
    with pending.lock:
        log = report.log
        programs = list(log.runs)
        wastes = [program.padding_waste() for program in programs]
        loads = [program.work * log.runs[program] for program in programs]
        waste = sum(map(float.__mul__, wastes, loads)) / max(sum(loads), 1)
        counts = report.metrics()
        times = ", ".join(f"{seconds:.3f} s {what}" for what, seconds in log.seconds.items())
        summary = (
            f"{counts.compiles} compiles, {counts.executions} executions, {counts.size_reads} size reads, "
            f"{sum(counts.fallbacks.values())} fallbacks, {counts.value_reads} value reads; "
            f"{counts.uploaded_bytes:,} bytes uploaded, {counts.downloaded_bytes:,} downloaded; "
            f"{times}; {waste:.0%} of the work was padding"
        )
        events = [
            (event.what, str(event.times), event.why, sites.describe(event.site))
            for event in sorted(log.events.values(), key=lambda event: (event.what, -event.times))
        ]
        shown = set(sorted(programs, key=lambda program: -program.last_used)[:_MOST_SHOWN])
        listed = {program: share for program, share in zip(programs, wastes) if program in shown}
        rows = [
            (str(i), str(log.runs[program]), *_row(program, log.programs.get(program, report.Use()), share))
            for i, (program, share) in enumerate(listed.items())
        ]
        tables = (
            _table(("event", "times", "why", "where"), events),
            _table(("transfer", "times", "bytes", "where"), [*_transfers()]),
            _table(("program", "runs", "nodes", "seconds", "memory", "padding", "capacities", "why"), rows),
        )
        text = "\n\n".join(filter(None, (summary, *tables)))
        return Explanation(types.MappingProxyType(dict(log.seconds)), waste, text, tuple(listed))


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
