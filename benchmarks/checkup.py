"""Tries limber on this machine's GPU in under nine minutes, and writes one report. Nothing is downloaded.

It runs the self-test, a sample of the tests, and benchmarks beside eager PyTorch and Inductor. All of them start at
once, each in a process of its own. Once all have ended or warmed up, the benchmarks take turns for their steady steps.
"""

import argparse
import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
import time

from . import report
from .measure import Failed, Job, Process, check
from .workloads import WORKLOADS

_ROOT = pathlib.Path(__file__).parents[1]
_WORKLOADS = ["filtered_mlp", "static_gpt", "deep_bert", "llama_training", "llama_decoding", "mixtral_training"]
_BACKENDS = ["limber", "limber+compile", "inductor"]
_TESTS = ["tests/accelerators/test_on_a_gpu.py", "tests/xla/guards/test_faults.py", "tests/runtime/test_errors.py"]
#: The seconds for a benchmark's steady steps.
_TURN = 2


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkup", description=__doc__)
    add = parser.add_argument
    add("--hardware", choices=["cpu", "cuda"], default="cuda")
    add("--workloads", nargs="+", choices=WORKLOADS, default=_WORKLOADS, metavar="NAME")
    add("--backends", nargs="+", choices=_BACKENDS, default=_BACKENDS)
    add("--tests", nargs="+", default=_TESTS, help="what pytest is to run")
    add("--steps", type=int, default=800, help="the most that a benchmark runs; half of them warm it up")
    add("--patience", type=float, default=300, help="stop what has not warmed up by then (default %(default)s s)")
    add("--output", type=pathlib.Path, default="build/checkup.md", help="where to write (default %(default)s)")
    return parser.parse_args(arguments)


def _start(arguments: list[str], hardware: str, log: pathlib.Path) -> subprocess.Popen[bytes]:
    variables = {"JAX_PLATFORMS": ",".join(dict.fromkeys([hardware, "cpu"])), "LIMBER_CACHE_DIR": f"{log}.cache"}
    with open(log, "w") as file:
        command = [sys.executable, "-m", *arguments]
        return subprocess.Popen(command, cwd=_ROOT, env=os.environ | variables, stdout=file, stderr=file)


def _benchmarks(jobs: dict[tuple[str, str], Process], failures: list[str]) -> report.Results:
    results: report.Results = {}
    for (workload, backend), process in jobs.items():
        try:
            run, row = process.finish(), results.get(workload, {})
            if backend != "eager" and "eager" not in row:
                raise Failed("eager gave no results to check against")
            check(run, row["eager"].cold if row else run, WORKLOADS[workload].tolerance)
            results[workload] = row | {backend: report.Result(run, None)}
        except Failed as error:
            failures.append(f"{workload} on {backend}: {error}")
    return results


def main(arguments: list[str] | None = None) -> int:
    options, start = parse(arguments), time.monotonic()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        workers = str(os.cpu_count() // 4)
        commands = {
            "Self-test": ["torch_limber", "--self-test"],
            "Tests": ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", workers, *options.tests],
        }
        logs = {title: pathlib.Path(name, title) for title in commands}
        trials = {title: _start(command, options.hardware, logs[title]) for title, command in commands.items()}
        jobs = {}
        for workload in options.workloads:
            for backend in ("eager", *options.backends):
                job = Job(workload, backend, options.hardware, options.steps, options.patience / 2, turn=_TURN)
                jobs[workload, backend] = Process(job, pathlib.Path(tempfile.mkdtemp(dir=name)))
        for process in (*trials.values(), *jobs.values()):
            stack.callback(process.kill)

        def busy() -> dict[str, Process | subprocess.Popen[bytes]]:
            running = {title: process for title, process in trials.items() if process.poll() is None}
            return running | {" on ".join(key): process for key, process in jobs.items() if process.is_warming_up}

        while busy() and time.monotonic() < start + options.patience:
            time.sleep(0.5)
        failures = [f"{title} was stopped after {options.patience:g} s" for title in busy()]
        for process in busy().values():
            process.kill()
        failures += [f"{title}: exit status {process.wait()}" for title, process in trials.items() if process.wait()]
        results = _benchmarks(jobs, failures)
        sections = {title: f"```\n{log.read_text()[-6000:].strip()}\n```" for title, log in logs.items()}
    sections["Benchmarks"] = report.tables(results, None) if results else "None has finished."
    sections["Failures"] = "\n".join(f"```\n{failure}\n```" for failure in failures) or "None."
    text = "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(f"# limber on {options.hardware}, in {time.monotonic() - start:.0f} s\n\n{text}\n")
    print(f"{text}\n\nThe report is in {options.output}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
