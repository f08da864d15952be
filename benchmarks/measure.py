"""One workload on one back end. `launch` runs this module as a process of its own, which prints what it measured."""

import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

import torch

from .backends import BACKENDS
from .workloads import WORKLOADS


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


@dataclasses.dataclass
class Run:
    seconds: list[float]
    results: list[float]
    compiles: int
    peak_bytes: int
    #: Totals over the steady steps.
    split: dict[str, float]

    @property
    def steady_steps(self) -> list[float]:
        return self.seconds[len(self.seconds) // 2 :]

    @property
    def steady(self) -> float:
        """A mean and not a median, so that a late compile counts."""
        return statistics.mean(self.steady_steps)


def measure(job: Job) -> Run:
    """A step's time runs from the upload of its batch to the read of its result."""
    backend = BACKENDS[job.backend](job.hardware)
    torch.manual_seed(0)
    workload = WORKLOADS[job.workload]()
    step, seconds, results = backend.stepper(workload), [], []
    while len(seconds) < job.steps and sum(seconds) < job.patience:
        if len(seconds) == job.steps // 2:
            backend.start_steady_part()
        torch.default_generator.manual_seed(len(seconds) + 1)
        batch = workload.batch()
        start = time.perf_counter()
        results.append(step(*batch).item())
        seconds.append(time.perf_counter() - start)
    split = backend.split() if len(seconds) == job.steps else {}
    return Run(seconds, results, backend.compiles(), backend.peak_bytes(), split)


def launch(job: Job, cache: str, python: str) -> Run:
    variables = {"JAX_PLATFORMS": job.hardware, "PJRT_DEVICE": job.hardware.upper()}
    if job.backend in ("jax", "to_jax"):  # products as exact as PyTorch's, and every program in the cache
        variables |= {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    if (name := BACKENDS[job.backend].cache_variable) is not None:
        variables[name] = cache
    command = [python, "-m", __name__, json.dumps(dataclasses.asdict(job))]
    root = pathlib.Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failed(f"exit status {done.returncode}\n{done.stderr[-2000:]}")
    return Run(**json.loads(done.stdout.splitlines()[-1]))


def check(run: Run, eager: Run) -> None:
    """Training lets differences in rounding grow, so later steps are held less tightly than the first."""
    for number, (got, want) in enumerate(zip(run.results, eager.results)):
        if not abs(got - want) <= (2e-3 if number < 10 else 5e-2) * max(abs(want), 0.1):
            raise Failed(f"step {number} gives {got}, where eager gives {want}")


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(measure(Job(**json.loads(sys.argv[1]))))))
