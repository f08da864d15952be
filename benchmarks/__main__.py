"""Times each workload on each back end, in a fresh process every time, and checks its results against eager's."""

import argparse
import dataclasses
import importlib.util
import json
import pathlib
import sys
import tempfile

from tqdm import tqdm

from . import distributed, mechanisms, report
from .backends import BACKENDS
from .measure import Failed, Job, Process, check
from .workloads import FAMILIES, OWN, WORKLOADS


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=[*FAMILIES, *WORKLOADS, "distributed"],
        metavar="NAME",
        help="of: %(choices)s",
    )
    add("--backends", nargs="+", choices=BACKENDS, metavar="NAME", help="of: %(choices)s; eager always runs")
    add(
        "--without",
        nargs="+",
        choices=["each", *mechanisms.SHOWN_BY],
        metavar="NAME",
        help="time limber with and without some of its mechanisms, of: %(choices)s",
    )
    add("--hardware", choices=["cpu", "cuda"], default="cpu")
    add("--steps", type=int, default=100, help="in each run; the second half counts as steady (default %(default)s)")
    add("--rounds", type=int, default=1, help="repeat each run, and keep the one with the best steady time")
    add("--patience", type=float, default=180, help="stop a run after this many seconds (default %(default)s)")
    add("--cold-only", action="store_true", help="leave out the runs from a warm cache")
    add("--xla-python", help="the Python of an environment with torch_xla, which needs its own release of torch")
    add("--chart", type=pathlib.Path, default="build/benchmarks.svg", help="where to draw it (default %(default)s)")
    add("--json", type=pathlib.Path, help="where to write every step's time and result")
    options = parser.parse_args(arguments)
    if min(options.steps, options.rounds, options.patience) <= 0:
        parser.error("--steps, --rounds and --patience must be positive")
    given = options.workloads or ([] if options.without else [*OWN, "pretrained", "distributed"])
    options.workloads = list(dict.fromkeys(name for family in given for name in FAMILIES.get(family, [family])))
    has_xla = options.xla_python or importlib.util.find_spec("torch_xla")
    chosen = options.backends or [name for name in BACKENDS if name != "torch_xla" or has_xla]
    options.backends = [name for name in BACKENDS if name in ("eager", *chosen)]
    return options


def cold_and_warm(job: Job, options: argparse.Namespace, wants_warm: bool) -> report.Result:
    python = options.xla_python if job.backend == "torch_xla" and options.xla_python else sys.executable
    with tempfile.TemporaryDirectory() as name:
        cold = Process(job, pathlib.Path(name), python).finish()
        has_warm = wants_warm and BACKENDS[job.backend].cache_variable is not None
        return report.Result(cold, Process(job, pathlib.Path(name), python).finish() if has_warm else None)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.without:
        print(mechanisms.table(options.without, options.workloads, options.hardware, options.steps))
        return 0
    if "distributed" in options.workloads:
        print(distributed.table(options.steps), end="\n\n")
        options.workloads.remove("distributed")
    jobs = [
        (Job(workload, backend, options.hardware, options.steps, options.patience), repetition)
        for workload in options.workloads
        for repetition in range(options.rounds)
        for backend in options.backends
        if workload in BACKENDS[backend].workloads
    ]
    results: report.Results = {}
    failures = []
    for job, repetition in (progress := tqdm(jobs, unit="run")):
        progress.set_description(f"{job.workload} on {job.backend}")
        row = results.get(job.workload, {})
        try:
            result = cold_and_warm(job, options, wants_warm=repetition == 0 and not options.cold_only)
            if job.backend != "eager" and "eager" not in row:
                raise Failed("eager gave no results to check against")
            for run in filter(None, result):
                check(run, row.get("eager", result).cold, WORKLOADS[job.workload].tolerance)
        except Failed as error:
            failures.append(f"{job.workload} on {job.backend}")
            progress.write(f"{failures[-1]} failed: {error}", file=sys.stderr)
            continue
        first = row.get(job.backend, result)
        best = min(first.cold, result.cold, key=lambda run: run.steady)
        results[job.workload] = row | {job.backend: first._replace(cold=best)}
    if results:
        print(report.tables(results, options.steps))
        report.draw(results, options.steps, options.chart)
        print(f"\nThe chart is in {options.chart}.")
    if options.json:
        options.json.write_text(json.dumps(results, default=dataclasses.asdict))
    if failures:
        print(f"\nFailed: {', '.join(dict.fromkeys(failures))}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
