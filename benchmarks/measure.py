"""One workload on one back end. `Process` runs this module by itself."""

import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch

from .backends import BACKENDS
from .workloads import WORKLOADS, Workload


class Failed(Exception):
    """A run crashed, or its results are not eager's."""


@dataclasses.dataclass
class Job:
    workload: str
    backend: str
    hardware: str
    steps: int
    #: A run stops after the step that takes it past this many seconds.
    patience: float
    #: One of limber's mechanisms to switch off.
    without: str = ""
    #: If not 0, the run waits after its first half until it is told to go on, and then gets so many more seconds.
    turn: float = 0
    #: If not 0, it waits in that way before each so many steps of its second half.
    lap: int = 0


@dataclasses.dataclass
class Run:
    seconds: list[float]
    results: list[float]
    compiles: int
    peak_bytes: int
    #: Totals over the steady steps.
    split: dict[str, float]
    #: Where the steady steps start, if not in the middle.
    steady_from: int | None = None

    @property
    def steady_steps(self) -> list[float]:
        return self.seconds[self.steady_from or len(self.seconds) // 2 :]

    @property
    def steady(self) -> float:
        """A mean and not a median, so that a late compile counts."""
        return statistics.mean(self.steady_steps)


def measure(job: Job, pause: Callable[[], object] = lambda: None) -> Run:
    """A step's time runs from the upload of its batch to the read of its result."""
    backend = BACKENDS[job.backend](job.hardware)
    torch.manual_seed(0)
    workload = WORKLOADS[job.workload]()
    step, seconds, results = backend.stepper(workload), [], []

    def run_until(steps: int, patience: float) -> None:
        while len(seconds) < steps and sum(seconds) < patience:
            torch.default_generator.manual_seed(len(seconds) + 1)
            batch = workload.batch()
            start = time.perf_counter()
            results.append(step(*batch).item())
            seconds.append(time.perf_counter() - start)

    run_until(job.steps // 2, job.patience)
    warm = len(seconds)
    pause()
    backend.start_steady_part()
    for end in range(warm + job.lap, job.steps, job.lap) if job.lap else ():
        run_until(end, job.patience)
        pause()
    run_until(job.steps, sum(seconds) + job.turn if job.turn else job.patience)
    is_whole = job.turn or len(seconds) == job.steps
    split, steady_from = (backend.split(), warm) if is_whole else ({}, None)
    return Run(seconds, results, backend.compiles(), backend.peak_bytes(), split, steady_from)


class Process:
    """A job in a process of its own. Its folder holds its cache and what it prints."""

    def __init__(self, job: Job, folder: pathlib.Path, python: str = sys.executable) -> None:
        platforms = ",".join(dict.fromkeys([job.hardware, "cpu"]))
        variables = {"JAX_PLATFORMS": platforms, "PJRT_DEVICE": job.hardware.upper(), "_LIMBER_WITHOUT": job.without}
        if job.backend in ("jax", "to_jax"):  # products as exact as PyTorch's, and every program in the cache
            variables["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
            variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        if (name := BACKENDS[job.backend].cache_variable) is not None:
            variables[name] = str(folder / "cache")
        command = [python, "-m", __name__, json.dumps(dataclasses.asdict(job)), str(folder)]
        self._folder, root = folder, pathlib.Path(__file__).parents[1]
        with open(folder / "log", "w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._child = subprocess.Popen(command, cwd=root, env=os.environ | variables, **streams)

    @property
    def is_warming_up(self) -> bool:
        return self._child.poll() is None and not (self._folder / "warm").exists()

    def run_a_lap(self) -> None:
        """The first is the warm-up, which needs no telling."""
        if (marker := self._folder / "warm").exists():
            marker.unlink()
            os.write(self._child.stdin.fileno(), b"\n")
        while self.is_warming_up:
            time.sleep(0.02)

    def kill(self) -> None:
        self._child.kill()

    def finish(self) -> Run:
        """Gives it its turn, and waits for it."""
        self._child.communicate()
        if self._child.returncode != 0:
            raise Failed(f"exit status {self._child.returncode}\n{(self._folder / 'log').read_text()[-2000:]}")
        return Run(**json.loads((self._folder / "run").read_text()))


def check(run: Run, eager: Run, tolerance: float = Workload.tolerance) -> None:
    """Training lets differences in rounding grow, so later steps are held less tightly than the first."""
    for number, (got, want) in enumerate(zip(run.results, eager.results)):
        if not abs(got - want) <= (tolerance if number < 10 else 5e-2) * max(abs(want), 0.1):
            raise Failed(f"step {number} gives {got}, where eager gives {want}")


def _serve(job: Job, folder: pathlib.Path) -> None:
    def pause() -> None:
        for thread in threading.enumerate() if job.lap else ():  # a compile would slow down the others' laps
            if thread.name == "limber compiler":
                thread.join()
        (folder / "warm").touch()
        sys.stdin.readline()

    run = measure(job, pause)
    (folder / "run").write_text(json.dumps(dataclasses.asdict(run)))


if __name__ == "__main__":
    _serve(Job(**json.loads(sys.argv[1])), pathlib.Path(sys.argv[2]))
