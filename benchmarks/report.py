"""The results as Markdown tables and as a chart."""

import pathlib
import statistics
from collections.abc import Callable
from typing import NamedTuple

from tabulate import tabulate

from .measure import Run
from .workloads import FAMILIES, LIBRARIES

_COLOURS = {
    "eager": "#9a9a9a",
    "limber": "#1f6fd0",
    "limber+compile": "#0d3b73",
    "inductor": "#e08a1e",
    "torch_xla": "#b0413e",
    "jax": "#3d9a5b",
    "to_jax": "#7b5cc4",
}


class Result(NamedTuple):
    cold: Run
    #: A second process that finds the first one's cache, if the back end has one.
    warm: Run | None


#: By workload, and then by back end.
Results = dict[str, dict[str, Result]]


def _table(title: str, headers: list[str], rows: list[list[str]]) -> str:
    alignment = ["left", *["right"] * (len(headers) - 1)]
    return f"{title}\n\n{tabulate(rows, headers, 'pipe', disable_numparse=True, colalign=alignment)}"


def _speed(row: dict[str, Result], backend: str) -> float:
    return row["eager"].cold.steady / row[backend].cold.steady


def _backends(results: Results) -> list[str]:
    return list(dict.fromkeys(backend for row in results.values() for backend in row))


def tables(results: Results, steps: int | None) -> str:
    """Without `steps`, the runs have shared the machine at their start, which is then left out."""
    backends = _backends(results)

    def rows(cell: Callable[[dict[str, Result], str], str]) -> list[list[str]]:
        return [[name, *(cell(row, b) if b in row else "" for b in backends)] for name, row in results.items()]

    def steady(row: dict[str, Result], backend: str) -> str:
        return f"{row[backend].cold.steady * 1e3:.1f}" + f" ({_speed(row, backend):.2f}x)" * (backend != "eager")

    def start(row: dict[str, Result], backend: str) -> str:
        runs = [run.seconds for run in row[backend] if run is not None]
        return " / ".join(f"{sum(run):.1f}" + f" for {len(run)} steps" * (len(run) < steps) for run in runs)

    def cost(row: dict[str, Result], backend: str) -> str:
        return f"{row[backend].cold.compiles} / {row[backend].cold.peak_bytes / 2**20:.0f}"

    def mean(family: str, backend: str) -> str:
        speeds = [_speed(results[name], backend) for name in FAMILIES[family] if backend in results.get(name, ())]
        return f"{statistics.geometric_mean(speeds):.2f}x" if speeds else ""

    headers, families = ["workload", *backends], [family for family in FAMILIES if FAMILIES[family].keys() & results]
    means = [[f"geometric mean, {family}", *(mean(family, b) for b in backends)] for family in families]
    parts = [
        _table("Milliseconds for a steady step, and speed as a multiple of eager's", headers, rows(steady) + means),
        _table("Compiles from a cold cache / peak memory in MiB", headers, rows(cost)),
    ]
    if steps:
        title = f"Seconds for the first {steps} steps, from a cold cache / from a warm one"
        parts.insert(1, _table(title, headers, rows(start)))
    limber = {name: row["limber"].cold for name, row in results.items() if "limber" in row}
    if splits := [[name, *_split(run)] for name, run in limber.items() if run.split]:
        headers = [
            "workload",
            "recording",
            "keying",
            "compiling",
            "waiting",
            "padding waste",
            "size reads",
            "fallbacks",
        ]
        parts.append(_table("One steady step on limber, with times in milliseconds", headers, splits))
    if models := _models(results):
        headers = ["model", "library", "compiles", "late compiles", "size reads", "value reads", "fallbacks", "speed"]
        title = f"Compiles in {steps} steps and in their second half; reads and fallbacks in a steady step"
        parts.append(_table(title, headers, models))
    return "\n\n".join(parts)


def _models(results: Results) -> list[list[str]]:
    """The table of other libraries' models in docs/integrations.md."""
    rows = []
    for library, workloads in LIBRARIES.items():
        for name, workload in workloads.items():
            if "limber" in (row := results.get(name, {})) and (run := row["limber"].cold).split:
                each = [run.split[what] / len(run.steady_steps) for what in ("size reads", "value reads", "fallbacks")]
                counts = [f"{round(count, 1):g}" for count in (run.compiles, run.split["compiles"], *each)]
                rows.append([workload.__doc__.rstrip("."), library, *counts, f"{_speed(row, 'limber'):.2f}x"])
    return rows


def _split(run: Run) -> list[str]:
    each = {name: total / len(run.steady_steps) for name, total in run.split.items()}
    known = [each["keying"], each["compiling"], each["waiting"]]
    times = [f"{seconds * 1e3:.1f}" for seconds in (run.steady - sum(known), *known)]
    return [*times, f"{run.split['padding waste']:.0%}", f"{each['size reads']:g}", f"{each['fallbacks']:g}"]


def draw(results: Results, steps: int, path: pathlib.Path) -> None:
    import matplotlib  # only now: a child's peak memory starts from that of this process
    from matplotlib.figure import Figure

    backends = _backends(results)
    figure = Figure(figsize=(9, 1.2 + 0.13 * len(results) * (len(backends) + 1)), layout="constrained")
    speed, start = figure.subplots(1, 2, sharey=True)
    for i, backend in enumerate(backends):
        rows = {y + i / (len(backends) + 1): row for y, row in enumerate(results.values()) if backend in row}
        style = {"height": 1 / (len(backends) + 1), "color": _COLOURS[backend], "align": "edge"}
        speed.barh(list(rows), [_speed(row, backend) for row in rows.values()], label=backend, **style)
        finished = {y: row[backend].cold.seconds for y, row in rows.items() if len(row[backend].cold.seconds) == steps}
        start.barh(list(finished), list(map(sum, finished.values())), **style)
    speed.axvline(1, color="black", linewidth=0.6)
    speed.set_yticks([y + len(backends) / (len(backends) + 1) / 2 for y in range(len(results))], list(results))
    speed.invert_yaxis()
    speed.set_xlabel("steady speed as a multiple of eager's (longer is better)")
    start.set_xlabel(f"seconds for {steps} steps from a cold cache (shorter is better)")
    for axes in (speed, start):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(backends), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
